"""The project's own GitHub workflow, which can be checked here but not run."""

import re
import subprocess

import yaml

from tests.support.requirements import need

WORKFLOW = ".github/workflows/tests.yml"


def test_actionlint_accepts_it(request):
    need("actionlint", "shellcheck")
    root = request.config.rootpath
    linted = subprocess.run(["actionlint", WORKFLOW], cwd=root, capture_output=True, text=True)
    assert (linted.returncode, linted.stdout + linted.stderr) == (0, "")


def test_each_system_must_pass_the_promises_and_names_only_files_that_exist(request):
    root = request.config.rootpath
    jobs = yaml.safe_load((root / WORKFLOW).read_text())["jobs"]
    assert [*jobs] == ["ubuntu", "macos", "windows"]
    for job in jobs.values():
        scripts = [step for step in job["steps"] if "run" in step]
        [promises] = [step for step in scripts if "test_promises.py" in step["run"]]
        assert promises["env"]["TRIODE_TEST_NO_SKIPS"]
        for step in scripts:
            for name in re.findall(r"\b(?:tests|scripts)/[\w/.-]+", step["run"]):
                assert (root / name).exists(), name
