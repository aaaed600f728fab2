"""Keeps from the model what would give a task's answer away.

The sandbox hides those files where they are. If they are committed, the copy must also lack them.
"""

import os
import re
import tempfile
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path
from string import Template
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
from triode.pipeline.paths import is_absolute, relative
from triode.pipeline.worktrees import Origin

# The sandbox needs a mount or a rule for each hidden path.
_MAX_SIBLINGS, _MAX_SIBLING_RESULTS = 20, 100
_TEXT_TASK_FILES = {".jsonl", ".ndjson", ".json", ".csv", ".tsv"}
_OTHER_ANSWER_FILES = {".patch", ".diff", ".xlsx", ".xlsm", ".parquet"}
_QUESTIONS = {b"prompt", b"problem_statement", b"instance_id"}
_ANSWERS = {b"solution", b"hidden", b"check", b"patch", b"test_patch", b"model_patch"}
_HEAD_BYTES = 2**16


class Answers:
    """Gathers the paths with answers while a task file is read."""

    def __init__(self, caller: Caller, git: Git) -> None:
        self._caller = caller
        self._git = git
        self._paths: set[Path] = set()
        self._checkouts: dict[Path, set[str]] = {}  # The paths with answers in each, from its root.
        self._neighbours: set[Path] = set()  # Hidden too, but not taken out of a copy.
        self._listing = cache(_entries)
        self.add_checkout(caller.cwd)

    def add(self, path: Path) -> None:
        self._paths.add(path := resolved(path))
        if (root := self.add_checkout(path.parent)) is not None:
            self._checkouts[root].add(relative(path, root))

    def add_checkout(self, folder: Path) -> Path | None:
        root = next((up for up in (folder, *folder.parents) if (up / ".git").exists()), None)
        if root:
            self._checkouts.setdefault(root, set())
        return root

    def add_neighbours(self, task_file: Path, needed: Callable[[set[Path]], set[Path]]) -> None:
        """Adds what other task files have, such as the whole set of which this one is a part."""
        files = self._listing(folder := resolved(task_file).parent)
        task_files = {*filter(_is_task_file, files)} - self._paths
        shared = {path.parent for path in self._paths if folder in path.parent.parents}
        others = {path for path in shared if _can_hide_whole(path, self._caller)}
        others |= {file for file in files if file.suffix.lower() in _OTHER_ANSWER_FILES}
        kept = needed(task_files | others)
        self._neighbours = others - kept
        for file in task_files - kept:
            self.add(file)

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
        neighbours = _fewer(self._neighbours, _MAX_SIBLING_RESULTS, self._caller)
        return tuple(sorted(map(str, _fewer(paths, _MAX_SIBLINGS, self._caller) | neighbours)))

    async def guard(self, source: Source) -> Source:
        """Adds the other checkouts of the same project, and what its copies must not hold."""
        candidates = dict.fromkeys([*self._checkouts, *self._namesakes(source)])
        related = [root for root in candidates if await self._is_checkout_of(root, source)]
        withheld = {path for root in related for path in self._checkouts.get(root, ())}
        if source.revision is None and (folder := Path(source.location)).is_absolute():
            inside = (path for path in self._paths if path.is_relative_to(folder))
            withheld = {relative(path, folder) for path in inside}
        return replace(
            source, withheld=tuple(sorted(withheld - {"."})), checkouts=tuple(map(str, related))
        )

    def _namesakes(self, source: Source) -> list[Path]:
        """The nearby checkouts that are named after the project, as `api-old` is after `api`."""
        name, local = _project(source.location)[-1], _local(source.location)
        near = {self._caller.cwd, self._caller.cwd.parent, *([local.parent] if local else [])}
        paths = (path for folder in sorted(near) for path in self._listing(folder))
        return [p for p in paths if name and name in p.name.lower() and os.path.exists(p / ".git")]

    async def _is_checkout_of(self, root: Path, source: Source) -> bool:
        if source.revision is None:
            return False
        if (local := _local(source.location)) == root:
            return True
        with suppress(GitError):
            if is_absolute(source.location):
                return bool(await self._git.commit_of(root, source.revision))
            if local is None:
                urls = await self._git("-C", root, "config", "--get-regexp", r"^remote\..*\.url$")
                return _project(source.location) in map(_project, os.fsdecode(urls).split()[1::2])
        return False


