"""`exec_command`, and `write_stdin` for the commands that it leaves running.

The tool pool calls `Shell._exec_command`, and the command goes on from there:

    Approvals.require_command   applies the rules, and asks the user if it must     approvals.py
    Jobs.lease                  owns the command, and collects its output           jobs.py
    Sandbox.spawn               has a supervisor start the shell                    actors/sandbox
    _report                     turns the output and exit code into the result

The model's tools call a background job a "session", as Codex's do: `session_id` is a job's number.
"""

import re
import shlex
import sys
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Annotated, Literal

import trio
from msgspec import Meta, Struct
from msgspec.structs import replace

from triode.actors.config.secrets import Secrets
from triode.actors.sandbox import Command, Denial, Sandbox, users_shell
from triode.actors.sandbox.git import grant_for_git
from triode.actors.sandbox.grants import grant_from, grant_of_paths, with_grant
from triode.actors.system.channels import first_of
from triode.actors.system.clock import new_id
from triode.actors.tools.approvals import Declined, NobodyToAsk
from triode.actors.tools.jobs import Jobs, ShellJob
from triode.actors.tools.tool import Call, CallContext, Tool, ToolOutput
from triode.pipeline.errors import TriodeError
from triode.pipeline.history import BYTES_PER_TOKEN, ToolCall
from triode.pipeline.json_text import valid_unicode
from triode.pipeline.policy.git import GitWrite, git_writes, is_local_git
from triode.pipeline.policy.permissions import Permissions
from triode.pipeline.prompt import notes
from triode.pipeline.protocol.goals import CheckResult
from triode.pipeline.protocol.items import CommandAction, CommandExecution
from triode.pipeline.protocol.notifications import TerminalInteraction
from triode.pipeline.protocol.questions import Grant
from triode.pipeline.sandbox.environment import withheld_warning
from triode.pipeline.testing import may_run_tests

_WAIT = 10.0
# Tests end by themselves, and a request that only waits for them sends the whole history again.
_WAIT_FOR_TESTS = 120.0
_LONG_WAIT = 300.0
_LONGEST_WAIT = 3600.0
_QUICK_SECONDS = 0.5  # A command that ends in this time is not made a job for the user's sake.
_RELEASED = "[The user did not want to wait for this command. It was not stopped.]"
_SCRIPT_WAITS = "[A script's command now runs in the background, and goes on if the script ends.]"
_INTERRUPTED = "[interrupted: the command was stopped, its output cut]"
_CHANGES_REPOSITORY = "Git hooks, and settings that run programs, stay protected."
_KEPT_INSIDE = "[It ran in the sandbox, where commits work. If it must run outside, ask again.]"
_EXEC_COMMAND = (
    "Run a shell command. The exit code is shown unless it is 0. A command that "
    "outlasts yield_time_ms goes on in the background with a session ID; start servers that way, "
    "since `&` dies with its shell."
)
_ESCALATION = ("sandbox_permissions", "grant", "justification", "prefix_rule")
_WRITE_STDIN = (
    "Type into a background session (\\u0003 is Ctrl-C) and get its new output. With no chars, "
    "wait until it exits or yield_time_ms (default 300000) passes: one long wait, not polls. "
    "You are told anyway when a session ends."
)


class Script(Struct, frozen=True):
    cmd: str


class ExecCommand(Script, frozen=True):
    workdir: str = ""
    shell: str | None = None
    login: bool = True
    tty: Annotated[bool, Meta(description="Needed to type into it.")] = False
    yield_time_ms: Annotated[int | None, Meta(description="Default 10000; tests 120000.")] = None
    max_output_tokens: int | None = None
    sandbox_permissions: Annotated[
        Literal["use_default", "require_escalated"], Meta(description="To ask for more rights.")
    ] = "use_default"
    grant: Annotated[
        tuple[str, ...], Meta(description="Escalate for only these absolute paths or hosts.")
    ] = ()
    justification: Annotated[str, Meta(description="Why, for the user.")] = ""
    prefix_rule: Annotated[
        tuple[str, ...], Meta(description="First words of cmd, to allow always.")
    ] = ()

    @property
    def wants_to_leave(self) -> bool:
        return self.sandbox_permissions == "require_escalated" and not self.grant


