"""Turns and a user change one tree at random, and undo leaves exactly what the user did.

Each round has its own folder and seed. In a *plain* round the user does only what has a meaning
without the turns, and does it to a second tree too, which undo must then arrive at. In a *wild*
round the user does anything, and no line that the user wrote may be lost.

TRIODE_TEST_UNDO_ROUNDS sets the number of rounds, and TRIODE_TEST_UNDO_SEED the first seed.
"""

import itertools
import os
import queue
import random
import re
import shutil
import signal
from collections import defaultdict
from contextlib import closing, suppress
from pathlib import Path

import pytest
import trio

from tests.support.embedded import drive
from tests.support.model.calls import patch, run
from tests.support.sandbox import CONFINED
from tests.support.trees import write
from tests.support.waiting import PATIENCE
from triode.actors.supervisor.journal import JournalWriter
from triode.actors.system.trees import remove_tree
from triode.pipeline.errors import TriodeError
from triode.pipeline.protocol.requests import JobsClean, ThreadRedo, ThreadUndo, UndoOptions

ROUNDS = int(os.getenv("TRIODE_TEST_UNDO_ROUNDS", "24"))
FIRST_SEED = int(os.getenv("TRIODE_TEST_UNDO_SEED", "0"))
ROUNDS_PER_THREAD = 20
NAMES = ["a", "b", "c", "d", "e.log", ".env", "node_modules"]
BY_USER = re.compile(rb"user-\d+\n")
numbers = itertools.count()


def text(author):
    """Turns edit the first line and the user appends, so the two always merge."""
    return f"top\n1\n2\n3\n{author}-{next(numbers)}\n"


def scan(root):
    """Each path below `root` with its directory entry, in order."""
    found, folders = {}, [("", root)]
    for start, folder in folders:
        with suppress(OSError), os.scandir(folder) as listed:
            for entry in listed:
                found[start + entry.name] = entry
                if is_folder(entry):
                    folders.append((f"{start}{entry.name}/", entry.path))
    return sorted(found.items())


def entries(root):
    return [name for name, _ in scan(root)]


def is_folder(entry):
    return entry.is_dir(follow_symlinks=False)


def is_file(entry):
    return entry.is_file(follow_symlinks=False)


def read(path):
    with open(path, "rb", 0) as file:
        return file.read()


def snapshot(root):
    """Each path's mode and content, and for a file all of its names."""
    states, names = {}, defaultdict(list)
    for name, entry in scan(root):
        status = entry.stat(follow_symlinks=False)
        content = read(entry) if is_file(entry) else entry.is_symlink() and os.readlink(entry)
        names[status.st_ino].append(name)
        states[name] = oct(status.st_mode), content, names[status.st_ino]
    return states


def users_lines(root):
    is_alone = root.is_file() and not root.is_symlink()
    files = [root] if is_alone else [entry for _, entry in scan(root) if is_file(entry)]
    return {line for file in files for line in BY_USER.findall(read(file))}


def below(name, top):
    return f"{name}/".startswith(f"{top}/")


class Shell:
    """A command that runs each line that it is sent."""

    def __init__(self, folder):
        orders, answers = (folder / f"{kind}-{next(numbers)}" for kind in ("orders", "answers"))
        for fifo in (orders, answers):
            os.mkfifo(fifo)
        self._orders, self._answers = (os.open(fifo, os.O_RDWR) for fifo in (orders, answers))
        self.script = f'while read -r line; do eval "$line"; echo $? > {answers}; done < {orders}'

    def send(self, line):
        os.write(self._orders, f"{line}\n".encode())

    async def do(self, line):
        self.send(line)
        with trio.fail_after(PATIENCE):
            await trio.lowlevel.wait_readable(self._answers)
        assert os.read(self._answers, 100) == b"0\n", line

    def close(self):
        os.close(self._orders)
        os.close(self._answers)


