"""Several clients on one server."""

import pytest
import trio
from msgspec.structs import replace

from tests.support.clients import open_clients
from tests.support.model import Gate, call, say, stall, unfinished
from tests.support.model.calls import run
from tests.support.waiting import eventually
from triode.actors.server import peer, threads
from triode.actors.system.streams import Lines
from triode.pipeline.errors import TriodeError
from triode.pipeline.protocol import commands, handshake, items, questions, queue, requests
from triode.pipeline.protocol import notifications as news
from triode.pipeline.protocol.base import ProtocolError


def told(driver):
    """Each message as this client would show it: what it was given whole, and what streamed."""
    stored = [item for turn in driver.opened.thread.turns for item in turn.items]
    texts = [[item.id, item.text] for item in stored if isinstance(item, items.AgentMessage)]
    for event in driver.events:
        match event:
            case news.ItemStarted(item=items.AgentMessage() as item):
                texts.append([item.id, item.text])
            case news.AgentMessageDelta():
                assert texts[-1][0] == event.item_id
                texts[-1][1] += event.delta
    return [text for _, text in texts]


async def test_clients_that_join_at_any_moment_miss_nothing_and_see_nothing_twice(harness, model):
    messages = [[f"{m}.{n} " for n in range(20)] for m in range(60)]
    model.script([*(say(*pieces) for pieces in messages), gate := Gate(), say("End.")])
    async with open_clients(harness) as clients:
        first = await clients.join()
        await first.start("Talk.")
        await first.next(news.TurnStarted)
        watchers = [await clients.join(first.id) for _ in range(20)]
        gate.open()
        for watcher in (first, *watchers):
            await watcher.end()
            assert told(watcher) == [*map("".join, messages), "End."]


async def test_a_newcomer_gets_open_items_with_their_text_so_far(harness, model):
    model.script([run("echo early; sleep 99"), unfinished(say("Half ", "a thought")), stall()])
    async with open_clients(harness) as clients:
        first = await clients.join()
        await first.start("Go.")
        await first.output("early")
        if "thought" not in "".join(told(first)):
            await first.output("thought")
        late = await clients.join(first.id)
        late.turn_id = late.opened.thread.turns[-1].id
        await late.interrupt()

    assert late.opened.thread.status.type == "active"
    assert sorted(d.delta for d in late.seen(news.Delta)) == ["Half a thought", "early\n"]
    late.check_items_are_paired()


async def test_a_waiting_approval_survives_its_client_and_any_watcher_may_answer(harness, model):
    model.script(run("touch approved"), "Done.")
    async with open_clients(harness) as clients:
        first = await clients.join(approval_policy="untrusted")
        await first.start("Go.")
        asked = await first.question()
        first.disconnect()
        second, third = await clients.join(first.id), await clients.join(first.id)
        assert second.opened.thread.status.active_flags == ("waitingOnApproval",)
        assert (await second.question()).id == asked.id
        (await third.question()).reply.send(questions.Approval("accept"))

        assert (await second.next(news.QuestionResolved)).request_id == asked.id
        assert (await second.end()).status == "completed"
    assert (harness.work / "approved").exists()


async def test_a_dynamic_tool_is_asked_only_of_the_client_that_runs_the_turn(harness, model):
    model.script(call("mine"), "Done.")
    tool = {"type": "function", "name": "mine", "description": "", "inputSchema": {}}
    async with open_clients(harness) as clients:
        owner = await clients.join(dynamic_tools=(tool,))
        watcher = await clients.join(owner.id)
        await owner.start("Go.")
        (asked := await owner.question()).reply.send(questions.DynamicToolResult(True, ()))
        await watcher.end()
    assert not watcher.seen(type(asked))


async def test_callers_of_one_thread_do_not_inherit_each_others_variables_or_rights(harness, model):
    def caller(name, **overrides):
        return replace(harness.caller(**overrides), env=harness.env | {"WHO": name})

    probe = run('echo "$WHO ${TRIODE_SANDBOX:-free}"')
    model.script([gate := Gate(), probe], "One.", probe, "Two.", probe, "Three.")
    async with open_clients(harness) as clients:
        bold = await clients.join(caller=caller("bold", sandbox_mode="danger-full-access"))
        await bold.start("Go.")
        await model.requests_arrive(1)
        wary = await clients.join(bold.id, caller=replace(caller("wary"), overrides={}))
        gate.open()
        for driver in (wary, bold):
            await bold.end()
            await driver.start("Again.")
        await bold.end()
    outputs = [item.aggregated_output for item in bold.items(items.CommandExecution)]
    assert outputs == ["bold free\n", "wary read-only\n", "bold free\n"]


async def test_a_watcher_lends_no_rights_and_a_switch_of_model_holds_for_all(harness, model):
    probe = run('echo "${TRIODE_SANDBOX:-free}"')
    model.script([gate := Gate(), say("One.")], probe, "Two.", probe, "Three.")
    async with open_clients(harness) as clients:
        wary = await clients.join(caller=harness.caller(sandbox_mode="read-only", model="first"))
        await wary.start("Go.")
        await model.requests_arrive(1)
        await wary.client.call(queue.QueueAdd(wary.id, "id", (items.TextInput("Next."),)))
        bold = await clients.join(wary.id, caller=harness.caller(sandbox_mode="danger-full-access"))
        await bold.client.call(requests.JobsList(wary.id))
        gate.open()
        await wary.end()
        await wary.end()
        await bold.client.call(requests.ThreadSettingsUpdate(wary.id, model="second"))
        await wary.start("Again.")
        await wary.end()
    outputs = [item.aggregated_output for item in wary.items(items.CommandExecution)]
    assert outputs == ["read-only\n"] * 2
    assert [each.body["model"] for each in model.requests] == ["first"] * 3 + ["second"] * 2


