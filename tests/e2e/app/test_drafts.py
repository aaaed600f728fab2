"""What the user writes in the app is sent once, to the right place, or stays a draft."""

import json

from playwright.sync_api import expect

from tests.support.model import call, say, stall
from tests.support.model.calls import escalated, run
from tests.support.waiting import wait_until

IN_DELIVERY = "Object.keys(localStorage).filter((key) => /^(delivery|draft:sending):/.test(key))"


class Line:
    """Sits between the page and the app, and loses what holds a given text."""

    def __init__(self, user):
        self.user, self.losing, self.lost = user, None, []
        user.context.route_web_socket("**", self._connect)

    def lose(self, text, action):
        self.losing, self.lost = text, []
        action()
        # Playwright calls handlers only within a call.
        wait_until(lambda: self.user.page.evaluate("0") or self.lost)
        self.losing = None

    def _connect(self, page):
        def pass_on(message, to):
            text = message if isinstance(message, str) else message.decode()
            if self.losing and self.losing in text:
                self.lost.append(message)
            else:
                to.send(message)

        self.socket, server = page, page.connect_to_server()
        page.on_message(lambda message: pass_on(message, server))
        server.on_message(lambda message: pass_on(message, page))


def all_is_settled(user):
    user.draft.wait_for()
    wait_until(lambda: not user.page.evaluate(IN_DELIVERY))


def test_a_message_is_sent_or_a_draft_whatever_the_connection_loses(user, model, shop):
    line = Line(user)
    page = user.open()
    model.script("One.", "Two.", "Three.", [say("Half"), stall()])
    user.turn("First")

    taken = '"ok":true,"value":null'
    user.draft.fill("Second")
    line.lose(taken, lambda: user.draft.press("Enter"))
    page.reload()
    user.see("Two.")
    all_is_settled(user)
    expect(user.draft).to_have_value("")

    user.draft.fill("Third")
    line.lose(taken, lambda: user.draft.press("Enter"))
    line.socket.close()
    all_is_settled(user)
    user.see("Three.")
    expect(user.draft).to_have_value("")

    user.paste_image()
    line.lose('"name":"send"', lambda: user.send("Fourth"))
    address = page.url
    page.close()
    page = user.open()
    page.goto(address)
    expect(user.draft).to_have_value("Fourth")
    expect(page.locator("#attachments img")).to_have_count(1)

    user.draft.press("Enter")
    user.see("Half")
    user.send("Fifth", "Alt+Enter")
    line.lose('"restore"', lambda: user.click("Edit"))
    page.reload()
    expect(user.draft).to_have_value("Fifth")
    assert len(model.requests) == 4


def test_text_outside_a_field_and_a_failed_command_go_to_the_draft(user, model, shop):
    page = user.open()
    user.draft.fill("Before")
    page.click("#permissions")
    expect(page.get_by_role("dialog", name="Permissions")).to_be_visible()
    page.keyboard.type(", and behind itt")
    page.keyboard.press("Backspace")
    page.keyboard.press("Escape")
    expect(page.get_by_role("dialog")).to_have_count(0)
    page.focus("#plan")
    page.keyboard.type(". On a button")
    expect(user.draft).to_have_value("Before, and behind it. On a button")

    mistyped = "/goal A long objective --until pytest -q"
    user.send(mistyped)
    user.see("needs quotes")
    expect(user.draft).to_have_value(mistyped)

    model.script(escalated("true"), "Noted.", "A plan.")
    user.send("Go")
    page.get_by_label("What should it do instead?").fill("Use the cache")
    page.click("#more")
    user.click("Fork")
    user.see("works between turns", "#toasts")
    user.click("No, and stop")
    user.see("Interrupted")
    expect(user.draft).to_have_value("")
    user.turn("Go on")
    assert "Use the cache" in model.requests[-1].outputs[0]

    address, other = page.url, user.open()
    other.goto(address)
    user.see("Noted.")
    user.paste_image()
    expect(page.locator("#attachments img")).to_have_count(1)
    user.send("/status")
    user.see("/status cannot take an image.")
    expect(other.locator("#attachments img")).to_have_count(1)
    user.turn("/plan Draw this")
    assert "data:image/png" in str(model.requests[-1].body)


def test_all_that_starts_a_turn_waits_for_the_worktree(user, harness, model, shop):
    model.script(run("echo work > made"), "Done.")
    page = user.open()
    user.click("Worktree")
    user.turn("/init")
    user.new_thread()
    user.click("Worktree")
    expect(page.locator("#worktree")).to_have_attribute("aria-pressed", "true")
    model.always("Seen.")
    page.evaluate("""() => ["A message", "!touch hurried; echo $((6 * 7))!"].forEach((text) => {
        draft.value = text;
        composer.requestSubmit();
    })""")
    user.see("42!")
    made = sorted(path.name for path in harness.home.glob("worktrees/*/*/*/*"))
    assert made.count("made") == made.count("hurried") == 1
    assert harness.git("status", "--short") == ""


