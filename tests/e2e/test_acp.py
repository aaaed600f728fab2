"""`triode acp`, driven by the protocol's own Python client, which runs on asyncio."""

import asyncio
import json
import re
import socket
import sys
from contextlib import asynccontextmanager
from functools import wraps
from pathlib import Path

import acp
import pytest
from acp import schema

from tests.support.harness import TRIODE, events_in
from tests.support.mcp import Stub
from tests.support.model import call, freeform, http_error, say, think
from tests.support.model.calls import run
from tests.support.waiting import PATIENCE, wait_until
from triode.pipeline.protocol.jsonrpc import typed
from triode.ui.acp.messages import NewSession, ResourceLink, as_input

MANUAL = Path(__file__).parents[2] / "docs" / "editors.md"
PATCH = """*** Begin Patch
*** Update File: old.txt
@@
 one
-two
+2
*** Add File: new.txt
+fresh
*** End Patch"""


def on_asyncio(test):
    return wraps(test)(lambda **given: asyncio.run(asyncio.wait_for(test(**given), PATIENCE)))


class Editor:
    def __init__(self):
        self.updates, self.asked = [], []
        self.choices = asyncio.Queue()

    async def session_update(self, session_id, update, **_):
        self.updates.append(update)

    async def request_permission(self, session_id, tool_call, options, **_):
        self.asked.append((tool_call, options))
        kind = await self.choices.get()
        chosen = [option.option_id for option in options if option.kind == kind]
        outcome = (
            {"outcome": "selected", "optionId": chosen[0]} if kind else {"outcome": "cancelled"}
        )
        return schema.RequestPermissionResponse.model_validate({"outcome": outcome})

    def of(self, kind):
        return [update for update in self.updates if update.session_update == kind]

    def text(self, kind):
        return "".join(update.content.text for update in self.of(f"{kind}_chunk"))


@asynccontextmanager
async def open_editor(harness, *flags):
    [entry] = re.findall(r"```json\n(.*?)```", MANUAL.read_text(), re.DOTALL)
    arguments = [*json.loads(entry)["agent_servers"]["triode"]["args"], *flags]
    editor = Editor()
    async with acp.spawn_agent_process(editor, TRIODE, *arguments, env=harness.env) as (agent, _):
        hello = await agent.initialize(protocol_version=acp.PROTOCOL_VERSION)
        assert hello.agent_capabilities.load_session
        yield editor, agent


async def new_session(agent, harness, mcp_servers=()):
    return (
        await agent.new_session(cwd=str(harness.work), mcp_servers=list(mcp_servers))
    ).session_id


async def prompt(agent, session, text, *blocks):
    response = await agent.prompt(
        session_id=session, prompt=[schema.TextContentBlock(text=text), *blocks]
    )
    return response.stop_reason


@on_asyncio
async def test_a_turn_streams_and_another_process_loads_it(harness, model):
    (harness.work / "old.txt").write_text("one\ntwo\nthree")
    plan = call("update_plan", plan=[{"step": "Edit", "status": "in_progress"}])
    command = run("echo '```'; exit 3")
    model.script([think("Hm."), plan, freeform("apply_patch", PATCH), command], say("All", " done"))
    link = schema.ResourceContentBlock(name="my notes.md", uri="file:///docs/my%20notes.md")
    lines = schema.TextResourceContents(uri="file:///a.py#L1:2", text="x = 1")
    attached = schema.EmbeddedResourceContentBlock(resource=lines)
    blob = schema.BlobResourceContents(uri="file:///a.pdf", blob="", mime_type="application/pdf")
    pdf = schema.EmbeddedResourceContentBlock(resource=blob)
    async with open_editor(harness, "-s", "workspace-write") as (editor, agent):
        session = await new_session(agent, harness)
        assert await prompt(agent, session, "Go.", link, attached, pdf) == "end_turn"
    assert "(/a.pdf)" in model.requests[0].text
    assert "/docs/my notes.md" in model.requests[0].text
    assert "x = 1" in model.requests[0].text
    assert (editor.text("agent_thought"), editor.text("agent_message")) == ("Hm.", "All done")
    assert editor.of("plan")[0].entries[0].status == "in_progress"
    assert editor.of("usage_update")[-1].used > 0
    edit, ran = (update for update in editor.of("tool_call_update") if update.status)
    assert {(Path(d.path).name, d.old_text, d.new_text) for d in edit.content} == {
        ("old.txt", "one\ntwo\nthree", "one\n2\nthree"),
        ("new.txt", None, "fresh\n"),
    }
    assert (ran.status, ran.content[0].content.text) == ("failed", "````\n```\n````")

    model.script("Still here.")
    async with open_editor(harness) as (editor, agent):
        [listed] = (await agent.list_sessions(cwd=str(harness.work))).sessions
        await agent.load_session(
            cwd=str(harness.work), session_id=listed.session_id, mcp_servers=[]
        )
        assert editor.text("user_message").startswith("Go.")
        assert editor.text("agent_message") == "All done"
        assert [update.kind for update in editor.of("tool_call")] == ["edit", "execute"]
        assert await prompt(agent, session, "There?") == "end_turn"
        await agent.close_session(session_id=session)
    assert len({update.message_id for update in editor.of("agent_message_chunk")}) == 2
    assert "All done" in model.requests[-1].text


