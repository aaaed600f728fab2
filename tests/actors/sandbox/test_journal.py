"""Reversing a command's journal gives back the tree, with nothing of the user's own undone."""

import os
import random
import shutil
import stat
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest
import trio

from tests.support import file_calls
from tests.support.file_calls import snapshot
from tests.support.sandbox import CONFINED, read_all, read_until
from triode.actors.supervisor import linux
from triode.actors.supervisor.journal import read_journal

pytestmark = pytest.mark.parametrize("backend", CONFINED)

SEEDS = range(15 * int(os.getenv("TRIODE_TEST_FUZZ", "1")))
RANDOM_CALLS = f"NO_TREE=1 {sys.executable} -IS {file_calls.__file__}"


def reverse(changes):
    saved = {change.file: change.saved for change in changes if change.saved}
    first_modes = {change.file: change.old_mode for change in reversed(changes)}
    for change in reversed(changes):
        with reachable(change.path), reachable(change.source or ""):
            reverse_one(change, first_modes.get(change.file), saved.get(change.file))


def reverse_one(change, first_mode, saved):
    match change.action:
        case "create":
            remove(change.path)
        case "link":  # The file may have been changed under the name that now goes.
            remove(change.path)
            restore(change.source, first_mode, saved)
        case "write" | "mode":
            restore(change.path, change.old_mode, change.saved)
        case "exchange":
            linux.call("renameat2", -100, *paths_of(change), 2)
        case "rename":
            os.rename(change.path, change.source)
    if change.action in ("remove", "rename") and change.old_mode:
        recreate(change.path, change.old_mode, change.saved)


@contextmanager
def reachable(path):
    """Through a descriptor, a command can work below a folder that may not be searched."""
    with ExitStack() as afterwards:
        for folder in reversed(Path(path).parents):
            if not os.access(folder, os.X_OK, effective_ids=True):
                afterwards.callback(folder.chmod, mode := folder.stat().st_mode)
                folder.chmod(mode | stat.S_IXUSR)
        yield


def paths_of(change):
    return os.fsencode(change.path), -100, os.fsencode(change.source)


def remove(path):
    (os.rmdir if stat.S_ISDIR(os.lstat(path).st_mode) else os.unlink)(path)


def restore(path, mode, saved):
    if path and not os.path.islink(path):
        if saved:
            os.chmod(path, 0o600)
            shutil.copyfile(saved, path)
        if mode:
            os.chmod(path, mode)


def recreate(path, mode, saved):
    if stat.S_ISLNK(mode):
        os.symlink(Path(saved).read_bytes() if saved else "made by the command", path)
    else:
        os.mkdir(path) if stat.S_ISDIR(mode) else os.mknod(path, mode)
        restore(path, mode, saved)


def populate(folder, chance, depth=0):
    folder.mkdir(parents=True)
    for name in file_calls.NAMES:
        kind, path = chance.choice("ffddl-" if depth < 2 else "fl--"), folder / name
        if kind == "f":
            path.write_bytes(chance.randbytes(chance.randrange(40)))
            path.chmod(chance.choice([0o644, 0o644, 0o755, 0o444, 0o200]))
        elif kind == "d":
            populate(path, chance, depth + 1)
        elif kind == "l":
            path.symlink_to(chance.choice(file_calls.NAMES))


async def test_reversing_random_calls_restores_the_tree(machine, backend):
    for seed in SEEDS:
        populate(machine.work / str(seed) / "inner", random.Random(seed))
    before = snapshot(machine.work)
    async with machine.session(backend) as session:
        script = f"{RANDOM_CALLS} 200 {' '.join(map(str, SEEDS))} > /dev/null"
        process = await session.spawn(script, journal="content")
        assert (await read_all(process), await process.wait()) == ("", 0)
        changes = read_journal(process.journal)
        assert len({change.action for change in changes}) == 7
        reverse(changes)
    assert snapshot(machine.work) == before


@pytest.mark.parametrize("seed", range(2))
async def test_a_killed_command_is_reversed_and_the_users_work_is_kept(machine, backend, seed):
    for number in range(3):
        populate(machine.work / str(number) / "inner", random.Random(seed + number))
    notes = machine.write("work/notes", "old")
    before = snapshot(machine.work)
    workers = "".join(f"{RANDOM_CALLS} 1000000 {number} & " for number in range(3))
    async with machine.session(backend) as session:
        process = await session.spawn(f"trap '' TERM; {workers} wait", journal="content")
        async with trio.open_nursery() as nursery:
            await read_until(process, "mkdirat")
            nursery.start_soon(read_all, process)
            notes.write_text("saved meanwhile")
            new = machine.write("work/new", "made meanwhile")
            while len(read_journal(process.journal)) < 100 * (seed + 1):  # noqa: ASYNC110
                await trio.sleep(0.01)
            await process.aclose()
        reverse(read_journal(process.journal))
    mine = {str(path): snapshot(path)[str(path)] for path in (notes, new)}
    assert snapshot(machine.work) == before | mine
    assert notes.read_text() == "saved meanwhile"


@pytest.mark.parametrize(
    "script",
    [
        "mv a $TMPDIR; echo more >> $TMPDIR/a; mv d $TMPDIR; rm -r $TMPDIR/d",
        "ln a $TMPDIR/a && echo more >> $TMPDIR/a; echo new > $TMPDIR/n; mv $TMPDIR/n a",
        "ln a b; echo more >> b; chmod 600 b; rm b",
        "echo more >> twin",
        "exec 7< a; rm a; echo more >> /dev/fd/7",
        "unlink a/; rmdir a; mv -T d a; echo more >> a",
        "cd d; git init -q; git config user.name someone; git add .; git commit -qm first",
        "sed -i s/old/new/ a d/f; cp -p d/f twin; chmod -R go-r .",
    ],
)
async def test_other_ways_to_change_a_file_are_reversed(machine, backend, script):
    machine.write("work/a", "old")
    os.link(machine.write("work/d/f", "old too", 0o755), machine.work / "twin")
    before = snapshot(machine.work)
    async with machine.session(backend) as session:
        process = await session.spawn(script, journal="content")
        await read_all(process)
        assert snapshot(machine.work) != before
        reverse(read_journal(process.journal))
    assert snapshot(machine.work) == before


async def test_a_file_that_the_user_puts_in_place_of_the_commands_is_saved(machine, backend):
    async with machine.session(backend) as session:
        script = "echo theirs > f; echo made; until [ -e go ]; do sleep 0.01; done; rm f"
        process = await session.spawn(script, journal="content")
        await read_until(process, "made")
        os.rename(machine.write("work/draft", "mine"), machine.work / "f")
        machine.write("work/go")
        await read_all(process)
        assert Path(read_journal(process.journal)[-1].saved).read_text() == "mine"


async def test_each_command_has_its_own_paths_and_saves_content_only_on_request(machine, backend):
    machine.write("work/a", "old")
    scripts = ["echo 1 >> a; echo 2 >> a; cat a; touch $TMPDIR/t .triode", "mkdir d; mv d e"]
    async with machine.session(backend) as session:
        first, second = [await session.spawn(script, journal="paths") for script in scripts]
        plain = await session.spawn("touch b")
        for process in (first, second, plain):
            await read_all(process)
        a, d, e = (str(machine.work / name) for name in "ade")
        assert [change[:3] for change in read_journal(first.journal)] == [("write", a, None)]
        assert [change[:3] for change in read_journal(second.journal)] == [
            ("create", d, None),
            ("rename", e, d),
        ]
        assert (os.listdir(first.journal), plain.journal) == (["log"], None)
