"""What a review is about: its diff, and the files in which its findings must lie."""

import os
import sys
from collections.abc import AsyncIterator, Sequence
from contextlib import suppress
from pathlib import Path

import trio

from triode.actors.sandbox import Sandboxes
from triode.actors.sandbox.backends import NoSandbox
from triode.actors.subagents.git import SandboxedGit, hidden_in, sandboxed_git
from triode.actors.system.files import resolved
from triode.actors.system.project_root import marked_root
from triode.pipeline import review
from triode.pipeline.config.choices import SandboxMode
from triode.pipeline.errors import TriodeError
from triode.pipeline.paths import is_within, relative
from triode.pipeline.protocol.extensions import BaseBranch, Commit, ReviewTarget
from triode.pipeline.protocol.items import Finding
from triode.pipeline.turn_config import TurnConfig

# Git would run a submodule's own filters to see if it is dirty, so each is compared by itself.
_PLAIN = ("--no-ext-diff", "--no-textconv", "--no-color", "--ignore-submodules=dirty")
_DEEPEN = "Run `git fetch --unshallow`, or give actions/checkout `fetch-depth: 0`."


class Reviewed:
    """The working tree or the commit that one review looks at."""

    def __init__(self, sandboxes: Sandboxes, config: TurnConfig, target: ReviewTarget) -> None:
        self._sandboxes = sandboxes
        self._config = config
        self._target = target
        self._root = marked_root(config.cwd, [".git"]) or config.cwd
        self._commit = ""  # Set by `changes`, unless the working tree is reviewed.
        self._mode: SandboxMode = "read-only"

    async def changes(self) -> review.Changes:
        if sys.platform == "win32":
            try:
                await self._sandboxes.backend_name(self._config.settings)
            except NoSandbox:
                # That is the default there. No command runs unasked then, and git runs no program.
                self._mode = "danger-full-access"
        git = self._git(self._config.cwd)
        [root] = await git.lines("rev-parse", "--show-toplevel")
        self._root = Path(root)
        revisions = await _revisions(git, self._target)
        self._commit = "".join(revisions[1:])
        parts = [part async for part in self._compare(self._root, revisions)]
        untracked = (path for _, paths in parts for path in paths)
        return review.Changes(
            f"git diff {' '.join(revisions)}",
            "".join(diff for diff, _ in parts),
            [os.path.relpath(path, self._config.cwd) for path in untracked],
            await self._unread(revisions[0]),
        )

    async def placed(self, findings: Sequence[Finding], changed: set[str]) -> list[Finding]:
        folders = self._config.cwd, self._root
        lengths = {}
        for path in {p for each in findings for p in review.possible_paths(each.file, *folders)}:
            length = await self._count_lines(path)
            if length is not None or path in changed:  # The change may have deleted it.
                lengths[path] = length or 0
        return [review.placed(each, lengths, changed, *folders) for each in findings]

    def _git(self, folder: Path) -> SandboxedGit:
        config = self._config
        git = sandboxed_git(self._sandboxes, config.settings, config.cwd, self._mode)
        return git.using("-C", folder)

    async def _compare(
        self, folder: Path, revisions: list[str]
    ) -> AsyncIterator[tuple[str, list[Path]]]:
        """Yields the diff and the untracked files of a repository, and then of its submodules."""
        git = await self._git(folder).without_filters()
        hidden = hidden_in(folder, self._config.permissions)
        paths = [":/", *(f":(top,exclude,literal){name}" for name in hidden)]
        prefix = f"{relative(folder, self._root)}/".removeprefix("./")
        prefixes = f"--src-prefix=a/{prefix}", f"--dst-prefix=b/{prefix}"
        diff = await git("diff", *_PLAIN, *prefixes, "--submodule=short", *revisions, "--", *paths)
        listing = ("ls-files", "--others", "--exclude-standard", "--", *paths)
        yield diff, [] if self._commit else [folder / name for name in await git.lines(*listing)]
        for name in await self._submodules(git, folder):
            inner, wanted = self._git(folder / name), []
            for revision in revisions:
                found = await git("rev-parse", "--verify", f"{revision}:{name}", otherwise="")
                wanted.append(found and await inner.commit(found.strip()))
            # Where it is new or lacks the commit, the outer diff still shows that it has moved.
            if not self._commit:
                wanted = [wanted[0] or await inner.commit("HEAD")]
            if all(wanted):
                async for part in self._compare(folder / name, wanted):
                    yield part

    async def _submodules(self, git: SandboxedGit, folder: Path) -> list[str]:
        """Those that are checked out. `.gitmodules` is under review, so it may name anything."""
        if not (folder / ".gitmodules").is_file():
            return []
        asked = ("config", "-z", "-f", ".gitmodules", "--get-regexp", r"^submodule\..*\.path$")
        entries = (await git(*asked, otherwise="")).split("\0")
        places = {resolved(folder / entry.partition("\n")[2]) for entry in entries}
        return sorted(
            relative(place, folder)
            for place in places - {folder}
            if is_within(place, folder) and self._config.permissions.can_read(place)
            if os.path.exists(place / ".git")
        )

    async def _unread(self, base: str) -> tuple[str, ...]:
        """A change can add its own files to `sandbox.deny_read`, which must not pass unnoticed."""
        hidden = hidden_in(self._root, self._config.permissions)
        if not (hidden and isinstance(self._target, BaseBranch | Commit)):
            return ()
        compared = ("diff-tree", "-r", "--name-only", base, self._commit or "HEAD", "--")
        paths = (f":(literal){name}" for name in hidden)
        return tuple(await self._git(self._root).lines(*compared, *paths))

    async def _count_lines(self, path: str) -> int | None:
        """None if there is no such file."""
        if self._commit:
            with suppress(TriodeError):
                text = await self._git(self._root)("cat-file", "blob", f"{self._commit}:{path}")
                return len(text.encode().splitlines())
            return None
        file = resolved(self._root / path)
        if is_within(file, self._root) and self._config.permissions.can_read(file):
            return await trio.to_thread.run_sync(_lines_in, file, abandon_on_cancel=True)
        return None