@on_asyncio
async def test_an_editor_without_a_key_signs_in_through_its_terminal(harness, model):
    harness.configure(env_key="SCRIPTED_KEY")
    model.script("Hello.", http_error(401, "revoked"))
    able = schema.ClientCapabilities(auth=schema.AuthCapabilities(terminal=True))
    async with open_editor(harness) as (_, agent):
        hello = await agent.initialize(protocol_version=1, client_capabilities=able)
        with pytest.raises(acp.RequestError) as without_key:
            await new_session(agent, harness)
        await asyncio.to_thread(harness.run, "acp", *hello.auth_methods[0].args, input="sk-typed")
        session = await new_session(agent, harness)
        await prompt(agent, session, "Hi.")
        with pytest.raises(acp.RequestError) as revoked:
            await prompt(agent, session, "Hi.")
    assert without_key.value.code == revoked.value.code == acp.RequestError.auth_required().code


@on_asyncio
async def test_the_user_decides_what_may_be_written(harness, model):
    (harness.work / "old.txt").write_text("one\ntwo\n")
    async with open_editor(harness) as (editor, agent):
        session = await new_session(agent, harness)
        for choice, stop in [(None, "cancelled"), ("reject_once", "end_turn")]:
            model.script(freeform("apply_patch", PATCH), *["Refused."] * bool(choice))
            editor.choices.put_nowait(choice)
            assert await prompt(agent, session, "Edit.") == stop
            assert not (harness.work / "new.txt").exists()
        model.script(freeform("apply_patch", PATCH), "Edited.")
        editor.choices.put_nowait("allow_once")
        await prompt(agent, session, "Edit.")
        assert (harness.work / "new.txt").exists()
        assert "diff" in [part.type for part in editor.asked[-1][0].content]

        await agent.set_session_mode(session_id=session, mode_id="workspace-write")
        model.script(run("touch free"), "Touched.")
        await prompt(agent, session, "Touch.")
        assert (harness.work / "free").exists()
        assert len(editor.asked) == 3

        model.script(run("git add free"), "Added.")
        editor.choices.put_nowait("allow_always")
        await prompt(agent, session, "Add.")
        assert "acceptForProject" in [option.option_id for option in editor.asked[-1][1]]
        [offered] = editor.of("available_commands_update")
        assert [each.name for each in offered.available_commands] == ["permissions", "add-dir"]
        for command in (f"/add-dir {harness.temp}", "/permissions revoke 1"):
            await prompt(agent, session, command)
        added, revoked = (each.content.text for each in editor.of("agent_message_chunk")[-2:])
        assert "1. commit, branch" in added and f"1. write to {harness.temp}" in revoked


@on_asyncio
async def test_cancel_ends_a_command_or_a_question_and_the_session_goes_on(harness, model):
    escalated = run("touch out", sandbox_permissions="require_escalated")
    model.script(run("sleep 300"), escalated, http_error(400, "nope"), "Yes.")
    async with open_editor(harness) as (editor, agent):
        session = await new_session(agent, harness)
        for reached in (lambda: harness.processes("sleep"), lambda: editor.asked):
            running = asyncio.create_task(prompt(agent, session, "Go."))
            await asyncio.to_thread(wait_until, reached)
            await agent.cancel(session_id=session)
            assert await running == "cancelled"
            assert not harness.processes("sleep")
        assert "outside the sandbox" in editor.asked[0][0].content[0].content.text
        editor.choices.put_nowait("allow_once")  # Too late.
        with pytest.raises(acp.RequestError, match="nope"):
            await prompt(agent, session, "Fail.")
        assert await prompt(agent, session, "There?") == "end_turn"
    assert not (harness.work / "out").exists()
    assert [u.status for u in editor.of("tool_call_update") if u.status] == ["failed"] * 2


