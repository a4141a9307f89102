"""Invalid input raises an error that names the parameter, the value and the remedy."""

import functools
import inspect
import pickle
from pathlib import Path

import pytest

from turnkeep import Agent, Limits, Model, Review, TurnStep, errors, telemetry, tool
from turnkeep.assistant.config import ConfigError
from turnkeep.driver import ShellObservation
from turnkeep.errors import UsageError
from turnkeep.mcp import MCPServer
from turnkeep.server import Principal, Service, bearer_tokens
from turnkeep.server.responses import ApiError
from turnkeep.testing import ScriptedModel, call
from turnkeep.workspace import Workspace


def pay(cents: int) -> str:
    return "paid"


def build_agent(**options):
    return Agent(ScriptedModel(then="ok"), **options)


def run_turn(**options):
    return build_agent().run_sync("Hello", **options)


build_tool = functools.partial(tool, pay)
build_model = functools.partial(Model, "openai:x")
build_principal = functools.partial(Principal, "ann")
build_mcp_server = functools.partial(MCPServer, "files", command="server")

FLAGS = [
    (build_agent, "compaction"),
    *((run_turn, name) for name in ("unattended", "supersede", "strict")),
    *((build_tool, name) for name in ("approval", "untrusted", "parallel", "advertised")),
    (build_model, "cache"),
    (build_model, "parallel_tool_calls"),
    (functools.partial(Review, pay), "stream_unreviewed"),
    (lambda **options: Service(build_agent(), token="t" * 24, **options), "ephemeral"),
    (build_principal, "decides_own"),
    (build_mcp_server, "trust_hints"),
    (build_mcp_server, "required"),
    (Workspace, "sandbox"),
    (telemetry.configure, "content"),
    (telemetry.configure, "enabled"),
    (functools.partial(ShellObservation, "ls", ""), "untrusted"),
]


@pytest.mark.parametrize(("function", "name"), FLAGS)
@pytest.mark.parametrize("value", ["false", "", 2, []])
def test_flag_rejects_other_types(function, name, value):
    with pytest.raises(UsageError, match=f"{name} must be True") as raised:
        function(**{name: value})
    assert f"got {value!r}" in str(raised.value)


@pytest.mark.parametrize(("value", "status"), [(1, "completed"), (0, "paused"), (None, "paused")])
def test_flag_accepts_zero_one_and_none(value, status):
    agent = Agent(ScriptedModel(call("pay", cents=1), "ok"), tools=[build_tool(approval=1)])
    assert agent.run_sync("Pay", unattended=value).status == status


async def test_untrusted_accepts_a_flag_or_a_source_name():
    conversation = build_agent().conversation()
    with pytest.raises(UsageError, match="untrusted must be True, False or the name of a source"):
        await conversation.run("Hello", untrusted=["mail"])
    await conversation.run("Hello", untrusted=1)
    assert await conversation.taint() == ("the caller's input",)


@pytest.mark.parametrize(
    ("function", "name", "value"),
    [
        (build_model, "temperature", "0.2"),
        (build_principal, "owner", 7),
        (build_principal, "roles", None),
        (build_principal, "decides_own", None),
        (build_mcp_server, "timeout", "5"),
        (build_mcp_server, "connect_timeout", -1),
    ],
)
def test_invalid_value_is_rejected(function, name, value):
    with pytest.raises(UsageError, match=f"{name} must be .* got {value!r}"):
        function(**{name: value})


@pytest.mark.parametrize(
    ("name", "value"), [("status", "pasued"), ("owner", 7), ("limit", "5"), ("before", "5")]
)
async def test_invalid_listing_filter_is_rejected(name, value):
    with pytest.raises(UsageError, match=f"{name} must be .* got {value!r}"):
        await build_agent().conversations(**{name: value})


@pytest.mark.parametrize("principals", [{"t" * 24: "bob"}, {"bob": "t" * 24}])
def test_bearer_tokens_requires_principals_and_prints_no_token(principals):
    with pytest.raises(UsageError, match="map each token to a Principal") as raised:
        bearer_tokens(principals)
    assert "t" * 24 not in str(raised.value)


