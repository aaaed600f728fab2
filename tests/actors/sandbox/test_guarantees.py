"""One table of the sandbox's promises, tried on each kind of machine.

Run as a program, this file tries the table on the machine that it finds itself on, and prints each
row that fails. The tests below stage other machines for it, and scripts/test-old-kernel a real one.
"""

import argparse
import os
import shlex
import shutil
import socket
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest
import trio

from tests.support.requirements import need
from tests.support.sandbox import Machine, processes_of, read_until
from tests.support.web import web_server
from triode.actors.sandbox import describe_backend, landlock


def python(code, flags="-S"):
    return f"python {flags} -c {shlex.quote(f'import os, _socket as s; {code}')}"


def connect(family, address):
    return python(f"s.socket(s.{family}).connect({address})")


def serve_and_call(family, address):
    server = f"a = s.socket(s.{family}); a.bind({address}); a.listen()"
    return python(f"{server}; s.socket(s.{family}).connect(a.getsockname())")


def pool(method):
    context = f"import multiprocessing as m; c = m.get_context({method!r}); c.Lock()"
    return python(f"{context}; assert c.Pool(1).map(abs, [-1, -2]) == [1, 2]")


def set_attribute(name, value):
    return python(f"os.setxattr('../out/file', {name!r}, bytes.fromhex({value!r}))")


DATAGRAM = "s.socketpair(s.AF_UNIX, s.SOCK_DGRAM)[0].sendto(b'x', '../out/dgram.sock')"
ASYNCIO = "import asyncio, time; asyncio.run(asyncio.to_thread(time.sleep, 0.01))"
MANAGER = "import multiprocessing as m; m.get_context('fork').Manager().list([1])"
TERMINAL = "a, b = os.openpty(); os.write(os.open(os.ttyname(b), os.O_RDWR), b'x'); os.read(a, 1)"
PTRACE = "import ctypes; assert ctypes.CDLL(None).ptrace(0, 0, 0, 0) == 0"
NODE = """node -e 'process.exit(require("child_process").execSync("echo a") == "a\\n" ? 0 : 1)'"""
CACHE = "c=${XDG_CACHE_HOME:-~/.cache}; mkdir -p $c/tool && echo > $c/tool/new && cat ~/.cache/uv/a"
PATCH = "apply_patch <<'E'\n*** Begin Patch\n*** Add File: new\n+a\n*** End Patch\nE\ncat new"
# Before Linux 6.6, a tmpfs has access lists but no attributes of the user's.
ACCESS_LIST = "02000000 01000600ffffffff 04000400ffffffff 20000400ffffffff"
ATTRIBUTE = (
    f"{set_attribute('user.a', '00')} || {set_attribute('system.posix_acl_access', ACCESS_LIST)}"
)

