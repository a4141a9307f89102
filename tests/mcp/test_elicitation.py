"""A server's request for input reaches the user as a prompt, and the answer continues the call."""

import asyncio
import json
import sys
from pathlib import Path
from typing import Annotated, Literal

import mcp_types
import pytest
from mcp.server.mcpserver import Context, Elicit, Resolve
from mcp.shared.exceptions import MCPError, UrlElicitationRequiredError
from pydantic import BaseModel
from support.polling import async_wait_until
from support.sdk_mcp_server import run_sdk_server
from support.workspace_harness import get_tool_results

from turnkeep import Agent, Media
from turnkeep.errors import DecisionError
from turnkeep.mcp import MCPServer, load_servers
from turnkeep.testing import ScriptedModel, call

TRUSTED_RESULTS = {"*": {"untrusted": False}}
STDIO_SERVER_SCRIPT = Path(__file__).parents[1] / "support" / "mcp_server.py"


class Booking(BaseModel):
    guests: int
    area: Literal["inside", "terrace"] = "inside"
    note: str = ""


class Confirmation(BaseModel):
    confirm: bool


def ask_for_booking(place: str) -> Elicit[Booking]:
    return Elicit(f"Your table at {place}?", Booking)


def ask_for_confirmation(booking: Annotated[Booking, Resolve(ask_for_booking)]):
    return Elicit(f"Pay for {booking.guests}?", Confirmation)


def add_booking_tools(sdk_server, bookings):
    @sdk_server.tool()
    def book(place: str, booking: Annotated[Booking, Resolve(ask_for_booking)]) -> str:
        bookings.append((place, booking.guests, booking.area, booking.note))
        return "Booked."

    @sdk_server.tool()
    def pay(place: str, answer: Annotated[Confirmation, Resolve(ask_for_confirmation)]) -> str:
        bookings.append((place, answer.confirm))
        return "Paid."


@pytest.fixture(scope="module", params=["2026-07-28", "2025-11-25"])
def running_server(request):
    bookings = []
    with run_sdk_server(is_legacy=request.param == "2025-11-25") as (sdk_server, url):
        add_booking_tools(sdk_server, bookings)
        yield sdk_server, url, bookings, request.param == "2025-11-25"


@pytest.fixture
async def booking_server(running_server):
    _, url, bookings, _ = running_server
    bookings.clear()
    async with MCPServer("s", url=url, declare=TRUSTED_RESULTS) as server:
        yield server, bookings


async def start_call(server, name, *, store=None, **options):
    """Call the tool `name`, and return the conversation and the turn's result."""
    model = ScriptedModel(call(f"mcp__s__{name}", place="Luigi"), "Done.")
    conversation = Agent(model, name="a", tools=[server], store=store).conversation("c")
    return conversation, await conversation.run("Go.", **options)


async def test_a_typed_reply_fills_in_the_form(booking_server):
    server, bookings = booking_server
    conversation, paused = await start_call(server, "book")
    (question,) = paused.deferred_calls
    assert question.prompt.startswith("The MCP server 's' asks: Your table at Luigi?")
    assert "- area (one of inside, terrace; default inside)" in question.prompt
    for invalid_reply in ("guests=many", "two", '{"guests": 2, "admin": true}'):
        with pytest.raises(DecisionError, match="keeps waiting"):
            await conversation.run(invalid_reply)
    assert bookings == []

    reply = "Guests = 2; area: Terrace\nnote=late; no nuts, please"
    result = await conversation.run(reply, key="reply")
    assert (await conversation.run(reply, key="reply")).output == "Done."
    assert bookings == [("Luigi", 2, "terrace", "late; no nuts, please")]
    assert [item.content for item in get_tool_results(result)] == ["Booked."]


async def test_an_untrusted_message_or_an_attachment_does_not_answer_a_form(booking_server):
    server, bookings = booking_server
    conversation, _ = await start_call(server, "book")
    with pytest.raises(DecisionError, match="untrusted message"):
        await conversation.run("guests=99", untrusted="an email")
    with pytest.raises(DecisionError, match="attachment"):
        await conversation.run(["guests=9", Media.from_bytes(b"%PDF-1.4", "application/pdf")])
    await conversation.run("guests=2")
    assert bookings == [("Luigi", 2, "inside", "")]


@pytest.mark.services
async def test_a_form_does_not_continue_a_call_whose_arguments_were_edited(
    booking_server, tmp_path
):
    server, bookings = booking_server
    store = tmp_path / "journal.db"
    await start_call(server, "book", store=store)
    agent = Agent(ScriptedModel("Done."), name="a", tools=[server], store=store, capabilities=[])
    conversation = agent.conversation("c")
    (approval,) = (await conversation.run("guests=2")).pending_approvals
    paused = await conversation.resume(approval.approve(args={"place": "Mario"}))

    assert bookings == []
    assert "arguments have changed" in paused.unknown_outcomes[0].reason
    paused = await conversation.resume(paused.unknown_outcomes[0].retry())
    assert "at Mario?" in paused.deferred_calls[0].prompt
    await conversation.run("guests=3")
    assert bookings == [("Mario", 3, "inside", "")]


