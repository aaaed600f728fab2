"""Undo takes back all of a turn's own work, and nobody else's."""

import os
import resource
import shutil
import signal
import subprocess
import sys
import time
from functools import partial
from tempfile import TemporaryDirectory

import pytest

from tests.support.embedded import drive
from tests.support.extensions import hook, write_hooks
from tests.support.harness import running_in
from tests.support.model import Gate, call
from tests.support.model.calls import edit, patch, run
from tests.support.trees import contents, mode_of, write, write_tree
from tests.support.waiting import eventually, wait_until
from triode.actors.system.trees import remove_tree
from triode.actors.undo import disk
from triode.pipeline.errors import TriodeError
from triode.pipeline.protocol.diffs import ThreadDiffRead
from triode.pipeline.protocol.notifications import DiffUpdated
from triode.pipeline.protocol.requests import (
    ThreadDiffsList,
    ThreadRedo,
    ThreadShellCommand,
    ThreadUndo,
    UndoOptions,
)
from triode.ui.export import as_patches

HELD = "until [ -e .git/go ]; do sleep 0.02; done"
LINES = b"".join(b"line %d\n" % number for number in range(9))
UNCONFINED = {"sandbox_mode": "danger-full-access"}


def files(harness):
    return contents(harness.work, skip=".git")


def reported(harness, *command, **options):
    return [" ".join(line.split()) for line in harness.run(*command, **options).stdout.splitlines()]


async def undo(thread, kind=ThreadUndo, turn_id=None, **options):
    result = await thread.call(kind(thread.id, turn_id, UndoOptions(**options)))
    return {file.path: file.action for file in result.files}


def commit(harness, tree):
    write_tree(harness.work, tree)
    harness.git("add", ".")
    harness.git("commit", "-qm", "Start")


def test_each_path_is_named_and_a_dry_run_changes_nothing(harness, model):
    commit(harness, {".gitignore": b".env\ndata/\nnode_modules/\n", "f": LINES})
    old = {".env": b"KEY", "data/big": b"x" * 12 * 2**20, "node_modules/a/b": b"", "nested/f": b"n"}
    write_tree(harness.work, old)
    harness.git("init", "-q", "nested")
    before = files(harness)
    script = "mv data fixtures; rm -rf .env nested node_modules; touch made; sed -i 1d f"
    model.script(run(script), "Done.")
    assert "This turn deleted .env, which git ignores." in harness.exec("Tidy up").stderr
    write(harness.work / "f", (harness.work / "f").read_bytes() + b"mine\n")
    changed = files(harness)
    plan = reported(harness, "undo", "--dry-run")
    assert plan[0] == "Would undo turn 1 “Tidy up”" and files(harness) == changed
    heading, *lines = reported(harness, "undo")
    assert heading == "Undid turn 1 “Tidy up”" and lines == plan[1:]
    assert [line.partition(" (")[0] for line in lines] == [
        *("restored .env", "moved fixtures -> data", "restored f", "deleted made"),
        *("restored nested/.git/", "restored nested/f", "restored node_modules/"),
    ]
    assert files(harness) == before | {"f": LINES + b"mine\n"}


def test_a_turn_that_was_killed_is_undone_from_a_copied_home_in_a_renamed_project(harness, model):
    write_tree(harness.work, {"a": b"old\n", "b": b"old\n"})
    model.script(run("echo lost > a; touch made; sleep 300"))
    with harness.start("exec", "-s", "workspace-write", "go") as process:
        wait_until((harness.work / "made").exists)
        process.kill()
    harness.check_nothing_is_left()
    write_tree(harness.work, {"b": b"mine\n"})
    copy = shutil.copytree(harness.home, harness.temp / "copy", copy_function=shutil.copyfile)
    harness.env["TRIODE_HOME"] = str(copy)
    harness.work = harness.work.rename(harness.work.with_name("renamed"))
    harness.run("undo")
    assert files(harness) == {"a": b"old\n", "b": b"mine\n"}


def test_a_renamed_project_is_undone_and_not_the_one_that_took_its_name(harness, model):
    write_tree(harness.work, {"a": b"old\n"})
    model.script(run("echo new > a; touch made"), "Done.")
    harness.exec("go")
    renamed = harness.work.rename(harness.work.with_name("renamed"))
    shutil.copytree(renamed, harness.work)
    harness.run("undo", cwd=renamed)
    assert contents(renamed, skip=".git") == {"a": b"old\n"}
    assert files(harness) == {"a": b"new\n", "made": b""}


