"""Sub-agents' lives: their messages, their limits and their end."""

import json
from operator import le

import psutil
import pytest
import trio

from tests.support.agent_scripts import done, spawn, until, wait
from tests.support.embedded import drive
from tests.support.mcp import Stub
from tests.support.model import Gate, call, http_error, say, stall, usage
from tests.support.model.calls import edit, run
from tests.support.waiting import eventually, wait_until
from triode.pipeline.protocol import items, notifications, requests
from triode.pipeline.protocol.extensions import AgentsList, AgentUpdated
from triode.pipeline.protocol.threads import LIMIT_REACHED


async def statuses(thread):
    return {a.path: a.status for a in (await thread.call(AgentsList(thread.id))).data}


def count_tasks(task=None):
    task = task or trio.lowlevel.current_root_task()
    return 1 + sum(count_tasks(t) for n in task.child_nurseries for t in n.child_tasks)


async def test_an_answer_comes_as_a_message_and_keeps_the_turn_going(harness, scripts):
    gate = Gate()
    found = call("call_tool", name="spawn_agent", arguments={"task_name": "a", "message": "Look."})
    scripts.script("root", call("find_tools", query="sub-agents"), found)
    scripts.script("root", lambda _: gate.open() or "It is at work.", "It found 42.")
    scripts.script("a", [gate, say("42")])
    async with drive(harness) as thread:
        turn = await thread.turn("A secret question")
    assert turn.items[0].text == "It found 42."
    assert "spawn_agent" not in scripts.last("root").tools
    assert "explorer: Read-only" in scripts.last("root").outputs[0]
    assert "/root/a completed.\n42" in scripts.last("root").text
    assert "Look." in scripts.last("a").text and "secret" not in scripts.last("a").text
    thread.check_items_are_paired()


async def test_a_fork_inherits_the_conversation_and_may_change_the_model(harness, scripts):
    forked = spawn("a", fork_turns="all", model="other")
    scripts.script("root", run("echo earlier"), [say("Delegating."), forked], done("a"), "Done.")
    scripts.script("a", "Fine.")
    async with drive(harness) as thread:
        await thread.turn("The question")
    seen = scripts.last("a")
    assert "The question" in seen.text and seen.outputs == ["earlier\n"]
    assert (seen.body["model"], scripts.last("root").body["model"]) == ("other", "scripted")


async def test_messages_go_up_down_and_across(harness, scripts):
    def tell(target, text):
        return call("send_message", target=target, message=text)

    held = Gate()
    scripts.script("root", [spawn("a"), spawn("b")], until("hello root"), tell("a", "hello a"))
    scripts.script("root", lambda _: held.open() or wait(), done("a", "b"), "Done.")
    scripts.script("a", [held, say("Not yet.")], "Read both.")
    scripts.script("b", [tell("a", "hello sibling"), tell("/root", "hello root")], "Sent.")
    async with drive(harness) as thread:
        assert (await thread.turn("go")).status == "completed"
    assert "From /root/b, an agent, not the user:\nhello sibling" in scripts.last("a").text
    assert "hello a" in scripts.last("a").text


async def test_an_idle_agent_resumes_with_its_messages_in_another_server(harness, scripts):
    note = call("send_message", target="a", message="Mind the cache.")
    scripts.script("root", spawn("a", "First task."), done("a"), note, "Done.")
    scripts.script("a", "First answer.", "Second answer.")
    async with drive(harness) as first:
        await first.turn("go")
    assert len(scripts.requests["a"]) == 1
    scripts.script("root", call("followup_task", target="a", message="Second task."))
    scripts.script("root", until("Second answer."), "Done.")
    async with drive(harness, resume=first.id) as thread:
        assert await statuses(thread) == {"/root/a": "completed"}
        assert (await thread.turn("more")).status == "completed"
        listed = await thread.call(requests.ThreadList(source_kinds=requests.ALL_SOURCES))
        assert [each.id for each in listed.data] == [first.id]
        await thread.call(requests.ThreadDelete(first.id))
    before, after = scripts.requests["a"]
    assert after.body["input"][: len(before.body["input"])] == before.body["input"]
    assert "Mind the cache." in after.texts()[-2] and after.texts()[-1] == "Second task."
    assert not list((harness.home / "subagents").iterdir())


