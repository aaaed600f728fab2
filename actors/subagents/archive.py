"""Stores a thread's sub-agents and their transcripts, apart from the user's own threads."""

import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path

import msgspec
from msgspec.structs import replace

from triode.actors.storage.store import ThreadStore, TranscriptFile
from triode.actors.system.clock import new_id
from triode.actors.system.files import private_folder, read_text, replace_file
from triode.pipeline.errors import TriodeError
from triode.pipeline.history import Item
from triode.pipeline.protocol.items import ThreadItem
from triode.pipeline.subagents import StoredAgent, StoredAgents
from triode.pipeline.transcript.reader import Transcript
from triode.pipeline.transcript.records import FORMAT, Conversation, HeaderRecord, ItemRecord
from triode.pipeline.transcript.state import ThreadState
from triode.version import __version__

_MAX_LIST_BYTES = 2**28


class Archive:
    """The stored sub-agents of one thread. Those of an ephemeral thread stay in memory."""

    def __init__(
        self,
        home: Path,
        thread_id: str,
        ephemeral: bool,
        save: Callable[[Path], None] | None = None,
    ) -> None:
        """`save` is as for `ThreadStore`."""
        self.worktrees = home / "worktrees" / thread_id
        self._store = ThreadStore(home / "subagents" / thread_id, save)
        self._list_file = self._store.home / "roster.json"
        self._ephemeral = ephemeral
        self._in_memory: dict[str, ThreadState] = {}

    def stored_agents(self) -> Iterator[StoredAgent]:
        """Agents that were running when their process died count as interrupted."""
        text = read_text(self._list_file, _MAX_LIST_BYTES)
        try:
            stored_agents = msgspec.json.decode(text, type=StoredAgents).members if text else ()
        except msgspec.DecodeError as error:
            raise TriodeError(f"{self._list_file} cannot be read ({error}). Delete it.") from None
        for stored in stored_agents:
            if stored.summary.status == "running":
                interrupted = replace(stored.summary, status="interrupted", message="")
                stored = replace(stored, summary=interrupted)
            yield stored

    def save(self, agents: Iterable[StoredAgent]) -> None:
        if not self._ephemeral:
            private_folder(self._list_file.parent)
            replace_file(self._list_file, msgspec.json.encode(StoredAgents(1, tuple(agents))))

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

    def transcripts(self) -> Iterator[Transcript]:
        """Those of all the stored agents, oldest first."""
        for path in sorted(entry.path for entry in self._store.entries()):
            with self._store.reading(path) as transcript:
                yield transcript

    def joined(self) -> bytes:
        """All their transcripts, one after another, with their images."""
        return b"".join(self._store.blobs.restore(each.data[:]) for each in self.transcripts())

    def items(self, thread_id: str) -> list[ThreadItem]:
        """What the agent has completed. An ephemeral thread stores none of it."""
        if self._ephemeral:
            return []
        with self._store.reading(self._store.find(thread_id)) as transcript:
            return [record.item for record in transcript.select(ItemRecord)]
