"""Correction of a profile from the errors with which providers refuse a setting.

A deployment's name, a gateway's route or a local model does not always identify a row of the table.
"""

import re
from collections.abc import Mapping
from typing import Any

from msgspec.structs import replace

from turnkeep.models.profiles import EFFORTS, ModelProfile
from turnkeep.models.settings import ModelSettings

# The first pattern that an error contains gives the fields to change.
_FIELDS_BY_PATTERN: Mapping[str, Mapping[str, Any]] = {
    "encrypted content is not supported": {"supports_encrypted_reasoning": False},
    r"verified to generate reasoning summaries|unsupported parameter: 'reasoning\.summary'": {
        "supports_reasoning_summary": False
    },
    r"does not support thinking(?! \w)|unsupported parameter: 'reasoning[._]effort'"
    r"|unrecognized request argument supplied: reasoning_effort": {
        "reasoning_efforts": (),
        "reasons_by_default": False,
    },
    r"unsupported (parameter|value): 'temperature'|temperature`? is deprecated": {
        "temperature": "never"
    },
}


def correct_profile(settings: ModelSettings, error_message: str) -> ModelProfile:
    """Return `settings.profile` without the capability that `error_message` refuses, if any.

    A correction only removes capabilities, so a request is repeated a bounded number of times.
    """
    profile = settings.profile
    message = error_message.lower()
    for pattern, fields in _FIELDS_BY_PATTERN.items():
        if re.search(pattern, message):
            return replace(profile, **fields)
    efforts = profile.reasoning_efforts or EFFORTS
    if settings.reasoning == "none" and "reasoning is mandatory" in message:
        efforts = tuple(effort for effort in efforts if effort != "none")
    elif settings.reasoning and f"unsupported value: '{settings.reasoning}'" in message:
        supported_values = message.partition("supported values are")[2]
        efforts = tuple(effort for effort in efforts if f"'{effort}'" in supported_values)
    else:
        return profile
    return replace(profile, reasoning_efforts=efforts) if efforts else profile
