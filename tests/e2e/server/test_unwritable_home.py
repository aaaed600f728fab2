"""On a full disk or a read-only home, reading works, and the rest names the cause."""

import os
import subprocess
import sys

import pytest

from bench.system import libc
from tests.support.batch import obey

_CLONE_NEWNS = 0x20000


@pytest.fixture
def small_home(harness):
    """A small file system that only this thread, and what it starts, can see."""
    if sys.platform != "linux":
        pytest.skip("needs Linux's mount namespaces")
    outside, cwd = os.open("/proc/thread-self/ns/mnt", os.O_RDONLY), os.getcwd()
    try:
        libc("unshare", _CLONE_NEWNS)
    except OSError as error:
        os.close(outside)
        pytest.skip(f"cannot make a mount namespace: {error}")
    try:
        subprocess.check_call(["mount", "--make-rprivate", "/"])
        subprocess.check_call(["mount", "-t", "tmpfs", "-o", "size=2m", "tmpfs", harness.home])
        harness.configure()
        yield
    finally:
        libc("setns", outside, _CLONE_NEWNS)
        os.close(outside)
        os.chdir(cwd)


def test_on_a_full_disk_or_a_read_only_home_nothing_is_lost(harness, model, small_home):
    def remount(how):
        subprocess.check_call(["mount", "-o", f"remount,{how}", harness.home])

    def check_commands(cause):
        assert transcript.stem in harness.run("threads", "search", "touch").stdout
        for command in ("undo", "threads name last new", "exec resume --last Hello"):
            assert cause in harness.run(*command.split(), code=1).stderr
        assert (harness.work / "made").exists() and transcript.read_bytes() == stored

    model.script(obey, obey)
    model.always("Hello.")
    harness.exec("touch made")
    (transcript,) = harness.transcripts()
    stored = transcript.read_bytes()
    stored += b"\n" * (
        -len(stored) % os.statvfs(harness.home).f_bsize
    )  # No room in its last block.
    transcript.write_bytes(stored)

    remount("ro")
    check_commands("Read-only file system")
    remount("rw")
    with pytest.raises(OSError, match="No space"):
        (harness.home / "filler").write_bytes(bytes(2**21))
    check_commands("No space left on device")
    harness.run("daemon", "start")
    harness.run("daemon", "stop")
    harness.run("threads", "delete", "last")
    assert not harness.transcripts()
