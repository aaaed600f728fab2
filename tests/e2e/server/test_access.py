"""Who gets in, who is turned away, and how a listener starts and ends."""

import json
import socket
import sys

import pytest
from PIL import Image

from tests.support.model import say, stall, unfinished
from tests.support.model.calls import run
from tests.support.rpc import Refused, Server, serving
from tests.support.trees import mode_of


def http_status(server, head):
    with server.socket() as connected:
        connected.sendall(head)
        return int(connected.recv(1000).split()[1])


def test_a_tcp_listener_needs_its_token_even_on_loopback(harness):
    with serving(harness, "ws") as server:
        good = {"Authorization": f"Bearer {server.token}"}
        for headers, status in [
            ({}, 401),
            ({"Authorization": f"Bearer {server.token[:-1]}"}, 401),
            ({"Authorization": server.token}, 401),
            (good | {"Origin": "http://localhost"}, 403),
        ]:
            with pytest.raises(Refused) as refusal:
                server.connect(headers)
            assert refusal.value.code == status
        assert http_status(server, b"GET /readyz HTTP/1.1\r\nHost: x\r\n\r\n") == 200
        assert http_status(server, b'{"id":1,"method":"initialize"}\n') == 400
        assert http_status(server, b"GET / HTTP/1.1\r\nX: " + b"x" * 20_000) == 400
        assert server.connect(good).initialize().call("thread/loaded/list")["data"] == []
        token = server.token
    assert mode_of(harness.home / "server" / "token") == 0o600
    with serving(harness, "ws") as again:
        assert again.token == token


def test_a_unix_socket_is_its_owners_alone_and_never_takes_anothers_place(harness):
    path = harness.folder / "s"
    path.write_text("mine")
    assert "Cannot listen" in harness.run("app-server", "--listen", f"unix://{path}", code=1).stderr
    assert path.read_text() == "mine"
    path.unlink()
    with socket.socket(socket.AF_UNIX) as stale:
        stale.bind(str(path))
    with serving(harness, "unix") as server:
        assert mode_of(path) == 0o600
        assert "already" in harness.run("app-server", "--listen", server.url, code=1).stderr
        with pytest.raises(Refused):
            server.connect({"Origin": "https://example.invalid"})
        assert server.client().call("server/status/read")["pid"] == server.process.pid
    assert not path.exists()


@pytest.mark.parametrize("network", [False, True])
def test_a_sandboxed_command_reaches_neither_socket_nor_token(harness, network):
    (token := harness.folder / "token").write_text("\ufeffsesame-sesame\r\n")
    flags = "--ws-auth", "capability-token", "--ws-token-file", token
    with serving(harness, "unix") as local, serving(harness, "ws", *flags) as server:
        rpc = server.connect({"Authorization": "Bearer sesame-sesame"}).initialize()
        connect = "import socket, sys; socket.socket(socket.AF_UNIX).connect(sys.argv[1])"
        policy = {"sandboxPolicy": {"type": "workspaceWrite", "networkAccess": network}}
        dial = [sys.executable, "-c", connect, local.url.removeprefix("unix://")]

        assert "PermissionError" in rpc.call("command/exec", command=dial, **policy)["stderr"]
        assert rpc.call("command/exec", command=["cat", str(token)], **policy)["stdout"] == ""


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["app-server", "--listen", "ws://0.0.0.0:0"], "Use wss://"),
        (["app-server", "--listen", "wss://127.0.0.1:0"], "--tls-cert"),
        (["exec", "--remote", "ws://example.invalid:1", "hi"], "Use wss://"),
    ],
)
def test_nothing_leaves_loopback_in_the_clear(own_network, harness, arguments, cause):
    refused = harness.run(*arguments, code=None)
    assert refused.returncode and cause in refused.stderr


def test_a_remote_run_brings_its_flags_and_images_but_not_its_environment(
    own_network, harness, model
):
    model.script(run("echo [$WHOSE] > seen.txt"), "Seen.")
    Image.new("RGB", (4, 4)).save(image := harness.folder / "dot.png")
    elsewhere = harness.env | {"HOME": str(harness.temp), "WHOSE": "client"}
    harness.env["WHOSE"] = "server"
    with serving(harness, "wss", host="0.0.0.0") as server:
        remote = "--remote", server.url, "--remote-auth-token-env", "TOKEN"

        def far(*arguments, code=1, **variables):
            trusting = {"TOKEN": server.token, "SSL_CERT_FILE": str(server.authority)}
            env = elsewhere | trusting | variables
            return harness.exec(*remote, *arguments, env=env, cwd=harness.temp, code=code)

        assert "certificate" in far("Look.", SSL_CERT_FILE="/dev/null").stderr
        assert "needs its token" in far("Look.", TOKEN="wrong").stderr
        assert "has no folder /nowhere" in far("-C", "/nowhere", "Look.").stderr
        assert far("-C", harness.work, "-i", image, "Look.", code=0).stdout == "Seen.\n"
    assert (harness.work / "seen.txt").read_text() == "[server]\n"
    assert len(model.requests[0].images) == 1
    assert str(image) not in json.dumps(harness.records("shown"))


@pytest.mark.parametrize("transport", ["stdio", "unix"])
def test_a_stopped_server_lets_its_clients_see_their_turns_end(harness, model, transport):
    model.script([unfinished(say("Half")), stall()])
    with serving(harness, transport) as server:
        rpc = server.client()
        rpc.start(rpc.thread())
        waiting = rpc.ask("command/exec", command=["sleep", "99"], disableTimeout=True)
        rpc.next("item/agentMessage/delta")
        rpc.call("account/read")
        server.process.terminate()

        assert rpc.end()["status"] == "interrupted"
        with pytest.raises(Refused, match="the server has stopped"):
            rpc.answer_to(waiting)
        with pytest.raises(EOFError):
            rpc.next("anything")
        server.process.wait()


def test_the_end_of_input_answers_what_was_asked_and_ends_the_turn(harness, model):
    model.script(run("sleep 99"))
    server = Server(harness, "stdio")
    with server.process:
        rpc = server.client()
        rpc.start(rpc.thread())
        rpc.next("item/started", lambda event: event["item"]["type"] == "commandExecution")
        last = rpc.ask("command/exec", command=["echo", "last"])
        rpc.close()

        assert rpc.answer_to(last)["stdout"] == "last\n"
        assert server.process.wait() == 0
    assert '"interrupted"' in harness.transcripts()[0].read_text()
