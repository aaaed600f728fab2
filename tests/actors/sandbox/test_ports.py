"""Servers that jobs start, and the user's own services. All are on this test's loopback ports."""

import shlex
import socket
import socketserver
import threading
from contextlib import contextmanager

import pytest
import trio

from tests.support.sandbox import CONFINED, read_until
from tests.support.web import web_server
from triode.actors.sandbox.grants import grant_from, with_grant
from triode.pipeline.protocol.questions import Grant

pytestmark = pytest.mark.parametrize("backend", CONFINED)

ECHO = """
import socket, sys
family = socket.AF_INET6 if ":" in sys.argv[1] else socket.AF_INET
server = socket.create_server((sys.argv[1], int(sys.argv[2])), family=family)
print("up", flush=True)
while client := server.accept()[0]:
    client.sendall(b"job\\n")
    while data := client.recv(65536):
        client.sendall(data)
    client.close()
"""


def serve(port, address="0.0.0.0"):
    return f"python -S -c {shlex.quote(ECHO)} {address} {port}"


def greeting(port):
    return f"head -1 </dev/tcp/127.0.0.1/{port}"


def python_greeting(connect):
    return f"python -S -c {shlex.quote(f'import _socket as s; {connect}; print(c.recv(9))')}"


def unix_greeting(path):
    connect = python_greeting(f"c = s.socket(s.AF_UNIX); c.connect('{path}')")
    return f"{connect} || ! echo cannot connect to {path}"


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@contextmanager
def service(address=("127.0.0.1", 0)):
    """One of the user's. Like a database, it speaks first and knows no HTTP."""

    class Greeter(socketserver.BaseRequestHandler):
        def handle(self):
            self.request.sendall(b"user\n")

    is_unix = isinstance(address, str)
    kind = socketserver.UnixStreamServer if is_unix else socketserver.TCPServer
    with kind(address, Greeter) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield address if is_unix else server.server_address[1]
        finally:
            server.shutdown()


async def start_job(session, script):
    job = await session.spawn(script)
    await read_until(job, "up")
    while not (published := await job.servers.publish_new()):
        await job.servers.wait_for_new()
    return job, published[0]


async def talk(port, data=b"", address="127.0.0.1"):
    async with await trio.open_tcp_stream(address, port) as stream:
        await stream.send_all(data)
        await stream.send_eof()
        return b"".join([chunk async for chunk in stream])


@pytest.mark.parametrize("address", ["127.0.0.1", "::1"])
async def test_a_jobs_server_is_open_to_the_user_while_the_job_lives(machine, backend, address):
    port = free_port()
    async with machine.session(backend) as session:
        for _ in range(2):  # A restart gets the same port.
            job, published = await start_job(session, serve(port, address))
            assert (published.url, published.remark) == (f"http://localhost:{port}", None)
            for number in range(20):
                assert await talk(port, b"%d" % number, address) == b"job\n%d" % number
            await job.aclose()
            with pytest.raises(OSError):
                await talk(port, b"", address)


async def test_a_job_gets_another_port_outside_if_its_own_is_taken(machine, backend):
    with service() as port:
        async with machine.session(backend) as session:
            _, published = await start_job(session, serve(port))
            assert published.remark == f"Port {port} is taken on this machine."
            assert (await talk(port), await talk(published.outside_port)) == (b"user\n", b"job\n")
            assert (await session.run(greeting(port))).output == "job\n"
            assert "in use" in (await session.run(serve(port))).output
            other = await machine.run(greeting(published.outside_port), backend)
            assert "refused" in other.output


async def test_a_job_cannot_stand_in_for_a_server_that_triode_connects_to(machine, backend):
    port = free_port()
    providers = {"mine": {"base_url": f"http://localhost:{port}/v1"}}
    async with machine.session(backend, model_providers=providers) as session:
        _, published = await start_job(session, serve(port))
        assert "triode connects to" in published.remark
        assert await talk(published.outside_port) == b"job\n"
        with pytest.raises(OSError):
            await talk(port)


