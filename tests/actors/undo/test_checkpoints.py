"""Where no journal sees the writes, checkpoints find them."""

import os
import random
import shutil
import subprocess
import time
from contextlib import asynccontextmanager, closing
from functools import partial

import psutil
import pytest
import trio

from tests.support.trees import contents, mode_of, write_tree
from tests.support.waiting import wait_until
from triode.actors.supervisor.journal import JournalWriter
from triode.actors.supervisor.messages import JournalSpec
from triode.actors.system.channels import gather
from triode.actors.system.clock import new_id
from triode.actors.system.git import Git
from triode.actors.undo.checkpoints import capture, comparison
from triode.actors.undo.checkpoints import seed as seed_module
from triode.actors.undo.checkpoints.comparison import Checkpoints
from triode.actors.undo.conclusion import conclude
from triode.actors.undo.reversal import Reversal
from triode.actors.undo.store import UndoStore
from triode.pipeline.config.schema import Config, SandboxConfig, Undo
from triode.pipeline.config.settings import Caller, Settings
from triode.pipeline.errors import TriodeError
from triode.pipeline.protocol.requests import UndoOptions
from triode.pipeline.undo.stack import TurnChanges
from triode.pipeline.undo.steps import UndoError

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


class Turn:
    def __init__(self, work, settings):
        self.settings, name = settings, new_id()
        limits = settings.config.undo
        folder = UndoStore(settings.caller.home).new_journal(work, name, limits.keep_days)
        self.spec = JournalSpec(bytes(folder), bytes(work), None, limits.max_store_bytes)
        self.changes = TurnChanges(name, str(work), [name])

    async def undo(self, undoing=True):
        async def record(entry):
            journals = self.changes.undone if entry.undone else self.changes.done
            journals += {entry.journal} - {"", *journals}

        reversal = Reversal(self.settings.caller, True, record)
        return await reversal.run([self.changes], undoing, UndoOptions(all=True))


@asynccontextmanager
async def watched(work, **options):
    """A turn whose changes are those that the block makes."""
    turn = Turn(work, settings_for(work, **options))
    with closing(Checkpoints(turn.settings)) as checkpoints:
        with closing(JournalWriter(turn.spec)) as journal:
            await checkpoints.take_first(journal)
        yield turn
        turn.result = await conclude(turn.spec, turn.settings, checkpoints)


async def test_later_edits_are_merged_or_reported(work):
    write_tree(work, {"merged": TEN_LINES, "clash": TEN_LINES, "binary": b"\0a", "gone": b"old"})
    edited = TEN_LINES.replace(b"line 1", b"model")
    async with watched(work) as turn:
        write_tree(work, {"merged": edited, "clash": edited, "binary": b"\0b", "made": b"model"})
        (work / "gone").unlink()
    mine = {
        "clash": edited.replace(b"model", b"user"),
        "binary": b"\0c",
        "made": b"u",
        "gone": b"u",
    }
    write_tree(work, mine | {"merged": edited.replace(b"line 8", b"user")})
    reverted = await turn.undo()
    assert (reverted.restored, reverted.conflicts) == (("merged",), tuple(sorted(mine)))
    assert contents(work) == mine | {"merged": TEN_LINES.replace(b"line 8", b"user")}


@pytest.mark.parametrize("delay", [0, 1.2])
async def test_modes_come_back_exactly(work, delay):
    modes = {"a": 0o644, "b": 0o644, "c": 0o644, "key": 0o600, "run": 0o750, "shared": 0o664}
    write_tree(work, dict.fromkeys(modes, b"x"))
    await trio.sleep(delay)
    async with watched(work):
        for name, mode in modes.items():
            (work / name).chmod(mode)
    async with watched(work) as turn:
        for name in ("key", "run", "a"):
            (work / name).unlink()
        (work / "shared").chmod(0o666)
        (work / "b").chmod(0o755)
    await turn.undo()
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
    chance = random.Random(seed)
    scramble(work, chance)
    if seed % 2:
        commit(work, {"tracked": b"x"})
    old = contents(work, skip=".git")
    async with watched(work) as turn:
        scramble(work, chance)
    new = contents(work, skip=".git")
    for undoing, expected in [(True, old), (False, new), (True, old)]:
        assert (await turn.undo(undoing)).whole
        assert contents(work, skip=".git") == expected
    git(work, "apply", stdin=turn.result.diff.encode())
    assert contents(work, skip=".git") == new


