"""Starting a sandbox in a process that is out of descriptors."""

import errno
import os
import sys

import pytest

from triode.actors.sandbox import open_sandboxes, self_test


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
async def test_a_lack_of_descriptors_fails_no_back_end_and_leaves_none_open(machine, monkeypatch):
    def no_pipe(child_writes):
        raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))

    def pipes():
        links = (f"/proc/self/fd/{fd}" for fd in os.listdir("/proc/self/fd"))
        return {os.readlink(fd) for fd in links if os.path.exists(fd)} & set(made)

    def pipe():
        ends = real_pipe()
        made.append(os.readlink(f"/proc/self/fd/{ends[0]}"))
        return ends

    made, real_pipe = [], os.pipe
    async with open_sandboxes() as sandboxes:
        with monkeypatch.context() as patch, pytest.raises(OSError, match="Too many"):
            patch.setattr(self_test, "child_pipe", no_pipe)
            patch.setattr(os, "pipe", pipe)
            await sandboxes.test(machine.settings())
    assert made and not pipes()
