"""Runs the one turn of `triode exec`, and gives it an exit code that a script can trust.

`run_task` catches signals first, so that they are handled even while the prompt is being read. It
then prepares the task, opens a client and a thread, starts the turn and reads events until the turn
ends. Nobody can answer a question here, so approvals are declined with a warning.

Events go to an `ExecView` (`progress.py`, or `events.py` for `--json`), which only appends bytes to
two buffers. The run writes those out after each batch of events, so a slow reader holds back the
reading of events and the buffers stay small. A closed standard error is ignored, but a closed
standard output fails the run, because the answer would be lost.

The first signal during a turn asks the server to interrupt it, and allows three seconds for its
last events. A second signal, or one before the turn has started, cancels at once.

However a turn ends, the view is given exactly one ending, `succeeded` or `failed`:

    0         The turn completed, and all output was written.
    1         It failed, output was lost, or triode met an internal error on the way.
    2         The command line was wrong.
    3         The turn met a limit, or its check kept failing.
    4         A review found what `--fail-on` names.
    128 + n   Signal n interrupted it.
"""

import math
import os
import re
import signal
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import click
import trio
from msgspec import Struct
from msgspec.structs import asdict, replace

from triode.actors.server.client import Client, Question, open_client
from triode.pipeline.config.settings import Caller
from triode.pipeline.errors import (
    InternalError,
    TriodeError,
    explained,
    first_cause,
    mentions_internal_error,
)
from triode.pipeline.protocol import extensions, items, questions, requests
from triode.pipeline.protocol.base import Notification
from triode.pipeline.protocol.extensions import AgentUpdated
from triode.pipeline.protocol.goals import ThreadGoalGet
from triode.pipeline.protocol.notifications import (
    ThreadClosed,
    ThreadEvent,
    ThreadWarning,
    TurnCompleted,
)
from triode.pipeline.protocol.requests import ThreadOpened
from triode.pipeline.protocol.threads import LIMIT_REACHED, GoalTerms, Turn
from triode.pipeline.protocol.worktrees import WorktreeCreate
from triode.pipeline.signals import ENDING_SIGNALS
from triode.pipeline.worktrees import kept_work_text
from triode.ui.exec.ending import EndReason, Tally
from triode.ui.opening import Opening
from triode.ui.threads import find_thread

# How long to wait for the last events after a signal. The turn is recorded in any case.
_GRACE_SECONDS = 3
NO_PROMPT = "No prompt. Give one as an argument or on standard input."
_HEADLESS = "Nobody can approve in a headless run; do what you can without it."


class ExecView(ABC):
    """One form of output. It turns events into bytes, which the run then writes."""

    def __init__(self) -> None:
        self.stdout = bytearray()
        self.stderr = bytearray()

    @abstractmethod
    def opened(self, thread: ThreadOpened) -> None: ...

    @abstractmethod
    def show(self, event: Notification) -> None: ...

    @abstractmethod
    def report(self, text: str, event: dict[str, Any] | None = None) -> None:
        """Tells of what happens around the turn: in words, and perhaps as an event for programs."""

    @abstractmethod
    def succeeded(self, answer: str | None, reason: EndReason, tally: Tally) -> None: ...

    @abstractmethod
    def failed(self, message: str, reason: EndReason, tally: Tally) -> None: ...


class AnswerFile:
    """The file of `-o` or `--format`.

    triode writes it with the user's rights, often in a folder where the model can write too. It
    therefore refuses a path that has become a link to somewhere else since the start.
    """

    def __init__(self, path: Path) -> None:
        if not path.absolute().parent.is_dir():
            raise TriodeError(f"cannot write {path}: its folder does not exist")
        self._path = path
        self._target = os.path.realpath(path)

    def write(self, answer: str) -> None:
        self._checked_path().write_bytes(answer.encode())

    def create(self) -> None:
        """Makes sure that the file exists, for scripts that read it after a failure too."""
        self._checked_path().open("ab").close()

    def _checked_path(self) -> Path:
        if (target := os.path.realpath(self._path)) != self._target:
            raise TriodeError(f"did not write {self._path}: it became a link to {target} meanwhile")
        return self._path


class ReviewOutput(Struct, frozen=True):
    """What to make of a review's findings."""

    printed: str = "text"  # The format for standard output.
    files: tuple[tuple[str, AnswerFile], ...] = ()  # Each with its format.
    fail_on: int | None = None


