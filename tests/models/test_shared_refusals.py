"""What one conversation's refusals change for the other conversations of an agent."""

import asyncio
import json

import pytest
from support.input_rules import list_files
from support.model_server import make_error_reply, make_text_reply
from support.search_streams import make_reply, make_search_events

from turnkeep import Agent, Media, Model, Price, Retries, tool

UNKNOWN_IMAGE = Media.from_bytes(b"unidentifiable", "image/png")


def make_tool(name):
    return tool(lambda: "Done.", name=name, description="Do it.", effect="read")


def list_tool_names(body):
    return [item["function"]["name"] for item in body.get("tools", ())]


@pytest.mark.parametrize(
    "quoted_text",
    ["schema for function 'audit'", "at most 1 tools", "unsupported parameter: 'temperature'"],
)
async def test_an_error_that_quotes_one_users_input_changes_no_other_request(serve, quoted_text):
    def respond(body):
        if list_files(body):
            return make_error_reply(400, f"Could not process the image named {quoted_text}.")
        return make_text_reply("Done.")

    server = serve(respond)
    model = Model("vllm:m", base_url=server.url, temperature=0)
    async with Agent(model, tools=[make_tool("audit"), make_tool("pay")]) as agent:
        await agent.run("Hi.")
        assert (await agent.run(["Look.", UNKNOWN_IMAGE])).output == "Done."
        await agent.run("Hi.")
    assert server.requests[-1] == server.requests[0]


async def test_a_refused_search_tool_is_not_offered_again_under_a_tool_limit(serve):
    def respond(body):
        if "__search_tools" in list_tool_names(body):
            return make_error_reply(400, "Invalid schema for function '__search_tools'.")
        return make_text_reply("Done.")

    server = serve(respond)
    model = Model("vllm:m", base_url=server.url, profile={"max_tool_count": 2})
    async with Agent(model, tools=[*map(make_tool, "abc")]) as agent, asyncio.timeout(3):
        assert (await agent.run("Hi.")).output == "Done."
    assert list_tool_names(server.requests[-1]) == ["a", "b"]


async def test_a_refusal_of_a_file_that_is_already_removed_removes_no_other(serve):
    def make_responder(reply):
        def respond(body):
            is_refused = "image_url" in json.dumps(body)
            return make_error_reply(400, "Could not process image") if is_refused else reply

        return respond

    primary = serve(make_responder(make_text_reply("Done.")))
    fallback = serve(make_responder(make_error_reply(503)))
    models = [Model("vllm:m1", base_url=primary.url), Model("vllm:m2", base_url=fallback.url)]
    notes = Media.from_bytes(b"The notes.", "text/plain")
    async with Agent(models, retries=Retries(attempts=1)) as agent:
        assert (await agent.run(["Look.", UNKNOWN_IMAGE, notes])).output == "Done."
    assert "The notes." in json.dumps(primary.requests[-1])


async def test_a_searching_model_that_reports_its_queries_answers_a_second_message(serve):
    server = serve(make_reply(make_search_events("openai")))
    model = Model("openai:o3-deep-research", base_url=server.url, api_key="k", price=Price(1, 1))
    async with Agent(model, compaction=False) as agent:
        chat = agent.conversation()
        await chat.run("Search.")
        assert (await chat.run("More.")).failure is None


async def test_a_profile_does_not_hide_that_a_route_always_searches(serve):
    server = serve(make_text_reply("Found."))
    model = Model("openrouter:acme/m:online", base_url=server.url, api_key="", profile="gpt-5.5")
    async with Agent(model, compaction=False) as agent:
        assert (await agent.run("Go.")).taint
