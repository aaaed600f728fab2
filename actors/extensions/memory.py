"""Memory: notes on a project that outlast a thread, and a search of its past threads.

The notes are one Markdown file in triode's home, which the user may edit.
"""

import os
from collections.abc import Iterator
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Annotated

import trio
from msgspec import Meta, Struct

from triode.actors.config.project import notes_file
from triode.actors.extensions.base import Extension, PromptContribution
from triode.actors.storage.store import ThreadStore
from triode.actors.system.files import read_text, update_text
from triode.actors.system.project_root import project_top
from triode.actors.tools.approvals import Declined
from triode.actors.tools.tool import Call, Tool, ToolOutput, run_shown
from triode.actors.transcript_writer import Journal
from triode.pipeline import memory
from triode.pipeline.config.settings import Settings
from triode.pipeline.errors import TriodeError
from triode.pipeline.memory import PastEntry
from triode.pipeline.output import HeadAndTail
from triode.pipeline.prompt.context import Layers
from triode.pipeline.transcript.reader import Transcript
from triode.pipeline.turn_config import TurnConfig

CONTEXT_BYTES = 4000


class Memory(Extension):
    """Puts the notes in the prompt, and offers the tools."""

    def __init__(self) -> None:
        self._on = True

    async def configure(self, config: TurnConfig) -> PromptContribution:
        self._on = config.settings.config.memories.use_memories
        # A sub-agent's worktree is not a project of its own, so it gets the user's notes.
        try:
            layers: Layers = {"memory": notes_layer(config.root.settings)} if self._on else {}
        except TriodeError as error:
            return PromptContribution(warnings=(f"Memory skipped: {error}",))
        return PromptContribution(layers)

    def tools(self) -> tuple[Tool, ...]:
        return TOOLS if self._on else ()


def notes_layer(settings: Settings) -> str:
    if not os.path.isdir(settings.caller.home / "memories"):
        return ""
    file = notes_file(settings)
    if not (text := (read_text(file) or "").replace("\r\n", "\n").strip()):
        return ""
    notes = HeadAndTail(CONTEXT_BYTES)
    notes.add(text.encode())
    shown = notes.text(CONTEXT_BYTES, f"all are in {file}")
    return f"Notes kept from earlier work on this project. They may be out of date.\n{shown}"


class PastThreads:
    """This project's threads, read from their transcripts, which keep what compaction drops."""

    def __init__(self, settings: Settings, journal: Journal) -> None:
        self._store = ThreadStore(settings.caller.home)
        self._top_of = cache(lambda cwd: project_top(Path(cwd), settings))
        self._top = self._top_of(settings.caller.cwd)
        self._own_id = journal.root.thread_id
        self._in_context = tuple(journal.state.history)

    async def search(self, query: str, limit: int) -> str:
        def search() -> str:
            return memory.search(self._all_entries(), query, limit, self._in_context)

        return await trio.to_thread.run_sync(search, abandon_on_cancel=True)

    async def read(self, thread_id: str, start: int, most_bytes: int) -> str:
        def read() -> str:
            with self._store.reading(self._store.find(thread_id)) as transcript:
                if not self._is_ours(transcript):
                    raise TriodeError(f"thread {thread_id} belongs to another project")
                return memory.page(memory.entries_in(transcript), start, most_bytes)

        return await trio.to_thread.run_sync(read, abandon_on_cancel=True)

    def _all_entries(self) -> Iterator[PastEntry]:
        for file in sorted(self._store.entries(), key=_changed_at, reverse=True):
            trio.from_thread.check_cancelled()
            # One may be deleted meanwhile, or be no transcript at all.
            with suppress(OSError, TriodeError), self._store.reading(file.path) as transcript:
                if self._is_ours(transcript):
                    yield from memory.entries_in(transcript)

    def _is_ours(self, transcript: Transcript) -> bool:
        header = transcript.header()
        return header.id == self._own_id or self._top_of(header.cwd) == self._top


def _changed_at(file: os.DirEntry[str]) -> float:
    with suppress(OSError):
        return file.stat().st_mtime
    return 0


class SaveMemory(Struct, frozen=True, omit_defaults=True):
    note: Annotated[str, Meta(max_length=1000, description="One lasting fact. No secrets.")] = ""
    replaces: Annotated[str, Meta(description="Words of one earlier note, to remove it.")] = ""


class SearchThreads(Struct, frozen=True, omit_defaults=True):
    query: Annotated[str, Meta(max_length=1000, description="Words that the text would hold.")]
    limit: Annotated[int, Meta(gt=0, le=50)] = 8


class ReadThread(Struct, frozen=True, omit_defaults=True):
    thread: str
    entry: Annotated[int, Meta(ge=0, description="The first to read.")] = 0


async def _save_memory(call: Call, arguments: SaveMemory) -> ToolOutput:
    async def save() -> str:
        settings = call.settings
        if call.config.role:
            raise Declined("A sub-agent cannot save notes. Put it in your answer.")
        if settings.config.sandbox_mode == "read-only":
            raise Declined("Notes cannot be saved while the sandbox is read-only.")
        change = partial(memory.with_note, note=arguments.note, replaces=arguments.replaces)
        await trio.to_thread.run_sync(update_text, notes_file(settings), change)
        return f"Saved in {notes_file(settings)}."

    return await run_shown(call, "save_memory", arguments, save)


async def _search_threads(call: Call, arguments: SearchThreads) -> ToolOutput:
    past = PastThreads(call.config.root.settings, call.journal)
    search = partial(past.search, arguments.query, arguments.limit)
    return await run_shown(call, "search_threads", arguments, search)


async def _read_thread(call: Call, arguments: ReadThread) -> ToolOutput:
    past = PastThreads(call.config.root.settings, call.journal)
    read = partial(past.read, arguments.thread, arguments.entry, call.output_limit)
    return await run_shown(call, "read_thread", arguments, read)


TOOLS = (
    Tool(
        "save_memory",
        "Remember a note for future threads in this project, or correct or forget one.",
        SaveMemory,
        _save_memory,
        "independent",
    ),
    Tool(
        "search_threads",
        "Search the history of this project's past threads (earlier conversations or sessions), "
        "and what compaction dropped from this one.",
        SearchThreads,
        _search_threads,
        "independent",
    ),
    Tool(
        "read_thread",
        "Read on in a past thread from an entry that search_threads found.",
        ReadThread,
        _read_thread,
        "independent",
    ),
)
