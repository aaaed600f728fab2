"""The folder that checkpoints cover, and what they take from its own repository."""

import os
from contextlib import suppress
from pathlib import Path

from msgspec import Struct

from triode.actors.sandbox.permissions import credential_stores, denied
from triode.actors.sandbox.protected import git_folders
from triode.actors.system.files import resolved
from triode.actors.system.git import GitError, users_git
from triode.pipeline.config.schema import Undo
from triode.pipeline.config.settings import Settings
from triode.pipeline.undo import UndoError, covering


class Workspace(Struct, frozen=True):
    """The folder that undo covers, with its limits and the paths that it must not read."""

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
        project = resolved(settings.project_root or cwd)
        # A home folder that is a repository of dotfiles is not the project of all below it.
        root = cwd if user_home.is_relative_to(project) else project
        sandbox = settings.config.sandbox
        unreadable = denied(sandbox.deny_read, cwd, project, user_home, sandbox.glob_skips)
        unreadable += map(resolved, caller.secrets)
        inside = os.path.join(root, "")
        hidden = frozenset(
            os.fsencode(f"{path.relative_to(root)}/".lower())
            for path in (home, *credential_stores(user_home, caller.env), *unreadable)
            if f"{path}/".startswith(inside)
        )
        return cls(root, home, user_home, settings.config.undo, hidden)

    def check(self) -> None:
        if self.user_home.is_relative_to(self.root):
            raise UndoError(f"Undo does not cover all of {self.root}. Start in a project's folder.")
        if b"./" in self.hidden:
            raise UndoError(f"Undo does not cover {self.root}, which commands may not read.")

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
