"""Deciding in Chromium. Set TURNKEEP_SCREENSHOTS to a directory to save screenshots there."""

import asyncio
import os
from decimal import Decimal
from pathlib import Path

import pytest
from support import programs
from support.refund_desk import CLOSED_ORDER, UNREACHABLE_ORDER, build_refund_desk
lazy from playwright.async_api import async_playwright, expect

from turnkeep import Agent, Approval, tool
from turnkeep.server import Principal
from turnkeep.testing import ScriptedModel, call

pytestmark = pytest.mark.services

SCREENS = {
    "desktop": {"viewport": {"width": 1000, "height": 800}},
    "phone": {"viewport": {"width": 320, "height": 800}, "has_touch": True, "is_mobile": True},
}
on_each_screen = pytest.mark.parametrize("screen", SCREENS)


class InboxHarness:
    """A service with a refund agent, and a browser page for its console."""

    def __init__(self, page, screen):
        self.page = page
        self.screen = screen
        self.effects = []
        self.cards = page.get_by_role("article")
        self.principals = {
            "the-token-of-dana": Principal("dana", roles=["approver"]),
            "the-token-of-erik": Principal("erik", roles=["admin"]),
            "the-token-of-reader": Principal("reader", roles=["reader"]),
        }

    async def start_service(self, start_service, directory):
        self.agent = build_refund_desk(directory, self.effects)
        self.api = await start_service(self.agent, authenticate=self.authenticate_request)
        self.url = str(self.api.authenticate_as("erik").base_url.join("/"))

    def authenticate_request(self, request):
        return self.principals.get(request.headers.get("authorization", "").partition(" ")[2])

    async def request_refunds(self, *orders, text="My order {} arrived broken. Refund $49.99."):
        """Start a turn for each of `orders`, and return their questions."""
        results = [
            await self.agent.conversation(order, owner="acme").run(text.format(order), by="ann")
            for order in orders
        ]
        return [result.questions[0] for result in results]

    async def decide_as_colleague(self, question, decision_type, **fields):
        path = f"/conversations/{question.args['order']}/decisions?owner=acme&wait=true"
        body = {"type": decision_type, "id": question.id, **fields}
        (await self.api.post(path, json=body)).raise_for_status()

    async def open_inbox(self, name="dana"):
        await self.page.goto(f"{self.url}#token=the-token-of-{name}")
        await expect(self.page.get_by_role("heading", name="Inbox")).to_be_visible()

    def find_button(self, card_index, name):
        return self.cards.nth(card_index).get_by_role("button", name=name, exact=True)

    async def aim_at(self, button):
        """Return the center of `button` once it accepts clicks."""
        await button.click(trial=True)
        box = await button.bounding_box()
        return box["x"] + box["width"] / 2, box["y"] + box["height"] / 2

    async def press_at(self, point):
        page = self.page
        await (page.touchscreen.tap if self.screen == "phone" else page.mouse.click)(*point)

    async def get_card_positions(self):
        return await self.cards.evaluate_all("cards => cards.map(card => card.offsetTop)")

    async def check_layout(self, name):
        """Assert that the page fits its screen, and save screenshots if requested."""
        width = await self.page.evaluate("document.documentElement.scrollWidth")
        assert width <= SCREENS[self.screen]["viewport"]["width"]
        if directory := os.environ.get("TURNKEEP_SCREENSHOTS"):
            await self.page.evaluate("scrollTo(0, 0)")
            for scheme in ("dark", "light"):
                await self.page.emulate_media(color_scheme=scheme)
                path = Path(directory, f"{name}-{self.screen}-{scheme}.png")
                await self.page.screenshot(path=path, full_page=True)


@pytest.fixture
def screen():
    return "desktop"


@pytest.fixture
async def inbox(start_service, tmp_path, screen):
    expect.set_options(timeout=30_000)
    chromium = programs.install_system_program("chromium")
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=chromium)
        context = await browser.new_context(**SCREENS[screen])
        browser_errors = []
        context.on("weberror", lambda error: browser_errors.append(str(error.error)))
        harness = InboxHarness(await context.new_page(), screen)
        await harness.start_service(start_service, tmp_path)
        yield harness
        await browser.close()
    assert not browser_errors


