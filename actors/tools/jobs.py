"""Every command of a session, from its start, and the output that the model has yet to read.

A task cannot move between nurseries, so the session owns all commands. A call only holds a lease:
when the lease ends, the command is killed, unless the call has made it a background job.
"""

import codecs
import itertools
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial

import trio
from msgspec.structs import replace

from triode.actors.sandbox import Command, Denial, Process, Sandbox, explain_denial
from triode.actors.sandbox.forwarding import Servers
from triode.actors.system.faults import contained, start_contained
from triode.actors.tools.capture import LEAST_FOLDED_BYTES, Capture, Log
from triode.actors.transcript_writer import Journal
from triode.pipeline.errors import TriodeError
from triode.pipeline.folding import prints_a_log
from triode.pipeline.history import Message
from triode.pipeline.output import OutputThrottle, without_colours
from triode.pipeline.policy.permissions import Permissions
from triode.pipeline.prompt import notes
from triode.pipeline.protocol.base import Empty
from triode.pipeline.protocol.notifications import CommandOutputDelta, JobListening, JobsUpdated
from triode.pipeline.protocol.requests import Terminated
from triode.pipeline.protocol.threads import BackgroundJob
from triode.pipeline.redaction import Redactor, StreamRedactor
from triode.pipeline.secrets import LONGEST_SECRET
from triode.pipeline.transcript.records import ConnectionRecord

MAX_JOBS = 64
_MAX_BLOCKS_REPORTED = 5
_TAIL_BYTES = 2000
_KEPT_BYTES = _TAIL_BYTES + LONGEST_SECRET
_STOPPED_CODES = (130, 143)  # How a shell reports SIGINT and SIGTERM.


class ShellJob:
    """One running command. It is a background job once it has a `number`."""

    def __init__(
        self,
        item_id: str,
        command: Command,
        permissions: Permissions,
        process: Process,
        unread: Capture,
    ) -> None:
        self.item_id = item_id
        self.command = command
        self.process = process
        self.unread = unread
        self.number: int | None = None  # Given when it becomes a background job.
        self.watcher: str | None = item_id  # The id of the item that shows its output live.
        self.ended = trio.Event()
        self.stopped_by_user = False
        self.got_ctrl_c = False  # In the last input that it was sent.
        self.quiet = False  # The last wait for it ended with no new output.
        self.no_grant_reason: str | None = None  # Why none would be given, as in plan mode.
        self.may_escalate = True  # Something could say yes to a request for more rights.
        self.refusals: dict[str, str] = {}  # By host, the no that was given while it ran.
        self.permissions = permissions
        self.news: list[str] = []  # About its network, until the model has read it.
        self.blocks_reported = 0
        self._tail = b""
        self._relaying = trio.CancelScope()

    def take_output(self, limit: int, redactor: Redactor) -> Log:
        """What has come since the last call of this: for the user, and folded for the model."""
        final = self.ended.is_set()
        if self.unread.size > LEAST_FOLDED_BYTES and prints_a_log(self.command.script):
            text, folded = self.unread.take_log(limit, redactor, final)
        else:
            text = folded = self.unread.take(limit, redactor, final)
        return Log(text, without_colours(folded))  # After the cut, so a flood costs no more.

    def tail(self, redactor: Redactor) -> str:
        before = self._tail[:-_TAIL_BYTES].decode(errors="replace")
        text = self._tail[-_TAIL_BYTES:].decode(errors="replace")
        return StreamRedactor(before).feed(text, redactor, final=self.ended.is_set())

    def denial(self, redactor: Redactor) -> Denial | None:
        """What the sandbox has blocked so far, if that seems to have mattered."""
        process, cwd = self.process, self.command.cwd
        code = 0 if self.stopped_by_user else process.returncode or 0
        blocked = process.blocked_hosts, process.refused_paths
        return explain_denial(self.tail(redactor), code, cwd, self.permissions, *blocked)

    @property
    def refusal(self) -> str:
        """The answers, with their notes, that kept it from the hosts that it tried."""
        answers = map(self.refusals.get, self.process.blocked_hosts)
        return "\n".join(dict.fromkeys(filter(None, answers)))

    def with_hint(self, status: str, redactor: Redactor) -> str:
        """`status`, followed by what the model can do about the `denial`."""
        if not (denial := self.denial(redactor)):
            return status
        reason = self.no_grant_reason
        explanation = denial.message if self.may_escalate else denial.cause
        if self.refusal:  # Advice on how to ask would have the model ask again.
            explanation = f"{denial.cause}\n{self.refusal}"
        hint = f"The sandbox blocked this. {reason}" if reason else explanation
        return f"{status}\n{hint}" if status else hint

    def take_news(self) -> list[str]:
        taken, self.news = self.news, []
        return taken

    @property
    def urls(self) -> tuple[str, ...]:
        """Where the user reaches its servers."""
        servers = self.process.servers
        return tuple(each.url for each in servers.published.values()) if servers else ()

    @property
    def was_stopped(self) -> bool:
        """Whether it ended because the user, the model or one of its commands told it to."""
        code = self.process.returncode if self.ended.is_set() else None
        return bool(code) and (self.stopped_by_user or self.got_ctrl_c or code in _STOPPED_CODES)

    @property
    def ending(self) -> str:
        if self.stopped_by_user:
            return "was stopped by the user"
        return f"exited with code {self.process.returncode}"

    async def wait(self, seconds: float) -> None:
        with trio.move_on_after(seconds):
            await self.ended.wait()

    async def stop(self) -> None:
        """Returns with the whole tree dead and its last output read, even if cancelled."""
        self.process.stop()
        self._relaying.cancel()
        with trio.CancelScope(shield=True):
            await self.ended.wait()

    async def run(self, journal: Journal) -> None:
        try:
            with self._relaying:
                await self._relay(journal)
        finally:
            with trio.CancelScope(shield=True):
                await self.process.aclose()
                async with contained("Reading a command's output"):
                    while data := await self.process.receive_some():
                        self._keep(data)
            self.ended.set()

    async def _relay(self, journal: Journal) -> None:
        decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        throttle, live = OutputThrottle(), StreamRedactor()

        async def show(text: str) -> None:
            if text and self.watcher:
                await journal.stream(CommandOutputDelta(*journal.ids, self.watcher, text))

        while data := await self.process.receive_some():
            earlier = self._tail
            self._keep(data)
            sample, skipped = throttle.sample(data, trio.current_time())
            if skipped:
                before = (earlier + data[: len(data) - len(sample)])[-LONGEST_SECRET:]
                live = StreamRedactor(before.decode(errors="replace"))
            if sample:
                text = live.feed(decoder.decode(sample), journal.redactor)
                await show(f"\n[...]\n{text}" if skipped else text)
        if not throttle.skipping:
            await show(live.feed("", journal.redactor, final=True))

    def _keep(self, data: bytes) -> None:
        self.unread.add(data)
        self._tail = (self._tail + data[-_KEPT_BYTES:])[-_KEPT_BYTES:]


