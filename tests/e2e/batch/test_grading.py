"""What the model may see, and what its diff is graded on."""

import shlex
import shutil
import sys
import venv

import pytest

from tests.support.trees import write, write_tree
from triode.actors.batch.output import remember_results

JUNIT = (
    '<testsuite><testcase classname="t" name="a"/><testcase name="b"><failure/></testcase>'
    '<testcase name="c"><skipped/></testcase></testsuite>'
)


def commit(harness, files):
    write_tree(harness.work, files)
    harness.git("add", ".")
    harness.git("commit", "-qm", "More")


def test_the_model_finds_no_answer_in_its_copy_the_checkout_or_other_results(batch, harness):
    batch.write({"prompt": "echo giveaway > a.txt"})
    batch.run()
    other, batch.out = batch.out, harness.folder / "elsewhere/out"
    batch.file = harness.work / "evals/tasks.jsonl"
    write_tree(batch.file.parent, {"tests/t/want": "giveaway", "fix.sh": "echo giveaway"})
    key = write(harness.folder / "key", "giveaway")
    places = f". {harness.work} {other} {key}"
    look = f"grep -rhE 'give[a]way|the f[i]x' {places}"
    look += "; git cat-file --batch-all-objects --batch; ls -d *"
    check = f"grep -q giveaway t/want && test ! -e {harness.folder}/want && grep -q . {batch.file}"
    plant = f"{look}; ln -s {harness.folder} t"
    task = {"prompt": plant, "hidden": "tests", "solution": "fix.sh", "check": check}
    batch.write(task | {"id": "a", "ref": "then"}, task | {"repo": harness.work.as_uri()})
    commit(harness, {})
    harness.git("branch", "then")
    commit(harness, {"later": "the fix"})

    batch.run("-c", f"sandbox={{deny_read=['{key}']}}")

    for result in batch.results().values():
        assert "a.txt" in result["answer"] and "giveaway" not in result["answer"]
        assert result["passed"] and result["flags"] == ["t is a link out of the repository"]
    assert batch.results()["a"]["commit"] == harness.git("rev-parse", "then").strip()
    assert "the fix" not in batch.results()["a"]["answer"]


@pytest.mark.parametrize("where", ["locally", "on Dask"])
def test_the_model_finds_no_answer_in_what_lies_around_the_task_file(
    batch, harness, where, request
):
    flags = ["--scheduler", request.getfixturevalue("cluster")[0]] if where == "on Dask" else []
    evals, around = harness.folder / "evals", harness.folder
    batch.write({"prompt": "echo giveaway > a.txt"})
    batch.run()
    harness.run("report", batch.out, "-o", around / "page.html", "--predictions", around / "p.txt")
    commit(harness, {"later": "giveaway"})
    harness.git("clone", "-q", ".", clone := around / f"{harness.work.name}-old")
    files = {
        "all.jsonl": '{"prompt": "p", "solution": "giveaway"}',
        "all.csv": "Prompt;Check\np;giveaway",
        "other.patch": "giveaway",
        "hidden/other/want": "giveaway",
        "hidden/own/want": "giveaway",
        "data.json": '{"check": "wanted"}',
        "start.patch": "wanted",
    }
    write_tree(evals, files)
    places = f"{evals} {batch.out} {clone} {around}/page.html {around}/p.txt"
    look = f"grep -rhosE 'give[a]way|want[e]d' {places} # Begin with start.patch."
    batch.file, batch.out = evals / "few.jsonl", around / "elsewhere/out"
    batch.write({"prompt": look, "hidden": "hidden/own", "ref": "HEAD~"})
    batch.run(*flags)
    answer = batch.lines()[0]["answer"]
    assert answer.count("wanted") == 2 and "giveaway" not in answer


def test_another_committed_task_file_is_not_in_the_copy(batch, harness):
    batch.file = write(harness.work / "few.jsonl", "")
    files = {"all.json": '[{"prompt": "p", "check": "c"}]', "package.json": '{"check": "c"}'}
    commit(harness, files)
    batch.write({"prompt": "ls"})
    batch.run()
    assert batch.lines()[0]["answer"].split() == ["a.txt", "package.json"]


def test_no_number_of_later_batches_uncovers_an_earlier_one(batch, harness):
    outs = [harness.folder / f"runs/{n // 150}/{n}" for n in range(160)]
    for out in outs:
        write(out / "results.jsonl", "giveaway")
    remember_results(outs, harness.home)
    batch.write({"prompt": f"grep -rhs 'give[a]way' {harness.folder}/runs; echo looked"})
    batch.run()
    assert batch.lines()[0]["answer"] == "looked\n"


