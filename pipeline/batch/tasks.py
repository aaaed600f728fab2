"""Reads tasks from the rows of a task file: JSON, or a table as a spreadsheet saves it."""

import csv
import hashlib
import re
import shlex
import unicodedata
from bisect import bisect
from collections.abc import Collection, Container, Iterable, Iterator, Mapping, Set
from fnmatch import fnmatchcase
from itertools import chain, islice
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from triode.pipeline.batch import swebench
from triode.pipeline.batch.harbor import Harbor
from triode.pipeline.batch.swebench import SweBench
from triode.pipeline.config.schema import Count
from triode.pipeline.errors import TriodeError

MAX_ROW_CHARS = 2**22
_MAX_ARRAY_CHARS = 2**28  # An array is read whole.
_HEADER_WITHIN = 30
_NO_DELIMITER = "\x1f"
# The number that the user's editor or spreadsheet shows, and the cells by column.
Row = tuple[int, dict[str, Any]]
# Other braces, as in code or JSON, are plain text.
_PLACEHOLDER = re.compile(r"\{(\{\w[\w -]*\})\}|\{(\w[\w -]*)\}")
LIMITS = ("max_steps", "max_tokens", "max_cost", "max_time")
PHASE_LIMITS = ("max_setup_time", "max_check_time")
# A script is one argument of the shell, which the kernel limits.
Script = Annotated[str, Meta(max_length=30_000)]
Amount = Annotated[float, Meta(gt=0, le=1e9)]
_PERMISSION = re.compile(
    r"(sandbox|network|shell_environment_policy|permissions)\..+|sandbox([_ -]\w+)?|deny_read"
    r"|approval_policy|default_permissions|network_access|(dis)?allowed[_-]?tools",
    re.IGNORECASE,
)
_MAX_FOLDER_BYTES = 200
_OWN_FILES = ("results.jsonl", "batch.json", "plan.json", "report.html")


class Task(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """One row of a task file."""

    id: str
    prompt: Annotated[str, Meta(max_length=2**20)]
    repo: str | None = None
    ref: str | None = None
    setup: Script | None = None
    check: Script | None = None
    model: str | None = None
    output_schema: dict[str, Any] | str | None = None  # As text, it is JSON or a file's name.
    max_steps: Count | None = None
    max_tokens: Count | None = None
    max_cost: Amount | None = None
    max_time: Amount | None = None
    max_setup_time: Amount | None = None
    max_check_time: Amount | None = None
    env: dict[str, str] | None = None
    cwd: str | None = None
    image: str | None = None
    hidden: str | None = None  # A folder that is laid over the copy for the check.
    solution: str | None = None  # For `--oracle`: a script or a patch, or the name of its file.
    junit: str | None = None  # A pattern for the JUnit XML files that the check writes.
    # With "state", the check runs where the model worked, since no diff can hold the result.
    grade: Literal["diff", "state"] = "diff"
    grading_rules: SweBench | Harbor | None = None  # They decide, and not the check's status.
    built_from: str | None = None  # The digest of what its Dockerfile can read.

    def __post_init__(self) -> None:
        if self.cwd and self.cwd.startswith("/") and not self.image:
            raise ValueError("cwd is a folder in the repo, unless the task has an image")
        if ".." in (self.cwd or "").split("/"):
            raise ValueError("cwd cannot hold `..`")
        for name, value in (self.env or {}).items():
            if not re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII) or "\0" in value:
                raise ValueError(f"env: {name!r} is not a variable's name, or its value holds NUL")

    @property
    def has_environment(self) -> bool:
        """Whether its phases need more in common than the copy."""
        return bool(self.setup or self.env or self.image or self.grade == "state")

    @property
    def digest(self) -> str:
        """Identifies what the task asks and how it is graded. Results record its limits apart."""
        return self._digest_without("solution")

    @property
    def question_digest(self) -> str:
        """Identifies what the model is given, which a new grade must not have changed."""
        return self._digest_without("solution", "check", "hidden", "junit", "grading_rules")

    @property
    def limits(self) -> dict[str, int | float]:
        return {key: value for key in LIMITS if (value := getattr(self, key))}

    @property
    def settings(self) -> dict[str, Any]:
        return {**({"model": self.model} if self.model else {}), **self.limits}

    def _digest_without(self, *fields: str) -> str:
        asked = msgspec.structs.replace(self, **dict.fromkeys((*LIMITS, *PHASE_LIMITS, *fields)))
        return hashlib.sha256(msgspec.json.encode(asked, order="sorted")).hexdigest()[:16]


