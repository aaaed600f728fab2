"""Keeping a long turn inside the window."""

import itertools
import re

import pytest

from tests.support.agent_scripts import AgentScripts, done, spawn
from tests.support.embedded import drive
from tests.support.model import Gate, call, compaction, http_error, say, stall, think
from tests.support.model.calls import edit, patch, run
from triode.pipeline.protocol import items, notifications, requests
from triode.pipeline.protocol.items import TextInput


def worker(steps, summary="SUMMARY", size=2000):
    """A model that reads `steps` different large outputs, and summarises when asked to."""
    count = itertools.count()

    def reply(request):
        if request.asks_for_summary:
            return summary
        step = next(count)
        return run(f"echo step{step}; seq 10000 | head -c {size}") if step < steps else "done"

    return reply


def compactions(thread):
    return [item for item in thread.items(items.ContextCompaction) if item.tokens_after]


async def test_what_matters_outlasts_a_slow_summary_that_names_only_the_old_task(harness, model):
    (harness.work / "AGENTS.md").write_text("RULES")
    (harness.work / "notes.txt").write_text("a\n")
    gate, work, summaries = Gate(), worker(30, size=1200), []

    def reply(request):
        if not request.asks_for_summary:
            return work(request)
        summaries.append(len(model.requests))
        return [gate, say("RED was done.")]

    plan = call("update_plan", plan=[{"step": "PLANNED", "status": "in_progress"}])
    model.script("finished", [plan, run("cat notes.txt"), edit("notes.txt", "a", "b")])
    model.always(reply)
    async with drive(harness, model_context_window=10_000) as thread:
        await thread.turn("task RED")
        await thread.start("task BLUE")
        await thread.next(
            notifications.ItemStarted, lambda e: isinstance(e.item, items.ContextCompaction)
        )
        assert len(model.requests) > summaries[0] + 1, "the turn went on meanwhile"
        await thread.call(requests.TurnSteer(thread.id, thread.turn_id, (TextInput("GREEN"),)))
        gate.open()
        assert (await thread.end()).status == "completed"
    asked, before = model.requests[summaries[0] - 1], model.requests[summaries[0] - 3]
    assert (asked.tools, asked.instructions) == (before.tools, before.instructions)
    assert asked.body["input"][:-1] == before.body["input"][: len(asked.body["input"]) - 1]
    after = model.requests[-1]
    assert [text for text in after.texts("user") if not text.startswith("<")] == [
        "task BLUE",
        "GREEN",
    ]
    for kept in ("RULES", "PLANNED", "Files read: notes.txt", "Files changed: notes.txt", "step29"):
        assert kept in after.text + "".join(after.outputs)
    assert any("nearly full" in request.text for request in model.requests)
    assert not model.rejections


@pytest.mark.parametrize(
    "summary", ["", "x" * 40_000, http_error(400, "no")], ids=["empty", "huge", "error"]
)
async def test_a_useless_summary_falls_back_to_a_trim(harness, model, summary):
    model.always(worker(30, say(summary) if isinstance(summary, str) else summary))
    async with drive(harness, model_context_window=8000) as thread:
        assert (await thread.turn("go")).status == "completed"
    summaries = sum(request.asks_for_summary for request in model.requests)
    # The turn can end while its last summary is being written, depending on the prompt's size.
    assert 1 <= len(compactions(thread)) <= summaries <= min(8, len(compactions(thread)) + 1)
    assert all(len(request.raw) < 40_000 for request in model.requests)
    assert any("trimmed" in warning for warning in thread.warnings())


async def test_an_overflow_compacts_retries_and_lowers_the_window(harness, model):
    model.always(worker(25, size=4000))
    async with drive(harness) as thread:
        await thread.turn("seed")
        model.max_request_bytes = 32_000
        model.always(worker(25, size=4000))
        assert (await thread.turn("go on")).status == "completed"
    assert len(model.rejections) <= 12 and "go on" in model.requests[-1].texts("user")


async def test_one_result_too_large_for_the_provider_is_clipped(harness, model):
    model.max_request_bytes = 25_000
    model.always(worker(1, size=39_000))
    async with drive(harness) as thread:
        assert (await thread.turn("go")).status == "completed"
    assert "truncated" in model.requests[-1].outputs[0]


async def test_input_that_can_never_fit_fails_soon_and_leaves_the_thread_usable(harness, model):
    model.max_request_bytes = 30_000
    model.always(worker(0))
    async with drive(harness) as thread:
        turn = await thread.turn("x" * 50_000)
        assert turn.error.codex_error_info == "contextWindowExceeded" and len(model.requests) <= 3
        assert (await thread.turn("something short")).status == "completed"


async def test_on_demand_with_a_focus_and_history_changes_only_on_success(harness, model):
    model.script(run("echo OLD"), "one", stall(), "two", "SUMMARY", "three")
    async with drive(harness) as thread:
        await thread.turn("first")
        await thread.call(requests.ThreadCompactStart(thread.id))
        await model.requests_arrive(3)
        thread.turn_id = (await thread.next(notifications.TurnStarted)).turn.id
        await thread.interrupt()
        await thread.turn("second")
        assert model.requests[-1].outputs == ["OLD\n"]
        await thread.call(requests.ThreadCompactStart(thread.id, "the tests"))
        await thread.end()
        thread.check_items_are_paired()
    assert "the tests" in model.requests[-1].texts("user")[-1]
    async with drive(harness, resume=thread.id) as resumed:
        await resumed.turn("third")
    assert "SUMMARY" in model.requests[-1].text and not model.requests[-1].outputs


