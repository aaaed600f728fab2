"""The app's main jobs, in Chromium. Starting it is the costly part, so each test does several."""

import base64
import signal

import httpx
from playwright.sync_api import expect

from tests.support.agent_scripts import AgentScripts, done, spawn
from tests.support.model import Gate, call, http_error, say, stall
from tests.support.model.calls import escalated, run
from tests.support.terminal_user import FIXED, READY, fix
from tests.support.waiting import wait_until
from tests.support.web import web_server

RECORD_NOTIFICATIONS = """window.notified = [];
window.Notification = class {
    static permission = "granted";
    constructor(title, { body }) { notified.push(`${title}: ${body}`); }
};"""


def test_a_task_is_written_steered_queued_and_taken_back(user, model, shop):
    page, gate = user.open(), Gate()
    user.draft.press_sequentially("Fix @car")
    user.see("cart.py", "#suggestions")
    user.draft.press("Enter")
    expect(user.draft).to_have_value("Fix cart.py ")
    user.paste_image()
    model.script(
        [say("I will **look**."), gate, run("echo out-$((1+1))")], fix(), "Fixed.", "Noted."
    )
    user.draft.press("Enter")
    expect(page.locator(".answer strong")).to_have_text("look")
    user.see_mark("Fix cart.py", "Working")
    expect(page.locator(".item.user img")).to_have_js_property("naturalWidth", 8)

    user.send("Keep it short")
    user.see("Steering")
    for text in ("Update the notes", "Never mind"):
        user.send(text, "Alt+Enter")
        expect(page.locator("[id^=queued-]").last).to_contain_text(text)
    page.get_by_role("button", name="Edit").last.click()
    expect(user.draft).to_have_value("Never mind")
    gate.open()
    user.see("Noted.")
    user.see("out-2")
    user.see("1 file changed")
    user.see_mark("Fix cart.py", "Done")
    assert len(model.requests[0].images) == 1
    assert "Keep it short" in model.requests[1].text
    assert "Update the notes" in model.requests[3].text
    assert "Never mind" not in model.requests[3].text
    assert (shop.project / "cart.py").read_text() == FIXED

    user.send("/nonsense")
    user.see("There is no /nonsense")
    expect(user.draft).to_have_value("/nonsense")
    user.send("/undo")
    user.see("Undid")
    assert (shop.project / "cart.py").read_text() != FIXED

    agents = AgentScripts(model)
    agents.script("root", spawn("scout", "Look around."), done("scout"), stall())
    agents.script("scout", "It is a small shop.")
    user.send("Delegate")
    user.see("scout completed")
    user.click("Sub-agents", "link")
    page.locator("#agents a").click()
    user.see("It is a small shop.", "#agent-work")
    user.draft.press("Escape")
    user.see_mark("Fix cart.py", "Interrupted")


def test_several_threads_share_one_inbox(user, model, shop):
    user.context.add_init_script(RECORD_NOTIFICATIONS)
    page, gate = user.open(), Gate()
    model.script([gate, escalated("touch ../outside")])
    user.send("Leave the sandbox")
    user.see_mark("Leave the sandbox", "Working")
    model.wait_for_requests(1)
    user.new_thread()
    gate.open()
    page.wait_for_function("() => notified.includes('Leave the sandbox: Waiting for you')")

    options = [{"label": name, "description": ""} for name in ("SQLite", "Redis")]
    question = {"id": "store", "header": "Store", "question": "Where?", "options": options}
    model.script(call("request_user_input", questions=[question]))
    user.send("/plan Keep carts")
    user.see("Where?")
    page.keyboard.press("Alt+i")
    expect(page).to_have_title("(2) Inbox · triode")
    model.script(http_error(400, "No more of that."))
    page.get_by_label("Redis").check()
    user.click("Answer")
    user.see_mark("Keep carts", "Failed")
    assert "Redis" in model.requests[-1].outputs[-1]
    model.script("It is outside now.")
    page.keyboard.press("Alt+a")
    page.keyboard.press("Enter")
    user.see_mark("Leave the sandbox", "Done")
    assert (shop.user / "outside").exists()

    page.keyboard.press("Control+k")
    page.keyboard.type("outside now")
    expect(page.locator("[data-thread-link]")).to_have_count(1)
    page.keyboard.press("Enter")
    user.see("It is outside now.")
    page.fill("#search", "")

    user.new_thread()
    user.click("Worktree")
    expect(page.locator("#worktree")).to_have_attribute("aria-pressed", "true")
    user.click("Goal")
    page.fill("[name=objective]", "Fix the total")
    page.fill("[name=check]", "! grep -F '[1:]' cart.py")
    model.script("Not yet.", [say("Thinking it over"), stall()], fix(), "Now.")
    user.click("Start")
    user.see("Thinking it over")
    user.click("Stop")
    user.click("Resume")
    user.see("Goal met", "#goal")
    assert (shop.project / "cart.py").read_text() != FIXED
    expect(page.locator("#projects section")).to_have_count(1)
    page.click("#worktree-menu")
    user.click("Merge it into your files")
    user.see("Merged")
    assert (shop.project / "cart.py").read_text() == FIXED