def _lines_in(file: Path) -> int | None:
    if os.path.isfile(file):
        with suppress(OSError), file.open(encoding="latin-1") as lines:
            return sum(1 for _ in lines)
    return None


async def _revisions(git: SandboxedGit, target: ReviewTarget) -> list[str]:
    """With one revision, the other side of the diff is the working tree."""
    match target:
        case Commit(sha):
            commit = await _require_commit(git, sha)
            parent = await git.commit(f"{commit}~")
            header = "" if parent else (await git("cat-file", "commit", commit)).split("\n\n")[0]
            if "\nparent " in header:  # It would seem to add every file of the repository.
                raise TriodeError(
                    f"This clone is shallow, and lacks the parent of {sha}. {_DEEPEN}"
                )
            return [parent or await git.empty_tree(), commit]
        case BaseBranch(branch):
            return [await _fork_point(git, branch)]
    return [await git.commit("HEAD") or await git.empty_tree()]


async def _fork_point(git: SandboxedGit, branch: str) -> str:
    base = await _require_commit(git, branch)
    fork = (await git("merge-base", "HEAD", base, otherwise="")).strip()
    if fork != base and await _is_shallow(git):
        # Where history is cut short above the fork, a later fork may lie behind the cut.
        cuts = ("rev-list", "--max-parents=0", "HEAD", base, f"^{fork}")
        if not fork or await git(*cuts):
            raise TriodeError(
                f"This clone is shallow, and does not show where HEAD left {branch}. {_DEEPEN}"
            )
    if not fork:
        raise TriodeError(f"HEAD shares no history with {branch}.")
    return fork


async def _require_commit(git: SandboxedGit, name: str) -> str:
    if commit := await git.commit(name) or await git.commit(f"origin/{name}"):
        return commit
    hint = f" The clone is shallow. {_DEEPEN}" if await _is_shallow(git) else ""
    raise TriodeError(f"There is no branch or commit {name!r} in this repository.{hint}")


async def _is_shallow(git: SandboxedGit) -> bool:
    return await git.lines("rev-parse", "--is-shallow-repository") == ["true"]
