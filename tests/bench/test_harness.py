import json
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from bench.agents import Agent
from bench.harness import check_echoes
from bench.model import CHECKOUT, Conversation, start_model
from bench.plots import draw
from bench.runner import Report, Result, run_workload
from bench.tables import markdown
from bench.workload import Row, Workload, WorkNotDone
from tests.support.waiting import PATIENCE, wait_until


def test_the_harness_measures_triode_through_exec_and_the_app_server(tmp_path):
    names = ["start", "parallel", "burst", "interrupt", "acp", "daemon", "mcp", "hooks"]
    argv = [sys.executable, "-m", "bench", "--only", *names, "--runs", "1", "--out", tmp_path]
    run = subprocess.run(argv, cwd=CHECKOUT, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
    results = json.loads((tmp_path / "results.json").read_text())["results"]
    assert {result["workload"] for result in results} == set(names)
    assert all(len(result["figures"]["triode"]) == 1 for result in results)
    assert "16 parallel commands" in (tmp_path / "results.md").read_text()


def test_a_harness_that_is_told_to_stop_leaves_nothing_behind(tmp_path):
    argv = [sys.executable, "-m", "bench", "--only", "live-1", "--out", tmp_path]
    with psutil.Popen(argv, cwd=CHECKOUT, stderr=subprocess.PIPE, text=True) as harness:
        try:
            assert "run 1 of" in harness.stderr.readline()
            [agent] = wait_until(
                lambda: [p for p in harness.children() if "app-server" in p.cmdline()]
            )
            scratch, started = Path(agent.cwd()).parent, harness.children()
        finally:
            harness.terminate()
        assert harness.wait(PATIENCE) == 128 + signal.SIGTERM
    assert not [process for process in started if process.is_running()]
    assert not scratch.exists()


def test_a_model_that_dies_at_its_start_is_reported_and_not_waited_for(monkeypatch):
    monkeypatch.setattr(sys, "executable", "false")
    with start_model() as model, pytest.raises(WorkNotDone, match="model does not answer"):
        model.play([])


def test_a_workload_that_breaks_is_reported_and_gives_no_figure(tmp_path):
    one_run = [[1.0]]
    broken = Workload("broken", lambda harness: one_run.pop(), [Row("Step", "ms")])
    report = Report("command", "machine", {})
    run_workload(broken, [Agent("triode", tmp_path)], None, tmp_path, 2, report)
    assert report.failures == ["`broken`: triode failed: pop from empty list"]
    assert [result.figures for result in report.results] == [{}]


def test_a_command_that_is_only_quoted_back_does_not_count_as_run():
    item = {"call_id": "call_0", "output": "refused: echo ran-$((0+1))-times"}
    conversation = Conversation(last_request=json.dumps({"input": [item]}).encode())
    with pytest.raises(WorkNotDone, match="refused"):
        check_echoes(conversation, [0])


def test_the_report_shows_wins_losses_and_failures(tmp_path):
    results = [
        Result("a", Row("Win", "ms"), {"Codex": [50, 60, 90], "triode": [5, 6, 7], "pi": [9]}),
        Result("b", Row("Loss", "MB"), {"Codex": [100], "triode": [200]}),
        Result("c", Row("Failed", "s"), {"Codex": [1]}),
        Result("d", Row("Step", "ms", live_threads=1), {"triode": [2]}),
        Result("e", Row("Step", "ms", live_threads=1000), {"triode": [8]}),
    ]
    report = Report("command", "machine", {}, results, failures=["`c`: triode failed"])
    lines = markdown(report).splitlines()
    assert "| Win (ms) | 6 (5 to 7) | 60 (50 to 90) | 10x | 9 | 1.5x |" in lines
    assert "| Loss (MB) | 200 | 100 | 0.5x |  |  |" in lines
    assert "| Step (ms) | 2 | 8 |" in lines
    assert "- `c`: triode failed" in lines
    draw(report, tmp_path)
    assert {path.name for path in tmp_path.iterdir()} == {"ratios.svg", "growth.svg"}
