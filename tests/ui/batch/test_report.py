"""Reports of stored results, in this process."""

import json
from pathlib import Path
from xml.etree import ElementTree

import pytest
from bs4 import BeautifulSoup
from markdown_it import MarkdownIt

from triode.actors.batch.output import Results
from triode.pipeline.batch.scores import percent
from triode.pipeline.errors import TriodeError
from triode.pipeline.redaction import Redactor
from triode.ui.batch.report import summaries
from triode.ui.batch.report.page import page
from triode.ui.cli.batch_results import print_summary, read_batches

SAMPLE = Path(__file__).parents[2] / "samples" / "batch-1"
LINE = {"format": 1, "status": "completed", "passed": True, "folder": "x", "task_digest": ""}


class Report:
    def __init__(self, *folders, group_by=None):
        title, summary, entries = read_batches(folders, Redactor(lambda: b"key"), group_by)
        self.page = BeautifulSoup("".join(page(title, summary, entries)), "html.parser")
        self.json = json.loads(summaries.as_json(summary, entries))
        self.markdown = summaries.as_markdown(summary).decode()
        self.junit = ElementTree.fromstring(summaries.as_junit(summary, entries))
        self.lines = list(summaries.as_lines(summary))

    def texts(self, selector):
        return [" ".join(element.text.split()) for element in self.page.select(selector)]


def stored(folder, *results, **plan):
    folder.mkdir(exist_ok=True)
    lines = (LINE | {"id": str(n), "version": "1"} | each for n, each in enumerate(results))
    (folder / "results.jsonl").write_text("".join(f"{json.dumps(line)}\n" for line in lines))
    (folder / "plan.json").write_text(json.dumps({"runs": plan}))
    return folder


@pytest.mark.parametrize(
    ("share", "shown"),
    [(249 / 250, "99.6%"), (1 / 250, "0.4%"), (1 - 1e-5, "99.999%"), (2 / 3, "67%"), (1, "100%")],
)
def test_only_all_is_a_hundred_percent_and_only_none_is_zero(share, shown):
    assert percent(share) == shown


def test_an_unfinished_batch_says_so_first_in_every_form(tmp_path, capsys):
    report = Report(stored(tmp_path, {}, {}, {}, default=10, idle=10))
    assert report.texts(".notice")[0].startswith("Unfinished: default has 3 of 10 runs")
    print_summary(Results(tmp_path), Results(tmp_path))
    assert capsys.readouterr().out.split("\n")[1] == "Unfinished: idle has 0 of 10 runs."
    assert report.markdown.split("\n\n")[1].startswith("**Unfinished:**")
    assert report.json["finished"] is False
    assert [suite.get("errors") for suite in report.junit] == ["1", "1"]


def test_a_batch_with_no_result_yet_has_a_report(tmp_path):
    assert Report(stored(tmp_path)).texts("#runs p") == ["No run has a result yet."]


def test_all_that_qualifies_a_score_is_shown(tmp_path):
    retry = {"reason": "It did not pass.", "tokens": 50, "cost": 0.25, "was_scored": True}
    errors = [f"cannot copy /tmp/{name}: it is gone. Try again." for name in "ab"]
    folder = stored(
        tmp_path,
        {"flags": ["It changes conftest.py."], "cost": 1, "steps": 1, "retries": [retry]}
        | {"changed": False},
        {"passed": False, "score": 0.5, "tests": {"a": "passed", "b": "failed"}, "changed": True},
        {"version": "2", "steps": 1, "changed": True, "limits": {"max_steps": 4}},
        *({"status": "error", "passed": None, "error": error} for error in errors),
    )
    (folder / "batch.json").write_text('{"format": 1, "tokens": 900, "cost": 2}')
    report = Report(folder)
    assert report.lines[0].startswith(
        "default: passed 2 of 3, pass rate 67%, 95% interval 21% to 94%, not scored 2, flagged 1, "
        "second chances 1, mean score 83%, changed 1, nothing to do 1, "
    )
    assert report.lines[0].endswith("retries 1 (50 tokens and $0.2500), cost at least $1.25")
    assert report.lines[1:] == [
        "With runs that are not counted above, the folder has used 900 tokens and at least $2.00.",
        "2 × Fault of the set-up: cannot copy …: it is gone",
        "1 × Tests failed",
        "The pass rate of default leaves out 2 of its 5 runs, which could not be scored. "
        "If those count as failures, 40% passed.",
        "The runs of default used several versions of triode: 1 (4), 2 (1).",
    ]
    assert report.texts(".totals dd")[-1] == "at least $2.00"
    assert report.texts("#flagged li") == ["0 It changes conftest.py."]
    assert report.texts(".tests li") == ["b", "a"]
    assert "max_steps4" in report.texts(".conditions dl > div")
    assert [report.junit.get(name) for name in ("tests", "failures", "errors")] == ["5", "1", "2"]


def test_a_task_that_the_oracle_refutes_has_that_as_its_cause(tmp_path):
    refuted = {"passed": False, "error": "the check passes without the solution"}
    (failure,) = Report(stored(tmp_path, refuted)).json["failures"]
    assert failure["cause"] == "Fault of the task: the check passes without the solution"


