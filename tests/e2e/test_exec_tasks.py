"""Whole tasks through the installed command."""

import json

import pytest

from tests.support.harness import events_in, items_in
from tests.support.model import call, freeform, say, think, usage
from tests.support.model.calls import escalated, run
from tests.support.trees import write
from tests.support.waiting import wait_until

FIX = """*** Begin Patch
*** Update File: calc.py
@@ def add(a, b):
-    return a - b
+    return a + b
*** End Patch"""


@pytest.mark.parametrize("wire", ["responses", "chat", "anthropic"])
def test_a_bug_is_read_patched_and_tested(harness, model, wire):
    harness.configure(wire=wire)
    (harness.work / "calc.py").write_text("def add(a, b):\n    return a - b\n")
    (harness.work / "check.py").write_text("import calc\nassert calc.add(2, 3) == 5\nprint('ok')\n")
    model.script(
        [
            say("Looking."),
            run("cat calc.py"),
            run("python -B check.py"),
        ],
        call("apply_patch", input=FIX),
        run("python -B check.py"),
        say("Fixed `add`."),
    )
    done = harness.exec("fix the bug")
    source, failure, patched, success = model.requests[-1].outputs
    assert source == "def add(a, b):\n    return a - b\n"
    assert "AssertionError" in failure and failure.endswith("[exit code 1]")
    assert (patched, success) == ("M calc.py", "ok\n")
    assert done.stdout == "Fixed `add`.\n"
    assert "Looking." in done.stderr and "1 file changed (+1 -1)" in done.stderr
    assert "Fixed" not in done.stderr
    assert not model.rejections


def test_json_events_have_the_shapes_that_scripts_expect(harness, model):
    plan = [{"step": "Write", "status": "in_progress"}]
    add = "*** Begin Patch\n*** Add File: a.txt\n+a\n*** End Patch"
    model.script(
        [think("Hm."), call("update_plan", plan=plan), usage(input=100, output=10, cached=40)],
        [freeform("apply_patch", add), run("ls"), usage(input=1, output=1)],
        [say("Done"), usage(input=99, output=9)],
    )
    events = events_in(harness.exec("--json", "go").stdout)
    assert [(e["type"], e.get("item", {}).get("type")) for e in events] == [
        ("thread.started", None),
        ("turn.started", None),
        ("item.completed", "reasoning"),
        ("item.started", "todo_list"),
        ("item.started", "file_change"),
        ("item.completed", "file_change"),
        ("item.started", "command_execution"),
        ("item.completed", "command_execution"),
        ("item.completed", "agent_message"),
        ("item.completed", "todo_list"),
        ("turn.completed", None),
    ]
    assert events[5]["item"]["changes"] == [{"path": str(harness.work / "a.txt"), "kind": "add"}]
    assert events[7]["item"] == {
        "id": events[6]["item"]["id"],
        "type": "command_execution",
        "command": f"{harness.env['SHELL']} -lc ls",
        "aggregated_output": "a.txt\n",
        "exit_code": 0,
        "status": "completed",
    }
    assert events[-1]["usage"] == {
        "input_tokens": 200,
        "cached_input_tokens": 40,
        "cache_write_input_tokens": 0,
        "output_tokens": 20,
        "reasoning_output_tokens": 0,
    }


def test_a_patch_works_in_every_form(harness, model):
    def adding(name):
        return f"*** Begin Patch\n*** Add File: {name}\n+{name}\n*** End Patch"

    (harness.work / "sub").mkdir()
    model.script(
        [
            freeform("apply_patch", adding("a")),
            call("apply_patch", input=adding("b")),
            run(f"cd sub && apply_patch <<'EOF'\n{adding('c')}\nEOF"),
            run(f"true; apply_patch '{adding('d')}'"),
        ],
        "done",
    )
    done = harness.exec("--json", "go")
    assert [(harness.work / n).read_text() for n in ("a", "b", "sub/c", "d")] == [
        "a\n",
        "b\n",
        "c\n",
        "d\n",
    ]
    assert len(items_in(done.stdout, "file_change")) == 3


def test_the_default_is_read_only_and_says_so(harness, model):
    add = "*** Begin Patch\n*** Add File: b\n+b\n*** End Patch"
    model.script([run("touch a"), call("apply_patch", input=add)], "no")
    done = harness.run("exec", "go")
    assert not (harness.work / "a").exists() and not (harness.work / "b").exists()
    assert "-s workspace-write" in done.stderr
    assert all("read-only" in output.lower() for output in model.requests[-1].outputs)


def test_the_first_request_is_small(harness, model):
    model.script("hello")
    harness.exec("hi")
    assert len(model.requests[0].raw) < 7000
    assert {"exec_command", "write_stdin", "edit_file", "update_plan", "read_file"} <= set(
        model.requests[0].tools
    )


def test_a_denied_name_stays_hidden_when_starting_in_a_folder_below(harness, model):
    harness.configure('sandbox.deny_read = [".env"]')
    (harness.work / "sub").mkdir()
    for path in (".env", "sub/.env"):
        (harness.work / path).write_text("SECRET")
    model.script(run("cat .env ../.env"), "ok")
    harness.exec("-C", "sub", "go")
    assert "SECRET" not in model.requests[-1].outputs[0]


def test_kept_jobs_outlive_the_last_event_until_a_signal(harness, model):
    model.script(run("sleep 600", yield_time_ms=250), "Serving.")
    with harness.start("exec", "--json", "--keep-jobs", "Serve.") as process:
        last = next(line for line in process.stdout if '"turn.completed"' in line)
        assert json.loads(last)["reason"] == "completed"
        wait_until(lambda: harness.processes("sleep"))
        assert process.poll() is None
        process.terminate()
        assert (process.stdout.read(), process.wait()) == ("", 0)


@pytest.mark.parametrize("rules", ["", 'prefix_rule(pattern=["make"])'])
def test_a_blocked_commit_does_not_advise_asking_when_nobody_is_there(harness, model, rules):
    write(harness.home / "rules/a.rules", rules)
    model.script(escalated("git -c user.name=T -c user.email=t@t commit --allow-empty -m a"), "no")
    harness.exec("Commit.")
    [output] = model.requests[-1].outputs
    assert "The sandbox blocked" in output and "ask again" not in output
