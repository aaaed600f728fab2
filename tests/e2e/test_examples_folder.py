"""Each thing in examples/ works when it is used as that folder's README says."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

from tests.support.extensions import use
from tests.support.model.calls import edit, run
from tests.support.trees import write, write_tree

EXAMPLES = Path(__file__).parents[2] / "examples"


def test_the_hook_refuses_an_edit_of_a_generated_file_and_no_other(harness, model):
    shutil.copy(EXAMPLES / "hook/hooks.json", harness.home)
    write(harness.home / "hooks/generated.py", (EXAMPLES / "hook/generated.py").read_text())
    write_tree(harness.work, {"made.py": "# DO NOT EDIT\nold\n", "own.py": "old\n"})
    model.script(edit("made.py", "old", "new"), edit("own.py", "old", "new"), "Done.")
    harness.exec("Edit both.")
    assert "made.py is generated" in model.requests[1].outputs[-1]
    assert (harness.work / "made.py").read_text().endswith("old\n")
    assert (harness.work / "own.py").read_text() == "new\n"


def test_the_skill_and_the_mcp_server_reach_the_model(harness, model):
    shutil.copytree(EXAMPLES / "skill", harness.user_home / ".agents/skills")
    harness.run("mcp", "add", "tickets", "--", "python3", EXAMPLES / "mcp-server/tickets.py")
    model.script(use("mcp__tickets__read_ticket", number=7), "Done.")
    harness.exec("$release-notes")
    assert "breaking changes first" in model.requests[0].text
    assert "The last page of results is missing." in model.requests[1].outputs[-1]


def test_the_plugin_adds_a_command_and_keeps_the_turn_going(harness, model):
    write(harness.work / "a.py", "x = 1\n")
    harness.git("add", ".")
    harness.run("plugin", "add", EXAMPLES / "plugin", "--yes")
    model.script(run("echo 'y = 2 ' >> a.py"), "Done.", edit("a.py", "y = 2 ", "y = 2"), "Tidy.")
    assert harness.exec("/tidy a.py").stdout == "Tidy.\n"
    assert "functions from a.py" in model.requests[0].text
    assert "a.py:2: trailing whitespace" in model.requests[2].text


def test_the_api_script_prints_a_typed_answer(harness, model):
    model.script(json.dumps({"file": "pages.py", "cause": "Rounding", "effort": "minutes"}))
    script = [sys.executable, EXAMPLES / "api/triage.py", "A page is missing."]
    printed = subprocess.check_output(script, cwd=harness.work, env=harness.env, text=True)
    assert printed == "pages.py: Rounding (minutes)\n"


def test_the_evaluations_checks_fail_before_their_solutions_and_pass_after(harness):
    harness.run("batch", EXAMPLES / "evaluation/tasks.csv", "--out", "proof", "--oracle")
    lines = (harness.work / "proof/results.jsonl").read_text().splitlines()
    assert [json.loads(line)["passed"] for line in lines] == [True, True]


def test_the_migration_ends_in_a_branch_where_there_was_something_to_do(harness, model):
    for name, code in {"billing": "now = datetime.utcnow()\n", "search": "pass\n"}.items():
        write(repository := harness.folder / name / "app.py", code)
        for command in (["init", "-q"], ["add", "."], ["commit", "-qm", "Start"]):
            harness.git("-C", repository.parent, *command)
    write(harness.user_home / ".gitconfig", "[user]\nname = Test\nemail = test@example.invalid\n")
    shutil.copy(EXAMPLES / "migration/repos.csv", harness.work)
    replacing = run("sed -i 's/utcnow()/now(UTC)/' app.py")
    model.always(lambda request: "Done." if request.outputs else replacing)
    script = [EXAMPLES / "migration/migrate.sh", "repos.csv"]
    subprocess.run(script, cwd=harness.work, env=harness.env, check=True)
    assert "now(UTC)" in harness.git("-C", harness.folder / "billing", "show", "utcnow:app.py")
    assert "utcnow" not in harness.git("-C", harness.folder / "search", "branch")
