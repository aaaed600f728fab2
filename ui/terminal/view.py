"""Lays out the screen, and paints it when something has changed."""

import math
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import trio

from triode.pipeline.config.schema import Terminal
from triode.pipeline.protocol.diffs import Diff
from triode.pipeline.protocol.settings import FrontEndSetup
from triode.ui.chat.message import TypedMessage
from triode.ui.chat.notes import ACCENT, FAINT, WARN, Entry, Row, Span, notice
from triode.ui.chat.state import Chat
from triode.ui.terminal.device.screen import CaughtStderr, Screen
from triode.ui.terminal.dialogs.widgets import ANSWER_NOW, Dialogs
from triode.ui.terminal.input.composer import Composer
from triode.ui.terminal.pager import Pager
from triode.ui.terminal.render.cells import Cell, cell_rows
from triode.ui.terminal.render.fallback import or_plain
from triode.ui.terminal.render.rows import INDENT, Layout, clip, spaced, wrap
from triode.ui.terminal.status import (
    MICROPHONE_ON,
    attempts_rows,
    footer_rows,
    pending_rows,
    turn_keys,
    voice_rows,
    window_title,
    working_rows,
)
from triode.ui.terminal.transcript import ShownTranscript

FRAME = 1 / 30  # The shortest time between frames, in seconds.
TICK = 1 / 8  # The time between frames while a spinner or a dialog's timer is running.
MIN_WIDTH = 12


