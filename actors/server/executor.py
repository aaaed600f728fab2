"""`triode executor`: the other machine's side of a thread that runs over ssh (`actors/ssh`).

It is a session with no model and no transcript. It has a session's sandbox, jobs, tools, approvals
and undo, and what their `Journal` is told goes over the connection. When that ends, for whatever
reason, so does every command, and the open turn is completed so that it can still be undone.
"""

import math
import time
from collections.abc import AsyncIterable, Iterable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import trio
from msgspec.structs import replace

from triode.actors.config.agents_md import documents_in
from triode.actors.config.hooks import hook_sources
from triode.actors.config.load import load_settings
from triode.actors.config.rules import load_rules, with_rule_hosts
from triode.actors.config.secrets import Secrets
from triode.actors.extensions.folder_instructions import FolderInstructions
from triode.actors.extensions.goals.watched import fingerprints
from triode.actors.extensions.project_facts import project_facts
from triode.actors.sandbox import Sandbox, open_sandbox
from triode.actors.server.app_server import open_app_server
from triode.actors.server.connection import Connection
from triode.actors.server.methods import handler_for
from triode.actors.ssh import messages
from triode.actors.ssh.link import Link
from triode.actors.system.faults import contained, warn_of_faults
from triode.actors.tools.approvals import Approvals
from triode.actors.tools.grants import Grants
from triode.actors.tools.jobs import Jobs, open_jobs
from triode.actors.tools.patch import Editor, HeredocPatch
from triode.actors.tools.read import Reader
from triode.actors.tools.shell import Shell
from triode.actors.tools.tool import Call, CallContext, Tool, ToolOutput
from triode.actors.transcript_writer import Flush, Journal, JournalEntry
from triode.actors.undo.recorder import TurnRecorder
from triode.actors.undo.workspace import workspace_root
from triode.pipeline.config.environments import LOCAL
from triode.pipeline.config.settings import Caller, Requirements, Settings
from triode.pipeline.errors import TriodeError
from triode.pipeline.history import Message, ToolCall, text_of
from triode.pipeline.models.facts import UNKNOWN, Target
from triode.pipeline.paths import folders_up_to
from triode.pipeline.policy.rules import Rules
from triode.pipeline.protocol import files, requests
from triode.pipeline.protocol.base import Empty
from triode.pipeline.protocol.environments import FolderRequest
from triode.pipeline.protocol.questions import Approval, ApprovalRequest, CommandApproval
from triode.pipeline.redaction import Redactor
from triode.pipeline.transcript import records
from triode.pipeline.transcript.state import ThreadState
from triode.pipeline.turn_config import TurnConfig
from triode.pipeline.undo.diff import redacted_diff
from triode.pipeline.undo.steps import UndoError
from triode.version import __version__

_Stored = records.ApprovalRecord | records.ConnectionRecord | records.ChangesRecord


async def serve_executor(
    caller: Caller,
    thread_id: str,
    incoming: trio.abc.ReceiveStream,
    outgoing: trio.abc.SendStream,
    seconds: float,
) -> None:
    """Serves one session until its connection ends, or has been silent for `seconds`."""
    await outgoing.send_all(b"\n%s%s\n" % (messages.GREETING, __version__.encode()))
    link, secrets = Link(incoming, outgoing, seconds), Secrets(caller.home)
    to_sender, entries = trio.open_memory_channel[tuple[JournalEntry, ...]](math.inf)
    header = records.HeaderRecord(records.FORMAT, thread_id, time.time(), "", "exec", __version__)
    journal = Journal(ThreadState(header), to_sender, secrets)
    warn_of_faults.set(journal.warn)
    async with open_app_server() as server, trio.open_nursery() as sending:
        sending.start_soon(_send_entries, entries, link)
        services = server.threads.services
        async with (
            to_sender,
            open_sandbox(services.sandboxes, caller, thread_id) as sandbox,
            open_jobs(sandbox, journal) as jobs,
        ):
            editor = Editor(services.path_locks, secrets, sandbox)
            client = Connection(server, handler_for, caller, sole=True)
            executor = _Executor(client, link, journal, secrets, sandbox, jobs, editor)
            try:
                await link.run(messages.ToExecutor, executor.handle)
            finally:
                link.close(TriodeError("The connection has ended."))
                with trio.CancelScope(shield=True):
                    await jobs.terminate_all()
                    await executor.end_turn(is_interrupted=True)


