"""Runs take over one another's copies, and find no trace of that."""

from tests.support.trees import write_tree

LOOK = "cat a/x b/x; git status --short --ignored; git stash list; git log --format=%s"


def test_a_run_finds_nothing_of_the_run_before(batch, harness):
    write_tree(harness.work, {"a/x": "one\n", "b/x": "two\n", ".gitignore": "built\n"})
    harness.git("add", ".")
    harness.git("commit", "-qm", "Folders")
    write_tree(batch.file.parent, {"hidden/want": "secret"})
    spoil = "mv a c; mv b a; mv c b; touch built; ls -i .gitignore"
    check = "git -c user.name=A -c user.email=a@b commit -qam Later; test -f want"
    batch.write(
        {"id": "before", "prompt": LOOK},
        {"id": "spoil", "prompt": spoil, "hidden": "hidden", "check": check},
        {"id": "after", "prompt": LOOK},
        {"id": "same", "prompt": "ls -i .gitignore"},
    )

    batch.run("--jobs", "1")

    results = batch.results()
    assert results["spoil"]["passed"] and results["spoil"]["changed"]
    assert "one\ntwo\nFolders" in results["after"]["answer"]
    assert results["after"]["answer"] == results["before"]["answer"]
    assert results["same"]["answer"] == results["spoil"]["answer"]
    assert not results["after"]["changed"]
