"""A session's temporary folder."""

import os
import re
import stat
import sys
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import trio

from triode.actors.system import lock_folder
from triode.actors.system.files import located, resolved
from triode.actors.system.trees import make_folder, remove_tree
from triode.pipeline.errors import TriodeError
from triode.pipeline.paths import is_absolute, is_within
from triode.pipeline.policy.permissions import Permissions

if sys.platform == "win32":  # Each user has a temp folder that others cannot enter.
    TMP, _user = Path(tempfile.gettempdir()), lambda: 0
else:
    TMP, _user = Path("/tmp"), os.getuid
KEPT = "kept"  # The folder, beside those of sessions, for what must outlast them.
_APPLE_USER_FOLDERS = (65536, 65537, 65538)  # For confstr: those for data, temp files and caches.


def usual_parent() -> Path:
    """Where sessions without a TMPDIR have their folders."""
    return resolved(TMP) / f"triode-{_user()}"


def apple_folders(session: Path) -> list[Path]:
    """On macOS, the session's own folder in each of those that the system gives a user."""
    found: list[Path] = []
    if sys.platform == "darwin":
        from triode.pipeline.sandbox.seatbelt import APPLE_FOLDER_PREFIX

        for number in _APPLE_USER_FOLDERS:
            with suppress(OSError):
                if folder := os.confstr(number):
                    found.append(resolved(folder) / f"{APPLE_FOLDER_PREFIX}{session.name}")
    return found


def in_private_tmp(path: Path, permissions: Permissions) -> Path | None:
    """Where triode finds a path that commands have in the session's own /tmp. None for others."""
    if not str(path).startswith("/tmp/") or is_within(path, permissions.workspace):
        return None
    if not permissions.has_private_tmp or permissions.can_write(path):
        return None
    from triode.actors.supervisor.shared_tmp import is_free_or_own

    folder = SessionFolder(permissions.temp.parent)
    is_own = is_free_or_own(os.fsencode(path.parts[2]), os.fsencode(folder.state))
    if is_own and os.path.lexists(TMP / path.parts[2]):
        return path
    # Under bubblewrap, a command may also have written its own version of one of the machine's.
    private = folder.private_tmp / path.relative_to(TMP)
    is_changed = os.path.isfile(private) and os.path.getsize(private)
    return resolved(private) if is_own or is_changed else None


def locate(name: str | Path, cwd: Path, permissions: Permissions) -> Path:
    """triode's path for one that the model or a command wrote. One in an image stays as it is."""
    if permissions.in_image and Path(name).parts[:1] == ("~",):
        name = Path(permissions.shown_home, *Path(name).parts[1:])
    if permissions.in_image or permissions.alias:
        written = Path(os.path.normpath(permissions.shown_path(cwd) / name))
        if permissions.is_in_image(real := permissions.real_path(written)):
            return written
        name = real if real != written else name
    return located(name, cwd, permissions.user_home)


class SessionFolder:
    """The session's commands can read all of it, and write only `temp`.

    It is locked while the session lives, so a folder without a lock is that of a crashed session.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.temp = path / "tmp"
        self.spill = path / "spill"
        self.bin = path / "bin"
        self.state = path / "state"  # The marks of listening sockets.
        self.private_tmp = self.state / "tmp"  # Under bubblewrap, what commands write to /tmp.
        self.layers = path / "layers"  # What commands write to an image, and perhaps to caches.
        self.version = 0
        self.replacements: dict[Path, Path] = {}  # By the hidden file that each stands in for.
        self._lock: int | None = None

    @classmethod
    def new(cls, env: dict[str, str]) -> "SessionFolder":
        named = env.get("TMPDIR", "")
        if re.fullmatch(r"(/private)?/var/folders/[^/]+/[^/]+/T/?", named):
            named = ""  # That of macOS takes over half of the room in a socket's address.
        system = named if is_absolute(named) and os.path.isdir(named) else TMP
        # Short, since a unix socket's whole path must fit in about 100 bytes.
        return cls(resolved(system) / f"triode-{_user()}" / os.urandom(4).hex())

    @property
    def exists(self) -> bool:
        return self._lock is not None

    def create(self, variable: str = "TMPDIR") -> None:
        """`variable` is the one that chooses where it is, for the advice on a failure."""
        # A sandbox can only hide what exists, and a session may start there while a command runs.
        with suppress(OSError):
            usual_parent().mkdir(mode=0o700)
        try:
            while not self.exists:
                self._make()
                self._lock_and_populate()
        except OSError as error:
            reason = f"Cannot make the temp folder {self.path}: {error.strerror}."
            raise TriodeError(f"{reason} Set {variable} to a folder that you can write.") from error

    def replace_hidden(self, original: Path, content: bytes) -> Path:
        """Has commands read `content` in place of a hidden file. Returns the file that holds it.

        Only bubblewrap can show it at the original's path. Elsewhere the tool has to be told of it.
        """
        copy = self.path / "settings" / original.relative_to(original.anchor)
        make_folder(copy.parent)
        copy.write_bytes(content)  # In place, since a mount stays with the file.
        self.replacements[original] = copy
        self.outdate()
        return copy

    def missed_outside(self, script: str) -> list[str]:
        """A note for each file in the session's /tmp that a script names, if it runs outside."""
        names = dict.fromkeys(re.findall(r"(?<![\w/.])/tmp/([\w.+-]+)", script))
        return [
            f"Outside the sandbox, the session's /tmp/{name} is at {self.private_tmp / name}."
            for name in names
            if name.strip(".") and os.path.lexists(self.private_tmp / name)
        ]

    def outdate(self) -> None:
        """Has the next command get a new layout."""
        self.version += 1

    async def remove(self) -> None:
        """Finishes even in a cancelled scope."""
        lock, self._lock = self._lock, None
        if lock is not None:
            with trio.CancelScope(shield=True):
                await trio.to_thread.run_sync(_delete, self.path)
            os.close(lock)

    def abandoned(self) -> Iterator["SessionFolder"]:
        """The folders of sessions that crashed, now locked by us."""
        for path in self.path.parent.iterdir():
            if path.name == KEPT:
                continue
            other = SessionFolder(path)
            with suppress(OSError):
                if os.listdir(path):
                    other._acquire_lock()
                else:  # Its owner was killed, or has not locked it yet and will make it again.
                    path.rmdir()
            if other.exists:
                yield other

    def _make(self) -> None:
        shared = self.path.parent
        while not self.path.is_dir():
            shared.mkdir(mode=0o700, exist_ok=True)
            with suppress(FileNotFoundError):  # Another session, ending, has just removed it.
                status = shared.lstat()
                if status.st_uid != _user() or not stat.S_ISDIR(status.st_mode):
                    raise OSError(0, "its parent belongs to someone else")
                self.path.mkdir(mode=0o700)

    def _lock_and_populate(self) -> None:
        try:
            self._acquire_lock()
            self.temp.mkdir()
            self.spill.mkdir()
            self.state.mkdir()
        except FileNotFoundError:  # Another session took it for abandoned and removed it.
            lock, self._lock = self._lock, None
            if lock is not None:
                os.close(lock)

    def _acquire_lock(self) -> None:
        self._lock = lock_folder(self.path)


def _delete(root: Path) -> None:
    if os.path.isdir(root / "state/made"):
        from triode.actors.supervisor.shared_tmp import made_by

        for path in made_by(os.fsencode(root / "state")):
            remove_tree(Path(os.fsdecode(path)))
    for folder in (*apple_folders(root), root):
        remove_tree(folder)
    with suppress(OSError):  # Only the last session finds it empty.
        if root.parent != usual_parent():
            root.parent.rmdir()
