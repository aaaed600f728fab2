import errno
import os
import resource
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import trio
import trio.testing

from tests.support.trees import contents, mode_of, write_tree
from triode.actors.patching import commit_plan, install_apply_patch, plan_patch, touched_paths
from triode.actors.patching.files import MAX_FILE_BYTES
from triode.actors.patching.locks import PathLocks
from triode.pipeline.errors import TriodeError
from triode.pipeline.patch import parse_patch

SCENARIOS = os.environ.get("TRIODE_TEST_PATCH_SCENARIOS")
ORIGINAL = {"a": b"old\n", "b": b"old\n", "c": b"old\n"}


@pytest.fixture
def work(tmp_path):
    write_tree(tmp_path / "work", ORIGINAL)
    return tmp_path / "work"


@pytest.fixture
def command(tmp_path):
    install_apply_patch(tmp_path / "bin")
    return tmp_path / "bin/apply_patch"


def text_of(*operations):
    return "\n".join(["*** Begin Patch", *operations, "*** End Patch"])


def patch(*operations):
    return parse_patch(text_of(*operations))


def update(path, to=None):
    return f"*** Update File: {path}\n" + (f"*** Move to: {to}\n" if to else "") + "-old\n+new"


def apply(work, *operations):
    plan = plan_patch(patch(*operations), work)
    commit_plan(plan)
    return plan


@pytest.mark.skipif(not SCENARIOS, reason="TRIODE_TEST_PATCH_SCENARIOS is not set")
def test_the_public_scenarios_pass_with_nothing_left_half_done(tmp_path, command):
    scenarios = sorted(Path(SCENARIOS).glob("[0-9]*"))
    assert scenarios
    for scenario in scenarios:
        folder = tmp_path / scenario.name
        folder.mkdir()
        write_tree(folder, contents(scenario / "input"))
        subprocess.run([command], cwd=folder, input=(scenario / "patch.txt").read_bytes())
        expected = scenario / ("input" if scenario.name.startswith("015") else "expected")
        assert contents(folder) == contents(expected), scenario.name


def test_a_plan_describes_each_change_and_writes_nothing(work):
    operations = ["*** Add File: a\n+x", "*** Delete File: b", update("c", to="d/e") + "\n@@\n+z"]
    write_tree(work, {"c": b"  old\n"})
    before = contents(work)
    plan = plan_patch(patch(*operations), work)
    assert [(c.path, c.kind, c.diff, c.move_path) for c in plan.changes] == [
        (work / "a", "add", "x\n", None),
        (work / "b", "delete", "old\n", None),
        (work / "c", "update", "@@ -1,1 +1,2 @@\n-  old\n+new\n+z\n", work / "d/e"),
    ]
    assert plan.summary == (
        "A a (replaced an existing file)\nD b\nM d/e (matched ignoring indentation; moved from c)"
    )
    assert contents(work) == before


def test_operations_on_one_path_build_on_each_other(work):
    (work / "a").chmod(0o700)
    apply(work, "*** Delete File: a", "*** Add File: a\n+old\n+2", update("a", to="z"))
    assert contents(work) == {"z": b"new\n2\n", "b": b"old\n", "c": b"old\n"}
    assert mode_of(work / "z") == 0o700


@pytest.mark.parametrize("destination", ["a", "./a", "alias", "hard"])
def test_a_move_onto_itself_loses_nothing(work, destination):
    (work / "alias").symlink_to("a")
    os.link(work / "a", work / "hard")
    apply(work, update("a", to=destination))
    assert (work / destination).read_bytes() == b"new\n"


def test_modes_and_links_stay(work):
    (work / "a").chmod(0o600)
    (work / "b").chmod(0o755)
    (work / "alias").symlink_to("a")
    os.link(work / "c", work / "hard")
    apply(work, update("alias"), update("b", to="bin/run"), update("c"))
    assert contents(work) == {"alias": "a"} | dict.fromkeys(["a", "bin/run", "c", "hard"], b"new\n")
    assert (mode_of(work / "a"), mode_of(work / "bin/run")) == (0o600, 0o755)


def test_a_deleted_link_leaves_its_target_and_a_moved_one_still_leads_there(work):
    (work / "to_a").symlink_to("a")
    (work / "to_b").symlink_to("b")
    apply(work, "*** Delete File: to_a", update("to_b", to="d/link"))
    assert contents(work) == ORIGINAL | {"b": b"new\n", "d/link": "../b"}


def test_touched_paths_are_where_links_really_lead(work):
    outside = work.parent / "outside"
    (work / "link").symlink_to(outside)
    (work / "up").symlink_to("..")
    expected = {
        update("link"): {outside},
        "*** Add File: link": {outside},
        "*** Delete File: link": {work / "link"},
        "*** Delete File: up/outside": {outside},
        update("link", to="z"): {work / "link", outside, work / "z"},
        update("a", to="link"): {work / "a", outside},
    }
    assert {text: touched_paths(patch(text), work) for text in expected} == expected


@pytest.mark.parametrize(
    ("operation", "reason"),
    [
        ("*** Update File: c\n-missing", "c: chunk 1"),
        (update("missing"), "no such file"),
        (update("pipe"), "not a regular file"),
        ("*** Add File: pipe", "not a regular file"),
        (update("loop"), "cannot be followed"),
        (update("huge"), "over 67,108,864 bytes"),
        ("*** Delete File: .", "folder"),
        ("*** Add File: /", "not the path of a file"),
        ("*** Add File: /.", "folder"),
        ("*** Add File: c/below", "Not a directory"),
        ("*** Add File: new\n*** Add File: new/below", "folder"),
        ("*** Add File: " + "n" * 300, "too long"),
        ("*** Delete File: loop\n*** Add File: loop", "link that this patch removes"),
    ],
)
def test_one_bad_operation_stops_them_all(work, operation, reason):
    os.mkfifo(work / "pipe")
    (work / "loop").symlink_to("loop")
    with open(work / "huge", "wb") as file:
        file.truncate(MAX_FILE_BYTES + 1)
    names = set(os.listdir(work))
    with pytest.raises(TriodeError, match=reason):
        apply(work, update("a"), "*** Delete File: b", operation)
    assert set(os.listdir(work)) == names
    assert {name: (work / name).read_bytes() for name in ORIGINAL} == ORIGINAL


