"""Where a workspace's checkpoints are kept, and for how long.

They are kept in volumes, each a small git repository. Only the newest is written to, and none
needs an older one, so making room is deleting a folder. Only deleting a thread repacks one.
"""

import fcntl
import hashlib
import json
import os
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from pathlib import Path

import msgspec
import trio
from msgspec import Struct, field
from msgspec.structs import replace

from triode.actors.system.files import open_private, private_folder, replace_file
from triode.actors.system.git import EXACT_BYTES, USUAL_EXCLUDES, Git
from triode.actors.system.trees import remove_tree, walk
from triode.actors.undo.workspace import Repository, Workspace
from triode.pipeline.undo import Manifest, UndoError

# An attributes file, relative to a reader's folder.
ALL_BINARY = "info/all-binary"

_FORMAT = "v1"
_DAY = 24 * 3600
_LOCK_POLL_SECONDS = 0.01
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
    """A git repository that holds checkpoints, their manifests and the logs of turns."""

    path: Path

    def create(self, repository: Repository | None) -> None:
        for folder in ("refs", "info", "objects/info", "manifests", "kept/pack", "borrowed"):
            private_folder(self.path / folder)
        _write(self.path / "config", _CONFIG)
        _write(self.path / "info/attributes", EXACT_BYTES)
        _write(self.path / ALL_BINARY, "* -diff\n")
        _write(self.path / "objects/info/alternates", "../borrowed\n")
        if repository:
            (self.path / "info/exclude").symlink_to(repository.excludes)
            # Packs only: it is easy to notice when one is deleted, unlike a loose object.
            (self.path / "borrowed/pack").symlink_to(repository.packs)
        else:
            _write(self.path / "info/exclude", USUAL_EXCLUDES)
        _write(self.path / "HEAD", _HEAD)

    def accepts_checkpoints(self, repository: Repository | None, keep_days: int) -> bool:
        """Whether new checkpoints may still go here."""
        head = self.path / "HEAD"
        young = head.exists() and time.time() - head.stat().st_mtime < keep_days * _DAY
        borrowed_from = os.path.realpath(self.path / "borrowed/pack")
        return young and (not repository or borrowed_from == os.path.realpath(repository.packs))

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

    def save(self, progress: Progress, keep_days: int) -> None:
        """The file's mtime is when the volume expires, so other workspaces can tell too."""
        data, expiry = msgspec.msgpack.encode(progress), time.time() + keep_days * _DAY
        replace_file(self.path / "progress", data, sync=False, mtime=expiry)

    def saved_at(self) -> int:
        return (self.path / "progress").stat().st_ctime_ns

    def add_manifest(self, manifest: Manifest) -> tuple[str, int]:
        """Its name, and the bytes that it newly takes."""
        data = msgspec.msgpack.encode(manifest)
        path = self.path / "manifests" / hashlib.sha256(data).hexdigest()[:32]
        if path.exists():
            os.utime(path)  # Pruning spares what a running turn may have taken.
            return path.name, 0
        replace_file(path, data, sync=False)
        return path.name, len(data)

    def holds(self, object_name: bytes) -> bool:
        name = object_name.decode()
        return os.path.exists(f"{self.path}/objects/{name[:2]}/{name[2:]}")

    def delete_index(self) -> None:
        (self.path / "index").unlink(missing_ok=True)

    def expired(self) -> bool:
        with suppress(FileNotFoundError):
            return (self.path / "progress").stat().st_mtime < time.time()
        return True

    def size(self) -> int:
        folders = (self.path / name for name in ("objects", "kept", "manifests", "turns"))
        walks = (found for folder in folders for found in walk(folder))
        return 512 * sum(os.lstat(f"{up}/{n}").st_blocks for up, _, names in walks for n in names)

    def remove(self) -> None:
        # Manifests go first, so that a removal cut short leaves no checkpoint with holes.
        remove_tree(self.path / "manifests")
        (self.path / "HEAD").unlink(missing_ok=True)
        remove_tree(self.path)


class CheckpointDirectory(Struct, frozen=True):
    """The folder with one workspace's volumes. Processes take turns through `locked`."""

    path: Path

    @classmethod
    def of(cls, workspace: Workspace) -> "CheckpointDirectory":
        return cls.at(workspace.home, workspace.root)

    @classmethod
    def at(cls, home: Path, root: Path) -> "CheckpointDirectory":
        return cls(home / "undo" / _FORMAT / hashlib.sha256(os.fsencode(root)).hexdigest()[:16])

    @asynccontextmanager
    async def locked(self) -> AsyncIterator[int]:
        with self._lock_file() as lock:
            while not _try_lock(lock):  # noqa: ASYNC110 (a thread in flock cannot be cancelled)
                await trio.sleep(_LOCK_POLL_SECONDS)
            yield lock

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

    def remove_expired(self) -> None:
        """Remove what has expired, for every workspace that is not busy."""
        for directory in map(CheckpointDirectory, self.path.parent.glob("*/")):
            if any(volume.expired() for volume in directory.volumes()):
                with suppress(OSError), directory._lock_file() as lock:
                    for volume in directory.volumes() if _try_lock(lock) else ():
                        if volume.expired():
                            volume.remove()

    def new_log(self, turn_id: str) -> Path:
        """A turn's log is kept in a volume, so that it expires with the checkpoints."""
        return max(self.path.glob("[0-9]*"), default=self.path) / "turns" / turn_id

    def logs(self, turn_id: str = "*") -> list[Path]:
        return list(self.path.glob(f"[0-9]*/turns/{turn_id}"))

    def manifest(self, name: str) -> Manifest:
        for volume in self.volumes():
            with suppress(OSError, msgspec.DecodeError):
                data = (volume.path / "manifests" / name).read_bytes()
                return msgspec.msgpack.decode(data, type=Manifest)
        raise UndoError(
            "That checkpoint is no longer kept. See undo.keep_days and undo.max_store_bytes."
        )

    def reader(self, git: Git) -> Git:
        """Git with the objects of every volume, and no sight of the workspace or the index."""
        volumes = [volume for volume in self.volumes() if (volume.path / "HEAD").exists()]
        stores = [str(volume.path / name) for volume in volumes for name in ("objects", "kept")]
        # `git gc` turns what it drops from a pack into loose objects first.
        borrowed = (volume.path / "borrowed/pack" for volume in volumes)
        stores += [str(packs.readlink().parent) for packs in borrowed if packs.is_symlink()]
        quoted = ":".join(json.dumps(store, ensure_ascii=False) for store in stores)
        inside = volumes[-1].writer(replace(git, folder=volumes[-1].path))
        return inside.with_env(GIT_ALTERNATE_OBJECT_DIRECTORIES=quoted, GIT_INDEX_FILE="no-index")

    @contextmanager
    def _lock_file(self) -> Iterator[int]:
        with open_private(private_folder(self.path) / "lock", "ab") as file:
            yield file.fileno()


def _try_lock(descriptor: int) -> bool:
    with suppress(BlockingIOError):
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        return True
    return False


def _write(path: Path, text: str) -> None:
    replace_file(path, text.encode(), sync=False)
