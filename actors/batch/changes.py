"""The diff of what happened in a run's copy, and how a copy is made ready for a diff's check."""

import os
import re
import shutil
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path

import trio

from triode.actors.batch import files
from triode.actors.extensions.goals.watched import counted_parts, is_runner_setting
from triode.actors.sandbox.folder import SessionFolder
from triode.actors.system import last_change
from triode.actors.system.files import resolved
from triode.actors.system.git import Git, GitError
from triode.actors.system.trees import make_folder, matching
from triode.actors.worktrees.snapshots import Snapshots
from triode.pipeline.batch.grading import FilePatch, file_patches
from triode.pipeline.batch.unmixing import without_setup
from triode.pipeline.errors import TriodeError
from triode.pipeline.json_text import valid_unicode
from triode.pipeline.paths import relative

MAX_CHANGED_BYTES = 32 * 2**20
_NEVER_NEEDED = {".git", "node_modules", ".venv", "__pycache__", ".tox", ".hypothesis", ".cache"}
_NEVER_NEEDED |= {".pytest_cache", ".mypy_cache", ".ruff_cache"}


class Changes:
    """Uses the base checkout's repository, never the `.git` that the model could change."""

    def __init__(
        self,
        git: Git,
        base: Path,
        tree: str,
        root: Path,
        folder: SessionFolder,
        clean: files.CleanState | None,
    ) -> None:
        """`clean` is given for a copy that is still equal to the base checkout."""
        self.tree = self._baseline = tree
        self._base = base.parent
        self._root = root
        self._stamp = folder.temp / "baseline"
        self._clean = clean
        self._git = git = git.with_env(
            GIT_DIR=base, GIT_INDEX_FILE=folder.temp / "index", GIT_OBJECT_DIRECTORY=folder.spill
        )
        self._snapshots = Snapshots(git, root)
        (folder.spill / "info").mkdir()
        (folder.spill / "info" / "alternates").write_bytes(bytes(base / "objects"))
        # A clean copy's own index is up to date, so git need not read every file. Its mtime is
        # kept, by which git decides whether it can trust the files' mtimes.
        shutil.copy2((root / ".git" if clean else base) / "index", folder.temp / "index")

    async def set_baseline(self, was_set_up: bool) -> None:
        """Leaves what has changed so far out of the diff. Submodules become plain folders."""
        self._clean = None if was_set_up else self._clean
        links = []
        if (self._root / ".gitmodules").exists():
            entries = await self._git.paths("ls-files", "--stage")
            links = [entry.partition(b"\t")[2] for entry in entries if entry.startswith(b"160000")]
            await self._snapshots.git.forget(links)
        if (was_set_up or links) and ((await self._snapshots.stage()).any or links):
            self._baseline = await self._git.write_tree()
        self._stamp.touch()

    async def diff(self) -> tuple[bytes, list[str]]:
        """Returns the patch, and the files left out of it as too large or unreadable."""
        staged = await self._snapshots.stage(MAX_CHANGED_BYTES)
        return await self._staged_patch() if staged.any else b"", staged.left_out

    async def for_commit(self, patch: bytes) -> bytes:
        """The staged patch, as it applies without `setup`. Empty if it is the same, or cannot."""
        if not patch or self._baseline == self.tree:
            return b""
        of_setup = ("diff-tree", "-r", "--name-only", "--diff-filter=M", self.tree, self._baseline)
        set_up, parts = set(map(os.fsdecode, await self._git.paths(*of_setup))), file_patches(patch)
        if not (shared := [part for part in parts if part.path in set_up]):
            return b""
        apart = self._git.with_env(GIT_INDEX_FILE=self._stamp.with_name("commit-index"))
        await apart("read-tree", self.tree)
        for part in shared:
            if (entry := await self._entry_without_setup(part)) is None:
                return b""
            line = entry + b"\t" + os.fsencode(part.path) + b"\0"
            await apart("update-index", "-z", "--index-info", stdin=line)
        own = await Snapshots(apart, self._root).diff(self.tree, "--binary")
        return b"".join(part.text for part in parts if part.path not in set_up) + own

    async def _entry_without_setup(self, part: FilePatch) -> bytes | None:
        """The file's mode and blob, for an index."""
        git = self._git.with_env(GIT_LITERAL_PATHSPECS="1")
        mode, _, blob = (await git("ls-tree", self.tree, "--", part.path)).split()[:3]
        if part.kind == "deleted":
            return b"0 " + blob
        trees = self.tree, self._baseline, ":0"
        versions = [await git("cat-file", "blob", f"{tree}:{part.path}") for tree in trees]
        if (merged := await trio.to_thread.run_sync(partial(without_setup, *versions))) is None:
            return None
        if changed := re.search(rb"(?m)^new mode (\d+)$", part.text):
            mode = changed[1]
        return mode + b" " + (await git("hash-object", "-w", "--stdin", stdin=merged)).strip()

    async def ignored(self, patch: bytes) -> tuple[list[str], bytes]:
        """The files that were written but that git ignores, also packed unless they are large."""
        patched = {part.path for part in file_patches(patch)}
        try:
            touched = files.touched_files(self._root, self._since, _NEVER_NEEDED)
            if paths := await trio.to_thread.run_sync(lambda: set(touched) - patched):
                paths -= set(map(os.fsdecode, await self._git.paths("ls-files")))
        except OSError:
            return [], b""
        with suppress(OSError, TriodeError):
            return sorted(paths), files.pack(self._root, paths) if paths else b""
        return sorted(paths), b""

    async def reset_to(self, patch: bytes, cwd: Path) -> bool:
        """Makes this a clean copy with the patch, much faster than a new one. False if it can't."""
        if not (self._clean and files.CAN_RESTORE):
            return False
        try:
            await trio.to_thread.run_sync(files.restore, self._root, self._base, self._clean)
            make_folder(cwd)
            await self.apply(patch)
        except (OSError, TriodeError, RecursionError):
            return False
        return True

    async def apply(self, patch: bytes) -> None:
        if not patch:
            return
        try:
            listing = await self._snapshots.git(
                "apply", "--whitespace=nowarn", "--apply", "--numstat", "-z", stdin=patch
            )
        except GitError as error:
            raise TriodeError(f"the patch does not apply to a clean copy ({error})") from None
        for entry in listing.split(b"\0"):
            files.forget_bytecode(self._root / os.fsdecode(entry.split(b"\t", 2)[-1]))

    async def add_ignored(self, patch: bytes, packed: bytes) -> bytes:
        """Applies the patch and writes the ignored files. Returns one patch that does both."""
        names = [os.fsencode(name) for name in files.names_in(packed)]
        if present := [name for name in names if (self._root / os.fsdecode(name)).is_file()]:
            await self._snapshots.add(present)
            self._baseline = await self._git.write_tree()
        await self.apply(patch)
        files.lay_over(self._root, packed)
        await self._snapshots.stage()
        await self._snapshots.add(names)
        return await self._staged_patch()

    async def doubts(self, patch: bytes, check: str, cwd: Path, hidden: bytes) -> list[str]:
        """How the applied patch could get past the check without doing the task."""
        replaced = set(files.names_in(hidden))
        parts = {
            relative(self._root / part.path, cwd): part
            for part in file_patches(patch)
            if part.path not in replaced
        }
        doubts = [
            f"{part.path} is a link out of the repository"
            for part in parts.values()
            if not resolved(self._root / part.path).is_relative_to(self._root)
        ]
        for path, pattern in counted_parts(check, cwd, parts) if parts else ():
            part = parts.get(path)
            is_new_test = part and part.kind == "added" and not is_runner_setting(path)
            if part and not is_new_test and await self._differs(part, pattern):
                doubts.append(f"the diff {part.kind} {part.path}, which the check relies on")
        return [valid_unicode(doubt) for doubt in dict.fromkeys(doubts)]

    def lay_over(self, packed: bytes) -> None:
        files.lay_over(self._root, packed)

    def take(self, pattern: Path) -> Iterator[bytes]:
        """Reads and deletes the copy's files that match."""
        for path in sorted(matching(Path(os.path.normpath(pattern)))):
            if resolved(path) == path and path.is_relative_to(self._root) and path.is_file():
                if path.stat().st_size <= MAX_CHANGED_BYTES:
                    yield path.read_bytes()
                path.unlink()

    @property
    def _since(self) -> int:
        return last_change(self._stamp.stat())

    async def _staged_patch(self) -> bytes:
        """Always UTF-8, so that JSON can carry it: a file in another encoding counts as binary."""
        patch = await self._snapshots.diff(self._baseline, "--binary")
        if _is_utf8(patch):
            return patch
        # Only a git folder's own attributes win over those in the files.
        other = self._stamp.with_name("binary.git")
        make_folder(other / "refs")
        (other / "HEAD").write_text("ref: refs/heads/main\n")
        (make_folder(other / "info") / "attributes").write_text("* -diff\n")
        all_binary = Snapshots(self._git.with_env(GIT_DIR=other), self._root)
        binary = await all_binary.diff(self._baseline, "--binary")
        pairs = zip(file_patches(patch), file_patches(binary), strict=True)
        return b"".join(plain.text if _is_utf8(plain.text) else safe.text for plain, safe in pairs)

    async def _differs(self, part: FilePatch, pattern: str) -> bool:
        """Whether the patch changes what `pattern` finds in the file."""
        before = after = b""
        if part.kind != "added":
            before = await self._git("cat-file", "blob", f"{self._baseline}:{part.path}")
        if (file := self._root / part.path).is_symlink():
            return True
        with suppress(OSError):
            after = file.read_bytes()
        return re.findall(pattern.encode(), before) != re.findall(pattern.encode(), after)


def _is_utf8(data: bytes) -> bool:
    return data.decode(errors="replace").encode() == data
