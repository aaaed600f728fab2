"""The workers that do a batch's runs: the pool of them, and the one in this process.

`dispatch.py` explains how they fit together.
"""

import errno
import os
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import AbstractAsyncContextManager, contextmanager
from typing import Any, Protocol

import trio
from msgspec import Struct
from msgspec.structs import replace

from triode.pipeline.batch.runs import Deferred, FinishedRun, Outcome, Run, RunResult, Spent
from triode.pipeline.errors import TriodeError, explained, mentions_internal_error
from triode.pipeline.json_text import valid_unicode
from triode.pipeline.protocol.commands import TIMED_OUT
from triode.pipeline.protocol.threads import LIMIT_REACHED
from triode.pipeline.redaction import Redactor
from triode.ui.api import Agent, Result, Thread, TurnFailed, events
from triode.ui.batch.environment import Environment, Phase, WorkingCopy

ReportSpending = Callable[[Spent], Awaitable[None]]
_DIFF_SECONDS = 300
_NO_SPACE = os.strerror(errno.ENOSPC)


class Worker(Protocol):
    """Something that can do runs, many at a time."""

    async def run(self, run: Run, report_spending: ReportSpending) -> RunResult: ...


class WorkerPool:
    """Gives each run to the worker that has the fewest, and waits if there is no worker."""

    def __init__(self) -> None:
        self._loads: dict[Worker, int] = {}
        self._waiting = trio.lowlevel.ParkingLot()

    @contextmanager
    def registered(self, worker: Worker) -> Iterator[None]:
        self._loads[worker] = 0
        self._waiting.unpark_all()
        try:
            yield
        finally:
            del self._loads[worker]

    async def run(self, run: Run, report_spending: ReportSpending) -> RunResult:
        while not self._loads:
            await self._waiting.park()
        worker = min(self._loads, key=self._loads.__getitem__)
        self._loads[worker] += 1
        try:
            return await worker.run(run, report_spending)
        finally:
            if worker in self._loads:
                self._loads[worker] -= 1


class LocalWorker(Struct, frozen=True, eq=False):
    """Does runs in this process, each as a thread of one shared agent."""

    agent: Agent
    open_environment: Callable[[Run], AbstractAsyncContextManager[Environment]]
    transcript_of: Callable[[str], bytes]
    redactor_for: Callable[[Run, WorkingCopy | None], Awaitable[Redactor]]
    hidden_from_model: tuple[str, ...]

    async def run(self, run: Run, report_spending: ReportSpending) -> RunResult:
        """Returns any failure as this run's result, so that it affects no other run."""
        return await _Attempt(self, run, report_spending).execute()


