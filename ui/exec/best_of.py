"""`--best-of`: reports on the attempts while the server runs them, and merges the best."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import trio

from triode.actors.server.client import Client, Event, Question
from triode.pipeline.errors import TriodeError
from triode.pipeline.protocol import best_of, items, notifications, requests
from triode.pipeline.protocol.base import Notification
from triode.pipeline.protocol.best_of import Attempt, BestOf
from triode.pipeline.protocol.diffs import ChangedFile
from triode.pipeline.protocol.threads import Turn
from triode.pipeline.protocol.worktrees import WorktreeChanges, WorktreeRead
from triode.pipeline.text import spelled_line
from triode.ui.best_of import activity, attempt_of, change_text, result_text
from triode.ui.wording import table_lines
from triode.ui.worktrees import conflict_lines, diff_text, left_out_warning, merged_lines, receiving

_QUESTION = "Type a number to merge that one, d and a number to see its diff, or Enter for none."


class Report(Protocol):
    def __call__(self, text: str, event: dict[str, Any] | None = None) -> None: ...


class Attempts:
    """The attempts at one task. They end with the client, so whatever ends it stops them all."""

    def __init__(self, client: Client, report: Report, refuse: Callable[[Question], None]) -> None:
        self._client = client
        self._report = report
        self._refuse = refuse
        self.merged: tuple[ChangedFile, ...] = ()
        # By attempt: its turn, and the last event of each kind that tells how that ended.
        self._turns: dict[str, Turn] = {}
        self._endings: dict[str, dict[type, Notification]] = defaultdict(dict)

    async def run(self, turn: requests.TurnStart, models: Sequence[str | None]) -> BestOf:
        """Every attempt gets that turn, whatever thread it names. None is the usual model."""
        named = tuple(filter(None, models))
        start = best_of.BestOfStart(
            input=turn.input,
            count=1 if named else len(models),
            models=named,
            goal=turn.goal,
            output_schema=turn.output_schema,
        )
        now = await self._client.call(start)
        while not now.ended:
            for event in await self._client.receive():
                if isinstance(event, best_of.BestOfUpdated) and event.best_of.id == now.id:
                    self._report_news(now, now := event.best_of)
                elif isinstance(event, Question):
                    self._refuse(event)
                elif attempt := attempt_of(now, event):
                    self._take(attempt, event)
        if not now.attempts:
            raise TriodeError(now.error or "the attempts were interrupted")
        self._report_ranking(now)
        return now

    async def settle(
        self, ended: BestOf, answers: trio.abc.ReceiveStream | None, merges: bool
    ) -> tuple[requests.ThreadOpened, Turn, list[Notification]]:
        """Returns the attempt that was merged, or else the best. The user chooses by `answers`."""
        ran = [each for each in ended.attempts if each.name in self._turns]
        async with receiving(self._client, lambda _: None):
            try:
                if not ran:
                    raise TriodeError(ended.attempts[0].error or "no attempt could start")
                chosen = ran[0] if merges and ran[0].status == "completed" else None
                if answers:
                    chosen = await self._choose(ended, answers)
                if chosen:
                    await self._merge(ended, chosen)
                shown = chosen or ran[0]
                resume = requests.ThreadResume(thread_id=shown.thread_id or "", exclude_turns=True)
                opened = await self._client.call(resume)
            finally:
                await self._close(ended)
        return opened, self._turns[shown.name], [*self._endings[shown.name].values()]

    def _take(self, attempt: Attempt, event: Event) -> None:
        match event:
            case notifications.TurnCompleted():
                self._turns[attempt.name] = event.turn
            case (
                notifications.TurnStarted()
                | notifications.TokenUsageUpdated()
                | notifications.ItemCompleted(item=items.AgentMessage())
            ):
                self._endings[attempt.name][type(event)] = event
            case notifications.ThreadWarning():
                self._report(f"[{attempt.name}] warning: {event.message}")
        if line := activity(attempt, event):
            self._report(f"[{attempt.name}] {line}")

    def _report_news(self, before: BestOf, now: BestOf) -> None:
        known = {each.name: each.status for each in before.attempts}
        for each in now.attempts:
            if each.name not in known:
                self._report(f"[{each.name}] works in {each.worktree.cwd}")
                self._report("" if known else left_out_warning(each.worktree) or "")
            elif each.status != known[each.name]:
                self._report(f"[{each.name}] {result_text(now, each)}")

    def _report_ranking(self, ended: BestOf) -> None:
        rows, described = [], []
        for number, each in enumerate(ended.attempts, 1):
            cost = f"{each.tokens:,} tokens" if each.cost is None else f"${each.cost:,.4f}"
            result = result_text(ended, each)
            rows.append([str(number), each.name, each.model or "", change_text(each), cost, result])
            described.append(
                {
                    "worktree": each.name,
                    "thread_id": each.thread_id,
                    "model": each.model,
                    "succeeded": each.status == "completed",
                    "changed_tests": each.changed_tests,
                    "lines": each.added + each.removed,
                    "tokens": each.tokens,
                    "cost": each.cost,
                }
            )
        table = table_lines(["", "WORKTREE", "MODEL", "CHANGE", "COST", "RESULT"], rows)
        self._report("\n".join(table), {"type": "best_of.ranked", "attempts": described})

    async def _choose(self, ended: BestOf, answers: trio.abc.ReceiveStream) -> Attempt | None:
        numbered = {str(n): a for n, a in enumerate(ended.attempts, 1) if a.name in self._turns}
        while True:
            self._report(_QUESTION)
            typed = (await answers.receive_some()).decode(errors="replace").strip().lower()
            if not typed or typed in numbered:
                return numbered.get(typed)
            if typed.startswith("d") and (shown := numbered.get(typed[1:].strip())):
                self._report(diff_text(await self._read(shown)) or "It changed nothing.")

    async def _merge(self, ended: BestOf, attempt: Attempt) -> None:
        name = attempt.name
        if conflicts := conflict_lines(changes := await self._read(attempt)):
            self._report("\n".join(conflicts))
            raise TriodeError(
                f"{name} conflicts with what you have changed meanwhile, so nothing was merged. "
                f"To merge it anyway: triode worktree merge --with-conflicts {name}"
            )
        merged = await self._client.call(best_of.BestOfMerge(ended.id, name))
        self.merged = changes.files
        if attempt.files:
            lines = [*merged_lines(merged), f"Merged {name}. `triode undo` takes it back."]
            event = {"type": "worktree.merged", "name": name, "paths": merged.paths}
            self._report("\n".join(lines), event)
        if merged.left:
            raise TriodeError(f"Some files were left: {spelled_line(', '.join(merged.left))}")

    async def _read(self, attempt: Attempt) -> WorktreeChanges:
        return await self._client.call(WorktreeRead(attempt.name))

    async def _close(self, ended: BestOf) -> None:
        if kept := (await self._client.call(best_of.BestOfClose(ended.id))).kept:
            self._report(
                "To compare or take one: triode worktree diff NAME, triode worktree merge NAME\n"
                f"To discard them: triode worktree remove --force {' '.join(kept)}"
            )