class RunnerLog(trio.abc.SendStream):
    """Standard error under GitHub Actions, whose runner obeys commands that it finds there.

    Progress quotes the model and its commands, so whatever looks like such a command gets a space.
    """

    def __init__(self, stream: trio.abc.SendStream) -> None:
        self._stream = stream

    async def send_all(self, data: bytes | bytearray | memoryview) -> None:
        text = re.sub(r"(?m)^[^\S\n]*:(?=:)|##(?=\[)", r"\g<0> ", bytes(data).decode())
        await self._stream.send_all(text.encode())

    async def wait_send_all_might_not_block(self) -> None:
        await self._stream.wait_send_all_might_not_block()

    async def aclose(self) -> None:
        await self._stream.aclose()


class ExecTask(Struct, frozen=True):
    """Everything that the command line says about the turn to run."""

    caller: Caller
    prompt: str
    images: tuple[Path, ...]
    schema: dict[str, Any] | None
    opening: Opening
    ephemeral: bool
    answer_file: AnswerFile | None
    review: extensions.ReviewTarget | None = None
    until: str | None = None  # The check that must pass.
    attempts: tuple[str | None, ...] = ()  # For `--best-of`, the model of each.
    merges_best: bool = True
    answers: trio.abc.ReceiveStream | None = None  # The terminal at which the user chooses one.
    review_output: ReviewOutput = ReviewOutput()
    keeps_jobs: bool = False

    def start(self, thread_id: str) -> requests.TurnStart:
        images = (items.LocalImageInput(str(path)) for path in self.images)
        inputs: tuple[items.Input, ...] = (*images, items.TextInput(self.prompt))
        goal = GoalTerms(self.until) if self.until else None
        return requests.TurnStart(thread_id, input=inputs, output_schema=self.schema, goal=goal)


async def run_task(
    prepare: Callable[[], Awaitable[ExecTask]],
    view: ExecView,
    stdout: trio.abc.SendStream,
    stderr: trio.abc.SendStream,
) -> int:
    """Runs the task that `prepare` returns, and returns the exit code."""
    run = _Run(view, stdout, stderr)
    with trio.open_signal_receiver(*ENDING_SIGNALS) as signals:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(run.stop_on_signal, signals)
            code = await run.execute(prepare)
            code = code if await run.flush() else code or 1
            nursery.cancel_scope.cancel()
    return code


