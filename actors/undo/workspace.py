"""The project that a turn works in, and what undo reads of its repository."""

import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from msgspec import Struct

from triode.actors.sandbox.permissions import credential_stores, denied
from triode.actors.sandbox.protected import git_folders
from triode.actors.system.files import resolved
from triode.actors.system.git import GitError, users_git
from triode.actors.system.refs import read_ref
from triode.pipeline.config.schema import Undo
from triode.pipeline.config.settings import Settings
from triode.pipeline.paths import slashed
from triode.pipeline.undo.checkpoints import covering
from triode.pipeline.undo.steps import Step, paths_of, upwards

_SHORT_NAME = 10  # Digits of a commit's name.


def workspace_root(settings: Settings) -> Path:
    caller = settings.caller
    project = resolved(settings.project_root or caller.cwd)
    # A home folder that is a repository of dotfiles is not the project of all below it.
    return resolved(caller.cwd) if resolved(caller.user_home).is_relative_to(project) else project


def coverage(home: Path, root: str) -> Callable[[str], bool]:
    """Undo leaves out what is written in triode's home, such as a sub-agent's worktree."""
    own, workspace = f"{slashed(home)}/", f"{slashed(root)}/"
    is_inside = workspace.startswith(own)
    return lambda path: not path.startswith(own) or (is_inside and path.startswith(workspace))


def head_of(root: Path) -> str | None:
    """The branch and the commit, such as "main at 1a2b3c4d". Reading them takes no process."""
    if not (folders := git_folders(root)):
        return None
    head = read_ref(folders[0], "HEAD")
    if not head.startswith("ref: "):
        return head[:_SHORT_NAME] or None
    ref = head.removeprefix("ref: ")
    commit = read_ref(folders[-1], ref)
    return f"{ref.removeprefix('refs/heads/')} at {commit[:_SHORT_NAME] or 'no commit'}"


def other_heads(steps: list[Step], root: str) -> list[tuple[str, str, str]]:
    """A journal's record for each submodule or other repository in which these change a file."""
    paths = {path for step in steps for path in paths_of(step)}
    folders = {up for parent in {*map(os.path.dirname, paths)} for up in upwards(parent)}
    # One that the steps have made goes or stays as a whole.
    gits = {f"{folder}/.git" for folder in folders.difference(upwards(root))} - paths
    checkouts = sorted(os.path.dirname(git) for git in gits if os.path.lexists(git))
    return [("head", each, head) for each in checkouts if (head := head_of(Path(each)))]


class Workspace(Struct, frozen=True):
    """The folder that diffs and checkpoints cover, and the paths that they must leave out."""

    root: Path
    home: Path
    user_home: Path
    limits: Undo
    # In lower case, as the sandbox compares them, and each with a slash at its end.
    hidden: frozenset[bytes]

    @classmethod
    def of(cls, settings: Settings) -> "Workspace":
        caller = settings.caller
        cwd, home, user_home = map(resolved, (caller.cwd, caller.home, caller.user_home))
        project, root = resolved(settings.project_root or cwd), workspace_root(settings)
        sandbox = settings.config.sandbox
        unreadable = denied(sandbox.deny_read, cwd, project, user_home, sandbox.glob_skips)
        unreadable += map(resolved, caller.secrets)
        inside = f"{slashed(root).rstrip('/')}/"
        hidden = frozenset(
            os.fsencode(f"{slashed(path.relative_to(root))}/".lower())
            for path in (home, *credential_stores(user_home, caller.env), *unreadable)
            if f"{slashed(path)}/".startswith(inside)
        )
        return cls(root, home, user_home, settings.config.undo, hidden)

    def hiding(self, path: bytes) -> bytes | None:
        """The hidden file or folder that holds `path`."""
        entry = self.hidden and covering(os.fsencode(os.fsdecode(path).lower()), self.hidden)
        return path[: len(entry)] if entry else None


class Repository(Struct, frozen=True):
    """The user's own git repository, which undo only ever reads."""

    index: Path
    packs: Path
    excludes: Path
    attributes: Path

    @classmethod
    def at(cls, root: Path) -> "Repository | None":
        if not (folders := git_folders(root)):
            return None
        own, shared = folders[0], folders[-1]
        info = shared / "info"
        return cls(own / "index", shared / "objects/pack", info / "exclude", info / "attributes")

    def pack_names(self) -> set[bytes]:
        return {os.fsencode(pack.name) for pack in self.packs.glob("*.pack")}

    def index_stamp(self) -> int:
        with suppress(OSError):
            return self.index.stat().st_mtime_ns
        return 0


class PersonalFiles(Struct, frozen=True):
    """The patterns and attributes that this user applies in every repository."""

    excludes: Path
    attributes: Path


async def personal_files(settings: Settings, workspace: Workspace) -> PersonalFiles:
    git = users_git(settings, workspace.root)
    folder = Path(git.env.get("XDG_CONFIG_HOME") or workspace.user_home / ".config", "git")
    files = {"core.excludesfile": folder / "ignore", "core.attributesfile": folder / "attributes"}
    with suppress(GitError):
        pattern = r"^core\.(excludes|attributes)file$"
        found = await git("config", "--path", "-z", "--get-regexp", pattern)
        for setting in os.fsdecode(found).split("\0")[:-1]:
            key, _, path = setting.partition("\n")
            files[key] = Path(path)
    return PersonalFiles(*files.values())
