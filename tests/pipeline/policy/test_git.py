"""Which git commands are known in advance to change their repository."""

import pytest

from triode.pipeline.policy.git import git_writes, is_local_git


def found(script):
    return [f"{write.folder} {write.subcommand}" for write in git_writes(script)]


@pytest.mark.parametrize(
    "arguments",
    [
        *("add -A", "commit -m 'a -l'", "switch -c a", "stash", "stash pop", "tag v1", "init -b a"),
        *("branch a", "branch -D a", "branch -u origin/a", "branch --set-upstream-to=origin/a"),
        *("tag -a v1 -m one", "config user.name A", "remote add a b", "apply --index a.patch"),
        *("worktree add a", "submodule --quiet update --init", "push -u origin a"),
    ],
)
def test_a_write_is_found(arguments):
    assert found(f"git {arguments}") == [f". {arguments.split()[0]}"]


@pytest.mark.parametrize(
    "arguments",
    [
        *("status", "log --grep commit", "stash list", "branch", "branch -vv", "tag", "remote -v"),
        *("branch --contains a", "branch --list 'a*'", "tag -l 'v*'", "config user.name"),
        *("config --global user.name A", "config --get-regexp a.b c", "apply a.patch", "init a"),
        *("worktree list", "submodule status", "commit --help", "--git-dir=a commit"),
    ],
)
def test_a_read_or_a_write_elsewhere_is_not(arguments):
    assert not found(f"git {arguments}")


def test_folders_are_followed_as_far_as_the_text_tells():
    assert found("git -C a add . && git add .") == ["a add", ". add"]
    script = 'cd a; git -C b -c x=y commit -m "$(cat <<E\ngit rm\nE\n)"; cd "$X"; git tag v'
    assert found(script) == ["a/b commit"]
    assert not found("echo git commit")


@pytest.mark.parametrize(
    ("arguments", "commits"),
    [
        *(("switch a", "HEAD..a"), ("checkout -b new a", "HEAD..a"), ("switch -", "HEAD..@{-1}")),
        *(("merge --no-ff -m text a", "HEAD...a"), ("reset --hard a", "HEAD..a")),
        *(("switch -c new", None), ("checkout -- a", None), ("reset a", None), ("add a", None)),
    ],
)
def test_what_is_checked_out(arguments, commits):
    assert next(git_writes(f"git {arguments}")).checked_out == commits


def test_only_git_without_the_network_is_local():
    assert is_local_git('cd a && git add . && git commit -m "$(cat message)"')
    assert not any(map(is_local_git, ["git commit && git -C a push", "make && git commit"]))
