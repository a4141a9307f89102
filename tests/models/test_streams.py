"""Decoding of the streams that servers send in practice, mostly over real sockets."""

import gzip
import itertools
import json
import os
import random

import pytest
from support.model_server import DONE, Reply, make_delta_chunk, make_text_reply, make_usage_chunk
from support.protocols import PREFIXES, encode_event, make_protocol_reply, make_stream_events

from turnkeep import Agent, Model, Retries
from turnkeep.errors import ModelError
from turnkeep.events import discard_event
from turnkeep.models import ModelProfile, sse
from turnkeep.models.anthropic_decoder import AnthropicDecoder
from turnkeep.models.chat_decoder import ChatDecoder
from turnkeep.models.gemini_decoder import GeminiDecoder
from turnkeep.models.presets import PRESETS
from turnkeep.models.responses_decoder import ResponsesDecoder
from turnkeep.models.settings import ModelSettings

for_each_protocol = pytest.mark.parametrize("prefix", PREFIXES)


def make_model(server, prefix="openai-chat", **options):
    return Model(f"{prefix}:m", base_url=server.url, api_key="k", **options)


def make_call_chunk(name=None, arguments=None, **fields):
    return make_delta_chunk(
        tool_calls=[{"function": {"name": name, "arguments": arguments}, **fields}]
    )


@pytest.mark.parametrize("index", [{"index": 0}, {}])
@pytest.mark.parametrize("ids", ["ab", "aa", ["", ""]])
async def test_calls_remain_separate_without_usable_indexes_or_ids(serve, index, ids):
    def note(n: int):
        noted_values.append(n)

    def make_batch_reply(first):
        chunks = [make_call_chunk("note", f'{{"n": {first}}}', id=ids[0], **index)]
        chunks += [
            make_call_chunk("note", '{"n"', id=ids[1], **index),
            make_call_chunk(None, ': "9"}', **index),
        ]
        return Reply([*chunks, make_delta_chunk("stop"), DONE])

    noted_values = []
    server = serve(
        make_batch_reply(1),
        make_batch_reply(2),
        Reply([make_delta_chunk("tool_calls", content="Ok.")]),
    )
    assert (await Agent(make_model(server), tools=[note]).run("Go.")).output == "Ok."
    assert noted_values == [1, 9, 2, 9]
    assert (
        len({message.get("tool_call_id") for message in server.requests[2]["messages"]} - {None})
        == 4
    )


@pytest.mark.parametrize(
    ("arguments", "output_tokens", "expected_runs"),
    [("", 5, 1), (None, 5, 1), ("null", 5, 1), ('{"text": "hal', 5, 0), ("{}", 50, 0)],
)
async def test_a_call_runs_with_empty_arguments_but_not_with_truncated_ones(
    serve, arguments, output_tokens, expected_runs
):
    def write(text: str = ""):
        written.append(text)

    chunks = [
        make_call_chunk("write", arguments, id="a"),
        make_delta_chunk("tool_calls"),
        make_usage_chunk(10, output_tokens),
    ]
    written = []
    server = serve(Reply(chunks), make_text_reply("Ok."))
    await Agent(make_model(server, max_tokens=50), tools=[write]).run("Go.")
    assert len(written) == expected_runs
    assert server.requests[1]["messages"][1]["tool_calls"][0]["function"]["arguments"] == "{}"


async def test_keep_alives_and_chunks_without_choices_are_skipped(serve):
    ignored_chunks = [b":\n\n", b"data: : ping\n\n", {"id": ""}, {"choices": [{}]}]
    server = serve(
        Reply(
            [
                *ignored_chunks,
                make_delta_chunk("stop", content="Hi"),
                make_usage_chunk(7, 2),
                make_usage_chunk(7, 2),
                DONE,
            ]
        )
    )
    response = await make_model(server).complete("Hi.")
    assert (response.text, response.usage.total_tokens) == ("Hi", 9)


