"""`triode daemon`: one app server in the background, which the other commands then use."""

import os
import signal
import subprocess
import sys
from typing import NamedTuple

import click
import trio

from triode.actors.server.remote import daemon_pid, open_daemon
from triode.actors.system.files import open_private, private_folder
from triode.actors.system.interpreter import python_command
from triode.actors.system.spawn import DETACHED
from triode.pipeline.config.settings import Caller
from triode.pipeline.errors import TriodeError
from triode.pipeline.protocol.address import daemon_socket
from triode.pipeline.protocol.handshake import (
    ClientInfo,
    Initialize,
    ServerStatus,
    ServerStatusRead,
    ServerStop,
)
from triode.ui.cli.caller import current_caller
from triode.version import __version__

_INITIALIZE = Initialize(ClientInfo("triode-daemon", __version__))
_NOT_RUNNING = "The daemon is not running."
# On Windows a virus scanner looks at each module that the daemon loads.
_TIMEOUT_SECONDS = 120 if sys.platform == "win32" else 30


@click.group()
def command() -> None:
    """Keep turns going after their terminal has closed."""


@command.command()
def start() -> None:
    """Start the daemon, or replace an outdated idle one."""
    click.echo(_describe(trio.run(start_daemon, current_caller())))


@command.command()
def stop() -> None:
    """Stop the daemon. Running turns are interrupted and recorded."""
    interrupted = trio.run(_stop, current_caller())
    for thread in interrupted or ():
        click.echo(f"Interrupted {thread}")
    click.echo(_NOT_RUNNING if interrupted is None else "The daemon has stopped.")


@command.command()
def status() -> None:
    """Say what the daemon is doing. Exits with 1 if it is not running."""
    running = trio.run(_status, current_caller())
    click.echo(_describe(running) if running else _NOT_RUNNING)
    sys.exit(0 if running else 1)


class _Running(NamedTuple):
    status: ServerStatus
    difference: str | None  # How it differs from the installed code, if it does.


async def _status(caller: Caller) -> _Running | None:
    async with open_daemon(caller.home, _INITIALIZE) as (client, difference):
        return _Running(await client.call(ServerStatusRead()), difference) if client else None


async def _stop(caller: Caller) -> tuple[str, ...] | None:
    """Returns the threads that are known to have been at work, or None if there is no daemon."""
    busy: tuple[str, ...] | None = ()
    try:
        async with open_daemon(caller.home, _INITIALIZE) as (client, _):
            busy = (await client.call(ServerStatusRead())).busy_threads if client else None
            if client:
                await client.call(ServerStop())
    except* TriodeError:  # The daemon may be out of descriptors; a signal needs none.
        if (pid := await daemon_pid(caller.home)) is None:
            raise
        os.kill(pid, signal.SIGTERM)
        if sys.platform == "win32":  # That leaves it no time to clear up.
            daemon_socket(caller.home).unlink(missing_ok=True)
    with trio.move_on_after(_TIMEOUT_SECONDS):
        # The daemon removes its socket as its very last step.
        while busy is not None and daemon_socket(caller.home).exists():  # noqa: ASYNC110
            await trio.sleep(0.01)
        return busy
    raise TriodeError(f"The daemon (pid {await daemon_pid(caller.home)}) is still stopping.")


async def start_daemon(caller: Caller) -> _Running:
    if running := await _status(caller):
        if running.difference is None:
            return running
        if running.status.busy_threads or running.status.clients:
            raise TriodeError(
                f"{running.difference}, and is in use. Wait, or `triode daemon stop`."
            )
        await _stop(caller)
    log = private_folder(caller.home / "log") / "daemon.log"
    with open_private(log, "ab") as output:
        output.truncate(0)
        daemon = _spawn(caller, output.fileno())
    with trio.move_on_after(_TIMEOUT_SECONDS):
        while True:
            exited = daemon.poll() is not None  # Perhaps because another start was quicker.
            if running := await _status(caller):
                # On Windows, a virtual environment's Python is the parent of the real one.
                if running.status.pid != daemon.pid and sys.platform != "win32":
                    daemon.kill()  # Or it could come up after the quicker one was stopped.
                return running
            if exited:
                break
            await trio.sleep(0.02)
    daemon.kill()
    raise TriodeError(f"The daemon did not start. {log.read_text(errors='replace').strip()}")


def _spawn(caller: Caller, output: int) -> subprocess.Popen[bytes]:
    return subprocess.Popen(
        python_command("triode", "app-server", "--listen", "unix://"),
        cwd=caller.home.anchor,  # It must not hold on to a folder that the user wants to unmount.
        env=caller.env | {"TRIODE_HOME": str(caller.home)},
        stdin=subprocess.DEVNULL,
        stdout=output,
        stderr=output,
        **DETACHED,
    )


def _describe(running: _Running) -> str:
    status, difference = running
    lines = [
        f"The daemon is running: triode {status.version}, pid {status.pid}.",
        f"Clients: {status.clients}. Loaded threads: {status.threads}.",
        *(f"At work: triode resume {thread}" for thread in status.busy_threads),
    ]
    if difference:
        lines.append(f"{difference}, so commands do not use it; `triode daemon start` replaces it.")
    return "\n".join(lines)
