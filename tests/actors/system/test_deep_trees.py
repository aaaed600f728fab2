"""Folders and chains of links that are deeper than Python's stack, or than a path can be long."""

import os
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.batch import Batch
from tests.support.embedded import drive
from tests.support.model import say
from tests.support.model.calls import patch, run
from triode.actors.system.files import resolved
from triode.actors.system.trees import files_under, make_folder, remove_tree, scratch_folder, walk

DEEP = "d/" * 1200


@pytest.fixture(autouse=True)
def _cleaned(tmp_path):
    """pytest could not remove these trees."""
    yield
    remove_tree(tmp_path)


def nest(root, depth, mode=0o700):
    folder = os.open(root, os.O_RDONLY)
    for _ in range(depth):
        os.mkdir("d", dir_fd=folder)
        parent, folder = folder, os.open("d", os.O_RDONLY, dir_fd=folder)
        os.fchmod(parent, mode)
        os.close(parent)
    os.close(folder)


def test_a_locked_tree_deeper_than_any_path_is_removed_but_not_what_it_links_to(tmp_path):
    (kept := make_folder(tmp_path / "kept", 0o750) / "file").touch()
    (make_folder(tmp_path / "tree") / "link").symlink_to(kept.parent)
    nest(tmp_path / "tree", 3000, mode=0)
    remove_tree(tmp_path / "tree")
    assert list(files_under(tmp_path)) == [kept]
    assert os.listdir(tmp_path) == ["kept"] and kept.parent.stat().st_mode & 0o777 == 0o750


def test_a_walk_reaches_all_that_has_a_path(tmp_path):
    nest(tmp_path, 3000)
    (tmp_path / DEEP / "file").touch()
    assert [parent for parent, _, files in walk(tmp_path) if files] == [str(tmp_path / DEEP)]


def test_a_long_chain_of_links_is_resolved_and_a_loop_hides_no_link(tmp_path):
    for number in range(1500):
        (tmp_path / str(number)).symlink_to(str(number + 1))
    assert resolved(tmp_path / "0/x") == tmp_path / "1500/x"
    (tmp_path / "loop").symlink_to("loop")
    (tmp_path / "link").symlink_to("/")
    assert not os.path.exists(resolved(tmp_path / "loop/../link"))


PATHS = st.lists(st.sampled_from(["a", "b", "c", "real", "..", "."]), min_size=1).map("/".join)


@given(targets=st.lists(PATHS, min_size=3, max_size=3), path=PATHS)
def test_paths_resolve_as_the_standard_library_resolves_them(targets, path):
    with scratch_folder("links") as root:
        (root / "real").mkdir()
        # A link names only the ones after it, so that there is no loop.
        for name, earlier, target in zip("abc", ("a", "ab", "abc"), targets, strict=True):
            parts = (part for part in target.split("/") if part not in set(earlier))
            (root / name).symlink_to("/".join(parts) or root)
        assert resolved(root / path) == Path(os.path.realpath(root / path))


def test_deep_folders_in_the_temp_folder_cost_no_session(harness, model):
    killed = make_folder(harness.temp / f"triode-{os.getuid()}" / "killed", 0o700)
    nest(killed, 3000)
    model.script(run(f"mkdir -p $TMPDIR/{DEEP} && echo made"), say("Done."))
    harness.exec("Nest.")
    assert "made" in model.requests[-1].outputs[0]
    assert os.listdir(harness.temp) == []


def test_deep_folders_cost_a_batch_nothing(harness):
    batch = Batch(harness)
    batch.write({"id": "a", "prompt": f"mkdir -p {DEEP} && touch {DEEP}a", "check": f"ls {DEEP}a"})
    batch.run()
    assert batch.results()["a"]["passed"] and not list(files_under(harness.home / "batch"))


async def test_deep_folders_in_the_workspace_cost_no_turn(harness, model):
    for folder in (".triode/skills", ".agents/skills", ".git/modules"):
        nest(make_folder(harness.work / folder), 1200)
    model.script(patch(f"*** Add File: {DEEP}a\n+a"), run(f"cat {DEEP}a >{DEEP}b"), say("Done."))
    async with drive(harness) as driver:
        assert (await driver.turn("Nest.")).status == "completed"
    assert (harness.work / DEEP / "b").read_text() == "a\n"
    assert not [warning for warning in driver.warnings() if "Internal error" in warning]
