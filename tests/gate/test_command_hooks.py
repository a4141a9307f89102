import asyncio
import json
import os
import shlex

import pytest

from turnkeep import Agent
from turnkeep.errors import PromptBlocked
from turnkeep.gate.command_hooks import CommandHook
from turnkeep.testing import ScriptedModel, call


def build_echo_command(**reply):
    """Return a shell command that prints `reply` as JSON."""
    return f"echo {shlex.quote(json.dumps(reply))}"


@pytest.fixture
def run_turn(tmp_path):
    """Runs a turn with one hook, and returns its result, the written paths and the last request."""

    async def run(event, command, **options):
        written_paths = []

        async def write_file(path: str, content: str):
            written_paths.append(path)
            return "raw output"

        model = ScriptedModel(call("write_file", path="a", content="x"), then="done")
        hook = CommandHook(event, command, project=tmp_path, **options)
        result = await Agent(model, tools=[write_file], hooks=[hook]).run("go")
        return result, written_paths, repr(model.requests[-1].messages)

    return run


@pytest.mark.parametrize(
    "command",
    [
        "echo no >&2; exit 2",
        "exit 1",
        "no-such-program",
        "echo '{broken'",
        "echo other output; "
        + build_echo_command(hookSpecificOutput={"permissionDecision": "deny"}),
        build_echo_command(hookSpecificOutput={"permissionDecision": "Deny"}),
        build_echo_command(decision="block"),
        build_echo_command(**{"continue": False}),
    ],
)
async def test_a_blocking_reply_or_a_command_failure_denies_the_call(run_turn, command):
    _, written_paths, sent_messages = await run_turn("PreToolUse", command)
    assert written_paths == [] and "outcome='denied'" in sent_messages


async def test_a_timeout_denies_the_call_and_kills_the_process_group(run_turn, tmp_path):
    os.mkfifo(tmp_path / "alive")
    reader = os.open(tmp_path / "alive", os.O_RDONLY | os.O_NONBLOCK)
    _, written_paths, _ = await run_turn("PreToolUse", "sleep 600 > alive & wait", timeout=0.3)
    os.set_blocking(reader, True)
    assert await asyncio.to_thread(os.read, reader, 1) == b"" and written_paths == []
    os.close(reader)


async def test_a_command_receives_protocol_names_and_no_api_key(run_turn, tmp_path, monkeypatch):
    monkeypatch.setenv("SOME_API_KEY", "hunter2")
    rewrite = build_echo_command(
        hookSpecificOutput={"updatedInput": {"file_path": "b", "content": ""}}
    )
    _, written_paths, _ = await run_turn(
        "PreToolUse", f"cat > in; env > env; {rewrite}", matcher="Edit|Write"
    )
    payload = json.loads((tmp_path / "in").read_text())
    assert (payload["tool_name"], payload["tool_input"]["file_path"]) == (
        "Write",
        str(tmp_path / "a"),
    )
    assert written_paths == ["b"] and "hunter2" not in (tmp_path / "env").read_text()


@pytest.mark.parametrize(
    ("matcher", "run_count"), [("Bash", 1), ("Wri", 1), ("Wri.*", 0), ("write_file", 0)]
)
async def test_a_matcher_selects_tools_by_exact_name_or_regex(run_turn, matcher, run_count):
    assert len((await run_turn("PreToolUse", "exit 2", matcher=matcher))[1]) == run_count


async def test_permission_decision_ask_pauses_the_turn(run_turn):
    result, _, _ = await run_turn(
        "PreToolUse", build_echo_command(hookSpecificOutput={"permissionDecision": "ask"})
    )
    assert result.status == "paused"


async def test_post_tool_use_exit_2_is_feedback_and_a_failure_withholds_the_result(run_turn):
    _, _, sent_messages = await run_turn("PostToolUse", "echo lint it >&2; exit 2")
    assert "raw output" in sent_messages and "lint it" in sent_messages
    assert "raw output" not in (await run_turn("PostToolUse", "cat >&2; exit 1"))[2]
    replace_output = build_echo_command(hookSpecificOutput={"updatedToolOutput": "cleaned"})
    assert "content='cleaned'" in (await run_turn("PostToolUse", replace_output))[2]


async def test_a_prompt_hook_adds_context_or_blocks(run_turn):
    assert "on branch x" in (await run_turn("UserPromptSubmit", "echo on branch x"))[2]
    with pytest.raises(PromptBlocked, match="not now"):
        await run_turn("UserPromptSubmit", "echo not now >&2; exit 2")


async def test_a_stop_hook_sends_the_model_back_and_a_crash_fails_the_turn(run_turn):
    block_once = """grep -q '"stop_hook_active":true' || { echo run the tests >&2; exit 2; }"""
    result, _, sent_messages = await run_turn("Stop", block_once)
    assert result.status == "completed" and "run the tests" in sent_messages
    assert (await run_turn("Stop", "exit 1"))[0].status == "failed"


def test_the_default_timeout_is_that_of_claude_code():
    assert CommandHook("PreToolUse", "true").timeout == 600