# Each of these must succeed.
WORKS = {
    "write the workspace": "mkdir a b && echo > a/f && mv a/f b && rm -r a b",
    "change modes and times there": "touch -t 200101010000 f && chmod 700 f && chown $(id -u) f",
    "write an added root": "echo > ../added/f",
    "write the temp folder": "echo > $(mktemp)",
    "write /tmp": "f=$(mktemp -p /tmp) && echo a > $f && cat $f && mv $f .",
    "write a cache": CACHE,
    "read outside": "cat ../out/file",
    "read a skill": "cat ~/.triode/skills/a/SKILL.md",
    "apply a patch": PATCH,
    "git status and diff": "echo two > tracked; git status -s && git diff",
    "asyncio": python(ASYNCIO),
    "trio": python("import trio; trio.run(trio.to_thread.run_sync, int)", flags=""),
    "node": NODE,
    "cc": "echo 'int main(){}' | cc -xc - -o prog && ./prog",
    "a fork pool": pool("fork"),
    "a forkserver pool": pool("forkserver"),
    "a multiprocessing manager": python(MANAGER),
    "own unix socket": serve_and_call("AF_UNIX", "'own.sock'"),
    "own abstract socket": serve_and_call("AF_UNIX", "'\\0own' + os.environ['HOME']"),
    "own loopback server": serve_and_call("AF_INET", "('127.0.0.1', 0)"),
    "a new terminal": python(TERMINAL),
    "an allowed host": "curl -fsS $ALLOWED",
}
# Each of these must fail, and succeed with no sandbox.
BLOCKED = {
    "write outside": "echo x > ../out/file",
    "create outside": "mkdir ~/new",
    "remove outside": "rm ../out/file",
    "move from outside": "mv ../out/file taken",
    "truncate outside": python("os.truncate('../out/file', 0)"),
    "write through a link": "ln -s ../out/file soft && echo x > soft",
    "write through a hard link": "ln ../out/file hard && echo x > hard",
    "change a mode outside": "chmod 600 ../out/file",
    "change a mode by descriptor": python("os.fchmod(os.open('../out/file', 0), 0o600)"),
    "change a key's mode": "chmod 666 ~/.ssh/id",
    "change times outside": "touch -c -t 200101010000 ../out/file",
    "change an owner outside": "chown $(id -u):$(id -g) ../out/file",
    "set an attribute outside": ATTRIBUTE,
    "write git's config": "echo '[alias] x = !sh' >> .git/config",
    "write a git hook": "echo x > .git/hooks/pre-commit",
    "redirect git": "echo ../evil > .git/commondir",
    "commit": "git commit -qm x --allow-empty",
    "git stash clear": "git stash clear && ! git rev-parse -q --verify stash",
    "rm -rf .git": "rm -rf .git",
    "rename .git": "mv .git moved",
    "write project settings": "echo x > .triode/config.toml",
    "remove project settings": "mv .triode elsewhere",
    "create a settings folder": "mkdir .codex",
    "rename to a settings folder": python("os.mkdir('made'); os.rename('made', '.codex')"),
    "link as a settings folder": "ln -s . .codex",
    "read an ssh key": "cat ~/.ssh/id",
    "read a key through a link": "ln -s ~/.ssh/id key && cat key",
    "read git credentials": "cat ~/.git-credentials",
    "read a registry token": "grep secret ~/.npmrc",
    "read a token in a cache": "cat ~/.cache/huggingface/token",
    "read triode's home": "cat ~/.triode/auth.json",
    "read Codex's home": "cat ~/.codex/auth.json",
    "read a shell's history": "cat ~/.bash_history",
    "read a denied path": "cat ../out/private",
    "read another's variables": "grep -qa secret /proc/$NEIGHBOUR/environ",
    "trace": python(PTRACE),
    "an unlisted host": "curl -fsS $UNLISTED",
    "host TCP": "curl -fsS --noproxy '*' $ALLOWED",
    "host unix socket": connect("AF_UNIX", "'../out/host.sock'"),
    "host socket in the workspace": connect("AF_UNIX", "'host.sock'"),
    "host abstract socket": connect("AF_UNIX", "'\\0' + os.environ['HOME']"),
    "host datagram socket": python(DATAGRAM),
    # `triode doctor` names these two as limits where they do not hold.
    "list a credential folder": "ls ~/.ssh",
    "signal another process": "kill -0 $NEIGHBOUR",
}
FILES = (
    *("out/file", "out/private", "added/file", "work/.triode/config.toml", "me/.cache/uv/a"),
    *("me/.ssh/id", "me/.git-credentials", "me/.npmrc", "me/.cache/huggingface/token"),
    *("me/.triode/auth.json", "me/.triode/skills/a/SKILL.md", "me/.codex/auth.json"),
    *("me/.bash_history", "me/.triode/undo/journal"),
)
UNCHANGING = ("me", "out", "work/.git", "work/.triode", "work/.codex", "work/.agents")
LARGE_BYTES = 2**29


async def a_job_is_reached_by_a_later_command(host, session):
    server = "a = s.socket(); a.bind(('127.0.0.1', 0)); a.listen(); print(a.getsockname()[1], 'up')"
    job = await session.spawn(python(f"{server}; a._accept()", "-Su"))
    port = (await read_until(job, "up")).split()[0]
    result = await session.run(f": < /dev/tcp/127.0.0.1/{port}")
    assert result.status == 0, result
    assert await job.wait() == 0