@on_each_screen
async def test_a_double_click_acts_once_and_the_card_shows_the_outcome(inbox):
    await inbox.request_refunds("A-1", CLOSED_ORDER, UNREACHABLE_ORDER, "A-4")
    await inbox.open_inbox()
    await expect(inbox.cards.first).to_contain_text("ann askedMy order A-1 arrived broken.")
    await expect(inbox.cards.first).to_contain_text("The carrier confirms the damage to A-1")
    positions = await inbox.get_card_positions()
    for index, label, interval, expected_text in [
        (0, "Approve", 0.08, "It ran. Refunded 4999 cents"),
        (1, "Approve", 0.25, "It failed."),
        (2, "Approve", 0.15, "outcome unknown"),
        (4, "Run it again", 0.15, "Allowed to run again by dana"),
    ]:
        point = await inbox.aim_at(inbox.find_button(index, label))
        await inbox.press_at(point)
        await asyncio.sleep(interval)
        await inbox.press_at(point)
        await expect(inbox.cards.nth(index)).to_contain_text(expected_text)
    await expect(inbox.cards).to_have_count(6)
    await expect(inbox.cards.nth(1)).to_contain_text("The customer's card is closed.")
    assert (await inbox.get_card_positions())[:4] == positions
    assert [order for order, _ in inbox.effects] == ["A-1", UNREACHABLE_ORDER, UNREACHABLE_ORDER]
    await inbox.check_layout("outcomes")
    await inbox.page.get_by_role("button", name="Clear decided").click()
    await expect(inbox.cards).to_have_count(2)


@on_each_screen
async def test_a_button_that_has_just_moved_ignores_a_click(inbox):
    await inbox.request_refunds("A-1", "A-2")
    await inbox.open_inbox()
    await inbox.find_button(0, "Deny").click()
    await inbox.aim_at(inbox.find_button(1, "Approve"))
    # Both clicks are in one script, so that load cannot lengthen their interval.
    script = """async back => {
        back.click();
        for (const _ of [1, 2]) await new Promise(requestAnimationFrame);
        const approve = document.querySelector("article + article button");
        approve.dispatchEvent(new MouseEvent("click", {bubbles: true, detail: 1}));
    }"""
    await inbox.find_button(0, "Back").evaluate(script)
    await inbox.find_button(0, "Approve").click()
    await expect(inbox.cards.first).to_contain_text("It ran.")
    assert inbox.effects == [("A-1", 4999)]


# Resolves once a card appears, and reports whether its Approve button still ignores a click 0.6 s
# later. The timers are in one page, so that load cannot change their order.
_WATCH_NEW_CARD_SCRIPT = """() => {
    const previous = new Set(
        document.querySelectorAll("article button").values().filter(item => item.checkVisibility())
    );
    window.isSuspended = (async () => {
        let button;
        while (!button?.checkVisibility() || previous.has(button)) {
            await new Promise(requestAnimationFrame);
            button = document.querySelector("article button");
        }
        await new Promise(resolve => setTimeout(resolve, 600));
        return button.ariaDisabled === "true";
    })();
}"""


async def test_cards_that_a_search_or_a_sign_in_reveals_ignore_a_click(inbox):
    await inbox.request_refunds("A-1", "A-2")
    await inbox.open_inbox()
    page = inbox.page
    await page.evaluate(_WATCH_NEW_CARD_SCRIPT)
    await page.get_by_label("Order", exact=True).select_option(label="Newest first")
    assert await page.evaluate("isSuspended")

    inbox.principals["a-new-token-of-dana"] = inbox.principals.pop("the-token-of-dana")
    await page.get_by_label("Token").fill("a-new-token-of-dana")
    await page.evaluate(_WATCH_NEW_CARD_SCRIPT)
    await page.get_by_role("button", name="Sign in").click()
    assert await page.evaluate("isSuspended")


async def test_the_last_search_wins_and_a_failed_one_leaves_the_list_current(inbox):
    first, _ = await inbox.request_refunds("A-1", "A-2")
    await inbox.open_inbox()
    page, search_input = inbox.page, inbox.page.get_by_label("Search the inbox")
    await page.route("**/inbox?search=fails*", lambda route: route.abort())
    await search_input.fill("fails")
    await search_input.press("Enter")
    await expect(page.get_by_role("alert")).to_contain_text("did not respond")
    await inbox.decide_as_colleague(first, "deny")
    await expect(inbox.cards.first).to_contain_text("Denied by erik")

    await page.route("**/inbox?search=hangs*", lambda route: None)
    for text in ("hangs", "A-2"):
        await search_input.fill(text)
        await search_input.press("Enter")
    await expect(inbox.cards).to_have_count(1)
    assert page.url.endswith("#inbox?search=A-2")


