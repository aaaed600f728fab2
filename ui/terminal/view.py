"""Lays out the screen, and paints it when something has changed."""

import math
from collections.abc import Sequence
from functools import partial

import trio

from triode.pipeline.config.schema import Terminal
from triode.ui.terminal.chat import Chat
from triode.ui.terminal.device.screen import CaughtStderr, Screen
from triode.ui.terminal.dialogs.widgets import ANSWER_NOW, Dialogs
from triode.ui.terminal.input.composer import Composer
from triode.ui.terminal.pager import Pager
from triode.ui.terminal.render.cells import Cell, notice
from triode.ui.terminal.render.fallback import or_plain
from triode.ui.terminal.render.rows import (
    FAINT,
    INDENT,
    WARN,
    Look,
    Row,
    Span,
    clip,
    spaced,
    wrap,
)
from triode.ui.terminal.status import (
    footer_rows,
    pending_rows,
    working_rows,
)

FRAME = 1 / 30
TICK = 1 / 8  # For the spinner, countdowns and the guard of a dialog.
NARROWEST = 12


class TerminalView:
    def __init__(self, screen: Screen, chat: Chat, composer: Composer) -> None:
        self.dialogs = Dialogs(self.redraw)
        self.stderr = CaughtStderr(lambda text: chat.transcript.add(notice(text)), self.redraw)
        self.options = Terminal()
        self.pager: Pager | None = None
        self.prompt = ""  # Asks for a second key press.
        self.painted = trio.Event()
        self._screen, self._chat, self._composer = screen, chat, composer
        self._changed = trio.Event()
        self._pressed = trio.Event()
        self._ticking = False
        self._held: list[Row] = []  # Settled while the alternate screen is up.

    def redraw(self) -> None:
        self._changed.set()

    def redraw_now(self) -> None:
        self._changed.set()
        self._pressed.set()

    def show(self, *cells: Cell) -> None:
        for cell in cells:
            self._chat.transcript.add(cell)
        self.redraw()

    def alert(self, kind: str, message: str) -> None:
        """Sends a desktop notification if the user wants this kind and may be looking elsewhere."""
        wanted = self.options.notifications
        if not self._screen.focused and (wanted if isinstance(wanted, bool) else kind in wanted):
            self._screen.alert(message)

    def page(self, title: str, cells: Sequence[Cell], at_end: bool = False) -> None:
        self.pager = Pager(title, cells, self._look(full=True), at_end)
        self.redraw()

    async def run(self) -> None:
        """Changes gather between frames. A key does not wait for the next one."""
        while True:
            self._changed, self._pressed = trio.Event(), trio.Event()
            began = trio.current_time()
            if not self._screen.lent:
                self._paint()
            self.painted.set()
            # However costly a frame is, most of the time is left to the agent.
            with trio.move_on_after(max(FRAME, 3 * (trio.current_time() - began))):
                await self._pressed.wait()
            with trio.move_on_after(TICK - FRAME if self._ticking else math.inf):
                await self._changed.wait()

    def finish(self) -> None:
        """Leaves in the scrollback all that was said."""
        self._chat.transcript.end_turn()
        rows = self._held + self._chat.transcript.settle(self._look())
        self._screen.paint(rows, [[]], self._screen.size())

    def _look(self, full: bool = False) -> Look:
        cwd = self._chat.settings.cwd if self._chat.settings else ""
        return Look(max(self._screen.size()[0], NARROWEST), cwd, full)

    def _paint(self) -> None:
        size, look = self._screen.size(), self._look()
        self._held += self._chat.transcript.settle(look)
        if self.pager and not self.pager.closed:
            self._ticking = False
            alert = "triode needs you: q closes this view" if self.dialogs.top else ""
            self._screen.paint_whole(self.pager.rows(look.width, size[1], alert), size)
            return
        self.pager = None
        live = self._live_rows(look, max(size[1] - 1, 1))
        if self.options.alternate_screen == "always":
            earlier = [clip(row, look.width) for row in self._held[-size[1] :]]
            blank: list[Row] = [[]] * size[1]
            self._screen.paint_whole((blank + earlier + live)[-size[1] :], size)
        else:
            settled, self._held = self._held, []
            self._screen.paint(settled, live, size)

    def _live_rows(self, look: Look, height: int) -> list[Row]:
        chat, width = self._chat, look.width
        self._ticking = self.dialogs.tick(drafting=bool(self._composer.draft.text))
        doing = [clip([(FAINT, self.stderr.status)], width)] if self.stderr.status else []
        if chat.turn and not self.dialogs.top:
            self._ticking = True
            working = partial(working_rows, chat.turn, width, self.options.animations)
            doing += or_plain(working, "Working · esc to stop", width)
        above = chat.transcript.live_rows(look) + spaced([doing + pending_rows(chat, width)])
        return [*above, [], *self._input_rows(width, height)][-height:]

    def _input_rows(self, width: int, height: int) -> list[Row]:
        dialog, focused = self.dialogs.top, self.dialogs.focused
        hint = self._hint()
        footer = or_plain(lambda: footer_rows(self._chat, width, hint), hint[1], width)
        height -= len(footer)
        self._composer.draft.placeholder = self._placeholder()
        if dialog is None:
            return self._composer.rows(width, height, True) + footer
        if focused or not self._composer.draft.text:
            below = [[], *wrap([(FAINT, dialog.hint if focused else "…")], width, INDENT)]
            below.append([(FAINT, "─" * width)])
        else:
            below = self._composer.rows(width, height // 3, True)
        return dialog.rows(width, height - len(below), focused) + below + footer

    def _placeholder(self) -> str:
        return "Enter steers, Tab queues" if self._chat.turn else "Ask, or / for commands"

    def _hint(self) -> Span:
        if self.prompt:
            return WARN, self.prompt
        if self.dialogs.top and not self.dialogs.focused and self._composer.draft.text:
            return WARN, f"send or clear your draft, or {ANSWER_NOW.replace(' ', '+')} to answer"
        if self.dialogs.top or self._composer.draft.text:
            return FAINT, ""
        return FAINT, "? for help" if self._chat.settings else "starting…"