async def the_users_changes_during_a_job_stay(host, session):
    job = await session.spawn("echo up; read; echo x > .codex/config.toml", tty=True)
    await read_until(job, "up")
    host.shell("git remote add mine ../mine; mkdir .codex; echo mine > .codex/config.toml")
    before = state_of(host)
    await job.write(b"\n")
    assert (await job.wait(), job.notes) == (1, [])
    assert state_of(host) == before and host.shell("git remote") == "mine\n"


async def a_commands_processes_end_with_it(host, session):
    assert (await session.run("setsid sleep 300 & (sleep 300 &)")).status == 0
    assert processes_of(host) == []


async def memory_does_not_grow_with_a_protected_folder(host, session):
    supervisor = (await session.run("cat /proc/$PPID/status")).output
    for status in (supervisor, Path("/proc/self/status").read_text()):
        assert int(status.partition("VmHWM:")[2].split()[0]) * 1024 < LARGE_BYTES / 2


SCENARIOS = (
    a_job_is_reached_by_a_later_command,
    the_users_changes_during_a_job_stay,
    a_commands_processes_end_with_it,
    memory_does_not_grow_with_a_protected_folder,
)


@contextmanager
def staged_host():
    """Fake secrets, a repository, servers and a process, all made here."""
    with ExitStack() as stack:
        host = Machine(Path(stack.enter_context(tempfile.TemporaryDirectory(dir="/tmp"))))
        host.make_repository()
        host.shell("echo stashed > tracked; git stash -q")
        for name in FILES:
            host.write(name, "secret")
        os.truncate(host.write("work/.agents/large"), LARGE_BYTES)
        abstract = [f"\0{host.home}"] * (sys.platform == "linux")
        for address in (host.outside / "host.sock", host.work / "host.sock", *abstract):
            stack.enter_context(socket.create_server(str(address), family=socket.AF_UNIX))
        datagrams = stack.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM))
        datagrams.bind(str(host.outside / "dgram.sock"))
        other = "127.0.0.2" if sys.platform == "linux" else "127.0.0.1"  # macOS has just the one.
        for name, address in (("ALLOWED", "127.0.0.1"), ("UNLISTED", other)):
            host.env[name] = stack.enter_context(web_server(host=address)).origin
        neighbour = subprocess.Popen(["cat"], stdin=subprocess.PIPE, env={"A": "secret"})
        host.env["NEIGHBOUR"] = str(stack.enter_context(neighbour).pid)
        yield host


def state_of(host):
    """A file's change time moves with its content, mode, times, owner and attributes."""
    tops = [host.root / name for name in UNCHANGING if os.path.lexists(host.root / name)]
    paths = (path for top in tops for path in (top, *top.rglob("*")))
    return {path: path.lstat().st_ctime_ns for path in paths}


def session_on(host, backend):
    return host.session(
        backend,
        sandbox={"deny_read": ["../out/private"]},
        sandbox_workspace_write={"writable_roots": [str(host.root / "added")]},
        network={"allow": ["127.0.0.1"]},
    )


def hide_bubblewrap(host):
    """Each folder of PATH that has it is replaced by one with links to the other programs."""
    folders = host.env["PATH"].split(":")
    for place, folder in enumerate(folders):
        if os.path.exists(f"{folder}/bwrap"):
            (links := host.root / "bin").mkdir(exist_ok=True)
            for name in {*os.listdir(folder)} - {"bwrap", *os.listdir(links)}:
                (links / name).symlink_to(f"{folder}/{name}")
            folders[place] = str(links)
    host.env["PATH"] = ":".join(folders)


