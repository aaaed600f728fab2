"""Changes that Windows makes hard to see, and what commands print there."""

import os

from tests.support.batch import Batch
from tests.support.model.calls import run
from tests.support.trees import write_tree
from tests.windows.test_turns import commit, files
from triode.actors.config.load import load_settings
from triode.actors.undo.checkpoints.scan import SwapWatch
from triode.actors.undo.workspace import Workspace

# As `Copy-Item` and archivers do, it leaves a time from the past.
BACKDATE = b"""
import os
with open("a.txt", "r+b") as file:
    file.write(b"two")
os.utime("a.txt", (10**9, 10**9))
"""


def command(script):
    return run(script, yield_time_ms=60_000)


def test_checkpoints_need_no_links_to_the_repository(harness, model):
    commit(harness, {"a.txt": b"one\r\n", "backdate.py": BACKDATE})
    model.script(command("exit"), "Done.", command("python backdate.py; 2 > own.txt"), "Done.")
    harness.run("exec", "--yolo", "Look")
    write_tree(harness.work, {".git/info/exclude": b"own.txt\n", "own.txt": b"1"})
    done = harness.run("exec", "--yolo", "Write")
    assert "Undo cannot bring back own.txt" in done.stderr
    [volume] = harness.home.glob("undo/v1/*/0*")
    assert not any(path.is_symlink() for path in volume.rglob("*"))
    harness.run("undo", "--all", code=1)  # For own.txt.
    assert files(harness)["a.txt"] == b"one\r\n"


def test_a_folder_that_was_swapped_and_put_back_is_suspect(harness):
    write_tree(harness.work, {"src/a.txt": b"", "other/b/c.txt": b""})
    for folder in ("", "src", "other", "other/b"):
        os.utime(harness.work / folder, (10**9, 10**9))
    workspace = Workspace.of(load_settings(harness.caller()))
    watch = SwapWatch(workspace, [b"src/a.txt", b"other/b/c.txt"], since=2**62)
    assert watch.suspects() == []
    (harness.work / "other/b").rename(harness.work / "other/aside").rename(harness.work / "other/b")
    assert watch.suspects() == [b"other/b/c.txt"]


def test_a_run_gets_nothing_from_the_run_before(harness):
    batch = Batch(harness)
    commit(harness, {"backdate.py": BACKDATE})
    batch.write(
        {"id": "first", "prompt": "python backdate.py"},
        {"id": "second", "prompt": "cat a.txt", "check": "git grep -q one -- a.txt"},
    )
    batch.run("--yolo", "--jobs", "1")
    assert "+two" in (batch.out / "first/diff.patch").read_text()
    assert (batch.out / "second/diff.patch").read_text() == ""
    assert batch.results()["second"]["passed"]


def test_python_prints_any_letter(harness, model):
    commit(harness, {"say.py": "print('né 日本 ✓')".encode()})
    model.script(command("python say.py"), "Done.")
    harness.run("exec", "--yolo", "Say it")
    assert model.requests[1].outputs[-1].strip() == "né 日本 ✓"
