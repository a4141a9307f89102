"""The conversation's page in Chromium. Set TURNKEEP_SCREENSHOTS to save screenshots."""

import asyncio
import os
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
from support import programs
from support.http_server import TOKEN
from support.service_agent import HOSTILE_HTML
from support.timeline_agent import (
    ANSWER,
    DRAFT,
    FEEDBACK,
    INSTRUCTIONS,
    build_shop_agent,
    build_streaming_agent,
)
lazy from playwright.async_api import async_playwright, expect

from turnkeep import Budget, Limits

pytestmark = pytest.mark.services

CONTEXT_OPTIONS = {
    "desktop": {"viewport": {"width": 1280, "height": 860}},
    "phone": {"viewport": {"width": 375, "height": 740}, "has_touch": True, "is_mobile": True},
}


@pytest.fixture(params=CONTEXT_OPTIONS)
def size(request):
    return request.param


@pytest.fixture
async def page(size, exit_stack):
    """A page that must raise no error. Its browser closes before the service stops."""
    expect.set_options(timeout=20_000)
    async with async_playwright() as playwright:
        chromium = programs.install_system_program("chromium")
        browser = await playwright.chromium.launch(executable_path=chromium)
        page = await browser.new_page(**CONTEXT_OPTIONS[size])
        errors = []
        page.on("pageerror", lambda error: errors.append(str(error)))
        page.on(
            "console", lambda item: "Content Security" in item.text and errors.append(item.text)
        )
        yield page
        await browser.close()
    assert not errors


@pytest.fixture
def check_layout(page, size):
    """Return a function that asserts that the page does not scroll, and saves screenshots."""

    async def check_and_save(name):
        viewport = CONTEXT_OPTIONS[size]["viewport"]
        assert await page.evaluate("document.documentElement.scrollWidth") <= viewport["width"]
        assert await page.evaluate("document.documentElement.scrollHeight") <= viewport["height"]
        if directory := os.environ.get("TURNKEEP_SCREENSHOTS"):
            for scheme in ("dark", "light"):
                await page.emulate_media(color_scheme=scheme)
                await page.screenshot(path=Path(directory, f"timeline-{name}-{size}-{scheme}.png"))

    return check_and_save


async def open_conversation(page, api, query="id=c", token=TOKEN):
    url = str(api.base_url).removesuffix("api/")
    await page.goto(f"{url}#token={token}")
    await expect(page.get_by_role("heading", name="Inbox")).to_be_visible()
    await page.goto(f"{url}#conversation?{query}")


async def send_message(page, text):
    await page.get_by_label("Message").fill(text)
    await page.get_by_role("button", name="Send").click()


def get_timeline(page):
    return page.get_by_role("list", name="Timeline")


def get_status(page):
    return page.locator(".status-line").get_by_role("status")