class WriteStdin(Struct, frozen=True):
    session_id: int
    chars: str = ""
    yield_time_ms: int | None = None
    max_output_tokens: int | None = None


class Shell:
    """The tools that run commands, bound to one session's sandbox and jobs."""

    def __init__(self, sandbox: Sandbox, jobs: Jobs, secrets: Secrets) -> None:
        self._sandbox = sandbox
        self._jobs = jobs
        self._secrets = secrets
        self._git_failed = False  # The last git command that was to write failed in the sandbox.
        self._nobody_answered = False  # When git last needed a right.

    def tools(self, small_model: bool, may_escalate: bool) -> list[Tool]:
        if small_model:
            return [Tool("exec_command", "Run a shell command.", Script, self._simple_exec_command)]
        rare = ("login", "shell", *(() if may_escalate else _ESCALATION))
        start = Tool("exec_command", _EXEC_COMMAND, ExecCommand, self._exec_command, unlisted=rare)
        write = Tool("write_stdin", _WRITE_STDIN, WriteStdin, self._write_stdin, "independent")
        return [start, replace(write, unlisted=("max_output_tokens",))]

    async def run_for_user(
        self, context: CallContext, script: str, seconds: float, on_end: Callable[[str], None]
    ) -> None:
        """Runs a command that the user typed, outside the sandbox, for at most `seconds`.

        `on_end` is given its output, even if this is cancelled.
        """
        call = _own_call(context)
        command = Command(script, call.cwd, shell=users_shell(call.settings))
        item = replace(_command_item(call, command), source="userShell")
        may_leave = call.settings.requirements.may_leave_sandbox
        permissions = call.permissions.unconfined() if may_leave else call.permissions
        output = None
        await call.start(item)
        try:
            await self._secrets.prepare()
            output, _ = await self._run(
                call, item, command, call.output_limit, seconds, permissions, may_yield=False
            )
        except Exception as error:
            output = await call.failure_from(error)
        finally:
            output = output or call.interruption()
            assert output and output.item
            await call.journal.complete(output.item)
            on_end(output.text)

    async def run_check(self, context: CallContext, script: str) -> CheckResult:
        """Runs a check in the sandbox, with the rights that the model's commands have.

        It raises if the command cannot be started, since that says nothing about the work.
        """
        call = _own_call(context)
        command = Command(script, call.cwd)
        item = replace(_command_item(call, command), is_check=True)
        limit, seconds = call.output_limit, call.settings.config.max_check_time
        output, deadline = None, trio.current_time() + seconds
        await call.start(item)
        try:
            await self._secrets.prepare()
            output, _ = await self._run(
                call, item, command, limit, seconds, call.permissions, may_yield=False
            )
        except TriodeError as error:
            output = call.failure(error)
            raise
        finally:
            output = output or call.interruption()
            assert output and isinstance(output.item, CommandExecution)
            await call.journal.complete(ran := output.item)
        if ran.stopped and trio.current_time() >= deadline:
            await call.journal.warn(
                f"The check was stopped after {seconds:g} seconds (max_check_time), and counts as "
                "failed."
            )
        text = call.journal.redactor.redact(valid_unicode(output.text))
        return CheckResult(not output.failed, ran.exit_code, text)

    async def _exec_command(
        self, call: Call, arguments: ExecCommand, may_yield: bool = True
    ) -> ToolOutput:
        """Asks for any rights that the command needs, and runs it.

        Under `on-failure`, a command that the sandbox blocked is offered a rerun with more rights.
        """
        approvals = call.approvals
        cwd = call.locate(arguments.workdir) if arguments.workdir else call.cwd
        command = Command(arguments.cmd, cwd, arguments.tty, arguments.shell, arguments.login)
        item = _command_item(call, command)
        refusals: dict[str, str] = {}
        command = replace(command, ask=partial(approvals.allows, item, refusals))
        await call.start(item)
        if "*** Add File:" in command.script and re.search("apply_?patch", command.script):
            from triode.actors.tools.rewrites import refuse_unseen, replaced_by

            await refuse_unseen(call, replaced_by(command.script, cwd, call))
        git = list(git_writes(command.script)) if call.permissions.confined else []
        wanted = await self._approved_grant(call, item, command, arguments, git)
        limit = _limit(call, arguments.max_output_tokens)
        seconds = _first_wait(arguments)
        attempt = partial(
            self._run, call, item, command, limit, seconds, may_yield=may_yield, refusals=refusals
        )

        output, denial = await attempt(with_grant(call.permissions, wanted))
        if git and not wanted.unconfined:
            self._git_failed = output.failed or denial is not None
            may_ask = call.may_escalate and not self._nobody_answered
            if output.failed and arguments.wants_to_leave and may_ask:
                output = replace(output, text=f"{output.text}\n{_KEPT_INSIDE}")
        if denial is None or call.settings.config.approval_policy != "on-failure":
            return output
        call.if_interrupted = lambda: output
        wanted = replace(
            grant_of_paths(denial.paths, call.permissions),
            hosts=denial.hosts,
            sockets=denial.sockets,
        )
        wanted = await self._sandbox.completed(wanted, call.permissions)
        wanted = wanted or Grant(unconfined=True)
        try:
            reason = "The sandbox blocked the command. It would run again from its start."
            await approvals.require_command(item, command, wanted, reason, ())
        except Declined as refusal:
            return replace(output, text=f"{output.text}\n{refusal}")
        return (await attempt(with_grant(call.permissions, wanted)))[0]

    async def _approved_grant(
        self,
        call: Call,
        item: CommandExecution,
        command: Command,
        arguments: ExecCommand,
        git: Sequence[GitWrite],
    ) -> Grant:
        """What the model asks for, and what its git commands need even if it does not ask.

        Where no sandbox works, every command needs the right to run outside it.
        """
        approvals, held = call.approvals, call.permissions
        asked = grant_from(arguments.wants_to_leave, arguments.grant, held, command.cwd)
        # Models ask to leave the sandbox for a commit, which needs far less.
        may_stay = git and held.can_write(command.cwd) and not self._git_failed
        if may_stay and asked.unconfined and is_local_git(command.script):
            asked = asked if approvals.ruling_on(command, asked).action == "run" else Grant()
        require = partial(
            approvals.require_command, item, command, suggested_prefix=arguments.prefix_rule
        )
        if problem := await self._sandbox.why_unavailable(with_grant(held, asked)):
            try:
                await require(asked := Grant(unconfined=True), problem)
            except Declined as refusal:
                said = problem in str(refusal)
                raise Declined(str(refusal) if said else f"{refusal} {problem}") from None
            return asked
        asked = await self._sandbox.completed(asked, held)
        if git and not asked.unconfined:
            needed = await grant_for_git(git, command.cwd, held, call.settings)
            both = Grant.of(list(dict.fromkeys([*asked.rights, *needed.rights])))
            # If nobody can allow it, the rest of the script still runs.
            if both != asked and approvals.ruling_on(command, both).action != "refuse":
                try:
                    await require(both, arguments.justification or _CHANGES_REPOSITORY)
                except NobodyToAsk:
                    self._nobody_answered = True
                else:
                    self._nobody_answered = False
                    return both
        await require(asked, arguments.justification)
        return asked

    async def _simple_exec_command(self, call: Call, arguments: Script) -> ToolOutput:
        """A small model has no `write_stdin`, so its commands get a deadline instead."""
        with_deadline = ExecCommand(arguments.cmd, yield_time_ms=120_000)
        return await self._exec_command(call, with_deadline, may_yield=False)

    async def _run(
        self,
        call: Call,
        item: CommandExecution,
        command: Command,
        limit: int,
        seconds: float,
        permissions: Permissions,
        *,
        may_yield: bool,
        refusals: dict[str, str] | None = None,
    ) -> tuple[ToolOutput, Denial | None]:
        """Runs an approved command. After `seconds` it becomes a job, or is stopped."""
        secrets = self._secrets
        if item.source != "userShell":  # What the user types is not the turn's to undo.
            command = replace(command, journal=await call.recorder.before_command(permissions))
        async with (
            call.acting(may_write=False),
            self._jobs.lease(call.id, command, permissions, limit) as job,
        ):
            if command.journal:
                call.recorder.follow(job.process)
            job.no_grant_reason = call.settings.read_only_reason
            job.may_escalate = call.may_escalate
            job.refusals = {} if refusals is None else refusals
            given, withheld = self._sandbox.variables
            secrets.add_variables(given)
            for credential in self._sandbox.credentials:
                secrets.add_key(credential)
            report = partial(_report, call, item, job, limit, time.monotonic())
            call.if_interrupted = lambda: report(_INTERRUPTED, cut=True)
            await _report_withheld(call, withheld)
            released = await self._wait(call, item, job, seconds, report)
            await secrets.refresh(command.script, job.unread.kept())
            self._jobs.drop_note(job)
            if not job.ended.is_set() and (may_yield or released):
                if job.number is None:
                    await self._jobs.send_to_background(job)
                status = f"{_RELEASED}\n{_running(job)}" if released else _running(job)
                return report(job.with_hint(status, secrets.redactor)), None
            if not job.ended.is_set():
                await job.stop()
                return report(f"[stopped after {seconds:g} seconds]", cut=True), None
        status = f"[exit code {code}]" if (code := job.process.returncode) else ""
        if not (denial := job.denial(secrets.redactor)):
            return report(status), None
        if job.refusal:  # The user has had the question, so no rerun is offered.
            return report(job.with_hint(status, secrets.redactor)), None
        if permissions.mode == "read-only":
            await _warn_of_denial(call, denial)
        return report(job.with_hint(status, secrets.redactor) if may_yield else status), denial

    async def _wait(
        self,
        call: Call,
        item: CommandExecution,
        job: ShellJob,
        seconds: float,
        report: Callable[[str], ToolOutput],
    ) -> bool:
        """Waits for a command's end, or for `seconds`. True if the user has cut that short.

        A script goes on waiting even then, as its next line counts on the result. Its command
        becomes a job all the same, so that it outlasts the cell.
        """
        began, released = trio.current_time(), False

        async def until_released() -> None:
            nonlocal released
            # The model does not wait for a command that the user typed, so a steer leaves it be.
            if not call.is_released:
                await call.inbox.wait_for_user(steers=item.source != "userShell")
            await trio.sleep_until(began + _QUICK_SECONDS)
            if call.in_script:
                job.news.append(_SCRIPT_WAITS)
                await self._jobs.send_to_background(job)
                call.if_interrupted = lambda: report(_running(job))
                await trio.sleep_forever()
            released = True

        if item.is_check:
            await job.wait(seconds)
        else:
            await first_of(partial(job.wait, seconds), until_released)
        while call.approvals.is_asking(call.id) and not job.ended.is_set():
            await job.wait(1 if released else seconds)
        return released

    async def _write_stdin(self, call: Call, arguments: WriteStdin) -> ToolOutput:
        job = self._jobs.find(arguments.session_id)
        number = str(arguments.session_id)
        item = replace(
            _command_item(call, job.command),
            source="unifiedExecInteraction",
            process_id=number,
            stdin=arguments.chars,
        )
        report = partial(
            _report, call, item, job, _limit(call, arguments.max_output_tokens), time.monotonic()
        )
        await call.start(item)
        if arguments.chars and not job.ended.is_set():
            await call.approvals.require_typing(item, job.command, arguments.chars)
            # What a job does after it has been typed into is this turn's work.
            await call.recorder.adopt(job.process, job.permissions)
        await call.journal.stream(
            TerminalInteraction(*call.journal.ids, job.item_id, number, arguments.chars)
        )
        job.watcher = call.id
        call.if_interrupted = lambda: report(f"[interrupted while waiting]\n{_running(job)}")
        try:
            with trio.move_on_after(_wait_for(job, arguments)):
                await _type_and_wait(call, job, arguments.chars)
        finally:
            job.watcher = None
        await self._secrets.refresh(arguments.chars, job.unread.kept())
        if not job.ended.is_set():
            job.quiet = not (arguments.chars or job.unread.size)
            return report(job.with_hint(_running(job), self._secrets.redactor))
        self._jobs.drop_note(job)
        return report(job.with_hint(f"[{job.ending}]", self._secrets.redactor))


