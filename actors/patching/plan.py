"""Works out all that a patch would do, before anything is written."""

import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Set
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from msgspec import Struct

from triode.actors.patching.files import (
    ChangedMeanwhile,
    Entry,
    File,
    Link,
    Replacement,
    folders_locked,
    read_entry,
    replace_all,
)
from triode.actors.system import is_link
from triode.actors.system.files import checked_path, resolved
from triode.pipeline.patch import Add, Delete, Operation, Patch, PatchError, Update
from triode.pipeline.patch.parser import Overwrite
from triode.pipeline.patch.rewrite import rewrite

if TYPE_CHECKING:
    from triode.pipeline.redaction import Redactor


class PlannedChange(Struct, frozen=True):
    """One file's change, as it is shown to the user."""

    path: Path
    kind: Literal["add", "delete", "update"]
    # Hunks for an update; the file's content for an add or a delete.
    diff: str
    move_path: Path | None = None


class PatchPlan(Struct, frozen=True):
    """All that a patch will do. `summary` is for the model, and `commit_plan` does the rest."""

    changes: tuple[PlannedChange, ...]
    summary: str
    replacements: tuple[Replacement, ...]


class _Step(Struct, frozen=True):
    """An operation with its paths resolved."""

    operation: Operation
    # The name in its real folder. It differs from `target` where it is a link.
    entry: Path
    target: Path
    destination: Path | None = None

    @property
    def paths(self) -> set[Path]:
        return {self.entry, self.target, self.destination} if self.destination else {self.target}


def touched_paths(patch: Patch, cwd: Path) -> set[Path]:
    """Every path that the patch would read or change. No file is opened.

    A write goes through a link, to its target. A delete takes the link alone. A move takes the
    link along and edits its target.
    """
    return {path for step in _resolve(patch, cwd) for path in step.paths}


def plan_patch(
    patch: Patch,
    cwd: Path,
    checked: Set[Path] | None = None,
    redactor: "Redactor | None" = None,
    env_files: dict[Path, dict[str, str]] | None = None,
) -> PatchPlan:
    """`checked` is what `touched_paths` gave; no path outside it is read or planned for.

    With a `redactor`, the patch applies to the files as the model saw them, with placeholders.
    It may copy the secrets of `env_files`, given by placeholder, to another .env file.
    """
    steps = list(_resolve(patch, cwd))
    for step in steps:
        if checked is not None and not step.paths <= checked:
            raise PatchError(f"{step.operation.path} now leads somewhere else. Try again.")
    return _Draft(redactor, env_files or {}).plan(steps)


def plan_for_entries(
    patch: Patch, locate: Callable[[str], Path], entries: Mapping[Path, Entry], redactor: "Redactor"
) -> PatchPlan:
    """For files that the caller has read, since triode cannot open them itself."""
    draft = _Draft(redactor, {}, entries)

    def step(operation: Operation) -> _Step:
        path, *moved = map(locate, names_in([operation]))
        return _Step(operation, path, path, next((to for to in moved if to != path), None))

    return draft.plan([*map(step, patch)])


def names_in(operations: Iterable[Operation]) -> Iterator[str]:
    for operation in operations:
        yield operation.path
        if isinstance(operation, Update) and operation.move_to:
            yield operation.move_to


def commit_plan(
    plan: PatchPlan,
    umask: int | None = None,
    plan_again: Callable[[], PatchPlan] | None = None,
    recording: Callable[[PatchPlan], AbstractContextManager[object]] = nullcontext,
) -> PatchPlan:
    """Write all files or none. It does not await, so no cancellation can stop it half way.

    If a file has changed since, a patch that only updates is planned again. Returns the plan used.
    """
    with folders_locked(replacement.path for replacement in plan.replacements):
        try:
            with recording(plan):
                replace_all(plan.replacements, umask)
        except ChangedMeanwhile:
            if not plan_again or any(c.kind != "update" or c.move_path for c in plan.changes):
                raise
            with recording(plan := plan_again()):
                replace_all(plan.replacements, umask)
    return plan


def _resolve(patch: Patch, cwd: Path) -> Iterator[_Step]:
    removed_links: set[Path] = set()

    def follow(name: str) -> Path:
        path = cwd / checked_path(name)
        if removed_links and not removed_links.isdisjoint(map(_entry, [path, *path.parents])):
            raise PatchError(f"{name} is reached by a link that this patch removes. Send two.")
        return resolved(path)

    for operation in patch:
        target = follow(operation.path)
        entry = _entry(cwd / operation.path)
        moved = isinstance(operation, Update) and operation.move_to and follow(operation.move_to)
        destination = moved if moved and moved != target else None
        if (destination or isinstance(operation, Delete)) and is_link(entry):
            removed_links.add(entry)
        yield _Step(
            operation, entry, entry if isinstance(operation, Delete) else target, destination
        )


def _entry(path: Path) -> Path:
    if sys.platform == "win32" and not is_link(path):  # The name's true letter case and long form.
        return resolved(path)
    return Path(os.path.normpath(resolved(path.parent) / path.name))


