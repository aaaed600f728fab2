"""Stores each thread as a transcript: a file with one JSON record on each line.

    threads/ID.jsonl     a thread
    archived/ID.jsonl    an archived thread
    runs/ID.json         for a batch's thread, its repository and its diff
    blobs/SHA256         an image, stored once however many records and forks contain it

Transcripts are the only source of truth. The index is rebuilt from them, and can be deleted.

One writer. A `TranscriptFile` holds an exclusive `flock` on its file, which the kernel drops when
the process dies. Appending, archiving and deleting all take that lock, so they are refused while
another process has the thread loaded. Readers take no lock. They map the file and skip a line
that is incomplete or damaged.

Appending. `add` queues records, `write` hands them to the kernel, and `sync` makes them survive a
power cut. A new thread has no file until its first write. What a full disk does not take stays
queued for the next write, also past the session's end (unsaved.py). After a crash, a torn last line
is ended before anything is appended.

Erasing. The one change that is not an append is to erase an input. Its content is overwritten in
place and padded to the same length, so every offset into the file stays valid. The next `sync`
removes the copies in the prompt history, the index and the blobs.
"""

import hashlib
import mmap
import os
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from copy import copy
from pathlib import Path

from triode.actors.system import fs, lock
from triode.actors.system.files import private_folder, replace_file, sync_folder
from triode.pipeline.errors import TriodeError
from triode.pipeline.json_text import encode_lines
from triode.pipeline.transcript.reader import Transcript
from triode.pipeline.transcript.records import (
    HeaderRecord,
    InputRecord,
    Record,
)

_ID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")
# Quotes inside JSON strings are escaped, so these match fields and never a user's text.
_INLINE = re.compile(rb'"url":"(data:image/[\w.+-]+;base64,[\w+/=]{1024,})"')
_STORED = re.compile(rb'"url":"blob:([0-9a-f]{64})"')
# This stands in for a blob that was deleted, so that the thread still opens.
_ONE_PIXEL = (
    b"data:image/png;base64,"
    b"iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAAAAAA6fptVAAAACklEQVR4nGP4DwABAQEAsTj2FAAAAABJRU5ErkJggg=="
)


class ThreadStore:
    """The transcripts in one home. It holds no state, so anyone may create one."""

    def __init__(self, home: Path, save: Callable[[Path], None] | None = None) -> None:
        """`save` writes what this process still holds for a transcript, before that is locked."""
        self.home = home
        self._save = save
        self.blobs = Blobs(home / "blobs")

    def path(self, thread_id: str, archived: bool = False) -> Path:
        if not _ID.fullmatch(thread_id):
            raise TriodeError(f"there is no thread {thread_id}")
        return self.home / ("archived" if archived else "threads") / f"{thread_id}.jsonl"

    def find(self, thread_id: str) -> Path:
        for archived in (False, True):
            if (path := self.path(thread_id, archived)).exists():
                return path
        raise TriodeError(f"there is no thread {thread_id}")

    def run_file(self, thread_id: str) -> Path:
        return self.home / "runs" / f"{self.path(thread_id).stem}.json"

    def entries(self) -> Iterator[os.DirEntry[str]]:
        for folder in ("threads", "archived"):
            with suppress(FileNotFoundError), os.scandir(self.home / folder) as entries:
                yield from (entry for entry in entries if entry.name.endswith(".jsonl"))

    @contextmanager
    def reading(self, path: Path | str) -> Iterator[Transcript]:
        with open(path, "rb") as file:
            if os.fstat(file.fileno()).st_size == 0:
                yield Transcript(b"", self.blobs.restore, str(path))
                return
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
                yield Transcript(data, self.blobs.restore, str(path))

    def creating(self, thread_id: str) -> "TranscriptFile":
        """The file appears with its first write."""
        return self._file(self.path(thread_id))

    def writing(self, thread_id: str) -> "TranscriptFile":
        """Locks an existing transcript."""
        if self._save:
            self._save(self.path(thread_id))
        file = self._file(self.find(thread_id))
        file.open()
        return file

    def append(self, thread_id: str, record: Record) -> None:
        with closing(self.writing(thread_id)) as file:
            file.add([record])
            file.write()
            file.sync()

    def copy(
        self, source: Transcript, end: int, header: HeaderRecord, added: Iterable[Record]
    ) -> None:
        body = source.data[source.data.find(b"\n") + 1 : source.data.rfind(b"\n", 0, end) + 1]
        path = self.path(header.id)
        private_folder(path.parent)
        replace_file(path, encode_lines([header]) + body + encode_lines(added))

    def move(self, thread_id: str, archived: bool) -> None:
        target = self.path(thread_id, archived)
        private_folder(target.parent)
        with closing(self.writing(thread_id)) as file:
            file.path.rename(target)

    def delete_unused(self, digests: set[bytes]) -> None:
        orphans = set(digests)
        for entry in self.entries() if orphans else ():
            with suppress(FileNotFoundError), self.reading(entry.path) as transcript:
                orphans -= Blobs.named_in(transcript.data)
        for digest in orphans:
            self.blobs.delete(digest)

    def erase_from_indexes(self, thread_id: str) -> None:
        from triode.actors.storage import index, passages

        index.erase_thread(self.home, thread_id)
        passages.erase_thread(self.home, thread_id)

    def _file(self, path: Path) -> "TranscriptFile":
        def erase_copies(text: str, images: set[bytes]) -> None:
            from triode.actors.storage.prompt_history import History

            History(self.home).erase_text(text)
            self.delete_unused(images)
            self.erase_from_indexes(path.stem)

        return TranscriptFile(path, self.blobs, erase_copies)