@pytest.mark.parametrize("failing", range(3))
def test_a_failed_write_rolls_back_the_others(work, monkeypatch, failing):
    (work / "b").chmod(0o700)
    calls, rename = iter(range(99)), os.rename

    def faulty(*arguments, **options):
        if next(calls) == failing:
            raise OSError(errno.EIO, "Input/output error")
        rename(*arguments, **options)

    monkeypatch.setattr(os, "rename", faulty)
    with pytest.raises(TriodeError, match="Input/output error"):
        apply(work, update("a"), "*** Delete File: b", "*** Add File: d/e/f", update("c"))
    assert contents(work) == ORIGINAL
    assert mode_of(work / "b") == 0o700 and not (work / "d").exists()


def test_running_out_of_room_truncates_nothing(work, command):
    text = text_of(update("a"), update("b") + "x" * 5000)
    done = subprocess.run(
        [command, text],
        cwd=work,
        capture_output=True,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000)),
    )
    assert (done.returncode, contents(work)) == (1, ORIGINAL)
    assert b"File too large" in done.stderr


@pytest.mark.parametrize("changed", ["b", "new"])
def test_a_file_that_changes_after_planning_is_not_overwritten(work, changed):
    plan = plan_patch(patch(update("a"), update("b"), "*** Add File: new"), work)
    write_tree(work, {changed: b"user\n"})
    with pytest.raises(TriodeError, match="changed in the meantime"):
        commit_plan(plan)
    assert contents(work) == ORIGINAL | {changed: b"user\n"}


@pytest.mark.parametrize("swapped", ["d", "d/f"])
def test_a_link_swapped_in_after_the_check_is_not_followed(work, swapped):
    outside = work.parent / "outside"
    write_tree(work.parent, {"work/d/f": b"old\n", "outside/d/f": b"old\n"})
    edits = patch(update("d/f"), "*** Add File: d/new/g")
    checked = touched_paths(edits, work)
    plan = plan_patch(edits, work, checked)
    shutil.move(work / swapped, work / "aside")
    (work / swapped).symlink_to(outside / swapped)
    with pytest.raises(TriodeError, match="somewhere else"):
        plan_patch(edits, work, checked)
    with pytest.raises(TriodeError):
        commit_plan(plan)
    assert contents(outside) == {"d/f": b"old\n"}


async def test_edits_to_one_file_take_turns_and_all_land(work):
    (work / "alias").symlink_to("a")
    locks = PathLocks()

    async def append(names, line):
        edits = patch(*(f"*** Update File: {name}\n+{line}" for name in names))
        async with locks.hold(touched_paths(edits, work)):
            plan = plan_patch(edits, work)
            await approved.wait()
            commit_plan(plan)

    approved = trio.Event()
    async with trio.open_nursery() as nursery:
        for line, names in enumerate([["a", "b"], ["b", "alias"], ["alias"]]):
            nursery.start_soon(append, names, line)
            await trio.testing.wait_all_tasks_blocked()
        approved.set()
    assert (work / "a").read_bytes() == b"old\n0\n1\n2\n"


def test_the_command_ignores_python_files_in_the_workspace(work, command):
    traps = ["msgspec.py", "triode/__init__.py", "sitecustomize.py", "re.py"]
    write_tree(work, dict.fromkeys(traps, b"raise SystemExit(9)"))
    env = {"PYTHONPATH": str(work), "LC_ALL": "C"}
    arguments = [command.with_name("applypatch"), text_of("*** Add File: é\n+é")]
    done = subprocess.run(arguments, cwd=work, env=env, capture_output=True)
    assert (done.returncode, done.stdout) == (0, "A é\n".encode())
    assert (work / "é").read_text() == "é\n"


def test_the_command_explains_its_use_and_does_not_load_trio(work, command):
    command.write_text(command.read_text().replace(" -c ", " -X importtime -c "))
    done = subprocess.run([command], cwd=work, input=b"", capture_output=True)
    assert done.returncode == 2 and b"Usage" in done.stderr
    assert b" msgspec\n" in done.stderr and b" trio\n" not in done.stderr


def test_patches_from_several_processes_to_one_file_lose_no_update(work):
    program = """
import pathlib, sys
from functools import partial
from triode.actors.patching import commit_plan, plan_patch
from triode.pipeline.patch import parse_patch
for count in range(60):
    update = f"*** Update File: f\\n-{sys.argv[1]} {count}\\n+{sys.argv[1]} {count + 1}"
    patch = parse_patch(f"*** Begin Patch\\n{update}\\n*** End Patch")
    plan = partial(plan_patch, patch, pathlib.Path.cwd())
    commit_plan(plan(), plan_again=plan)
"""
    (work / "f").write_text("a 0\nb 0\nc 0\n")
    writers = [subprocess.Popen([sys.executable, "-c", program, name], cwd=work) for name in "abc"]
    assert [writer.wait() for writer in writers] == [0, 0, 0]
    assert (work / "f").read_text() == "a 60\nb 60\nc 60\n"