def test_the_heading_and_the_pane_follow_a_thread_between_turns(user, model, shop):
    model.script("Hello.")
    page = user.open()
    page.click("#opens-review")
    user.see("Nothing to commit", "#review")
    user.turn("Hi")
    page.wait_for_url("**/thread/*?pane=review")

    user.send("/rename Greetings")
    user.see("Greetings", "h1")
    assert page.title() == "Greetings · triode"

    start = page.locator("#new-thread").get_attribute("href")
    user.send("/worktree")
    expect(page.locator("#worktree-menu")).to_be_visible()
    expect(page.locator("#new-thread")).to_have_attribute("href", start)


def test_what_is_typed_in_the_sidebar_while_the_page_changes_counts(user, model, shop):
    model.script("Hello.")
    page = user.open()
    user.turn("Hi")
    key = page.locator("#search").get_attribute("data-input")
    user.click("Usage", "link")
    expect(page.locator("#usage")).to_be_visible()
    # As it is until the browser has the new page's first frame.
    page.locator("#search").evaluate("(field, key) => field.dataset.input = key", key)
    page.fill("#search", "nowhere")
    expect(page.locator("#projects h2")).to_have_count(0)


def test_what_is_typed_before_a_thread_is_drawn_goes_to_its_draft(user, model, shop):
    model.script("Hello.")
    page = user.open()
    user.turn("Hi")
    page.wait_for_url("**/thread/*")
    user.draft.fill("Not yet")
    user.process.send_signal(signal.SIGSTOP)  # As if it were slow to answer.
    try:
        page.keyboard.press("Alt+n")
        page.keyboard.type("Next taskk")
        page.keyboard.press("Backspace")
        page.keyboard.press("Enter")
    finally:
        user.process.send_signal(signal.SIGCONT)
    page.locator("#welcome").wait_for()
    page.keyboard.type(" now")
    expect(user.draft).to_have_value("Next task now")
    page.locator("[data-thread-link]").click()
    user.see("Hello.")
    expect(user.draft).to_have_value("Not yet")
    assert len(model.requests) == 1


def test_quick_steps_through_the_threads_all_count(user, harness, model, shop):
    for name in ("One", "Two", "Three"):
        model.script(f"Answer {name}.")
        harness.exec(name)
    page = user.open()
    links = page.locator("[data-thread-link]")
    expect(links).to_have_count(3)
    links.first.click()
    user.see("Answer")
    last = links.last.get_attribute("href").rpartition("/")[2]
    user.process.send_signal(signal.SIGSTOP)
    try:
        page.keyboard.press("Alt+ArrowDown")
        page.keyboard.press("Alt+ArrowDown")
        page.keyboard.type("Mine")
    finally:
        user.process.send_signal(signal.SIGCONT)
    expect(page.locator("#composer")).to_have_attribute("data-key", last)
    expect(user.draft).to_have_value("Mine")


def test_a_dialog_is_not_answered_by_typing_or_by_half_a_double_click(user, harness, model, shop):
    model.script(run("echo work > made"), "Done.")
    page = user.open()
    user.click("Worktree")
    user.turn("Make it")
    user.send("/worktree remove")
    discard = page.get_by_role("button", name="Discard that work")
    discard.hover()
    page.mouse.down(click_count=2)
    page.mouse.up(click_count=2)
    # However slow the machine is, the keys count as following each other at once.
    page.evaluate("Object.defineProperty(Event.prototype, 'timeStamp', { get: () => 1 })")
    page.keyboard.type("and then\n")
    page.reload()  # The server has had all of that by now.
    expect(discard).to_be_visible()
    expect(user.draft).to_have_value("and then")
    assert list(harness.home.glob("worktrees/*/*/*/made"))


