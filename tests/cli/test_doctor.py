"""`turnkeep doctor` against a loopback server that behaves like a capable or a defective model."""

import base64
import json
import re
import zlib

import pytest
from support.model_server import (
    Reply,
    make_error_reply,
    make_text_reply,
    make_tool_call_reply,
)
from support.programs import find_free_port

COLOR_NAMES = {"ff0000": "Red", "00b000": "green", "0000ff": "blue", "ffff00": "yellow"}
API_KEY = "sk-a-secret-of-some-length"
MODEL_NAME = "openai-chat:gpt-4.1"


def name_stripe_colors(body):
    png = base64.b64decode(re.search(r"base64,([\w+/=]+)", json.dumps(body))[1])
    row = zlib.decompressobj().decompress(png.partition(b"IDAT")[2])[1:]
    return ", ".join(COLOR_NAMES.get(row[3 * x : 3 * x + 3].hex(), "black") for x in (0, 96, 191))


def identify_check(body):
    if "tools" in body:
        return "tool round trip"
    if "response_format" in body:
        return "typed output"
    if "image_url" in json.dumps(body):
        return "image"
    return "cache hit" if "Shelf" in json.dumps(body) else "text"


def reply_correctly(body):
    last_message = body["messages"][-1]
    match identify_check(body):
        case "tool round trip" if last_message["role"] == "user":
            return make_tool_call_reply("get_door_code", room="lab")
        case "tool round trip":
            return make_text_reply(last_message["content"])
        case "typed output":
            quantity = re.search(r"(\d+) pencils", json.dumps(body))[1]
            return make_text_reply(f'{{"item": "pencils", "quantity": {quantity}}}')
        case "image":
            return make_text_reply(name_stripe_colors(body))
    reply = make_text_reply("ready")
    if len(body["messages"]) > 2:
        usage = {"prompt_tokens": 5100, "prompt_tokens_details": {"cached_tokens": 4992}}
        reply.chunks[-2]["usage"] |= usage
    return reply


@pytest.fixture
def run_doctor(cli, serve, monkeypatch):
    """A function that runs the command, with `overrides` as the replies to the named checks."""

    def run_command(overrides, *args, model=MODEL_NAME):
        server = serve(lambda body: overrides.get(identify_check(body)) or reply_correctly(body))
        (cli.home / "config.toml").write_text(
            f'[models."{model}"]\nbase_url = "{server.url}"\napi_key_env = "DOCTOR_KEY"\n'
        )
        monkeypatch.setenv("DOCTOR_KEY", API_KEY)
        return cli("doctor", "--model", model, *args), server

    return run_command


def get_statuses(result):
    return {check["name"]: check["status"] for check in result.json["checks"]}


def test_a_capable_model_passes_every_check_in_seven_calls(run_doctor):
    result, server = run_doctor({})
    assert (result.code, result.out.count(" passed "), len(server.requests)) == (0, 5, 7)
    assert "4,992 of 5,100 tokens were cached." in result.out


@pytest.mark.parametrize(
    ("name", "reply", "expected_detail"),
    [
        ("tool round trip", make_text_reply("It is 1234."), "made no valid tool call"),
        ("tool round trip", make_tool_call_reply("get_door_code", room="a"), "did not report"),
        ("typed output", make_text_reply("Pencils."), "is not valid"),
        ("typed output", make_text_reply('{"item": "", "quantity": 1}'), "wrong values"),
        ("image", make_text_reply("Red, green, blue, yellow or black."), "but it replied"),
        ("image", make_error_reply(400, "No vision."), "No vision."),
        ("cache hit", make_text_reply("ready"), "no cached tokens"),
        ("cache hit", make_error_reply(503, "Overloaded."), "Overloaded."),
    ],
)
def test_a_defect_fails_only_its_own_check(run_doctor, name, reply, expected_detail):
    result, _ = run_doctor({name: reply}, "--json")
    (failure,) = [check for check in result.json["checks"] if check["status"] != "passed"]
    assert (result.code, failure["name"], failure["status"]) == (1, name, "failed")
    assert expected_detail in failure["detail"] and failure["remedy"]


def test_what_a_model_does_not_offer_is_not_applicable(run_doctor):
    overrides = {"cache hit": make_text_reply("ready")}
    result, _ = run_doctor(overrides, "--json", model="deepseek:deepseek-chat")
    statuses = get_statuses(result)
    assert (statuses["image"], statuses["cache hit"]) == ("not_applicable", "not_applicable")


def test_a_refused_key_is_reported_once_and_not_printed(run_doctor):
    result, server = run_doctor({"text": make_error_reply(401, f"Bad key {API_KEY}\x1b[2J")})
    assert (result.code, result.out.count(" skipped "), len(server.requests)) == (1, 4, 1)
    assert "Check the API key" in result.out
    assert API_KEY not in result.out + result.err and "\x1b" not in result.out


def test_a_stalled_check_times_out(run_doctor):
    result, _ = run_doctor({"text": Reply([5.0])}, "--timeout", "0.05")
    assert result.code == 1 and "within 0.05 seconds" in result.out


def test_a_missing_key_is_a_usage_error_and_a_closed_port_a_failure(cli, monkeypatch):
    result = cli("doctor", "--model", "anthropic:claude-sonnet-4-6")
    assert result.code == 2 and "ANTHROPIC_API_KEY" in result.err
    monkeypatch.setenv("OLLAMA_HOST", f"127.0.0.1:{find_free_port()}")
    result = cli("doctor", "--model", "ollama:smol")
    assert result.code == 1 and "Check that the server is running" in result.out
