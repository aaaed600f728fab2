import msgspec
import pytest

from triode.actors.config.load import load_settings
from triode.actors.server.client import open_client
from triode.pipeline.errors import TriodeError
from triode.pipeline.protocol import requests, settings
from triode.pipeline.protocol.commands import CommandExec
from triode.pipeline.protocol.threads import SandboxPolicy


async def test_the_config_says_where_each_value_is_from_and_holds_no_key(harness):
    harness.configure('web_search = "live"', experimental_bearer_token="very-secret")
    async with open_client(harness.caller(), "test") as client:
        read = await client.call(settings.ConfigRead(include_layers=True))

    assert (read.config["web_search"], read.config["sandbox_mode"]) == ("live", "workspace-write")
    assert read.origins["web_search"].name == {
        "type": "user",
        "file": f"{harness.home}/config.toml",
    }
    assert read.origins["sandbox_mode"].name == {"type": "sessionFlags"}
    assert read.layers[-1].config == {"sandbox_mode": "workspace-write"}
    assert b"very-secret" not in msgspec.json.encode(read)


async def test_no_request_lifts_an_administrators_bounds(harness, monkeypatch):
    (harness.folder / "requirements.toml").write_text('allowed_sandbox_modes = ["workspace-write"]')
    monkeypatch.setitem(load_settings.__kwdefaults__, "system", harness.folder)
    external = SandboxPolicy("externalSandbox")
    async with open_client(harness.caller(), "test") as client:
        thread = (await client.call(requests.ThreadStart())).thread.id
        for request in (
            requests.ThreadStart(sandbox="danger-full-access"),
            requests.ThreadStart(config={"sandbox_mode": "danger-full-access"}),
            requests.ThreadSettingsUpdate(thread, permissions=":danger-full-access"),
            requests.ThreadSettingsUpdate(thread, sandbox_policy=external),
            CommandExec(("true",), sandbox_policy=external),
        ):
            with pytest.raises(TriodeError, match=r"requirements\.toml"):
                await client.call(request)
        bounds = (await client.call(settings.RequirementsRead())).requirements
        profiles = (await client.call(settings.PermissionProfileList())).data

    assert bounds.allowed_sandbox_modes == ("workspace-write",)
    assert [profile.id for profile in profiles if profile.allowed] == [":workspace"]
