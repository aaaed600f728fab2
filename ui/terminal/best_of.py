"""/best-of: follows the attempts at a task, and lets the user compare them and choose one."""

from dataclasses import dataclass
from functools import partial
from typing import Literal

import trio

from triode.actors.server.client import Client
from triode.pipeline.errors import TriodeError
from triode.pipeline.protocol import best_of, items
from triode.pipeline.protocol.best_of import Attempt, BestOf
from triode.pipeline.protocol.diffs import Diff
from triode.pipeline.protocol.requests import ThreadResume, ThreadUnsubscribe
from triode.pipeline.protocol.worktrees import WorktreeChanges, WorktreeRead
from triode.pipeline.text import spelled_line
from triode.ui.best_of import change_text, closed_text, result_text, spent_text
from triode.ui.chat.actions import Actions
from triode.ui.chat.commands.best_of import USAGE, parse_best_of, start_request
from triode.ui.chat.commands.worktrees import agrees_to_merge, listing
from triode.ui.chat.frontend import Composer
from triode.ui.chat.notes import BOLD, FAINT, PLAIN, Choice, Note, notice, warning
from triode.ui.chat.state import AnyChat, RunningAttempts
from triode.ui.terminal.connection import Listener
from triode.ui.terminal.device.keys import Key
from triode.ui.terminal.dialogs.setup import plain_preview
from triode.ui.terminal.dialogs.widgets import Menu
from triode.ui.terminal.diff_viewer import Comparison, DiffViewer
from triode.ui.terminal.status import TURN_MARKS
from triode.ui.terminal.view import TerminalView
from triode.ui.text import one_line
from triode.ui.worktrees import left_out_warning, merged_lines

_Wish = Attempt | Literal["compare", "discard"] | None


@dataclass(frozen=True)
class BestOfCommand:
    client: Client
    chat: AnyChat
    view: TerminalView
    composer: Composer
    listener: Listener
    actions: Actions

    async def run(self, argument: str) -> None:
        """With no task it returns to the latest attempts, also those from before a restart."""
        with self.listener.holding_events():
            found = await (self._start(argument) if argument else self._latest())
            if not found.ended:
                # Whoever starts the attempts gets their commands and questions without asking.
                ongoing = (each for each in found.attempts if each.status == "inProgress")
                watched = [each.thread_id for each in ongoing if each.thread_id]
                for thread_id in watched:
                    await self.client.call(ThreadResume(thread_id=thread_id, exclude_turns=True))
                running = self.chat.attempts = RunningAttempts(found)
                self.actions.start(partial(self._follow, running, watched))
                return
        self._show_ranking(found)
        await self._settle(found, await self.view.dialogs.ask(_menu(found)))

    async def _start(self, argument: str) -> BestOf:
        request = start_request(self.chat, *parse_best_of(argument))
        started = await self.client.call(request)
        self.view.show(_heading(started, items.UserMessage("", request.input).text))
        return started

    async def _latest(self) -> BestOf:
        if not (listed := (await self.client.call(best_of.BestOfList(self.chat.cwd))).data):
            raise TriodeError(f"There are no attempts to compare. {USAGE}")
        self.view.show(_heading(listed[-1], listed[-1].preview))
        return listed[-1]

    async def _follow(self, running: RunningAttempts, watched: list[str]) -> None:
        """It waits beside the queue of actions, so that other commands work meanwhile."""
        await running.ended.wait()
        ended, wish = running.best_of, None
        for thread_id in watched:  # Otherwise its worktree could not be removed.
            await self.client.call(ThreadUnsubscribe(thread_id))
        if ended.attempts:
            self._show_ranking(ended)
            self.view.alert("agent-turn-complete", "The attempts have ended")
            wish = await self.view.dialogs.ask_unprompted(_menu(ended))
        self.actions.enqueue(partial(self._settle, ended, wish))

    def _show_ranking(self, ended: BestOf) -> None:
        if lacking := left_out_warning(ended.attempts[0].worktree):
            self.view.show(warning(lacking))
        for number, each in enumerate(ended.attempts, 1):
            title = [(BOLD, f"{number}. {each.name}"), (FAINT, f"  {_facts(ended, each)}")]
            said = [[[(PLAIN, plain_preview(each.answer))]]] if each.answer else []
            self.view.show(Note(title, TURN_MARKS[each.status], said))

    async def _settle(self, ended: BestOf, wish: _Wish) -> None:
        """What was queued meanwhile goes to the chosen attempt, or else back to the composer."""
        before = self.chat.thread_id
        try:
            if ended.error:
                raise TriodeError(f"No attempt was started: {ended.error}")
            while not await self._carry_out(ended, wish):
                wish = await self.view.dialogs.ask(_menu(ended))
        finally:
            self.chat.attempts = None
            if self.chat.thread_id == before:
                self.composer.give_back(self.chat.queued)
                self.chat.queued = []

    async def _carry_out(self, ended: BestOf, wish: _Wish) -> bool:
        """False if the user has backed out, and is to be asked again."""
        match wish:
            case None:
                kept = "Nothing is merged. /best-of returns to these attempts."
                self.view.show(notice(kept if ended.attempts else "Stopped before any attempt."))
                return True
            case "discard":
                return await self._discard(ended, "Discard every attempt's work?", "Keep them")
            case "compare":
                chosen = await self._compare(ended)
                return bool(chosen and await self._merge(ended, chosen))
        return await self._merge(ended, wish)

    async def _compare(self, ended: BestOf) -> Attempt | None:
        viewer = _AttemptViewer(ended, [await self._read(each) for each in ended.attempts])
        self.view.open(viewer)
        await viewer.left.wait()
        return viewer.chosen

    async def _merge(self, ended: BestOf, attempt: Attempt) -> bool:
        """The conversation goes on in the attempt's thread, which knows how the work was done."""
        changes = await self._read(attempt)
        if not await agrees_to_merge(self.view, changes):
            return False
        request = best_of.BestOfMerge(
            ended.id, attempt.name, self.chat.cwd, bool(changes.conflicts)
        )
        merged = await self.client.call(request)
        resume, was_in = ThreadResume(thread_id=attempt.thread_id or ""), self.chat.cwd
        await self.listener.open_thread(resume, f"Going on from {attempt.name}", replay=False)
        if attempt.answer:
            self.view.show(items.AgentMessage("", attempt.answer))
        if merged.paths or merged.left:
            # /best-of also returns to attempts that were started in another checkout.
            place = "" if self.chat.cwd == was_in else f" into {spelled_line(self.chat.cwd)}"
            title = f"Merged{place}. /undo takes it back."
            self.view.show(listing(title, merged_lines(merged)))
        if not merged.left:
            await self._discard(
                ended, "Discard the attempts' worktrees?", "Keep them, for /best-of"
            )
        return True

    async def _discard(self, ended: BestOf, question: str, no: str) -> bool:
        choices = [
            Choice("Discard them, with the work that is not merged", True),
            Choice(no, False),
        ]
        if not await self.view.dialogs.choose(question, choices, escape="keep them"):
            return False
        self.view.show(notice("Removing the worktrees…"))
        self.view.redraw()
        closed = await self.client.call(best_of.BestOfClose(ended.id, self.chat.cwd, discard=True))
        self.view.show(notice(closed_text(ended, closed)))
        return True

    async def _read(self, attempt: Attempt) -> WorktreeChanges:
        return await self.client.call(WorktreeRead(attempt.name, self.chat.cwd))


