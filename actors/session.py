"""Wires the actors of one loaded thread. This is the whole nursery tree:

app server                    actors/server/app_server.py
├─ connections                a reader and a writer for each client on stdio or a socket
├─ services                   providers, sandboxes, undo stores, MCP servers: the last to stop
├─ handlers                   a task for each request that is not a session's own: the first to stop
└─ session, one per thread    actors/session.py
   ├─ transcript writer       outlasts the rest, so whatever ends is still recorded
   ├─ model link              connections to providers; a WebSocket stays open between turns
   ├─ cage                    the sandbox, its proxy and its temp folder
   ├─ processes               every command, from its start; they die with the session
   ├─ extensions              hooks, skills, links to MCP servers: outside every turn
   ├─ compactor               summarises old history while turns go on
   └─ turn controller         reads submissions, also while a turn runs
      └─ turn                 to interrupt is to cancel this scope
         ├─ stream reader     one per step: bytes in, items and deltas out
         ├─ tool pool         one per step: a task for each call
         ├─ errands           undo's early checkpoint, and commands that the user typed
         └─ sub-agents        whole sessions, so they end with the turn

Within a session, the nesting in `run_session` is the order of shutdown, read from the inside out.
"""

import trio

from triode.actors.compactor import ContextWindow, SummaryJob, run_compactor
from triode.actors.config.secrets import Secrets
from triode.actors.extensions.registry import open_extensions
from triode.actors.providers.model import open_model_link
from triode.actors.sandbox import open_sandbox
from triode.actors.storage.store import TranscriptFile
from triode.actors.system.faults import warn_of_faults
from triode.actors.tools.jobs import open_jobs
from triode.actors.transcript_writer import Journal, JournalEntry, Publish, write_transcript
from triode.actors.turn.resources import Services, SessionResources
from triode.actors.turn.turn import Parent
from triode.actors.turn_controller import Submission, TurnController
from triode.pipeline.config.settings import Caller
from triode.pipeline.transcript.state import ThreadState

# Enough for a full pool of calls to report at once without waiting for the writer.
_JOURNAL_BUFFER = 64


async def run_session(
    services: Services,
    caller: Caller,
    state: ThreadState,
    file: TranscriptFile | None,
    submissions: trio.MemoryReceiveChannel[Submission],
    publish: Publish,
    stop: trio.CancelScope,
    parent: Parent | None = None,
) -> None:
    """Runs until `stop` is cancelled, which interrupts the turn and then winds down in order."""
    thread_id = state.header.id
    to_writer, entries = trio.open_memory_channel[tuple[JournalEntry, ...]](_JOURNAL_BUFFER)
    to_compactor, summary_jobs = trio.open_memory_channel[SummaryJob](0)
    secrets = parent.root.around.secrets if parent else Secrets(caller.home)
    journal = Journal(state, to_writer, secrets)
    warn_of_faults.set(journal.warn)

    async with trio.open_nursery() as recording:
        recording.start_soon(write_transcript, thread_id, file, entries, publish)
        async with (
            to_writer,
            open_model_link(services.providers, thread_id) as link,
            open_sandbox(services.sandboxes, caller, thread_id) as sandbox,
            open_jobs(sandbox, journal) as processes,
            open_extensions() as extensions,
        ):
            room = ContextWindow(journal, to_compactor)
            path = file.path if file else None
            around = SessionResources(
                services,
                journal,
                link,
                sandbox,
                processes,
                room,
                extensions,
                secrets,
                path,
                parent,
                stop,
            )
            with stop:
                async with trio.open_nursery() as working:
                    working.start_soon(run_compactor, journal, summary_jobs)
                    await TurnController(around, caller, working).serve(submissions)