class Round:
    def __init__(self, harness, thread, model, seed):
        self.harness, self.thread, self.model = harness, thread, model
        global numbers
        numbers = itertools.count(seed * 10_000)
        self.chance = random.Random(seed)
        self.is_wild = self.chance.random() < 0.4
        self.work, self.shadow = harness.work / f"r{seed}", harness.temp / f"r{seed}"
        self.touched = set()  # What the turns have changed, by present path.
        self.frozen = set()  # What the user cannot edit in a way that has one right outcome.
        self.copied = set()  # The user's lines to which a turn has given a second place.
        self.removed = set()  # The lines that the user deleted, even if a turn had copied them.
        self.done = []
        self.populate("", 0)
        for name in self.chance.sample(files := self.files(), min(len(files), 1)):
            for root in (self.work, self.shadow):
                os.link(root / name, root / "twin")
        # The path of each thing in the second tree. What a turn has made has none.
        self.origin = {name: name for name in ("", *entries(self.work))}
        self.lines = users_lines(self.work)

    def populate(self, folder, depth):
        for root in (self.work, self.shadow):
            (root / folder).mkdir()
        if depth and self.chance.random() < 0.2:
            for root in (self.work, self.shadow):
                write(root / folder / ".git/HEAD", "ref: refs/heads/main\n")
        for name in (os.path.join(folder, name) for name in NAMES):
            kind = self.chance.choice("fffdl--" if depth < 2 else "f---")
            content, mode = text("user"), self.chance.choice([0o644, 0o600, 0o755])
            if kind == "d":
                self.populate(name, depth + 1)
            for root in (self.work, self.shadow):
                if kind == "f":
                    write(root / name, content).chmod(mode)
                elif kind == "l":
                    (root / name).symlink_to("nowhere")

    def names(self, is_wanted=bool):
        found = (name for name, entry in scan(self.work) if is_wanted(entry))
        return [name for name in found if ".git" not in name.split("/")]

    def files(self):
        return self.names(is_file)

    def free_name(self, folders=None):
        folder = self.chance.choice(folders or ["", *self.names(is_folder)])
        free = [name for name in NAMES if not os.path.lexists(self.work / folder / name)]
        return os.path.join(folder, self.chance.choice(free or [f"n{next(numbers)}"]))

    def twins(self, name):
        if (self.work / name).stat().st_nlink == 1:
            return {name}
        return {other for other in self.files() if (self.work / other).samefile(self.work / name)}

    def touch(self, *names):
        files = self.files()
        for name in (file for file in files for top in names if below(file, top)):
            if len(twins := self.twins(name)) > 1 or "node_modules" in name:
                self.frozen |= twins
                self.touched |= twins
        self.touched.update(names)

    def part(self, file):
        """A turn puts a copy in the file's place, while any other names keep the original."""
        if len(self.twins(file)) > 1:
            self.copied |= users_lines(self.work / file)

    def forget(self, top):
        self.origin = {name: old for name, old in self.origin.items() if not below(name, top)}

    def rename(self, old, new):
        def moved(name):
            return new + name[len(old) :] if below(name, old) else name

        self.forget(new)
        self.origin = {moved(name): origin for name, origin in self.origin.items()}
        self.touched |= set(map(moved, self.touched))
        self.frozen |= set(map(moved, self.frozen))

    def command(self):
        """A random line for a turn's shell."""
        chance, new = self.chance, self.free_name()
        file = chance.choice(self.files() or [None])
        thing = chance.choice(self.names() or [None])
        other = chance.choice([new, new, *chance.sample(self.files(), bool(file))])
        stamp, kind = f"turn-{next(numbers)}", chance.randrange(16) if file else 0
        if kind in (10, 11, 12) and (below(other, thing) or not (self.work / thing).is_file()):
            other = new
        if kind in (10, 11, 12, 13) and below(new, thing):
            kind = 0
        has_repository = thing and any((self.work / thing).glob("**/.git"))
        match kind:
            case 0:
                self.touch(new)
                made = [f"printf {text('turn')!r} > {new}", f"mkdir {new}", f"ln -s x {new}"]
                return chance.choice([*made, f"mkdir t && echo {stamp} > t/f && mv t {new}"])
            case 1 | 2:
                self.touch(file)
                return f'x=$(sed "1s/.*/{stamp}/" {file}) && echo "$x" > {file}'
            case 3:
                self.touch(file)
                self.part(file)
                return f"sed -i 1s/.*/{stamp}/ {file}"
            case 4:
                self.touch(file)
                self.part(file)
                return f"mv {file} t && sed 1s/.*/{stamp}/ t > {file} && rm t"
            case 5:
                self.touch(file)
                return f"chmod {chance.choice(['600', '640', '755'])} {file} && touch {file}"
            case 6:
                self.touch(file, new)
                self.frozen |= {file, new}
                self.copied |= users_lines(self.work / file)
                return f"ln {file} {new}"
            case 7:
                self.touch(file)
                self.frozen.add(file)
                return f"echo {stamp} > {file}"
            case 8 | 9:
                self.touch(thing)
                self.forget(thing)
                return f"rm -r {thing}" if kind == 8 else f"mv {thing} $(mktemp -d)"
            case 10 | 11 | 12 if other == new or other not in self.twins(thing):
                self.touch(thing, other)
                self.rename(thing, other)
                if "node_modules" in other:
                    self.frozen |= {name for name in self.origin if below(name, other)}
                by_way_of_folder = f"mkdir t && mv {thing} t/x && mv -T t/x {other} && rmdir t"
                return by_way_of_folder if kind == 12 else f"mv -T {thing} {other}"
            case 13 if not has_repository:
                self.touch(new)
                self.copied |= users_lines(self.work / thing)
                return f"cp -a {thing} {new}"
            case 14:
                self.touch(new)
                return f"echo {stamp} > $TMPDIR/t && mv $TMPDIR/t {new}"
        return f"cat {file} > /dev/null && : 3<> {file}"

    def patch(self):
        file, new = self.chance.choice(self.files() or [None]), self.free_name()
        kind, start = self.chance.randrange(4) if file else 0, f"{self.work.name}/"
        lines = (self.work / file).read_text().splitlines() if file else []
        if kind == 0 or not lines:
            self.touch(new)
            return f"*** Add File: {start}{new}/made\n+turn"
        self.touch(file)
        if kind == 1:
            self.forget(file)
            return f"*** Delete File: {start}{file}"
        move = f"*** Move to: {start}{new}\n" * (kind == 2)
        if move:
            self.part(file)
            self.touch(new)
            self.rename(file, new)
        return f"*** Update File: {start}{file}\n{move}-{lines[0]}\n+turn-{next(numbers)}"

    def user_acts(self):
        if self.chance.random() >= 0.45:
            return
        before = users_lines(self.work)
        self.user_operation()
        while self.chance.random() < 0.45:
            self.user_operation()
        after = users_lines(self.work)
        self.lines = (self.lines | after) - (before - after)

    def user_operation(self):
        chance, wild = self.chance, self.is_wild
        own = [name for name in self.files() if wild or name in self.origin]
        own = [name for name in own if wild or name not in self.frozen]
        changed = [name for name in own if name in self.touched]
        free = [
            name
            for name in self.names()
            if wild or not any(below(name, top) or below(top, name) for top in self.touched)
        ]
        folders = ["", *(name for name in self.names(is_folder) if wild or name in self.origin)]
        kind = chance.choice(
            ["append", "append", "save", "create", "remove", "mode", "move", "link"]
        )
        choices = (changed or own) if kind in ("append", "save") and chance.random() < 0.7 else own
        name = chance.choice((choices if kind in ("append", "save") else free) or [None])
        folder = chance.choice(
            folders if wild or kind == "create" else [os.path.dirname(name or "")]
        )
        folder = folder if wild or folder in self.origin else ""
        base = os.path.basename(self.free_name([folder])) if wild else f"u{next(numbers)}"
        line, mode = f"user-{next(numbers)}\n", chance.choice([0o700, 0o744])
        if name is None or (kind == "link" and name not in self.files()) or below(folder, name):
            kind = "create"
        self.done.append(f"user: {kind} {name} {folder}/{base}")
        places = [(self.work, name, folder)]
        if not wild:
            places.append((self.shadow, self.origin.get(name), self.origin[folder]))
        for root, path, parent in places:
            path, new = root / (path or ""), root / parent / base
            if kind == "create":
                new.write_text(f"top\n1\n2\n3\n{line}")
            elif kind == "append":
                with path.open("a") as file:
                    file.write(line)
            elif kind == "save":
                write(new, path.read_text() + line).chmod(path.stat().st_mode)
                new.replace(path)
            elif kind == "remove":
                if not path.is_symlink():
                    self.removed |= users_lines(path)
                remove_tree(path)
            elif kind == "move":
                path.rename(new)
            elif kind == "link":
                os.link(path, new)
            elif not path.is_symlink():
                path.chmod(mode)
        if not wild:
            self.origin |= self.origins_below(folder, base)
            if kind in ("remove", "move"):
                self.forget(name)

    def origins_below(self, folder, base):
        top, there = os.path.join(folder, base), os.path.join(self.origin[folder], base)
        return {n: there + n[len(top) :] for n in entries(self.work) if below(n, top)}

    async def turn(self, number, job):
        """Returns the job that it leaves running, if it does."""
        chance, model = self.chance, self.model
        await self.thread.start(f"turn {number}")
        await model.asked()
        # So that each turn has something to undo, whatever else comes of it.
        await model.reply(patch(f"*** Add File: {self.work.name}-turn-{number}\n+made"))
        for _ in range(chance.randint(1, 3)):
            self.user_acts()
            if job:
                await job.do(f"echo {next(numbers)} >> {self.work}-job")
            if chance.random() < 0.3:
                self.done.append(body := self.patch())
                await model.reply(patch(body))
            elif not await self.run_command():
                return None
        if not job and number == 0 and chance.random() < 0.1:
            job = Shell(self.harness.work.parent / "fifos")
            await model.reply(run(job.script, yield_time_ms=1))
        await model.reply("Done.", is_last=True)
        await self.thread.end()
        return job

    async def run_command(self):
        """False if the turn was interrupted."""
        with closing(Shell(self.harness.work.parent / "fifos")) as shell:
            script = run(shell.script, workdir=self.work.name, yield_time_ms=600_000)
            await self.model.reply(script, is_last=True)
            for _ in range(self.chance.randint(1, 6)):
                self.done.append(line := self.command())
                await shell.do(line)
                is_suspended = self.chance.random() < 0.03
                processes = self.harness.processes("bash") if is_suspended else []
                for number in (signal.SIGSTOP, signal.SIGCONT):
                    for process in processes:
                        with suppress(Exception):
                            process.send_signal(number)
                    if number == signal.SIGSTOP:
                        self.user_acts()
            ending = self.chance.choice(["exit"] * 6 + ["kill -9 $$", "interrupt"])
            if ending == "interrupt":  # It is stopped somewhere in the midst of its writes.
                shell.send("while :; do mkdir s; echo x > s/f; mv s s2; rm -r s2; done")
                await trio.sleep(self.chance.random() / 50)
                await self.thread.interrupt()
                for name in ("s", "s2"):
                    self.touch(name)
                return False
            shell.send(ending)
            await self.model.asked()
            return True

    async def reverse(self, kind, monkeypatch):
        """Now and then it is cut short at some record, as by a kill, and then run again."""
        if self.chance.random() < 0.3:
            left, append = iter(range(self.chance.randrange(12))), JournalWriter.append

            def append_or_die(writer, *records):
                if next(left, None) is None:
                    raise TriodeError("killed")
                append(writer, *records)

            with monkeypatch.context() as patched:
                patched.setattr(JournalWriter, "append", append_or_die)
                try:
                    return await self.thread.call(
                        kind(self.thread.id, None, UndoOptions(skip=True))
                    )
                except TriodeError as error:
                    assert "killed" in str(error)
        before = snapshot(self.work)
        plan = await self.thread.call(kind(self.thread.id, None, UndoOptions(dry_run=True)))
        assert snapshot(self.work) == before
        result = await self.thread.call(kind(self.thread.id, None, UndoOptions(skip=True)))
        assert plan.whole == result.whole or (self.is_wild and self.frozen)
        assert plan.files == result.files or self.is_wild
        return result

    async def play(self, monkeypatch):
        turns, job = self.chance.choice([1, 1, 2, 3]), None
        for number in range(turns):
            job = await self.turn(number, job) or job
            self.user_acts()
            if any(os.path.lexists(self.work / name) for name in ("s", "s2")):
                turns = number + 1
                break
        if job:
            await self.thread.call(JobsClean(self.thread.id))
            job.close()
        by_job = Path(f"{self.work}-job")
        has_job_written, last, present = (
            by_job.exists(),
            snapshot(self.work),
            users_lines(self.work),
        )
        for _ in range(2):
            for number in reversed(range(turns)):
                assert by_job.exists() == has_job_written
                result = await self.reverse(ThreadUndo, monkeypatch)
                assert result.turns[0].prompt == f"turn {number}"
                assert self.is_wild or result.whole, str([f for f in result.files if f.reason])
            assert not by_job.exists()
            if not self.is_wild:
                assert snapshot(self.work) == snapshot(self.shadow)
            elif lost := self.lines - (self.removed & self.copied) - users_lines(self.work):
                assert lost <= users_lines(self.harness.home / "undo")
            assert present - self.copied <= users_lines(self.work)
            for _ in range(turns):
                result = await self.reverse(ThreadRedo, monkeypatch)
                assert result.whole, str([f for f in result.files if f.reason])
            assert snapshot(self.work) == last
        for folder in (self.work, self.shadow):
            shutil.rmtree(folder)


