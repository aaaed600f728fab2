"""The calls of `os` that Windows lacks or that differ there, under the same names.

A folder's descriptor stands for its path. That is safe because Windows lets nobody rename or remove
a folder that is open, or one above it. Unlike with `os.open`, every file is opened in binary mode,
and can be renamed or removed while it is open.

It uses ctypes and not pywin32, so that the `apply_patch` command needs no site packages.
"""

import ctypes
import errno
import hashlib
import os
import stat
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from ctypes import wintypes
from pathlib import Path

assert sys.platform == "win32"

import msvcrt

# Windows' own flags leave these bits free.
O_DIRECTORY, O_NOFOLLOW, O_NONBLOCK = 1 << 24, 1 << 25, 0

_Path = str | bytes | os.PathLike[str]

_READ, _WRITE, _TRAVERSE = 0x80000000, 0x40000000, 0x100020
_SHARE_READ_WRITE, _SHARE_DELETE = 3, 4
_CREATE_NEW, _OPEN_EXISTING, _OPEN_ALWAYS = 1, 3, 4
_OPENS_FOLDERS, _OPENS_LINKS = 0x02000000, 0x00200000
_LEADS_ELSEWHERE = 0x20000000  # In the tag of a link or a junction, but not of a cloud file.
_ACCESS_DENIED, _SHARING_VIOLATION, _LOCK_VIOLATION, _PIPE_BUSY = 5, 32, 33, 231
_FAIL_AT_ONCE, _EXCLUSIVE = 1, 2
_FIRST_INBOUND_PIPE, _NO_REMOTE_CLIENTS = 0x80001, 8
_INVALID = wintypes.HANDLE(-1).value
_DACL = 4
_BUSY_SECONDS = 1

_kernel = ctypes.WinDLL("kernel32", use_last_error=True)
_kernel.CreateFileW.restype = _kernel.CreateNamedPipeW.restype = wintypes.HANDLE
# The path of each descriptor that `open` made. An entry lasts until its number is used again.
_paths: dict[int, str] = {}


class Overlapped(ctypes.Structure):
    _fields_ = (
        ("status", ctypes.c_void_p),
        ("transferred", ctypes.c_void_p),
        ("offset", ctypes.c_uint64),
        ("event", wintypes.HANDLE),
    )


def open(path: _Path, flags: int, mode: int = 0o777, *, dir_fd: int | None = None) -> int:
    """`mode` is ignored: a new file gets the access list of its folder."""
    full = _full(path, dir_fd)
    how = _OPENS_FOLDERS | (_OPENS_LINKS if flags & (O_NOFOLLOW | os.O_EXCL) else 0)
    fd = _create(full, flags, how)
    try:
        status = os.fstat(fd)
        if how & _OPENS_LINKS and status.st_file_attributes & stat.FILE_ATTRIBUTE_REPARSE_POINT:
            if is_link(full):
                raise OSError(errno.ELOOP, "it is a link or a junction", os.fsdecode(path))
            # A cloud file has its content only when it is opened in the usual way.
            fd, placeholder = _create(full, flags, _OPENS_FOLDERS), fd
            os.close(placeholder)
            if not os.path.samestat(status, os.fstat(fd)):
                raise OSError(errno.ESTALE, "it has just been replaced")
        if flags & O_DIRECTORY and not stat.S_ISDIR(status.st_mode):
            raise NotADirectoryError(errno.ENOTDIR, "Not a directory", os.fsdecode(path))
    except OSError:
        os.close(fd)
        raise
    _paths[fd] = full
    return fd


def is_link(path: _Path) -> bool:
    """Unlike `os.path.islink`, it counts junctions, which any user can make."""
    with suppress(OSError, ValueError):
        return bool(os.lstat(path).st_reparse_tag & _LEADS_ELSEWHERE)
    return False


def route(path: str) -> list[str]:
    """Each link on the way to an absolute path, and then the real path, all with `/` in them."""
    ways = (Path(path), *Path(path).parents)
    links = (os.path.join(os.path.realpath(way.parent), way.name) for way in ways if is_link(way))
    return [each.replace("\\", "/") for each in (*links, os.path.realpath(path))]