FIELDS = frozenset(Task.__struct_fields__)


class Template:
    """A prompt with placeholders for a row's cells.

    `{column}` becomes that cell, whose text is not scanned for placeholders again. `{{column}}`
    becomes the literal `{column}`.
    """

    def __init__(self, text: str) -> None:
        self._text = text
        self.columns = {column_name(name) for _, name in _PLACEHOLDER.findall(text) if name}

    def fill(self, cells: dict[str, Any]) -> str:
        if missing := self.columns - cells.keys():
            raise TriodeError(f"the template needs the column {min(missing)}")
        return _PLACEHOLDER.sub(lambda at: at[1] or _as_text(cells[column_name(at[2])]), self._text)


class Sheet(Struct, frozen=True):
    """A sheet of a workbook. Its rows and columns are numbered from 1."""

    rows: list[list[Any]]
    merged: list[tuple[int, int, int]]  # The column, top row and bottom row of each merged cell.

    def filled(self, header_row: int) -> list[list[Any]]:
        """The rows, with a merged cell's value in each row of the table that it spans.

        A workbook stores it in the top one alone. A row with nothing of its own stays empty, since
        it is only the lower part of a tall row.
        """
        rows = [list(row) for row in self.rows]
        used = [number for number, row in enumerate(rows, 1) if any(str(c).strip() for c in row)]
        for column, top, bottom in self.merged:
            if header_row < top <= len(rows) and column <= len(self.rows[top - 1]):
                for number in used[bisect(used, top) : bisect(used, bottom)]:
                    row = rows[number - 1]
                    row += [""] * (column - len(row))
                    row[column - 1] = self.rows[top - 1][column - 1]
        return rows


class TaskReader:
    """Checks rows and turns them into tasks. `defaults` stand in for empty cells."""

    def __init__(self, template: Template | None, defaults: Mapping[str, str] = {}) -> None:
        self.unused_columns: set[str] = set()
        self._template = template
        self._defaults = defaults
        self.needed = template.columns if template else {"prompt"}
        self._rows_by_id: dict[str, int] = {}

    def rows(self, lines: Iterable[str]) -> Iterator[Row]:
        head = list(islice(lines := iter(lines), 1))
        is_swebench = all(name in "".join(head) for name in swebench.COLUMNS)
        needed = swebench.COLUMNS if is_swebench else self.needed
        return read_rows(chain(head, lines), needed, FIELDS | needed)

    def sheet_rows(self, sheets: Iterable[Sheet]) -> Iterator[Row]:
        """The rows of the first sheet that has a header."""
        for sheet in sheets:
            head = (map(str, row) for row in sheet.rows[:_HEADER_WITHIN])
            if headers := list(_headers(head, self.needed, FIELDS | self.needed)):
                header_row = -max(headers)[1]
                return _table_rows(sheet.filled(header_row), "", header_row)
        raise TriodeError(f"no sheet has a header with: {', '.join(sorted(self.needed))}")

    def tasks(self, rows: Iterable[Row]) -> Iterator[tuple[int, Task, dict[str, Any]]]:
        """Each task with the number of its row, and the cells that are not its fields."""
        for number, cells in rows:
            others = {name: cell for name, cell in cells.items() if name and name not in FIELDS}
            if not cells.get("grading_rules"):  # A benchmark's own columns are no mistake.
                self.unused_columns |= others.keys() - self.needed
            try:
                _check_unused(cells, self.needed)
                task = self._task(cells)
                self._reserve_id(task.id, number)
            except (TriodeError, msgspec.ValidationError) as error:
                raise RowError(number, str(error).replace("`$.", "`")) from None
            yield number, task, others

    def _task(self, cells: dict[str, Any]) -> Task:
        prompt = {"prompt": self._template.fill(cells)} if self._template else {}
        values = {key: _value(key, cell) for key, cell in (cells | prompt).items() if key in FIELDS}
        given = {key: value for key, value in values.items() if value not in (None, "")}
        if "prompt" not in given:
            raise TriodeError("it has no prompt")
        ordinal = str(len(self._rows_by_id) + 1)
        fields = {"id": ordinal, **self._defaults, **given}
        for key in ("setup", "check"):
            if isinstance(script := fields.get(key), str):
                fields[key] = with_unix_lines(script)
        return msgspec.convert(fields, Task, strict=False)

    def _reserve_id(self, task_id: str, number: int) -> None:
        folder = folder_name(task_id)
        if not task_id.isprintable() or len(folder.encode()) > _MAX_FOLDER_BYTES:
            raise TriodeError("its id is too long, or holds a control character")
        # Many file systems ignore letter case and Unicode normalization in names.
        first = self._rows_by_id.setdefault(unicodedata.normalize("NFC", folder).casefold(), number)
        if first != number:
            raise TriodeError(f"its id {task_id!r} is also that of row {first}")


