"""A batch's output folder.

A run's files are written before its line in results.jsonl, so a run that has a line has all of its
files.
"""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import chain
from pathlib import Path
from typing import IO, TypeVar

import msgspec
from msgspec import Struct

from triode.actors.batch.reopening import remember_run
from triode.actors.storage.store import ThreadStore
from triode.actors.system import lock_folder, unlock_folder
from triode.actors.system.files import locked, private_folder, read_text, replace_file, resolved
from triode.pipeline.batch.conditions import Plan
from triode.pipeline.batch.runs import (
    AGENTS,
    COMMIT_DIFF,
    DIFF,
    FORMAT,
    IGNORED,
    LOG,
    TRANSCRIPT,
    FinishedRun,
    Key,
    Outcome,
    Spent,
)
from triode.pipeline.batch.tasks import folder_name
from triode.pipeline.errors import TriodeError
from triode.pipeline.json_text import encode_lines
from triode.pipeline.transcript.reader import split_transcripts

RESULTS, TOTALS, PLAN, REPORT = "results.jsonl", "batch.json", "plan.json", "report.html"
RESULT = "result.json"
_EARLIER = "earlier-"
_RUN_FILES = DIFF, COMMIT_DIFF, IGNORED, TRANSCRIPT, AGENTS, LOG
_KNOWN_OUTPUTS = "batch-outputs"
_Stored = TypeVar("_Stored")


class _Versioned(Struct):
    format: int


class _Totals(Struct, frozen=True, omit_defaults=True):
    """The contents of batch.json."""

    format: int
    tokens: int
    cost: float
    is_partial: bool = False


class Results:
    """Reads an output folder, even while a batch is writing to it."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._file = folder / RESULTS

    def __iter__(self) -> Iterator[Outcome]:
        """The last result of each run, unless its task has been edited or removed since."""
        plan = self.plan()
        return (outcome for outcome in self.stored() if outcome.counts_in(plan))

    def stored(self) -> Iterator[Outcome]:
        if not self._file.is_file():
            raise TriodeError(f"{self.folder} has no {RESULTS}; give the --out of a batch")
        with self._file.open("rb") as file:
            last: dict[Key, int] = {outcome.key: number for number, outcome in self._lines(file)}
            file.seek(0)
            yield from (o for number, o in self._lines(file) if last.get(o.key) == number)

    def plan(self) -> Plan:
        """Empty for a folder from before plans were stored."""
        return _read_own(self.folder / PLAN, Plan())

    def spent(self) -> Spent:
        """What every command on this folder has spent, in unfinished and repeated runs too."""
        totals = _read_own(self.folder / TOTALS, _Totals(FORMAT, 0, 0))
        return Spent(totals.tokens, totals.cost, totals.is_partial)

    def relies_on(self, file: Path) -> bool:
        """Whether this existing file holds the batch's results or its tasks."""
        own = {RESULTS, TOTALS, PLAN}
        name = resolved(file).name
        for outcome in self.stored():
            own.add(outcome.task_file or RESULTS)
            if name in _RUN_FILES:
                own.add(f"{outcome.folder}/{name}")
        return any(os.path.exists(path := self.folder / n) and file.samefile(path) for n in own)

    def read(self, run_folder: str, name: str) -> bytes:
        """The folder may have come from anyone, so nothing outside it is read."""
        path = resolved(self.folder / run_folder / name)
        inside = path.is_relative_to(self.folder.resolve()) and path.is_file()
        return path.read_bytes() if inside else b""

    def failed_tries(self, latest: Outcome) -> dict[str, Outcome]:
        """The tries that `latest` replaced because they failed, in order, by their folders."""
        if not any(retry.was_scored for retry in latest.retries):
            return {}
        found = {}
        # A run is in its task's own folder until the batch gets repeats or variants.
        for parent in {latest.folder, folder_name(latest.id)}:
            for path in (self.folder / parent).glob(f"{_EARLIER}*"):
                folder = f"{parent}/{path.name}"
                with suppress(ValueError):  # The user may have cleared it out.
                    earlier = msgspec.json.decode(self.read(folder, RESULT), type=Outcome)
                    is_whole = not earlier.changed or (path / DIFF).is_file()
                    if is_whole and latest.is_second_chance_for(earlier):
                        found[folder] = earlier
        return dict(sorted(found.items(), key=lambda item: len(item[1].retries)))

    def _lines(self, file: IO[bytes]) -> Iterator[tuple[int, Outcome]]:
        for number, whole in enumerate(file, 1):
            line = whole.removeprefix(b"\xef\xbb\xbf").strip()
            try:
                if line and (found := msgspec.json.decode(line, type=_Versioned).format) > FORMAT:
                    raise TriodeError(f"{self._file} has format {found}; upgrade triode to read it")
                if line:
                    yield number, msgspec.json.decode(line, type=Outcome)
            except (ValueError, RecursionError) as error:
                torn = not (whole.endswith(b"\n") or isinstance(error, msgspec.ValidationError))
                if not torn:
                    problem = f"line {number} is not a batch's result ({error})"
                    raise TriodeError(f"{self._file}: {problem}; mend or delete it") from None


