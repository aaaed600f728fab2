"""A command that the user typed. It runs outside the sandbox, and the model is told of it."""

import math

import trio
from msgspec.structs import replace

from triode.actors.sandbox import Command
from triode.actors.system.clock import new_id
from triode.actors.tools.shell import command_item, run_command
from triode.actors.tools.tool import Call
from triode.actors.turn.inbox import PendingInput
from triode.actors.turn.turn import Turn
from triode.pipeline.history import ToolCall
from triode.pipeline.prompt import notes


async def start_user_command(turn: Turn, script: str) -> None:
    turn.inbox.expect()
    turn.nursery.start_soon(_run, turn, script)


async def _run(turn: Turn, script: str) -> None:
    call = Call(turn, ToolCall(new_id(), "", ""), trio.CapacityLimiter(1))
    command = Command(script, call.cwd)
    item = replace(command_item(call, command), source="userShell")
    may_leave = turn.setup.settings.requirements.may_leave_sandbox
    permissions = call.permissions.unconfined() if may_leave else call.permissions
    output = None
    await call.start(item)
    try:
        await turn.around.secrets.prepare()
        output, _ = await run_command(
            call, item, command, call.output_limit, math.inf, permissions, may_yield=False
        )
    except Exception as error:
        output = await call.failure_from(error)
    finally:
        output = output or call.interruption()
        assert output and output.item
        await turn.journal.complete(output.item)
        turn.inbox.fulfil(PendingInput(notes.user_command(script, output.text)))
