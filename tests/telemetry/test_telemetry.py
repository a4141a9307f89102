import asyncio
import json
import subprocess
import sys

import pytest
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import SpanProcessor, TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.semconv._incubating.attributes import gen_ai_attributes
from opentelemetry.trace import SpanKind, StatusCode
from support.model_server import make_error_reply, make_text_reply

from turnkeep import Agent, Media, Model, Retries, Verdict, telemetry, tool
from turnkeep.errors import ModelError, OutcomeUnknown
from turnkeep.messages import Reasoning, Usage
from turnkeep.testing import ScriptedModel, call, reply


class TelemetryCollector:
    def __init__(self):
        self.exporter = InMemorySpanExporter()
        self.reader = InMemoryMetricReader()
        tracer_provider = TracerProvider(shutdown_on_exit=False)
        tracer_provider.add_span_processor(SimpleSpanProcessor(self.exporter))
        meter_provider = MeterProvider([self.reader], shutdown_on_exit=False)
        self.providers = {"tracer_provider": tracer_provider, "meter_provider": meter_provider}
        self.tracer = tracer_provider.get_tracer("user")

    @property
    def spans(self):
        return self.exporter.get_finished_spans()

    def find_spans(self, name):
        return [span for span in self.spans if span.name == name]

    def list_span_paths(self):
        by_id = {span.context.span_id: span for span in self.spans}

        def get_path(span):
            return (
                f"{get_path(by_id[span.parent.span_id])} > {span.name}"
                if span.parent
                else span.name
            )

        return sorted(map(get_path, self.spans))

    def get_metrics(self):
        [resource] = self.reader.get_metrics_data().resource_metrics
        return {m.name: m for scope in resource.scope_metrics for m in scope.metrics}


@pytest.fixture
def otel():
    collector = TelemetryCollector()
    telemetry.configure(**collector.providers)
    yield collector
    telemetry.configure(enabled=False)


@tool(effect="read")
def get_order(order: str) -> str:
    return f"SECRET result for {order}"


async def test_spans_and_metrics_follow_the_genai_conventions(otel):
    usage = Usage(100, 20, cached_tokens=60, cache_write_tokens=10, reasoning_tokens=5, cost=0.25)
    model = ScriptedModel(
        reply(call("get_order", order="A"), usage=usage), "Done.", name="gemini:pro"
    )
    await Agent(model, tools=[get_order], name="support").conversation("c1").run("Go.")
    chat, tool_span, _, turn = otel.spans
    assert (chat.name, chat.kind) == ("chat pro", SpanKind.CLIENT)
    assert dict(chat.attributes) == {
        "gen_ai.operation.name": "chat",
        "gen_ai.provider.name": "gcp.gemini",
        "gen_ai.request.model": "pro",
        "gen_ai.conversation.id": "c1",
        "gen_ai.agent.name": "support",
        "gen_ai.response.finish_reasons": ("tool_call",),
        "gen_ai.usage.input_tokens": 100,
        "gen_ai.usage.output_tokens": 20,
        "gen_ai.usage.cache_read.input_tokens": 60,
        "gen_ai.usage.cache_creation.input_tokens": 10,
        "gen_ai.usage.reasoning.output_tokens": 5,
        "turnkeep.usage.cost": 0.25,
    }
    assert (tool_span.name, tool_span.attributes["turnkeep.tool.outcome"]) == (
        "execute_tool get_order",
        "ran",
    )
    assert (turn.name, turn.attributes["turnkeep.turn.status"]) == (
        "invoke_agent support",
        "completed",
    )
    assert turn.attributes["gen_ai.usage.input_tokens"] == 110
    standard_keys = {value for value in vars(gen_ai_attributes).values() if isinstance(value, str)}
    assert {
        key for s in otel.spans for key in s.attributes if key.startswith("gen_ai")
    } <= standard_keys

    metrics = otel.get_metrics()
    tokens = metrics.pop("gen_ai.client.token.usage").data.data_points
    assert {p.attributes["gen_ai.token.type"]: p.sum for p in tokens} == {
        "input": 110,
        "output": 25,
    }
    assert {name: [p.count for p in m.data.data_points] for name, m in metrics.items()} == {
        "gen_ai.client.operation.duration": [2],
        "gen_ai.execute_tool.duration": [1],
        "gen_ai.invoke_agent.duration": [1],
    }


