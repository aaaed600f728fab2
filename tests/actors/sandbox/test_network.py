"""Every server here is started by the test, on loopback."""

import io
import shlex
import zipfile
from functools import partial
from importlib.util import find_spec

import pytest
import trio

from tests.support.sandbox import CONFINED
from tests.support.web import web_server
from triode.actors.sandbox.grants import granting
from triode.pipeline.protocol.questions import Grant

LISTED = {"allow": ["127.0.0.1"]}
# `--noproxy` sends even a loopback address to the proxy.
confined = pytest.mark.parametrize("backend", CONFINED)
CURL = "curl -fsS --noproxy ''"


@pytest.fixture
def server():
    with web_server() as server:
        yield server


@pytest.mark.parametrize("how", ["", "--proxytunnel"])
@confined
async def test_a_listed_host_is_reached_and_its_connections_attributed(
    machine, backend, server, how
):
    first, second = [], []
    url = f"http://127.0.0.1:{server.port}/a?b"
    async with machine.session(backend, network=LISTED) as session:
        result = await session.run(
            f"curl -fsS {how} '{url}'", on_connection=lambda *c: first.append(c)
        )
        upload = f"seq 50000 > f; curl -fsS {how} -H Expect: --data-binary @f '{url}' | cmp - f"
        assert (await session.run(upload, on_connection=lambda *c: second.append(c))).status == 0
        assert (await session.run(f"curl -fsS --noproxy '*' '{url}'")).status == 7
    assert result.output == "served"
    assert first == second == [("127.0.0.1", server.port, True)]
    method, target, headers, _ = server.seen[0]
    assert (method, target) == ("GET", "/a?b")
    assert not any(name.lower().startswith("proxy-") for name in headers)


@confined
async def test_an_unlisted_host_is_refused_with_the_grant_that_opens_it(machine, backend, server):
    script, seen = f"{CURL} -p 127.0.0.1:{server.port}", []
    async with machine.session(backend) as session:
        denial = (await session.run(script, on_connection=lambda *c: seen.append(c))).denial
        assert (denial.hosts, server.seen) == ((f"localhost:{server.port}",), [])
        assert seen == [("127.0.0.1", server.port, False)]
        granted = granting(session.permissions, hosts=denial.hosts)
        assert (await session.run(script, granted)).output == "served"


@pytest.mark.parametrize("answer", [True, False])
@confined
async def test_the_user_is_asked_once_about_an_unlisted_host(machine, backend, server, answer):
    asked = []

    async def ask(grant, reason, context):
        asked.append(grant)
        return answer

    async with machine.session(backend) as session:
        await session.run(f"{CURL} LOCALHOST:{server.port};" * 2, ask=ask)
    assert (asked, len(server.seen)) == ([Grant(ports=(server.port,))], 2 * answer)


@confined
async def test_an_open_question_ends_with_its_command(machine, backend, server):
    asked, withdrawn = trio.Event(), trio.Event()

    async def ask(*_):
        asked.set()
        try:
            await trio.sleep_forever()
        finally:
            withdrawn.set()

    async with machine.session(backend) as session:
        process = await session.spawn(f"{CURL} localhost:{server.port}", ask=ask)
        await asked.wait()
        await process.aclose()
        await withdrawn.wait()
    assert server.seen == []


@pytest.mark.parametrize(
    "network",
    [
        {"allow": ["localhost"], "deny": ["localhost"]},
        {"allow": ["localhost"], "deny": ["127.0.0.0/8", "::1"]},
        {"allow": ["*"]},
    ],
)
@confined
async def test_deny_wins_and_a_private_address_needs_listing(machine, backend, server, network):
    result = await machine.run(f"{CURL} localhost:{server.port}", backend, network=network)
    assert "403" in result.output
    assert server.seen == []


@confined
async def test_the_proxy_refuses_a_stale_token_and_nonsense(machine, backend, server):
    send = "exec 3<>/dev/tcp/127.0.0.1/${http_proxy##*:}; printf %s >&3; head -1 <&3"
    async with machine.session(backend, network=LISTED) as session:
        stale = (await session.run("printf %s $http_proxy")).output
        assert "407" in (await session.run(f"{CURL} -x {stale} 127.0.0.1:{server.port}")).output
        nonsense = send.replace("%s", shlex.quote(r"\377 nonsense\r\n\r\n"))
        assert "400" in (await session.run(nonsense)).output
    assert server.seen == []


