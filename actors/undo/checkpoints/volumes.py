"""Where a workspace's checkpoints are kept, and for how long.

They are kept in volumes, each a small git repository. Only the newest is written to, and none
needs an older one, so making room is deleting a folder. Once a turn has ended, its journal has all
that it needs of them, and they only make the next checkpoint quicker.
"""

import hashlib
import json
import os
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

import msgspec
from msgspec import Struct, field
from msgspec.structs import replace

from triode.actors.system import bytes_used, last_change, lock
from triode.actors.system.files import open_private, private_folder, replace_file
from triode.actors.system.git import EXACT_BYTES, USUAL_EXCLUDES, Git
from triode.actors.system.trees import remove_tree, walk
from triode.actors.undo.store import DAY
from triode.actors.undo.workspace import Repository
from triode.pipeline.undo.checkpoints import Manifest
from triode.pipeline.undo.steps import UndoError

# Windows lets an ordinary account make no symbolic link, by which a volume reads the user's packs.
CAN_BORROW = sys.platform != "win32"
_FORMAT = "v1"
_HEAD = "ref: refs/heads/unused\n"
_CONFIG = """\
[core]
compression = 1
protectNTFS = false
untrackedCache = false
[index]
skipHash = true
"""


class Progress(Struct):
    """What one checkpoint leaves for the next."""

    latest: Manifest = Manifest()
    # To be examined again, whatever git says of them.
    to_recheck: list[bytes] = field(default_factory=list, name="unsettled")
    # Whether the index may be ahead of `latest`.
    interrupted: bool = False
    # At least the volume's size on disk, without the cost of measuring it.
    size_bound: int = 0
    borrowed_packs: set[bytes] = set()
    index_stamp: int = 0
    # Whether the index began as a copy of the user's, from which the usual mode was taken.
    seeded: bool = False
    # What git is reading, until it is known to have read the workspace's own files.
    unchecked: list[bytes] = []


class Volume(Struct, frozen=True):
    """A git repository that holds checkpoints and their manifests."""

    path: Path

    def create(self, repository: Repository | None) -> None:
        for folder in ("refs", "info", "objects/info", "manifests", "borrowed"):
            private_folder(self.path / folder)
        _write(self.path / "config", _CONFIG)
        _write(self.path / "info/attributes", EXACT_BYTES)
        _write(self.path / "objects/info/alternates", "../borrowed\n")
        if repository and CAN_BORROW:
            (self.path / "info/exclude").symlink_to(repository.excludes)
            # Packs only: it is easy to notice when one is deleted, unlike a loose object.
            (self.path / "borrowed/pack").symlink_to(repository.packs)
        else:
            _write(self.path / "info/exclude", USUAL_EXCLUDES)
        _write(self.path / "HEAD", _HEAD)

    def copy_excludes(self, repository: Repository) -> None:
        """In place of a link to them, so it is needed before each checkpoint."""
        patterns = repository.excludes.read_bytes() if repository.excludes.is_file() else b""
        replace_file(self.path / "info/exclude", patterns, sync=False)

    def accepts_checkpoints(self, repository: Repository | None, keep_days: int) -> bool:
        """Whether new checkpoints may still go here."""
        head = self.path / "HEAD"
        young = head.exists() and time.time() - head.stat().st_mtime < keep_days * DAY
        if not (young and repository and CAN_BORROW):
            return young
        return os.path.realpath(self.path / "borrowed/pack") == os.path.realpath(repository.packs)

    def writer(self, git: Git) -> Git:
        """Git with this volume as its repository, and the workspace as its work tree."""
        return replace(git, umask=0o077).with_env(
            GIT_DIR=self.path,
            GIT_WORK_TREE=git.folder,
            # Else glibc returns zlib's memory after each file, doubling the cost of storing it.
            MALLOC_TOP_PAD_=str(2**20),
        )

    def with_users_attributes(self, git: Git, repository: Repository, personal: Path) -> Git:
        """Git that sees the attributes which the user's own sees, but none of its settings."""
        folder = self.path / "theirs"
        for name in ("refs", "objects", "info"):
            private_folder(folder / name)
        _write(folder / "HEAD", _HEAD)
        (folder / "info/attributes").unlink(missing_ok=True)
        (folder / "info/attributes").symlink_to(repository.attributes)
        git = git.with_env(GIT_DIR=folder, GIT_ATTR_NOSYSTEM="0")
        return git.configured(f"core.attributesFile={personal}")

    def progress(self) -> Progress:
        with suppress(FileNotFoundError, msgspec.DecodeError):
            return msgspec.msgpack.decode((self.path / "progress").read_bytes(), type=Progress)
        self.delete_index()
        return Progress()

    def save(self, progress: Progress) -> None:
        replace_file(self.path / "progress", msgspec.msgpack.encode(progress), sync=False)

    def saved_at(self) -> int:
        return last_change((self.path / "progress").stat())

    def add_manifest(self, manifest: Manifest) -> tuple[str, int]:
        """Its name, and the bytes that it newly takes."""
        data = msgspec.msgpack.encode(manifest)
        path = self.path / "manifests" / hashlib.sha256(data).hexdigest()[:32]
        if path.exists():
            return path.name, 0
        replace_file(path, data, sync=False)
        return path.name, len(data)

    def delete_index(self) -> None:
        (self.path / "index").unlink(missing_ok=True)

    def expired(self, keep_days: int) -> bool:
        with suppress(FileNotFoundError):
            return (self.path / "progress").stat().st_mtime < time.time() - keep_days * DAY
        return True

    def size(self) -> int:
        folders = (self.path / name for name in ("objects", "manifests"))
        walks = (found for folder in folders for found in walk(folder))
        return sum(bytes_used(os.lstat(f"{up}/{n}")) for up, _, names in walks for n in names)

    def remove(self) -> None:
        # Manifests go first, so that a removal cut short leaves no checkpoint with holes.
        remove_tree(self.path / "manifests")
        (self.path / "HEAD").unlink(missing_ok=True)
        remove_tree(self.path)


