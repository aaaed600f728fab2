"""Finds the root of the project around a folder, and the project that a checkout was made from."""

import os
import stat
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import msgspec

from triode.actors.system.files import read_text, resolved
from triode.pipeline.config.schema import Config, Project
from triode.pipeline.config.settings import Settings
from triode.pipeline.errors import TriodeError
from triode.pipeline.paths import folders_up_to, is_within
from triode.pipeline.worktrees import ATTEMPT, ORIGIN, Origin

# The write bit alone would not do, since every folder of a Windows drive has it under WSL.
_SHARED = stat.S_IWOTH | stat.S_ISVTX
_MAX_ORIGIN_BYTES = 2**26


def project_top(cwd: Path, settings: Settings) -> Path:
    """The one folder that stands for the project which `cwd` is in."""
    return project_span(resolved(cwd), settings.config, resolved(settings.caller.user_home))[-1]


def project_span(cwd: Path, config: Config, user_home: Path) -> list[Path]:
    """The folders from `cwd` up to the project's root."""
    root = marked_root(cwd, config.project_root_markers)
    # A repository of dotfiles does not make one project of all that is in the home folder.
    if root is None or is_within(user_home, root):
        return [cwd]
    return folders_up_to(cwd, root)


def marked_root(cwd: Path, markers: Sequence[str]) -> Path | None:
    """The nearest folder with a marker, except one like /tmp, where anyone may leave one."""
    for folder in (cwd, *cwd.parents):
        marked = any(_is_marker(folder / marker) for marker in markers)
        if marked and folder.stat().st_mode & _SHARED != _SHARED:
            return folder
    return None


def original_of(root: Path, settings: Settings) -> Path | None:
    """The project that the one at `root` is a batch's copy of, or a worktree of."""
    if source := copied_from(root, settings.caller.home):
        return source
    return original_by_entry(root, settings.config.projects.get(str(root), Project()))


def worktree_folder(path: Path, home: Path) -> Path | None:
    """The folder of the worktree of triode's that `path` is in."""
    if "worktrees" in path.parts and is_within(path, worktrees := resolved(home) / "worktrees"):
        names = path.relative_to(worktrees).parts
        return worktrees.joinpath(*names[:2]) if len(names) > 2 else None
    return None


def origin_in(folder: Path | None) -> Origin | None:
    with suppress(TriodeError, msgspec.DecodeError):
        if folder and (text := read_text(folder / ORIGIN, _MAX_ORIGIN_BYTES)):
            return msgspec.json.decode(text, type=Origin)
    return None


def copies_of(path: Path, home: Path) -> list[Path]:
    """The same folder in each worktree that was copied from there, except for a best of N."""
    folders = (file.parent for file in (resolved(home) / "worktrees").glob(f"*/*/{ORIGIN}"))
    origins = (origin_in(folder) for folder in folders if not (folder / ATTEMPT).exists())
    return [
        origin.root / path.relative_to(origin.source)
        for origin in origins
        if origin and is_within(path, Path(origin.source))
    ]


def copied_from(path: Path, home: Path) -> Path | None:
    """What `path` is a copy of, if it is in a worktree of triode's."""
    origin = origin_in(worktree_folder(path, home))
    if origin and is_within(path, root := Path(origin.root)):
        return origin.source / path.relative_to(root)
    return None


def worktree_variables(env: Mapping[str, str], cwd: Path, home: Path) -> dict[str, str]:
    """If `cwd` is in a worktree, the variables that name the project then name the worktree."""
    if origin := origin_in(worktree_folder(cwd, home)):
        return origin.variables(worktree_variables(env, Path(origin.source), home), os.path.exists)
    return dict(env)


def original_by_entry(root: Path, entry: Project) -> Path | None:
    """Like `original_of`, given the project's entry in the user's config."""
    return resolved(entry.copy_of) if entry.copy_of else main_checkout(root)


def main_checkout(folder: Path) -> Path | None:
    """The main checkout of the repository, if `folder` is a linked worktree.

    Any download can hold a `.git` file, so the repository must name the worktree in turn.
    """
    pointer = folder / ".git"
    if not os.path.isfile(pointer):
        return None
    with suppress(TriodeError, ValueError):
        record = resolved(folder / (read_text(pointer) or "").removeprefix("gitdir:").strip())
        back = resolved(record / (read_text(record / "gitdir") or "").strip())
        if record.parts[-3:-1] == (".git", "worktrees") and back == pointer:
            return record.parents[2]
    return None


def _is_marker(path: Path) -> bool:
    """Sandboxes and mistakes leave empty `.git` folders behind, and git passes over those."""
    is_git_folder = path.name == ".git" and os.path.isdir(path)
    return os.path.lexists(path / "HEAD") if is_git_folder else os.path.exists(path)
