"""What git needs in the sandbox: the grant for a command that commits, and a place for LFS."""

import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from triode.actors.sandbox.grants import grant_of_paths, granting, narrowest_grant
from triode.actors.sandbox.permissions import unwritable
from triode.actors.sandbox.protected import git_folders
from triode.actors.system.files import resolved
from triode.pipeline.config.settings import Settings
from triode.pipeline.errors import TriodeError
from triode.pipeline.policy.git import GitWrite
from triode.pipeline.policy.permissions import Permissions
from triode.pipeline.protocol.questions import Grant


async def grant_for_git(
    writes: Sequence[GitWrite], cwd: Path, current: Permissions, settings: Settings
) -> Grant:
    """What these commands will be refused: their repositories, and files that they check out.

    git carries on when it cannot replace a file, so asking afterwards would be too late.
    """
    paths: list[Path] = []
    for write in writes:
        folder = resolved(cwd / write.folder)
        if not (os.path.isdir(folder) and current.can_write(folder)):
            continue
        if write.subcommand == "init" and not git_folders(folder):
            if folder / ".git" not in current.protected:
                break  # The commands after it work in a nested repository, which needs no grant.
            paths.append(folder / ".git")
        elif top := next(filter(git_folders, (folder, *folder.parents)), None):
            needed = unwritable(current, [each / "index" for each in git_folders(top)])
            paths += (narrowest_grant(path, current) for path in needed)
            # triode runs no git of its own in a repository that a command could have made.
            if write.checked_out and top / ".git" in current.protected:
                changed = await _changed_files(top, write.checked_out, settings)
                if blocked := unwritable(current, changed):
                    # A session in a subfolder cannot write the rest of the checkout.
                    paths += [top, *unwritable(granting(current, [top]), blocked)]
    return grant_of_paths(filter(current.can_read, paths), current)


def with_committing(current: Permissions) -> Permissions:
    """Lets commands commit in each git folder that is one of the writable roots."""
    roots = [
        root for root in current.writable if root.name == ".git" or root in current.git_folders
    ]
    return granting(current, roots) if roots else current


def lfs_variables(current: Permissions, env: Mapping[str, str]) -> dict[str, str]:
    """Moves Git LFS's store to the temp folder while the repository is read-only.

    Even `git status` has LFS store each file that it compares. Other repositories keep their own.
    """
    if not (current.git_folders and os.access(f"{current.git_folders[-1]}/lfs", os.F_OK)):
        return {}
    if current.can_write((shared := current.git_folders[-1]) / "lfs"):
        return {}
    if not (file := current.temp.with_name("lfs.gitconfig")).exists():
        store = re.sub(r'["\\]', r"\\\g<0>", f"{current.temp}/lfs")
        file.write_bytes(os.fsencode(f'[lfs]\n\tstorage = "{store}"\n'))
    pattern = re.sub(r"[\\*?\[]", r"\\\g<0>", str(shared))
    first = int(count) if (count := env.get("GIT_CONFIG_COUNT", "")).isdecimal() else 0
    variables = {"GIT_CONFIG_COUNT": str(first + 2)}
    # The second pattern is for its worktrees and submodules.
    for number, folders in enumerate((pattern, f"{pattern}/"), first):
        variables[f"GIT_CONFIG_KEY_{number}"] = f"includeIf.gitdir:{folders}.path"
        variables[f"GIT_CONFIG_VALUE_{number}"] = str(file)
    return variables


async def _changed_files(top: Path, commits: str, settings: Settings) -> list[Path]:
    from triode.actors.system.git import users_git

    with suppress(TriodeError):  # Perhaps the script has yet to make that branch.
        options = ("--name-only", "--no-renames", "--no-relative", "--ignore-submodules")
        names = await users_git(settings, top)("diff", "-z", *options, commits, "--")
        paths = (top / os.fsdecode(name) for name in names.split(b"\0")[:-1])
        return [path for path in paths if ".." not in path.parts]
    return []
