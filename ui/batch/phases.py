"""The worker in this process, and the phases of a run.

    set up      A fresh copy, and the task's `setup`.
    solve       The model's turn or, with `--oracle`, the task's own solution.
    diff        What has changed since the set-up.
    grade       The check, on a clean copy that has only the diff and the hidden files.

`--regrade` does only the last. `dispatch.py` explains how workers fit together.
"""

import re
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager, suppress
from functools import partial
from typing import Any

import trio
from msgspec import Struct, field
from msgspec.structs import replace

from triode.pipeline.batch.conditions import Conditions
from triode.pipeline.batch.grading import is_patch, junit_pattern, share_passed
from triode.pipeline.batch.runs import (
    NEEDS_IGNORED,
    Deferred,
    FinishedRun,
    Notice,
    Run,
    RunResult,
    Spent,
    first_outcome,
)
from triode.pipeline.batch.tasks import with_unix_lines
from triode.pipeline.errors import (
    TriodeError,
    explained,
    first_cause,
    mentions_internal_error,
    ungrouped,
)
from triode.pipeline.json_text import valid_unicode
from triode.pipeline.protocol.threads import LIMIT_REACHED
from triode.pipeline.redaction import Redactor
from triode.pipeline.wire.faults import without_thread
from triode.ui.api import Agent, Result, TurnFailed, events
from triode.ui.batch.environment import Environment, WorkingCopy
from triode.ui.batch.grading import NO_SPACE, Grader, unscored
from triode.ui.batch.worker import Report

_DIFF_SECONDS = 300
_TRIES_TO_CONNECT = 4  # For a provider that has never answered. They take about two seconds.
_NO_ANSWER = {"responseStreamDisconnected": {"httpStatusCode": None}}


class LocalWorker(Struct, frozen=True, eq=False):
    """Does runs in this process, each as a thread of one shared agent."""

    agent: Agent
    open_environment: Callable[[Run], AbstractAsyncContextManager[Environment]]
    transcript_of: Callable[[str], bytes]
    redactor_for: Callable[[Run, WorkingCopy | None], Awaitable[Redactor]]
    hiding_answers: Callable[[Run, dict[str, Any]], dict[str, Any]]  # Adds to a thread's settings.
    conditions_for: Callable[[dict[str, Any]], Conditions]
    reached: set[str] = field(default_factory=set)  # The providers that have ever answered.

    async def run(self, run: Run, report: Report) -> RunResult:
        """Returns any failure as this run's result, so that it affects no other run."""
        return await _Attempt(self, run, report).execute()


class _Deferral(Exception):
    def __init__(self, deferred: Deferred) -> None:
        self.deferred = deferred


