"""A later command on the same output folder loses no result, and pays for none twice."""

import json

import pytest

from tests.support.model import finish, http_error, usage
from tests.support.model.calls import run
from tests.support.trees import write
from triode.actors.batch.output import Results

TWO = {"prompt": "echo two > a.txt", "check": "grep two a.txt"}


def report(batch):
    return json.loads(batch.harness.run("report", batch.out, "--json", "-").stdout)


@pytest.mark.parametrize("name", ["plan.json", "report.html", "fix/diff.patch"])
def test_a_file_of_the_users_is_not_overwritten(batch, model, name):
    own = write(batch.out / name, '{"mine": 1}')
    batch.write(TWO | {"id": "fix"})
    for _ in range(2):
        assert f"already has a {name}" in batch.run(code=1).stderr
    assert own.read_text() == '{"mine": 1}' and not model.requests
    own.rename(batch.out / "notes")
    batch.run()
    (batch.out / "results.jsonl").unlink()
    batch.run()


def test_a_removed_task_counts_nowhere_until_it_is_back(batch):
    good, broken = TWO | {"id": "good"}, TWO | {"id": "broken", "check": "false"}
    batch.write(good, broken)
    batch.run("-m", "a", "-m", "b")

    batch.write(good)
    assert "until you put them back: broken" in batch.run("-m", "a").stderr
    found = report(batch)
    assert found["finished"] and [v["pass_rate"] for v in found["variants"]] == [1, 1]

    batch.write(good, broken)
    batch.run("-m", "b")
    found = report(batch)
    assert found["finished"] and [v["pass_rate"] for v in found["variants"]] == [0.5, 0.5]
    assert len(batch.prompts()) == 4


def test_rows_without_ids_cannot_move(batch):
    rows = [{"prompt": f"echo {n}"} for n in range(3)]
    batch.write(*rows[1:])
    batch.run()
    for moved, said in ((rows, "task 2 was task 1"), (rows[2:], "task 1 was task 2")):
        batch.write(*moved)
        assert said in batch.run(code=1).stderr
    batch.write(*rows[1:], rows[0])
    batch.run()
    assert sorted(batch.prompts()) == ["echo 0", "echo 1", "echo 2"]


def test_a_second_model_joins_the_first_and_the_first_given_is_the_baseline(batch, harness):
    batch.write(TWO)
    batch.run("-m", "old")
    batch.run("-m", "old", "-m", "new")
    assert {(r["variant"], r["model"]) for r in batch.lines()} == {
        ("default", "old"),
        ("new", "new"),
    }
    assert len(batch.prompts()) == 2

    batch.out = harness.folder / "other"
    batch.run("-m", "old", "-m", "new")
    assert [(c["baseline"], c["variant"]) for c in report(batch)["comparisons"]] == [("old", "new")]


def test_a_tasks_own_model_is_not_scored_under_other_names(batch, model):
    batch.write(TWO | {"model": "own"})
    assert "names its own model" in batch.run("-m", "a", "-m", "b", code=1).stderr
    assert not model.requests


def test_the_same_command_finishes_what_is_not_scored_and_retries_no_failure(batch, harness):
    ready, checker = harness.folder / "ready", harness.folder / "checker"
    batch.write(
        {"id": "setup", "prompt": "echo setup", "setup": f"test -e {ready}"},
        {"id": "check", "prompt": "echo check > a.txt", "check": f"{checker} a.txt"},
        {"id": "failure", "prompt": "echo failure", "check": "false"},
    )
    assert "the same command finishes the runs that are not scored" in batch.run(code=1).stdout
    ready.touch()
    write(checker, '#!/bin/sh\ngrep check "$1"').chmod(0o755)

    batch.run()

    assert sorted(batch.prompts()) == ["echo check > a.txt", "echo failure", "echo setup"]
    assert {id: (r["status"], r["passed"]) for id, r in batch.results().items()} == {
        "setup": ("completed", None),
        "check": ("completed", True),
        "failure": ("completed", False),
    }


