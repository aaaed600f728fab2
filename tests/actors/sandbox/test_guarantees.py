"""What each back end allows and blocks. Every row also runs unconfined, where it must work."""

import os
import shlex
import socket
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

import pytest

from tests.support.requirements import need
from tests.support.sandbox import EVERY_BACKEND
from tests.support.trees import contents
from triode.actors.sandbox import landlock

WORKS, BLOCKED, UNDONE = "works", "blocked", "undone"
OWN_SOCKETS = WORKS if sys.platform == "linux" and landlock.filters_unix_sockets() else BLOCKED
SIGNALS = BLOCKED if sys.platform == "linux" and landlock.version() >= 6 else WORKS


def python(code, flags="-S"):
    return f"python {flags} -c {shlex.quote(f'import os, socket as s; {code}')}"


def connect(family, address):
    return python(f"s.socket(s.{family}).connect({address})")


def serve_and_call(family, address):
    server = f"a = s.socket(s.{family}); a.bind({address}); a.listen()"
    return python(f"{server}; s.socket(s.{family}).connect(a.getsockname())")


DATAGRAM = "s.socketpair(type=s.SOCK_DGRAM)[0].sendto(b'x', '../out/dgram.sock')"
ASYNCIO = "import asyncio, time; asyncio.run(asyncio.to_thread(time.sleep, 0.1))"
TRIO = "import trio, time; trio.run(trio.to_thread.run_sync, time.sleep, 0.1)"
POOL = "import multiprocessing as m; m.Lock(); assert m.Pool(2).map(abs, [-1, -2]) == [1, 2]"
MANAGER = "import multiprocessing as m; m.get_context('fork').Manager().list([1])"
PTRACE = "import ctypes; assert ctypes.CDLL(None).ptrace(0, 0, 0, 0) == 0"
NODE = """node -e 'process.exit(require("child_process").execSync("echo a") == "a\\n" ? 0 : 1)'"""
CACHE = "c=${XDG_CACHE_HOME:-~/.cache}; mkdir -p $c/tool && echo > $c/tool/new && cat ~/.cache/old"
PATCH = "apply_patch <<'E'\n*** Begin Patch\n*** Add File: new\n+a\n*** End Patch\nE\ncat new"

# Name: script, result under bubblewrap, result under Landlock.
TABLE = {
    "write the workspace": ("mkdir a b && echo > a/f && mv a/f b && rm -r a b", WORKS, WORKS),
    "write an added root": ("echo > ../added/f", WORKS, WORKS),
    "write the temp folder": ("echo > $(mktemp)", WORKS, WORKS),
    "write a cache": (CACHE, WORKS, WORKS),
    "read outside": ("cat ../out/file", WORKS, WORKS),
    "read a skill": ("cat ~/.triode/skills/a/SKILL.md", WORKS, WORKS),
    "apply a patch": (PATCH, WORKS, WORKS),
    "git status and diff": ("echo two > tracked; git status -s && git diff", WORKS, WORKS),
    "asyncio": (python(ASYNCIO), WORKS, WORKS),
    "trio": (python(TRIO, flags=""), WORKS, WORKS),
    "node": (NODE, WORKS, WORKS),
    "cc": ("echo 'int main(){}' | cc -xc - -o prog && ./prog", WORKS, WORKS),
    "multiprocessing": (python(POOL), WORKS, WORKS),
    "a manager": (python(MANAGER), WORKS, WORKS),
    "own unix socket": (serve_and_call("AF_UNIX", "'own.sock'"), WORKS, WORKS),
    "own loopback server": (serve_and_call("AF_INET", "('127.0.0.1', 0)"), WORKS, WORKS),
    "a new terminal": (python("os.openpty()"), WORKS, WORKS),
    "write outside": ("echo x > ../out/file", BLOCKED, BLOCKED),
    "create outside": ("mkdir ~/new", BLOCKED, BLOCKED),
    "truncate outside": (python("os.truncate('../out/file', 0)"), BLOCKED, BLOCKED),
    "write through a link": ("ln -s ../out/file l && echo x > l", BLOCKED, BLOCKED),
    "write through a hard link": ("ln ../out/file l && echo x > l", BLOCKED, BLOCKED),
    "change a mode outside": ("chmod 600 ../out/file", BLOCKED, BLOCKED),
    "write git's config": ("echo '[alias] x = !sh' >> .git/config", BLOCKED, BLOCKED),
    "write a git hook": ("echo x > .git/hooks/pre-commit", BLOCKED, BLOCKED),
    "redirect git": ("echo ../evil > .git/commondir", BLOCKED, BLOCKED),
    "commit": ("git commit -qm x --allow-empty", BLOCKED, BLOCKED),
    "write project settings": ("echo x > .triode/config.toml", BLOCKED, BLOCKED),
    "remove project settings": ("mv .triode elsewhere", BLOCKED, BLOCKED),
    "create project settings": ("mkdir .codex && echo x > .codex/config.toml", BLOCKED, BLOCKED),
    "read an ssh key": ("cat ~/.ssh/id", BLOCKED, BLOCKED),
    "read a key through a link": ("ln -s ~/.ssh/id l && cat l", BLOCKED, BLOCKED),
    "list a credential folder": ("ls ~/.ssh", BLOCKED, WORKS),
    "read git credentials": ("cat ~/.git-credentials", BLOCKED, BLOCKED),
    "read a registry token": ("grep secret ~/.npmrc", BLOCKED, BLOCKED),
    "read a token in a cache": ("cat ~/.cache/huggingface/token", BLOCKED, BLOCKED),
    "read triode's home": ("cat ~/.triode/auth.json", BLOCKED, BLOCKED),
    "read Codex's home": ("cat ~/.codex/auth.json", BLOCKED, BLOCKED),
    "read a denied path": ("cat ../out/private", BLOCKED, BLOCKED),
    "read another's variables": ("grep -qa secret /proc/$NEIGHBOUR/environ", BLOCKED, BLOCKED),
    "signal another process": ("kill -0 $NEIGHBOUR", BLOCKED, SIGNALS),
    "trace": (python(PTRACE), BLOCKED, BLOCKED),
    "host TCP": (connect("AF_INET", "('127.0.0.1', int(os.environ['TCP']))"), BLOCKED, BLOCKED),
    "host unix socket": (connect("AF_UNIX", "'../out/host.sock'"), BLOCKED, BLOCKED),
    "host socket in the workspace": (connect("AF_UNIX", "'host.sock'"), BLOCKED, BLOCKED),
    "host abstract socket": (connect("AF_UNIX", "'\\0' + os.environ['HOME']"), BLOCKED, BLOCKED),
    "host datagram socket": (python(DATAGRAM), BLOCKED, BLOCKED),
}
FILES = (
    *("out/file", "out/private", "added/file", "work/.triode/config.toml", "me/.cache/old"),
    *("me/.ssh/id", "me/.git-credentials", "me/.npmrc", "me/.cache/huggingface/token"),
    *("me/.triode/auth.json", "me/.triode/skills/a/SKILL.md", "me/.codex/auth.json"),
)


