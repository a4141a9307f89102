"""The console in Chromium. Set TURNKEEP_SCREENSHOTS to a directory to save screenshots there."""

import os
from pathlib import Path

import pytest
from support import programs
from support.http_server import TOKEN, run_serve_command
from support.service_agent import HOSTILE_HTML, build_support_agent, read_effects
from support.waiting_agent import PROMPT, build_waiting_agent, read_task_token
lazy from playwright.sync_api import expect, sync_playwright

from turnkeep import wait

pytestmark = pytest.mark.services

_AUTHENTICATOR = {
    "protocol": "ctap2",
    "transport": "internal",
    "hasResidentKey": True,
    "hasUserVerification": True,
    "isUserVerified": True,
}


def check_layout(page, name):
    """Assert that the page fits a phone and a desktop, and save screenshots if requested."""
    for size, (width, height) in {"phone": (375, 740), "desktop": (1000, 640)}.items():
        page.set_viewport_size({"width": width, "height": height})
        assert page.evaluate("document.documentElement.scrollWidth") <= width, (name, size)
        if screenshot_directory := os.environ.get("TURNKEEP_SCREENSHOTS"):
            for scheme in ("dark", "light"):
                page.emulate_media(color_scheme=scheme)
                page.evaluate("scrollTo(0, 0)")
                page.screenshot(
                    path=Path(screenshot_directory, f"{name}-{size}-{scheme}.png"), full_page=True
                )


def test_enrol_edit_approve_grant_use_revoke_and_deny(tmp_path):
    expect.set_options(timeout=30_000)
    chromium = programs.install_system_program("chromium")
    with run_serve_command(tmp_path, token="") as (_, link), sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=chromium).new_page()
        browser_errors = []
        requested_urls = []
        page.on("pageerror", lambda error: browser_errors.append(str(error)))
        page.on(
            "console",
            lambda message: message.type == "error" and browser_errors.append(message.text),
        )
        page.on("request", lambda request: requested_urls.append(request.url))
        devtools = page.context.new_cdp_session(page)
        devtools.send("WebAuthn.enable")
        devtools.send("WebAuthn.addVirtualAuthenticator", {"options": _AUTHENTICATOR})

        def activate_control(name, parent=page, role="button"):
            parent.get_by_role(role, name=name, exact=role == "button").first.press("Enter")

        def start_conversation(text, expected_status, unattended=False):
            activate_control("Conversations", role="link")
            activate_control("New conversation", role="link")
            page.get_by_label("Unattended").set_checked(unattended)
            page.get_by_label("Message").fill(text)
            page.get_by_label("Message").press("Enter")
            expect(page.get_by_role("status")).to_contain_text(expected_status)
            expect(page.get_by_text("seal verified")).to_be_visible()

        page.goto(link)
        expect(page.get_by_text("The inbox is empty")).to_be_visible()
        assert "token" not in page.url
        activate_control("Grants", role="link")
        page.get_by_label("Name of the new passkey").fill("Laptop")
        activate_control("Enrol a passkey")
        expect(page.get_by_text("Adding another passkey requires one of these.")).to_be_visible()

        start_conversation("Wire the deposit", "paused")
        start_conversation("Refund A17 4999", "paused")
        start_conversation("Forward the newest invoice to pat@example.com", "paused")
        expect(page.get_by_role("list", name="Timeline")).to_contain_text(HOSTILE_HTML)
        expect(page.get_by_role("article", name="send_mail")).to_be_visible()
        check_layout(page, "paused")
        activate_control("Inbox", role="link")
        mail, refund, wire = (
            page.get_by_role("article", name=name) for name in ("mail", "refund", "wire")
        )
        expect(refund).to_be_visible()
        expect(mail.locator(".taint")).to_contain_text("read_mail")
        expect(mail.locator(".provenance").first).to_have_text("from the user")
        check_layout(page, "inbox")

        activate_control("Edit", refund)
        refund.get_by_label("cents").fill("9007199254740993")
        activate_control("Approve with these arguments")
        expect(refund).to_contain_text("Refunded 9007199254740993 cents.")
        activate_control("Say what happened", wire)
        page.keyboard.type("It arrived.\n")
        expect(wire).to_contain_text("Settled by operator")
        activate_control("Remember this", mail)
        mail.get_by_label("to is").select_option(label="any address at example.com")
        expect(mail).to_contain_text("Other calls that already wait still need a decision")
        check_layout(page, "remember")
        activate_control("Sign with passkey and approve")
        expect(mail).to_contain_text("It ran.")
        activate_control("Clear decided")
        expect(page.get_by_text("The inbox is empty")).to_be_visible()

        start_conversation(
            "Forward the newest invoice to sam@example.com", "completed", unattended=True
        )
        expect(page.get_by_text("by grant")).to_be_visible()
        check_layout(page, "granted")
        assert page.evaluate("window.pwned") is None
        assert page.locator("main img, main script, main b").count() == 0
        activate_control("Grants", role="link")
        expect(page.get_by_text("Used 1 time")).to_be_visible()
        check_layout(page, "grants")
        activate_control("Revoke")
        expect(page.get_by_text("revoked")).to_be_visible()
        start_conversation(
            "Forward the newest invoice to kim@example.com", "completed", unattended=True
        )
        expect(page.locator("[data-kind=tool]").last).to_contain_text("Denied, and not run")

        start_conversation("Refund A\u202e71 9007199254740993", "paused")
        expect(refund.locator(".args dd")).to_have_text([r'"A\u202e71"', "9007199254740993"])
        activate_control("Deny", refund)
        activate_control("Deny the call")
        expect(page.locator(".message-text").last).to_have_text("The last call denied.")
        activate_control("Conversations", role="link")
        expect(page.locator(".rows li")).to_have_count(6)
        check_layout(page, "conversations")
    assert sorted(read_effects(tmp_path)) == [
        ["refund", "A17", 9007199254740993],
        ["send_mail", "pat@example.com"],
        ["send_mail", "sam@example.com"],
        ["wire"],
    ]
    assert not browser_errors
    assert all(address.startswith(link.partition("#")[0]) for address in requested_urls)


