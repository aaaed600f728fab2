"""What the grant to commit allows, in each kind of checkout, and what it still refuses."""

import pytest

from tests.support.requirements import need
from tests.support.sandbox import CONFINED
from triode.actors.sandbox.grants import granting
from triode.actors.sandbox.permissions import unwritable

pytestmark = pytest.mark.parametrize("backend", CONFINED)

DAY = """set -e
git switch -qc topic; echo two > tracked; git stash -q; git stash pop -q; git commit -qam two
git switch -qc other HEAD~; touch new; git add new; git commit -qm new; git rebase -q topic
git switch -q topic; git merge -q --no-ff -m merged other; git tag -am one v1; git branch -qd other
git remote add up "$TMPDIR/up"; git init -q --bare "$TMPDIR/up"; git push -qu up topic
git config branch.topic.remote
"""
REFUSED = """
git config core.fsmonitor x && echo setting
echo x > "$(git rev-parse --git-path hooks)/pre-commit" && echo hook
echo /x > "$(git rev-parse --git-dir)/commondir"
git rev-parse --verify -q v1 >/dev/null || echo moved
"""
ADD = "git -c protocol.file.allow=always submodule -q add"
CHECKOUTS = {
    "main": "true",
    "linked": "git worktree add -q ../linked",
    "submodule": f"git clone -q . ../out; {ADD} ../out lib/sub; git commit -qm sub",
}
FOLDERS = {"main": "work", "linked": "linked", "submodule": "work/lib/sub"}


@pytest.mark.parametrize(
    ("kind", "session_in"),
    [*((kind, FOLDERS[kind]) for kind in CHECKOUTS), ("submodule", "work")],
)
async def test_a_git_folder_among_the_roots_allows_a_days_work(machine, backend, kind, session_in):
    machine.make_repository()
    machine.shell(CHECKOUTS[kind])
    options = {
        "cwd": machine.root / session_in,
        "sandbox_workspace_write": {"writable_roots": [".git"]},
    }
    async with machine.session(backend, **options) as session:
        day = await session.run(DAY, cwd=machine.root / FOLDERS[kind])
        refused = await session.run(
            f"exec 2>/dev/null\n{REFUSED}", cwd=machine.root / FOLDERS[kind]
        )
    assert (day.status, day.output, refused.output) == (0, "up\n", "")


async def test_worktrees_and_submodules_can_be_added(machine, backend):
    machine.make_repository()
    machine.shell("git clone -q . ../out")
    script = f"""set -e; git worktree add -q a; git -C a commit -qm a --allow-empty
        git worktree add -q b; git worktree remove b; {ADD} "$PWD/../out" lib/sub
        git -C lib/sub commit -qm inner --allow-empty; git commit -qam sub
        git -C a -c protocol.file.allow=always submodule -q add "$PWD/../out" own"""
    async with machine.session(backend) as session:
        done = await session.run(script, granting(session.permissions, [".git"]))
    assert (done.status, done.output, done.notes) == (0, "", [])
    latest = machine.shell("for f in . a lib/sub; do git -C $f log -1 --format=%s; done")
    assert latest.split() == ["sub", "a", "inner"]
    assert (
        machine.shell(
            "git status --short; git -C lib/sub status --short; git -C a/own status --short"
        )
        == "?? a/\n"
    )


async def test_a_new_checkout_gets_no_settings_that_were_not_checked(machine, backend):
    machine.make_repository()
    machine.shell("mkdir -p own .git/refs/own .git/modules/lib; git config core.hooksPath hooks")
    targets = [
        "$PWD/own",
        "$PWD/.git/refs/own",
        "$PWD/.git/modules/a/refs/b",
        "../own/.git/modules/a",
    ]
    targets.append("$PWD/.git/worktrees/a")  # Its hooks would be those in the new checkout.
    pointers = (f'mkdir {n}; echo "gitdir: {each}" > {n}/.git' for n, each in enumerate(targets))
    moves = "ln -s ../../../own .git/modules/lib/a; python -c '{}'".format(
        'import os; os.rename(".git/refs/own", ".git/modules/lib/b")'
    )
    async with machine.session(backend) as session:
        granted = granting(session.permissions, [".git"])
        written = await session.run("; ".join([*pointers, moves, "touch HEAD"]), granted)
        worktree = await session.run("git worktree add -q linked", granted)
    assert not (machine.work / "HEAD").exists()
    assert len(written.notes) == len(targets) and not machine.shell("cat [0-9]/.git")
    assert not list((machine.work / ".git/modules/lib").iterdir())
    assert worktree.status and "require_escalated" in worktree.denial.message
    assert not worktree.denial.paths and not (machine.work / "linked").exists()


async def test_git_lfs_works_without_the_grant_and_stores_files_with_it(machine, backend):
    need("git-lfs")
    machine.shell("git init -q; git lfs install; git lfs track '*.bin'; echo a > a.bin")
    machine.shell("git add .; git commit -qm a; echo b > a.bin")
    async with machine.session(backend) as session:
        status = await session.run("git status --short")
        await session.run("git commit -qam b", granting(session.permissions, [".git"]))
    assert (status.status, status.output) == (0, " M a.bin\n")
    assert machine.shell("git cat-file --filters HEAD:a.bin") == "b\n"


TODO = ".git/rebase-merge/git-rebase-todo"
STOPS = "GIT_SEQUENCE_EDITOR='sed -i 1ibreak' git rebase -qi HEAD~"


async def test_a_command_leaves_no_program_in_an_unfinished_rebase(machine, backend):
    machine.make_repository()
    machine.shell("echo two > tracked; git commit -qam two; git tag start")
    plants = (
        f"echo 'exec touch planted' >> {TODO}; echo a/b > .git/rebase-merge/strategy",
        f"echo ' x touch planted' >> {TODO}; chmod 400 {TODO}; chmod 500 .git/rebase-merge",
        f"ln {TODO} second",
        f"cp {TODO} list; ln -sf ../../list {TODO}",
    )
    async with machine.session(backend) as session:
        commits = granting(session.permissions, [".git"])
        assert unwritable(commits, [machine.work / TODO])  # So a patch needs an approval.
        ran = await session.run("git rebase -q -x 'echo checked' HEAD~", commits)
        assert ran.output.endswith("\nchecked\n") and not ran.notes
        for plant in plants:
            result = await session.run(f"{STOPS}; {plant}", commits)
            await session.run("echo exec touch planted | tee -a second list")
            steps = (machine.work / TODO).read_text()
            assert "planted" not in steps and (result.notes or "second" in plant)
            machine.shell("git rebase --continue 2>&1; git checkout -q -B topic start")
        assert not (machine.work / "planted").exists()
        whole = "mkdir .git/a; mv .git/a .git/rebase-merge || ln -s a .git/rebase-merge"
        assert (await session.run(whole, commits)).status
        machine.shell(f"{STOPS} -x 'touch own' 2>&1")
        assert not (await session.run(f"sed -i '$a break' {TODO}", commits)).notes
    assert "exec touch own" in (machine.work / TODO).read_text()
