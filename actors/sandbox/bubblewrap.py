"""The bubblewrap back end, which gives commands their own mounts, network and processes.

bubblewrap runs once for a session, to make the network and the overlays of /tmp, the caches and any
image, which its commands share, and then once for each layout of mounts. It never runs a command.
"""

import os
import shutil
import socket
import stat
from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import chain, compress
from pathlib import Path

import trio
from msgspec.structs import replace

from triode.actors.sandbox import landlock
from triode.actors.sandbox.backend import Layout, confinement_for, granted_sockets
from triode.actors.sandbox.caches import Caches
from triode.actors.sandbox.folder import TMP, SessionFolder
from triode.actors.sandbox.home import changed_at, names_in, spelled_out
from triode.actors.sandbox.regions import regions_of
from triode.actors.sandbox.supervisor import Invocation, SupervisorHost
from triode.actors.supervisor import messages
from triode.actors.supervisor.descriptors import kernel_copies_descriptors
from triode.actors.supervisor.messages import (
    MAX_FDS,
    NAMESPACES,
    EnterNetwork,
    MakeNamespaces,
    NamespacesMade,
    NetworkEntered,
)
from triode.actors.system.files import resolved
from triode.actors.system.trees import make_folder, remove_tree
from triode.pipeline.errors import TriodeError
from triode.pipeline.policy.permissions import Permissions
from triode.pipeline.sandbox.mounts import (
    Mounts,
    Overlay,
    Region,
    access_to,
    image_mounts,
    mount_arguments,
    named_paths,
    overlay_mounts,
)
from triode.pipeline.sandbox.seccomp import seccomp_filter

_SECONDS = 30
# The overlays are mounted here. Each layout has a new /dev, so commands cannot read through these
# mounts what is hidden at the usual path.
_VIEWS = "/dev/pts"
_ROOT = Path("/")
_MAX_TMP_MOUNTS = 50
_EMPTY = "empty"
_ESCAPES = str.maketrans({char: f"\\{char}" for char in "\\,:"})


