"""What a turn does after each kind of provider error and abnormal stop."""

import ssl
import sys

import pytest
import trustme
import truststore
from support.model_server import Reply, make_error_reply, make_text_reply
from support.protocols import PREFIXES, make_protocol_reply, make_stream_events

from turnkeep import Agent, Model, Price, Retries, tool
from turnkeep._internal.tls import get_system_ssl_context
from turnkeep.errors import ModelError
from turnkeep.interchange import from_openai

MISALIGNMENT = {
    "code": "misalignment_policy_violation",
    "message": "Stopped.",
    "misalignment": {"detailed_explanation": "It sent data out."},
}


def make_model(server, prefix="openai", name="m"):
    return Model(f"{prefix}:{name}", base_url=server.url, api_key="k", price=Price(1, 1))


def make_failed_stream(error):
    return Reply([{"type": "response.failed", "response": {"error": error}}])


def make_gemini_reply(finish_reason, text="", **fields):
    candidate = {"content": {"parts": [{"text": text}]}, "finishReason": finish_reason, **fields}
    usage = {"promptTokenCount": 10, "candidatesTokenCount": 5}
    return Reply([{"candidates": [candidate], "usageMetadata": usage}])


def make_claude_reply(text, **final_delta):
    events = make_stream_events("anthropic", [text])
    events[-2]["delta"] = final_delta
    return Reply(events)


@pytest.mark.parametrize(
    ("reply", "kind"),
    [
        *[
            (make_failed_stream({"code": code, "message": "No."}), "bad_request")
            for code in ("bio_policy", "cyber_policy", "invalid_image", "data_residency_mismatch")
        ],
        *[
            (make_error_reply(429, code=code), "quota")
            for code in (
                "project_spend_limit_exceeded",
                "organization_usage_limit_exceeded",
                "credit_balance_exhausted",
                "billing_not_active",
            )
        ],
        (make_failed_stream({"code": "api_key_spend_limit_exceeded", "message": "No."}), "quota"),
        (make_failed_stream({"code": "server_error", "message": "No."}), "unavailable"),
        (make_error_reply(429, code="rate_limit_exceeded"), "rate_limit"),
        *[
            (make_error_reply(400, message), "context_overflow")
            for message in (
                "prompt too long; exceeded max context length by 40 tokens",
                "prompt tokens (300000) exceed model maximum (272000)",
                "The input is longer than the model's context length (8192 tokens).",
            )
        ],
        (Reply([b"<html>Too big</html>"], 413), "context_overflow"),
    ],
)
async def test_an_error_is_retried_only_if_it_is_transient(serve, reply, kind):
    with pytest.raises(ModelError) as raised:
        await make_model(serve(reply)).complete("Hi.")
    assert raised.value.kind == kind
    assert raised.value.retryable == (kind in ("unavailable", "rate_limit"))


@pytest.mark.parametrize(
    "reply", [make_error_reply(403, **MISALIGNMENT), make_failed_stream(MISALIGNMENT)]
)
async def test_no_other_model_continues_a_turn_that_the_provider_stopped(serve, reply):
    unavailable, stopping = serve(make_error_reply(503)), serve(reply)
    fallback = serve(make_protocol_reply("openai", ["Done."]))
    servers = (unavailable, stopping, fallback)
    models = [make_model(server, name=f"m{index}") for index, server in enumerate(servers)]
    failure = (await Agent(models).run("Go.")).failure
    assert failure.kind == "blocked"
    assert failure.message.endswith("Stopped. It sent data out.")
    assert [len(server.requests) for server in servers] == [1, 1, 0]


async def test_a_response_that_fills_the_window_is_repeated_after_compaction(serve):
    server = serve(
        make_claude_reply("The sta", stop_reason="model_context_window_exceeded"),
        make_protocol_reply("anthropic", ["Done."]),
    )
    conversation = Agent(make_model(server, "anthropic")).conversation()
    exchange = [{"role": "user", "content": "More."}, {"role": "assistant", "content": "a " * 900}]
    await conversation.add_history(from_openai(exchange * 10))
    result = await conversation.run("Go.")
    assert result.output == "Done."
    assert len(server.raw_requests[-1]) < len(server.raw_requests[0]) / 2
    assert result.usage.output_tokens == 5 * len(server.requests)


