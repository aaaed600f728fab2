"""Has git compare and merge saved content, in a repository of its own that lasts for one use."""

import os
import re
import stat
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import trio
from msgspec.structs import replace

from triode.actors.system.files import MAX_PATH, replace_file
from triode.actors.system.git import Git, GitError, joined, users_git
from triode.actors.system.trees import scratch_folder
from triode.actors.undo.disk import look, opened
from triode.actors.undo.store import DIFF, DIFF_PARTS
from triode.actors.undo.workspace import Repository
from triode.pipeline.config.settings import Settings
from triode.pipeline.paths import slashed
from triode.pipeline.undo.diff import FileChange, encoded_parts, within_budget
from triode.pipeline.undo.steps import State, UndoError, is_file, is_same_version

_IGNORE_SECONDS = 5  # Git waits for ever to read a `.gitignore` that is a FIFO.
_FILE_DIFF = re.compile(rb"^(?=diff --git )", re.MULTILINE)
_CONFIG = "[core]\ncompression = 0\nquotePath = false\n[fastimport]\nunpackLimit = 0\n"


async def store_diff(
    changes: list[FileChange], root: str, git: Git, journal: Path, max_file_bytes: int
) -> tuple[str, list[FileChange]]:
    """Diffs as much as takes little time and memory, and lists the rest for whoever asks for it.

    Returns the diff, and that rest.
    """

    def choose() -> tuple[list[FileChange], list[FileChange]]:
        chosen, _ = with_content(within_budget(changes, max_file_bytes))
        ends = {(change.origin, change.path, not change.after) for change in chosen}
        rest = [c for c in changes if (c.origin, c.path, not c.after) not in ends]
        if parts := "".join(encoded_parts(rest, root, slashed(journal))):
            replace_file(journal / DIFF_PARTS, parts.encode(), sync=False)
        return chosen, rest

    chosen, rest = await trio.to_thread.run_sync(choose, abandon_on_cancel=True)
    with ExitStack() as folders:
        if any(change.by_others for change in chosen):
            scratch = folders.enter_context(scratch_folder("own", journal))
            chosen = [await _own_part(change, git, scratch, max_file_bytes) for change in chosen]
        diff = await git_diff(chosen, root, git, journal)
    replace_file(journal / DIFF, diff.encode(), sync=False)
    return diff, rest


def with_content(
    changes: list[FileChange], moved: Mapping[str, str] = {}
) -> tuple[list[FileChange], list[FileChange]]:
    """Those whose content can be had on both sides, from the journal or the file, and the others.

    `moved` says where files are now.
    """
    found, lost = [], []
    for change in changes:
        before, after, path = change.before, change.after, moved.get(change.path, change.path)
        with suppress(OSError):
            if after and not after.content and is_same_version(after, look(path)):
                after = replace(after, content=path)
        if before and after and (change.keeps_content or is_same_version(before, after)):
            before = replace(before, content=before.content or after.content)
        if len(change.path) < MAX_PATH and all(_is_there(side) for side in (before, after) if side):
            found.append(replace(change, before=before, after=after))
        else:
            lost.append(change)
    return found, lost


async def git_diff(changes: list[FileChange], root: str, git: Git, scratch: Path) -> str:
    """In the form that `git apply` takes at `root`."""
    if not changes:
        return ""
    with _repository(scratch) as folder:
        git = replace(git, folder=folder).with_env(GIT_DIR=folder)
        commits = await trio.to_thread.run_sync(_commits, changes, root, abandon_on_cancel=True)
        await git("fast-import", "--quiet", "--depth=0", stdin=commits)
        arguments = ("diff-tree", "-r", "-M100%", "--binary", "before", "after")
        if (whole := _as_text(diff := await git(*arguments))) is not None:
            return whole
        # Text that is not UTF-8 survives in a `str` only as a binary patch.
        (folder / "info/attributes").write_text("* -diff\n")
        binary = await git.configured("core.quotePath=true")(*arguments)
    pairs = zip(_FILE_DIFF.split(diff), _FILE_DIFF.split(binary), strict=True)
    return "".join(_as_text(plain) or coded.decode(errors="replace") for plain, coded in pairs)


