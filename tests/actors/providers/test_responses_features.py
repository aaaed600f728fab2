"""What only the Responses format offers."""

import pytest
from msgspec.structs import replace

from tests.support.model import (
    call,
    compaction,
    finish,
    generated_image,
    http_error,
    say,
    web_search,
)
from tests.support.sampling import PIXEL, open_model, request, sample, settings_for, user
from triode.actors.stream_reader import sample_once
from triode.pipeline.sampling import TextDelta


@pytest.fixture(params=["responses", "websocket"])
def model_with(request, server, tmp_path):
    return lambda **config: open_model(settings_for(server, tmp_path, request.param, **config))


async def test_hosted_tools_are_offered_reported_and_replayed(server, model_with):
    server.script([web_search("cats"), generated_image("A cat", PIXEL.split(",")[1])], "Done.")
    async with model_with(web_search="live", image_generation=True) as model:
        first = await sample(model)
        await sample(model, request(*first.continuing(user("hi")), user("Thanks.")))
    search, drawing = first.items
    assert (search.description, drawing.description, drawing.image.url) == ("cats", "A cat", PIXEL)
    assert server.requests[0].tools["web_search"]["external_web_access"] is True
    assert "image_generation" in server.requests[0].tools
    kinds = [entry.kind for entry in server.requests[1].entries]
    assert kinds == ["user", "web_search_call", "image_generation_call", "user"]


async def test_the_phase_is_known_from_the_first_delta(server, model_with):
    server.script([say("Looking.", phase="commentary"), finish("more")])
    async with model_with() as model:
        got = await sample(model)
    assert got.of(TextDelta)[0].phase == got.items[0].phase == "commentary"
    assert got.ending.reason == "more"


async def test_options_reach_the_request(server, model_with):
    server.script("Hello.")
    options = {"model_reasoning_effort": "max", "model_verbosity": "low", "service_tier": "fast"}
    async with model_with(model="gpt-5.5", **options) as model:
        await sample(model)
    sent = server.requests[0].body
    assert sent["reasoning"] == {"effort": "xhigh", "summary": "auto"}
    assert (sent["text"], sent["service_tier"]) == ({"verbosity": "low"}, "priority")
    assert (sent["store"], sent["prompt_cache_key"]) == (False, "thread-1")


async def test_an_account_that_may_not_have_summaries_goes_without(server, model_with):
    server.script(http_error(400, "You must be verified to generate reasoning summaries."), "Hi.")
    async with model_with(model="gpt-5.5") as model:
        assert (await sample(model)).text == "Hi."
    assert server.requests[1].body["reasoning"] == {"effort": "medium"}


async def test_the_lite_form_carries_direct_tools_in_the_input(server, model_with):
    server.script(call("shell", cmd="ls"), "Done.")
    async with model_with(models={"scripted": {"lite": True}}) as model:
        first = await sample(model)
        await sample(model, request(*first.continuing(user("hi"))))
    for seen in server.requests:
        assert not {"tools", "instructions"} & seen.body.keys()
        assert seen.headers["x-openai-internal-codex-responses-lite"] == "true"
        assert [entry.kind for entry in seen.entries][:3] == [
            "additional_tools",
            "developer",
            "user",
        ]
        assert list(seen.tools) == ["shell", "apply_patch"]


async def test_the_provider_compacts_and_later_reads_its_own_summary(server, model_with):
    server.script(compaction("sealed"), "Going on.")
    async with model_with(model="gpt-5.5", model_provider="openai") as model:
        summary = (await sample_once(model, replace(request(), purpose="compact"))).compaction
        await sample(model, request(summary, user("Next.")))
    assert server.requests[0].entries[-1].kind == "compaction_trigger"
    first = server.requests[1].entries[0]
    assert (first.kind, first.text) == ("compaction", "sealed")


async def test_a_gateway_is_not_asked_to_compact(server, model_with):
    async with model_with(model="gpt-5.5") as model:
        assert not model.facts.remote_compaction
