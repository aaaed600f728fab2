"""Finds the paths in a folder that the user's own tools run without a look.

This runs at each turn, so it starts no process and walks no tree. Repositories deeper in the folder
are found only when something is written in them (actors/supervisor/policy.py).
"""

import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import chain
from pathlib import Path

from triode.actors.supervisor.git_config import (
    GIT_CONTROLS,
    git_folders_of,
    linked_from,
    pointed_at,
    pointer_in,
    route,
    settings_in,
)
from triode.actors.system.files import resolved
from triode.actors.system.trees import walk
from triode.pipeline.paths import PROTECTED_NAMES, TOOL_SETTINGS, is_within


def protected_in(root: Path, folders: list[Path]) -> list[Path]:
    """The protected names of a folder, present or not, and wherever they lead.

    `folders` are its `git_folders`.
    """
    names = [root / name for name in PROTECTED_NAMES]
    controls = (git_controls(folder) for folder in folders)
    names += [*folders, *chain(*controls)]
    return [*names, *(resolved(name) for name in names if os.path.islink(name))]


def guarded_in(root: Path, folders: list[Path], configs: Sequence[str], home: Path) -> list[Path]:
    """The settings of editors and other agents, and all that git's settings point at.

    `folders` are its `git_folders`, and `configs` the user's own git settings.
    """
    found = {*_tool_settings(str(root))}
    found |= pointed_at(str(root), map(str, folders), configs, str(home))
    for checkout, its_folders in chain(*map(_other_checkouts, folders)):
        found |= pointed_at(checkout, its_folders, configs, str(home))
        if os.path.isfile(pointer := f"{checkout}/.git"):  # The user's `git status` follows it.
            found.add(pointer)
    return [path for path in map(Path, sorted(found)) if not is_within(root, path)]


def git_folders(root: Path) -> list[Path]:
    """A checkout's git folder and, for a linked worktree, the one it shares."""
    return [*map(Path, git_folders_of(str(root)))]


def git_controls(folder: Path) -> Iterator[Path]:
    """The files through which the git folder, or one of its submodules, names a program."""
    for each in (folder, *_submodules(folder)):
        yield from (each / name for name in GIT_CONTROLS)
        for worktree in _worktrees(each):
            yield from (worktree / "config.worktree", worktree / "commondir")


def _tool_settings(root: str) -> Iterator[str]:
    present: set[str] = set()
    with suppress(OSError):
        present = {*os.listdir(root)}
    workspaces = (name for name in present if name.endswith(".code-workspace"))
    for name in (*PROTECTED_NAMES, *TOOL_SETTINGS, *workspaces):
        path = os.path.join(root, name)
        if name.partition("/")[0] not in present:
            yield path
        elif name == ".git":
            yield from route(path)
        else:
            yield from (*route(path), *linked_from(path))


def _other_checkouts(folder: Path) -> Iterator[tuple[str, list[str]]]:
    """Its submodules and the worktrees that have settings of their own, with their git folders."""
    for each in (folder, *_submodules(folder)):
        if each != folder:
            named = dict(settings_in(f"{each}/config")).get("core.worktree", ".")
            yield str(resolved(each / named)), [str(each)]
        for worktree in _worktrees(each):
            has_settings = os.access(worktree / "config.worktree", os.F_OK)
            if has_settings and (pointer := pointer_in(f"{worktree}/gitdir")):
                yield os.path.dirname(pointer), [str(worktree), str(each)]


def _worktrees(folder: Path) -> list[Path]:
    exists = os.access(f"{folder}/worktrees", os.F_OK)  # Far cheaper than an empty search.
    return sorted(folder.glob("worktrees/*/")) if exists else []


def _submodules(folder: Path) -> Iterator[Path]:
    """The git folders of its submodules, and of theirs."""
    pending = [folder]
    while pending:
        for parent, children, files in walk(pending.pop() / "modules"):
            if "HEAD" in files:
                children.clear()
                pending.append(Path(parent))
                yield Path(parent)
