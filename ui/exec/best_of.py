"""`--best-of`: runs one task in several worktrees at once, and ranks what comes of it.

Each attempt is an ordinary thread of one client, so whatever ends the client stops them all.
"""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Protocol

import trio
from msgspec.structs import replace

from triode.actors.server.client import Client, Event, Question
from triode.pipeline.errors import TriodeError
from triode.pipeline.protocol import items, notifications, requests, worktrees
from triode.pipeline.protocol.base import Notification
from triode.pipeline.protocol.goals import GoalUpdated
from triode.pipeline.protocol.threads import TokenUsage, Turn
from triode.pipeline.text import spelled_line
from triode.ui.text import one_line
from triode.ui.wording import command_text, table_lines
from triode.ui.worktrees import (
    conflict_lines,
    diff_text,
    left_out_warning,
    merged_lines,
    receiving,
    size_text,
)

_SHOWN_LINE = 120
_QUESTION = "Type a number to merge that one, d and a number to see its diff, or Enter for none."


class Report(Protocol):
    def __call__(self, text: str, event: dict[str, Any] | None = None) -> None: ...


@dataclass
class Attempt:
    """One try at the task, from its worktree to its result."""

    worktree: worktrees.Worktree
    opened: requests.ThreadOpened | None = None
    turn: Turn | None = None
    error: TriodeError | None = None  # Why it could not start.
    usage: TokenUsage | None = None
    changed_tests: list[str] = field(default_factory=list)  # Those that were there before.
    changes: worktrees.WorktreeChanges = field(default=worktrees.WorktreeChanges((), (), 0, 0))
    # The last event of each kind that tells how it ended.
    ending: dict[type, Notification] = field(default_factory=dict)
    ended: trio.Event = field(default_factory=trio.Event)

    @property
    def name(self) -> str:
        return self.worktree.name

    @property
    def succeeded(self) -> bool:
        """With a check, a turn completes only if that passed."""
        return bool(self.turn and self.turn.status == "completed")

    @property
    def cost(self) -> float | None:
        return self.usage.cost if self.usage else None

    @property
    def tokens(self) -> int:
        return self.usage.total.total_tokens if self.usage else 0

    def rank(self) -> tuple[float, ...]:
        """The least is best. Doing nothing, or deleting a test, must not win for being small."""
        changes = self.changes
        flaws = (not self.succeeded, not self.turn, bool(self.changed_tests), not changes.files)
        cost = math.inf if self.cost is None else self.cost
        return *flaws, changes.added + changes.removed, cost, self.tokens

    def result(self, has_check: bool) -> str:
        if self.succeeded:
            tests = f", but changed {', '.join(self.changed_tests)}" * bool(self.changed_tests)
            return f"passed{tests}" if has_check else "completed"
        error = self.turn.error.message if self.turn and self.turn.error else self.error
        return one_line(f"failed: {error}" if error else "interrupted", _SHOWN_LINE)


