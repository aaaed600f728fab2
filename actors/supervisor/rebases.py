"""Keeps a command from leaving a program to run in an unfinished rebase or cherry-pick.

git stores the steps that remain in files, and the user's own `git rebase --continue` follows them
outside the sandbox. Those files cannot be checked as they are written: `git rebase --exec` needs
such steps while it runs, and an editor changes the list in place. So each step that a command has
added, and that names a program, is removed when the command ends.
"""

import os
import re
import stat
from contextlib import suppress
from functools import partial

from triode.actors.supervisor import linux
from triode.actors.supervisor.paths import Place, identity
from triode.actors.supervisor.policy import GIT_SEQUENCES

# The lines that name a program, by file. A merge strategy with a slash is taken for a path.
_RUNS = {b"git-rebase-todo": rb"\s*(exec|x)", b"strategy": rb".*/", b"opts": rb".*/"}
_MAX_BYTES, _MAX_NOTE = 2**24, 500


def can_name_program(path: bytes) -> bool:
    """Whether this path in a git folder is one of the files with a rebase's steps."""
    folder, name = os.path.split(path.lower())
    return name in _RUNS and os.path.basename(folder) in GIT_SEQUENCES


class Rebases:
    """The folders of steps that one command has changed."""

    def __init__(self, state: bytes) -> None:
        self._state = state
        # By identity: the open folder, and the lines in it that are the user's own.
        self._changed: dict[tuple[int, int], tuple[int, set[bytes]]] = {}

    def before_change(self, place: Place) -> None:
        """For the listener's thread, with any path in a git folder."""
        if not can_name_program(place.path):
            return
        path = os.path.dirname(place.path)
        folder = os.dup(place.folder) if place.name else os.open(path, os.O_PATH)
        for key, (earlier, _) in list(self._changed.items()):
            if not os.fstat(earlier).st_nlink:  # That rebase is over.
                os.close(self._changed.pop(key)[0])
        if (key := identity(os.fstat(folder))) in self._changed:
            os.close(folder)
        else:
            self._changed[key] = folder, self._users_lines(folder)

    def end_command(self) -> list[str]:
        """For the other thread, whose writes go through the listener. Returns notes."""
        changed, self._changed, notes = self._changed, {}, []
        for folder, own in changed.values():
            for name in _RUNS:
                try:
                    removed = b"; ".join(_remove_programs(folder, name, own))
                except OSError as error:
                    notes.append(
                        f"The sandbox could not check {name.decode()} in an unfinished rebase: "
                        f"{error.strerror}. Abort that rebase, since it could run a program."
                    )
                    continue
                if removed:
                    notes.append(
                        "The sandbox removed these steps from the unfinished rebase, since the "
                        f"user's own git would run them: {os.fsdecode(removed[:_MAX_NOTE])!a}. "
                        "Run them yourself if they are needed."
                    )
        for folder, _ in (*changed.values(), *self._changed.values()):
            os.close(folder)
        self._changed = {}
        return notes

    def _users_lines(self, folder: int) -> set[bytes]:
        """As the session first found them, so that no command takes another's for the user's."""
        born = linux.birth_time(b"/proc/self/fd/%d/." % folder).hex().encode()
        record = b"%s/rebase-%d-%s" % (self._state, os.fstat(folder).st_ino, born)
        with suppress(FileExistsError), open(record, "xb") as file:
            for name, runs in _RUNS.items():
                with suppress(OSError):
                    file.writelines(line for line in _lines(folder, name) if re.match(runs, line))
        with open(record, "rb") as file:
            return {line.strip() for line in file}


def _remove_programs(folder: int, name: bytes, own: set[bytes]) -> list[bytes]:
    """Returns the lines that were removed."""
    if not os.fstat(folder).st_nlink:
        return []
    if (mode := os.fstat(folder).st_mode) & stat.S_IRWXU != stat.S_IRWXU:
        os.fchmod(folder, mode | stat.S_IRWXU)  # The listener accepts an O_PATH descriptor.
    try:
        status = os.lstat(name, dir_fd=folder)
    except FileNotFoundError:
        return []
    lines = [b"(a file that could not be checked)"]
    kept: list[bytes] = []
    with suppress(OSError):
        lines = _lines(folder, name)
        kept = [line for line in lines if line.strip() in own or not re.match(_RUNS[name], line)]
    # Under a second name, the file could be changed later.
    if kept != lines or status.st_nlink > 1:
        os.unlink(name, dir_fd=folder)
        with open(name, "xb", opener=partial(os.open, mode=0o666, dir_fd=folder)) as file:
            file.writelines(kept)
    stayed = set(kept)
    return list(dict.fromkeys(line.strip() for line in lines if line not in stayed))


def _lines(folder: int, name: bytes) -> list[bytes]:
    """Raises unless it is a regular file of a usual size."""
    with open(os.open(name, os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=folder), "rb") as file:
        status = os.fstat(file.fileno())
        if not stat.S_ISREG(status.st_mode) or status.st_size > _MAX_BYTES:
            raise OSError
        return [line.removesuffix(b"\n") + b"\n" for line in file]