def _own_call(context: CallContext) -> Call:
    """For a command that the model did not ask for."""
    return Call(context, ToolCall(new_id(), "", ""), trio.CapacityLimiter(1))


def _command_item(call: Call, command: Command) -> CommandExecution:
    default = call.config.shell
    shell = command.shell or default
    flag = "-lc" if command.login and sys.platform != "win32" else "-c"
    line = shlex.join([shell, flag, command.script])
    other = None if shell in (default, Path(default).name) else shell
    actions = (CommandAction(command.script),)
    return CommandExecution(call.id, line, str(command.cwd), actions, shell=other)


async def _warn_of_denial(call: Call, denial: Denial) -> None:
    """In a read-only sandbox, tells the user whether trusting the folder would help."""
    if denial.is_write:
        await call.approvals.explain_read_only()
    await call.journal.warn_once(
        *(f"{path} is hidden from commands, in a trusted folder too." for path in denial.hidden)
    )


async def _report_withheld(call: Call, withheld: set[str]) -> None:
    """Names the withheld variables. They are known only now, once the login profile has run."""
    if not withheld:
        return
    note = notes.withheld(sorted(withheld))
    in_history = note in call.journal.state.latest_by_topic.values()
    if not (in_history or call.inbox.holds(note.topic or "") or call.config.target.facts.small):
        call.inbox.add_note(note)
    if warning := withheld_warning(withheld, call.settings.config):
        await call.journal.warn_once(warning)