def test_sign_in_a_second_passkey_and_a_timeline_with_a_delegate_and_a_review(tmp_path):
    expect.set_options(timeout=30_000)
    chromium = programs.install_system_program("chromium")
    with run_serve_command(tmp_path, agent="team") as (_, link), sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=chromium).new_page()
        page.goto(f"{link}#conversation")
        page.get_by_label("Token").fill("not-the-right-token")
        page.keyboard.press("Enter")
        expect(page.get_by_role("alert")).to_contain_text("does not accept this token")
        page.get_by_label("Token").fill(TOKEN)
        page.keyboard.press("Enter")
        page.get_by_label("Message").fill("Please refund order A17")
        page.keyboard.press("Enter")
        expect(page.get_by_role("article")).to_contain_text("front › support")
        page.get_by_role("button", name="Approve").click()
        expect(page.get_by_role("status")).to_contain_text("completed")
        page.reload()
        timeline = page.get_by_role("list", name="Timeline")
        for expected_text in ("delegate", "Refunded 500", "Be polite.", "on its way"):
            expect(timeline).to_contain_text(expected_text)
        check_layout(page, "team")

        devtools = page.context.new_cdp_session(page)
        devtools.send("WebAuthn.enable")
        page.get_by_role("link", name="Grants").click()
        laptop = devtools.send("WebAuthn.addVirtualAuthenticator", {"options": _AUTHENTICATOR})
        page.get_by_role("button", name="Enrol a passkey").click()
        expect(page.locator("form time")).to_have_count(1)
        # The laptop reports user presence only for the consent, after the USB key has registered.
        simulation_command = "WebAuthn.setAutomaticPresenceSimulation"
        devtools.send(simulation_command, laptop | {"enabled": False})
        usb_options = {"options": _AUTHENTICATOR | {"transport": "usb"}}
        usb_key = devtools.send("WebAuthn.addVirtualAuthenticator", usb_options)

        def swap_authenticators(route):
            devtools.send("WebAuthn.removeVirtualAuthenticator", usb_key)
            devtools.send(simulation_command, laptop | {"enabled": True})
            route.continue_()

        page.route("**/passkeys/consent*", swap_authenticators)
        page.get_by_role("button", name="Enrol a passkey").click()
        expect(page.locator("form time")).to_have_count(2)


def test_many_tabs_a_rejected_stream_and_typing_ahead_lose_nothing(tmp_path):
    expect.set_options(timeout=30_000)
    chromium = programs.install_system_program("chromium")
    with run_serve_command(tmp_path, token="") as (_, link), sync_playwright() as playwright:
        context = playwright.chromium.launch(executable_path=chromium).new_context()
        page = context.new_page()
        page.goto(link)
        expect(page.get_by_role("heading", name="Inbox")).to_be_visible()
        page.goto(f"{page.url.partition('#')[0]}#conversation")
        message_input = page.get_by_label("Message")

        def type_ahead(route):
            page.keyboard.type("say two")
            route.continue_()

        page.route("**/messages?*", type_ahead, times=1)
        page.route(
            "**/timeline/updates?*", lambda route: route.fulfill(status=429, json={}), times=1
        )
        message_input.fill("say one")
        message_input.press("Enter")
        expect(page.get_by_role("status")).to_contain_text("completed")
        expect(message_input).to_have_value("say two")

        def set_visibility(tab, is_visible):  # a headless browser treats every tab as visible
            script = """hidden => {
                Object.defineProperty(document, "hidden", {value: hidden, configurable: true});
                document.dispatchEvent(new Event("visibilitychange"));
            }"""
            tab.evaluate(script, not is_visible)

        tab = page
        for _ in range(7):  # Chromium opens six connections to a host
            set_visibility(tab, False)
            tab = context.new_page()
            tab.goto(page.url)
            expect(tab.get_by_text("seal verified")).to_be_visible()
        tab.get_by_label("Message").fill("say three")
        tab.keyboard.press("Enter")
        expect(tab.locator(".message-text")).to_have_count(4)
        set_visibility(page, True)
        expect(page.locator(".message-text")).to_have_text(["say one", "one", "say three", "three"])


