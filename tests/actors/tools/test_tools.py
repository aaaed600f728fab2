"""The tool path, with real commands in the real sandbox."""

import os
import re
import shutil
from pathlib import Path

import pytest

from tests.support.embedded import drive
from tests.support.model import Gate, call, delay, freeform, raw_call
from tests.support.model.calls import edit, patch, run
from triode.pipeline.protocol import items, notifications, requests


async def outputs(harness, *replies, **overrides):
    harness.model.script(*replies, "done")
    async with drive(harness, **overrides) as thread:
        assert (await thread.turn("go")).status == "completed"
        thread.check_items_are_paired()
    assert not harness.model.rejections
    return harness.model.requests[-1].outputs


@pytest.mark.parametrize("backend", ["auto", "landlock"])
async def test_patches_and_commands_share_the_sessions_tmp(harness, backend):
    harness.configure(f'sandbox.backend = "{backend}"')
    path = f"/tmp/{os.urandom(8).hex()}/file"
    show = run(f"cat {path}")
    steps = (show, patch(f"*** Add File: {path}\n+a"), show, edit(path, "a", "b"), show)
    assert (await outputs(harness, *steps))[2::2] == ["a\n", "b\n"]
    assert not os.path.lexists(os.path.dirname(path))


@pytest.mark.parametrize("backend", ["auto", "landlock"])
def test_what_the_prompt_or_the_answer_names_in_tmp_outlasts_the_session(harness, model, backend):
    harness.configure(f'sandbox.backend = "{backend}"')
    asked, told, link, scratch = (f"/tmp/{os.urandom(8).hex()}" for _ in range(4))
    (private := harness.user_home / ".private").write_text("mine")
    script = f"mkdir '{told} x'; echo b > '{told} x/b'; ln -s {private} {link}; touch {scratch}"
    answer = f"See `{told} x` and {link}."
    model.script(patch(f"*** Add File: {asked}\n+a"), run(script), answer, run("true"), "ok")
    said = harness.exec(f"Write it to {asked}.").stderr
    harness.exec("Another session.")
    kept = {name: Path(path) for name, path in re.findall(r"You find (.*) at (.*)", said)}
    assert [*kept] == [asked, f"{told} x"]
    assert (kept[asked].read_text(), (kept[f"{told} x"] / "b").read_text()) == ("a\n", "b\n")
    assert len(os.listdir(kept[asked].parent)) == 2
    shutil.rmtree(kept[asked].parent)


async def test_a_patch_to_a_hidden_file_is_told_how_to_ask(harness):
    (path := harness.user_home / ".zshrc").write_text("a\n")
    assert f'grant: ["{path}"]' in (await outputs(harness, edit(path, "a", "b")))[0]


async def test_calls_overlap_and_are_recorded_in_call_order(harness):
    # Each waits for the one after it, so they can only finish together and in reverse.
    chain = [
        run(f"until [ -e {n + 1} ]; do sleep 0.01; done; touch {n}; echo {n}", yield_time_ms=60_000)
        for n in range(15)
    ]
    assert await outputs(harness, [*chain, run("touch 15; echo 15")]) == [
        f"{n}\n" for n in range(16)
    ]


async def test_no_more_calls_run_at_once_than_is_set(harness):
    alone = [run(f"mkdir lock && sleep 0.05 && rmdir lock && echo {n}") for n in range(3)]
    assert await outputs(harness, alone, max_parallel_tools=1) == ["0\n", "1\n", "2\n"]


async def test_a_call_starts_while_the_response_still_streams(harness, model):
    gate = Gate()
    model.script([run("echo early"), gate], "done")
    async with drive(harness) as thread:
        await thread.start("go")
        await thread.output("early")
        assert harness.records("history")[-1]["item"]["type"] == "call"
        gate.open()
        assert (await thread.end()).status == "completed"