async def test_a_repair_and_a_failed_tool_can_be_debugged(
    page, start_service, tmp_path, check_layout
):
    api = await start_service(build_shop_agent(tmp_path, delay=0.1))
    await open_conversation(page, api, "", "the-token-of-ann")
    await send_message(page, "My lamp from order A17 arrived broken. Can I have my money back?")
    approve_button = page.get_by_role("button", name="Approve", exact=True)
    await expect(approve_button).to_be_in_viewport(ratio=1)
    await check_layout("approval")
    await approve_button.click()
    timeline, details = get_timeline(page), page.get_by_role("region", name="Details")
    await expect(timeline.locator(".message-text").last).to_have_text(ANSWER)
    await expect(timeline).not_to_contain_text(DRAFT)

    await open_conversation(page, api, page.url.partition("?")[2], "the-token-of-reader")
    await expect(page.get_by_text("seal verified")).to_be_visible()
    await expect(page.get_by_label("Message")).to_have_count(0)
    await expect(timeline.locator("[data-status='held back']")).to_contain_text(DRAFT)
    await expect(timeline.get_by_role("button", name="small-model").first).to_contain_text("≈334")
    await check_layout("tree")
    await timeline.get_by_role("button", name="track_parcel failed").click()
    await expect(details).to_contain_text("KeyError: 'carrier_code'")
    await page.reload()
    await expect(details).to_contain_text("KeyError: 'carrier_code'")
    await check_layout("traceback")
    traceback = details.locator("[data-title=Traceback] .output")
    assert await traceback.evaluate("node => node.scrollWidth <= node.clientWidth")
    await page.keyboard.press("Escape")
    await timeline.get_by_role("button", name="large-model").last.click()
    await details.get_by_text("Request sent").click()
    await expect(details).to_contain_text(INSTRUCTIONS)
    await expect(details).to_contain_text(FEEDBACK)
    await check_layout("request")
    await details.get_by_role("button", name="Close").click()

    await timeline.get_by_role("button", name="delegate researcher").first.press("ArrowLeft")
    await expect(timeline.get_by_role("button", name="find_order")).to_have_count(0)
    await page.get_by_label("Problems only (3)").check()
    await expect(page.get_by_role("list", name="Matching rows").locator(".row-name")).to_have_text(
        ["track_parcel", "close_account", "review_tone"]
    )


async def test_a_long_turn_opens_at_its_end_and_keeps_the_users_position(
    page, start_service, tmp_path, check_layout
):
    api = await start_service(build_streaming_agent(tmp_path, limits=Limits(tool_calls=2000)))
    await api.run_turn("c", "calls 250")
    await open_conversation(page, api)
    timeline = get_timeline(page)
    await expect(timeline.locator(".message-text").last).to_be_in_viewport()
    await expect(timeline.locator(".row")).to_have_count(101)
    await expect(timeline).to_contain_text(HOSTILE_HTML)
    assert await page.locator("main img, main script, main b").count() == 0
    await check_layout("long")

    await page.get_by_role("button", name="Show earlier (152)").click()
    await expect(timeline.locator(".row")).to_have_count(201)
    row = timeline.get_by_role("button", name='{"number":151}')
    await expect(row).to_be_in_viewport()
    await expect(page.get_by_text("seal verified")).to_be_visible()
    box = await row.bounding_box()
    await api.run_turn("c", "hello")
    last_turn = timeline.get_by_role("button", name="Turn 2 streamer completed")
    await expect(last_turn).to_be_attached()
    assert await row.bounding_box() == box
    await page.get_by_role("button", name="Jump to the end").click()
    await expect(last_turn).to_be_in_viewport()

    await api.run_turn("c", "calls 1100")  # One update cannot hold this many nodes.
    await expect(timeline.get_by_role("button", name='{"number":1099}')).to_be_in_viewport()
    await page.get_by_label("Find in the timeline").fill("page 7. ")
    await expect(page.get_by_role("list", name="Matching rows").locator(".row")).to_have_count(2)


async def test_streamed_and_typed_text_is_never_lost(page, start_service, tmp_path, check_layout):
    api = await start_service(build_streaming_agent(tmp_path))
    await open_conversation(page, api, "")
    await send_message(page, "stream")
    timeline = get_timeline(page)
    await expect(timeline).to_contain_text("The start,")
    await page.get_by_label("Message").fill("build")
    await page.route("**/timeline/updates?*", lambda route: route.abort())
    await page.reload()
    await expect(page.get_by_text("The connection was lost")).to_be_in_viewport()
    await page.unroute("**/timeline/updates?*")
    await expect(timeline).to_contain_text("The start,")
    await page.get_by_role("button", name="Cancel turn").click()
    await expect(get_status(page)).to_have_text("cancelled")
    await expect(timeline).to_contain_text("The start,")

    await expect(page.get_by_label("Message")).to_have_value("build")
    await page.get_by_role("button", name="Send").click()
    await expect(timeline).to_contain_text("Compiling.")
    await check_layout("live")
    await page.get_by_label("Message").fill("Unsent")
    await page.get_by_role("link", name="Grants").click()
    (tmp_path / "continue").touch()
    await page.go_back()
    await expect(timeline).to_contain_text("Built.")
    await expect(page.get_by_label("Message")).to_have_value("Unsent")


