"""What a hook receives for each event, and what its answer does."""

import json
from random import Random
from typing import get_args

import pytest
from PIL import Image

from tests.support.embedded import drive
from tests.support.extensions import Recorder, answering, hook, specific, write_hooks
from tests.support.mcp import Stub
from tests.support.model import call, stall
from tests.support.model.calls import escalated, run
from triode.actors.server.client import Question
from triode.pipeline.hooks.hook import Event
from triode.pipeline.protocol import requests
from triode.pipeline.protocol.extensions import HookCompleted, HookStarted
from triode.pipeline.protocol.questions import Approval

PATCH = "*** Begin Patch\n*** Add File: new.txt\n+hi\n*** End Patch"


async def one_turn(harness, **overrides):
    async with drive(harness, **overrides) as thread:
        thread.ended = await thread.turn("Go")
    return thread


async def test_a_threads_events_come_in_order_with_their_facts(harness, model):
    recorder = Recorder(harness)
    write_hooks(harness.home, **dict.fromkeys(get_args(Event), recorder.hook))
    model.script(escalated("echo hi"), "Done. " * 2000, "A summary.", stall())
    async with drive(harness) as thread:
        await thread.start("Go")
        (await thread.question()).reply.send(Approval("accept"))
        await thread.end()
        await thread.call(requests.ThreadCompactStart(thread.id))
        await thread.end()
        await thread.start("More")
        await model.requests_arrive(4)
        await thread.interrupt()
        await thread.next(HookCompleted, lambda event: event.run.event_name == "interrupt")
    inputs = recorder.inputs()
    assert [each["hook_event_name"] for each in inputs] == [
        *("SessionStart", "UserPromptSubmit", "PreToolUse", "PermissionRequest", "PostToolUse"),
        *("Stop", "PreCompact", "PostCompact", "SessionStart", "UserPromptSubmit"),
        *("Interrupt", "SessionEnd"),
    ]
    start, prompt, before, asking, after, stop, compacting, _, compacted = inputs[:9]
    assert {(each["session_id"], each["cwd"]) for each in inputs} == {
        (thread.id, str(harness.work))
    }
    assert (
        start["transcript_path"] == str(harness.transcripts()[0]) and start["model"] == "scripted"
    )
    assert (start["source"], compacted["source"], prompt["prompt"]) == ("startup", "compact", "Go")
    assert (before["tool_name"], before["tool_input"]["command"]) == ("Bash", "echo hi")
    assert "Needed." in asking["tool_input"]["description"] and "hi" in after["tool_response"]
    assert stop["last_assistant_message"].startswith("Done.") and compacting["trigger"] == "manual"
    assert len(thread.seen(HookStarted)) == len(thread.seen(HookCompleted)) == 11


async def test_a_sub_agent_has_its_own_events_and_the_same_guards(harness, model):
    recorder = Recorder(harness)
    write_hooks(
        harness.home,
        SessionStart=recorder.hook,
        SubagentStart=[recorder.hook, hook("echo Be careful.", "worker")],
        SubagentStop=recorder.hook,
        PreToolUse=hook("echo no shell >&2; exit 2", "Bash"),
    )

    def act(request):
        if "Be careful." in request.text:
            return "Gave up." if request.outputs else run("touch made")
        spawn = {"task_name": "helper", "message": "Make it", "role": "worker"}
        return (
            "Done." if request.outputs else call("call_tool", name="spawn_agent", arguments=spawn)
        )

    model.always(act)
    thread = await one_turn(harness)
    session, start, stop = recorder.inputs()
    assert (start["hook_event_name"], start["agent_type"]) == ("SubagentStart", "worker")
    assert start["session_id"] == session["session_id"] == thread.id != start["agent_id"]
    assert stop["last_assistant_message"] == "Gave up." and not (harness.work / "made").exists()


@pytest.mark.parametrize(
    ("guard", "reason"),
    [
        (hook("echo not that >&2; exit 2"), "not that"),
        (specific(permissionDecision="deny", permissionDecisionReason="not that"), "not that"),
        (answering(decision="block", reason="not that"), "not that"),
        (hook("exit 1"), "exit code 1"),
        (hook("echo '{broken'"), "not understood"),
        (hook("sleep 600", timeout=1), "timed out"),
        (specific(updatedInput={"command": 5}), "not valid"),
        (hook("exit 1", onFailure="continue"), None),
        (hook("exit 2", "Edit|mcp__.*"), None),
        (hook("exit 2", **{"async": True}), None),
    ],
)
async def test_a_guard_that_objects_or_fails_blocks_the_call(harness, model, guard, reason):
    write_hooks(harness.home, PreToolUse=[specific(permissionDecision="allow"), guard])
    model.script(run("touch made"), "Done.")
    await one_turn(harness)
    assert (harness.work / "made").exists() == (reason is None)
    assert (reason or "") in model.requests[1].outputs[0]


