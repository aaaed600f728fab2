"""MCP servers for tests: the reference server, and a stub that misbehaves on request."""

import json
import shutil
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

from tests.support.requirements import node_script
from tests.support.waiting import eventually

# Left to itself, the reference server listens on every interface and on a fixed port.
_ON_A_FREE_LOOPBACK_PORT = """data:text/javascript,
import net from "node:net";
const listen = net.Server.prototype.listen;
net.Server.prototype.listen = function () {
    return listen.call(this, 0, "127.0.0.1", () => console.log("port", this.address().port));
};"""


def server_settings(name, **keys):
    """Lines for `harness.configure`. The variable is how the harness finds what is left running."""
    keys = {"env_vars": ["TRIODE_TEST_HARNESS"], **keys}
    return "".join(f"mcp_servers.{name}.{k} = {json.dumps(v)}\n" for k, v in keys.items())


class Stub:
    script = Path(__file__).with_name("mcp_stub.py")

    def __init__(self, harness, *quirks, name="stub"):
        self.name = name
        self.log = harness.folder / f"{name}.log"
        self.argv = [sys.executable, "-IS", str(self.script), str(self.log), *quirks]

    def settings(self, **keys):
        return server_settings(self.name, command=self.argv[0], args=self.argv[1:], **keys)

    def received(self, method):
        lines = self.log.read_text().split("\n")[:-1] if self.log.exists() else []
        return [message for message in map(json.loads, lines) if message.get("method") == method]

    def calls(self):
        return [message["params"]["name"] for message in self.received("tools/call")]

    async def receives(self, method, count=1):
        await eventually(lambda: len(self.received(method)) >= count)
        return self.received(method)[count - 1]

    def release(self):
        self.log.with_suffix(".go").touch()


def everything():
    """The command that starts `@modelcontextprotocol/server-everything`."""
    script = node_script("@modelcontextprotocol/server-everything")
    return [shutil.which("node"), str(script)]


@contextmanager
def everything_over_http():
    node, script = everything()
    argv = [node, "--import", _ON_A_FREE_LOOPBACK_PORT, script, "streamableHttp"]
    with subprocess.Popen(argv, stdout=subprocess.PIPE, text=True) as server:
        try:
            port = next(line.split()[1] for line in server.stdout if line.startswith("port "))
            yield f"http://127.0.0.1:{port}/mcp"
        finally:
            server.kill()
