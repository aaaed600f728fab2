"""Where a thread's sub-agents are kept while they are not loaded: apart from users' threads."""

import time
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path

import msgspec
import trio
from msgspec.structs import replace

from triode.actors.storage.store import ThreadStore, TranscriptFile
from triode.actors.system.clock import new_id
from triode.actors.system.files import private_folder, read_text, replace_file
from triode.actors.system.trees import remove_tree
from triode.pipeline.errors import TriodeError
from triode.pipeline.history import Item
from triode.pipeline.subagents import StoredAgent, StoredAgents
from triode.pipeline.transcript.records import FORMAT, Conversation, HeaderRecord
from triode.pipeline.transcript.state import ThreadState
from triode.version import __version__

_MAX_ROSTER_BYTES = 2**28


class Archive:
    def __init__(self, home: Path, thread_id: str, ephemeral: bool) -> None:
        self.worktrees = home / "worktrees" / thread_id
        self._store = ThreadStore(home / "subagents" / thread_id)
        self._roster = self._store.home / "roster.json"
        self._ephemeral = ephemeral
        self._in_memory: dict[str, ThreadState] = {}

    def members(self) -> Iterator[StoredAgent]:
        """Any that were running when their process died count as interrupted."""
        text = read_text(self._roster, _MAX_ROSTER_BYTES)
        try:
            members = msgspec.json.decode(text, type=StoredAgents).members if text else ()
        except msgspec.DecodeError as error:
            raise TriodeError(f"{self._roster} cannot be read ({error}). Delete it.") from None
        for member in members:
            if member.summary.status == "running":
                cut_short = replace(member.summary, status="interrupted", message="")
                member = replace(member, summary=cut_short)
            yield member

    def save(self, members: Iterable[StoredAgent]) -> None:
        if not self._ephemeral:
            private_folder(self._roster.parent)
            replace_file(self._roster, msgspec.json.encode(StoredAgents(1, tuple(members))))

    def create(self, cwd: Path, history: tuple[Item, ...]) -> str:
        """Begins a transcript, and returns its id."""
        header = HeaderRecord(FORMAT, new_id(), time.time(), str(cwd), "unknown", __version__)
        state = ThreadState(header)
        inherited = state.state_record(Conversation(history, live_from=len(history)))
        if self._ephemeral:
            state.apply(inherited)
            self._in_memory[header.id] = state
        else:
            with closing(self._store.creating(header.id)) as file:
                file.add([header, inherited])
                file.write()
        return header.id

    @contextmanager
    def opened(self, thread_id: str) -> Iterator[tuple[ThreadState, TranscriptFile | None]]:
        if self._ephemeral:
            yield self._in_memory[thread_id], None
            return
        with closing(self._store.writing(thread_id)) as file:
            with self._store.reading(file.path) as transcript:
                state = transcript.state(transcript.header())
            yield state, file

    async def close(self) -> None:
        if self._ephemeral:
            await trio.to_thread.run_sync(remove_tree, self.worktrees)
