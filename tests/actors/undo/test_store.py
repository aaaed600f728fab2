import os
import random
import shutil
import subprocess
import sys
import time
from contextlib import closing
from functools import partial

import psutil
import pytest
import trio

from tests.support.trees import contents, mode_of, write_tree
from tests.support.waiting import wait_until
from triode.actors.system.channels import gather
from triode.actors.system.git import Git
from triode.actors.undo import UndoStores, capture
from triode.actors.undo import seed as seed_module
from triode.actors.undo import store as store_module
from triode.pipeline.config.schema import Config, SandboxConfig, Undo
from triode.pipeline.config.settings import Caller, Settings
from triode.pipeline.errors import TriodeError
from triode.pipeline.undo import UndoError

pytestmark = pytest.mark.skipif(not shutil.which("git"), reason="needs git")

TEN_LINES = b"".join(b"line %d\n" % number for number in range(10))


@pytest.fixture
def work(tmp_path):
    for name in ("work", "user"):
        (tmp_path / name).mkdir()
    return tmp_path / "work"


@pytest.fixture(autouse=True)
def small_indexes_are_used_too(monkeypatch):
    monkeypatch.setattr(seed_module, "WORTHWHILE_BYTES", 0)


def environment(work):
    return {"PATH": os.environ["PATH"], "HOME": str(work.parent / "user")}


def settings_for(work, *, deny=(), env=None, secrets=(), **limits):
    caller = Caller(cwd=work, env=environment(work) | (env or {}), secrets=secrets)
    config = Config(undo=Undo(**limits), sandbox=SandboxConfig(deny_read=deny))
    return Settings(caller=caller, config=config)


def store_for(work, **options):
    return UndoStores().for_workspace(settings_for(work, **options))