class _Run:
    """The state that the run shares with its signal handler."""

    def __init__(
        self, view: ExecView, stdout: trio.abc.SendStream, stderr: trio.abc.SendStream
    ) -> None:
        self._view = view
        self._stdout, self._stderr = stdout, stderr
        self._scope = trio.CancelScope()
        self._signal: signal.Signals | None = None
        self._interrupt: Callable[[], Awaitable[object]] | None = None
        self._tally = Tally()
        self._met_internal_error = False
        self._saw_agent_worktree = False
        self._code: int | None = None  # Set once the view has had its ending, if jobs are kept.

    async def execute(self, prepare: Callable[[], Awaitable[ExecTask]]) -> int:
        try:
            with self._scope:
                task = await prepare()
                turn = await self._run_with_client(task)
                if self._code is None:
                    return self._finish(turn, task) if turn else 0
        except click.UsageError as error:
            self._view.failed(error.message, "bad_arguments", self._tally)
            return error.exit_code
        except Exception as raised:
            closed = isinstance(first_cause(raised), trio.BrokenResourceError)
            failure = TriodeError("standard output was closed") if closed else explained(raised)
            if self._code is None:
                self._view.failed(str(failure), failure.reason, self._tally)
            return 1
        return self._interrupted() if self._code is None else self._code

    async def stop_on_signal(self, signals: AsyncIterator[int]) -> None:
        async for number in signals:
            repeated, self._signal = (
                self._signal is not None,
                self._signal or signal.Signals(number),
            )
            if repeated or self._interrupt is None:
                self._scope.cancel()
            else:
                self._scope.relative_deadline = _GRACE_SECONDS
                with suppress(TriodeError), trio.move_on_after(_GRACE_SECONDS):
                    await self._interrupt()

    async def flush(self) -> bool:
        """Writes what is left in the view's buffers, and returns whether that worked."""
        self._interrupt = None
        self._scope = trio.move_on_after(_GRACE_SECONDS if self._signal else math.inf)
        with self._scope, suppress(trio.BrokenResourceError):
            try:
                await self._write()
                return True
            except trio.BrokenResourceError as error:
                await self._stderr.send_all(f"Error: cannot write the output: {error}\n".encode())
        return False

    async def _run_with_client(self, task: ExecTask) -> Turn | None:
        """Returns the ended turn, or None for a fork that was given no prompt."""
        turn = None
        try:
            async with open_client(task.caller, "triode-exec") as client:
                run = self._run_attempts if task.attempts else self._run_thread
                opened, turn = await run(client, task)
                if turn and task.keeps_jobs and not self._signal:
                    self._code, self._interrupt = self._finish(turn, task), None
                    await self._write()
                    await _wait_for_jobs(client, opened.thread.id)
                if task.ephemeral and self._saw_agent_worktree:
                    await self._discard(client, opened.thread.id)
        except InternalError as error:
            if turn is None:
                raise
            self._warn(ThreadWarning(opened.thread.id, str(error)))  # The answer still stands.
        return turn

    async def _run_thread(self, client: Client, task: ExecTask) -> tuple[ThreadOpened, Turn | None]:
        opened, worktree = await _open_thread(client, task), None
        if not (task.prompt or task.review) and task.opening.action == "resume":
            task = await _going_on_with_goal(client, opened.thread.id, task)
        if (hint := task.opening.worktree) is not None:
            worktree = await client.call(WorktreeCreate(opened.cwd, hint=hint))
            await client.call(requests.ThreadSettingsUpdate(opened.thread.id, cwd=worktree.cwd))
            opened = replace(opened, cwd=worktree.cwd)
        self._view.opened(opened)
        if worktree:
            from triode.ui.worktrees import left_out_warning

            event = {"type": "worktree.created", **asdict(worktree)}
            self._view.report(left_out_warning(worktree) or "", event)
        try:
            has_turn = task.prompt or task.review
            return opened, await self._run_turn(client, opened, task) if has_turn else None
        finally:
            if worktree:
                self._view.report(f"To bring its work back: triode worktree merge {worktree.name}")

    async def _run_attempts(self, client: Client, task: ExecTask) -> tuple[ThreadOpened, Turn]:
        """The view shows the winner's end as if that had been the only turn."""
        from triode.ui.exec.best_of import Attempts

        reported, to_write = trio.open_memory_channel[None](1)

        def report(text: str, event: dict[str, Any] | None = None) -> None:
            self._view.report(text, event)
            with suppress(trio.WouldBlock):
                reported.send_nowait(None)

        async def write() -> None:
            async for _ in to_write:
                await self._write()

        async with trio.open_nursery() as nursery, reported:
            nursery.start_soon(write)
            attempts = Attempts(client, report, self._refuse)
            self._tally.cost = None
            try:
                ended = await attempts.run(task.start(""), task.attempts)
            except trio.Cancelled:
                self._view.report("The attempts' work so far is kept. `triode worktree` lists it.")
                raise
            costs = [each.cost for each in ended.attempts if each.tokens]
            self._tally.cost = None if None in costs else sum(filter(None, costs))
            self._tally.changes = None  # A merge that fails may have changed some files.
            opened, turn, ending = await attempts.settle(ended, task.answers, task.merges_best)
        self._tally.changes = attempts.merged
        self._view.opened(opened)
        for event in ending:
            self._view.show(event)
        return opened, turn

    def _warn(self, warning: ThreadWarning) -> None:
        self._met_internal_error |= mentions_internal_error(warning.message)
        self._view.show(warning)

    async def _run_turn(self, client: Client, opened: ThreadOpened, task: ExecTask) -> Turn:
        thread_id = opened.thread.id
        await self._write()
        started = await (
            client.call(extensions.ReviewStart(thread_id, task.review))
            if task.review
            else client.call(task.start(thread_id))
        )
        self._interrupt = partial(client.call, requests.TurnInterrupt(thread_id, started.turn.id))
        while True:
            for event in await client.receive():
                match event:
                    case Question():
                        self._refuse(event)
                    case ThreadEvent() if event.thread_id != thread_id:
                        pass
                    case TurnCompleted(turn=turn) if turn.id == started.turn.id:
                        self._tally.end_turn(is_stored=bool(opened.thread.path))
                        return turn
                    case ThreadWarning():
                        self._warn(event)
                    case ThreadClosed():
                        raise TriodeError("the thread was closed before its turn ended")
                    case AgentUpdated(agent=agent) if agent.worktree:
                        self._saw_agent_worktree = True
                        self._view.show(event)
                    case _:
                        self._tally.add(event, started.turn.id)
                        self._view.show(event)
            await self._write()

    async def _discard(self, client: Client, thread_id: str) -> None:
        """Ends an ephemeral thread while the user can still be told what is kept of it."""
        if kept := (await client.call(requests.ThreadDelete(thread_id))).kept:
            self._warn(ThreadWarning(thread_id, kept_work_text(kept)))

    def _refuse(self, question: Question) -> None:
        match request := question.request:
            case questions.CommandApproval() | questions.FileChangeApproval():
                grant = request.grant
                asked = f"{grant}." if grant and not grant.tool else request.reason
                refusal = f"Refused, as nobody can approve it here: {asked}"
                self._view.show(ThreadWarning(request.thread_id, refusal))
                question.reply.send(questions.Approval("decline", _HEADLESS, unattended=True))
            case questions.UserInputRequest():
                question.reply.send(questions.Answers({}))
            case _:
                question.reply.fail(TriodeError("This tool is not available in a headless run."))

    def _finish(self, turn: Turn, task: ExecTask) -> int:
        if turn.status == "completed":
            if task.answer_file:
                task.answer_file.write(turn.answer or "")
            answer, objection = turn.answer, ""
            if review := self._tally.review:
                answer, objection = _publish(review, task.review_output)
                self._view.report(objection and f"The review did not pass: {objection}")
            reason: EndReason = "findings" if objection else "completed"
            if self._met_internal_error:
                reason = "internal_error"
            self._view.succeeded(answer, reason, self._tally)
            return {"completed": 0, "findings": 4}.get(reason, 1)
        if task.answer_file:
            task.answer_file.create()
        if turn.error is None:
            return self._interrupted()
        if turn.error.reason == "check_failed" and not (task.ephemeral or task.attempts):
            self._view.report("To go on with the goal: triode exec resume --last")
        self._view.failed(turn.error.message, turn.error.reason, self._tally)
        return 3 if turn.error.codex_error_info == LIMIT_REACHED else 1

    def _interrupted(self) -> int:
        message = f"interrupted by {self._signal.name}" if self._signal else "interrupted"
        self._view.failed(message, "interrupted", self._tally)
        return 128 + self._signal if self._signal else 1

    async def _write(self) -> None:
        view = self._view
        progress, output = view.stderr, view.stdout
        view.stderr, view.stdout = bytearray(), bytearray()
        if progress:
            with suppress(trio.BrokenResourceError):  # The task matters more than its progress.
                await self._stderr.send_all(progress)
        if output:
            await self._stdout.send_all(output)


