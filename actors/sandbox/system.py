"""What the self-test's result depends on, where it is kept, and how to mend a system that fails."""

import os
import sys
import time
import zlib
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import msgspec

from triode.actors.system.files import read_text, replace_file
from triode.actors.system.installation import build_of
from triode.actors.system.programs import default_shell
from triode.pipeline.config.schema import BackendName
from triode.pipeline.config.settings import Settings
from triode.pipeline.errors import TriodeError
from triode.version import __version__

_APPARMOR = "kernel.apparmor_restrict_unprivileged_userns"
_MAX_NAMESPACES, _MAY_CLONE = "user.max_user_namespaces", "kernel.unprivileged_userns_clone"
_PTRACE_SCOPE = "kernel.yama.ptrace_scope"
_PRIVILEGES = ("Uid", "Gid", "Cap", "NoNewPrivs", "Seccomp")
_MAX_RESULTS = 16  # A home can be shared by several machines and containers.
# A back end may have failed for a passing reason, such as a full disk.
_FALLBACK_SECONDS = 3600

# By fingerprint: the back end, and the time at which that result expires or 0.
_Results = dict[str, tuple[BackendName | None, float]]


class PassedTests:
    """Which back end passed the self-test, for each fingerprint.

    The file is in triode's home, which no command can read or write.
    """

    def __init__(self, home: Path) -> None:
        self._path = home / "sandbox-test.json"
        self._results: _Results = {}

    def get(self, key: str) -> BackendName | None:
        self._load()
        name, expiry = self._results.get(key, (None, 0))
        return None if 0 < expiry < time.time() else name

    def set(self, key: str, name: BackendName | None, is_fallback: bool = False) -> None:
        self._load()
        self._results.pop(key, None)
        self._results[key] = name, (time.time() + _FALLBACK_SECONDS) * is_fallback
        self._results = dict([*self._results.items()][-_MAX_RESULTS:])
        with suppress(OSError):  # With no home to write in, each process runs the test.
            replace_file(self._path, msgspec.json.encode(self._results), sync=False)

    def _load(self) -> None:
        with suppress(TriodeError, msgspec.DecodeError):
            text = read_text(self._path) or "{}"
            self._results |= msgspec.json.decode(text, type=_Results)


def fingerprint(settings: Settings, bwrap: str | None) -> str:
    """Changes with the kernel, container, user, bubblewrap, security settings or triode."""
    wanted = settings.config.sandbox.backend
    if sys.platform == "win32":
        facts: list[object] = [wanted, sys.getwindowsversion(), sys.executable]
        facts += build_of("actors/windows"), default_shell(settings)
    else:
        facts: list[object] = [wanted, tuple(os.uname()), os.getuid(), sys.executable]
    facts += [
        bwrap,
        __version__,
        build_of("actors/sandbox", "actors/supervisor", "pipeline/sandbox"),
    ]
    facts += map(_sysctl, (_APPARMOR, _MAX_NAMESPACES, _MAY_CLONE, _PTRACE_SCOPE))
    facts += [_sysctl("kernel.random.boot_id"), _read("/proc/self/attr/current")]
    facts += (row for row in _read("/proc/self/status").split("\n") if row.startswith(_PRIVILEGES))
    for path in filter(None, (bwrap, "/etc/apparmor.d")):
        with suppress(OSError):
            facts.append(os.stat(path).st_ctime_ns)
    with suppress(OSError):
        facts += (os.readlink(f"/proc/self/ns/{name}") for name in ("user", "mnt"))
    return f"{zlib.crc32(ascii(facts).encode()):08x}"


def fixes_for(name: BackendName, failure: str) -> Iterator[str]:
    """What the user can do about a back end that cannot be used."""
    if failure.startswith("not available on"):
        yield 'Set sandbox.backend = "auto".'
    elif name == "windows" and "bash" in failure:
        yield "Start triode from PowerShell, since Git Bash cannot run in this sandbox."
    elif name == "windows":
        yield "For a sandbox on this machine, run triode in WSL2."
    elif name == "seatbelt":
        yield "Start triode outside any other sandbox, since macOS does not nest them."
    elif "already listens" in failure:
        yield (
            "Another program has the one seccomp listener that Linux allows. Start triode outside "
            "that sandbox or container. Under WSL2, set networkingMode=nat in .wslconfig and run "
            "`wsl --shutdown`."
        )
    elif (scope := _sysctl(_PTRACE_SCOPE)) in ("2", "3"):
        way = f"Run `sudo sysctl {_PTRACE_SCOPE}=1`."
        way = way if scope == "2" else "Set it to 1 in /etc/sysctl.d and reboot."
        yield (
            f"{_PTRACE_SCOPE} is {scope}, so triode cannot read the paths that a command writes. "
            + way
        )
    elif name == "bubblewrap":
        yield from _bubblewrap_fixes(failure)
    elif "Landlock is missing" in failure:
        yield "For Landlock, use Linux 5.19 or later, with `landlock` in its `lsm=` boot option."


def _bubblewrap_fixes(failure: str) -> Iterator[str]:
    if "not on PATH" in failure:
        yield "Install bubblewrap, such as with `sudo apt install bubblewrap`."
    if _sysctl(_APPARMOR) == "1":
        profile = "bwrap-userns-restrict"
        yield (
            "AppArmor keeps bubblewrap from using user namespaces. Run `sudo apt install "
            f"apparmor-profiles && sudo cp /usr/share/apparmor/extra-profiles/{profile} "
            f"/etc/apparmor.d/ && sudo apparmor_parser -r /etc/apparmor.d/{profile}`."
        )
    elif _sysctl(_MAX_NAMESPACES) == "0":
        yield f"To allow user namespaces, run `sudo sysctl {_MAX_NAMESPACES}=15000`."
    elif _sysctl(_MAY_CLONE) == "0":
        yield f"To allow user namespaces, run `sudo sysctl {_MAY_CLONE}=1`."
    elif "Unknown option" in failure:
        yield "Install bubblewrap 0.5 or later."


def _sysctl(name: str) -> str:
    return _read(f"/proc/sys/{name.replace('.', '/')}")


def _read(path: str) -> str:
    with suppress(OSError), open(path, "rb", buffering=0) as file:
        return os.fsdecode(file.readall()).strip()
    return ""