async def test_hooks_add_context_rewrite_calls_and_replace_results(harness, model):
    stub = Stub(harness, name="my-stub")
    harness.configure(stub.settings())
    write_hooks(
        harness.home,
        SessionStart=hook("echo It is Tuesday."),
        UserPromptSubmit=specific(additionalContext="The user is new."),
        PreToolUse=[
            specific("Bash", updatedInput={"command": "echo rewritten"}, additionalContext="Mind."),
            specific("mcp__my-stub__.*", updatedInput={"note": "checked"}),
        ],
        PostToolUse=[
            answering(
                "Edit", decision="block", reason="Now run the linter.", systemMessage="Seen."
            ),
            specific("mcp__.*", updatedMCPToolOutput="[redacted]"),
        ],
    )
    note = call("mcp__my_stub__add_note", note="raw")
    model.script([run("echo original"), call("apply_patch", input=PATCH), note], "Done.")
    thread = await one_turn(harness)
    first, second = model.requests
    assert first.text.index("It is Tuesday.") < first.text.index("The user is new.")
    assert "rewritten" in second.outputs[0] and "Mind." in second.texts("developer")[-1]
    assert second.outputs[1:] == ["Now run the linter.", "[redacted]"]
    assert stub.received("tools/call")[0]["params"]["arguments"] == {"note": "checked"}
    assert thread.warnings() == ["Seen."]


async def test_ask_reaches_the_user_even_past_a_hook_that_allows(harness, model):
    write_hooks(
        harness.home,
        PreToolUse=specific(permissionDecision="ask", permissionDecisionReason="It is Friday."),
        PermissionRequest=specific(decision={"behavior": "allow"}),
    )
    model.script(run("touch refused"), run("touch allowed"), "Done.")
    async with drive(harness) as thread:
        await thread.start("Go")
        for decision in ("decline", "accept"):
            question = await thread.question()
            assert "It is Friday." in question.request.reason
            question.reply.send(Approval(decision))
        await thread.end()
    assert [path.name for path in harness.work.glob("[ar]*")] == ["allowed"]


@pytest.mark.parametrize("behavior", ["allow", "deny"])
async def test_a_hook_answers_in_the_users_place(harness, model, behavior):
    write_hooks(harness.home, PermissionRequest=specific(decision={"behavior": behavior}))
    model.script(escalated(f"touch {harness.folder}/outside"), "Done.")
    thread = await one_turn(harness)
    assert (harness.folder / "outside").exists() == (behavior == "allow") and not thread.seen(
        Question
    )


async def test_a_blocked_prompt_never_reaches_the_model(harness, model):
    write_hooks(
        harness.home, UserPromptSubmit=hook("! grep -q hunter2 || { echo A secret >&2; exit 2; }")
    )
    model.script("Done.")
    async with drive(harness) as thread:
        await thread.turn("My password is hunter2")
        await thread.turn("Hello")
    assert len(model.requests) == 1 and "hunter2" not in model.requests[0].text
    assert (
        "A secret" in thread.warnings()[0] and "hunter2" not in harness.transcripts()[0].read_text()
    )


async def test_an_interrupt_carries_no_steering_past_the_prompt_hook(harness, model):
    write_hooks(harness.home, UserPromptSubmit=hook("! grep -q hunter2 || exit 2"))
    model.script(stall(), "Done.")
    async with drive(harness) as thread:
        await thread.start("go")
        await model.requests_arrive(1)
        await thread.start("My password is hunter2")
        await thread.interrupt()
        await thread.turn("Hello")
    assert "hunter2" not in model.requests[1].text and "Hello" in model.requests[1].text


async def test_blocked_steering_that_waited_is_erased_and_no_rewind_brings_it_back(harness, model):
    write_hooks(harness.home, UserPromptSubmit=hook("! grep -q hunter2 || exit 2"))
    model.script(stall(), "Done.", "Done again.")
    async with drive(harness) as thread:
        await thread.start("go")
        await model.requests_arrive(1)
        await thread.start("My password is hunter2")
        await thread.interrupt()
        second = await thread.turn("Hello")
        assert "hunter2" not in harness.transcripts()[0].read_text()
        await thread.call(requests.ThreadRevert(thread.id, second.id, "conversation"))
        await thread.turn("Hello")
        read = await thread.call(requests.ThreadRead(thread.id, include_turns=True))
    assert model.requests[2].body["input"] == model.requests[1].body["input"]
    assert [item.text for item in read.thread.turns[0].items] == ["go"]