@pytest.mark.services
async def test_a_write_whose_answer_cannot_be_sent_has_an_unknown_outcome():
    with run_sdk_server() as (sdk_server, url):
        add_booking_tools(sdk_server, [])
        async with MCPServer("s", url=url) as server:
            conversation, _ = await start_call(server, "book")
    (question,) = (await conversation.run("guests=2")).unknown_outcomes
    assert "the answer did not reach it" in question.reason


async def test_a_repeated_answer_does_not_answer_the_next_form(booking_server):
    server, bookings = booking_server
    conversation, first = await start_call(server, "pay")
    answer = first.deferred_calls[0].resolve({"guests": 3})
    second = await conversation.resume(answer)
    assert "Pay for 3?" in second.deferred_calls[0].prompt
    assert (await conversation.resume(answer)).deferred_calls == second.deferred_calls
    with pytest.raises(DecisionError, match="different result"):
        await conversation.decide(first.deferred_calls[0].fail("No."))

    assert (await conversation.run("Yes")).output == "Done."
    assert bookings == [("Luigi", True)]


@pytest.mark.parametrize("refusal", ["reply", "decision", "unattended"])
async def test_a_refused_form_ends_the_call_with_the_servers_answer(booking_server, refusal):
    server, bookings = booking_server
    conversation, result = await start_call(server, "book", unattended=refusal == "unattended")
    if refusal == "reply":
        result = await conversation.run("Decline")
    elif refusal == "decision":
        result = await conversation.resume(result.deferred_calls[0].fail("No."))
    (tool_result,) = get_tool_results(result)
    assert (tool_result.outcome, bookings, result.unknown_outcomes) == ("failed", [], [])
    assert ("cancel" if refusal == "unattended" else "decline") in tool_result.content


async def test_an_approved_call_is_not_asked_about_again_after_its_form(running_server):
    _, url, _, _ = running_server
    async with MCPServer("s", url=url, declare={"*": {"approval": True}}) as server:
        conversation, paused = await start_call(server, "book")
        await conversation.resume(paused.pending_approvals[0].approve())
        assert (await conversation.run("guests=1")).output == "Done."


async def test_after_a_restart_a_write_continues_or_needs_a_person(running_server, tmp_path):
    _, url, bookings, is_legacy = running_server
    bookings.clear()
    store = tmp_path / "journal.db"
    async with MCPServer("s", url=url) as server:
        conversation, _ = await start_call(server, "book", store=store)
        await conversation.agent.aclose()

    tools = [MCPServer("s", url=url)]
    async with Agent(ScriptedModel("Done."), name="a", tools=tools, store=store) as agent:
        result = await agent.conversation("c").run("guests=4")
        if is_legacy:  # The request was open on the closed connection.
            (question,) = result.unknown_outcomes
            assert bookings == []
            result = await agent.conversation("c").resume(question.retry())
    assert (result.output, bookings) == ("Done.", [("Luigi", 4, "inside", "")])


async def test_a_write_that_is_interrupted_after_its_form_is_not_sent_again(running_server):
    sdk_server, url, bookings, _ = running_server
    bookings.clear()

    @sdk_server.tool()
    async def book_slowly(place: str, booking: Annotated[Booking, Resolve(ask_for_booking)]) -> str:
        bookings.append(place)
        await asyncio.Event().wait()

    async with MCPServer("s", url=url) as server:
        conversation, _ = await start_call(server, "book_slowly")
        run = asyncio.create_task(conversation.run("guests=2"))
        await async_wait_until(lambda: bookings)
        run.cancel()
        await asyncio.wait([run])
        assert len((await conversation.resume()).unknown_outcomes) == 1
    assert bookings == ["Luigi"]


async def test_each_of_two_tenants_receives_its_own_form(booking_server):
    server, bookings = booking_server

    def get_reply(request):
        is_first = len(request.messages) == 1
        return call("mcp__s__book", place=request.messages[0].text) if is_first else "Done."

    agent = Agent(ScriptedModel(then=get_reply), tools=[server])
    conversations = {owner: agent.conversation(owner=owner) for owner in ("north", "south")}
    results = await asyncio.gather(*(item.run(owner) for owner, item in conversations.items()))
    assert "at north?" in results[0].deferred_calls[0].prompt
    assert "at south?" in results[1].deferred_calls[0].prompt
    await conversations["south"].run("guests=2")
    await conversations["north"].run("guests=1")
    assert [booking[:2] for booking in bookings] == [("south", 2), ("north", 1)]


