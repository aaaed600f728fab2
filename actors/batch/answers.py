"""Keeps from the model what would give a task's answer away.

The sandbox hides those files where they are. If they are committed, the copy must also lack them.
"""

import os
import re
import tempfile
from collections import Counter
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from urllib.parse import unquote

from msgspec.structs import replace

from triode.actors.supervisor.git_config import git_folders_of
from triode.actors.system.files import read_text, resolved
from triode.actors.system.git import IDENTITY, Git, GitError
from triode.actors.system.programs import SEARCH_PATHS
from triode.actors.system.trees import remove_tree
from triode.actors.worktrees.copying import editable_folders
from triode.pipeline.batch.runs import Source
from triode.pipeline.config.settings import Caller
from triode.pipeline.worktrees import Origin

# The sandbox needs a mount or a rule for each hidden path.
_MAX_SIBLINGS = 20


class Answers:
    """Gathers the paths with answers while a task file is read."""

    def __init__(self, caller: Caller, git: Git) -> None:
        self._caller = caller
        self._git = git
        self._paths: set[Path] = set()
        self._checkouts: dict[Path, set[str]] = {}  # The paths with answers in each, from its root.
        self.add_checkout(caller.cwd)

    def add(self, path: Path) -> None:
        self._paths.add(path := resolved(path))
        if (root := self.add_checkout(path.parent)) is not None:
            self._checkouts[root].add(str(path.relative_to(root)))

    def add_checkout(self, folder: Path) -> Path | None:
        root = next((up for up in (folder, *folder.parents) if (up / ".git").exists()), None)
        if root:
            self._checkouts.setdefault(root, set())
        return root

    def hidden_from_all(self) -> tuple[str, ...]:
        """Git can show a hidden file if it tracks it, so its repository is hidden too."""
        paths = {
            *self._paths,
            *(
                Path(folder)
                for root, inside in self._checkouts.items()
                if inside
                for folder in git_folders_of(str(root))
            ),
        }
        while crowded := {
            parent
            for parent, count in Counter(path.parent for path in paths).items()
            if count > _MAX_SIBLINGS and _can_hide(parent, self._caller)
        }:
            paths = {path.parent if path.parent in crowded else path for path in paths}
        return tuple(sorted(map(str, paths)))

    async def guard(self, source: Source) -> Source:
        """Adds the other checkouts of the same project, and what its copies must not hold."""
        related = [root for root in self._checkouts if await self._is_checkout_of(root, source)]
        withheld = {path for root in related for path in self._checkouts[root]}
        if source.revision is None and (folder := Path(source.location)).is_absolute():
            inside = (path for path in self._paths if path.is_relative_to(folder))
            withheld = {str(path.relative_to(folder)) for path in inside}
        return replace(
            source, withheld=tuple(sorted(withheld - {"."})), checkouts=tuple(map(str, related))
        )

    async def _is_checkout_of(self, root: Path, source: Source) -> bool:
        if source.revision is None:
            return False
        if (local := _local(source.location)) == root:
            return True
        with suppress(GitError):
            if source.location.startswith("/"):
                return bool(await self._git.commit_of(root, source.revision))
            if local is None:
                urls = await self._git("-C", root, "config", "--get-regexp", r"^remote\..*\.url$")
                return _project(source.location) in map(_project, os.fsdecode(urls).split()[1::2])
        return False


def hidden_from_model(
    source: Source, hidden: Iterable[str], caller: Caller
) -> dict[str, list[str]]:
    """The settings that hide the answers from a run's thread, on the machine that runs it.

    A checkout holds later commits, so all of it is hidden but its installed dependencies.
    """
    checkouts = _checkouts_of(source)
    every = {*checkouts, *map(Path, hidden)}
    every = {path for path in every if _can_hide(path, caller) and os.path.exists(path)}
    return {
        "sandbox.deny_read": sorted(str(path) for path in every if every.isdisjoint(path.parents)),
        "sandbox.allow_read": sorted(
            str(folder) for root in checkouts & every for folder in _dependencies(root)
        ),
    }


def aimed_at_copy(source: Source, env: Mapping[str, str], copy: Path, shown: str) -> dict[str, str]:
    """The search paths that must change, or a check would test the checkout and not the copy.

    An editable install leads there too. Commands find `copy` at the path `shown`.
    """

    def exists(path: str) -> bool:
        is_in_copy = Path(path).is_relative_to(shown)
        return os.path.exists(copy / Path(path).relative_to(shown) if is_in_copy else path)

    aimed = paths = {name: env[name] for name in SEARCH_PATHS & env.keys()}
    for root in sorted(_checkouts_of(source), reverse=True):  # A nested one comes first.
        folders = editable_folders(root, env, in_venvs=True)
        imported = tuple(str(shown / folder.relative_to(root)) for folder in folders)
        aimed = Origin(str(root), shown, "", python_path=imported).variables(aimed, exists)
    return {name: value for name, value in aimed.items() if value != paths.get(name)}


async def withhold(git: Git, paths: tuple[str, ...]) -> None:
    """Takes the paths out of a base checkout. If git ever had one, the history goes with it."""
    git = git.with_env(GIT_LITERAL_PATHSPECS="1").configured("core.logAllRefUpdates=false")
    if not paths or not await git("rev-list", "-1", "--full-history", "HEAD", "--", *paths):
        return
    await git("rm", "-rfq", "--ignore-unmatch", "--", *paths)
    commit = await git(*IDENTITY, "commit-tree", "-m", "Start", await git.write_tree())
    await git(
        "update-ref", "--stdin", stdin=await git("for-each-ref", "--format=delete %(refname)")
    )
    await git("update-ref", "HEAD", commit.strip())
    for name in ("shallow", "ORIG_HEAD"):
        remove_tree(git.folder / ".git" / name)
    await git("gc", "--quiet", "--prune=now")


def _checkouts_of(source: Source) -> set[Path]:
    """Those on this machine, with all their worktrees."""
    checkouts = {*map(Path, source.checkouts), *filter(None, [_local(source.location)])}
    for common in [Path(f[-1]) for root in checkouts if (f := git_folders_of(str(root)))]:
        checkouts.add(common.parent if common.name == ".git" else common)
        for link in common.glob("worktrees/*/gitdir"):
            checkouts.add(resolved(link.parent / (read_text(link) or ".git").strip()).parent)
    return checkouts


def _can_hide(path: Path, caller: Caller) -> bool:
    """Commands need the home folder and the temp folder, as with `--out ~`."""
    needed = (caller.user_home, Path(caller.env.get("TMPDIR") or tempfile.gettempdir()))
    return not any(folder.is_relative_to(path) for folder in needed)


def _dependencies(root: Path) -> list[Path]:
    with suppress(OSError):
        folders = (Path(entry) for entry in os.scandir(root) if entry.is_dir(follow_symlinks=False))
        return [f for f in folders if f.name == "node_modules" or os.path.isfile(f / "pyvenv.cfg")]
    return []


def _local(location: str) -> Path | None:
    path = unquote(location[7:]) if location.startswith("file://") else location
    return resolved(path) if path.startswith("/") else None


def _project(url: str) -> list[str]:
    """The owner and name, which are the same over SSH and HTTPS."""
    return re.split("[/:]", url.lower().rstrip("/").removesuffix(".git"))[-2:]