class CheckpointDirectory(Struct, frozen=True):
    """A folder of volumes. A workspace has one for each turn that needs one at the same time."""

    path: Path

    @classmethod
    def at(cls, home: Path, root: Path, number: int = 0) -> "CheckpointDirectory":
        name = hashlib.sha256(os.fsencode(root)).hexdigest()[:16]
        return cls(home / "undo" / _FORMAT / (f"{name}-{number}" if number else name))

    def with_siblings(self) -> list["CheckpointDirectory"]:
        return [*map(CheckpointDirectory, self.path.parent.glob(f"{self.path.name}*"))]

    def try_lock(self) -> BinaryIO | None:
        """The lock lasts until the file is closed. Nobody waits, as a holder may be suspended."""
        file = open_private(private_folder(self.path) / "lock", "ab")
        with suppress(BlockingIOError):
            lock(file)
            return file
        file.close()
        return None

    def volumes(self) -> list[Volume]:
        """Oldest first."""
        return [Volume(path) for path in sorted(self.path.glob("[0-9]*"))]

    def add_volume(self, repository: Repository | None) -> Volume:
        number = max((int(volume.path.name) for volume in self.volumes()), default=0) + 1
        volume = Volume(self.path / f"{number:08}")
        volume.create(repository)
        return volume

    def trim(self, budget: int) -> None:
        """Fit the older volumes in `budget`. The latest stays, as a turn may have begun in it."""
        for age, volume in enumerate(reversed(self.volumes()[:-1])):
            budget -= volume.size()
            if age and budget < 0:
                volume.remove()

    def remove_expired(self, keep_days: int) -> None:
        """Remove what has expired, for every workspace that is not busy."""
        for directory in map(CheckpointDirectory, self.path.parent.glob("*/")):
            if expired := [volume for volume in directory.volumes() if volume.expired(keep_days)]:
                with suppress(OSError):
                    directory.remove_unless_busy(expired)

    def remove_unless_busy(self, volumes: list[Volume]) -> None:
        if lock := self.try_lock():
            with lock:
                for volume in volumes:
                    volume.remove()

    def manifest(self, name: str) -> Manifest:
        for volume in self.volumes():
            with suppress(OSError, msgspec.DecodeError):
                data = (volume.path / "manifests" / name).read_bytes()
                return msgspec.msgpack.decode(data, type=Manifest)
        raise UndoError(
            "That checkpoint is no longer kept. See undo.keep_days and undo.max_store_bytes."
        )

    def reader(self, git: Git, also: "CheckpointDirectory") -> Git:
        """Git with the objects of every volume, and no sight of the workspace or the index."""
        both = dict.fromkeys((*also.volumes(), *self.volumes()))
        volumes = [volume for volume in both if (volume.path / "HEAD").exists()]
        # The first release copied borrowed content to "kept".
        folders = (volume.path / name for volume in volumes for name in ("objects", "kept"))
        stores = [str(folder) for folder in folders if folder.exists()]
        # `git gc` turns what it drops from a pack into loose objects first.
        borrowed = (volume.path / "borrowed/pack" for volume in volumes)
        stores += [str(packs.readlink().parent) for packs in borrowed if packs.is_symlink()]
        quoted = os.pathsep.join(json.dumps(store, ensure_ascii=False) for store in stores)
        inside = volumes[-1].writer(replace(git, folder=volumes[-1].path))
        return inside.with_env(GIT_ALTERNATE_OBJECT_DIRECTORIES=quoted, GIT_INDEX_FILE="no-index")


def _write(path: Path, text: str) -> None:
    replace_file(path, text.encode(), sync=False)