async def test_what_is_not_covered_is_named(work):
    commit(work, {".gitignore": b"*.log\nout/\n", "forced.log": b"tracked"})
    write_tree(work.parent, {"user/.config/git/ignore": b"*.swp\n"})
    write_tree(work, {"logs/a.log": b"x", "out/x": b"x", "a.swp": b"x", "big": b"x" * 200})
    async with watched(work, max_file_bytes=100) as turn:
        await trio.sleep(0.02)
        changed = ["logs/a.log", "logs/new", "forced.log", "out/y", "a.swp", "big"]
        write_tree(work, dict.fromkeys(changed, b"changed"))
    reverted = await turn.undo()
    assert reverted.uncovered == ("a.swp", "big", "logs/a.log", "out")
    assert reverted.restored == ("forced.log", "logs/new")


async def test_what_is_new_and_not_covered_is_deleted_unless_it_was_moved_there(work):
    commit(work, {".gitignore": b"*.log\nout/\nkept/\ndata/\n"})
    write_tree(work, {"data/deep/only": b"copy"})
    if not comparison._birth(str(work)):
        pytest.skip("the file system does not record when a file was made")
    await trio.sleep(0.02)
    async with watched(work, max_file_bytes=100) as turn:
        write_tree(work, {"a.log": b"x", "out/d/x": b"x", "big": b"x" * 200, "kept/x": b"x"})
        (work / "data/deep/only").rename(work / "kept/only")
    assert turn.result.unsaved() == [f"{work}/kept"]
    assert (await turn.undo()).restored == ("a.log", "big", "out/d/x")
    assert contents(work, skip=".git").keys() == {".gitignore", "kept/only", "kept/x"}
    assert not (work / "out").exists()


async def test_a_new_file_that_reuses_an_ignored_files_inode_is_no_rename(work):
    write_tree(work, {".gitignore": b"*.env\n", "gone.env": b"x", "moved.env": b"only copy"})
    if not comparison._birth(str(work)):
        pytest.skip("the file system does not record when a file was made")
    await trio.sleep(0.02)
    async with watched(work) as turn:
        (work / "gone.env").unlink()
        (work / "new").write_bytes(b"x")  # ext4 gives it the inode that has just been freed.
        (work / "moved.env").rename(work / "moved")
    assert (await turn.undo()).restored == ("new",)
    assert contents(work).keys() == {".gitignore", "moved"}


async def test_a_file_that_only_becomes_covered_is_not_deleted(work):
    write_tree(work, {".gitignore": b".env\n", ".env": b"SECRET", "small": b"s"})
    async with watched(work, max_file_bytes=100) as turn:
        write_tree(work, {".gitignore": b"", "small": b"x" * 200})
    assert "SECRET" not in turn.result.diff
    assert (await turn.undo()).restored == (".gitignore",)
    assert set(contents(work)) == {".gitignore", ".env", "small"}


async def test_hidden_files_and_a_home_in_the_workspace_are_neither_stored_nor_shown(work):
    write_tree(work, {"keys/a": b"SECRET 1", "token": b"SECRET 2"})
    hidden = {"deny": (str(work / "keys"),), "secrets": (work / "token",)}
    async with watched(work, env={"TRIODE_HOME": str(work / "home")}, **hidden) as turn:
        write_tree(work, {"keys/b": b"SECRET 3", "token": b"SECRET 4", "keysmith": b"ok"})
    assert len(turn.result.files) == 1 and "SECRET" not in turn.result.diff
    blob = git(work, "hash-object", "token").decode().strip()
    assert not list((work / "home").rglob(blob[2:]))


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
    async with watched(work, env={"PATH": f"{work}/bin:bin:{os.environ['PATH']}"}) as turn:
        write_tree(work, {"f": b"b\n"})
    assert "-a\r\n+b\n" in turn.result.diff
    await turn.undo()
    assert (work / "f").read_bytes() == b"a\r\n"
    assert not marker.exists()


async def test_undo_never_follows_a_link(work):
    write_tree(work.parent, {"work/d/f": b"old", "work/d/g": b"old", "outside/f": b"new"})
    async with watched(work) as turn:
        write_tree(work, {"d/f": b"new", "d/made": b"new"})
        (work / "d/g").unlink()
    write_tree(work.parent, {"outside/made": b"new"})
    shutil.rmtree(work / "d")
    (work / "d").symlink_to("../outside")
    assert (await turn.undo()).conflicts == ("d/f", "d/g")
    assert contents(work.parent / "outside") == {"f": b"new", "made": b"new"}


@pytest.mark.parametrize("cut_short", [False, True])
async def test_a_folder_that_becomes_a_link_while_git_reads_it_leaks_nothing(
    work, monkeypatch, cut_short
):
    write_tree(work.parent, {"keys/z": b"SECRET"})
    os.utime(work.parent / "keys/z", (1e9, 1e9))
    run = Git.__call__
    async with watched(work):
        pass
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
            async with watched(work):
                pass
    async with watched(work) as turn:
        shutil.rmtree(work / "d")
    await turn.undo()
    assert (work / "d/z").read_bytes() == b"public"


