"""The system calls that Python's standard library lacks."""

import ctypes
import errno
import os
import struct
import sys
from typing import Any

AT_FDCWD, AT_SYMLINK_NOFOLLOW, AT_REMOVEDIR = -100, 0x100, 0x200
AT_SYMLINK_FOLLOW, AT_EMPTY_PATH = 0x400, 0x1000

# Each system call's number on x86-64 and on ARM64.
_NUMBERS = {
    "ioprio_get": (252, 31),
    "landlock_add_rule": (445, 445),
    "landlock_create_ruleset": (444, 444),
    "landlock_restrict_self": (446, 446),
    "memfd_create": (319, 279),
    "openat2": (437, 437),
    "pidfd_getfd": (438, 438),
    "pidfd_open": (434, 434),
    "renameat2": (316, 276),
    "seccomp": (317, 277),
    "statx": (332, 291),
}
if sys.platform == "win32":  # Only `birth_time` is used there.
    _MACHINE, libc = 0, ctypes.CDLL("ucrtbase")
else:
    _MACHINE, libc = int(os.uname().machine == "aarch64"), ctypes.CDLL(None, use_errno=True)
_STATX_BTIME = 0x800
_MFD_CLOEXEC = 1
_OPENAT2_CALL = ctypes.c_long(_NUMBERS["openat2"][_MACHINE])
_RESOLVE_NO_SYMLINKS = 4
_FOLDER = os.O_PATH | os.O_DIRECTORY | os.O_CLOEXEC if sys.platform == "linux" else 0
_WITHOUT_LINKS = struct.pack("QQQ", _FOLDER, 0, _RESOLVE_NO_SYMLINKS), ctypes.c_long(24)


def call(name: str, *arguments: Any) -> int:
    """Calls the C library, or else the kernel itself. Raises OSError if that fails."""
    # A variadic function would get only half of a plain int.
    words = [ctypes.c_long(each) if isinstance(each, int) else each for each in arguments]
    if name in _NUMBERS:
        if sys.platform != "linux":  # The number is that of another call there.
            raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))
        result: int = libc.syscall(ctypes.c_long(_NUMBERS[name][_MACHINE]), *words)
    else:
        result = getattr(libc, name)(*words)
    if result < 0:
        raise last_error()
    return result


def last_error() -> OSError:
    return OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def open_folder_without_links(start: int, path: bytes) -> int:
    """An O_PATH descriptor. It is -1 if that fails for any reason, such as a link on the way."""
    fd: int = libc.syscall(_OPENAT2_CALL, start, path, *_WITHOUT_LINKS)
    return fd


def memory_file(name: bytes) -> int:
    """Pythons that are built for an old C library, as conda's is, lack `os.memfd_create`."""
    return call("memfd_create", name, _MFD_CLOEXEC)


def birth_time(path: bytes) -> bytes:
    """When the file was made, in the kernel's own form. Empty if that is not recorded."""
    try:
        if sys.platform == "win32":
            return struct.pack("qI", *divmod(os.lstat(path).st_ctime_ns, 10**9))
        status = ctypes.create_string_buffer(256)
        call("statx", AT_FDCWD, path, AT_SYMLINK_NOFOLLOW, _STATX_BTIME, status)
    except OSError:
        return b""
    return status.raw[80:92] if int.from_bytes(status.raw[:4], "little") & _STATX_BTIME else b""