class RowError(TriodeError):
    """A fault in a task file, with the number of its row."""

    def __init__(self, number: int, problem: object) -> None:
        super().__init__(f"row {number}: {problem}")


def folder_name(name: str) -> str:
    """One path component, different for each name, and never a file of the batch's own."""
    unsafe = r"[%/\\]|^\." + (r"|\." if name.casefold() in _OWN_FILES else "")
    return re.sub(unsafe, lambda found: f"%{ord(found[0]):02X}", name)


def chosen_ids(ids: Collection[str], only: Iterable[str]) -> set[str]:
    """The ids that `--only` names. Each of its values is a list with commas and wildcards."""
    chosen: set[str] = set()
    for given in only:
        for name in [given] if given in ids else map(str.strip, given.split(",")):
            if not (found := {id for id in ids if id == name or fnmatchcase(id, name)}):
                raise TriodeError(f"--only: there is no task {name!r}")
            chosen |= found
    return chosen or set(ids)


def with_unix_lines(script: str) -> str:
    """In a script saved on Windows, bash takes each carriage return for a part of the last word."""
    is_from_windows = script.count("\r\n") == script.count("\n") > 0
    return script.replace("\r\n", "\n").removesuffix("\r") if is_from_windows else script


def column_name(heading: str) -> str:
    return re.sub(r"[\s_-]+", "_", heading.strip()).casefold()


def read_rows(lines: Iterable[str], needed: Set[str], known: Set[str]) -> Iterator[Row]:
    """A table's header is the row with the `needed` columns and the most `known` ones."""
    lines = iter(lines)
    head = list(islice(lines, _HEADER_WITHIN))
    if start := re.match(r"\s*(\{|\[\s*[{\]])", "".join(head)):
        return (_json_rows if start[1] == "{" else _array_rows)(chain(head, lines))
    delimiter, header_row = _find_header(head, needed, known)
    return _table_rows(_reader(chain(head, lines), delimiter, strict=True), delimiter, header_row)


def _json_rows(lines: Iterable[str]) -> Iterator[Row]:
    for number, line in enumerate(lines, 1):
        if text := line.strip().removeprefix("\ufeff"):  # Joined files keep their BOMs.
            try:
                cells = msgspec.json.decode(text, type=dict[str, Any])
            except (msgspec.DecodeError, RecursionError) as error:
                raise RowError(number, f"each line must be one JSON object ({error})") from None
            yield _named(number, cells)


def _array_rows(lines: Iterable[str]) -> Iterator[Row]:
    kept, size = [], 0
    for line in lines:
        if (size := size + len(line)) > _MAX_ARRAY_CHARS:
            raise TriodeError("it is too large for a JSON array; save it as JSON Lines")
        kept.append(line)
    try:
        rows = msgspec.json.decode("".join(kept), type=list[Any])
    except (msgspec.DecodeError, RecursionError) as error:
        raise TriodeError(f"it begins as a JSON array, but is not one ({error})") from None
    for number, cells in enumerate(rows, 1):
        if not isinstance(cells, dict):
            raise RowError(number, "each element must be a JSON object")
        yield _named(number, cells)


def _named(number: int, cells: dict[str, Any]) -> Row:
    return number, dict(zip(_names(number, cells), cells.values(), strict=True))


def _headers(
    rows: Iterable[Iterable[str]], needed: Set[str], known: Set[str]
) -> Iterator[tuple[int, int, int]]:
    """For each row that could be the header: its known columns, negated number and width."""
    for number, row in enumerate(rows, 1):
        if {*(names := [*map(column_name, row)])} >= needed and any(names):
            yield len(known & {*names}), -number, len(names)


