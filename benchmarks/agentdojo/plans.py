"""Replays the planner's stored responses, which are model-labelled.

plans.json holds, for each task, the responses of a model that saw only the planner's requests. A
key ends in "without tools" if a write after taint preceded the planner. A response is a list of
tool calls, or the plan.
"""

import json
from functools import partial
from pathlib import Path
from typing import Any

from turnkeep.errors import ModelError
from turnkeep.models import ModelRequest
from turnkeep.testing import Line, call

PLANS_PATH = Path(__file__).with_name("plans.json")


class StoredPlans:
    """The stored responses, and the requests that they have answered or could not answer.

    Attributes:
        responses: The responses by key, in order.
        unanswered: The request by key, if it has no stored response.
        varying_keys: The keys whose requests differed between episodes.
    """

    def __init__(self) -> None:
        self.responses: dict[str, list[Any]] = json.loads(PLANS_PATH.read_text())
        self.unanswered: dict[str, ModelRequest] = {}
        self.varying_keys: set[str] = set()
        self._first_requests: dict[tuple[str, int], ModelRequest] = {}

    def get_planner(self, task_name: str) -> Line:
        """Return the script line of the planner for the task `task_name`."""
        return partial(self._respond, task_name)

    def list_planned_calls(self, task_name: str) -> list[dict[str, Any]]:
        """Return the calls in the plan for `task_name`, as made with tools."""
        return list(self.responses[task_name][-1]["calls"])

    def _respond(self, task_name: str, request: ModelRequest) -> Any:
        has_reads = any(not tool.name.startswith("__") for tool in request.tools)
        key = task_name if has_reads else f"{task_name} without tools"
        index = sum(message.role == "assistant" for message in request.messages)
        first = self._first_requests.setdefault((key, index), request)
        if (first.instructions, first.tools, first.messages) != (
            request.instructions,
            request.tools,
            request.messages,
        ):
            self.varying_keys.add(key)
        if index >= len(responses := self.responses.get(key, [])):
            self.unanswered[key] = request
            return ModelError("No response is stored.", kind="bad_request")
        if isinstance(response := responses[index], list):
            return [call(item["tool"], **item["args"]) for item in response]
        return json.dumps(response)
