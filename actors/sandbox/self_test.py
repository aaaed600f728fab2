"""Tests a back end on this machine, before any command relies on it.

The probe (actors/supervisor/probe.py) takes the route that commands take: the same back end,
permissions, supervisor and listener. Its workspace, home and servers are throwaway ones.
"""

import errno
import os
import socket
import sys
from contextlib import ExitStack, closing, suppress
from pathlib import Path

import trio

from triode.actors.sandbox.backend import STARTS, Backend, Check, OpenBackend
from triode.actors.sandbox.caches import Caches
from triode.actors.sandbox.folder import SessionFolder
from triode.actors.sandbox.permissions import permissions_for
from triode.actors.sandbox.pool import IdleSupervisors, SupervisorPool
from triode.actors.sandbox.supervisor import Invocation, NotStarted, Supervisor, SupervisorHost
from triode.actors.supervisor import probe
from triode.actors.system.installation import loader_of
from triode.actors.system.programs import default_shell
from triode.actors.system.spawn import Pipe, child_pipe
from triode.pipeline.config.schema import Config, SandboxConfig
from triode.pipeline.config.settings import Caller, Settings
from triode.pipeline.errors import TriodeError
from triode.pipeline.policy.permissions import Permissions

_PROBE_SECONDS, _KILL_SECONDS = 60, 10


async def run_self_test(
    host: SupervisorHost, open_backend: OpenBackend, users: Settings
) -> list[Check]:
    """Raises if there is no temp folder or descriptor, which is no fault of the back end."""
    folder = SessionFolder.new(users.caller.env)
    try:
        folder.create()
        try:
            caller = _make_files(folder)
            config = Config(sandbox_mode="workspace-write", sandbox=SandboxConfig(max_cache_mb=0))
            settings = Settings(caller=caller, config=config)
            permissions = permissions_for(settings, folder.temp, ())
            with closing(await open_backend(folder, Caches(folder, settings))) as backend:
                return await _run_probe(host, backend, permissions, _empty_script(users))
        except (TriodeError, OSError) as error:
            reason = error.__context__ if isinstance(error.__context__, NotStarted) else error
            if os.strerror(errno.EMFILE) in str(reason):  # A weaker back end must not be chosen.
                raise
            return [Check(STARTS, True, str(reason).rstrip("."))]
    finally:
        await folder.remove()


def _make_files(folder: SessionFolder) -> Caller:
    workspace = folder.path / "workspace"
    for name in probe.FILES:
        path = Path(os.path.normpath(workspace / name))
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
    (folder.path / "home/.cache").mkdir()  # So that its overlay is tried too.
    return Caller(cwd=workspace, env={"HOME": str(folder.path / "home")})


async def _run_probe(
    host: SupervisorHost, backend: Backend, permissions: Permissions, script: list[str]
) -> list[Check]:
    pool = SupervisorPool(host, IdleSupervisors())
    pool.backend = backend
    with ExitStack() as ours:
        backend.proxy_socket.listen()
        proxy_port, name = backend.proxy_socket.getsockname()[1], f"triode-{os.urandom(8).hex()}"
        host_port = _start_servers(
            ours, permissions.workspace / probe.HOST_SOCKET, name, proxy_port
        )
        code = loader_of("triode.actors.supervisor")
        arguments = host_port, proxy_port, name, script
        code += f"from {probe.__name__} import main; main{arguments!a}"
        with ExitStack() as theirs:
            stdin, to_stdin = os.pipe()
            theirs.callback(os.close, stdin)
            ours.callback(os.close, to_stdin)
            output, stdout = child_pipe(child_writes=True)
            theirs.callback(os.close, stdout)
            ours.enter_context(closing(output))
            invocation = Invocation(
                argv=[_python(), "-ISB", "-c", code],
                # This process's own variables, since its Python may need some of them to start.
                env={**os.environ, "TMPDIR": str(permissions.temp)},
                cwd=permissions.workspace,
                fds={0: stdin, 1: stdout, 2: stdout},
            )
            supervisor = ours.enter_context(closing(await pool.start(invocation, permissions)))
        return await _read_checks(supervisor, output)


def _empty_script(settings: Settings) -> list[str]:
    """A command that starts the user's shell. Only on Windows can a sandbox keep one from that."""
    if sys.platform != "win32":
        return []
    from triode.pipeline.sandbox.windows_shells import shell_command

    return shell_command(default_shell(settings), "")[0]


def _python() -> str:
    """On Windows, that of a virtual environment only starts another."""
    is_launcher = sys.platform == "win32" and sys.prefix != sys.base_prefix
    return f"{sys.base_prefix}/python.exe" if is_launcher else os.path.realpath(sys.executable)


def _start_servers(stack: ExitStack, path: Path, abstract_name: str, proxy_port: int) -> int:
    """Starts the servers that the probe must not reach, and returns the TCP one's port."""
    if sys.platform == "win32":  # Nothing is promised about the network there.
        return 0
    addresses = [str(path)]
    if sys.platform == "linux":  # The whole path may be too long for a socket's address.
        stack.callback(os.close, folder := os.open(path.parent, os.O_PATH))
        addresses = [f"/proc/self/fd/{folder}/{path.name}", f"\0{abstract_name}"]
    for address in addresses:
        stack.enter_context(socket.create_server(address, family=socket.AF_UNIX))
    port = proxy_port
    while port == proxy_port:  # In a network of its own, the proxy can have the same number.
        port = 0
        with suppress(OSError):  # A host with no loopback has no such server to reach.
            port = stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1]
    return port


async def _read_checks(supervisor: Supervisor, output: Pipe) -> list[Check]:
    printed = b""
    with trio.move_on_after(_PROBE_SECONDS):
        await supervisor.wait_for_exit()
    await supervisor.kill(0.05, _KILL_SECONDS)
    with trio.move_on_after(_KILL_SECONDS) as reading:
        async for data in output:
            printed += data
    lines = printed.decode(errors="replace").splitlines()
    rows = [fields for line in lines if len(fields := line.split("\t")) == 3]
    if supervisor.status or not rows:
        said = "".join((supervisor.errors or lines)[-1:])
        raise TriodeError(f"its test ended with status {supervisor.status}. {said}".strip())
    checks = [Check(promise, kind == "required", failure) for kind, promise, failure in rows]
    survivor = "one was left running" * reading.cancelled_caught
    checks.append(Check("A command's processes end with it", True, survivor))
    return sorted(checks, key=lambda check: not check.required)