class _AttemptViewer(DiffViewer):
    """Has a tab for each attempt. Enter closes it, and `chosen` is then the one that was shown."""

    hint = "tab or 1-9 attempt · enter merge it · ↑↓ scroll · ← → file · / search · q back"

    def __init__(self, ended: BestOf, changes: list[WorktreeChanges]) -> None:
        self.chosen: Attempt | None = None
        self.left = trio.Event()
        self._attempts = {str(number): each for number, each in enumerate(ended.attempts, 1)}
        tabs = {
            number: Comparison(partial(Diff, change.files), f"{each.name} · {_facts(ended, each)}")
            for (number, each), change in zip(self._attempts.items(), changes, strict=True)
        }
        super().__init__(tabs["1"], "1")
        self._scopes = tabs

    def press(self, key: Key) -> None:
        super().press(key)
        if self.closed:
            self.left.set()

    def press_own(self, key: Key) -> bool:
        if key in self._scopes:
            self._show(str(key))
        elif key == "enter" and self._attempts[self._scope].thread_id:
            self.chosen, self.closed = self._attempts[self._scope], True
        else:
            return super().press_own(key)
        return True


def _heading(started: BestOf, task: str) -> Note:
    check = started.check and f"until {one_line(started.check, 60)} passes"
    details = " · ".join(filter(None, [one_line(task, 200), check]))
    return Note([(BOLD, f"Best of {started.count}"), (FAINT, f"  {details}")])


def _facts(ended: BestOf, attempt: Attempt) -> str:
    facts = attempt.model, change_text(attempt), spent_text(attempt), result_text(ended, attempt)
    return " · ".join(filter(None, facts))


def _menu(ended: BestOf) -> Menu[_Wish]:
    """The attempts come first, so that each has the number of its rank."""
    ran = [each for each in ended.attempts if each.thread_id]
    choices: list[Choice[_Wish]] = [
        Choice(f"{'Merge' if each.files else 'Go on from'} {each.name}", each, change_text(each))
        for each in ran
    ]
    choices += [Choice("Compare their changes", "compare")] * any(each.files for each in ran)
    choices += [Choice("Decide later", None), Choice("Discard them all", "discard")]
    return Menu("Which attempt?", choices, selected=len(ran), escape="decide later")
