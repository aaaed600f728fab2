"""Gives a batch's thread a folder to go on in, since the copy that it ran in has been removed.

That folder has the run's commit and its diff. For a checkout on this machine it is one of the
user's worktrees, whose work they can merge. For any other repository it is a copy that stays.
"""

import os
from contextlib import suppress
from pathlib import Path

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from triode.actors.batch.checkouts import open_working_copies
from triode.actors.config.load import load_settings
from triode.actors.storage.store import ThreadStore
from triode.actors.system.files import private_folder, replace_file
from triode.actors.system.git import GitError, plain_git
from triode.actors.system.trees import make_folder
from triode.actors.worktrees.named import NamedWorktrees
from triode.pipeline.batch.runs import Outcome, Source
from triode.pipeline.batch.summary import repository_name
from triode.pipeline.batch.tasks import folder_name
from triode.pipeline.config.settings import Caller
from triode.pipeline.errors import TriodeError
from triode.pipeline.transcript.views import stored_thread


class _Run(Struct, frozen=True):
    """What is stored of a thread's run. The batch's output folder may be moved or deleted."""

    task_id: str
    source: Source
    diff: bytes
    reopened: str | None = None  # The folder that it has been given.


def remember_run(store: ThreadStore, outcome: Outcome, diff: bytes) -> None:
    if outcome.thread_id and outcome.repo:
        source = Source(outcome.repo, outcome.commit, outcome.subfolder)
        private_folder((file := store.run_file(outcome.thread_id)).parent)
        with suppress(OSError, msgspec.DecodeError):
            if msgspec.json.decode(file.read_bytes(), type=_Run).reopened:
                return  # The thread has gone on in a folder of its own.
        replace_file(file, msgspec.json.encode(_Run(outcome.id, source, diff)), sync=False)


async def reopen(thread_id: str, caller: Caller) -> tuple[str | None, str | None]:
    """The thread's new folder and what to tell the user, unless it has been moved before."""
    store = ThreadStore(caller.home)
    with store.reading(store.find(thread_id)) as transcript:
        own = stored_thread(transcript).cwd
        if own != transcript.header().cwd or os.path.isdir(own):
            return None, None
    file = store.run_file(thread_id)
    try:
        run = msgspec.json.decode(file.read_bytes(), type=_Run)
        if run.reopened and os.path.isdir(run.reopened):
            return run.reopened, None
        source = run.source
        is_checkout = source.revision and os.path.lexists(f"{source.location}/.git")
        root, notice = await (
            _worktree(run, caller) if is_checkout else _copy(run, thread_id, caller)
        )
    except (TriodeError, msgspec.DecodeError) as error:
        raise TriodeError(
            f"The repository of this batch's thread cannot be opened: {error}. "
            "Pass --cd to go on in another folder."
        ) from None
    cwd = str(make_folder(root / source.subfolder))
    replace_file(file, msgspec.json.encode(replace(run, reopened=cwd)))
    return cwd, notice


async def _worktree(run: _Run, caller: Caller) -> tuple[Path, str]:
    checkout = Path(run.source.location)
    named = NamedWorktrees(load_settings(replace(caller, cwd=checkout)))
    worktree = await named.create(None, run.task_id, run.source.revision)
    is_applied = not run.diff
    with suppress(GitError):
        await worktree.snapshots.git("apply", "--index", "--whitespace=nowarn", stdin=run.diff)
        is_applied = True
    name = worktree.folder.name
    return worktree.root, (
        f"{_notice(f'the worktree {name} of {checkout}', is_applied)} "
        f"In that checkout, `triode worktree merge {name}` takes its work."
    )


async def _copy(run: _Run, thread_id: str, caller: Caller) -> tuple[Path, str]:
    name = folder_name(repository_name(run.source.location))[:60]
    root = private_folder(caller.home / "clones").resolve() / f"{name}-{thread_id[-12:]}"
    is_applied = False
    async with open_working_copies(caller) as copies, copies.open(run.source) as copy:
        with suppress(TriodeError):
            await copy.changes.apply(run.diff)
            is_applied = True
        copy.root.rename(root)
    if run.source.revision:
        git = plain_git(load_settings(caller), root)
        await git("remote", "add", "--", "origin", run.source.location)
        await git("branch", "--move", f"triode/{root.name[-12:]}")
    return root, _notice(f"{root}, a copy of {run.source.location}", is_applied)


def _notice(where: str, is_applied: bool) -> str:
    state = "with its diff" if is_applied else "but without its diff, which does not apply there"
    return f"This thread ran in a batch. It goes on in {where}, {state}."
