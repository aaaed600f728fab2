"""Codex's own clients, unmodified, and Codex's own schema."""

import json
import subprocess

import pytest
from jsonschema import Draft202012Validator

from tests.support.codex import Codex
from tests.support.harness import TRIODE, events_in
from tests.support.model import Gate, call, http_error, say, stall, think, unfinished, web_search
from tests.support.model.calls import edit, run
from tests.support.requirements import node_script
from tests.support.rpc import serving
from tests.support.terminal import ENTER, ESC, UP, Terminal

pytestmark = pytest.mark.usefixtures("own_network")
ANSWER = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}


@pytest.fixture
def codex(harness):
    return Codex(harness)


def test_the_python_sdk(harness, model):
    sdk = pytest.importorskip("openai_codex")
    model.script(
        [think("Hmm."), run("echo hello > hello.txt")],
        say("Made it.", phase="final_answer"),
        '{"n": 3}',
        [unfinished(say("Slowly")), stall()],
        "From the fork.",
    )
    config = sdk.CodexConfig(
        codex_bin=TRIODE,
        config_overrides=('developer_instructions="Be brief."',),
        cwd=str(harness.work),
        env=harness.env | {"TRIODE_HOME": str(harness.home)},
    )
    with sdk.Codex(config) as client:
        assert client.metadata.serverInfo.name == "triode"
        assert client.account().requires_openai_auth is False
        assert "scripted" in [listed.id for listed in client.models().data]
        thread = client.thread_start(sandbox=sdk.Sandbox.workspace_write)
        result = thread.run("Make hello.txt")
        assert result.final_response == "Made it."
        assert [item.root.type for item in result.items][-2:] == [
            "commandExecution",
            "agentMessage",
        ]
        assert result.usage.total.total_tokens > 0
        assert json.loads(thread.run("Count.", output_schema=ANSWER).final_response) == {"n": 3}

        turn = thread.turn("Take your time.")
        model.wait_for_requests(4)
        turn.interrupt()
        assert turn.run().status.value == "interrupted"

        thread.set_name("greeting")
        assert client.thread_fork(thread.id).run("And now?").final_response == "From the fork."
        client.thread_archive(thread.id)
        assert [listed.name for listed in client.thread_list(archived=True).data] == ["greeting"]
        client.thread_unarchive(thread.id)
        assert len(client.thread_resume(thread.id).read(include_turns=True).thread.turns) == 3
    assert (harness.work / "hello.txt").read_text() == "hello\n"
    assert "Be brief." in model.requests[0].text


TYPESCRIPT = """
const [sdk, program, schema] = process.argv.slice(1);
const codex = new (await import(sdk)).Codex({codexPathOverride: program, env: process.env});
const options = {
  sandboxMode: "workspace-write", workingDirectory: process.cwd(), approvalPolicy: "never",
  modelReasoningEffort: "low", networkAccessEnabled: false, webSearchEnabled: false,
};
const thread = codex.startThread(options);
const first = await thread.run("Make hello.txt");
const again = codex.resumeThread(thread.id, options);
const second = await again.run("Count.", {outputSchema: JSON.parse(schema)});
let end;
for await (end of (await again.runStreamed("Stream.")).events);
const failure = await again.run("Fail.").catch(error => error.message);
console.log(JSON.stringify({first, second, end, failure}));
"""


def test_the_typescript_sdk(harness, model):
    sdk = node_script("@openai/codex-sdk")
    model.script(run("echo hello | tee hello.txt"), "Made it.", '{"n": 3}')
    model.script(run("rm hello.txt"), "Gone.", http_error(400, "No."))
    node = ["node", "--input-type=module", "-e", TYPESCRIPT, sdk, TRIODE, json.dumps(ANSWER)]
    told = json.loads(subprocess.check_output(node, cwd=harness.work, env=harness.env, timeout=60))

    assert told["first"]["finalResponse"] == "Made it."
    assert told["first"]["items"][0]["aggregated_output"] == "hello\n"
    assert told["first"]["usage"]["input_tokens"] > 0
    assert json.loads(told["second"]["finalResponse"]) == {"n": 3}
    assert told["end"]["changed_files"] == [{"path": "hello.txt", "kind": "delete"}]
    assert "No." in told["failure"]
    assert "Made it." in model.requests[2].text


