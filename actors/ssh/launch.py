"""Starts an executor over the user's own ssh, and says what to do if that fails."""

import shlex
import subprocess
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Any

import trio

from triode.actors.ssh.link import Link
from triode.actors.ssh.messages import GREETING
from triode.actors.system.programs import find_programs, outside_environment
from triode.actors.system.spawn import DETACHED
from triode.pipeline.config.schema import Environment
from triode.pipeline.config.settings import Settings
from triode.pipeline.errors import TriodeError, ungrouped
from triode.pipeline.models.built_in import BUILT_IN
from triode.pipeline.sandbox.environment import key_variables
from triode.version import __version__

# A question from ssh would be drawn over the interface, and a daemon has no terminal for it.
_OPTIONS = ("-T", "-o", "BatchMode=yes", "-o", "RemoteCommand=none")
_KEPT_ERROR_BYTES, _MAX_GREETING_BYTES = 2000, 2**16
_EXIT_SECONDS = 3
_USAGE_ERROR, _NOT_FOUND, _SSH_FAILED = 2, (126, 127), 255


class Ssh:
    """A running ssh, whose other end is an executor."""

    link: Link

    def __init__(self, process: trio.Process) -> None:
        self._process = process
        self._errors = b""
        self._errors_ended = trio.Event()

    async def stop(self) -> str:
        """Lets the executor end its commands and exit. Returns the last that ssh or it said."""
        assert self._process.stdin
        with trio.move_on_after(_EXIT_SECONDS, shield=True):
            await self._process.stdin.aclose()
            await self._process.wait()
            # A connection that ssh keeps for later may hold the pipe open.
            with trio.move_on_after(0.2):
                await self._errors_ended.wait()
        self._process.kill()
        with trio.CancelScope(shield=True):
            await self._process.wait()
        return self._errors.decode(errors="replace").strip()

    async def collect_errors(self) -> None:
        assert self._process.stderr
        async with self._process.stderr as stream:
            async for data in stream:
                self._errors = (self._errors + data)[-_KEPT_ERROR_BYTES:]
        self._errors_ended.set()


@asynccontextmanager
async def open_ssh(
    environment: Environment, settings: Settings, thread_id: str
) -> AsyncIterator[Ssh]:
    """If triode is killed, ssh reads the end of its input, and so does the executor."""
    if not (program := next(find_programs(settings, "ssh"))):
        raise TriodeError("This environment needs ssh, which is not on PATH. Install OpenSSH.")
    assert environment.ssh
    pipes: dict[str, Any] = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    process = await trio.lowlevel.open_process(
        [program, *_OPTIONS, "--", environment.ssh, _remote_command(environment, thread_id)],
        env=_without_keys(settings),
        **DETACHED,  # Ctrl-C is for triode, which still needs the connection then.
        **pipes,
    )
    assert process.stdin and process.stdout
    ssh = Ssh(process)
    with ungrouped():
        async with process.stdout, trio.open_nursery() as nursery:
            nursery.start_soon(ssh.collect_errors)
            try:
                version = None
                with trio.move_on_after(environment.timeout_sec) as patience:
                    version = await _version_in(process.stdout)
                if version != __version__:
                    said = await ssh.stop()
                    status = None if patience.cancelled_caught else process.returncode
                    raise TriodeError(_why_not(environment, version, status, said))
                ssh.link = Link(process.stdout, process.stdin, environment.timeout_sec)
                yield ssh
            finally:
                await ssh.stop()
                nursery.cancel_scope.cancel()


def _remote_command(environment: Environment, thread_id: str) -> str:
    """ssh's PATH often lacks the folder that pipx and uv use, and the shell could be any."""
    options = shlex.join(["--thread", thread_id, "--timeout", str(environment.timeout_sec)])
    start = f"{environment.command} executor {options}"
    return shlex.join(["sh", "-c", f'PATH="$PATH:$HOME/.local/bin"; exec {start}'])


def _without_keys(settings: Settings) -> dict[str, str]:
    """A `SendEnv` in the user's ssh config could pass them on."""
    keys = {name for each in BUILT_IN.values() for name in each.key_variables}
    keys |= {*key_variables(settings.config), settings.caller.server_token_variable or ""}
    variables = outside_environment(settings).items()
    return {k: v for k, v in variables if k not in keys and not k.startswith("TRIODE_")}


async def _version_in(output: trio.abc.ReceiveStream) -> str | None:
    """The executor says nothing more until it is asked, or until its first heartbeat."""
    received = b""
    with suppress(trio.BrokenResourceError):
        while len(received) < _MAX_GREETING_BYTES and (data := await output.receive_some()):
            received += data
            version, ended, _ = received.partition(GREETING)[2].partition(b"\n")
            if ended:
                return version[:40].decode(errors="replace")
    return None


def _why_not(environment: Environment, version: str | None, status: int | None, said: str) -> str:
    host = environment.ssh
    install = (
        f"From the source of triode {__version__}, run `git archive HEAD | ssh "
        f"{shlex.quote(host or '')} 'cd $(mktemp -d) && tar -x && pipx install --force .'`, or "
        "give its path there as the environment's `command`."
    )
    if version:
        return f"{host} has triode {version}, and needs {__version__}. {install}"
    if status in _NOT_FOUND:
        return f"{host} has no program {environment.command}. {install}"
    if status == _USAGE_ERROR:
        return f"{host} has another version of triode, and needs {__version__}. {install}"
    if status is None:
        return f"{host} did not answer in {environment.timeout_sec:g} seconds. {said}".strip()
    if status == _SSH_FAILED:
        return (
            f"ssh could not connect to {host}: {said}\n`ssh {host} true` must work with no "
            "question, so accept the host's key first, and use an agent or a key with no password."
        )
    return f"triode did not start on {host} (exit code {status}). {said}".strip()
