"""Making, merging and removing worktrees, on real repositories."""

import os
import shutil
from pathlib import Path

import pytest

from tests.support.agent_scripts import done, spawn
from tests.support.embedded import drive
from tests.support.environments import WHERE, activate, packages_in, python_environment, shop
from tests.support.model import call
from tests.support.model.calls import run
from tests.support.trees import contents, mode_of, write, write_tree
from triode.actors.worktrees.merge import Merge
from triode.pipeline.errors import TriodeError
from triode.pipeline.protocol import requests
from triode.pipeline.protocol.worktrees import (
    WorktreeCreate,
    WorktreeList,
    WorktreeMerge,
    WorktreeRead,
    WorktreeRemove,
)

LINES = "".join(f"line {number}\r\n" for number in range(9))


async def create(thread, name="w"):
    return Path((await thread.call(WorktreeCreate(name=name))).root)


def git(harness, root, *arguments):
    return harness.git("-C", str(root), *arguments)


@pytest.mark.parametrize("place", ["inside", "not ignored", "linked", "outside"])
async def test_commands_use_the_worktrees_own_code_and_environment(harness, model, place):
    shop(harness)
    work = harness.work
    real = {"inside": work / ".venv", "not ignored": work / "env"}.get(place, harness.folder / "v")
    python_environment(real, work)
    if place == "linked":
        (work / ".venv").symlink_to(real)
    activate(harness, work / ".venv" if place == "linked" else real)
    before = contents(real), contents(work, skip=".git")
    install = "echo new > $VIRTUAL_ENV/pyvenv.cfg.new; echo changed > node_modules/left/index.js"
    links = "realpath node_modules/ui node_modules/absolute; cat .env"
    model.script(run(f"{WHERE}; {links}; {install}"), "Done.")
    async with drive(harness) as thread:
        root = await create(thread)
        await thread.turn("go", cwd=str(root))
        assert not (await thread.call(WorktreeRead("w"))).files
    copy = root / ("env" if place == "not ignored" else ".venv")
    assert model.requests[-1].outputs[0].splitlines() == [
        f"{root}/src/shop.py {copy}",
        *[f"{root}/packages/ui"] * 2,
        f"DATABASE={root}/db",
    ]
    assert (copy / "pyvenv.cfg.new").exists()
    assert (contents(real), contents(work, skip=".git")) == before


async def test_an_editable_install_in_a_shared_python_imports_the_worktree(harness, model):
    shop(harness)
    python_environment(conda := harness.folder / "conda", harness.work)
    harness.env["CONDA_PREFIX"] = str(conda)
    model.script(run(f"{conda}/bin/{WHERE}"), "Done.")
    async with drive(harness, sandbox_mode="danger-full-access") as thread:
        await thread.turn("go", cwd=str(root := await create(thread)))
    assert model.requests[-1].outputs[0].startswith(f"{root}/src/shop.py")


async def test_a_sub_agent_has_the_environment_for_each_task(harness, scripts):
    shop(harness)
    python_environment(harness.work / ".venv", harness.work)
    activate(harness, harness.work / ".venv")
    again = call("followup_task", target="a", message="More.")
    scripts.script("root", spawn("a", worktree=True), done("a"), again, call("wait_agent"), "Done.")
    scripts.script("a", run(WHERE), "Once.", run(f"{WHERE}; git status --short"), "Twice.")
    async with drive(harness) as thread:
        await thread.turn("go", cwd=str(await create(thread)))
    tree = harness.home / "worktrees" / thread.id / "a" / "tree"
    assert scripts.last("a").outputs == [f"{tree}/src/shop.py {tree}/.venv\n"] * 2
    assert not (tree / ".venv").exists() and not (tree / "node_modules").exists()
    assert str(tree) not in str(contents(packages_in(harness.work / ".venv")))


