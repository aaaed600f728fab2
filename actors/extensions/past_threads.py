"""Searches and reads one project's threads, whose transcripts keep what a compaction drops."""

import math
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

import trio

from triode.actors.config.project import memory_root, notes_file
from triode.actors.search.ranking import embedder_for
from triode.actors.storage.passages import PassageIndex
from triode.actors.storage.store import ThreadStore
from triode.actors.system.files import read_text
from triode.pipeline import memory
from triode.pipeline.config.settings import Settings
from triode.pipeline.errors import TriodeError
from triode.pipeline.history import Item
from triode.pipeline.transcript.reader import Transcript

if TYPE_CHECKING:
    from triode.actors.search.embedding import Embedder

_EMBEDDING_SECONDS = 2  # A search waits this long for the vectors that are missing.


class PastThreads:
    def __init__(self, settings: Settings, own_id: str = "") -> None:
        """The thread `own_id` counts as the project's even if it began elsewhere."""
        self._options = settings.config.memories
        self._store = ThreadStore(settings.caller.home)
        self._notes = notes_file(settings)
        self._index = PassageIndex(self._notes)
        self._root_of = cache(lambda cwd: memory_root(Path(cwd), settings))
        self._root = self._root_of(settings.caller.cwd)
        self._own_id = own_id

    async def search(self, query: str, limit: int, in_view: Sequence[Item] = ()) -> str:
        if not query.strip():
            raise TriodeError("The query is empty.")
        await self._catch_up()
        try:
            embedder = await embedder_for(self._options)
            waiting = await self._embed(embedder, _EMBEDDING_SECONDS)
            remark = f"[{waiting:,} older passages were searched by words only]" * bool(waiting)
        except TriodeError as error:
            embedder, remark = None, f"[searched by words only, since {error}]"
        found = await trio.to_thread.run_sync(
            lambda: self._index.search(query, embedder, limit, memory.not_in(in_view))
        )
        nothing = f"Nothing matches{', apart from what you can already see' * bool(in_view)}."
        shown = [entry.shown(entry.text) for entry in found] or [nothing]
        return "\n\n".join([*shown, remark]).rstrip()

    async def read(self, thread_id: str, start: int, most_bytes: int) -> str:
        def read() -> str:
            with self._store.reading(self._store.find(thread_id)) as transcript:
                if not self._is_ours(transcript):
                    raise TriodeError(f"thread {thread_id} belongs to another project")
                return memory.page(memory.entries_in(transcript), start, most_bytes)

        return await trio.to_thread.run_sync(read, abandon_on_cancel=True)

    async def index_if_used(self) -> None:
        """A project that has never been searched has no index, and costs nothing."""
        if self._index.path.exists():
            await self._catch_up()
            await self._embed(await embedder_for(self._options), math.inf)

    async def _catch_up(self) -> None:
        await trio.to_thread.run_sync(
            self._index.catch_up,
            self._store,
            read_text(self._notes) or "",
            self._is_ours,
            trio.from_thread.check_cancelled,
            abandon_on_cancel=True,
        )

    async def _embed(self, embedder: "Embedder | None", seconds: float) -> int:
        """Returns how many passages still lack a vector."""
        waiting = 0
        with trio.move_on_after(seconds):
            while embedder and (
                waiting := await trio.to_thread.run_sync(self._index.embed_some, embedder)
            ):
                pass
        return waiting

    def _is_ours(self, transcript: Transcript) -> bool:
        header = transcript.header()
        return header.id == self._own_id or self._root_of(header.cwd) == self._root
