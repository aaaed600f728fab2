"""Models and servers that keep to the format but not to good sense."""

from tests.support.embedded import drive
from tests.support.model import call, finish, say, usage
from tests.support.model.calls import run
from triode.pipeline.protocol import items


async def test_call_ids_that_a_server_uses_again_are_made_unique(harness, model):
    model.script(*(run(f"echo {n}", call_id="call_0") for n in range(2)), "done")
    async with drive(harness) as thread:
        await thread.turn("go")
    assert len({sent.call_id for sent in model.requests[-1].calls}) == 2
    assert len({item.id for item in thread.items(items.CommandExecution)}) == 2
    assert model.requests[-1].outputs == ["0\n", "1\n"]


async def test_the_token_limit_holds_on_a_server_that_counts_nothing(harness, model):
    model.always(lambda request: [run(f"echo {len(request.outputs)}"), usage(input=0, output=0)])
    async with drive(harness, max_tokens=5000, max_steps=10) as thread:
        assert "max_tokens" in (await thread.turn("go")).error.message


async def test_a_model_that_only_ever_hits_its_output_limit_is_stopped(harness, model):
    model.always([say("and on"), finish("length")])
    async with drive(harness) as thread:
        assert "output limit" in (await thread.turn("go")).error.message
    assert len(model.requests) == 10


async def test_polling_a_job_that_has_ended_counts_as_a_repeat(harness, model):
    model.script(run("sleep 0.5", yield_time_ms=1))
    model.always(call("write_stdin", session_id=1))
    async with drive(harness, max_steps=20) as thread:
        assert "repeated" in (await thread.turn("go")).error.message
