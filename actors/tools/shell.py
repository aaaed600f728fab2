"""`exec_command`, and `write_stdin` for the commands that it leaves running."""

import shlex
import time
from functools import partial
from typing import Annotated, Literal

import trio
from msgspec import Meta, Struct
from msgspec.structs import replace

from triode.actors.sandbox import Command, Denial, explain_denial
from triode.actors.sandbox.permissions import grant_from, granting
from triode.actors.tools.jobs import ShellJob
from triode.actors.tools.tool import Call, Declined, Tool, ToolOutput
from triode.actors.turn.inbox import PendingInput
from triode.pipeline.history import BYTES_PER_TOKEN
from triode.pipeline.policy.permissions import Permissions
from triode.pipeline.prompt import notes
from triode.pipeline.protocol.items import CommandAction, CommandExecution
from triode.pipeline.protocol.questions import Grant
from triode.pipeline.sandbox.environment import withheld_warning

_LONG_WAIT = 300.0
_LONGEST_WAIT = 3600.0
_INTERRUPTED = "[interrupted: the command was stopped, its output cut]"


class Script(Struct, frozen=True):
    cmd: str


class ExecCommand(Script, frozen=True):
    workdir: str = ""
    shell: str | None = None
    login: bool = True
    tty: Annotated[bool, Meta(description="Needed to type into it.")] = False
    yield_time_ms: Annotated[int, Meta(description="Default 10000.")] = 10_000
    max_output_tokens: int | None = None
    sandbox_permissions: Literal["use_default", "require_escalated"] = "use_default"
    grant: Annotated[
        tuple[str, ...], Meta(description="Escalate for only these absolute paths or hosts.")
    ] = ()
    justification: Annotated[str, Meta(description="Why, for the user.")] = ""
    prefix_rule: Annotated[
        tuple[str, ...], Meta(description="First words of cmd, to allow always.")
    ] = ()


class WriteStdin(Struct, frozen=True):
    session_id: int
    chars: str = ""
    yield_time_ms: int | None = None
    max_output_tokens: int | None = None


def command_item(call: Call, command: Command) -> CommandExecution:
    shell = command.shell or call.turn.setup.shell
    line = shlex.join([shell, "-lc" if command.login else "-c", command.script])
    return CommandExecution(call.id, line, str(command.cwd), (CommandAction(command.script),))


async def _exec_command(call: Call, arguments: ExecCommand, may_yield: bool = True) -> ToolOutput:
    approvals = call.turn.approvals
    cwd = call.locate(arguments.workdir) if arguments.workdir else call.cwd
    command = Command(arguments.cmd, cwd, arguments.tty, arguments.shell, arguments.login)
    item = command_item(call, command)
    command = replace(command, ask_host=partial(approvals.allows_host, item))
    await call.start(item)
    wanted = grant_from(
        arguments.sandbox_permissions == "require_escalated", arguments.grant, call.permissions, cwd
    )
    await approvals.require_command(
        item, command, wanted, arguments.justification, arguments.prefix_rule
    )
    limit = _limit(call, arguments.max_output_tokens)
    seconds = _seconds(arguments.yield_time_ms)
    attempt = partial(run_command, call, item, command, limit, seconds, may_yield=may_yield)

    output, denial = await attempt(_widened(call.permissions, wanted))
    if denial is None or call.turn.config.approval_policy != "on-failure":
        return output
    call.so_far = lambda: output
    wanted = Grant(not (denial.paths or denial.hosts), tuple(map(str, denial.paths)), denial.hosts)
    try:
        reason = "The sandbox blocked the command. It would run again from its start."
        await approvals.require_command(item, command, wanted, reason, ())
    except Declined as refusal:
        return replace(output, text=f"{output.text}\n{refusal}")
    return (await attempt(_widened(call.permissions, wanted)))[0]


async def _simple_exec_command(call: Call, arguments: Script) -> ToolOutput:
    """A small model has no `write_stdin`, so its commands get a deadline instead."""
    with_deadline = ExecCommand(arguments.cmd, yield_time_ms=120_000)
    return await _exec_command(call, with_deadline, may_yield=False)


async def run_command(
    call: Call,
    item: CommandExecution,
    command: Command,
    limit: int,
    seconds: float,
    permissions: Permissions,
    *,
    may_yield: bool,
) -> tuple[ToolOutput, Denial | None]:
    processes, secrets = call.turn.around.processes, call.turn.around.secrets
    may_write = permissions.mode != "read-only" or bool(permissions.granted)
    async with call.acting(may_write), processes.lease(call.id, command, permissions, limit) as job:
        given, withheld = call.turn.around.sandbox.variables
        secrets.add_variables(given)
        report = partial(_report, call, item, job, limit, time.monotonic())
        call.so_far = lambda: report(_INTERRUPTED, cut=True)
        await call.turn.around.warn_once(*call.turn.around.sandbox.caveats(permissions))
        await _tell_of_withheld(call, withheld)
        await job.wait(seconds)
        while call.turn.approvals.is_asking(call.id) and not job.ended.is_set():
            await job.wait(seconds)
        await secrets.refresh(command.script, job.unread.kept())
        if not job.ended.is_set() and may_yield:
            await processes.send_to_background(job)
            return report(_running(job)), None
        if not job.ended.is_set():
            await job.stop()
            return report(f"[stopped after {seconds:g} seconds]", cut=True), None
    code = job.process.returncode or 0
    tail = job.tail(secrets.redactor)
    denial = explain_denial(tail, code, command.cwd, permissions, job.process.blocked_hosts)
    status = [f"[exit code {code}]"] if code else []
    if denial and may_yield:
        held = call.turn.setup.settings.read_only_reason  # Then no grant is worth asking for.
        status.append(f"The sandbox blocked this. {held}" if held else denial.message)
    if denial and permissions.mode == "read-only":
        await call.turn.approvals.explain_read_only()
    return report("\n".join(status)), denial


