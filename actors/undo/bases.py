"""The tree from which a worktree's next merge starts, which an undo of a merge sets back.

It is kept in the worktree's folder. A thread's transcript could not tell, since a fork of the
thread may undo the merge, and a thread may be deleted.
"""

from collections.abc import Iterator
from itertools import takewhile
from pathlib import Path

import msgspec
from msgspec import Struct

from triode.actors.system.files import replace_file

BASES = ".bases.json"


class Base(Struct, frozen=True):
    """A tree that the project has had all of: the first one, or that of a merge in this turn."""

    tree: str
    turn_id: str = ""


def standing(folder: Path) -> list[Base]:
    """Oldest first, up to the first merge that has been undone, wholly or in part."""
    stored = msgspec.json.decode((folder / BASES).read_bytes(), type=list[Base])
    return [*takewhile(lambda base: not _marker(folder, base.turn_id).exists(), stored)]


def store(folder: Path, bases: list[Base]) -> None:
    replace_file(folder / BASES, msgspec.json.encode(bases))


def note_undo(home: Path, turn_id: str) -> None:
    """If that turn was a merge, its work counts as unmerged. Call this before changing a file."""
    for folder in _merged_by(home, turn_id):
        _marker(folder, turn_id).touch()


def note_redo(home: Path, turn_id: str) -> None:
    """Call this once all of the turn's changes are back."""
    for folder in _merged_by(home, turn_id):
        _marker(folder, turn_id).unlink(missing_ok=True)


def _merged_by(home: Path, turn_id: str) -> Iterator[Path]:
    for file in (home / "worktrees").glob(f"*/*/{BASES}"):
        try:
            if msgspec.json.encode(turn_id) in file.read_bytes():
                yield file.parent
        except FileNotFoundError:
            continue  # Its worktree has just been removed.


def _marker(folder: Path, turn_id: str) -> Path:
    return folder / f".undone-{turn_id}"