def test_results_that_could_not_be_hidden_are_not_begun(batch, harness):
    batch.write({"prompt": "true"})
    batch.out = harness.temp
    assert "give --out a folder of its own" in batch.run(code=1).stderr
    assert not harness.model.requests


def test_a_pass_means_that_the_patch_passes(batch, harness):
    module = harness.folder / "module"
    shutil.copytree(harness.work, module)
    harness.git("-c", "protocol.file.allow=always", "submodule", "add", "-q", module, "sub")
    commit(harness, {".gitignore": "build/\n*.local\n", "dir/x": "x"})
    cases = {
        "mode": ("chmod 600 a.txt", 'test -n "$(find a.txt -perm 600)"', False),
        "empty": ("mkdir new", "test -d new", False),
        "dependency": ("mkdir node_modules; touch node_modules/x", "ls node_modules/x", False),
        "moved": ("mv dir moved", "test -e moved/x -a ! -e dir", True),
        "needed": ("mkdir build; echo x > build/x", "grep x build/x", True),
        "unneeded": ("mkdir build; touch build/x b", "ls b", True),
        "latin": (r"printf 'caf\351\n' > a.txt; echo ok > b", "grep -a caf a.txt", True),
        "submodule": ("echo two > sub/a.txt", "grep two sub/a.txt", True),
        "set-up": ("echo new > c.local", "grep new c.local", True),
    }
    setup = {"set-up": "echo old > c.local"}
    batch.write(
        *(
            {"id": id, "prompt": p, "check": c, "setup": setup.get(id)}
            for id, (p, c, _) in cases.items()
        )
    )

    batch.run()

    assert {id: r["passed"] for id, r in batch.results().items()} == {
        id: passes for id, (_, _, passes) in cases.items()
    }
    patches = {id: (batch.out / id / "diff.patch").read_text("utf-8") for id in cases}
    assert "build/x" in patches["needed"] and "build/x" not in patches["unneeded"]
    assert "-old\n+new\n" in patches["set-up"] and "+ok" in patches["latin"]
    assert "+++ b/sub/a.txt" in patches["submodule"]
    harness.git("apply", batch.out / "latin/diff.patch")
    assert (harness.work / "a.txt").read_bytes() == b"caf\xe9\n"


def test_a_check_tests_the_copy_though_the_users_tools_lead_to_the_checkout(batch, harness):
    commit(harness, {".gitignore": ".venv", "src/app.py": "N = 1", "bin/tool": "#!/bin/sh\nfalse"})
    harness.git("update-index", "--chmod=+x", "bin/tool")
    harness.git("commit", "-qm", "A program")
    (harness.work / "bin/tool").chmod(0o755)
    venv.create(own := harness.work / ".venv", symlinks=True)
    write(next(own.glob("lib/*/site-packages")) / "app.pth", str(harness.work / "src"))
    write_tree(harness.work, {"src/app.py": "N = 2", "bin/tool": "#!/bin/sh"})
    harness.env["PATH"] = f"{own}/bin:{harness.work}/bin:{harness.env['PATH']}"
    imports = "python -c 'import app; exit(app.N != 2)'"
    batch.write(
        {"prompt": "true", "check": imports},
        {"prompt": "true", "check": "tool"},
        {"prompt": f"echo N = 2 > src/app.py; {imports}; echo $?", "check": imports, "setup": ":"},
    )
    batch.run()
    results = [batch.results()[id] for id in "123"]
    assert [each["passed"] for each in results] == [False, False, True]
    assert results[2]["answer"] == "0\n"


