"""The part of the crash workload that uses real files and processes.

One turn edits files, runs commands, calls an MCP server, runs hooks, is steered and is compacted.
The conversation is then forked, the fork runs a turn, and both turns' edits are undone.
"""

import os
import re
import sys
from contextlib import suppress
from pathlib import Path

from support.logged import SIGNING_KEY, LoggedWorkload
from turnkeep import Agent, Hook, HookResult, ToolContext, tool
from turnkeep.errors import ConversationNotFound
from turnkeep.gate.command_hooks import CommandHook
from turnkeep.journal import records
from turnkeep.mcp import MCPServer
from turnkeep.messages import describe_pairing_error
from turnkeep.testing import ScriptedModel, call
from turnkeep.workspace import Workspace

MCP_SERVER_SCRIPT = Path(__file__).with_name("mcp_server.py")
ORIGINAL_CONTENT = "DB_PASSWORD=hunter2\nEND\n"
# Unless it is killed, this command outlives its parent process by ten minutes.
ORPHAN_COMMAND = "echo bare >> ran.txt; sleep 0.02; kill -0 $PPID 2>/dev/null || sleep 600"


def make_edit_call(line):  # a second run would add the line again
    return call("edit_file", path="list.txt", old_string="END", new_string=f"{line}\nEND")


SCRIPT = [
    [call("read_file", path="list.txt"), call("page", number=0)],
    [make_edit_call("one"), call("write_file", path="new/notes.txt", content="notes")],
    [call("shell", command="echo boxed >> ran.txt")],
    [call("shell", command="echo forbidden >> ran.txt"), call("mcp__demo__echo", n=1)],
    [call("shell", command=ORPHAN_COMMAND, unsandboxed=True)],
    *([call("page", number=number)] for number in range(1, 6)),
    [make_edit_call("two")],
    "not JSON",
    '{"step": 12}',  # which the stop hook sends back
    '{"step": 13}',
    [make_edit_call("forked")],
    '{"step": 15}',
    '{"step": 16}',
]


