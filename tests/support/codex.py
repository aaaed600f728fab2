"""The real Codex, as a client and as the source of the protocol's schema."""

import json
import socket
import subprocess
from functools import cache

from jsonschema import Draft7Validator

from tests.support.requirements import codex_program

QUIET = """\
check_for_update_on_startup = false
[analytics]
enabled = false
[feedback]
enabled = false
[features]
plugins = false
apps = false
"""
_IRREGULAR_RESPONSES = {
    "account/logout": "LogoutAccountResponse",
    "config/batchWrite": "ConfigWriteResponse",
    "config/mcpServer/reload": "McpServerRefreshResponse",
    "config/value/write": "ConfigWriteResponse",
    "configRequirements/read": "ConfigRequirementsReadResponse",
    "externalAgentConfig/import/readHistories": "ExternalAgentConfigImportHistoriesReadResponse",
    "modelProvider/default/set": "ConfigWriteResponse",
}


class Codex:
    """Only for a test with `own_network`."""

    def __init__(self, harness):
        assert all(not name.startswith(("e", "w")) for _, name in socket.if_nameindex())
        self.program, self.harness = codex_program(), harness
        (home := harness.folder / "codex").mkdir()
        trusted = f'[projects."{harness.work}"]\ntrust_level = "trusted"\n'
        (home / "config.toml").write_text(QUIET + trusted)
        self.env = harness.env | {"CODEX_HOME": str(home)}

    def run(self, *arguments):
        done = subprocess.run(
            [self.program, *map(str, arguments)],
            cwd=self.harness.work,
            env=self.env,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=60,
        )
        assert done.returncode == 0, done.stderr + done.stdout
        return done

    def schema(self):
        out = self.harness.folder / "schema"
        self.run("app-server", "generate-json-schema", "--experimental", "--out", out)
        return Schema(out)


class Schema:
    def __init__(self, folder):
        self._files = {path.stem: path for path in folder.rglob("*.json")}
        self._load = cache(lambda name: json.loads(self._files[name].read_text()))

    def methods(self, union):
        return {v["properties"]["method"]["enum"][0]: v for v in self._load(union)["oneOf"]}

    def fields(self, method):
        params = json.dumps(self.methods("ClientRequest")[method]["properties"].get("params"))
        name = params.partition("definitions/")[2].partition('"')[0]
        return set(self._load("ClientRequest")["definitions"].get(name, {}).get("properties", ()))

    def faults(self, rpc):
        """What is wrong with the messages that a client got, leaving out triode's additions."""
        for message in rpc.log:
            if "method" in message:
                union = "ServerRequest" if "id" in message else "ServerNotification"
                if variant := self.methods(union).get(message["method"]):
                    definitions = {"definitions": self._load(union)["definitions"]}
                    yield from _faults(message["method"], variant | definitions, message)
            elif "result" in message and (name := self._response(rpc.methods[message["id"]])):
                yield from _faults(name, self._load(name), message["result"])

    def _response(self, method):
        if (variant := self.methods("ClientRequest").get(method)) is None:
            return None
        params = json.dumps(variant["properties"]["params"]).partition("definitions/")[2]
        name = params.partition("Params")[0] + "Response"
        return _IRREGULAR_RESPONSES.get(method, name)


def _faults(name, schema, value):
    for error in Draft7Validator(schema).iter_errors(value):
        yield f"{name} at {error.json_path}: {error.message[:300]}"