def test_a_new_threads_comments_and_permissions_outlast_its_daemon(user, harness, model, shop):
    (harness.work / "notes.txt").write_text("mine\n")
    page = user.open()
    page.click("#permissions")
    user.click("Read-only", exact=False)
    user.see("read-only", "#permissions")
    user.click("Plan")
    user.see("Plan mode:")
    page.click("#opens-review")
    page.locator("ins.line").click(position={"x": 20, "y": 8})
    page.keyboard.type("Too short")
    thread = page.locator("#composer").get_attribute("data-thread")
    user.kill_daemon()
    user.click("Start it")
    expect(page.locator("#composer")).not_to_have_attribute("data-thread", thread)
    expect(page.locator("#plan")).to_have_attribute("aria-pressed", "true")
    user.click("Plan")
    user.see("Plan mode is off")
    user.see("read-only", "#permissions")

    model.script("Hello.", "Noted.")
    user.turn("Hello")
    expect(page.locator(".comment textarea")).to_have_value("Too short")
    user.click("Send to the agent")
    user.see("Noted.")
    assert "Too short" in model.requests[-1].text


def test_what_was_chosen_for_the_next_turn_outlasts_the_app(user, harness, model, shop):
    def choose_permissions(label, shown):
        user.page.click("#permissions")
        user.click(label, exact=False)
        if label == "Full access":
            user.click("Yes, for this thread")
        user.see(shown, "#permissions")

    def restart(*flags):
        user.page.close()
        user.stop()
        return user.open(*flags)

    def see_pressed(value):
        for button in "#plan", "#worktree":
            expect(user.page.locator(button)).to_have_attribute("aria-pressed", value)

    model.always("Hello.")
    user.open()
    user.turn("The first")
    choose_permissions("Read-only", "read-only")
    user.new_thread()
    user.send("/model chosen-model")
    user.see("chosen-model", "#model")
    choose_permissions("Read-only", "read-only")
    user.click("Plan")
    user.click("Worktree")
    see_pressed("true")
    user.draft.fill("The second")

    restart("-m", "from-a-flag")
    user.see("from-a-flag", "#model")
    restart()
    expect(user.draft).to_have_value("The second")
    see_pressed("true")
    user.click("Plan")
    user.see("Plan mode is off")
    user.see("read-only", "#permissions")
    user.turn("The second")
    user.see("Now in the worktree")
    assert model.requests[-1].body["model"] == "chosen-model"
    assert "Sandbox: read-only" in model.requests[-1].text

    page = restart()
    see_pressed("false")
    user.see("workspace-write", "#permissions")
    expect(page.locator("#model")).not_to_contain_text("chosen-model")
    choose_permissions("Full access", "full")
    page = restart()
    user.see("workspace-write", "#permissions")
    for title in "The first", "The second":
        page.locator("[data-thread-link]", has_text=title).click()
        user.see(title, "#heading")
        user.see("read-only", "#permissions")


def test_a_plan_is_implemented_in_a_thread_that_is_shown_and_takes_no_draft(user, model, shop):
    model.script("1. Count the items.", "Counted.")
    page = user.open()
    user.turn("/plan Fix the total")
    user.new_thread()
    user.draft.fill("Something else")
    page.go_back()
    user.click("Implement it in a new thread")
    user.see("Counted.")
    expect(user.draft).to_have_value("")
    user.new_thread()
    expect(user.draft).to_have_value("Something else")


def test_a_message_never_becomes_a_shell_command(user, harness, model, shop):
    model.script("One.", [say("Half"), stall()])
    page = user.open()
    user.turn(" !touch made")
    user.draft.press("ArrowUp")
    expect(user.draft).to_have_value(" !touch made")
    user.draft.press("Enter")
    user.see("Half")
    assert not (harness.work / "made").exists()

    user.send("!ls", "Alt+Enter")
    page.locator("[id^=queued-]").wait_for()
    user.draft.fill("make it faster")
    user.click("Edit")
    expect(user.draft).to_have_value(" !ls\n\nmake it faster")


def test_an_answer_is_what_its_form_shows(user, model, shop):
    options = [{"label": label, "description": ""} for label in ("Red", "Blue")]
    questions = [{"id": n, "header": n, "question": f"{n}?", "options": options} for n in "abc"]
    model.script(call("request_user_input", questions=questions), "Noted.")
    page = user.open()
    user.send("/plan Paint it")
    red, fields = page.get_by_role("radio", name="Red"), page.get_by_placeholder("Something else")
    red.nth(0).check()
    red.nth(1).check()
    fields.nth(1).fill("Green")
    expect(red.nth(1)).not_to_be_checked()
    fields.nth(2).fill("but dark")
    red.nth(2).check()
    page.reload()
    expect(red.nth(0)).to_be_checked()
    user.click("Answer")
    user.see("Noted.")
    answers = json.loads(model.requests[-1].body["input"][-1]["output"])["answers"]
    assert [answers[n]["answers"] for n in "abc"] == [["Red"], ["Green"], ["Red", "but dark"]]
    expect(user.draft).to_have_value("")


def test_what_was_typed_for_a_turn_stays_in_sight_when_it_ends(user, model, shop):
    model.script(escalated("touch one"), escalated("touch two"))
    page = user.open()
    reason = page.get_by_label("What should it do instead?")
    user.send("Go")
    reason.fill("/srv is better")
    user.click("Stop")
    expect(user.draft).to_have_value(" /srv is better")
    user.see("Interrupted")

    user.send("Again")
    reason.fill("Not there")
    user.send("Be careful")
    user.see("Steering")
    wait_until(lambda: not page.evaluate(IN_DELIVERY))
    user.kill_daemon()
    expect(user.draft).to_have_value("Not there")
    user.see("Be careful")
    user.click("Start it")
    expect(page.get_by_role("region", name="Conversation")).to_contain_text("Be careful")
    expect(page.get_by_text("Be careful")).to_have_count(1)