async def test_a_page_does_not_write_to_the_url_of_the_next(inbox):
    await inbox.open_inbox()
    script = """select => {
        location.hash = "#conversations";
        select.value = "newest";
        select.dispatchEvent(new Event("change"));
        return location.hash;
    }"""
    assert await inbox.page.get_by_label("Order", exact=True).evaluate(script) == "#conversations"


async def test_navigation_waits_for_the_sign_in_of_a_link(inbox):
    page = inbox.page

    async def navigate_first(route):
        await page.evaluate(
            """() => new Promise(resolve => {
                addEventListener("hashchange", () => setTimeout(resolve, 200));
                location.hash = "#grants";
            })"""
        )
        await route.continue_()

    await page.route("**/api/me?*", navigate_first, times=1)
    await page.goto(f"{inbox.url}#token=the-token-of-dana")
    await expect(page.get_by_role("heading", name="Grants")).to_be_visible()


async def test_a_stale_stalled_card_does_not_cancel_a_later_turn(inbox):
    await inbox.request_refunds("A-1")
    (summary,) = (await inbox.api.get_json("/inbox"))["items"]
    listing = {"items": [], "next": None, "stalled": [summary | {"records": 1}]}
    await inbox.page.route("**/inbox?*", lambda route: route.fulfill(json=listing))
    await inbox.open_inbox("erik")
    await inbox.find_button(0, "Cancel turn").click()
    await expect(inbox.cards.get_by_role("alert")).to_contain_text("your request was not sent")
    assert (await inbox.agent.conversation("A-1", owner="acme").summary()).status == "paused"


@on_each_screen
async def test_buttons_on_a_conversations_page_cover_no_argument(inbox):
    await inbox.request_refunds("A-1", text="Ship a new mug for {}.")
    await inbox.page.set_viewport_size(SCREENS[inbox.screen]["viewport"] | {"height": 500})
    await inbox.open_inbox()
    await inbox.cards.get_by_role("link").click()
    card = inbox.page.locator(".question-area article")
    arguments_box = await card.locator(".args").bounding_box()
    button_box = await card.get_by_role("button", name="Approve").bounding_box()
    assert button_box["y"] >= arguments_box["y"] + arguments_box["height"]


@pytest.mark.parametrize("screen", ["phone"])
async def test_a_new_question_does_not_scroll_an_open_one_away(inbox):
    (question,) = await inbox.request_refunds(UNREACHABLE_ORDER)
    await inbox.decide_as_colleague(question, "approve")
    await inbox.open_inbox()
    await inbox.page.goto(f"{inbox.url}#conversation?id={UNREACHABLE_ORDER}&owner=acme")
    viewport = inbox.page.locator(".question-viewport")
    await expect(viewport.get_by_role("article")).to_have_count(1)
    body = {"text": "Refund $1.00 for A-2.", "supersede": True}
    await inbox.api.post(f"/conversations/{UNREACHABLE_ORDER}/messages?owner=acme", json=body)
    await expect(inbox.page.get_by_role("button", name="Show the new question")).to_be_visible()
    assert await viewport.evaluate("viewport => viewport.scrollTop") == 0


@on_each_screen
async def test_a_colleagues_decision_and_a_new_entry_move_nothing(inbox):
    first, *_ = await inbox.request_refunds("A-1", "A-2", "A-3")
    await inbox.open_inbox()
    point = await inbox.aim_at(inbox.find_button(1, "Approve"))
    positions = await inbox.get_card_positions()
    await inbox.decide_as_colleague(first, "deny", reason="It was refunded last week. " * 9)
    await inbox.request_refunds("A-4")
    await expect(inbox.cards.first).to_contain_text("Denied by erik")
    await expect(inbox.cards).to_have_count(4)
    assert (await inbox.get_card_positions())[:3] == positions
    await inbox.press_at(point)
    await expect(inbox.cards.nth(1)).to_contain_text("It ran.")
    assert inbox.effects == [("A-2", 4999)]