class _Attempt:
    """One try at a run: copy the repository, set up, run the turn, make the diff, and check.

    Cancellation interrupts the turn and removes the copy.
    """

    def __init__(self, worker: LocalWorker, run: Run, report_spending: ReportSpending) -> None:
        self._worker = worker
        self._run = run
        self._report_spending = report_spending
        self._spent = Spent()
        self._diff = b""
        self._log = ""
        self._outcome = Outcome(
            id=run.task.id,
            variant=run.variant,
            repeat=run.repeat,
            status="error",
            passed=False if run.task.check else None,
            folder=run.folder,
            task_digest=run.task.digest,
        )

    async def execute(self) -> RunResult:
        started = time.monotonic()
        try:
            async with self._worker.open_environment(self._run) as environment:
                self._update(commit=environment.copy.commit)
                if deferred := await self._run_in(environment):
                    return deferred
        except Exception as error:
            self._update(status="error", error=await self._describe(error))
        if _NO_SPACE in (self._outcome.error or ""):
            return Deferred("blocked", f"{_NO_SPACE}. Make room, or lower --jobs.")
        problems = (self._outcome.error or "", *self._outcome.warnings)
        fault = next(filter(mentions_internal_error, problems), None)
        if fault and not self._outcome.passed:
            self._update(status="error", error=fault, passed=None)  # The model is not to blame.
        self._update(seconds=round(time.monotonic() - started, 3))
        transcript = self._transcript()  # First, since it may add a warning.
        return FinishedRun(self._outcome, self._diff, transcript, self._log)

    async def _describe(self, error: Exception) -> str:
        """The error may quote a repository's address, with its password."""
        redactor = await self._worker.redactor_for(self._run, None)
        return redactor.redact(valid_unicode(str(explained(error))))

    def _transcript(self) -> bytes:
        try:
            thread_id = self._outcome.thread_id
            return self._worker.transcript_of(thread_id) if thread_id else b""
        except Exception as error:
            warning = valid_unicode(f"The transcript is missing: {explained(error)}")
            self._update(warnings=(*self._outcome.warnings, warning))
            return b""

    async def _run_in(self, environment: Environment) -> Deferred | None:
        task, copy = self._run.task, environment.copy
        if task.setup:
            await self._set_up(task.setup, environment)
        try:
            hidden = {"sandbox.deny_read": list(self._worker.hidden_from_model)}
            config = environment.settings() | hidden
            thread = await self._worker.agent.start(
                cwd=copy.cwd, config=config, on_event=self._on_event
            )
        except TriodeError as error:
            return _blocked_by(error)
        async with thread:
            if deferred := await self._run_turn(thread):
                return deferred
        # Here the thread's background jobs have ended, and the check has not yet written any files.
        await self._make_diff(copy)
        if task.check:
            self._update(passed=await self._shell("check", task.check, environment) == 0)
        return None

    async def _set_up(self, script: str, environment: Environment) -> None:
        if code := await self._shell("setup", script, environment):
            raise TriodeError(f"setup ended with {_describe_exit(code)}; see commands.log")
        await environment.copy.changes.set_baseline()

    async def _run_turn(self, thread: Thread) -> Deferred | None:
        task = self._run.task
        schema: Any = task.output_schema
        try:
            result = await thread.run(task.prompt, output=schema)
            self._update(status="completed")
        except TurnFailed as failed:
            result = failed.result
            kind = result.error and result.error.codex_error_info
            if deferred := _deferral_for(kind, str(failed)):
                return deferred
            self._update(status="limit" if kind == LIMIT_REACHED else "failed", error=str(failed))
        except TriodeError as error:
            return _blocked_by(error)
        self._update(model=thread.settings.model, **_result_fields(result))
        return None

    async def _make_diff(self, copy: WorkingCopy) -> None:
        with trio.move_on_after(_DIFF_SECONDS) as limit:
            self._diff, left_out = await copy.changes.diff()
        if limit.cancelled_caught:
            raise TriodeError(f"making the diff took more than {_DIFF_SECONDS} s")
        if left_out:
            why = "too large for the diff, or unreadable"
            warning = f"{len(left_out)} file(s) are {why}, such as {left_out[-1]}."
            self._update(warnings=(*self._outcome.warnings, warning))

    async def _shell(self, phase: Phase, script: str, environment: Environment) -> int:
        ended = await environment.run(phase, script)
        if ended.exit_code and environment.copy.is_out_of_space():
            raise TriodeError(_NO_SPACE)
        redactor = await self._worker.redactor_for(self._run, environment.copy)
        shown = redactor.redact(f"$ {script}\n{ended.stdout}{ended.stderr}")
        self._log += f"{shown}\n[{phase}: {_describe_exit(ended.exit_code)}]\n"
        return ended.exit_code

    async def _on_event(self, event: events.Event) -> None:
        if isinstance(event, events.TokenUsageUpdated):
            usage, before = event.token_usage, self._spent
            self._spent = now = Spent(usage.total.total_tokens, usage.cost or 0)
            await self._report_spending(Spent(now.tokens - before.tokens, now.cost - before.cost))

    def _update(self, **fields: Any) -> None:
        self._outcome = replace(self._outcome, **fields)


def _blocked_by(error: TriodeError) -> Deferred:
    """Defers the run for a fault that the user must fix. An internal error fails only this run."""
    if mentions_internal_error(str(error)):
        raise error
    return Deferred("blocked", str(error))


def _deferral_for(kind: object, reason: str) -> Deferred | None:
    """Defers the run if its turn failed because of the provider, and not of the model."""
    match kind:
        case "rateLimitExceeded":
            return Deferred("throttled", reason)
        case "unauthorized" | "usageLimitExceeded":
            return Deferred("blocked", reason)
        case "internalServerError" | {"responseStreamDisconnected": _}:
            return Deferred("lost", reason)
    return None


def _describe_exit(code: int) -> str:
    return f"exit code {code}" + (", out of time" if code == TIMED_OUT else "")


def _result_fields(result: Result[Any]) -> dict[str, Any]:
    return {
        "thread_id": result.thread_id,
        "answer": result.answer,
        "warnings": result.warnings,
        "steps": result.steps,
        "tokens": result.tokens.total_tokens,
        "input_tokens": result.tokens.input_tokens,
        "cached_input_tokens": result.tokens.cached_input_tokens,
        "output_tokens": result.tokens.output_tokens,
        "cost": result.cost,
    }
