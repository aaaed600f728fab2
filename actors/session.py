"""Wires the actors of one loaded thread. This is the whole nursery tree:

app server                    actors/server/app_server.py
├─ connections                a reader and a writer for each client on stdio or a socket
├─ services                   providers, sandboxes, MCP servers: the last to stop
├─ handlers                   a task for each request that no session handles: the first to stop
└─ session, one per thread    actors/session.py
   ├─ transcript writer       outlasts the rest, so whatever ends is still recorded
   ├─ model link              connections to providers; a WebSocket stays open between turns
   ├─ sandbox                 confines commands; has the supervisors, proxy and temp folder
   ├─ jobs                    every command, from its start; they are killed with the session
   ├─ ssh                     to the executor, if the commands run on another machine
   ├─ extensions              hooks, skills, memory, MCP: outside every turn
   ├─ compactor               summarises old history while turns go on
   └─ turn controller         reads submissions, also while a turn runs
      └─ turn                 an interrupt cancels this scope
         ├─ stream reader     one per step: a request in, the response's events out
         ├─ tool pool         one per step: a task for each call
         ├─ side tasks        commands that the user typed
         └─ sub-agents        whole sessions, so they end with the turn

Within a session, the nesting in `run_session` is the order of shutdown, read from the inside out.
"""

from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager
from typing import TYPE_CHECKING

import trio
from msgspec import Struct

from triode.actors.code_mode.tools import CodeMode
from triode.actors.compactor import ContextWindow, SummaryJob, run_compactor
from triode.actors.config.secrets import Secrets
from triode.actors.extensions.goals.keeper import GoalKeeper
from triode.actors.extensions.mcp.pool import ServerPool, open_server_pool
from triode.actors.extensions.registry import open_extensions
from triode.actors.patching.locks import PathLocks
from triode.actors.providers.model import open_model_link
from triode.actors.providers.shared import Providers, open_providers
from triode.actors.sandbox import Sandboxes, open_sandbox, open_sandboxes
from triode.actors.storage.store import TranscriptFile
from triode.actors.storage.unsaved import Unsaved, open_unsaved
from triode.actors.subagents.manager import SubAgents
from triode.actors.system.faults import warn_of_faults
from triode.actors.tools.grants import Grants
from triode.actors.tools.jobs import open_jobs
from triode.actors.tools.patch import Editor
from triode.actors.tools.read import Reader
from triode.actors.tools.shell import Shell
from triode.actors.tools.toolbox import BoundTools
from triode.actors.transcript_writer import Journal, JournalEntry, Publish, write_transcript
from triode.actors.turn.machine_slot import open_machine_slot
from triode.actors.turn.resources import Parent, SessionResources
from triode.actors.turn_controller import Submission, TaskStart, TurnController
from triode.pipeline.config.settings import Caller
from triode.pipeline.transcript.state import ThreadState

if TYPE_CHECKING:
    from triode.actors.subagents.agent import SubAgentSession

# Enough for a full pool of calls to report at once without waiting for the writer.
_JOURNAL_BUFFER = 64


class Services(Struct, frozen=True):
    """What all the sessions of one app server share."""

    providers: Providers
    sandboxes: Sandboxes
    mcp: ServerPool
    path_locks: PathLocks
    unsaved: Unsaved


@asynccontextmanager
async def open_services() -> AsyncIterator[Services]:
    async with (
        open_unsaved() as unsaved,
        open_providers() as providers,
        open_sandboxes() as sandboxes,
        open_server_pool(sandboxes.supervisor_host) as mcp,
    ):
        yield Services(providers, sandboxes, mcp, PathLocks(), unsaved)


class _Inherited(Struct, frozen=True):
    """What a sub-agent's session takes from its parent, and from the user's own session."""

    parent: Parent
    root: SessionResources
    subagents: SubAgents


async def run_session(
    services: Services,
    caller: Caller,
    state: ThreadState,
    file: TranscriptFile | None,
    submissions: trio.MemoryReceiveChannel[Submission],
    publish: Publish,
    stop: trio.CancelScope,
    inherited: _Inherited | None = None,
) -> None:
    """Runs until `stop` is cancelled, which interrupts the turn and then shuts down in order."""
    thread_id, path = state.header.id, file.path if file else None
    root = inherited.root if inherited else None
    owner = root.sandbox.owner_for_subagents if root else None
    to_writer, entries = trio.open_memory_channel[tuple[JournalEntry, ...]](_JOURNAL_BUFFER)
    to_compactor, summary_jobs = trio.open_memory_channel[SummaryJob](0)
    secrets = root.secrets if root else Secrets(caller.home)
    journal = Journal(state, to_writer, secrets, path, root.journal if root else None)
    warn_of_faults.set(journal.warn)
    goals = GoalKeeper(journal)

    async def run_subagent(request: "SubAgentSession") -> None:
        await _run_subagent(services, request, _Inherited(request.parent, session, subagents))

    async def write() -> None:
        try:
            await write_transcript(thread_id, file, entries, publish)
        finally:
            if file:
                services.unsaved.keep(file)

    subagents = SubAgents(
        caller.home,
        journal,
        services.sandboxes,
        services.unsaved,
        secrets,
        run_subagent,
        inherited.subagents if inherited else None,
    )
    async with trio.open_nursery() as recording:
        recording.start_soon(write)
        async with (
            to_writer,
            open_model_link(services.providers, thread_id) as models,
            open_sandbox(services.sandboxes, caller, thread_id, owner) as sandbox,
            open_jobs(sandbox, journal) as jobs,
            open_machine_slot(journal, secrets) as machine,
            open_extensions(
                journal,
                sandbox,
                secrets,
                services.sandboxes.supervisor_host,
                services.mcp,
                goals,
                machine.machine,
                root.extensions if root else None,
            ) as extensions,
            aclosing(subagents),
        ):
            code_mode = CodeMode(sandbox, secrets)
            editor = Editor(services.path_locks, secrets, sandbox)
            shell = Shell(sandbox, jobs, secrets)
            session = SessionResources(
                journal=journal,
                models=models,
                sandbox=sandbox,
                jobs=jobs,
                machine=machine,
                tools=BoundTools(shell, editor, Reader(secrets, sandbox), code_mode.tools),
                code_mode=code_mode,
                context_window=ContextWindow(journal, to_compactor, extensions.on_compaction),
                extensions=extensions,
                goals=goals,
                secrets=secrets,
                grants=root.grants if root else Grants(journal),
                parent=inherited.parent if inherited else None,
                stop=stop,
            )
            with stop:
                async with trio.open_nursery() as working:
                    working.start_soon(run_compactor, journal, summary_jobs)
                    await TurnController(session, subagents, caller, working).serve(submissions)


async def _run_subagent(
    services: Services, request: "SubAgentSession", inherited: _Inherited
) -> None:
    """A sub-agent's session gets one submission, which starts its turn."""
    to_session, submissions = trio.open_memory_channel[Submission](1)
    start = TaskStart(request.task, request.output_schema)
    to_session.send_nowait(Submission(start, request.started))
    caller = request.parent.settings.caller
    await run_session(
        services,
        caller,
        request.state,
        request.file,
        submissions,
        request.publish,
        request.stop,
        inherited,
    )