class Bubblewrap:
    """The `Backend` for Linux with bubblewrap and user namespaces."""

    is_watched = False

    def __init__(
        self,
        host: SupervisorHost,
        bwrap: str,
        folder: SessionFolder,
        caches: Caches,
        session: dict[str, int],
        overlays: dict[Path, Overlay],
    ) -> None:
        """`overlays` are those that the kernel accepted, by the folder that each covers."""
        self.proxy_socket = socket.socket(fileno=session.pop("proxy"))
        self.proxy_socket.bind(("127.0.0.1", 0))
        self.own_network = _Network(host, {"user": session["user"], "net": session["net"]})
        self._host = host
        self._bwrap = bwrap
        self._folder = folder
        self._caches = caches
        self._session = session
        self._overlays = overlays
        self._is_fresh = True
        self._empty_file = folder.path / _EMPTY
        caches.overlaid |= overlays.keys()

    @classmethod
    async def open(
        cls,
        host: SupervisorHost,
        bwrap: str,
        folder: SessionFolder,
        caches: Caches,
        image: Path | None = None,
    ) -> "Bubblewrap":
        """`image` is the root folder for commands whose permissions are `in_image`."""
        folder.private_tmp.mkdir(exist_ok=True)
        folder.private_tmp.chmod(0o1777)
        (folder.path / _EMPTY).touch()
        wanted = {TMP: _overlay(TMP, 0, folder.private_tmp, [])}
        if image:
            additions = _additions_to(image, folder.path / "additions")
            wanted[_ROOT] = _overlay(image, 1, folder.layers / "image", [additions])
        existing = caches.existing()
        for (path, cache), layers in zip(existing.items(), caches.layers(existing), strict=True):
            left_out = {*names_in(path)} - {*cache.only} if cache.only else set()
            with suppress(OSError):  # The cache is then moved.
                lower = [*layers[1:], *_whiteouts(left_out, folder.path / "left-out")]
                wanted[path] = _overlay(path, len(wanted), layers[0], lower, left_out)
        argv = [bwrap, "--unshare-user", "--unshare-net", "--dev-bind", "/", "/", "--tmpfs", _VIEWS]
        argv += (word for overlay, _ in wanted.values() for word in ("--dir", str(overlay.view)))
        mounts = [(bytes(overlay.view), options) for overlay, options in wanted.values()]
        made, results = await _make_namespaces(host, argv, {}, mounts, opens_low_ports=bool(image))
        os.close(made.pop("owner"))
        mounted = {path: wanted[path][0] for path in compress(wanted, results)}
        backend = cls(host, bwrap, folder, caches, made, mounted)
        if image and _ROOT not in mounted:
            backend.close()
            raise TriodeError(
                f"The kernel refused a writable overlay of {image} in {folder.path.parent}. That "
                "needs Linux 5.11, no mount inside the image, and a TMPDIR on a local disk that is "
                "not itself an overlay."
            )
        return backend

    def stamp(self, permissions: Permissions, regions: tuple[Region, ...]) -> tuple[object, ...]:
        """Each entry of the home that is shown has a mount, so a new one needs a new layout."""
        sockets = granted_sockets(permissions).items()
        return changed_at(permissions.user_home), self._folder.version, *sockets

    async def build(self, permissions: Permissions) -> Layout:
        if permissions.in_image:
            return await self._build_in_image(permissions)
        overlays = {
            path: overlay
            for path, overlay in self._overlays.items()
            if path not in (TMP, _ROOT)
            and access_to(path, replace(permissions, toolchains=(path,))) == "read"
        }
        # A folder that is named apart from its overlay would be read-only.
        apart = (
            path
            for path in permissions.toolchains
            if path.parent not in overlays or path.name in overlays[path.parent].left_out
        )
        permissions = replace(permissions, toolchains=(*apart, *overlays))
        permissions = spelled_out(self._caches.writable_in(permissions))
        replacements = {
            resolved(path) if permissions.can_read(path.parent) else path: copy
            for path, copy in self._folder.replacements.items()
            if not permissions.can_read(resolved(path))
        }
        # A socket may lie in a folder that commands see in another form, or not at all.
        sockets = granted_sockets(permissions)
        replacements |= {path: path for path in sockets if not permissions.can_write(path)}
        mounts = mount_arguments(
            permissions,
            regions_of(permissions),
            self._tmp_mounts(permissions) | overlay_mounts(permissions, overlays, os.path.islink),
            replacements,
            self._empty_file,
            self._folder.state,
        )
        scratch = [*overlays, self._caches.moved, *[TMP] * permissions.has_private_tmp]
        return await self._layout(permissions, mounts, scratch)

    async def _build_in_image(self, permissions: Permissions) -> Layout:
        if not permissions.is_in_image(permissions.user_home):
            permissions = spelled_out(permissions)
        mounts = mount_arguments(
            permissions,
            tuple(r for r in regions_of(permissions) if not permissions.is_in_image(r.path)),
            image_mounts(permissions, self._overlays[_ROOT]),
            {path: path for path in granted_sockets(permissions)},
            self._empty_file,
            self._folder.state,
        )
        return await self._layout(permissions, ("--uid", "0", "--gid", "0", *mounts), [_ROOT])

    async def _layout(
        self, permissions: Permissions, mounts: Sequence[str], scratch: list[Path]
    ) -> Layout:
        session = {"user": self._session["user"], "mnt": self._session["mnt"]}
        argv = [self._bwrap, "--unshare-user", "--cap-drop", "ALL", *mounts]
        # An overlay goes on showing a file that the user has since replaced, until it is refreshed.
        stale = [] if self._is_fresh else [bytes(each.view) for each in self._overlays.values()]
        self._is_fresh = False
        made, _ = await _make_namespaces(self._host, argv, session, None, stale)
        os.close(made.pop("net"))
        borrowed = {"session": self._session["user"]}
        if not permissions.open_network:
            borrowed["net"] = self._session["net"]
        made |= borrowed
        has_ruleset = landlock.filters_unix_sockets()
        seccomp = seccomp_filter(
            os.uname().machine,
            namespaces=True,
            open_network=permissions.open_network,
            kernel_filters_unix=has_ruleset,
            kernel_copies_descriptors=kernel_copies_descriptors(),
            grants_sockets=bool(permissions.sockets) or permissions.in_image,
            in_image=permissions.in_image,
        )
        scratch = [*scratch, Path("/dev/shm")]
        confinement = confinement_for(permissions, self._folder, seccomp, scratch)._replace(
            namespaces=tuple(made), rulesets=("commands",) * has_ruleset
        )
        rulesets = [landlock.socket_ruleset(permissions.temp)] if has_ruleset else []
        return Layout(confinement, (*made.values(), *rulesets), tuple(borrowed.values()))

    def wrap(self, invocation: Invocation, permissions: Permissions) -> Invocation:
        return invocation

    def close(self) -> None:
        self.proxy_socket.close()
        self.own_network.close()
        for fd in self._session.values():
            os.close(fd)

    def _tmp_mounts(self, permissions: Permissions) -> Mounts:
        """The session's /tmp. An entry that holds a workspace or the like stays the machine's."""
        if not permissions.has_private_tmp:
            return {}
        named = (*named_paths(permissions), *permissions.guarded, *permissions.sockets)
        inside = (path.parts[2:3] for path in named if path.parts[:2] == TMP.parts)
        real = {TMP / name for name in {*chain(*inside)}}
        if not (overlay := self._overlays.get(TMP)):  # Linux refuses one if /tmp holds a mount.
            real |= {*sorted(TMP.iterdir(), key=changed_at)[-_MAX_TMP_MOUNTS:]}
        view = overlay.view if overlay else self._folder.private_tmp
        shown = (path for path in real if permissions.can_read(path) and not path.is_symlink())
        mounts = {path: ["--ro-bind-try", str(path), str(path)] for path in shown}
        return mounts | {TMP: ["--bind", str(view), str(TMP)]}