def test_what_no_journal_saw_is_left_until_it_is_asked_for(harness, model):
    commit(harness, {".gitignore": b"data\n", "a": b"old\n", "b": LINES, "d/c": b"old\n"})
    write_tree(harness.work, {"data/only": b"copy"})
    before = files(harness)
    model.script(run("touch first"), "Done.", edit("a", "old", "new"), edit("b", "line 0", "new"))
    model.script(run("echo more >> b; rm -r d; mv data fixtures"), "Done.")
    harness.exec("one")
    harness.run("exec", "resume", "--last", "-s", "danger-full-access", "two")
    lines = [line.partition(" (")[0] for line in reported(harness, "undo", code=1)]
    assert lines[1:] == ["restored a", "left b", "left d/c", "left data", "left fixtures"]
    assert "`triode undo --all`" in harness.run("undo", code=1).stderr
    rest = harness.run("undo", "--all", code=1)
    assert "turn 2" in rest.stdout and "--skip" in rest.stderr
    assert "again" not in rest.stderr and "--all" not in rest.stderr  # Neither could help.
    before["fixtures/only"] = before.pop("data/only")
    assert files(harness) == before | {"first": b""}
    assert "takes another turn" in harness.run("undo", "--skip", code=1).stderr
    assert reported(harness, "undo") == ["Undid turn 1 “one”", "deleted first"]


def test_a_kill_during_a_checkpoint_leaves_no_git(harness, model):
    (harness.work / "d").mkdir()
    os.mkfifo(harness.work / "d/.gitignore")  # Git waits for ever to read it.
    model.script(run("true"))
    with harness.start("exec", "-s", "danger-full-access", "go") as process:
        try:
            wait_until(lambda: len(running_in(harness.work, "git")) >= 2)
        finally:
            process.kill()
    wait_until(lambda: not running_in(harness.work, "git"))


def test_a_suspended_triode_holds_up_no_other(harness, model):
    model.script(run(f"touch first; {HELD}"), run("touch second"), "Done.")
    with harness.start("exec", "-s", "danger-full-access", "one") as process:
        try:
            wait_until((harness.work / "first").exists)
            process.send_signal(signal.SIGSTOP)
            harness.run("exec", "-s", "danger-full-access", "two")
            assert reported(harness, "undo", "--all")[1:] == ["deleted second"]
        finally:
            process.kill()


def test_a_killed_undo_leaves_no_temporary_file_and_goes_on(harness, model):
    old = {f"f{number:03}": b"old\n" for number in range(400)}
    write_tree(harness.work, old)
    model.script(run("echo new | tee f* > /dev/null"), "Done.")
    harness.exec("go")
    with harness.start("undo") as process:
        while (harness.work / "f399").read_bytes() != b"old\n" and process.poll() is None:
            time.sleep(0.001)
        process.kill()
    assert files(harness).keys() == old.keys()
    harness.run("undo", code=None)
    assert files(harness) == old


def test_a_file_that_cannot_be_written_is_no_conflict_and_undo_can_be_tried_again(harness, model):
    old = {"large": b"old\n" * 2**18, "small": b"old\n"}
    write_tree(harness.work, old)
    model.script(run("echo new | tee large small"), "Done.")
    harness.exec("go")
    limit = partial(resource.setrlimit, resource.RLIMIT_FSIZE, (2**19, 2**19))
    assert "left large (File too large)" in reported(harness, "undo", code=1, preexec_fn=limit)
    assert reported(harness, "undo")[1:] == ["restored large"]
    assert files(harness) == old


async def test_a_home_on_another_file_system_changes_nothing(harness, model):
    if not os.path.isdir("/dev/shm"):
        pytest.skip("needs /dev/shm")
    old = {"edited": b"old\n", "gone": b"old\n", "link": "gone"}
    write_tree(harness.work, {"edited": b"old\n", "gone": b"old\n"})
    (harness.work / "link").symlink_to("gone")
    model.script(run("echo new > edited; rm gone link"), "Done.")
    with TemporaryDirectory(dir="/dev/shm") as home:
        harness.env["TRIODE_HOME"] = shutil.copytree(harness.home, f"{home}/home")
        async with drive(harness) as thread:
            await thread.turn("go")
            for kind, expected in [(ThreadUndo, old), (ThreadRedo, {"edited": b"new\n"})] * 2:
                await undo(thread, kind)
                assert files(harness) == expected


