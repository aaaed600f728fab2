"""The app's other pages: set-up, best of N, jobs, usage and batches."""

import httpx
from playwright.sync_api import expect

from tests.support.batch import Batch
from tests.support.chatgpt import ChatGpt
from tests.support.model import Gate, http_error, say, usage
from tests.support.model.calls import edit, escalated, run
from tests.support.oauth_server import GuardedServer
from tests.support.terminal_user import FIXED, SOURCE, fix

SERVER = "python -u -m http.server 0 --bind 127.0.0.1"


def test_a_first_start_asks_for_trust_and_signs_in(user, harness, model):
    config, other = harness.home / "config.toml", harness.folder / "other"
    (other / ".triode").mkdir(parents=True)
    (other / ".triode/config.toml").write_text('sandbox_mode = "danger-full-access"\n')
    harness.env["BROWSER"] = "true"
    with ChatGpt(model) as chatgpt:
        config.write_text(f'{chatgpt.config}[model_providers.openai]\nbase_url = "{model.url}"\n')
        model.always(chatgpt.serving("Hello."))
        user.start(sandbox=())
        page = user.open(until="#setup")
        user.see("Trust this folder?")
        user.click("Yes, and remember it")
        user.see("Choose a model")
        page.get_by_label("API key").fill("two words")
        user.click("Save")
        user.see("not a key", "#setup-problem")
        user.click("Continue with ChatGPT")
        user.click("Cancel")
        user.click("Continue with ChatGPT")
        user.see("Sign in with your browser")
        url = page.get_by_role("link", name="go to the sign-in page").get_attribute("href")
        page.fill("#address", url)
        user.click("Finish")
        user.see("not the address", "#toasts")
        page.fill("#address", chatgpt.approve(url))
        user.click("Finish")
        user.see("workspace-write", "#permissions")
        user.turn("Hi")
        user.see("Hello.")

    user.click("Open a folder")
    page.get_by_label("Its path").fill(f"{other}/missing")
    user.click("Open")
    user.see("does not exist", "#toasts")
    page.get_by_label("Its path").fill(__file__)
    user.click("Open")
    user.see("is not a folder", "#toasts")
    page.get_by_label("Its path").fill(str(other))
    user.click("Open")
    user.see("danger-full-access")
    user.click("No, go on without trusting it")
    user.see("read-only", "#permissions")
    assert str(other) not in "".join(path.read_text() for path in harness.home.glob("*.toml"))


def test_attempts_are_compared_side_by_side_and_one_is_merged(user, harness, model):
    (source := harness.work / "cart.py").write_text(SOURCE)
    harness.git("add", ".")
    harness.git("commit", "-qm", "Start")
    longer = edit("cart.py", "    return sum(prices[1:])", "    x = sum(prices)\n+    return x")
    scripts = {
        "wordy": [escalated("true"), longer, "I have **rewritten** it."],
        "brief": [fix(), "It sums them all now."],
        "broken": [http_error(400, "No such model.")],
    }
    model.always(lambda request: scripts[request.body["model"]].pop(0))
    page = user.open()
    user.click("Best of N")
    form = page.locator("#best-of-form")
    check = "! grep -F '[1:]' cart.py"
    fields = {"task": "Fix the total", "check": check, "models": " ".join(scripts), "count": "1"}
    for name, text in fields.items():
        form.locator(f"[name={name}]").fill(text)
    user.click("Start")
    user.see("Run this command?", "#attempts")
    user.see("No such model.", "#attempts")
    user.see_mark("Fix the total", "Waiting for you")  # One row stands for all of them.
    user.click("Yes, once")
    user.see("best first")

    user.stop()
    page = user.open()
    user.send("/best-of")
    user.see("x = sum(prices)", "#attempts")
    columns = page.locator(".attempt")
    expect(columns).to_contain_text(["brief", "wordy", "broken"])
    assert source.read_text() == SOURCE
    columns.first.get_by_role("button", name="Merge").click()
    user.see("Merged. /undo")
    assert source.read_text() == FIXED
    user.click("Discard them")
    user.see("Removed 3 worktrees.")
    expect(page.locator("#projects")).not_to_contain_text("best of")
    assert len(harness.git("worktree", "list").splitlines()) == 1
    user.stop()
    page = user.open()
    expect(page.locator("#projects h2")).to_have_text(["work", "Old worktrees"])


def test_a_dev_server_usage_and_a_batch_with_its_report(user, harness, model):
    harness.configure("models.scripted.price = { input = 2, output = 10, cached = 0.2 }")
    batch, gate = Batch(harness), Gate()
    page = user.open()
    user.click("Usage", "link")
    user.see("No requests in the last 30 days")
    user.click("Batches", "link")
    user.see("No batches yet")

    user.new_thread()
    model.script(
        [run(SERVER, yield_time_ms=1), usage(100_000, 1000)],
        [say("It is up."), usage(200_000, 2000, 100_000)],
    )
    user.turn("Serve <b>it</b>")
    user.see("localhost:", "#jobs")
    page.reload()
    url = page.locator("#jobs a[target]").get_attribute("href")
    assert httpx.get(f"{url}/a.txt", trust_env=False).text == "one\n"
    user.click("1 job", "link", exact=False)
    user.see("GET /a.txt", "#pane")
    user.click("Stop")
    user.see("No jobs are running", "#pane")
    expect(page.locator("#jobs")).to_be_hidden()

    user.click("Usage", "link")
    user.see("Serve <b>it</b>", "#usage")
    expect(page.locator(".totals dd")).to_have_text(["$0.45", "303k", "33%", "2"])
    expect(page.locator(".chart title").last).to_contain_text("3k output, 200k fresh, 100k cached")

    user.click("Batches", "link")
    batch.write(*({"id": id, "prompt": "Go", "check": id} for id in ("true", "false", ": <i>")))
    model.script("Done.", "Done.", [gate, say("Done.")])
    with batch.start("--jobs", "1") as running:
        try:
            user.see("2 of 3 runs")
            user.see("1 passed 1 did not pass")
            user.see("Running")
        finally:
            gate.open()
        user.see("Finished")
        running.communicate()
    user.click("Inbox", "link", exact=False)  # Going anywhere reads the list of threads again.
    page.fill("#search", "Go")
    expect(page.locator("#projects h2")).to_have_text(["Batch runs"])
    page.fill("#search", "")
    user.click("Batches", "link")
    expect(page.locator("#projects h2")).to_have_text(["work"])
    with user.context.expect_page() as opened:
        user.click("Report", "link")
    report = opened.value
    report.get_by_label("Search").fill("<i>")
    expect(report.locator("#runs output")).to_have_text("1 of 3")
    assert report.evaluate("[origin, opener]") == ["null", None]
    assert httpx.get(f"{user.origin}/reports/out", trust_env=False).status_code == 404


def test_an_app_is_connected_and_mentioned(user, harness, model):
    harness.env["BROWSER"] = "true"
    model.script("Done.")
    with GuardedServer() as server:
        user.start()
        user.open()
        user.send(f"/apps tracker {server.url}")
        user.page.locator("dialog a").click()
        user.see("Connected tracker")
        user.turn("Ask @tracker who I am")
        user.send("/apps")
        user.see("connected · 127.0.0.1")
    assert "The user mentioned the app tracker. Its tools" in model.requests[0].text
