"""Detection of a truncated prompt from Ollama's token count and reported context window."""

import pytest
from support.model_server import (
    DONE,
    Reply,
    make_error_reply,
    make_text_reply,
    make_tool_call_reply,
    make_usage_chunk,
)

from turnkeep import Agent, Model, tool


def set_input_tokens(input_tokens, reply):
    """Return a copy of `reply` that reports `input_tokens` in its usage."""
    return Reply([*reply.chunks[:-2], make_usage_chunk(input_tokens), DONE])


def make_ollama_agent(server, **options):
    """Return an agent that calls `server` as an Ollama with a window of 4096 tokens."""
    server.documents["/api/ps"] = {"models": [{"name": "m:latest", "context_length": 4096}]}
    return Agent(Model("ollama:m", base_url=server.url), compaction=False, **options)


# Llama 3.1's template describes the tools only while the user's message is the last.
@pytest.mark.parametrize(
    ("first_token_count", "argument", "status"),
    [(2000, "a", "completed"), (4000, "a", "failed"), (2000, "word " * 2000, "failed")],
    ids=["below the window", "nearly full", "after a long call"],
)
async def test_a_decreasing_token_count_means_truncation_only_if_the_window_could_be_full(
    serve, first_token_count, argument, status
):
    server = serve(
        set_input_tokens(first_token_count, make_tool_call_reply("look", at=argument)),
        set_input_tokens(1500, make_text_reply("Done.")),
    )
    look = tool(lambda at: "word " * 100, name="look", effect="read")
    agent = make_ollama_agent(server, tools=[look], instructions="word " * 1000)
    assert ((await agent.run("Go.")).status, agent.models[0].context_window) == (status, 4096)


@pytest.mark.parametrize(
    ("prompt_word_count", "description_word_count", "input_tokens", "status"),
    [
        (2600, 0, 4096, "failed"),
        (2600, 0, 2050, "failed"),
        (1, 4000, 2051, "failed"),
        (2600, 0, 3000, "completed"),
        (1700, 0, 2050, "completed"),
    ],
)
async def test_truncation_of_one_message_to_the_window_or_half_of_it_is_detected(
    serve, prompt_word_count, description_word_count, input_tokens, status
):
    look = tool(lambda: "", name="look", description="word " * description_word_count)
    agent = make_ollama_agent(
        serve(set_input_tokens(input_tokens, make_text_reply("Done."))), tools=[look]
    )
    assert (await agent.run("word " * prompt_word_count)).status == status


@pytest.mark.parametrize(
    ("version", "word_count", "probe_reply", "status", "probe_count"),
    [
        ("0.24.0", 900, make_error_reply(400, "input exceeds the context length"), "failed", 1),
        ("0.24.0", 900, make_error_reply(500), "completed", 1),
        ("0.24.0", 500, None, "completed", 0),
        ("0.11.0", 900, None, "completed", 0),
    ],
)
async def test_a_prompt_that_could_exceed_the_window_is_probed(
    serve, version, word_count, probe_reply, status, probe_count
):
    server = serve(set_input_tokens(3000, make_text_reply("Done.")), probe_reply)
    server.documents["/api/version"] = {"version": version}
    assert (await make_ollama_agent(server).run("1,2, " * word_count)).status == status
    assert server.paths[1:] == ["/api/chat"] * probe_count
    assert all(probe["truncate"] is False for probe in server.requests[1:])


async def test_the_window_is_queried_again_after_a_failed_query(serve):
    server = serve(set_input_tokens(2000, make_text_reply("Done.")))
    agent = make_ollama_agent(server)
    loaded_models = server.documents.pop("/api/ps")
    assert (await agent.run("word " * 10_000)).status == "completed"
    server.documents["/api/ps"] = loaded_models
    assert (await agent.run("word " * 10_000)).failure.kind == "context_overflow"
