"""Changing the provider within a thread, and listing the models of several."""

import itertools
import tomllib
from contextlib import ExitStack

import pytest

from tests.support.embedded import drive
from tests.support.model import ScriptedModel, call, think
from tests.support.model.calls import patch
from tests.support.official import check_request
from tests.support.sampling import open_link, open_model, sample, settings_with
from triode.actors.providers.keys import provider_to_ask, save_key
from triode.actors.providers.listing import list_every_provider, split_name
from triode.actors.providers.shared import open_providers
from triode.pipeline.errors import TriodeError
from triode.pipeline.protocol.requests import ThreadSettingsUpdate
from triode.pipeline.protocol.settings import ConfigBatchWrite, ConfigEdit, ModelList

MODELS = {"responses": "gpt-5.5", "anthropic": "claude-opus-5-6", "chat": "gemini-pro-latest"}
NAMES = {"responses": "one", "anthropic": "two", "chat": "three"}


@pytest.fixture
def servers(harness):
    """A provider for each wire, each with a key of its own. The first is the default."""
    with ExitStack() as stack:
        found = {wire: stack.enter_context(ScriptedModel()) for wire in MODELS}
        config = 'model = "gpt-5.5"  # Mine.\nmodel_provider = "one"\n'
        for wire, server in found.items():
            server.pages["/v1/models"] = {"data": [{"id": MODELS[wire]}]}
            harness.env[f"KEY_{wire}"] = f"key-for-{wire}"
            config += f'[model_providers.{NAMES[wire]}]\nbase_url = "{server.url}"\n'
            config += f'wire_api = "{wire}"\nenv_key = "KEY_{wire}"\n'
        (harness.home / "config.toml").write_text(config)
        yield found


async def test_each_provider_accepts_the_history_of_every_other_also_after_a_resume(
    harness, servers
):
    plan = call("update_plan", "call.0:" + "x" * 70, plan=[])  # Every provider repeats this id.
    wires = [*MODELS, "responses", *reversed(MODELS)]  # Each follows each of the others.
    thread = None
    for number, wire in enumerate(wires):
        thought = think(f"Thinking in {wire}.", signature=f"signed-in-{wire}")
        servers[wire].script([thought, plan, patch(f"*** Add File: {number}\n+x")], "Done.", "Yes.")
        async with drive(harness, thread) as driver:
            thread, name = driver.id, f"{NAMES[wire]}/{MODELS[wire]}"
            await driver.call(ThreadSettingsUpdate(thread, model=name))
            assert (await driver.turn("Work.")).status == "completed"
        async with drive(harness, thread) as driver:
            assert (await driver.turn("Sure?")).answer == "Yes."
        assert len(servers[wire].requests[-1].outputs) == 2 * (number + 1)
    for wire, server in servers.items():
        assert server.rejections == []
        assert {seen.body["model"] for seen in server.requests} == {MODELS[wire]}
        assert any(entry.kind == "reasoning" for entry in server.requests[-1].entries)
        for seen, other in itertools.product(server.requests, MODELS.keys() - {wire}):
            assert f"key-for-{wire}" in str(seen.headers)
            assert f"-{other}" not in f"{seen.headers.values()} {seen.raw}"
        check_request(server.requests[-1])


async def test_a_flag_or_a_turn_names_the_provider_and_a_bare_name_keeps_it(harness, servers):
    for server in servers.values():
        server.always("Hello.")
    async with drive(harness, model="two/claude-a") as driver:
        for name in None, "claude-b", "three/vendor/c", "three/vendor/c", "vendor/c":
            await driver.turn("Hi.", model=name)
    sent = {wire: [seen.body["model"] for seen in it.requests] for wire, it in servers.items()}
    assert sent == {
        "responses": [],
        "anthropic": ["claude-a", "claude-b"],
        "chat": ["vendor/c"] * 3,
    }


async def test_a_provider_without_a_key_is_refused_and_nothing_changes(harness, servers):
    servers["responses"].script("Hello.")
    async with drive(harness) as driver:
        with pytest.raises(TriodeError, match="Anthropic needs a key"):
            await driver.call(ThreadSettingsUpdate(driver.id, model="anthropic/claude-opus-5-6"))
        assert (await driver.turn("Hi.")).answer == "Hello."


async def test_a_projects_model_never_chooses_the_provider(harness, servers):
    (harness.work / ".triode").mkdir()
    (harness.work / ".triode/config.toml").write_text('model = "two/claude"')
    servers["responses"].script("Hello.")
    async with drive(harness, projects={str(harness.work): {"trust_level": "trusted"}}) as driver:
        await driver.turn("Hi.")
    assert servers["responses"].requests[0].body["model"] == "two/claude"