async def test_a_turn_that_only_reads_stores_nothing(harness, model):
    model.script(run("ls; touch $TMPDIR/t"), "Done.")
    async with drive(harness) as thread:
        await thread.turn("look")
    assert not list(harness.home.glob("undo/*")) and not harness.records("changes")


async def test_redo_brings_back_the_last_undo_and_an_older_one_on_request(harness, model):
    model.script(run("touch one"), "Done.", run("touch two"), "Done.", "Nothing to do.")
    async with drive(harness) as thread:
        first = await thread.turn("one")
        await undo(thread)
        await thread.turn("two")
        await thread.turn("three")
        assert await undo(thread) == {"two": "deleted"}
        assert await undo(thread, ThreadRedo) == {"two": "restored"}
        with pytest.raises(TriodeError, match=r"(?s)nothing to redo.*--turn \d+  # "):
            await undo(thread, ThreadRedo)
        assert await undo(thread, ThreadRedo, first.id) == {"one": "restored"}


async def test_a_turn_that_was_not_recorded_does_not_pass_undo_on(harness, model):
    model.script(run("touch one"), "Done.", run("touch two"), "Done.")
    async with drive(harness) as thread:
        await thread.turn("one")
    async with drive(harness, resume=thread.id, **{"undo.enabled": False}) as thread:
        await thread.turn("two")
        result = await thread.call(ThreadUndo(thread.id))
    assert not result.whole and "undo.enabled" in result.problems[0]
    assert files(harness).keys() == {"one", "two"}


async def test_a_moved_head_needs_consent_and_a_repository_is_kept_whole(harness, model):
    commit(harness, {"f": b"old\n"})
    model.script(run("echo new > f; git clone -q . used; git clone -q . unused"), "Done.")
    async with drive(harness) as thread:
        await thread.turn("go")
        for folder in (".", "used"):
            harness.git("-C", folder, "commit", "-qm", "Mine", "--allow-empty")
        harness.git("-C", "unused", "status")
        held = await thread.call(ThreadUndo(thread.id))
        assert "HEAD has moved" in held.head_moved and files(harness)["f"] == b"new\n"
        assert (await undo(thread, force=True))["used/.git"] == "conflict"
    assert files(harness)["f"] == b"old\n" and not (harness.work / "unused").exists()
    harness.git("-C", "used", "fsck", "--no-progress")


async def test_hooks_and_typed_input_are_the_turns_but_not_older_jobs_or_the_user(harness, model):
    write_hooks(harness.home, PostToolUse=hook("[ ! -e f ] || echo formatted > f"))
    job = run(f"{HELD}; touch by-job; sh", tty=True, yield_time_ms=250)
    typed = call("write_stdin", session_id=1, chars="touch typed; exit\n", yield_time_ms=60_000)
    model.script(job, "Done.", [gate := Gate(), typed], patch("*** Add File: f\n+new"), "Done.")
    async with drive(harness) as thread:
        await thread.turn("one")
        await thread.start("two")
        await thread.call(ThreadShellCommand(thread.id, "touch by-user .git/go"))
        await eventually((harness.work / "by-job").exists)
        gate.open()
        await thread.end()
        assert files(harness)["f"] == b"formatted\n"
        assert await undo(thread) == {"f": "deleted", "typed": "deleted"}
        assert await undo(thread) == {"by-job": "deleted"}
    assert files(harness).keys() == {"by-user"}


@pytest.mark.parametrize("backend", ["auto", "landlock"])
async def test_a_file_that_is_moved_to_a_private_place_is_named_and_comes_back(
    harness, model, backend
):
    write_tree(harness.work, old := {"a": b"a", "c": b"c", "d/b": b"b"})
    script = "mv a $(mktemp -up /tmp); mv c $TMPDIR; mv d $(mktemp -dp /tmp)"
    model.script(run(script), "Done.")
    async with drive(harness, **{"sandbox.backend": backend}) as thread:
        await thread.turn("go")
        for told in (" ".join(thread.warnings()), model.requests[-1].outputs[0]):
            assert all(f"{harness.work}/{name} to " in told for name in "acd")
            assert "d/b" not in told
        await undo(thread)
    assert files(harness) == old