async def test_a_patch_waits_for_earlier_calls_and_holds_later_ones(harness):
    (harness.work / "link").symlink_to("f")
    calls = [
        run("sleep 0.1; seq 10 > f"),
        edit("f", 2, "two"),
        edit("link", 9, "nine"),
        run("cat f"),
    ]
    assert (await outputs(harness, calls))[-1].split() == [
        "1",
        "two",
        "3",
        "4",
        "5",
        "6",
        "7",
        "8",
        "nine",
        "10",
    ]


@pytest.mark.parametrize(
    ("bad", "hint"),
    [
        (raw_call("exec_command", '{"cmd": "touch ran'), "not a valid JSON object"),
        (raw_call("exec_command", '{"cmd": "touch\nran"}'), "not a valid JSON object"),
        (raw_call("exec_command", "[]"), "not a valid JSON object"),
        (raw_call("exec_command", '{"cmd": "touch ran"}', cut_off=True), "cut this call off"),
        (call("exec_command", command="touch ran"), "`cmd`"),
        (call("shell", cmd="touch ran"), "exec_command"),
        (run("touch ran", workdir="nowhere"), "nowhere"),
        (call("write_stdin", session_id=7), "Unknown session"),
        (call("update_plan", plan=[{"step": "a", "status": "soon"}]), "soon"),
        (freeform("apply_patch", "no patch"), "Begin Patch"),
        (edit("missing", "a", "b"), "no such file"),
    ],
)
async def test_a_bad_call_goes_back_as_a_useful_error(harness, bad, hint):
    assert hint in (await outputs(harness, bad))[0]
    assert not (harness.work / "ran").exists()


async def test_a_flood_keeps_its_ends_its_size_and_a_capped_spill_file(harness):
    def read_spill(request):
        path = re.search(r"are in (\S+) \.\.\.", request.outputs[0])[1]
        return run(f"wc -c < {path}")

    flood = run(
        "echo START; head -c 200000000 /dev/zero | tr '\\0' x; echo FAILED-7 >&2; exit 1",
        yield_time_ms=60_000,
    )
    shown, spilled = await outputs(harness, flood, read_spill)
    assert shown.startswith("START\n") and shown.endswith("FAILED-7\n[exit code 1]")
    assert " bytes from line 2 on truncated" in shown and len(shown) < 42_000
    assert int(spilled) == 16 * 2**20


async def test_only_valid_text_reaches_the_model(harness):
    slow = r"printf '\351'; sleep 0.05; printf '\233'; sleep 0.05; printf '\252'"
    emoji = run("python -c \"print('🙂' * 999)\"", max_output_tokens=101)
    split, odd, cut = await outputs(harness, [run(slow), run(r"touch $'a\377'; ls"), emoji])
    assert (split, odd) == ("雪", "a\ufffd\n")
    assert "\ufffd" not in cut and "truncated" in cut


async def test_a_leftover_child_does_not_hold_the_call(harness):
    (output,) = await outputs(harness, run("sleep 120 & echo ready"))
    assert output.startswith("ready\n") and "stopped" in output


async def test_a_terminal_job_can_be_typed_into(harness):
    started, typed = await outputs(
        harness,
        run("read name; echo hello $name", tty=True, yield_time_ms=250),
        call("write_stdin", session_id=1, chars="you\n", yield_time_ms=30_000),
    )
    assert "session ID 1" in started
    assert "hello you" in typed and typed.endswith("[exited with code 0]")


async def test_waiting_for_a_job_costs_one_request(harness, model):
    job = run("sleep 1; echo finished; exit 4", yield_time_ms=250)
    _, waited = await outputs(harness, job, call("write_stdin", session_id=1))
    assert waited == "finished\n[exited with code 4]"
    assert len(model.requests) == 3 and "background_job" not in model.requests[-1].text


async def test_polling_a_silent_job_turns_into_one_long_wait(harness, model):
    def poll(request):
        done = "exited" in request.outputs[-1]
        return "done" if done else call("write_stdin", session_id=1, yield_time_ms=250)

    model.script(run("sleep 2", yield_time_ms=250))
    model.always(poll)
    async with drive(harness) as thread:
        await thread.turn("go")
    assert len(model.requests) <= 4


