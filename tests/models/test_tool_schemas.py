"""Tool and output schemas in each provider's dialect, against servers that enforce it."""

import json
from contextlib import ExitStack

import pytest
from support.input_rules import list_tool_schemas
from support.model_server import make_error_reply
from support.protocols import PREFIXES, make_protocol_reply
from support.provider_stand_in import ProviderStandIn

from turnkeep import Agent, Model, Rules, Tool, events, tool
from turnkeep.gate.rules import Rule

MODELS = {
    "anthropic": "claude-sonnet-4-6",
    "gemini": "gemini-3.8-flash",
    "openai": "gpt-5.2",
    "openai-chat": "gpt-4.1",
}
STRING = {"type": "string"}
ODD_SCHEMAS = {
    "untyped_array": {"properties": {"tags": {"type": ["array", "null"]}}},
    "tuple": {"properties": {"point": {"type": "array", "prefixItems": [STRING], "items": False}}},
    "booleans": {"properties": {"a": True, "b": False, "c": {"type": "array", "items": True}}},
    "odd_names": {
        "properties": dict.fromkeys(["$top", "ids[]", "", "名前", "x" * 90, "1st"], STRING)
    },
    "undeclared": {"properties": {"a": STRING}, "required": ["a", "@id"]},
    "root_negation": {"properties": {"a": STRING}, "not": {"required": ["a"]}, "enum": [{}]},
    "root_reference": {
        "$ref": "#/definitions/A",
        "definitions": {"A": {"properties": {"a": STRING}}},
    },
    "pointer": {
        "anyOf": [{"properties": {"$a": STRING}}],
        "properties": {"b": {"$ref": "#/anyOf/0/properties/$a", "maxLength": 3}},
    },
    "anchor": {"properties": {"a": {"$anchor": "x", "type": "array"}, "b": {"$ref": "#x"}}},
    "recursive": {"properties": {"next": {"$ref": "#"}}, "required": ["next"]},
}


@pytest.fixture
def start_provider():
    """Return a function that starts a stand-in, which makes `calls` in turn and then answers.

    `find_refusal` returns the message of a further refusal for a request body, or a false value.
    """
    with ExitStack() as stack:

        def start_server(prefix, *calls, answer="Done.", find_refusal=None):
            def select_reply(body):
                if refusal := find_refusal and find_refusal(body):
                    server.refusals.append(refusal)
                    return make_error_reply(400, refusal)
                return make_protocol_reply(prefix, [answer])

            call_replies = [
                make_protocol_reply(prefix, calls=[(f"c{index}", *call)], fragment_size=7)
                for index, call in enumerate(calls)
            ]
            server = stack.enter_context(ProviderStandIn(prefix, *call_replies, select_reply))
            server.model = server.make_model(MODELS[prefix], context_window=10**6)
            return server

        yield start_server


def make_tool(name, schema, received=None):
    def record_arguments(**args):
        received.append(args)

    return Tool(record_arguments, name=name, description=name, schema=schema, effect="read")


@pytest.mark.parametrize("prefix", PREFIXES)
async def test_odd_schemas_draw_no_refusal(start_provider, prefix):
    @tool
    def label(tags: list, pair: tuple[int, str]):
        """Label a thing."""

    server = start_provider(prefix)
    tools = [label, *(make_tool(name, schema) for name, schema in ODD_SCHEMAS.items())]
    async with Agent(server.model, tools=tools) as agent:
        assert (await agent.run("Go.")).output == "Done."
    assert server.refusals == []
    schemas = list_tool_schemas(server.requests[0])
    assert list(schemas) == ["label", *ODD_SCHEMAS]
    assert schemas["root_reference"]["properties"] == {"a": STRING}


async def test_root_union_keeps_every_variant_of_a_property(start_provider):
    branches = [
        {"properties": {"kind": {"const": kind}, kind: STRING}, "required": ["kind", kind]}
        for kind in ("card", "iban")
    ]
    server = start_provider("anthropic")
    async with Agent(server.model, tools=[make_tool("pay", {"oneOf": branches})]) as agent:
        await agent.run("Go.")
    schema = list_tool_schemas(server.requests[0])["pay"]
    assert schema["properties"]["kind"] == {"anyOf": [{"const": "card"}, {"const": "iban"}]}
    assert schema["required"] == ["kind"]


QUERY_SCHEMA = {
    "properties": {
        "$top": {"type": "integer"},
        "top": STRING,
        "rows": {"type": "array", "items": {"$ref": "#/$defs/Row"}},
        "headers": {"type": "object"},
    },
    "$defs": {"Row": {"properties": {"ids[]": STRING, "child": {"$ref": "#/$defs/Row"}}}},
}


