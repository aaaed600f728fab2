"""The packaged VS Code extension, in code-server, which is here for its private network."""

import json
import os
import re
import signal
import subprocess
from contextlib import contextmanager
from pathlib import Path

import pytest
from playwright.sync_api import expect

from tests.support.browser import chromium
from tests.support.model.calls import run
from tests.support.requirements import need, node_file
from tests.support.trees import write
from tests.support.waiting import PATIENCE, wait_until

PACKAGE = Path(__file__).parents[3] / "scripts" / "package-vscode"
SETTINGS = {
    "triode.arguments": ["-s", "workspace-write"],
    "workbench.startupEditor": "none",
    "workbench.secondarySideBar.defaultVisibility": "hidden",
    "chat.disableAIFeatures": True,
    "git.enabled": False,
}
BROKEN = '{\n  "name": "demo"\n  "size": 1,\n  "private": true\n}\n'


@contextmanager
def code_server(harness):
    """Gives its address. It looks for an extension gallery, which it must not reach."""
    program = os.getenv("TRIODE_TEST_CODE_SERVER") or pytest.skip("needs TRIODE_TEST_CODE_SERVER")
    need("chromium", "npm")
    data, package = harness.folder / "data", harness.folder / "triode.vsix"
    write(data / "User/settings.json", json.dumps(SETTINGS))
    write(data / "Machine/settings.json", json.dumps(SETTINGS))
    path = f"{node_file('.bin/vsce').parent}:{Path(program).parent}:{harness.env['PATH']}"
    options = {"env": harness.env | {"PATH": path}, "cwd": harness.folder}
    command = [program, "--user-data-dir", data]
    subprocess.run([PACKAGE, package], check=True, **options)
    subprocess.run([*command, "--install-extension", package], check=True, **options)
    command += ["--auth", "none", "--bind-addr", "127.0.0.1:0", "--disable-workspace-trust"]
    command += ["--disable-telemetry", "--disable-update-check"]
    log = data / "output.log"
    options["start_new_session"] = True  # The command is a wrapper, which passes on no signal.
    with log.open("w") as output, subprocess.Popen(command, stdout=output, **options) as server:
        try:
            yield wait_until(lambda: re.search(r"listening on (http\S+)", log.read_text()))[1]
        finally:
            os.killpg(server.pid, signal.SIGTERM)
            harness.run("daemon", "stop", code=None)


def test_context_goes_to_the_model_and_files_and_diffs_open(own_network, harness, model):
    write(harness.work / "broken.json", BROKEN)
    write(harness.work / "src/lines.txt", "".join(f"line {n}\n" for n in range(1, 31)))
    harness.git("add", ".")
    harness.git("commit", "-qm", "Start")
    model.script(
        run("sed -i 's/line 20/twenty/' src/lines.txt"),
        "See [the change](src/lines.txt:20) and [nothing](missing.txt).",
        "Noted.",
        "Addressed.",
        "Met.",
    )
    with code_server(harness) as address, chromium() as browser:
        page = browser.new_page(viewport={"width": 1280, "height": 800})
        page.set_default_timeout(PATIENCE * 1000)
        page.goto(f"{address}?folder={harness.work}")
        page.get_by_role("treeitem", name="broken.json").click()
        page.locator(".squiggly-error").first.wait_for()
        page.locator(".view-line", has_text="size").click(position={"x": 30, "y": 5})
        for key in "End", "Shift+Home":  # On a busy machine, a triple click counts as a double one.
            page.keyboard.press(key)
        page.get_by_role("tab", name="triode").click()
        panel = page.frame_locator(".webview").frame_locator("#active-frame")
        app = panel.frame_locator("iframe")
        app.get_by_role("button", name="broken.json:3 · 1 problem").wait_for()

        def send(text, answer):
            app.locator("#draft").fill(text)
            app.locator("#draft").press("Enter")
            expect(app.locator("#cells")).to_contain_text(answer)

        # Only the panel is listened to, and not the editor's page around it.
        frame = next(each for each in page.frames if "?editor=" in each.url)
        frame.evaluate("postMessage({name: 'state', file: null}, '*')")
        send("Fix this", "See the change")
        sent = model.requests[0].text
        assert "broken.json" in sent and '"size": 1' in sent and '"private"' not in sent
        assert "line 3, error: Expected comma" in sent

        app.get_by_text("nothing", exact=True).click()
        expect(app.locator("#toasts")).to_contain_text("There is no file")
        app.get_by_text("the change", exact=True).click()
        expect(page.locator(".statusbar")).to_contain_text("Ln 20, Col 1")
        app.get_by_role("button", name="lines.txt", exact=True).click()  # This leaves it out.
        send("And now?", "Noted.")
        assert "The cursor is on" not in model.requests[-1].text
        assert "None apply any longer" in model.requests[-1].text

        # Comments and goals say what is open now, and do not leave the last message's in force.
        app.locator("#open-file").click()
        app.locator("#opens-review").click()
        app.locator("ins.line").click(position={"x": 20, "y": 8})
        app.locator(".comment textarea").fill("Use a number")
        app.get_by_role("button", name="Send to the agent").click()
        expect(app.locator("#cells")).to_contain_text("Addressed.")
        assert "Open in the editor" in model.requests[-1].text.split("None apply any longer")[1]
        app.locator("a[data-close]").click()
        app.locator("#open-file").click()
        app.locator("#new-goal").click()
        app.locator("#goal-form [name=objective]").fill("Finish")
        app.locator("#goal-form [name=check]").fill("true")
        app.locator("#goal-form .primary").click()
        expect(app.locator("#cells")).to_contain_text("Goal met")
        assert model.requests[-1].text.count("None apply any longer") == 2

        app.locator("#draft").fill("A draft")
        app.locator("#draft").press("F1")
        page.locator(".quick-input-box input").press("Escape")

        app.locator("#opens-review").click()
        app.get_by_role("button", name="Compare src/lines.txt").click()
        expect(page.locator(".monaco-diff-editor .editor.original")).to_contain_text("line 20")
        expect(page.locator(".monaco-diff-editor .editor.modified")).to_contain_text("twenty")

        token = frame.evaluate("sessionStorage.getItem('token')")
        commands = {each: " ".join(each.cmdline()) for each in harness.processes()}
        assert token not in "".join(commands.values())
        next(each for each, command in commands.items() if " app --no-open" in command).terminate()
        expect(panel.get_by_role("status")).to_contain_text("triode has stopped")
        panel.get_by_role("button", name="Restart").click()
        app.get_by_role("button", name="Compare src/lines.txt").wait_for()
        expect(app.locator("#draft")).to_have_value("A draft")

    files = (file for file in harness.folder.rglob("*") if file.is_file())
    assert [file for file in files if token.encode() in file.read_bytes()] == []