async def test_jobs_outlive_an_interrupt_and_are_stopped_one_by_one(harness, model):
    jobs = [run(f"echo {name}; sleep 300", yield_time_ms=250) for name in "ab"]
    model.script(*jobs, call("write_stdin", session_id=1), "ok")
    async with drive(harness) as thread:
        await thread.start("go")
        await model.requests_arrive(3)
        await thread.next(
            notifications.ItemStarted,
            lambda e: getattr(e.item, "source", "") == "unifiedExecInteraction",
        )
        await thread.interrupt()
        listed = (await thread.call(requests.JobsList(thread.id))).data
        assert [(job.process_id, job.tail) for job in listed] == [("1", "a\n"), ("2", "b\n")]
        assert (await thread.call(requests.JobTerminate(thread.id, "1"))).terminated
        assert len(harness.processes("sleep")) == 1
        await thread.turn("more")
        assert "Session 1 (`echo a; sleep 300`) was stopped by the user" in model.requests[-1].text
    assert not harness.processes("sleep")


async def test_a_users_own_command_is_a_turn_that_asks_no_model(harness, model):
    model.script("ok")
    async with drive(harness, sandbox_mode="read-only") as thread:
        await thread.call(requests.ThreadShellCommand(thread.id, "touch made; echo mine"))
        await thread.end()
        assert thread.items(items.CommandExecution)[0].source == "userShell"
        assert (harness.work / "made").exists() and not model.requests
        await thread.turn("see?")
    assert "mine" in model.requests[0].text


async def test_a_resumed_model_knows_that_its_jobs_ended_with_the_session(harness, model):
    model.script(run("sleep 300", yield_time_ms=1), "started", "ok")
    async with drive(harness) as thread:
        await thread.turn("go")
    async with drive(harness, resume=thread.id) as resumed:
        await resumed.turn("again")
    assert "Session 1 (`sleep 300`) ended with triode" in model.requests[-1].text


async def test_landlock_beside_a_hidden_file_reads_what_was_patched(harness, model):
    for name in (".env", "f"):
        (harness.work / name).write_text("old\n")
    model.script(run("touch new"), [delay(0.2), edit("f", "old", "new")], run("cat f .env"), "ok")
    async with drive(
        harness, **{"sandbox.backend": "landlock", "sandbox.deny_read": [".env"]}
    ) as thread:
        await thread.turn("go")
    read = model.requests[-1].outputs[-1]
    assert (harness.work / "new").exists()
    assert read.startswith("new\n") and "old" not in read


@pytest.mark.parametrize("small", [False, True])
async def test_without_the_shell_tool_no_command_is_offered_or_run(harness, model, small):
    harness.configure(f"features.shell_tool = false\nmodels.scripted.small = {str(small).lower()}")
    model.script(run("touch made"), "ok")
    async with drive(harness, sandbox_mode="workspace-write") as thread:
        await thread.turn("go")
    offered = {tool.get("name") for tool in model.requests[0].body.get("tools", ())}
    assert not offered & {"exec_command", "write_stdin"} and not (harness.work / "made").exists()
    assert "Unknown tool" in model.requests[1].outputs[0]


async def test_gemini_is_asked_for_a_found_tools_arguments_as_text(harness, model):
    plan = '{"plan": [{"step": "Look", "status": "pending"}]}'
    through = call("call_tool", name="update_plan", arguments=plan)
    direct = raw_call("update_plan", plan)
    first, second = await outputs(harness, [through, direct], model="gemini-flash-latest")
    declared = model.requests[0].tools["call_tool"]["parameters"]["properties"]["arguments"]
    assert (declared["type"], first) == ("string", second)


async def test_a_small_model_has_agents_md_in_its_instructions_and_only_the_task_after(harness):
    harness.configure("models.scripted.small = true")
    (harness.work / "AGENTS.md").write_text("RULES " * 1000)
    await outputs(harness)
    [seen] = harness.model.requests
    assert "RULES" in seen.instructions and len(seen.instructions) < 2500
    assert (seen.texts(), list(seen.tools)) == (["go"], ["exec_command"])
