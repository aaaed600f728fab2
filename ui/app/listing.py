"""The list of all threads, with how each stands and the project that it belongs to."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path, PurePath
from typing import Literal

import trio

from triode.actors.server.client import Client
from triode.pipeline.errors import TriodeError
from triode.pipeline.protocol.best_of import BestOf, BestOfList
from triode.pipeline.protocol.requests import ALL_SOURCES, ThreadList, ThreadTurnsList
from triode.pipeline.protocol.threads import Thread, ThreadStatus, TurnStatus
from triode.pipeline.protocol.worktrees import Worktree, WorktreeList

Mark = Literal["working", "waiting", "done", "stopped", "failed"]

LISTED_THREADS = 200
_PAUSE_SECONDS = 0.25
_ENDINGS: dict[TurnStatus, Mark] = {"interrupted": "stopped", "failed": "failed"}


@dataclass
class Project:
    name: str
    folder: str = ""  # Empty for a group of threads whose folders have been removed.
    threads: list[Thread] = field(default_factory=list)
    best_of: list[BestOf] = field(default_factory=list)

    @property
    def key(self) -> str:
        return self.folder or self.name


class Listing:
    """The newest threads. Statuses come as events, and all else by reading the list again."""

    def __init__(self, client: Client, home: Path, on_change: Callable[[], None]) -> None:
        self.threads: dict[str, Thread] = {}
        self.best_of: dict[str, BestOf] = {}  # Those that have not been discarded, by id.
        self.is_loaded = False
        self.unread: set[str] = set()  # Those that have ended since the user last saw them.
        self._client = client
        self._all_worktrees = home.resolve() / "worktrees"
        self._batch_runs = home.resolve() / "batch"
        self._on_change = on_change
        self._marks: dict[str, Mark] = {}
        self._reported: set[str] = set()  # Those whose status this connection has told us.
        # When each was first listed, so that rows do not trade places under the pointer.
        self._ranks: dict[str, int] = {}
        self._worktrees: dict[str, Worktree | None] = {}  # By the folder of a thread.
        self._entered: set[str] = set()  # Folders of threads that may not be listed yet.
        self._stale = trio.Event()

    def mark(self, thread_id: str) -> Mark:
        return self._marks.get(thread_id, "done")

    def worktree(self, cwd: str) -> Worktree | None:
        return self._worktrees.get(cwd)

    def project_folder(self, cwd: str) -> str:
        return worktree.source_cwd if (worktree := self.worktree(cwd)) else cwd

    def is_attempt(self, thread: Thread) -> bool:
        """Whether it is in the worktree of a best of N, whose page shows it."""
        attempts = (each for best_of in self.best_of.values() for each in best_of.attempts)
        return any(
            (each.thread_id, each.worktree.cwd) == (thread.id, thread.cwd) for each in attempts
        )

    def best_of_mark(self, best_of: BestOf) -> Mark:
        if not best_of.ended:
            marks = {self.mark(each.thread_id or "") for each in best_of.attempts}
            return "waiting" if "waiting" in marks else "working"
        return _ENDINGS.get(best_of.attempts[0].status, "done") if best_of.attempts else "failed"

    async def read_best_of(self, cwd: str) -> None:
        before = dict(self.best_of)
        listed = {each.id: each for each in (await self._client.call(BestOfList(cwd))).data}
        for key, each in before.items():
            # One with no attempts is not stored, and its page still has to say why.
            if key not in listed and each.cwd == cwd and (each.attempts or not each.ended):
                self.best_of.pop(key, None)
        # An event that has come meanwhile is newer than the list.
        self.best_of |= {k: v for k, v in listed.items() if self.best_of.get(k) is before.get(k)}
        self._on_change()

    def projects(
        self, threads: Iterable[Thread], first: str | None = None, with_best_of: bool = False
    ) -> list[Project]:
        found: dict[str, Project] = {}

        def project_of(folder: str) -> Project:
            project = Project(PurePath(folder).name or folder, folder)
            if PurePath(folder).is_relative_to(self._all_worktrees):
                project = Project("Old worktrees")
            elif PurePath(folder).is_relative_to(self._batch_runs):
                project = Project("Batch runs")
            return found.setdefault(project.key, project)

        if first:
            found[first] = Project(PurePath(first).name or first, first)
        for thread in sorted(threads, key=self._rank, reverse=True):
            project_of(self.project_folder(thread.cwd)).threads.append(thread)
        for each in reversed(self.best_of.values()) if with_best_of else ():
            if each.attempts or not each.ended:
                project_of(self.project_folder(each.cwd)).best_of.append(each)
        return sorted(found.values(), key=lambda project: not project.folder)

    def set_status(self, thread_id: str, status: ThreadStatus) -> Mark:
        """A thread that is not loaded stands as its last turn ended."""
        self._reported.add(thread_id)
        if status.type == "active":
            self._marks[thread_id] = "waiting" if status.active_flags else "working"
        elif status.type == "systemError":
            self._marks[thread_id] = "failed"
        elif is_busy(self.mark(thread_id)):
            self._marks[thread_id] = "done"
        return self.mark(thread_id)

    async def read_ending(self, thread_id: str) -> Mark:
        """Neither the list nor a status says that a turn was interrupted, or failed long ago."""
        with suppress(TriodeError):
            last = await self._client.call(ThreadTurnsList(thread_id, "notLoaded", limit=1))
            ending = _ENDINGS.get(last.data[0].status) if last.data else None
            if ending and self.mark(thread_id) == "done":
                self._marks[thread_id] = ending
                self._on_change()
        return self.mark(thread_id)

    def forget_statuses(self) -> None:
        """No turn outlives the daemon."""
        self._marks = {
            key: "stopped" if is_busy(mark) else mark for key, mark in self._marks.items()
        }
        self._reported.clear()

    def refresh(self) -> None:
        self._stale.set()

    def note_folder(self, cwd: str) -> None:
        """A thread may have moved there, into a worktree or out of one, without a turn."""
        self._entered.add(cwd)
        self.refresh()

    async def search(self, term: str = "", archived: bool = False) -> tuple[Thread, ...]:
        """With no term it leaves out the runs of batches, which would crowd out all else."""
        request = ThreadList(
            not_below="" if term else str(self._batch_runs),
            search_term=term,
            archived=archived,
            source_kinds=ALL_SOURCES,
            sort_key="updated_at",
            limit=LISTED_THREADS,
        )
        return (await self._client.call(request)).data

    async def run(self, on_status: Callable[[str, ThreadStatus], None]) -> None:
        """Runs for as long as one connection lasts."""
        is_first = True
        async with trio.open_nursery() as nursery:
            while True:
                self._stale = trio.Event()
                with suppress(TriodeError):
                    self.threads = {each.id: each for each in await self.search()}
                    for each in self.threads.values():
                        self._ranks.setdefault(each.id, each.updated_at)
                        if each.id not in self._reported:  # An event is newer than the list.
                            on_status(each.id, each.status)
                    self.is_loaded = True
                    self._on_change()
                    if is_first:
                        nursery.start_soon(self._read_endings, list(self.threads))
                    is_first = False
                    await self._find_worktrees()
                await trio.sleep(_PAUSE_SECONDS)
                await self._stale.wait()

    def _rank(self, thread: Thread) -> tuple[int, str]:
        return self._ranks.get(thread.id, thread.updated_at), thread.id

    async def _find_worktrees(self) -> None:
        copied = set()
        folders = {each.cwd for each in self.threads.values()} | self._entered
        for cwd in folders - self._worktrees.keys():
            self._worktrees[cwd] = None
            with suppress(TriodeError):  # It is gone, or is in no repository.
                for each in (await self._client.call(WorktreeList(cwd))).data:
                    if PurePath(cwd).is_relative_to(each.root):
                        self._worktrees[cwd] = each
                        copied.add(each.source_cwd)
                        self._on_change()
        for cwd in copied:
            await self.read_best_of(cwd)

    async def _read_endings(self, thread_ids: list[str]) -> None:
        for thread_id in thread_ids:
            await self.read_ending(thread_id)


def is_busy(mark: Mark) -> bool:
    return mark in ("working", "waiting")