def git(work, *arguments, stdin=None):
    identity = ["-c", "user.name=t", "-c", "user.email=t@example.invalid"]
    command = ["git", *identity, *arguments]
    done = subprocess.run(
        command, cwd=work, env=environment(work), input=stdin, capture_output=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def commit(work, files, *init):
    write_tree(work, files)
    git(work, "init", *init)
    git(work, "add", "-f", ".")
    git(work, "commit", "-m", "first")
    git(work, "gc")


def stored_bytes(work):
    files = (work.parent / "user/.triode").rglob("*")
    return sum(path.lstat().st_size for path in files if path.is_file())


async def undo(store, before, after):
    return await store.revert([(after.name, before.name)])


async def test_undo_brings_back_files_and_leaves_the_users_work(work):
    commit(work, {"a": b"a\n", "c": b"c\n"})
    write_tree(work, {"b": b"untracked\n", "huge": b""})
    os.truncate(work / "huge", 2 * 2**30)
    repository = contents(work / ".git")
    store = store_for(work)
    before = await store.checkpoint()
    write_tree(work, {"a": b"model\n", "new/deep/file": b"x"})
    (work / "b").unlink()
    after = await store.checkpoint()
    write_tree(work, {"c": b"user\n"})
    reverted = await undo(store, before, after)
    assert (reverted.restored, reverted.conflicts) == (("a", "b", "new/deep/file"), ())
    assert [(work / name).read_bytes() for name in "abc"] == [b"a\n", b"untracked\n", b"user\n"]
    assert not (work / "new").exists()
    await store.revert([(before.name, after.name)])
    assert (work / "a").read_bytes() == b"model\n" and not (work / "b").exists()
    assert after.uncovered == ("huge",)
    assert contents(work / ".git") == repository
    assert stored_bytes(work) < 2**20
    assert mode_of(work.parent / "user/.triode") == 0o700


async def test_later_edits_are_merged_or_reported(work):
    write_tree(work, {"merged": TEN_LINES, "clash": TEN_LINES, "binary": b"\0a", "gone": b"old"})
    store = store_for(work)
    before = await store.checkpoint()
    edited = TEN_LINES.replace(b"line 1", b"model")
    write_tree(work, {"merged": edited, "clash": edited, "binary": b"\0b", "made": b"model"})
    (work / "gone").unlink()
    after = await store.checkpoint()
    mine = {
        "clash": edited.replace(b"model", b"user"),
        "binary": b"\0c",
        "made": b"u",
        "gone": b"u",
    }
    write_tree(work, mine | {"merged": edited.replace(b"line 8", b"user")})
    reverted = await undo(store, before, after)
    assert reverted.restored == ("merged",)
    assert reverted.conflicts == tuple(sorted(mine))
    assert contents(work) == mine | {"merged": TEN_LINES.replace(b"line 8", b"user")}


async def test_a_rewind_keeps_edits_made_between_turns(work):
    write_tree(work, {"f": TEN_LINES})
    store, steps = store_for(work), []
    for by_model, by_user in [(b"line 0", b"line 4"), (b"line 9", b"line 6")]:
        before = await store.checkpoint()
        write_tree(work, {"f": (work / "f").read_bytes().replace(by_model, b"model")})
        steps.insert(0, ((await store.checkpoint()).name, before.name))
        write_tree(work, {"f": (work / "f").read_bytes().replace(by_user, b"user")})
    await store.revert(steps)
    assert contents(work) == {
        "f": TEN_LINES.replace(b"line 4", b"user").replace(b"line 6", b"user")
    }


async def test_a_turn_between_two_pulses_of_another_still_sees_it_at_work(work):
    store = store_for(work)
    before = await store.checkpoint()
    with closing(store.start_log("long", time.time_ns())) as long:
        long.mark(working=True)
        await trio.sleep(0.02)
        with closing(store.start_log("short", time.time_ns())) as short:
            short.mark(working=True)
            await trio.sleep(0.02)
            write_tree(work, {"f": b"whose?"})
    after = await store.with_authorship(before.name, (await store.checkpoint()).name, "short")
    assert (await undo(store, before, after)).shared == ("f",)


async def test_a_killed_turn_is_undone_without_what_the_user_did_afterwards(work):
    write_tree(work, dict.fromkeys("abc", b"old"))
    store = store_for(work)
    before = await store.checkpoint()
    write_tree(work, {"a": b"model", "made": b"model"})
    (work / "b").unlink()
    killed = time.time_ns()
    await trio.sleep(0.05)
    write_tree(work, {"c": b"user", "mine": b"user"})
    after = await store.with_authorship(
        before.name, (await store.checkpoint()).name, "unlogged", killed
    )
    assert (await undo(store, before, after)).uncovered == after.uncovered == ("c", "mine")
    assert contents(work) == {"a": b"old", "b": b"old", "c": b"user", "mine": b"user"}


@pytest.mark.parametrize("delay", [0, 1.2])
async def test_modes_come_back_exactly(work, delay):
    modes = {"a": 0o644, "b": 0o644, "c": 0o644, "key": 0o644, "run": 0o750, "shared": 0o664}
    write_tree(work, dict.fromkeys(modes, b"x"))
    await trio.sleep(delay)
    store = store_for(work)
    await store.checkpoint()
    modes["key"] = 0o600
    for name, mode in modes.items():
        (work / name).chmod(mode)
    before = await store.checkpoint()
    for name in ("key", "run", "a"):
        (work / name).unlink()
    (work / "shared").chmod(0o666)
    (work / "b").chmod(0o755)
    await undo(store, before, await store.checkpoint())
    assert {name: mode_of(work / name) for name in modes} == modes


def scramble(work, chance):
    names = ["a", "b c", "é", "*", ":(top)x", "new\nline", os.fsdecode(b"\xff"), "-o"]
    bodies = [b"", b"x\r\ny\r\n", b"caf\xe9\n", b"\0\1", TEN_LINES, b"no end", "é\n".encode()]
    for _ in range(6):
        path = work
        for name in chance.choices(names, k=chance.randint(1, 2)):
            if path.is_symlink() or path.is_file():
                path.unlink()
            path.mkdir(exist_ok=True)
            path /= name
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        path.unlink(missing_ok=True)
        if chance.random() < 0.2:
            path.symlink_to(chance.choice(names[:6]))
        elif chance.random() < 0.8 or path.parent != work:
            path.write_bytes(chance.choice(bodies))


@pytest.mark.parametrize("seed", range(8))
async def test_any_change_is_undone_redone_and_replayed_by_its_diff(work, seed):
    chance, store = random.Random(seed), store_for(work)
    scramble(work, chance)
    if seed % 2:
        commit(work, {"tracked": b"x"})
    old, before = contents(work, skip=".git"), await store.checkpoint()
    scramble(work, chance)
    new, after = contents(work, skip=".git"), await store.checkpoint()
    for step, expected in [((after, before), old), ((before, after), new), ((after, before), old)]:
        assert (await store.revert([(step[0].name, step[1].name)])).conflicts == ()
        assert contents(work, skip=".git") == expected
    git(work, "apply", stdin=(await store.diff(before.name, after.name)).encode())
    assert contents(work, skip=".git") == new


async def test_what_is_not_covered_is_named(work):
    commit(work, {".gitignore": b"*.log\nbuild/\n", "forced.log": b"tracked"})
    write_tree(
        work.parent, {"user/.config/git/ignore": b"*.swp\n", "work/.git/info/exclude": b"me"}
    )
    others = ["logs/a.log", "build/x", "nested/f", "a.swp", "me"]
    write_tree(work, dict.fromkeys(others, b"x") | {"big": b"x" * 200})
    git(work / "nested", "init")
    store = store_for(work, max_file_bytes=100)
    before = await store.checkpoint()
    assert before.uncovered == ("a.swp", "big", "build/", "logs/a.log", "me", "nested/")
    await trio.sleep(0.02)
    write_tree(work, dict.fromkeys(["logs/a.log", "logs/new", "forced.log", "build/y"], b"changed"))
    after = await store.checkpoint()
    assert after.uncovered_since(before) == ["build/", "logs/a.log"]
    assert await store.changed(before.name, after.name) == [b"forced.log", b"logs/new"]


async def test_a_file_that_only_becomes_covered_is_not_deleted(work):
    write_tree(work, {".gitignore": b".env\n", ".env": b"SECRET", "big": b"x" * 200, "small": b"s"})
    store = store_for(work, max_file_bytes=100)
    before = await store.checkpoint()
    write_tree(work, {".gitignore": b"", "big": b"shrunk", "small": b"x" * 200})
    after = await store.checkpoint()
    assert "SECRET" not in await store.diff(before.name, after.name)
    reverted = await undo(store, before, after)
    assert (reverted.restored, reverted.uncovered) == ((".gitignore",), (".env", "big", "small"))
    assert set(contents(work)) == {".gitignore", ".env", "big", "small"}


@pytest.mark.parametrize("hidden_from_the_start", [True, False])
async def test_hidden_files_stay_out_of_diffs(work, hidden_from_the_start):
    hiding = store_for(work, deny=(str(work / "keys"), str(work / ".env")))
    taking = hiding if hidden_from_the_start else store_for(work)
    write_tree(work, {"keys/a": b"SECRET 1", ".env": b"SECRET 2"})
    before = await taking.checkpoint()
    write_tree(work, {"keys/a": b"SECRET 3", "keys/b": b"SECRET 4", ".env": b"", "keysmith": b"ok"})
    after = await taking.checkpoint()
    diff = await hiding.diff(before.name, after.name)
    assert "keysmith" in diff and "SECRET" not in diff
    assert await hiding.changed(before.name, after.name) == [b"keysmith"]


async def test_a_store_inside_the_workspace_does_not_store_itself(work):
    write_tree(work, {"a": b"a"})
    store = store_for(work, env={"TRIODE_HOME": str(work / "home")})
    first, second = await store.checkpoint(), await store.checkpoint()
    assert first.name == second.name and first.uncovered == ("home/",)


async def test_the_workspace_cannot_name_a_program_to_run(work):
    commit(work, {".gitattributes": b"* text=auto filter=f diff=d merge=m\n", "f": b"a\r\n"})
    marker, program = work.parent / "ran", work / "bin/git"
    write_tree(work, {"bin/git": f"#!/bin/sh\ntouch {marker}\n".encode()})
    program.chmod(0o755)
    keys = ["core.fsmonitor", "filter.f.clean", "filter.f.smudge", "diff.d.textconv", "core.pager"]
    for key in [*keys, "diff.external", "merge.m.driver"]:
        git(work, "config", key, str(program))
        git(work, "config", "--global", key, str(program))
    (work / ".git/hooks").mkdir(exist_ok=True)
    shutil.copy(program, work / ".git/hooks/post-index-change")
    store = store_for(work, env={"PATH": f"{work}/bin:bin:{os.environ['PATH']}"})
    before = await store.checkpoint()
    write_tree(work, {"f": b"b\n"})
    after = await store.checkpoint()
    assert "-a\r\n+b\n" in await store.diff(before.name, after.name)
    await undo(store, before, after)
    assert (work / "f").read_bytes() == b"a\r\n"
    assert not marker.exists()


async def test_undo_never_follows_a_link(work):
    write_tree(work.parent, {"work/d/f": b"old", "work/d/g": b"old", "outside/f": b"new"})
    store = store_for(work)
    before = await store.checkpoint()
    write_tree(work, {"d/f": b"new", "d/made": b"new"})
    (work / "d/g").unlink()
    after = await store.checkpoint()
    write_tree(work.parent, {"outside/made": b"new"})
    shutil.rmtree(work / "d")
    (work / "d").symlink_to("../outside")
    assert (await undo(store, before, after)).conflicts == ("d/f", "d/g", "d/made")
    assert contents(work.parent / "outside") == {"f": b"new", "made": b"new"}


@pytest.mark.parametrize("cut_short", [False, True])
async def test_a_folder_that_becomes_a_link_while_git_reads_it_leaks_nothing(
    work, monkeypatch, cut_short
):
    write_tree(work.parent, {"keys/z": b"SECRET"})
    os.utime(work.parent / "keys/z", (1e9, 1e9))
    store, run = store_for(work), Git.__call__
    before = await store.checkpoint()
    write_tree(work, {"d/slow": random.Random(0).randbytes(2**22), "d/z": b"public"})

    def swap():
        """Git has then checked the folder, and is storing its first file."""
        objects = next((work.parent / "user").rglob("objects"))
        wait_until(lambda: any(objects.glob("*/tmp_obj*")))
        (work / "d").rename(work.parent / "aside")
        (work / "d").symlink_to("../keys")

    async def racing(self, *arguments, **options):
        if "--add" not in arguments:
            return await run(self, *arguments, **options)
        monkeypatch.undo()
        await gather(
            partial(run, self, *arguments, **options), partial(trio.to_thread.run_sync, swap)
        )
        assert await run(self, "cat-file", "blob", ":d/z") == b"SECRET"
        # The very file that git read, so that its index sees no change.
        (work / "d/z").write_bytes(b"public")
        os.utime(work / "d/z", (1e9, 1e9))
        (work / "d/z").replace(work.parent / "aside/z")
        (work / "d").unlink()
        (work.parent / "aside").rename(work / "d")
        if cut_short:
            raise UndoError("As if killed.")
        return b""

    monkeypatch.setattr(Git, "__call__", racing)
    if cut_short:
        with pytest.raises(UndoError, match="killed"):
            await store.checkpoint()
    after = await store.checkpoint()
    shutil.rmtree(work / "d")
    await undo(store, after, before)
    assert (work / "d/z").read_bytes() == b"public"


async def test_committed_content_is_borrowed_yet_outlives_the_repository(work):
    noise = random.Random(0).randbytes(2**20)
    commit(work, {"noise": noise, "d/f": b"old"})
    store = store_for(work)
    before = await store.checkpoint()
    write_tree(work, {"d/f": b"new"})
    after = await store.checkpoint()
    assert stored_bytes(work) < 2**16
    shutil.rmtree(work / ".git")
    await undo(store, before, after)
    assert (work / "d/f").read_bytes() == b"old"

    before = await store.checkpoint()
    (work / "noise").unlink()
    await undo(store, before, await store.checkpoint())
    assert (work / "noise").read_bytes() == noise


async def test_a_first_checkpoint_reads_no_file_that_the_users_index_vouches_for(work, monkeypatch):
    commit(work, {"same": b"a", "d/same": b"b", "edited": b"c"})
    write_tree(work, {"edited": b"longer", "untracked": b"d"})
    read, run = [], Git.__call__

    async def watching(self, *arguments, stdin=b""):
        read.extend(stdin.split(b"\0")[:-1] if "--add" in arguments else ())
        return await run(self, *arguments, stdin=stdin)

    monkeypatch.setattr(Git, "__call__", watching)
    await store_for(work).checkpoint()
    assert sorted(read) == [b"edited", b"untracked"]


@pytest.mark.parametrize("index", ["--index-version=2", "--index-version=4", "--split-index"])
async def test_what_the_users_index_misstates_comes_back_exactly(work, index):
    write_tree(work.parent, {"user/.config/git/attributes": b"personal filter=swap\n"})
    write_tree(work, {".gitattributes": b"crlf text\nshared filter=swap\n", ".gitignore": b"*.log"})
    git(work, "init")
    git(work, "config", "filter.swap.clean", "tr ab ba")
    write_tree(work, {".git/info/attributes": b"local filter=swap\n"})
    names = [
        "plain",
        "shared",
        "local",
        "personal",
        "assumed",
        "skipped",
        "private",
        "racy",
        "gone",
        "forced.log",
    ]
    write_tree(work, dict.fromkeys(names, b"aab") | {"crlf": b"a\r\n", "big": b"x" * 200})
    (work / "private").chmod(0o600)
    (work / "forced.log").chmod(0o640)
    (work / "link").symlink_to("plain")
    for name in set(names) - {"racy"} | {"crlf"}:
        os.utime(work / name, (1e9, 1e9))  # Or git would doubt the entry for being young.
    commit(work, {})
    git(work, "update-index", "--assume-unchanged", "assumed")
    git(work, "update-index", "--skip-worktree", "skipped")
    write_tree(work, {"intended": b"i", "loose": b"l"})
    git(work, "add", "-N", "intended")
    git(work, "add", "loose")
    git(work, "update-index", index)
    write_tree(work, dict.fromkeys(["assumed", "skipped", "racy"], b"own"))
    (work / "gone").unlink()
    old, store = contents(work, skip=".git"), store_for(work, max_file_bytes=100)
    before = await store.checkpoint()
    assert before.uncovered == ("big",)
    for name in old.keys() - {"big", ".gitignore"}:
        (work / name).unlink()
    after = await store.checkpoint()
    shutil.rmtree(work / ".git")
    await undo(store, before, after)
    assert contents(work) == old
    assert mode_of(work / "private") == 0o600


async def test_a_new_folder_is_covered_but_for_what_is_ignored_in_it(work):
    commit(work, {".gitignore": b"*.log\nout/\n"})
    store = store_for(work)
    before = await store.checkpoint()
    kept = [f"new/deep/{number}" for number in range(100)]
    write_tree(work, dict.fromkeys([*kept, "new/deep/a.log", "new/out/a", "new/z/b.log"], b"x"))
    after = await store.checkpoint()
    assert after.uncovered == ("new/deep/a.log", "new/out/", "new/z/b.log")
    assert (await undo(store, before, after)).restored == tuple(sorted(kept))


async def test_content_pruned_during_a_turn_is_an_error_and_nothing_is_written(work):
    commit(work, {"f": b"old"})
    write_tree(work, {"g": b"old"})
    store = store_for(work)
    before = await store.checkpoint()
    write_tree(work, {"f": b"new", "g": b"new"})
    shutil.rmtree(work / ".git")
    with pytest.raises(UndoError, match="pruned"):
        await undo(store, before, await store.checkpoint())
    assert contents(work) == {"f": b"new", "g": b"new"}


@pytest.mark.parametrize("kind", ["sha256", "worktree"])
async def test_other_kinds_of_repository(work, kind):
    commit(work, {"f": b"old"}, *(["--object-format=sha256"] if kind == "sha256" else []))
    if kind == "worktree":
        git(work, "worktree", "add", "../linked")
        work = work.parent / "linked"
    store = store_for(work)
    before = await store.checkpoint()
    write_tree(work, {"f": b"new"})
    await undo(store, before, await store.checkpoint())
    assert contents(work, skip=".git") == {"f": b"old"}


async def test_callers_share_checkpoints_that_began_after_they_asked(work, monkeypatch):
    stores, taken, results = UndoStores(), [], {}

    async def counting(*arguments):
        taken.append(await capture.capture(*arguments))
        return taken[-1]

    async def session(name):
        write_tree(work, {name: b"x"})
        results[name] = await stores.for_workspace(settings_for(work)).checkpoint()

    empty = await store_for(work).checkpoint()
    monkeypatch.setattr(store_module, "capture", counting)
    async with trio.open_nursery() as nursery:
        for number in range(20):
            nursery.start_soon(session, f"f{number}")
    assert len(taken) <= 2
    for name, checkpoint in results.items():
        assert name.encode() in await store_for(work).changed(empty.name, checkpoint.name)


async def test_processes_share_a_store_safely(work):
    program = """
import pathlib, sys, trio
from tests.actors.undo.test_store import store_for
async def main():
    work, name = pathlib.Path(sys.argv[1]), sys.argv[2]
    store = store_for(work)
    for number in range(8):
        before = await store.checkpoint()
        (work / name).write_text(str(number))
        assert name.encode() in await store.changed(before.name, (await store.checkpoint()).name)
trio.run(main)
"""
    async with trio.open_nursery() as nursery:
        for name in "ab":
            nursery.start_soon(trio.run_process, [sys.executable, "-c", program, work, name])
    assert contents(work) == {"a": b"7", "b": b"7"}


async def test_a_cancelled_checkpoint_leaves_no_process_and_loses_nothing(work):
    store = store_for(work)
    empty = await store.checkpoint()
    children = psutil.Process().children()
    for number in range(25):
        write_tree(work, {f"f{number}": b"x"})
        (work / f"f{number}").chmod(0o600)
        with trio.move_on_after(number / 1000):
            await store.checkpoint()
        assert psutil.Process().children() == children
    full = await store.checkpoint()
    await undo(store, empty, full)
    await undo(store, full, empty)
    assert [mode_of(path) for path in work.iterdir()] == [0o600] * 25


async def test_a_damaged_index_and_a_stale_lock_heal(work):
    write_tree(work, {"f": b"old"})
    store = store_for(work)
    before = await store.checkpoint()
    [index] = (work.parent / "user").rglob("index")
    index.write_bytes(b"torn")
    index.with_suffix(".lock").touch()
    write_tree(work, {"f": b"new"})
    assert await store.changed(before.name, (await store.checkpoint()).name) == [b"f"]


async def test_the_store_stays_near_its_cap_and_the_last_turn_can_be_undone(work):
    store, chance = store_for(work, max_store_bytes=2**20), random.Random(0)
    write_tree(work, {"f": b""})
    first = after = await store.checkpoint()
    for _ in range(25):
        before, old = after, (work / "f").read_bytes()
        write_tree(work, {"f": chance.randbytes(100_000)})
        after = await store.checkpoint()
        assert stored_bytes(work) < 1.2 * 2**20
        assert await store.changed(before.name, after.name) == [b"f"]
    await undo(store, before, after)
    assert (work / "f").read_bytes() == old
    with pytest.raises(UndoError, match="no longer kept"):
        await undo(store, first, after)


async def test_a_turn_may_delete_more_committed_content_than_the_store_holds(work):
    files = {f"f{number}": random.Random(number).randbytes(200_000) for number in range(10)}
    commit(work, files)
    store = store_for(work, max_store_bytes=2**20)
    before = await store.checkpoint()
    git(work, "rm", "-r", ".")
    await undo(store, before, await store.checkpoint())
    assert contents(work, skip=".git") == files
    assert stored_bytes(work) < 2**20


async def test_refused_checkpoints_do_not_pile_up(work):
    store = store_for(work, max_store_bytes=2**20)
    await store.checkpoint()
    write_tree(work, {f"f{number}": random.Random(number).randbytes(4500) for number in range(99)})
    sizes = []
    for _ in range(3):
        with pytest.raises(UndoError, match="max_store_bytes"):
            await store.checkpoint()
        sizes.append(stored_bytes(work))
    assert sizes == sizes[:1] * 3


async def test_checkpoints_expire_in_workspaces_that_are_no_longer_used(work, monkeypatch):
    other, lasting = work.parent / "other", work.parent / "lasting"
    write_tree(work.parent, {"other/f": b"x", "lasting/f": b"x"})
    old = await store_for(other, keep_days=1).checkpoint()
    kept = await store_for(lasting, keep_days=5).checkpoint()
    later = time.time() + 2 * 24 * 3600
    monkeypatch.setattr(time, "time", lambda: later)
    await store_for(work, keep_days=1).checkpoint()
    assert await store_for(lasting).changed(kept.name, kept.name) == []
    with pytest.raises(UndoError, match="no longer kept"):
        await store_for(other).changed(old.name, old.name)


async def test_a_workspace_that_cannot_be_covered_is_refused_with_the_reason(work, monkeypatch):
    write_tree(work, {f"f{number}": b"x" * 100_000 for number in range(10)})
    refusals = {
        "project's folder": store_for(work, env={"HOME": str(work)}),
        "Install git": store_for(work, env={"PATH": str(work)}),
        "max_store_bytes": store_for(work, max_store_bytes=2**20),
        "may not read": store_for(work, deny=(str(work),)),
    }
    for reason, store in refusals.items():
        with pytest.raises(TriodeError, match=reason):
            await store.checkpoint()
    monkeypatch.setattr(capture, "MAX_NEW_FILES", 5)
    with pytest.raises(UndoError, match="too many"):
        await store_for(work).checkpoint()
    assert stored_bytes(work) < 2**12


async def test_a_checkpoint_that_hangs_is_given_up_and_not_tried_again_at_once(work, monkeypatch):
    monkeypatch.setattr(store_module, "CHECKPOINT_SECONDS", 0.3)
    monkeypatch.setattr(store_module, "_SLOW_SECONDS", 0.1)
    os.mkfifo(work / ".gitignore")
    store = store_for(work)
    for _ in range(2):
        with pytest.raises(UndoError, match="took over"):
            await store.checkpoint()
        (work / ".gitignore").unlink(missing_ok=True)


async def test_the_app_servers_token_file_is_neither_stored_nor_shown(work):
    write_tree(work, {"token": b"first secret\n"})
    store = store_for(work, secrets=(work / "token",))
    before = await store.checkpoint()
    write_tree(work, {"token": b"second secret\n", "made": b""})
    after = await store.checkpoint()
    assert "secret" not in await store.diff(before.name, after.name)
    assert (await undo(store, before, after)).restored == ("made",)
    blob = git(work, "hash-object", "token").decode().strip()
    assert not list((work.parent / "user/.triode").rglob(blob[2:]))
