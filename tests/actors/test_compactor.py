"""The compactor alone: jobs go in on its channel, and summaries come back in their slots."""

import pytest
import trio

from tests.support.actors import WriterEnd
from tests.support.model import call, http_error, stall
from tests.support.sampling import open_model, request, settings_for, user
from tests.support.waiting import eventually
from triode.actors.compactor import SummaryJob, run_compactor
from triode.actors.system.channels import Reply
from triode.pipeline.compaction import Window
from triode.pipeline.history import Message, Text
from triode.pipeline.transcript.records import UsageRecord

SUMMARY = "The user asked for the parser to be fixed, and it now is. " * 5
OLDER = tuple(
    item
    for number in range(8)
    for item in (user(f"Task {number}."), Message("assistant", (Text("Done. " * 100),)))
)


@pytest.fixture
def wire():
    return "responses"


@pytest.fixture
async def compactor(tmp_path, model, nursery, wire):
    """Returns the writer's end, and a function that sends a job."""
    writer = WriterEnd(tmp_path, nursery)
    sender, jobs = trio.open_memory_channel(0)
    nursery.start_soon(run_compactor, writer.journal, jobs)
    async with open_model(settings_for(model, tmp_path, wire)) as chosen:

        async def send():
            window, ask, scope = Window(8000, 6000), user("Summarise."), trio.CancelScope()
            job = SummaryJob(chosen, request(*OLDER), ask, True, window, Reply(), scope)
            await sender.send(job)
            return job

        yield writer, send


async def test_the_summary_is_asked_for_after_the_older_items_and_is_paid_for(compactor, model):
    writer, send = compactor
    model.script(SUMMARY)
    summary = await (await send()).reply.wait()

    assert (summary.text, summary.mechanical) == (SUMMARY, False)
    assert model.requests[0].texts("user") == [*(f"Task {n}." for n in range(8)), "Summarise."]
    assert [(r.usage, r.step) for r in await writer.sent(UsageRecord)] == [(summary.usage, False)]


async def test_a_request_that_is_too_long_is_tried_again_with_less(compactor, model):
    model.script(http_error(400, "Too long.", code="context_length_exceeded"), SUMMARY)
    summary = await (await compactor[1]()).reply.wait()

    assert summary.text == SUMMARY
    assert len(model.requests[1].entries) < len(model.requests[0].entries)


@pytest.mark.parametrize("wire", ["anthropic"])
async def test_claudes_tool_choice_changes_only_if_it_calls_a_tool(compactor, model):
    model.script(["First a look.", call("shell", cmd="ls")], SUMMARY)
    assert (await (await compactor[1]()).reply.wait()).text == SUMMARY
    assert [seen.body.get("tool_choice") for seen in model.requests] == [None, {"type": "none"}]


async def test_without_a_usable_summary_it_answers_with_a_digest(compactor, model):
    model.script(http_error(403, "No."))
    summary = await (await compactor[1]()).reply.wait()

    assert summary.mechanical and "Done." in summary.text


async def test_a_cancelled_job_does_not_hold_up_the_next(compactor, model):
    _, send = compactor
    model.script([stall()], SUMMARY)
    stuck = await send()
    await eventually(lambda: model.requests)
    stuck.scope.cancel()

    assert (await (await send()).reply.wait()).text == SUMMARY
