"""`triode app-server`: the core, for editors, SDKs and other programs."""

import os
import socket
import sys
from contextlib import suppress
from importlib import import_module
from pathlib import Path

import click
import msgspec
import trio
from msgspec.structs import replace

from triode.actors.system.failed_imports import mend_failed_imports
from triode.actors.system.installation import keep_code
from triode.pipeline.config.settings import Caller
from triode.pipeline.protocol.address import WebAddress, parse_address, server_folder
from triode.ui.cli.caller import server_caller
from triode.ui.cli.options import serving_options

_STDIO, _DAEMON = "stdio://", "unix://"
_FILE = click.Path(exists=True, dir_okay=False, resolve_path=True, path_type=Path)
# A listening server keeps only these variables, since each client brings its own environment.
_OWN_VARIABLES = ("PYTHON", "PATH", "HOME", "LANG", "LC_", "LD_", "TMPDIR", "TZ")
if sys.platform == "win32":
    _OWN_VARIABLES += ("SYSTEMROOT", "SYSTEMDRIVE", "COMSPEC", "USERPROFILE", "TEMP", "TMP")
    _OWN_VARIABLES += ("APPDATA", "LOCALAPPDATA", "PROGRAMDATA", "WINDIR")


@click.group(invoke_without_command=True)
@click.option(
    "--listen",
    default=_STDIO,
    metavar="ADDRESS",
    help="stdio:// (default), unix://[PATH], ws://IP:PORT on loopback, or wss://IP:PORT.",
)
@click.option("--ws-auth", type=click.Choice(["capability-token"]), hidden=True)
@click.option("--ws-token-file", type=_FILE, help="The bearer token; else one is generated.")
@click.option("--tls-cert", type=_FILE, help="For wss://: the certificate chain, as PEM.")
@click.option("--tls-key", type=_FILE, help="For wss://: its private key.")
@serving_options
@click.pass_context
def command(
    ctx: click.Context,
    listen: str,
    ws_auth: str | None,
    ws_token_file: Path | None,
    tls_cert: Path | None,
    tls_key: Path | None,
) -> None:
    """Serve the app-server protocol to SDKs and other programs."""
    if ctx.invoked_subcommand:
        return
    fork_server = _start_fork_server(ctx.find_root().command) if listen == _DAEMON else None
    mend_failed_imports()  # A server outlives a passing lack of descriptors.
    caller = server_caller()
    address = None if listen == _STDIO else parse_address(listen, caller.home)
    tls = isinstance(address, WebAddress) and address.tls
    if (tls_cert is not None, tls_key is not None) != (tls, tls):
        raise click.UsageError("wss://, --tls-cert and --tls-key go together.")
    if (ws_auth or ws_token_file) and not isinstance(address, WebAddress):
        raise click.UsageError("A token is for ws:// and wss:// alone.")
    if address is None:
        from triode.actors.server.serving import serve_standard_streams

        trio.run(serve_standard_streams, caller)
        return
    for name in list(os.environ):
        if not name.startswith(_OWN_VARIABLES):
            del os.environ[name]
    trio.run(_listen, caller, address, ws_token_file, tls_cert, tls_key, fork_server)


@command.command("generate-json-schema")
@click.option(
    "-o",
    "--out",
    type=click.Path(file_okay=False, path_type=Path),
    metavar="DIR",
    help="Write it into this folder.",
)
@click.option("--experimental", is_flag=True, hidden=True, expose_value=False)
def generate_json_schema(out: Path | None) -> None:
    """Print the protocol's JSON Schema."""
    from triode.pipeline.protocol.catalog import protocol_schema

    text = msgspec.json.format(msgspec.json.encode(protocol_schema())) + b"\n"
    if out is None:
        click.echo(text, nl=False)
    else:
        out.mkdir(parents=True, exist_ok=True)
        (out / "triode_app_server_protocol.schemas.json").write_bytes(text)


def _start_fork_server(root: click.Command) -> socket.socket | None:
    if sys.platform != "linux":
        return None
    from triode.actors.system.fork_server import start_fork_server
    from triode.pipeline.protocol import catalog
    from triode.pipeline.protocol.handshake import Initialized
    from triode.pipeline.protocol.requests import ThreadOpened

    def load() -> None:
        import_module("triode.ui.cli.commands.exec")
        import_module("triode.actors.server.remote")
        # msgspec reads a struct's annotations when it first decodes one.
        for kind in (Initialized, ThreadOpened, *catalog.notifications().values()):
            msgspec.json.Decoder(kind)

    keep_code()
    return start_fork_server(load, lambda arguments: root(arguments, prog_name="triode"))


async def _listen(
    caller: Caller,
    address: Path | WebAddress,
    token_file: Path | None,
    certificate: Path | None,
    key: Path | None,
    fork_server: socket.socket | None,
) -> None:
    from triode.actors.server import listeners
    from triode.actors.server.app_server import AppServer
    from triode.actors.server.methods import import_all_handlers
    from triode.actors.server.serving import serve

    keep_code()
    import_all_handlers()
    caller = replace(caller, secrets=tuple(filter(None, (token_file, key))))
    if isinstance(address, Path):
        opening, hint = listeners.listen_on_unix_socket(address), ""
    else:
        path = token_file or server_folder(caller.home) / "token"
        token = listeners.read_token(path) if token_file else listeners.own_token(path)
        tls = listeners.server_tls(certificate, key) if certificate and key else None
        opening, hint = listeners.listen_on_tcp(address, token, tls), f" with the token in {path}"
    async with opening as listening:

        async def accept(server: AppServer, clients: trio.Nursery) -> None:
            with suppress(OSError):  # The daemon's log may be on a full disk.
                click.echo(f"Listening on {listening.url}{hint}", err=True)
            with_forks = replace(listening, fork_server=fork_server)
            await listeners.accept_clients(server, caller, with_forks, clients)

        await serve(accept)
