"""Every address is a stub's, so that no test reaches a server that really runs on the machine."""

import msgspec
import pytest

from tests.support.web import web_server
from triode.actors.providers.local import LocalEngines, open_local_engines, wants_local
from triode.pipeline.config.schema import Config
from triode.pipeline.config.settings import Caller, Settings
from triode.pipeline.errors import TriodeError


def ollama(*loaded):
    running = [{"name": name, "context_length": 16384} for name in loaded]
    stored = [
        {"name": "embed:latest", "details": {"parameter_size": "137M"}},
        {"name": "huge:cloud", "remote_host": "https://cloud.invalid"},
        {"name": "coder:latest", "details": {"parameter_size": "30.5B"}},
        {"name": "tiny:1b", "details": {"parameter_size": "999.89M"}},
    ]

    def load(request):
        running.append({"name": request["model"], "context_length": 4096})
        return {"done": True}

    return {
        "/api/tags": {"models": stored},
        "/api/ps": {"models": running},
        "/api/show": lambda r: {"capabilities": [] if "embed" in r["model"] else ["tools"]},
        "/api/generate": load,
    }


def lmstudio():
    instances = []
    model = {"key": "org/coder", "type": "llm", "params_string": "7B"}
    model |= {"loaded_instances": instances, "capabilities": {"vision": True}}
    return {
        "/api/v1/models": {"models": [{"key": "nomic", "type": "embedding"}, model]},
        "/api/v1/models/load": lambda _: (
            instances.append({"config": {"context_length": 8192}}) or {}
        ),
    }


def llamacpp(owner="llamacpp"):
    model = {"id": "served", "owned_by": owner, "meta": {"n_ctx": 2048, "n_params": 350_000_000}}
    return {"/v1/models": {"data": [model]}}


@pytest.fixture
def resolve(tmp_path):
    async def run(servers, flags=None, ask=LocalEngines.resolve, **config):
        routes = {f"/{id}{path}": r for id, own in servers.items() for path, r in own.items()}
        flags = flags or {}
        with web_server(routes) as stub:
            ids = ("ollama", "lmstudio", "llamacpp")
            config["model_providers"] = {id: {"base_url": f"{stub.origin}/{id}/v1"} for id in ids}
            env = {"HOME": str(tmp_path), "HF_ENDPOINT": stub.origin}
            settings = Settings(
                caller=Caller(cwd=tmp_path, env=env, overrides=flags),
                config=msgspec.convert(config | flags, Config),
            )
            async with open_local_engines() as engines:
                try:
                    return await ask(engines, settings)
                except TriodeError as error:
                    return str(error)

    return run


def test_a_preferred_engine_alone_does_not_make_a_run_local():
    assert not wants_local(Config(local_provider="ollama"))
    assert wants_local(Config(oss=True))
    assert wants_local(Config(model_provider="embedded"))


async def test_a_loaded_model_is_preferred(resolve):
    model = await resolve({"ollama": ollama("tiny:1b"), "llamacpp": llamacpp()}, oss=True)
    assert (model.provider_id, model.name, model.provider.wire_api) == ("ollama", "tiny:1b", "chat")
    assert (model.facts.context_window, model.facts.small) == (16384, True)
    assert model.facts.temperature < 0.3
    assert model.facts.max_output_tokens


async def test_cloud_and_embedding_models_are_passed_over_and_the_true_window_is_read(resolve):
    model = await resolve({"ollama": ollama()}, oss=True)
    assert (model.name, model.facts.context_window) == ("coder:latest", 4096)
    assert not model.facts.small
    assert model.facts.temperature is None


async def test_the_server_that_has_the_model_is_used(resolve):
    model = await resolve({"ollama": ollama(), "lmstudio": lmstudio()}, oss=True, model="org/coder")
    assert model.provider_id == "lmstudio"
    assert (model.facts.context_window, model.facts.images) == (8192, True)


async def test_a_resumed_thread_keeps_its_engine_unless_a_flag_says_otherwise(resolve):
    servers = {"ollama": ollama(), "llamacpp": llamacpp()}
    resumed = {"model_provider": "llamacpp", "model": "served"}
    assert (await resolve(servers, local_provider="ollama", **resumed)).provider_id == "llamacpp"
    flags = {"local_provider": "ollama", "model": "Coder"}
    assert (await resolve(servers, flags, **resumed)).name == "coder:latest"


async def test_the_oss_flag_sets_aside_a_hosted_model_from_the_configuration(resolve):
    assert (
        await resolve({"llamacpp": llamacpp()}, {"oss": True}, model="gpt-5.5")
    ).name == "served"


async def test_with_no_server_the_embedded_engine_gets_the_default_model(resolve):
    assert "Cannot run ggml-org/gpt-oss-20b-GGUF" in await resolve({}, oss=True)


async def test_another_program_on_the_port_is_not_taken_for_llama_server(resolve):
    assert "gpt-oss" in await resolve({"llamacpp": llamacpp("openai")}, oss=True)
    page = {"llamacpp": {"/v1/models": b"<html>"}}
    assert "not answer like llama-server" in await resolve(page, model_provider="llamacpp")


async def test_an_unknown_model_gets_each_engine_s_reason(resolve):
    message = await resolve({"ollama": ollama()}, oss=True, model="other:8b")
    assert "coder:latest, tiny:1b" in message
    assert "ollama pull" in message
    assert "OWNER/NAME" in message


async def test_a_failed_load_is_reported_and_starts_no_download(resolve):
    message = await resolve({"ollama": ollama() | {"/api/generate": None}}, oss=True)
    assert message.startswith("Cannot load coder:latest")


async def test_listing_loads_nothing_and_passes_over_absent_servers(resolve):
    models = await resolve({"lmstudio": lmstudio()}, ask=LocalEngines.offered, oss=True)
    assert [(model.provider_id, model.name, model.facts.context_window) for model in models] == [
        ("lmstudio", "org/coder", None),
        ("embedded", "ggml-org/gpt-oss-20b-GGUF", 32768),
    ]
