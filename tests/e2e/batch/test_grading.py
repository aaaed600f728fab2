"""What the model may see, and what its diff is graded on."""

import shlex
import shutil
import venv

from tests.support.trees import write, write_tree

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
