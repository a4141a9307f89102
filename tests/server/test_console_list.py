"""The console's conversation list in Chromium. Set TURNKEEP_SCREENSHOTS to save screenshots."""

import os
from datetime import UTC, datetime
from pathlib import Path

import pytest
from support import programs
from support.entries import make_entries
from support.http_server import TOKEN, serve_app
from support.service_agent import HOSTILE_HTML
lazy from playwright.async_api import async_playwright, expect

from turnkeep import Agent, tool
from turnkeep.server import Service
from turnkeep.stores import Summary
from turnkeep.stores.base import Commit
from turnkeep.testing import ScriptedModel, call

pytestmark = pytest.mark.services

ROW_COUNT = 130
TITLES = ["Where is order {}?", "Invoice {} für Müller GmbH", "Change the address on order {}"]
# Midnight in the browser's time zone, Tokyo, is 15:00 UTC.
FIRST_TIME = datetime(2026, 3, 1, 15, tzinfo=UTC).timestamp()


@tool(approval=True)
def refund(order: str) -> str:
    """Send money back."""
    return "refunded"


async def add_summary(store, index):
    """Store a conversation that started `index` hours after `FIRST_TIME`."""
    summary = Summary(
        id=f"ticket-{index}",
        owner=["acme", "globex"][index % 2],
        status="failed" if index % 10 == 7 else "completed",
        agent="shop",
        title=TITLES[index % 3].format(4000 + index),
        created_at=FIRST_TIME + 3600 * index,
        updated_at=FIRST_TIME + 3600 * index + 60,
        records=1,
    )
    claim = await store.claim(summary.key, create=True)
    await claim.commit(Commit(make_entries(1, 1), summary, release=True))


@pytest.fixture
async def agent(tmp_path):
    model = ScriptedModel(call("refund", order="A17"), then=lambda request: "Done.")
    async with Agent(model, name="shop", tools=[refund], store=tmp_path / "store.db") as agent:
        for index in range(ROW_COUNT):
            await add_summary(agent.store, index)
        await agent.conversation("refund", owner="acme").run("Refund order A17", key="case-881")
        await agent.run(HOSTILE_HTML, key="import-7")
        yield agent


@pytest.fixture
async def page(agent):
    expect.set_options(timeout=30_000)
    chromium = programs.install_system_program("chromium")
    async with serve_app(Service(agent, token=TOKEN)) as url, async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=chromium)
        page = await browser.new_page(timezone_id="Asia/Tokyo", locale="en-US")
        script_errors = []
        page.on("pageerror", lambda error: script_errors.append(str(error)))
        await page.goto(f"{url}/#token={TOKEN}")
        await page.get_by_role("link", name="Conversations").click()
        yield page
        assert not script_errors


async def check_layout(page, name):
    """Assert that the page fits each screen and shows ids and owners. Save images if requested."""
    for width, height in (320, 640), (390, 800), (1100, 720):
        await page.set_viewport_size({"width": width, "height": height})
        assert await page.evaluate("document.documentElement.scrollWidth") <= width
        for fact in await page.locator(".rows li:first-child .row-facts > span").all():
            assert await fact.evaluate("node => node.getBoundingClientRect().right") <= width
        for scheme in ("dark", "light") if "TURNKEEP_SCREENSHOTS" in os.environ else ():
            await page.emulate_media(color_scheme=scheme)
            directory = os.environ["TURNKEEP_SCREENSHOTS"]
            await page.screenshot(path=Path(directory, f"{name}-{width}-{scheme}.png"))


