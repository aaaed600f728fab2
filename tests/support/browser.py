"""Drives `triode app` in a real Chromium."""

import base64
import shutil
import signal
from contextlib import contextmanager
from io import BytesIO
from urllib.parse import urlsplit

from PIL import Image
from playwright.sync_api import expect, sync_playwright

from tests.support.waiting import PATIENCE

expect.set_options(timeout=PATIENCE * 1000)

_PASTE = """(field, data) => {
    const clipboardData = new DataTransfer();
    const bytes = Uint8Array.from(atob(data), (letter) => letter.charCodeAt(0));
    clipboardData.items.add(new File([bytes], "shot.png", { type: "image/png" }));
    field.dispatchEvent(new ClipboardEvent("paste", { clipboardData, bubbles: true }));
}"""


@contextmanager
def chromium(*more_options):
    with sync_playwright() as playwright:
        options = ["--no-proxy-server", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
        options += more_options
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"), args=options)


class AppUser:
    """Someone with the app open. `errors` has each script error and each blocked load."""

    def __init__(self, harness, browser, **options):
        self.harness = harness
        self.errors = []
        self.process = None
        self.context = browser.new_context(viewport={"width": 1280, "height": 800}, **options)
        self.context.set_default_timeout(PATIENCE * 1000)
        self.context.on("weberror", lambda error: self.errors.append(error.error.stack))
        self.context.on("console", self._note)

    def start(self, *flags, opens=False, sandbox=("-s", "workspace-write")):
        """Starts the command, and returns the address that it prints."""
        flags += () if opens else ("--no-open",)
        self.process = self.harness.start("app", *sandbox, *flags)
        self.address = self.process.stdout.readline().strip()
        assert self.address, self.process.stderr.read()
        self.origin = f"http://{urlsplit(self.address).netloc}"
        return self.address

    def open(self, *flags, until="#draft"):
        """Opens a tab, which becomes `page`, and waits for an element."""
        address = self.address if self.process else self.start(*flags)
        self.page = self.context.new_page()
        self.page.goto(address)
        self.page.locator(until).wait_for()
        return self.page

    def stop(self):
        if process := self.process:
            self.process = None
            process.send_signal(signal.SIGTERM)
            _, errors = process.communicate(timeout=PATIENCE)
            assert (process.returncode, errors) == (0, "")

    def close(self):
        self.context.close()
        try:
            self.stop()
        finally:
            self.harness.run("daemon", "stop")
        assert not self.errors, self.errors

    @property
    def draft(self):
        return self.page.locator("#draft")

    def send(self, text, key="Enter"):
        self.draft.fill(text)
        self.draft.press(key)

    def paste_image(self):
        Image.new("RGB", (8, 8), "red").save(png := BytesIO(), "png")
        self.draft.evaluate(_PASTE, base64.b64encode(png.getvalue()).decode())
        expect(self.page.locator("#attachments img")).to_have_count(1)

    def kill_daemon(self):
        servers = [each for each in self.harness.processes() if "app-server" in each.cmdline()]
        [daemon] = (each for each in servers if each.parent() not in servers)
        daemon.send_signal(signal.SIGKILL)
        self.see("The daemon has stopped.")

    def see(self, text, where="#main"):
        expect(self.page.locator(where)).to_contain_text(text)

    def click(self, name, role="button", exact=True):
        self.page.get_by_role(role, name=name, exact=exact).click()

    def turn(self, text):
        """Sends a message, and waits for the end of its turn."""
        ends = self.page.locator(".turn-end, .item.ending")
        before = ends.count()
        self.send(text)
        expect(ends).to_have_count(before + 1)

    def new_thread(self):
        self.click("New thread", "link")
        self.page.locator("#welcome").wait_for()

    def see_mark(self, title, mark):
        row = self.page.locator("[data-thread-link]", has_text=title)
        expect(row.locator(".mark")).to_have_attribute("aria-label", mark)

    def _note(self, message):
        if "Content Security Policy" in message.text:
            self.errors.append(message.text)
