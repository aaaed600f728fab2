"""A batch's thread goes on in its own repository, with its diff."""

from pathlib import Path

import pytest

from tests.support.embedded import drive
from tests.support.fleet import Fleet
from triode.actors.batch.reopening import remember_run
from triode.actors.server.client import open_client
from triode.actors.storage.store import ThreadStore
from triode.actors.system.clock import new_id
from triode.pipeline.batch.runs import Outcome
from triode.pipeline.errors import TriodeError
from triode.pipeline.json_text import encode_lines
from triode.pipeline.protocol import requests
from triode.pipeline.protocol.notifications import ThreadWarning
from triode.pipeline.protocol.worktrees import WorktreeRead
from triode.pipeline.transcript.records import HeaderRecord

DIFF = b"diff --git a/app.txt b/app.txt\n--- a/app.txt\n+++ b/app.txt\n@@ -1 +1 @@\n-old\n+new\n"


def ran_in_a_batch(harness, repo, commit):
    store, thread = ThreadStore(harness.home), new_id()
    store.path(thread).parent.mkdir(exist_ok=True)
    header = HeaderRecord(1, thread, 0, str(harness.folder / "removed"), "exec", "0")
    store.path(thread).write_bytes(encode_lines([header]))
    known = {"id": "Task 7", "status": "completed", "passed": True, "folder": "", "task_digest": ""}
    remember_run(store, Outcome(thread_id=thread, repo=str(repo), commit=commit, **known), DIFF)
    return thread


async def folder_of(harness, request):
    async with open_client(harness.caller(), "test") as client:
        return Path((await client.call(request)).cwd)


async def test_a_checkout_gets_one_worktree_at_the_runs_commit_whose_work_is_the_diff(harness):
    fleet = Fleet(harness)
    repo, library = fleet.add("repo"), fleet.add("library")
    fleet.git(repo, "-c", "protocol.file.allow=always", "submodule", "add", "-q", library, "lib")
    fleet.commit(repo, ".gitignore", "local.cfg\n")
    thread = ran_in_a_batch(harness, repo, fleet.git(repo, "rev-parse", "HEAD"))
    fleet.commit(repo, "later.txt", "")
    for name in ("local.cfg", "untracked.txt", "app.txt"):
        (repo / name).write_text("mine\n")
    async with drive(harness, resume=thread) as driver:
        assert "triode worktree merge task-7" in (await driver.next(ThreadWarning)).message
        changes = await driver.client.call(WorktreeRead("task-7", str(repo)))
    assert [file.path for file in changes.conflicts] == ["app.txt"]
    folder = await folder_of(harness, requests.ThreadResume(thread_id=thread))
    assert folder == await folder_of(harness, requests.ThreadFork(thread_id=thread))
    assert sorted(path.name for path in folder.glob("[!.]*")) == ["app.txt", "lib", "local.cfg"]
    assert [(folder / name).read_text() for name in ("app.txt", "lib/app.txt")] == [
        "new\n",
        "old\n",
    ]
    assert fleet.git(folder, "status", "--short") == "M app.txt"
    assert fleet.branches(repo) == ["main", "triode/task-7"]
    assert (repo / "app.txt").read_text() == "mine\n"


async def test_a_plain_folder_is_copied_and_a_diff_that_no_longer_applies_is_named(harness):
    (plain := harness.folder / "plain").mkdir()
    (plain / "app.txt").write_text("edited since\n")
    async with drive(harness, resume=ran_in_a_batch(harness, plain, None)) as driver:
        assert "without its diff" in (await driver.next(ThreadWarning)).message


async def test_a_thread_whose_repository_is_gone_goes_on_only_where_it_is_told_to(harness):
    thread = ran_in_a_batch(harness, harness.folder / "gone", "0" * 40)
    async with open_client(harness.caller(), "test") as client:
        with pytest.raises(TriodeError, match="Pass --cd"):
            await client.call(requests.ThreadResume(thread_id=thread))
        opened = await client.call(requests.ThreadResume(thread_id=thread, cwd="."))
        assert opened.cwd == str(harness.work)
        await client.call(requests.ThreadDelete(thread))
    assert not list(harness.home.glob("runs/*"))