async def _send_entries(entries: AsyncIterable[tuple[JournalEntry, ...]], link: Link) -> None:
    """In place of the transcript writer. It never waits, so it need not be cancellable."""
    with trio.CancelScope(shield=True):
        async for group in entries:
            for entry in group:
                if isinstance(entry, Flush):
                    entry.reply.send(None)
                elif isinstance(entry, _Stored):
                    link.notify(messages.Recorded(entry))
                elif isinstance(entry, messages.Event):
                    link.notify(entry)


class _Inbox:
    """The turn's inbox, which is on the session's side."""

    def __init__(self, link: Link, journal: Journal) -> None:
        self._link = link
        self._journal = journal
        self._sent: set[str | None] = set()
        self.releases = 0  # They are counted at the other end, and end a wait there.

    def add_note(self, note: Message) -> None:
        self._sent.add(note.topic)
        self._link.notify(messages.Noted(*_notes_of([note], self._journal)))

    def holds(self, topic: str) -> bool:
        return topic in self._sent

    async def wait_for_input(self) -> None:
        await self._link.call(messages.WaitForInput())

    async def wait_for_user(self, steers: bool) -> None:
        await self._link.call(messages.WaitForUser(steers))


class _Turn(NamedTuple):
    context: CallContext
    tools: dict[str, Tool]
    slots: trio.CapacityLimiter