@pytest.mark.parametrize("interface", ["run", "run_sync", "stream"])
async def test_trace_context_propagates_into_the_turn_and_its_parallel_tools(otel, interface):
    @tool(effect="read")
    def blocking() -> None:
        otel.tracer.start_span("sql").end()

    @tool(effect="read")
    async def awaiting() -> None:
        with otel.tracer.start_as_current_span("http"):
            await asyncio.sleep(0)

    model = ScriptedModel([call("blocking"), call("awaiting")], "Done.")
    agent = Agent(model, tools=[blocking, awaiting])
    with otel.tracer.start_as_current_span("request"):
        if interface == "run":
            await agent.run("Go.")
        elif interface == "run_sync":
            agent.run_sync("Go.")
        else:
            async for _ in agent.stream("Go."):
                otel.tracer.start_span("draw").end()
    turn = "request > invoke_agent agent"
    assert set(otel.list_span_paths()) - {"request > draw"} == {
        "request",
        turn,
        f"{turn} > chat scripted",
        f"{turn} > execute_tool blocking",
        f"{turn} > execute_tool blocking > sql",
        f"{turn} > execute_tool awaiting",
        f"{turn} > execute_tool awaiting > http",
    }


async def test_delegates_and_reviewers_nest_under_the_calling_span(otel):
    helper = Agent(ScriptedModel("Found."), name="helper")
    critic = Agent(ScriptedModel('{"verdict": "approve"}'), name="critic")
    model = ScriptedModel(call("__delegate_to", target="helper", task="Look."), "Done.")
    await Agent(model, delegates=[helper], terminal_review=critic).run("Go.")
    assert {
        "invoke_agent agent > execute_tool __delegate_to > invoke_agent helper > chat scripted",
        "invoke_agent agent > review critic > invoke_agent critic > chat scripted",
    } <= set(otel.list_span_paths())
    assert otel.find_spans("review critic")[0].attributes["turnkeep.review.verdict"] == "approve"
    assert otel.get_metrics()["turnkeep.review.duration"].data.data_points[0].count == 1


async def test_failures_are_marked_and_no_content_is_exported_by_default(otel):
    @tool
    def pay() -> None:
        raise OutcomeUnknown("SECRET")

    @tool(effect="read")
    def broken() -> None:
        raise KeyError("SECRET")

    verdicts = iter([Verdict.repair("SECRET")])

    def check(request):
        return next(verdicts, None) or {}["SECRET"]

    batch = [call("get_order", order="SECRET"), call("broken"), call("pay")]
    model = ScriptedModel(ModelError("SECRET", "rate_limit"), batch, "SECRET", "SECRET")
    agent = Agent(
        model,
        instructions="SECRET",
        tools=[get_order, broken, pay],
        terminal_review=check,
        retries=Retries(first_delay=0.001),
    )
    await agent.run("SECRET", unattended=True)
    failed = [span for span in otel.spans if span.status.status_code is StatusCode.ERROR]
    assert [(span.name, span.attributes["error.type"]) for span in failed] == [
        ("chat scripted", "rate_limit"),
        ("execute_tool broken", "tool_error"),
        ("execute_tool pay", "outcome_unknown"),
        ("review check", "KeyError"),
        ("invoke_agent agent", "review"),
    ]
    exported = [span.to_json() for span in otel.spans] + [otel.reader.get_metrics_data().to_json()]
    assert "SECRET" not in "".join(exported)


async def test_content_is_opt_in_and_redacted(otel):
    telemetry.configure(**otel.providers, content=True)
    reasoning = Reasoning("Hm \ud800", {"signature": "OPAQUE"})
    model = ScriptedModel([reasoning, call("get_order", order="SECRET")], "It is SECRET.")
    agent = Agent(
        model,
        instructions="Be SECRET.",
        tools=[get_order],
        redact=lambda t: t.replace("SECRET", "***"),
    )
    await agent.run(["Find SECRET.", Media("image/png", "PIXELS")])
    exported = "".join(str(value) for span in otel.spans for value in span.attributes.values())
    assert not any(word.encode() in exported.encode() for word in ("SECRET", "OPAQUE", "PIXELS"))
    _, tool_span, chat, turn = (span.attributes for span in otel.spans)
    assert json.loads(tool_span["gen_ai.tool.call.arguments"]) == {"order": "***"}
    assert tool_span["gen_ai.tool.call.result"] == "*** result for ***"
    parts = [p["type"] for m in json.loads(chat["gen_ai.input.messages"]) for p in m["parts"]]
    assert parts == ["text", "attachment", "reasoning", "tool_call", "tool_call_response"]
    assert json.loads(chat["gen_ai.system_instructions"]) == [
        {"type": "text", "content": "Be ***."}
    ]
    assert json.loads(turn["gen_ai.output.messages"])[0]["parts"][0]["content"] == "It is ***."


