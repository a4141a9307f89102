"""A real model on a real Ollama server. The model is tiny, so it needs few-shot examples."""

import json
import os
import subprocess
import sys

import pytest
from support.ollama import MODEL, run_ollama_server

from turnkeep import Agent, Limits, Model, events, tool
from turnkeep.interchange import from_openai

pytestmark = pytest.mark.services


@pytest.fixture(scope="module")
def ollama_url(tmp_path_factory):
    with run_ollama_server(tmp_path_factory.mktemp("ollama")) as url:
        yield url


def make_few_shot_history():
    messages = []
    for index, (a, b) in enumerate([(2, 9), (40, 17), (305, 120), (8, 64)]):
        function = {"name": "add", "arguments": json.dumps({"a": a, "b": b})}
        messages += [
            {"role": "user", "content": f"Add {a} and {b}."},
            {"role": "assistant", "tool_calls": [{"id": f"c{index}", "function": function}]},
            {"role": "tool", "tool_call_id": f"c{index}", "content": str(a + b)},
            {"role": "assistant", "content": f"It is {a + b}."},
        ]
    return from_openai(messages)


@pytest.mark.parametrize(
    ("prefix", "path"), [("ollama", "/v1"), ("openai", "/v1"), ("anthropic", "")]
)
async def test_a_real_model_streams_a_tool_calling_turn(ollama_url, tmp_path, prefix, path):
    added = []

    @tool(effect="read")
    def add(a: int, b: int) -> int:
        """Add two integers."""
        added.append((a, b))
        return a + b

    model = Model(f"{prefix}:{MODEL}", base_url=ollama_url + path, temperature=0, max_tokens=60)
    limits = Limits(model_turns=3)
    async with Agent(model, tools=[add], store=tmp_path / "journal.db", limits=limits) as agent:
        conversation = agent.conversation("sums")
        await conversation.add_history(make_few_shot_history())
        received_events = [event async for event in conversation.stream("Add 21 and 34.")]

    result = received_events[-1].result
    assert added == [(21, 34)]
    assert "55" in result.output
    deltas = [event.text for event in received_events if isinstance(event, events.TextDelta)]
    assert len(deltas) > 1
    assert "".join(deltas) == result.output
    assert result.usage.input_tokens > 400
    assert result.usage.output_tokens > 10
    assert not [event for event in received_events if isinstance(event, events.Notice)]


AGENT_SOURCE = f'''
from pathlib import Path
from turnkeep import Agent, Model

def add(a: int, b: int) -> int:
    """Add two integers."""
    with Path("added.txt").open("a") as file:
        print(a, b, file=file)
    return a + b

model = Model("ollama:{MODEL}", temperature=0, max_tokens=60)
agent = Agent(model, tools=[add], store="journal.db")
'''


async def test_a_real_model_completes_a_tool_calling_turn_through_the_cli(ollama_url, tmp_path):
    (tmp_path / "sums.py").write_text(AGENT_SOURCE)
    async with Agent(f"ollama:{MODEL}", store=tmp_path / "journal.db") as agent:
        await agent.conversation("sums").add_history(make_few_shot_history())
    command = ["run", "--agent", "sums:agent", "--id", "sums", "Add 21 and 34."]
    env = {name: value for name, value in os.environ.items() if not name.startswith("XDG_")}

    process = subprocess.run(
        [sys.executable, "-m", "turnkeep", *command],
        cwd=tmp_path,
        env=env | {"OLLAMA_HOST": ollama_url, "HOME": str(tmp_path)},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
    )

    assert process.returncode == 0, process.stderr
    assert "55" in process.stdout
    assert (tmp_path / "added.txt").read_text() == "21 34\n"


PAGE = "The quick brown fox jumps over the lazy dog, again and again. " * 10


async def create_long_conversation(agent, page_count):
    conversation = agent.conversation()
    pair = [{"role": "user", "content": PAGE}, {"role": "assistant", "content": "I see."}]
    await conversation.add_history(from_openai(pair * page_count))
    return conversation


@pytest.mark.parametrize(("page_count", "context_window"), [(8, None), (20, 32_768)])
async def test_the_response_to_a_truncated_prompt_is_discarded(
    ollama_url, page_count, context_window
):
    model = Model(
        f"ollama:{MODEL}", base_url=ollama_url, max_tokens=2, context_window=context_window
    )
    async with Agent(model, compaction=False) as agent:
        result = await (await create_long_conversation(agent, page_count)).run("Say hi.")

    assert (result.failure.kind, model.context_window) == ("context_overflow", 1024)
    assert "OLLAMA_CONTEXT_LENGTH" in result.failure.message


async def test_a_loss_that_the_token_count_does_not_show_is_detected(ollama_url):
    # Each digit is a token, so this history is short in characters but exceeds the window.
    call = {"id": "c", "function": {"name": "read", "arguments": '{"page": 1}'}}
    history = [
        {"role": "user", "content": "1234567890" * 100},
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "c", "content": "1234567890" * 20},
        {"role": "assistant", "content": "Read."},
    ]
    model = Model(f"ollama:{MODEL}", base_url=ollama_url, max_tokens=2)
    async with Agent(model, compaction=False) as agent:
        conversation = agent.conversation()
        await conversation.add_history(from_openai(history))
        assert (await conversation.run("Say hi.")).failure.kind == "context_overflow"
        assert (await agent.run("Say hello. " * 100)).failure is None


async def test_a_truncated_prompt_is_compacted_and_sent_again(ollama_url):
    model = Model(f"ollama:{MODEL}", base_url=ollama_url, temperature=0, max_tokens=30)
    async with Agent(model, limits=Limits(model_turns=1)) as agent:
        conversation = agent.conversation()
        call = {"id": "c", "function": {"name": "read", "arguments": "{}"}}
        history = [
            {"role": "user", "content": "Read."},
            {"role": "assistant", "tool_calls": [call]},
        ]
        history += [{"role": "tool", "tool_call_id": "c", "content": PAGE * 20}]
        await conversation.add_history(from_openai(history))
        received_events = [type(event) async for event in conversation.stream("Say hi.")]
        sent = await conversation.sent(0)

    assert events.ContextCompacted in received_events
    assert (
        sum(len(result.content) for message in sent.messages for result in message.tool_results)
        < 3000
    )