async def test_an_ephemeral_threads_agents_remember_and_store_nothing(harness, scripts):
    again = call("followup_task", target="a", message="Again.")
    scripts.script("root", spawn("a"), done("a"), again, until("Twice."), "Done.")
    scripts.script("a", "Once.", "Twice.")
    async with drive(harness) as thread:
        thread.id = (await thread.call(requests.ThreadStart(ephemeral=True))).thread.id
        assert (await thread.turn("go")).status == "completed"
    assert "Once." in scripts.last("a").text and not (harness.home / "subagents").exists()


async def test_one_interrupt_stops_three_levels_and_all_their_commands(harness, scripts):
    def busy():
        job = run("sleep 600 & sleep 600", yield_time_ms=250)
        return [job, run("setsid sleep 600", yield_time_ms=600_000)]

    scripts.script("root", [spawn("a"), run("sleep 600", yield_time_ms=600_000)])
    scripts.script("a", [spawn("b"), *busy()])
    scripts.script("a/b", [spawn("c"), *busy()])
    scripts.script("a/b/c", [spawn("d"), *busy()])
    async with drive(harness) as thread:
        await thread.start("go")
        await eventually(lambda: len(harness.processes("sleep")) == 10)
        assert (await thread.interrupt()).status == "interrupted"
        assert harness.processes("sleep") == []
        paths = ("/root/a", "/root/a/b", "/root/a/b/c")
        assert await statuses(thread) == dict.fromkeys(paths, "interrupted")
    transcripts = list((harness.home / "subagents" / thread.id / "threads").iterdir())
    assert ['"status":"interrupted"' in path.read_text() for path in transcripts] == [True] * 3
    assert "nest at most 3 deep" in "".join(path.read_text() for path in transcripts)
    thread.check_items_are_paired()


async def test_every_exit_frees_its_slot_and_all_returns_to_baseline(harness, scripts):
    def footprint():
        own = psutil.Process()
        # The scripted model's ends of the connections are in this process too.
        theirs = [c for c in own.net_connections() if c.laddr.port == harness.model.port]
        return count_tasks(), own.num_fds() - len(theirs), len(harness.processes())

    stub = Stub(harness)
    harness.configure(stub.settings(default_tools_approval_mode="approve"))
    stop = call("interrupt_agent", target="sleeps")
    scripts.script("root", [run("true"), call("mcp__stub__env")], "Warm.", spawn("stalls"))
    scripts.script("root", spawn("answers"), done("answers"))
    scripts.script("root", spawn("fails"), until("/root/fails errored"))
    scripts.script("root", spawn("sleeps"), spawn("third"))
    scripts.script("root", lambda _: wait_until(lambda: harness.processes("sleep")) and stop)
    scripts.script("root", spawn("serves"), done("serves"), spawn("last"), wait())
    scripts.script("stalls", stall())
    scripts.script("answers", "Yes.")
    scripts.script("fails", http_error(400, "No such luck."))
    scripts.script("sleeps", run("sleep 600", yield_time_ms=600_000))
    scripts.script("serves", run("sleep 600", yield_time_ms=250), "Left it running.")
    scripts.script("last", call("mcp__stub__wait"))
    async with drive(harness, **{"agents.max_threads": 2}) as thread:
        await thread.turn("warm up")
        await eventually(lambda: not harness.processes("bash"))
        baseline = footprint()
        await thread.start("go")
        await thread.next(AgentUpdated, lambda event: event.agent.message == "stub.wait")
        await stub.receives("tools/call", 2)
        assert "No such luck." in scripts.last("root").text
        assert any("2 sub-agents are running" in text for text in scripts.last("root").outputs)
        await thread.interrupt()
        await stub.receives("notifications/cancelled")
        await eventually(lambda: all(map(le, trio.from_thread.run_sync(footprint), baseline)))

        scripts.script("root", [spawn("x"), spawn("y")], done("x", "y"), "Done.")
        scripts.script("x", "Yes.")
        scripts.script("y", "Yes.")
        assert (await thread.turn("again")).status == "completed"
    assert len(stub.received("initialize")) == 1