def test_an_edited_check_grades_the_stored_diff_and_keeps_why_the_turn_failed(batch, model):
    model.always(
        lambda r: (
            http_error(400, "no more", "context_length_exceeded")
            if r.outputs
            else run(TWO["prompt"])
        )
    )
    batch.write(TWO | {"check": "pytset"})
    batch.run(code=1)
    asked, transcript = len(model.requests), (batch.out / "1/transcript.jsonl").read_bytes()

    batch.write(TWO)
    assert "passed after its turn failed" in batch.run(code=1).stderr

    [result] = Results(batch.out)
    assert (result.passed, result.status) == (True, "failed") and "no more" in result.error
    assert len(model.requests) == asked
    assert (batch.out / "1/transcript.jsonl").read_bytes() == transcript


def test_an_edited_check_on_a_new_commit_asks_the_model_again(batch, harness):
    batch.write(TWO)
    batch.run()
    write(harness.work / "new", "")
    harness.git("add", ".")
    harness.git("commit", "-qm", "More")
    batch.write(TWO | {"check": "test -e new"})
    write(agents := batch.out / "1/agents.jsonl", "of the first try")
    batch.run()
    assert len(batch.prompts()) == 2 and batch.lines()[0]["passed"] and not agents.exists()


def try_in_turn(batch, model, *words):
    """One try for each word, which all fail a wrong check. Returns their results."""
    batch.write(TWO | {"check": "false"})
    tries = []
    for word in words:
        model.script(run(f"echo {word} > a.txt" if word else "true"), f"Wrote {word}.")
        batch.run(*["--retry-failed"] * bool(tries))
        tries += batch.lines()
    return tries


@pytest.mark.parametrize(
    ("words", "counts", "flags"),
    [
        (["two", "six"], 0, ["--regrade"]),
        (["", "two", "six", "two"], 1, []),
        (["six", "two"], 1, []),
        (["six", "ten"], 1, ["--regrade"]),
    ],
)
def test_a_corrected_check_counts_the_first_try_that_passes(batch, model, words, counts, flags):
    tries = try_in_turn(batch, model, *words)
    asked, thread = len(model.requests), tries[counts]["thread_id"]
    batch.write(TWO)
    for _ in range(2):
        batch.run(*flags)
        [result] = batch.lines()
        assert (result["thread_id"], result["passed"]) == (thread, "two" in words)
        assert [r["was_scored"] for r in result["retries"]] == [
            n < counts for n in range(len(words) - 1)
        ]
        assert f"+{words[counts]}" in (batch.out / "1/diff.patch").read_text()
        assert thread in (batch.out / "1/transcript.jsonl").read_text()
        kept = {path.name for path in batch.out.glob("1/earlier-*")}
        assert kept == {f"earlier-{t['thread_id']}" for t in tries if t["thread_id"] != thread}
    [variant] = report(batch)["variants"]
    assert variant["second_chances"] == counts and len(model.requests) == asked
    assert variant["tokens"] + variant["retry_tokens"] == sum(t["tokens"] for t in tries)


def test_a_fault_in_grading_an_earlier_try_settles_nothing(batch, model):
    first, _ = try_in_turn(batch, model, "two", "six")
    batch.write(TWO | {"check": "gerp two a.txt"})
    batch.run(code=1)
    assert "+six" in (batch.out / "1/diff.patch").read_text()
    batch.write(TWO)
    batch.run()
    assert [(r["thread_id"], r["passed"]) for r in batch.lines()] == [(first["thread_id"], True)]


def test_a_try_at_an_older_prompt_is_not_graded_again(batch, model):
    try_in_turn(batch, model, "two")
    task = {"prompt": "echo six > a.txt"}
    batch.write(task | {"check": "false"})
    batch.run()
    batch.run("--retry-failed")
    batch.write(TWO | task)
    batch.run()
    assert batch.lines()[0]["passed"] is False


def test_a_retry_that_cannot_start_leaves_the_failure_in_the_score(batch, harness):
    ready = write(harness.folder / "ready", "")
    batch.write(TWO | {"check": "false", "setup": f"test -e {ready}"})
    batch.run()
    ready.unlink()
    batch.run("--retry-failed")
    [result] = batch.lines()
    assert result["passed"] is False and "setup ended" in result["retries"][0]["reason"]
    assert "+two" in (batch.out / "1/diff.patch").read_text()


def test_a_server_that_reports_no_usage_is_not_taken_to_be_free(batch, harness, model):
    model.always(["Done.", usage(input=0, output=0)])
    batch.write(*[TWO] * 3)
    price = ("-c", "models.scripted.price={input=1, output=1}", "-j", "1")
    assert "reports no usage" in batch.run(*price, "--total-cost", "5", code=1).stderr
    assert [(r["steps"], r["cost"]) for r in batch.lines()] == [(1, None)]


