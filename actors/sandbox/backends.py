"""What the sandboxes of all sessions share, and the choice of a back end."""

import logging
import os
import sys
from collections.abc import AsyncIterator, Iterable
from contextlib import ExitStack, asynccontextmanager, suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import trio
from msgspec import Struct

from triode.actors.sandbox.backend import STARTS, Check, OpenBackend
from triode.actors.sandbox.folder import SessionFolder
from triode.actors.sandbox.pool import IdleSupervisors
from triode.actors.sandbox.supervisor import SupervisorHost
from triode.actors.sandbox.system import PassedTests, fingerprint, fixes_for
from triode.actors.system.programs import find_programs, outside_environment, users_shell
from triode.actors.system.spawn import run_briefly
from triode.pipeline.config.schema import BackendName
from triode.pipeline.config.settings import Settings
from triode.pipeline.errors import TriodeError
from triode.pipeline.sandbox.environment import with_login

if TYPE_CHECKING:
    from triode.actors.sandbox.images import Image, Images

# These describe the login shell itself, so commands must not inherit them.
_SHELL_STATE = ("PWD", "OLDPWD", "SHLVL", "_", "")

_log = logging.getLogger(__name__)

_SYSTEMS: dict[BackendName, str] = {
    "bubblewrap": "linux",
    "landlock": "linux",
    "seatbelt": "darwin",
    "windows": "win32",
}
_USUAL = [name for name, system in _SYSTEMS.items() if system == sys.platform] or [*_SYSTEMS]
_NOT_CHOSEN = (
    "No sandbox is in use, since the one for Windows cannot block the network. To use it all the "
    'same, set sandbox.backend = "windows". For one that does block it, run triode in WSL2.'
)
# Each caller of a daemon may have a different environment.
_MAX_CACHED_LOGINS = 16


class NoSandbox(TriodeError):
    """No back end keeps its promises here. The message has the reasons and the fixes."""


class Trial(Struct, frozen=True):
    """The self-test of one back end."""

    name: BackendName
    checks: list[Check]

    @property
    def failure(self) -> str:
        """Why the back end cannot be used, or nothing if it can."""
        return "; ".join(
            check.failure
            if check.promise == STARTS
            else f'failed "{check.promise}": {check.failure}'
            for check in self.checks
            if check.required and check.failure
        )


class Sandboxes:
    """The state that sandboxes share. A process has one, which `open_sandboxes` owns.

    It holds the supervisor host, and caches what is slow to find out: which back end passes the
    self-test, and what the login profile sets.
    """

    def __init__(self) -> None:
        self.supervisor_host = SupervisorHost()
        self.idle = IdleSupervisors()
        # A supervisor that is started ahead hides latency, but is wasted if no command comes,
        # which a busy server cannot afford. So only this many sessions at a time start one.
        self.spare_slots = trio.CapacityLimiter(2 * (os.cpu_count() or 1))
        # A command holds many descriptors while it starts, so a thousand must not wait with theirs.
        self.starting_slots = trio.Semaphore(64)
        # The sandboxes that others join, by the folder in which those start. See `Sandbox.shared`.
        self.shared: dict[Path, Any] = {}
        self._images: Images | None = None
        self._recovered: set[Path] = set()
        self._passed: dict[Path, PassedTests] = {}  # By triode's home.
        self._logins: dict[object, dict[str, str]] = {}
        self._testing, self._logging_in = trio.Lock(), trio.Lock()

    async def image(self, name: str, settings: Settings, held: ExitStack) -> "Image":
        """Pulls or builds it if it must. It stays on disk until `held` is closed."""
        from triode.actors.sandbox.images import Images

        if not await self.has_mounts(settings):
            raise TriodeError(
                f"The image {name} cannot be used: that needs Linux with bubblewrap and user "
                "namespaces. See `triode doctor`."
            )
        self._images = self._images or Images()
        return await self._images.get(name, settings, held)

    async def login_environment(self, settings: Settings) -> dict[str, str]:
        """The variables of a login shell. They are cached, as a profile can take half a second."""
        key = frozenset(settings.caller.env.items())
        if key in self._logins:
            return self._logins[key]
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

    def note_closed(self, folder: SessionFolder) -> None:
        """If it could not be removed, as with no descriptor left, the next session removes it."""
        if os.path.lexists(folder.path):
            self._recovered.discard(folder.path.parent)

    async def choose(self, settings: Settings, image: Path | None = None) -> OpenBackend:
        """The best back end that passes the self-test. With none, this raises `NoSandbox`."""
        name = await self.backend_name(settings)
        return self._opener(name, settings, image)

    async def has_mounts(self, settings: Settings) -> bool:
        """Whether commands can be given an image, or a second path to the workspace."""
        with suppress(NoSandbox):
            return await self.backend_name(settings) == "bubblewrap"
        return False

    async def backend_name(self, settings: Settings) -> BackendName:
        _require_choice(settings)
        key = fingerprint(settings, next(find_programs(settings, "bwrap")))
        if not (name := self._passed_tests(settings).get(key)):
            async with self._testing:  # Another session may have run the test meanwhile.
                name = self._passed_tests(settings).get(key) or _passing(await self.test(settings))
        return name

    async def test(self, settings: Settings) -> list[Trial]:
        """Tests one back end after another until one passes, and remembers the result."""
        from triode.actors.sandbox.self_test import run_self_test

        wanted, bwrap = settings.config.sandbox.backend, next(find_programs(settings, "bwrap"))
        key, trials = fingerprint(settings, bwrap), []
        for name in _USUAL if wanted == "auto" else (wanted,):
            if lack := _lack(name, bwrap):
                checks = [Check(STARTS, True, lack)]
            else:
                opener = self._opener(name, settings)
                checks = await run_self_test(self.supervisor_host, opener, settings)
            trials.append(Trial(name, checks))
            if not trials[-1].failure:
                break
        passed = None if trials[-1].failure else name
        self._passed_tests(settings).set(key, passed, is_fallback=bool(bwrap and trials[1:]))
        return trials

    def _passed_tests(self, settings: Settings) -> PassedTests:
        return self._passed.setdefault(settings.caller.home, PassedTests(settings.caller.home))

    def _opener(
        self, name: BackendName, settings: Settings, image: Path | None = None
    ) -> OpenBackend:
        if sys.platform == "win32":
            from triode.actors.sandbox.token_on_windows import RestrictedToken

            return partial(RestrictedToken.open, settings.caller.home)
        if name == "bubblewrap":
            from triode.actors.sandbox.bubblewrap import Bubblewrap

            bwrap = next(find_programs(settings, "bwrap"))
            assert bwrap
            return partial(Bubblewrap.open, self.supervisor_host, bwrap, image=image)
        if name == "landlock":
            from triode.actors.sandbox.landlock import Landlock

            return Landlock.open
        from triode.actors.sandbox.seatbelt import Seatbelt

        return Seatbelt.open