@pytest.mark.parametrize(
    ("listed", "name", "is_switch", "chosen"),
    [
        (["anthropic/a"], "anthropic/a:fast", True, "gateway anthropic/a:fast"),
        (["a"], "anthropic/b", False, "anthropic b"),
        (["a"], "deepseek/b", False, "gateway deepseek/b"),  # It has no key.
        ([], "anthropic/b", False, "gateway anthropic/b"),
        ([], "anthropic/b", True, "anthropic b"),
        (["gateway/auto"], "gateway/auto", True, "gateway gateway/auto"),
        (["gateway/auto"], "gateway/anthropic/a", False, "gateway anthropic/a"),
    ],
)
async def test_a_gateways_own_names_stay_whole(model, tmp_path, listed, name, is_switch, chosen):
    model.pages["/v1/models"] = {"data": [{"id": each} for each in listed]}
    config = {"model_provider": "gateway", "model_providers": {"gateway": {"base_url": model.url}}}
    settings = settings_with(tmp_path, {"ANTHROPIC_API_KEY": "a-key"}, **config)
    async with open_providers() as providers:
        got = await split_name(providers, name, settings, is_switch)
    assert f"{got['model_provider']} {got['model']}" == chosen


async def test_a_gateways_key_in_a_vendors_variable_is_not_sent_to_the_vendor(model, tmp_path):
    with ScriptedModel() as vendor:
        env = {"OPENAI_API_KEY": "the-gateways-key", "OPENAI_BASE_URL": vendor.url}
        tables = {"gateway": {"base_url": model.url, "env_key": "OPENAI_API_KEY"}}
        settings = settings_with(tmp_path, env, model_provider="gateway", model_providers=tables)
        async with open_providers() as providers:
            listed = await list_every_provider(providers, settings, settings)
            with pytest.raises(TriodeError, match="holds the key for gateway"):
                await split_name(providers, "openai/gpt-5.5", settings, is_switch=True)
    assert [each.provider_id for each in listed.models] == ["gateway"]
    assert vendor.connections == []


async def test_models_are_listed_while_a_provider_is_down(harness, servers):
    servers["responses"].__exit__()
    del harness.env["KEY_chat"]
    async with drive(harness) as driver:
        own = await driver.call(ModelList())
        every = await driver.call(ModelList(all_providers=True))
    assert [(each.model, each.is_default) for each in own.data] == [("gpt-5.5", True)]
    assert [each.model_provider for each in every.data] == ["one", "two"]
    assert own.problems == every.problems
    assert "Cannot reach" in own.problems[0]
    assert servers["chat"].connections == []


async def test_a_saved_model_is_the_next_default_unless_it_could_not_be(harness, servers):
    def saving(**values):
        return ConfigBatchWrite(edits=tuple(ConfigEdit(*pair) for pair in values.items()))

    file = harness.home / "config.toml"
    async with drive(harness, model_providers={"passing": {"name": "Only a flag"}}) as driver:
        with pytest.raises(TriodeError, match="Nothing was saved"):
            await driver.call(saving(model_provider="passing", model="m"))
        chosen = saving(model_provider="two", model="claude-x", model_reasoning_effort="high")
        assert (await driver.call(chosen)).status == "ok"
    saved = tomllib.loads(file.read_text())
    assert (saved["model_provider"], saved["model_reasoning_effort"]) == ("two", "high")
    assert 'model = "claude-x"  # Mine.' in file.read_text()
    harness.env["TRIODE_MODEL"] = "other"
    async with drive(harness) as driver:
        stronger = (await driver.call(saving(model="claude-y"))).overridden_metadata
    assert (stronger.source, stronger.effective_value) == ("TRIODE_MODEL", "other")


async def test_a_vendor_is_not_the_default_with_a_gateways_key(model, tmp_path):
    with ScriptedModel() as vendor:
        vendor.always("Hello.")
        env = {"OPENAI_API_KEY": "the-gateways-key", "OPENAI_BASE_URL": vendor.url}
        tables = {"gateway": {"base_url": model.url, "env_key": "OPENAI_API_KEY"}}
        settings = settings_with(tmp_path, env, model_providers=tables)
        async with open_link() as link:
            with pytest.raises(TriodeError, match="holds the key for gateway"):
                await link.choose(settings)
        with pytest.raises(TriodeError, match=r"Set voice\.provider"):
            provider_to_ask("openai", settings, "voice.provider")
        save_key("openai", "the-vendors-key", settings)
        async with open_model(settings) as chosen:
            await sample(chosen)
    assert [each.headers["authorization"] for each in vendor.requests] == ["Bearer the-vendors-key"]
