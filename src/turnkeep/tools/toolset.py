"""The base class for dynamic collections of tools."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

from turnkeep._internal.callbacks import MaybeAsync
from turnkeep.tools.definition import Tool


class Toolset(ABC):
    """A source of tools that are known only at run time, such as those of an MCP server."""

    @abstractmethod
    def tools(self, *args: Any, **kwargs: Any) -> MaybeAsync[Sequence[Tool[..., Any]]]:
        """Return the current tools. This is called each time a turn starts or resumes.

        Define it, synchronous or async, as `tools(self)`, or as `tools(self, deps)` to receive the
        turn's deps.

        Args:
            *args: The turn's deps, if the override has a parameter for them.
            **kwargs: The same, if that parameter is keyword-only.
        """

    async def aclose(self) -> None:  # noqa: B027
        """Release the toolset's resources. This is called when the agent closes."""


class RemoteToolset(Toolset):
    """A toolset that another party defines, and can change during a turn."""

    @property
    @abstractmethod
    def revision(self) -> int:
        """A counter. After it changes, the tools are listed again before the next model request."""

    @property
    @abstractmethod
    def usage_notes(self) -> str:
        """That party's text on all of the tools, which has the authority of a tool description."""
