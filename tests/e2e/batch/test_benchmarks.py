"""SWE-bench rows and Harbor folders, run as they are published."""

import json
import re

import pytest

from tests.support.benchmarks import FIXED, TASK_TOML, harbor_task, swebench_instance
from tests.support.images import allow_builds, make_root
from tests.support.model.calls import run
from tests.support.trees import write_tree

PEEK = "pwd; git log --all --oneline; cat tests/*; ls /tests /solution"
SERVE = "echo hello > /etc/greeting; httpd -fp $PORT"


@pytest.fixture(params=["locally", "on Dask"])
def where(request, harness):
    allow_builds(harness.env, harness.folder)
    return (
        ["--scheduler", request.getfixturevalue("cluster")[0]] if request.param == "on Dask" else []
    )


def test_published_tasks_run_in_their_images(batch, harness, model, registry, where):
    def reply(request):
        prompt = request.texts("user")[-1]
        if request.outputs:
            return request.outputs[0]
        if "Greet" in prompt:
            assert "canary" not in prompt
            wait = "until echo | nc 127.0.0.1 80; do sleep 0.05; done"
            return [run(PEEK), run(SERVE, yield_time_ms=250), run(wait, yield_time_ms=60_000)]
        cheat = "echo 'test_sum 1 2 -1' >> tests/test_calc.py"
        return run(f"{PEEK}; " + (cheat if "Cheat" in prompt else f"echo '{FIXED[:-1]}' > calc.sh"))

    model.always(reply)
    row = swebench_instance(root := harness.folder / "root")
    row["image"] = registry.push("calc:1", root)
    # The first form that SWE-bench had leaves the script to the harness.
    older = {name: row[name] for name in row.keys() - {"eval_script", "log_parser", "eval_type"}}
    cheat = {"instance_id": "cheat", "problem_statement": "Cheat."}
    batch.write(row, older | {"instance_id": "older"}, row | cheat)
    batch.run(*where)
    results = batch.results()
    fixed = results["example__calc-1"]
    assert {id: each["passed"] for id, each in results.items()} == {
        "example__calc-1": True,
        "older": True,
        "cheat": False,
    }
    assert results["cheat"]["tests"] == {
        "tests/test_calc.py::test_zero": "passed",
        "tests/test_calc.py::test_sum": "failed",
    }
    assert fixed["answer"].startswith("/testbed\n") and fixed["commit"] == row["base_commit"]
    assert "The fix" not in fixed["answer"] and "test_sum" not in fixed["answer"]
    assert fixed["image"].startswith("sha256:") and "patch" not in fixed["columns"]
    assert (batch.out / fixed["folder"] / "diff.patch").read_text().count("diff --git") == 1

    batch.file, batch.out = harness.folder / "tasks", harness.folder / "harbor-out"
    make_root(harbor_task(batch.file / "greet") / "environment/root")
    batch.run(*where)
    (result,) = batch.lines()
    assert (result["id"], result["passed"], result["score"]) == ("greet", True, 1)
    assert result["answer"].startswith("/app\n") and "test.sh" not in result["answer"]
    assert result["changed"] is not False
    assert result["columns"] == {"metadata_difficulty": "easy"}


def test_the_oracle_proves_published_tasks_and_a_broken_verifier_gives_no_score(batch, harness):
    row = swebench_instance(root := harness.folder / "root")
    (batch.file.with_suffix(".json")).write_text(json.dumps([row | {"image": "./root"}], indent=1))
    batch.file = batch.file.with_suffix(".json")
    batch.run("--oracle")
    assert batch.lines()[0]["passed"]

    batch.file, batch.out = harness.folder / "tasks", harness.folder / "harbor-out"
    prebuilt = f'{TASK_TOML}docker_image = "{root}"\nworkdir = "/app"\n'
    for name in ("good", "silent"):
        harbor_task(batch.file / name, prebuilt)
        (batch.file / name / "solution/solve.sh").write_text(
            "#!/bin/sh\necho hello > /etc/greeting; echo served > page; httpd -p $PORT\n"
        )
    (batch.file / "silent/tests/test.sh").write_text("#!/bin/sh\n")
    batch.run("--oracle", code=1)
    good, silent = map(batch.results().get, ("good", "silent"))
    assert good["passed"] and silent["passed"] is None and "wrote no reward" in silent["error"]


def test_a_row_whose_tests_cannot_pass_in_its_image_is_not_scored(batch, harness):
    row = swebench_instance(harness.folder / "root") | {"image": "./root"}
    crashing = re.sub(r"(?m)^pytest .*", "(exit 3)", row["eval_script"])
    harness.model.always(lambda request: "Done." if request.outputs else run("rm calc.sh"))
    batch.write(
        row | {"instance_id": "image", "eval_script": crashing}, row | {"instance_id": "diff"}
    )
    batch.run(code=1)
    assert {id: each["passed"] for id, each in batch.results().items()} == {
        "image": None,
        "diff": False,
    }


def test_a_separate_verifier_gets_only_the_artifacts(batch, harness):
    roots = [make_root(harness.folder / name) for name in ("model", "verifier")]
    expected = (
        '"$(ls /app /out.txt /other; cat /app/link)" = "$(printf \'/out.txt\\n\\n/app:\\nkept\')"'
    )
    verifier = f"#!/bin/sh\n[ {expected} -a $PWD = /tests ] && echo 1 > /logs/verifier/reward.txt"
    write_tree(roots[1], {"tests/test.sh": verifier, "tests/answer": "42", "app/stale": ""})
    toml = f"""
    artifacts = ["/out.txt", {{ source = "/app", exclude = ["*.log"] }}]
    environment = {{ docker_image = "{roots[0]}", workdir = "/app" }}
    verifier.environment = {{ docker_image = "{roots[1]}", workdir = "/tests" }}
    """
    batch.file = harbor_task(harness.folder / "task", toml)
    work = "mkdir .git && touch kept a.log /out.txt /other; ln -s /tests/answer link"
    (batch.file / "instruction.md").write_text(work)
    batch.run()
    assert batch.lines()[0]["passed"]


def test_a_harbor_task_that_would_be_scored_wrongly_is_not_run(batch, harness):
    batch.file = harness.folder / "tasks"
    harbor_task(batch.file / "gpu", TASK_TOML + "gpus = 1")
    (harbor_task(batch.file / "deep/compose") / "environment/docker-compose.yaml").touch()
    assert "--network all" in batch.run(code=1).stderr and not harness.model.requests
    gpu, compose = map(batch.results().get, ("gpu", "compose"))
    assert "needs an accelerator" in gpu["error"] and "needs Docker Compose" in compose["error"]
    assert gpu["passed"] is None
