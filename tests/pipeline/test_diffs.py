"""Joining diffs, and marking the words that changed."""

import random
import subprocess
from itertools import pairwise

import pytest

from triode.pipeline.diffs import changed_words, net_change, partners, text_before


@pytest.fixture
def git(tmp_path):
    def run(*arguments, stdin=None):
        done = subprocess.run(
            ["git", *arguments], cwd=tmp_path, input=stdin, capture_output=True, check=True
        )
        return done.stdout.decode()

    run("init", "-q")
    return run


def diffs_through(git, folder, *states):
    """Git's diff from each state of the files to the next."""
    trees = []
    for files in states:
        for path in folder.glob("*.txt"):
            path.unlink()
        for name, text in files.items():
            (folder / f"{name}.txt").write_text(text)
        git("add", "-A")
        trees.append(git("write-tree").strip())
    return [git("diff-tree", "-pM", *pair) for pair in pairwise(trees)]


def test_the_net_change_applies_to_the_first_state_and_gives_the_last(git, tmp_path):
    chance = random.Random(1)
    lines, states = [f"line {n % 40}\n" for n in range(120)], []
    for turn in range(12):
        states.append({"a": "".join(lines).removesuffix("\n" * (turn % 5 == 3))})
        for _ in range(3):
            at = chance.choice([0, len(lines), chance.randrange(len(lines))])
            lines[at : at + chance.randrange(4)] = [f"new {turn}\n"] * chance.randrange(3)
    diffs = diffs_through(git, tmp_path, *states)
    for first, last in [(0, 11), (0, 3), (3, 8), (5, 7), (3, 6)]:
        [file] = net_change(diffs[first:last])
        (tmp_path / "a.txt").write_text(states[first]["a"])
        git("apply", "--unidiff-zero", stdin=f"--- a/a.txt\n+++ b/a.txt\n{file.hunks}".encode())
        assert (tmp_path / "a.txt").read_text() == states[last]["a"]
        assert text_before(file.hunks, states[last]["a"]) == states[first]["a"]
        assert text_before(file.hunks, "other\n" * 120) is None


def test_what_was_taken_back_is_no_change_and_moves_are_followed(git, tmp_path):
    long = "".join(f"{n}\n" for n in range(20))
    states = [
        {"back": "a\n", "old": long},
        {"back": "b\n", "brief": "x\n", "middle": long, "new": "one\n"},
        {"back": "a\n", "last": f"{long}20\n", "new": "two\n"},
    ]
    moved, new = net_change(diffs_through(git, tmp_path, *states))
    assert (moved.old_path, moved.path) == ("old.txt", "last.txt")
    assert moved.hunks == "@@ -18,3 +18,4 @@\n 17\n 18\n 19\n+20\n"
    assert (new.kind, new.hunks) == ("add", "@@ -0,0 +1,1 @@\n+two\n")


def test_an_edit_between_turns_is_not_counted_as_theirs(git, tmp_path):
    states = ({"a": text} for text in ("1\n", "2\n", "mine\n2\n", "mine\n3\n"))
    first, _, second = diffs_through(git, tmp_path, *states)
    files = net_change([first, second])
    assert [file.hunks.partition("\n")[2] for file in files] == ["-1\n+2\n", " mine\n-2\n+3\n"]


def test_only_lines_that_are_alike_get_marks():
    lines = [" a", "-total = sum(prices)", "-import os", "+# Why", "+total = sum(net prices)"]
    assert partners(lines) == {1: 4, 4: 1}
    longer = "if size < unit and not rounds_to(base, base * size / unit, format):"
    assert partners(["-if size < unit:", f"+{longer}"]) == {0: 1, 1: 0}
    assert partners([f"-{longer}", "+if size < unit:"]) == {0: 1, 1: 0}
    assert not partners(["-)", "+print(total, end=separator)"])
    assert changed_words("f(a, old name)", "f(b, new one)") == (
        [(2, 3), (5, 13)],
        [(2, 3), (5, 12)],
    )
