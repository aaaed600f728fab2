"""What a task's copy holds, and what its `setup` leaves for the model and the check."""

import pytest

from tests.support.images import make_root
from tests.support.requirements import need
from tests.support.trees import write_tree

# Like a virtualenv, the program that it installs names the copy by its absolute path.
INSTALL = """
mkdir -p tools; printf '#!/bin/sh\\ncat %s/made\\n' "$PWD" > tools/show; chmod +x tools/show
export PATH=$PWD/tools:$PATH MADE="$GIVEN $$ $RANDOM$RANDOM"; unset GONE; trap : EXIT
"""


def test_exports_reach_every_phase_and_one_setup_serves_all_repeats(batch, harness):
    need("bwrap")
    harness.env["GONE"] = "here"
    write_tree(harness.work, {"sub/b.txt": ""})
    harness.git("add", ".")
    harness.git("commit", "-qm", "More")
    prompt = 'echo "$MADE$GONE" > made; show; ls'
    check = 'test "$(show)" = "$MADE$GONE"'
    task = {"prompt": prompt, "setup": INSTALL, "check": check, "env": {"GIVEN": 1}, "cwd": "sub"}
    batch.write(task)
    batch.run("--repeat", "3")
    (answer,) = {line["answer"] for line in batch.lines()}
    assert answer.startswith("1 ") and "here" not in answer and "b.txt" in answer
    assert [line["passed"] for line in batch.lines()] == [True] * 3


def test_without_mounts_a_setup_that_names_its_copy_runs_each_time(batch):
    prompt = "echo $RANDOM > made; show"
    batch.write(
        {"id": "named", "prompt": prompt, "setup": INSTALL, "check": "show"},
        {"id": "plain", "prompt": "cat made", "setup": "echo $$ $RANDOM > made"},
    )
    batch.run("--repeat", "2", "-c", "sandbox.backend=landlock")
    assert [line["passed"] for line in batch.lines() if line["id"] == "named"] == [True] * 2
    assert len({line["answer"] for line in batch.lines() if line["id"] == "plain"}) == 1


@pytest.mark.parametrize("backend", ["auto", "landlock"])
def test_each_run_has_its_own_services(batch, backend):
    need("busybox", "curl")
    serve = """
    echo $RANDOM$RANDOM > $TMPDIR/page; cp $TMPDIR/page $TMPDIR/own
    busybox httpd -p 127.0.0.1:48213 -h $TMPDIR
    """
    fetch = "curl -sS 127.0.0.1:48213/page | cmp - $TMPDIR/own && echo same"
    batch.write({"prompt": fetch, "setup": serve, "check": fetch})
    batch.run("--repeat", "2", "--network", "setup", "-c", f"sandbox.backend={backend}")
    assert [(line["answer"], line["passed"]) for line in batch.lines()] == [("same\n", True)] * 2


def test_an_image_has_the_repo_and_the_check_has_only_the_setup_and_the_diff(batch, harness):
    make_root(harness.folder / "root", {"etc/old": ""})
    write_tree(harness.folder, {"hidden/check.sh": "test -e /installed -a ! -e /etc/old -a -e b"})
    task = {"image": "./root", "hidden": "hidden", "setup": "touch /installed; rm /etc/old"}
    batch.write(
        task | {"prompt": "pwd; ls; touch b /other", "check": "sh check.sh; ! test -e /other"},
        {"prompt": "true", "image": "./root", "check": "sleep 600", "max_check_time": 0.1},
        {"prompt": "true", "setup": "sleep 600", "max_setup_time": 0.1},
    )
    batch.run(code=1)
    done, slow_check, slow_setup = map(batch.results().get, "123")
    assert done["passed"] and done["answer"] == "/workspace\na.txt\n"
    assert slow_check["passed"] is False and "out of time" in slow_setup["error"]


def test_results_from_before_and_after_a_tag_moved_share_no_score(batch, harness, registry):
    image = registry.push("moving:1", make_root(harness.folder / "old"))
    batch.write(*[{"prompt": "true", "image": image, "check": "true"}] * 2)
    batch.run("--only", "1")
    registry.push("moving:1", make_root(harness.folder / "new", {"new": ""}))
    assert "the earlier results ran in sha256:" in batch.run(code=1).stderr
    assert len(batch.lines()) == 1


@pytest.mark.parametrize("is_remote", [False, True])
def test_a_copy_has_its_submodules_and_the_tags_of_its_history(batch, harness, is_remote):
    write_tree(library := harness.folder / "library", {"lib.txt": "old\n"})
    for arguments in (["init", "-q"], ["add", "."], ["commit", "-qm", "Start"]):
        harness.git("-C", library, *arguments)
    harness.git("-c", "protocol.file.allow=always", "submodule", "add", "-q", "../library", "lib")
    harness.git("tag", "-am", "First", "v1")
    harness.git("commit", "-qm", "Add the library")
    harness.git("commit", "-qm", "The future", "--allow-empty")
    harness.git("tag", "v2")
    repo = harness.work.as_uri() if is_remote else str(harness.work)
    prompt = "git tag; git describe; git status -s; cat lib/lib.txt; echo new > lib/lib.txt"
    batch.write({"prompt": prompt, "repo": repo, "ref": "HEAD~", "check": "grep new lib/lib.txt"})
    batch.run()
    (result,) = batch.lines()
    tags, version, content = result["answer"].split()
    assert (tags, version[:5], content, result["passed"]) == ("v1", "v1-1-", "old", True)
