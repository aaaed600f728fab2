"""`triode daemon`: one app server in the background, which the other commands then use."""

import subprocess
import sys

import click
import trio

from triode import __version__
from triode.actors.files import open_private, private_folder
from triode.actors.server.dialling import open_daemon
from triode.pipeline.config.settings import Launch
from triode.pipeline.errors import TriodeError
from triode.pipeline.protocol.address import daemon_socket
from triode.pipeline.protocol.handshake import (
    ClientInfo,
    Initialize,
    ServerStatus,
    ServerStatusRead,
    ServerStop,
)
from triode.ui.cli.launch import current_launch

_HELLO = Initialize(ClientInfo("triode-daemon", __version__))
_NOT_RUNNING = "The daemon is not running."
_PATIENCE = 30


@click.group()
def command() -> None:
    """Keep turns going after their terminal has closed."""


@command.command()
def start() -> None:
    """Start the daemon, or replace an idle one of another version."""
    click.echo(_described(trio.run(_start, current_launch())))


@command.command()
def stop() -> None:
    """Stop the daemon. Running turns are interrupted and recorded."""
    stopped = trio.run(_stop, current_launch())
    for thread in stopped.busy_threads if stopped else ():
        click.echo(f"Interrupted {thread}")
    click.echo("The daemon has stopped." if stopped else _NOT_RUNNING)


@command.command()
def status() -> None:
    """Say what the daemon is doing. Exits with 1 if it is not running."""
    running = trio.run(_status, current_launch())
    click.echo(_described(running) if running else _NOT_RUNNING)
    sys.exit(0 if running else 1)


async def _status(launch: Launch) -> ServerStatus | None:
    async with open_daemon(launch.home, _HELLO) as (client, _):
        return await client.call(ServerStatusRead()) if client else None


async def _stop(launch: Launch) -> ServerStatus | None:
    async with open_daemon(launch.home, _HELLO) as (client, _):
        if client is None:
            return None
        last = await client.call(ServerStatusRead())
        await client.call(ServerStop())
    with trio.move_on_after(_PATIENCE):
        # It removes its socket last of all.
        while daemon_socket(launch.home).exists():  # noqa: ASYNC110
            await trio.sleep(0.01)
        return last
    raise TriodeError(f"The daemon (pid {last.pid}) is still stopping.")


async def _start(launch: Launch) -> ServerStatus:
    if running := await _status(launch):
        if running.version == __version__:
            return running
        if running.busy_threads or running.clients:
            raise TriodeError(
                f"The daemon of triode {running.version} is in use. Wait, or `triode daemon stop`."
            )
        await _stop(launch)
    log = private_folder(launch.home / "log") / "daemon.log"
    with open_private(log, "ab") as output:
        output.truncate(0)
        daemon = _spawn(launch, output.fileno())
    with trio.move_on_after(_PATIENCE):
        while True:
            gave_up = daemon.poll() is not None  # Perhaps because another start was quicker.
            if running := await _status(launch):
                if running.pid != daemon.pid:
                    daemon.kill()  # Or it could come up after the quicker one was stopped.
                return running
            if gave_up:
                break
            await trio.sleep(0.02)
    daemon.kill()
    raise TriodeError(f"The daemon did not start. {log.read_text(errors='replace').strip()}")


def _spawn(launch: Launch, output: int) -> subprocess.Popen[bytes]:
    return subprocess.Popen(
        [sys.executable, "-P", "-m", "triode", "app-server", "--listen", "unix://"],
        cwd=launch.home.anchor,  # It must not hold on to a folder that the user wants to unmount.
        env=launch.env | {"TRIODE_HOME": str(launch.home)},
        stdin=subprocess.DEVNULL,
        stdout=output,
        stderr=output,
        start_new_session=True,
    )


def _described(status: ServerStatus) -> str:
    lines = [
        f"The daemon is running: triode {status.version}, pid {status.pid}.",
        f"Clients: {status.clients}. Loaded threads: {status.threads}.",
        *(f"At work: triode resume {thread}" for thread in status.busy_threads),
    ]
    if status.version != __version__:
        lines.append(f"triode {__version__} does not use it; `triode daemon start` replaces it.")
    return "\n".join(lines)
