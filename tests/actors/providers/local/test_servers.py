"""Every address is a stub's, so that no test reaches a server that really runs on the machine."""

import msgspec
import pytest

from tests.support.model import say, usage
from tests.support.sampling import open_model, sample, settings_for
from tests.support.web import web_server
from triode.actors.providers.local import LocalEngines, open_local_engines, wants_local
from triode.pipeline.config.schema import Config
from triode.pipeline.config.settings import Caller, Settings
from triode.pipeline.errors import TriodeError
from triode.pipeline.models.built_in import local_url
from triode.pipeline.sampling import Notice


def ollama(*loaded, window=4096):
    running, derived = dict.fromkeys(loaded, 16384), {}
    stored = [
        {"name": "embed:latest", "details": {"parameter_size": "137M"}},
        {"name": "huge:cloud", "remote_host": "https://cloud.invalid"},
        {"name": "retired:cloud", "remote_host": "https://cloud.invalid"},
        {"name": "coder:latest", "details": {"parameter_size": "30.5B"}},
        {"name": "tiny:1b", "details": {"parameter_size": "999.89M"}},
    ]

    def load(request):
        name = request["model"]
        running.clear()
        running[name] = derived[name]["parameters"]["num_ctx"] if name in derived else window
        return {"done": True}

    def card(request):
        info = {"general.architecture": "a", "a.context_length": 40960}
        capabilities = [] if "embed" in request["model"] else ["tools"]
        is_retired = request["model"] == "retired:cloud"
        return None if is_retired else {"capabilities": capabilities, "model_info": info}

    return {
        "/api/tags": lambda _: {"models": stored + [{"name": name} for name in derived]},
        "/api/ps": lambda _: {
            "models": [{"name": name, "context_length": size} for name, size in running.items()]
        },
        "/api/show": card,
        "/api/generate": load,
        "/api/create": lambda request: derived.update({request["model"]: request}) or {},
    }


def lmstudio():
    instances = {}

    def models(_):
        model = {"key": "org/coder", "type": "llm", "max_context_length": 20000}
        model |= {"loaded_instances": [*instances.values()], "capabilities": {"vision": True}}
        return {"models": [{"key": "nomic", "type": "embedding"}, model]}

    def load(request):
        assert not instances, "There is memory for only one."
        config = {"context_length": request.get("context_length", 4096)}
        return instances.setdefault("one", {"id": "one", "config": config})

    return {
        "/api/v1/models": models,
        "/api/v1/models/load": load,
        "/api/v1/models/unload": lambda request: instances.pop(request["instance_id"]),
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
    model = await resolve(
        {"ollama": ollama("tiny:1b", window=16384), "llamacpp": llamacpp()}, oss=True
    )
    assert (model.provider_id, model.name, model.provider.wire_api) == ("ollama", "tiny:1b", "chat")
    assert (model.facts.context_window, model.facts.small) == (16384, True)
    assert model.facts.temperature < 0.3
    assert model.facts.max_output_tokens


async def test_cloud_and_embedding_models_are_passed_over_and_the_true_window_is_read(resolve):
    model = await resolve({"ollama": ollama("coder:latest", window=20000)}, oss=True)
    assert (model.name, model.facts.context_window) == ("coder:latest", 20000)
    assert not model.facts.small
    assert model.facts.temperature is None


async def test_the_server_that_has_the_model_is_used(resolve):
    model = await resolve({"ollama": ollama(), "lmstudio": lmstudio()}, oss=True, model="org/coder")
    assert model.provider_id == "lmstudio"
    assert (model.facts.context_window, model.facts.images) == (20000, True)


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


async def test_ollama_gets_a_derived_model_for_a_larger_window(resolve):
    servers = {"ollama": ollama()}
    for configured, window in (None, 32768), (None, 32768), (99999, 40960):
        model = await resolve(servers, oss=True, model="coder", model_context_window=configured)
        assert (model.name, model.facts.context_window) == ("coder:latest", window)
        assert model.served_as == f"coder:latest-triode-{window}"
    offered = await resolve(servers, ask=LocalEngines.offered, model_provider="ollama")
    assert [model.name for model in offered] == ["huge:cloud", "coder:latest", "tiny:1b"]


async def test_a_window_that_cannot_be_loaded_names_the_setting_that_avoids_it(resolve):
    servers = {"ollama": ollama() | {"/api/create": None}}
    assert "model_context_window to less, such as 4096" in await resolve(servers, oss=True)
    assert (await resolve(servers, oss=True, model_context_window=4096)).served_as == "coder:latest"


async def test_no_setting_raises_the_window_that_a_server_has(model, tmp_path):
    model.pages |= llamacpp()
    model.script("Hello.")
    config = {"model_provider": "llamacpp", "model": "served", "model_context_window": 65536}
    async with open_model(settings_for(model, tmp_path, "chat", **config)) as chosen:
        assert chosen.facts.context_window == 2048
        assert "only 2,048 tokens" in (await sample(chosen)).of(Notice)[0].message


@pytest.mark.parametrize(("words", "requests"), [(10, 1), (5000, 0)])
def test_no_answer_to_a_cut_prompt_counts_as_a_success(harness, model, words, requests):
    listed = {"models": [{"name": "m", "context_length": 4096}]}
    model.pages |= {"/api/tags": listed, "/api/ps": listed, "/api/generate": {}}
    model.pages["/api/show"] = {"capabilities": ["tools"]}
    model.script([say("Hm?"), usage(input=4096)])
    flags = [f"model_providers.ollama.base_url={model.url}", "model_context_window=4096"]
    flags = [f"-c{flag}" for flag in flags]
    done = harness.exec("--oss", "--local-provider=ollama", *flags, "word " * words, code=1)
    assert "horten the input" in done.stderr
    assert len(model.requests) == requests


@pytest.mark.parametrize(
    ("env", "url"),
    [
        ({"OLLAMA_HOST": "box"}, "http://box:11434/v1"),
        ({"OLLAMA_HOST": ":9"}, "http://localhost:9/v1"),
        ({"OLLAMA_HOST": "[::1]"}, "http://[::1]:11434/v1"),
        ({"OLLAMA_HOST": "https://box/ollama/"}, "https://box/ollama/v1"),
        ({"OLLAMA_HOST": "box", "CODEX_OSS_PORT": "9"}, "http://localhost:9/v1"),
        ({"CODEX_OSS_BASE_URL": "http://box:9/v1"}, "http://box:9/v1"),
    ],
)
def test_ollama_is_looked_for_where_its_other_clients_look(env, url):
    assert local_url("ollama", env) == url
