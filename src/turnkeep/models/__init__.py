"""The `Provider` interface that the agent loop calls, and `Model`, its implementation over HTTP."""

from turnkeep.models.base import ModelRequest, Provider
from turnkeep.models.model import Model
from turnkeep.models.prices import Price
from turnkeep.models.profiles import Effort, ModelProfile

__all__ = ["Effort", "Model", "ModelProfile", "ModelRequest", "Price", "Provider"]