@for_each_protocol
@pytest.mark.parametrize(
    "error_template", [b'data: {"error":%b}\n\n', b"error: %b\n\n", b'{"error":\n%b}']
)
async def test_an_error_inside_a_200_fails_the_turn_and_keeps_earlier_steps(
    serve, prefix, error_template
):
    failing_reply = Reply(
        [
            *make_stream_events(prefix, ["a", "b"])[:2],
            error_template % b'{"message": "Out of memory"}',
        ]
    )
    server = serve(make_protocol_reply(prefix, calls=[("a", "missing", "{}")]), failing_reply)
    result = await Agent(make_model(server, prefix), retries=Retries(attempts=1)).run("Go.")
    assert (result.failure.kind, result.failure.message) == ("unavailable", "Out of memory")
    assert result.messages[-1].role == "tool"


@for_each_protocol
async def test_a_truncated_stream_raises_a_retryable_connection_error(serve, prefix):
    start = make_stream_events(prefix, ["a", "b"])[:2]
    for truncated_reply in (Reply(start), Reply(start, headers={"Content-Length": "99999"})):
        with pytest.raises(ModelError) as raised:
            await make_model(serve(truncated_reply), prefix).complete("Hi.")
        assert (raised.value.kind, raised.value.retryable) == ("connection", True)


@for_each_protocol
@pytest.mark.parametrize(
    ("event_count", "setting"), [(0, "first_token_timeout"), (3, "stall_timeout")]
)
async def test_pings_do_not_reset_the_timeouts(serve, prefix, event_count, setting):
    pings = itertools.cycle([b": ping\n\n", {"type": "ping"}, 0.01])
    server = serve(Reply(itertools.chain(make_stream_events(prefix, "abcd")[:event_count], pings)))
    with pytest.raises(ModelError, match=rf"no output for 0.05 seconds \({setting}\)"):
        await make_model(server, prefix, **{setting: 0.05}).complete("Hi.")


async def test_an_unbounded_line_is_rejected(serve):
    server = serve(Reply(itertools.repeat(b"x" * 2**20)))
    with pytest.raises(ModelError, match="over 64 MB"):
        await make_model(server).complete("Hi.")


@pytest.mark.parametrize(
    ("text", "reasoning", "answer"),
    [("\n<think>a < b</think>\nYes", "a < b", "Yes"), ("<th> <think>", "", "<th> <think>")],
)
async def test_only_an_opening_think_block_is_reasoning(serve, text, reasoning, answer):
    for chunks in (text, [text]):
        response = await make_model(serve(make_text_reply(*chunks))).complete("Hi.")
        assert (response.reasoning, response.text) == (reasoning, answer)


# The fuzz test uses the decoders without a socket, so that thousands of cases run quickly.
DECODER_CLASSES = {
    "openai-chat": ChatDecoder,
    "openai": ResponsesDecoder,
    "anthropic": AnthropicDecoder,
    "gemini": GeminiDecoder,
}
INVALID_VALUES = [None, True, -1, 1e308, 10**30, "", "\ud800", [], [None], [{}], {}, {"type": []}]


def mutate_json(value, rng):
    """Return a copy of `value` with random keys removed and random values replaced."""
    if rng.random() < 0.03:
        return rng.choice(INVALID_VALUES)
    if isinstance(value, dict):
        return {key: mutate_json(item, rng) for key, item in value.items() if rng.random() > 0.03}
    return [mutate_json(item, rng) for item in value] if isinstance(value, list) else value


