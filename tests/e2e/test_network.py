"""What the model and each kind of client learn of a job's servers and of the network."""

import re

from trio_websocket import open_websocket_url

from tests.support.embedded import drive
from tests.support.harness import events_in
from tests.support.model import call, say
from tests.support.web import web_server
from triode.pipeline.protocol.notifications import JobListening, ThreadWarning
from triode.pipeline.protocol.requests import JobsList

WEBSOCKET = """
import os, time, trio, trio_websocket

async def echo(request):
    socket = await request.accept()
    await socket.send_message(await socket.get_message())
    await trio.sleep_forever()

while not os.path.exists("start"):
    time.sleep(0.01)
trio.run(trio_websocket.serve_websocket, echo, "127.0.0.1", 0, None)
"""


async def test_a_server_that_starts_after_its_turn_is_announced_and_opened(harness, model):
    (harness.work / "server.py").write_text(WEBSOCKET)
    model.script(call("exec_command", cmd="python server.py", yield_time_ms=1), say("."), say("."))
    async with drive(harness) as user:
        await user.turn("serve")
        (harness.work / "start").touch()
        url = (await user.next(JobListening)).url
        async with open_websocket_url(url.replace("http", "ws")) as socket:
            await socket.send_message("reload")
            assert await socket.get_message() == "reload"
        assert (await user.call(JobsList(user.id))).data[0].urls == (url,)
        await user.turn("where?")
    assert f"at {url}." in str(model.requests[-1].body)


def test_exec_and_the_model_are_told_of_another_port(harness, model):
    with web_server() as taken:
        serve = f"python -m http.server {taken.port}"
        wait = f"until curl -s localhost:{taken.port} | grep -q Directory; do sleep 0.1; done"
        model.script(
            call("exec_command", cmd=serve, yield_time_ms=1),
            call("exec_command", cmd=f"{wait}; sleep 0.5", yield_time_ms=60_000),
            say("."),
        )
        events = events_in(harness.exec("--json", "serve").stdout)
    [event] = [event for event in events if event["type"] == "job.listening"]
    assert re.fullmatch(rf"Port {taken.port} is taken .* serves {event['url']}", event["message"])
    assert f"at {event['url']}. Port {taken.port} is taken" in str(model.requests[-1].body)
    assert taken.seen == []


async def test_a_job_that_is_blocked_after_its_turn_is_reported(harness, model):
    with web_server() as database:
        script = f"until [ -e start ]; do sleep 0.01; done; curl {database.origin}; sleep 600"
        model.script(call("exec_command", cmd=script, yield_time_ms=1), say("."), say("."))
        async with drive(harness) as user:
            await user.turn("serve")
            (harness.work / "start").touch()
            await user.next(ThreadWarning, lambda event: f":{database.port}." in event.message)
            await user.turn("why?")
    assert f"blocked localhost:{database.port}. If it is" in str(model.requests[-1].body)


def test_a_credential_that_a_registry_repeats_is_redacted(harness, model):
    token = "Zk3v9QpX2mLw"
    with web_server({"/a": f"bad token {token}".encode()}) as registry:
        settings = f"registry={registry.origin}\n//127.0.0.1:{registry.port}/:_authToken={token}"
        (harness.user_home / ".npmrc").write_text(settings)
        model.script(call("exec_command", cmd=f"curl -s {registry.origin}/a"), say("."))
        harness.exec("-c", f"network.allow=['localhost:{registry.port}']", "install")
    [output] = model.requests[-1].outputs
    assert registry.seen[0].headers["Authorization"] == f"Bearer {token}"
    assert output.startswith("bad token") and token not in output