@on_asyncio
async def test_the_model_can_use_a_server_that_the_editor_names(harness, model):
    program, *arguments = Stub(harness).argv
    env = [schema.EnvVariable(name="COLOUR", value="teal")]
    server = schema.McpServerStdio(name="my.stub", command=program, args=arguments, env=env)
    model.script(call("mcp__my_stub__env"), "Done.")
    async with open_editor(harness) as (editor, agent):
        await prompt(agent, await new_session(agent, harness, [server]), "Look.")
    assert "teal" in model.requests[1].outputs[0]
    assert "teal" in editor.of("tool_call_update")[-1].content[0].content.text


def test_every_bad_request_gets_its_error(harness):
    def request(id, method, **params):
        return json.dumps({"jsonrpc": "2.0", "id": id, "method": method, "params": params})

    lines = [
        "{not json",
        request(1, "session/teleport"),
        request(2, "session/new", cwd="relative", mcpServers=[]),
        request(3, "session/prompt", sessionId="none", prompt=[]),
        json.dumps({"jsonrpc": "2.0", "method": "_unknown/notice"}),
        request(4, "initialize", protocolVersion=99),
    ]
    answers = events_in(harness.run("acp", input="\r\n".join(lines)).stdout)
    assert {answer["jsonrpc"] for answer in answers} == {"2.0"}
    codes = {answer["id"]: answer["error"]["code"] for answer in answers[:-1]}
    assert codes == {None: -32700, 1: -32601, 2: -32602, 3: -32002}
    assert answers[-1]["result"]["protocolVersion"] == 1


def test_the_editors_mcp_servers_become_settings():
    pairs = [{"name": "KEY", "value": "v"}]
    local = {"name": "my.tools", "command": sys.executable, "args": ["-V"], "env": pairs}
    remote = {"type": "http", "name": "web", "url": "https://mcp.invalid", "headers": pairs}
    alike = {"name": "my tools", "command": "other"}
    assert typed({"cwd": "/", "mcpServers": [local, remote, alike]}, NewSession).config() == {
        "mcp_servers.my_tools_2": {"command": "other", "args": [], "env": {}},
        "mcp_servers.my_tools": {"command": sys.executable, "args": ["-V"], "env": {"KEY": "v"}},
        "mcp_servers.web": {"url": "https://mcp.invalid", "http_headers": {"KEY": "v"}},
    }


def test_a_link_to_a_file_on_windows_is_its_path():
    assert as_input(ResourceLink("file:///c%3A/my%20app/a.py", "a.py")).path == "c:/my app/a.py"


@on_asyncio
async def test_a_session_opens_before_a_silent_provider_has_listed_its_models(harness, model):
    model.script("Hello.")
    with socket.create_server(("127.0.0.1", 0)) as silent:
        url = f"http://127.0.0.1:{silent.getsockname()[1]}"
        harness.env |= {"ANTHROPIC_API_KEY": "a-key", "ANTHROPIC_BASE_URL": url}
        async with open_editor(harness) as (editor, agent):
            assert await prompt(agent, await new_session(agent, harness), "Hi.") == "end_turn"
            silent.close()
            updates = await asyncio.to_thread(wait_until, lambda: editor.of("config_option_update"))
    assert updates[0].config_options[0].current_value == "scripted/scripted"


@on_asyncio
async def test_the_editor_picks_a_model_of_another_provider_and_its_effort(harness, model):
    model.script("Hello.")
    model.pages["/v1/models"] = {"data": [{"id": "claude-opus-5-6"}]}
    harness.env |= {"ANTHROPIC_API_KEY": "a-key", "ANTHROPIC_BASE_URL": model.url}
    async with open_editor(harness) as (_, agent):
        session = {"session_id": await new_session(agent, harness)}
        now = await agent.set_config_option(config_id="model", value="scripted/scripted", **session)
        picker = now.config_options[0]
        assert picker.current_value == "scripted/scripted"
        assert [group.name for group in picker.options] == ["scripted", "anthropic"]
        claude = picker.options[1].options[0].value
        await agent.set_config_option(config_id="model", value=claude, **session)
        now = await agent.set_config_option(config_id="effort", value="max", **session)
        assert [each.current_value for each in now.config_options] == [claude, "max"]
        with pytest.raises(acp.RequestError, match="not one of the choices"):
            await agent.set_config_option(config_id="effort", value="none", **session)
        await agent.prompt(prompt=[{"type": "text", "text": "Hi."}], **session)
    assert model.requests[0].body["output_config"] == {"effort": "max"}