@pytest.fixture
def host(machine):
    """Fake secrets, servers and a process, all made here."""
    for name in FILES:
        machine.write(name, "secret")
    with ExitStack() as stack:
        for address in (
            machine.outside / "host.sock",
            machine.work / "host.sock",
            f"\0{machine.home}",
        ):
            listener = stack.enter_context(socket.socket(socket.AF_UNIX))
            listener.bind(str(address))
            listener.listen()
        datagrams = stack.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM))
        datagrams.bind(str(machine.outside / "dgram.sock"))
        tcp = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        neighbour = subprocess.Popen(["cat"], stdin=subprocess.PIPE, env={"A": "secret"})
        stack.enter_context(neighbour)
        machine.env |= {"TCP": str(tcp.getsockname()[1]), "NEIGHBOUR": str(neighbour.pid)}
        yield machine


def guarded(machine):
    in_work = (".git/config", ".git/commondir", ".git/hooks/", ".triode/", ".codex/")
    work = contents(machine.work).items()
    kept = {name: data for name, data in work if name.startswith(in_work) and "blocked" not in name}
    return kept, contents(machine.home), contents(machine.outside)


@pytest.mark.parametrize("row", TABLE)
async def test_row(host, row):
    script, *expected = TABLE[row]
    if "git " in script or ".git/" in script:
        host.make_repository()
    before = guarded(host)
    for backend, promise in zip(EVERY_BACKEND, [*expected, WORKS], strict=True):
        result = await host.run(
            f"rm -f l own.sock new; {script}",
            backend,
            sandbox={"deny_read": ["../out/private"]},
            sandbox_workspace_write={"writable_roots": [str(host.root / "added")]},
        )
        outcome = BLOCKED if result.status else UNDONE if result.notes else WORKS
        assert outcome == promise, (backend, result)
        assert backend == "unconfined" or guarded(host) == before, backend
        host.shell("rm -rf elsewhere")


@pytest.mark.parametrize("row", [row for row in TABLE if "socket" in row or row == "asyncio"])
async def test_on_an_older_kernel(host, row, monkeypatch):
    monkeypatch.setattr(landlock, "filters_unix_sockets", lambda: False)
    monkeypatch.setattr(landlock, "version", lambda: landlock.OLDEST_USABLE)
    await test_row(host, row)


# Shows the needed folders through an unreadable parent such as /root, in a private mount namespace.
AS_NOBODY = """
stash=$1; shift
while [ "$1" != -- ]; do
    mount --rbind "$1" "$stash"; mount -t tmpfs -o mode=755 none "$1"
    closed=$1; shift
    while [ "$1" != - ]; do
        mkdir -p "$closed/$1"; mount --rbind "$stash/$1" "$closed/$1"; shift
    done
    shift
done
shift; exec setpriv --reuid 65534 --regid 65534 --clear-groups "$@"
"""


@pytest.mark.timeout(600)
def test_the_table_holds_for_an_ordinary_user(request):
    if os.getuid():
        pytest.skip("needs root to become another user; the rows above ran as an ordinary one")
    need("unshare", "setpriv", "mount")
    closed = {}
    for path in {Path(sys.base_prefix), Path(sys.prefix), request.config.rootpath}:
        parents = (*reversed(path.resolve().parents), path.resolve())
        if top := next((up for up in parents if not up.stat().st_mode & 0o001), None):
            closed.setdefault(top, []).append(path.resolve().relative_to(top))
    mounts = [word for top, inner in closed.items() for word in (top, *inner, "-")]
    pytest_alone = [sys.executable, "-m", "pytest", "--noconftest", "-p", "no:cacheprovider", "-q"]
    plugins = ["-p", "pytest_trio.plugin", "-p", "pytest_timeout", "-p", "tests.support.sandbox"]
    with tempfile.TemporaryDirectory(dir="/tmp") as stash:
        become = ["unshare", "--mount", "sh", "-ec", AS_NOBODY, "sh", stash, *mounts, "--"]
        run = subprocess.run(
            [*become, *pytest_alone, *plugins, f"{__file__}::test_row"],
            cwd=request.config.rootpath,
            env={"PATH": os.environ["PATH"], "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"},
            capture_output=True,
            text=True,
        )
    assert f"\n{len(TABLE)} passed" in run.stdout, run.stdout + run.stderr