def test_the_result_of_an_edited_task_is_kept_beside_the_new_one(batch):
    batch.write(TWO)
    batch.run()
    [first] = batch.lines()
    batch.write(TWO | {"prompt": "echo three > a.txt"})
    batch.run()
    kept = batch.out / f"1/earlier-{first['thread_id']}"
    assert json.loads((kept / "result.json").read_text()) == first
    assert "+two" in (kept / "diff.patch").read_text()
    assert "+three" in (batch.out / "1/diff.patch").read_text()


@pytest.mark.parametrize("refusal", [http_error(400, "no"), finish("refusal")])
def test_a_refusal_in_mid_turn_is_not_scored_and_the_run_is_done_again(batch, model, refusal):
    model.script(run("touch begun"), refusal)
    batch.write(TWO)
    batch.run(code=1)
    assert (batch.results()["1"]["status"], batch.results()["1"]["passed"]) == ("failed", None)
    assert "begun" in (batch.out / "1/diff.patch").read_text()
    batch.run()
    assert batch.results()["1"]["passed"]


def test_groups_follow_an_edited_column(batch):
    batch.write(TWO | {"id": "a", "level": "easy"}, TWO | {"id": "b", "level": "hard"})
    batch.run("-m", "x", "-m", "y")
    batch.write(TWO | {"id": "a", "level": "simple"}, TWO | {"id": "b", "level": "hard"})
    batch.run("-m", "x", "--only", "b")
    groups = [(g["value"], g["variant"]) for g in report(batch)["groups"]]
    assert sorted(groups) == [(level, name) for level in ("hard", "simple") for name in "xy"]
    assert len(batch.prompts()) == len(batch.lines()) == 4


def test_variants_outlast_an_edit_to_every_task(batch):
    batch.write(TWO | {"check": "false"})
    batch.run("-m", "x", "-m", "y")
    batch.write(TWO)
    refused = batch.run("-m", "x", "-m", "y", "--max-steps", "9", code=1)
    assert "max_steps is 9" in refused.stderr

    assert "Unfinished: y has 0 of 1 runs" in batch.run("-m", "x").stdout

    found = report(batch)
    assert [(v["name"], v["passed"]) for v in found["variants"]] == [("x", 1), ("y", 0)]
    assert not found["finished"] and len(batch.prompts()) == 2


def test_a_new_grade_is_what_the_first_would_have_been_with_ignored_files(batch, harness):
    write(harness.work / ".gitignore", "build/\n")
    harness.git("add", ".")
    harness.git("commit", "-qm", "Ignore")
    task = {"prompt": "mkdir build; echo made > build/x"}
    batch.write(task | {"check": "gerp made build/x"})
    batch.run(code=1)
    for check, passed in (("grep made build/x", True), ("false", False), ("ls build/x", True)):
        batch.write(task | {"check": check})
        batch.run()
        [result] = batch.lines()
        assert result["passed"] is passed and result["changed"]
        assert ["git ignores" in flag for flag in result["flags"]] == [True] * passed
    assert "+made" in (batch.out / "1/diff.patch").read_text() and len(batch.prompts()) == 1


def test_a_diff_made_under_other_limits_is_not_graded_again(batch):
    batch.write(TWO)
    batch.run()
    batch.write(TWO | {"check": "true", "max_steps": 1})
    assert "changed in more than its check" in batch.run("--regrade", code=1).stderr


def test_the_total_cost_remembers_a_replaced_run_without_a_price(batch, harness, model):
    model.always(["Done.", usage(input=1000, output=1000)])
    batch.write({"prompt": "one"})
    batch.run()
    batch.write({"prompt": "two"})
    batch.run("-c", "models.scripted.price={input=1, output=1}")
    assert (
        "1 run, with those that were interrupted or set aside, "
        "used 4,000 tokens and at least $0.0020."
    ) in harness.run("report", batch.out, "--markdown", "-").stdout


def test_a_report_overwrites_neither_the_tasks_nor_a_runs_files(batch, harness):
    batch.write(TWO)
    batch.run()
    for flag, file in (("--predictions", batch.file), ("-o", batch.out / "1/diff.patch")):
        before = file.read_bytes()
        assert "would overwrite" in harness.run("report", batch.out, flag, file, code=2).stderr
        assert file.read_bytes() == before