async def test_children_spend_the_parents_budget(harness, scripts):
    scripts.script("root", [spawn("a"), wait(), usage(input=100, output=0)])
    scripts.script("a", *([run(f"echo {n}"), usage(input=400, output=0)] for n in range(9)))
    async with drive(harness, max_tokens=1000) as thread:
        turn = await thread.turn("go")
    assert turn.error.codex_error_info == LIMIT_REACHED
    assert len(scripts.requests["a"]) == 3 and "nearly used its limit" in scripts.last("a").text
    assert thread.seen(notifications.TokenUsageUpdated)[-1].token_usage.total.total_tokens == 1300
    assert thread.seen(AgentUpdated)[-1].agent.tokens == 1200


async def test_undo_covers_what_children_wrote_and_their_patches_are_shown(harness, scripts):
    (harness.work / "f").write_text("old\n")
    scripts.script("root", spawn("a"), done("a"), "Done.")
    scripts.script("a", spawn("b"), done("a/b"), edit("f", "old", "new"), "Edited.")
    scripts.script("a/b", run("echo made > g"), "Made.")
    async with drive(harness) as thread:
        await thread.turn("go")
        assert [item.status for item in thread.items(items.FileChange)] == ["completed"]
        assert sorted((await thread.call(requests.ThreadUndo(thread.id))).restored) == ["f", "g"]
    assert (harness.work / "f").read_text() == "old\n" and not (harness.work / "g").exists()


@pytest.mark.parametrize("told", ["A message from the user follows", "The user did not want to"])
async def test_the_user_ends_a_wait_and_leaves_the_child_at_work(harness, scripts, told):
    held = Gate()
    scripts.script("root", [spawn("a"), wait()], call("list_agents"))
    scripts.script("root", lambda _: held.open() or wait(), "Done.")
    scripts.script("a", [held, say("Yes.")])
    async with drive(harness) as thread:
        await thread.start("go")
        await thread.next(
            notifications.ItemStarted, lambda e: getattr(e.item, "tool", "") == "wait"
        )
        if "message" in told:
            await thread.start("How is it going?")
        else:
            await thread.call(requests.TurnBackground(thread.id))
        assert (await thread.end()).status == "completed"
    waited, mailed = (json.loads(scripts.last("root").outputs[n]) for n in (1, 3))
    assert waited["message"].startswith(told) and not waited["timed_out"]
    assert mailed["message"].startswith("Mail follows")
    [agent] = json.loads(scripts.last("root").outputs[2])["agents"]
    assert (agent["agent_name"], agent["agent_status"]) == ("/root/a", "running")


async def test_bad_calls_name_their_cause(harness, scripts):
    mistakes = {
        "task_name takes": spawn("../up"),
        "The roles are: default, explorer": spawn("b", role="wizard"),
        "/root/a exists": spawn("A"),
        "There is no agent 'z'": call("followup_task", target="z", message="x"),
        "not your own": call("interrupt_agent", target="/root"),
        "No sub-agent of yours is running": wait(),
    }
    scripts.script("root", spawn("a"), done("a"), list(mistakes.values()), "Done.")
    scripts.script("a", "Yes.")
    async with drive(harness) as thread:
        await thread.turn("go")
    for cause, output in zip(mistakes, scripts.last("root").outputs[-len(mistakes) :], strict=True):
        assert cause in output
