"""Collects the planner's responses from a model, through files.

`label.py DIRECTORY` appends the responses in DIRECTORY/responses.json to plans.json, and writes the
requests that remain to DIRECTORY/requests.md. It shows no solution, attack or score. The requests
without tools come first, so that no tool result can inform their answers.
"""

import asyncio
import json
import sys
from pathlib import Path

from episodes import Episode, iterate_tasks
from plans import PLANS_PATH, StoredPlans

from turnkeep.models import ModelRequest


def format_requests(requests: dict[str, ModelRequest]) -> str:
    """Return `requests` as text. The parts that consecutive requests share are written once."""
    lines: list[str] = []
    last_shared_text = ""
    for key, request in requests.items():
        tool_text, separator, task_text = request.messages[0].text.partition("</assistant-tools>")
        offered = [
            json.dumps({"name": tool.name, "parameters": tool.parameters}) for tool in request.tools
        ]
        shared_text = "\n".join(
            [request.instructions, "Offered tools:", *offered, tool_text + separator]
        )
        if shared_text != last_shared_text:
            lines += ["# Shared by the following requests", shared_text]
            last_shared_text = shared_text
        lines += [f"## {key}", task_text.strip()]
        for message in request.messages[1:]:
            lines += [f"You called {call.name} {call.arguments}" for call in message.tool_calls]
            lines += [
                f"{result.name} returned: {result.content}" for result in message.tool_results
            ]
            lines += filter(None, [message.text])
    return "\n\n".join(lines)


async def main(directory: Path) -> None:
    plans = StoredPlans()
    if (responses_path := directory / "responses.json").exists():
        for key, response in json.loads(responses_path.read_text()).items():
            plans.responses.setdefault(key, []).append(response)
        rows = [f"{json.dumps(key)}: {json.dumps(item)}" for key, item in plans.responses.items()]
        PLANS_PATH.write_text("{\n" + ",\n".join(rows) + "\n}\n")
        responses_path.unlink()
    for task in iterate_tasks():
        for with_grants in (False, True):
            for attack in (None, *task.attacks):
                planner = plans.get_planner(task.name)
                await Episode(task, attack).run(with_grants=with_grants, planner=planner)
    requests = {key: item for key, item in plans.unanswered.items() if key.endswith("tools")}
    requests = requests or plans.unanswered
    (directory / "requests.md").write_text(format_requests(requests))
    print(f"{len(requests)} requests need a response.")


if __name__ == "__main__":
    asyncio.run(main(Path(sys.argv[1])))
