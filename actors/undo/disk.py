"""The files that an undo works on: the real ones, or a preview of what would become of them.

triode is not in the sandbox, and a job that is can swap a folder for a link at any moment. So no
path is opened here in a way that follows a link.
"""

import errno
import os
import stat
import sys
import time
from collections.abc import Callable, Iterator, Set
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from itertools import count
from pathlib import Path
from typing import BinaryIO, Protocol

from msgspec.structs import astuple, replace

from triode.actors.patching.files import copy_ownership
from triode.actors.supervisor import linux
from triode.actors.supervisor.journal import (
    Fields,
    JournalWriter,
    Record,
    copy_content,
    fields_of,
    open_parent,
    open_to_read,
    text,
)
from triode.actors.supervisor.paths import Place
from triode.actors.system import fs
from triode.pipeline.undo.log import OpenExchange
from triode.pipeline.undo.steps import (
    Move,
    State,
    Tree,
    UndoError,
    is_continued,
    is_file,
    is_folder,
)

_ABSENT = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP)
_RENAME_NOREPLACE, _RENAME_EXCHANGE = 1, 2
# Needed only where the journal is on another file system. The next try at that path removes it.
_BESIDE = b".triode-undo.tmp"
_STAGED = "staged"
_CHUNK_BYTES = 2**20


class Disk(Protocol):
    """What `Restore` needs. Each change raises OSError if it cannot be made."""

    def look(self, path: str) -> State | None: ...

    def is_empty(self, folder: str) -> bool: ...

    def put(self, path: str, current: State | None, new: State | None, in_place: bool) -> None:
        """A new file gets the present time, unless `new` has one."""

    def set_attributes(self, path: str, current: State, new: State) -> None: ...

    def move(self, move: Move, current: State) -> None: ...

    def mark_done(self, key: str) -> None: ...

    def unlocked(self, folders: list[str], inodes: Set[int]) -> AbstractContextManager[object]:
        """Opens these folders to their owner for the block, if they are among `inodes`."""


@contextmanager
def place_of(path: str) -> Iterator[Place]:
    place = open_parent(os.fsencode(path))
    try:
        yield place
    finally:
        os.close(place.folder)


def look(path: str) -> State | None:
    """What is there now. A file's content is at the path itself."""
    try:
        with place_of(path) as place:
            return State(*fields_of(place, place.existing(), path))
    except OSError as error:
        if error.errno in _ABSENT:
            return None
        raise


def opened(content: str) -> BinaryIO:
    with place_of(content) as place:
        return open(open_to_read(place, place.existing()), "rb")


def same_bytes(one: str, other: str) -> bool:
    with opened(one) as first, opened(other) as second:
        while (data := first.read(_CHUNK_BYTES)) == second.read(_CHUNK_BYTES):
            if not data:
                return True
    return False


def names_in(folder: str) -> list[str]:
    with place_of(folder) as place:
        fd = fs.open(place.name, os.O_RDONLY | fs.O_DIRECTORY | fs.O_NOFOLLOW, dir_fd=place.folder)
    try:
        return fs.listdir(fd)
    finally:
        os.close(fd)


def settle_exchange(exchange: OpenExchange, journal: JournalWriter) -> None:
    """Logs whether it took place. Either file will tell, in case the other has been replaced."""
    move, for_key, other_inode = exchange
    before = (look(move.source), move.state.inode), (look(move.path), other_inode)
    is_as_before = any(state and state.inode == inode for state, inode in before)
    journal.append(("failed", move.key) if is_as_before else ("done", for_key))


