"""Turns that begin with no message. Each has a task in place of the model's steps."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

from triode.actors.control.scheduler import Scheduler, acknowledge
from triode.actors.subagents.manager import SubAgents
from triode.actors.system.channels import Reply
from triode.actors.system.clock import new_id
from triode.actors.turn.inbox import PendingInput
from triode.actors.turn.resources import SessionResources
from triode.actors.turn.turn import Turn
from triode.pipeline.config.environments import only_local
from triode.pipeline.errors import TriodeError, explained
from triode.pipeline.goals import check_terms
from triode.pipeline.prompt import notes
from triode.pipeline.protocol import goals, requests
from triode.pipeline.protocol.base import Empty
from triode.pipeline.protocol.diffs import FileRevert
from triode.pipeline.protocol.extensions import ReviewStart, ReviewStarted
from triode.pipeline.protocol.items import TextInput, UserMessage
from triode.pipeline.protocol.worktrees import WorktreeMerge
from triode.pipeline.transcript.reader import turn_of


class Tasks:
    def __init__(
        self, session: SessionResources, subagents: SubAgents, scheduler: Scheduler
    ) -> None:
        self._session = session
        self._subagents = subagents
        self._scheduler = scheduler

    async def check(self, script: str, reply: Reply[Any]) -> None:
        results: list[goals.CheckResult | TriodeError] = [TriodeError("the check was interrupted")]

        async def check(_: Turn) -> None:
            try:
                results.append(await turn.run_check(script))
            except TriodeError as error:
                results.append(error)

        check_terms(None, script, None)
        await self._scheduler.require_idle()
        await self._scheduler.start(turn := await self._scheduler.new_turn(), check)
        self._scheduler.answer_later(reply, partial(_last_outcome, turn, results))

    async def shell_command(self, request: requests.ThreadShellCommand, reply: Reply[Any]) -> None:
        """Runs the user's `!` command in the running turn, or in one that asks no model."""
        script = request.command
        seconds = math.inf if request.timeout_ms is None else max(request.timeout_ms, 0) / 1000

        async def start(turn: Turn) -> None:
            def tell_model(output: str) -> None:
                turn.inbox.fulfil(PendingInput(notes.user_command(script, output)))

            turn.inbox.expect()
            run = turn.shell.run_for_user
            turn.nursery.start_soon(run, turn.call_context(), script, seconds, tell_model)

        if turn := await self._scheduler.running():
            reply.send(Empty())
            await start(turn)
        else:
            await self._scheduler.start(
                await self._scheduler.new_turn(), start, acknowledge(reply, Empty())
            )

    async def compact(self, focus: str | None, reply: Reply[Any]) -> None:
        async def compact(_: Turn) -> None:
            await self._session.context_window.compact_now(focus)

        await self._scheduler.require_idle()
        await self._scheduler.start(
            await self._scheduler.new_turn(), compact, acknowledge(reply, Empty())
        )

    async def review(self, request: ReviewStart, reply: Reply[Any]) -> None:
        async def review(turn: Turn) -> None:
            await self._subagents.review(turn, request.target, self._session.context_window.size)

        await self._scheduler.require_idle()
        turn = await self._local_turn("A review")
        started = ReviewStarted(turn_of(turn.began), self._session.journal.thread_id)
        await self._scheduler.start(turn, review, acknowledge(reply, started))

    async def revert_file(self, request: FileRevert, reply: Reply[Any]) -> None:
        """It is planned before its turn starts, so that a refusal leaves no failed turn."""
        from triode.actors.undo.reverting import carry_out, plan_revert

        outcomes: list[Empty | TriodeError] = [TriodeError("The revert was interrupted.")]

        async def revert(_: Turn) -> None:
            what = f"the hunk {request.hunk} of " * bool(request.hunk) + request.file.path
            if moved_from := plan.keys() - {request.file.path}:
                what = f"the move of {moved_from.pop()} to {what}"
            label = UserMessage(new_id(), (TextInput(f"Revert {what}"),), is_label=True)
            await turn.journal.emit_item(label)
            try:
                journal = turn.root.recorder.for_own_writes()
                assert journal
                carry_out(list(plan.values()), journal, turn.settings.caller.umask)
            except Exception as error:
                outcomes.append(explained(error))
                raise
            outcomes.append(Empty())
            await turn.journal.add_history(notes.change_reverted(what))

        await self._scheduler.require_idle()
        turn = await self._local_turn("Reverting a file")
        if not (turn.settings.config.undo.enabled and turn.journal.path):
            raise TriodeError("Undo is off in this thread, so what you revert could not come back.")
        plan = await plan_revert(request, turn.settings)
        await self._scheduler.start(turn, revert)
        self._scheduler.answer_later(reply, partial(_last_outcome, turn, outcomes))

    async def merge(self, request: WorktreeMerge, reply: Reply[Any]) -> None:
        from triode.actors.turn.merging import MergeTurn

        await self._scheduler.require_idle()
        turn, merge = await self._local_turn("Merging a worktree"), MergeTurn(request)
        await self._scheduler.start(turn, merge.run)
        self._scheduler.answer_later(reply, partial(merge.result, turn))

    async def _local_turn(self, what: str) -> Turn:
        if (turn := await self._scheduler.new_turn()).config.remote:
            raise only_local(what, turn.settings.config.environment)
        return turn


async def _last_outcome(turn: Turn, outcomes: Sequence[object]) -> object:
    """What the turn's task has come to, once the turn has ended."""
    await turn.ended.wait()
    if isinstance(outcome := outcomes[-1], TriodeError):
        raise outcome
    return outcome
