"""SmolLM2-1.7B on a real Ollama server, which calls tools without any example in its history."""

import random

import pytest
from support.cli_harness import cli  # noqa: F401
from support.ollama import MODEL, run_ollama_server
from support.polling import wait_until

pytestmark = pytest.mark.services

AGENT_SOURCE = f'''
import os, time
from pathlib import Path
from turnkeep import Agent, Limits, Reconciled, tool

def record_effect(line):
    with open("effects", "a") as file:
        print(line, file=file)
    if os.environ.get("BLOCK_AFTER_EFFECT"):
        time.sleep(600)

def find_shipment(order_id: str) -> Reconciled:
    is_shipped = f"ship {{order_id}}" in Path("effects").read_text()
    return Reconciled.done("The replacement was shipped.") if is_shipped else Reconciled.not_done()

@tool(reconcile=find_shipment)
def ship_replacement(order_id: str) -> str:
    """Ship a replacement for an order."""
    record_effect(f"ship {{order_id}}")
    return "The replacement was shipped."

@tool(approval=True)
def refund(order_id: str, cents: int) -> str:
    """Refund an amount in cents for an order."""
    record_effect(f"refund {{order_id}} {{cents}}")
    return "The refund was paid."

tools = [ship_replacement, refund]
agent = Agent("ollama:{MODEL}", name="shop", tools=tools, limits=Limits(model_turns=3))
'''


@pytest.fixture(scope="module")
def ollama_url(tmp_path_factory):
    with run_ollama_server(tmp_path_factory.mktemp("ollama"), is_large=True) as url:
        yield url


@pytest.fixture
def commands(cli, ollama_url, monkeypatch):  # noqa: F811
    (cli.directory / "shop.py").write_text(AGENT_SOURCE)
    monkeypatch.setenv("OLLAMA_HOST", ollama_url)
    return cli


def test_a_kill_after_the_effect_does_not_repeat_it(commands):
    args = ("run", "Ship a replacement for order A17.", "--id", "c", "--agent", "shop:agent")
    with commands.spawn(*args, env={"BLOCK_AFTER_EFFECT": "1"}) as process:
        try:
            wait_until(lambda: commands.effects or process.poll() is not None, timeout=600)
            assert process.poll() is None, process.communicate()
        finally:
            process.kill()

    result = commands("resume", "c", "--json")
    assert (result.json["status"], commands.effects) == ("completed", ["ship A17"])
    assert "ship_replacement: The replacement was shipped." in commands("show", "c").out
    assert commands("verify", "c").code == 0


@pytest.mark.parametrize(
    ("decision", "expected_effects"), [("approve", ["refund B42 499"]), ("deny", [])]
)
def test_a_refund_runs_only_if_it_is_approved(commands, decision, expected_effects):
    prompt = "Please refund 499 cents for the order with the id B42."
    paused = commands("run", prompt, "--id", "c", "--agent", "shop:agent", "--json").json
    assert (paused["status"], commands.effects) == ("paused", []), paused["text"]
    (question,) = paused["pending_approvals"]
    assert (question["tool"], question["args"]) == ("refund", {"order_id": "B42", "cents": 499})

    result = commands(decision, "c", question["id"], "--json").json
    assert (result["status"], commands.effects) == ("completed", expected_effects)


def test_doctor_reports_what_the_model_can_do(commands):
    random.seed(1)
    result = commands("doctor", "--model", f"ollama:{MODEL}", "--timeout", "600", "--json")
    text, tool_round_trip, *others = result.json["checks"]
    # The model calls the tool, but does not always repeat its result.
    assert "made no valid tool call" not in tool_round_trip["detail"]
    # The model has no vision, and its context window is 1,024 tokens.
    statuses = [check["status"] for check in (text, *others)]
    assert statuses == ["passed", "passed", "failed", "not_applicable"], result.out
    assert result.code == 1