async def test_committed_content_is_borrowed_yet_outlives_the_repository(work):
    commit(work, {"noise": random.Random(0).randbytes(2**20), "d/f": b"old"})
    async with watched(work) as turn:
        write_tree(work, {"d/f": b"new"})
    assert stored_bytes(work) < 2**16
    shutil.rmtree(work / ".git")
    await turn.undo()
    assert (work / "d/f").read_bytes() == b"old"


async def test_a_first_checkpoint_reads_no_file_that_the_users_index_vouches_for(work, monkeypatch):
    commit(work, {"same": b"a", "d/same": b"b", "edited": b"c"})
    write_tree(work, {"edited": b"longer", "untracked": b"d"})
    read, run = [], Git.__call__

    async def watching(self, *arguments, stdin=b""):
        read.extend(stdin.split(b"\0")[:-1] if "--add" in arguments else ())
        return await run(self, *arguments, stdin=stdin)

    monkeypatch.setattr(Git, "__call__", watching)
    async with watched(work):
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
    old = contents(work, skip=".git")
    async with watched(work, max_file_bytes=100) as turn:
        for name in old.keys() - {"big", ".gitignore"}:
            (work / name).unlink()
    shutil.rmtree(work / ".git")
    await turn.undo()
    assert contents(work) == old
    assert mode_of(work / "private") == 0o600


async def test_content_that_is_pruned_during_a_turn_is_named(work):
    commit(work, {"f": b"old"})
    write_tree(work, {"g": b"old"})
    async with watched(work) as turn:
        write_tree(work, {"f": b"new", "g": b"new"})
        shutil.rmtree(work / ".git")
    assert f"{work}/f" in turn.result.unsaved() and "f" in (await turn.undo()).uncovered


@pytest.mark.parametrize("kind", ["sha256", "worktree"])
async def test_other_kinds_of_repository(work, kind):
    commit(work, {"f": b"old"}, *(["--object-format=sha256"] if kind == "sha256" else []))
    if kind == "worktree":
        git(work, "worktree", "add", "../linked")
        work = work.parent / "linked"
    async with watched(work) as turn:
        write_tree(work, {"f": b"new"})
    await turn.undo()
    assert contents(work, skip=".git") == {"f": b"old"}


async def test_a_cancelled_checkpoint_or_a_damaged_index_loses_nothing(work):
    children = psutil.Process().children()
    for number in range(15):
        write_tree(work, {f"f{number}": b"x"})
        (work / f"f{number}").chmod(0o600)
        with trio.move_on_after(number / 500):
            async with watched(work):
                pass
        assert psutil.Process().children() == children
    async with watched(work) as turn:
        [index] = (work.parent / "user").rglob("index")
        index.write_bytes(b"torn")
        index.with_suffix(".lock").touch()
        for path in work.iterdir():
            path.unlink()
    await turn.undo()
    assert [mode_of(path) for path in work.iterdir()] == [0o600] * 15


async def test_checkpoints_stay_near_the_cap_and_expire(work, monkeypatch):
    chance, home = random.Random(0), work.parent / "user/.triode"
    for _ in range(15):
        async with watched(work, max_store_bytes=2**20):
            write_tree(work, {"f": chance.randbytes(100_000)})
        shutil.rmtree(home / "undo/v2")
        assert stored_bytes(work) < 1.2 * 2**20
    (other := work.parent / "other").mkdir()
    later = time.time() + 15 * 24 * 3600
    monkeypatch.setattr(time, "time", lambda: later)
    async with watched(other):
        assert stored_bytes(work) < 2**14


async def test_a_workspace_that_cannot_be_covered_is_refused_with_the_reason(work, monkeypatch):
    write_tree(work, {f"f{number}": b"x" * 100_000 for number in range(10)})
    refusals = {
        "project's folder": {"env": {"HOME": str(work)}},
        "Install git": {"env": {"PATH": str(work)}},
        "max_store_bytes": {"max_store_bytes": 2**20},
        "may not read": {"deny": (str(work),)},
        "too many": {},
    }
    for reason, options in refusals.items():
        if not options:
            monkeypatch.setattr(capture, "MAX_NEW_FILES", 5)
        with pytest.raises(TriodeError, match=reason):
            async with watched(work, **options):
                pass
    assert stored_bytes(work) < 2**12


async def test_a_checkpoint_that_hangs_is_given_up_and_not_tried_again_at_once(work, monkeypatch):
    monkeypatch.setattr(comparison, "CHECKPOINT_SECONDS", 0.3)
    monkeypatch.setattr(comparison, "_SLOW_SECONDS", 0.1)
    (work / "d").mkdir()
    os.mkfifo(work / "d/.gitignore")
    for _ in range(2):
        with pytest.raises(UndoError, match="took over"):
            async with watched(work):
                pass
        (work / "d/.gitignore").unlink(missing_ok=True)