class FilesystemWorkload(LoggedWorkload):
    def __init__(self, directory, step_delay):
        super().__init__(directory, step_delay)
        self.root = directory / "project"
        self.root.mkdir()
        (self.root / "list.txt").write_text(ORIGINAL_CONTENT)
        self.workspace = Workspace(self.root, state_dir=directory / "state")
        self.tools = self.workspace.tools

    def respond(self, request):
        """Return the next response. Each holds its script index, as compaction drops old ones."""
        if not request.tools:
            self.append_log("summary", "")
            return "Work is under way."
        responses = [message.text for message in request.messages if message.role == "assistant"]
        step = int(re.search(r"\d+", responses[-1])[0]) + 1 if responses else 0
        self.append_log("model", f"step {step}", steers=find_steering_tokens(request.messages))
        line = SCRIPT[step]
        prefix = f"Step {step} {os.urandom(4).hex()}. "
        if isinstance(line, str):
            return line if line.startswith("{") else prefix + line
        return [prefix + "Thinking aloud. " * 150, *line]

    def build_agent(self):
        @tool(effect="read")
        def page(context: ToolContext, number: int):
            self.append_log("read", context.call_id)
            return f"Page {number}. " * 200

        def increment_argument(event):
            return HookResult(args={"n": event.args["n"] + 1})  # not idempotent

        def block_first_answer(event):
            return None if event.repeated else HookResult(block="Count again.")

        server = MCPServer(
            "demo", command=sys.executable, args=["-S", MCP_SERVER_SCRIPT, self.directory]
        )
        return Agent(
            ScriptedModel(then=self.respond, context_window=6000),
            name="filesystem",
            tools=[*self.tools, page, server],
            store=self.directory / "journal.db",
            output={"type": "object", "required": ["step"]},
            hooks=[
                Hook("before_tool", increment_argument, tools="mcp__*"),
                Hook("stop", block_first_answer),
                CommandHook("PreToolUse", "! grep -q forbidden || exit 2", matcher="Bash"),
            ],
            signing_key=SIGNING_KEY,
        )

    def read_if_exists(self, path):
        return path.read_text() if path.exists() else ""

    def make_decisions(self, result):
        yield from (question.approve() for question in result.pending_approvals)
        for unknown in result.unknown_outcomes:
            self.append_log("unknown", "", tool=unknown.tool)
            if unknown.tool == "shell":
                was_executed = unknown.args["command"].split()[1] in self.read_if_exists(
                    self.root / "ran.txt"
                )
            else:
                assert unknown.tool == "mcp__demo__echo", "an edit reconciles its own outcome"
                was_executed = bool(self.read_if_exists(self.directory / "calls"))
            yield unknown.settle("It went through.") if was_executed else unknown.retry()

    async def run_turn(self, conversation, prompt):
        result = await conversation.run(prompt, key=prompt)
        while result.status == "paused":
            if not self.read_log("steered"):
                await conversation.steer(steer := f"steer-{os.urandom(4).hex()}")
                self.append_log("steered", "", steer=steer)
            result = await conversation.resume(self.make_decisions(result))
        return result

    async def list_finished_operations(self, agent):
        operations = []
        for name in ("shop", "copy"):
            with suppress(ConversationNotFound):
                for _, record in await agent.conversation(name).records():
                    if isinstance(record, records.ToolFinished):
                        operations.append(record.call_id)
                    elif isinstance(record, records.ModelResponded):
                        step = re.search(r"\d+", record.response.text)[0]
                        operations.append(f"step {step}")
        return operations

    async def run(self):
        """Run the workload to completion, resuming from wherever the last attempt stopped."""
        async with self.build_agent() as agent:
            conversation, copy = agent.conversation("shop"), agent.conversation("copy")
            self.append_log("start", "", finished=await self.list_finished_operations(agent))
            first = await self.run_turn(conversation, "Tidy up.")
            assert first.output == {"step": 13}, first.explain()
            if await copy.summary() is None:
                await conversation.fork("copy")
            second = await self.run_turn(copy, "Once more.")
            assert second.output == {"step": 16}, second.explain()
            if not self.read_log("undoing"):
                self.append_log("undoing", "", files=self.snapshot_files())
            assert not (await self.workspace.undo(copy, second.turn_id)).kept
            assert not (await self.workspace.undo(conversation, first.turn_id)).kept

    def snapshot_files(self):
        paths = self.root.rglob("*")
        return {
            str(path.relative_to(self.root)): path.is_dir() or path.read_text() for path in paths
        }

    async def assert_invariants(self):
        (undoing,) = self.read_log("undoing")
        command_files = {"ran.txt": "boxed\nbare\n"}
        edited_files = {"list.txt": ORIGINAL_CONTENT.replace("END", "one\ntwo\nforked\nEND")}
        created_files = {"new": True, "new/notes.txt": "notes"}
        assert undoing["files"] == edited_files | created_files | command_files, (
            f"each write happens once: {undoing}"
        )
        assert self.snapshot_files() == {"list.txt": ORIGINAL_CONTENT}, (
            f"undo is complete: {self.snapshot_files()}"
        )
        assert self.read_if_exists(self.directory / "calls") == "echo\n", (
            "the server is called once"
        )
        self.assert_no_lost_or_repeated_work()

        async with self.build_agent() as agent:
            for name in ("copy", "shop"):
                conversation = agent.conversation(name)
                await conversation.verify()
                assert describe_pairing_error(await conversation.messages()) is None
            journal = [record for _, record in await conversation.records()]
            steers = find_steering_tokens(await conversation.messages())
        assert "hunter2" not in repr(journal)
        assert any(isinstance(r, records.Compacted) and r.summary for r in journal)
        starts = [r for r in journal if isinstance(r, records.ToolStarted)]
        assert {start.args["n"] for start in starts if start.tool == "mcp__demo__echo"} == {2}
        (steered,) = self.read_log("steered")
        assert steers.count(steered["steer"]) == 1, "a steer is neither lost nor repeated"
        assert any(steered["steer"] in line.get("steers", ()) for line in self.read_log("model"))


def find_steering_tokens(messages):
    return [token for message in messages for token in re.findall(r"steer-\w+", message.text)]
