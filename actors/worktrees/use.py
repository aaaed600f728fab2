"""The lock that keeps a worktree from being removed while a thread of any process is in it."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from triode.actors.system import lock
from triode.actors.system.files import open_lock, resolved
from triode.actors.system.project_root import origin_in, worktree_folder
from triode.pipeline.errors import TriodeError

_USE = "use"


class WorktreeUse:
    """One thread's share of the lock of the worktree that it is in, if it is in one."""

    def __init__(self) -> None:
        self._held = ExitStack()

    def move_to(self, cwd: Path, home: Path) -> None:
        folder = worktree_folder(resolved(cwd), home)
        with ExitStack() as taken:
            if folder and origin_in(folder):
                removing = f"The worktree {folder.name} is being removed."
                with suppress(OSError):  # Nothing can be removed from a read-only home.
                    taken.enter_context(_locked(folder, removing, shared=True))
            self.close()
            self._held = taken.pop_all()

    def close(self) -> None:
        self._held.close()


@contextmanager
def unused(folder: Path) -> Iterator[None]:
    """Raises if a thread is in that worktree, and lets none in during the block."""
    with _locked(folder, f"A thread is open in {folder.name}. Close it first."):
        yield


def is_in_use(folder: Path) -> bool:
    with suppress(TriodeError), unused(folder):
        return False
    return True


@contextmanager
def _locked(folder: Path, refusal: str, shared: bool = False) -> Iterator[None]:
    with open_lock(folder / _USE) as file:
        try:
            lock(file, shared=shared)
        except BlockingIOError:
            raise TriodeError(refusal) from None
        yield
