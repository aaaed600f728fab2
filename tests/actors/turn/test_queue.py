"""Input that waits in the server for the end of a turn."""

import pytest
import trio

from tests.support.embedded import drive
from tests.support.model import Gate, say, stall
from triode.pipeline.errors import TriodeError
from triode.pipeline.protocol import extensions, goals, queue, requests
from triode.pipeline.protocol.items import TextInput


async def add(thread, text):
    added = await thread.call(queue.QueueAdd(thread.id, text, (TextInput(text),)))
    return added.queued_submission.id


async def texts(thread, thread_id=None):
    listed = await thread.call(queue.QueueList(thread_id or thread.id))
    return [each.input[0].text for each in listed.data]


async def test_each_gets_a_turn_in_the_order_that_clients_leave(harness, model):
    model.script([gate := Gate(), say("ok")], "ok", "ok")
    async with drive(harness) as thread:
        await add(thread, "idle")
        a, b, c = [await add(thread, text) for text in "abc"]
        await thread.call(queue.QueueUpdate(thread.id, a, (TextInput("A"),)))
        assert (await thread.call(queue.QueueDelete(thread.id, b))).deleted
        with pytest.raises(TriodeError, match="each queued submission once"):
            await thread.call(queue.QueueReorder(thread.id, (c, c)))
        await thread.call(queue.QueueReorder(thread.id, (c, a)))
        gate.open()
        for _ in range(3):
            await thread.end()
        assert await texts(thread) == []
    assert [request.texts("user")[-1] for request in model.requests] == ["idle", "c", "A"]


async def test_it_waits_after_an_interrupt_and_is_stored_but_not_forked(harness, model):
    model.script(stall(), "ok")
    async with drive(harness) as thread:
        await thread.start("go")
        await model.requests_arrive(1)
        await add(thread, "later")
        await thread.interrupt()
        await thread.call(requests.ThreadRevert(thread.id, thread.turn_id))
    async with drive(harness, resume=thread.id) as thread:
        fork = await thread.call(requests.ThreadFork(thread_id=thread.id))
        assert (await texts(thread), await texts(thread, fork.thread.id)) == (["later"], [])
        await thread.call(queue.QueueStart(thread.id))
        await thread.end()
    assert model.requests[-1].texts("user")[-1] == "later"


async def test_a_command_holds_up_the_rest_until_a_client_takes_it(harness, model):
    model.script("ok")
    async with drive(harness) as thread:
        await thread.turn("go")
        await thread.call(queue.QueueAdd(thread.id, "", (TextInput("/new"),), is_command=True))
        await add(thread, "later")
    async with drive(harness, resume=thread.id) as thread:
        first, second = (await thread.call(queue.QueueList(thread.id))).data
        assert (first.is_command, second.is_command) == (True, False)
        with pytest.raises(TriodeError, match="that is a command"):
            await thread.call(queue.QueueStart(thread.id))
    assert len(model.requests) == 1


async def test_what_a_hook_blocks_is_erased_from_the_stored_queue(harness, model):
    hook = '{hooks = [{type = "command", command = "! grep -q SECRET || exit 2"}]}'
    harness.configure(f"hooks.UserPromptSubmit = [{hook}]")
    async with drive(harness) as thread:
        await add(thread, "a SECRET")
        assert (await thread.end()).status == "failed"
    assert b"SECRET" not in harness.transcripts()[0].read_bytes()


async def test_a_prompt_hook_also_sees_words_that_are_no_message(harness, model):
    hook = '{hooks = [{type = "command", command = "! grep -q SECRET || exit 2; echo CONTEXT"}]}'
    harness.configure(f"hooks.UserPromptSubmit = [{hook}]")
    model.script("Aside.", stall())

    async def all_are_blocked():
        for request in (
            requests.ThreadSideAsk(thread.id, "a SECRET"),
            goals.ThreadGoalSet(thread.id, objective="a SECRET"),
            requests.ThreadCompactStart(thread.id, "a SECRET"),
            extensions.ReviewStart(thread.id, extensions.Custom("a SECRET")),
        ):
            with pytest.raises(TriodeError, match="A hook blocked the prompt"):
                await thread.call(request)

    async with drive(harness) as thread:
        await all_are_blocked()
        await thread.call(requests.ThreadSideAsk(thread.id, "Why?"))
        await thread.start("go")
        await model.requests_arrive(2)
        await all_are_blocked()
        await thread.call(goals.ThreadGoalSet(thread.id, objective="Tidy", status="paused"))
        await thread.interrupt()
    assert [request.raw.count(b"CONTEXT") for request in model.requests] == [0, 1]
    assert b"SECRET" not in harness.transcripts()[0].read_bytes()


async def test_a_side_question_is_cancelled_by_its_id_even_before_it_arrives(harness, model):
    model.script(stall(), "Because.")

    async def is_cancelled(question_id):
        with pytest.raises(TriodeError, match="was cancelled"):
            await thread.call(requests.ThreadSideAsk(thread.id, "Why?", question_id))

    async with drive(harness) as thread:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(is_cancelled, "a")
            await model.requests_arrive(1)
            with pytest.raises(TriodeError, match="has that questionId"):
                await thread.call(requests.ThreadSideAsk(thread.id, "Why?", "a"))
            await thread.call(requests.ThreadSideCancel(thread.id, "a"))
        assert (await thread.call(requests.ThreadSideAsk(thread.id, "?", "a"))).answer == "Because."
        await thread.call(requests.ThreadSideCancel(thread.id, "b"))
        await is_cancelled("b")
