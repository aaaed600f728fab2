"""Makes a Python on Linux look like one on macOS, to find what relies on Linux.

It has that platform's name, and lacks the calls and the /proc that macOS lacks. `sandbox-exec` is a
program that confines nothing. Run as a program, this is `triode`. It imports only the standard
library, since the supervisors and the self-test's probe load it too.
"""

import builtins
import ctypes
import fcntl
import os
import socket
import sys

_MISSING = {
    os: "O_PATH O_TMPFILE O_NOATIME O_DIRECT getxattr setxattr listxattr removexattr pipe2 waitid"
    " sched_getaffinity sched_getscheduler pidfd_open memfd_create eventfd splice fdatasync"
    " copy_file_range posix_fadvise posix_fallocate getresuid getrandom",
    fcntl: "F_SETSIG F_SETPIPE_SZ F_GETPIPE_SZ F_SETLEASE F_NOTIFY FICLONE",
    socket: "SO_PEERCRED SO_BINDTODEVICE SOCK_CLOEXEC SOCK_NONBLOCK MSG_CMSG_CLOEXEC TCP_KEEPIDLE",
}
_USER_FOLDERS = {65536: "0", 65537: "T", 65538: "C"}


def disguise(folder):
    """`folder` stands for the user's own in /var/folders."""
    sys.platform = "darwin"
    for module, names in _MISSING.items():
        for name in names.split():
            vars(module).pop(name, None)
    for module, name in ((builtins, "open"), (os, "open"), (os, "listdir"), (os, "readlink")):
        setattr(module, name, _without_proc(getattr(module, name)))

    def confstr(number):
        suffix = os.environ.get("DIRHELPER_USER_DIR_SUFFIX", "")
        return os.path.join(folder, _USER_FOLDERS[number], suffix)

    ctypes.CDLL.clonefile = ctypes.CDLL.sysctl = lambda *_: 0  # The probe must find them allowed.
    os.confstr, os.chflags = confstr, lambda path, _: os.chmod(path, 0o600)


def _without_proc(function):
    def call(path=".", *arguments, **options):
        is_ours = sys._getframe(1).f_globals["__name__"].startswith("triode")
        if is_ours and not isinstance(path, int) and os.fsdecode(path).startswith("/proc"):
            raise FileNotFoundError(2, os.strerror(2), path)
        return function(path, *arguments, **options)

    return call


def main():
    # These choose their own way of working by the platform, and must choose that of Linux.
    import ctypes.util  # noqa: F401
    import sysconfig
    import tempfile
    import urllib.request  # noqa: F401

    import psutil  # noqa: F401
    import trio  # noqa: F401

    sysconfig.get_config_vars()
    tempfile._O_TMPFILE_WORKS = False
    folder = os.environ["TRIODE_TEST_MACOS"]
    disguise(folder)
    from triode.__main__ import main
    from triode.actors.sandbox import backends, seatbelt
    from triode.actors.system import installation

    loader_of = installation.loader_of
    prelude = f"g = {{'__name__': ''}}; exec(open({__file__!r}).read(), g); "
    prelude += f"g['disguise']({folder!r})\n"
    for module in (installation, sys.modules["triode.actors.sandbox.supervisor"]):
        module.loader_of = lambda package: prelude + loader_of(package)
    seatbelt.SANDBOX_EXEC = f"{folder}/sandbox-exec"
    if os.environ.get("TRIODE_TEST_SKIP_SELF_TEST"):
        backends.PassedTests.get = lambda *_: "seatbelt"
    main()


if __name__ == "__main__":
    main()
