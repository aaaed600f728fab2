"""`triode apply` on stored results, in this process."""

import json

import pytest

from tests.support.fleet import Fleet
from triode.actors.config.load import find_project
from triode.pipeline.errors import TriodeError
from triode.ui.cli.batch_apply import Application, apply_batch

NOT_ASKED = dict.fromkeys(("message", "variant", "base"))
NOT_ASKED |= dict.fromkeys(("unchecked", "dry_run", "push", "pr", "draft"), False)


def edit(path, old="old", new="new"):
    header = f"diff --git a/{path} b/{path}\n--- a/{path}\n+++ b/{path}\n"
    return f"{header}@@ -1 +1 @@\n-{old}\n+{new}\n"


def add(path, text):
    header = f"diff --git a/{path} b/{path}\nnew file mode 100644\n--- /dev/null\n+++ b/{path}\n"
    return f"{header}@@ -0,0 +1 @@\n+{text}\n"


class Stored(Fleet):
    def __init__(self, harness, capsys):
        super().__init__(harness)
        self.out = harness.folder / "out"
        self.repo = self.add("repo")
        self._capsys = capsys

    def result(self, id, diff, **fields):
        line = {"format": 1, "id": id, "status": "completed", "passed": True, "task_digest": ""}
        line |= {
            "repo": str(self.repo),
            "commit": self.git(self.repo, "rev-parse", "HEAD"),
        } | fields
        line["folder"] = f"{id}/{line.get('repeat')}"
        (self.out / line["folder"]).mkdir(parents=True, exist_ok=True)
        (self.out / line["folder"] / "diff.patch").write_bytes(diff.encode())
        with (self.out / "results.jsonl").open("a") as file:
            print(json.dumps(line), file=file)

    async def apply(self, code=0, branch="fix", only=(), **asked):
        own = {"folder": self.out, "branch": branch, "only": only, "remote": "origin"}
        settings = find_project(self.harness.caller())
        found = await apply_batch(settings, Application(**own, **NOT_ASKED | asked))
        said = "".join(self._capsys.readouterr())
        assert found == code, said
        return said

    def subjects(self, branch="fix", repository=None):
        return self.git(repository or self.repo, "log", "--format=%s", branch).split("\n")[:-1]


@pytest.fixture
def stored(harness, capsys):
    return Stored(harness, capsys)


async def test_tasks_share_a_branch_and_a_later_command_does_only_what_is_left(stored):
    stored.result("a", edit("app.txt"))
    stored.result("b", edit("app.txt", new="other"))
    stored.result("c", add("c.txt", "unchecked"), passed=None)
    assert "2 would be committed" in await stored.apply(branch="{id}", dry_run=True)
    assert stored.branches(stored.repo) == ["main"]
    said = await stored.apply(code=1, pr=True)
    assert "b: error: its diff conflicts with an earlier one on fix" in said
    assert "1 had no check" in said
    said = await stored.apply(only=("a", "c"), unchecked=True, pr=True)
    assert "1 already committed, 1 committed" in said
    assert "has the pull request https://example.com/pull/1" in said
    assert stored.subjects(repository=stored.remote(stored.repo)) == ["c", "a"]
    stored.git(stored.remote(stored.repo), "branch", "-D", "fix")
    assert "has been deleted from origin" in await stored.apply(only=("a",), pr=True)
    assert len(stored.pull_requests()) == 1


async def test_the_exact_bytes_of_the_best_run_are_committed_whatever_git_is_set_to_do(stored):
    stored.commit(stored.repo, ".gitignore", "*.gen\n")
    for setting in ("apply.whitespace fix", "core.autocrlf input", "user.name U", "user.email u@x"):
        stored.git(stored.repo, "config", *setting.split())
    stored.result("a", add("a.gen", "failed"), passed=False, repeat=1)
    stored.result("a", add("a.gen", "flagged"), flags=["doubt"], repeat=2)
    stored.result("a", add("a.gen", "kept \r"), repeat=3)
    await stored.apply()
    assert stored.git(stored.repo, "cat-file", "-s", "fix:a.gen") == str(len("kept \r\n"))
    assert stored.git(stored.repo, "log", "-1", "--format=%an", "fix") == "U"


