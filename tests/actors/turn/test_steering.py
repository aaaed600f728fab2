"""Input and interrupts that arrive while a turn runs."""

import pytest

from tests.support.embedded import drive
from tests.support.model import Gate, call, cut, say, stall, unfinished
from tests.support.model.calls import run
from triode.pipeline.errors import TriodeError
from triode.pipeline.protocol import items, requests
from triode.pipeline.protocol.items import TextInput

TREE = """sleep 300 & setsid sleep 300 & (sleep 300 &)
(trap '' TERM; exec sleep 300) & echo begun; wait"""


def steer(thread, text, turn_id=None):
    return thread.call(requests.TurnSteer(thread.id, turn_id or thread.turn_id, (TextInput(text),)))


@pytest.mark.parametrize("mode", ["read-only", "workspace-write", "danger-full-access"])
async def test_an_interrupt_is_answered_only_when_the_whole_tree_is_dead(harness, model, mode):
    model.script(run(TREE, yield_time_ms=60_000))
    async with drive(harness, sandbox_mode=mode) as thread:
        await thread.start("go")
        await thread.output("begun")
        await thread.call(requests.TurnInterrupt(thread.id, thread.turn_id))
        assert not harness.processes("sleep")
        assert (await thread.end()).status == "interrupted"


async def test_partial_text_stays_and_is_marked_as_cut(harness, model):
    model.script([unfinished(say("Half a tho")), stall()], "ok")
    async with drive(harness) as thread:
        await thread.start("go")
        await thread.output("Half a tho")
        await thread.interrupt()
        await thread.turn("again")
    partial = thread.items(items.AgentMessage)[0]
    assert (partial.text, partial.cut) == ("Half a tho", True)
    assert model.requests[1].texts("assistant")[0].startswith("Half a tho\n[cut off")
    assert "<turn_aborted>" in model.requests[1].texts("user")[-2]


async def test_steering_joins_at_the_next_step_exactly_once(harness, model):
    gate = Gate()
    model.script([run("echo a"), gate], run("echo b"), "done")
    async with drive(harness) as thread:
        await thread.start("go")
        first = thread.turn_id
        await thread.output("a")
        await steer(thread, "LEFT")
        await thread.start("RIGHT")
        with pytest.raises(TriodeError, match=f"but found `{first}`$"):
            await steer(thread, "WRONG", "another")
        gate.open()
        assert (await thread.end()).id == thread.turn_id == first
    assert model.requests[1].texts("user")[-2:] == ["LEFT", "RIGHT"]
    assert model.requests[2].text.count("LEFT") == 1 and not model.rejections


async def test_steering_during_the_answer_or_just_after_it_is_answered_too(harness, model):
    gate = Gate()
    model.script([say("one"), gate], "two", "three")
    async with drive(harness) as thread:
        await thread.start("go")
        await thread.output("one")
        await steer(thread, "during")
        gate.open()
        assert (await thread.end()).items[0].text == "two"
        late = await steer(thread, "late")
        assert (await thread.end()).id == late.turn_id != thread.turn_id
    assert model.requests[2].texts("user")[-1] == "late"


async def test_steering_ends_a_long_wait_and_outlasts_an_interrupt(harness, model):
    model.script(
        run("sleep 300", yield_time_ms=250), call("write_stdin", session_id=1), stall(), "ok"
    )
    async with drive(harness) as thread:
        await thread.start("go")
        await model.requests_arrive(2)
        await steer(thread, "WAKE")
        await model.requests_arrive(3)
        await steer(thread, "OVERTAKEN")
        await thread.interrupt()
        await thread.turn("again")
    assert model.requests[-1].text.count("OVERTAKEN") == 1


async def test_a_broken_stream_repeats_no_side_effect_and_no_text(harness, model):
    def attempt(request):
        return "done" if request.outputs else [run("echo x >> n"), unfinished(say("Par")), cut()]

    model.script([unfinished(say("Par")), cut()])
    model.always(attempt)
    async with drive(harness) as thread:
        assert (await thread.turn("go")).status == "completed"
        thread.check_items_are_paired()
    assert (harness.work / "n").read_text() == "x\n"
    assert [m.text for m in thread.items(items.AgentMessage) if m.text] == ["done"]
    assert b"Par" not in harness.transcripts()[0].read_bytes()