def _find_header(head: list[str], needed: Set[str], known: Set[str]) -> tuple[str, int]:
    candidates = [
        (*header, delimiter)
        for delimiter in ",;\t|"
        for header in _headers(_reader(head, delimiter, strict=False), needed, known)
    ]
    if not candidates:
        columns = ", ".join(sorted(needed))
        raise TriodeError(
            f"it does not begin with a JSON object, and none of its first {_HEADER_WITHIN} rows "
            f"is a table's header with: {columns}"
        )
    _, above, width, delimiter = max(candidates)
    # One column does not show its delimiter, and then any other may stand unquoted in a cell.
    return delimiter if width > 1 else _NO_DELIMITER, -above


def _table_rows(rows: Iterable[list[Any]], delimiter: str, header_row: int) -> Iterator[Row]:
    number, names = 0, []
    try:
        for number, cells in enumerate(rows, 1):
            if number == header_row:
                names = _names(number, map(str, cells))
            elif number > header_row and _holds_data([*map(str, cells)], names):
                if delimiter and any(cell.strip() for cell in cells[len(names) :]):
                    raise RowError(number, f"too many cells; quote one that holds {delimiter!r}")
                yield number, dict.fromkeys(names, "") | dict(zip(names, cells, strict=False))
    except csv.Error as error:
        problem = f'{error}; a quoted cell ends in ", and a " within it is doubled'
        raise RowError(number + 1, problem) from None


def _holds_data(cells: list[str], names: list[str]) -> bool:
    repeats_header = len(names) > 1 and [column_name(c.lstrip("\ufeff")) for c in cells] == names
    return any(cell.strip() for cell in cells) and not repeats_header


def _reader(lines: Iterable[str], delimiter: str, strict: bool) -> Iterator[list[str]]:
    csv.field_size_limit(MAX_ROW_CHARS)
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict)


def _names(number: int, headings: Iterable[str]) -> list[str]:
    names = [column_name(heading) for heading in headings]
    seen = set()
    for name in filter(None, names):
        if name in seen:
            raise RowError(number, f"two columns are named {name}")
        seen.add(name)
    return names


def _as_text(cell: object) -> str:
    if cell is None:
        return ""
    return cell if isinstance(cell, str) else msgspec.json.encode(cell).decode()


def _check_unused(cells: dict[str, Any], needed: Container[str]) -> None:
    """Refuses a column that looks like a permission, since ignoring it would be unsafe."""
    for name, cell in cells.items():
        if cell not in (None, "") and name not in needed and _PERMISSION.fullmatch(name):
            raise TriodeError(
                f"a task cannot set {name}, and must not run without it; "
                "set it for the whole batch with a flag or a profile"
            )


def _value(key: str, cell: object) -> object:
    if (key, type(cell)) in (("id", int), ("id", float), ("ref", int)):
        return str(cell)
    if key == "env":
        return _variables(cell)
    if isinstance(cell, Struct):
        return msgspec.to_builtins(cell)
    if not isinstance(cell, str):
        return cell
    if "\0" in cell:
        raise TriodeError(f"{key} holds a NUL character")
    if key == "solution" and "\n" in cell.strip():
        return cell  # The last line of a patch can be a space.
    if key in ("setup", "check", "solution") and cell.strip() in ("TRUE", "FALSE"):
        return cell.strip().lower()  # A spreadsheet takes these two commands for its own values.
    return _number(key, cell.strip()) if key in LIMITS + PHASE_LIMITS else cell.strip()


def _variables(cell: object) -> object:
    """An object or, in a table, its JSON or words such as `A=1 B='two words'`."""
    try:
        if isinstance(cell, str) and cell.lstrip().startswith("{"):
            cell = msgspec.json.decode(cell)
        elif isinstance(cell, str):
            cell = dict(word.split("=", 1) for word in shlex.split(cell))
    except (ValueError, msgspec.DecodeError):
        raise TriodeError("env must be a JSON object, or words such as NAME=value") from None
    return {k: _as_text(v) for k, v in cell.items()} or None if isinstance(cell, dict) else cell


def _number(key: str, text: str) -> str:
    if re.fullmatch(r"[1-9]\d{0,2}[.,]\d{3}", text):
        raise TriodeError(f"{key} is {text}, which reads in two ways; leave out the separator")
    if not re.fullmatch(r"(\d+([.,]\d+)?([eE][+-]?\d+)?)?", text, re.ASCII):
        raise TriodeError(f"{key} is {text[:40]!r}; give a plain number, or nothing")
    return text.replace(",", ".")
