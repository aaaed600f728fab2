"""Reversing a command's journal gives back the tree, with nothing of the user's own undone."""

import os
import random
import sys
from contextlib import closing
from pathlib import Path

import pytest
import trio

from tests.support import file_calls
from tests.support.file_calls import snapshot
from tests.support.sandbox import CONFINED, read_all, read_until
from triode.actors.supervisor.journal import JournalWriter
from triode.actors.supervisor.messages import JournalSpec
from triode.actors.undo.disk import RealDisk
from triode.actors.undo.restore import Restore
from triode.actors.undo.store import read_log
from triode.pipeline.undo.steps import inverse

pytestmark = pytest.mark.parametrize("backend", CONFINED)

SEEDS = range(15 * int(os.getenv("TRIODE_TEST_FUZZ", "1")))
RANDOM_CALLS = f"NO_TREE=1 JOURNALLED=1 {sys.executable} -IS {file_calls.__file__}"


def journal(machine, name="turn"):
    return JournalSpec(
        bytes(machine.home / ".triode/undo" / name), bytes(machine.work), None, 2**30
    )


@pytest.fixture(autouse=True)
def home(machine):
    (machine.home / ".triode").mkdir(exist_ok=True)


def steps_of(spec):
    return read_log(Path(os.fsdecode(spec.folder))).steps()


def reverse(machine):
    # How a file was left is not known if it lies in a folder that may not be searched.
    restore = Restore(lambda *sides: None, takes_unknown=True)
    with closing(JournalWriter(journal(machine, "undo"))) as writer:
        restore.run(inverse(steps_of(journal(machine))), RealDisk(writer, lambda: None))
    assert not [outcome for outcome in restore.outcomes if outcome.reason]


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
        process = await session.spawn(script, journal=journal(machine))
        assert (await read_all(process), await process.wait()) == ("", 0)
        reverse(machine)
    assert snapshot(machine.work) == before


@pytest.mark.parametrize("seed", range(2))
async def test_a_killed_command_is_reversed_and_the_users_work_is_kept(machine, backend, seed):
    for number in range(3):
        populate(machine.work / str(number) / "inner", random.Random(seed + number))
    notes = machine.write("work/notes", "old")
    before = snapshot(machine.work)
    workers = "".join(f"{RANDOM_CALLS} 1000000 {number} & " for number in range(3))
    async with machine.session(backend) as session:
        process = await session.spawn(f"trap '' TERM; {workers} wait", journal=journal(machine))
        async with trio.open_nursery() as nursery:
            await read_until(process, "mkdirat")
            nursery.start_soon(read_all, process)
            notes.write_text("saved meanwhile")
            new = machine.write("work/new", "made meanwhile")
            log = machine.home / ".triode/undo/turn/log"
            while not log.exists() or log.stat().st_size < 20_000 * (seed + 1):  # noqa: ASYNC110
                await trio.sleep(0.01)
            await process.aclose()
        reverse(machine)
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
        "rm a; chmod 600 twin; ln d/f a",
        "rm twin; chmod 600 a; ln a twin",
        "mkdir t; echo new > t/f; ln t/f g; echo more >> g; mv t e",
        "exec 7> b; rmdir b; echo more >&7",
        "exec 7>> a; ln a b; echo more >&7; rm b",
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
        process = await session.spawn(script, journal=journal(machine))
        await read_all(process)
        assert snapshot(machine.work) != before
        reverse(machine)
    assert snapshot(machine.work) == before


async def test_a_file_that_the_user_puts_in_place_of_the_commands_is_saved(machine, backend):
    async with machine.session(backend) as session:
        script = "echo theirs > f; echo made; until [ -e go ]; do sleep 0.01; done; rm f"
        process = await session.spawn(script, journal=journal(machine))
        await read_until(process, "made")
        os.rename(machine.write("work/draft", "mine"), machine.work / "f")
        machine.write("work/go")
        await read_all(process)
        assert Path(steps_of(journal(machine))[-1].before.content).read_text() == "mine"


async def test_a_file_joins_a_name_that_the_user_gave_it_between_two_changes(machine, backend):
    file = machine.write("work/a", "old")
    async with machine.session(backend) as session:
        await session.run(": 3<> a", journal=journal(machine))
        os.link(file, twin := machine.work / "twin")
        await session.run("rm a", journal=journal(machine))
    reverse(machine)
    assert file.samefile(twin)


async def test_a_name_leaves_a_file_with_the_same_content(machine, backend):
    file, other = (machine.write(f"work/{name}", "same") for name in "ab")
    async with machine.session(backend) as session:
        await session.run("rm a; ln b a", journal=journal(machine))
    reverse(machine)
    assert not file.samefile(other)


async def test_a_file_that_is_saved_by_way_of_a_backup_and_then_moved_is_one_file(machine, backend):
    machine.write("work/a", "old")
    async with machine.session(backend) as session:
        await session.run("mv a a~; echo new > a; rm a~; mv a b", journal=journal(machine))
    edit, move = steps_of(journal(machine))
    assert (edit.before.size, edit.after.size) == (3, 4) and edit.path == move.source


async def test_a_file_that_only_got_a_new_time_may_be_removed_or_replaced(machine, backend):
    removed, replaced = (machine.write(f"work/{name}", "old") for name in "ab")
    async with machine.session(backend) as session:
        await session.run("touch -h -d 2001-01-01 a b", journal=journal(machine))
    assert len(steps_of(journal(machine))) == 2
    removed.unlink()
    replaced.unlink()
    replaced.mkdir()
    reverse(machine)
    assert not removed.exists() and replaced.is_dir()


async def test_a_command_can_neither_read_nor_write_a_journal(machine, backend):
    machine.write("work/a", "SECRET")
    folder = os.fsdecode(journal(machine).folder)
    script = f"rm a; cat {folder}/*; flock {folder}/log cat /dev/fd/3; echo forged >> {folder}/log"
    async with machine.session(backend) as session:
        result = await session.run(script, journal=journal(machine))
    assert result.status and "SECRET" not in result.output and "begin" not in result.output
    assert "forged" not in Path(folder, "log").read_text()


async def test_a_removed_file_is_saved_without_a_copy(machine, backend):
    inode = machine.write("work/a", "old").stat().st_ino
    async with machine.session(backend) as session:
        await session.run("rm a", journal=journal(machine))
    (removal,) = steps_of(journal(machine))
    assert os.stat(removal.before.content).st_ino == inode


async def test_commands_that_write_one_file_at_once_are_reversed(machine, backend):
    file = machine.write("work/f", "old\n")
    script = "for n in $(seq 100); do echo $n >> f || exit; done"
    async with machine.session(backend) as session:
        both = [await session.spawn(script, journal=journal(machine)) for _ in range(2)]
        assert [await process.wait() for process in both] == [0, 0]
    reverse(machine)
    assert file.read_text() == "old\n"