class OutputFolder(Results):
    """Writes an output folder. `open_output` holds a lock, so there is only one writer."""

    def __init__(self, folder: Path, home: Path) -> None:
        super().__init__(folder)
        self._store = ThreadStore(home)
        self.save_spent(self.spent())

    def record(self, finished: FinishedRun) -> None:
        outcome = finished.outcome
        (folder := self.folder / outcome.folder).mkdir(parents=True, exist_ok=True)
        self._save_diff(finished)
        transcript, *agents = split_transcripts(finished.transcript) or [b""]
        (folder / TRANSCRIPT).write_bytes(transcript)
        _write_if_any(folder / AGENTS, b"".join(agents))
        if outcome.thread_id and transcript:
            self._store_thread(outcome.thread_id, transcript)
            remember_run(self._store, outcome, finished.commit_diff or finished.diff)
        self.amend(outcome, finished.log)

    def regrade(self, finished: FinishedRun) -> None:
        """The new check may have needed ignored files, which the diff then holds."""
        if finished.diff != self.read((outcome := finished.outcome).folder, DIFF):
            self._save_diff(finished)
            remember_run(self._store, outcome, finished.commit_diff or finished.diff)
        self.amend(outcome, finished.log)

    def _save_diff(self, finished: FinishedRun) -> None:
        folder = self.folder / finished.outcome.folder
        (folder / DIFF).write_bytes(finished.diff)
        _write_if_any(folder / COMMIT_DIFF, finished.commit_diff)
        _write_if_any(folder / IGNORED, finished.ignored)

    def set_aside(self, earlier: Outcome) -> None:
        """Keeps a result that a new try is about to replace, since it was paid for."""
        kept = f"{earlier.folder}/{_EARLIER}{folder_name(earlier.thread_id or '')}"
        folder = resolved(self.folder / kept)
        if (folder / RESULT).exists() or not folder.is_relative_to(self.folder.resolve()):
            return
        folder.mkdir(parents=True, exist_ok=True)
        for name in _RUN_FILES:
            if data := self.read(earlier.folder, name):
                (folder / name).write_bytes(data)
        (folder / RESULT).write_bytes(encode_lines([earlier]))

    def reinstate(self, kept: str, latest: Outcome, finished: FinishedRun) -> None:
        """Makes the try in the folder `kept` the run's result again, and sets `latest` aside."""
        self.set_aside(latest)
        folder = self.folder / latest.folder
        for name in _RUN_FILES:
            _write_if_any(folder / name, self.read(kept, name))
        (folder / DIFF).touch()
        self.regrade(finished)
        for name in (RESULT, *_RUN_FILES):
            (self.folder / kept / name).unlink(missing_ok=True)
        with suppress(OSError):  # It may hold files of the user's.
            (self.folder / kept).rmdir()

    def amend(self, outcome: Outcome, log: str | None = None) -> None:
        """Gives a run a new result, and leaves its diff and transcript alone."""
        if log is not None:
            (self.folder / outcome.folder / LOG).write_bytes(log.encode())
        with self._file.open("ab") as file:
            file.write(encode_lines([outcome]))

    def save_spent(self, spent: Spent, sync: bool = True) -> None:
        totals = _Totals(FORMAT, spent.tokens, spent.cost, spent.is_partial)
        replace_file(self.folder / TOTALS, encode_lines([totals]), private=False, sync=sync)

    def save_plan(self, plan: Plan) -> None:
        replace_file(self.folder / PLAN, encode_lines([plan]), private=False)

    def compact(self) -> None:
        """Rewrites results.jsonl with one whole line for each run."""
        replace_file(
            self._file, (encode_lines([outcome]) for outcome in self.stored()), private=False
        )

    def _store_thread(self, thread_id: str, transcript: bytes) -> None:
        """Stores a thread that ran on another machine, so that it can be resumed here."""
        if not (path := self._store.path(thread_id)).exists():
            private_folder(path.parent)
            replace_file(path, transcript)