@pytest.mark.parametrize("secret", ['HUSH"quoted', "HUSH\nlines", "HUSH\\slash"])
async def test_json_escapes_hide_no_secret_from_redaction(otel, secret):
    telemetry.configure(**otel.providers, content=True)
    model = ScriptedModel(call("get_order", order=secret), "Done.")
    await Agent(model, tools=[get_order], redact=lambda t: t.replace(secret, "***")).run("Go.")
    assert "HUSH" not in "".join(str(dict(span.attributes)) for span in otel.spans)


@pytest.mark.parametrize("method_name", ["on_start", "on_end"])
async def test_a_span_processor_that_raises_does_not_fail_the_turn(otel, method_name, caplog):
    def fail(*args, **kwargs):
        raise RuntimeError("broken")

    broken = type("Broken", (SpanProcessor,), {method_name: fail})()
    otel.providers["tracer_provider"].add_span_processor(broken)
    model = ScriptedModel(call("get_order", order="A"), "Done.")
    assert (await Agent(model, tools=[get_order]).run("Go.")).output == "Done."
    assert "broken" in caplog.text


async def test_a_resumed_turn_has_a_second_span_and_counts_no_token_twice(otel):
    pay = tool(lambda: "Paid.", name="pay", approval=True)
    chat = Agent(ScriptedModel(call("pay"), "Done."), tools=[pay]).conversation()
    paused = await chat.run("Go.")
    await chat.resume(paused.pending_approvals[0].approve())
    runs = [span.attributes for span in otel.find_spans("invoke_agent agent")]
    assert [run["turnkeep.turn.status"] for run in runs] == ["paused", "completed"]
    assert [run["turnkeep.turn.id"] for run in runs] == [paused.turn_id] * 2
    assert [run["gen_ai.usage.input_tokens"] for run in runs] == [10, 10]


async def test_an_interrupted_turn_ends_its_spans_and_is_no_error(otel):
    started = asyncio.Event()

    @tool
    async def slow() -> None:
        started.set()
        await asyncio.Event().wait()

    task = asyncio.ensure_future(Agent(ScriptedModel(call("slow")), tools=[slow]).run("Go."))
    await started.wait()
    task.cancel()
    await asyncio.wait([task])
    assert [s.attributes.get("turnkeep.interrupted") for s in otel.spans] == [None, True, True]
    assert all(span.status.is_ok for span in otel.spans)


async def test_a_summary_call_has_the_purpose_attribute(otel):
    chat = Agent(ScriptedModel(*["Words. " * 200] * 3, "Notes.")).conversation()
    for _ in range(3):
        await chat.run("Go.")
    assert await chat.compact()
    assert otel.spans[-1].attributes["turnkeep.purpose"] == "summary"


async def test_a_model_span_has_the_providers_identifiers(otel, serve):
    success = make_text_reply("Hi")
    success.chunks[0] |= {"id": "r1", "model": "m-2027"}
    success.headers["x-request-id"] = "req_2"
    server = serve(
        make_error_reply(503, headers={"x-request-id": "req_1", "retry-after": "0"}), success
    )
    await Agent(Model("vllm:m", base_url=server.url)).run("Go.")
    failed, succeeded, _ = [span.attributes for span in otel.spans]
    assert (failed["turnkeep.request.id"], succeeded["turnkeep.request.id"]) == ("req_1", "req_2")
    assert (succeeded["gen_ai.response.id"], succeeded["gen_ai.response.model"]) == ("r1", "m-2027")


def test_a_global_provider_enables_tracing_and_nothing_is_imported_before():
    program = """
import sys
from turnkeep import Agent, telemetry
from turnkeep.testing import ScriptedModel
agent = Agent(ScriptedModel(then="Done."))
agent.run_sync("Go.")
assert "opentelemetry" not in sys.modules
from opentelemetry import metrics, trace
agent.run_sync("Go.")
assert "turnkeep.telemetry.spans" not in sys.modules
from opentelemetry.sdk.trace import TracerProvider, export
provider = TracerProvider()
exporter = export.ConsoleSpanExporter(formatter=lambda span: span.name + ";")
provider.add_span_processor(export.SimpleSpanProcessor(exporter))
trace.set_tracer_provider(provider)
agent.run_sync("Go.")
telemetry.configure(enabled=False)
agent.run_sync("Go.")
"""
    process = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (process.stdout, process.stderr) == ("chat scripted;invoke_agent agent;", "")


def test_only_configure_requires_the_otel_extra():
    program = """
import pydoc, sys
sys.modules["opentelemetry"] = None
from turnkeep import telemetry
print(pydoc.render_doc(telemetry))
telemetry.configure()
"""
    process = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "Configure tracing and metrics" in process.stdout
    assert "MissingExtra: Tracing needs the 'otel' extra" in process.stderr