async def _type_and_wait(call: Call, job: ShellJob, chars: str) -> None:
    if chars:
        job.got_ctrl_c = "\x03" in chars
    if chars == "\x03":
        job.process.interrupt()
    elif chars and not job.ended.is_set():
        await job.process.write(chars.encode())
    if not call.is_released:
        await first_of(job.ended.wait, call.inbox.wait_for_input)


def _first_wait(arguments: ExecCommand) -> float:
    """Seconds until a command becomes a job. With a terminal, tests may be waiting for a key."""
    if arguments.yield_time_ms is not None:
        return _seconds(arguments.yield_time_ms)
    return _WAIT_FOR_TESTS if not arguments.tty and may_run_tests(arguments.cmd) else _WAIT


def _wait_for(job: ShellJob, arguments: WriteStdin) -> float:
    """Seconds to wait. Polling a silent job again waits `_LONG_WAIT`, to save model requests."""
    if arguments.chars:
        return _seconds(arguments.yield_time_ms or (2000 if arguments.chars == "\x03" else 250))
    asked = _seconds(arguments.yield_time_ms) if arguments.yield_time_ms else _LONG_WAIT
    return max(asked, _LONG_WAIT) if job.quiet and not job.unread.size else asked


def _report(
    call: Call,
    item: CommandExecution,
    job: ShellJob,
    limit: int,
    began: float,
    status: str,
    cut: bool = False,
) -> ToolOutput:
    """The job's unread output, followed by a status line only if there is something to say."""
    redactor = call.journal.redactor
    shown_output, output = log = job.take_output(limit, redactor)
    if call.in_script:
        output = log.text
        if len(output) > call.output_limit:
            shown_output = redactor.shorten(output, call.output_limit)
    code = job.process.returncode if job.ended.is_set() else None
    remarks = [*job.process.notes, status] if job.ended.is_set() else [status]
    text = "\n".join(filter(None, [output.removesuffix("\n"), *remarks]))
    failed = cut or bool(code)
    shown = replace(
        item,
        status="failed" if failed else "completed",
        aggregated_output=shown_output,
        exit_code=code,
        stopped=job.was_stopped,
        duration_ms=round((time.monotonic() - began) * 1000),
        process_id=None if job.number is None else str(job.number),
    )
    text = text if any(remarks) else output or "The command succeeded."
    return ToolOutput(text, failed, shown, log=log if log.folded != output else None)


def _running(job: ShellJob) -> str:
    return "\n".join([*job.take_news(), f"{notes.STILL_RUNNING} {job.number}]"])


def _limit(call: Call, tokens: int | None) -> int:
    if not tokens:
        return call.result_limit
    return min(call.result_limit, max(tokens, 25) * BYTES_PER_TOKEN)


def _seconds(milliseconds: int) -> float:
    return min(max(milliseconds / 1000, 0.25), _LONGEST_WAIT)
