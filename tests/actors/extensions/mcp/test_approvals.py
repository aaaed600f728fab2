"""Which calls are asked about, and which servers may start."""

import pytest

from tests.support.config_dirs import ConfigDirs
from tests.support.embedded import drive
from tests.support.mcp import Stub, server_settings
from tests.support.model import call
from triode.actors.config.trust import save_trust, trust_question
from triode.actors.extensions.mcp.extension import checked_route
from triode.pipeline.config.schema import Config
from triode.pipeline.errors import TriodeError
from triode.pipeline.mcp import ToolHints, needs_approval
from triode.pipeline.protocol.questions import Approval

KINDS = {
    "reads": ToolHints(read_only_hint=True),
    "adds": ToolHints(destructive_hint=False, open_world_hint=False),
    "unknown": ToolHints(),
}


@pytest.mark.parametrize(
    ("mode", "settings", "asked"),
    [
        ("auto", {"sandbox_mode": "read-only"}, "adds unknown"),
        ("auto", {"sandbox_mode": "workspace-write"}, "unknown"),
        ("auto", {"sandbox_mode": "danger-full-access"}, ""),
        (
            "auto",
            {"sandbox_mode": "workspace-write", "approval_policy": "untrusted"},
            "adds unknown",
        ),
        ("writes", {"sandbox_mode": "danger-full-access"}, "adds unknown"),
        ("prompt", {"sandbox_mode": "danger-full-access"}, "reads adds unknown"),
        ("approve", {"sandbox_mode": "read-only"}, ""),
    ],
)
def test_what_is_asked_about(mode, settings, asked):
    found = [kind for kind in KINDS if needs_approval(mode, KINDS[kind], Config(**settings))]
    assert found == asked.split()


async def test_a_call_waits_for_a_yes_which_may_last_for_the_session(harness, model):
    stub = Stub(harness)
    harness.configure(stub.settings())
    model.script(*(call("mcp__stub__erase", row=row) for row in (1, 2, 3)), "Done.")
    async with drive(harness) as thread:
        await thread.start("Go")
        for decision in ("decline", "acceptForSession"):
            question = await thread.question()
            assert question.request.grant.tool == "stub.erase" and not stub.calls()
            question.reply.send(Approval(decision))
        await thread.end()
        thread.check_items_are_paired()
    assert model.requests[-1].outputs[0].startswith("Refused") and stub.calls() == ["erase"] * 2


async def test_plan_mode_allows_only_tools_that_read(harness, model):
    stub = Stub(harness)
    harness.configure(stub.settings(default_tools_approval_mode="approve"))
    model.script([call("mcp__stub__add_note"), call("mcp__stub__env")], "Done.")
    async with drive(harness, collaboration_mode="plan") as thread:
        await thread.turn("Go")
    assert stub.calls() == ["env"]


def test_a_projects_server_is_approved_with_its_script(tmp_path):
    config_dirs = ConfigDirs(tmp_path)
    config_dirs.write(
        config_dirs.project / ".codex/config.toml",
        server_settings("own", command="node", args=["a.js"]),
    )
    config_dirs.write(config_dirs.project / "a.js", "good")
    assert not config_dirs.load().config.mcp_servers
    save_trust(config_dirs.load().caller, config_dirs.project, trusted=True)
    assert checked_route("own", config_dirs.load()).argv == ("node", "a.js")

    config_dirs.write(config_dirs.project / "a.js", "changed")
    with pytest.raises(TriodeError, match=r"a\.js is new or has changed"):
        checked_route("own", config_dirs.load())
    assert [grant.file.name for grant in trust_question(config_dirs.load()).grants] == ["a.js"]


@pytest.mark.parametrize(
    ("bound", "admitted"),
    [
        ("", "docs other"),
        ("[mcp_servers]", ""),
        ('[mcp_servers.docs.identity]\ncommand = "docs"', "docs"),
        ('[mcp_servers.docs.identity]\nurl = "https://docs.invalid"', ""),
    ],
)
def test_an_administrator_lists_the_servers_that_may_start(tmp_path, bound, admitted):
    config_dirs = ConfigDirs(tmp_path)
    config_dirs.write(
        config_dirs.config,
        server_settings("docs", command="docs") + server_settings("other", command="docs"),
    )
    config_dirs.write(config_dirs.system / "requirements.toml", bound)
    for name in ("docs", "other"):
        if name in admitted:
            assert checked_route(name, config_dirs.load()).name == name
        else:
            with pytest.raises(TriodeError, match="administrator"):
                checked_route(name, config_dirs.load())
