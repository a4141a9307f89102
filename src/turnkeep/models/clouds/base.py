"""What a `Model` needs from a cloud: a default URL, the request format, and credentials."""

import os
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable
from importlib.util import find_spec
from typing import Any, ClassVar
from urllib.parse import urlsplit

from msgspec import Struct

from turnkeep.errors import MissingExtra, UsageError
from turnkeep.models import credentials
from turnkeep.models.authorization import Authorizer
from turnkeep.models.credentials import ApiKeyFunction
from turnkeep.models.presets import AUTHORIZATION_HEADER, Preset
from turnkeep.models.request_encoder import WireProtocol
from turnkeep.models.settings import ModelSettings

_REGION_PATTERN = r"[a-z]+(-[a-z0-9]+)*"
# The last is that of Azure API Management.
_CREDENTIAL_HEADERS = frozenset(
    {"authorization", "api-key", "x-api-key", "x-goog-api-key", "ocp-apim-subscription-key"}
)


class CloudOptions(Struct, frozen=True):
    """The arguments of a `Model` that a cloud reads. `model` is its name without the prefix."""

    model_name: str
    model: str
    base_model: str | None
    base_url: str | None
    region: str | None
    project: str | None
    credentials: Any
    api_key: str | ApiKeyFunction | None
    extra_headers: dict[str, str]


class Cloud(ABC):
    """One model's route through a cloud. Only `preset` is evaluated before the first call.

    Attributes:
        option_names: Those of `region`, `project` and `credentials` that the cloud uses.
        host_pattern: Matches the cloud's own hosts, which may receive the ambient credentials.
        preset: The prefix's preset, adjusted to the API that serves the model.
    """

    option_names: ClassVar[tuple[str, ...]]
    host_pattern: ClassVar[str]

    def __init__(self, preset: Preset, options: CloudOptions) -> None:
        self.preset = preset
        self.options = options
        for name in "region", "project":
            if getattr(options, name) is not None and name not in self.option_names:
                raise UsageError(f"{options.model_name} does not use {name}=. Remove it.")
        if options.api_key is not None and options.credentials is not None:
            raise UsageError(f"{options.model_name} has api_key= and credentials=. Remove one.")

    def get_catalog_name(self) -> str:
        """Return the name of the model in the price catalog."""
        return self.options.base_model or self.options.model

    def resolve_base_url(self) -> str:
        """Return `base_url`, else the URL in the preset's variable, else the cloud's default."""
        url = self.options.base_url
        if not (url or read_first_variable(self.preset.base_url_variable)):
            url = self._build_default_url()
        return credentials.resolve_base_url(self.options.model_name, self.preset, url)

    def _build_default_url(self) -> str | None:
        """Return the base URL for the region, or None if each user has their own."""
        return None

    def get_path_prefix(self) -> str:
        """Return the part of the request path between the API's version and the protocol's path."""
        return ""

    def create_protocol(self, settings: ModelSettings) -> WireProtocol | None:
        """Return the cloud's variant of the preset's protocol, or None if it has none."""
        return None

    def _may_receive_environment_key(self, base_url: str) -> bool:
        """Return whether the preset's key variables may be sent to `base_url`."""
        return self._is_trusted_url(base_url)

    @abstractmethod
    def _create_library_authorizer(self, base_url: str) -> Authorizer[Any]:
        """Return the authorizer that uses `credentials`, or else the library's default chain."""

    def resolve_authentication(
        self, base_url: str
    ) -> tuple[dict[str, str], Authorizer[Any] | None]:
        """Return the constant headers and any authorizer for `base_url`, if there is no `api_key`.

        `credentials` comes first, then a key in the environment or in `extra_headers`, and then
        the library's default credentials.
        """
        model_name = self.options.model_name
        uses_defaults = self.options.credentials is None
        api_key = None if uses_defaults and self._may_receive_environment_key(base_url) else ""
        headers = credentials.build_auth_headers(
            model_name, self.preset, base_url, api_key, self.options.extra_headers
        )
        if uses_defaults and self._has_credential_header(headers, base_url):
            return headers, None
        if uses_defaults and not self._is_trusted_url(base_url):
            raise UsageError(
                f"{model_name} needs an API key for {urlsplit(base_url).hostname}. This machine's "
                "credentials are sent only to the cloud's own HTTPS hosts. Pass api_key= or "
                f"credentials=, or put the URL in {self.preset.base_url_variable}."
            )
        credentials.check_url_has_no_credentials(model_name, base_url, [AUTHORIZATION_HEADER])
        return headers, self._create_library_authorizer(base_url)

    def _has_credential_header(self, header_names: Iterable[str], base_url: str) -> bool:
        """Return whether one of `header_names` replaces the default credentials at `base_url`.

        A gateway that may not receive those credentials can name its key's header freely.
        """
        if self._is_trusted_url(base_url):
            return not _CREDENTIAL_HEADERS.isdisjoint(map(str.lower, header_names))
        return credentials.has_secret_header(header_names)

    def _is_trusted_url(self, base_url: str) -> bool:
        """Return whether `base_url` is the cloud's, the environment's or this machine's."""
        parts = urlsplit(base_url)
        host = parts.hostname or ""
        is_cloud_host = parts.scheme == "https" and re.fullmatch(self.host_pattern, host)
        return bool(is_cloud_host) or credentials.is_environment_or_local_host(self.preset, host)


def read_first_variable(*names: str) -> str | None:
    """Return the value of the first of the environment variables `names` that is not blank."""
    return next(filter(None, (os.environ.get(name, "").strip() for name in names)), None)


def validate_region(region: object) -> str:
    """Return `region` in lower case. It becomes part of a host name, so it must be one label."""
    if not (isinstance(region, str) and re.fullmatch(_REGION_PATTERN, region.strip().lower())):
        raise UsageError(
            f"The region must be a name such as us-east-1 or europe-west4, got {region!r:.80}."
        )
    return region.strip().lower()


def require_modules(feature: str, extra: str, *module_names: str) -> None:
    """Raise `MissingExtra` for `feature` unless all of `module_names` are installed."""
    try:
        is_installed = all(map(find_spec, module_names))
    except ModuleNotFoundError:  # The parent package of a module is missing.
        is_installed = False
    if not is_installed:
        raise MissingExtra(feature, extra)
