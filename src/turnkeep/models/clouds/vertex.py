"""Google's Vertex AI: which publisher's API serves a model, and at which URL."""

import re
from functools import cached_property
from typing import Any
from urllib.parse import quote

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
from turnkeep.models.presets import AUTHORIZATION_HEADER, PRESETS, Preset
from turnkeep.models.request_encoder import WireProtocol
from turnkeep.models.settings import ModelSettings
lazy from turnkeep.models.clouds.google_tokens import PROJECT_PLACEHOLDER, GoogleAuthorizer
lazy from turnkeep.models.clouds.vertex_protocols import VertexClaudeProtocol, VertexGeminiProtocol

_MULTI_REGIONS = ("us", "eu")
_MAX_CLAUDE_REQUEST_BYTES = 30_000_000


class Vertex(Cloud):
    """Claude through `streamRawPredict`, and other models through `streamGenerateContent`."""

    option_names = ("region", "project")
    host_pattern = r"([a-z0-9-]+-)?aiplatform[a-z0-9.-]*\.googleapis\.com"

    def __init__(self, preset: Preset, options: CloudOptions) -> None:
        super().__init__(preset, options)
        self._is_claude = self.get_catalog_name().lower().startswith("claude")
        self._resource_match = re.match(r"projects/[^/]+/locations/([^/]+)/", options.model)
        if self._is_claude:
            self.preset = replace(
                preset,
                protocol="anthropic",
                base_url_variable=preset.claude_url_variable,
                api_path="/v1",
                key_header=AUTHORIZATION_HEADER,
                media_type_prefixes=PRESETS["anthropic"].media_type_prefixes,
                profile_overrides={"max_request_bytes": _MAX_CLAUDE_REQUEST_BYTES},
            )

    def get_catalog_name(self) -> str:
        return super().get_catalog_name().rpartition("/")[2]

    def _build_default_url(self) -> str:
        if self._region == "global":
            return "https://aiplatform.googleapis.com"
        if self._region in _MULTI_REGIONS:
            return f"https://aiplatform.{self._region}.rep.googleapis.com"
        return f"https://{self._region}-aiplatform.googleapis.com"

    def get_path_prefix(self) -> str:
        if self._resource_match:
            return ""
        variables = ("ANTHROPIC_VERTEX_PROJECT_ID",) if self._is_claude else ()
        project = self.options.project or read_first_variable(*variables, "GOOGLE_CLOUD_PROJECT")
        options = self.options
        has_library_credentials = options.credentials is not None or (
            options.api_key is None
            and not self._has_credential_header(options.extra_headers, self.resolve_base_url())
        )
        if not (project or has_library_credentials):
            if self._is_claude or not isinstance(options.api_key, str):
                raise UsageError(
                    f"{self.options.model_name} needs a project. Set GOOGLE_CLOUD_PROJECT, or pass "
                    "project=."
                )
            return ""  # In express mode, the API key implies the project.
        segment = quote(str(project), safe=":") if project else PROJECT_PLACEHOLDER
        return f"/projects/{segment}/locations/{self._region}"

    def create_protocol(self, settings: ModelSettings) -> WireProtocol:
        protocol_class = VertexClaudeProtocol if self._is_claude else VertexGeminiProtocol
        return protocol_class(settings, is_first_party_endpoint=True)

    def _create_library_authorizer(self, base_url: str) -> Authorizer[Any]:
        require_modules(self.options.model_name, "vertex", "google.auth", "requests")
        return GoogleAuthorizer(self.options.model_name, self.options.credentials)

    @cached_property
    def _region(self) -> str:
        """The location that the model's resource name, `region` or the environment gives."""
        variables = ("CLOUD_ML_REGION",) if self._is_claude else ()
        return validate_region(
            (self._resource_match and self._resource_match[1])
            or self.options.region
            or read_first_variable(*variables, "GOOGLE_CLOUD_LOCATION")
            or "global"
        )