@pytest.mark.parametrize("transport", ["unix", "ws"])
def test_codex_exec(harness, model, codex, transport):
    harness.configure('approval_policy = "on-failure"')
    model.script(run("echo hello | tee hello.txt"), "Made it.", "Still here.")
    with serving(harness, transport, "-s", "workspace-write") as server:
        remote = ["--remote", server.url]
        if transport == "ws":
            codex.env["TOKEN"] = server.token
            remote += ["--remote-auth-token-env", "TOKEN"]
        first = codex.run("exec", *remote, "--json", "Make hello.txt")
        events = events_in(first.stdout)
        second = codex.run("exec", *remote, "resume", events[0]["thread_id"], "Again?")

    items = [event["item"] for event in events if event["type"] == "item.completed"]
    assert [item["type"] for item in items] == ["command_execution", "agent_message"]
    assert events[-1]["type"] == "turn.completed"
    assert (harness.work / "hello.txt").read_text() == "hello\n"
    assert second.stdout == "Still here.\n"
    assert "Made it." in model.requests[-1].text


def script_beside_titles(model, *replies):
    """Codex's terminal asks for a title in a hidden thread, at a time of its own."""
    left = list(replies)
    model.always(lambda request: '{"title": "Fine work"}' if is_for_title(request) else left.pop(0))


def is_for_title(request):
    return "format" in request.body.get("text", {})


def test_codex_terminal(harness, model, codex):
    script_beside_titles(
        model,
        run("touch approved"),
        "The file is made.",
        [unfinished(say("A slow start.\n\n")), stall()],
        [say("Before the break."), gate := Gate(), say("After the break.")],
    )
    harness.configure('approval_policy = "untrusted"')
    with serving(harness, "unix") as server:
        command = [codex.program, "--remote", server.url, "--no-alt-screen"]
        with Terminal(command, codex.env, harness.work) as terminal:
            terminal.see("scripted")
            submit(terminal, "Make a file")
            terminal.see("touch approved", "Yes, proceed")
            # It ignores keys for a moment.
            terminal.until(lambda: terminal.press(ENTER) or "The file is made." in terminal.text)
            submit(terminal, "/permissions")
            terminal.see("Read Only")
            terminal.press(UP, ENTER)
            submit(terminal, "Go slowly")
            terminal.see("A slow start.")
            terminal.press(ESC)
            terminal.see("interrupted")
            submit(terminal, "Take a break")
            terminal.see("Before the break.")
        with Terminal(
            [*command, "resume", "--last"], codex.env, harness.work, lines=60
        ) as terminal:
            terminal.see("The file is made.", "Before the break.")
            gate.open()
            terminal.see("After the break.")
            assert terminal.text.count("Before the break.") == 1
            assert "failed" not in terminal.text
    assert (harness.work / "approved").exists()
    assert "Sandbox: read-only" in model.requests[-1].text


def test_codex_terminal_gets_its_title_and_offers_to_implement_a_plan(harness, model, codex):
    script_beside_titles(model, "1. Paint it.", "Painted.")
    with serving(harness, "unix") as server:
        command = [codex.program, "--remote", server.url, "--no-alt-screen"]
        with Terminal(command, codex.env, harness.work, lines=50) as terminal:
            terminal.see("scripted")
            submit(terminal, "/plan Plan the fence")
            terminal.see("Proposed Plan", "Implement this plan?")
            terminal.until(lambda: terminal.press(ENTER) or "Painted." in terminal.text)
            terminal.see("Fine work")
    titling = next(filter(is_for_title, model.requests))
    assert "exec_command" not in [tool.get("name") for tool in titling.body["tools"]]