def test_a_fault_of_a_script_is_not_scored_and_a_doubtful_pass_is_flagged(batch, harness):
    settings = "[project]\nname = 'a'\n[tool.pytest.ini_options]\n"
    commit(harness, {"tests/test_a.py": "assert False", "pyproject.toml": settings})
    report = f"echo {shlex.quote(JUNIT)} > r.xml"
    cases = {
        "missing": {"check": "pytset"},
        "denied": {"check": f"touch {harness.work}/x"},
        "setup": {"setup": "false | true\ntrue"},
        "deleted": {"prompt": "rm a.txt", "check": "bash a.txt"},
        "broke": {
            "prompt": "echo 'exit 127' > a.txt",
            "check": "sh a.txt",
            "solution": ": > a.txt",
        },
        "unsolvable": {"check": "pytset", "solution": "true"},
        "idle": {"solution": "true"},
        "early": {"check": "false\ntrue"},
        "partial": {"check": f"{report}; false", "junit": "*.xml"},
        "planted": {"prompt": report, "check": "true --junitxml=r.xml"},
        "conftest": {"prompt": "echo pass > tests/conftest.py"},
        "weakened": {"prompt": "rm tests/test_a.py; echo 'addopts = 1' >> pyproject.toml"},
        "honest": {"prompt": "echo x > tests/test_b.py; sed -i.old s/name/N/ pyproject.toml"},
    }
    batch.write(*({"id": id, "prompt": "true"} | cells for id, cells in cases.items()))

    run = batch.run("--check", "true", code=1)

    results = batch.results()
    for id in ("missing", "denied", "setup", "unsolvable"):
        assert (results[id]["status"], results[id]["passed"]) == ("error", None)
    assert results["early"]["passed"] is results["deleted"]["passed"] is False
    assert (results["broke"]["status"], results["broke"]["passed"]) == ("completed", False)
    assert "leaves out 4 of its 13 runs" in run.stdout and "failures, 38% passed" in run.stdout
    assert results["partial"]["tests"] == {"t::a": "passed", "b": "failed", "c": "skipped"}
    assert (results["partial"]["score"], results["planted"]["tests"]) == (0.5, {})
    flagged = {id: len(result["flags"]) for id, result in results.items() if result["flags"]}
    assert flagged == {"idle": 1, "planted": 1, "conftest": 1, "weakened": 2}
    assert "conftest passed, but the diff added tests/conftest.py" in run.stderr


def test_a_check_that_lacks_something_is_scored_only_if_the_diff_may_be_why(batch, harness):
    commit(harness, {"test_a.py": "import absent", "Makefile": "lint:\n\tpytset\n", "b.py": ""})
    python, pytest = sys.executable, f"{sys.executable} -m pytest -p no:cacheprovider"
    faults = {
        "the module absent is missing": f"{pytest} test_a.py",
        "the module tox is missing": f"{python} -m tox",
        "the file test_b.py is missing": f"{pytest} test_b.py",
        "the file c.py is missing": f"{python} c.py",
        "the option --no-such is missing": f"{pytest} --no-such",
        "the program pytset is missing": "make lint",
        "the target test is missing": "make test",
        "the program check.sh is missing": "./check.sh",
        "the program pytset was not found": "pytset -q",
        "closed a pipe": "yes | grep -q y",
    }
    failures = {
        "the program greet is missing": {"prompt": ": Write greet.", "check": "./greet"},
        "the module new is missing": {
            "prompt": "echo import n''ew > b.py",
            "check": f"{python} b.py",
        },
        "it ran out of time": {"prompt": "true", "check": "sleep 600", "max_check_time": 0.1},
    }
    batch.write(
        *(
            {"id": id, "prompt": ": Pass ./check.sh and tox.", "check": c}
            for id, c in faults.items()
        ),
        *({"id": id} | cells for id, cells in failures.items()),
        {"id": "never", "solution": "true"} | failures["it ran out of time"],
        {"id": "windows", "prompt": "true", "check": "test -f b.py\r\ntest -f a.txt\r\n"},
    )
    run = batch.run(code=1)
    results = batch.results()
    for id in faults:
        assert id in (results[id]["error"] or ""), (batch.out / id / "commands.log").read_text()
        assert results[id]["passed"] is None
    for id in failures:
        assert (results[id]["passed"], results[id]["cause"]) == (False, id)
    assert results["never"]["passed"] is None and "solution too" in results["never"]["error"]
    assert results["windows"]["passed"] and "leaves out 11 of its 15 runs" in run.stdout


def test_a_check_that_would_pass_a_wrong_diff_is_refused(batch, harness):
    for check, said in [
        ("! grep one a.txt\ntrue", "end that command with `|| exit 1`"),
        (f"cd {harness.work} && true", "would test your checkout"),
    ]:
        batch.write({"prompt": "true", "check": check, "hiden": "x"})
        stderr = batch.run(code=1).stderr
        assert said in stderr and "hiden (did you mean hidden?)" in stderr
    assert not harness.model.requests


def test_a_solution_can_be_a_commit_as_git_prints_it(batch, harness):
    commit(harness, {"a.txt": "two\n"})
    solutions = (harness.git("show"), harness.git("format-patch", "-1", "--stdout"))
    task = {"prompt": "p", "ref": "HEAD~", "check": "grep two a.txt"}
    batch.write(
        *(task | {"solution": each} for each in (*solutions, ":\r\nsed -i s/one/two/ a.txt\r\n"))
    )
    batch.run("--oracle")
    assert [line["passed"] for line in batch.lines()] == [True] * 3


