"""Logs a patch in a journal, as the sandbox's listener logs a command."""

import os
from itertools import takewhile
from pathlib import Path

from triode.actors.patching import PatchPlan
from triode.actors.patching.files import Entry, File
from triode.actors.supervisor.journal import Fields, JournalWriter, fields_of
from triode.actors.supervisor.messages import JournalSpec
from triode.actors.undo.disk import place_of
from triode.pipeline.paths import slashed


class PatchLog:
    """Call `begin` before the patch is applied, and `settle` or `take_back` afterwards."""

    def __init__(self, spec: JournalSpec, plan: PatchPlan, scratch: Path) -> None:
        self._journal = JournalWriter(spec)
        self._changes: list[str] = []
        self._written: list[tuple[str, Path, Entry]] = []
        changed = (each for each in plan.replacements if each.before != each.after)
        self._files = {each.path: each for each in changed if not each.path.is_relative_to(scratch)}
        self._sources = {
            change.move_path: change.path
            for change in plan.changes
            if (source := self._files.get(change.path)) and source.after is None
            if (target := self._files.get(change.move_path or change.path)) and target.after
            if not target.before
        }

    def begin(self) -> None:
        folders = (takewhile(_is_missing, path.parents) for path in self._files)
        for folder in sorted({folder for missing in folders for folder in missing}):
            self._written.append((self._log("create", folder, None), folder, None))
        moved = {*self._sources.values()}
        for path, file in self._files.items():
            if path in moved:
                continue
            before = (
                self._fields(path, file.before, is_going=not file.after) if file.before else None
            )
            if source := self._sources.get(path):
                before = self._fields(source, self._files[source].before, is_going=True)
                self._log("rename", path, None, slashed(source), before)
            change = self._log("write" if file.after else "remove", path, before)
            if file.after:
                self._written.append((change, path, file.after))
                self._journal.defer(("staged", change, slashed(path.with_name(file.temporary))))
        self._journal.append()

    def settle(self) -> int:
        """Returns how many bytes were saved."""
        for change, path, entry in self._written:
            self._journal.defer(("settled", change, self._fields(path, entry)))
        self._journal.append()
        return self._journal.used

    def take_back(self) -> None:
        self._journal.append(*(("failed", change) for change in self._changes))

    def close(self) -> None:
        self._journal.close()

    def _log(self, action: str, path: Path, before: Fields | None, *moved: object) -> str:
        self._changes.append(change := self._journal.new_id())
        self._journal.defer((action, change, slashed(path), before, *moved))
        return change

    def _fields(self, path: Path, entry: Entry, is_going: bool = False) -> Fields:
        with place_of(slashed(path)) as place:
            status, name, saved = place.existing(), self._journal.new_id(), None
            if isinstance(entry, File):
                if is_going and status.st_nlink > 1:  # So that it can join its other names again.
                    saved = self._journal.save(name, place, status, by_link=True)
                saved = saved or self._journal.save_bytes(name, entry.data)
            return fields_of(place, status, saved)


def _is_missing(folder: Path) -> bool:
    return not os.path.lexists(folder)