class _Network:
    """The `OwnNetwork`. Only a process with one thread can enter it, so a helper does."""

    def __init__(self, host: SupervisorHost, namespaces: dict[str, int]) -> None:
        self._host = host
        self._namespaces = namespaces
        self._spare: dict[int, list[int]] = {socket.AF_INET: [], socket.AF_INET6: []}
        self._refilling = trio.Lock()

    async def listening_ports(self) -> set[int]:
        return (await self._enter(socket.AF_INET, 0))[0].listening_ports

    async def new_socket(self, family: socket.AddressFamily) -> socket.socket:
        async with self._refilling:
            if not self._spare[family]:
                _, self._spare[family] = await self._enter(family, MAX_FDS)
            return socket.socket(fileno=self._spare[family].pop())

    def close(self) -> None:
        for spare in self._spare.values():
            while spare:
                os.close(spare.pop())

    async def _enter(self, family: int, sockets: int) -> tuple[NetworkEntered, list[int]]:
        request = EnterNetwork(tuple(self._namespaces), int(family), sockets)
        answer, fds = await _ask_helper(self._host, request, self._namespaces)
        if not isinstance(answer, NetworkEntered):
            raise TriodeError("the sandbox's network cannot be entered")
        return answer, fds


async def _ask_helper(
    host: SupervisorHost, request: messages.Message, namespaces: dict[str, int]
) -> tuple[messages.Message | None, list[int]]:
    with await host.fork() as helper, trio.move_on_after(_SECONDS):
        socket.send_fds(helper, [messages.encode(request)], list(namespaces.values()))
        await trio.lowlevel.wait_readable(helper)
        answer, fds = messages.receive(helper)
        for fd in fds:
            os.set_inheritable(fd, False)
        return answer, fds
    raise TriodeError(f"bubblewrap took over {_SECONDS} seconds")


async def _make_namespaces(
    host: SupervisorHost,
    argv: Sequence[str],
    inside: dict[str, int],
    overlays: list[tuple[bytes, bytes]] | None,
    stale: Sequence[bytes] = (),
    opens_low_ports: bool = False,
) -> tuple[dict[str, int], list[bool]]:
    """Runs bubblewrap. Returns its namespaces by name, and which overlays were mounted."""
    words = list(map(os.fsencode, argv))
    request = MakeNamespaces(words, tuple(inside), overlays, tuple(stale), opens_low_ports)
    answer, fds = await _ask_helper(host, request, inside)
    if isinstance(answer, NamespacesMade) and not answer.error:
        return dict(zip((*NAMESPACES, "proxy"), fds, strict=False)), answer.mounted
    raise TriodeError(answer.error if isinstance(answer, NamespacesMade) else "it was stopped")


def _overlay(
    path: Path, number: int, upper: Path, between: list[Path], left_out: Iterable[str] = ()
) -> tuple[Overlay, bytes]:
    """An overlay whose writes go to `upper`, with the options that mount it."""
    # `volatile` saves flushing the whole disk at the end, but needs a new work folder.
    remove_tree(work := upper.with_name(f"{upper.name}.work"))
    for folder in (upper, work):
        make_folder(folder)
    layers = {"upperdir": [upper], "workdir": [work], "lowerdir": [*between, path]}
    options = (
        f"{name}={':'.join(str(each).translate(_ESCAPES) for each in folders)}"
        for name, folders in layers.items()
    )
    overlay = Overlay(Path(_VIEWS, str(number)), frozenset(left_out))
    return overlay, os.fsencode(",".join([*options, "userxattr", "volatile"]))


def _additions_to(image: Path, layer: Path) -> Path:
    """A layer with what a container's runtime would add to the image."""
    settings = make_folder(layer / "etc", 0o755)
    (settings / "hosts").write_text(f"127.0.0.1 localhost {socket.gethostname()}\n::1 localhost\n")
    with suppress(OSError):
        shutil.copyfile("/etc/resolv.conf", settings / "resolv.conf")
    if os.path.isdir(image / "etc/apt"):  # There is no other user for apt to download as.
        options = make_folder(settings / "apt/apt.conf.d", 0o755)
        (options / "00triode").write_text('APT::Sandbox::User "root";\n')
    if not os.path.lexists(image / "tmp"):
        make_folder(layer / "tmp").chmod(0o1777)
    return layer


def _whiteouts(names: set[str], layer: Path) -> list[Path]:
    """A layer that leaves these names out of an overlay, if there are any."""
    for name in names:
        os.mknod(make_folder(layer) / name, stat.S_IFCHR)
    return [layer] if names else []