@for_each_protocol
def test_a_corrupted_stream_raises_only_model_errors(prefix):
    rng = random.Random(0)
    outcomes = set()
    settings = ModelSettings(f"{prefix}:m", "m", PRESETS[prefix], ModelProfile())
    script = make_stream_events(
        prefix, ["é", "b"], [("a", "f", '{"x": 1}')], "sig", fragment_size=4
    )
    for _ in range(600):
        mutated_events = [
            event if isinstance(event, bytes) else mutate_json(event, rng) for event in script
        ]
        lines = [
            event if isinstance(event, bytes) else f"data: {json.dumps(event)}\n\n".encode()
            for event in mutated_events
        ]
        data = bytearray(b"".join(line for line in lines if rng.random() > 0.05) or b"\n")
        if rng.random() < 0.3:
            data[rng.randrange(len(data))] = rng.choice(b'\xff\r\n:{"\0')
        parser = sse.EventParser()
        decoder = DECODER_CLASSES[prefix](settings, discard_event)
        try:
            decoder.decode_payloads(parser.parse_chunk(bytes(data)) + parser.flush_buffer())
            outcomes.add(type(decoder.finish_response()))
        except ModelError:
            outcomes.add(ModelError)
    assert len(outcomes) == 2


@for_each_protocol
@pytest.mark.parametrize("newline", [b"\n", b"\r\n", b"\r"])
def test_events_do_not_depend_on_line_endings_or_chunk_boundaries(prefix, newline):
    script = [event for event in make_stream_events(prefix, ["é", "b"]) if isinstance(event, dict)]
    data = b"\xef\xbb\xbf" + b"".join(map(encode_event, script)).replace(b"\r", b"").replace(
        b"\n", newline
    )
    for size in (1, 2, 7, len(data)):
        parser = sse.EventParser()
        payloads = [
            payload
            for offset in range(0, len(data), size)
            for payload in parser.parse_chunk(data[offset : offset + size])
        ]
        assert [json.loads(payload) for payload in payloads + parser.flush_buffer()] == script


@pytest.mark.services
async def test_recorded_traffic_decodes_as_in_the_providers_sdks(serve):
    assert os.environ.get("TURNKEEP_RECORDINGS"), "Set TURNKEEP_RECORDINGS to the recordings' file."
    with gzip.open(os.environ["TURNKEEP_RECORDINGS"]) as file:
        cases = [json.loads(line) for line in file]
    assert cases
    rng = random.Random(0)
    replies = []
    for case in cases:
        body = case["body"].encode()
        offsets = [0, *sorted(rng.randrange(len(body) + 1) for _ in range(8)), len(body)]
        chunks = [
            chunk
            for start, end in itertools.pairwise(offsets)
            for chunk in (body[start:end], 0.0003)
        ]
        replies.append(Reply(chunks, case["status"]))
    server = serve(*replies)
    for case in cases:
        expected = {key: value for key, value in case["expect"].items() if value is not None}
        if expected.get("text", "").lstrip().startswith("<think>"):
            expected["text"] = expected["text"].partition("</think>")[2].lstrip()
        try:
            response = await make_model(server, case["protocol"]).complete("Hi.")
        except ModelError as error:
            assert "error" in expected, f"{case['name']}: {error}"
            continue
        actual = {
            "text": response.text,
            "calls": [[call.name, call.args] for call in response.tool_calls],
        }
        actual |= {key: getattr(response.usage, key) for key in ("input_tokens", "output_tokens")}
        assert {key: actual.get(key) for key in expected} == expected, case["name"]


async def test_a_server_that_ignores_stream_is_still_read(serve):
    body = {"choices": [{"message": {"content": "Hi"}, "finish_reason": "stop"}]}
    server = serve(Reply([json.dumps(body, indent=1).encode()]))
    assert (await make_model(server).complete("Hi.")).text == "Hi"


async def test_a_complete_response_is_kept_if_the_connection_then_breaks_or_stays_open(serve):
    all_events = make_stream_events("anthropic", ["Hi"])
    pings = itertools.chain(all_events, itertools.cycle([b":\n\n", 0.05]))
    for reply in (Reply(all_events, headers={"Content-Length": "99999"}), Reply(pings)):
        assert (await make_model(serve(reply), "anthropic").complete("Hi.")).text == "Hi"
