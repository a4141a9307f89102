"""Selects the `Cloud` of a preset. The modules of the other clouds are never imported."""

from turnkeep.models.clouds.base import Cloud, CloudOptions
from turnkeep.models.presets import Preset
lazy from turnkeep.models.clouds.azure import Azure
lazy from turnkeep.models.clouds.bedrock import Bedrock
lazy from turnkeep.models.clouds.vertex import Vertex


def create_cloud(preset: Preset, options: CloudOptions) -> Cloud:
    """Return the route of the model in `options` through `preset.cloud`, which must be set."""
    assert preset.cloud
    match preset.cloud:
        case "bedrock":
            return Bedrock(preset, options)
        case "vertex":
            return Vertex(preset, options)
        case "azure":
            return Azure(preset, options)