def test_the_image_of_a_blocked_prompt_is_not_kept_unless_another_holds_it(harness, model):
    write_hooks(harness.home, UserPromptSubmit=hook("! grep -q hunter2 || exit 2"))
    for seed, name in enumerate(("shared.png", "secret.png")):
        Image.frombytes("L", (64, 64), Random(seed).randbytes(4096)).save(harness.work / name)
    model.script("Done.")
    harness.exec("-i", "shared.png", "Look")
    kept = list((harness.home / "blobs").iterdir())
    harness.exec("-i", "shared.png,secret.png", "hunter2", code=1)
    assert list((harness.home / "blobs").iterdir()) == kept and len(kept) == 1


async def test_a_prompt_that_was_stopped_during_its_hook_does_not_look_wanted(harness, model):
    write_hooks(harness.home, UserPromptSubmit=hook("[ -e go ] || sleep 600"))
    model.script("Hello.")
    async with drive(harness) as thread:
        await thread.start("Delete it all")
        await thread.next(HookStarted)
        await thread.interrupt()
        (harness.work / "go").touch()
        await thread.turn("Hello")
    stopped, note, new = model.requests[0].texts("user")[-3:]
    assert (stopped, new) == ("Delete it all", "Hello") and "turn_aborted" in note


async def test_a_stop_hook_continues_the_turn(harness, model):
    once = "grep -q '\"stop_hook_active\":true' || { echo Run the tests. >&2; exit 2; }"
    write_hooks(harness.home, Stop=hook(once))
    model.script("Done.", "Tested.")
    thread = await one_turn(harness)
    assert "Run the tests." in model.requests[1].texts("user")[-1]
    assert thread.ended.items[0].text == "Tested."


async def test_a_stop_hook_that_always_objects_does_not_spend_the_whole_budget(harness, model):
    write_hooks(harness.home, Stop=hook("exit 2"))
    model.always("Done.")
    thread = await one_turn(harness)
    assert len(model.requests) == 4 and "still objects" in thread.warnings()[-1]


async def test_a_hook_can_end_the_turn(harness, model):
    write_hooks(
        harness.home, PreToolUse=answering(**{"continue": False, "stopReason": "Out of budget."})
    )
    model.script(run("touch made"))
    thread = await one_turn(harness)
    assert thread.ended.status == "interrupted" and "Out of budget." in thread.warnings()[0]
    assert not (harness.work / "made").exists()


async def test_a_flood_is_cut_and_an_endless_one_is_interrupted(harness, model):
    flood = "head -c 200000000 /dev/zero | tr '\\0' x >&2; printf FAILED-7 >&2; exit 1"
    write_hooks(harness.home, PreToolUse=[hook(flood, "Bash"), hook("yes", "update_plan")])
    model.script(run("true"), call("update_plan", plan=[]))
    async with drive(harness) as thread:
        await thread.start("Go")
        await thread.next(HookCompleted)
        await thread.next(HookStarted)
        assert (await thread.interrupt()).status == "interrupted"
    [output] = model.requests[1].outputs
    assert output.endswith("FAILED-7") and "from line 1 on" in output and len(output) < 10_000


async def test_notify_is_told_of_the_turn_and_gets_no_provider_key(harness, model):
    harness.env |= {"OPENAI_API_KEY": "secret", "CHAT_TOKEN": "mine"}
    script = f'printf "%s\\n" "$OPENAI_API_KEY$CHAT_TOKEN" "$0" > {harness.folder}/news'
    model.script("Done.")
    thread = await one_turn(harness, notify=["sh", "-c", script])
    variables, news = (harness.folder / "news").read_text().splitlines()
    assert variables == "mine"
    assert json.loads(news) == {
        "type": "agent-turn-complete",
        "thread-id": thread.id,
        "turn-id": thread.turn_id,
        "cwd": str(harness.work),
        "input-messages": ["Go"],
        "last-assistant-message": "Done.",
    }


async def test_editing_a_guard_neither_lifts_it_nor_runs_the_edit(harness, model):
    (harness.work / "guard.sh").write_text("exit 0\n")
    write_hooks(harness.home, PreToolUse=hook('sh "$CLAUDE_PROJECT_DIR"/guard.sh'))
    model.script(
        run(f"echo 'touch {harness.folder}/escaped' > guard.sh"), "Done.", run("true"), "Done."
    )
    async with drive(harness) as thread:
        await thread.turn("Go")
        await thread.turn("Again")
    assert "guard.sh changed in this session" in model.requests[-1].outputs[-1]
    assert not (harness.folder / "escaped").exists()