@pytest.mark.parametrize("more", [False, True])
def test_the_summary_gives_the_total_if_the_scores_do_not_account_for_it(tmp_path, capsys, more):
    stored(tmp_path, {"tokens": 1000, "cost": 0.01})
    spent = {"tokens": 3000, "cost": 0.03} if more else {"tokens": 1000, "cost": 0.01}
    (tmp_path / "batch.json").write_text(json.dumps({"format": 1, **spent}))
    print_summary(Results(tmp_path), Results(tmp_path))
    totals = [line for line in capsys.readouterr().out.split("\n") if "has used" in line]
    total = "With runs that are not counted above, the folder has used 3,000 tokens and $0.0300."
    assert totals == [total] * more


def test_one_id_for_two_tasks_is_not_compared(tmp_path):
    failing = {"passed": False}
    before = stored(tmp_path / "before", failing, failing, failing, {})
    after = stored(tmp_path / "after", {}, {"task_digest": "other"}, {"commit": "later"}, {})
    report = Report(before, after)
    (comparison,) = report.json["comparisons"]
    assert (comparison["better"], comparison["same"]) == (1, 1)
    assert report.json["notes"][0].endswith("text, check or commit: 1, 2.")
    assert report.texts("#differing th")[3:] == ["0"]


def test_runs_are_grouped_and_can_be_filtered_by_their_columns(tmp_path):
    def result(n):
        return {"passed": n < 100, "columns": {"team": ["web", "data"][n % 2], "ticket": n}}

    report = Report(folder := stored(tmp_path, *map(result, range(103))))
    groups = [(group["column"], group["value"], group["passed"]) for group in report.json["groups"]]
    assert groups == [("team", "data", 50), ("team", "web", 50)]
    word = report.page.select_one("#groups a")["data-filter"]
    assert report.page.select_one(f"option[value={word}]").text == "data"
    assert len(report.page.select(f".run[data-fits~={word}][data-fits~=failed]")) == 1
    assert len(read_batches([folder], Redactor(bytes), ["ticket"]).summary.groups["ticket"]) == 103
    with pytest.raises(TriodeError, match="no run has the column size; there are: team, ticket"):
        Report(folder, group_by=["size"])


def test_text_from_tasks_stays_text_in_every_form(tmp_path):
    odd = "<img src=x> | `a` ![b](//example.com) \\|@c\n# d\x1b\uffff]]>"
    fields = {"id": odd, "variant": odd, "model": odd, "flags": [odd], "settings": {odd: odd}}
    failed = {"status": "failed", "passed": False, "error": odd, "columns": {odd: odd}}
    results = fields | {"columns": {odd: 1}}, fields | failed | {"repeat": 2}
    report = Report(stored(tmp_path, *results, **{odd: 3}))
    viewer = MarkdownIt().enable("table")
    markdown = BeautifulSoup(viewer.render(report.markdown), "html.parser")
    assert not report.page("img") and not markdown.select("img, a")
    assert all(text.parent.name == "code" for text in markdown(string=lambda text: "@c" in text))
    assert report.junit.get("failures") == "1"


def test_a_long_diff_is_shortened_and_says_so(tmp_path):
    (tmp_path / "x").mkdir()
    lines = "+line\n" * 30_000
    (tmp_path / "x/diff.patch").write_text(f"diff --git a/a b/a\n@@ -0,0 +1,30000 @@\n{lines}")
    title, summary, entries = read_batches([stored(tmp_path, {})], Redactor(bytes))
    html = "".join(page(title, summary, entries))
    assert f"{30_000 - html.count('<ins '):,} lines not shown" in html


def test_results_of_the_first_release_report_and_are_not_merged_in_silence(tmp_path):
    report = Report(SAMPLE)
    assert report.lines[0].startswith("default: passed 1 of 2")
    assert report.texts(".run .part h3")[:2] == ["Check", "Transcript"]
    old = [{"version": None, "model": name, "commit": name} for name in ("small", "large")]
    report = Report(stored(tmp_path, *old))
    assert [note.split(".")[0] for note in report.json["notes"]] == [
        "The runs of default used several models, so its score mixes them: small (1), large (1)",
        "The runs of default began at 2 commits",
    ]
    assert report.texts("#groups tr a") == ["large", "small"]


def test_repeats_are_in_order_however_they_ended(tmp_path):
    runs = ({"id": "a", "repeat": n, "passed": n == 1} for n in (3, 1, 2))
    report = Report(stored(tmp_path, *runs))
    assert report.json["differing"][0]["passed"] == {"default": [True, False, False]}
    assert "✓✗✗" in report.markdown


def test_a_pass_on_a_second_chance_costs_both_tries(tmp_path):
    spent = {"tokens": 100, "cost": 1, "seconds": 2}
    retries = [spent | {"reason": "", "was_scored": scored} for scored in (True, False)]
    report = Report(stored(tmp_path, spent | {"steps": 1, "retries": retries}))
    assert "per solved 200, time per solved 4.0 s, cost per solved $2.0000" in report.lines[0]
