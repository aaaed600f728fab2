"""A migration over many repositories, from its task file to pull requests."""

import pytest

from tests.support.fleet import Fleet
from tests.support.model.calls import run

MIGRATE = "sed -i s/old/new/ app.txt"


@pytest.fixture
def fleet(harness):
    return Fleet(harness)


def state_of(fleet, checkout):
    index = (checkout / ".git/index").read_bytes()
    return index, (checkout / "app.txt").read_text(), (checkout / ".git/HEAD").read_text()


# The thread that is resumed ran on a checkout here, and on a URL there.
@pytest.mark.parametrize(("where", "resumed"), [("here", "s2"), ("on Dask", "s9")])
def test_a_migration_over_ten_repositories_ends_in_pull_requests(
    batch, harness, fleet, where, resumed, request
):
    flags = ["--scheduler", request.getfixturevalue("cluster")[0]] if where == "on Dask" else []
    texts = ["new\n", "odd\n", *["old\n"] * 8]
    checkouts = [fleet.add(f"service{n}", text) for n, text in enumerate(texts)]
    remotes = [*map(fleet.remote, checkouts)]
    repos = [*map(str, checkouts[:8]), *(remote.as_uri() for remote in remotes[8:])]
    rows = [f"s{n},{repo},team{n % 2}" for n, repo in enumerate(repos)]
    batch.file.write_text("\n".join(["id,repo,owner", *rows]))
    ran = batch.run("--template", f"{MIGRATE} # {{owner}}", "--check", "grep new app.txt", *flags)
    assert "changed 8, nothing to do 1" in ran.stdout
    results = batch.results()
    assert [results[f"s{n}"]["repo"] for n in range(10)] == repos

    busy = checkouts[2]
    fleet.commit(busy, "later.txt", "committed since\n")
    (busy / "app.txt").write_text("staged\n")
    fleet.git(busy, "add", ".")
    (busy / "app.txt").write_text("unsaved\n")
    before = state_of(fleet, busy)
    apply = ["apply", batch.out, "--branch", "migrate", "--message", "Migrate {repo} for {owner}"]
    said = harness.run(*apply).stdout
    assert said.endswith("1 had nothing to do: s0\n1 did not pass: s1\n8 committed.\n")
    assert state_of(fleet, busy) == before
    assert fleet.git(busy, "log", "--format=%s", "migrate").split("\n") == [
        "Migrate service2 for team0",
        "Write app.txt",
    ]
    assert all(fleet.branches(remote) == ["main"] for remote in remotes)
    assert not fleet.pull_requests()

    assert "2 already" in harness.run(*apply, "--only", "s2,s[9]").stdout
    assert harness.run(*apply[:-2], "--pr").stdout.count(": opened https://example.com/pull/") == 8
    assert [fleet.branches(remote) for remote in remotes[:2]] == [["main"]] * 2
    assert [fleet.git(remote, "show", "migrate:app.txt") for remote in remotes[2:]] == ["new"] * 8
    opened = next(each for each in fleet.pull_requests() if each["cwd"] == str(busy))
    assert opened["argv"][:6] == ["pr", "create", "--head", "migrate", "--base", "main"]
    assert "Migrate service2 for team0" in opened["argv"]
    assert "Check: passed" in opened["body"]

    harness.model.script(run("cat app.txt; ls; git status --short"), "Seen.")
    thread = results[resumed]["thread_id"]
    assert "with its diff" in harness.exec("resume", thread, "Look.").stderr
    assert harness.model.requests[-1].outputs[-1].endswith("new\napp.txt\n M app.txt\n")
    assert state_of(fleet, busy) == before


def test_a_commit_lacks_what_setup_changed_in_the_same_file(batch, harness, fleet):
    checkout = fleet.add("service")
    task = {"repo": str(checkout), "setup": "echo local >> app.txt", "check": "true"}
    batch.write(
        task | {"id": "beside", "prompt": f"{MIGRATE}; echo b > b.txt"},
        task | {"id": "deleted", "prompt": "rm app.txt"},
        task | {"id": "within", "prompt": "sed -i s/local/other/ app.txt"},
    )
    batch.run()
    applied = harness.run("apply", batch.out, "--branch", "{id}", code=1)
    assert "its setup may have written those lines" in applied.stdout + applied.stderr
    assert fleet.branches(checkout) == ["beside", "deleted", "main"]
    assert fleet.git(checkout, "show", "beside:app.txt", "beside:b.txt") == "new\nb"
    assert not fleet.git(checkout, "ls-tree", "deleted")