async def test_it_has_a_branch_and_the_uncommitted_work_but_nothing_hidden(harness):
    work = harness.work
    write_tree(work, {"a": "1", "gone": "1", "secret/key": "1", ".gitignore": "*.bin\ncache/\n"})
    harness.git("add", ".")
    harness.git("commit", "-qm", "Start")
    write_tree(
        work, {"a": "2", "staged": "", "new/file": "", "cache/CACHEDIR.TAG": "", "s.bin": ""}
    )
    harness.git("add", "staged")
    (work / "gone").unlink()
    os.truncate(write(work / "huge.bin", ""), 2**27)
    async with drive(harness, **{"sandbox.deny_read": ["secret"]}) as thread:
        made = await thread.call(WorktreeCreate(hint="Fix the café's menu, please"))
        assert (made.name, made.left_out) == ("fix-the-caf-s", ("huge.bin",))
        assert (await thread.call(WorktreeCreate(hint="fix the caf s"))).name == "fix-the-caf-s-2"
        for name, reason in [(made.name, "exists already"), ("../up", "cannot name")]:
            with pytest.raises(TriodeError, match=reason):
                await create(thread, name)
    root = Path(made.root)
    assert git(harness, root, "status", "--short") == harness.git("status", "--short")
    assert git(harness, root, "branch", "--show-current") == f"{made.branch}\n"
    assert made.root in harness.git("worktree", "list")
    assert {*contents(root, skip=".git")} == {".gitignore", "a", "staged", "new/file", "s.bin"}


async def test_a_merge_keeps_the_users_edits_and_is_undone_exactly(harness):
    work = harness.work
    write_tree(work, {"both": LINES, "old/only": "1", "file": "1", "folder/x": "1", "run": "1"})
    (work / "both").chmod(0o600)
    async with drive(harness) as thread:
        root = await create(thread)
        for name in ("old", "folder"):
            shutil.rmtree(root / name)
        (root / "file").unlink()
        odd = os.fsdecode(b"new/\xff\n")
        write_tree(root, {"file/y": "2", "folder": "2", odd: b"\0", "both": f"first\r\n{LINES}"})
        (root / "link").symlink_to("run")
        (root / "run").chmod(0o755)
        write_tree(work, {"both": f"{LINES}last\r\n", "mine": "3", "run": "3"})
        before = contents(work, skip=".git")
        await thread.call(WorktreeMerge(thread.id, "w"))
        assert contents(work, skip=".git") == {
            "both": f"first\r\n{LINES}last\r\n".encode(),
            "mine": b"3",
            "run": b"3",
            "file/y": b"2",
            "folder": b"2",
            odd: b"\0",
            "link": "run",
        }
        assert (mode_of(work / "both"), mode_of(work / "run")) == (0o600, 0o755)
        assert not (work / "old").exists() and not (await thread.call(WorktreeRead("w"))).files

        write(root / "both", f"second\r\n{LINES}")  # A later merge takes only what is new.
        assert (await thread.call(WorktreeMerge(thread.id, "w"))).paths == ("both",)
        assert (work / "both").read_bytes() == f"second\r\n{LINES}last\r\n".encode()

        for _ in range(2):
            assert (await thread.call(requests.ThreadUndo(thread.id))).whole
        assert contents(work, skip=".git") == before and mode_of(work / "run") == 0o644
        with pytest.raises(TriodeError, match="not merged: both, file, file/y"):
            await thread.call(WorktreeRemove("w"))


async def test_submodules_and_folders_that_git_does_not_list_are_merged_too(harness):
    work = harness.work
    write_tree(work, {"lib/code": "0", "lib/.gitignore": "out\n", "lib/out": "0"})
    for command in ("init -q", "add .", "commit -qm Start"):
        git(harness, work / "lib", *command.split())
    harness.git("-c", "advice.addEmbeddedRepo=false", "add", "lib")
    (work / "empty").mkdir()
    async with drive(harness) as thread:
        write_tree(await create(thread), {"lib/code": "1", "lib/out": "1", "empty/new": "1"})
        assert (await thread.call(WorktreeMerge(thread.id, "w"))).paths == ("empty/new", "lib/code")