class Replies:
    """Lets a test choose each of the model's replies once the request for it has come."""

    def __init__(self, model):
        self._asked, self._replies = queue.Queue(), queue.Queue()
        model.always(self._wait)

    def _wait(self, request):
        self._asked.put(request)
        return self._replies.get(timeout=PATIENCE)

    async def asked(self):
        await trio.to_thread.run_sync(self._asked.get, True, PATIENCE)

    async def reply(self, reply, is_last=False):
        self._replies.put(reply)
        if not is_last:
            await self.asked()


@pytest.mark.timeout(180 + ROUNDS * 3)
@pytest.mark.parametrize("backend", CONFINED)
async def test_undo_leaves_exactly_what_the_user_did(harness, model, monkeypatch, request, backend):
    if backend == "bubblewrap":
        request.getfixturevalue("bubblewrap")
    (fifos := harness.work.parent / "fifos").mkdir()
    write(harness.work / ".gitignore", ".env\n*.log\nnode_modules\n")
    options = {"sandbox.backend": backend, "sandbox_workspace_write.writable_roots": [str(fifos)]}
    seeds = range(FIRST_SEED, FIRST_SEED + ROUNDS)[CONFINED.index(backend) :: len(CONFINED)]
    replies = Replies(model)
    for start in range(0, len(seeds), ROUNDS_PER_THREAD):
        async with drive(harness, allow_login_shell=False, **options) as thread:
            for seed in seeds[start : start + ROUNDS_PER_THREAD]:
                played = Round(harness, thread, replies, seed)
                try:
                    await played.play(monkeypatch)
                except BaseException as error:
                    error.add_note(
                        "\n".join([f"seed {seed}, wild: {played.is_wild}", *played.done])
                    )
                    raise
                model.requests.clear()
        for folder in (*harness.home.glob("undo/v2/*"), *fifos.iterdir()):
            remove_tree(folder)
