"""Checks a whole task file, and keeps it on disk so that its size costs no memory."""

import re
from collections.abc import Collection, Container, Iterator
from functools import lru_cache
from pathlib import Path
from typing import IO, Any

import msgspec
import trio
from msgspec.structs import replace

from triode.actors.batch.answers import Answers
from triode.actors.batch.files import digest_of, pack_folder
from triode.actors.batch.harbor import HIDDEN, harbor_rows
from triode.actors.system.files import located, read_text
from triode.actors.system.git import GitError, users_git
from triode.pipeline.batch import swebench
from triode.pipeline.batch.checks import refuse_ignored_failure, refuse_leaving_copy
from triode.pipeline.batch.harbor import Harbor
from triode.pipeline.batch.runs import PlannedTask, Source
from triode.pipeline.batch.tasks import MAX_ROW_CHARS, Row, RowError, Task, TaskReader
from triode.pipeline.config.schema import Config
from triode.pipeline.config.settings import Caller, Settings
from triode.pipeline.errors import TriodeError, explained
from triode.pipeline.json_text import parse_json
from triode.pipeline.paths import is_absolute, slashed

_URL = re.compile(r"(https?|ssh|git|file)://[^-]|(\w[\w.-]*@)?\w[\w.-]+:(?!:|//)")