class _Draft:
    """The files as the operations so far would leave them."""

    def __init__(
        self,
        redactor: "Redactor | None",
        secrets: dict[Path, dict[str, str]],
        given: Mapping[Path, Entry] = {},
    ) -> None:
        self._redactor = redactor
        self._secrets = dict(secrets)  # By file and placeholder.
        self._given = given
        self.before = dict(given)
        self.after = dict(given)
        self.changes: list[PlannedChange] = []
        self.summary: list[str] = []

    def _read_secrets(self, steps: list[_Step], redactor: "Redactor") -> "Redactor | None":
        """Returns the redactor through which the patch sees the files, if it needs one.

        Matched against the true text, a guess would reveal part of a secret, or change it.
        """
        from triode.pipeline.redaction import placeholders_in

        operations = [step.operation for step in steps]
        chunks = [c for each in operations if isinstance(each, Update) for c in each.chunks]
        sought = [line for c in chunks if not isinstance(c, Overwrite) for line in c.old]
        has_placeholder = bool(placeholders_in(repr(operations)))
        if not (has_placeholder or any(not isinstance(chunk, Overwrite) for chunk in chunks)):
            return None
        redactor = redactor.showing_those_in(_text(b"\n".join(sought)))
        for step in steps:
            is_wanted = has_placeholder or isinstance(step.operation, Update)
            if is_wanted and isinstance(entry := self._read(step.target), File):
                self._secrets[step.target] = redactor.values_in(_text(entry.data))
        return redactor if has_placeholder or any(self._secrets.values()) else None

    def plan(self, steps: list[_Step]) -> PatchPlan:
        self._redactor = self._redactor and self._read_secrets(steps, self._redactor)
        for step in steps:
            self._apply(step)
        replacements = (
            Replacement(path, self.before[path], self.after[path]) for path in self.after
        )
        return PatchPlan(tuple(self.changes), "\n".join(self.summary), tuple(replacements))

    def _apply(self, step: _Step) -> None:
        match step.operation:
            case Add(name, lines):
                self._add(name, step.target, b"".join(line + b"\n" for line in lines))
            case Delete(name):
                self._delete(name, step.target)
            case Update() as update:
                self._update(update, step)

    def _add(self, name: str, path: Path, data: bytes) -> None:
        old = self._file(name, path)
        # Models rewrite a file by deleting it and adding it again. It keeps its mode then too.
        former = old or self.before[path]
        self.after[path] = File(
            self._restored(data, path), former.mode if isinstance(former, File) else None
        )
        self._record(PlannedChange(path, "add", data.decode()), f"A {name}", _replaced(old))

    def _delete(self, name: str, path: Path) -> None:
        old = self._read(path)
        if old is None:
            raise PatchError(f"Cannot delete {name}: there is no such file.")
        self.after[path] = None
        data = old.data if isinstance(old, File) else os.fsencode(old.target)
        shown = "" if b"\0" in data else data.decode(errors="replace")
        self._record(PlannedChange(path, "delete", shown), f"D {name}", [])

    def _update(self, update: Update, step: _Step) -> None:
        old = self._file(update.path, step.target)
        if old is None:
            raise PatchError(f"Cannot update {update.path}: there is no such file.")
        seen = self._redacted(old.data, step.target)
        held = self._secrets.get(step.target, {}) if self._redactor else {}
        try:
            new = rewrite(seen, update.chunks, [k.encode() for k, v in held.items() if k != v])
        except PatchError as error:
            raise PatchError(f"{update.path}: {error}") from None
        self.after[step.target] = File(self._restored(new.data, step.target), old.mode)
        notes = [f"matched ignoring {' and '.join(new.overlooked)}"] if new.overlooked else []
        if step.destination:
            notes += [f"moved from {update.path}", *_replaced(self._read(step.destination))]
            self._move(step.entry, step.destination, step.target)
            change = PlannedChange(step.entry, "update", new.diff, step.destination)
            self._record(change, f"M {update.move_to}", notes)
        else:
            if new.data == seen:
                notes.append("unchanged")
            self._record(PlannedChange(step.target, "update", new.diff), f"M {update.path}", notes)

    def _redacted(self, data: bytes, path: Path) -> bytes:
        if not self._redactor:
            return data
        # An earlier operation may have brought the file more secrets.
        self._secrets[path] = self._secrets.get(path, {}) | self._redactor.values_in(_text(data))
        seen = _data(self._redactor.redact(_text(data)))
        if self._restored(seen, path) != data:
            raise PatchError(f"{path} holds both a secret and its placeholder. Use a command.")
        return seen

    def _restored(self, data: bytes, path: Path) -> bytes:
        if not self._redactor:
            return data
        old = _text(entry.data) if isinstance(entry := self._read(path), File) else ""
        return _data(self._redactor.restore(_text(data), path, self._secrets, old))

    def _move(self, source: Path, destination: Path, target: Path) -> None:
        entry = self._read(source)
        if isinstance(entry, Link) and not os.path.isabs(entry.target):
            entry = Link(os.path.relpath(target, destination.parent))
        self.after[source], self.after[destination] = None, entry

    def _file(self, name: str, path: Path) -> File | None:
        """The file that is about to be written over."""
        entry = self._read(path)
        if isinstance(entry, Link):
            raise PatchError(f"{name} is a link that cannot be followed.")
        # A rename would get past the file's own permissions.
        if self.before[path] and path not in self._given and not os.access(path, os.W_OK):
            raise PatchError(f"{name} is read-only.")
        return entry

    def _read(self, path: Path) -> Entry:
        if path not in self.after:
            self.before[path] = self.after[path] = read_entry(path)
        return self.after[path]

    def _record(self, change: PlannedChange, line: str, notes: list[str]) -> None:
        self.changes.append(change)
        self.summary.append(f"{line} ({'; '.join(notes)})" if notes else line)


def _text(data: bytes) -> str:
    return data.decode(errors="surrogateescape")


def _data(text: str) -> bytes:
    return text.encode(errors="surrogateescape")


def _replaced(old: Entry) -> list[str]:
    return ["replaced an existing file"] if old else []