async def test_conflicts_are_shown_and_change_nothing_unless_asked(harness):
    work, outside = harness.work, harness.folder / "outside"
    outside.mkdir()
    write_tree(work, {"text": "0\n", "binary": "\0", "deleted": "0", "edited": "0", "d/kept": "0"})
    async with drive(harness) as thread:
        root = await create(thread)
        write_tree(root, {"text": "1\n", "binary": "\0t", "deleted": "1", "d/new": "", "clean": ""})
        write_tree(work, {"text": "2\n", "binary": "\0u", "edited": "2"})
        (root / "edited").unlink()
        (work / "deleted").unlink()
        shutil.rmtree(work / "d")
        (work / "d").symlink_to(outside)
        before, left = contents(work, skip=".git"), ["binary", "d/new", "deleted", "edited"]
        conflicts = (await thread.call(WorktreeRead("w"))).conflicts
        markers = "<<<<<<< yours\n2\n=======\n1\n>>>>>>> worktree\n"
        assert [each.path for each in conflicts] == [*left, "text"]
        assert conflicts[-1].hunks == markers
        with pytest.raises(TriodeError, match="Nothing was merged"):
            await thread.call(WorktreeMerge(thread.id, "w"))
        assert contents(work, skip=".git") == before

        await thread.call(WorktreeMerge(thread.id, "w", with_conflicts=True))
        assert contents(work, skip=".git") == before | {"text": markers.encode(), "clean": b""}
        assert [each.path for each in (await thread.call(WorktreeRead("w"))).conflicts] == left
    assert not os.listdir(outside)


async def test_the_users_edits_follow_a_file_that_the_worktree_moved(harness):
    work, texts = harness.work, {name: LINES.replace("line", name) for name in ("a", "b", "c", "d")}
    write_tree(work, texts)
    async with drive(harness) as thread:
        root = await create(thread)
        write_tree(root, {f"new/{name}": text for name, text in texts.items()})
        write(root / "new/b", "theirs\r\n" + texts["b"])
        for name, text in texts.items():
            (root / name).unlink()
            write(work / name, text + "mine\r\n")
        # A merge that was killed has written one of them. The user has taken another's name.
        write_tree(work, {"new/c": texts["c"] + "mine\r\n", "new/d": texts["d"]})
        before = contents(work, skip=".git")
        merged = await thread.call(WorktreeMerge(thread.id, "w", with_conflicts=True))
        assert (list(merged.left), merged.marked) == (["d"], ())
        assert contents(work, skip=".git") == {
            "new/a": before["a"],
            "new/b": b"theirs\r\n" + before["b"],
            **{name: before[name] for name in ("new/c", "new/d", "d")},
        }
        await thread.call(requests.ThreadUndo(thread.id))
        assert contents(work, skip=".git") == before


async def test_a_file_that_the_user_saves_during_the_merge_stays(harness, monkeypatch):
    write(harness.work / "f", "0")
    plan = Merge.plan

    async def plan_and_save(merge):
        await plan(merge)
        write(harness.work / "f", "2")

    async with drive(harness) as thread:
        write(await create(thread) / "f", "1")
        monkeypatch.setattr(Merge, "plan", plan_and_save)
        assert [*(await thread.call(WorktreeMerge(thread.id, "w"))).left] == ["f"]
        assert (await thread.call(WorktreeRead("w"))).conflicts
    assert (harness.work / "f").read_text() == "2"


async def test_a_thread_of_another_server_keeps_its_worktree_before_its_first_turn(harness):
    shop(harness)
    async with drive(harness) as other:
        async with drive(harness) as thread:
            root = await create(thread)
            await thread.call(requests.ThreadSettingsUpdate(thread.id, cwd=str(root / "src")))
            with pytest.raises(TriodeError, match="is open in w"):
                await other.call(WorktreeRemove("w", force=True))
        await other.call(WorktreeRemove("w"))
    assert not root.exists()


async def test_only_a_worktree_with_nothing_to_lose_is_removed(harness, model):
    model.script("Done.")
    shop(harness)

    async def refused(reason, **options):
        with pytest.raises(TriodeError, match=reason):
            await thread.call(WorktreeRemove("w", **options))

    async with drive(harness) as thread:
        root = await create(thread)
        await thread.turn("go", cwd=str(root))
        await refused("is open in w", force=True)
        await thread.call(requests.ThreadSettingsUpdate(thread.id, cwd=str(harness.work)))
        write(root / "result.log", "An hour's work")
        await refused("ignored files that have changed.*: result.log")
        (root / "result.log").rename(root / "result")
        git(harness, root, "add", "result")
        git(harness, root, "commit", "-qm", "Result")
        await refused("not merged: result")
        await thread.call(WorktreeMerge(thread.id, "w"))
        assert (await thread.call(WorktreeRemove("w"))).kept_branch == "triode/w"
        await create(thread, "unused")
        assert (await thread.call(WorktreeRemove("unused"))).kept_branch is None
        assert not (await thread.call(WorktreeList())).data and not root.parent.exists()
    assert harness.git("branch", "--list", "triode/*").split() == ["triode/w"]
    assert len(harness.git("worktree", "list").splitlines()) == 1