async def ignored(names: set[str], root: Path, settings: Settings, scratch: Path) -> set[str]:
    """Those of the paths below `root` that git ignores and does not track."""
    git = replace(users_git(settings, root), seconds=_IGNORE_SECONDS)
    if (root / ".gitignore").is_fifo():
        raise UndoError(f"{root}/.gitignore is a FIFO.")
    has_repository = Repository.at(root) is not None
    with _repository(scratch) as folder:
        if not has_repository:
            git = git.with_env(GIT_DIR=folder, GIT_WORK_TREE=root)
        matching = await by_patterns(git, names)
    if matching and has_repository:
        with suppress(GitError):
            matching.difference_update(map(os.fsdecode, await git.paths("ls-files", "--cached")))
    return matching


async def by_patterns(git: Git, names: Iterable[str]) -> set[str]:
    """Those of the paths that git's patterns ignore, whether or not it tracks them."""
    found, paths = b"", joined(b"./" + os.fsencode(name) for name in names)
    with suppress(GitError):  # It fails if none is ignored.
        found = await git("check-ignore", "--no-index", "-z", "--stdin", stdin=paths)
    return {os.fsdecode(path.removeprefix(b"./")) for path in found.split(b"\0")[:-1]}


async def merged(sides: tuple[str, ...], git: Git, scratch: Path) -> str | None:
    """A file in `scratch` with the first side, changed as the second differs from the third."""
    with scratch_folder("merge", scratch) as folder:
        copies = [folder / str(number) for number in range(len(sides))]
        for copy, side in zip(copies, sides, strict=True):
            with opened(side) as file:
                copy.write_bytes(file.read())
        try:
            await replace(git, folder=folder).with_env(GIT_DIR=folder)("merge-file", *copies)
        except GitError:
            return None
        return str(copies[0].rename(f"{folder}.result"))


async def _own_part(change: FileChange, git: Git, scratch: Path, max_bytes: int) -> FileChange:
    """As if others had made their edits first, which leaves those out of the diff.

    An edit that cannot be told from the turn's, as one of the same lines, stays in.
    """
    before, after = change.before, change.after
    if not (before and after and is_file(before)):
        return change
    for left, found in change.by_others:
        if found.links > 1:  # The turn may have written it under another name.
            continue
        # A change of mode saves no content.
        sides = before, left, after if is_same_version(found, after) else found
        if all(_is_there(side) and side.size <= max_bytes for side in sides):
            with suppress(OSError):
                if result := await merged(tuple(s.content or "" for s in sides), git, scratch):
                    before = replace(before, size=os.stat(result).st_size, content=result)
    return replace(change, before=before)


@contextmanager
def _repository(parent: Path) -> Iterator[Path]:
    with scratch_folder("git", parent) as folder:
        for name in ("objects", "refs", "info"):
            (folder / name).mkdir()
        (folder / "HEAD").write_text("ref: refs/heads/unused\n")
        (folder / "config").write_text(_CONFIG)
        yield folder


def _commits(changes: list[FileChange], root: str) -> bytes:
    """Input for `git fast-import`. A file that can no longer be read is left out of both."""
    before, after = (
        [b"commit refs/heads/%s\ncommitter <> 0 +0000\ndata 0\n" % name]
        for name in (b"before", b"after")
    )
    for change in changes:
        with suppress(OSError):
            old = _entry(change.origin[len(root) + 1 :], change.before)
            new = _entry(change.path[len(root) + 1 :], change.after)
            before.append(old)
            after.append(new)
    return b"".join([*before, *after])


def _entry(name: str, state: State | None) -> bytes:
    if state is None:
        return b""
    if is_file(state):
        with opened(state.content or "/") as file:
            mode, data = 0o100755 if state.mode & stat.S_IXUSR else 0o100644, file.read(state.size)
    else:
        mode, data = stat.S_IFLNK, os.fsencode(state.content or "")
    quoted = re.sub(rb'[\\"\n]', lambda found: b"\\%03o" % found[0][0], os.fsencode(name))
    return b'M %o inline "%s"\ndata %d\n%s\n' % (mode, quoted, len(data), data)


def _is_there(state: State) -> bool:
    return bool(state.content) and (not is_file(state) or os.access(state.content or "", os.R_OK))


def _as_text(data: bytes) -> str | None:
    try:
        return data.decode()
    except UnicodeDecodeError:
        return None