def lstat(path: _Path, *, dir_fd: int | None = None) -> os.stat_result:
    return os.lstat(_full(path, dir_fd))


def access(path: _Path, mode: int, *, dir_fd: int | None = None) -> bool:
    return os.access(_full(path, dir_fd), mode)


def listdir(fd: int) -> list[str]:
    return os.listdir(_paths[fd])


def readlink(path: _Path, *, dir_fd: int | None = None) -> str:
    return os.readlink(_full(path, dir_fd))


def mkdir(path: _Path, mode: int = 0o777, *, dir_fd: int | None = None) -> None:
    os.mkdir(_full(path, dir_fd))


def rmdir(path: _Path, *, dir_fd: int | None = None) -> None:
    _insisting(os.rmdir, _full(path, dir_fd))


def unlink(path: _Path, *, dir_fd: int | None = None) -> None:
    _insisting(os.unlink, _full(path, dir_fd))


def rename(
    source: _Path, target: _Path, *, src_dir_fd: int | None = None, dst_dir_fd: int | None = None
) -> None:
    """It replaces `target`, as on Unix."""
    _insisting(lambda new: os.replace(_full(source, src_dir_fd), new), _full(target, dst_dir_fd))


def link(
    source: _Path,
    target: _Path,
    *,
    src_dir_fd: int | None = None,
    dst_dir_fd: int | None = None,
    follow_symlinks: bool = True,
) -> None:
    os.link(_full(source, src_dir_fd), _full(target, dst_dir_fd))


def symlink(target: _Path, path: _Path, *, dir_fd: int | None = None) -> None:
    os.symlink(os.fsdecode(target), _full(path, dir_fd))


def chmod(
    path: _Path, mode: int, *, dir_fd: int | None = None, follow_symlinks: bool = True
) -> None:
    """Only a file's read-only attribute follows the mode."""
    if stat.S_ISREG(lstat(path, dir_fd=dir_fd).st_mode):
        os.chmod(_full(path, dir_fd), mode)


def fchmod(fd: int, mode: int) -> None:
    chmod(_paths[fd], mode)


def copy_access_list(source: int, target: int) -> None:
    """As far as this user and file system allow."""
    security, size = ctypes.WinDLL("advapi32"), wintypes.DWORD()
    found = ctypes.create_string_buffer(2**16)
    if security.GetFileSecurityW(_paths[source], _DACL, found, len(found), ctypes.byref(size)):
        security.SetFileSecurityW(_paths[target], _DACL, found)