class Jobs:
    """The commands of one session. Closing the session kills them all."""

    def __init__(self, sandbox: Sandbox, journal: Journal, nursery: trio.Nursery) -> None:
        self._sandbox = sandbox
        self._journal = journal
        self._nursery = nursery
        self._numbers = itertools.count(1)
        self._background: dict[int, ShellJob] = {}
        self._notes: dict[int, Message] = {}
        self._tells_output = True

    def tell_output(self, tells: bool) -> None:
        """Whether a note of a job's end quotes its output. Hooks see results, but no notes."""
        self._tells_output = tells

    @asynccontextmanager
    async def lease(
        self, item_id: str, command: Command, permissions: Permissions, limit: int
    ) -> AsyncIterator[ShellJob]:
        """Starts a command, and kills it on exit unless it has become a background job."""

        def note_connection(host: str, port: int, allowed: bool) -> None:
            self._nursery.start_soon(
                self._journal.record, ConnectionRecord(item_id, host, port, allowed)
            )
            if not allowed:
                self._report_blocked(item_id)

        command = replace(command, on_connection=note_connection)
        process = await self._sandbox.spawn(command, permissions)
        unread = Capture(limit, lambda: self._sandbox.output_dir)
        job = ShellJob(item_id, command, permissions, process, unread)
        start_contained(self._nursery, "Following a command", partial(self._own, job))
        try:
            yield job
        finally:
            job.watcher = None
            if job.number is None and not job.ended.is_set():
                await job.stop()

    async def send_to_background(self, job: ShellJob) -> None:
        if len(self._running()) >= MAX_JOBS:
            raise TriodeError(
                f"The command was stopped, since {MAX_JOBS} jobs are running. End some first."
            )
        job.number = next(self._numbers)
        self._background[job.number] = job
        ended = [number for number, old in self._background.items() if old.ended.is_set()]
        for number in ended[:-MAX_JOBS]:
            self._background.pop(number).unread.close()
        if servers := job.process.servers:
            with trio.CancelScope(shield=True):  # The job outlives an interrupt.
                await self._publish_servers(job, servers)
            start_contained(self._nursery, "Forwarding ports", partial(self._follow, job, servers))
        await self._journal.record(self.update())

    def find(self, number: int) -> ShellJob:
        if number not in self._background:
            running = ", ".join(str(job.number) for job in self._running()) or "none"
            raise TriodeError(f"Unknown session ID {number}. Running sessions: {running}.")
        return self._background[number]

    def take_notes(self) -> list[Message]:
        """Notes about the jobs that ended or have news that the model has not read."""
        taken, self._notes = self._notes, {}
        news = ((job.number or 0, job.take_news()) for job in self._running())
        return [*taken.values(), *(notes.job_news(*each) for each in news if each[1])]

    def drop_note(self, job: ShellJob) -> None:
        self._notes.pop(job.number or 0, None)

    def listing(self) -> tuple[BackgroundJob, ...]:
        return tuple(
            BackgroundJob(
                str(j.number),
                j.item_id,
                j.command.script,
                str(j.command.cwd),
                self._tail(j),
                j.urls,
            )
            for j in self._running()
        )

    def update(self) -> JobsUpdated:
        return JobsUpdated(self._journal.thread_id, self.listing())

    async def terminate(self, process_id: str) -> Terminated:
        job = next((job for job in self._running() if str(job.number) == process_id), None)
        if job:
            job.stopped_by_user = True
            await job.stop()
        return Terminated(job is not None)

    async def terminate_all(self) -> Empty:
        async with trio.open_nursery() as stopping:
            for job in self._running():
                stopping.start_soon(self.terminate, str(job.number))
        return Empty()

    async def leave_notes(self) -> None:
        """Tells the model that its jobs have ended, or it would count on them after a resume."""
        stopped = (
            notes.job_ended(
                job.number or 0,
                job.command.script,
                "ended with triode",
                self._tail(job) if self._tells_output else "",
            )
            for job in self._running()
        )
        await self._journal.add_history(*self.take_notes(), *stopped)

    def close(self) -> None:
        for job in self._background.values():
            job.unread.close()

    def _tail(self, job: ShellJob) -> str:
        return job.tail(self._journal.redactor)

    def _running(self) -> list[ShellJob]:
        return [job for job in self._background.values() if not job.ended.is_set()]

    def _report_blocked(self, item_id: str) -> None:
        """A server may first need a host long after its turn, when nobody can be asked."""
        for job in (job for job in self._running() if job.item_id == item_id):
            for host in job.process.blocked_hosts[job.blocks_reported : _MAX_BLOCKS_REPORTED]:
                job.blocks_reported += 1
                news = job.refusals.get(host) or notes.job_blocked(host, job.may_escalate)
                job.news += [news] * (news not in job.news)
                warning = f"The sandbox blocked job {job.number} from reaching {host}."
                self._nursery.start_soon(self._journal.warn, warning)

    async def _follow(self, job: ShellJob, servers: Servers) -> None:
        while await servers.wait_for_new():
            if await self._publish_servers(job, servers):
                await self._journal.record(self.update())

    async def _publish_servers(self, job: ShellJob, servers: Servers) -> bool:
        """Forwards the job's new ports, and tells the user and the model. True if it had any."""
        published = []
        async with contained("Forwarding ports"):
            published = await servers.publish_new()
        root = self._journal.root  # Clients may not be following a sub-agent's thread.
        for each in published:
            job.news.append(notes.server_opened(each.port, each.url, each.remark))
            event = JobListening(root.thread_id, str(job.number), each.port, each.url, each.remark)
            await root.record(event)
        return bool(published)

    async def _own(self, job: ShellJob) -> None:
        await job.run(self._journal)
        if job.number is not None:
            output = "\n".join([without_colours(self._tail(job)), *job.process.notes])
            output = job.with_hint(output, self._journal.redactor)
            told = output if self._tells_output else "Read its output with write_stdin."
            self._notes[job.number] = notes.job_ended(
                job.number, job.command.script, job.ending, told
            )
            await self._journal.record(self.update())
        await self._journal.warn(*job.process.warnings)


@asynccontextmanager
async def open_jobs(sandbox: Sandbox, journal: Journal) -> AsyncIterator[Jobs]:
    async with trio.open_nursery() as nursery:
        jobs = Jobs(sandbox, journal, nursery)
        try:
            yield jobs
        finally:
            await jobs.leave_notes()
            nursery.cancel_scope.cancel()
    jobs.close()