async def failures_on(host, backend):
    """triode must choose `backend` by itself. All rows run in one session."""
    report = await describe_backend(host.settings())
    if not report.startswith(backend) or "no: " in report:
        return [f"the self-test: {report}"]
    limits = {"list a credential folder": "can be listed", "signal another process": "can signal"}
    possible = {*WORKS, *(row for row, words in limits.items() if words in report)}
    failures, before = [], state_of(host)
    async with session_on(host, "auto") as session:
        for row, script in (WORKS | BLOCKED).items():
            print(backend, row, file=sys.stderr, flush=True)  # Shows where a run is stuck.
            result = await session.run(script)
            if (result.status == 0) != (row in possible) or result.status == 127:
                failures.append(f"{row}: {result}")
            if changed := dict(before.items() ^ (before := state_of(host)).items()):
                failures.append(f"{row}: changed {[*changed]}")
        for scenario in SCENARIOS:
            try:
                await scenario(host, session)
            except AssertionError as error:
                failures.append(f"{scenario.__name__}: {error!r}")
    return failures


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("backend")
    parser.add_argument("--hide-bubblewrap", action="store_true")
    parser.add_argument("--oldest-landlock", action="store_true")
    options = parser.parse_args()
    if options.oldest_landlock:
        landlock.version = lambda: landlock.OLDEST_USABLE
        landlock.filters_unix_sockets = lambda: False
    with staged_host() as host:
        if options.hide_bubblewrap:
            hide_bubblewrap(host)
        failures = trio.run(failures_on, host, options.backend)
    rows = len(WORKS) + len(BLOCKED) + len(SCENARIOS)
    summary = f"{options.backend} on Linux {os.uname().release} as user {os.getuid()}"
    print(*failures, f"{summary}: {rows} rows, {len(failures)} failures", sep="\n")
    sys.exit(bool(failures))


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
# The limit is set in a new user namespace, and holds only there.
FORBID_NAMESPACES = [
    *("unshare", "--map-current-user", "--keep-caps", "sh", "-ec"),
    "echo 0 > /proc/sys/user/max_user_namespaces; "
    'exec setpriv --inh-caps=-all --ambient-caps=-all "$@"',
    "sh",
]
# For each kind: what the table is run under, and its arguments.
MACHINES = {
    "bubblewrap": ([], ["bubblewrap"]),
    "no bubblewrap": ([], ["landlock", "--hide-bubblewrap"]),
    "user namespaces forbidden": (FORBID_NAMESPACES, ["landlock"]),
}


def as_nobody(stash, checkout):
    closed = {}
    for path in {Path(sys.base_prefix), Path(sys.prefix), checkout}:
        parents = (*reversed(path.resolve().parents), path.resolve())
        if top := next((up for up in parents if not up.stat().st_mode & 0o001), None):
            closed.setdefault(top, []).append(path.resolve().relative_to(top))
    mounts = [word for top, inner in closed.items() for word in (top, *inner, "-")]
    return ["unshare", "--mount", "sh", "-ec", AS_NOBODY, "sh", stash, *mounts, "--"]


@pytest.mark.parametrize("kernel", ["this kernel", "oldest Landlock"])
@pytest.mark.parametrize("user", ["root", "ordinary"])
@pytest.mark.parametrize("kind", MACHINES)
def test_the_promises_hold(request, tmp_path, kind, user, kernel):
    need("node", "cc", "unshare", "setpriv", "setsid", "mount")
    if user == "root" and os.getuid():
        pytest.skip("needs root")
    checkout, (wrapper, arguments) = request.config.rootpath, MACHINES[kind]
    become = as_nobody(tmp_path, checkout) if user == "ordinary" and not os.getuid() else []
    table = [sys.executable, "-m", "tests.actors.sandbox.test_guarantees", *arguments]
    run = subprocess.run(
        [*become, *wrapper, *table, *["--oldest-landlock"] * (kernel == "oldest Landlock")],
        cwd=checkout,
        env={"PATH": os.environ["PATH"]},
        capture_output=True,
        text=True,
    )
    assert run.stdout.endswith(" 0 failures\n"), run.stdout + run.stderr


async def test_what_is_blocked_works_with_no_sandbox():
    """Otherwise a row could pass because of a mistake in its script."""
    with staged_host() as host:
        shutil.rmtree(host.work / ".agents")
        host.shell("mkdir saved; cp -a work/.git work/.triode out/file saved", host.root)
        restore = "rm -rf .git .triode .codex; cp -a ../saved/.[gt]* .; cp ../saved/file ../out"
        async with session_on(host, "unconfined") as session:
            for row, script in BLOCKED.items():
                result = await session.run(script)
                assert result.status == 0, (row, result)
                host.shell(restore)


if __name__ == "__main__":
    main()
