"""Where transcripts live, and what can be done to one that is not loaded."""

import mmap
import os
import re
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from triode.actors.files import private_folder, replace_file
from triode.actors.storage.blobs import Blobs
from triode.actors.storage.transcript_file import TranscriptFile
from triode.pipeline.errors import TriodeError
from triode.pipeline.jsonl import encode_lines
from triode.pipeline.transcript.reader import Transcript
from triode.pipeline.transcript.records import Header, Named, Record

_ID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")


class ThreadStore:
    def __init__(self, home: Path) -> None:
        self.home = home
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

    def creating(self, thread_id: str) -> TranscriptFile:
        """The file appears with its first write."""
        return self._file(self.path(thread_id))

    def writing(self, thread_id: str) -> TranscriptFile:
        """Locks an existing transcript."""
        file = self._file(self.find(thread_id))
        file.open()
        return file

    def append(self, thread_id: str, record: Record) -> None:
        with closing(self.writing(thread_id)) as file:
            file.add([record])
            file.write()
            file.sync()

    def copy(self, source: Transcript, end: int, header: Header) -> None:
        body = source.data[source.data.find(b"\n") + 1 : source.data.rfind(b"\n", 0, end) + 1]
        path = self.path(header.id)
        private_folder(path.parent)
        # The name stays with the original, so that it still finds one thread.
        replace_file(path, encode_lines([header]) + body + encode_lines([Named(None)]))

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

    def _file(self, path: Path) -> TranscriptFile:
        def erase_copies(text: str, images: set[bytes]) -> None:
            from triode.actors.storage.index import erase_thread
            from triode.actors.storage.prompt_history import History

            History(self.home).erase_text(text)
            self.delete_unused(images)
            erase_thread(self.home, path.stem)

        return TranscriptFile(path, self.blobs, erase_copies)
