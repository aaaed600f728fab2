"""The `bestOf/*` methods, as a client that shows attempts side by side uses them."""

import pytest

from tests.support.embedded import drive
from tests.support.model.calls import run
from tests.support.trees import write
from tests.support.waiting import eventually
from triode.pipeline.errors import TriodeError
from triode.pipeline.protocol import requests
from triode.pipeline.protocol.best_of import (
    BestOfClose,
    BestOfInterrupt,
    BestOfList,
    BestOfMerge,
    BestOfStart,
    BestOfUpdated,
)
from triode.pipeline.protocol.items import TextInput
from triode.pipeline.protocol.requests import UndoOptions
from triode.pipeline.protocol.threads import GoalTerms, SandboxPolicy
from triode.pipeline.protocol.worktrees import WorktreeList

WORK = {
    "long": "seq 42 > answer",
    "short": "echo 42 > answer",
    "slow": "echo x > answer; sleep 300",
}
TASK = (TextInput("Go"),)


@pytest.fixture(autouse=True)
def project(harness, model):
    """Each model runs the command of its name once, and then answers with that name."""
    write(harness.work / "answer", "0\n")
    harness.configure(f'projects."{harness.work}".trust_level = "trusted"')

    def reply(request):
        name = request.body["model"]
        return (
            run(WORK[name], yield_time_ms=30_000) if name in WORK and not request.outputs else name
        )

    model.always(reply)


async def test_forks_of_a_thread_are_ranked_merged_and_discarded(harness, model):
    answer = harness.work / "answer"
    async with drive(harness) as thread:
        await thread.turn("The answer is 42")
        goal, models = GoalTerms("grep -q 42 answer"), ("long", "short")
        await thread.call(BestOfStart(input=TASK, models=models, goal=goal, thread_id=thread.id))
        ended = (await thread.next(BestOfUpdated, lambda event: event.best_of.ended)).best_of
        assert [(a.answer, a.added) for a in ended.attempts] == [("short", 1), ("long", 42)]
        assert "The answer is 42" in model.requests[-1].text
        listing = requests.ThreadList(str(harness.work), or_in_worktrees=True)
        assert [each.id for each in (await thread.call(listing)).data] == [thread.id]

    async with drive(harness) as thread:
        assert (await thread.call(BestOfList())).data == (ended,)
        chosen = ended.attempts[1]
        answer.write_text("mine\n")
        with pytest.raises(TriodeError, match="these conflict: answer"):
            await thread.call(BestOfMerge(ended.id, chosen.name))
        answer.write_text("0\n")
        assert (await thread.call(BestOfMerge(ended.id, chosen.name))).paths == ("answer",)
        assert answer.read_text().startswith("1\n2\n")
        await thread.call(requests.ThreadResume(thread_id=ended.attempts[0].thread_id))
        assert not (await thread.call(BestOfClose(ended.id, discard=True))).kept
        assert not (await thread.call(WorktreeList())).data
        await thread.call(requests.ThreadResume(thread_id=chosen.thread_id))
        await thread.call(requests.ThreadUndo(chosen.thread_id))
        assert answer.read_text() == "0\n"
        with pytest.raises(TriodeError, match="nothing to undo"):  # Its worktree is gone.
            await thread.call(
                requests.ThreadUndo(chosen.thread_id, options=UndoOptions(force=True))
            )


async def test_an_interrupt_keeps_the_work_and_removes_copies_that_have_none(harness):
    async with drive(harness) as thread:
        early = await thread.call(BestOfStart(input=TASK, count=16))
        await thread.next(BestOfUpdated)
        assert not (await thread.call(BestOfInterrupt(early.id))).attempts
        assert not (await thread.call(WorktreeList())).data

        started = await thread.call(BestOfStart(input=TASK, models=("slow",), count=2))
        await eventually(lambda: len(harness.processes("sleep")) == 2)
        with pytest.raises(TriodeError, match="still running"):
            await thread.call(BestOfClose(started.id, discard=True))
        ended = await thread.call(BestOfInterrupt(started.id))
        assert [(a.status, a.files) for a in ended.attempts] == [("interrupted", 1)] * 2
        assert not harness.processes("sleep")


async def test_attempts_that_ended_with_their_server_can_still_be_compared(harness):
    async with drive(harness) as thread:
        await thread.call(BestOfStart(input=TASK, model="slow"))
        await eventually(lambda: len(harness.processes("sleep")) == 1)
        async with drive(harness) as other:
            assert [each.ended for each in (await other.call(BestOfList())).data] == [False]
    async with drive(harness) as thread:
        [found] = (await thread.call(BestOfList())).data
    assert found.ended and [(a.status, a.files) for a in found.attempts] == [("interrupted", 1)]


async def test_attempts_have_the_sandbox_that_was_chosen_for_their_thread(harness):
    async with drive(harness) as thread:
        narrowed = SandboxPolicy("readOnly")
        await thread.call(requests.ThreadSettingsUpdate(thread.id, sandbox_policy=narrowed))
        await thread.call(BestOfStart(input=TASK, model="short", thread_id=thread.id))
        ended = (await thread.next(BestOfUpdated, lambda event: event.best_of.ended)).best_of
    assert [(a.answer, a.files) for a in ended.attempts] == [("short", 0)]


async def test_a_bad_request_copies_nothing(harness):
    async with drive(harness) as thread:
        for request, cause in [
            (BestOfStart(input=TASK, count=9, models=("a", "b")), "18 attempts"),
            (BestOfStart(input=TASK, count=-1), "-1 attempts"),
            (BestOfStart(input=()), "empty"),
            (BestOfStart(input=TASK, goal=GoalTerms(" ")), "a check must be"),
            (BestOfStart(input=TASK, thread_id="none"), "none"),
        ]:
            with pytest.raises(TriodeError, match=cause):
                await thread.call(request)
    assert not (harness.home / "worktrees").exists()
