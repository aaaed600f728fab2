"""Puts the sandbox's ACL entries and labels on the user's files, and takes them off again.

Each change is recorded before it is made, so that it can be undone after a crash too. Sessions
share the changes and the record, and the last one to end undoes them all.
"""

import os
import sys
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import msgspec
from msgspec import Struct

assert sys.platform == "win32"

from triode.actors.system import lock
from triode.actors.system.files import locked, private_folder, read_text, replace_file, resolved
from triode.actors.windows import security
from triode.actors.windows.security import INHERITABLE, LOW, MEDIUM, NO_READS, NO_WRITES, RawLabel
from triode.pipeline.errors import TriodeError
from triode.pipeline.sandbox.acl import Label, Rule, split_acl, with_entries, without_entries

_LABELS = {
    Label.SHOWN: (NO_WRITES, MEDIUM),
    Label.WRITABLE: (NO_WRITES, LOW),
    Label.HIDDEN: (NO_WRITES | NO_READS, MEDIUM),
}


class _Change(Struct):
    """What triode has done to one path."""

    entries: list[str] = []
    label: Label = Label.NONE
    old_label: RawLabel | None = None


class Acls:
    """One session's use of the changes. All of its methods can be slow."""

    def __init__(self, home: Path) -> None:
        folder = private_folder(home / "sandbox-acls")
        self._record, self._editing = folder / "changes.json", folder / "editing"
        self._users = folder / "users"
        with locked(self._editing):
            self._use = self._users.open("ab")
            lock(self._use, shared=True, wait=True)

    def apply(self, rules: Iterable[Rule]) -> None:
        with locked(self._editing):
            changes = self._load()
            for rule in rules:
                try:
                    self._apply(rule, changes)
                except FileNotFoundError:
                    continue
                except OSError as error:
                    raise TriodeError(
                        f"The sandbox cannot set the permissions of {rule.path}: {error.strerror}. "
                        "You need full control of it, on an NTFS disk."
                    ) from error

    def close(self) -> tuple[list[str], list[str]] | None:
        """The paths that it restored, and why it could not restore others.

        None if another session still needs the changes.
        """
        with locked(self._editing):
            self._use.close()
            with self._users.open("ab") as users:
                try:
                    lock(users)
                except BlockingIOError:
                    return None
            return self._restore_all()

    def _apply(self, rule: Rule, changes: dict[str, _Change]) -> None:
        if rule.allowed and resolved(rule.path) != rule.path:  # A link has been put on the way.
            return
        acl, label = security.read_security(rule.path)
        if not security.keeps_acls(rule.path) or "NO_ACCESS_CONTROL" in acl:
            raise OSError(0, "it has no ACL")
        is_folder, change = os.path.isdir(rule.path), changes.get(str(rule.path), _Change())
        wanted = map(security.spelled_by_windows, rule.entries(is_folder))
        missing = [entry for entry in wanted if entry not in split_acl(acl)[1]]
        new_label = None
        if level := max(rule.label, change.label):
            new_label = (INHERITABLE * is_folder, *_LABELS[level])
            change.old_label = change.old_label if change.label else label
        labels = [new_label] if new_label and new_label != label else None
        if missing or labels:
            change.entries, change.label = [*dict.fromkeys(change.entries + missing)], level
            changes[str(rule.path)] = change
            self._save(changes)
            new_acl = with_entries(acl, missing) if missing else None
            security.write_security(rule.path, new_acl, labels)

    def _restore_all(self) -> tuple[list[str], list[str]]:
        changes, restored, failures = self._load(), [], []
        for path in sorted(changes):
            try:
                with suppress(FileNotFoundError):
                    _restore(Path(path), changes[path])
                    restored.append(path)
                del changes[path]
            except OSError as error:
                failures.append(f"{path}: {error.strerror}")
        self._save(changes)
        return restored, failures

    def _load(self) -> dict[str, _Change]:
        try:
            return msgspec.json.decode(read_text(self._record) or "{}", type=dict[str, _Change])
        except msgspec.DecodeError as error:
            raise TriodeError(f"{self._record} is damaged: {error}.") from error

    def _save(self, changes: dict[str, _Change]) -> None:
        replace_file(self._record, msgspec.json.encode(changes))


def _restore(path: Path, change: _Change) -> None:
    """What the user has changed meanwhile stays."""
    acl, label = security.read_security(path)
    cleaned = without_entries(acl, change.entries)
    is_ours = change.label and label and label != change.old_label and label[1:] in _LABELS.values()
    labels = [*filter(None, [change.old_label])] if is_ours else None
    security.write_security(path, cleaned if cleaned != acl else None, labels)
