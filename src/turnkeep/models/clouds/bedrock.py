"""Amazon Bedrock: which of its APIs serves a model, and at which URL."""

import os
import re
from functools import cached_property
from typing import Any
from urllib.parse import urlsplit

from msgspec.structs import replace

from turnkeep.errors import UsageError
from turnkeep.models.authorization import Authorizer
from turnkeep.models.clouds.base import (
    Cloud,
    CloudOptions,
    read_first_variable,
    require_modules,
    validate_region,
)
from turnkeep.models.presets import Preset
from turnkeep.models.profiles import is_opaque_arn, parse_model_name
from turnkeep.models.request_encoder import WireProtocol
from turnkeep.models.settings import ModelSettings
lazy from turnkeep.models.clouds import aws_signing
lazy from turnkeep.models.clouds.bedrock_protocol import BedrockClaudeProtocol

# Only the runtime endpoint has ARNs, cross-region inference profiles and versioned ids.
_RUNTIME_ID_PATTERN = r"^arn:|^[a-z-]+\.[a-z0-9]+\.[a-z]|:[0-9]+$"
_DOMAINS_BY_REGION_PREFIX = frozendict({"cn": "amazonaws.com.cn", "eusc": "amazonaws.eu"})
# Anthropic's own API accepts an output schema for these, and Bedrock does not.
_CLAUDE_WITHOUT_SCHEMA_PATTERN = r"claude-(opus-4-1|fable-5)\b"
_MAX_CLAUDE_REQUEST_BYTES = 20_000_000


class Bedrock(Cloud):
    """Claude through `InvokeModelWithResponseStream`, and other models through OpenAI's APIs."""

    option_names = ("region",)
    host_pattern = (
        r"(?:[a-z0-9-]+\.)?bedrock-(?P<endpoint>runtime|mantle)(?:-fips)?"
        r"\.(?P<region>[a-z]+(?:-[a-z]+)+-[0-9]+)"
        r"\.(?:vpce\.)?(?:amazonaws\.(?:com|com\.cn|eu)|api\.aws)"
    )

    def __init__(self, preset: Preset, options: CloudOptions) -> None:
        super().__init__(preset, options)
        name = self.get_catalog_name().lower()
        model = options.base_model or options.model
        family, _, words = parse_model_name(model) or ("", (), frozenset())
        # An application inference profile does not name its model, which is assumed to be Claude.
        self._is_claude = family == "claude" or is_opaque_arn(model)
        has_runtime_id = re.search(_RUNTIME_ID_PATTERN, options.model)
        self._endpoint = "runtime" if self._is_claude or has_runtime_id else "mantle"
        if self._is_claude:
            overrides: dict[str, Any] = {
                "max_request_bytes": _MAX_CLAUDE_REQUEST_BYTES,
                "supports_web_search": False,
            }
            if re.search(_CLAUDE_WITHOUT_SCHEMA_PATTERN, name):
                overrides["supports_output_schema"] = False
            self.preset = replace(
                preset,
                protocol="anthropic",
                base_url_variable=preset.claude_url_variable,
                profile_overrides=overrides,
            )
        elif family == "gpt" and "oss" not in words:
            self.preset = replace(preset, protocol="responses")

    def get_catalog_name(self) -> str:
        name = super().get_catalog_name().rpartition("/")[2]
        vendor = {"claude": "anthropic", "gpt": "openai"}.get(name.partition("-")[0])
        return f"{vendor}.{name}" if vendor else name  # `profile` can omit the vendor.

    def _build_default_url(self) -> str:
        region = self._region
        if self._endpoint == "mantle":
            path = "/openai/v1" if self.preset.protocol == "responses" else "/v1"
            return f"https://bedrock-mantle.{region}.api.aws{path}"
        domain = _DOMAINS_BY_REGION_PREFIX.get(region.partition("-")[0], "amazonaws.com")
        return f"https://bedrock-runtime.{region}.{domain}{'' if self._is_claude else '/openai/v1'}"

    def create_protocol(self, settings: ModelSettings) -> WireProtocol | None:
        if not self._is_claude:
            return None
        require_modules(self.options.model_name, "bedrock", "botocore")
        headers = {name.lower(): value for name, value in self.options.extra_headers.items()}
        if betas := headers.get("anthropic-beta", "").replace(",", " ").split():
            # Bedrock reads this header's values from the body.
            settings = replace(settings, extra_body={"anthropic_beta": betas} | settings.extra_body)
        return BedrockClaudeProtocol(settings, is_first_party_endpoint=True)

    def _create_library_authorizer(self, base_url: str) -> Authorizer[Any]:
        require_modules(self.options.model_name, "bedrock", "botocore")
        endpoint = self._host_match["endpoint"] if self._host_match else self._endpoint
        return aws_signing.SigV4Authorizer(
            self.options.model_name,
            self.options.credentials,
            service="bedrock" if endpoint == "runtime" else "bedrock-mantle",
            region=self._region,
            signs_body_hash=not self._is_claude,
        )

    @cached_property
    def _host_match(self) -> re.Match[str] | None:
        """The match of `host_pattern` on the URL that the user has set, if there is one."""
        url = self.options.base_url or os.environ.get(self.preset.base_url_variable, "")
        return re.fullmatch(self.host_pattern, urlsplit(url.strip()).hostname or "")

    @cached_property
    def _region(self) -> str:
        """The region that the URL, `region`, the model's ARN or AWS's configuration gives."""
        options = self.options
        arn_match = re.match(r"arn:[^:]*:[^:]*:([^:]*):", options.model)
        region = (
            (self._host_match and self._host_match["region"])
            or options.region
            or (arn_match and arn_match[1])
            or getattr(options.credentials, "region_name", None)
            or read_first_variable("AWS_REGION", "AWS_DEFAULT_REGION")
            or self._read_profile_region()
        )
        if not region:
            raise UsageError(
                f"{options.model_name} needs a region. Set AWS_REGION, or pass region=."
            )
        return validate_region(region)

    def _read_profile_region(self) -> str | None:
        require_modules(f"{self.options.model_name} without AWS_REGION", "bedrock", "botocore")
        return aws_signing.read_profile_region(self.options.credentials)