async def _tell_of_withheld(call: Call, withheld: set[str]) -> None:
    """It waits for the first command, since only then has the login profile run."""
    if not withheld:
        return
    turn, note = call.turn, notes.withheld(sorted(withheld))
    told = note in call.journal.state.latest_by_topic.values() or turn.inbox.holds(note.topic or "")
    if not (told or turn.setup.model.facts.small):
        turn.inbox.put(PendingInput(note))
    if warning := withheld_warning(withheld, turn.config):
        await turn.around.warn_once(warning)


async def _write_stdin(call: Call, arguments: WriteStdin) -> ToolOutput:
    processes = call.turn.around.processes
    job = processes.find(arguments.session_id)
    item = replace(command_item(call, job.command), source="unifiedExecInteraction")
    report = partial(
        _report, call, item, job, _limit(call, arguments.max_output_tokens), time.monotonic()
    )
    await call.start(item)
    if arguments.chars and not job.ended.is_set():
        await call.turn.approvals.require_typing(item, job.command, arguments.chars)
    await call.turn.snapshots.before_write()
    job.watcher = call.id
    call.so_far = lambda: report(f"[interrupted while waiting]\n{_running(job)}")
    try:
        with trio.move_on_after(_wait_for(job, arguments)):
            await _type_and_wait(call, job, arguments.chars)
    finally:
        job.watcher = None
    await call.turn.around.secrets.refresh(arguments.chars, job.unread.kept())
    if not job.ended.is_set():
        job.quiet = not (arguments.chars or job.unread.size)
        return report(_running(job))
    processes.drop_note(job)
    return report(f"[{job.ending}]")


async def _type_and_wait(call: Call, job: ShellJob, chars: str) -> None:
    if chars == "\x03":
        job.process.interrupt()
    elif chars and not job.ended.is_set():
        await job.process.write(chars.encode())

    async def until_steered() -> None:
        await call.turn.inbox.wait_for_input()
        waiting.cancel_scope.cancel()

    async with trio.open_nursery() as waiting:
        waiting.start_soon(until_steered)
        await job.ended.wait()
        waiting.cancel_scope.cancel()


def _wait_for(job: ShellJob, arguments: WriteStdin) -> float:
    """A model that polls a silent job gets the long wait, and so pays for no more requests."""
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
    """Output comes first and bare, and a status only where it says something."""
    output = job.unread.take(limit, call.journal.redactor, final=job.ended.is_set())
    code = job.process.returncode if job.ended.is_set() else None
    remarks = [*job.process.notes, status] if job.ended.is_set() else [status]
    text = "\n".join(filter(None, [output.removesuffix("\n"), *remarks]))
    failed = cut or bool(code)
    shown = replace(
        item,
        status="failed" if failed else "completed",
        aggregated_output=output,
        exit_code=code,
        duration_ms=round((time.monotonic() - began) * 1000),
        process_id=None if job.number is None else str(job.number),
    )
    return ToolOutput(text if any(remarks) else output or "The command succeeded.", failed, shown)


def _running(job: ShellJob) -> str:
    return f"{notes.STILL_RUNNING} {job.number}]"


def _widened(permissions: Permissions, grant: Grant) -> Permissions:
    if grant.unconfined:
        return permissions.unconfined()
    return granting(permissions, grant.paths, grant.hosts) if grant else permissions


def _limit(call: Call, tokens: int | None) -> int:
    if not tokens:
        return call.output_limit
    return min(call.output_limit, max(tokens, 25) * BYTES_PER_TOKEN)


def _seconds(milliseconds: int) -> float:
    return min(max(milliseconds / 1000, 0.25), _LONGEST_WAIT)


EXEC_COMMAND = Tool(
    "exec_command",
    "Run a shell command. The exit code is shown unless it is 0. A command that "
    "outlasts yield_time_ms goes on in the background with a session ID; start servers that way, "
    "since `&` dies with its shell. `require_escalated` asks the user for more rights.",
    ExecCommand,
    _exec_command,
)
SIMPLE_EXEC_COMMAND = Tool("exec_command", "Run a shell command.", Script, _simple_exec_command)
WRITE_STDIN = Tool(
    "write_stdin",
    "Type into a background session (\\u0003 is Ctrl-C) and get its new output. With no chars, "
    "wait until it exits or yield_time_ms (default 300000) passes: one long wait, not polls. "
    "You are told anyway when a session ends.",
    WriteStdin,
    _write_stdin,
    gate="none",
)