@pytest.mark.parametrize(
    ("script", "report"),
    [
        ("mkdir t; mv a d t; mv t/a c; mv t/d .; rmdir t", {"a": "moved"}),
        ("mkdir -p t/u; mv d t/u; mv t/u/d/x .; rm -r t", {"d/x": "moved", "d/y": "restored"}),
        ("rm a; mkdir a; mv b a; mv a/b c; rmdir a", {"a": "restored", "b": "moved"}),
        (
            "mv a t; cat t t > a; rm t; mkdir t; mv b t; mv t/b c; rmdir t",
            {"a": "restored", "b": "moved"},
        ),
        ("mv a t; mv b a; mv t b", {"a": "moved", "b": "moved"}),
        ("mv d e; echo new > e/x; touch e/z", {"d": "moved", "d/x": "restored", "e/z": "deleted"}),
        ("mkdir t; ln a t/a; echo new >> t/a; rm -r t b", {"b": "restored"}),
        ("git init -q t; cp a t; git -C t add a; rm -rf t b", {"b": "restored"}),
    ],
)
async def test_names_that_were_used_on_the_way_neither_stop_undo_nor_are_reported(
    harness, model, script, report
):
    write_tree(harness.work, old := {"a": b"a", "b": b"b", "d/x": b"x", "d/y": b"y"})
    model.script(run(script), "Done.")
    async with drive(harness) as thread:
        await thread.turn("go")
        changed = files(harness)
        assert await undo(thread) == report and files(harness) == old
        assert not (harness.work / "t").exists()
        await undo(thread, ThreadRedo)
    assert files(harness) == changed


async def test_a_move_is_reported_when_the_turn_has_reused_the_old_name(harness, model):
    write(harness.work / "f", LINES)
    model.script(run("mv f g; echo stub > f"), "Done.")
    async with drive(harness) as thread:
        await thread.turn("go")
        undone = (await thread.call(ThreadUndo(thread.id))).files
    assert [(f.action, f.source, f.path) for f in undone] == [
        ("deleted", None, "f"),
        ("moved", "g", "f"),
    ]


async def test_the_users_file_comes_back_from_a_folder_that_the_turn_made_and_removed(
    harness, model
):
    def users_part(_):
        write_tree(harness.work, {"d/mine": b"mine", "made": b"mine"})
        return run("rm -r d made")

    model.script(run("mkdir d; touch d/f made"), users_part, "Done.")
    async with drive(harness) as thread:
        await thread.turn("go")
        result = await thread.call(ThreadUndo(thread.id))
    assert files(harness) == {"d/mine": b"mine", "made": b"mine"}
    assert [f.reason for f in result.files if f.reason] == [
        "in part, because it has been edited since"
    ]


async def test_a_file_that_is_written_after_its_removal_comes_back_as_it_was(harness, model):
    path = write(harness.work / "f", "old")
    # Only a file that has not just been changed can be known to be untouched while it is open.
    await eventually(lambda: time.time() > path.stat().st_ctime + 2)
    model.script(run("exec 3>> f; rm f; echo new >&3"), "Done.")
    async with drive(harness) as thread:
        await thread.turn("go")
        await undo(thread)
    assert files(harness) == {"f": b"old"}


async def test_an_unsaved_result_is_recognised_after_a_later_change_to_it_is_undone(harness, model):
    write_tree(harness.work, old := {"build/a": b"old"})
    model.script(run("echo 1 > build/a; echo 1 > build/new"), run("mv build/a b; echo 2 >> b"))
    model.script(run("echo 1 | tee build/t build/v"), run("mv build/t build/u; touch -h build/u"))
    model.script("Done.", run("echo 2 >> build/new; touch -h build/v"), "Done.")
    async with drive(harness) as thread:
        await thread.turn("one")
        await thread.turn("two")
        changed = files(harness)
        for kind, expected in [(ThreadUndo, old), (ThreadRedo, changed)] * 2:
            for _ in range(2):
                result = await thread.call(kind(thread.id))
                assert result.whole, str((kind, result.files))
            assert files(harness) == expected


