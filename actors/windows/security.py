"""Makes restricted tokens, and reads and writes a file's ACL and its integrity label."""

import ctypes
import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

assert sys.platform == "win32"

import win32api
import win32con
import win32file
import win32security as security

# A label's inheritance flags, what it keeps from a process below it, and its level.
RawLabel = tuple[int, int, str]
LOW, MEDIUM = "S-1-16-4096", "S-1-16-8192"
NO_WRITES, NO_READS, INHERITABLE = 1, 2, 3

_EVERYONE, _SYSTEM = "S-1-1-0", "S-1-5-18"
_NO_PRIVILEGES, _NOT_ADMINISTRATOR, _WRITE_RESTRICTED = 1, 4, 8
_IS_LOGON, _IS_INTEGRITY, _INHERITED = 0xC0000000, 0x20, 0x10
_ACL, _LABEL, _KEEPS_OUT, _INHERITS = 4, 0x10, -0x80000000, 0x20000000
_FILE, _SDDL, _KEEPS_ACLS = security.SE_FILE_OBJECT, security.SDDL_REVISION_1, 8


def restricted_token(sids: Iterable[str]) -> Any:
    """This user's token at low integrity, which can write only what one of `sids` may."""
    with _as_os_error():
        own = security.OpenProcessToken(win32api.GetCurrentProcess(), security.TOKEN_ALL_ACCESS)
        user = security.GetTokenInformation(own, security.TokenUser)[0]
        groups = security.GetTokenInformation(own, security.TokenGroups)
        logon = [sid for sid, flags in groups if flags & _IS_LOGON == _IS_LOGON]
        # No program starts without the last two. The user's own SID would allow every write.
        listed = [*map(_sid, sids), *logon, _sid(_EVERYONE)]
        flags = _NO_PRIVILEGES | _NOT_ADMINISTRATOR | _WRITE_RESTRICTED
        token = security.CreateRestrictedToken(own, flags, None, None, [(s, 0) for s in listed])
        # A command's own pipes and processes get this ACL, which must name a SID of each list.
        default = security.ACL()
        for sid in (user, _sid(_SYSTEM), *(logon or listed[:1])):
            default.AddAccessAllowedAce(security.ACL_REVISION, win32con.GENERIC_ALL, sid)
        security.SetTokenInformation(token, security.TokenDefaultDacl, default)
        level = _sid(LOW), _IS_INTEGRITY
        security.SetTokenInformation(token, security.TokenIntegrityLevel, level)
        return token


def keeps_acls(path: Path) -> bool:
    with _as_os_error():
        volume = win32file.GetVolumePathName(str(path))
        return bool(win32api.GetVolumeInformation(volume)[3] & _KEEPS_ACLS)


def spelled_by_windows(entry: str) -> str:
    """An entry as it reads once it is in an ACL."""
    return "(" + _text_of(_descriptor_of(f"D:{entry}")).partition("(")[2]


def read_security(path: Path) -> tuple[str, RawLabel | None]:
    """The ACL in SDDL, and the label unless that is inherited."""
    with _opened(path, 0) as handle:
        found = security.GetSecurityInfo(handle, _FILE, _ACL | _LABEL)
        labels = found.GetSecurityDescriptorSacl()
        for number in range(labels.GetAceCount() if labels else 0):
            (_, flags), policy, level = labels.GetAce(number)
            if not flags & _INHERITED:
                return _text_of(found), (flags, policy, security.ConvertSidToStringSid(level))
        return _text_of(found), None


def write_security(path: Path, acl: str | None, labels: list[RawLabel] | None) -> None:
    """None leaves that part as it is. Windows updates all that inherits it, which can be slow."""
    parts, rights, entries, listed = 0, 0, None, None
    if acl is not None:
        parts |= _ACL | (_KEEPS_OUT if "P" in acl.partition("(")[0] else _INHERITS)
        rights, entries = win32con.WRITE_DAC, _descriptor_of(acl).GetSecurityDescriptorDacl()
    if labels is not None:
        parts, rights, listed = parts | _LABEL, rights | win32con.WRITE_OWNER, security.ACL()
        for flags, policy, level in labels:
            listed.AddMandatoryAce(security.ACL_REVISION, flags, policy, _sid(level))
    if parts:
        with _opened(path, rights) as handle:
            security.SetSecurityInfo(handle, _FILE, parts, None, None, entries, listed)


@contextmanager
def _opened(path: Path, rights: int) -> Iterator[Any]:
    """A link is not followed, since a command could aim one at anything."""
    flags = win32con.FILE_FLAG_BACKUP_SEMANTICS | win32file.FILE_FLAG_OPEN_REPARSE_POINT
    sharing = win32con.FILE_SHARE_READ | win32con.FILE_SHARE_WRITE | win32con.FILE_SHARE_DELETE
    with _as_os_error():
        rights |= win32con.READ_CONTROL
        handle = win32file.CreateFile(
            os.fspath(path), rights, sharing, None, win32con.OPEN_EXISTING, flags, None
        )
        try:
            yield handle
        finally:
            handle.Close()


@contextmanager
def _as_os_error() -> Iterator[None]:
    try:
        yield
    except win32api.error as error:
        raise ctypes.WinError(error.winerror) from None


def _sid(text: str) -> Any:
    return security.ConvertStringSidToSid(text)


def _descriptor_of(text: str) -> Any:
    with _as_os_error():
        return security.ConvertStringSecurityDescriptorToSecurityDescriptor(text, _SDDL)


def _text_of(descriptor: Any) -> str:
    convert = security.ConvertSecurityDescriptorToStringSecurityDescriptor
    return str(convert(descriptor, _SDDL, _ACL))
