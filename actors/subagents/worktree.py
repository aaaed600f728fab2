"""A sub-agent's own checkout, which starts as its parent's files and ends as a patch.

It borrows the repository's objects and writes nothing into it, since `.git` is read-only for
agents. The parent applies the patch as it would any command, under the sandbox and undo.
"""

import re
import shlex
import shutil
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from triode.actors.sandbox import Sandboxes
from triode.actors.sandbox.program import Program
from triode.actors.system.files import private_folder, resolved
from triode.actors.system.git import IDENTITY, OFFLINE, REPOSITORY_VARIABLES, GitError, plain_git
from triode.actors.system.trees import make_folder, remove_tree
from triode.actors.turn.resources import Parent
from triode.pipeline.config.choices import SandboxMode
from triode.pipeline.config.schema import Network, WorkspaceWrite
from triode.pipeline.config.settings import Settings
from triode.pipeline.errors import TriodeError
from triode.pipeline.policy.permissions import Permissions
from triode.pipeline.protocol.commands import TIMED_OUT, CommandExec, CommandOutput
from triode.pipeline.turn_config import TurnConfig

# MERGED actors/extensions/agents/git: Git for a review or a worktree. It works on a repository that agents use, so in the sandbox.
_OPTIONS = ("--no-pager", "--no-optional-locks", "-c", "core.quotePath=false")
_ENV = {**OFFLINE, "NO_FILTER": "", **dict.fromkeys(REPOSITORY_VARIABLES)}
_MAX_OUTPUT_BYTES = 2**22
_MOST_SECONDS = 600


class SandboxedGit(Struct, frozen=True):
    sandboxes: Sandboxes
    settings: Settings
    options: tuple[str, ...]

    async def __call__(self, *arguments: str | Path, otherwise: str | None = None) -> str:
        """Its output. A failure raises, unless `otherwise` gives the result for one."""
        request = CommandExec(
            command=(*self.options, *map(str, arguments)),
            env=_ENV,
            timeout_ms=_MOST_SECONDS * 1000,
            output_bytes_cap=_MAX_OUTPUT_BYTES,
        )
        result = await Program(request, _unstreamed).run(self.sandboxes, self.settings)
        if not result.exit_code:
            return result.stdout
        if result.exit_code == TIMED_OUT:
            raise GitError.of(arguments[0], f"it took over {_MOST_SECONDS} seconds")
        if otherwise is None:
            raise GitError.of(arguments[0], result.stderr)
        return otherwise

    async def lines(self, *arguments: str | Path) -> list[str]:
        return (await self(*arguments)).split("\n")[:-1]

    async def commit(self, name: str) -> str:
        """The id of the commit that a name stands for; empty if there is none."""
        asked = ("rev-parse", "-q", "--verify", "--end-of-options", f"{name}^{{commit}}")
        return (await self(*asked, otherwise="")).strip()

    async def empty_tree(self) -> str:
        return (await self("hash-object", "-t", "tree", "/dev/null")).strip()

    def using(self, *options: str | Path) -> "SandboxedGit":
        return replace(self, options=(*self.options, *map(str, options)))

    async def without_filters(self) -> "SandboxedGit":
        """Reading a changed file would otherwise run the filter that the repository names."""
        keys = await self("config", "-z", "--name-only", "--get-regexp", r"^filter\.", otherwise="")
        return self.using(*(f"--config-env={k}=NO_FILTER" for k in keys.split("\0") if k))


def sandboxed_git(
    sandboxes: Sandboxes, settings: Settings, folder: Path, mode: SandboxMode
) -> SandboxedGit:
    """It runs in `folder`, and can write nowhere else."""
    git = plain_git(settings, folder)
    config = replace(
        settings.config,
        sandbox_mode=mode,
        sandbox_workspace_write=WorkspaceWrite(),
        network=Network(),
    )
    there = replace(settings, caller=replace(settings.caller, cwd=folder), config=config)
    return SandboxedGit(sandboxes, there, (git.program, *git.options, *_OPTIONS))


