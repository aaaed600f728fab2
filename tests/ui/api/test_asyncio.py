"""The API under asyncio, and in a notebook."""

import asyncio
import re
from contextlib import asynccontextmanager
from contextvars import ContextVar
from pathlib import Path

import pytest

import triode
from tests.support.model import call, http_error, say, stall
from tests.support.model.calls import run
from tests.support.waiting import PATIENCE, wait_until
from triode import events

MANUAL = Path(__file__).parents[3] / "docs" / "python-api.md"


@asynccontextmanager
async def open_thread(harness, **options):
    async with triode.open_agent(env=harness.env) as agent:
        yield await agent.start(cwd=harness.work, sandbox="workspace-write", **options)


def test_tools_and_callbacks_run_on_the_programs_loop(harness, model):
    model.script(call("whose"), [say("Do", "ne.")], http_error(400, "no such model"))
    user, loops = ContextVar("user"), set()

    async def whose() -> str:
        await asyncio.sleep(0)
        loops.add(asyncio.get_running_loop())
        return user.get()

    async def main():
        user.set("Mine")
        options = {
            "on_event": lambda _: loops.add(asyncio.get_running_loop()),
            "context": lambda _: asyncio.sleep(0, "Added"),
        }
        async with open_thread(harness, tools=[whose], **options) as thread:
            async with thread.stream("Go.") as turn:
                seen = [event async for event in turn]
            with pytest.raises(triode.TurnFailed, match="no such model"):
                await thread.run("Again.")
            assert len(await thread.history()) == 2
        assert isinstance(seen[-1], events.TurnCompleted)
        assert (await turn.result()).answer == "Done."
        assert loops == {asyncio.get_running_loop()}

    asyncio.run(main())
    assert model.requests[1].outputs == ["Mine"] and "Added" in model.requests[0].text


def test_cancelling_waits_for_commands_and_tools_to_end(harness, model):
    model.script(run("echo up; sleep 300"), call("forever"), "Back.")
    busy, cleaned = asyncio.Event(), []

    async def forever() -> None:
        try:
            busy.set()
            await asyncio.Event().wait()
        finally:
            await asyncio.sleep(0)
            cleaned.append("tool")

    def on_event(event):
        if isinstance(event, events.CommandOutputDelta):
            busy.set()

    async def main():
        options = {"on_event": on_event, "on_turn_end": lambda end: cleaned.append(end.status)}
        async with open_thread(harness, tools=[forever], **options) as thread:
            for expected in (["interrupted"], ["interrupted", "interrupted", "tool"]):
                task = asyncio.create_task(thread.run("Wait."))
                await busy.wait()
                while task.cancel():  # Repeating it does not cut the clean-up short.
                    await asyncio.wait([task], timeout=0.01)
                assert task.cancelled() and sorted(cleaned) == expected
                assert not harness.processes("sleep")
                busy.clear()
            assert (await thread.run("Hello?")).answer == "Back."

    asyncio.run(main())


def test_a_callbacks_error_reaches_the_reader_of_a_stream(harness, model):
    model.script([say("Boom"), stall()])

    def on_event(event):
        if isinstance(event, events.AgentMessageDelta):
            raise LookupError("mine")

    async def main():
        async with open_thread(harness, on_event=on_event) as thread, thread.stream("Go") as turn:
            async for _ in turn:
                pass
            pytest.fail("the stream ended as if all were well")

    with pytest.raises(LookupError, match="mine"):
        asyncio.run(main())


@pytest.mark.parametrize("closes", [True, False])
def test_an_awaited_agent_ends_when_it_is_closed_or_the_loop_ends(harness, model, closes):
    model.script(run("sleep 300"))

    async def main():
        agent = await triode.open_agent(env=harness.env)
        thread = await agent.start(cwd=harness.work)
        task = asyncio.create_task(thread.run("Wait."))
        await asyncio.to_thread(wait_until, lambda: harness.processes("sleep"))
        if closes:
            await agent.aclose()
            for late in (task, agent.start(), thread.run("More.")):
                with pytest.raises(triode.TriodeError, match="clos"):
                    await late

    asyncio.run(main())
    assert not harness.processes("sleep")
    assert b'"interrupted"' in harness.transcripts()[0].read_bytes()


def test_a_notebook_keeps_its_agent_and_can_be_interrupted(harness, model):
    pytest.importorskip("ipykernel")
    from jupyter_client.manager import KernelManager

    opening, asking, closing = re.findall(r"```ipython\n(.*?)```", MANUAL.read_text(), re.DOTALL)
    blocking = "print(triode.run('Hi.').answer)"
    model.script(run("sleep 300"), "Plotted.", run("sleep 300"), "Hello.")
    kernel = KernelManager(transport="ipc", ip=str(harness.temp / "k"))
    kernel.start_kernel(cwd=harness.work, env=harness.env)
    client = kernel.client()

    def interrupted(cell):
        client.execute(cell, stop_on_error=False)
        wait_until(lambda: harness.processes("sleep"))
        kernel.interrupt_kernel()
        error = client.get_shell_msg(timeout=PATIENCE)["content"]["ename"]
        assert not harness.processes("sleep"), error
        return error

    def printed(cell):
        texts = []
        reply = client.execute_interactive(
            cell, timeout=PATIENCE, output_hook=lambda m: texts.append(m["content"].get("text", ""))
        )
        assert reply["content"]["status"] == "ok", reply["content"]
        return "".join(texts)

    try:
        client.start_channels()
        client.wait_for_ready(PATIENCE)
        assert printed(opening) == ""
        assert interrupted(asking) in ("CancelledError", "KeyboardInterrupt")
        assert printed(asking) == "Plotted.\n"
        assert interrupted(blocking) == "KeyboardInterrupt"
        assert printed(blocking) == "Hello.\n"
        assert printed(closing) == ""
    finally:
        client.stop_channels()
        kernel.shutdown_kernel(now=True)
