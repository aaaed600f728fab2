import re
from email import message_from_string, policy

from tests.support.agent_scripts import AgentScripts, done, spawn
from tests.support.mcp import Stub
from tests.support.model import call
from tests.support.model.calls import patch, run


def test_an_export_has_rejected_calls_mcp_calls_plans_and_the_work_of_sub_agents(harness, model):
    harness.configure(Stub(harness).settings(default_tools_approval_mode="approve"))
    agents = AgentScripts(model)
    agents.script(
        "root",
        call("update_plan", plan=[{"step": "Look", "status": "in_progress"}]),
        call("no_such_tool", path="a"),
        call("exec_command", wrong=1),
        call("mcp__stub__add_note", text="from the server"),
        spawn("scout", "Count the files."),
        done("scout"),
        "Done.",
    )
    agents.script("scout", run("echo counted $((6 * 7))"), "There are 42.")
    harness.exec("Begin.")
    own, scout = harness.run("threads", "export", "last").stdout.split("\n# Sub-agent scout\n")
    records = re.findall(r"### (.*)\n\n```\w+\n((?s:.*?))```", own)
    assert records[0] == ("Plan", "[>] Look\n")
    assert [(kind, text.split()[0]) for kind, text in records[1:5]] == [
        ("Tool call, failed", "no_such_tool"),
        ("Tool call, failed", "exec_command"),
        ("Tool call", "stub.add-note"),
        ("Sub-agent", "Start"),
    ]
    assert "missing required field `cmd`" in records[2][1]
    assert records[-1] == ("Sub-agent", "Result of scout\nThere are 42.\n")
    assert "counted 42" in scout


def test_an_export_does_not_pass_a_check_off_as_the_models_command(harness, model):
    model.script(run("echo own"), "Done.")
    harness.exec("--until", "echo checked", "Begin.")
    document = harness.run("threads", "export", "last").stdout
    records = re.findall(r"### (.*)\n\n```console\n(.*)", document)
    assert records == [("Command", "$ echo own"), ("The goal's check", "[check] $ echo checked")]


def test_an_export_does_not_call_a_review_a_tool_call(harness, model):
    model.script('{"findings": [], "summary": "All is well."}')
    harness.exec("review", "the cart")
    document = harness.run("threads", "export", "last").stdout
    assert "### Review\n\n```text\nReview ended with" in document and "Tool call" not in document


def test_an_export_has_no_secret_that_the_user_typed(harness, model):
    key, password, known = "ghp_" + "aB3dE6gH9" * 4, "x7Kq92LmPz41Vb", "correct-horse-staple"
    (harness.work / ".env").write_text(f"API_TOKEN={known}\n")
    model.script(run(f"echo a > a.txt # {password}"), f"I used {password}.")
    harness.exec(f"{known} and {key} {'and ' * 30}{key}\nDB_PASSWORD={password}")
    assert key in model.requests[0].text
    patches = harness.run("threads", "export", "last", "--patches").stdout
    subject = message_from_string(patches, policy=policy.default)["Subject"]
    for exported in subject, harness.run("threads", "export", "last").stdout:
        assert "[redacted:" in exported
        assert not re.search(f"ghp_|{password}|{known}", exported)


def test_a_patch_that_did_not_parse_is_exported_with_its_text(harness, model):
    model.script(patch("some nonsense\nand more of it"), "ok")
    harness.run("exec", "-s", "workspace-write", "go")
    exported = harness.run("threads", "export", "last").stdout
    assert "and more of it" in exported and exported.count("Invalid patch") == 1