class _Attempt:
    """One try at a run. Cancellation interrupts the turn and removes the copy."""

    def __init__(self, worker: LocalWorker, run: Run, report: Report) -> None:
        self._worker = worker
        self._run = run
        self._report = report
        self._grader = Grader(run, partial(worker.redactor_for, run))
        self._outcome = first_outcome(run)
        self._diff, self._ignored = run.diff, run.ignored
        self._commit_diff = b""
        self._may_store_ignored = True
        self._spent = Spent()
        self._copies = 0
        self._provider = ""
        self._waiting_for: str | None = None  # The provider's failure, while a retry is pending.
        self._turn = trio.CancelScope()
        self._thread = AsyncExitStack()  # Closing it ends the model's jobs.

    async def execute(self) -> RunResult:
        started = time.monotonic()
        try:
            await self._phases()
        except Exception as error:
            if isinstance(cause := first_cause(error), _Deferral):
                return cause.deferred
            self._update(status="error", passed=None, error=await self._describe(error))
        if NO_SPACE in (self._outcome.error or ""):
            return Deferred("blocked", f"{NO_SPACE}. Make room, or lower --jobs.")
        problems = (self._outcome.error or "", *self._outcome.warnings)
        fault = next(filter(mentions_internal_error, problems), None)
        if fault and not self._outcome.passed:
            self._update(status="error", error=fault, passed=None)  # The model is not to blame.
        self._update(seconds=round(time.monotonic() - started, 3))
        transcript = self._transcript()  # First, since it may add a warning.
        return FinishedRun(
            self._outcome,
            self._diff,
            transcript,
            self._grader.log,
            self._commit_diff,
            self._ignored if self._may_store_ignored else b"",
        )

    async def _phases(self) -> None:
        match self._run.mode:
            case "model":
                self._check_conditions()
                await self._solve_and_grade(self._run_turn)
            case "oracle":
                await self._prove_task()
            case "regrade":
                self._update(status="completed")
                await self._conclude(await self._grade_on_new_copy())

    def _check_conditions(self) -> None:
        """Settings are read anew for each thread, so they can change while a batch runs."""
        assert self._run.conditions
        try:
            own = self._worker.conditions_for(self._run.overrides)
        except TriodeError as error:
            raise _blocked_by(error) from None
        if changes := own.changes_since(self._run.conditions):
            raise _Deferral(Deferred("unfit", f"its settings differ from the batch's: {changes}"))

    @asynccontextmanager
    async def _new_copy(self) -> AsyncIterator[Environment]:
        self._copies += 1
        async with self._worker.open_environment(self._run) as environment:
            copy = environment.copy
            is_folder = copy.commit is None and self._run.source.location
            self._update(commit=copy.commit, tree=copy.changes.tree if is_folder else None)
            self._update(image=environment.image)
            await self._grader.prepare(environment, again=self._copies > 1)
            yield environment

    async def _solve_and_grade(self, solve: Callable[[Environment], Awaitable[bool]]) -> None:
        """`solve` returns whether there is anything to grade."""
        task, grade = self._run.task, None
        async with self._new_copy() as environment, self._thread:
            if not await solve(environment):
                if self._outcome.steps:  # The work so far is kept, but not graded.
                    await self._thread.aclose()
                    await self._make_diff(environment.copy)
                return
            if task.grade != "state":  # That may include a server that the model has started.
                await self._thread.aclose()
            copy = environment.copy
            is_whole = await self._make_diff(copy)
            ignored, self._ignored = await copy.changes.ignored(self._diff)
            if task.grade == "state":  # It is never graded again.
                self._ignored = b""
            elif self._ignored:
                await self._screen_ignored(copy)
            if not task.check:
                self._warn_of(ignored, "ignored by git, and so not in the diff")
                return
            if task.grade == "state":
                grade = await self._grader.check(environment, self._diff)
                ignored = []
            elif is_whole and await copy.changes.reset_to(self._diff, copy.cwd):
                grade = await self._grader.check(environment, self._diff)
        grade = grade or await self._grade_on_new_copy()
        if not (grade["passed"] or self._ignored):
            self._warn_of(ignored, "ignored by git, and too large for the diff")
        await self._conclude(grade)

    async def _screen_ignored(self, copy: WorkingCopy) -> None:
        """A file such as .env is ignored so that it is never shared, and results often are."""
        redactor = await self._worker.redactor_for(self._run, copy)
        if await trio.to_thread.run_sync(redactor.knows_secret_in, self._ignored):
            self._may_store_ignored = False
            self._warn("Its ignored files hold a secret, so they are not kept for a later check.")

    async def _conclude(self, grade: dict[str, Any]) -> None:
        if self._ignored and not grade["passed"]:
            grade = await self._grade_with_ignored() or grade
        self._update(**await self._with_fault_tested(grade))

    async def _with_fault_tested(self, grade: dict[str, Any]) -> dict[str, Any]:
        """Where the set-up or the diff could be at fault, the task's solution decides.

        Leaving out a run that broke the check would raise the pass rate, and counting one whose
        check cannot pass would lower it.
        """
        is_untested = (
            grade["passed"]
            and share_passed(grade["tests"]) is None
            and junit_pattern(self._run.task)
        )
        is_in_doubt = grade["passed"] is None or grade.get("cause") or is_untested
        if not is_in_doubt or self._run.mode == "oracle" or not self._run.task.solution:
            return grade
        control = _Attempt(self._worker, replace(self._run, mode="oracle"), self._report)
        with suppress(TriodeError), ungrouped():
            await control._solve_and_grade(control._apply_solution)
        proof = control._outcome
        if grade["passed"] is None and proof.passed:
            self._warn(f"The task's solution passes, so this counts as a failure: {grade['error']}")
            return {"passed": False}
        if is_untested and proof.passed and share_passed(proof.tests) is not None:
            cause: str | None = "no test ran, although tests do with the task's solution"
            return grade | {"passed": False, "score": 0.0, "flags": (), "cause": cause}
        if (cause := grade.get("cause")) and cause in (proof.cause or proof.error or ""):
            return unscored(f"the check fails with the task's solution too, since {cause}")
        return grade

    async def _grade_on_new_copy(self) -> dict[str, Any]:
        async with self._new_copy() as environment:
            await environment.copy.changes.apply(self._diff)
            return await self._grader.check(environment, self._diff)

    async def _grade_with_ignored(self) -> dict[str, Any] | None:
        """Most ignored files are build output, so the diff holds them only if it needs them."""
        self._grader.log += "[again, with the files that git ignores]\n"
        async with self._new_copy() as environment:
            diff = await environment.copy.changes.add_ignored(self._diff, self._ignored)
            if diff == self._diff:
                return None
            commit_diff = await environment.copy.changes.for_commit(diff)
            grade = await self._grader.check(environment, diff)
        if not grade["passed"]:
            return None
        self._diff, self._commit_diff, self._ignored = diff, commit_diff, b""
        self._update(changed=True, holds_ignored=True)
        return grade | {"flags": (*grade["flags"], NEEDS_IGNORED)}

    async def _prove_task(self) -> None:
        task = self._run.task
        if not (task.check and task.solution):
            raise TriodeError("the task needs a check and a solution")
        before = await self._grade_on_new_copy()
        await self._solve_and_grade(self._apply_solution)
        if before["passed"]:
            self._update(passed=False, error="the check passes without the solution")
        elif self._outcome.passed is False:
            self._update(error="the check fails with the solution")

    async def _apply_solution(self, environment: Environment) -> bool:
        solution = self._run.task.solution or ""
        if is_patch(solution):
            patch = solution.removesuffix("\n") + "\n"
            await environment.copy.changes.apply(patch.encode())
        else:
            await self._grader.require("solution", with_unix_lines(solution), environment)
        self._update(status="completed")
        return True

    async def _run_turn(self, environment: Environment) -> bool:
        task = self._run.task
        schema: Any = task.output_schema
        config = self._worker.hiding_answers(self._run, environment.settings())
        start = partial(self._worker.agent.start, config=config, on_event=self._on_event)
        try:
            thread = await self._thread.enter_async_context(await start(cwd=environment.copy.cwd))
            self._provider = thread.settings.model_provider
            self._update(model=thread.settings.model)
            with self._turn:
                result = await thread.run(task.prompt, output=schema)
                self._update(status="completed", turn="completed", **_result_fields(result))
                return True
        except TurnFailed as failed:
            return self._note_failure(failed.result, str(failed))
        except TriodeError as error:
            raise _blocked_by(error) from None
        raise _Deferral(Deferred("broken", f"{self._provider}: {self._waiting_for}"))

    def _note_failure(self, result: Result[None], reason: str) -> bool:
        """Returns whether the model had its chance, and defers the faults of the provider."""
        kind = result.error and result.error.codex_error_info
        is_unanswered = not (result.steps or result.tokens.total_tokens)
        cause: Any = None
        match kind:
            case "rateLimitExceeded":
                cause = "throttled"
            case "unauthorized" | "usageLimitExceeded":
                cause = "blocked"
            case "internalServerError" | {"responseStreamDisconnected": _}:
                cause = "lost"
            case "badRequest" if is_unanswered and re.search(r"\(HTTP 40[45]\)", reason):
                cause = "broken"
            case _ if kind == LIMIT_REACHED and self._waiting_for:
                cause, reason = "lost", f"its time ran out on retries: {self._waiting_for}"
        if cause:
            raise _Deferral(Deferred(cause, without_thread(reason, "run the same command again")))
        status = "limit" if kind == LIMIT_REACHED else "failed"
        if kind == LIMIT_REACHED:  # Its advice is for someone who can send another message.
            reason = reason.removeprefix("Stopped: ").partition(". Nothing is lost")[0]
        self._update(status=status, error=reason, turn_error=reason, **_result_fields(result))
        if result.error and result.error.reason in ("bad_request", "refusal"):
            return False  # Unlike a full context window, these are the provider's doing.
        self._update(turn=status)
        return True

    async def _make_diff(self, copy: WorkingCopy) -> bool:
        """Returns whether no changed file was left out."""
        with trio.move_on_after(_DIFF_SECONDS):
            self._diff, left_out = await copy.changes.diff()
            self._commit_diff = await copy.changes.for_commit(self._diff)
            is_changed = bool(self._diff or left_out)
            if is_changed or self._run.task.grade == "diff":  # A state can change with no diff.
                self._update(changed=is_changed)
            self._warn_of(left_out, "too large for the diff, or unreadable")
            return not left_out
        raise TriodeError(f"making the diff took more than {_DIFF_SECONDS} s")

    async def _on_event(self, event: events.Event) -> None:
        match event:
            case events.TokenUsageUpdated(token_usage=usage):
                before, self._waiting_for = self._spent, None
                self._worker.reached.add(self._provider)
                self._spent = now = Spent(usage.total.total_tokens, usage.cost or 0)
                tokens, cost = now.tokens - before.tokens, now.cost - before.cost
                await self._report(Spent(tokens, cost, bool(tokens) and usage.cost is None))
            case events.TurnErrored(will_retry=True, error=error):
                self._waiting_for = error.message
                await self._report(Notice(f"Retrying {self._provider}: {error.message}"))
                if error.codex_error_info != _NO_ANSWER:
                    self._worker.reached.add(self._provider)
                is_dead = self._provider not in self._worker.reached
                if is_dead and (event.attempt or 0) >= _TRIES_TO_CONNECT:
                    self._turn.cancel()

    async def _describe(self, error: Exception) -> str:
        """The error may quote a repository's address, with its password."""
        redactor = await self._worker.redactor_for(self._run, None)
        return redactor.redact(valid_unicode(str(explained(error))))

    def _transcript(self) -> bytes:
        try:
            thread_id = self._outcome.thread_id
            return self._worker.transcript_of(thread_id) if thread_id else b""
        except Exception as error:
            self._warn(f"The transcript is missing: {explained(error)}")
            return b""

    def _warn_of(self, paths: list[str], what: str) -> None:
        if paths:
            self._warn(f"{len(paths)} file(s) are {what}, such as {paths[-1]}.")

    def _warn(self, warning: str) -> None:
        self._update(warnings=(*self._outcome.warnings, valid_unicode(warning)))

    def _update(self, **fields: Any) -> None:
        self._outcome = replace(self._outcome, **fields)


def _blocked_by(error: TriodeError) -> Exception:
    """Defers the run for a fault that the user must fix. An internal error fails only this run."""
    is_internal = mentions_internal_error(str(error))
    return error if is_internal else _Deferral(Deferred("blocked", str(error)))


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
