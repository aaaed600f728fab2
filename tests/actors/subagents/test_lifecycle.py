"""Sub-agents' lives: their mail, their limits and their end."""

import json
from operator import le

import psutil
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


async def test_an_answer_comes_as_mail_and_keeps_the_turn_going(harness, crew):
    gate = Gate()
    found = call("call_tool", name="spawn_agent", arguments={"task_name": "a", "message": "Look."})
    crew.script("root", call("tool_search", query="sub-agents"), found)
    crew.script("root", lambda _: gate.open() or "It is at work.", "It found 42.")
    crew.script("a", [gate, say("42")])
    async with drive(harness) as thread:
        turn = await thread.turn("A secret question")
    assert turn.items[0].text == "It found 42."
    assert "spawn_agent" not in crew.last("root").tools
    assert "explorer: Read-only" in crew.last("root").outputs[0]
    assert "/root/a completed.\n42" in crew.last("root").text
    assert "Look." in crew.last("a").text and "secret" not in crew.last("a").text
    thread.check_items_are_paired()


async def test_a_fork_inherits_the_conversation_and_may_change_the_model(harness, crew):
    forked = spawn("a", fork_turns="all", model="other")
    crew.script("root", run("echo earlier"), [say("Delegating."), forked], done("a"), "Done.")
    crew.script("a", "Fine.")
    async with drive(harness) as thread:
        await thread.turn("The question")
    seen = crew.last("a")
    assert "The question" in seen.text and seen.outputs == ["earlier\n"]
    assert (seen.body["model"], crew.last("root").body["model"]) == ("other", "scripted")


async def test_messages_go_up_down_and_across(harness, crew):
    def tell(target, text):
        return call("send_message", target=target, message=text)

    held = Gate()
    crew.script("root", [spawn("a"), spawn("b")], until("hello root"), tell("a", "hello a"))
    crew.script("root", lambda _: held.open() or wait(), done("a", "b"), "Done.")
    crew.script("a", [held, say("Not yet.")], "Read both.")
    crew.script("b", [tell("a", "hello sibling"), tell("/root", "hello root")], "Sent.")
    async with drive(harness) as thread:
        assert (await thread.turn("go")).status == "completed"
    assert "From /root/b, an agent, not the user:\nhello sibling" in crew.last("a").text
    assert "hello a" in crew.last("a").text


async def test_an_idle_agent_resumes_with_its_mail_in_another_server(harness, crew):
    note = call("send_message", target="a", message="Mind the cache.")
    crew.script("root", spawn("a", "First task."), done("a"), note, "Done.")
    crew.script("a", "First answer.", "Second answer.")
    async with drive(harness) as first:
        await first.turn("go")
    assert len(crew.requests["a"]) == 1
    crew.script("root", call("followup_task", target="a", message="Second task."))
    crew.script("root", until("Second answer."), "Done.")
    async with drive(harness, resume=first.id) as thread:
        assert await statuses(thread) == {"/root/a": "completed"}
        assert (await thread.turn("more")).status == "completed"
        listed = await thread.call(requests.ThreadList(source_kinds=requests.ALL_SOURCES))
        assert [each.id for each in listed.data] == [first.id]
        await thread.call(requests.ThreadDelete(first.id))
    before, after = crew.requests["a"]
    assert after.body["input"][: len(before.body["input"])] == before.body["input"]
    assert "Mind the cache." in after.texts()[-2] and after.texts()[-1] == "Second task."
    assert not list((harness.home / "subagents").iterdir())


async def test_an_ephemeral_threads_agents_remember_and_store_nothing(harness, crew):
    again = call("followup_task", target="a", message="Again.")
    crew.script("root", spawn("a"), done("a"), again, until("Twice."), "Done.")
    crew.script("a", "Once.", "Twice.")
    async with drive(harness) as thread:
        thread.id = (await thread.call(requests.ThreadStart(ephemeral=True))).thread.id
        assert (await thread.turn("go")).status == "completed"
    assert "Once." in crew.last("a").text and not (harness.home / "subagents").exists()


async def test_one_interrupt_stops_three_levels_and_all_their_commands(harness, crew):
    def busy():
        job = run("sleep 600 & sleep 600", yield_time_ms=250)
        return [job, run("setsid sleep 600", yield_time_ms=600_000)]

    crew.script("root", [spawn("a"), run("sleep 600", yield_time_ms=600_000)])
    crew.script("a", [spawn("b"), *busy()])
    crew.script("a/b", [spawn("c"), *busy()])
    crew.script("a/b/c", [spawn("d"), *busy()])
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


