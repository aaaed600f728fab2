"""Undoing changes to protected paths that the kernel cannot block.

No mount can cover a name that does not exist or pin a link, and Landlock cannot keep a path
read-only inside a writable one. Such paths are recorded before a command and compared after it.
"""

import itertools
import os
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Literal

import msgspec
from msgspec import Struct

from triode.actors.files import replace_file
from triode.actors.sandbox.snapshots import PathState, restore, snapshot
from triode.pipeline.policy.permissions import Permissions


class _Record(Struct):
    version: Literal[1]
    nodes: dict[bytes, PathState]


class Guard:
    """One per session. `record` lets a later run finish the job if this one is killed."""

    def __init__(self, record: Path) -> None:
        self._record = record
        self._recorded: dict[Path, PathState] = {}
        self._nodes: dict[Path, PathState] = {}
        self._watchers = Counter[Path]()
        self._running: list[Permissions] = []

    def watch(self, permissions: Permissions, nests: bool) -> list[Path]:
        """A command starts. Pass the result to `release` when it has ended."""
        watched, guarded = [], set(permissions.guarded) - set(permissions.protected)
        for path, hidden_in_it in _exposed(permissions, nests).items():
            # With something hidden in it, such as triode's own home, even Landlock holds a path.
            held = (nests and path not in guarded) or any(map(os.path.exists, hidden_in_it))
            if path in self._nodes or self._needs_watching(path, held):
                self._nodes[path] = self._nodes.get(path) or snapshot(path)
                watched.append(path)
        if self._nodes and self._nodes != self._recorded:
            self._save()
        self._watchers.update(watched)
        self._running.append(permissions)
        return watched

    def release(self, permissions: Permissions, watched: list[Path]) -> list[str]:
        """Undo what was not allowed, and say so."""
        self._running.remove(permissions)
        self.accept([path for path in self._nodes if _allows(permissions, path)])
        notes = self.enforce()
        self._watchers -= Counter(watched)
        self._nodes = {path: node for path, node in self._nodes.items() if self._watchers[path]}
        return notes

    def enforce(self) -> list[str]:
        return [
            note
            for path, node in sorted(self._nodes.items())
            if not any(_allows(permissions, path) for permissions in self._running)
            for note in restore(path, node)
        ]

    def accept(self, paths: Iterable[Path]) -> None:
        """These were changed with approval, so their new state is the one to keep."""
        for changed, path in itertools.product(paths, self._nodes):
            if changed.is_relative_to(path):
                self._nodes[path] = snapshot(path)
                self._save()

    def rest(self) -> None:
        if self._recorded and not self._nodes:
            self._record.unlink(missing_ok=True)
            self._recorded = {}

    def recover(self) -> list[str]:
        """Enforce the record of a session that crashed."""
        try:
            record = msgspec.msgpack.decode(self._record.read_bytes(), type=_Record)
        except (OSError, msgspec.DecodeError):
            return []
        nodes = sorted((Path(os.fsdecode(path)), node) for path, node in record.nodes.items())
        return [note for path, node in nodes for note in restore(path, node)]

    def _needs_watching(self, path: Path, held: bool) -> bool:
        if held and os.path.exists(path) and not os.path.islink(path):
            return False
        # What is in a repository that does not exist yet is judged with the repository.
        parent = self._nodes.get(path.parent)
        return not parent or parent.kind == "repository"

    def _save(self) -> None:
        nodes = {os.fsencode(path): node for path, node in self._nodes.items()}
        with suppress(OSError):  # On a full disk, a command must still be able to free space.
            replace_file(self._record, msgspec.msgpack.encode(_Record(1, nodes)), sync=False)
            self._recorded = dict(self._nodes)


@lru_cache(maxsize=256)
def _exposed(permissions: Permissions, nests: bool) -> dict[Path, list[Path]]:
    """The protected paths that lie where a command can write, each with what is hidden in it."""

    def is_exposed(path: Path) -> bool:
        if nests:
            return permissions.can_write(path.parent)
        return any(map(path.is_relative_to, permissions.write_roots))

    limited = {path for path in _limited(permissions) if not _allows(permissions, path)}
    return {
        path: [hidden for hidden in permissions.hidden if f"{hidden}/".startswith(f"{path}/")]
        for path in sorted(filter(is_exposed, limited))
    }


def _allows(permissions: Permissions, path: Path) -> bool:
    inside = (granted.is_relative_to(path) for granted in permissions.granted)
    return not permissions.confined or (any(inside) and path in _limited(permissions))


def _limited(permissions: Permissions) -> tuple[Path, ...]:
    return (*permissions.protected, *permissions.guarded)
