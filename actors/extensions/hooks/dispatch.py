"""Runs the hooks of one event side by side, and reports on each."""

import time
from collections.abc import Iterable
from functools import partial
from typing import Any

import trio
from msgspec.structs import replace

from triode.actors.config.secrets import Secrets
from triode.actors.extensions.base import ActiveTurn
from triode.actors.extensions.hooks.launch import Launcher
from triode.actors.extensions.hooks.roster import HookRoster
from triode.actors.extensions.hooks.runner import HookCall, Runner
from triode.actors.system.clock import new_id
from triode.actors.system.files import resolved
from triode.actors.transcript_writer import Journal, now_ms
from triode.pipeline.errors import TriodeError
from triode.pipeline.hooks.hook import Event, Hook, HookToolCall
from triode.pipeline.hooks.verdict import HookVerdict, combined, failed, verdict_of
from triode.pipeline.protocol.extensions import HookCompleted, HookRun, HookStarted


# MERGED actors/extensions/hooks/firing: Runs the hooks of one event side by side, and reports on each.
class Firing:
    def __init__(
        self,
        journal: Journal,
        secrets: Secrets,
        roster: HookRoster,
        launcher: Launcher,
        runner: Runner,
    ) -> None:
        self._journal = journal
        self._secrets = secrets
        self._runner = runner
        self._roster = roster
        self._launcher = launcher
        self._context: list[str] = []

    async def fire(
        self,
        turn: ActiveTurn,
        event: Event,
        names: Iterable[str] | None = None,
        call: HookToolCall | None = None,
        **facts: Any,
    ) -> HookVerdict:
        named = self._roster.matching(event, names)
        fits = {hook.key: _fit(hook, call, turn) for hook in named}
        if not (hooks := [hook for hook in named if fits[hook.key] != {False}]):
            return HookVerdict()
        told = _about(turn, event, self._journal) | facts
        verdicts = [HookVerdict()] * len(hooks)

        async def run(place: int) -> None:
            verdict = await self._reported(turn, hooks[place], place, told)
            # A hook for `git *` must not approve whatever else a call runs beside git.
            overreaches = verdict.decision == "allow" and fits[hooks[place].key] != {True}
            verdicts[place] = replace(verdict, decision=None) if overreaches else verdict

        async def run_aside(place: int) -> None:
            self._context.append((await self._reported(turn, hooks[place], place, told)).context)

        async with trio.open_nursery() as nursery:
            for place, hook in enumerate(hooks):
                if hook.handler.in_background:
                    self._launcher.in_background(partial(run_aside, place))
                else:
                    nursery.start_soon(run, place)
        self._context += [verdict.context for verdict in verdicts]
        return combined(verdicts)

    def take_context(self) -> list[str]:
        """What hooks have had for the model since the last call."""
        texts, self._context = self._context, []
        return list(filter(None, texts))

    async def _reported(
        self, turn: ActiveTurn, hook: Hook, place: int, told: dict[str, Any]
    ) -> HookVerdict:
        journal, run = self._journal, _run_of(hook, place)
        verdict = HookVerdict(stop="It was interrupted.")
        await journal.record(HookStarted(journal.thread_id, turn.id, run))
        began = time.monotonic()
        try:
            verdict = await self._verdict(HookCall(turn, hook, told))
        finally:
            took = round((time.monotonic() - began) * 1000)
            run = replace(run, completed_at=now_ms(), duration_ms=took)
            run = replace(run, status=verdict.status, entries=verdict.entries())
            await journal.record(HookCompleted(journal.thread_id, turn.id, run))
        # A failure that blocks a call is reported as the reason for that.
        blocks = hook.event == "PreToolUse" and verdict.reason and not hook.handler.in_background
        failure = None if blocks else verdict.failure
        await journal.root.warn(*filter(None, [failure, verdict.message]))
        return verdict

    async def _verdict(self, call: HookCall) -> HookVerdict:
        if objection := self._roster.objection(hook := call.hook):
            return failed(hook, objection)
        try:
            ended = await self._runner.run(call)
        except TriodeError as error:
            return failed(hook, str(error))
        secrets = self._secrets
        if ended.stdout or ended.stderr:
            await secrets.prepare()
        return verdict_of(hook, ended.status, ended.stdout, ended.stderr, secrets.redactor.redact)


def _fit(hook: Hook, call: HookToolCall | None, turn: ActiveTurn) -> set[bool | None]:
    """Whether each part of the call matches the hook's `if`. None where that is not certain."""
    if not (call and hook.handler.condition):
        return {True}
    from triode.pipeline.hooks.condition import matches  # The shell parser is slow to load.

    # The turn's own settings, since a sub-agent's paths may start at its worktree.
    return matches(hook.handler.condition, call, turn.config.settings, resolved)


def _about(turn: ActiveTurn, event: Event, journal: Journal) -> dict[str, Any]:
    settings, role = turn.config.settings, turn.config.role
    transcript = journal.root.path
    unasked = settings.config.approval_policy == "never"
    about = {
        "hook_event_name": event,
        "session_id": journal.root.thread_id,
        "turn_id": turn.id,
        "transcript_path": transcript and str(transcript),
        "cwd": str(settings.caller.cwd),
        "model": turn.config.target.model,
        "permission_mode": "bypassPermissions" if unasked else "default",
    }
    if role:
        about |= {"agent_id": journal.thread_id, "agent_type": role}
    return about


def _run_of(hook: Hook, place: int) -> HookRun:
    return HookRun(
        id=new_id(),
        event_name=hook.event_name,
        source_path=hook.source,
        status_message=hook.handler.status_message,
        display_order=place,
        execution_mode="async" if hook.handler.in_background else "sync",
        scope="thread" if hook.event.startswith("Session") else "turn",
        started_at=now_ms(),
    )