def utime(
    path: _Path | int,
    *,
    ns: tuple[int, int],
    dir_fd: int | None = None,
    follow_symlinks: bool = True,
) -> None:
    if isinstance(path, int):
        # Set through the descriptor, the time also survives its closing.
        ticks = (ctypes.c_uint64(each // 100 + 116_444_736 * 10**9) for each in ns)
        if not _kernel.SetFileTime(_handle(path), None, *map(ctypes.byref, ticks)):
            raise ctypes.WinError(ctypes.get_last_error())
    elif follow_symlinks or not is_link(_full(path, dir_fd)):
        os.utime(_full(path, dir_fd), ns=ns)


def pread(fd: int, size: int, offset: int) -> bytes:
    before = os.lseek(fd, 0, os.SEEK_CUR)
    try:
        os.lseek(fd, offset, os.SEEK_SET)
        return os.read(fd, size)
    finally:
        os.lseek(fd, before, os.SEEK_SET)


def pwrite(fd: int, data: bytes | memoryview, offset: int) -> int:
    before = os.lseek(fd, 0, os.SEEK_CUR)
    try:
        os.lseek(fd, offset, os.SEEK_SET)
        return os.write(fd, data)
    finally:
        os.lseek(fd, before, os.SEEK_SET)


def lock(fd: int, shared: bool, wait: bool) -> None:
    """Windows keeps even readers from a locked range, so this locks a byte that no file reaches."""
    flags = (0 if shared else _EXCLUSIVE) | (0 if wait else _FAIL_AT_ONCE)
    if not _kernel.LockFileEx(_handle(fd), flags, 0, 1, 0, ctypes.byref(Overlapped(offset=2**62))):
        if (code := ctypes.get_last_error()) == _LOCK_VIOLATION:
            raise BlockingIOError(errno.EAGAIN, "it is locked")
        raise ctypes.WinError(code)


def lock_folder(path: _Path) -> int:
    """A folder cannot be locked, so a pipe that is named after it stands in."""
    os.stat(path)
    name = pipe_name("lock", path)
    handle = _kernel.CreateNamedPipeW(
        name, _FIRST_INBOUND_PIPE, _NO_REMOTE_CLIENTS, 1, 0, 0, 0, None
    )
    if handle != _INVALID:
        return msvcrt.open_osfhandle(handle, os.O_NOINHERIT)
    if (code := ctypes.get_last_error()) in (_ACCESS_DENIED, _PIPE_BUSY):
        raise BlockingIOError(errno.EAGAIN, "it is locked")
    raise ctypes.WinError(code)


def pipe_name(purpose: str, path: _Path) -> str:
    """The same for every spelling of the path."""
    real = os.path.normcase(os.path.realpath(os.fsdecode(path)))
    return rf"\\.\pipe\triode-{purpose}-{hashlib.sha256(os.fsencode(real)).hexdigest()[:32]}"


def remove_tree(root: _Path) -> None:
    """Removes all that it can, read-only files too, and follows no link or junction."""
    waiting, folders = [_full(root, None)], []
    while waiting:
        with suppress(OSError):
            if is_link(path := waiting.pop()) or not os.path.isdir(path):
                unlink(path)
            else:
                folders.append(path)
                waiting += (os.path.join(path, name) for name in os.listdir(path))
    for folder in reversed(folders):
        with suppress(OSError):
            rmdir(folder)


def _full(path: _Path, folder: int | None) -> str:
    """In the form that has no limit of 260 characters."""
    name = os.fsdecode(path)
    full = os.path.abspath(name if folder is None else os.path.join(_paths[folder], name))
    if full.startswith(("\\\\?\\", "\\\\.\\")):
        return full
    return f"\\\\?\\UNC{full[1:]}" if full.startswith("\\\\") else f"\\\\?\\{full}"


def _create(path: str, flags: int, how: int) -> int:
    rights = {os.O_WRONLY: _WRITE, os.O_RDWR: _READ | _WRITE}.get(flags & 3, _READ)
    share = _SHARE_READ_WRITE | _SHARE_DELETE
    if flags & O_DIRECTORY:
        rights, share = _TRAVERSE, _SHARE_READ_WRITE
    creation = _OPEN_EXISTING
    if flags & os.O_CREAT:
        creation = _CREATE_NEW if flags & os.O_EXCL else _OPEN_ALWAYS
    rights |= 0x80  # To read its attributes.
    handle = _kernel.CreateFileW(path, wintypes.DWORD(rights), share, None, creation, how, None)
    if handle == _INVALID:
        error = ctypes.WinError(ctypes.get_last_error())
        error.filename = path.removeprefix("\\\\?\\")
        raise error
    return msvcrt.open_osfhandle(handle, os.O_NOINHERIT | flags & os.O_APPEND)


def _handle(fd: int) -> wintypes.HANDLE:
    return wintypes.HANDLE(msvcrt.get_osfhandle(fd))


def _insisting(change: Callable[[str], None], path: str) -> None:
    """Removes or replaces `path` although it is read-only, or a virus scanner has it open."""
    deadline, mode = time.monotonic() + _BUSY_SECONDS, None
    while True:
        try:
            return change(path)
        except PermissionError as error:
            if error.winerror not in (_ACCESS_DENIED, _SHARING_VIOLATION):
                raise
            if time.monotonic() > deadline:
                if mode is not None:
                    os.chmod(path, mode)
                error.strerror = "another program has it open, or you may not change it"
                raise
        with suppress(OSError):
            if not (found := os.lstat(path).st_mode) & stat.S_IWRITE and mode is None:
                os.chmod(path, stat.S_IWRITE)
                mode = found
                continue
        time.sleep(0.02)