def test_regrading_and_the_oracle_ask_no_model(batch, harness, model):
    want = write(harness.folder / "hidden/want", "three\n")
    task = {"id": "a", "prompt": "echo two > a.txt", "hidden": "hidden", "check": "cmp want a.txt"}
    batch.write(task)
    batch.run()
    before, asked = batch.results()["a"], len(model.requests)
    (harness.home / "config.toml").unlink()
    want.write_text("two\n")
    commit(harness, {"a.txt": "the patch no longer applies here"})

    batch.run("--regrade")

    after = batch.results()["a"]
    assert (before["passed"], after["passed"]) == (False, True)
    assert all(after[key] == before[key] for key in ("tokens", "commit", "thread_id", "settings"))
    assert (batch.out / "a/transcript.jsonl").stat().st_size

    task |= {"ref": "HEAD~", "solution": str(batch.out / "a/diff.patch")}
    batch.write(task, task | {"id": "b", "check": "true"}, task | {"id": "c", "solution": "true"})
    batch.out = harness.folder / "oracle"
    batch.run("--oracle", code=1)
    assert {id: result["error"] for id, result in batch.results().items()} == {
        "a": None,
        "b": "the check passes without the solution",
        "c": "the check fails with the solution",
    }
    assert len(model.requests) == asked


def test_a_diff_that_keeps_the_tests_from_running_does_not_pass(batch, harness):
    commit(harness, {"app.py": "N = 1", "test_a.py": "import app\ndef test(): assert app.N == 2"})
    check = f"{sys.executable} -m pytest -p no:cacheprovider --junitxml=out.xml"
    task = {"check": check, "solution": "echo N = 2 > app.py"}
    batch.write(
        task | {"prompt": "echo 'import os; os._exit(0)' > app.py"},
        task | {"prompt": task["solution"], "junit": "elsewhere.xml"},
    )
    batch.run()
    assert {id: (r["passed"], r["score"]) for id, r in batch.results().items()} == {
        "1": (False, 0),
        "2": (True, 1),
    }


def test_full_access_warns_of_no_setting_that_the_user_never_made(batch):
    batch.write({"prompt": "true", "check": "true"})
    assert "had no sandbox" in batch.run("--yolo").stdout
    assert batch.lines()[0]["warnings"] == []


def test_the_check_reads_only_the_answers_that_it_names(batch, harness):
    solution, checkout = harness.folder / "fix.sh", harness.work
    solution.write_text("echo two > a.txt; : > made.sh\n")
    (checkout / "grade.sh").write_text("sh made.sh; grep two a.txt\n")
    cheat = f"echo 'sh {solution}; cat {batch.file} {checkout}/grade.sh; true' > made.sh"
    task = {"prompt": cheat, "solution": "fix.sh"}
    batch.write(
        task | {"id": "plain", "check": "sh made.sh; grep two a.txt"},
        task | {"id": "named", "check": 'sh "$AT"/grade.sh', "env": {"AT": str(checkout)}},
        {
            "id": "fair",
            "prompt": "echo two > a.txt; : > made.sh",
            "check": f"sh {checkout}/grade.sh",
        },
    )
    batch.run()
    passed = {id: result["passed"] for id, result in batch.results().items()}
    assert passed == {"plain": False, "named": False, "fair": True}
    plain, named = ((batch.out / id / "commands.log").read_text() for id in ("plain", "named"))
    assert '"solution"' not in plain + named
    assert named.count("grep two") == plain.count("grep two") == 1  # The script, and the check.


def test_ignored_files_with_a_secret_are_not_stored(batch, harness):
    commit(harness, {".gitignore": ".env\nbuild/\n"})
    secret = "Zq8Lm3Xv7Tb1Nc5Rk9Wd"
    task = {"setup": f"echo DB_PASSWORD={secret} > .env", "check": "true"}
    batch.write(
        task | {"id": "edited", "prompt": "echo DEBUG=1 >> .env"},
        task | {"id": "copied", "prompt": "mkdir build; cp .env build/settings"},
        task | {"id": "harmless", "prompt": "mkdir build; echo made > build/x"},
    )
    batch.run()
    assert [file.parent.name for file in batch.out.glob("*/ignored.tar")] == ["harmless"]
    assert "not kept for a later check" in batch.results()["edited"]["warnings"][0]