async def test_a_refusal_keeps_its_category_and_explanation(serve):
    details = {"type": "refusal", "category": "cyber", "explanation": "It resembles an exploit."}
    server = serve(make_claude_reply("I", stop_reason="refusal", stop_details=details))
    model = make_model(server, "anthropic")
    response = await model.complete("Hi.")
    assert (response.stop_category, response.stop_explanation) == ("cyber", details["explanation"])
    assert "(cyber). It resembles an exploit." in repr((await Agent(model).run("Hi.")).phase)


async def test_a_malformed_gemini_call_is_explained_to_the_model(serve):
    server = serve(
        make_gemini_reply("MALFORMED_FUNCTION_CALL", finishMessage="Malformed: look(a=)"),
        make_protocol_reply("gemini", calls=[("", "look", "{}")]),
        make_gemini_reply("STOP", "Done."),
    )
    look = tool(lambda: "seen", name="look", effect="read")
    assert (await Agent(make_model(server, "gemini"), tools=[look]).run("Go.")).output == "Done."
    feedback = server.requests[1]["contents"][-1]["parts"][0]["text"]
    assert "could not be parsed" in feedback
    assert "look(a=)" in feedback
    assert "briefer" not in feedback


async def test_a_disabled_gemini_account_is_not_asked_again(serve):
    server = serve(make_gemini_reply("PUP_LIMITED_DISABLED", finishMessage="Account limited."))
    failure = (await Agent(make_model(server, "gemini")).run("Go.")).failure
    assert (failure.kind, len(server.requests)) == ("auth", 1)
    assert "Account limited." in failure.message


async def test_a_long_gemini_response_is_continued_with_its_token(serve):
    server = serve(
        make_gemini_reply("CONTINUATION", "One, ", continuationToken="dDE="),
        make_gemini_reply("CONTINUATION", "two, ", continuationToken="dDI="),
        make_gemini_reply("STOP", "three."),
    )
    result = await Agent(make_model(server, "gemini")).run("Count.")
    assert (result.output, result.usage.total_tokens) == ("One, two, three.", 45)
    first = server.requests[0]
    assert server.requests[1:] == [first | {"continuationToken": t} for t in ("dDE=", "dDI=")]


async def test_continuations_are_limited(serve):
    server = serve(make_gemini_reply("CONTINUATION", "a", continuationToken="dA=="))
    response = await make_model(server, "gemini").complete("Count.")
    assert (response.stop_reason, response.text) == ("incomplete", "a" * 33)


@pytest.mark.parametrize(
    "reply",
    [make_error_reply(400), make_failed_stream({"code": "bio_policy"}), Reply([b": cut\n\n"])],
)
async def test_a_failure_has_the_request_id(serve, reply):
    server = serve(Reply(reply.chunks, reply.status, {"X-Request-Id": "req_7"}))
    failure = (await Agent(make_model(server), retries=Retries(attempts=1)).run("Go.")).failure
    assert failure.request_id == "req_7"
    assert failure.message.endswith("(request id: req_7)")


@pytest.mark.parametrize("prefix", PREFIXES)
async def test_a_response_has_its_ids_and_model(serve, prefix):
    identity = {"id": "r1", "model": "m-2027"}
    events = make_stream_events(prefix, ["Hi"])
    match prefix:
        case "openai":
            events.insert(0, {"type": "response.created", "response": identity})
        case "anthropic":
            events[0]["message"] |= identity
        case "gemini":
            events[0] |= {"responseId": "r1", "modelVersion": "m-2027"}
        case _:
            events[:1] = [{"id": "", "model": "", "choices": []}, events[0] | identity]
    server = serve(Reply(events, headers={"Request-Id": "req_7"}))
    response = await make_model(server, prefix).complete("Hi.")
    identifiers = (response.request_id, response.response_id, response.response_model)
    assert identifiers == ("req_7", "r1", "m-2027")


async def test_a_ca_in_the_systems_store_is_trusted(serve, monkeypatch, request):
    authority = trustme.CA()
    server_context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(server_context)
    server = serve(make_text_reply("Hi"))
    server.enable_tls(server_context)
    for variable in ("SSL_CERT_FILE", "SSL_CERT_DIR"):
        monkeypatch.delenv(variable, raising=False)
    get_system_ssl_context.cache_clear()
    request.addfinalizer(get_system_ssl_context.cache_clear)
    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", "darwin")
        system_context = get_system_ssl_context()
    assert type(system_context) is truststore.SSLContext
    with pytest.raises(ModelError, match="certificate"):
        await make_model(server, "openai-chat").complete("Hi.")
    authority.configure_trust(system_context)  # In place of the machine's own store.
    assert (await make_model(server, "openai-chat").complete("Hi.")).text == "Hi"
