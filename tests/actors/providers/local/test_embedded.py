import os
import subprocess
import sys
import threading

import httpx
import psutil
import pytest
import trio

from tests.support.requirements import granite_gguf
from tests.support.tiny_model import REVISION, hub_routes, hub_server, tiny_repository
from tests.support.waiting import eventually, settled
from triode.actors.providers.local import open_local_engines
from triode.actors.providers.local.convert import Conversion
from triode.pipeline.config.schema import Config
from triode.pipeline.config.settings import Caller, Settings
from triode.pipeline.errors import TriodeError


@pytest.fixture
def hub():
    with hub_server("test/tiny", tiny_repository(shards=2)) as server:
        yield server


@pytest.fixture
def settings_for(tmp_path, hub):
    def make(model, env=None, **config):
        env = {"HOME": str(tmp_path), "HF_ENDPOINT": hub.origin} | (env or {})
        config = Config(model=model, model_provider="embedded", **config)
        return Settings(caller=Caller(cwd=tmp_path, env=env), config=config)

    return make


@pytest.fixture
def tiny_gguf(tmp_path):
    for name, data in tiny_repository().items():
        (tmp_path / name).write_bytes(data)
    Conversion(tmp_path).write(list(tmp_path.glob("*.safetensors")), tmp_path / "tiny.gguf")
    return tmp_path / "tiny.gguf"


async def resolve_once(settings):
    async with open_local_engines() as engines:
        return await engines.resolve(settings)


async def refusal(settings):
    async with open_local_engines() as engines:
        with pytest.raises(TriodeError) as caught:
            await engines.resolve(settings)
    return str(caught.value)


async def chat(model, text, key=None):
    key = key or model.provider.experimental_bearer_token
    async with httpx.AsyncClient(trust_env=False, timeout=120) as client:
        return await client.post(
            f"{model.provider.base_url}/chat/completions",
            headers={"Authorization": f"Bearer {key}"},
            json={"messages": [{"role": "user", "content": text}], "max_tokens": 12, "top_k": 1},
        )


def workers(parent=None):
    children = psutil.Process(parent).children()
    return [c for c in children if c.status() != "zombie" and "local.worker" in str(c.cmdline())]


def downloads(hub):
    return [visit.path for visit in hub.seen if visit.method == "GET" and "/resolve/" in visit.path]


async def test_the_converted_granite_gives_a_sensible_answer(settings_for):
    async with open_local_engines() as engines:
        model = await engines.resolve(settings_for(str(granite_gguf()), model_context_window=1024))
        reply = await chat(model, "What is the capital of France?")
    assert "Paris" in reply.json()["choices"][0]["message"]["content"]
    assert (model.facts.small, model.facts.context_window) == (True, 1024)


async def test_sessions_share_one_quiet_private_engine(settings_for, tiny_gguf, capfd):
    models = []

    async def resolve(engines):
        models.append(await engines.resolve(settings_for("tiny.gguf")))

    async with open_local_engines() as engines:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(resolve, engines)
            nursery.start_soon(resolve, engines)
        [worker] = workers()
        assert models[0] == models[1]
        assert (await chat(models[0], "hi", key="wrong")).status_code == 401
        assert models[0].provider.experimental_bearer_token not in str(worker.cmdline())
    assert models[0].name == str(tiny_gguf)
    assert not worker.is_running()
    assert capfd.readouterr() == ("", "")


async def test_an_engine_that_died_is_started_again(settings_for, tiny_gguf):
    async with open_local_engines() as engines:
        first = await engines.resolve(settings_for("tiny.gguf"))
        [worker] = workers()
        worker.kill()
        await eventually(lambda: not worker.is_running())
        await settled()
        second = await engines.resolve(settings_for(first.name))
        assert second.provider != first.provider
        assert len(workers()) == 1


def test_the_engine_dies_when_triode_is_killed(tiny_gguf, tmp_path):
    program = """
import pathlib, sys, trio
from triode.actors.providers.local.embedded import EmbeddedEngines
async def main():
    async with trio.open_nursery() as nursery:
        from triode.pipeline.config.settings import Caller
        caller = Caller(cwd=pathlib.Path.cwd(), env={"HOME": "."})
        await EmbeddedEngines(nursery).serve(sys.argv[1], 512, caller)
        print(flush=True)
trio.run(main)
"""
    argv = [sys.executable, "-c", program, tiny_gguf]
    with subprocess.Popen(argv, cwd=tmp_path, stdout=subprocess.PIPE) as parent:
        parent.stdout.readline()
        [worker] = workers(parent.pid)
        parent.kill()
    psutil.wait_procs([worker], timeout=10)
    assert not worker.is_running() or worker.status() == "zombie"


