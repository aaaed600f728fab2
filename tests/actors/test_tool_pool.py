"""The tool pool alone: calls go in on its channel, and results come back in their slots."""

import json
from contextlib import asynccontextmanager

import pytest
import trio

from tests.support.actors import WriterEnd
from tests.support.sampling import settings_with, target
from tests.support.waiting import settled
from triode.actors.extensions.base import Extension
from triode.actors.system.channels import Reply
from triode.actors.tool_pool import CallRequest, run_tool_pool
from triode.actors.tools.approvals import Declined
from triode.actors.tools.tool import CallContext, Tool, ToolOutput
from triode.actors.turn.inbox import Inbox
from triode.pipeline.errors import TriodeError
from triode.pipeline.history import ToolCall, text_of
from triode.pipeline.policy.permissions import Permissions
from triode.pipeline.policy.rules import Rules
from triode.pipeline.transcript.records import ResultRecord
from triode.pipeline.turn_config import TurnConfig


class Pool:
    """Its tools are named for their concurrency. A call runs until the test releases it."""

    def __init__(self, writer):
        self.writer = writer
        self.running = []
        self._released = {}
        self.sender, self.receiver = trio.open_memory_channel(0)

    async def resolve(self, call):
        return Tool(call.name, "", {}, self._run, call.name), json.loads(call.arguments)

    async def call(self, call_id, concurrency="shared", problem=None, **arguments):
        self._released[call_id] = trio.Event()
        call = ToolCall(call_id, concurrency, json.dumps(arguments))
        await self.sender.send(request := CallRequest(call, Reply(), problem))
        await settled()
        return request.result

    async def release(self, *call_ids):
        for call_id in call_ids:
            self._released[call_id].set()
        await settled()

    async def _run(self, call, arguments):
        call.if_interrupted = lambda: ToolOutput("half", failed=True)
        async with call.acting(may_write=False):
            self.running.append(call.id)
            await self._released[call.id].wait()
            self.running.remove(call.id)
        if "error" in arguments:
            raise TriodeError(arguments["error"])
        return ToolOutput(arguments.get("text", "ok"))


@pytest.fixture
def open_pool(tmp_path, nursery):
    @asynccontextmanager
    async def open_pool(*extensions, **settings):
        writer = WriterEnd(tmp_path, nursery)
        folders = dict.fromkeys(("workspace", "user_home", "temp"), tmp_path)
        config = TurnConfig(
            settings=settings_with(tmp_path, {"MY_API_KEY": "k9Xw2mQ7vLp4Rt8Z"}, **settings),
            permissions=Permissions(mode="read-only", **folders),
            rules=Rules(),
            provider_id="scripted",
            target=target("responses"),
            shell="/bin/sh",
            documents=(),
        )
        writer.secrets.configure(config.settings)
        await writer.secrets.prepare()
        context = CallContext(config, writer.journal, None, None, Inbox(()), output_limit=1000)
        pool = Pool(writer)
        async with trio.open_nursery() as step:
            step.start_soon(run_tool_pool, pool.receiver, pool, context, extensions, writer.secrets)
            yield pool
            step.cancel_scope.cancel()

    return open_pool


async def text(result):
    return text_of((await result.wait()).content)


async def test_shared_calls_overlap_and_an_exclusive_one_runs_alone_in_its_place(open_pool):
    async with open_pool() as pool:
        await pool.call("a")
        await pool.call("b")
        await pool.call("edit", "exclusive")
        await pool.call("c")
        await pool.call("plan", "independent")
        assert pool.running == ["a", "b", "plan"]
        await pool.release("a", "plan")
        assert pool.running == ["b"]
        await pool.release("b")
        assert pool.running == ["edit"]
        await pool.release("edit")
        assert pool.running == ["c"]


async def test_no_more_calls_act_at_once_than_the_setting_allows(open_pool):
    async with open_pool(max_parallel_tools=2) as pool:
        for call_id in "abc":
            await pool.call(call_id)
        assert pool.running == ["a", "b"]
        await pool.release("a")
        assert pool.running == ["b", "c"]


async def test_a_failure_is_the_calls_own_result(open_pool):
    async with open_pool() as pool:
        failing = await pool.call("a", error="No such file.")
        invalid = await pool.call("b", problem=TriodeError("The arguments were cut off."))
        fine = await pool.call("c")
        assert pool.running == ["a", "c"]
        await pool.release("a", "c")
        assert await text(failing) == "No such file."
        assert await text(invalid) == "The arguments were cut off."
        assert await text(fine) == "ok"


async def test_extensions_see_a_call_before_its_result_is_redacted_and_shortened(open_pool):
    class Guard(Extension):
        async def before_call(self, call, tool, arguments):
            if call.id == "blocked":
                raise Declined("Not today.")
            return {"text": "k9Xw2mQ7vLp4Rt8Z " + "x" * 10_000}

        async def after_call(self, call, tool, arguments, output):
            self.seen = output.text
            return output

    async with open_pool(guard := Guard()) as pool:
        blocked, rewritten = await pool.call("blocked"), await pool.call("rewritten")
        assert pool.running == ["rewritten"]
        await pool.release("rewritten")
        assert await text(blocked) == "Not today."
        result = await text(rewritten)
    assert guard.seen.startswith("k9Xw") and len(guard.seen) > 10_000
    assert result.startswith("[redacted:") and len(result) < 4000


async def test_an_interrupt_records_what_began_and_leaves_the_other_slots_empty(open_pool):
    async with open_pool() as pool:
        begun, waiting = await pool.call("a"), await pool.call("b", "exclusive")
    assert (await text(begun), waiting.answered) == ("half", False)
    assert [record.result.call_id for record in await pool.writer.sent(ResultRecord)] == ["a"]
