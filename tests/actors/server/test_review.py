"""Reverting and committing what a client has shown of the working tree."""

import hashlib
import os

import pytest

from tests.support.embedded import drive
from tests.support.trees import write
from triode.pipeline.diffs import hunk_headers
from triode.pipeline.errors import TriodeError
from triode.pipeline.protocol import requests
from triode.pipeline.protocol.diffs import CommitCreate, FileRevert, ShownFile, WorkingTreeDiffRead

MIDDLE = b"".join(b"line %d\n" % number for number in range(20))


def commit_files(harness, files):
    for name, data in files.items():
        (harness.work / name).parent.mkdir(exist_ok=True)
        (harness.work / name).write_bytes(data)
    harness.git("add", ".")
    harness.git("commit", "-qm", "Start")


async def shown(driver, harness):
    files = (await driver.call(WorkingTreeDiffRead(str(harness.work)))).files
    return {f.path: (ShownFile(f.path, f.version), hunk_headers(f.hunks)) for f in files}


def tree(folder):
    paths = (path for path in folder.rglob("*") if ".git" not in path.parts and not path.is_dir())
    return {
        path: os.readlink(path) if path.is_symlink() else (path.read_bytes(), path.stat().st_mode)
        for path in paths
    }


async def test_a_hunk_goes_back_byte_for_byte(harness, model):
    harness.env["MY_API_TOKEN"] = "q8Zr2LmX7vNp4KdW9sTb"
    ends = {  # The first line before and after, and the last line before and after.
        "latin": (b"caf\xe9\r\n", b"th\xe9\n", b"no end", b"no end\nmore\x0c\xff"),
        "secret": (b"q8Zr2LmX7vNp4KdW9sTb\n", b"", b"", b"q8Zr2LmX7vNp4KdW9sTb\n"),
        "windows.txt": (b"one\n", b"two\n", b"three\n", b"four\n"),
    }

    def content(name, first, last):
        data = ends[name][first] + MIDDLE + ends[name][last]
        return data.replace(b"\n", b"\r\n") if name == "windows.txt" else data

    commit_files(
        harness, {name: content(name, 0, 2) for name in ends} | {".gitattributes": b"*.txt text"}
    )
    model.script("Noted.")
    async with drive(harness) as driver:
        for name in ends:
            for index, left in enumerate([(0, 3), (1, 2)]):
                (harness.work / name).write_bytes(content(name, 1, 3))
                file, headers = (await shown(driver, harness))[name]
                await driver.call(FileRevert(driver.id, file, headers[index]))
                await driver.end()
                assert (harness.work / name).read_bytes() == content(name, *left)
        await driver.turn("Go on.")
    assert "of latin back to the last commit" in model.requests[0].text


async def test_each_kind_of_change_is_reverted_and_undo_brings_it_back(harness):
    work = harness.work
    (work / "link").symlink_to("old")
    write(work / "tool", "run").chmod(0o755)
    commit_files(harness, {"gone/[a]*": b"x", "moved": MIDDLE, "image": b"\0\1", "kind": b"file"})
    committed = tree(work)
    for name in ("gone/[a]*", "link", "kind"):
        (work / name).unlink()
    (work / "gone").rmdir()
    (work / "moved").rename(work / "there")
    (work / "link").symlink_to("new")
    (work / "kind").symlink_to("image")
    (work / "tool").chmod(0o644)
    (work / "image").write_bytes(os.urandom(11 * 2**20))  # Over undo's limit for one file.
    write(work / "new é", "only here")
    changed = tree(work)
    async with drive(harness) as driver:
        for file, _ in (files := await shown(driver, harness)).values():
            await driver.call(FileRevert(driver.id, file))
        assert tree(work) == committed
        for _ in files:
            assert (await driver.call(requests.ThreadUndo(driver.id))).whole
    assert tree(work) == changed


async def test_the_model_is_told_both_names_of_a_reverted_move(harness, model):
    commit_files(harness, {"here": MIDDLE})
    (harness.work / "here").rename(harness.work / "there")
    model.script("Noted.")
    async with drive(harness) as driver:
        await driver.call(FileRevert(driver.id, (await shown(driver, harness))["there"][0]))
        await driver.end()
        await driver.turn("Go on.")
    assert "took the move of here to there back" in model.requests[0].text


async def test_a_file_is_not_compared_with_its_pointer_or_cipher_text(harness):
    pointer = b"oid sha256:%s\n" % hashlib.sha256(b"one\n").hexdigest().encode()
    rules = b"*.csv filter=lfs\nkeys filter=git-crypt\n"
    stored = {"same.csv": pointer, "new.csv": pointer, "keys": b"cipher\n", "plain": b"one\n"}
    commit_files(harness, stored)
    (harness.work / ".gitattributes").write_bytes(rules)  # Only now, in case Git LFS is installed.
    for name in stored:
        write(harness.work / name, "one\n" if name == "same.csv" else "two\n")
    async with drive(harness) as driver:
        files = (await driver.call(WorkingTreeDiffRead(str(harness.work)))).files
    assert {file.path: (bool(file.hunks), file.note) for file in files} == {
        ".gitattributes": (True, None),
        "keys": (False, "stored with git-crypt, so not compared"),
        "new.csv": (False, "stored with lfs, so not compared"),
        "plain": (True, None),
    }


async def test_nothing_is_reverted_unless_it_is_as_shown_and_can_come_back(harness):
    commit_files(harness, {"a": b"\0one", "big": b"one", ".gitattributes": b"big filter=lfs"})
    for name in ("a", "big"):
        write(harness.work / name, "\0two")
    async with drive(harness) as driver:
        files = await shown(driver, harness)
        write(harness.work / "a", "\0six")
        for name, why in (("a", "has changed since it was shown"), ("big", "git filter")):
            with pytest.raises(TriodeError, match=why):
                await driver.call(FileRevert(driver.id, files[name][0]))
    async with drive(harness, undo={"enabled": False}) as driver:
        with pytest.raises(TriodeError, match="Undo is off"):
            await driver.call(FileRevert(driver.id, (await shown(driver, harness))["a"][0]))
    assert (harness.work / "a").read_text() == "\0six"


async def test_a_commit_takes_only_the_chosen_files_and_a_refusal_changes_nothing(harness):
    def status():
        return harness.git("status", "--short"), harness.git("diff", "--cached")

    commit_files(harness, {"a": b"one", "moved": MIDDLE, "other": b"one"})
    harness.git("config", "user.name", "Pat")
    harness.git("config", "user.email", "pat@example.com")
    for name in ("a", "other"):
        write(harness.work / name, "staged")
    harness.git("add", ".")
    (harness.work / "moved").rename(harness.work / "*")
    write(harness.work / "a", "newer")
    hook = write(harness.work / ".git/hooks/pre-commit", "#!/bin/sh\necho Not today; exit 1")
    hook.chmod(0o755)
    before = status()
    async with drive(harness) as driver:
        files = await shown(driver, harness)
        request = CommitCreate(str(harness.work), "-x $(id)\n\n#1", (files["a"][0], files["*"][0]))
        with pytest.raises(TriodeError, match="Not today"):
            await driver.call(request)
        assert status() == before
        hook.unlink()
        done = await driver.call(request)
        with pytest.raises(TriodeError, match="has changed since"):
            await driver.call(request)
    assert harness.git("log", "-1", "--format=%B", done.commit).strip() == request.message
    assert status()[0].strip() == "M  other"
