"""A user at the interactive terminal, with a small project in their home."""

from contextlib import ExitStack

from tests.support.harness import TRIODE
from tests.support.model.calls import patch
from tests.support.terminal import ENTER, Terminal

READY = "% context"
ARMED = "enter confirm"
SOURCE = "def total(prices):\n    return sum(prices[1:])\n"
FIXED = "def total(prices):\n    return sum(prices)\n"


def fix():
    return patch(
        "*** Update File: cart.py\n@@\n-    return sum(prices[1:])\n+    return sum(prices)"
    )


class TerminalUser(ExitStack):
    def __init__(self, harness):
        super().__init__()
        self.harness, self.env, self.user = harness, harness.env, harness.user_home
        self.project = harness.work = harness.work.rename(self.user / "shop")
        self.config = harness.home / "config.toml"
        (self.project / "cart.py").write_text(SOURCE)
        self.configure()

    def configure(self, settings="", trusted=True):
        trust = f'projects."{self.project}".trust_level = "trusted"\n' * trusted
        self.harness.configure(trust + settings)

    def start(self, *arguments, program=(TRIODE,), **size):
        return self.enter_context(
            TriodeTerminal([*program, *arguments], self.env, self.project, **size)
        )

    def open(self, *arguments, **options):
        session = self.start(*arguments, **options)
        session.see(READY)
        return session


class TriodeTerminal(Terminal):
    def turn(self, prompt):
        """Sends a prompt, and waits for the end of its turn."""
        ended = self.text.count("─ Done")
        self.enter(prompt)
        self.until(lambda: self.text.count("─ Done") > ended, "the turn's end")

    def answer(self, title, *keys):
        """Waits until the dialog takes keys, presses these, and confirms."""
        self.until(lambda: title in self.screen and ARMED in self.screen, title)
        self.press(*keys, ENTER)

    def quit(self):
        self.enter("/quit")
        assert self.exit_code() == 0
