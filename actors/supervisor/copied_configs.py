"""Lets `cp` and `tar` write a nested repository's config, though the listener sees no `write`.

The command gets a file in memory. Before each of its later calls, and at its end, what it has
written there is checked and then copied to the real file. git writes a `.git` file this way too.
"""

import os
from collections.abc import Callable
from contextlib import suppress

from triode.actors.supervisor.linux import memory_file
from triode.actors.supervisor.paths import Place
from triode.actors.supervisor.policy import MAX_CONFIG_BYTES

Check = Callable[[bytes], bytes | None]  # Gives the text to store, or None to refuse it.

_MAX_OPEN = 8  # Each costs every later call a look.


class _Copy:
    def __init__(self, real: int, place: Place, check: Check) -> None:
        self.check = check
        self.real, self.name, self.path = real, place.name, place.path
        self.folder = os.dup(place.folder)
        self.draft = memory_file(b"config")
        os.fchmod(self.draft, os.fstat(real).st_mode & 0o777)
        self.seen = (0, 0, 0)
        self.refused = b""

    def update(self) -> None:
        status = os.fstat(self.draft)
        if (state := (status.st_size, status.st_mode, status.st_ctime_ns)) == self.seen:
            return
        self.seen = state
        text = os.pread(self.draft, MAX_CONFIG_BYTES + 1, 0)
        checked = self.check(text) if len(text) <= MAX_CONFIG_BYTES else None
        self.refused, text = (text, b"") if checked is None else (b"", checked)
        os.ftruncate(self.real, 0)
        os.pwrite(self.real, text, 0)
        os.fchmod(self.real, status.st_mode & 0o666)

    def close(self) -> None:
        for fd in (self.real, self.draft, self.folder):
            os.close(fd)

    def keep_refused(self) -> None:
        """`mv` may already have removed the original."""
        flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
        with open(os.open(self.name + b".refused", flags, 0o600, dir_fd=self.folder), "wb") as file:
            file.write(self.refused)


class CopiedConfigs:
    """The new configs that one command has opened for writing."""

    def __init__(self) -> None:
        self._copies: list[_Copy] = []
        self._notes: list[str] = []
        self._is_ending = False

    def begin(self, real: int, place: Place, check: Check) -> int:
        """Takes the descriptor of the new, empty file. Returns the one for the command."""
        for earlier in [copy for copy in self._copies if copy.path == place.path]:
            self._copies.remove(earlier)  # Or it would write its text over the new one's.
            earlier.close()
        if len(self._copies) == _MAX_OPEN:
            self._close(self._copies.pop(0))
        self._copies.append(copy := _Copy(real, place, check))
        return os.dup(copy.draft)

    def update(self) -> None:
        """For the listener's thread, before each call."""
        while self._is_ending and self._copies:
            self._close(self._copies.pop())
        for copy in self._copies:
            with suppress(OSError):  # Closing it tries again, and reports the error.
                copy.update()

    def end_command(self) -> list[str]:
        """For the other thread. Returns a note for each config that was not written."""
        if self._copies:
            # The filter binds this thread, so it has the listener finish, by making any call.
            self._is_ending = True
            with suppress(OSError):
                os.mkdir("/")
        notes, self._notes, self._is_ending = self._notes, [], False
        return notes

    def _close(self, copy: _Copy) -> None:
        path = ascii(os.fsdecode(copy.path))
        try:
            copy.seen = (0, 0, 0)
            copy.update()
            if copy.refused:
                copy.keep_refused()
                self._notes.append(
                    f"The sandbox left {path} empty, since its settings could make git run a "
                    "program. They are beside it, in a file whose name ends in .refused."
                )
        except OSError as error:
            self._notes.append(f"The sandbox could not write {path}: {error.strerror}.")
        finally:
            copy.close()
