"""MCP and hooks through the installed command."""

import json
import signal
import subprocess
import sys

import mcp
import pytest
import trio

from tests.support.extensions import hook, write_hooks
from tests.support.harness import TRIODE, events_in, items_in
from tests.support.mcp import Stub, server_settings
from tests.support.model import call
from tests.support.oauth_server import GuardedServer
from tests.support.requirements import need
from tests.support.trees import mode_of
from tests.support.waiting import PATIENCE, eventually, wait_until


def test_a_server_is_added_tried_and_removed(harness):
    before = (harness.home / "config.toml").read_text()
    harness.run("mcp", "add", "notes", "--env", "KEY=hidden", "--", *Stub(harness).argv)
    assert "already" in harness.run("mcp", "add", "notes", "--", "other", code=1).stderr
    listed = harness.run("mcp", "list", "--json").stdout
    assert (
        json.loads(listed)[0]["transport"]["command"] == sys.executable and "hidden" not in listed
    )
    assert "add-note" in harness.run("mcp", "get", "notes").stdout
    harness.run("mcp", "remove", "notes")
    assert (harness.home / "config.toml").read_text().strip() == before.strip()


def test_a_headless_run_reports_calls_and_refuses_what_needs_a_yes(harness, model):
    stub = Stub(harness)
    harness.configure(stub.settings())
    form = {"message": "Who?", "requestedSchema": {"type": "object", "properties": {}}}
    calls = [
        call("mcp__stub__add_note", n=1),
        call("mcp__stub__erase"),
        call("mcp__stub__ask", **form),
    ]
    model.script(calls, "Done.", call("mcp__stub__add_note", n=2), "Done.")
    run = harness.exec("--json", "Go")
    added, erased, asked = items_in(run.stdout, "mcp_tool_call")
    assert added | {"id": ""} == {
        "id": "",
        "type": "mcp_tool_call",
        "server": "stub",
        "tool": "add-note",
        "arguments": {"n": 1},
        "error": None,
        "status": "completed",
        "result": {
            "content": [{"type": "text", "text": "did add-note"}],
            "structured_content": None,
        },
    }
    assert erased["status"] == "failed" and "Refused" in erased["error"]["message"]
    assert "decline" in asked["result"]["content"][0]["text"]
    assert 'mcp_servers.stub.tools.erase.approval_mode = "approve"' in run.stderr
    assert sum(event["type"] == "item.started" for event in events_in(run.stdout)) == 3
    assert 'called stub.add-note {"n": 2}\n  did add-note' in harness.exec("Go").stderr


def test_nothing_of_mcp_or_hooks_is_imported_unless_it_is_configured(harness, model):
    model.script("Done.")
    imports = harness.exec("Go", env=harness.env | {"PYTHONPROFILEIMPORTTIME": "1"}).stderr
    assert "triode.actors.session" in imports
    assert not [name for name in ("pydantic", "mcp.extension", "pipeline.hooks") if name in imports]


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT])
def test_servers_and_hooks_die_with_triode(harness, model, number):
    harness.configure(Stub(harness, "stubborn").settings())
    write_hooks(harness.home, UserPromptSubmit=hook("trap '' TERM; setsid sleep 600 & sleep 600"))
    with harness.start("exec", "Go") as triode:
        wait_until(lambda: len(harness.processes("sleep")) == 3)
        triode.send_signal(number)
    harness.check_nothing_is_left()


def test_a_projects_hook_is_reported_as_skipped_until_it_is_approved(harness, model):
    harness.configure(f'projects."{harness.work}".trust_level = "trusted"')
    write_hooks(harness.work / ".codex", SessionStart=hook("echo From the hook."))
    model.always("Done.")
    assert "skipped the SessionStart hook `echo From the hook.`" in harness.exec("Go").stderr
    harness.exec("--dangerously-bypass-hook-trust", "Go")
    assert "echo From the hook." in harness.run("trust").stdout
    harness.exec("Go")
    assert ["From the hook." in request.text for request in model.requests] == [False, True, True]


