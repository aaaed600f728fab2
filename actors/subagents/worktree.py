"""A sub-agent's own checkout, which starts as its parent's files and ends as a patch.

It borrows the repository's objects and writes nothing into it, since `.git` is read-only for
agents. The parent applies the patch as it would any command, under the sandbox and undo.
"""

import re
import shlex
import shutil
from pathlib import Path

from msgspec.structs import replace

from triode.actors.sandbox import Sandboxes
from triode.actors.subagents.git import SandboxedGit, hidden_in, sandboxed_git
from triode.actors.system.files import private_folder, resolved
from triode.actors.system.git import IDENTITY
from triode.actors.system.trees import make_folder, remove_tree
from triode.actors.turn.resources import Parent
from triode.pipeline.errors import TriodeError
from triode.pipeline.turn_config import TurnConfig

_COMMITTER = (*IDENTITY, "-c", "commit.gpgSign=false")


class Worktree:
    """One agent's checkout. After an interrupt its files stay, and join the next task's patch."""

    def __init__(
        self, worktrees: Path, agent_path: str, config: TurnConfig, sandboxes: Sandboxes
    ) -> None:
        settings, self._permissions = config.settings, config.permissions
        if settings.config.sandbox_mode == "read-only":
            raise TriodeError("A worktree is for an agent that writes, and you cannot.")
        self._folder = resolved(worktrees) / agent_path.removeprefix("/root/").replace("/", ".")
        self._tree = self._folder / "tree"
        self._prefix = self._folder / "prefix"  # The working folder's place in the repository.
        self._base = self._folder / "base"  # The commit that the parent has had patches up to.
        self._emptied = self._folder / "parked"  # Present while the files are only in its commits.
        mode = settings.config.sandbox_mode
        git = sandboxed_git(sandboxes, settings, self._folder, mode).using(*_COMMITTER)
        self._source = git.using("-C", self._permissions.workspace)
        self._git = git.using("-C", self._tree)

    @property
    def unfinished(self) -> str:
        return f"Its work so far is in {self._tree}."

    async def enter(self, parent: Parent) -> Parent:
        """Checks the files out, and returns `parent` with this checkout as the workspace."""
        if not self._base.exists():
            await self._create()
        if self._emptied.exists():
            await self._git("reset", "-q", "--hard")
            self._emptied.unlink()
        cwd = self._tree / self._prefix.read_text()
        if resolved(cwd) != cwd:
            raise TriodeError(f"{cwd} has become a link.")
        make_folder(cwd)
        caller = replace(parent.settings.caller, cwd=cwd)
        return replace(
            parent,
            settings=replace(parent.settings, caller=caller, project_root=self._tree),
            writable=parent.writable - {self._permissions.workspace} | {cwd},
        )

    async def leave(self) -> str:
        """Saves the task's changes as a patch, and frees the space that the checkout took."""
        base, head = self._base.read_text(), await self._commit(self._git, "A sub-agent's task")
        if changed := await self._git("diff-tree", "-r", "--stat", base, head):
            patch = self._folder / f"{len(list(self._folder.glob('*.patch'))) + 1}.patch"
            await self._git("diff-tree", "-p", "--binary", f"--output={patch}", base, head)
            command = f"git apply {shlex.quote(str(patch))}"
            changed = f"Its changes are not in your files until you run `{command}`:\n{changed}"
        self._emptied.touch()
        await self._git("read-tree", "--reset", "-u", await self._git.empty_tree())
        self._base.write_text(head)  # Last, or an interrupt could leave a task out of every patch.
        return changed or "It changed no files."

    async def _create(self) -> None:
        remove_tree(self._folder)  # Half made, by an interrupted spawn.
        private_folder(self._tree)
        root, prefix, shared, hashes = await self._source.lines(
            *("rev-parse", "--path-format=absolute", "--show-toplevel", "--show-prefix"),
            *("--git-common-dir", "--show-object-format"),
        )
        await self._git("init", "-q", "--template=", f"--object-format={hashes}")
        self._share_objects(Path(shared))
        if head := await self._source.commit("HEAD"):
            await self._git("update-ref", "--no-deref", "HEAD", head)
            await self._git("read-tree", head)
        await self._exclude(hidden_in(Path(root), self._permissions))
        # The parent's files, seen through this repository's config, which names no program.
        theirs = self._git.using("-C", root, "--git-dir", self._tree / ".git", "--work-tree", root)
        base = await self._commit(theirs, "Uncommitted work")
        self._emptied.touch()
        self._prefix.write_text(prefix)
        self._base.write_text(base)

    def _share_objects(self, shared: Path) -> None:
        own = self._tree / ".git"
        (own / "objects/info/alternates").write_text(f"{shared / 'objects'}\n")
        (own / "info").mkdir()
        for name in ("info/exclude", "shallow"):
            if (shared / name).is_file() and self._permissions.can_read(resolved(shared / name)):
                shutil.copyfile(shared / name, own / name)

    async def _exclude(self, names: list[str]) -> None:
        if names:
            with (self._tree / ".git/info/exclude").open("a") as excluded:
                excluded.writelines(
                    "\n/" + re.sub(r"[\\*?\[ ]", r"\\\g<0>", name) for name in names
                )
            literal = self._git.using("--literal-pathspecs")
            await literal("rm", "-qrf", "--cached", "--ignore-unmatch", "--", *names)

    async def _commit(self, git: SandboxedGit, message: str) -> str:
        await git("add", "--all")
        await self._git("commit", "-q", "--allow-empty", "-m", message)
        return await self._git.commit("HEAD")