async def test_a_file_that_a_job_has_open_is_in_the_diff_as_it_is(harness, model):
    write(harness.work / "f", "old\n")

    def once_written(_):
        wait_until((harness.work / "written").exists)
        return "Done."

    job = run("exec 3>> f; echo new >&3; touch written; sleep 300", yield_time_ms=1)
    model.script(job, once_written)
    async with drive(harness) as thread:
        await thread.turn("go")
        assert "\n old\n+new\n" in thread.seen(DiffUpdated)[-1].diff


@pytest.mark.parametrize(
    "first", [patch("*** Update File: f\n@@\n-line 0\n+first"), run("sed -i '1c first' f")]
)
@pytest.mark.parametrize(
    ("theirs", "last", "shown"),
    [
        (b"line 4", "sed -i '$c last' f", ["-line 0", "+first", "-line 8", "+last"]),
        (b"line 4", "chmod +x f", ["-line 0", "+first"]),
        (b"first", "sed -i '$c last' f", ["-line 0", "+theirs", "-line 8", "+last"]),
    ],
    ids=["other lines", "then only the mode", "the same line"],
)
async def test_the_diff_leaves_out_what_others_did_between_the_turns_edits(
    harness, model, first, theirs, last, shown
):
    file = write(harness.work / "f", LINES)

    def after_their_edit(_):
        write(file, file.read_bytes().replace(theirs, b"theirs"))
        return run(last)

    model.script(first, after_their_edit, "Done.")
    async with drive(harness) as thread:
        await thread.turn("go")
        diff = thread.seen(DiffUpdated)[-1].diff
    hunks = diff.partition("\n@@")[2].splitlines()
    assert [line for line in hunks if line[0] in "+-"] == shown
    harness.git("apply", "--reverse", "--check", str(write(harness.temp / "diff", diff)))


async def test_a_turn_that_only_left_a_job_has_no_missing_diff(harness, model):
    model.script(run("sleep 300", yield_time_ms=1), "Done.")
    async with drive(harness) as thread:
        await thread.turn("go")
        assert not (await thread.call(ThreadDiffsList(thread.id))).data


async def test_an_expired_journal_costs_only_its_own_diff(harness, model):
    model.script(run("touch one"), "Done.", run("touch two"), "Done.")
    async with drive(harness) as thread:
        first = await thread.turn("one")
        await thread.turn("two")
        remove_tree(next(harness.home.glob(f"undo/v2/*/*_{first.id}")))
        turns = (await thread.call(ThreadDiffsList(thread.id))).data
        assert [(bool(t.missing), bool(t.diff)) for t in turns] == [(True, False), (False, True)]
        assert [f.path for f in (await thread.call(ThreadDiffRead(thread.id))).files] == ["two"]
    with pytest.raises(TriodeError, match="no longer kept"):
        as_patches(turns)


async def test_a_folder_that_was_made_again_gets_its_mode_back(harness, model):
    (harness.work / "d").mkdir(0o700)
    model.script(run("mkdir -m 755 e; rmdir d; mv e d"), "Done.")
    async with drive(harness) as thread:
        await thread.turn("go")
        assert await undo(thread) == {"d/": "restored"}
    assert mode_of(harness.work / "d") == 0o700


async def test_a_full_store_gives_up_build_output_first_and_says_what_is_lost(harness, model):
    sizes = {"notes": 300_000, "node_modules/x": 600_000, "draft": 300_000, "huge": 2**21}
    write_tree(harness.work, {name: b"x" * size for name, size in sizes.items()})
    write(harness.work / ".gitignore", "*")
    for names in ("notes", "node_modules", "draft huge"):
        model.script(run(f"rm -r {names}"), "Done.")
    async with drive(harness, **{"undo.max_store_bytes": 2**20}) as thread:
        for _ in range(3):
            await thread.turn("go")
        assert "cannot bring back huge." in thread.warnings()[-1]
        assert await undo(thread, skip=True) == {"draft": "restored", "huge": "unsaved"}
        assert (await undo(thread, skip=True))["node_modules/x"] == "unsaved"
        assert await undo(thread) == {"notes": "restored"}