async def test_two_processes_download_once_and_a_third_needs_no_network(settings_for, hub, capfd):
    async with trio.open_nursery() as nursery:
        nursery.start_soon(resolve_once, settings_for("test/tiny"))
        nursery.start_soon(resolve_once, settings_for("test/tiny"))
    assert len(downloads(hub)) == 4
    said = capfd.readouterr().err
    assert said.count("Converting test/tiny") == 1
    assert "\r" not in said and said.count("100%") == 2  # Into a file, a bar is one line.
    hub.seen.clear()
    model = await resolve_once(settings_for("test/tiny"))
    assert (model.provider_id, model.name, hub.seen) == ("embedded", "test/tiny", [])


async def test_an_interrupted_download_leaves_nothing_behind(settings_for, hub, tmp_path):
    path = f"/test/tiny/resolve/{REVISION}/model-00002-of-00002.safetensors"
    weights, released = hub.routes[path], threading.Event()
    hub.routes[path] = lambda method: (method == "HEAD" or released.wait()) and weights
    async with open_local_engines() as engines:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(engines.resolve, settings_for("test/tiny"))
            await eventually(lambda: path in downloads(hub))
            nursery.cancel_scope.cancel()
        released.set()
        assert not workers()
        assert not list(tmp_path.rglob("*.incomplete"))
        assert (await engines.resolve(settings_for("test/tiny"))).facts.small


async def test_an_unsupported_model_is_refused_before_its_weights_are_fetched(settings_for, hub):
    hub.routes = hub_routes("test/bert", tiny_repository(model_type="bert"))
    assert "architecture is bert" in await refusal(settings_for("test/bert"))
    assert not [visit for visit in hub.seen if visit.path.endswith(".safetensors")]


@pytest.mark.parametrize(("quant", "build"), [("", "m-Q4_K_M.gguf"), (":f16", "m-F16.gguf")])
async def test_only_the_chosen_build_is_downloaded(settings_for, hub, tiny_gguf, quant, build):
    names = ["m-BF16.gguf", "m-F16.gguf", "m-Q4_K_M.gguf", "m-UD-Q4_K_M.gguf", "mmproj-F16.gguf"]
    hub.routes = hub_routes("test/builds", dict.fromkeys(names, tiny_gguf.read_bytes()))
    await resolve_once(settings_for(f"test/builds{quant}"))
    assert [os.path.basename(path) for path in downloads(hub)] == [build]


async def test_a_missing_build_lists_the_others(settings_for, hub):
    parts = ["big-Q6_K-00001-of-00002.gguf", "big-Q6_K-00002-of-00002.gguf", "big-Q8_0.gguf"]
    hub.routes = hub_routes("test/builds", dict.fromkeys(parts, b""))
    assert "big-Q6_K, big-Q8_0." in await refusal(settings_for("test/builds:Q2_K"))


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ("test/absent", "answered 404"),
        ("absent.gguf", "no model file"),
        ("qwen3:8b", "OWNER/NAME"),
        ("broken.gguf", "engine.log"),
    ],
)
async def test_a_bad_model_gets_a_clear_error(settings_for, tmp_path, model, message):
    (tmp_path / "broken.gguf").write_text("not a model")
    assert message in await refusal(settings_for(model))


async def test_without_the_extra_it_says_what_to_install(settings_for, tmp_path, hub, monkeypatch):
    (tmp_path / "xllamacpp.py").write_text("raise ModuleNotFoundError(name='xllamacpp')")
    monkeypatch.setattr("sys.path", [*sys.path[:1], str(tmp_path), *sys.path[1:]])
    message = await refusal(settings_for("test/tiny"))
    assert "'.[local]'" in message
    assert hub.seen == []


async def test_the_engine_imports_nothing_from_the_workspace(settings_for, tiny_gguf, tmp_path):
    (tmp_path / "xllamacpp.py").write_text("raise SystemExit(1)")
    assert (await resolve_once(settings_for("tiny.gguf"))).provider_id == "embedded"
