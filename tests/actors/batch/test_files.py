"""A copy that a run has used is restored exactly, whatever the run did to it."""

import os
import random
import shutil
import tarfile
from contextlib import suppress

import pytest

from tests.support.trees import write_tree
from triode.actors.batch.files import CleanState, lay_over, restore
from triode.pipeline.errors import TriodeError

TREE = {f"{a}/{b}/{name}": f"{a}{b}{name}" for a in "ab" for b in "cd" for name in "xy"}


def state_of(root):
    def content(path):
        return os.readlink(path) if path.is_symlink() else path.is_file() and path.read_bytes()

    return {p.relative_to(root): (p.lstat().st_mode, content(p)) for p in root.rglob("*")}


def swap(one, other):
    aside = one.rename(one.with_name("aside"))
    other.rename(one)
    aside.rename(other)


def overwrite_unseen(one, other):
    before = one.stat()
    one.write_text("???")
    os.utime(one, ns=(before.st_atime_ns, before.st_mtime_ns))


OPERATIONS = [
    swap,
    overwrite_unseen,
    lambda one, other: one.replace(other),
    lambda one, other: one.chmod(0o700),
    lambda one, other: (one / "new").write_text("new"),
    lambda one, other: (one.unlink(), one.mkdir()),
    lambda one, other: (one.unlink(), one.hardlink_to(other)),
    lambda one, other: (shutil.rmtree(one), one.symlink_to(other)),
    lambda one, other: (shutil.rmtree(one), one.mkdir()),
]


@pytest.mark.parametrize("seed", range(5))
def test_restoring_gives_the_original(tmp_path, seed):
    dice, original, copy = random.Random(seed), tmp_path / "original", tmp_path / "copy"
    write_tree(original, TREE)
    shutil.copytree(original, copy)
    for _ in range(20):
        clean = CleanState.of(copy)
        for operation in dice.choices(OPERATIONS, k=4):
            with suppress(OSError, ValueError):
                operation(*dice.sample(sorted(copy.rglob("*")), 2))
        restore(copy, original, clean)
        assert state_of(copy) == state_of(original)


@pytest.mark.parametrize("name", ["../outside", "{}/outside", "."])
def test_a_stored_archive_writes_nothing_outside_the_copy(tmp_path, name):
    with tarfile.open(file := tmp_path / "files.tar", "w") as archive:
        archive.addfile(tarfile.TarInfo(name.format(tmp_path)))
    (root := tmp_path / "copy").mkdir()
    with pytest.raises(TriodeError, match="leads out"):
        lay_over(root, file.read_bytes())
    assert root.is_dir() and not (tmp_path / "outside").exists()
