"""Starts programs in job objects. Windows ends all of a job's processes when its handle closes.

That also happens when triode is killed. A process cannot leave the job, whatever its parent does.
`Child` starts every command, hook and MCP server.
"""

import ctypes
import errno
import os
import re
import subprocess
import sys
import threading
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from ctypes import byref, c_size_t, c_void_p, sizeof, wintypes
from pathlib import Path

assert sys.platform == "win32"

import msvcrt

import win32api
import win32con
import win32job
import win32process

# With a hidden console of its own, a child gets no Ctrl-C that was meant for triode.
NO_TERMINAL = subprocess.CREATE_NO_WINDOW
# A child waits until it is in its job, so that nothing that it starts can miss the job.
SUSPENDED = win32con.CREATE_SUSPENDED

_LIMITS = win32job.JobObjectExtendedLimitInformation
# Without these, many programs cannot load their libraries or open a socket.
_NEEDED = ("SYSTEMROOT", "SYSTEMDRIVE", "COMSPEC", "PATHEXT")
_MAX_COMMAND_LINE = 32_766
_HANDLE_LIST, _JOB_LIST, _PSEUDO_CONSOLE = 0x20002, 0x2000D, 0x20016
_HAS_ATTRIBUTES, _QUERY_LIMITED = 0x80000, 0x1000

_kernel = ctypes.WinDLL("kernel32", use_last_error=True)


class _StartupInfo(ctypes.Structure):
    _fields_ = (
        ("size", wintypes.DWORD),
        ("names", c_void_p * 3),
        ("window", wintypes.DWORD * 7),
        ("flags", wintypes.DWORD),
        ("show", wintypes.WORD * 2),
        ("reserved", c_void_p),
        ("streams", c_void_p * 3),
        ("attributes", c_void_p),
    )


class _Created(ctypes.Structure):
    _fields_ = (("process", c_void_p), ("thread", c_void_p), ("ids", wintypes.DWORD * 2))


class Job:
    """A set of processes, which holds all that they start."""

    def __init__(self) -> None:
        self.handle = win32job.CreateJobObject(None, "")
        limits = win32job.QueryInformationJobObject(self.handle, _LIMITS)
        limits["BasicLimitInformation"]["LimitFlags"] = win32job.JOB_OBJECT_LIMIT_KILL_ON_JOB_CLOSE
        win32job.SetInformationJobObject(self.handle, _LIMITS, limits)

    def adopt(self, pid: int) -> None:
        """Takes in a process, and lets it run if it was started `SUSPENDED`."""
        process = win32api.OpenProcess(win32con.PROCESS_ALL_ACCESS, False, pid)
        try:
            win32job.AssignProcessToJobObject(self.handle, process)
        except win32api.error as error:
            win32api.TerminateProcess(process, 1)
            raise ctypes.WinError(error.winerror) from None
        ctypes.WinDLL("ntdll").NtResumeProcess(c_void_p(int(process)))

    @property
    def is_empty(self) -> bool:
        """The host of a hidden console does not count, since it ends by itself."""
        pids = win32job.QueryInformationJobObject(self.handle, win32job.JobObjectBasicProcessIdList)
        return not any(map(_is_at_work, pids))

    def kill(self, status: int) -> None:
        win32job.TerminateJobObject(self.handle, status)

    def close(self) -> None:
        self.handle.Close()


class Child:
    """A program in a job of its own. Closing it ends the program and all that it started."""

    def __init__(
        self,
        argv: Sequence[str],
        env: Mapping[str, str],
        cwd: Path,
        streams: Sequence[int],
        *,
        tty: bool = False,
    ) -> None:
        """`argv` begins with a full path. `streams` are the descriptors of its standard streams.

        With `tty`, the first two are the ends of a pseudo console.
        """
        self.job, self._console = Job(), c_void_p()
        handles = [msvcrt.get_osfhandle(fd) for fd in streams]
        startup = _StartupInfo(size=sizeof(_StartupInfo), flags=win32con.STARTF_USESTDHANDLES)
        flags = _HAS_ATTRIBUTES | win32con.CREATE_UNICODE_ENVIRONMENT
        # It is made inside the job, so no moment exists at which triode's death would leave it.
        jobs = (c_void_p * 1)(int(self.job.handle))
        attributes = [(_JOB_LIST, jobs, sizeof(jobs))]
        with ExitStack() as temporary, ExitStack() as on_failure:
            on_failure.callback(self.close)
            if tty:
                ends = map(c_void_p, handles[:2])
                if _kernel.CreatePseudoConsole(_size(24, 80), *ends, 0, byref(self._console)):
                    raise OSError(errno.ENOTSUP, "this Windows has no pseudo consoles")
                attributes.append((_PSEUDO_CONSOLE, self._console, sizeof(c_void_p)))
            else:
                startup.streams[:] = [_inheritable(each, temporary) for each in handles]
                attributes.append((_HANDLE_LIST, startup.streams, sizeof(startup.streams)))
                flags |= NO_TERMINAL
            startup.attributes = ctypes.addressof(listed := _attribute_list(attributes))
            temporary.callback(_kernel.DeleteProcThreadAttributeList, listed)
            program, line = command_line(argv)
            created, block = _Created(), _environment_block(env)
            arguments = (program, ctypes.create_unicode_buffer(line), None, None, not tty, flags)
            arguments += (block, str(cwd), byref(startup), byref(created))
            _check(_kernel.CreateProcessW(*arguments))
            on_failure.pop_all()
        win32api.CloseHandle(created.thread)
        self.handle = subprocess.Handle(created.process)

    @property
    def status(self) -> int:
        return int(win32process.GetExitCodeProcess(int(self.handle)))

    def resize(self, rows: int, columns: int) -> None:
        if self._console:
            _kernel.ResizePseudoConsole(self._console, _size(rows, columns))

    def close_console(self) -> threading.Thread:
        """Has the pseudo console write what it still holds, which blocks until that is read."""
        console, self._console = self._console, c_void_p()
        closing = threading.Thread(target=_close_console, args=(console,), daemon=True)
        closing.start()
        return closing

    def close(self) -> None:
        self.job.close()
        if self._console:
            self.close_console()