@pytest.mark.parametrize("remote", [compaction("SEALED"), http_error(400, "no"), "an answer"])
async def test_a_providers_own_compaction_is_tried_first_and_outlasts_a_switch(
    harness, model, remote
):
    harness.configure(f'model_providers.other = {{ base_url = "{model.url}", wire_api = "chat" }}')
    model.script(run("seq 500"), "one", remote)
    model.always("SUMMARY")
    async with drive(harness, **{"models.scripted.remote_compaction": True}) as thread:
        await thread.turn("FIRST")
        await thread.call(requests.ThreadCompactStart(thread.id))
        await thread.end()
        await thread.turn("second")
        sealed = b"SEALED" in model.requests[-1].raw
        assert sealed != any(request.asks_for_summary for request in model.requests)
        assert (await thread.turn("third", model_provider="other", model="m")).status == "completed"
    assert b"SEALED" not in model.requests[-1].raw
    assert ("FIRST" if sealed else "SUMMARY") in model.requests[-1].texts("user")[0]


async def test_one_call_too_large_for_the_provider_does_not_end_the_thread(harness, model):
    model.max_request_bytes = 25_000
    model.script(run(f": {'x' * 40_000}"))
    model.always(worker(0))
    async with drive(harness) as thread:
        assert (await thread.turn("go")).status == "completed"
    assert "go" in model.requests[-1].texts("user")


async def test_results_that_overflow_a_known_window_are_clipped_before_they_are_sent(
    harness, model
):
    model.script([run(f"seq {n} 9000") for n in range(8)], "done")
    async with drive(harness, model_context_window=8000) as thread:
        await thread.turn("go")
    assert len(model.requests[-1].outputs) == 8 and len(model.requests[-1].raw) < 32_000


async def test_an_unfinished_request_outlasts_compactions_and_stays_marked_as_stopped(
    harness, model
):
    model.script(run("seq 500"), stall())
    model.always("SUMMARY")
    async with drive(harness) as thread:
        await thread.start("task RED")
        await model.requests_arrive(2)
        await thread.interrupt()
        for _ in range(2):
            await thread.call(requests.ThreadCompactStart(thread.id))
            await thread.end()
        await thread.turn("task BLUE")
    red, stopped, blue = model.requests[-1].texts("user")[-3:]
    assert (red, blue) == ("task RED", "task BLUE") and "interrupted" in stopped


async def test_short_runs_do_not_each_pay_for_a_summary_that_they_drop(harness, model):
    model.always(worker(4, summary=stall(), size=6400))
    async with drive(harness, model_context_window=10_000) as thread:
        await thread.turn("go")
    assert "nearly full" in next(r.text for r in reversed(model.requests) if not r.asks_for_summary)
    model.always(worker(0))
    async with drive(harness, resume=thread.id, model_context_window=10_000) as resumed:
        await resumed.turn("more")
    assert compactions(resumed) and "SUMMARY" in model.requests[-1].text


async def test_claudes_thinking_is_not_sent_after_the_history_that_it_was_bound_to(harness, model):
    harness.configure(wire="anthropic")
    steps = iter(range(12))

    def reply(request):
        if "call no tools" in request.texts("user")[-1]:
            return "SUMMARY"
        prefix = str(len(request.text.split("SUMMARY")))
        if any(entry.text != prefix for entry in request.entries if entry.kind == "reasoning"):
            model.rejections.append("thinking is bound to a different conversation")
        step = next(steps, None)
        work = "done" if step is None else run(f"echo {step}; seq 10000 | head -c 2000")
        return [think("Hm.", signature=prefix), work]

    model.always(reply)
    async with drive(harness, model="claude-opus-5-6", model_context_window=9000) as thread:
        assert (await thread.turn("go")).status == "completed"
    assert compactions(thread) and not model.rejections


async def test_a_summary_lists_the_files_that_commands_wrote(harness, model):
    (harness.work / ".gitignore").write_text("*.o\n")
    model.script(run("echo a > earlier.txt"), "done")
    async with drive(harness) as first:
        await first.turn("one")
    model.script(run("echo b > now.txt; touch built.o"))
    model.always(worker(30, size=1200))
    async with drive(harness, resume=first.id, model_context_window=10_000) as thread:
        await thread.turn("two")
    assert "Files changed: earlier.txt, now.txt\n" in model.requests[-1].text


@pytest.mark.parametrize("setting", ["", "undo.enabled = false"])
async def test_a_summary_lists_the_files_that_sub_agents_patched(harness, model, setting):
    harness.configure(setting)
    (harness.work / ".gitignore").write_text("local.cfg\n")
    scripts, work = AgentScripts(model), worker(12, size=4000)
    scripts.script("root", spawn("a"), done("a"), *[work] * 40)
    added = patch("*** Add File: new.py\n+a\n*** Add File: local.cfg\n+b")
    scripts.script("a", added, edit("missing.py", "a", "b"), "Done.")
    async with drive(harness, model_context_window=10_000) as thread:
        assert (await thread.turn("go")).status == "completed"
    [listed] = re.findall("Files changed: (.*)", scripts.last("root").text)
    assert sorted(listed.split(", ")) == ["local.cfg", "new.py"]
