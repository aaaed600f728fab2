"""Carries out runs in this process: copy, set up, take a turn, diff, check."""

import errno
import os
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import AbstractAsyncContextManager, contextmanager
from pathlib import Path
from typing import Any, Protocol

import trio
from msgspec import Struct
from msgspec.structs import replace

from triode.pipeline.batch.runs import Deferred, Ending, FinishedRun, Outcome, Run, Source, Spent
from triode.pipeline.errors import TriodeError, explained, mentions_internal_error
from triode.pipeline.json_text import valid_unicode
from triode.pipeline.protocol.commands import TIMED_OUT, CommandExec
from triode.pipeline.protocol.threads import LIMIT_REACHED
from triode.ui.api import Agent, Result, Thread, TurnFailed, events

# MERGED ui/batch/workshop: Carries out runs in this process: copy, set up, take a turn, diff, check.
Spend = Callable[[Spent], Awaitable[None]]
_LOG_BYTES = 2**16
_DIFF_SECONDS = 300
_NO_SPACE = os.strerror(errno.ENOSPC)


class WorkingCopy(Protocol):
    root: Path
    cwd: Path
    commit: str | None

    async def mark(self) -> None: ...
    async def diff(self) -> tuple[bytes, list[str]]: ...
    def is_out_of_space(self) -> bool: ...


class LocalWorker(Struct, frozen=True, eq=False):
    agent: Agent
    open_copy: Callable[[Source], AbstractAsyncContextManager[WorkingCopy]]
    transcript_of: Callable[[str], bytes]
    settings_for: Callable[[Run, WorkingCopy], dict[str, Any]]  # They always hold `max_time`.
    setup_has_network: bool
    hidden_from_model: tuple[str, ...]

    async def run(self, run: Run, spend: Spend) -> Ending:
        """Whatever goes wrong is this run's ending, and touches no other."""
        return await _Attempt(self, run, spend).carry_out()


