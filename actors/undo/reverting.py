"""Takes a file, or one hunk of it, back to the last commit, and keeps what that replaces."""

from contextlib import closing
from pathlib import Path

from triode.actors.patching import PatchPlan
from triode.actors.patching.files import (
    Entry,
    File,
    Link,
    Replacement,
    folders_locked,
    read_entry,
    replace_all,
)
from triode.actors.supervisor.messages import JournalSpec
from triode.actors.system.git import users_git
from triode.actors.undo.patches import PatchLog
from triode.actors.undo.working_tree import WorkingTree, open_working_tree, paths_of
from triode.pipeline.config.settings import Settings
from triode.pipeline.diffs import without_hunk
from triode.pipeline.errors import TriodeError
from triode.pipeline.protocol.diffs import ChangedFile, FileRevert

_LINK, _SUBMODULE, _EXECUTABLE = b"120000", b"160000", b"100755"


async def plan_revert(request: FileRevert, settings: Settings) -> dict[str, Replacement]:
    """By path from the workspace's root. It writes nothing."""
    async with open_working_tree(settings) as tree:
        if tree is None:
            raise TriodeError("This folder is in no git repository, so only undo can go back.")
        [file] = tree.as_shown([request.file])
        plan = {}
        for path in paths_of([file]) if request.hunk is None else [file.path]:
            await _refuse_filter(path, tree, settings)
            now = read_entry(tree.root / path)
            if request.hunk is None:
                wanted = await _committed(path, now, tree, settings)
            else:
                wanted = await _without_hunk(file, request.hunk, now, tree)
            plan[path] = Replacement(tree.root / path, now, wanted)
    # The files were read after their diff was made, so only a second one shows that they match it.
    async with open_working_tree(settings) as again:
        assert again
        again.as_shown([request.file])
    return plan


def carry_out(replacements: list[Replacement], journal: JournalSpec, umask: int | None) -> None:
    """Changes all of the files or none, and none before its content is in the journal."""
    plan = PatchPlan((), "", tuple(replacements))
    with (
        folders_locked(each.path for each in replacements),
        closing(PatchLog(journal, plan, scratch=Path("/no/scratch"))) as log,
    ):
        log.begin()
        try:
            replace_all(replacements, umask)
        except BaseException:
            log.take_back()
            raise
        log.settle()


async def _committed(path: str, now: Entry, tree: WorkingTree, settings: Settings) -> Entry:
    """What checking the path out would put there, with the line ends that git's settings choose."""
    listed = await tree.git("ls-tree", "-z", tree.base, "--", f":(literal){path}")
    mode, name = listed.partition(b" ")[0], f"{tree.base}:./{path}"
    if mode == _SUBMODULE:
        raise TriodeError(f"{path} is a submodule, so use git itself for it.")
    if mode == _LINK:
        return Link((await tree.git("cat-file", "blob", name)).decode(errors="surrogateescape"))
    if not mode.startswith(b"100"):  # There was nothing, or a folder that this file replaced.
        return None
    data = await tree.git("cat-file", "--filters", name)
    own = now.mode if isinstance(now, File) else None
    if mode != _EXECUTABLE:
        return File(data, own and own & ~0o111)
    own = own or 0o666 & ~(settings.caller.umask or 0o022)
    return File(data, own if own & 0o100 else own | (own & 0o444) >> 2)


async def _without_hunk(file: ChangedFile, header: str, now: Entry, tree: WorkingTree) -> File:
    if file.kind != "update" or not isinstance(now, File):
        raise TriodeError(f"{file.path} can only be reverted as a whole.")
    old = await tree.git("cat-file", "blob", f"{tree.base}:./{file.old_path or file.path}")
    return File(without_hunk(file.hunks, header, old, now.data), now.mode)


async def _refuse_filter(path: str, tree: WorkingTree, settings: Settings) -> None:
    """Without the filter's program, a file in Git LFS would come back as its pointer."""
    found = await users_git(settings, tree.root)("check-attr", "-z", "filter", "--", path)
    if found.split(b"\0")[2] not in (b"unspecified", b"unset"):
        raise TriodeError(f"{path} is stored through a git filter, so use `git restore` for it.")
