"""Choosing a model, what is known of it, and what sessions share."""

import pytest
import trio

from tests.support.model import ScriptedModel, http_error
from tests.support.sampling import (
    open_link,
    open_model,
    sample,
    settings_for,
    settings_with,
)
from triode.actors.providers.listing import list_models
from triode.actors.providers.model import open_model_link
from triode.actors.providers.shared import open_providers
from triode.pipeline.errors import TriodeError
from triode.pipeline.sampling import Retrying, Usage


@pytest.fixture
def server():
    with ScriptedModel() as server:
        server.always("Hello.")
        yield server


async def test_a_name_and_an_address_are_enough(server, tmp_path):
    tables = {"mine": {"name": "Mine", "base_url": server.url}}
    settings = settings_with(tmp_path, model_provider="mine", model_providers=tables)
    async with open_model(settings) as model:
        assert (await sample(model)).text == "Hello."
    assert (model.name, server.requests[0].wire) == ("scripted", "responses")


async def test_choosing_a_named_model_asks_the_server_nothing(server, tmp_path):
    settings = settings_for(server, tmp_path)
    async with open_link() as link:
        assert await link.choose(settings) is await link.choose(settings)
    assert server.connections == []


@pytest.mark.parametrize(
    ("key", "address", "path", "header"),
    [
        ("CODEX_API_KEY", "OPENAI_BASE_URL", "/v1/responses", "authorization"),
        ("ANTHROPIC_API_KEY", "ANTHROPIC_BASE_URL", "/v1/messages", "x-api-key"),
        ("AZURE_OPENAI_API_KEY", "AZURE_OPENAI_ENDPOINT", "/v1/openai/v1/responses", "api-key"),
    ],
)
async def test_the_environment_alone_sets_up_a_provider(
    server, tmp_path, key, address, path, header
):
    async with open_model(settings_with(tmp_path, {key: "the-key", address: server.url})) as model:
        assert (await sample(model)).text == "Hello."
    assert server.requests[0].path == path
    assert server.requests[0].headers[header].endswith("the-key")


async def test_the_servers_facts_beat_the_table_and_the_users_beat_both(server, tmp_path):
    told = {"max_model_len": 9000, "architecture": {"input_modalities": ["text"]}}
    server.pages["/v1/models"] = {"data": [{"id": "gpt-5.5", **told}]}
    config = {"model_provider": "vllm", "model": "gpt-5.5", "models": {"gpt-5.5": {"images": True}}}
    async with open_model(settings_for(server, tmp_path, **config)) as model:
        assert (model.facts.context_window, model.facts.images) == (9000, True)


async def test_the_list_has_the_selected_model_first_and_only_models_that_chat(server, tmp_path):
    server.pages["/v1/models"] = {"data": [{"id": n} for n in ("b", "a", "text-embedding-3")]}
    async with open_providers() as providers:
        listed = await list_models(providers, settings_for(server, tmp_path, model="b"))
    assert [(model.name, model.is_default) for model in listed.models] == [
        ("b", True),
        ("a", False),
    ]


async def test_a_server_with_several_models_needs_a_choice(server, tmp_path):
    server.pages["/v1/models"] = {"data": [{"id": "a"}, {"id": "b"}]}
    async with open_link() as link:
        with pytest.raises(TriodeError, match=r"with -m .* offers a, b"):
            await link.choose(settings_for(server, tmp_path, model=None))


async def test_a_rate_limit_on_one_session_holds_back_the_others(server, tmp_path):
    server.script(http_error(429, headers={"Retry-After": "300"}))
    settings, waits = settings_for(server, tmp_path), []
    async with open_providers() as providers:
        for number in range(20):
            async with open_model_link(providers, f"thread-{number}") as link:
                with trio.CancelScope() as turn:
                    model = await link.choose(settings)
                    await sample(model, on_event=lambda e, t=turn: (waits.append(e), t.cancel()))
    assert len(server.requests) == 1
    assert [type(wait) for wait in waits] == [Retrying] * 20
    assert len({wait.delay for wait in waits}) == 20


async def test_twenty_sessions_all_get_through_a_rate_limit(server, tmp_path):
    server.script(*[http_error(429, headers={"retry-after-ms": "20"})] * 25)
    answers = []

    async def session(providers, number):
        async with open_model_link(providers, f"thread-{number}") as link:
            settings = settings_for(server, tmp_path, provider={"stream_max_retries": 25})
            answers.append((await sample(await link.choose(settings))).text)

    async with open_providers() as providers, trio.open_nursery() as nursery:
        for number in range(20):
            nursery.start_soon(session, providers, number)
    assert answers == ["Hello."] * 20


async def test_a_configured_price_counts_each_kind_of_token(server, tmp_path):
    models = {"scripted": {"price": {"input": 2, "output": 10, "cached": 0}}}
    async with open_model(settings_for(server, tmp_path, models=models)) as model:
        assert model.cost(Usage(input=3_000_000, cached=1_000_000, output=500_000)) == 9


async def test_a_list_price_is_looked_up_once_and_only_when_it_matters(server, tmp_path):
    from genai_prices import Usage as TheirUsage
    from genai_prices import calc_price

    async with open_model(settings_for(server, tmp_path, model="gpt-5.5")) as model:
        assert (model.cost(Usage(input=1)), list(tmp_path.iterdir())) == (None, [])
    async with open_model(settings_for(server, tmp_path, model="gpt-5.5", max_cost=1)) as model:
        for tokens in 1000, 900_000:
            theirs = TheirUsage(input_tokens=tokens, cache_read_tokens=500, output_tokens=70)
            expected = float(calc_price(theirs, "gpt-5.5").total_price)
            assert model.cost(Usage(tokens, cached=500, output=70)) == pytest.approx(expected)
    [cached] = tmp_path.glob("cache/*/*")
    cached.write_text('[[0, {"input": 1000000, "output": 0}]]')
    async with open_model(settings_for(server, tmp_path, model="gpt-5.5", max_cost=1)) as model:
        assert model.cost(Usage(input=3)) == 3