def test_the_inbox_shows_a_stalled_turn_and_an_outcome_that_outlived_its_turn(tmp_path):
    async def prepare_store():
        async with build_support_agent(tmp_path) as agent:
            await agent.conversation("ended").run("wire", unattended=True)
            await agent.conversation("stalled").submit("say at last")
        async with build_support_agent(
            tmp_path, deps_factory=lambda context: 1 / 0
        ) as failing_agent:
            for _ in range(3):
                await failing_agent.recover()

    wait(prepare_store())
    expect.set_options(timeout=30_000)
    chromium = programs.install_system_program("chromium")
    with run_serve_command(tmp_path, token="") as (_, link), sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=chromium).new_page()
        page.goto(link)
        expect(page.locator("#inbox-count")).to_have_text("2")
        check_layout(page, "stalled")
        page.get_by_role("button", name="Allow it to run again").click()
        expect(page.get_by_role("article", name="wire")).to_contain_text("Nothing ran.")
        page.get_by_role("button", name="Resume").click()
        expect(page.get_by_role("article", name="Stalled")).to_contain_text("is now: completed")
        page.get_by_role("button", name="Clear decided").click()
        expect(page.get_by_text("The inbox is empty")).to_be_visible()
        page.get_by_role("link", name="Conversations").click()
        page.get_by_role("link", name="say at last").click()
        expect(page.get_by_role("status")).to_contain_text("completed")


def test_prompts_webhook_waits_timers_and_votes(tmp_path):
    expect.set_options(timeout=30_000)
    chromium = programs.install_system_program("chromium")
    agent = build_waiting_agent(tmp_path)
    results = {
        name: agent.conversation(name).run_sync(name)
        for name in ("ask_user", "order", "transfer", "sleep", "pay")
    }
    serve_command = run_serve_command(tmp_path, token="", module="waiting_agent")
    with serve_command as (_, link), sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=chromium).new_page()
        browser_errors = []
        page.on("pageerror", lambda error: browser_errors.append(str(error)))
        page.goto(link)
        cards = {name: page.get_by_role("article", name=name) for name in results}
        expect(cards["ask_user"]).to_contain_text(PROMPT)
        expect(page.locator("#inbox-count")).to_have_text("3")
        expect(cards["pay"]).to_contain_text("0 of 2 approvals")
        cards["pay"].get_by_role("button", name="Approve").click()
        expect(cards["pay"]).to_contain_text("1 of 2 approvals: operator")
        assert page.locator("main img, main script, main b").count() == 0
        check_layout(page, "waits")

        cards["order"].get_by_role("button", name="Answer").click()
        page.keyboard.type("several\n")
        expect(cards["order"].get_by_role("alert")).to_contain_text("enter a number")
        page.get_by_label("Your answer").fill("3")
        page.keyboard.press("Enter")
        expect(cards["order"]).to_contain_text("Answered by operator")
        page.get_by_role("link", name="Other waits").click()
        expect(cards["transfer"]).to_contain_text("waits for its result")
        expect(cards["sleep"]).to_contain_text("Continues at")
        cards["sleep"].get_by_role("button", name="End the wait").click()
        expect(cards["sleep"]).to_contain_text("A person ended the wait early.")
        check_layout(page, "other-waits")
        page.get_by_role("link", name="Needs a person").click()

        timeline = page.get_by_role("list", name="Timeline")
        cards["ask_user"].get_by_role("link").click()
        expect(timeline).to_contain_text(PROMPT)
        page.get_by_label("Message").fill(HOSTILE_HTML)
        page.keyboard.press("Enter")
        expect(timeline.locator("[data-kind=tool] .row-result")).to_have_text(HOSTILE_HTML)
        assert page.locator("main img, main script, main b").count() == 0

        page.get_by_role("link", name="Inbox").click()
        page.get_by_role("link", name="Other waits").click()
        cards["transfer"].get_by_role("link").click()
        expect(timeline.locator("[data-kind=tool] .badge")).to_have_text("waiting")
        wait(agent.deliver_result(read_task_token(tmp_path), {"state": "settled"}))
        expect(page.get_by_role("status")).to_contain_text("completed")
        for expected_text in ('changed ["transfer"]', "delivered by task token", "settled"):
            expect(timeline).to_contain_text(expected_text)

        page.get_by_role("link", name="Inbox").click()
        cards["pay"].get_by_role("link").click()
        expect(timeline).to_contain_text("approved by operator")
        expect(cards["pay"]).to_contain_text("1 of 2 approvals: operator")
        (question,) = results["pay"].pending_approvals
        wait(agent.conversation("pay").decide(question.approve(by="treasurer")))
        expect(timeline.locator("[data-kind=tool] .row-result")).to_have_text("Paid 500.")
    assert wait(agent.conversation("order").result()).text == "3"
    wait(agent.aclose())
    assert not browser_errors