def hidden_from_model(
    source: Source, hidden: Iterable[str], caller: Caller, needed: Iterable[Path] = ()
) -> dict[str, list[str]]:
    """The settings that hide the answers from a run's thread, on the machine that runs it.

    A checkout holds later commits, so all of it is hidden but its installed dependencies.
    For a check, whatever is or holds a `needed` path stays readable, but not the answers in it.
    """
    checkouts = _checkouts_of(source)
    every = {*checkouts, *map(Path, hidden)}
    every = {path for path in every if can_hide(path, caller) and os.path.exists(path)}
    installed = {folder for root in checkouts & every for folder in _dependencies(root)}
    for path in needed:
        if installed.isdisjoint(above := {path, *path.parents}):
            every -= above | {*(real := resolved(path)).parents, real}
    return {
        "sandbox.deny_read": sorted(str(path) for path in every if every.isdisjoint(path.parents)),
        "sandbox.allow_read": sorted(
            str(folder) for root in checkouts & every for folder in _dependencies(root)
        ),
    }


def paths_named(script: str, variables: Mapping[str, str], caller: Caller) -> set[Path]:
    """The absolute paths in a script, and in the variables that its task has set."""
    values = {**caller.env, **variables}
    text = Template("\n".join([script, *variables.values()])).safe_substitute(values)
    quoted = re.findall(r"'([^'\n]+)'", text) + re.findall(r'"([^"\n]+)"', text)
    words = re.split(r"[\s=;&|<>(),`]|(?<!\b[A-Za-z]):", re.sub(r"[\"']", "", text))
    names = (re.sub(r"^~(?=/)", lambda _: str(caller.user_home), w) for w in (*words, *quoted))
    return {Path(os.path.normpath(name)) for name in names if is_absolute(name)}


def results_to_hide(paths: Iterable[Path], caller: Caller) -> list[str]:
    return sorted(map(str, _fewer({*paths}, _MAX_SIBLING_RESULTS, caller)))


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


def _fewer(paths: set[Path], most_siblings: int, caller: Caller) -> set[Path]:
    """A folder stands in for its entries, if too many of them are to be hidden."""
    while crowded := {
        parent
        for parent, count in Counter(path.parent for path in paths).items()
        if count > most_siblings and _can_hide_whole(parent, caller)
    }:
        paths = {path.parent if path.parent in crowded else path for path in paths}
    return paths


def _entries(folder: Path) -> list[Path]:
    with suppress(OSError):
        return sorted(folder.iterdir())
    return []


def _is_task_file(file: Path) -> bool:
    """Judged by the keys near its start, or by the words of its first line."""
    with suppress(OSError):
        if file.suffix.lower() in _TEXT_TASK_FILES and file.is_file():
            with file.open("rb") as opened:
                head = opened.read(_HEAD_BYTES).lower()
            names = re.findall(rb'"(\w+)"\s*:', head)
            if "json" not in file.suffix.lower():
                names = re.findall(rb"\w+", head.partition(b"\n")[0])
            return not (_QUESTIONS.isdisjoint(names) or _ANSWERS.isdisjoint(names))
    return False


def _can_hide_whole(folder: Path, caller: Caller) -> bool:
    """For a folder that is not an answer itself, and may also hold the user's tools."""
    programs = (Path(entry) for entry in caller.env.get("PATH", "").split(os.pathsep))
    has_tools = _dependencies(folder) or any(path.is_relative_to(folder) for path in programs)
    return can_hide(folder, caller) and not has_tools


def can_hide(path: Path, caller: Caller) -> bool:
    """Commands need the home folder and the temp folder."""
    needed = (caller.user_home, Path(caller.env.get("TMPDIR") or tempfile.gettempdir()))
    return not any(folder.is_relative_to(path) for folder in needed)


def _dependencies(root: Path) -> list[Path]:
    with suppress(OSError):
        folders = (Path(entry) for entry in os.scandir(root) if entry.is_dir(follow_symlinks=False))
        return [f for f in folders if f.name == "node_modules" or os.path.isfile(f / "pyvenv.cfg")]
    return []


def _local(location: str) -> Path | None:
    path = unquote(location[7:]) if location.startswith("file://") else location
    return resolved(path) if is_absolute(path) else None


def _project(url: str) -> list[str]:
    """The owner and name, which are the same over SSH and HTTPS."""
    return re.split("[/:]", url.lower().rstrip("/").removesuffix(".git"))[-2:]