@pytest.mark.parametrize(
    ("function", "name", "expected"),
    [
        (build_agent, "output_type", "output"),
        (build_agent, "system_prompt", "instructions"),
        (build_agent, "instruction", "instructions"),
        (build_agent, "stor", "store"),
        (build_tool, "requires_approval", "approval"),
        (run_turn, "idempotency_key", "key"),
        (build_model, "timeout", "first_token_timeout"),
        (Limits, "timeout", "seconds"),
    ],
)
def test_unknown_option_gets_a_suggestion(function, name, expected):
    with pytest.raises(UsageError, match=f"no option '{name}'. Did you mean '{expected}'"):
        function(**{name: 3})


def test_option_checks_preserve_signatures():
    assert "temperature" in inspect.signature(Model).parameters
    assert "seconds" in inspect.signature(Limits).parameters


def test_message_list_as_prompt_points_to_add_history():
    with pytest.raises(UsageError, match=r"dict at index 0.*add_history.*from_openai"):
        build_agent().run_sync([{"role": "user", "content": "Hello"}])


def test_synchronous_step_is_rejected():
    class SyncStep(TurnStep):
        def before_model(self, ctx):
            pass

    with pytest.raises(UsageError, match=r"SyncStep\.before_model .*async def"):
        build_agent(steps=[SyncStep()])


def test_step_with_a_synchronous_decorator_runs():
    async def stop_turn(self, ctx):
        ctx.stop("custom", closing_answer=False)

    class DecoratedStep(TurnStep):
        @functools.wraps(stop_turn)
        def before_model(self, ctx):
            return stop_turn(self, ctx)

    assert build_agent(steps=[DecoratedStep()]).run_sync("Hello").stop_reason == "custom"


def test_step_without_an_override_is_rejected():
    class MisspelledStep(TurnStep):
        async def before_modle(self, ctx):
            pass

    with pytest.raises(UsageError, match="MisspelledStep overrides neither"):
        build_agent(steps=[MisspelledStep()])


def test_before_answer_must_return_a_string_or_none():
    class BooleanStep(TurnStep):
        async def before_answer(self, ctx):
            return True

    with pytest.raises(UsageError, match=r"BooleanStep\.before_answer must return .* got True"):
        build_agent(steps=[BooleanStep()]).run_sync("Hello")


@pytest.mark.parametrize(
    "error",
    [
        errors.MissingExtra("Tracing", "otel"),
        errors.ModelError("Slow down.", "rate_limit", status=429, retry_after=2),
        errors.VerificationError("Invalid hash.", 3),
        errors.StepFailed("pay", "c1", "Declined."),
        ApiError(422, "invalid", "Invalid body."),
        ConfigError(Path("settings.toml"), "model", "must be a string"),
        *(
            error_type("c1")
            for error_type in vars(errors).values()
            if isinstance(error_type, type) and issubclass(error_type, errors.TurnkeepError)
            if error_type is not errors.MissingExtra
            if not issubclass(error_type, errors.StepError)
        ),
    ],
    ids=lambda error: type(error).__name__,
)
def test_exception_survives_pickling(error):
    copy = pickle.loads(pickle.dumps(error))
    assert (type(copy), str(copy), vars(copy)) == (type(error), str(error), vars(error))


def test_missing_extra_names_a_runnable_command_after_pickling():
    copy = pickle.loads(pickle.dumps(errors.MissingExtra("Tracing", "otel")))
    assert copy.msg == str(copy)
    assert 'pip install ".[otel]"' in copy.msg


async def test_an_unknown_conversation_error_mentions_the_owner():
    agent = build_agent()
    await agent.conversation("c", owner="tenant").run("Hello")
    with pytest.raises(errors.ConversationNotFound, match="owner="):
        await agent.conversation("c").resume()
