"""The page of a best of N: its attempts side by side, as they work and once they have ended."""

from contextlib import suppress
from functools import partial

import trio
from markupsafe import Markup

from triode.pipeline.errors import TriodeError
from triode.pipeline.protocol import best_of
from triode.pipeline.protocol.best_of import Attempt, BestOf
from triode.pipeline.protocol.worktrees import WorktreeChanges, WorktreeRead
from triode.ui import best_of as wording
from triode.ui.app.cells import CellList
from triode.ui.app.inbox import cards_html
from triode.ui.app.tab import FRAME, Address, Page, Tab, macros
from triode.ui.app.thread import AppThread, new_address
from triode.ui.chat.commands.worktrees import listing
from triode.ui.chat.notes import Choice, notice
from triode.ui.html.items import file_html
from triode.ui.html.prose import markdown_html
from triode.ui.text import one_line
from triode.ui.worktrees import left_out_warning, merged_lines

_DIFF_BYTES = 200_000  # For each attempt. Past that, a file has only its heading.
_LIST_SECONDS = 2
_TITLE_LENGTH = 120


class BestOfPage(Page):
    """`/best-of/ID?cwd=FOLDER`."""

    def __init__(self, tab: Tab, address: Address) -> None:
        super().__init__(tab, address)
        self.cwd = address.query.get("cwd") or str(self.app.caller.cwd)
        self.changes: dict[str, WorktreeChanges] = {}  # These three are by the attempt's name.
        self._results: dict[str, Markup] = {}
        self._cells: dict[str, CellList] = {}
        self._is_merging = False

    @property
    def state(self) -> BestOf:
        if not (found := self.app.listing.best_of.get(self.address.subject)):
            raise TriodeError("These attempts have been discarded.")
        return found

    async def load(self) -> None:
        await self.app.listing.read_best_of(self.cwd)
        await self._catch_up()

    async def run(self) -> None:
        listed = trio.current_time()
        while not (self.state.ended and len(self._results) == len(self.state.attempts)):
            await trio.sleep(4 * FRAME)
            with suppress(TriodeError):  # The window already says that the daemon has gone.
                # No event tells of attempts that run outside the daemon, or that ended with it.
                if listed + _LIST_SECONDS < trio.current_time():
                    listed = trio.current_time()
                    await self.app.listing.read_best_of(self.cwd)
                await self._catch_up()
            self.tab.redraw()

    def render(self) -> Markup:
        state = self.state
        self.title = one_line(state.preview or "New attempts", _TITLE_LENGTH)
        work = {
            each.name: self.tab.part(f"attempt-{each.name}", self._work(each))
            for each in state.attempts
        }
        lacking = left_out_warning(state.attempts[0].worktree) if state.attempts else None
        return Markup(macros("best_of").page(self.tab, self, state, work, lacking, wording))

    async def stop(self) -> None:
        await self.app.client.call(best_of.BestOfInterrupt(self.state.id))

    async def merge(self, attempt: Attempt, with_conflicts: bool) -> None:
        """The conversation goes on in the attempt's thread, which knows how the work was done."""
        if self._is_merging:
            return
        self._is_merging, state = True, self.state
        try:
            request = best_of.BestOfMerge(state.id, attempt.name, self.cwd, with_conflicts)
            merged = await self.app.client.call(request)
        except TriodeError:
            await self._read_result(attempt)  # The user's files may have changed since.
            raise
        finally:
            self._is_merging = False
        thread = await self.app.open(attempt.thread_id or "")
        if merged.paths or merged.left:
            thread.show(listing("Merged. /undo takes it back.", merged_lines(merged)))
        if not merged.left:
            thread.actions.start(partial(self._offer_to_discard, state, thread))
        self.app.listing.refresh()
        self.tab.go(thread.address())

    async def discard(self, _: dict[str, str]) -> None:
        state = self.state
        self.tab.go(new_address(state.cwd))
        self.tab.toast(await self._close(state))

    async def _offer_to_discard(self, state: BestOf, thread: AppThread) -> None:
        choices = [Choice("Discard them", True, "with their work"), Choice("Keep them", False)]
        if await thread.dialogs.offer("Discard the attempts' worktrees?", choices, "keep them"):
            thread.show(notice(await self._close(state)))

    async def _close(self, state: BestOf) -> str:
        for attempt in state.attempts:
            await self.app.release(attempt)
        closed = await self.app.client.call(best_of.BestOfClose(state.id, self.cwd, discard=True))
        await self.app.listing.read_best_of(self.cwd)
        return wording.closed_text(state, closed)

    async def _catch_up(self) -> None:
        for attempt in self.state.attempts:
            if attempt.status != "inProgress":
                if attempt.name not in self._results:
                    await self._read_result(attempt)
            elif attempt.thread_id and attempt.thread_id not in self.app.threads:
                await self.app.open(attempt.thread_id)

    async def _read_result(self, attempt: Attempt) -> None:
        try:
            changes = await self.app.client.call(WorktreeRead(attempt.name, self.cwd))
        except TriodeError as error:
            self._results[attempt.name] = macros("best_of").problem(str(error))
            return
        files, room = [], _DIFF_BYTES
        for file in changes.files:
            files.append(file_html(file, most_bytes=max(room, 0)))
            room -= len(file.hunks)
        answer = markdown_html(attempt.answer or "")
        self.changes[attempt.name] = changes
        result = macros("best_of").result(attempt.error, answer, changes.conflicts, files)
        self._results[attempt.name] = result

    def _work(self, attempt: Attempt) -> Markup:
        if attempt.name in self._results:
            return Markup(self._results[attempt.name])
        if not (thread := self.app.threads.get(attempt.thread_id or "")):
            return Markup()
        transcript = thread.chat.transcript
        cells = self._cells.setdefault(attempt.name, CellList(self.tab, f"work-{attempt.name}"))
        # The task is in the heading, and what came before it is the same for all.
        task = next(reversed(transcript.prompts.values()), None)
        start = next((n + 1 for n, cell in enumerate(transcript.cells) if cell is task), 0)
        work = cells.render(transcript.cells[start:], thread.unasked_items, thread.chat.cwd)
        return Markup(macros("best_of").working(work, cards_html(self.tab, thread)))
