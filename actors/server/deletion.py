"""Deletes a thread, with everything in triode's home that no other thread uses."""

import os
import re
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from functools import cache
from pathlib import Path

import trio

from triode.actors.providers.attempt import trace_path
from triode.actors.storage.prompt_history import History, PromptEntry
from triode.actors.storage.store import Blobs, ThreadStore
from triode.actors.subagents.worktree import remove_worktrees
from triode.actors.system.files import resolved
from triode.actors.system.git import plain_git
from triode.actors.system.trees import remove_tree
from triode.actors.undo.checkpoints.comparison import migrate
from triode.actors.undo.checkpoints.volumes import CheckpointDirectory
from triode.actors.undo.store import UndoStore, remove_journal
from triode.pipeline.config.schema import Undo
from triode.pipeline.config.settings import Settings
from triode.pipeline.errors import TriodeError
from triode.pipeline.protocol.items import CommandExecution, UserMessage
from triode.pipeline.transcript import records
from triode.pipeline.transcript.reader import Transcript
from triode.pipeline.undo.stack import stacks_in

_GENERATED_IMAGE = re.compile(rb"/(images/[0-9a-f-]{36}/[0-9a-f-]{36}\.[\w+-]+)")
_COMMAND = re.compile(r"\A(!|/[\w-]+\s)")


async def delete_thread(
    store: ThreadStore, thread_id: str, settings: Callable[[], Settings]
) -> tuple[str, ...]:
    """Returns the paths of the sub-agents' work that stays.

    The transcript goes last, so a deletion that fails can be repeated.
    """
    with closing(store.writing(thread_id)) as file, store.reading(file.path) as transcript:
        await trio.to_thread.run_sync(_delete_related_files, store, thread_id, transcript)
        await _delete_undo_data(store, thread_id, transcript, settings)
        kept = await delete_agent_worktrees(store, thread_id, settings)
        images = Blobs.named_in(transcript.data)
        file.path.unlink()
    with trio.CancelScope(shield=True):
        await trio.to_thread.run_sync(store.delete_unused, images)
        await trio.to_thread.run_sync(store.erase_from_indexes, thread_id)
    return kept


async def delete_agent_worktrees(
    store: ThreadStore, thread_id: str, settings: Callable[[], Settings]
) -> tuple[str, ...]:
    folder = store.home / "worktrees" / thread_id
    return await remove_worktrees(folder, settings()) if folder.exists() else ()


def _delete_related_files(store: ThreadStore, thread_id: str, transcript: Transcript) -> None:
    home = store.home
    agents = [
        Path(entry.name).stem for entry in ThreadStore(home / "subagents" / thread_id).entries()
    ]
    for each in (thread_id, *agents):
        trace_path(home, each).unlink(missing_ok=True)
    for agent in agents:
        remove_tree(home / "images" / agent)
    remove_tree(home / "subagents" / thread_id)
    store.run_file(thread_id).unlink(missing_ok=True)
    _delete_generated_images(store, thread_id, transcript)
    _erase_prompts(store, thread_id, transcript)
    # Logged errors may quote prompts and calls, and do not say from which thread.
    for log in home.glob("log/*"):
        with suppress(FileNotFoundError, IsADirectoryError):
            os.truncate(log, 0)


def _delete_generated_images(store: ThreadStore, thread_id: str, transcript: Transcript) -> None:
    """A fork refers to its parent's images, so each is deleted with the last thread that does."""

    def named_in(transcript: Transcript) -> set[Path]:
        return {store.home / name.decode() for name in _GENERATED_IMAGE.findall(transcript.data)}

    unused = {*store.home.glob(f"images/{thread_id}/*"), *named_in(transcript)}
    for other in _other_transcripts(store, thread_id) if unused else ():
        unused -= named_in(other)
    for image in unused:
        image.unlink(missing_ok=True)
        with suppress(OSError):
            image.parent.rmdir()


def _erase_prompts(store: ThreadStore, thread_id: str, transcript: Transcript) -> None:
    """Also matches by text, since a prompt typed before the thread was open lacks its id."""
    own = _typed_in(transcript)

    @cache
    def typed_in(other_id: str) -> set[str]:
        with suppress(TriodeError, FileNotFoundError), store.reading(store.find(other_id)) as other:
            return _typed_in(other)
        return set()

    def is_own(entry: PromptEntry) -> bool:
        texts = {entry.text.strip(), _COMMAND.sub("", entry.text).strip()}
        return entry.thread == thread_id or bool(texts & own and not texts & typed_in(entry.thread))

    History(store.home).erase(is_own)


def _typed_in(transcript: Transcript) -> set[str]:
    texts = []
    kinds = records.InputRecord, records.ItemRecord, records.CommandStartRecord, records.NameRecord
    for record in transcript.select(*kinds):
        match record:
            case records.InputRecord(typed=typed) | records.ItemRecord(UserMessage() as typed):
                texts.append(typed.text)
            case records.ItemRecord(
                CommandExecution(source="userShell") as ran
            ) | records.CommandStartRecord(CommandExecution(source="userShell") as ran):
                texts += (action.command for action in ran.command_actions)
            case records.NameRecord(str(name)):
                texts.append(name)
    return {text.strip() for text in texts}


async def _delete_undo_data(
    store: ThreadStore, thread_id: str, transcript: Transcript, settings: Callable[[], Settings]
) -> None:
    """A fork shares its parent's journals. Checkpoints may hold any thread's files, so all go."""
    undo = UndoStore(store.home)
    journals, directories = undo.journals(), _checkpoint_folders(undo.home, transcript)
    unused = _journals_named_in(transcript) & journals.keys()
    for other in _other_transcripts(store, thread_id) if unused or directories else ():
        unused -= _journals_named_in(other)
        if not directories.isdisjoint(_checkpoint_folders(undo.home, other)):
            for turn in stacks_in(other).turns.values():
                if turn.checkpointed and turn.first_journal not in journals:
                    git = plain_git(settings(), store.home)
                    await migrate(turn, undo, git, Undo().keep_days)
                    journals = undo.journals()
        await trio.lowlevel.checkpoint()
    for name in unused:
        await trio.to_thread.run_sync(remove_journal, journals[name])
    for directory in directories:
        await trio.to_thread.run_sync(directory.remove_unless_busy, directory.volumes())


def _journals_named_in(transcript: Transcript) -> set[str]:
    turns = {record.turn_id for record in transcript.select(records.TurnStartRecord)}
    stacked = stacks_in(transcript).turns.values()
    return turns.union(*(turn.done + turn.undone for turn in stacked))


def _checkpoint_folders(home: Path, transcript: Transcript) -> set[CheckpointDirectory]:
    """Where the thread may have checkpoints: for each folder that it ran in, and those above."""
    folders = {resolved(record.cwd) for record in transcript.select(records.SettingsRecord)}
    roots = {root for folder in folders for root in (folder, *folder.parents)}
    return {each for root in roots for each in CheckpointDirectory.at(home, root).with_siblings()}


def _other_transcripts(store: ThreadStore, thread_id: str) -> Iterator[Transcript]:
    for entry in store.entries():
        if entry.name != f"{thread_id}.jsonl":
            with suppress(FileNotFoundError), store.reading(entry.path) as transcript:
                yield transcript