async def test_a_folder_of_dependencies_is_called_deleted_only_if_it_is_gone(harness, model):
    write_tree(harness.work, {".venv/old": b""})
    model.script(run("mkdir node_modules; touch .venv/new node_modules/new"), "Done.")
    async with drive(harness) as thread:
        await thread.turn("go")
        assert await undo(thread) == {".venv/": "restored", "node_modules/": "deleted"}


async def test_deep_folders_and_fifos_come_back(harness, model, request):
    request.addfinalizer(partial(remove_tree, harness.work / "name"))  # pytest itself could not.
    os.mkfifo(harness.work / "fifo")
    deep = "import os\nfor _ in range(1050): os.mkdir('name'); os.chdir('name')\nopen('f', 'w')"
    script = f'{sys.executable} -IS -c "{deep}"; rm fifo; mkfifo .gitignore'
    model.script(run(script, yield_time_ms=60_000), "Done.")
    async with drive(harness) as thread:
        await thread.turn("go")
        assert model.requests[-1].outputs == ["The command succeeded."] and not thread.warnings()
        assert len(await undo(thread)) == 3
    assert os.listdir(harness.work).count("name") == 0 and (harness.work / "fifo").is_fifo()


@pytest.mark.parametrize("mode", [{}, UNCONFINED])
async def test_the_diff_applies_and_leaves_out_what_is_ignored_hidden_or_large(
    harness, model, mode
):
    odd = ["é", "a b", 'q"\\', "new\nline", os.fsdecode(b"\xff")]
    commit(harness, {".gitignore": b".env\n", "d/moved": b"m\n", "run": b"r\n", "gone": b"\0"})
    commit(harness, dict.fromkeys(odd, b"old\n"))
    write_tree(harness.work, {".env": b"SECRET", "keys/a": b"SECRET"})
    script = """for f in *; do [ -f "$f" ] && [ "$f" != run ] && printf 'caf\\351\\n' >> "$f"; done
        mv d e; chmod +x run; rm gone; ln -s run link; echo x >> .env; mkdir node_modules
        touch node_modules/a; head -c 9000000 /dev/zero > large; echo y >> keys/a"""
    model.script(run(script), "Done.")
    async with drive(harness, **mode, **{"sandbox.deny_read": ["keys"]}) as thread:
        await thread.turn("go")
        (event,), after = thread.seen(DiffUpdated), files(harness)
        assert "SECRET" not in event.diff and event.files == len(odd) + 5
        await undo(thread, all=True)
    harness.git("apply", str(write(harness.temp / "diff", event.diff)))
    left_out = {".env", "keys/a", "large", "node_modules/a"}
    assert {name for name, _ in files(harness).items() ^ after.items()} <= left_out
    assert os.access(harness.work / "run", os.X_OK)


@pytest.mark.parametrize("has_swapped", [False, True])
async def test_an_undo_that_is_killed_around_an_exchange_swaps_once(
    harness, model, monkeypatch, has_swapped
):
    def die(*arguments):
        if has_swapped:
            rename(*arguments)
        raise TriodeError("killed")

    write_tree(harness.work, old := {"a": b"a", "b": b"b"})
    swap = "import ctypes; ctypes.CDLL(None).renameat2(-100, b'a', -100, b'b', 2)"
    model.script(run(f'{sys.executable} -IS -c "{swap}"; echo 1 | tee -a a b'), "Done.")
    rename = disk._rename
    async with drive(harness) as thread:
        await thread.turn("go")
        for kind, expected in [(ThreadUndo, old), (ThreadRedo, {"a": b"b1\n", "b": b"a1\n"})] * 2:
            with monkeypatch.context() as patched, pytest.raises(TriodeError, match="killed"):
                patched.setattr(disk, "_rename", die)
                await undo(thread, kind)
            await undo(thread, kind)
            assert files(harness) == expected


async def test_a_dry_run_follows_writes_through_hard_links(harness, model):
    os.link(write(harness.work / "a", "old\n"), harness.work / "b")
    model.script(run("echo one > a; echo two > b; chmod 600 a"), "Done.")
    async with drive(harness) as thread:
        await thread.turn("go")
        for kind in (ThreadUndo, ThreadRedo):
            plan = await undo(thread, kind, dry_run=True)
            assert plan == await undo(thread, kind) == {"a": "restored", "b": "restored"}