async def test_a_side_question_lends_no_rights_to_a_queued_turn(harness, model):
    probe = run('echo "${TRIODE_SANDBOX:-free}"')
    model.script([gate := Gate(), say("One.")], "Because.", probe, "Two.")
    async with open_clients(harness) as clients:
        wary = await clients.join(caller=harness.caller(sandbox_mode="read-only"))
        await wary.start("Go.")
        await model.requests_arrive(1)
        await wary.call(queue.QueueAdd(wary.id, "id", (items.TextInput("Next."),)))
        bold = await clients.join(wary.id, caller=harness.caller(sandbox_mode="danger-full-access"))
        await bold.call(requests.ThreadSideAsk(wary.id, "Why?"))
        gate.open()
        await wary.end()
        await wary.end()
    assert model.requests[-1].outputs == ["read-only\n"]


async def test_two_clients_from_the_same_shell_keep_their_own_rights(harness, model):
    model.script(run('echo "${TRIODE_SANDBOX:-free}"'), "Done.")
    async with open_clients(harness) as clients:
        wary = await clients.join(sandbox="read-only")
        await clients.join(wary.id, sandbox="danger-full-access")
        await wary.turn("Go.")
    assert model.requests[-1].outputs == ["read-only\n"]


async def test_a_lost_exec_ends_its_turn_and_jobs_although_others_watch(harness, model):
    model.script(run("sleep 99", yield_time_ms=250), [unfinished(say("Half")), stall()])
    async with open_clients(harness) as clients:
        runner = await clients.join(stays=True)
        watcher = await clients.join(runner.id)
        await runner.start("Go.")
        await watcher.output("Half")
        runner.disconnect()

        assert (await watcher.end()).status == "interrupted"
        await watcher.next(news.JobsUpdated, lambda event: not event.data)


async def test_a_thread_unloads_once_it_has_no_turn_no_job_and_no_subscriber(
    harness, model, monkeypatch
):
    monkeypatch.setattr(threads, "IDLE_SECONDS", 0.05)
    job = run("until [ -e enough ]; do sleep 0.01; done", yield_time_ms=250)
    model.script(job, "It runs on.")
    async with open_clients(harness) as clients:
        leaver, bystander = await clients.join(), await clients.join()
        await leaver.start("Go.")
        leaver.disconnect()
        await bystander.next(news.ThreadStatusChanged, lambda event: event.status.type == "idle")
        await trio.sleep(0.2)
        assert leaver.id in clients.server.threads.loaded
        (harness.work / "enough").touch()

        assert (await bystander.next(news.ThreadClosed)).thread_id == leaver.id
        assert list(clients.server.threads.loaded) == [bystander.id]


async def test_a_client_that_stops_reading_slows_nobody_and_is_dropped_with_a_reason(
    harness, model, monkeypatch
):
    monkeypatch.setattr(peer, "MAX_UNREAD_BYTES", 2**20)
    monkeypatch.setattr(peer, "MAX_BEHIND_SECONDS", 0)
    model.script([say("x" * 20_000) for _ in range(100)])
    async with open_clients(harness) as clients:
        reader = await clients.join()
        sleeper = Lines(stream := clients.connect(), stream)
        hello = b'{"id":1,"method":"initialize","params":{"clientInfo":{"name":"","version":""}}}'
        resume = b'{"id":2,"method":"thread/resume","params":{"threadId":"%s"}}'
        for request in (hello, resume % reader.id.encode()):
            await sleeper.send([request])
            await sleeper.receive()

        assert (await reader.turn("Talk.")).status == "completed"
        assert len(reader.items(items.AgentMessage)) == 100
        assert (await reader.call(handshake.ServerStatusRead())).clients == 0
        rest = []
        while messages := await sleeper.receive():
            rest += messages
    assert b'"code":-32001' in rest[-1] and b"behind" in rest[-1]


async def test_past_the_limit_of_open_requests_the_rest_are_refused(harness, monkeypatch, nursery):
    monkeypatch.setattr(peer, "MAX_OPEN_REQUESTS", 2)
    monkeypatch.setattr(peer, "_STUCK_SECONDS", 0.01)
    waiting = commands.CommandExec(("sleep", "99"), disable_timeout=True)
    monkeypatch.setattr(peer, "_ANSWERING_SECONDS", 0.01)
    async with open_clients(harness) as clients:
        client = await clients.join()

        async def cut_short():
            with pytest.raises(TriodeError, match="lost"):
                await client.call(waiting)

        for _ in range(2):
            nursery.start_soon(cut_short)
        await eventually(lambda: len(harness.processes("sleep")) == 2)
        with pytest.raises(ProtocolError, match="overloaded") as refusal:
            await client.call(requests.ThreadLoadedList())
        assert refusal.value.code == -32001
        client.disconnect()
        await eventually(lambda: not harness.processes("sleep"))