class RealDisk:
    """Changes files, and first saves and logs what each change replaces."""

    def __init__(self, journal: JournalWriter, before_first_change: Callable[[], None]) -> None:
        self._journal = journal
        self._folder = Path(os.fsdecode(journal.spec.folder))
        self._before_first_change = before_first_change
        self.has_begun = False

    def look(self, path: str) -> State | None:
        return look(path)

    def is_empty(self, folder: str) -> bool:
        return not names_in(folder)

    def put(self, path: str, current: State | None, new: State | None, in_place: bool) -> None:
        self._begin()
        with place_of(path) as place:
            if new is None:
                with self._logged("remove", place, current):
                    (fs.rmdir if is_folder(current) else fs.unlink)(place.name, dir_fd=place.folder)
            elif is_folder(new):
                with self._logged("create", place, None, astuple(new)):
                    fs.mkdir(place.name, 0o700, dir_fd=place.folder)
                    _chmod(place, new.mode)
            elif current and is_file(current) and is_file(new):
                # Renaming would part a file from its other names, and needs a writable folder.
                if in_place or not fs.access(".", os.W_OK, dir_fd=place.folder):
                    self._overwrite(place, current, new)
                else:
                    self._install(place, current, new)
            else:
                self._install(place, current, new)

    def set_attributes(self, path: str, current: State, new: State) -> None:
        self._begin()
        after = astuple(replace(new, content=None))
        with place_of(path) as place, self._logged("mode", place, current, after):
            _chmod(place, new.mode)
            if new.mtime != current.mtime:
                times = new.mtime, new.mtime
                fs.utime(place.name, ns=times, dir_fd=place.folder, follow_symlinks=False)

    def move(self, move: Move, current: State) -> None:
        self._begin()
        with place_of(move.source) as source, place_of(move.path) as target:
            action, change = "exchange" if move.exchange else "rename", self._journal.new_id()
            moved = fields_of(source, source.existing())
            # Unlike a rename, an exchange does not show whether it is done. See `settle_exchange`.
            more = (
                [("exchanging", change, move.key, target.existing().st_ino)]
                if move.exchange
                else []
            )
            with self._attempt((action, change, move.path, None, move.source, moved), *more):
                _rename(source, target, move.exchange)

    def mark_done(self, key: str) -> None:
        self._journal.defer(("done", key))
        if self.has_begun:
            self._journal.append()

    @contextmanager
    def unlocked(self, folders: list[str], inodes: Set[int]) -> Iterator[None]:
        with ExitStack() as afterwards:
            for path in sorted(folders):
                state = look(path)
                if state and is_folder(state) and state.inode in inodes and ~state.mode & 0o700:
                    with place_of(path) as place:
                        _chmod(place, state.mode | stat.S_IRWXU)
                        fd = fs.open(place.name, os.O_RDONLY | fs.O_NOFOLLOW, dir_fd=place.folder)
                    afterwards.callback(os.close, fd)
                    afterwards.callback(fs.fchmod, fd, stat.S_IMODE(state.mode))
            yield

    def _begin(self) -> None:
        if not self.has_begun:
            try:
                self._journal.open()
                self._journal.append()
            except OSError as error:
                reason = f"Cannot write in {self._folder.parent}: {error.strerror}."
                raise UndoError(f"No file was changed. {reason}") from None
            self._before_first_change()
            self.has_begun = True

    def _install(self, place: Place, current: State | None, new: State) -> None:
        """The file is made in the journal, so that a kill leaves nothing half done elsewhere."""
        with place_of(str(self._folder / _STAGED)) as staged:
            try:
                self._install_from(staged, place, current, new)
            except OSError as error:
                if error.errno != errno.EXDEV:
                    raise
                beside = Place(place.folder, _BESIDE, b"")
                if is_file(new) and (fd := _unnamed_file(place)) is not None:
                    with open(fd, "wb", 0):
                        self._install_unnamed(fd, beside, place, current, new)
                else:
                    self._install_from(beside, place, current, new)

    def _install_unnamed(
        self, fd: int, beside: Place, place: Place, current: State | None, new: State
    ) -> None:
        """On another file system, the file gets a name only for the instant before its rename."""
        _discard(beside)
        _fill(fd, new, place, current)
        after = replace(State(*fields_of(place, os.fstat(fd), self._share(place, new))), links=1)
        with self._logged("replace", place, current, astuple(after)):
            name = beside.name if current else place.name
            fs.link(f"/proc/self/fd/{fd}", name, dst_dir_fd=place.folder, follow_symlinks=True)
            if current:
                fs.rename(name, place.name, src_dir_fd=place.folder, dst_dir_fd=place.folder)

    def _install_from(self, staged: Place, place: Place, current: State | None, new: State) -> None:
        # On Windows, a file that is moved in would keep the access list of the journal's folder.
        is_apart = sys.platform == "win32" and staged.folder != place.folder
        if is_apart or os.fstat(staged.folder).st_dev != os.fstat(place.folder).st_dev:
            raise OSError(errno.EXDEV, os.strerror(errno.EXDEV))
        try:
            _discard(staged)
            _stage(staged, new, place, current)
            after = fields_of(staged, staged.existing(), self._share(place, new))
            with self._logged("replace", place, current, after):
                if current:
                    fs.rename(
                        staged.name, place.name, src_dir_fd=staged.folder, dst_dir_fd=place.folder
                    )
                else:
                    _rename(staged, place, exchange=False)
        finally:
            _discard(staged)

    def _overwrite(self, place: Place, current: State, new: State) -> None:
        with opened(new.content or "/") as source:
            # Its time is chosen here, so that the journal can have the outcome ahead of the write.
            size, mtime = os.fstat(source.fileno()).st_size, new.mtime or time.time_ns()
            new = replace(new, size=size, mtime=mtime, inode=current.inode, links=current.links)
            after = astuple(replace(new, content=self._share(place, new)))
            with self._logged("write", place, current, after):
                _write_in_place(place, source, new)

    def _share(self, place: Place, new: State) -> str | None:
        """Keeps the new content too, for a merge if this is reversed in its turn."""
        if is_file(new) and new.content and not self._journal.is_generated(place.path):
            with suppress(OSError), place_of(new.content) as content:
                status, name = content.existing(), self._journal.new_id()
                content.path = place.path
                return self._journal.save(name, content, status, by_link=status.st_nlink == 1)
        return None

    @contextmanager
    def _logged(
        self, action: str, place: Place, current: State | None, after: Fields | None = None
    ) -> Iterator[None]:
        change, before, saved = self._journal.new_id(), None, None
        if current:
            status = place.existing()
            if not is_continued(current, State(*fields_of(place, status))):
                raise OSError(errno.ESTALE, "it has just been changed")
            if is_file(current) and action != "mode":
                saved = self._journal.save(change, place, status, by_link=action != "write")
            before = fields_of(place, status, saved)
        settled = [("settled", change, after)] if after else []
        record = action, change, text(place.path), before
        with ExitStack() as attempt:
            if action == "write":  # After a failure the file may be half written, so this stands.
                self._journal.append(record, *settled)
            else:
                attempt.enter_context(self._attempt(record, *settled))
            yield
        if saved:
            self._journal.make_private(saved, status.st_nlink)

    @contextmanager
    def _attempt(self, change: Record, *more: Record) -> Iterator[None]:
        self._journal.append(change, *more)
        try:
            yield
        except OSError:
            self._journal.append(("failed", change[1]))
            raise


