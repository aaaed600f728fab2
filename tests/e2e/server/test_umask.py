"""What triode stores is private, and what it writes for a caller follows that caller's umask."""

import shutil

import pytest

from tests.support.batch import Batch
from tests.support.extensions import hook, write_hooks
from tests.support.model import Gate
from tests.support.model.calls import patch, run
from tests.support.trees import mode_of


def check_modes(paths, umask):
    modes = {path: mode_of(path) for path in paths}
    assert modes == {path: (0o777 if path.is_dir() else 0o666) & ~umask for path in paths}


def check_home_is_private(harness):
    caches = {*harness.home.glob("caches/*/*"), *harness.home.glob("caches/*/*/**/*")}
    stored = (path for path in {*harness.home.rglob("*")} - caches if not path.is_symlink())
    assert {path.name for path in stored if mode_of(path) & 0o077} <= {"config.toml", "hooks.json"}


@pytest.fixture(params=["daemon", "no daemon"])
def server(request, harness):
    if request.param == "daemon":
        harness.run("daemon", "start", umask=0o026)
    yield
    harness.run("daemon", "stop")


def test_two_callers_at_once_each_get_their_own_umask(harness, model, server):
    gate = Gate()
    write_hooks(harness.home, Stop=hook("touch hooked"))
    writes = [gate, patch("*** Add File: patched/file\n+text"), run("mkdir ran; echo > ran/file")]
    model.always(lambda request: "Done." if request.outputs else writes)
    callers = {}
    for umask, mode in ((0o077, "workspace-write"), (0o002, "danger-full-access")):
        (folder := harness.work / mode).mkdir()
        harness.git("init", "-q", mode)
        flags = "--trace", "-s", mode, "-o", "answer"
        callers[folder] = umask, harness.start("exec", *flags, "Go.", cwd=folder, umask=umask)
    model.wait_for_requests(2)
    gate.open()

    for folder, (umask, caller) in callers.items():
        assert caller.communicate()[0] == "Done.\n"
        harness.run("threads", "export", "last", "-o", "export", cwd=folder, umask=umask)
        names = "patched", "patched/file", "ran", "ran/file", "answer", "export", "hooked"
        check_modes([folder / name for name in names], umask)
    shutil.rmtree(folder / "ran")
    harness.run("undo", "--all", cwd=folder)
    harness.run("redo", cwd=folder, umask=0o007)
    check_modes([folder / "patched", folder / "patched/file"], umask)
    check_home_is_private(harness)


def test_a_batch_and_its_report_follow_the_umask(harness):
    batch = Batch(harness)
    batch.write({"id": "one", "prompt": "touch made"})
    batch.run(umask=0o002)
    harness.run("report", batch.out, "--predictions", batch.out / "p.jsonl", umask=0o002)
    check_modes([batch.out, *batch.out.rglob("*")], 0o002)
    check_home_is_private(harness)
