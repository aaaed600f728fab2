"""Memory: notes on a project that outlast a thread, and a search of its past threads.

The notes are one Markdown file in triode's home, which the user may edit.
"""

import os
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Annotated

import trio
from msgspec import Meta, Struct

from triode.actors.config.project import notes_file
from triode.actors.extensions.base import Extension, PromptContribution
from triode.actors.system.faults import start_contained
from triode.actors.system.files import read_text, update_text
from triode.actors.tools.approvals import Declined
from triode.actors.tools.tool import Call, Tool, ToolOutput, run_shown
from triode.actors.transcript_writer import Journal
from triode.pipeline import memory
from triode.pipeline.config.settings import Settings
from triode.pipeline.errors import TriodeError
from triode.pipeline.history import Message, ToolCall
from triode.pipeline.output import HeadAndTail
from triode.pipeline.prompt.context import Layers
from triode.pipeline.prompt.notes import note
from triode.pipeline.protocol.items import UserMessage
from triode.pipeline.protocol.threads import TurnStatus
from triode.pipeline.turn_config import TurnConfig

if TYPE_CHECKING:
    from triode.actors.extensions.past_threads import PastThreads

CONTEXT_BYTES = 4000
_INDEX_AFTER_SECONDS = 2
_OFFER_LESSON = (
    "If that corrects you in a way that will hold in future threads, end your answer by offering "
    "a one-line note of it. Save it with save_memory only once the user agrees."
)


class Memory(Extension):
    """Puts the notes in the prompt, offers the tools, and keeps the search's index up to date."""

    def __init__(self, journal: Journal, nursery: trio.Nursery) -> None:
        self._journal = journal
        self._nursery = nursery
        self._on = True
        self._attended: Settings | None = None  # None for a sub-agent or a headless run.
        self._indexing = trio.CancelScope()

    async def configure(self, config: TurnConfig) -> PromptContribution:
        options = config.settings.config
        self._on = options.memories.use_memories
        is_attended = self._on and not (config.role or options.headless)
        self._attended = config.settings if is_attended else None
        # A sub-agent's worktree is not a project of its own, so it gets the user's notes.
        try:
            layers: Layers = {"memory": notes_layer(config.root.settings)} if self._on else {}
        except TriodeError as error:
            return PromptContribution(warnings=(f"Memory skipped: {error}",))
        return PromptContribution(layers)

    def tools(self) -> tuple[Tool, ...]:
        return TOOLS if self._on else ()

    async def on_input(self, typed: UserMessage) -> Sequence[Message]:
        may_save = self._attended and self._attended.config.sandbox_mode != "read-only"
        if not (may_save and memory.is_correction(typed.text)):
            return ()
        has_worked = any(
            isinstance(item, ToolCall) or getattr(item, "role", "") == "assistant"
            for item in self._journal.state.history
        )
        return [note(memory.LESSON, _OFFER_LESSON)] if has_worked else ()

    async def end_turn(self, status: TurnStatus, answer: str | None) -> None:
        self._indexing.cancel()
        if self._attended and os.path.isdir(self._attended.caller.home / "memories"):
            self._indexing = trio.CancelScope()
            index = partial(self._index, self._attended, self._indexing)
            start_contained(self._nursery, "Indexing past threads", index)

    async def _index(self, settings: Settings, scope: trio.CancelScope) -> None:
        with scope, suppress(TriodeError):  # The next search reports it.
            await trio.sleep(_INDEX_AFTER_SECONDS)
            from triode.actors.extensions.past_threads import PastThreads

            await PastThreads(settings).index_if_used()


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


class SaveMemory(Struct, frozen=True, omit_defaults=True):
    note: Annotated[str, Meta(max_length=1000, description="One lasting fact. No secrets.")] = ""
    replaces: Annotated[str, Meta(description="Words of one earlier note, to remove it.")] = ""


class SearchThreads(Struct, frozen=True, omit_defaults=True):
    query: Annotated[str, Meta(max_length=1000, description="A question, or words of the text.")]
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


def _past_threads(call: Call) -> "PastThreads":
    from triode.actors.extensions.past_threads import PastThreads

    return PastThreads(call.config.root.settings, call.journal.root.thread_id)


async def _search_threads(call: Call, arguments: SearchThreads) -> ToolOutput:
    search = partial(
        _past_threads(call).search, arguments.query, arguments.limit, call.journal.state.history[:]
    )
    return await run_shown(call, "search_threads", arguments, search)


async def _read_thread(call: Call, arguments: ReadThread) -> ToolOutput:
    read = partial(_past_threads(call).read, arguments.thread, arguments.entry, call.output_limit)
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
        "Search this project's notes and past threads (earlier conversations or sessions), "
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