class _Executor:
    _brief: messages.Brief

    def __init__(
        self,
        client: Connection,
        link: Link,
        journal: Journal,
        secrets: Secrets,
        sandbox: Sandbox,
        jobs: Jobs,
        editor: Editor,
    ) -> None:
        self._client = client  # The app server's handlers answer the requests about the folder.
        self._caller = client.caller
        self._link = link
        self._journal = journal
        self._secrets = secrets
        self._sandbox = sandbox
        self._jobs = jobs
        self._shell = Shell(sandbox, jobs, secrets)
        reader = Reader(secrets, sandbox)
        self._file_tools = [*editor.tools(), reader.tool(sees_images=True), reader.view_image]
        self._grants = Grants(journal)
        self._turn: _Turn | None = None
        self._changing_turn = trio.StrictFIFOLock()

    async def handle(self, message: messages.ToExecutor) -> object:
        """Whatever a request had the journal say leaves before its answer."""
        if isinstance(message, messages.Use):
            self._brief = message.brief
            return None
        try:
            return await self._answer(message)
        finally:
            await self._flush()

    async def end_turn(self, is_interrupted: bool) -> None:
        turn, self._turn = self._turn, None
        if turn:
            turn.context.approvals.close()
            self._sandbox.end_turn()
            async with contained("Saving the turn for undo"):
                await turn.context.recorder.finish(lambda: is_interrupted)

    async def _answer(self, request: Any) -> object:
        match request:
            case messages.Describe():
                config = await self._resolve(request.brief)
                self._learn_secrets(config.settings)
                return _description(config, self._journal.redactor)
            case messages.BeginTurn() | messages.EndTurn():
                with trio.CancelScope(shield=True):
                    async with self._changing_turn:
                        await self.end_turn(getattr(request, "is_interrupted", True))
                        if isinstance(request, messages.BeginTurn):
                            return await self._begin_turn(request)
            case messages.RunCall():
                await self._run_call(request)
            case messages.RunForUser():
                await self._run_for_user(request)
            case messages.RunCheck():
                return await self._shell.run_check(self._context(request.terms), request.script)
            case messages.ReadFingerprints():
                read = partial(
                    fingerprints, request.check, self._running.context.config.permissions
                )
                return messages.Fingerprints(
                    await trio.to_thread.run_sync(read, abandon_on_cancel=True)
                )
            case messages.TakeNotes():
                return requests.Page(_notes_of(self._jobs.take_notes(), self._journal))
            case requests.JobsList():
                return requests.Page(self._jobs.listing())
            case requests.JobTerminate():
                return await self._jobs.terminate(request.process_id)
            case requests.JobsClean():
                return await self._jobs.terminate_all()
            case requests.GrantsList() | requests.GrantsAdd() | requests.GrantsRevoke():
                return await self._grants.answer(request, await self._resolve(self._brief))
            case _ if isinstance(request, FolderRequest):
                self._client.caller = caller = self._settings(self._brief).caller
                if isinstance(request, files.FuzzyFileSearch):
                    request = replace(request, roots=(str(caller.cwd),))
                else:
                    request = replace(request, cwd=str(caller.cwd))
                return await handler_for(request)(self._client, request)
            case _:
                return await self._answer_about_undo(request, self._settings(self._brief))
        return Empty()

    async def _answer_about_undo(self, request: object, settings: Settings) -> object:
        from triode.actors.undo.reversal import Reversal
        from triode.actors.undo.store import UndoStore
        from triode.actors.undo.turn_diffs import diff_of, further_part

        async def store(record: records.UndoRecord) -> None:
            await self._link.call(messages.StoreUndo(record))

        async def redacted(diff: str) -> str:
            self._learn_secrets(settings)
            await self._secrets.prepare()
            return redacted_diff(diff, self._secrets.redactor.redact)

        match request:
            case messages.Reverse():
                reversal = Reversal(settings.caller, False, store)
                return await reversal.run(list(request.turns), request.undoing, request.options)
            case messages.ReadDiff():
                try:
                    diff, left_out = await diff_of(request.turn, settings)
                except UndoError as error:
                    return messages.TurnsDiff("", 0, str(error))
                return messages.TurnsDiff(await redacted(diff), left_out)
            case messages.ReadDiffPart():
                part = await further_part(request.turn_id, request.part, settings)
                return replace(part, diff=await redacted(part.diff))
        assert isinstance(request, messages.ListJournals)
        kept = UndoStore(settings.caller.home).journals()
        return requests.Page(tuple(name for name in request.names if name in kept))

    def _learn_secrets(self, settings: Settings) -> None:
        if self._turn is None:  # A turn keeps its own settings.
            self._secrets.configure(settings)

    def _settings(self, brief: messages.Brief) -> Settings:
        """This machine's own files count too, and so does its administrator."""
        caller = self._caller
        cwd = caller.locate(brief.cwd)
        if not cwd.is_dir():
            raise TriodeError(f"The other machine has no folder {cwd}.")
        overrides = brief.overrides | {"environment": LOCAL, "collaboration_mode": "default"}
        if brief.is_untrusted:
            overrides["projects"] = {str(cwd.resolve()): {"trust_level": "untrusted"}}
        settings = load_settings(replace(caller, cwd=cwd.resolve(), overrides=overrides))
        if brief.requirements not in (Requirements(), settings.requirements):
            if settings.requirements != Requirements():
                raise TriodeError(
                    "Both machines have a requirements.toml, and triode cannot combine two that "
                    "differ."
                )
            settings = replace(settings, requirements=brief.requirements)
        return replace(settings, read_only_reason=brief.read_only_reason)

    async def _resolve(self, brief: messages.Brief) -> TurnConfig:
        settings = self._settings(brief)
        own = await trio.to_thread.run_sync(load_rules, settings, abandon_on_cancel=True)
        settings = with_rule_hosts(settings, own)
        permissions = self._sandbox.permissions(settings)
        folders = folders_up_to(settings.caller.cwd, settings.project)[::-1]
        documents, warnings = documents_in(folders, settings, permissions)
        facts = replace(UNKNOWN, small=brief.is_small_model)
        return TurnConfig(
            settings=settings,
            permissions=permissions,
            rules=Rules.joined([brief.rules, own]),
            provider_id="",
            target=Target(wire="responses", model="", issuer="", thread_id="", facts=facts),
            shell=await self._sandbox.shell(settings),
            documents=tuple(documents),
            warnings=(*settings.warnings, *own.warnings, *warnings, *_unused_hooks(settings)),
        )

    async def _begin_turn(self, request: messages.BeginTurn) -> messages.Begun:
        config, journal = await self._resolve(request.brief), self._journal
        settings = config.settings
        self._sandbox.configure(settings)
        self._secrets.configure(settings)
        self._jobs.tell_output(request.tells_output)
        await self._grants.configure(settings)
        # The recorder keeps nothing for a thread that has no transcript.
        journal.path = Path() if request.is_stored else None
        await journal.record(records.TurnStartRecord(request.turn_id, time.time()))
        # A "cancel" interrupts the turn on the session's side.
        approvals = Approvals(config, journal, self._grants, self._ask, lambda: None)
        recorder = TurnRecorder(request.turn_id, settings, journal, self._secrets)
        context = CallContext(
            config,
            journal,
            approvals,
            recorder,
            _Inbox(self._link, journal),
            0,
            check_elsewhere=lambda rewrites: self._link.call(messages.CheckRewrites(rewrites)),
        )
        tools = [*self._shell.tools(request.brief.is_small_model, True), *self._file_tools]
        slots = trio.CapacityLimiter(settings.config.max_parallel_tools)
        self._turn = _Turn(context, {tool.name: tool for tool in tools}, slots)
        self._sandbox.prepare(approvals.permissions)
        wanted = request.wants_facts and settings.config.project_facts
        facts = await project_facts(config, journal.redactor) if wanted else ()
        return messages.Begun(str(workspace_root(settings)), _notes_of(facts, journal))

    @property
    def _running(self) -> _Turn:
        if self._turn is None:
            raise TriodeError("No turn is running on the other machine.")
        return self._turn

    def _context(self, terms: messages.CallTerms) -> CallContext:
        return replace(self._running.context, **msgspec.structs.asdict(terms))

    async def _run_call(self, request: messages.RunCall) -> None:
        tool = self._running.tools[request.tool]
        kind = HeredocPatch if request.kind == HeredocPatch.__name__ else tool.arguments
        arguments = msgspec.convert(request.arguments, kind)
        requested = ToolCall(request.call_id, tool.name, "")
        call = Call(self._context(request.terms), requested, self._running.slots)
        output, raised = None, False
        try:
            await self._secrets.prepare()
            output = await tool.run(call, arguments)
            await FolderInstructions().after_call(call, tool, arguments, output)
            await self._secrets.refresh(output.text)
        except Exception as error:
            output, raised = await call.failure_from(error), True
        finally:
            if output := output or call.interruption():
                await self._send_output(request.key, output, raised)

    async def _run_for_user(self, request: messages.RunForUser) -> None:
        said: list[str] = []
        context = self._context(request.terms)
        seconds = math.inf if request.seconds is None else request.seconds
        try:
            await self._shell.run_for_user(context, request.script, seconds, said.append)
        finally:
            await self._send_output(request.key, ToolOutput("".join(said)), False)

    async def _send_output(self, key: str, output: ToolOutput, raised: bool) -> None:
        """Only this side knows the secrets in this machine's files and variables."""
        redactor = self._journal.redactor
        output = replace(
            output,
            text=redactor.redact(output.text),
            notice=redactor.redact(output.notice),
            item=output.item and redactor.redact_item(output.item),
        )
        await self._flush()
        self._link.notify(messages.Output(key, output, raised))

    async def _ask(self, request: ApprovalRequest, action: str) -> Approval:
        await self._flush()
        if isinstance(request, CommandApproval):
            return await self._link.call(messages.Ask(action, command=request))
        return await self._link.call(messages.Ask(action, patch=request))

    async def _flush(self) -> None:
        with trio.CancelScope(shield=True):
            await self._journal.flush()


def _unused_hooks(settings: Settings) -> list[str]:
    return [
        f"{file}: its hooks do not run, since hooks come from the folder where you started triode."
        for file in dict.fromkeys(hook_sources(settings))
    ]


def _description(config: TurnConfig, redactor: Redactor) -> messages.Description:
    permissions = config.permissions
    return messages.Description(
        str(config.cwd),
        str(permissions.shown_path(config.cwd)),
        str(config.project),
        str(permissions.shown_home),
        config.shell,
        permissions.describe(),
        tuple((str(each.path), redactor.redact(each.text)) for each in config.documents),
        tuple(map(redactor.redact, config.warnings)),
    )


def _notes_of(notes: Iterable[Message], journal: Journal) -> tuple[messages.Note, ...]:
    """They do not pass through this side's `Journal`, which would have redacted them."""
    redact = journal.redactor.redact
    return tuple(messages.Note(n.topic or "", redact(text_of(n.content))) for n in notes)
