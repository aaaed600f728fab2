"""The ACL entries and labels that confine a command on Windows, and where they go.

A command's token is write-restricted: a write must also be allowed to one of the SIDs that triode
lists in it. Each writable folder allows a SID that is made from its path, and each protected path
denies another. An entry thus means nothing to any process whose token lacks its SID.

Such a token restricts neither reads nor a folder's right to delete its children. So it also has low
integrity, which lets it change only what is labelled low, and not read what is labelled hidden.
"""

import re
import struct
from collections.abc import Iterable, Iterator
from enum import IntEnum
from hashlib import sha256
from pathlib import Path

from msgspec import Struct

from triode.pipeline.paths import is_within
from triode.pipeline.policy.permissions import Permissions
from triode.pipeline.sandbox.mounts import boundaries, named_paths

_DELETE, _DELETE_CHILD = 0x10000, 0x40
_MODIFY = 0x1301BF
_ANY_CHANGE = 0xD0156  # Without SYNCHRONIZE and READ_CONTROL, which a read needs too.
_TOKENS = re.compile(r'"[^"]*"|[()]')


class Label(IntEnum):
    """A label holds for every session's commands, so where they differ the highest stays."""

    NONE = 0
    SHOWN = 1
    WRITABLE = 2
    HIDDEN = 3


class Rule(Struct, frozen=True):
    """What one path needs."""

    path: Path
    label: Label = Label.NONE
    allowed: str = ""  # The SID that may write here,
    denied: str = ""  # or the one that may not.

    def entries(self, is_folder: bool) -> list[str]:
        """In SDDL, the text form of an ACL."""
        if self.denied:
            return [f"(D;{'OICI' * is_folder};{_ANY_CHANGE:#x};;;{self.denied})"]
        if not self.allowed:
            return []
        own = f"(A;;{_MODIFY & ~_DELETE:#x};;;{self.allowed})"
        # Without the right to delete children, a deletion needs the entry of what is deleted.
        below = [f"(D;CI;{_DELETE_CHILD:#x};;;WD)", f"(A;OICIIO;{_MODIFY:#x};;;{self.allowed})"]
        return [own, *below * is_folder]


def rules_for(permissions: Permissions) -> list[Rule]:
    """Outermost first, whether or not the paths exist."""
    hidden = {path for path in permissions.hidden if not permissions.can_read(path)}
    rules = {path: Rule(path, Label.HIDDEN) for path in hidden}
    # What a grant shows is also protected. It stays hidden, or all later commands could read it.
    for path in {permissions.workspace, *permissions.shown} - {*permissions.protected}:
        if permissions.can_read(path) and any(is_within(path, each) for each in hidden):
            rules[path] = Rule(path, Label.SHOWN)
    for path, access in boundaries((*named_paths(permissions), *permissions.guarded), permissions):
        if access == "write":
            rules[path] = Rule(path, Label.WRITABLE, allowed=_sid("allow", path))
        elif permissions.can_write(path.parent):
            label = Label.HIDDEN if path in hidden else Label.NONE
            rules[path] = Rule(path, label, denied=_sid("deny", path))
    return [rules[path] for path in sorted(rules)]


def sids_in(rules: Iterable[Rule]) -> tuple[str, ...]:
    """Those for the command's token."""
    return tuple(sid for rule in rules if (sid := rule.allowed or rule.denied))


def with_entries(acl: str, added: Iterable[str]) -> str:
    """Windows reads an ACL in order, so denials go first and inherited entries stay last."""
    head, entries = split_acl(acl)
    for entry in added:
        inherited = (n for n, each in enumerate(entries) if "ID" in _flags(each))
        entries.insert(0 if entry.startswith("(D;") else next(inherited, len(entries)), entry)
    return head + "".join(entries)


def without_entries(acl: str, removed: Iterable[str]) -> str:
    (head, entries), unwanted = split_acl(acl), {*removed}
    return head + "".join(entry for entry in entries if entry not in unwanted)


def split_acl(acl: str) -> tuple[str, list[str]]:
    """Its flags and its entries. An entry's condition may hold brackets and quoted text."""
    return acl.partition("(")[0], [*_entries(acl)]


def _entries(acl: str) -> Iterator[str]:
    depth = start = 0
    for token in _TOKENS.finditer(acl):
        start = start if depth else token.start()
        depth += {"(": 1, ")": -1}.get(token[0], 0)
        if not depth:
            yield acl[start : token.end()]


def _flags(entry: str) -> list[str]:
    return re.findall("..", entry.split(";")[1])


def _sid(purpose: str, path: Path) -> str:
    """It looks like an account of some other domain, and is the same in every session."""
    digest = sha256(f"triode {purpose} {str(path).lower()}".encode(errors="surrogatepass")).digest()
    return "S-1-5-21-{}-{}-{}-{}".format(*struct.unpack_from("<4I", digest))
