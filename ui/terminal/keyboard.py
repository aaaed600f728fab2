"""What each key does."""

from contextlib import suppress
from typing import TYPE_CHECKING

from triode.ui.terminal.commands.agents import plan
from triode.ui.terminal.commands.table import show_help
from triode.ui.terminal.commands.threads import rewind
from triode.ui.terminal.device.keys import Key
from triode.ui.terminal.dialogs.widgets import Picker, among
from triode.ui.terminal.input.composer import edited
from triode.ui.terminal.input.draft import TypedMessage
from triode.ui.terminal.render.choices import Choice

if TYPE_CHECKING:
    from triode.ui.terminal.app import App

_AGAIN = {"esc": "rewind", "ctrl c": "quit", "ctrl d": "quit"}


class Keyboard:
    def __init__(self, app: "App") -> None:
        self._app = app
        self._view, self._composer, self._chat = app.view, app.composer, app.chat
        self._pressed_once: Key | None = None

    async def run(self) -> None:
        with suppress(EOFError):
            while True:
                for key in await self._app.screen.keys():
                    with self._app.showing_failure():
                        await self._press(key)
                self._view.redraw_now()
        self._app.quit()

    async def _press(self, key: Key) -> None:
        again, self._pressed_once, self._view.prompt = key == self._pressed_once, None, ""
        if key == "ctrl z":
            self._app.screen.suspend(whole_job=True)
        elif key == "ctrl l":
            self._app.screen.repaint()
        elif self._view.pager and not self._view.pager.closed:
            self._view.pager.press(key)
        elif key == "ctrl t":
            self._view.page("Transcript", self._chat.transcript.everything(), at_end=True)
        else:
            for unused in self._app.dialogs.press(key):
                await self._compose(unused, again)

    async def _compose(self, key: Key, again: bool) -> None:
        app, empty = self._app, not self._composer.draft.text
        if key == "?" and empty:
            await show_help(app, "")
        elif self._composer.press(key):
            pass
        elif key in ("enter", "tab"):
            if self._composer.draft.message.text.strip():
                message = self._composer.take(self._chat.thread_id)
                app.outbox.enter(message, queue=key == "tab" and app.busy)
        elif key == "ctrl c" and not empty:
            self._composer.clear(self._chat.thread_id)
        elif key in ("esc", "ctrl c") and app.outbox.interrupt():
            pass
        elif key in _AGAIN and empty:
            self._confirm(str(key), again)
        elif key in ("shift left", "meta up") and self._chat.queued:
            self._composer.give_back([self._chat.queued.pop()])
        elif key == "shift tab":
            app.do(lambda: plan(app, ""))
        elif key == "ctrl r":
            app.start(self._search_history)
        elif key == "ctrl g":
            await app.reporting(self._edit)

    def _confirm(self, key: str, again: bool) -> None:
        if key == "esc" and (self._app.busy or not self._chat.transcript.prompts):
            return
        if not again:
            self._pressed_once = key
            self._view.prompt = f"{key.replace(' ', '+')} again to {_AGAIN[key]}"
        elif key == "esc":
            self._app.do(lambda: rewind(self._app, ""))
        else:
            self._app.quit()

    async def _search_history(self) -> None:
        choices = [Choice(text, text) for text in self._composer.history.entries]
        if text := await self._app.dialogs.ask(Picker("Earlier prompts", among(choices))):
            self._composer.clear(self._chat.thread_id)
            self._composer.load(TypedMessage(text))

    async def _edit(self) -> None:
        message = self._composer.draft.message
        with self._app.screen.lend():
            text = await edited(message.text, self._app.caller.cwd, self._app.editor_env())
        self._composer.load(TypedMessage(text, message.images))
