"""Requests that define environments, and tell how they stand."""

from pathlib import PurePosixPath

import trio

from triode.actors.config.load import load_settings
from triode.actors.sandbox import open_sandbox
from triode.actors.server.connection import Connection, Handlers
from triode.actors.server.methods.config import set_defaults
from triode.actors.ssh import messages
from triode.actors.ssh.brief import brief_for
from triode.actors.ssh.launch import open_ssh
from triode.actors.system.clock import new_id
from triode.pipeline.config.environments import LOCAL, SSH, environment_at, environment_named
from triode.pipeline.config.keys import ConfigError, join_key
from triode.pipeline.config.schema import Environment
from triode.pipeline.config.settings import Settings
from triode.pipeline.errors import TriodeError, ungrouped
from triode.pipeline.policy.rules import Rules
from triode.pipeline.protocol import environments as protocol
from triode.pipeline.protocol.base import Empty, ProtocolError
from triode.pipeline.protocol.overrides import with_overrides


async def add(connection: Connection, request: protocol.EnvironmentAdd) -> Empty:
    if (name := request.environment_id) in ("", LOCAL) or name.startswith(SSH):
        raise ProtocolError(f"an environment cannot be named {name!r}")
    if not request.exec_server_url.startswith(SSH):
        raise ProtocolError(
            f"execServerUrl must be {SSH}HOST/FOLDER, since triode reaches other machines over ssh"
        )
    at, limit = environment_at(request.exec_server_url), request.connect_timeout_ms
    values = {"ssh": at.ssh, "cwd": at.cwd, "timeout_sec": limit and limit / 1000}
    set_defaults(connection, {join_key(("environments", name, k)): v for k, v in values.items()})
    return Empty()


async def read_status(
    connection: Connection, request: protocol.EnvironmentStatusRead
) -> protocol.EnvironmentStatus:
    name, config = request.environment_id, connection.settings().config
    try:
        if environment_named(name, config).ssh is None:
            return protocol.EnvironmentStatus("ready")
    except ConfigError as error:
        return protocol.EnvironmentStatus("unknown", str(error))
    latest = (loaded.connection for loaded in connection.threads.loaded.values())
    events = [event for event in latest if event and event.environment_id == name]
    lost = [event.error for event in events if isinstance(event, protocol.EnvironmentDisconnected)]
    if len(lost) < len(events):
        return protocol.EnvironmentStatus("ready")
    return protocol.EnvironmentStatus("disconnected" if lost else "pending", next(iter(lost), None))


async def read_info(
    connection: Connection, request: protocol.EnvironmentInfoRead
) -> protocol.EnvironmentInfo:
    name = request.environment_id
    settings = load_settings(with_overrides(connection.caller, {"environment": name}, None))
    if (environment := environment_named(name, settings.config)).ssh:
        found = await _describe(environment, settings)
        shell, cwd = PurePosixPath(found.shell), PurePosixPath("/", found.cwd).as_uri()
    else:
        sandboxes = connection.threads.services.sandboxes
        async with open_sandbox(sandboxes, settings.caller, new_id()) as sandbox:
            shell = PurePosixPath(await sandbox.shell(settings))
            cwd = sandbox.permissions(settings).shown_path(settings.caller.cwd).as_uri()
    return protocol.EnvironmentInfo(protocol.ShellInfo(shell.name, str(shell)), cwd)


async def _describe(environment: Environment, settings: Settings) -> messages.Description:
    async def ignore(_: object) -> None:
        pass

    async def serve() -> None:
        cause = await ssh.link.run(messages.Event, ignore) or await ssh.stop()
        ssh.link.close(TriodeError(f"The connection to {environment.ssh} was lost. {cause}"))

    brief = brief_for(settings, environment, Rules(), is_small_model=False)
    with ungrouped():
        async with open_ssh(environment, settings, new_id()) as ssh, trio.open_nursery() as nursery:
            nursery.start_soon(serve)
            found = await ssh.link.call(messages.Describe(brief))
            nursery.cancel_scope.cancel()
    return found


HANDLERS: Handlers = {
    protocol.EnvironmentAdd: add,
    protocol.EnvironmentStatusRead: read_status,
    protocol.EnvironmentInfoRead: read_info,
}
