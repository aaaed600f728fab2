"""Whole turns on Windows, through the installed command."""

import signal
import subprocess
import sys

import psutil

from tests.support.batch import Batch
from tests.support.harness import items_in
from tests.support.model.calls import edit, run
from tests.support.trees import contents, write_tree
from tests.support.waiting import PATIENCE, wait_until

BUGGY = b"def add(a, b):\r\n    return a - b\r\n"
CHECK = b"from calc import add\r\nassert add(2, 3) == 5, 'wrong sum'\r\nprint('right sum')\r\n"
# Its child has left the console and the process group, and its own parent has ended.
TREE = b"""
import os, subprocess, sys, time
if sys.argv[1:] == ["child"]:
    open("pid.new", "w").write(str(os.getpid()))
    os.rename("pid.new", "pid")
else:
    quiet = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
    command = [sys.executable, __file__, "child" if sys.argv[1:] else "parent"]
    subprocess.Popen(command, creationflags=subprocess.DETACHED_PROCESS, **quiet)
if sys.argv[1:] != ["parent"]:
    time.sleep(600)
"""
# Presses Ctrl-C in the console of another process.
PRESS = """
import ctypes, sys
kernel = ctypes.WinDLL("kernel32")
kernel.FreeConsole()
assert kernel.AttachConsole(int(sys.argv[1]))
kernel.SetConsoleCtrlHandler(None, True)
assert kernel.GenerateConsoleCtrlEvent(0, 0)
"""


def commit(harness, tree):
    write_tree(harness.work, tree)
    harness.git("add", ".")
    harness.git("commit", "-qm", "Start")


def files(harness):
    return contents(harness.work, skip=".git")


def start_tree(harness, model):
    """Returns triode's launcher, and the orphan that its command has started."""
    commit(harness, {"tree.py": TREE})
    model.script(run("python tree.py", yield_time_ms=300_000), "Done.")
    process = harness.start("exec", "--yolo", "Go", creationflags=subprocess.CREATE_NO_WINDOW)
    wait_until(lambda: (harness.work / "pid").exists() or process.poll() is not None)
    return process, psutil.Process(int((harness.work / "pid").read_text()))


def test_a_bug_is_fixed_and_then_undone(harness, model):
    commit(harness, {"calc.py": BUGGY, "check.py": CHECK, "old.txt": b"old\n"})
    before = files(harness)
    model.script(
        run("python -B check.py", yield_time_ms=60_000),
        edit("calc.py", "    return a - b", "    return a + b"),
        run("python -B check.py; rm old.txt; 'né' > new.txt", yield_time_ms=60_000),
        "Fixed.",
    )
    done = harness.run("exec", "--yolo", "--json", "Fix the sum")
    failed, passed = items_in(done.stdout, "command_execution")
    assert (failed["exit_code"], passed["exit_code"]) == (1, 0)
    assert "wrong sum" in model.requests[1].outputs[-1]
    assert model.requests[3].outputs[-1].strip() == "right sum"
    assert "shell: pwsh" in str(model.requests[0].body)
    fixed = {"calc.py": BUGGY.replace(b"-", b"+"), "check.py": CHECK, "new.txt": "né\r\n".encode()}
    assert files(harness) == fixed
    harness.run("undo", "--all")  # No journal sees a command there, so it would ask.
    assert files(harness) == before
    harness.run("redo")
    assert files(harness) == fixed


def test_ctrl_c_ends_the_whole_tree_and_the_thread_goes_on(harness, model):
    process, orphan = start_tree(harness, model)
    with process:
        subprocess.run([sys.executable, "-c", PRESS, str(process.pid)], check=True)
        process.communicate(timeout=PATIENCE)
    assert process.returncode == 128 + signal.SIGINT
    assert not orphan.is_running()
    assert harness.run("exec", "--yolo", "resume", "--last", "Again").stdout.strip() == "Done."
    assert "interrupted" in model.requests[-1].outputs[-1]


def test_killing_triode_ends_the_whole_tree(harness, model):
    process, orphan = start_tree(harness, model)
    with process:
        for each in psutil.Process(process.pid).children(recursive=True):
            if "exec" in each.cmdline():
                each.kill()
                break
    wait_until(lambda: not orphan.is_running())


def test_a_batch_works_in_copies(harness):
    batch = Batch(harness)
    check = "git grep -q two; 'The check went on.'"
    batch.write(
        {
            "id": "good",
            "setup": "$env:WORD = 'two'",
            "prompt": "$env:WORD >> a.txt",
            "check": check,
        },
        {"id": "bad", "prompt": "cat a.txt", "check": check},
    )
    batch.run("--yolo")
    assert {id: line["passed"] for id, line in batch.results().items()} == {
        "good": True,
        "bad": False,
    }
    assert (harness.work / "a.txt").read_text() == "one\n"
    assert "+two" in (batch.out / "good/diff.patch").read_text()


def test_a_worktree_is_merged(harness, model):
    commit(harness, {"src/calc.py": BUGGY})
    model.script(edit("src/calc.py", "    return a - b", "    return a + b"), "Fixed.")
    harness.exec("--worktree", "Fix")
    assert files(harness) == {"src\\calc.py": BUGGY}
    harness.run("worktree", "merge", "fix")
    assert files(harness) == {"src\\calc.py": BUGGY.replace(b"-", b"+")}
    harness.run("undo")
    assert files(harness) == {"src\\calc.py": BUGGY}