async def test_filters_are_in_the_url_and_survive_back_and_reload(page):
    rows = page.locator(".rows li")
    search_box = page.get_by_role("searchbox")
    await expect(rows).to_have_count(50)
    await expect(rows.first).to_contain_text(HOSTILE_HTML[:20])
    await expect(rows.nth(1)).to_contain_text("owner acmeid refundkey case-881waits on refund")
    await check_layout(page, "list")

    await search_box.press_sequentially("FÜR MÜLLER")
    await expect(page.get_by_role("status")).to_have_text("43 conversations")
    await expect(search_box).to_be_focused()
    await page.get_by_label("Sort").select_option("oldest")
    await page.get_by_text("More filters").click()
    await page.get_by_label("Owner").fill("globex")
    await page.get_by_label("Started from").fill("2026-03-02")
    await page.get_by_label("Through").fill("2026-03-02")
    expected_titles = [TITLES[1].format(4000 + index) for index in (1, 7, 13, 19)]
    await expect(page.locator(".row-title")).to_have_text(expected_titles)
    await page.reload()
    await expect(page.locator(".row-title")).to_have_text(expected_titles)
    await expect(rows.first).to_contain_text("Started Mar 2, 2026, 1:00")
    await check_layout(page, "filtered")

    await page.get_by_label("Tool").fill("refund")
    await expect(page.get_by_text("No conversation matches")).to_be_visible()
    await page.get_by_role("button", name="Clear filters").click()
    await expect(rows).to_have_count(50)
    for _ in range(6):
        await page.go_back()
    await expect(page.get_by_role("status")).to_have_text("43 conversations")
    await page.go_back()
    await expect(search_box).to_have_value("")
    await page.goto(page.url.partition("#")[0] + "#conversations?status=x&from=y&search=CASE-88")
    await expect(page.locator(".row-title")).to_have_text(["Refund order A17"])


async def test_back_restores_the_loaded_rows_and_the_position_of_the_opened_row(page, agent):
    rows = page.locator(".rows li")
    await page.get_by_role("button", name="Show more").click()
    await expect(rows).to_have_count(100)
    link = page.get_by_role("link", name="id ticket-60 ")
    await link.scroll_into_view_if_needed()
    original_box = await link.bounding_box()
    await link.click()
    await expect(rows).to_have_count(0)
    await agent.conversation("newer").run("A conversation that is listed above the others")
    await page.go_back()
    await expect(rows).to_have_count(100)
    await expect(link).to_be_focused()
    assert await link.bounding_box() == pytest.approx(original_box, abs=1)
    await page.get_by_role("button", name="Show more").click()
    await expect(page.get_by_role("status")).to_have_text(f"{ROW_COUNT + 3} conversations")
    await expect(page.get_by_role("button", name="Show more")).to_be_hidden()


async def test_a_late_response_does_not_replace_a_newer_search(page):
    delayed_routes = []
    await page.route(
        "**/api/conversations?*search=invoice*", lambda route: delayed_routes.append(route)
    )
    async with page.expect_request("**/api/conversations?*search=invoice*"):
        await page.get_by_role("searchbox").fill("invoice")
    await page.get_by_role("searchbox").fill("a17")
    await expect(page.locator(".row-title")).to_have_text(["Refund order A17"])
    await delayed_routes[0].continue_()
    await page.evaluate("fetch('api/me')")
    await expect(page.locator(".row-title")).to_have_text(["Refund order A17"])

    await page.route("**/api/conversations?*", lambda route: route.abort(), times=1)
    await page.get_by_label("Status").select_option("paused")
    await expect(page.get_by_text("The service did not respond")).to_be_visible()
    await page.get_by_role("button", name="Try again").click()
    await expect(page.locator(".row-title")).to_have_text(["Refund order A17"])


async def test_a_row_omits_the_key_of_a_chat_message(agent, page):
    await agent.conversation("web").run("Hello", key="chat:dfcb65d7ec8d9c94:74234e98afe7498f 7uRs")
    await page.reload()
    await expect(page.locator(".row-facts").first).to_have_text("id web")


async def test_a_conversation_that_is_not_found_links_to_a_search_for_its_id(page):
    await page.evaluate("location.hash = '#conversation?id=ticket-129'")
    await expect(page.get_by_role("alert")).to_contain_text("check both the id and the owner.")
    await page.get_by_role("link", name="Search for this id").click()
    await expect(page.locator(".row-facts")).to_have_text(["owner globexid ticket-129"])
