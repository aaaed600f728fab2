"""The messages between triode and its supervisors."""

import os
import resource
import socket

import pytest

from triode.actors.supervisor import messages


def test_descriptors_that_do_not_all_fit_are_an_error_and_none_stays_open():
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    ours, theirs = socket.socketpair()
    with ours, theirs:
        socket.send_fds(theirs, [messages.encode(messages.Signal(1))], [theirs.fileno()] * 8)
        os.close(first_free := os.dup(ours.fileno()))
        resource.setrlimit(resource.RLIMIT_NOFILE, (first_free + 1, limits[1]))
        try:
            with pytest.raises(OSError, match="Too many open files"):
                messages.receive(ours)
        finally:
            resource.setrlimit(resource.RLIMIT_NOFILE, limits)
        with pytest.raises(OSError, match="Bad file descriptor"):
            os.fstat(first_free)