class Preview:
    """Changes nothing, but answers as if it had."""

    def __init__(self) -> None:
        self._tree = Tree[tuple[State | None]]()
        self._files: dict[int, State] = {}  # By inode, since all of a file's names show a change.
        self._new_inodes = count(-1, -1)

    def look(self, path: str) -> State | None:
        node = self._tree.node(path)
        if node.value:
            state = node.value[0]
        else:
            state = None if node.origin is None else look(node.origin or "/")
        return self._files.get(state.inode, state) if state and is_file(state) else state

    def is_empty(self, folder: str) -> bool:
        node, names = self._tree.node(folder), set[str]()
        if node.origin and is_folder(look(node.origin)):
            names.update(names_in(node.origin))
        return not any(self.look(f"{folder}/{name}") for name in names.union(node.children))

    def put(self, path: str, current: State | None, new: State | None, in_place: bool) -> None:
        if new and is_file(new):
            written = replace(new, mtime=new.mtime or time.time_ns())
            if current and in_place:
                new = replace(written, inode=current.inode, links=current.links)
            elif saved := saved_by_link(new):
                saved = self._files.get(saved.inode, saved)
                new = replace(saved, links=saved.links + 1)
            else:
                new = replace(written, inode=next(self._new_inodes), links=1)
        self._set(path, new)

    def set_attributes(self, path: str, current: State, new: State) -> None:
        self._set(path, new)

    def move(self, move: Move, current: State) -> None:
        self._tree.move(move)

    def mark_done(self, key: str) -> None:
        pass

    def unlocked(self, folders: list[str], inodes: Set[int]) -> AbstractContextManager[object]:
        return nullcontext()

    def _set(self, path: str, new: State | None) -> None:
        self._tree.node(path).value = (new,)
        if new and is_file(new):
            self._files[new.inode] = new