def test_a_thread_is_the_same_in_a_terminal_and_nothing_is_lost(user, harness, model, shop):
    sockets = []
    user.context.route_web_socket("**", lambda it: sockets.append(it) or it.connect_to_server())
    page = user.open()
    terminal = shop.open()
    model.script(escalated("true"), "Hello from the model.", "Hello again.")
    terminal.enter("From the terminal")
    user.click("From the terminal", "link", exact=False)
    user.click("Yes, once")
    terminal.see("Hello from the model.")
    user.turn("From the app")
    terminal.see("From the app")
    terminal.enter("/model other")
    user.see("other", "#model")
    user.click("Plan")
    terminal.see("plan mode")
    user.click("Plan")
    user.see("Plan mode is off")
    terminal.until(
        lambda: "plan mode" not in terminal.screen and READY in terminal.screen, "no plan"
    )
    terminal.quit()

    page.click("#permissions")
    user.click("Read-only", exact=False)
    user.see("read-only", "#permissions")
    model.script([say("Half an answer"), stall()])
    user.send("Go on")
    user.see("Half an answer")
    user.send("Later", "Alt+Enter")
    page.locator("[id^=queued-]").wait_for()
    user.draft.fill("A draft")
    user.paste_image()

    def nothing_is_lost():
        for text in ("Hello again.", "Half an answer", "Later", "read-only", "other"):
            user.see(text)
        expect(user.draft).to_have_value("A draft")
        expect(page.locator("#attachments img")).to_have_count(1)

    page.reload()
    nothing_is_lost()
    sockets[-1].close()
    expect(page.locator("#offline")).to_be_visible()
    expect(page.locator("#offline")).to_be_hidden()
    nothing_is_lost()

    user.kill_daemon()
    nothing_is_lost()
    model.script("Back again.", "And later.")
    user.draft.press("Enter")
    user.see("And later.")
    user.see("read-only", "#permissions")
    for text in ("Half an answer", "Interrupted", "You allowed it once"):
        user.see(text)
    assert "A draft" in model.requests[-2].text
    assert model.requests[-2].body["model"] == "other"


def test_only_the_apps_own_page_gets_in_and_text_stays_text(user, harness, model, shop):
    opened = harness.folder / "opened"
    (program := harness.folder / "browser").write_text(f'#!/bin/sh\necho "$1" >{opened}\n')
    program.chmod(0o755)
    harness.env["BROWSER"] = str(program)
    address = user.start(opens=True)
    token = address.rpartition("=")[2]
    given = wait_until(lambda: opened.exists() and opened.read_text().strip())
    assert token not in given
    user.address = given
    page = user.open()
    assert token not in page.url and user.context.cookies() == []
    wait_until(lambda: not list(harness.home.glob("server/open-*")))

    def status(path="/", **headers):
        return httpx.get(user.origin + path, headers=headers, trust_env=False).status_code

    upgrade = {
        "connection": "upgrade",
        "upgrade": "websocket",
        "sec-websocket-version": "13",
        "sec-websocket-key": base64.b64encode(b"k" * 16).decode(),
    }
    right = upgrade | {"sec-websocket-protocol": f"triode, {token}", "origin": user.origin}
    assert status("/socket", **right) == 101
    assert status("/socket", **upgrade, origin=user.origin) == 403
    for wrong in ({"sec-websocket-protocol": "triode, x"}, {"origin": "null"}, {"host": "a.test"}):
        assert status("/socket", **right | wrong) == 403
    assert [status(), status(host="a.test"), status(origin="http://127.0.0.1")] == [200, 403, 403]
    assert status("/images/x") == status("/static/..%2fserver.py") == 404

    with web_server() as site:
        markup = f"<img src={site.origin}/tag onerror=alert(1)><script>alert(2)</script>"
        model.script(
            run(f"echo '{markup}'; curl -sm 5 --noproxy '*' {user.origin}/; cat {given[7:]}"),
            f"{markup} ![a]({site.origin}/image) [b](javascript:alert(3))",
        )
        user.send(markup)
        user.click("No")  # It would reach a port of this machine.
        page.locator(".turn-end").wait_for()
        for where in (".item.user", ".output", ".answer", "#sidebar", "h1"):
            user.see("<img src=", where)
        assert page.locator("#cells :is(img, script, a[href^=javascript])").count() == 0
        assert site.seen == []
        assert "<html" not in model.requests[-1].outputs[-1]

        other = user.context.new_page()
        other.goto(site.origin)
        attempt = """([url, token]) => new Promise((resolve) => {
            const socket = new WebSocket(url, ["triode", token]);
            socket.onopen = socket.onerror = (event) => resolve(event.type);
        })"""
        socket_url = user.origin.replace("http", "ws") + "/socket"
        assert other.evaluate(attempt, [socket_url, token]) == "error"
        other.evaluate("(url) => { location = url; }", f"{user.origin}/#/inbox")
        expect(other.locator("#locked")).to_be_visible()
    stored = (path.read_bytes() for path in harness.home.rglob("*") if path.is_file())
    assert not any(token.encode() in data for data in stored)
    assert not any(token in " ".join(each.cmdline()) for each in harness.processes())
