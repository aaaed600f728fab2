"""Requests with which a client runs its own programs in the sandbox."""

from uuid import uuid4

from triode.actors.config.load import load_settings
from triode.actors.sandbox.program import Program
from triode.actors.server.connection import Connection, Handlers
from triode.pipeline.protocol import commands
from triode.pipeline.protocol.base import Empty, ProtocolError
from triode.pipeline.protocol.overrides import mode_of_profile, policy_overrides, with_overrides


async def run(connection: Connection, request: commands.CommandExec) -> commands.CommandResult:
    async def send_output(output: commands.CommandOutput) -> None:
        connection.deliver(output)
        await connection.outbox.wait_until_below()

    policy = policy_overrides(request.sandbox_policy) if request.sandbox_policy else {}
    if request.permission_profile:
        policy = policy | {"sandbox_mode": mode_of_profile(request.permission_profile)}
    caller = with_overrides(connection.caller, request.config | policy, request.cwd)
    if (name := request.process_id or str(uuid4())) in connection.programs:
        raise ProtocolError(f"the processId {name} is in use")
    program = connection.programs[name] = Program(request, send_output)
    try:
        return await program.run(connection.threads.services.sandboxes, load_settings(caller))
    finally:
        del connection.programs[name]


async def write(connection: Connection, request: commands.CommandWrite) -> Empty:
    await _program(connection, request.process_id).write(request.delta_base64, request.close_stdin)
    return Empty()


async def resize(connection: Connection, request: commands.CommandResize) -> Empty:
    await _program(connection, request.process_id).resize(request.size)
    return Empty()


async def terminate(connection: Connection, request: commands.CommandTerminate) -> Empty:
    _program(connection, request.process_id).stop()
    return Empty()


def _program(connection: Connection, name: str) -> Program:
    if name not in connection.programs:
        raise ProtocolError(f"no command with the processId {name} is running")
    return connection.programs[name]


HANDLERS: Handlers = {
    commands.CommandExec: run,
    commands.CommandWrite: write,
    commands.CommandResize: resize,
    commands.CommandTerminate: terminate,
}
