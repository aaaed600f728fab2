"""A real model on llama.cpp's own server, through each of its three formats."""

import json
import os
import shutil
import socket
import subprocess
from types import SimpleNamespace

import httpx
import pytest

from tests.support.requirements import granite_gguf
from tests.support.sampling import SHELL, open_model, request, result, sample, settings_for, user
from tests.support.waiting import wait_until
from triode.pipeline.history import Message, Text
from triode.pipeline.sampling import Finished, Retrying
from triode.ui.cli.live_check import check_live

WINDOW = 1024
pytestmark = pytest.mark.xdist_group("llama-server")


@pytest.fixture(scope="module")
def llama():
    program = os.environ.get("TRIODE_TEST_LLAMA_SERVER") or shutil.which("llama-server")
    if not program:
        pytest.skip("needs llama-server on PATH or in TRIODE_TEST_LLAMA_SERVER")
    command = [program, "-m", granite_gguf(), "--alias", "granite", "--jinja"]
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command += f"--host 127.0.0.1 --port {port} -c {WINDOW} -np 1 -t 1".split()
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            wait_until(lambda: _is_healthy(port) or process.poll() is not None)
            assert process.poll() is None, "llama-server exited"
            yield SimpleNamespace(url=f"http://127.0.0.1:{port}/v1")
        finally:
            process.kill()


def _is_healthy(port):
    try:
        return httpx.get(f"http://127.0.0.1:{port}/health", trust_env=False).is_success
    except httpx.TransportError:
        return False


@pytest.fixture(params=["responses", "chat", "anthropic"])
def settings(llama, tmp_path, request):
    facts = {"granite": {"temperature": 0, "max_output_tokens": 40}}
    provider = {"ask_model_facts": True}
    return settings_for(llama, tmp_path, request.param, provider, model="granite", models=facts)


def asking(*items, **fields):
    instructions = "Use the shell tool, then answer briefly."
    return request(*items, tools=(SHELL,), instructions=instructions, **fields)


async def test_a_turn_calls_a_tool_and_reads_its_result(settings):
    # The first reply stands for one from another provider.
    earlier = (user("Hi."), Message("assistant", (Text("Hello."),)))
    history = (*earlier, user("Run `cat word.txt` and tell me its output."))
    async with open_model(settings) as model:
        first = await sample(model, asking(*history))
        [made] = first.calls
        second = await sample(model, asking(*history, *first.items, result(made, "pineapple")))
    assert made.name == "shell"
    assert "word.txt" in json.loads(made.arguments)["cmd"]
    assert "pineapple" in second.text.lower()
    assert isinstance(second.ending, Finished)
    assert second.ending.usage.input > first.ending.usage.input > 0


async def test_the_server_tells_its_window_and_its_overflow_is_understood(settings):
    async with open_model(settings) as model:
        got = await sample(model, asking(user("word " * 2 * WINDOW)))
    assert model.facts.context_window == WINDOW
    assert (got.ending.kind, got.ending.window, got.of(Retrying)) == ("overflow", WINDOW, [])


async def test_an_output_schema_does_not_keep_the_model_from_its_tools(settings):
    asked = asking(user("Run `wc -l a.txt`."), output_schema={"type": "integer"})
    async with open_model(settings) as model:
        got = await sample(model, asked)
    assert [made.name for made in got.calls] == ["shell"]


async def test_the_live_check_sees_a_tool_call_and_the_cache(llama, tmp_path):
    facts = {"granite": {"temperature": 0, "max_output_tokens": 40, "small": True}}
    found = []
    await check_live(
        settings_for(llama, tmp_path, "chat", model="granite", models=facts), found.append
    )
    verdicts = {each.subject: each.verdict for each in found}
    assert {verdicts[each] for each in ("tool call", "second step", "cache")} == {"ok"}, found
    assert verdicts["image"] == "warning"  # This model reads none.
