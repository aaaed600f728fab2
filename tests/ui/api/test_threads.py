import json
from contextlib import asynccontextmanager
from typing import Annotated, Literal

import pytest
import trio
from msgspec import Meta, Struct

import triode
from tests.support.model import Gate, call, freeform, http_error, say, stall, usage
from tests.support.model.calls import run
from triode import events

ADD_FILE = "*** Begin Patch\n*** Add File: a.txt\n+hello\n*** End Patch"


@asynccontextmanager
async def open_thread(harness, **options):
    async with triode.open_agent(env=harness.env) as agent:
        yield await agent.start(**{"cwd": harness.work, "sandbox": "workspace-write", **options})


async def test_a_result_holds_what_that_turn_alone_did(harness, model):
    model.script(freeform("apply_patch", ADD_FILE), "Added.", [say("More."), usage(7, 3)], "Again")
    async with triode.open_agent(env=harness.env) as agent:
        async with await agent.start(cwd=harness.work, sandbox="workspace-write") as thread:
            first = await thread.run("Add it.")
            second = await thread.run("And?")
        resumed = await agent.resume(thread.id)
        third = await resumed.run("Once more")
        assert len(await resumed.history()) == 3
    assert (first.answer, first.steps) == ("Added.", 2)
    assert "+hello" in first.diff
    assert any(isinstance(item, events.FileChange) for item in first.items)
    assert (second.steps, second.tokens.total_tokens, second.diff) == (1, 10, "")
    assert (third.steps, third.tokens.total_tokens) == (1, 110)


async def test_events_stream_and_steering_reaches_the_model(harness, model):
    gate = Gate()
    model.script([say("One", " two"), gate], "Heard.")
    seen = []
    async with open_thread(harness) as thread, thread.stream("Count.") as turn:
        async for event in turn:
            seen.append(event)
            if isinstance(event, events.AgentMessageDelta) and "One" in event.delta:
                await turn.steer("Also this.")
                gate.open()
        assert (await turn.result()).answer == "Heard."
    deltas = "".join(e.delta for e in seen if isinstance(e, events.AgentMessageDelta))
    assert deltas == "One twoHeard."
    assert isinstance(seen[-1], events.TurnCompleted)
    assert "Also this." in model.requests[1].texts("user")


async def test_cancelling_ends_the_commands_and_the_thread_goes_on(harness, model):
    model.script(run("echo up; sleep 300"), "Back.")
    ends, scope = [], trio.CancelScope()

    def on_event(event):
        if isinstance(event, events.CommandOutputDelta):
            scope.cancel()

    async with open_thread(harness, on_event=on_event, on_turn_end=ends.append) as thread:
        with scope:
            await thread.run("Wait.")
        assert scope.cancelled_caught
        assert not harness.processes("sleep")
        assert (await thread.run("Hello?")).answer == "Back."
    assert [result.status for result in ends] == ["interrupted", "completed"]


async def test_cancelling_the_whole_agent_records_the_turn(harness, model):
    model.script([say("Hm"), stall()])
    with trio.CancelScope() as scope:
        async with open_thread(harness) as thread, thread.stream("Think.") as turn:
            async for event in turn:
                if isinstance(event, events.AgentMessageDelta):
                    scope.cancel()
    assert b'"interrupted"' in harness.transcripts()[0].read_bytes()


async def test_leaving_a_stream_early_interrupts_and_a_second_turn_is_refused(harness, model):
    model.script(stall(), "Fine.")
    async with open_thread(harness) as thread:
        async with thread.stream("Think.") as turn:
            await model.requests_arrive(1)
            with pytest.raises(triode.TriodeError, match="is in a turn"):
                await thread.run("Meanwhile")
        with pytest.raises(triode.TurnFailed, match="interrupted"):
            await turn.result()
        assert (await thread.run("Again")).answer == "Fine."


async def test_a_failure_is_raised_plainly_with_its_result(harness, model):
    model.script(http_error(400, "no such model"))
    with pytest.raises(triode.TurnFailed, match="no such model") as caught:
        async with open_thread(harness) as thread:
            await thread.run("Hi")
    assert caught.value.result.status == "failed"


async def test_an_error_in_a_callback_reaches_the_caller_and_spares_the_thread(harness, model):
    model.script([say("Boom"), stall()], "Calm")

    def on_event(event):
        if getattr(event, "delta", "") == "Boom":
            raise LookupError("mine")

    async with open_thread(harness, on_event=on_event) as thread:
        with pytest.raises(LookupError, match="mine"):
            await thread.run("One")
        result = await thread.run("Two")
    assert [item.text for item in result.items] == ["Two", "Calm"]