class BestOf:
    """The attempts at one task."""

    def __init__(
        self,
        client: Client,
        start: requests.TurnStart,
        report: Report,
        refuse: Callable[[Question], None],
    ) -> None:
        """`start` begins each attempt's turn, whatever thread it names."""
        self._client = client
        self._start = start
        self._report = report
        self._refuse = refuse
        self._attempts: list[Attempt] = []
        self._by_thread: dict[str, Attempt] = {}

    async def run(
        self, models: Sequence[str | None], answers: trio.abc.ReceiveStream | None, merges: bool
    ) -> Attempt:
        """Returns the attempt that was merged, or else the best. The user chooses by `answers`."""
        async with receiving(self._client, self._take):
            hint = " ".join(p.text for p in self._start.input if isinstance(p, items.TextInput))
            # All are copied before any starts, so that a copy which fails costs no tokens.
            for _ in models:
                made = await self._client.call(worktrees.WorktreeCreate(hint=hint))
                self._attempts.append(Attempt(made))
                self._report(f"[{made.name}] works in {made.cwd}")
            self._report(left_out_warning(made) or "")
            async with trio.open_nursery() as nursery:
                for attempt, model in zip(self._attempts, models, strict=True):
                    nursery.start_soon(self._try, attempt, model)
            self._attempts.sort(key=Attempt.rank)
            self._report_ranking()
            best = self._attempts[0]
            chosen = best if merges and best.succeeded else None
            if answers:
                chosen = await self._choose(answers)
            try:
                if chosen and chosen.changes.files:
                    await self._merge(chosen)
            finally:
                await self._tidy(chosen or best)
        if not best.turn:
            raise best.error or TriodeError("no attempt could start")
        return chosen or best

    async def _try(self, attempt: Attempt, model: str | None) -> None:
        call = self._client.call
        try:
            attempt.opened = await call(requests.ThreadStart(cwd=attempt.worktree.cwd, model=model))
            self._by_thread[attempt.opened.thread.id] = attempt
            await call(replace(self._start, thread_id=attempt.opened.thread.id))
            await attempt.ended.wait()
            attempt.changes = await call(worktrees.WorktreeRead(attempt.name))
        except TriodeError as error:
            attempt.turn, attempt.error = None, error
        self._report(f"[{attempt.name}] {attempt.result(bool(self._start.goal))}")

    def _take(self, event: Event) -> None:
        if isinstance(event, Question):
            return self._refuse(event)
        attempt = self._by_thread.get(getattr(event, "thread_id", ""))
        if not attempt or attempt.ended.is_set():
            return None
        line = ""
        match event:
            case notifications.TurnCompleted():
                attempt.turn = event.turn
                attempt.ended.set()
            case notifications.ThreadClosed():
                attempt.error = TriodeError("the thread was closed before its turn ended")
                attempt.ended.set()
            case notifications.TokenUsageUpdated():
                attempt.usage, attempt.ending[type(event)] = event.token_usage, event
            case GoalUpdated(goal=goal):
                attempt.changed_tests = [
                    p for p, how in goal.changed_tests.items() if how != "added"
                ]
            case (
                notifications.TurnStarted() | notifications.ItemCompleted(item=items.AgentMessage())
            ):
                attempt.ending[type(event)] = event
            case notifications.ItemStarted(item=items.CommandExecution() as command):
                line = command_text(command, attempt.worktree.cwd)
            case notifications.ItemCompleted(item=items.FileChange(status="completed") as patch):
                paths = (
                    c.final_path.removeprefix(f"{attempt.worktree.cwd}/") for c in patch.changes
                )
                line = f"edited {', '.join(paths)}"
            case notifications.ThreadWarning():
                self._report(f"[{attempt.name}] warning: {event.message}")
        return self._report(line and f"[{attempt.name}] {one_line(line, _SHOWN_LINE)}")

    def _report_ranking(self) -> None:
        rows, described = [], []
        for number, each in enumerate(self._attempts, 1):
            model, result = each.opened and each.opened.model, each.result(bool(self._start.goal))
            cost = f"{each.tokens:,} tokens" if each.cost is None else f"${each.cost:,.4f}"
            rows.append(
                [str(number), each.name, model or "", size_text(each.changes), cost, result]
            )
            described.append(
                {
                    "worktree": each.name,
                    "thread_id": each.opened and each.opened.thread.id,
                    "model": model,
                    "succeeded": each.succeeded,
                    "changed_tests": each.changed_tests,
                    "lines": each.changes.added + each.changes.removed,
                    "tokens": each.tokens,
                    "cost": each.cost,
                }
            )
        table = table_lines(["", "WORKTREE", "MODEL", "CHANGE", "COST", "RESULT"], rows)
        self._report("\n".join(table), {"type": "best_of.ranked", "attempts": described})

    async def _choose(self, answers: trio.abc.ReceiveStream) -> Attempt | None:
        numbered = {str(n): each for n, each in enumerate(self._attempts, 1) if each.turn}
        while numbered:
            self._report(_QUESTION)
            if not (
                typed := (await answers.receive_some()).decode(errors="replace").strip().lower()
            ):
                break
            if typed in numbered:
                return numbered[typed]
            if typed.startswith("d") and (shown := numbered.get(typed[1:].strip())):
                self._report(diff_text(shown.changes) or "It changed nothing.")
        return None

    async def _merge(self, attempt: Attempt) -> None:
        """Its thread comes along, so that `undo` and `resume --last` find it in this folder."""
        assert attempt.opened
        call, thread_id, name = self._client.call, attempt.opened.thread.id, attempt.name
        if conflicts := conflict_lines(await call(worktrees.WorktreeRead(name))):
            self._report("\n".join(conflicts))
            raise TriodeError(
                f"{name} conflicts with what you have changed meanwhile, so nothing was merged. "
                f"To merge it anyway: triode worktree merge --with-conflicts {name}"
            )
        await call(requests.ThreadSettingsUpdate(thread_id, cwd=attempt.worktree.source_cwd))
        attempt.opened = replace(attempt.opened, cwd=attempt.worktree.source_cwd)
        merged = await call(worktrees.WorktreeMerge(thread_id, name))
        lines = [*merged_lines(merged), f"Merged {name}. `triode undo` takes it back."]
        self._report(
            "\n".join(lines), {"type": "worktree.merged", "name": name, "paths": merged.paths}
        )
        if merged.left:
            raise TriodeError(f"Some files were left: {spelled_line(', '.join(merged.left))}")

    async def _tidy(self, winner: Attempt) -> None:
        """Removes the worktrees in which nothing was done, and names the others."""
        kept = [each.name for each in self._attempts]
        for each in self._attempts:
            if not (each.changes.files or (each is winner and each.turn)):
                with suppress(TriodeError):
                    if each.opened:
                        await self._client.call(requests.ThreadUnsubscribe(each.opened.thread.id))
                    await self._client.call(worktrees.WorktreeRemove(each.name))
                    kept.remove(each.name)
        if kept:
            self._report(
                "To compare or take one: triode worktree diff NAME, triode worktree merge NAME\n"
                f"To discard them: triode worktree remove --force {' '.join(kept)}"
            )