class _Attempt:
    def __init__(self, shop: LocalWorker, run: Run, spend: Spend) -> None:
        self._shop = shop
        self._run = run
        self._spend = spend
        self._settings: dict[str, Any] = {}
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

    async def carry_out(self) -> Ending:
        began = time.monotonic()
        try:
            async with self._shop.open_copy(self._run.source) as copy:
                self._note(commit=copy.commit)
                if put_off := await self._work_in(copy):
                    return put_off
        except Exception as error:
            self._note(status="error", error=valid_unicode(str(explained(error))))
        if _NO_SPACE in (self._outcome.error or ""):
            return Deferred("blocked", f"{_NO_SPACE}. Make room, or lower --jobs.")
        told = (self._outcome.error or "", *self._outcome.warnings)
        fault = next(filter(mentions_internal_error, told), None)
        if fault and not self._outcome.passed:
            self._note(status="error", error=fault, passed=None)  # It says nothing of the model.
        self._note(seconds=round(time.monotonic() - began, 3))
        transcript = self._transcript()  # First, since it may add a warning.
        return FinishedRun(self._outcome, self._diff, transcript, self._log)

    def _transcript(self) -> bytes:
        try:
            thread_id = self._outcome.thread_id
            return self._shop.transcript_of(thread_id) if thread_id else b""
        except Exception as error:
            warning = valid_unicode(f"The transcript is missing: {explained(error)}")
            self._note(warnings=(*self._outcome.warnings, warning))
            return b""

    async def _work_in(self, copy: WorkingCopy) -> Deferred | None:
        task = self._run.task
        try:  # First, so that a missing key or profile costs no set-up.
            self._settings = self._shop.settings_for(self._run, copy)
            config = self._settings | {"sandbox.deny_read": list(self._shop.hidden_from_model)}
            thread = await self._shop.agent.start(cwd=copy.cwd, config=config, on_event=self._count)
        except TriodeError as error:
            return _blocked_by(error)
        async with thread:
            if task.setup:
                await self._set_up(task.setup, copy)
            if put_off := await self._take_turn(thread):
                return put_off
        # The thread's background jobs are dead by now, and the check has yet to leave its traces.
        await self._take_diff(copy)
        if task.check:
            self._note(passed=await self._shell("check", task.check, copy) == 0)
        return None

    async def _set_up(self, script: str, copy: WorkingCopy) -> None:
        if code := await self._shell("setup", script, copy):
            raise TriodeError(f"setup ended with {_described(code)}; see commands.log")
        await copy.mark()

    async def _take_turn(self, thread: Thread) -> Deferred | None:
        task = self._run.task
        schema: Any = task.output_schema
        try:
            result = await thread.run(task.prompt, output=schema)
            self._note(status="completed")
        except TurnFailed as failed:
            result = failed.result
            kind = result.error and result.error.codex_error_info
            if put_off := _no_fault_of_the_model(kind, str(failed)):
                return put_off
            self._note(status="limit" if kind == LIMIT_REACHED else "failed", error=str(failed))
        except TriodeError as error:
            return _blocked_by(error)
        self._note(model=thread.settings.model, **_figures(result))
        return None

    async def _take_diff(self, copy: WorkingCopy) -> None:
        with trio.move_on_after(_DIFF_SECONDS) as limit:
            self._diff, left_out = await copy.diff()
        if limit.cancelled_caught:
            raise TriodeError(f"making the diff took more than {_DIFF_SECONDS} s")
        if left_out:
            why = "too large for the diff, or unreadable"
            warning = f"{len(left_out)} file(s) are {why}, such as {left_out[-1]}."
            self._note(warnings=(*self._outcome.warnings, warning))

    async def _shell(self, name: str, script: str, copy: WorkingCopy) -> int:
        granted = name == "setup" and self._shop.setup_has_network
        network = {"sandbox_workspace_write.network_access": True} if granted else {}
        ended = await self._shop.agent.client.call(
            CommandExec(
                ("bash", "-c", f"exec 2>&1; {script}"),
                cwd=str(copy.cwd),
                config=self._settings | network,
                granted_paths=(str(copy.root / ".git"),),  # The diff does not rely on it.
                timeout_ms=round(self._settings["max_time"] * 1000),
                output_bytes_cap=_LOG_BYTES,
            )
        )
        if ended.exit_code and copy.is_out_of_space():
            raise TriodeError(_NO_SPACE)
        output = ended.stdout + ended.stderr
        self._log += f"$ {script}\n{output}\n[{name}: {_described(ended.exit_code)}]\n"
        return ended.exit_code

    async def _count(self, event: events.Event) -> None:
        if isinstance(event, events.TokenUsageUpdated):
            usage, before = event.token_usage, self._spent
            self._spent = now = Spent(usage.total.total_tokens, usage.cost or 0)
            await self._spend(Spent(now.tokens - before.tokens, now.cost - before.cost))

    def _note(self, **fields: Any) -> None:
        self._outcome = replace(self._outcome, **fields)


def _blocked_by(error: TriodeError) -> Deferred:
    """What the user must put right stops other runs too. An internal error costs only this one."""
    if mentions_internal_error(str(error)):
        raise error
    return Deferred("blocked", str(error))


def _no_fault_of_the_model(kind: object, reason: str) -> Deferred | None:
    match kind:
        case "rateLimitExceeded":
            return Deferred("throttled", reason)
        case "unauthorized" | "usageLimitExceeded":
            return Deferred("blocked", reason)
        case "internalServerError" | {"responseStreamDisconnected": _}:
            return Deferred("lost", reason)
    return None


def _described(code: int) -> str:
    return f"exit code {code}" + (", out of time" if code == TIMED_OUT else "")


def _figures(result: Result[Any]) -> dict[str, Any]:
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


# MERGED ui/batch/crews: The processes that take runs: this one, its children, or a cluster's workers.
class Worker(Protocol):
    async def run(self, run: Run, spend: Spend) -> Ending: ...


class WorkerPool:
    """A run goes to the crew that has the fewest."""

    def __init__(self) -> None:
        self._loads: dict[Worker, int] = {}
        self._joined = trio.lowlevel.ParkingLot()

    @contextmanager
    def including(self, crew: Worker) -> Iterator[None]:
        self._loads[crew] = 0
        self._joined.unpark_all()
        try:
            yield
        finally:
            del self._loads[crew]

    async def run(self, run: Run, spend: Spend) -> Ending:
        while not self._loads:
            await self._joined.park()
        crew = min(self._loads, key=self._loads.__getitem__)
        self._loads[crew] += 1
        try:
            return await crew.run(run, spend)
        finally:
            if crew in self._loads:
                self._loads[crew] -= 1
