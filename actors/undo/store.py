"""Where journals are kept, and for how long.

    undo/v2/WORKSPACE/EXPIRY_NAME/    a journal, named for its turn or beginning with `undo-`
    undo/v2/WORKSPACE/sizes           what has been added, a number of bytes on each line

Nothing depends on a file's time or on the workspace's path, so either may be copied or moved. There
is no lock, so a suspended process holds up no other.
"""

import hashlib
import os
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

from triode.actors.supervisor.journal import GENERATED, LOG
from triode.actors.supervisor.linux import birth_time
from triode.actors.system import bytes_used
from triode.actors.system.files import open_private, replace_file, resolved
from triode.actors.system.trees import remove_tree, walk
from triode.pipeline.paths import slashed
from triode.pipeline.undo.log import Log, records_in
from triode.pipeline.undo.steps import UndoError

DIFF = "diff"  # A turn's journal has its diff in this file.
DIFF_PARTS = "diff-parts"  # This lists the changes that did not fit in it, if there are any.
BY_UNDO = "undo-"
DAY = 24 * 3600


class UndoStore:
    """The journals of all workspaces."""

    def __init__(self, home: Path) -> None:
        self.home = resolved(home)
        self._path = self.home / "undo" / "v2"

    def new_journal(self, root: Path, name: str, keep_days: int) -> Path:
        """Where a journal is to be. Its first record creates it."""
        return self._path / workspace_key(root) / f"{int(time.time()) + keep_days * DAY:012}_{name}"

    def journals(self) -> dict[str, Path]:
        return {path.name.partition("_")[2]: path for path in self._path.glob("*/*_*")}

    def last_thread(self, folder: Path) -> str | None:
        """The last that changed `folder` or its checkout while that had another name."""
        return next((thread for _, thread in self._under_other_names(folder) if thread), None)

    def former_paths(self, folder: Path) -> set[Path]:
        """Where `folder` was when turns changed it, unless something else is there now."""
        paths = {path for path, _ in self._under_other_names(folder)}
        return {path for path in paths if not os.path.exists(path)}

    def _under_other_names(self, folder: Path) -> Iterator[tuple[Path, str]]:
        """The folder's path at the time and the thread, for each such journal, latest first."""
        above = (folder, *folder.parents)
        checkout = next((up for up in above if os.path.lexists(up / ".git")), folder)
        for root in dict.fromkeys((folder, checkout)):
            for log in sorted(self._path.glob(f"{workspace_key(root)}/*/{LOG}"), reverse=True):
                with suppress(OSError), log.open("rb") as lines:
                    match next(records_in(lines), None):
                        case ["begin", str(then), _, thread] if then != slashed(root):
                            yield Path(then, folder.relative_to(root)), thread or ""

    def add(self, journal: Path, max_bytes: int) -> None:
        """Counts a journal in, and makes room for it."""
        workspace = journal.parent
        with open_private(workspace / "sizes", "ab") as sizes:
            sizes.write(b"%d\n" % _size(journal))
        if sum(map(int, (workspace / "sizes").read_bytes().split())) > max_bytes:
            replace_file(workspace / "sizes", b"%d\n" % _trim(journal, max_bytes), sync=False)
        now = f"{int(time.time()):012}"
        for other in self._path.iterdir():
            with suppress(OSError):
                for name in os.listdir(other):
                    if "_" in name and name < now:
                        remove_journal(other / name)


def workspace_key(root: Path) -> str:
    """Names the folder itself, so that it stays the same when the folder is renamed."""
    identity = os.fsencode(root)
    with suppress(OSError):
        status = root.stat()
        born = getattr(status, "st_birthtime", None) or birth_time(identity) or status.st_dev
        identity = repr((status.st_ino, born)).encode()
    return hashlib.sha256(identity).hexdigest()[:16]


def journals_after(name: str, journals: dict[str, Path]) -> list[Path]:
    """Those of the workspace's later turns, undos and redos, in order. Ids sort by time."""
    own = {
        n.removeprefix(BY_UNDO): j for n, j in journals.items() if j.parent == journals[name].parent
    }
    return [own[other] for other in sorted(own) if other > name.removeprefix(BY_UNDO)]


def read_log(journal: Path, locate: Callable[[str], str] = str) -> Log:
    try:
        with (journal / LOG).open("rb") as lines:
            return Log(lines, slashed(journal), locate)
    except OSError as error:
        raise UndoError(f"Cannot read the journal {journal}: {error.strerror}.") from error


def remove_journal(journal: Path) -> None:
    # The log goes first, so that a removal cut short leaves no journal with holes.
    with suppress(OSError):
        (journal / LOG).unlink()
    remove_tree(journal)


def _trim(newest: Path, max_bytes: int) -> int:
    """Removes generated content and then whole turns, oldest first. Returns the size that is left.

    What an undo has overwritten stays until it expires, and so is not counted.
    """
    journals = sorted(newest.parent.glob("*_*"))
    turns = [journal for journal in journals if f"_{BY_UNDO}" not in journal.name]
    generated = {journal: _size(journal / GENERATED) for journal in journals}
    written = {journal: _size(journal) - generated[journal] for journal in turns}
    total = sum(generated.values()) + sum(written.values())
    # The margin spares the next turns from measuring all this again.
    target = max_bytes - max_bytes // 8
    for journal, size in generated.items():
        if total > (max_bytes if journal == newest else target):
            remove_tree(journal / GENERATED)
            total -= size
    for journal, size in written.items():
        if total > max_bytes and journal != newest:
            remove_journal(journal)
            total -= size
    return total


def _size(folder: Path) -> int:
    size = 0
    for parent, _, names in walk(folder):
        for name in names:
            with suppress(OSError):
                size += bytes_used(os.lstat(f"{parent}/{name}"))
    return size