@on_each_screen
async def test_the_keyboard_continues_with_the_next_card(inbox):
    await inbox.request_refunds("A-1", "A-2", "A-3")
    await inbox.open_inbox()
    await inbox.find_button(1, "Approve").press("Enter")
    await expect(inbox.cards.nth(1)).to_contain_text("It ran.")
    for key in ("Tab", "Tab", "Enter"):
        await inbox.page.keyboard.press(key)
    await expect(inbox.cards.nth(2)).to_contain_text("It ran.")
    assert inbox.effects == [("A-2", 4999), ("A-3", 4999)]


@on_each_screen
async def test_the_loser_of_a_race_sees_who_decided_and_what_ran(inbox):
    edited, denied = await inbox.request_refunds("A-1", "A-2")
    await inbox.open_inbox()
    colleague_decisions = [
        (denied, "deny", {}),
        (edited, "approve", {"args": {"order": "A-1", "cents": 1500}}),
    ]

    async def decide_first(route):
        question, decision_type, fields = colleague_decisions.pop()
        await inbox.decide_as_colleague(question, decision_type, **fields)
        await route.continue_()

    await inbox.page.route("**/decisions?*", decide_first)
    await inbox.find_button(0, "Approve").click()
    await inbox.find_button(1, "Deny").click()
    await inbox.page.keyboard.type("Too late\n")
    for index, expected_texts in enumerate(
        [["Edited and approved by erik", "1500 was 4999", "Refunded 1500"], ["Denied by erik"]]
    ):
        for text in [*expected_texts, "Your decision was not recorded."]:
            await expect(inbox.cards.nth(index)).to_contain_text(text)
    await expect(inbox.page.get_by_label("Reason")).to_have_value("Too late")
    await inbox.check_layout("race")
    assert inbox.effects == [("A-1", 1500)]


@on_each_screen
async def test_a_refused_edit_keeps_its_form_and_its_question(inbox):
    await inbox.request_refunds("A-1")
    await inbox.open_inbox()
    page, alert = inbox.page, inbox.cards.get_by_role("alert")
    await inbox.find_button(0, "Edit").click()
    for text, expected_error in [
        ("4999", "Nothing is changed"),
        ("1,500", "cents: enter a number"),
        ("150000", "denies these arguments"),
    ]:
        await page.get_by_label("cents").fill(text)
        await page.keyboard.press("Enter")
        await expect(alert).to_contain_text(expected_error)
        await expect(page.get_by_label("cents")).to_have_value(text)
    await inbox.check_layout("refused-edit")
    await inbox.find_button(0, "Edit as JSON").click()
    json_input = page.get_by_label("Arguments, as JSON")
    await expect(json_input).to_have_value('{\n  "order": "A-1",\n  "cents": 150000\n}')
    for text, expected_text in [
        ('{"order": "A-1", "cents": 1, "\\u0063ents": 2}', "occurs twice"),
        ('{"order": "A-1",}', "this is not valid JSON"),
        ('{"order": "A-1", "cents": 15}', "It ran. Refunded 15 cents"),
    ]:
        await json_input.fill(text)
        await inbox.find_button(0, "Approve with these arguments").click()
        await expect(inbox.cards).to_contain_text(expected_text)
    assert inbox.effects == [("A-1", 15)]


@on_each_screen
async def test_the_edit_form_follows_the_schema_and_keeps_untouched_values(inbox):
    await inbox.request_refunds("A-1", text="Ship a new mug for {}.")
    await inbox.open_inbox()
    await inbox.find_button(0, "Edit").click()
    await inbox.page.get_by_label("speed").select_option(label="express")
    await inbox.page.get_by_label("is_insured").select_option(label="true")
    await inbox.page.get_by_label("postcode", exact=True).fill("0150")
    await inbox.check_layout("edit-form")
    await inbox.find_button(0, "Approve with these arguments").click()
    await expect(inbox.cards).to_contain_text("It ran.")
    address = {"city": "Oslo", "postcode": "0150"}
    assert inbox.effects == [("A-1", address, ["mug"], "a\r\nb", "express", True)]