@pytest.mark.parametrize("prefix", ["anthropic", "gemini"])
@pytest.mark.parametrize("encode_rows", [list, json.dumps])
async def test_only_the_provider_sees_aliases(start_provider, prefix, encode_rows):
    received = []
    tools = [make_tool("query", QUERY_SCHEMA, received)]
    probe = start_provider(prefix)
    async with Agent(probe.model, tools=tools) as agent:
        await agent.run("Go.")
    top_alias, *other_names = list_tool_schemas(probe.requests[0])["query"]["properties"]
    assert other_names == ["top", "rows", "headers"]

    rows = [{"ids": "1", "child": {"ids": "2"}}]
    written = {top_alias: 5, "top": "t", "rows": rows, "headers": {"ids": "free"}}
    server = start_provider(prefix, ("query", json.dumps(written | {"rows": encode_rows(rows)})))
    async with Agent(server.model, tools=tools) as agent:
        stream = [event async for event in agent.conversation().stream("Go.")]
    real_rows = [{"ids[]": "1", "child": {"ids[]": "2"}}]
    expected = {"$top": 5, "top": "t", "rows": real_rows, "headers": {"ids": "free"}}
    assert received == [expected]
    assert stream[-1].result.messages[1].tool_calls[0].args == expected
    deltas = [event.arguments for event in stream if type(event) is events.ToolCallDelta]
    assert json.loads("".join(deltas)) == expected
    assert json.dumps(written) in json.dumps(server.requests[1])


@pytest.mark.parametrize(
    ("arguments", "expected_outcome"),
    [
        ('{"filter": "secret"}', "denied"),
        ('{"$filter": "secret"}', "denied"),
        ('{"filter": "secret", "$filter": "public"}', "failed"),
        ('{"filter": "public"}', "ran"),
    ],
)
async def test_alias_does_not_bypass_a_rule(start_provider, arguments, expected_outcome):
    server = start_provider("anthropic", ("query", arguments))
    tools = [make_tool("query", {"properties": {"$filter": STRING}}, [])]
    rules = Rules(deny=[Rule("query", where={"$filter": "secret"})])
    async with Agent(server.model, tools=tools, rules=rules) as agent:
        result = await agent.run("Go.")
    assert result.messages[2].tool_results[0].outcome == expected_outcome


@pytest.mark.parametrize(
    ("prefix", "refusal"),
    [
        ("anthropic", "tools.1.custom.input_schema: JSON schema is invalid."),
        ("openai", "Invalid schema for function 'second': it is too deep."),
        ("gemini", "GenerateContentRequest.tools[0].function_declarations[1].parameters: invalid"),
    ],
)
async def test_refused_tool_is_left_out_by_name(start_provider, prefix, refusal):
    server = start_provider(
        prefix, find_refusal=lambda body: "second" in list_tool_schemas(body) and refusal
    )
    tools = [make_tool(name, {}) for name in ("first", "second", "third")]
    async with Agent(server.model, tools=tools) as agent:
        chat = agent.conversation()
        notices = [event async for event in chat.stream("Go.") if type(event) is events.Notice]
        assert (await chat.run("Again.")).output == "Done."
        assert [item.name for item in (await chat.sent()).tools] == ["first", "third"]
        other_stream = agent.conversation().stream("Go.")
        notices += [event async for event in other_stream if type(event) is events.Notice]
    assert ["tool second is left out" in notice.message for notice in notices] == [True, True]
    assert len(server.refusals) == 1


@pytest.mark.parametrize("is_limit_known", [True, False])
async def test_tools_beyond_the_limit_are_found_by_search(start_provider, is_limit_known):
    received = []
    tools = [make_tool(f"t{index}", {}) for index in range(140)]
    tools.append(make_tool("forecast", {}, received))
    calls = [("__search_tools", '{"query": "forecast"}'), ("forecast", "{}")]
    server = start_provider("openai-chat", *calls)
    model = (
        server.model
        if is_limit_known
        else server.make_model("gpt-4.1", profile={"max_tool_count": None})
    )
    async with Agent(model, tools=tools) as agent:
        assert (await agent.run("Go.")).output == "Done."
    assert received == [{}]
    assert len(server.refusals) == (0 if is_limit_known else 1)


async def test_output_schema_that_the_provider_cannot_take_is_still_validated(start_provider):
    def find_refusal(body):
        return "output_config" in body and "Schema is too complex for compilation."

    for name, refusal_count in [("@id", 0), ("id", 1)]:
        schema = {"type": "object", "properties": {name: STRING}, "required": [name]}
        answer = json.dumps({name: "7"})
        server = start_provider("anthropic", answer=answer, find_refusal=find_refusal)
        async with Agent(server.model, output=schema) as agent:
            assert (await agent.run("Go.")).output == {name: "7"}
        assert len(server.refusals) == refusal_count


async def test_invalidated_reasoning_is_dropped_at_a_recorded_break(serve):
    def select_reply(body):
        if '"signature"' in json.dumps(body):
            return make_error_reply(400, "The block is bound to a different conversation.")
        return make_protocol_reply("anthropic", ["Done."], signature="s")

    model = Model("anthropic:m", base_url=serve(select_reply).url, api_key="")
    async with Agent(model) as agent:
        chat = agent.conversation()
        await chat.run("One.")
        assert (await chat.run("Two.")).output == "Done."
        assert (await chat.sent()).break_at == 3