@pytest.mark.parametrize(
    "keys",
    [
        {},
        {"oauth.client_id": "known", "oauth.client_secret": "hush", "scopes": ["read"]},
        {
            "oauth.client_metadata_url": "https://me.test/c",
            "oauth.callback_url": "http://127.0.0.1",
        },
    ],
)
def test_signing_in_lasts_and_is_refreshed_until_signing_out(harness, keys):
    need("curl")
    harness.env["BROWSER"] = "curl -sL -o /dev/null %s"
    with GuardedServer() as server:
        harness.configure(server_settings("web", url=server.url, **keys))
        server.client_secret = keys.get("oauth.client_secret")
        harness.run("mcp", "login", "web")
        assert server.authorization["client_id"] == next(iter(keys.values()), "registered-just-now")
        server.token = "the first has expired"
        assert (
            json.loads(harness.run("mcp", "get", "web", "--json").stdout)["authStatus"] == "oAuth"
        )
        assert server.grants == ["authorization_code", "refresh_token"]
        assert [mode_of(file) for file in (harness.home / "mcp").iterdir()] == [0o600]
        if not keys:
            harness.run("mcp", "logout", "web")
            assert "triode mcp login web" in harness.run("mcp", "get", "web", code=1).stderr


def test_a_signal_ends_the_server_though_its_input_is_open(harness):
    with harness.start("mcp-server", stdin=subprocess.PIPE) as server:
        print('{"jsonrpc": "2.0", "id": 1, "method": "ping"}', file=server.stdin, flush=True)
        assert json.loads(server.stdout.readline())["id"] == 1
        server.send_signal(signal.SIGINT)
        assert server.wait(PATIENCE) == 0


def test_a_signal_in_mid_turn_stops_its_command_and_records_its_end(harness, model):
    model.script(call("exec_command", cmd="sleep 600"))
    who = {"name": "test", "version": "1"}
    hello = {"protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": who}
    task = {"name": "triode", "arguments": {"prompt": "Wait"}}
    with harness.start("mcp-server", stdin=subprocess.PIPE) as server:

        def send(**message):
            print(json.dumps({"jsonrpc": "2.0", **message}), file=server.stdin, flush=True)

        send(id=1, method="initialize", params=hello)
        server.stdout.readline()
        send(method="notifications/initialized")
        send(id=2, method="tools/call", params=task)
        wait_until(lambda: harness.processes("sleep"))
        server.send_signal(signal.SIGTERM)
        assert server.wait(PATIENCE) == 0
    assert not harness.processes("sleep")
    assert [turn["status"] for turn in harness.records("turn_ended")] == ["interrupted"]


def as_a_server(harness, **options):
    arguments = ["mcp-server", "-s", "workspace-write"]
    program = mcp.StdioServerParameters(
        command=TRIODE, args=arguments, env=harness.env, cwd=harness.work
    )
    return mcp.Client(program, **options)


async def test_another_agent_gives_tasks_and_cancels_one(harness, model):
    model.script(
        call("exec_command", cmd="touch made"), "Made.", call("exec_command", cmd="sleep 600")
    )
    async with as_a_server(harness) as client:
        assert [tool.name for tool in (await client.list_tools()).tools] == [
            "triode",
            "triode-reply",
        ]
        wider = await client.call_tool("triode", {"prompt": "Go", "sandbox": "danger-full-access"})
        assert wider.is_error and not model.requests
        answer = (await client.call_tool("triode", {"prompt": "Make it"})).structured_content
        assert answer["content"] == "Made." and (harness.work / "made").exists()

        async with trio.open_nursery() as nursery:
            more = {"threadId": answer["threadId"], "prompt": "Wait"}
            nursery.start_soon(client.call_tool, "triode-reply", more)
            await eventually(lambda: harness.processes("sleep"))
            nursery.cancel_scope.cancel()
        await eventually(lambda: not harness.processes("sleep"))
    assert "Make it" in model.requests[-1].text


@pytest.mark.parametrize(("mode", "allowed"), [("legacy", True), ("auto", False)])
async def test_approvals_go_to_a_caller_that_can_be_asked(harness, model, mode, allowed):
    async def accept(context, params):
        assert "outside the sandbox" in params.message
        return mcp.types.ElicitResult(action="accept", content={})

    outside = harness.folder / "outside"
    model.script(
        call("exec_command", cmd=f"touch {outside}", sandbox_permissions="require_escalated"),
        "Done.",
    )
    with trio.fail_after(PATIENCE):
        async with as_a_server(harness, mode=mode, elicitation_callback=accept) as client:
            assert not (await client.call_tool("triode", {"prompt": "Go"})).is_error
    assert outside.exists() == allowed
