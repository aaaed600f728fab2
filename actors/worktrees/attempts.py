"""Stores each attempt of a best of N beside its worktree's checkout, so that it goes with that.

A comparison thus outlasts the process that ran it, and never names a worktree that is gone.
"""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import msgspec
from msgspec.structs import replace

from triode.actors.system.files import replace_file
from triode.pipeline.protocol.best_of import Attempt, BestOf
from triode.pipeline.worktrees import ATTEMPT


def folder_of(attempt: Attempt) -> Path:
    return Path(attempt.worktree.root).parent


def store(best_of: BestOf, attempt: Attempt) -> None:
    data = msgspec.json.encode(replace(best_of, attempts=(attempt,)))
    replace_file(folder_of(attempt) / ATTEMPT, data, sync=False)


def forget(attempt: Attempt) -> None:
    """The empty file still tells that its thread is not one that the user left off in."""
    replace_file(folder_of(attempt) / ATTEMPT, b"", sync=False)


def stored_in(folders: Iterable[Path]) -> dict[str, BestOf]:
    """By id. A worktree whose file is empty or damaged is left out."""
    found: dict[str, BestOf] = {}
    for folder in folders:
        with suppress(OSError, msgspec.DecodeError):
            part = msgspec.json.decode((folder / ATTEMPT).read_bytes(), type=BestOf)
            if known := found.get(part.id):
                attempts = (*known.attempts, *part.attempts)
                part = replace(part, attempts=attempts, preview=part.preview or known.preview)
            found[part.id] = part
    return found
