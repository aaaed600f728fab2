"""Saves what a task's `setup` made, so that its repeats, variants and checks need not run it again.

That is the copy, the session's temp folders, the changes to its image and caches, and the exported
variables. A running service cannot be saved, so a set-up that leaves one runs each time.
"""

import os
import sys
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import msgspec
import trio
from msgspec import Struct

from triode.actors.batch.checkouts import copy_tree, new_folder
from triode.actors.sandbox import Sandbox
from triode.actors.sandbox.folder import SessionFolder
from triode.actors.sandbox.home import names_in
from triode.actors.system.spawn import run_tied
from triode.actors.system.trees import make_folder
from triode.pipeline.batch.runs import Run
from triode.pipeline.errors import TriodeError
from triode.pipeline.protocol.commands import CommandResult

_MAX_IDLE = 4
_SEARCH_SECONDS = 300


class _Saved(Struct, frozen=True):
    folder: SessionFolder
    exports: dict[str, str | None]
    result: CommandResult


class SetupSlot:
    """The runs that have the same set-up. The first one does it while the others wait."""

    def __init__(self, scratch: Path) -> None:
        self.saved: _Saved | None = None
        self.settled = trio.Event()
        self._scratch = scratch

    @property
    def saved_copy(self) -> Path | None:
        return self.saved.folder.path / "repo" if self.saved else None

    async def restore(self, sandbox: Sandbox) -> CommandResult | None:
        """Call it before the first command. Returns how the set-up ended, if one was saved."""
        if not self.saved:
            return None
        sandbox.folder.create()
        await _copy_session(self.saved.folder, sandbox.folder)
        sandbox.exports |= self.saved.exports
        return self.saved.result

    async def save(self, sandbox: Sandbox, root: Path, result: CommandResult, moves: bool) -> None:
        """`moves` says that the next copy will have another path, also for commands."""
        if self.settled.is_set() or not await _can_move(sandbox, root, moves):
            return
        folder = new_folder(self._scratch)
        try:
            with suppress(TriodeError, OSError):  # Then each run does its own set-up.
                await copy_tree(root, folder.path / "repo")
                await _copy_session(sandbox.folder, folder)
                self.saved = _Saved(folder, dict(sandbox.exports), result)
        finally:
            if not self.saved:
                await folder.remove()


class Setups:
    """Keeps the set-ups that are in use, and the latest few others."""

    def __init__(self, scratch: Path) -> None:
        self._scratch = scratch
        self._slots: dict[bytes, SetupSlot] = {}
        self._use_counts: Counter[bytes] = Counter()

    @asynccontextmanager
    async def slot_for(self, run: Run) -> AsyncIterator[SetupSlot]:
        """Whoever gets a slot that is not settled must do the set-up, and then settle it."""
        task = run.task
        if not task.setup:
            yield SetupSlot(self._scratch)
            return
        made_from = run.source, task.image, task.cwd, task.env, task.setup
        key = msgspec.json.encode((made_from, run.settings.get("profile")))
        is_first = key not in self._slots
        slot = SetupSlot(self._scratch) if is_first else self._slots.pop(key)
        self._slots[key] = slot  # The most recently used comes last.
        self._use_counts[key] += 1
        try:
            if not is_first:
                await slot.settled.wait()
            yield slot
        finally:
            if is_first:
                slot.settled.set()
            self._use_counts -= Counter([key])
            idle = [each for each in self._slots if each not in self._use_counts]
            for saved in [self._slots.pop(oldest).saved for oldest in idle[:-_MAX_IDLE]]:
                if saved:
                    await saved.folder.remove()


async def _copy_session(source: SessionFolder, target: SessionFolder) -> None:
    layers = (source.layers / name for name in names_in(source.layers))
    for part in (source.temp, source.private_tmp, *layers):
        if part.suffix != ".work" and names_in(part):  # An overlay makes its work folder anew.
            await copy_tree(f"{part}/.", make_folder(target.path / part.relative_to(source.path)))


async def _can_move(sandbox: Sandbox, root: Path, moves: bool) -> bool:
    """Not if what it made names a path that the next run will not have, as a virtualenv does."""
    folder = sandbox.folder
    if names_in(folder.state / "made"):  # Without mounts, those are in the machine's own /tmp.
        return False
    left = [folder.temp / name for name in names_in(folder.temp) if name != ".caches"]
    exported = "\0".join(filter(None, sandbox.exports.values()))
    if str(folder.path) in exported or (moves and str(root) in exported):
        return False
    paths = [*[root] * moves, *[folder.path] * bool(left)]
    return not any([await _is_named(path, [root, *left]) for path in paths])


async def _is_named(path: Path, places: list[Path]) -> bool:
    """In a file or by a link. A search that fails counts as a find."""
    if sys.platform == "win32":
        return True
    search = 'name=$1; shift; grep -rqF -D skip -e "$name" "$@"; [ $? = 1 ] || exit 1'
    script = f'{search}; links=$(find "$@" -lname "$name*") && [ -z "$links" ]'
    argv = ["/bin/sh", "-c", script, "sh", path, *places]
    done = await run_tied(argv, _SEARCH_SECONDS, capture_stderr=True, env={"PATH": os.defpath})
    return bool(done.returncode)
