"""API keys, error mapping, retries, fallback, cost, concurrency limits, proxies and TLS."""

import asyncio
import ssl
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from email.utils import formatdate

import pytest
import trustme
from support.model_server import (
    Reply,
    make_delta_chunk,
    make_error_reply,
    make_text_reply,
    make_usage_chunk,
)
from support.protocols import make_protocol_reply

from turnkeep import Agent, Model, Retries
from turnkeep.errors import ModelError, UsageError
from turnkeep.events import Notice, RetryScheduled
from turnkeep.models import Price
from turnkeep.models.presets import PRESETS


def make_model(server, name="openai-chat:m", **options):
    return Model(name, base_url=server.url, **options)


@pytest.mark.parametrize("prefix", sorted(PRESETS.keys() - {"vertex"}))  # It has no key variable.
async def test_a_server_gets_only_its_own_key(serve, monkeypatch, prefix):
    variables = {variable for preset in PRESETS.values() for variable, _ in preset.key_variables}
    for variable in variables:
        monkeypatch.setenv(variable, f"<{variable}>")
    server = serve(make_protocol_reply(prefix, ["Hi"]))
    assert (await make_model(server, f"{prefix}:m").complete("Hi.")).text == "Hi"
    sent_variables = [
        variable for variable in variables if f"<{variable}>" in str(server.headers[0])
    ]
    assert sent_variables == [variable for variable, _ in PRESETS[prefix].key_variables[:1]]


@pytest.mark.parametrize(
    ("parameter", "value"),
    [
        ("context_window", 0),
        ("max_tokens", 1.5),
        ("max_concurrency", True),
        ("first_token_timeout", None),
        ("stall_timeout", 0),
        ("price", 0.2),
    ],
)
def test_an_invalid_setting_is_rejected_with_its_name_and_value(parameter, value):
    with pytest.raises(UsageError, match=f"{parameter} must be .*, got {value}"):
        Model("ollama:m", **{parameter: value})


def test_a_missing_key_names_its_variable():
    with pytest.raises(UsageError, match="ANTHROPIC_API_KEY"):
        Model("anthropic:m").check()


async def test_a_key_is_not_sent_to_a_redirect_target_or_included_in_an_error(serve):
    key = "sk-a-key-that-is-secret"
    redirect_target = serve(make_text_reply("Hi"))
    for error_reply in (
        make_error_reply(307, headers={"Location": redirect_target.url}),
        make_error_reply(401, f"Bad {key}"),
    ):
        with pytest.raises(ModelError) as raised:
            await make_model(serve(error_reply), api_key=key).complete("Hi.")
        assert key not in str(raised.value)
    assert not redirect_target.requests


@pytest.mark.parametrize(
    ("error_reply", "kind", "retry_after"),
    [
        (make_error_reply(429, headers={"Retry-After": "90"}), "rate_limit", 90),
        (make_error_reply(429, details=[{"retryDelay": "34.4s"}]), "rate_limit", 34.4),
        (make_error_reply(429, code="insufficient_quota"), "quota", None),
        (make_error_reply(400, "prompt is too long"), "context_overflow", None),
        (make_error_reply(500, "tools param requires --jinja flag"), "bad_request", None),
        (make_error_reply(529), "unavailable", None),
    ],
)
async def test_http_errors_map_to_a_kind_and_retry_delay(serve, error_reply, kind, retry_after):
    with pytest.raises(ModelError) as raised:
        await make_model(serve(error_reply)).complete("Hi.")
    assert (raised.value.kind, raised.value.retry_after) == (kind, retry_after)


@pytest.mark.parametrize(
    ("retry_after", "status"),
    [("0", "completed"), (formatdate(1, usegmt=True), "completed"), ("259200", "failed")],
)
async def test_a_short_retry_after_schedules_a_retry_and_a_long_one_fails_the_turn(
    serve, retry_after, status
):
    server = serve(
        make_error_reply(429, headers={"Retry-After": retry_after}), make_text_reply("Hi")
    )
    conversation = Agent(make_model(server)).conversation()
    events = [event async for event in conversation.stream("Hi.")]
    assert events[-1].result.status == status
    assert sum(type(event) is RetryScheduled for event in events) == (status == "completed")
    assert (await conversation.resume()).output == "Hi"


