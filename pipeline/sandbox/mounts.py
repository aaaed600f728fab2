"""The regions of the file system where access changes, and bubblewrap's mounts for them."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Literal

from msgspec import Struct

from triode.pipeline.policy.permissions import Permissions

Access = Literal["hidden", "read", "write"]
FileIdentity = tuple[int, bytes | int]  # Its inode, and when it was made or last changed.

# Package managers stop at an unreadable one, even for work that needs no registry.
_READ_AS_EMPTY = ".npmrc"


class Region(Struct, frozen=True):
    """An existing path whose access differs from its parent's. Back ends enforce these."""

    path: Path
    access: Access
    is_folder: bool
    # A mount stays with the file it was put on, so a replaced file makes a different layout.
    identity: FileIdentity
    link: str | None
    # For a read-only or hidden path. Renaming one of these would free the path's name for writing.
    writable_parents: tuple[Path, ...]


def access_to(path: Path, permissions: Permissions) -> Access:
    if permissions.can_write(path):
        return "write"
    return "read" if permissions.can_read(path) else "hidden"


def named_paths(permissions: Permissions) -> tuple[Path, ...]:
    limited = (*permissions.protected, *permissions.hidden)
    return (permissions.workspace, *permissions.write_roots, *permissions.shown, *limited)


def boundaries(paths: Iterable[Path], permissions: Permissions) -> tuple[tuple[Path, Access], ...]:
    """Those of `paths` where access differs from the parent's, outermost first."""
    found = []
    for path in sorted(set(paths)):
        access = access_to(path, permissions)
        if access != ("read" if path == path.parent else access_to(path.parent, permissions)):
            found.append((path, access))
    return tuple(found)


def mount_arguments(
    permissions: Permissions,
    regions: tuple[Region, ...],
    overlays: Mapping[Path, Path],
    replacements: Mapping[Path, Path],
    empty_file: Path,
    state: Path,
) -> tuple[str, ...]:
    """`overlays` has the copy-on-write view that goes over each cache.

    `state` is writable for the listener's sake, and the listener refuses it to commands. Each
    supervisor mounts its own /proc and /dev/shm on top.
    """
    mounts = {
        Path("/"): ["--ro-bind", "/", "/"],
        Path("/dev"): ["--dev", "/dev"],
        state: ["--bind", str(state), str(state)],
        Path("/proc"): ["--proc", "/proc"],
    }
    for cache, view in overlays.items():
        mounts[cache] = ["--bind", str(view), str(cache)]
        if permissions.workspace.is_relative_to(cache):  # Or its writes would vanish unseen.
            mounts[permissions.workspace] = ["--ro-bind", *[str(permissions.workspace)] * 2]
    for region in regions:  # A mount point cannot be renamed.
        mounts |= {path: ["--bind", str(path), str(path)] for path in region.writable_parents}
    for region in regions:
        mounts[region.path] = _mount(region, permissions, empty_file)
    mounts |= {path: ["--ro-bind", str(copy), str(path)] for path, copy in replacements.items()}
    # A mask stays writable until the mount points of what is shown inside it exist.
    masks = [region.path for region in regions if region.access == "hidden" and region.is_folder]
    return (
        *(argument for path in sorted(mounts) for argument in mounts[path]),
        *(argument for path in (*masks, "/dev") for argument in ("--remount-ro", str(path))),
    )


def _mount(region: Region, permissions: Permissions, empty_file: Path) -> list[str]:
    path = str(region.path)
    if region.link is not None:
        in_mask = not permissions.can_read(region.path.parent)
        return ["--symlink", region.link, path] if in_mask else []
    if region.access != "hidden":
        return ["--bind" if region.access == "write" else "--ro-bind", path, path]
    if region.is_folder:
        return ["--perms", "0111", "--tmpfs", path]
    # Bound without device rights, /dev/null refuses to open.
    return [
        "--ro-bind",
        str(empty_file) if region.path.name == _READ_AS_EMPTY else "/dev/null",
        path,
    ]
