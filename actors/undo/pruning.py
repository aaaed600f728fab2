"""Removes the checkpoints that no thread needs, and all content that only they held."""

import os
from collections.abc import Callable, Set
from contextlib import suppress
from pathlib import Path

import msgspec
import trio
from msgspec import Struct
from msgspec.structs import replace

from triode.actors.system.git import Git, joined
from triode.actors.undo.volumes import CheckpointDirectory, Progress, Volume
from triode.pipeline.undo import Manifest

# What an interrupted checkpoint may have left in a volume.
_DRAFTS = (".progress.*", "index.lock", "seed*", "objects/pack/tmp_*", "kept/pack/tmp_*")


class Needed(Struct, frozen=True):
    """What the remaining threads still refer to."""

    checkpoints: Set[str]
    turns: Set[str]
    # When the first turn that is still running began. It has not recorded all that it needs.
    since: float


async def prune(
    directory: CheckpointDirectory, needed: Needed, find_git: Callable[[], Git], lock: int
) -> None:
    """`lock` is the directory's, already held. If this is cut short, it can be run again."""
    kept = await trio.to_thread.run_sync(_prune_records, directory, needed)
    if not (
        volumes := [volume for volume in directory.volumes() if (volume.path / "HEAD").exists()]
    ):
        return
    git = directory.reader(replace(find_git(), locks=(lock,)))
    trees = joined({manifest.tree.encode() for manifest in kept}, b"\n")
    # The user's `git gc` may have taken objects that were borrowed.
    options = ("--objects", "--no-object-names", "--missing=allow-any", "--ignore-missing")
    reachable = set((await git("rev-list", *options, "--stdin", stdin=trees)).split())
    for volume in volumes:
        await trio.to_thread.run_sync(_prune_loose, volume, reachable)
    for volume in volumes:
        for pack in [
            *volume.path.glob("objects/pack/*.pack"),
            *volume.path.glob("kept/pack/*.pack"),
        ]:
            await _prune_pack(git, pack, reachable)


def _prune_records(directory: CheckpointDirectory, needed: Needed) -> list[Manifest]:
    """Returns the checkpoints that stay."""

    def stays(path: Path, names: Set[str]) -> bool:
        return path.name in names or path.stat().st_mtime >= needed.since

    manifests = [path for volume in directory.volumes() for path in volume.path.glob("manifests/*")]
    staying = {path.name for path in manifests if stays(path, needed.checkpoints)}
    kept = []
    for path in manifests:
        if path.name in staying:
            with suppress(msgspec.DecodeError):
                kept.append(msgspec.msgpack.decode(path.read_bytes(), type=Manifest))
    for volume in directory.volumes():
        if not (kept and (volume.path / "HEAD").exists()):
            volume.remove()
            continue
        progress = volume.progress()
        if progress.interrupted or progress.latest not in kept:
            _reset_progress(volume, progress)
        for draft in (path for pattern in _DRAFTS for path in volume.path.glob(pattern)):
            draft.unlink()
    unneeded = [path for path in manifests if path.name not in staying]
    for path in (*unneeded, *(log for log in directory.logs() if not stays(log, needed.turns))):
        path.unlink(missing_ok=True)
    return kept


def _reset_progress(volume: Volume, progress: Progress) -> None:
    """Clear the index and the progress, which name files and objects that are being removed."""
    volume.delete_index()
    # In place, which works on a full disk too. The file's time is when the volume expires.
    with suppress(FileNotFoundError), (volume.path / "progress").open("r+b", 0) as file:
        expiry = os.fstat(file.fileno()).st_mtime
        file.write(msgspec.msgpack.encode(Progress(size_bound=progress.size_bound)))
        file.truncate()
        os.utime(file.fileno(), (expiry, expiry))


def _prune_loose(volume: Volume, reachable: Set[bytes]) -> None:
    for path in list(volume.path.glob("objects/??/*")):
        if os.fsencode(path.parent.name + path.name) not in reachable:
            path.unlink()


async def _prune_pack(git: Git, pack: Path, reachable: Set[bytes]) -> None:
    index = pack.with_suffix(".idx")
    listing = await git("show-index", stdin=index.read_bytes()) if index.exists() else b""
    held = {line.split()[1] for line in listing.splitlines()}
    if held and held <= reachable:
        return
    if staying := sorted(held & reachable):
        base = pack.with_name("pack")
        await git("pack-objects", "-q", "--window=0", base, stdin=joined(staying, b"\n"))
    for suffix in (".idx", ".rev", ".pack"):
        pack.with_suffix(suffix).unlink(missing_ok=True)