@asynccontextmanager
async def open_sandboxes() -> AsyncIterator[Sandboxes]:
    sandboxes = Sandboxes()
    try:
        yield sandboxes
    finally:
        with trio.move_on_after(5, shield=True):
            await sandboxes.supervisor_host.aclose()


async def describe_backend(settings: Settings) -> str:
    """Runs the self-test afresh. Gives the back end's name, then a line for each finding.

    Raises `NoSandbox` if none passes.
    """
    async with open_sandboxes() as sandboxes:
        *failed, chosen = trials = await sandboxes.test(settings)
    lines: list[str] = [_passing(trials)]
    _require_choice(settings, "Its self-test passes here.")
    for check in chosen.checks:
        lines.append(
            f"no: {check.promise} ({check.failure})" if check.failure else f"ok: {check.promise}"
        )
    lines += (f"limit: {limit}" for limit in _limits(chosen.name))
    for trial in failed:
        lines.append(f"not using {trial.name}: {trial.failure}")
        lines += (f"fix: {fix}" for fix in fixes_for(trial.name, trial.failure))
    return "\n  ".join(lines)


def _require_choice(settings: Settings, *more: str) -> None:
    """Commands run unasked on Windows only if the user has accepted that the network is open."""
    if sys.platform == "win32" and settings.config.sandbox.backend == "auto":
        raise NoSandbox(" ".join([_NOT_CHOSEN, *more]))


def _passing(trials: list[Trial]) -> BackendName:
    if not trials[-1].failure:
        return trials[-1].name
    reasons = "; ".join(f"{trial.name}: {trial.failure}" for trial in trials)
    fixes = dict.fromkeys(fix for trial in trials for fix in fixes_for(trial.name, trial.failure))
    otherwise = "In a container that is itself the sandbox, pass `-s danger-full-access`."
    raise NoSandbox(" ".join([f"No sandbox is available ({reasons}).", *fixes, otherwise]))


def _limits(name: BackendName) -> Iterable[str]:
    if sys.platform == "win32":
        from triode.actors.sandbox.token_on_windows import LIMITS

        return LIMITS
    from triode.actors.sandbox import landlock, seatbelt

    return seatbelt.LIMITS if name == "seatbelt" else landlock.limits(name == "bubblewrap")


async def _read_login_environment(settings: Settings) -> dict[str, str]:
    """Run the login profile. If it fails, the caller's own variables are used."""
    if sys.platform == "win32":  # A user's variables do not come from a profile there.
        return settings.caller.env
    env, shell = settings.caller.env, users_shell(settings)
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


def _lack(name: BackendName, bwrap: str | None) -> str | None:
    """Why the back end is not worth testing."""
    if sys.platform != _SYSTEMS[name]:
        return f"not available on {sys.platform}"
    if sys.platform != "linux":
        return None
    from triode.actors.sandbox import landlock
    from triode.pipeline.sandbox.seccomp import MACHINES

    if os.uname().machine not in MACHINES:
        return f"no system-call filter for {os.uname().machine}"
    if name == "bubblewrap" and not bwrap:
        return "bwrap is not on PATH"
    if name == "landlock" and landlock.version() < landlock.OLDEST_USABLE:
        return "this kernel's Landlock is missing or too old"
    return None