@pytest.mark.parametrize(
    ("options", "written"),
    [({}, False), ({"approve": lambda _: False}, False), ({"approve": lambda _: True}, True)],
)
async def test_only_a_yes_approves(harness, model, options, written):
    model.script(freeform("apply_patch", ADD_FILE), "Done.")
    async with open_thread(harness, sandbox="read-only", **options) as thread:
        await thread.run("Add it.")
    assert (harness.work / "a.txt").exists() == written


async def test_a_truthy_word_is_not_a_yes(harness, model):
    model.script(freeform("apply_patch", ADD_FILE))
    async with open_thread(harness, sandbox="read-only", approve=lambda _: "no") as thread:
        with pytest.raises(TypeError, match="returned 'no'"):
            await thread.run("Add it.")
    assert not (harness.work / "a.txt").exists()


class Order(Struct):
    item: str
    size: Literal["S", "L"] = "S"


async def test_functions_are_checked_tools_whose_failures_the_model_reads(harness, model):
    def divide(a: float, b: Annotated[int, Meta(ge=0)] = 1) -> float:
        """Divide."""
        return a / b

    async def order(wanted: Order) -> Order:
        return wanted

    calls = [{"a": 3, "b": "2"}, {"a": 1, "b": 0}, {"a": 1, "b": -1}, {"a": 1, "c": 2}]
    model.script([*(call("divide", **c) for c in calls), call("order", item="tea")], "Done.")
    async with open_thread(harness, tools=[divide, order], context=lambda p: p.upper()) as thread:
        await thread.run("work")
    good, raised, bounded, unknown, ordered = model.requests[1].outputs
    assert (good, json.loads(ordered)) == ("1.5", {"item": "tea", "size": "S"})
    assert "ZeroDivisionError" in raised
    assert ">= 0" in bounded
    assert "unknown field `c`" in unknown
    assert model.requests[0].tools["divide"]["parameters"]["required"] == ["a"]
    assert "<context>\nWORK\n</context>" in model.requests[0].text


async def test_a_function_answers_the_models_question(harness, model):
    asked = {"id": "q", "header": "Colour", "question": "Which colour?"}
    model.script(call("request_user_input", questions=[asked]), "Done.")
    async with open_thread(harness, answer=lambda question: f"{question.header}: teal") as thread:
        await thread.run("Paint.")
    assert "Colour: teal" in model.requests[1].outputs[0]


async def test_a_typed_result_is_strict_and_repaired_once(harness, model):
    model.script('{"item": 1}', '{"item": "tea", "size": "L"}')
    async with open_thread(harness) as thread:
        assert (await thread.run("Order.", output=Order)).output == Order("tea", "L")
    assert model.requests[0].body["text"]["format"]["strict"] is True


async def test_many_threads_run_at_once_and_each_gets_its_own_answer(harness, model):
    count, answers, everyone = 20, {}, trio.Event()
    arrived = []

    async def meet() -> str:
        arrived.append(None)
        if len(arrived) == count:
            everyone.set()
        await everyone.wait()
        return "met"

    async def ask(agent, name):
        async with await agent.start(cwd=harness.work, tools=[meet], ephemeral=True) as thread:
            answers[name] = (await thread.run(name)).answer

    model.always(lambda request: request.texts("user")[-1] if request.outputs else call("meet"))
    async with triode.open_agent(env=harness.env) as agent, trio.open_nursery() as nursery:
        for number in range(count):
            nursery.start_soon(ask, agent, f"task {number}")
    assert answers == {f"task {number}": f"task {number}" for number in range(count)}


async def test_mistakes_are_named(harness):
    def untyped(path): ...

    async with triode.open_agent(env=harness.env) as agent:
        with pytest.raises(TypeError, match="unknown option 'sandbox_mode'"):
            await agent.start(sandbox_mode="read-only")
        with pytest.raises(triode.TriodeError, match="`path` of the tool untyped needs a type"):
            await agent.start(tools=[untyped])
        with pytest.raises(triode.TriodeError, match="no thread named"):
            await agent.resume("")
        thread = await agent.start(cwd=harness.work)
        with pytest.raises(TypeError, match="texts and image paths, not int"):
            await thread.run(["Add", 3])
        await thread.aclose()
        with pytest.raises(triode.TriodeError, match="is closed"):
            await thread.run("Hi")
