"""The type checker finds names that Windows lacks, also in code that no test runs there."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
NEVER_RUN_ON_WINDOWS = (
    "actors/supervisor/",
    *(f"actors/system/{name}.py" for name in ("fork_server", "handover")),
    *(f"actors/sandbox/{name}.py" for name in ("bubblewrap", "landlock", "seatbelt", "watching")),
    *(f"actors/sandbox/{name}.py" for name in ("files", "images", "supervisor")),
)
# Windows takes another path before each of these, or has a name that its stubs lack.
KNOWN = {
    "actors/batch/processes.py": {"sched_getaffinity"},
    "actors/config/rules.py": {"SIGKILL", "SIGXCPU"},
    "actors/config/run_starlark.py": {"setrlimit"},
    "actors/sandbox/caches.py": {"O_NONBLOCK"},
    "actors/sandbox/process.py": {"openpty", "resize", "set_blocking", "termios"},
    "actors/sandbox/sandbox.py": {"OutputPipe", "pwrite"},
    "actors/server/listeners.py": {"AF_UNIX", "send_fds"},
    "actors/server/remote.py": {"server_pid"},
    "actors/windows/processes.py": {"Handle"},
    "ui/api/loops.py": {"register_at_fork"},
    "ui/terminal/device/early.py": {"termios", "tty"},
    "ui/terminal/device/screen.py": {"termios", "tty"},
}
MISSING = re.compile(r'triode/(\S+):\d+: .*(?:attribute|Name) "(\w+)".*\[(?:attr|name)-defined\]')


@pytest.mark.timeout(900)
def test_code_that_windows_may_run_uses_no_name_that_it_lacks():
    command = [sys.executable, "-m", "mypy", "--platform=win32", "--cache-dir=.mypy_cache/windows"]
    checked = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    found = {}
    for file, name in MISSING.findall(checked.stdout):
        if not file.startswith(NEVER_RUN_ON_WINDOWS):
            found.setdefault(file, set()).add(name)
    assert found == KNOWN, checked.stderr