async def test_no_branch_is_moved_that_is_someone_elses_or_is_checked_out(stored):
    stored.result("a", edit("app.txt"))
    assert "has another branch main" in await stored.apply(code=1, branch="main")
    await stored.apply()
    stored.git(stored.repo, "switch", "-q", "fix")
    stored.result("b", add("b.txt", "b"), commit=stored.git(stored.repo, "rev-parse", "main"))
    assert "fix is checked out" in await stored.apply(code=1)
    assert stored.subjects() == ["a"]
    stored.git(stored.repo, "branch", "-f", "main", "fix")  # As after a merge.
    assert "has another branch main" in await stored.apply(code=1, branch="main")


async def test_a_push_sends_nothing_but_the_tasks_commits_to_their_own_branch(stored):
    remote = stored.remote(stored.repo)
    stored.git(remote, "branch", "release", "main")
    stored.result("a", edit("app.txt"))
    assert "release on origin has other commits" in await stored.apply(1, "release", push=True)
    stored.harness.env["SERVICE_TOKEN"] = secret = "k3Jx9Qw7Lm2Zp5Rt8Vb1"
    stored.result("leak", add("key.txt", secret))
    assert "looks like a secret" in await stored.apply(1, "leak", ("leak",), push=True)
    stored.commit(stored.repo, "private.txt", "not pushed\n")
    stored.result("b", edit("app.txt"))
    assert "commits that origin does not have" in await stored.apply(1, "b", ("b",), push=True)
    assert stored.git(remote, "rev-list", "--count", "--all") == "1"


async def test_a_pull_request_aims_at_the_runs_own_branch_and_can_be_tried_again(stored):
    stored.git(stored.repo, "switch", "-qc", "release")
    stored.commit(stored.repo, "version.txt", "1\n")
    stored.git(stored.repo, "push", "-q", "origin", "release")
    stored.result("a", edit("app.txt"), answer="```\nFixes #1, @everyone")
    (refusal := stored.programs / "refuse").touch()
    assert "Bad credentials" in await stored.apply(code=1, pr=True)
    refusal.unlink()
    assert "already pushed" in await stored.apply(pr=True, draft=True)
    (opened,) = stored.pull_requests()
    assert opened["argv"][4:] == [
        "--base",
        "release",
        "--title",
        "a",
        "--body-file",
        "-",
        "--draft",
    ]
    assert opened["body"].endswith("```\nFixes #1, @everyone\n````\n")


async def test_a_change_in_a_submodule_is_committed_and_pushed_there_too(stored):
    library = stored.remote(stored.add("library"))
    stored.git(
        stored.repo, "-c", "protocol.file.allow=always", "submodule", "add", library, "x/lib"
    )
    stored.commit(stored.repo, "notes.txt", "")
    stored.git(stored.repo, "push", "-q", "origin", "main")
    stored.result("a", edit("x/lib/app.txt") + add("b.txt", "b"))
    stored.result("b", add("x/lib/b.txt", "b") + add("b.txt", "conflict"))
    await stored.apply(code=1, push=True)
    assert stored.subjects(repository=library) == ["a"]
    assert stored.git(library, "show", "fix:app.txt") == "new"
    linked = stored.git(stored.remote(stored.repo), "rev-parse", "fix:x/lib")
    assert linked == stored.git(library, "rev-parse", "fix")
    assert stored.git(stored.repo, "status", "--short") == ""


async def test_a_result_of_the_first_release_goes_to_the_current_repository(stored, harness):
    stored.result("a", edit("app.txt"), repo=None)
    assert "has no commit" in await stored.apply(code=1)
    harness.work = stored.repo
    assert "1 committed" in await stored.apply()


async def test_a_mistake_in_the_flags_commits_nothing(stored):
    stored.result("a", edit("app.txt"))
    stored.result("b b", add("b.txt", "b"))
    for asked, problem in [
        ({"branch": "{id}"}, "'b b' cannot name a branch"),
        ({"message": "For {owner}"}, "needs the column owner"),
        ({"variant": "quick"}, "has no variant quick"),
        ({"only": ("z",)}, "there is no task 'z'"),
    ]:
        with pytest.raises(TriodeError, match=problem):
            await stored.apply(**asked)
    assert stored.branches(stored.repo) == ["main"]


async def test_a_tasks_own_solution_does_not_stand_in_for_a_failed_run(stored):
    stored.result("a", add("wrong", "x"), passed=False)
    stored.result("a", add("solution", "x"), variant="oracle", repeat=2)
    assert "nothing to commit" in await stored.apply()
    assert "1 committed" in await stored.apply(variant="oracle")
