"""A variant's score means one thing, and holds no fault of the set-up."""

import datetime
import json
import shutil
import socket
from pathlib import Path

import openpyxl
import pytest

from tests.support.model import http_error
from triode.actors.batch.output import Results
from triode.version import __version__

SAMPLE = Path(__file__).parents[2] / "samples" / "batch-1"
GOOD, BAD = {"id": "good", "prompt": "true"}, {"id": "bad", "prompt": "true", "check": "false"}


def unfinished(batch):
    results = Results(batch.out)
    return results.plan().unfinished(outcome.variant for outcome in results)


def test_runs_under_other_conditions_are_refused_or_scored_apart(batch, harness):
    batch.write(GOOD, BAD)
    batch.run("--limit", "1")
    assert unfinished(batch) == {"default": (1, 2)}
    first = harness.git("rev-parse", "HEAD").strip()
    harness.git("commit", "-qm", "Later", "--allow-empty")
    refusal = batch.run("-m", "second", "--max-steps", "9", code=1).stderr
    assert "max_steps is 9 and was 500; model is second and was scripted" in refusal

    assert "has moved on" in batch.run().stderr
    batch.run("--retry-failed")
    batch.run("--retry-failed", "-m", "second")

    assert {(r["id"], r["variant"], r["model"], len(r["retries"])) for r in batch.lines()} == {
        ("good", "default", "scripted", 0),
        ("bad", "default", "scripted", 1),
        ("bad", "default retry 1", "second", 0),
    }
    assert {(r["commit"], r["version"]) for r in batch.lines()} == {(first, __version__)}
    assert [r["tokens"] for line in batch.lines() for r in line["retries"]] == [220]
    assert not unfinished(batch)

    batch.file = harness.folder / "other.jsonl"
    batch.write(BAD | {"prompt": "echo other"})
    assert "another task with the id 'bad'" in batch.run(code=1).stderr


def test_a_workbook_is_previewed_and_then_run_with_each_model(batch, harness, model):
    book = openpyxl.Workbook()
    sheet = book.create_sheet()
    rows = [["Tasks"], [], ["ID", "Prompt", "Max time", "Team"], [1, "echo a", 61.125, "x"], []]
    for row in (*rows, [20, "echo b"], [21, "echo c"]):
        sheet.append(row)
    book.save(file := harness.folder / "Tasks.XLSX")
    batch.file, flags = file, ("-m", "a", "-m", "b", "--only", "1,2*", "--limit", "2")

    assert "4 to run" in batch.run(*flags, "--dry-run").stdout
    assert not batch.out.exists() and not model.requests
    batch.run(*flags)

    done = {(r["id"], r["variant"], r["model"], r["columns"]["team"]) for r in batch.lines()}
    assert done == {(id, m, m, team) for id, team in (("1", "x"), ("20", "")) for m in "ab"}
    sheet["B4"] = '="echo " & A4'
    book.save(file)
    assert "B4 is a formula" in batch.run(code=1).stderr


def test_a_workbooks_merged_cells_and_dates_are_read_as_they_are_shown(batch, harness):
    book = openpyxl.Workbook()
    sheet = book.active
    day, noon = datetime.date(2027, 1, 4), datetime.datetime(2027, 1, 4, 12)
    rows = [["Tasks"], ["ID", "Prompt", "Added", "Team", "Check"], []]
    rows += [["a", "echo a", day, "x", "false"], ["b", "echo b", noon], ["tall", "echo c"], []]
    for row in (*rows, ["own", "echo d"]):
        sheet.append(row)
    for cells in ("A1:E1", "A2:A3", "B2:B3", "D4:D5", "E4:F7", "A6:A7", "B6:B7", "C6:C8"):
        sheet.merge_cells(cells)
    batch.file = harness.folder / "tasks.xlsx"
    book.save(batch.file)
    batch.run()
    assert {id: (r["passed"], r["columns"]) for id, r in batch.results().items()} == {
        "a": (False, {"added": "2027-01-04", "team": "x"}),
        "b": (False, {"added": "2027-01-04 12:00:00", "team": "x"}),
        "tall": (False, {"added": "", "team": ""}),
        "own": (None, {"added": "", "team": ""}),
    }


def test_only_the_models_runs_are_counted_before_grading_again(batch):
    task = {"id": "a", "prompt": "touch b", "solution": "touch b", "check": "test -e b"}
    batch.write(task)
    batch.run("--oracle")
    batch.run()
    batch.write(task | {"check": "test -f b"}, GOOD)
    assert batch.run("--dry-run").stdout.endswith("1 to grade again, with no model.\n1 to run.\n")
    assert "cannot be regraded" not in batch.run("--regrade").stderr


@pytest.mark.parametrize("status", [400, 404])
def test_a_mistyped_model_stops_the_batch_with_nothing_recorded(batch, model, status):
    model.always(http_error(status, "never heard of it"))
    batch.write(*({"prompt": f"task {n}", "check": "false"} for n in range(30)))
    assert "never heard of it" in batch.run("-j", "2", code=1).stderr
    assert not batch.lines() and len(model.requests) < 12


def test_a_dead_provider_stops_the_batch_without_all_the_retries(batch, harness):
    batch.write(BAD)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        provider = f'{{base_url="http://127.0.0.1:{closed.getsockname()[1]}", wire_api="chat"}}'
        run = batch.run("-c", f"model_providers.x={provider}", "-c", "model_provider=x", code=1)
    assert "Error: x: Cannot reach" in run.stderr and not batch.lines()


def test_a_batch_of_the_last_release_goes_on_as_it_began(batch, harness):
    shutil.copytree(SAMPLE, batch.out)
    stored = [json.loads(line) for line in (SAMPLE / "tasks.jsonl").read_text().splitlines()]
    start = harness.git("rev-parse", "HEAD").strip()
    lines = [json.dumps(line | {"commit": start}) for line in batch.lines()]
    (batch.out / "results.jsonl").write_text("\n".join(lines) + "\n")
    batch.write(*stored, {"id": "new", "prompt": "echo new", "check": "false; true"})
    assert "model is other and was scripted" in batch.run("-m", "other", code=1).stderr
    batch.run()
    assert batch.prompts() == ["echo new"] and batch.results()["new"]["passed"]