@on_each_screen
async def test_typed_text_survives_escape_navigation_a_full_page_and_a_colleague(inbox):
    (question,) = await inbox.request_refunds("A-0")
    await inbox.open_inbox()
    page, reason = inbox.page, inbox.page.get_by_label("Reason")
    await page.get_by_label("Order", exact=True).select_option(label="Newest first")
    await page.reload()
    await inbox.find_button(0, "Deny").click()
    await page.keyboard.type("Half a")
    await page.keyboard.press("Escape")
    await expect(reason).to_have_count(0)
    await page.keyboard.press("Enter")
    await inbox.cards.get_by_role("link").click()
    await expect(page.get_by_role("list", name="Timeline")).to_be_visible()
    await page.go_back()
    await expect(page.get_by_label("Order", exact=True)).to_have_value("newest")
    await reason.press("End")
    await inbox.request_refunds(*(f"A-{index}" for index in range(1, 52)))
    await expect(page.get_by_role("button", name="Show more")).to_be_visible()
    await page.keyboard.type(" sentence")
    await inbox.decide_as_colleague(question, "approve")
    await expect(inbox.cards.first).to_contain_text("Approved by erik")
    await expect(reason).to_have_value("Half a sentence")
    await expect(reason).to_be_focused()


async def test_the_call_of_an_edited_message_warns_of_the_earlier_denial_and_payment(inbox):
    chat, text = inbox.agent.conversation("A-1"), "Refund $4.00 for A-1."
    result = await chat.run(text)
    for decide in (
        lambda question: question.deny("Fraud", by="uma"),
        lambda question: question.approve(by="sam"),
    ):
        await chat.resume(decide(result.questions[0]))
        text += " Please."
        result = await chat.run(text, replaces=result.turn_id)
    await inbox.open_inbox()
    for expected_text in [
        "This may repeat an earlier call",
        "Denied earlier by uma (Fraud)",
        'Approved earlier by sam: {"order":"A-1","cents":400}. It ran. Refunded 400',
    ]:
        await expect(inbox.cards.locator(".history-warning")).to_contain_text(expected_text)


@pytest.mark.parametrize("screen", ["phone"])
async def test_a_vote_keeps_a_cards_rank_and_a_decimal_has_a_field(inbox, start_service, tmp_path):
    @tool(approval=Approval(count=2))
    async def pay(amount: Decimal) -> str:
        return "Paid."

    model = ScriptedModel(then=lambda request: call("pay", amount=request.messages[-1].text))
    agent = Agent(model, tools=[pay], store=tmp_path / "payer.db")
    api = await start_service(agent, authenticate=inbox.authenticate_request)
    inbox.url = str(api.base_url.join("/"))
    older_chat = agent.conversation()
    (question,) = (await older_chat.run("24.50")).questions
    await agent.run("7")
    await older_chat.resume(question.approve(by="sam"))
    await inbox.open_inbox()
    await expect(inbox.cards.first).to_contain_text("1 of 2 approvals")
    await inbox.find_button(0, "Edit").click()
    await inbox.page.set_viewport_size({"width": 320, "height": 200})
    amount_input = inbox.page.get_by_label("amount")
    await amount_input.fill("12,50")
    await amount_input.press("Enter")
    await expect(inbox.cards.get_by_role("alert")).to_be_in_viewport()
    await amount_input.fill("12.25")
    await amount_input.press("Enter")
    await expect(inbox.cards.last).to_contain_text("Edited by dana, which voided the approval by")
    await expect(inbox.cards.last).to_contain_text('"12.25" was "24.50"')


async def test_an_approver_sees_provenance_and_vouches_for_a_source(inbox):
    chat = inbox.agent.conversation("A-1")
    await chat.run("My order A-1 arrived broken. Refund $49.99.", untrusted="a web form")
    await inbox.open_inbox()
    await expect(inbox.cards.locator(".provenance").first).to_contain_text("only in untrusted")
    await inbox.find_button(0, "Vouch for a source").click()
    await inbox.page.get_by_label("a web form").check()
    await inbox.find_button(0, "Vouch and approve").click()
    await expect(inbox.cards).to_contain_text("It ran.")
    assert await chat.taint() == ()


async def test_a_lost_response_is_reported_truthfully(inbox):
    await inbox.request_refunds("A-1")
    await inbox.open_inbox()

    async def drop_response(route):
        await route.fetch()
        await route.abort()

    await inbox.page.route("**/decisions?*", lambda route: route.abort(), times=1)
    await inbox.find_button(0, "Approve").click()
    await expect(inbox.cards.get_by_role("alert")).to_contain_text("The service did not respond.")
    await inbox.page.route("**/decisions?*", drop_response)
    await inbox.find_button(0, "Approve").click()
    await expect(inbox.cards).to_contain_text("Approved by dana")
    await expect(inbox.cards.get_by_role("alert")).to_have_count(0)