@pytest.mark.usefixtures("only_the_proxy_resolves")
@pytest.mark.parametrize("variable", ["HTTP_PROXY", "all_proxy"])
@confined
async def test_traffic_goes_on_through_the_users_own_proxy(machine, backend, server, variable):
    machine.env[variable] = machine.env["FTP_PROXY"] = f"http://me:pw@127.0.0.1:{server.port}"
    script = "curl -fsS http://a.test/x; env | grep -c me:pw"
    result = await machine.run(script, backend, network={"allow": ["a.test"]})
    [(_, target, headers, _)] = server.seen
    assert (result.output, target) == ("served0\n", "http://a.test/x")
    assert headers["Proxy-Authorization"] == "Basic bWU6cHc="


@pytest.fixture
def only_the_proxy_resolves(monkeypatch):
    async def look_up(host, port):
        return []

    monkeypatch.setattr("triode.actors.sandbox.route.look_up", look_up)


@pytest.mark.usefixtures("only_the_proxy_resolves")
@pytest.mark.parametrize("scheme", ["https", "socks5"])
@confined
async def test_another_kind_of_proxy_is_not_sent_a_password(machine, backend, server, scheme):
    machine.env["http_proxy"] = f"{scheme}://me:pw@127.0.0.1:{server.port}"
    result = await machine.run("curl -sS http://a.test", backend, network={"allow": ["a.test"]})
    assert ("only through an http:// proxy" in result.output, server.seen) == (True, [])


@pytest.mark.usefixtures("only_the_proxy_resolves")
@confined
async def test_a_tunnel_that_the_users_proxy_refuses_carries_nothing(machine, backend):
    received = []

    async def refuse(stream):
        async for data in stream:
            received.append(data)
            await stream.send_all(b"HTTP/1.1 403 Forbidden\r\nContent-Length: 0\r\n\r\n")

    script = (
        "exec 3<>/dev/tcp/127.0.0.1/${http_proxy##*:}; key=${http_proxy#*//};"
        r"printf 'CONNECT a.test:1 HTTP/1.1\r\nProxy-Authorization: Basic %s\r\n\r\nsecond' "
        "$(printf ${key%@*} | base64) >&3; head -1 <&3"
    )
    async with trio.open_nursery() as nursery:
        [listener] = await nursery.start(partial(trio.serve_tcp, refuse, 0, host="127.0.0.1"))
        machine.env["https_proxy"] = f"127.0.0.1:{listener.socket.getsockname()[1]}"
        result = await machine.run(script, backend, network={"allow": ["a.test"]})
        nursery.cancel_scope.cancel()
    assert b"second" not in b"".join(received)
    assert "502" in result.output


@pytest.mark.skipif(not find_spec("pip"), reason="needs pip")
@confined
async def test_pip_downloads_through_the_proxy(machine, backend):
    wheel, name = io.BytesIO(), "demo-1-py3-none-any.whl"
    with zipfile.ZipFile(wheel, "w") as files:
        files.writestr("demo-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: demo\nVersion: 1")
        files.writestr("demo-1.dist-info/WHEEL", "Wheel-Version: 1.0")
    pages = {"/demo/": f'<a href="/{name}">{name}</a>'.encode(), f"/{name}": wheel.getvalue()}
    machine.env |= {"PIP_CONFIG_FILE": "/dev/null", "PIP_DISABLE_PIP_VERSION_CHECK": "1"}
    with web_server(pages, {"Content-Type": "text/html"}) as index:
        script = f"python -m pip download -q -i http://127.0.0.1:{index.port} demo"
        result = await machine.run(script, backend, network=LISTED)
    assert (machine.work / name).exists(), result


@confined
async def test_network_access_opens_the_network(machine, server, backend):
    opened = {"network_access": True}
    result = await machine.run(
        f"curl -fsS 127.0.0.1:{server.port}", backend, sandbox_workspace_write=opened
    )
    assert result.output == "served"
