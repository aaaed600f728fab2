"""Package registries and their credentials. Every server is started by the test, on loopback."""

import base64
import shlex
import ssl
from contextlib import contextmanager

import pytest
import trustme

from tests.support.requirements import need
from tests.support.sandbox import CONFINED
from tests.support.web import LocalServer, QuietHandler, web_server
from triode.pipeline.protocol.questions import Grant

pytestmark = pytest.mark.parametrize("backend", CONFINED)

PASSWORD = "s3cr3t-Pa55word"
BASIC = f"Basic {base64.b64encode(f'me:{PASSWORD}'.encode()).decode()}"
JAVA = """
import java.net.*; import java.net.http.*;
class Get { public static void main(String[] urls) throws Exception {
  var request = HttpRequest.newBuilder(URI.create(urls[0])).build();
  var client = HttpClient.newHttpClient();
  System.out.print(client.send(request, HttpResponse.BodyHandlers.ofString()).body());
  System.out.print(new String(new URL(urls[0]).openStream().readAllBytes()));
}}
"""


@pytest.fixture(autouse=True)
def names_lead_to_loopback(monkeypatch, machine):
    async def look_up(host, port):
        return ["127.0.0.1"]

    monkeypatch.setattr("triode.actors.sandbox.route.look_up", look_up)
    # With these programs, the public registries would be asked for too.
    monkeypatch.setattr("triode.actors.sandbox.tool_settings.public_hosts", lambda *_, **__: ())


@pytest.fixture
def node_and_java():
    need("node", "java", "javac")


class Guarded(QuietHandler):
    protocol_version = "HTTP/1.1"

    def do_GET(self):
        body = b"private " if self.headers["Authorization"] == BASIC else b"public "
        self.send_response(200)
        self.send_header("Content-Length", len(body))
        self.send_header("Set-Cookie", "session=cookie")
        self.end_headers()
        self.wfile.write(body)

    do_PUT = do_GET


@contextmanager
def mirror(machine, scheme="https", host="mirror.test"):
    with LocalServer(Guarded) as server:
        if scheme == "https":
            authority, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            authority.issue_cert(host).configure_cert(context)
            server.socket = context.wrap_socket(server.socket, server_side=True)
            machine.env["PIP_CERT"] = str(
                machine.write("ca.pem", authority.cert_pem.bytes().decode())
            )
        server.url = f"{scheme}://{host}:{server.port}/pypi"
        index = server.url.replace("://", f"://me:{PASSWORD}@")
        machine.write("me/.config/pip/pip.conf", f"[global]\nindex-url = {index}/simple\n")
        yield server


class User:
    def __init__(self):
        self.asked = []

    async def __call__(self, grant, reason, context):
        self.asked.append((grant, reason))
        return True


async def test_one_question_covers_every_registry(machine, backend):
    with web_server() as pip, web_server() as npm, web_server() as go:
        machine.env["PIP_INDEX_URL"] = f"{pip.origin}/simple"
        machine.env["GOPROXY"] = f"http://go.test:{go.port},direct"
        machine.write("me/.npmrc", f"registry={npm.origin}/")
        script = f"curl -fsS {pip.origin} {npm.origin} go.test:{go.port}"
        async with machine.session(backend) as session:
            result = await session.run(script, ask=(user := User()))
            ahead = await session.sandbox.completed(Grant(hosts=("go.test",)), session.permissions)
    [(grant, _)] = user.asked
    assert result.output == "served" * 3
    assert (grant.hosts, grant.ports) == (("go.test",), (pip.port, npm.port, go.port))
    assert {*ahead.rights} == {*grant.rights}


@pytest.mark.parametrize(
    ("host", "allow", "questions"),
    [("a.test", [], 1), ("a.example", ["*.example"], 1), ("made-up.example", [], 2)],
)
async def test_a_private_address_is_named_with_its_host(machine, backend, host, allow, questions):
    """A name that could carry data out is looked up only after a yes."""
    with web_server() as server:
        async with machine.session(backend, network={"allow": allow}) as session:
            result = await session.run(f"curl -fsS {host}:{server.port}", ask=(user := User()))
    grant, reason = user.asked[-1]
    assert (result.output, len(user.asked)) == ("served", questions)
    assert grant == Grant(hosts=(host,), ports=(server.port,))
    assert f"{host} is at the private address 127.0.0.1" in reason


@pytest.mark.parametrize(
    ("scheme", "host"), [("https", "mirror.test"), ("http", "mirror.test"), ("https", "localhost")]
)
async def test_downloads_get_a_credential_that_commands_never_see(machine, backend, scheme, host):
    with mirror(machine, scheme, host) as server:
        async with machine.session(backend) as session:
            curl = f"curl -sS --path-as-is {server.url}"
            script = f"{curl}/simple/a/ {server.url}/b; {curl}/../admin; {curl}2; {curl}/a -X PUT"
            result = await session.run(script, ask=(user := User()))
            assert result.output == "private private public public public "
            assert "get your credential" in user.asked[0][1] and len(user.asked) == 1
            look = f"{curl}/a -v; env; cat $PIP_CONFIG_FILE ~/.config/pip/pip.conf"
            seen = (await session.run(look, ask=user)).output
    assert f"index-url = {server.url}/simple" in seen
    assert not any(secret in seen for secret in (PASSWORD, BASIC, "session=cookie"))


async def test_the_credential_goes_to_no_server_that_the_users_tools_distrust(machine, backend):
    with mirror(machine) as server:
        del machine.env["PIP_CERT"]
        async with machine.session(backend) as session:
            result = await session.run(f"curl -sS {server.url}/a", ask=User())
    assert "certificate verify failed" in result.output


async def test_the_credential_is_added_on_an_open_network_too(machine, backend):
    with mirror(machine) as server:
        opened = {"network_access": True}
        result = await machine.run(
            f"curl -sS {server.url}/a", backend, sandbox_workspace_write=opened
        )
    assert result.output == "private "


async def test_settings_that_the_user_denies_are_not_shown_in_any_form(machine, backend):
    machine.write("me/.npmrc", "ignore-scripts=true\n")
    script = "cat ~/.npmrc $npm_config_userconfig"
    assert "ignore-scripts" in (await machine.run(script, backend)).output
    denied = await machine.run(script, backend, sandbox={"deny_read": ["~/.npmrc"]})
    assert "ignore-scripts" not in denied.output


@pytest.mark.usefixtures("node_and_java")
async def test_nodes_fetch_and_java_reach_an_allowed_host(machine, backend):
    machine.write("work/Get.java", JAVA)
    fetch = "for (const url of process.argv.slice(1)) console.log(await (await fetch(url)).text())"
    with mirror(machine) as server, web_server() as plain:
        node = f"node --input-type=module -e {shlex.quote(fetch)}"
        node += f" {server.url}/a http://a.test:{plain.port} {plain.origin}"
        async with machine.session(backend) as session:
            assert (await session.run(node, ask=User())).output == "private \nserved\nserved\n"
            java = f"java -XX:TieredStopAtLevel=1 Get.java {server.url}/a"
            assert (await session.run(java, ask=User())).output.endswith("\nprivate private ")