async def test_stalled_stopped_and_unknown_are_shown_as_such(
    page, start_service, tmp_path, check_layout
):
    errors = []

    def connect(context):
        if errors:
            raise errors[0]

    budget = Budget("team", tokens=200)
    api = await start_service(build_streaming_agent(tmp_path, deps_factory=connect, budget=budget))
    await api.run_turn("c", "wire")
    await open_conversation(page, api)
    timeline = get_timeline(page)
    await expect(timeline.get_by_role("button", name="wire unknown")).to_be_visible()
    errors.append(ConnectionError("no database"))
    await page.get_by_role("button", name="Run it again").first.click()
    await expect(get_status(page)).to_have_text("stalled")
    await page.reload()
    await expect(page.get_by_text("The last attempt failed: ConnectionError")).to_be_in_viewport()
    await expect(timeline).not_to_contain_text("running")
    await check_layout("stalled")
    errors.clear()
    await page.get_by_role("button", name="Resume", exact=True).click()
    await expect(get_status(page)).to_have_text("paused")

    await page.get_by_role("button", name="Cancel turn").click()
    await expect(get_status(page)).to_have_text("cancelled")
    await send_message(page, "calls 1")
    await expect(get_status(page)).to_have_text("stopped")
    await expect(page.get_by_role("button", name="Resume", exact=True)).to_be_in_viewport(ratio=1)


async def test_a_double_click_does_not_approve_the_next_question(page, start_service, tmp_path):
    api = await start_service(build_streaming_agent(tmp_path))
    await api.run_turn("c", "pay")
    await open_conversation(page, api)
    button = page.get_by_role("button", name="Approve", exact=True)
    await button.click(trial=True)
    box = await button.bounding_box()
    await button.click()
    await expect(page.get_by_role("article").last).to_contain_text("101")
    await page.mouse.click(box["x"] + box["width"] / 2, box["y"] + box["height"] / 2)
    await expect(page.get_by_text("seal verified")).to_be_visible()
    assert (tmp_path / "effects").read_text() == "100\n"


async def test_a_tampered_journal_shows_its_intact_start(page, start_service, tmp_path):
    async with build_streaming_agent(tmp_path) as agent:
        for prompt in ("first", "second"):
            await agent.conversation("c").run(prompt)
    with closing(sqlite3.connect(tmp_path / "streamer.db")) as db, db:
        db.execute("UPDATE records SET body = replace(CAST(body AS TEXT), 'second', 'forged')")
    await open_conversation(page, await start_service(build_streaming_agent(tmp_path)))
    await expect(get_timeline(page).locator(".message-text")).to_have_text(["first", "Done."])
    await expect(page.get_by_text("was changed or moved")).to_be_in_viewport()
    await expect(page.get_by_text("seal fails")).to_be_visible()


@pytest.mark.parametrize("size", ["desktop"])
async def test_a_calls_time_is_when_it_started(page, api):
    (question,) = (await api.run_turn("c", "refund A 1"))["pending_approvals"]
    await asyncio.sleep(1.1)  # Times are shown in whole seconds.
    decision = {"type": "approve", "id": question["id"]}
    await api.post("/conversations/c/decisions?wait=true", json=decision)
    await open_conversation(page, api)
    row = get_timeline(page).locator("[data-kind=tool] .row")
    await row.click()
    facts = page.locator(".facts")
    await expect(facts).to_contain_text("Started")
    requested, started = await facts.locator("time").all_inner_texts()
    minute_and_second = (await row.locator(".row-time").inner_text())[-6:]
    assert minute_and_second in started and minute_and_second not in requested
