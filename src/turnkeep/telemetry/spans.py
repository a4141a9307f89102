"""Spans and metrics, named according to OpenTelemetry's GenAI semantic conventions."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Self

from opentelemetry import context, metrics, trace
from opentelemetry.metrics import Histogram, MeterProvider
from opentelemetry.trace import SpanKind, StatusCode, TracerProvider

from turnkeep._internal import json_codec
from turnkeep._internal.version import __version__
from turnkeep.errors import ModelError
from turnkeep.journal import phases
from turnkeep.journal.state import CallState
from turnkeep.messages import Message, ModelResponse, Usage
from turnkeep.models.base import ModelRequest
from turnkeep.telemetry.content import redact_json, serialize_message
from turnkeep.telemetry.types import Span, TracedContext

log = logging.getLogger("turnkeep")

type Attributes = dict[str, Any]

_DURATION_BUCKETS = [0.01 * 2**power for power in range(14)]
_TOKEN_BUCKETS = [4**power for power in range(14)]
_PROVIDER_NAMES = {
    "openai-chat": "openai",
    "gemini": "gcp.gemini",
    "azure": "azure.ai.openai",
    "azure-chat": "azure.ai.openai",
    "bedrock": "aws.bedrock",
    "vertex": "gcp.vertex_ai",
    "mistral": "mistral_ai",
    "xai": "x_ai",
}
_FINISH_REASONS = {
    "end": "stop",
    "tool_calls": "tool_call",
    "refusal": "content_filter",
    "incomplete": "error",
}


class _TimedSpan(Span):
    """Makes `span` current, and records its duration in the histogram `duration`.

    `get_end_attributes` converts the outcome to the attributes that are set when the span ends.
    """

    def __init__(
        self,
        span: trace.Span,
        duration: Histogram,
        labels: Attributes,
        get_end_attributes: Callable[[Any], Attributes],
    ) -> None:
        self._span = span
        self._duration = duration
        self._labels = labels
        self._get_end_attributes = get_end_attributes
        self._outcome: Any = None

    def __enter__(self) -> Self:
        self._token = context.attach(trace.set_span_in_context(self._span))
        self._start_time = time.perf_counter()
        return self

    def set_outcome(self, outcome: Any) -> None:
        self._outcome = outcome

    def __exit__(self, error_type: object, error: BaseException | None, traceback: object) -> None:
        span = self._span
        labels = self._labels
        with _log_sdk_errors():
            attributes = self._get_end_attributes(self._outcome) | _get_error_attributes(error)
            span.set_attributes(attributes)
            if failure := attributes.get("error.type"):
                span.set_status(StatusCode.ERROR)
                labels = labels | {"error.type": failure}
            self._duration.record(time.perf_counter() - self._start_time, labels)
        context.detach(self._token)
        with _log_sdk_errors():
            span.end()


@contextmanager
def _log_sdk_errors() -> Iterator[None]:
    """Log and suppress an exception, since the SDK propagates those of span processors."""
    try:
        yield
    except Exception:
        log.warning("Cannot record a telemetry span.", exc_info=True)


def _get_error_attributes(error: BaseException | None) -> Attributes:
    """Return the attributes for `error`: its type only, since its message can hold content."""
    if isinstance(error, Exception):
        kind = error.kind if isinstance(error, ModelError) else type(error).__qualname__
        request_id = error.request_id if isinstance(error, ModelError) else None
        return {"error.type": kind} | ({"turnkeep.request.id": request_id} if request_id else {})
    if isinstance(phase := getattr(error, "phase", None), phases.Failed):
        return {"error.type": phase.failure.kind}
    return {"turnkeep.interrupted": True} if error else {}


def _get_usage_attributes(usage: Usage, baseline: Usage) -> Attributes:
    """Return the non-zero token counts and cost of `usage` minus `baseline`."""
    counts = {
        "gen_ai.usage.cache_read.input_tokens": usage.cached_tokens - baseline.cached_tokens,
        "gen_ai.usage.cache_creation.input_tokens": usage.cache_write_tokens
        - baseline.cache_write_tokens,
        "gen_ai.usage.reasoning.output_tokens": usage.reasoning_tokens - baseline.reasoning_tokens,
        "gen_ai.usage.input_tokens": usage.input_tokens - baseline.input_tokens,
        "gen_ai.usage.output_tokens": usage.output_tokens - baseline.output_tokens,
        "turnkeep.usage.cost": (usage.cost or 0.0) - (baseline.cost or 0.0),
    }
    return {name: count for name, count in counts.items() if count}


def _get_model_attributes(name: str) -> Attributes:
    """Return the provider and model attributes for the `PREFIX:NAME` string `name`."""
    prefix, _, model = name.partition(":")
    provider = _PROVIDER_NAMES.get(prefix, prefix)
    return {"gen_ai.provider.name": provider, "gen_ai.request.model": model or name}


def _encode_attribute(value: Any) -> str:
    """Return `value` as JSON text without lone surrogates, which exporters cannot encode."""
    return json_codec.encode_for_wire(value).decode()


class Recorder:
    """Creates the spans and histograms of the agent loop with the given providers."""

    def __init__(
        self,
        tracer_provider: TracerProvider | None,
        meter_provider: MeterProvider | None,
        *,
        include_content: bool,
    ) -> None:
        self._include_content = include_content
        self._tracer = trace.get_tracer("turnkeep", __version__, tracer_provider)
        meter = metrics.get_meter("turnkeep", __version__, meter_provider)

        def create_duration_histogram(name: str, operation: str) -> Histogram:
            return meter.create_histogram(
                name,
                "s",
                f"Duration of {operation}.",
                explicit_bucket_boundaries_advisory=_DURATION_BUCKETS,
            )

        self._agent_duration = create_duration_histogram(
            "gen_ai.invoke_agent.duration", "an agent's run"
        )
        self._model_duration = create_duration_histogram(
            "gen_ai.client.operation.duration", "a model call"
        )
        self._tool_duration = create_duration_histogram(
            "gen_ai.execute_tool.duration", "a tool call"
        )
        self._review_duration = create_duration_histogram("turnkeep.review.duration", "a review")
        self._token_usage = meter.create_histogram(
            "gen_ai.client.token.usage",
            "{token}",
            "Tokens of a model call.",
            explicit_bucket_boundaries_advisory=_TOKEN_BUCKETS,
        )

    def _start_span(
        self,
        ctx: TracedContext,
        name: str,
        attributes: Attributes,
        kind: SpanKind = SpanKind.INTERNAL,
    ) -> trace.Span:
        """Start a span with `attributes` and the conversation and agent attributes of `ctx`."""
        common = {"gen_ai.conversation.id": ctx.state.id, "gen_ai.agent.name": ctx.branch.agent}
        with _log_sdk_errors():
            return self._tracer.start_span(name, kind=kind, attributes=common | attributes)
        return trace.INVALID_SPAN

    def _encode_messages(self, ctx: TracedContext, messages: Any, **extra_fields: str) -> str:
        """Return `messages` as redacted JSON, with `extra_fields` added to each."""
        return _encode_attribute(
            [serialize_message(message, ctx.redacted) | extra_fields for message in messages]
        )

    def start_agent_span(self, ctx: TracedContext) -> Span:
        turn = ctx.turn
        name = ctx.branch.agent
        baseline = turn.summary.usage
        labels = {"gen_ai.operation.name": "invoke_agent", "gen_ai.agent.name": name}
        attributes = labels | _get_model_attributes(ctx.provider.name)
        attributes |= {"turnkeep.turn.id": turn.started.id, "turnkeep.agent.role": ctx.branch.role}
        span = self._start_span(ctx, f"invoke_agent {name}", attributes)
        has_content = self._include_content and span.is_recording()
        if has_content and turn.started.prompt:
            span.set_attribute(
                "gen_ai.input.messages", self._encode_messages(ctx, [turn.started.prompt])
            )

        def get_end_attributes(_: None) -> Attributes:
            end_attributes = _get_usage_attributes(turn.summary.usage, baseline)
            phase = turn.phase
            if phase.status:
                end_attributes["turnkeep.turn.status"] = phase.status
            if isinstance(phase, phases.Failed):
                end_attributes["error.type"] = phase.failure.kind
            elif isinstance(phase, phases.Stopped):
                end_attributes["turnkeep.turn.stop_reason"] = phase.reason
            elif isinstance(phase, phases.Completed) and has_content:
                answer = [Message.assistant(phase.response.text)]
                end_attributes["gen_ai.output.messages"] = self._encode_messages(
                    ctx, answer, finish_reason="stop"
                )
            return end_attributes

        return _TimedSpan(span, self._agent_duration, labels, get_end_attributes)

    def start_model_span(self, ctx: TracedContext, request: ModelRequest, purpose: str) -> Span:
        labels = {"gen_ai.operation.name": "chat", **_get_model_attributes(ctx.provider.name)}
        attributes = labels | ({"turnkeep.purpose": purpose} if purpose else {})
        if request.output_schema:
            attributes["gen_ai.output.type"] = "json"
        span = self._start_span(
            ctx, f"chat {labels['gen_ai.request.model']}", attributes, SpanKind.CLIENT
        )
        if has_content := self._include_content and span.is_recording():
            span.set_attribute(
                "gen_ai.input.messages", self._encode_messages(ctx, request.messages)
            )
            if request.instructions:
                parts = serialize_message(Message.system(request.instructions), ctx.redacted)[
                    "parts"
                ]
                span.set_attribute("gen_ai.system_instructions", _encode_attribute(parts))

        def get_end_attributes(response: ModelResponse | None) -> Attributes:
            if response is None:
                return {}
            usage = response.usage
            if usage.total_tokens:
                self._token_usage.record(
                    usage.input_tokens, labels | {"gen_ai.token.type": "input"}
                )
                self._token_usage.record(
                    usage.output_tokens, labels | {"gen_ai.token.type": "output"}
                )
            reason = _FINISH_REASONS.get(response.stop_reason, response.stop_reason)
            end_attributes = _get_usage_attributes(usage, Usage()) | {
                "gen_ai.response.finish_reasons": [reason]
            }
            identifiers = {
                "gen_ai.response.id": response.response_id,
                "gen_ai.response.model": response.response_model,
                "turnkeep.request.id": response.request_id,
            }
            end_attributes |= {name: value for name, value in identifiers.items() if value}
            if has_content:
                output = self._encode_messages(ctx, [response.message], finish_reason=reason)
                end_attributes["gen_ai.output.messages"] = output
            return end_attributes

        return _TimedSpan(span, self._model_duration, labels, get_end_attributes)

    def start_tool_span(self, ctx: TracedContext, call_state: CallState) -> Span:
        start = call_state.starts[-1]
        labels = {"gen_ai.operation.name": "execute_tool", "gen_ai.tool.name": start.tool}
        attributes = labels | {"gen_ai.tool.call.id": start.call_id, "gen_ai.tool.type": "function"}
        attributes["turnkeep.tool.effect"] = start.effect
        span = self._start_span(ctx, f"execute_tool {start.tool}", attributes)
        if has_content := self._include_content and span.is_recording():
            args = _encode_attribute(redact_json(start.args, ctx.redacted))
            span.set_attribute("gen_ai.tool.call.arguments", args)

        def get_end_attributes(_: None) -> Attributes:
            result = call_state.result
            # A call with neither a result nor a question is a paused delegation.
            outcome = result.outcome if result else "unknown" if call_state.question_state else None
            end_attributes: Attributes = {"turnkeep.tool.outcome": outcome} if outcome else {}
            if outcome in ("failed", "unknown"):
                end_attributes["error.type"] = (
                    "tool_error" if outcome == "failed" else "outcome_unknown"
                )
            if result and has_content:
                shown_text = result.shown or result.content
                end_attributes["gen_ai.tool.call.result"] = json_codec.replace_lone_surrogates(
                    shown_text
                )
            return end_attributes

        return _TimedSpan(span, self._tool_duration, labels, get_end_attributes)

    def start_review_span(self, ctx: TracedContext, stage: str, reviewer: str) -> Span:
        labels = {"turnkeep.review.stage": stage, "turnkeep.review.reviewer": reviewer}

        def get_end_attributes(verdict: Any) -> Attributes:
            kind = getattr(verdict, "kind", None)
            return {"turnkeep.review.verdict": kind} if isinstance(kind, str) else {}

        span = self._start_span(ctx, f"review {reviewer}", labels)
        return _TimedSpan(span, self._review_duration, labels, get_end_attributes)