def submit(terminal, text):
    terminal.write(f"\x1b[200~{text}\x1b[201~")
    terminal.see(text)
    terminal.press(ENTER)


def test_all_that_is_sent_fits_codexs_schema_and_triodes_own(harness, model, codex):
    harness.configure('approval_policy = "on-failure"\nweb_search = "live"')
    with serving(harness, "stdio") as server:
        rpc = server.client(capabilities={"experimentalApi": True})
        take_a_tour(harness, rpc)

    assert list(codex.schema().faults(rpc)) == []
    own = json.loads(harness.run("app-server", "generate-json-schema").stdout)
    messages = Draft202012Validator(own)
    for message in rpc.log:
        if "method" in message:
            messages.validate(message)
        else:
            result = own["results"][rpc.methods[message["id"]]]
            messages.evolve(schema=result).validate(message["result"])


def take_a_tour(harness, rpc):
    (harness.work / "a.txt").write_text("old\n")
    plan = [{"step": "Look", "status": "in_progress"}]
    tool = {"type": "function", "name": "mine", "description": "", "inputSchema": {}}
    harness.model.script(
        http_error(500, headers={"retry-after-ms": "1"}),
        [think("Hmm."), web_search("trio"), call("update_plan", plan=plan), run("touch b; echo b")],
        edit("a.txt", "old", "new"),
        call("mine"),
        run("sleep 99", yield_time_ms=250),
        call("write_stdin", session_id=1, yield_time_ms=250),
        say("Done.", phase="final_answer"),
        http_error(400),
    )
    harness.model.always("A summary.")
    for method in (
        "account/read",
        "configRequirements/read",
        "model/list",
        "permissionProfile/list",
    ):
        rpc.call(method)
    login = rpc.call("account/login/start", type="chatgpt")  # It sends nothing by itself.
    rpc.call("account/login/cancel", loginId=login["loginId"])
    rpc.call("account/login/start", type="apiKey", apiKey="sk-a-key")
    rpc.call("account/read")
    rpc.call("account/logout")
    rpc.call("config/read", cwd=".", includeLayers=True)
    rpc.call("command/exec", command=["echo", "hi"], processId="p", streamStdoutStderr=True)
    thread = rpc.thread(dynamicTools=[tool])
    this = {"threadId": thread}
    first = rpc.start(thread, approvalPolicy="untrusted")
    done = {"decision": "accept", "success": True, "contentItems": []}
    while (message := rpc.read()).get("method") != "turn/completed":
        if "method" in message and "id" in message:
            rpc.send({"id": message["id"], "result": done})
    assert rpc.end()["status"] == "completed"
    rpc.call("thread/backgroundTerminals/list", **this)
    rpc.call("thread/backgroundTerminals/clean", **this)
    external = {"type": "externalSandbox", "networkAccess": "enabled"}
    assert rpc.turn(thread, sandboxPolicy=external)["status"] == "failed"
    for method, params in (
        ("thread/shellCommand", {"command": "ls"}),
        ("thread/compact/start", {}),
    ):
        rpc.call(method, **this, **params)
        last = rpc.end()["id"]
    rpc.turn(thread, collaborationMode={"mode": "plan"})
    assert [plan["text"] for plan in rpc.items("plan")] == ["A summary."]
    rpc.call("thread/settings/update", permissions=":read-only", **this)
    rpc.next("thread/settings/updated")
    rpc.call("thread/name/set", name="tour", **this)
    rpc.call("thread/fork", lastTurnId=first, **this)
    rpc.call("thread/revert", beforeTurnId=last, **this)
    rpc.call("thread/read", includeTurns=True, **this)
    for method in "list loaded/list turns/list items/list unsubscribe archive unarchive".split():  # noqa: SIM905
        rpc.call(f"thread/{method}", **this)
    rpc.call("thread/resume", **this)
    rpc.call("thread/delete", **this)