class TaskFile:
    """A task file, which can be iterated over any number of times once `check` has passed."""

    def __init__(self, path: Path, caller: Caller, spool: IO[bytes]) -> None:
        self._path = path
        self._caller = caller
        self._git = users_git(Settings(caller=caller, config=Config()), Path("/"))
        self._spool = spool
        self._sources: dict[tuple[str | None, str | None], Source] = {}
        self._guarded: dict[Source, Source] = {}
        self._images: dict[str, tuple[str, str | None]] = {}
        self._schemas: set[int] = set()
        self._hidden: dict[str, Path] = {}  # By digest.
        self._packed = lru_cache(maxsize=4)(pack_folder)
        self.expects_network = False
        self.answers = Answers(caller, self._git)

    def __iter__(self) -> Iterator[PlannedTask]:
        self._spool.seek(0)
        for line in self._spool:
            planned = msgspec.json.decode(line, type=PlannedTask)
            yield replace(planned, source=self._guarded[planned.source])

    async def check(self, reader: TaskReader) -> None:
        try:
            for number, task, columns in reader.tasks(self._rows(reader)):
                planned = await self._plan(number, task, columns)
                self._guarded[planned.source] = planned.source
                self._spool.write(msgspec.json.encode(planned) + b"\n")
            if not self._spool.tell():
                raise TriodeError("it holds no tasks")
        except UnicodeDecodeError:
            advice = 'save it as UTF-8, which spreadsheets call "CSV UTF-8"'
            raise TriodeError(f"{self._path} is not UTF-8 text; {advice}") from None
        except TriodeError as error:
            raise TriodeError(f"{self._path}: {error}") from None
        if self._path.is_file() or self._path.is_dir():  # A pipe cannot be hidden.
            self.answers.add(self._path)
            self.answers.add_neighbours(self._path, self._named)
        for source in self._guarded:
            self._guarded[source] = await self.answers.guard(source)

    def refuse_unsound_checks(self, ids: Container[str]) -> None:
        for planned in self:
            task, source = planned.task, planned.source
            if task.id not in ids or not task.check or task.grading_rules:
                continue
            checkouts = {source.location, str(Path(source.location, source.subfolder))}
            try:
                refuse_ignored_failure(task.check)
                if source.location.startswith("/") and not task.image:
                    refuse_leaving_copy(task.check, checkouts, str(self._caller.user_home))
            except TriodeError as error:
                raise TriodeError(f"{self._path}: the task {task.id}: {error}") from None

    def hidden_files(self, task: Task) -> bytes:
        if not task.hidden:
            return b""
        folder = self._hidden[task.hidden]
        if digest_of(packed := self._packed(folder, _hidden_parts(task))) != task.hidden:
            raise TriodeError(f"{folder} has changed while the batch ran; start it again")
        return packed

    def _named(self, paths: Collection[Path]) -> set[Path]:
        """Those that a task points the model to: a file by its name, or a folder by its path."""
        home = str(self._caller.user_home)
        names = {p: p.name if p.is_file() else str(p).removeprefix(home) for p in paths}
        found: set[Path] = set()
        for planned in self if paths else ():
            task = planned.task
            given = "\n".join([task.prompt, task.setup or "", *(task.env or {}).values()])
            found.update(path for path, name in names.items() if name in given)
        return found

    def _rows(self, reader: TaskReader) -> Iterator[Row]:
        if self._path.is_dir():
            yield from harbor_rows(self._path)
            return
        for number, cells in self._file_rows(reader):
            try:
                if cells.keys() >= swebench.COLUMNS and not cells.get("check"):
                    repo = str(cells.get("repo") or "")
                    is_repository = _URL.match(repo) or _is_repository(self._located(repo))
                    cells = swebench.task_cells(cells, bool(repo and is_repository), reader.needed)
            except (TriodeError, msgspec.ValidationError) as error:
                raise RowError(number, str(error).replace("`$.", "`")) from None
            yield number, cells

    def _file_rows(self, reader: TaskReader) -> Iterator[Row]:
        if self._path.suffix.lower() in (".xlsx", ".xlsm", ".xls", ".ods"):
            from triode.actors.batch.workbook import read_sheets

            yield from reader.sheet_rows(read_sheets(self._path))
        else:
            with self._path.open(encoding="utf-8-sig") as file:
                yield from reader.rows(_lines(file))

    async def _plan(self, number: int, task: Task, columns: dict[str, Any]) -> PlannedTask:
        try:
            source = await self._source_of(task)
            if isinstance(task.grading_rules, Harbor) and task.grading_rules.agent_hosts != ():
                self.expects_network = True
            image, built_from = await self._image(task.image) if task.image else (None, None)
            task = replace(
                task,
                image=image,
                built_from=built_from,
                output_schema=self._schema(task),
                hidden=task.hidden and self._hidden_digest(task, source),
                solution=task.solution and self._solution(task.solution),
            )
            return PlannedTask(task, source, columns)
        except (TriodeError, OSError) as error:
            raise RowError(number, explained(error)) from None

    async def _source_of(self, task: Task) -> Source:
        in_image = (cwd := task.cwd or "").startswith("/")
        is_published = isinstance(task.grading_rules, Harbor)
        if not task.repo and (in_image or is_published):
            return Source("", _checked_ref(task.ref))
        if (place := (task.repo, task.ref)) not in self._sources:
            self._sources[place] = await self._source(task.repo, _checked_ref(task.ref))
        source = self._sources[place]
        if cwd and not in_image:
            return replace(source, subfolder=str(Path(source.subfolder, cwd)))
        return source

    async def _image(self, name: str) -> tuple[str, str | None]:
        """Its reference or its absolute path, and the digest of a Dockerfile's folder."""
        from triode.actors.sandbox.images import context_digest, dockerfile_at

        if name not in self._images:
            path, digest = self._located(name), None
            is_relative = slashed(name).startswith(("./", "../", "~/"))
            if not (is_absolute(name) or is_relative or path.exists()):
                return name, None
            if dockerfile := dockerfile_at(path):
                digest = await trio.to_thread.run_sync(context_digest, dockerfile)
            elif not path.is_dir():
                raise TriodeError(f"the image {path} does not exist")
            self._images[name] = str(path), digest
        return self._images[name]

    def _hidden_digest(self, task: Task, source: Source) -> str:
        """It takes the place of the name, so that an edit to the files is an edit to the task."""
        if Path(source.location).is_relative_to(folder := self._located(task.hidden or "")):
            raise TriodeError(f"the hidden folder {folder} holds the whole repo")
        self._hidden[digest := digest_of(self._packed(folder, _hidden_parts(task)))] = folder
        self.answers.add(folder)
        return digest

    def _solution(self, given: str) -> str:
        if not re.fullmatch(r"\S+\.(patch|diff|sh)", given):
            return given
        self.answers.add(file := self._located(given))
        try:
            return file.read_bytes().decode("utf-8-sig")  # A patch needs its carriage returns.
        except UnicodeDecodeError:
            raise TriodeError(f"{file} is not UTF-8 text; make it a binary patch") from None

    async def _source(self, repo: str | None, ref: str | None) -> Source:
        """A local revision is fixed now, so commits made during the batch do not split it."""
        if repo and _URL.match(repo):
            return Source(repo, ref or "HEAD")
        folder = self._located(repo) if repo else self._caller.cwd
        if not folder.is_dir():
            raise TriodeError(f"the repo {folder} is neither a folder nor a git URL")
        above = () if repo else folder.parents
        if root := next(filter(_is_repository, (folder, *above)), None):
            return Source(str(root), await self._commit(root, ref), str(folder.relative_to(root)))
        if ref:
            raise TriodeError(f"{folder} is not the root of a git repository, so it has no {ref}")
        if self._caller.user_home.is_relative_to(folder):
            raise TriodeError(f"{folder} holds your home folder; give the task a repo")
        return Source(str(folder), None)

    async def _commit(self, root: Path, ref: str | None) -> str:
        try:
            return await self._git.commit_of(root, ref or "HEAD")
        except GitError as error:
            reason = str(error).partition(": ")[2]
            raise TriodeError(f"{root} has no commit {ref or 'yet'} ({reason})") from None

    def _schema(self, task: Task) -> dict[str, Any] | None:
        if (given := task.output_schema) is None:
            return None
        if isinstance(given, str):
            text = given if given.startswith("{") else read_text(self._located(given))
            if text is None:
                raise TriodeError(f"the output schema {self._located(given)} does not exist")
            given = parse_json(text, dict[str, Any], "the output schema is not a JSON object")
        if (seen := hash(msgspec.json.encode(given))) not in self._schemas:
            from triode.pipeline.output_schema import OutputSchema

            OutputSchema(given)
            self._schemas.add(seen)
        return given

    def _located(self, name: str) -> Path:
        folder = self._caller.cwd if self._path.is_fifo() else self._path.parent
        return located(name, folder, self._caller.user_home)


def _checked_ref(ref: str | None) -> str | None:
    if ref and ref.startswith("-"):
        raise TriodeError(f"{ref!r} is not a ref")
    return ref


def _hidden_parts(task: Task) -> tuple[str, ...] | None:
    return HIDDEN if isinstance(task.grading_rules, Harbor) else None


def _is_repository(folder: Path) -> bool:
    bare = (folder / "HEAD").is_file() and (folder / "objects").is_dir()
    return bare or (folder / ".git").is_file() or (folder / ".git" / "HEAD").is_file()


def _lines(file: IO[str]) -> Iterator[str]:
    is_array = None  # An array may be one line, and has a limit of its own.
    for number, line in enumerate(iter(lambda: file.readline(MAX_ROW_CHARS + 1), ""), 1):
        if is_array is None and line.strip():
            is_array = bool(re.match(r"\s*\[\s*(\{|$)", line))
        if len(line) > MAX_ROW_CHARS and not is_array:
            raise RowError(number, f"it is longer than the limit of {MAX_ROW_CHARS:,} characters")
        yield line