def with_system_variables(env: Mapping[str, str]) -> dict[str, str]:
    """Names are put in upper case, since Windows takes `Path` and `PATH` for one variable."""
    needed = {name: os.environ[name] for name in _NEEDED if name in os.environ}
    return needed | {name.upper(): value for name, value in env.items()}


def command_line(argv: Sequence[str]) -> tuple[str, str]:
    """The program to start, and its command line."""
    if any("\0" in word for word in argv):
        raise OSError(errno.EINVAL, "an argument holds a NUL character")
    program, line = argv[0], subprocess.list2cmdline(argv)
    if program.lower().endswith((".bat", ".cmd")):
        # cmd.exe reads the arguments of a batch file as a script, in which these cannot be quoted.
        if found := re.search(r'["%\r\n]', "".join(argv)):
            raise OSError(errno.EINVAL, f"a batch file cannot be given {found[0]!r}")
        quoted = (w if re.fullmatch(r"[\w@./:\\-]+", w) else _in_quotes(w) for w in argv)
        program = os.path.join(win32api.GetSystemDirectory(), "cmd.exe")
        line = f'cmd.exe /d /v:off /s /c "{" ".join(quoted)}"'
    if len(line.encode("utf-16-le", "surrogatepass")) // 2 > _MAX_COMMAND_LINE:
        reason = f"Windows allows {_MAX_COMMAND_LINE:,} characters. Put the script in a file"
        raise OSError(errno.E2BIG, reason)
    return program, line


def _in_quotes(word: str) -> str:
    return '"{}"'.format(re.sub(r"\\+$", lambda ending: ending[0] * 2, word))


def _environment_block(env: Mapping[str, str]) -> bytes:
    entries = [f"{name}={value}" for name, value in sorted(with_system_variables(env).items())]
    if name := next((entry.partition("=")[0] for entry in entries if "\0" in entry), None):
        raise OSError(errno.EINVAL, f"the variable {name!r} holds a NUL character")
    return "\0".join([*entries, "\0"]).encode("utf-16-le", "surrogatepass")


def _attribute_list(attributes: Sequence[tuple[int, object, int]]) -> ctypes.Array[ctypes.c_char]:
    size = c_size_t()
    _kernel.InitializeProcThreadAttributeList(None, len(attributes), 0, byref(size))
    listed = ctypes.create_string_buffer(size.value)
    _check(_kernel.InitializeProcThreadAttributeList(listed, len(attributes), 0, byref(size)))
    for kind, value, length in attributes:
        update = _kernel.UpdateProcThreadAttribute
        _check(update(listed, 0, c_size_t(kind), value, c_size_t(length), None, None))
    return listed


def _inheritable(handle: int, owner: ExitStack) -> int:
    us = win32api.GetCurrentProcess()
    copy = win32api.DuplicateHandle(us, handle, us, 0, True, win32con.DUPLICATE_SAME_ACCESS)
    owner.callback(copy.Close)
    return int(copy)


def _is_at_work(pid: int) -> bool:
    name, size = ctypes.create_unicode_buffer(1024), wintypes.DWORD(1024)
    with suppress(win32api.error):
        process = win32api.OpenProcess(_QUERY_LIMITED, False, pid)
        _kernel.QueryFullProcessImageNameW(c_void_p(int(process)), 0, name, byref(size))
    return Path(name.value) != Path(win32api.GetSystemDirectory(), "conhost.exe")


def _close_console(console: c_void_p) -> None:
    if console:
        _kernel.ClosePseudoConsole(console)


def _size(rows: int, columns: int) -> wintypes.DWORD:
    return wintypes.DWORD(rows << 16 | columns)


def _check(succeeded: int) -> None:
    if not succeeded:
        raise ctypes.WinError(ctypes.get_last_error())
