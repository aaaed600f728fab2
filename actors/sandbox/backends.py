"""What the sandboxes of all sessions share, and the choice of a back end."""

import logging
import os
import sys
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path

import trio
from msgspec import Struct

from triode.actors.sandbox.backend import Backend
from triode.actors.sandbox.folder import SessionFolder
from triode.actors.sandbox.pool import IdleSupervisors
from triode.actors.sandbox.supervisor import SupervisorHost
from triode.actors.system.programs import default_shell, find_programs, outside_environment
from triode.actors.system.spawn import run_briefly
from triode.pipeline.config.schema import BackendName
from triode.pipeline.config.settings import Settings
from triode.pipeline.errors import TriodeError
from triode.pipeline.sandbox.environment import with_login

# These describe the login shell itself, so commands must not inherit them.
_SHELL_STATE = ("PWD", "OLDPWD", "SHLVL", "_", "")

_log = logging.getLogger(__name__)

_FIXES = {
    "linux": "Install bubblewrap and let it make user namespaces, or use Linux 5.19 or later with "
    "Landlock enabled.",
    "darwin": 'Set sandbox.backend = "auto".',
}
# Each caller of a daemon may have a different environment.
_MAX_CACHED_LOGINS = 16


class BackendChoice(Struct, frozen=True):
    """A back end that works here. `limits` tells the user what it cannot do."""

    name: BackendName
    open: Callable[[SessionFolder, dict[str, str]], Awaitable[Backend]]
    limits: list[str]


class Sandboxes:
    """The state that sandboxes share. A process has one, which `open_sandboxes` owns.

    It holds the supervisor host, and caches what is slow to find out: whether bubblewrap works,
    and what the login profile sets.
    """

    def __init__(self) -> None:
        self.supervisor_host = SupervisorHost()
        self.idle = IdleSupervisors()
        # A supervisor that is started ahead hides latency, but is wasted if no command comes,
        # which a busy server cannot afford. So only this many sessions at a time start one.
        self.spare_slots = trio.CapacityLimiter(2 * (os.cpu_count() or 1))
        self._recovered: set[Path] = set()
        self._probed: dict[str, str] = {}
        self._logins: dict[object, dict[str, str]] = {}
        self._probing, self._logging_in = trio.Lock(), trio.Lock()

    async def login_environment(self, settings: Settings) -> dict[str, str]:
        """The variables of a login shell. They are cached, as a profile can take half a second."""
        key = frozenset(settings.caller.env.items())
        async with self._logging_in:
            if key not in self._logins:
                if len(self._logins) == _MAX_CACHED_LOGINS:
                    del self._logins[next(iter(self._logins))]
                self._logins[key] = await _read_login_environment(settings)
            return self._logins[key]

    async def remove_abandoned(self, own_folder: SessionFolder) -> None:
        """Deletes the folders of sessions that were killed."""
        if own_folder.path.parent not in self._recovered:
            self._recovered.add(own_folder.path.parent)
            for crashed in own_folder.abandoned():
                await crashed.remove()

    async def choose(self, settings: Settings) -> BackendChoice:
        """The best back end that works. With none, this raises: nothing runs unconfined."""
        wanted = settings.config.sandbox.backend
        usual = ["seatbelt"] if sys.platform == "darwin" else ["bubblewrap", "landlock"]
        probes = {
            "bubblewrap": self._bubblewrap,
            "landlock": self._landlock,
            "seatbelt": self._seatbelt,
        }
        reasons: list[str] = []
        for name in usual if wanted == "auto" else [wanted]:
            outcome = _unsupported(name) or await probes[name](settings)
            if isinstance(outcome, BackendChoice):
                outcome.limits.extend(f"Not using {reason}" for reason in reasons)
                return outcome
            reasons.append(f"{name}: {outcome}")
        raise TriodeError(
            f"No sandbox is available, so the command did not run ({'; '.join(reasons)}). "
            f"{_FIXES.get(sys.platform, 'On Windows, use WSL2.')} In a container that is itself "
            "the sandbox, pass `-s danger-full-access`."
        )

    async def _bubblewrap(self, settings: Settings) -> BackendChoice | str:
        from triode.actors.sandbox import bubblewrap

        if not (bwrap := next(find_programs(settings, "bwrap"))):
            return "bwrap is not on PATH"
        async with self._probing:
            if bwrap not in self._probed:
                argv = [bwrap, "--unshare-user", "--unshare-pid", "--unshare-net", "--ro-bind"]
                argv += ["/", "/", "--proc", "/proc", "--dev", "/dev", "/bin/sh", "-c", ":"]
                succeeded, reason = await run_briefly(argv, "stderr")
                self._probed[bwrap] = "" if succeeded else reason.strip() or f"{bwrap} failed"
        opener = partial(bubblewrap.Bubblewrap.open, self.supervisor_host, bwrap)
        return self._probed[bwrap] or BackendChoice("bubblewrap", opener, [])

    async def _landlock(self, settings: Settings) -> BackendChoice | str:
        from triode.actors.sandbox import landlock

        if landlock.version() < landlock.OLDEST_USABLE:
            return "this kernel's Landlock is missing or too old"
        return BackendChoice("landlock", landlock.Landlock.open, landlock.limits())

    async def _seatbelt(self, settings: Settings) -> BackendChoice | str:
        from triode.actors.sandbox import seatbelt

        return BackendChoice("seatbelt", seatbelt.Seatbelt.open, [*seatbelt.LIMITS])


@asynccontextmanager
async def open_sandboxes() -> AsyncIterator[Sandboxes]:
    sandboxes = Sandboxes()
    try:
        yield sandboxes
    finally:
        with trio.move_on_after(5, shield=True):
            await sandboxes.supervisor_host.aclose()


async def describe_backend(settings: Settings) -> str:
    """The back end's name, then a line for each of its limits. Raises if there is none."""
    async with open_sandboxes() as sandboxes:
        choice = await sandboxes.choose(settings)
    return "\n".join([choice.name, *choice.limits])


async def _read_login_environment(settings: Settings) -> dict[str, str]:
    """Run the login profile. If it fails, the caller's own variables are used."""
    env, shell = settings.caller.env, default_shell(settings)
    # The profile runs outside the sandbox, so it must not find the workspace's programs.
    given = outside_environment(settings)
    argv = [shell, "-lc", r"printf '\0'; exec /usr/bin/env -0"]
    succeeded, output = await run_briefly(argv, "stdout", env=given)
    if not succeeded:
        _log.warning("The login profile of %s failed; going on without it", shell)
        return env
    entries = [entry.partition("=") for entry in output.split("\0")[1:]]
    login = {name: value for name, _, value in entries if name not in _SHELL_STATE}
    return with_login(env, login | ({"PATH": ""} if login.get("PATH") == given["PATH"] else {}))


def _unsupported(name: str) -> str | None:
    from triode.pipeline.sandbox.seccomp import MACHINES

    if sys.platform != ("darwin" if name == "seatbelt" else "linux"):
        return f"not available on {sys.platform}"
    if sys.platform == "linux" and os.uname().machine not in MACHINES:
        return f"no system-call filter for {os.uname().machine}"
    return None
