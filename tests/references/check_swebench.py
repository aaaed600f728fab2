"""triode and the `swebench` package agree. `scripts/test-benchmarks` runs this."""

import json
import random

from swebench.harness.grading import get_eval_report
from swebench.harness.utils import get_predictions_from_file, make_test_spec

from tests.support.batch import Batch
from tests.support.benchmarks import FIXED, swebench_instance
from tests.support.model.calls import run
from triode.pipeline.batch import swebench

NAMES = ["t.py::a", "t.py::b", "t.py::c[x-1]", "t.py::c[x-2]"]
STATUSES = ["PASSED"] * 6 + ["FAILED", "ERROR", "SKIPPED", "XFAIL", "absent"]


def test_any_log_of_pytests_gets_the_same_verdict(tmp_path):
    row = swebench_instance(tmp_path / "root") | {"image": "unused"}
    row |= {"FAIL_TO_PASS": ["t.py::a", "t.py::c[x"], "PASS_TO_PASS": ["t.py::b"]}
    cells = {name.lower(): cell for name, cell in row.items()}
    rules, spec = swebench.task_cells(cells, False, set())["grading_rules"], make_test_spec(row)
    prediction = {"instance_id": row["instance_id"], "model_patch": ""}
    chance, verdicts = random.Random(1), set()
    for _ in range(2000):
        lines = [f"{chance.choice(STATUSES)} {name} - why" for name in NAMES]
        ending = [">>>>> End Test Output", f">>>>> Test Exit Code: {chance.randint(0, 1)}"]
        log = "\n".join([">>>>> Start Test Output", *lines, "SKIPPED [1] t.py:3: why", *ending])
        (file := tmp_path / "log").write_text(log)
        (report,) = get_eval_report(spec, prediction, file, True).values()
        assert swebench.grade(rules, log).passed == report["resolved"], log
        verdicts.add(report["resolved"])
    assert verdicts == {True, False}


def test_the_package_grades_other_logs_and_reads_the_predictions(harness, model):
    batch, row = Batch(harness), swebench_instance(harness.folder / "root")
    row |= {"image": "./root", "log_parser": "parse_log_pytest_v2"}
    batch.write(row, row | {"instance_id": "idle", "problem_statement": "Idle."})
    fix = run(f"echo '{FIXED.strip()}' > calc.sh")
    model.always(lambda r: "Done." if r.outputs or "Idle" in r.texts("user")[-1] else fix)
    batch.run()
    results = batch.results()
    assert [results[id]["passed"] for id in (row["instance_id"], "idle")] == [True, False]
    harness.run("report", batch.out, "--predictions", file := harness.folder / "predictions.jsonl")
    patches = {
        p["instance_id"]: p["model_patch"] for p in get_predictions_from_file(str(file), "", "")
    }
    assert f"+{FIXED}" in patches[row["instance_id"]], json.dumps(patches)
