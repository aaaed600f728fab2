import json
import sys
from pathlib import Path

import pytest

from bench import recording, system, tasks
from bench.agents import Agent
from bench.harness import Harness
from bench.model import start_model, tool_outputs
from bench.workload import WorkNotDone
from bench.workloads.tokens import new_bytes, replay
from bench.workspaces import commit_all
from tests.support.requirements import need

RECORDING = """\
@@reply
@@say
Looking.
@@call exec_command
{"cmd": "git log --format=%s; cat check"}
@@reply
@@freeform apply_patch
*** Begin Patch
*** Add File: {{workspace}}/fixed
+yes
*** End Patch
@@reply
@@say
Fixed.
"""


def request(*items, tools=("a",)):
    return json.dumps({"input": items, "tools": tools}).encode()


def test_new_bytes_are_all_from_the_first_part_that_changed():
    first, grown = request("one"), request("one", "two")
    assert new_bytes([first]) == len('["a"]"one"')
    assert new_bytes([first, grown]) == len('["a"]"one""two"')
    assert new_bytes([first, request("one", tools=["b"])]) == len('["a"]"one"["b"]"one"')


def test_placeholders_take_the_values_of_this_run():
    outputs = ["session ID 4711", '{"session_id":90210}', "all of it is in /t/1/spill/0a-9.log."]
    results = request(*({"call_id": text, "output": text} for text in outputs))
    values = recording.placeholders(Path("/w"), results)
    text = "{{workspace}} {{session-1}} {{session-2}} {{spill-1}} {{other}}"
    assert recording.filled_in(text, values) == "/w 90210 4711 /t/1/spill/0a-9.log {{other}}"
    with pytest.raises(WorkNotDone, match="spill-2"):
        recording.filled_in("{{spill-2}}", values)


def test_a_checkout_without_history_says_so(tmp_path, monkeypatch):
    need("git")
    commit_all(tmp_path)
    monkeypatch.setattr(tasks, "CHECKOUT", tmp_path)
    with pytest.raises(WorkNotDone, match="no history"):
        tasks.TASKS[0].create(tmp_path)


def test_a_replay_runs_the_recorded_calls_and_then_the_tests_of_the_fix(tmp_path, monkeypatch):
    need("bash", "git")
    (history := tmp_path / "history").mkdir()
    (history / "check").write_text("the bug")
    commit_all(history)
    (history / "test_fix.py").write_text("def test(): assert open('fixed').read() == 'yes\\n'")
    commit_all(history)
    monkeypatch.setattr(tasks, "CHECKOUT", history)
    monkeypatch.setattr(tasks, "FOLDER", tmp_path)
    # The real one would also end the processes that other tests share.
    monkeypatch.setattr(system, "reap", lambda *_: None)
    task = tasks.Task("bug", "Fix it.", "HEAD", ["test_fix.py"])
    with start_model() as model:
        harness = Harness(
            Agent("triode", Path(sys.executable).with_name("triode")), model, tmp_path
        )
        task.recording("triode").write_text(RECORDING)
        _, second, _ = replay(harness, task)
        assert "Start\nthe bug" in tool_outputs(second)["call_1_1"]
    (unsolved := tmp_path / "unsolved").mkdir()
    task.create(unsolved)
    with pytest.raises(WorkNotDone, match="the tests fail"):
        task.check(unsolved)