def hidden_in(root: Path, permissions: Permissions) -> list[str]:
    """What the sandbox hides of a repository, from its root."""
    inside = (path for path in permissions.hidden if root in path.parents)
    return [str(path.relative_to(root)) for path in inside]


async def _unstreamed(output: CommandOutput) -> None:
    """Nothing is streamed unless the request asks for it."""


# MERGED actors/extensions/agents/worktree: A sub-agent's own checkout, which starts as its parent's files and ends as a patch.
#
# It borrows the repository's objects and writes nothing into it, since `.git` is read-only for
# agents. The parent applies the patch as it would any command, under the sandbox and undo.
_COMMITTER = (*IDENTITY, "-c", "commit.gpgSign=false")


class Worktree:
    def __init__(
        self, worktrees: Path, agent_path: str, config: TurnConfig, sandboxes: Sandboxes
    ) -> None:
        settings, self._held = config.settings, config.permissions
        if settings.config.sandbox_mode == "read-only":
            raise TriodeError("A worktree is for an agent that writes, and you cannot.")
        self._folder = resolved(worktrees) / agent_path.removeprefix("/root/").replace("/", ".")
        self._tree = self._folder / "tree"
        self._prefix = self._folder / "prefix"  # The working folder's place in the repository.
        self._base = self._folder / "base"  # The commit that the parent has had patches up to.
        self._parked = self._folder / "parked"  # Present while the files are only in its commits.
        mode = settings.config.sandbox_mode
        git = sandboxed_git(sandboxes, settings, self._folder, mode).using(*_COMMITTER)
        self._source = git.using("-C", self._held.workspace)
        self._git = git.using("-C", self._tree)

    @property
    def unfinished(self) -> str:
        return f"Its work so far is in {self._tree}."

    async def enter(self, parent: Parent) -> Parent:
        """The agent's settings, moved here."""
        if not self._base.exists():
            await self._create()
        if self._parked.exists():
            await self._git("reset", "-q", "--hard")
            self._parked.unlink()
        cwd = self._tree / self._prefix.read_text()
        if resolved(cwd) != cwd:
            raise TriodeError(f"{cwd} has become a link.")
        make_folder(cwd)
        caller = replace(parent.settings.caller, cwd=cwd)
        return replace(
            parent,
            settings=replace(parent.settings, caller=caller, project_root=self._tree),
            writable=parent.writable - {self._held.workspace} | {cwd},
        )

    async def leave(self) -> str:
        """Saves the task's changes as a patch, and frees the space that the checkout took."""
        base, head = self._base.read_text(), await self._commit(self._git, "A sub-agent's task")
        if changed := await self._git("diff-tree", "-r", "--stat", base, head):
            patch = self._folder / f"{len(list(self._folder.glob('*.patch'))) + 1}.patch"
            await self._git("diff-tree", "-p", "--binary", f"--output={patch}", base, head)
            command = f"git apply {shlex.quote(str(patch))}"
            changed = f"Its changes are not in your files until you run `{command}`:\n{changed}"
        self._parked.touch()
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
        self._borrow_from(Path(shared))
        if head := await self._source.commit("HEAD"):
            await self._git("update-ref", "--no-deref", "HEAD", head)
            await self._git("read-tree", head)
        await self._leave_out(hidden_in(Path(root), self._held))
        # The parent's files, seen through this repository's config, which names no program.
        theirs = self._git.using("-C", root, "--git-dir", self._tree / ".git", "--work-tree", root)
        base = await self._commit(theirs, "Uncommitted work")
        self._parked.touch()
        self._prefix.write_text(prefix)
        self._base.write_text(base)

    def _borrow_from(self, shared: Path) -> None:
        own = self._tree / ".git"
        (own / "objects/info/alternates").write_text(f"{shared / 'objects'}\n")
        (own / "info").mkdir()
        for name in ("info/exclude", "shallow"):
            if (shared / name).is_file() and self._held.can_read(resolved(shared / name)):
                shutil.copyfile(shared / name, own / name)

    async def _leave_out(self, names: list[str]) -> None:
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