async def test_steering_with_a_bad_setting_is_refused_and_does_not_stick(harness, model):
    model.script(stall(), "ok")
    async with drive(harness) as thread:
        await thread.start("go")
        await model.requests_arrive(1)
        with pytest.raises(TriodeError, match="approval_policy"):
            await thread.start("BAD", approval_policy="sometimes")
        await thread.interrupt()
        assert (await thread.turn("again")).status == "completed"
    assert "BAD" not in model.requests[-1].text


async def test_a_rewind_takes_back_the_steering_that_an_interrupt_overtook(harness, model):
    model.script(stall(), "ok")
    async with drive(harness) as thread:
        await thread.start("go")
        await model.requests_arrive(1)
        await steer(thread, "OVERTAKEN")
        await thread.interrupt()
        await thread.call(requests.ThreadRevert(thread.id, thread.turn_id))
        await thread.turn("again")
    assert "OVERTAKEN" not in model.requests[-1].text


@pytest.mark.parametrize("code_mode", [False, True])
@pytest.mark.parametrize("by_steer", [False, True])
async def test_the_user_turns_a_command_into_a_job(harness, model, code_mode, by_steer):
    script = "echo begun; sleep 300"
    in_cell = f'await tools.exec_command({{cmd: "{script}", yield_time_ms: 300000}}); text("NEXT")'
    first = call("exec", input=in_cell) if code_mode else run(script, yield_time_ms=300_000)
    model.script(first, "ok")
    async with drive(harness, code_mode=code_mode) as thread:
        await thread.start("go")
        await thread.output("begun")
        await (
            steer(thread, "WAKE") if by_steer else thread.call(requests.TurnBackground(thread.id))
        )
        assert (await thread.end()).answer == "ok"
        assert [job.command for job in (await thread.call(requests.JobsList(thread.id))).data] == [
            script
        ]
        thread.check_items_are_paired()
    last = model.requests[-1]
    assert ("WAKE" in last.text) == by_steer and "NEXT" not in last.outputs[0]
    assert "Session 1" in last.text if code_mode else "session ID 1" in last.outputs[0]


async def test_an_interrupt_can_send_the_steer_that_is_waiting(harness, model):
    model.script(stall(), "ok")
    async with drive(harness) as thread:
        await thread.start("go")
        await model.requests_arrive(1)
        await steer(thread, "INSTEAD")
        await thread.call(requests.TurnInterrupt(thread.id, thread.turn_id, send_steers=True))
        assert [(await thread.end()).status for _ in range(2)] == ["interrupted", "completed"]
    assert [message.text for message in thread.items(items.UserMessage)] == ["go", "INSTEAD"]
    assert model.requests[-1].texts("user")[-1] == "INSTEAD"


@pytest.mark.parametrize("how", ["rewind", "fork", "ephemeral fork"])
async def test_a_steer_goes_with_the_turn_that_it_began(harness, model, how):
    model.script(stall(), "ok", "ok")
    async with drive(harness) as thread:
        await thread.start("go")
        await model.requests_arrive(1)
        await steer(thread, "REGRETTED")
        await thread.call(requests.TurnInterrupt(thread.id, thread.turn_id, send_steers=True))
        _, turn_id = [(await thread.end()).id for _ in range(2)]
        if how == "rewind":
            await thread.call(requests.ThreadRevert(thread.id, turn_id))
        else:
            fork = requests.ThreadFork(
                thread_id=thread.id, before_turn_id=turn_id, ephemeral=how != "fork"
            )
            thread.id = (await thread.call(fork)).thread.id
        await thread.turn("better")
    assert "better" in model.requests[-1].text and "REGRETTED" not in model.requests[-1].text


async def test_the_users_own_command_can_become_a_job(harness, model):
    async with drive(harness) as thread:
        await thread.call(requests.ThreadShellCommand(thread.id, "echo begun; sleep 300"))
        await thread.output("begun")
        await thread.call(requests.TurnBackground(thread.id))
        assert (await thread.end()).status == "completed"
        assert (await thread.call(requests.JobsList(thread.id))).data
