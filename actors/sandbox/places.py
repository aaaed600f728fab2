"""Finds the hidden and the protected places on the disk."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain
from pathlib import Path

from triode.actors.paths import located, resolved
from triode.actors.trees import walk
from triode.pipeline.policy.places import (
    GIT_CONTROLS,
    PROTECTED_NAMES,
    credential_paths,
    folders_up_to,
)

_CHECKOUT = re.compile(r'^\s*worktree = "?(.+?)"?$', re.MULTILINE)


def denied(paths: Iterable[str], cwd: Path, project: Path, user_home: Path) -> list[Path]:
    """A relative path is meant in each folder from the working one up to the project's root."""
    return [located(path, up, user_home) for path in paths for up in folders_up_to(cwd, project)]


def credential_stores(user_home: Path, env: Mapping[str, str]) -> list[Path]:
    stores = credential_paths(user_home, env)
    return [resolved(store) if os.access(store, os.F_OK) else store for store in stores]


def protected_in(root: Path, folders: list[Path]) -> list[Path]:
    """The protected names of a folder, present or not, and wherever they lead.

    `folders` are its `git_folders`.
    """
    names = [root / name for name in PROTECTED_NAMES]
    # With no repository yet, a command may make one, and the next command may change it.
    controls = (git_controls(folder) for folder in folders or [root / ".git"])
    names += [*folders, *chain(*controls)]
    return [*names, *(resolved(name) for name in names if os.path.islink(name))]


def git_folders(root: Path) -> list[Path]:
    """A checkout's git folder and, for a linked worktree, the one it shares."""
    entry = root / ".git"
    if not os.access(entry, os.F_OK):
        return []
    own = _pointed_to(entry, "gitdir:") or resolved(entry)
    common = _pointed_to(own / "commondir", "") or own
    return [folder for folder in dict.fromkeys([own, common]) if os.path.isfile(folder / "HEAD")]


def git_controls(folder: Path) -> Iterator[Path]:
    """The files through which the git folder, or one of its submodules, names a program."""
    for each in (folder, *_submodules(folder)):
        yield from (each / name for name in GIT_CONTROLS)
        if os.access(f"{each}/worktrees", os.F_OK):  # Far cheaper than a search that finds nothing.
            for worktree in sorted(each.glob("worktrees/*/")):
                yield from (worktree / "config.worktree", worktree / "commondir")


def submodule_pointers(folder: Path) -> Iterator[Path]:
    """The `.git` file of each checked-out submodule, which the user's `git status` follows."""
    for submodule in _submodules(folder):
        checkout = _CHECKOUT.search(_start_of(submodule / "config"))
        if checkout and os.path.isfile(pointer := resolved(submodule / checkout[1]) / ".git"):
            yield pointer


def _submodules(folder: Path) -> Iterator[Path]:
    """The git folders of its submodules, and of theirs."""
    waiting = [folder]
    while waiting:
        for parent, children, files in walk(waiting.pop() / "modules"):
            if "HEAD" in files:
                children.clear()
                waiting.append(Path(parent))
                yield Path(parent)


def _pointed_to(pointer: Path, prefix: str) -> Path | None:
    target = _start_of(pointer).partition("\n")[0].removeprefix(prefix).strip()
    return resolved(pointer.parent / target) if target else None


def _start_of(path: Path) -> str:
    if not (os.path.isfile(path) and os.access(path, os.R_OK)):
        return ""
    with path.open("rb") as file:
        return os.fsdecode(file.read(4096).partition(b"\0")[0])
