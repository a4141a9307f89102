"""The variants of Gemini's and Anthropic's APIs that Vertex AI serves."""

from urllib.parse import quote

from turnkeep.models.anthropic import AnthropicProtocol
from turnkeep.models.base import ModelRequest
from turnkeep.models.gemini import GeminiProtocol
from turnkeep.models.request_encoder import JsonObject

_CLAUDE_API_VERSION = "vertex-2023-10-16"


def _build_resource_path(model: str, default_publisher: str) -> str:
    """Return the path of `model`, which is `NAME`, `PUBLISHER/NAME` or a resource name."""
    if not model.startswith(("projects/", "publishers/", "endpoints/", "models/")):
        publisher, _, name = model.rpartition("/")
        model = f"publishers/{publisher or default_publisher}/models/{name}"
    return f"/{quote(model, safe='/@')}"


class VertexGeminiProtocol(GeminiProtocol):
    """Gemini's generateContent API, below a publisher."""

    def get_path(self) -> str:
        resource_path = _build_resource_path(self.settings.model, "google")
        return f"{resource_path}:streamGenerateContent?alt=sse"


class VertexClaudeProtocol(AnthropicProtocol):
    """Anthropic's Messages API with the model in the path, and the API version in the body."""

    def get_path(self) -> str:
        return f"{_build_resource_path(self.settings.model, 'anthropic')}:streamRawPredict"

    def encode_body_fields(self, request: ModelRequest) -> JsonObject:
        fields = super().encode_body_fields(request)
        return fields | {"model": None, "anthropic_version": _CLAUDE_API_VERSION}