@contextmanager
def open_output(folder: Path, home: Path) -> Iterator[OutputFolder]:
    folder.mkdir(parents=True, exist_ok=True)
    with locked(home / _KNOWN_OUTPUTS):
        try:
            lock = lock_folder(folder, follow=True)
        except BlockingIOError:
            raise TriodeError(f"another batch is writing to {folder}") from None
    try:
        if not os.listdir(folder):  # It may be inside a checkout, or inside a task's own folder.
            (folder / ".gitignore").write_text("*\n")
        (folder / RESULTS).touch()
        output = OutputFolder(folder, home)
        output.compact()
        try:
            yield output
        except BaseException:
            with suppress(OSError, TriodeError):  # A full disk must not hide why the batch stopped.
                output.compact()
            raise
        output.compact()
    finally:
        os.close(lock)


def refuse_overwriting(folder: Path, run_folders: Iterable[str]) -> None:
    """A folder that no batch has used may hold the user's own files under the same names."""
    if _is_output(folder) or _read_own(folder / TOTALS, _Totals(0, 0, 0)).format:
        return
    runs = (f"{run}/{name}" for run in run_folders for name in _RUN_FILES)
    for name in chain([PLAN, REPORT], runs if folder.is_dir() else ()):
        if os.path.lexists(folder / name):
            raise TriodeError(
                f"{folder} already has a {name}, which the results would overwrite; "
                f"give --out a folder of its own, such as {folder / 'results'}"
            )


def is_being_written(folder: Path, home: Path) -> bool:
    """Looking takes the folder's lock for a moment, which a batch that starts waits out."""
    with locked(home / _KNOWN_OUTPUTS):
        try:
            unlock_folder(lock_folder(folder, follow=True))
        except BlockingIOError:
            return True
    return False


def outputs_in(folders: Iterable[Path]) -> list[Path]:
    found = (resolved(file.parent) for folder in folders for file in folder.glob(f"*/{TOTALS}"))
    return [*filter(_is_output, found)]


def remember_results(paths: Iterable[Path], home: Path) -> None:
    """Notes output folders and the files of reports, so that all batches hide them."""
    with locked(file := private_folder(home) / _KNOWN_OUTPUTS):
        latest = dict.fromkeys([*map(resolved, paths), *known_results(home)])
        replace_file(file, b"\0".join(map(bytes, latest)), sync=False)


def known_results(home: Path) -> list[Path]:
    """Those that still exist, the latest first."""
    with suppress(OSError):
        paths = map(Path, os.fsdecode((home / _KNOWN_OUTPUTS).read_bytes()).split("\0"))
        return [path for path in paths if _is_output(path) or os.path.isfile(path)]
    return []


def known_outputs(home: Path) -> list[Path]:
    return [*filter(os.path.isdir, known_results(home))]


def _write_if_any(file: Path, data: bytes) -> None:
    if data:
        file.write_bytes(data)
    else:
        file.unlink(missing_ok=True)  # That of an earlier try.


def _is_output(folder: Path) -> bool:
    return os.path.isfile(folder / RESULTS)


def _read_own(file: Path, default: _Stored) -> _Stored:
    if (text := read_text(file)) is None:
        return default
    try:
        return msgspec.json.decode(text, type=type(default))
    except msgspec.DecodeError as error:
        raise TriodeError(f"{file} is not a batch's ({error}); move it") from None