def _publish(review: items.ExitedReviewMode, output: ReviewOutput) -> tuple[str | None, str]:
    """Writes the review's files. Returns what to print, and any reason to fail the run."""
    from triode.ui.exec.findings import FORMATS, why_it_fails

    for name, file in output.files:
        file.write(FORMATS[name](review))
    printed = FORMATS[output.printed](review).removesuffix("\n")
    return printed or None, "" if output.fail_on is None else why_it_fails(review, output.fail_on)


async def _wait_for_jobs(client: Client, thread_id: str) -> None:
    while (await client.call(requests.JobsList(thread_id))).data:
        await client.receive()


async def _going_on_with_goal(client: Client, thread_id: str, task: ExecTask) -> ExecTask:
    """Only a thread with a goal that it can go on with is resumed without a prompt."""
    goal = (await client.call(ThreadGoalGet(thread_id))).goal
    if not (goal and goal.status in ("active", "blocked")):
        raise TriodeError(NO_PROMPT)
    return replace(task, prompt="Go on with the goal.")


async def _open_thread(client: Client, task: ExecTask) -> requests.ThreadOpened:
    if (opening := task.opening).action == "start":
        return await client.call(requests.ThreadStart(ephemeral=task.ephemeral))
    folder = None if opening.everywhere else task.caller.cwd
    thread = await find_thread(client, opening.thread, folder, or_in_worktrees=True)
    cwd = str(task.caller.cwd) if opening.moves else None
    if opening.action == "fork":
        return await client.call(
            requests.ThreadFork(
                thread_id=thread, cwd=cwd, ephemeral=task.ephemeral, exclude_turns=True
            )
        )
    return await client.call(requests.ThreadResume(thread_id=thread, cwd=cwd, exclude_turns=True))
