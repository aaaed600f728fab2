"""The writing end of one transcript."""

import fcntl
import mmap
import os
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

from triode.actors.files import private_folder, sync_folder
from triode.actors.storage.blobs import Blobs
from triode.pipeline.errors import TriodeError
from triode.pipeline.jsonl import encode_lines
from triode.pipeline.transcript.records import Received, Record


class TranscriptFile:
    """Holds what it could not write yet, so a full disk delays records and loses none."""

    def __init__(
        self, path: Path, blobs: Blobs, erase_copies: Callable[[str, set[bytes]], None]
    ) -> None:
        """`erase_copies` is given the text and the images of each input that was erased."""
        self.path = path
        self._blobs = blobs
        self._erase_copies = erase_copies
        self._fd: int | None = None
        self._records: list[Record] = []
        self._bytes = b""
        self._to_erase: list[Received] = []
        self._erased: list[tuple[str, set[bytes]]] = []
        self._unsynced_folders: list[Path] = []

    @property
    def is_open(self) -> bool:
        return self._fd is not None

    def open(self, create: bool = False) -> None:
        """Takes the writer's lock, which the system drops if this process dies."""
        if create:
            folder = self.path.parent
            self._unsynced_folders = [folder] if folder.is_dir() else [folder, folder.parent]
            private_folder(folder)
        fd = os.open(self.path, os.O_RDWR | os.O_APPEND | (os.O_CREAT if create else 0), 0o600)
        try:
            fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            os.close(fd)
            raise TriodeError(
                f"thread {self.path.stem} is in use by another triode process; "
                "close it there, or fork the thread"
            ) from None
        self._fd = fd
        size = os.fstat(fd).st_size
        if size and os.pread(fd, 1, size - 1) != b"\n":
            self._bytes = b"\n"  # Never append onto a torn line.

    def add(self, records: Iterable[Record]) -> None:
        self._records += records

    def erase(self, inputs: Iterable[Received]) -> None:
        """The next write takes their content out of the file, and the next sync their copies."""
        self._to_erase += inputs

    def write(self) -> None:
        if not (self._records or self._bytes):
            return
        if self._fd is None:
            self.open(create=True)
        assert self._fd is not None
        self._bytes += self._encoded(self._records)
        self._records.clear()
        try:
            while self._bytes:
                self._bytes = self._bytes[os.write(self._fd, self._bytes) :]
        except OSError as error:
            error.filename = str(self.path)
            raise
        while self._to_erase:
            received, images = self._to_erase[-1], set[bytes]()
            for written, empty in received.erasures():
                images |= self._overwrite(self._fd, written, empty)
            self._erased.append((self._to_erase.pop().typed.text, images))

    def sync(self) -> None:
        """May run in a thread, beside further writes."""
        if self._fd is not None:
            os.fsync(self._fd)
        while self._unsynced_folders:
            sync_folder(self._unsynced_folders.pop())
        while self._erased:
            self._erase_copies(*self._erased.pop())

    def close(self) -> None:
        if self._fd is not None:
            with suppress(OSError):
                if self._bytes and not os.fstat(self._fd).st_size:  # The disk took none of it.
                    self.path.unlink()
            os.close(self._fd)
            self._fd = None

    def _encoded(self, records: list[Record]) -> bytes:
        return self._blobs.extract(encode_lines(records))

    def _overwrite(self, fd: int, written: Record, empty: Record) -> set[bytes]:
        """In place, in checkpoints too, and padded so that every offset stays true.

        Returns the images that the record named.
        """
        old, new = (self._encoded([each]).rstrip() for each in (written, empty))
        with mmap.mmap(fd, 0) as data:
            start = 0
            while (start := data.find(old, start)) >= 0:
                data[start : start + len(old)] = new.ljust(len(old))
                start += len(old)
        return Blobs.named_in(old)


def is_locked(path: str) -> bool:
    """Whether a live process has the transcript open for writing."""
    with open(path, "rb") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False
