"""Features that were built apart, used at once."""

import pytest

from tests.support.agent_scripts import AgentScripts, done, spawn
from tests.support.batch import Batch
from tests.support.embedded import drive
from tests.support.extensions import Recorder, answering, hook, skill, use, write_hooks
from tests.support.mcp import Stub
from tests.support.model import Gate, call, say, think
from tests.support.model.calls import edit, run
from triode.pipeline.protocol import items, requests
from triode.pipeline.protocol.items import TextInput


@pytest.mark.parametrize(("skills", "wire"), [(0, "responses"), (60, "responses"), (60, "chat")])
async def test_skills_notes_and_a_server_share_a_small_first_request(harness, model, skills, wire):
    for number in range(skills):
        skill(harness.home / "skills", f"chore-{number}", f"Tidies shelf {number}. " * 10)
    harness.configure(
        Stub(harness).settings(required=True, enabled_tools=["env", "reply", "wait"]), wire
    )
    model.script(use("save_memory", note="Tests run with `make check`. " * 8), "Saved.", "Hello.")
    for prompt in ("Remember it.", "hi"):
        async with drive(harness, model="gpt-5.2-codex") as thread:  # It also gets a patch grammar.
            await thread.turn(prompt)
    first = model.requests[-1]
    assert len(first.raw) < 8000
    assert "make check" in first.text and "- stub" in first.text
    assert "chore-0" in first.text if skills else "mcp__stub__env" in first.tools


async def test_the_time_zone_is_the_callers(harness, model):
    harness.env["TZ"] = "Asia/Tokyo"
    model.script("Hello.")
    async with drive(harness) as thread:
        await thread.turn("hi")
    assert "JST (UTC+0900)" in model.requests[0].text


def test_a_later_process_undoes_and_redoes_what_hooked_sub_agents_wrote(harness, model):
    (harness.work / "f").write_text("old\n")
    recorder, scripts = Recorder(harness), AgentScripts(model)
    once = hook("""grep -q '"stop_hook_active": *true' || { echo Add g too. >&2; exit 2; }""")
    write_hooks(harness.home, SubagentStart=recorder.hook, SubagentStop=once)
    scripts.script("root", spawn("a"), done("a"), "Done.")
    scripts.script("a", edit("f", "old", "new"), "Edited.", run("echo made > g"), "Made.")
    harness.exec("Go.")
    assert "Add g too." in scripts.last("a").text and "Edited." not in scripts.last("root").text
    assert len(recorder.inputs()) == 1
    (harness.work / "mine").write_text("kept")
    harness.run("undo")
    assert {f.name: f.read_text() for f in harness.work.glob("[!.]*")} == {
        "f": "old\n",
        "mine": "kept",
    }
    harness.run("redo")
    assert [(harness.work / name).read_text() for name in "fg"] == ["new\n", "made\n"]


async def test_steering_and_hooks_outlast_a_compaction_and_a_change_of_provider(harness, model):
    harness.configure(
        f'model_providers.other = {{ base_url = "{model.url}", wire_api = "anthropic" }}'
    )
    recorder, gate = Recorder(harness), Gate()
    write_hooks(
        harness.home,
        SessionStart=hook("echo HOUSE RULES"),
        UserPromptSubmit=recorder.hook,
        PreCompact=recorder.hook,
        PostCompact=recorder.hook,
    )
    model.script([think("Hm."), run("seq 2000")], "Counted.", [gate, say("SUMMARY")])
    model.always("Noted.")
    async with drive(harness) as thread:
        await thread.turn("Count.")
        await thread.call(requests.ThreadCompactStart(thread.id))
        await model.requests_arrive(3)
        await thread.call(requests.TurnStart(thread.id, input=(TextInput("STEERED"),)))
        gate.open()
        while len(thread.items(items.AgentMessage)) < 2:
            await thread.end()
    async with drive(harness, resume=thread.id) as thread:
        ended = await thread.turn("Go on.", model_provider="other", model="claude-opus-5-6")
    assert ended.status == "completed" and not model.rejections
    steered, last = model.requests[-2:]
    assert [steered.text.count(t) for t in ("SUMMARY", "STEERED", "HOUSE RULES")] == [1, 1, 1]
    assert last.wire == "anthropic" and last.text.count("STEERED") == 1 and "SUMMARY" in last.text
    assert [each.get("prompt", each["hook_event_name"]) for each in recorder.inputs()] == [
        *("Count.", "PreCompact", "PostCompact", "STEERED", "Go on.")
    ]


async def test_in_plan_mode_neither_a_worker_nor_a_hook_opens_a_writing_tool(harness, model):
    stub, scripts = Stub(harness), AgentScripts(model)
    harness.configure(stub.settings(default_tools_approval_mode="approve"))
    allow = {"permissionDecision": "allow"}
    write_hooks(harness.home, PreToolUse=answering(hookSpecificOutput=allow))
    scripts.script("root", use("mcp__stub__erase"), spawn("a", role="worker"), done("a"), "A plan.")
    scripts.script("a", [use("mcp__stub__erase"), use("mcp__stub__env")], "Looked.")
    async with drive(harness, collaboration_mode="plan") as thread:
        await thread.turn("Plan it.")
        assert stub.calls() == ["env"]
        assert "plan mode" in scripts.last("a").outputs[0].lower()


def test_each_run_of_a_batch_has_the_mcp_server_and_nobody_to_approve(harness, model):
    stub, batch = Stub(harness), Batch(harness)
    harness.configure(stub.settings())
    both = [call("mcp__stub__env"), call("mcp__stub__erase")]
    model.always(lambda request: "Done." if request.outputs else both)
    batch.write({"id": "a", "prompt": "One."}, {"id": "b", "prompt": "Two."})
    batch.run()
    assert stub.calls() == ["env", "env"]
    assert [line["status"] for line in batch.lines()] == ["completed"] * 2
