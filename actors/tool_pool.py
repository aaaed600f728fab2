"""The tool pool: a task for each call, and the one path that every call takes."""

import trio

from triode.actors.providers import telemetry
from triode.actors.tools.shell import Script, WriteStdin
from triode.actors.tools.tool import Call, Gate, Tool, ToolOutput
from triode.actors.turn.turn import Turn
from triode.pipeline.errors import TriodeError
from triode.pipeline.history import Text, ToolCall, ToolResult
from triode.pipeline.json_text import valid_unicode
from triode.pipeline.redaction import refuse_placeholders
from triode.pipeline.transcript.records import ResultRecord

# A call, and why it must not run if so.
Admitted = tuple[ToolCall, TriodeError | None]
_ROOM_FOR_NOTES = 2000  # Bytes that a tool may add to output which it has cut to the limit.


class _CallOrder:
    """A fair read-write gate: a call waits only for the earlier ones that it conflicts with."""

    def __init__(self) -> None:
        self._alone: list[trio.Event] = []
        self._shared: list[trio.Event] = []

    def enter(self, gate: Gate, done: trio.Event) -> list[trio.Event]:
        if gate == "alone":
            earlier = self._alone + self._shared
            self._alone, self._shared = [done], []
            return earlier
        if gate == "shared":
            self._shared.append(done)
            return self._alone
        return []


async def run_tool_pool(
    turn: Turn, calls: trio.MemoryReceiveChannel[Admitted], results: dict[str, ToolResult]
) -> None:
    """A call that was cancelled before it began leaves its slot in `results` empty."""
    order = _CallOrder()
    slots = trio.CapacityLimiter(turn.config.max_parallel_tools)

    async def run(
        call: Call, tool: Tool, arguments: object, earlier: list[trio.Event], done: trio.Event
    ) -> None:
        output = None
        try:
            for other in earlier:
                await other.wait()
            output = await _carry_out(call, tool, arguments)
        except Exception as error:
            output = await call.failure_from(error)
        finally:
            if output := output or call.interruption():
                results[call.id] = await _record(call, output)
            done.set()

    async with trio.open_nursery() as pool:
        async for requested, problem in calls:
            call = Call(turn, requested, slots)
            try:
                if problem:
                    raise problem
                tool, arguments = await turn.setup.toolbox.resolve(requested)
            except Exception as error:
                results[call.id] = await _record(call, await call.failure_from(error))
            else:
                done = trio.Event()
                pool.start_soon(run, call, tool, arguments, order.enter(tool.gate, done), done)


async def _carry_out(call: Call, tool: Tool, arguments: object) -> ToolOutput:
    """Policy, approval and the sandbox are inside `tool.run`, where the action is known."""
    extensions, secrets = call.turn.around.extensions, call.turn.around.secrets
    await call.journal.flush()  # A call is written before it starts.
    with telemetry.tool_span(call.turn.setup.settings, tool.name, call.id) as span:
        for extension in extensions:
            arguments = await extension.before_call(call, tool, arguments)
        if isinstance(arguments, Script | WriteStdin | dict):  # These go to another program.
            refuse_placeholders(arguments)
        secrets.add_key(call.turn.setup.model.connection.key)  # It may be from `auth.command`.
        await secrets.prepare()
        output = await tool.run(call, arguments)
        call.so_far = lambda: output  # An interrupt from here on does not lose the result.
        for extension in extensions:
            output = await extension.after_call(call, tool, arguments, output)
        if not isinstance(arguments, Script | WriteStdin):  # Those have done it already.
            await secrets.refresh(output.text)
        if output.failed:
            span.fail("tool_error")
    return output


async def _record(call: Call, output: ToolOutput) -> ToolResult:
    limit = call.output_limit + _ROOM_FOR_NOTES
    text = call.journal.redactor.shorten(valid_unicode(output.text), limit)
    result = ToolResult(call.id, (Text(text), *output.images), output.failed, call.freeform)
    if output.item:
        await call.journal.complete(output.item, ResultRecord(result))
    else:
        await call.journal.record(ResultRecord(result))
    return result