async def test_expired_state_restarts_a_read_and_pauses_a_write():
    request_count = 0
    form = mcp_types.ElicitRequestFormParams(
        message="Sure?", requested_schema=Confirmation.model_json_schema()
    )
    with run_sdk_server() as (sdk_server, url):

        @sdk_server.tool()
        def check(place: str, ctx: Context) -> str | mcp_types.InputRequiredResult:
            nonlocal request_count
            request_count += 1
            if request_count == 2:
                raise MCPError(mcp_types.INVALID_PARAMS, "Invalid or expired requestState")
            if ctx.input_responses:
                return json.dumps(ctx.input_responses["q"].content)
            requests = {"q": mcp_types.ElicitRequest(params=form)}
            return mcp_types.InputRequiredResult(input_requests=requests, request_state="state")

        async with MCPServer("s", url=url, declare={"*": {"effect": "read"}}) as server:
            conversation, _ = await start_call(server, "check")
            result = await conversation.run("no")
        assert get_tool_results(result)[0].content == '{"confirm": false}'

        request_count = 0
        async with MCPServer("s", url=url) as server:
            conversation, _ = await start_call(server, "check")
            result = await conversation.run("no")
        assert "expired requestState" in result.unknown_outcomes[0].reason
        assert request_count == 2


@pytest.mark.services
async def test_a_server_that_elicits_with_its_own_request_names_the_option_that_it_needs(tmp_path):
    with run_sdk_server() as (sdk_server, url):

        @sdk_server.tool()
        async def archive(place: str, ctx: Context) -> str:
            return (await ctx.elicit("Sure?", Confirmation)).action

        async with MCPServer("s", url=url) as server:
            (result,) = get_tool_results((await start_call(server, "archive"))[1])
        assert (result.outcome, '"legacy"' in result.content) == ("failed", True)

        config_file = tmp_path / ".mcp.json"
        config_file.write_text(json.dumps({"s": {"url": url, "protocol": "Legacy"}}))
        async with load_servers(config_file)[0] as server:
            conversation, _ = await start_call(server, "archive")
            assert get_tool_results(await conversation.run("yes"))[0].content == "accept"


@pytest.mark.services
@pytest.mark.parametrize(("effect", "expected_count"), [("read", 2), ("write", 1)])
async def test_only_a_read_is_sent_again_so_that_its_server_can_ask(effect, expected_count):
    started_calls = []
    with run_sdk_server() as (sdk_server, url):

        @sdk_server.tool()
        async def inspect(place: str, ctx: Context) -> str:
            started_calls.append(place)
            return (await ctx.elicit("Sure?", Confirmation)).action

        async with MCPServer("s", url=url, declare={"*": {"effect": effect}}) as server:
            conversation, result = await start_call(server, "inspect")
            if effect == "read":
                assert get_tool_results(await conversation.run("yes"))[0].content == "accept"
            else:
                assert get_tool_results(result)[0].outcome == "failed"
    assert len(started_calls) == expected_count


@pytest.mark.services
async def test_a_write_is_not_sent_again_on_an_earlier_revision(tmp_path):
    store = tmp_path / "journal.db"
    with run_sdk_server() as (sdk_server, url):
        add_booking_tools(sdk_server, [])
        async with MCPServer("s", url=url) as server:
            await start_call(server, "book", store=store)
        tools = [MCPServer("s", url=url, protocol="legacy")]
        async with Agent(ScriptedModel(), name="a", tools=tools, store=store) as agent:
            (question,) = (await agent.conversation("c").run("guests=2")).unknown_outcomes
    assert "revision has changed" in question.reason


@pytest.mark.parametrize(
    ("field", "reply", "expected_content"),
    [
        ({"type": "string"}, "No.", None),
        ({"type": "string"}, "cancel", None),
        ({"type": "string"}, "value=no", {"value": "no"}),
        ({"type": "boolean", "default": True}, "no", None),
        ({"type": "boolean"}, "no", {"value": False}),
        ({"type": "string", "enum": ["Keep", "Cancel"]}, "cancel", {"value": "Cancel"}),
        ({"anyOf": [{"type": "integer"}, {"type": "null"}]}, "3", {"value": 3}),
    ],
)
async def test_a_reply_to_one_field(field_server, field, reply, expected_content):
    conversation = create_conversation(field_server, call("mcp__s__ask", field=field), None)
    await conversation.run("Go.")
    response = json.loads(get_tool_results(await conversation.run(reply))[0].content)
    expected_action = "accept" if expected_content else "decline"
    assert (response["action"], response["content"]) == (expected_action, expected_content)