class TerminalView:
    """Turns the chat, the composer and the dialogs into frames for the screen.

    `App` owns it. Other parts change their own state and call `redraw`; only `run` and `finish`
    paint. Cancelling `run` loses nothing, because `finish` prints what is left.
    """

    def __init__(
        self, screen: Screen, chat: Chat[ShownTranscript], composer: Composer, user_home: Path
    ) -> None:
        self.dialogs = Dialogs(self.redraw, lambda text: composer.give_back([TypedMessage(text)]))
        self.stderr = CaughtStderr(lambda text: chat.transcript.add(notice(text)), self.redraw)
        self.options = Terminal()
        self.pager: Pager | None = None
        self.prompt = ""  # A footer hint that asks for a second key press.
        self.painted = trio.Event()
        self._screen, self._chat, self._composer = screen, chat, composer
        self._user_home = user_home
        self._changed = trio.Event()
        self._urgent = trio.Event()
        self._ticking = False
        self._held: list[Row] = []  # Final rows that wait until the alternate screen closes.

    def configure(self, setup: FrontEndSetup) -> None:
        if setup.terminal.vim_mode_default != self.options.vim_mode_default:
            self._composer.use_vim(setup.terminal.vim_mode_default)
        self.options, self._chat.shows_reasoning = setup.terminal, not setup.hide_reasoning

    def redraw(self) -> None:
        self._changed.set()

    def redraw_now(self) -> None:
        """Skips the wait between frames, so that a key shows at once."""
        self._changed.set()
        self._urgent.set()

    def show(self, *entries: Entry) -> None:
        for entry in entries:
            self._chat.transcript.add(entry)
        self.redraw()

    def fits(self, cells: Sequence[Cell]) -> bool:
        """Whether the cells would be on the screen whole, above the composer and the footer."""
        layout, height = self._layout(), self._screen.size()[1]
        rows = spaced(cell_rows(cell, layout) for cell in cells)
        return len(rows) + len(self._input_rows(layout.width, height)) <= height

    def alert(self, kind: str, message: str) -> None:
        """Sends a desktop notification if the user wants this kind and may be looking elsewhere."""
        wanted = self.options.notifications
        if not self._screen.focused and (wanted if isinstance(wanted, bool) else kind in wanted):
            self._screen.alert(message)

    def page(self, title: str, cells: Sequence[Cell], at_end: bool = False) -> None:
        """Opens the pager on these cells."""
        self.open(Pager(title, cells, self._layout(full=True), at_end))

    def show_diff(self, title: str, diff: Diff) -> None:
        from triode.ui.terminal.diff_viewer import Comparison, DiffViewer

        self.open(DiffViewer(Comparison(lambda: diff), title))

    def copy(self, text: str) -> str:
        self._screen.copy(text)
        return "your terminal's clipboard"

    def open(self, pager: Pager) -> None:
        self.pager = pager
        self.redraw()

    async def run(self) -> None:
        """Paints a frame whenever something has changed, but no more often than `FRAME` allows."""
        while True:
            self._changed, self._urgent = trio.Event(), trio.Event()
            began = trio.current_time()
            if not self._screen.released:
                self._paint()
            self.painted.set()
            # However costly a frame is, most of the time is left to the agent.
            with trio.move_on_after(max(FRAME, 3 * (trio.current_time() - began))):
                await self._urgent.wait()
            with trio.move_on_after(TICK - FRAME if self._ticking else math.inf):
                await self._changed.wait()

    def finish(self) -> None:
        """Prints the rest of the transcript to the scrollback, and clears the live area."""
        self._chat.transcript.end_turn()
        rows = self._held + self._chat.transcript.take_final(self._layout())
        self._screen.paint(rows, [[]], self._screen.size())

    def _layout(self, full: bool = False) -> Layout:
        cwd = self._chat.settings.files_cwd if self._chat.settings else ""
        return Layout(max(self._screen.size()[0], MIN_WIDTH), cwd, full)

    def _paint(self) -> None:
        size, layout = self._screen.size(), self._layout()
        if self._chat.settings:
            title = window_title(self._chat, self.dialogs.needs_user)
            self._screen.set_title(title if self.options.terminal_title else None)
        self._held += self._chat.transcript.take_final(layout)
        if self.pager and not self.pager.closed:
            self._ticking = False
            alert = "triode needs you: q closes this view" if self.dialogs.top else ""
            if self._chat.voice and self._chat.voice.is_recording:
                alert = f"{MICROPHONE_ON}  {alert}"
            self._screen.paint_whole(self.pager.rows(layout.width, size[1], alert), size)
            return
        self.pager = None
        live = self._live_rows(layout, max(size[1] - 1, 1))
        if self.options.alternate_screen == "always":
            earlier = [clip(row, layout.width) for row in self._held[-size[1] :]]
            blank: list[Row] = [[]] * size[1]
            self._screen.paint_whole((blank + earlier + live)[-size[1] :], size)
        else:
            final, self._held = self._held, []
            self._screen.paint(final, live, size)

    def _live_rows(self, layout: Layout, height: int) -> list[Row]:
        chat, width = self._chat, layout.width
        self._ticking = self.dialogs.tick(drafting=bool(self._composer.draft.text))
        activity = [clip([(FAINT, self.stderr.status)], width)] if self.stderr.status else []
        if chat.turn and not self.dialogs.top:
            self._ticking = True
            working = partial(
                working_rows, chat.turn, turn_keys(chat), width, self.options.animations
            )
            activity += or_plain(working, "Working · esc to stop", width)
        if chat.attempts and not (chat.attempts.best_of.ended or self.dialogs.top):
            self._ticking = True
            attempts = partial(attempts_rows, chat.attempts, width, self.options.animations)
            activity += or_plain(attempts, "Working · esc to stop all", width)
        above = chat.transcript.live_rows(layout) + spaced([activity + pending_rows(chat, width)])
        return [*above, [], *self._input_rows(width, height)][-height:]

    def _input_rows(self, width: int, height: int) -> list[Row]:
        dialog, focused = self.dialogs.top, self.dialogs.focused
        hint = self._hint()
        footer = or_plain(
            partial(footer_rows, self._chat, width, hint, self._user_home), hint[1], width
        )
        footer += voice_rows(self._chat.voice, width)  # The last row is never cut off.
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
        if self._chat.attempts:
            return "Enter queues, for the attempt that you choose"
        return "Enter steers, Tab queues" if self._chat.turn else "Ask, or / for commands"

    def _hint(self) -> Span:
        if self.prompt:
            return WARN, self.prompt
        if self.dialogs.top and not self.dialogs.focused and self._composer.draft.text:
            return WARN, f"send or clear your draft, or {ANSWER_NOW.replace(' ', '+')} to answer"
        if (vim := self._composer.vim) and vim.is_normal and not self.dialogs.top:
            return ACCENT, f"{vim.pending} normal".lstrip()
        if self.dialogs.top or self._composer.draft.text:
            return FAINT, ""
        return FAINT, "? for help" if self._chat.settings else "starting…"