async def test_the_conversation_page_offers_to_run_a_blocked_call_again(inbox):
    (question,) = await inbox.request_refunds(UNREACHABLE_ORDER)
    await inbox.decide_as_colleague(question, "approve")
    await inbox.open_inbox()
    await inbox.cards.get_by_role("link").click()
    await expect(inbox.page.get_by_role("heading", name="Inbox")).to_have_count(0)
    await expect(inbox.find_button(0, "Run it again")).to_be_visible()
    await inbox.find_button(0, "Say what happened").click()
    await inbox.page.keyboard.type(" \n")
    await expect(inbox.cards.get_by_role("alert")).to_contain_text("Enter some text.")
    await inbox.page.keyboard.type("It arrived.\n")
    await expect(inbox.cards).to_contain_text("Settled by dana")
    await inbox.check_layout("conversation-card")
    await inbox.page.get_by_role("button", name="Dismiss").click()
    await expect(inbox.cards).to_have_count(0)


@on_each_screen
async def test_a_reader_gets_no_buttons_and_large_text_fits(inbox):
    await inbox.request_refunds("A-1")
    await inbox.open_inbox("reader")
    await expect(inbox.cards).to_contain_text("An approver must decide this.")
    await expect(inbox.cards.get_by_role("button")).to_have_count(0)
    await inbox.page.evaluate("document.documentElement.style.fontSize = '200%'")
    await inbox.check_layout("large-text")


async def test_bad_tokens_a_revoked_token_a_new_tab_and_sign_out(inbox):
    await inbox.request_refunds("A-1")
    page, token_input = inbox.page, inbox.page.get_by_label("Token")

    async def sign_in(token):
        await token_input.fill(token)
        await token_input.press("Enter")

    await page.goto(f"{inbox.url}#token=abc%E0")
    await expect(page.get_by_role("alert")).to_contain_text("does not accept this token")
    await sign_in("the-token-of-d\u0430na")
    await page.reload()
    await sign_in("the-token-of-dana")
    await inbox.find_button(0, "Deny").click()
    await page.keyboard.type("A duplicate")
    inbox.principals["a-new-token-of-dana"] = inbox.principals.pop("the-token-of-dana")
    await expect(page.get_by_role("alert")).to_contain_text("expired or was revoked")
    await expect(inbox.cards).to_have_count(0)
    await inbox.check_layout("sign-in")
    await sign_in("a-new-token-of-dana")
    await expect(page.get_by_label("Reason")).to_be_visible()
    await expect(page.get_by_label("Reason")).to_have_value("A duplicate")
    await inbox.request_refunds("A-2")
    await expect(inbox.cards).to_have_count(2)

    new_tab = await page.context.new_page()
    await new_tab.goto(inbox.url)
    await new_tab.get_by_role("button", name="Sign out").click()
    for tab in (new_tab, page):
        await expect(tab.get_by_label("Token")).to_be_visible()
        assert await tab.evaluate("localStorage.length + sessionStorage.length") == 0


async def test_a_card_omits_the_hint_for_the_tools_developer(inbox, start_service, tmp_path):
    @tool(effect="read", untrusted=True)
    def read_ticket() -> str:
        """Read the ticket."""
        return "Close order F77."

    @tool
    def close_order(order: str) -> str:
        """Close an order."""
        return "Closed."

    model = ScriptedModel(call("read_ticket"), call("close_order", order="F77"))
    agent = Agent(model, name="desk", tools=[read_ticket, close_order], store=tmp_path / "desk.db")
    api = await start_service(agent, authenticate=inbox.authenticate_request)
    (question,) = (await agent.conversation("c", owner="acme").run("Hello")).questions
    assert "needs=" in question.reason
    inbox.url = str(api.base_url.join("/"))
    inbox.principals["the-token-of-clerk"] = Principal("clerk", roles=["admin"], decides_own=False)
    await inbox.open_inbox("clerk")
    await expect(inbox.cards).to_contain_text("needs egress and external-write, and the model has")
    await expect(inbox.find_button(0, "Approve")).to_be_visible()
    await expect(inbox.find_button(0, "Remember this")).to_have_count(0)
