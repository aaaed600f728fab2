"""`triode app`: serves the app on loopback, and opens it in a window."""

import os
import re
import socket
import tempfile
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from functools import partial
from html import escape
from pathlib import Path

import click
import trio

from triode.actors.config.load import find_project
from triode.actors.server.client import Client
from triode.actors.server.remote import open_daemon
from triode.actors.system.files import private_folder, replace_file
from triode.actors.system.installation import keep_code
from triode.actors.system.ports import app_port, app_port_file
from triode.actors.system.programs import outside_environment
from triode.pipeline.config.settings import Caller
from triode.pipeline.errors import TriodeError
from triode.pipeline.protocol.address import server_folder
from triode.pipeline.protocol.handshake import ClientInfo, Initialize, caller_info
from triode.pipeline.signals import ENDING_SIGNALS
from triode.ui.browser import open_window
from triode.ui.cli.caller import current_caller
from triode.ui.cli.commands.daemon import start_daemon
from triode.ui.cli.options import flags, serving_options
from triode.version import __version__

_ORIGIN = re.compile(r"[a-z][a-z0-9+.-]*://[\w.*\[\]:-]+", re.ASCII)


def _origins(_: click.Context, __: click.Parameter, given: Sequence[str]) -> Sequence[str]:
    for each in given:
        if not _ORIGIN.fullmatch(each):
            raise click.BadParameter(f"{each!r} is not an origin, such as http://localhost:8080.")
    return given


@click.command()
@click.option("--no-open", is_flag=True, help="Only print the address.")
@click.option("--port", type=click.IntRange(0, 65535), help="By default, the same as last time.")
@click.option(
    "--frame-ancestor",
    multiple=True,
    metavar="ORIGIN",
    callback=_origins,
    help="Let this origin show the app in a frame, as an editor does.",
)
@serving_options
def command(no_open: bool, port: int | None, frame_ancestor: Sequence[str]) -> None:
    """Show all threads in a window.
    It runs until Ctrl-C. Turns go on in the daemon after that.
    """
    if flags().keys() & {"remote", "no_daemon"}:
        raise click.UsageError("The app uses this machine's daemon: no --remote or --no-daemon.")
    caller = current_caller()
    keep_code()
    with _listen(caller.home, port) as listener:
        trio.run(_run, caller, listener, frame_ancestor, not no_open)


@dataclass(frozen=True)
class _Daemon:
    caller: Caller

    async def start(self) -> None:
        await start_daemon(self.caller)

    @asynccontextmanager
    async def join(self) -> AsyncIterator[Client]:
        info = caller_info(self.caller, stays_to_the_end=False)
        initialize = Initialize(ClientInfo("triode-app", __version__), caller=info)
        async with open_daemon(self.caller.home, initialize) as (client, difference):
            if client is None:
                raise TriodeError("The daemon has stopped.")
            if difference:
                raise TriodeError(f"{difference}. Start `triode app` again.")
            yield client


async def _run(
    caller: Caller, listener: socket.socket, frame_ancestors: Sequence[str], opens: bool
) -> None:
    from triode.ui.app.choices import ChoiceStore
    from triode.ui.app.server import WebServer
    from triode.ui.app.state import AppState
    from triode.ui.app.tab import compile_templates

    def browser_env() -> dict[str, str]:
        return outside_environment(find_project(caller))

    daemon = _Daemon(caller)
    await daemon.start()
    app = AppState(
        caller, daemon, browser_env, ChoiceStore(caller, partial(replace_file, sync=False))
    )
    server = WebServer(app, listener, partial(_report, caller), frame_ancestors)
    with trio.open_signal_receiver(*ENDING_SIGNALS) as signals:
        async with trio.open_nursery() as nursery:
            await nursery.start(app.run)
            await nursery.start(server.run)
            click.echo(server.address)
            if opens:
                used = trio.Event()
                server.on_tab = used.set
                nursery.start_soon(partial(_open, server.address, caller.home, browser_env(), used))
            await trio.to_thread.run_sync(compile_templates)
            await anext(signals)
            nursery.cancel_scope.cancel()


async def _report(caller: Caller, folder: Path) -> Iterator[str]:
    from triode.actors.config.secrets import redactor_for
    from triode.ui.batch.report.page import page
    from triode.ui.cli.batch_results import read_batches

    redactor = await redactor_for(find_project(caller))
    return await trio.to_thread.run_sync(lambda: page(*read_batches([folder], redactor)))


def _listen(home: Path, port: int | None) -> socket.socket:
    """A browser keeps drafts and permissions by port, so the first one is kept for later runs."""
    from triode.ui.app.server import HOST

    usual = app_port(home) if port is None else None
    with suppress(OSError):
        if usual:
            return socket.create_server((HOST, usual))
    try:
        listener = socket.create_server((HOST, port or 0))
    except OSError as error:
        raise TriodeError(
            f"Cannot listen on port {port}: {os.strerror(error.errno or 0)}."
        ) from None
    if port is None and usual is None:
        private_folder(server_folder(home))
        replace_file(app_port_file(home), str(listener.getsockname()[1]).encode())
    return listener


async def _open(address: str, home: Path, env: dict[str, str], used: trio.Event) -> None:
    """Others can read a command line, so the browser is given a private file that redirects."""
    folder = private_folder(server_folder(home))
    fd, name = tempfile.mkstemp(prefix="open-", suffix=".html", dir=folder)
    try:
        with open(fd, "w") as page:  # On Windows, a browser can read it only once it is closed.
            target = escape(address)
            page.write(f'<!doctype html><meta http-equiv="refresh" content="0;url={target}">')
        async with trio.open_nursery() as nursery:
            nursery.start_soon(open_window, Path(name).as_uri(), env)
            await used.wait()
            nursery.cancel_scope.cancel()
    finally:
        with suppress(OSError):
            os.unlink(name)
