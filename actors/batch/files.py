"""Moves files in and out of a run's copy, whatever links a model has left there."""

import hashlib
import io
import os
import shutil
import stat
import sys
import tarfile
from collections.abc import Container, Iterable, Iterator
from pathlib import Path

from msgspec import Struct

from triode.actors.system import last_change
from triode.actors.system.files import resolved
from triode.actors.system.trees import make_folder, remove_tree, walk
from triode.pipeline.errors import TriodeError

MAX_PACKED_BYTES = 64 * 2**20
# On Windows a program can set every time that `stat` gives, so none of them shows every write.
CAN_RESTORE = sys.platform != "win32"


def pack_folder(folder: Path, only: Container[str] | None = None) -> bytes:
    """Links are followed, since their targets will not be beside the files.

    `only` names the folders in it to pack.
    """
    paths: list[str] = []
    for parent, folders, files in walk(folder, follow_links=True):
        folders[:] = (name for name in folders if name not in (".git", "__pycache__"))
        if only and parent == str(folder):
            folders[:], files = (name for name in folders if name in only), []
        paths += (os.path.relpath(f"{parent}/{name}", folder) for name in files)
    if not paths:
        raise TriodeError(f"{folder} is not a folder with files in it")
    return pack(folder, paths)


def pack(root: Path, paths: Iterable[str]) -> bytes:
    """A tar file that depends only on the files' names and bytes, and on which are programs."""
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w") as archive:
        for path in sorted(paths):
            status, member = (root / path).stat(), tarfile.TarInfo(path)
            if not stat.S_ISREG(status.st_mode):
                raise TriodeError(f"{root / path} is not a regular file")
            if packed.tell() + status.st_size > MAX_PACKED_BYTES:
                raise TriodeError(f"{root} holds more than {MAX_PACKED_BYTES >> 20} MiB")
            member.size, member.mode = status.st_size, 0o755 if status.st_mode & 0o100 else 0o644
            with (root / path).open("rb") as file:
                archive.addfile(member, file)
    return packed.getvalue()


def digest_of(packed: bytes) -> str:
    return hashlib.sha256(packed).hexdigest()[:16]


def names_in(packed: bytes) -> list[str]:
    if not packed:
        return []
    with tarfile.open(fileobj=io.BytesIO(packed)) as archive:
        names = archive.getnames()
    for name in names:  # One from an output folder may have come from anyone.
        if (path := Path(name)).anchor or ".." in path.parts or not path.parts:
            raise TriodeError(f"a stored file's name leads out of the repository: {name}")
    return names


def lay_over(root: Path, packed: bytes) -> None:
    """Writes the files of `pack`, in place of whatever is in their way."""
    names_in(packed)  # Checks them all before the first is written.
    with tarfile.open(fileobj=io.BytesIO(packed)) as archive:
        for member in archive:
            for parent in reversed(Path(member.name).parents[:-1]):
                if (folder := root / parent).is_symlink() or folder.is_file():
                    folder.unlink()
            make_folder((target := root / member.name).parent)
            remove_tree(target)
            with target.open("xb") as file:
                shutil.copyfileobj(archive.extractfile(member) or io.BytesIO(), file)
            target.chmod(member.mode & 0o755)
            forget_bytecode(target)


def forget_bytecode(file: Path) -> None:
    """Python would miss a change that kept the file's size and came within the same second."""
    if file.suffix == ".py" and resolved(cache := file.parent / "__pycache__") == cache:
        remove_tree(cache)


def touched_files(root: Path, since: int, skipped: Container[str]) -> Iterator[str]:
    """The regular files whose status changed after that time, outside the `skipped` folders."""
    for parent, folders, files in walk(root):
        folders[:] = (name for name in folders if name not in skipped)
        for path in (f"{parent}/{name}" for name in files):
            status = os.lstat(path)
            if last_change(status) > since and stat.S_ISREG(status.st_mode):
                yield os.path.relpath(path, root)


class CleanState(Struct, frozen=True):
    """What `restore` needs to know of a copy, from a moment when it was equal to its original."""

    since: int
    folders: dict[str, int]  # The inode of each, by its path in the copy.

    @classmethod
    def of(cls, root: Path) -> "CleanState":
        folders = {p.removeprefix(str(root)): os.lstat(p).st_ino for p, _, _ in walk(root)}
        os.utime(root)  # The file system's clock may differ from this process's.
        return cls(root.lstat().st_ctime_ns, folders)


def restore(root: Path, original: Path, clean: CleanState) -> bool:
    """Makes a copy equal to its `original` again, and returns whether it had to copy anything.

    No program can set the time at which a file's status changed, so it shows every write. Only the
    files in a moved folder seem untouched, and that folder's inode gives it away.
    """
    waiting, has_copied = [("", root.lstat())], False
    while waiting:
        inside, status = waiting.pop()
        ours, theirs = f"{root}{inside}", f"{original}{inside}"
        missing: dict[str, os.DirEntry[str]] = {}
        if is_touched := status.st_ctime_ns >= clean.since:
            shutil.copymode(theirs, ours)
            missing = {entry.name: entry for entry in os.scandir(theirs)}
        for entry in list(os.scandir(ours)):
            status, twin = entry.stat(follow_symlinks=False), missing.get(entry.name)
            is_folder = stat.S_ISDIR(status.st_mode)
            if is_touched:
                inode = status.st_ino if is_folder else None
                if not twin or inode != clean.folders.get(f"{inside}/{entry.name}"):
                    remove_tree(Path(entry.path))
                    continue
                del missing[entry.name]
            if is_folder:
                waiting.append((f"{inside}/{entry.name}", status))
            elif status.st_ctime_ns >= clean.since:
                os.unlink(entry.path)
                shutil.copy2(f"{theirs}/{entry.name}", entry.path, follow_symlinks=False)
                has_copied = True
        for name, twin in missing.items():
            if twin.is_dir(follow_symlinks=False):
                shutil.copytree(twin.path, f"{ours}/{name}", symlinks=True)
            else:
                shutil.copy2(twin.path, f"{ours}/{name}", follow_symlinks=False)
            has_copied = True
    return has_copied
