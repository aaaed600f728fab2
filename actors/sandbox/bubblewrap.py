"""The bubblewrap back end, which gives commands their own mounts, network and processes.

bubblewrap runs once for a session, to make the network and the copy-on-write caches that its
commands share, and then once for each layout of mounts. It never runs a command.
"""

import os
import socket
from collections.abc import Sequence
from pathlib import Path

import trio

from triode.actors.sandbox import landlock
from triode.actors.sandbox.backend import (
    Layout,
    confinement_for,
    existing_caches,
    redirected_caches,
)
from triode.actors.sandbox.folder import SessionFolder
from triode.actors.sandbox.supervisor import Invocation, SupervisorHost
from triode.actors.supervisor import messages
from triode.actors.supervisor.descriptors import kernel_copies_descriptors
from triode.actors.supervisor.messages import NAMESPACES, MakeNamespaces, NamespacesMade
from triode.actors.system.files import resolved
from triode.pipeline.errors import TriodeError
from triode.pipeline.policy.permissions import Permissions
from triode.pipeline.sandbox.mounts import Region, access_to, mount_arguments
from triode.pipeline.sandbox.seccomp import seccomp_filter

_SECONDS = 30


class Bubblewrap:
    """The `Backend` for Linux with bubblewrap and user namespaces."""

    def __init__(
        self,
        host: SupervisorHost,
        bwrap: str,
        folder: SessionFolder,
        env: dict[str, str],
        session: dict[str, int],
        overlays: dict[Path, Path],
    ) -> None:
        """`overlays` has each cache, with the view of it that takes the session's writes."""
        self.variables = redirected_caches(env, folder.temp, overlays)
        self.proxy_socket = socket.socket(fileno=session.pop("proxy"))
        self.proxy_socket.bind(("127.0.0.1", 0))
        self._host = host
        self._bwrap = bwrap
        self._folder = folder
        self._session = session
        self._overlays = overlays
        self._empty_file = folder.path / "empty"
        self._empty_file.touch()

    @classmethod
    async def open(
        cls, host: SupervisorHost, bwrap: str, folder: SessionFolder, env: dict[str, str]
    ) -> "Bubblewrap":
        caches = existing_caches(env)
        views = {cache: folder.path / f"cache{n}" / "view" for n, cache in enumerate(caches)}
        argv = [bwrap, "--unshare-user", "--unshare-net", "--dev-bind", "/", "/"]
        overlays = [_overlay(cache, view) for cache, view in views.items()]
        made, results = await _make_namespaces(host, argv, {}, overlays)
        os.close(made.pop("owner"))
        mounted = {cache: views[cache] for cache, ok in zip(views, results, strict=True) if ok}
        return cls(host, bwrap, folder, env, made, mounted)

    def stamp(self, regions: tuple[Region, ...]) -> tuple[Path, ...]:
        return tuple(self._folder.replacements)

    async def build(self, permissions: Permissions, regions: tuple[Region, ...]) -> Layout:
        overlays = {
            cache: view
            for cache, view in self._overlays.items()
            if access_to(cache, permissions) == "read"
        }
        replacements = {
            resolved(path) if permissions.can_read(path.parent) else path: copy
            for path, copy in self._folder.replacements.items()
            if not permissions.can_read(resolved(path))
        }
        mounts = mount_arguments(
            permissions, regions, overlays, replacements, self._empty_file, self._folder.state
        )
        session = {"user": self._session["user"], "mnt": self._session["mnt"]}
        argv = [self._bwrap, "--unshare-user", "--cap-drop", "ALL", *mounts]
        made, _ = await _make_namespaces(self._host, argv, session, None)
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
        )
        scratch = [*overlays, Path("/dev/shm")]
        confinement = confinement_for(permissions, self._folder, seccomp, scratch)._replace(
            namespaces=tuple(made), rulesets=("commands",) * has_ruleset
        )
        rulesets = [landlock.socket_ruleset(permissions.temp)] if has_ruleset else []
        return Layout(confinement, (*made.values(), *rulesets), tuple(borrowed.values()))

    def wrap(self, invocation: Invocation, permissions: Permissions) -> Invocation:
        return invocation

    def close(self) -> None:
        self.proxy_socket.close()
        for fd in self._session.values():
            os.close(fd)


async def _make_namespaces(
    host: SupervisorHost,
    argv: Sequence[str],
    inside: dict[str, int],
    overlays: list[tuple[bytes, bytes]] | None,
) -> tuple[dict[str, int], list[bool]]:
    """Runs bubblewrap. Returns its namespaces by name, and which overlays were mounted."""
    request = MakeNamespaces(list(map(os.fsencode, argv)), tuple(inside), overlays)
    with await host.fork() as helper, trio.move_on_after(_SECONDS):
        socket.send_fds(helper, [messages.encode(request)], list(inside.values()))
        await trio.lowlevel.wait_readable(helper)
        answer, fds = messages.receive(helper)
        if isinstance(answer, NamespacesMade) and not answer.error:
            for fd in fds:
                os.set_inheritable(fd, False)
            return dict(zip((*NAMESPACES, "proxy"), fds, strict=False)), answer.mounted
        raise TriodeError(answer.error if isinstance(answer, NamespacesMade) else "it was stopped")
    raise TriodeError(f"bubblewrap took over {_SECONDS} seconds")


def _overlay(cache: Path, view: Path) -> tuple[bytes, bytes]:
    layers = {"upperdir": view.with_name("upper"), "workdir": view.with_name("work")}
    for path in (view, *layers.values()):
        path.mkdir(parents=True, exist_ok=True)
    escapes = str.maketrans({char: f"\\{char}" for char in "\\,:"})
    layers["lowerdir"] = cache
    options = (f"{name}={str(path).translate(escapes)}" for name, path in layers.items())
    return os.fsencode(view), os.fsencode(",".join([*options, "userxattr"]))