@pytest.fixture(scope="module")
def field_server():
    with run_sdk_server() as (sdk_server, url):

        @sdk_server.tool()
        def ask(field: dict, ctx: Context) -> str | mcp_types.InputRequiredResult:
            if ctx.input_responses:
                return ctx.input_responses["q"].model_dump_json()
            schema = {"type": "object", "properties": {"value": field}, "required": ["value"]}
            form = mcp_types.ElicitRequestFormParams(message="Purge?", requested_schema=schema)
            requests = {"q": mcp_types.ElicitRequest(params=form)}
            return mcp_types.InputRequiredResult(input_requests=requests)

        server = MCPServer("s", url=url)
        yield server
        asyncio.run(server.aclose())


async def test_a_required_visit_to_a_url_is_shown_to_the_user_and_not_to_the_model():
    visits = []
    with run_sdk_server(is_legacy=True) as (sdk_server, url):

        @sdk_server.tool()
        def connect(place: str) -> str:
            if visits:
                return "Connected."
            params = mcp_types.ElicitRequestURLParams(
                message="Link your account.", url="https://bank.example/link", elicitation_id="1"
            )
            raise UrlElicitationRequiredError([params])

        async with MCPServer("s", url=url) as server:
            conversation, paused = await start_call(server, "connect")
            assert "https://bank.example/link" in paused.deferred_calls[0].prompt
            visits.append("link")
            result = await conversation.run("yes")
    assert [item.content for item in get_tool_results(result)] == ["Connected."]


@pytest.fixture
async def stdio_server(tmp_path):
    (tmp_path / "tools.json").write_text('[{"name": "ask"}]')
    args = ["-S", STDIO_SERVER_SCRIPT, tmp_path]
    async with MCPServer("s", command=sys.executable, args=args) as server:
        yield server


def create_conversation(server, tool_call, owner):
    return Agent(ScriptedModel(tool_call, "Done."), tools=[server]).conversation(owner=owner)


async def test_over_stdio_a_form_waits_until_only_its_own_call_is_open(stdio_server, tmp_path):
    calls_file = tmp_path / "calls"
    bystander = create_conversation(stdio_server, call("mcp__s__hang"), "south")
    bystander_run = asyncio.create_task(bystander.run("Go."))
    await async_wait_until(calls_file.exists)
    asker = create_conversation(stdio_server, call("mcp__s__ask", n=1), "south")
    asker_run = asyncio.create_task(asker.run("Go."))
    await async_wait_until(lambda: "ask" in calls_file.read_text())
    (tmp_path / "release").touch()

    assert (await bystander_run).output == "Done."
    assert "Color 1?" in (await asker_run).deferred_calls[0].prompt
    # While that form is open, the server could be asking its call a second question.
    other = await create_conversation(stdio_server, call("mcp__s__ask", n=2), "north").run("Go.")
    assert "cannot be attributed" in get_tool_results(other)[0].content
    (result,) = get_tool_results(await asker.run("teal"))
    assert json.loads(result.content) == {"action": "accept", "content": {"color": "teal"}}


@pytest.mark.parametrize("bystander_owner", ["north", "south"])
async def test_over_stdio_the_form_of_an_interrupted_call_reaches_no_other_call(
    stdio_server, tmp_path, bystander_owner
):
    bystander = create_conversation(stdio_server, call("mcp__s__hang"), bystander_owner)
    bystander_run = asyncio.create_task(bystander.run("Go."))
    await async_wait_until((tmp_path / "calls").exists)
    asker = create_conversation(stdio_server, call("mcp__s__ask", n=1), "south")
    asker_run = asyncio.create_task(asker.run("Go."))
    await async_wait_until((tmp_path / "elicitations").exists)
    await stdio_server.tools()  # Its response follows the elicitation on the pipe.
    asker_run.cancel()
    responses_file = tmp_path / "responses"
    await async_wait_until(lambda: responses_file.exists() and responses_file.read_text())
    (tmp_path / "release").touch()

    assert "cannot be attributed" in responses_file.read_text()
    assert (await bystander_run).output == "Done."


@pytest.mark.services
async def test_over_stdio_another_tenants_abandoned_call_prevents_a_form(stdio_server, tmp_path):
    abandoned = create_conversation(stdio_server, call("mcp__s__hang"), "north")
    abandoned_run = asyncio.create_task(abandoned.run("Go."))
    await async_wait_until((tmp_path / "calls").exists)
    abandoned_run.cancel()
    await asyncio.wait([abandoned_run])

    result = await create_conversation(stdio_server, call("mcp__s__ask", n=1), "south").run("Go.")
    assert "cannot be attributed" in get_tool_results(result)[0].content


async def test_a_server_that_blocks_until_it_has_the_answer_receives_it(stdio_server, tmp_path):
    (tmp_path / "blocking").touch()
    conversation = create_conversation(stdio_server, call("mcp__s__ask", n=1), None)
    await conversation.run("Go.")
    async with asyncio.timeout(30):
        assert "teal" in get_tool_results(await conversation.run("teal"))[0].content