async def test_every_exit_frees_its_slot_and_all_returns_to_baseline(harness, crew):
    def footprint():
        own = psutil.Process()
        # The scripted model's ends of the connections are in this process too.
        theirs = [c for c in own.net_connections() if c.laddr.port == harness.model.port]
        return count_tasks(), own.num_fds() - len(theirs), len(harness.processes())

    stub = Stub(harness)
    harness.configure(stub.settings(default_tools_approval_mode="approve"))
    stop = call("interrupt_agent", target="sleeps")
    crew.script("root", [run("true"), call("mcp__stub__env")], "Warm.", spawn("stalls"))
    crew.script("root", spawn("answers"), done("answers"))
    crew.script("root", spawn("fails"), until("/root/fails errored"))
    crew.script("root", spawn("sleeps"), spawn("third"))
    crew.script("root", lambda _: wait_until(lambda: harness.processes("sleep")) and stop)
    crew.script("root", spawn("serves"), done("serves"), spawn("last"), wait())
    crew.script("stalls", stall())
    crew.script("answers", "Yes.")
    crew.script("fails", http_error(400, "No such luck."))
    crew.script("sleeps", run("sleep 600", yield_time_ms=600_000))
    crew.script("serves", run("sleep 600", yield_time_ms=250), "Left it running.")
    crew.script("last", call("mcp__stub__wait"))
    async with drive(harness, **{"agents.max_threads": 2}) as thread:
        await thread.turn("warm up")
        await eventually(lambda: not harness.processes("bash"))
        baseline = footprint()
        await thread.start("go")
        await thread.next(AgentUpdated, lambda event: event.agent.message == "stub.wait")
        await stub.receives("tools/call", 2)
        assert "No such luck." in crew.last("root").text
        assert any("2 sub-agents are running" in text for text in crew.last("root").outputs)
        await thread.interrupt()
        await stub.receives("notifications/cancelled")
        await eventually(lambda: all(map(le, trio.from_thread.run_sync(footprint), baseline)))

        crew.script("root", [spawn("x"), spawn("y")], done("x", "y"), "Done.")
        crew.script("x", "Yes.")
        crew.script("y", "Yes.")
        assert (await thread.turn("again")).status == "completed"
    assert len(stub.received("initialize")) == 1


async def test_children_spend_the_parents_budget(harness, crew):
    crew.script("root", [spawn("a"), wait(), usage(input=100, output=0)])
    crew.script("a", *([run(f"echo {n}"), usage(input=400, output=0)] for n in range(9)))
    async with drive(harness, max_tokens=1000) as thread:
        turn = await thread.turn("go")
    assert turn.error.codex_error_info == LIMIT_REACHED
    assert len(crew.requests["a"]) == 3 and "nearly used its limit" in crew.last("a").text
    assert thread.seen(notifications.TokenUsageUpdated)[-1].token_usage.total.total_tokens == 1300
    assert thread.seen(AgentUpdated)[-1].agent.tokens == 1200


async def test_undo_covers_what_children_wrote_and_their_patches_are_shown(harness, crew):
    (harness.work / "f").write_text("old\n")
    crew.script("root", spawn("a"), done("a"), "Done.")
    crew.script("a", spawn("b"), done("a/b"), edit("f", "old", "new"), "Edited.")
    crew.script("a/b", run("echo made > g"), "Made.")
    async with drive(harness) as thread:
        await thread.turn("go")
        assert [item.status for item in thread.items(items.FileChange)] == ["completed"]
        assert sorted((await thread.call(requests.ThreadUndo(thread.id))).restored) == ["f", "g"]
    assert (harness.work / "f").read_text() == "old\n" and not (harness.work / "g").exists()


async def test_steering_ends_a_wait_and_leaves_the_child_at_work(harness, crew):
    held = Gate()
    crew.script("root", [spawn("a"), wait()], call("list_agents"))
    crew.script("root", lambda _: held.open() or wait(), "Done.")
    crew.script("a", [held, say("Yes.")])
    async with drive(harness) as thread:
        await thread.start("go")
        await thread.next(
            notifications.ItemStarted, lambda e: getattr(e.item, "tool", "") == "wait"
        )
        await thread.start("How is it going?")
        assert (await thread.end()).status == "completed"
    [agent] = json.loads(crew.last("root").outputs[2])["agents"]
    assert (agent["agent_name"], agent["agent_status"]) == ("/root/a", "running")


async def test_bad_calls_name_their_cause(harness, crew):
    mistakes = {
        "task_name takes": spawn("../up"),
        "The roles are: default, explorer": spawn("b", role="wizard"),
        "/root/a exists": spawn("A"),
        "There is no agent 'z'": call("followup_task", target="z", message="x"),
        "not your own": call("interrupt_agent", target="/root"),
        "No sub-agent of yours is running": wait(),
    }
    crew.script("root", spawn("a"), done("a"), list(mistakes.values()), "Done.")
    crew.script("a", "Yes.")
    async with drive(harness) as thread:
        await thread.turn("go")
    for cause, output in zip(mistakes, crew.last("root").outputs[-len(mistakes) :], strict=True):
        assert cause in output
