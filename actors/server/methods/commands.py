"""Programs that a client runs in the sandbox."""

from uuid import uuid4

from triode.actors.config.load import load_settings
from triode.actors.sandbox.program import Program
from triode.actors.server.connection import Connection
from triode.actors.server.methods import handles
from triode.pipeline.protocol import commands
from triode.pipeline.protocol.base import Empty, ProtocolError
from triode.pipeline.protocol.overrides import policy_overrides, with_overrides


@handles(commands.CommandExec)
async def run(connection: Connection, request: commands.CommandExec) -> commands.CommandResult:
    async def tell(output: commands.CommandOutput) -> None:
        connection.deliver(output)
        await connection.outbox.wait_for_room()

    policy = policy_overrides(request.sandbox_policy) if request.sandbox_policy else {}
    caller = with_overrides(connection.caller, request.config | policy, request.cwd)
    if (name := request.process_id or str(uuid4())) in connection.programs:
        raise ProtocolError(f"the processId {name} is in use")
    program = connection.programs[name] = Program(request, tell)
    try:
        return await program.run(connection.threads.services.sandboxes, load_settings(caller))
    finally:
        del connection.programs[name]


@handles(commands.CommandWrite)
async def write(connection: Connection, request: commands.CommandWrite) -> Empty:
    await _program(connection, request.process_id).write(request.delta_base64, request.close_stdin)
    return Empty()


@handles(commands.CommandTerminate)
async def terminate(connection: Connection, request: commands.CommandTerminate) -> Empty:
    _program(connection, request.process_id).stop()
    return Empty()


def _program(connection: Connection, name: str) -> Program:
    if name not in connection.programs:
        raise ProtocolError(f"no command with the processId {name} is running")
    return connection.programs[name]
