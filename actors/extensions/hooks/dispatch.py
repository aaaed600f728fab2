"""Runs the hooks of one event side by side, and reports on each."""

import time
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import trio
from msgspec.structs import replace

from triode.actors.config.secrets import Secrets
from triode.actors.extensions.base import ActiveTurn
from triode.actors.extensions.hooks.launch import Launcher
from triode.actors.extensions.hooks.loaded import LoadedHooks
from triode.actors.extensions.hooks.runner import HookCall, Runner
from triode.actors.system.clock import new_id
from triode.actors.system.files import resolved
from triode.actors.transcript_writer import Journal, now_ms
from triode.pipeline.errors import TriodeError
from triode.pipeline.hooks.folders import folders_of
from triode.pipeline.hooks.hook import Event, Hook, HookToolCall
from triode.pipeline.hooks.patch_files import calls_for, file_calls, rewrites_file
from triode.pipeline.hooks.verdict import HookVerdict, combined, failed, verdict_of
from triode.pipeline.protocol.extensions import HookCompleted, HookRun, HookStarted


class Dispatcher:
    """Runs the hooks that match an event. Cancelling `fire` kills those that it waits for."""

    def __init__(
        self,
        journal: Journal,
        secrets: Secrets,
        loaded: LoadedHooks,
        launcher: Launcher,
        runner: Runner,
    ) -> None:
        self._journal = journal
        self._secrets = secrets
        self._runner = runner
        self._loaded = loaded
        self._launcher = launcher
        self._context: list[str] = []

    async def fire(
        self,
        turn: ActiveTurn,
        event: Event,
        names: Iterable[str] | None = None,
        call: HookToolCall | None = None,
        **fields: Any,
    ) -> HookVerdict:
        """`names` is what matchers are compared with, and `fields` joins each hook's input."""
        if not (hooks := self._loaded.matching(event, names)):
            return HookVerdict()
        fields = _common_fields(turn, event, self._journal) | fields
        applied = event == "PostToolUse"
        per_file = file_calls(call, folders_of(turn.config, resolved), applied) if call else []
        verdicts: list[list[HookVerdict]] = [[] for _ in hooks]

        async def run(position: int, hook: Hook) -> None:
            calls = calls_for(hook, call, per_file) if call else [None]
            results = await self._run_for_each(turn, hook, position, calls, fields)
            if hook.handler.in_background:
                self._context += _contexts(results)
            else:
                verdicts[position] = results

        async with trio.open_nursery() as nursery:
            for position, hook in enumerate(hooks):
                if hook.handler.in_background:
                    self._launcher.in_background(partial(run, position, hook))
                else:
                    nursery.start_soon(run, position, hook)
        self._context += [text for results in verdicts for text in _contexts(results)]
        return combined([verdict for results in verdicts for verdict in results])

    def take_context(self) -> list[str]:
        """The context that hooks have given for the model since this was last called."""
        texts, self._context = self._context, []
        return list(filter(None, texts))

    async def _run_for_each(
        self,
        turn: ActiveTurn,
        hook: Hook,
        position: int,
        calls: Sequence[HookToolCall | None],
        fields: dict[str, Any],
    ) -> list[HookVerdict]:
        """One run follows another, since a formatter or a build may not be safe to run twice."""
        verdicts, allows_all = [], True
        for call in calls:
            if (matched := _condition_matches(hook, call, turn)) == {False}:
                allows_all = False
                continue
            about = {"tool_name": call.names[0], "tool_input": call.input} if call else {}
            verdict = await self._run_and_report(HookCall(turn, hook, fields | about), position)
            verdicts.append(verdict)
            allows_all &= verdict.decision == "allow" and matched == {True}
            if verdict.stop or (verdict.decision == "deny" and hook.event != "PostToolUse"):
                break
        # A hook for `git *`, or for one file, must not approve whatever else the call does.
        return [
            replace(each, decision=None) if each.decision == "allow" and not allows_all else each
            for each in verdicts
        ]

    async def _run_and_report(self, call: HookCall, position: int) -> HookVerdict:
        turn, hook = call.turn, call.hook
        journal, run = self._journal, _new_run(hook, position)
        verdict = HookVerdict(stop="It was interrupted.")
        await journal.record(HookStarted(journal.thread_id, turn.id, run))
        began = time.monotonic()
        try:
            verdict = await self._verdict(call)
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
        if refusal := self._loaded.refusal(hook := call.hook):
            return failed(hook, refusal)
        try:
            result = await self._runner.run(call)
        except TriodeError as error:
            return failed(hook, str(error))
        secrets = self._secrets
        if result.stdout or result.stderr:
            await secrets.prepare()
        redact = secrets.redactor.redact
        verdict = verdict_of(hook, result.status, result.stdout, result.stderr, redact)
        if call.event and rewrites_file(call.event, verdict.updated_input):
            return failed(hook, "a patch can be rewritten only through `command`.")
        return verdict


def _contexts(verdicts: list[HookVerdict]) -> list[str]:
    """A hook that ran for several files may have said the same each time."""
    return list(dict.fromkeys(verdict.context for verdict in verdicts))


def _condition_matches(hook: Hook, call: HookToolCall | None, turn: ActiveTurn) -> set[bool | None]:
    """Whether each part of the call matches the hook's `if`. None where that is not certain."""
    if not (call and hook.handler.condition):
        return {True}
    from triode.pipeline.hooks.condition import matches  # The shell parser is slow to load.

    # The turn's own settings, since a sub-agent's paths may start at its worktree.
    return matches(hook.handler.condition, call, folders_of(turn.config, resolved))


def _common_fields(turn: ActiveTurn, event: Event, journal: Journal) -> dict[str, Any]:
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
    if remote := turn.config.remote:
        about |= {"cwd": remote.cwd, "host": remote.host}
    if role:
        about |= {"agent_id": journal.thread_id, "agent_type": role}
    return about


def _new_run(hook: Hook, position: int) -> HookRun:
    return HookRun(
        id=new_id(),
        event_name=hook.event_name,
        source_path=hook.source,
        status_message=hook.handler.status_message,
        display_order=position,
        execution_mode="async" if hook.handler.in_background else "sync",
        scope="thread" if hook.event.startswith("Session") else "turn",
        started_at=now_ms(),
    )
