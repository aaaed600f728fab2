"""The regions of the file system where access changes, and bubblewrap's mounts for them."""

from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Literal

from msgspec import Struct

from triode.pipeline.paths import is_within
from triode.pipeline.policy.permissions import Permissions

Access = Literal["hidden", "read", "write"]
FileIdentity = tuple[int, bytes | int]  # Its inode, and when it was made or last changed.
Mounts = dict[Path, list[str]]  # bubblewrap's arguments, by mount point.

# Package managers stop at an unreadable one, even for work that needs no registry.
_READ_AS_EMPTY = (".npmrc", "gradle.properties", "credentials.toml")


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


class Overlay(Struct, frozen=True):
    """A copy-on-write view of a folder."""

    view: Path
    left_out: frozenset[str]  # The folder's entries that it does not have.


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
    scratch: Mounts,
    replacements: Mapping[Path, Path],
    empty_file: Path,
    state: Path,
) -> tuple[str, ...]:
    """`scratch` has the mounts for /tmp, caches or an image; `replacements` those for hidden files.

    `state` is writable for the listener's sake, and the listener refuses it to commands. Each
    supervisor mounts its own /proc and /dev/shm on top.
    """
    mounts = {
        Path("/"): ["--ro-bind", "/", "/"],
        Path("/dev"): ["--dev", "/dev"],
        state: ["--bind", str(state), str(state)],
        Path("/proc"): ["--proc", "/proc"],
    }
    mounts |= scratch
    for region in regions:  # A mount point cannot be renamed.
        mounts |= {path: ["--bind", str(path), str(path)] for path in region.writable_parents}
    holders = {folder for region in regions for folder in region.path.parents}
    for region in regions:
        if region.access != "read" or region.path not in scratch:
            mounts[region.path] = _mount(region, permissions, region.path in holders, empty_file)
    mounts |= {path: ["--ro-bind", str(copy), str(path)] for path, copy in replacements.items()}
    # A mask stays writable until the mount points of what is shown inside it exist.
    masks = [region.path for region in regions if region.access == "hidden" and region.is_folder]
    if alias := permissions.alias:
        mounts.setdefault(alias.real, ["--ro-bind", str(alias.real), str(alias.real)])
        shown = permissions.shown_path
        mounts |= {shown(path): [*mounts[path][:-1], str(shown(path))] for path in mounts}
        masks += {*map(shown, masks)} - {*masks}
    return (
        *(argument for path in sorted(mounts) for argument in mounts[path]),
        *(argument for path in (*masks, "/dev") for argument in ("--remount-ro", str(path))),
    )


def overlay_mounts(
    permissions: Permissions, overlays: Mapping[Path, Overlay], is_link: Callable[[Path], bool]
) -> Mounts:
    """Each cache's overlay, and over it whatever must be the user's own."""
    mounts = {}
    for cache, overlay in overlays.items():
        mounts[cache] = ["--bind", str(overlay.view), str(cache)]
        depth = len(cache.parts)
        for path in (permissions.workspace, *permissions.shown):
            if path == cache or not is_within(path, cache) or path in overlays:
                continue
            # Writes to a read-only workspace would otherwise vanish unseen.
            is_needed = path == permissions.workspace or path.parts[depth] in overlay.left_out
            if is_needed and permissions.can_read(path) and not is_link(path):
                mounts[path] = ["--ro-bind-try", str(path), str(path)]
    return mounts


def image_mounts(permissions: Permissions, overlay: Overlay) -> Mounts:
    """The image as the root, with the machine's read-only folders. Writable ones are regions."""
    readable = (path for path in permissions.mounted if access_to(path, permissions) == "read")
    mounts = {path: ["--ro-bind-try", str(path), str(path)] for path in (Path("/sys"), *readable)}
    return mounts | {Path("/"): ["--bind", str(overlay.view), "/"]}


def _mount(region: Region, permissions: Permissions, holds: bool, empty_file: Path) -> list[str]:
    """`holds` says whether other regions lie inside it."""
    path = str(region.path)
    in_mask = not permissions.can_read(region.path.parent)
    if region.link is not None:
        return ["--symlink", region.link, path] if in_mask else []
    if region.access == "read" and in_mask:  # The user may remove it at any moment.
        return ["--ro-bind-try", path, path]
    if region.access != "hidden":
        return ["--bind" if region.access == "write" else "--ro-bind", path, path]
    if region.is_folder:  # pytest lists the folders above the workspace. It finds what is shown.
        return ["--perms", "0555" if holds else "0111", "--tmpfs", path]
    # Bound without device rights, /dev/null refuses to open.
    return [
        "--ro-bind",
        str(empty_file) if region.path.name in _READ_AS_EMPTY else "/dev/null",
        path,
    ]