async def test_a_429_pauses_other_callers_who_can_still_cancel(serve):
    server = serve(make_error_reply(429, headers={"Retry-After": "50"}))
    agent = Agent(make_model(server), retries=Retries(attempts=1))
    await agent.run("First.")
    conversation = agent.conversation()
    async for event in conversation.stream("Second."):
        if type(event) is Notice:
            await conversation.cancel()
    assert (event.result.status, len(server.requests)) == ("cancelled", 1)


async def test_an_exhausted_quota_falls_back_to_another_protocol_without_a_retry(serve):
    primary = serve(make_error_reply(429, code="insufficient_quota"))
    fallback = serve(make_protocol_reply("gemini", ["Hi"]))
    result = await Agent([make_model(primary), make_model(fallback, "gemini:m")]).run("Hi.")
    assert (result.output, len(primary.requests)) == ("Hi", 1)


def test_max_concurrency_applies_across_event_loops(serve):
    active_threads = set()
    concurrency_samples = []

    def generate_reply(body):
        active_threads.add(threading.get_ident())
        time.sleep(0.01)
        concurrency_samples.append(len(active_threads))
        active_threads.remove(threading.get_ident())
        return make_text_reply("Hi")

    shared_model = make_model(serve(generate_reply), max_concurrency=2)

    async def run_concurrent_calls():
        await asyncio.gather(*(shared_model.complete("Hi.") for _ in range(4)))

    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda _: asyncio.run(run_concurrent_calls()), range(3)))
    assert (len(concurrency_samples), max(concurrency_samples) <= 2) == (12, True)


async def test_calls_that_start_together_are_all_in_flight_at_once(serve):
    barrier = threading.Barrier(40, timeout=30)

    def generate_reply(body):
        barrier.wait()
        return make_text_reply("Hi")

    shared_model = make_model(serve(generate_reply))
    tasks = [asyncio.create_task(shared_model.complete("Hi.")) for _ in range(60)]
    await asyncio.sleep(0)
    for task in tasks[10:30]:  # A cancelled call must release its permit.
        task.cancel()
    assert {response.text for response in await asyncio.gather(*tasks[:10], *tasks[30:])} == {"Hi"}


async def test_cost_comes_from_the_price_setting_or_the_catalog(serve):
    usage_chunk = make_usage_chunk(1_000_000, 1000)
    usage_chunk["usage"]["prompt_tokens_details"] = {"cached_tokens": 500_000}
    server = serve(Reply([make_delta_chunk("stop", content="Hi"), usage_chunk]))
    priced_model = make_model(server, price=Price(2, 1000, cache_read=1))
    catalog_model = make_model(server, "openai-chat:gpt-4o-2024-08-06")
    assert (await priced_model.complete("Hi.")).usage.cost == pytest.approx(2.5)
    assert (await catalog_model.complete("Hi.")).usage.cost == pytest.approx(1.885)
    assert (catalog_model.context_window, make_model(server).reports_cost()) == (128_000, False)


def test_the_price_catalog_is_not_loaded_before_a_call_needs_it():
    script = """
import sys
from turnkeep import Agent, Model
agent = Agent(Model("openai:gpt-4o", api_key="k"), tools=[])
agent.spec.models[0].check()
print(sorted({"genai_prices", "pydantic"} & sys.modules.keys()))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[]\n"


async def test_the_environments_proxy_is_used(serve, monkeypatch):
    proxy = serve(make_text_reply("proxied"))
    server = serve(make_text_reply("direct"))
    monkeypatch.setenv("http_proxy", proxy.url.removesuffix("/v1"))
    for no_proxy, text in (("", "proxied"), ("127.0.0.1", "direct")):
        monkeypatch.setenv("no_proxy", no_proxy)
        assert (await make_model(server).complete("Hi.")).text == text


async def test_a_private_ca_is_trusted_only_with_ca_file(serve, tmp_path):
    authority = trustme.CA()
    ssl_context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(ssl_context)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    server = serve(make_text_reply("Hi"))
    server.enable_tls(ssl_context)
    with pytest.raises(ModelError, match="certificate") as raised:
        await make_model(server).complete("Hi.")
    assert not raised.value.retryable
    assert (await make_model(server, ca_file=tmp_path / "ca.pem").complete("Hi.")).text == "Hi"