async def test_a_sub_agents_unfinished_work_from_the_first_release_is_kept(harness, scripts):
    write(harness.work / "f", "0\n")
    scripts.script("root", spawn("a", worktree=True), done("a"), "Done.")
    scripts.script("a", "Once.", "Twice.")
    async with drive(harness) as thread:
        await thread.turn("go")
        shutil.rmtree(folder := harness.home / "worktrees" / thread.id / "a")
        write_tree(folder, {"prefix": "", "tree/f": "0\n"})
        for command in ("init -q", "add f", "commit -qm Start"):
            git(harness, folder / "tree", *command.split())
        head = git(harness, folder / "tree", "rev-parse", "HEAD").strip()
        write_tree(folder, {"base": head, "tree/f": "half\n"})
        scripts.script(
            "root", call("followup_task", target="a", message="Go on."), done("a"), "End."
        )
        await thread.turn("go on")
    harness.git("apply", folder / "1.patch")
    assert (harness.work / "f").read_text() == "half\n"


async def unmerged(thread):
    return [file.path for file in (await thread.call(WorktreeRead("w"))).files]


async def test_what_git_tracks_is_merged_whatever_its_name(harness):
    work = harness.work
    files = {".gitignore": "*.snap\n", "node_modules/a/x": "0", "env/wanted.txt": "0"}
    write_tree(work, files)
    harness.git("add", ".")
    write(work / "env/pyvenv.cfg", "")
    async with drive(harness) as thread:
        root = await create(thread)
        assert not await unmerged(thread)
        new = ("env/wanted.txt", "forced.snap", "node_modules/b/x")
        write_tree(root, dict.fromkeys([*new, "other.snap"], "1"))
        git(harness, root, "add", "--force", "forced.snap")
        merged = await thread.call(WorktreeMerge(thread.id, "w"))
    assert (merged.paths, merged.ignored) == (new, ("other.snap",))


async def test_an_edit_to_a_dependency_is_work_and_an_install_is_not(harness):
    packages = ("node_modules/@a/edited", "node_modules/@a/upgraded", "v/lib/site-packages/edited")
    files = {f"{package}/{name}": "0" for package in packages for name in ("about", "src/code")}
    write_tree(harness.work, files | {".gitignore": "deps\n", "deps/x": "0", "v/pyvenv.cfg": ""})
    edited = ["deps/mine/x", f"{packages[0]}/src/code", f"{packages[2]}/src/code"]
    installed = [f"{packages[1]}/about", f"{packages[1]}/src/code", "node_modules/new/x"]
    others = ["node_modules/.cache/x", "v/bin/tool", f"{packages[2]}/__pycache__/x"]
    async with drive(harness) as thread:
        write_tree(await create(thread), dict.fromkeys([*edited, *installed, *others], "1"))
    said = harness.run("worktree", "merge", "w").stdout
    assert said.startswith("w has nothing to merge.") and said.endswith(f": {', '.join(edited)}.\n")


@pytest.mark.parametrize("is_committed", [False, True])
async def test_the_users_git_drops_no_object_that_a_merge_needs(harness, is_committed):
    write(file := harness.work / "f", LINES)
    harness.git("add", "f")
    if is_committed:
        harness.git("commit", "-qm", "Start")
    async with drive(harness) as thread:
        root = await create(thread)
        write_tree(root, {"f": f"first\r\n{LINES}", "new/g": "staged for a while"})
        git(harness, root, "add", ".")
        await thread.call(WorktreeRead("w"))
        for folder, branch in [
            (harness.work, harness.git("branch", "--show-current")),
            (root, "triode/w"),
        ]:
            git(harness, folder, "read-tree", "--empty")
            harness.git("update-ref", "-d", f"refs/heads/{branch.strip()}")
        harness.git("reflog", "expire", "--expire=now", "--all")
        harness.git("gc", "-q", "--prune=now")
        harness.git("fsck")
        write(file, f"{LINES}last\r\n")
        await thread.call(WorktreeMerge(thread.id, "w"))
        await thread.call(WorktreeRemove("w"))
    assert file.read_bytes() == f"first\r\n{LINES}last\r\n".encode()
    assert (harness.work / "new/g").read_text() == "staged for a while"
    assert not harness.git("for-each-ref")