async def test_a_parted_name_does_not_join_a_file_that_keeps_the_turns_write(harness, model):
    os.link(write(harness.work / "a", "old\n"), harness.work / "b")
    model.script(run("sed -i s/old/one/ a; echo two > b"), "Done.")
    async with drive(harness) as thread:
        await thread.turn("go")
        (harness.work / "b").unlink()
        assert await undo(thread) == {"a": "restored", "b": "conflict"}
    assert files(harness) == {"a": b"old\n"}


@pytest.mark.parametrize("ending", ["true", "rm f", "echo new > f", "echo new > g; mv g f"])
async def test_a_save_in_a_file_that_a_command_has_open_is_kept(harness, model, ending):
    path = write(harness.work / "f", "old\n")
    model.script(run(f"exec 3>> f; touch open; {HELD}; {ending}", yield_time_ms=60_000), "Done.")
    async with drive(harness) as thread:
        await thread.start("go")
        await eventually((harness.work / "open").exists)
        path.write_text("mine\n")
        write(harness.work / ".git/go", "")
        await thread.end()
        await undo(thread)
    assert files(harness) == {"f": b"old\n"}
    assert b"mine\n" in contents(harness.home / "undo").values()


def test_exported_patches_are_whole_or_name_what_they_lack(harness, model):
    made = "mkdir d; for n in 1 2 3; do yes $n | head -c 1100000 | tr '\\n' '\\0' > d/$n; done"
    model.script(run(f"{made}; echo 1 > small"), "Done.", run("mv d e; rm e/1"), "Done.")
    assert "4 files changed · " in harness.exec("-c", "undo.max_file_bytes=100", "one").stderr
    harness.run("exec", "resume", "--last", "-s", "workspace-write", "two")
    export = partial(harness.run, "threads", "export", "last", "--patches")
    export("-o", series := harness.temp / "series")
    harness.git("init", "-q", clone := harness.temp / "clone")
    harness.git("-C", clone, "am", "-q", "--keep-cr", series)
    assert contents(clone, skip=".git") == files(harness)
    write(harness.work / "e/2", "mine")
    assert "d/2: it has changed" in export(code=1).stderr


async def test_undo_and_redo_ask_after_a_commit_in_a_submodule(harness, model):
    def commit(name):
        harness.git("-C", name, "add", ".")
        harness.git("-C", name, "commit", "-qm", "Mine", "--allow-empty")

    for name in ("lib", "other"):
        harness.git("init", "-q", f"--separate-git-dir=.git/{name}", name)
        commit(name)
    model.script(run("mkdir lib/src; echo new > lib/src/f"), "Done.")
    async with drive(harness) as thread:
        await thread.turn("go")
        commit("other")
        preview = ThreadUndo(thread.id, options=UndoOptions(dry_run=True))
        assert not (await thread.call(preview)).head_moved
        for request, exists in [(ThreadUndo, True), (ThreadRedo, False)]:
            commit("lib")
            held = await thread.call(request(thread.id))
            assert held.head_moved.startswith("HEAD has moved in lib, from ")
            assert (harness.work / "lib/src/f").exists() == exists
            assert (await thread.call(request(thread.id, options=UndoOptions(force=True)))).whole


def test_a_checkpoint_tells_a_link_from_a_file_that_holds_its_target(harness, model):
    write(harness.work / "version", "v2")
    (harness.work / "current").symlink_to("v2")
    model.script(run("rm version current"), "Done.")
    harness.exec("-s", "danger-full-access", "go")
    harness.run("undo", "--all")
    assert files(harness) == {"version": b"v2", "current": "v2"}


def test_undo_removes_the_temporary_files_of_a_patch_that_was_killed(harness, model):
    old = {f"d/f{number}": b"old\n" for number in range(400)}
    write_tree(harness.work, old)
    model.script(patch("\n".join(f"*** Update File: {name}\n-old\n+new" for name in old)), "Done.")
    with harness.start("exec", "-s", "workspace-write", "go", stderr=subprocess.DEVNULL) as process:
        while len(os.listdir(harness.work / "d")) == len(old) and process.poll() is None:
            time.sleep(0.001)
        process.kill()
    harness.run("undo", "--all")
    assert files(harness) == old