async def test_a_listed_port_is_plain_tcp_and_opens_no_other(machine, backend):
    # As Java connects: with an IPv6 socket, which a timeout makes non-blocking.
    client = "c = s.socket(s.AF_INET6); c.settimeout(60); c.connect(('::ffff:127.0.0.1', %d))"
    with service() as port, web_server() as other:
        listed = {"allow": [f"localhost:{port}", f"localhost:{(down := free_port())}"]}
        async with machine.session(backend, network=listed) as session:
            assert (await session.run(greeting(port))).output == "user\n"
            assert "user" in (await session.run(python_greeting(client % port))).output
            refused = await session.run(f": </dev/tcp/127.0.0.1/{down}")
            assert ("refused" in refused.output, refused.denial) == (True, None)
            for how in ("", "--noproxy ''"):
                result = await session.run(f"curl -fsS {how} localhost:{other.port}")
                assert f'grant: ["localhost:{other.port}"]' in result.denial.message
    assert other.seen == []


@pytest.mark.parametrize("answer", [True, False])
async def test_the_user_is_asked_only_about_a_port_that_has_a_service(machine, backend, answer):
    asked = []

    async def ask(grant, *_):
        asked.append(grant)
        return answer

    with service() as port:
        async with machine.session(backend) as session:
            script = f"{greeting(free_port())}; {greeting(port)}; {greeting(port)}"
            result = await session.run(script, ask=ask)
            assert "user" not in (await session.run(greeting(port))).output
    assert (asked, result.output.count("user")) == ([Grant(ports=(port,))], 2 * answer)


@pytest.mark.parametrize("folder", ["me/.ssh", "work"])
async def test_a_unix_socket_is_granted_by_its_path(machine, backend, folder):
    path, other = (machine.write(f"{folder}/x").with_name(name) for name in ("a.sock", "b.sock"))
    async with machine.session(backend) as session:
        with service(str(other)):
            with service(str(path)):
                denial = (await session.run(unix_greeting(path))).denial
                grant = grant_from(True, denial.sockets, session.permissions, machine.work)
                assert grant == Grant(sockets=(str(path),))
                granted = with_grant(session.permissions, grant)
                assert "user" in (await session.run(unix_greeting(path), granted)).output
                assert "user" not in (await session.run(unix_greeting(other), granted)).output
            path.unlink()
            with service(str(path)):  # It has started again.
                assert "user" in (await session.run(unix_greeting(path), granted)).output
            path.unlink()
            path.symlink_to(other)
            assert "user" not in (await session.run(unix_greeting(path), granted)).output


async def test_a_unix_socket_can_be_listed(machine, backend):
    with service(str(machine.home / "a.sock")) as path:
        result = await machine.run(unix_greeting(path), backend, network={"allow": ["~/a.sock"]})
    assert "user" in result.output


UDP = """
import socket, sys
print(socket.if_nameindex()[0][1])
for family, address in (socket.AF_INET, "127.0.0.1"), (socket.AF_INET6, "::ffff:127.0.0.1"):
    own, target = socket.socket(family, socket.SOCK_DGRAM), (address, int(sys.argv[1]))
    own.bind(("", 0))
    for attempt in (
        lambda: own.sendto(b"", target),
        lambda: own.sendmsg([b"x" * 9000], [], 0, target),
        lambda: own.connect(target) or own.send(b"x"),
    ):
        try:
            attempt()
        except OSError:
            pass
print("done")
"""


async def test_a_udp_socket_can_be_opened_as_gradle_needs_but_reaches_nothing(machine, backend):
    with socket.socket(type=socket.SOCK_DGRAM) as server:
        server.bind(("127.0.0.1", 0))
        script = f"python -S -c {shlex.quote(UDP)} {server.getsockname()[1]}"
        assert (await machine.run(script, backend)).output == "lo\ndone\n"
        with pytest.raises(BlockingIOError):
            server.recv(1, socket.MSG_DONTWAIT)


async def test_an_allowed_loopback_address_takes_plain_tcp_and_opens_no_other(machine, backend):
    with service(("127.0.0.2", 0)) as allowed, service() as other:
        script = f"head -1 </dev/tcp/127.0.0.2/{allowed}; {greeting(other)} 2>/dev/null"
        result = await machine.run(script, backend, network={"allow": ["127.0.0.2"]})
    assert result.output.startswith("user\n") and result.output.count("user") == 1