def _stage(staged: Place, new: State, place: Place, current: State | None) -> None:
    if stat.S_ISLNK(new.mode):
        fs.symlink(new.content or "", staged.name, dir_fd=staged.folder)
    elif sys.platform != "win32" and not new.content:  # A FIFO or a socket.
        os.mknod(staged.name, new.mode, dir_fd=staged.folder)
        _chmod(staged, new.mode)
    elif not _link_again(staged, new):
        flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
        fd = fs.open(staged.name, flags, 0o600, dir_fd=staged.folder)
        with open(fd, "wb", 0):
            _fill(fd, new, place, current)


def _unnamed_file(place: Place) -> int | None:
    with suppress(OSError):  # Not every file system has these.
        if sys.platform == "linux":
            return fs.open(".", os.O_TMPFILE | os.O_WRONLY, 0o600, dir_fd=place.folder)
    return None


def _fill(fd: int, new: State, place: Place, current: State | None) -> None:
    with opened(new.content or "/") as source:
        copy_content(source.fileno(), fd)
    with suppress(OSError):
        if is_file(current):
            with open(open_to_read(place, place.existing()), "rb", 0) as old:
                copy_ownership(old.fileno(), fd)
        elif sys.platform == "win32":
            pass
        elif (folder := os.fstat(place.folder)).st_mode & stat.S_ISGID:
            os.fchown(fd, -1, folder.st_gid)
    _set_attributes(fd, new)


def _write_in_place(place: Place, source: BinaryIO, new: State) -> None:
    _chmod(place, new.mode | stat.S_IWUSR)
    flags = os.O_WRONLY | fs.O_NOFOLLOW | fs.O_NONBLOCK
    with open(fs.open(place.name, flags, dir_fd=place.folder), "wb", 0) as file:
        copy_content(source.fileno(), file.fileno())
        file.truncate()
        _set_attributes(file.fileno(), new)


def saved_by_link(state: State) -> State | None:
    """A removed file that had other names was saved by a link. This is that file as it is now."""
    saved = look(state.content) if state.links > 1 and state.content else None
    return saved if saved and saved.inode == state.inode else None


def _link_again(staged: Place, new: State) -> bool:
    with suppress(OSError):
        if new.content and saved_by_link(new):
            fs.link(new.content, staged.name, dst_dir_fd=staged.folder)
            return True
    return False


def _set_attributes(fd: int, new: State) -> None:
    fs.fchmod(fd, stat.S_IMODE(new.mode))
    if new.mtime:
        fs.utime(fd, ns=(new.mtime, new.mtime))


def _chmod(place: Place, mode: int) -> None:
    if sys.platform != "linux":
        fs.chmod(place.name, stat.S_IMODE(mode), dir_fd=place.folder, follow_symlinks=False)
        return
    fd = fs.open(place.name, os.O_PATH | fs.O_NOFOLLOW, dir_fd=place.folder)
    try:
        fs.chmod(f"/proc/self/fd/{fd}", stat.S_IMODE(mode))
    finally:
        os.close(fd)


def _rename(source: Place, target: Place, exchange: bool) -> None:
    """Replaces nothing, where the file system can promise that."""
    if sys.platform == "linux":
        how = _RENAME_EXCHANGE if exchange else _RENAME_NOREPLACE
        try:
            linux.call("renameat2", source.folder, source.name, target.folder, target.name, how)
            return
        except OSError as error:
            if exchange or error.errno != errno.EINVAL:
                raise
    fs.rename(source.name, target.name, src_dir_fd=source.folder, dst_dir_fd=target.folder)


def _discard(place: Place) -> None:
    with suppress(FileNotFoundError):
        fs.unlink(place.name, dir_fd=place.folder)