class TranscriptFile:
    """The writing end of one transcript. Whoever loads the thread owns it, and closes it.

    It keeps what it could not write yet, so a full disk delays records and loses none.
    """

    def __init__(
        self, path: Path, blobs: "Blobs", erase_copies: Callable[[str, set[bytes]], None]
    ) -> None:
        """`erase_copies` is given the text and the images of each input that was erased."""
        self.path = path
        self.is_behind = False  # The last write failed.
        self._blobs = blobs
        self._erase_copies = erase_copies
        self._fd: int | None = None
        self._records: list[Record] = []
        self._bytes = b""
        self._to_erase: list[InputRecord] = []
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
        fd = fs.open(self.path, os.O_RDWR | os.O_APPEND | (os.O_CREAT if create else 0), 0o600)
        with ExitStack() as on_failure:
            on_failure.callback(os.close, fd)
            try:
                lock(fd)
            except BlockingIOError:
                raise TriodeError(
                    f"thread {self.path.stem} is in use by another triode process; "
                    "close it there, or fork the thread"
                ) from None
            if not self.path.exists():  # The lock's last holder did that after we had opened it.
                raise TriodeError(f"thread {self.path.stem} has just been archived or deleted")
            on_failure.pop_all()
        self._fd = fd
        size = os.fstat(fd).st_size
        if size and fs.pread(fd, 1, size - 1) != b"\n":
            self._bytes = b"\n"  # Never append onto a torn line.

    def add(self, records: Iterable[Record]) -> None:
        self._records += records

    def erase(self, inputs: Iterable[InputRecord]) -> None:
        """The next write takes their content out of the file, and the next sync their copies."""
        self._to_erase += inputs

    def hand_over(self) -> "TranscriptFile":
        """A copy that has the lock and all that is unwritten. Closing this one does nothing."""
        successor, self._fd = copy(self), None
        return successor

    def write(self) -> None:
        if not (self._records or self._bytes or self.is_behind):
            return
        self.is_behind = True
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
        self.is_behind = False

    def sync(self) -> None:
        """May run in a worker thread, while further writes go on."""
        if self._fd is not None:
            os.fsync(self._fd)
        while self._unsynced_folders:
            sync_folder(self._unsynced_folders.pop())
        while self._erased:
            self._erase_copies(*self._erased.pop())

    def close(self) -> None:
        if self._fd is not None:
            with suppress(OSError):
                if self._bytes and not os.fstat(self._fd).st_size:  # Not one byte could be written.
                    self.path.unlink()
            os.close(self._fd)
            self._fd = None

    def _encoded(self, records: list[Record]) -> bytes:
        return self._blobs.extract(encode_lines(records))

    def _overwrite(self, fd: int, written: Record, empty: Record) -> set[bytes]:
        """Replaces each copy of a record, in state records too, and returns the images it named."""
        old, new = (self._encoded([each]).rstrip() for each in (written, empty))
        with mmap.mmap(fd, 0) as data:
            start = 0
            while (start := data.find(old, start)) >= 0:
                data[start : start + len(old)] = new.ljust(len(old))
                start += len(old)
        return Blobs.named_in(old)


class Blobs:
    """Moves large images out of transcript lines into files named by their digest, and back."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def extract(self, lines: bytes) -> bytes:
        return _INLINE.sub(lambda found: b'"url":"blob:%s"' % self._store(found[1]), lines)

    def restore(self, line: bytes) -> bytes:
        return _STORED.sub(lambda found: b'"url":"%s"' % self._load(found[1]), line)

    @staticmethod
    def named_in(data: bytes | mmap.mmap) -> set[bytes]:
        return set(_STORED.findall(data))

    def delete(self, digest: bytes) -> None:
        (self._folder / digest.decode()).unlink(missing_ok=True)

    def _store(self, url: bytes) -> bytes:
        digest = hashlib.sha256(url).hexdigest()
        if not (self._folder / digest).exists():
            replace_file(private_folder(self._folder) / digest, url)
        return digest.encode()

    def _load(self, digest: bytes) -> bytes:
        try:
            return (self._folder / digest.decode()).read_bytes()
        except FileNotFoundError:
            return _ONE_PIXEL