async def test_what_is_only_in_its_index_is_work(harness):
    write_tree(harness.work, {"mine": "staged", ".gitattributes": "*.txt text\n"})
    harness.git("add", ".")
    write(harness.work / "mine", "edited since")
    async with drive(harness) as thread:
        root = await create(thread)
        write_tree(root, {"gone": "1", "edited": "2", "converted.txt": LINES, "same": "3"})
        os.utime(root / "converted.txt", (1, 1))
        git(harness, root, "add", "gone", "edited", "converted.txt", "same")
        (root / "gone").unlink()
        write(root / "edited", "4")
        await thread.call(WorktreeMerge(thread.id, "w"))
        with pytest.raises(TriodeError, match=r"w has staged changes .* files: edited, gone\. "):
            await thread.call(WorktreeRemove("w"))
        git(harness, root, "add", "gone", "edited")
        await thread.call(WorktreeRemove("w"))


async def test_worktrees_follow_a_project_that_moves_but_not_a_copy(harness):
    write(harness.work / "f", LINES)
    harness.git("add", "f")
    harness.git("commit", "-qm", "Start")
    async with drive(harness) as thread:
        write((root := await create(thread)) / "f", f"first\r\n{LINES}")
    copy = shutil.copytree(harness.work, harness.folder / "copy")
    assert "It has none" in harness.run("-C", str(copy), "worktree", "diff", "w", code=None).stderr
    moved = harness.work.rename(harness.folder / "moved")
    harness.work.mkdir()
    harness.git("init", "-q")  # Another project takes the old name.
    assert "triode/w" in git(harness, moved, "worktree", "list")
    assert "+first" in harness.run("-C", str(moved), "worktree", "diff", "w").stdout
    assert git(harness, root, "status", "--short") == " M f\n"
    assert "It has none" in harness.run("worktree", "diff", "w", code=None).stderr
    moved = moved.rename(harness.folder / "again")
    for action in ("merge", "remove"):
        harness.run("-C", str(moved), "worktree", action, "w")
    assert (moved / "f").read_bytes() == f"first\r\n{LINES}".encode() and not root.exists()


async def test_a_private_file_stays_private(harness):
    write(harness.work / "old", "secret").chmod(0o600)
    async with drive(harness) as thread:
        root = await create(thread)
        (root / "old").rename(root / "moved")
        write(root / "made", "key").chmod(0o700)
        await thread.call(WorktreeMerge(thread.id, "w"))
    assert [mode_of(harness.work / name) for name in ("moved", "made")] == [0o600, 0o700]


async def test_a_merge_counts_until_any_thread_undoes_any_of_it(harness, model):
    model.script(run("touch later"), "Done.")
    async with drive(harness) as thread:
        write_tree(root := await create(thread), {"a": "1", "b": "1"})
        await thread.call(WorktreeMerge(thread.id, "w"))
        fork = (await thread.call(requests.ThreadFork(thread_id=thread.id))).thread.id
        await thread.call(requests.ThreadUndo(fork))
        assert await unmerged(thread) == ["a", "b"]
        await thread.call(requests.ThreadRedo(fork))
        await thread.call(requests.ThreadDelete(fork))
        assert not await unmerged(thread)

        write_tree(root, {"c": "1", "d": "1"})
        await thread.call(WorktreeMerge(thread.id, "w"))
        write(harness.work / "d", "mine")
        assert not (await thread.call(requests.ThreadUndo(thread.id))).whole
        await thread.turn("go")
        assert await unmerged(thread) == ["c", "d"]


async def test_a_merge_still_counts_once_its_thread_is_deleted(harness):
    async with drive(harness) as thread:
        write(file := await create(thread) / "a", "1")
        await thread.call(WorktreeMerge(thread.id, "w"))
        await thread.call(requests.ThreadDelete(thread.id))
    file.unlink()
    async with drive(harness) as thread:
        assert (await thread.call(WorktreeMerge(thread.id, "w"))).paths == ("a",)
    assert not (harness.work / "a").exists()


async def test_undo_says_when_it_changes_a_worktree(harness, model):
    model.script(run("touch made"), "Done.")
    async with drive(harness) as thread:
        await thread.turn("go", cwd=str(await create(thread)))
    said = harness.run("undo", thread.id).stdout
    assert said.splitlines() == ["Undid turn 1 “go” in the worktree w", "deleted   made"]
