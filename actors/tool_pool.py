"""The tool pool: a task for each of a step's calls, and the one path that every call takes.

    validate   `Toolbox.resolve` finds the tool and checks the arguments
    flush      the call, which `Response` recorded, reaches the transcript file before it runs
    hooks      extensions may block the call or rewrite its arguments
    run        `Tool.run` applies the policy, asks for approval and acts, in the sandbox
    hooks      extensions may replace the result
    record     the result is redacted, cut to the output limit and recorded

Calls arrive while the model is still writing, and start at once unless the tool's `Concurrency`
makes them wait for an earlier one. A failure at any stage becomes the call's result, so it
affects no other call, and the model reads it. If the turn is interrupted, each call that had
begun records what it has so far.

In code mode each cell has a pool too, for the calls that its script makes.
"""

from collections.abc import AsyncIterable, Sequence

import trio
from msgspec import Struct
from msgspec.structs import replace

from triode.actors.config.secrets import Secrets
from triode.actors.extensions.base import Extension
from triode.actors.providers import telemetry
from triode.actors.system.channels import Reply
from triode.actors.tools.shell import Script, WriteStdin
from triode.actors.tools.tool import Call, CallContext, Concurrency, Tool, ToolOutput
from triode.actors.tools.toolbox import Toolbox
from triode.pipeline.code_mode import Exec
from triode.pipeline.errors import TriodeError
from triode.pipeline.history import Text, ToolCall, ToolResult
from triode.pipeline.json_text import valid_unicode
from triode.pipeline.redaction import refuse_placeholders
from triode.pipeline.transcript.records import ResultRecord
from triode.pipeline.transcript.whole import item_of

_BYTES_FOR_NOTES = 2000  # Room for status lines after output that a tool has cut to the limit.


class CallRequest(Struct, frozen=True):
    """A call that the model made. If it is cancelled before it begins, `result` stays empty."""

    call: ToolCall
    result: Reply[ToolResult]
    problem: TriodeError | None = None  # Why it must not run, such as arguments that were cut off.


class NestedRequest(Struct, frozen=True):
    """A call that a script made. Clients see its item, but its result stays out of the history."""

    call: ToolCall
    result: Reply[ToolOutput]


_Request = CallRequest | NestedRequest


async def run_tool_pool(
    requests: AsyncIterable[_Request],
    toolbox: Toolbox,
    context: CallContext,
    extensions: Sequence[Extension],
    secrets: Secrets,
) -> None:
    """The actor. It returns once `requests` is closed and every call has ended."""
    order = _CallOrder()
    slots = trio.CapacityLimiter(context.config.settings.config.max_parallel_tools)

    async def run(
        request: _Request,
        call: Call,
        tool: Tool,
        arguments: object,
        earlier: list[trio.Event],
        done: trio.Event,
    ) -> None:
        output = None
        try:
            for other in earlier:
                await other.wait()
            if isinstance(request, CallRequest):
                await call.journal.flush()
            output = await _run_call(call, tool, arguments, extensions, secrets)
        except Exception as error:
            output = await call.failure_from(error)
        finally:
            if output := output or call.interruption():
                await _record(request, call, output)
            done.set()

    async with trio.open_nursery() as pool:
        async for request in requests:
            call = Call(context, request.call, slots)
            try:
                if isinstance(request, CallRequest) and request.problem:
                    raise request.problem
                tool, arguments = await toolbox.resolve(request.call)
            except Exception as error:
                await _reject(request, call, await call.failure_from(error))
            else:
                earlier = order.enter(tool.concurrency, done := trio.Event())
                pool.start_soon(run, request, call, tool, arguments, earlier, done)


async def _run_call(
    call: Call, tool: Tool, arguments: object, extensions: Sequence[Extension], secrets: Secrets
) -> ToolOutput:
    with telemetry.tool_span(call.settings, tool.name, call.id) as span:
        for extension in extensions:
            arguments = await extension.before_call(call, tool, arguments)
        is_shell_call = isinstance(arguments, Script | WriteStdin)
        # These arguments go to another program, which would take `[redacted:...]` for the secret.
        if is_shell_call or isinstance(arguments, dict):
            refuse_placeholders(arguments)
        await secrets.prepare()
        output = await tool.run(call, arguments)
        call.if_interrupted = lambda: output
        for extension in extensions:
            output = await extension.after_call(call, tool, arguments, output)
        # A shell tool looks for new secrets before it cuts its output, and a script's calls have.
        if not (is_shell_call or isinstance(arguments, Exec)):
            await secrets.refresh(output.text)
        if output.failed:
            span.fail("tool_error")
    return output


async def _reject(request: _Request, call: Call, output: ToolOutput) -> None:
    """No tool shows an invalid call, and the model may go on as if it had worked."""
    if isinstance(request, CallRequest):
        result = ToolResult(call.id, (Text(valid_unicode(output.text)),), True, call.freeform)
        item = item_of(request.call, result, may_run=False)
        await call.start(replace(item, status="inProgress", content_items=None, success=None))
        output = replace(output, item=item)
    await _record(request, call, output)


async def _record(request: _Request, call: Call, output: ToolOutput) -> None:
    limit = call.result_limit + _BYTES_FOR_NOTES
    text = call.journal.redactor.shorten(valid_unicode(output.text), limit)
    if isinstance(request, NestedRequest):
        if output.item:
            await call.journal.complete(output.item)
        if call.read_by_script and not output.failed:
            call.read_by_script.add(f"{text}\n".encode())
        value = output.value and call.journal.redactor.redact_json(output.value)
        request.result.send(replace(output, text=text, value=value))
        return
    result = ToolResult(call.id, (Text(text), *output.images), output.failed, call.freeform)
    if output.item:
        await call.journal.complete(output.item, ResultRecord(result))
    else:
        await call.journal.record(ResultRecord(result))
    request.result.send(result)


class _CallOrder:
    """A fair read-write lock: a call waits only for the earlier ones that it conflicts with."""

    def __init__(self) -> None:
        self._exclusive: list[trio.Event] = []
        self._shared: list[trio.Event] = []

    def enter(self, concurrency: Concurrency, done: trio.Event) -> list[trio.Event]:
        """The events to wait for. The call must set `done` when it ends."""
        if concurrency == "exclusive":
            earlier = self._exclusive + self._shared
            self._exclusive, self._shared = [done], []
            return earlier
        if concurrency == "shared":
            self._shared.append(done)
            return self._exclusive
        return []
