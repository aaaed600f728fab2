"""A task, and the checks that turn a row into one."""

import hashlib
import re
import unicodedata
from collections.abc import Container, Iterable, Iterator
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from triode.pipeline.batch.rows import RowError, read_rows
from triode.pipeline.batch.template import Template
from triode.pipeline.config.providers import Count
from triode.pipeline.errors import TriodeError

LIMITS = ("max_steps", "max_tokens", "max_cost", "max_time")
# A script is one argument of the shell, which the kernel limits.
Script = Annotated[str, Meta(max_length=30_000)]
Amount = Annotated[float, Meta(gt=0, le=1e9)]
_PERMISSION = re.compile(
    r"(sandbox|network|shell_environment_policy|permissions)\..+|sandbox([_ -]\w+)?|deny_read"
    r"|approval_policy|default_permissions|network_access|(dis)?allowed[_-]?tools",
    re.IGNORECASE,
)
_MAX_FOLDER_BYTES = 200
_OWN_FILES = ("results.jsonl", "batch.json", "report.html")


class Task(Struct, frozen=True, kw_only=True, omit_defaults=True):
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

    @property
    def digest(self) -> str:
        """A result holds for as long as this stays. Raising a limit does not undo a pass."""
        asked = msgspec.structs.replace(self, **dict.fromkeys(LIMITS))
        return hashlib.sha256(msgspec.json.encode(asked, order="sorted")).hexdigest()[:16]

    @property
    def settings(self) -> dict[str, Any]:
        return {key: value for key in ("model", *LIMITS) if (value := getattr(self, key))}


FIELDS = frozenset(Task.__struct_fields__)


class TaskReader:
    def __init__(self, template: Template | None) -> None:
        self.unused_columns: set[str] = set()
        self._template = template
        self._needed = template.columns if template else {"prompt"}
        self._rows_by_id: dict[str, int] = {}

    def read(self, lines: Iterable[str]) -> Iterator[tuple[int, Task]]:
        for number, cells in read_rows(lines, self._needed, FIELDS | self._needed):
            self.unused_columns |= cells.keys() - FIELDS - self._needed - {""}
            try:
                _check_unused(cells, self._needed)
                task = self._task(cells)
                self._claim(task.id, number)
            except (TriodeError, msgspec.ValidationError) as error:
                raise RowError(number, str(error).replace("`$.", "`")) from None
            yield number, task

    def _task(self, cells: dict[str, Any]) -> Task:
        prompt = {"prompt": self._template.fill(cells)} if self._template else {}
        values = {key: _value(key, cell) for key, cell in (cells | prompt).items() if key in FIELDS}
        given = {key: value for key, value in values.items() if value not in (None, "")}
        if "prompt" not in given:
            raise TriodeError("it has no prompt")
        ordinal = str(len(self._rows_by_id) + 1)
        return msgspec.convert({"id": ordinal, **given}, Task, strict=False)

    def _claim(self, task_id: str, number: int) -> None:
        folder = folder_name(task_id)
        if not task_id.isprintable() or len(folder.encode()) > _MAX_FOLDER_BYTES:
            raise TriodeError("its id is too long, or holds a control character")
        # Many file systems take these for one name.
        first = self._rows_by_id.setdefault(unicodedata.normalize("NFC", folder).casefold(), number)
        if first != number:
            raise TriodeError(f"its id {task_id!r} is also that of row {first}")


def _check_unused(cells: dict[str, Any], needed: Container[str]) -> None:
    for name, cell in cells.items():
        if cell not in (None, "") and name not in needed and _PERMISSION.fullmatch(name):
            raise TriodeError(
                f"a task cannot set {name}, and must not run without it; "
                "set it for the whole batch with a flag or a profile"
            )


def folder_name(name: str) -> str:
    """One path component, different for each name, and never a file of the batch's own."""
    unsafe = r"[%/\\]|^\." + (r"|\." if name.casefold() in _OWN_FILES else "")
    return re.sub(unsafe, lambda found: f"%{ord(found[0]):02X}", name)


def _value(key: str, cell: object) -> object:
    if key in ("id", "ref") and type(cell) is int:
        return str(cell)
    if not isinstance(cell, str):
        return cell
    if "\0" in cell:
        raise TriodeError(f"{key} holds a NUL character")
    if key in ("setup", "check") and cell.strip() in ("TRUE", "FALSE"):
        return cell.strip().lower()  # A spreadsheet takes these two commands for its own values.
    return _number(key, cell.strip()) if key in LIMITS else cell.strip()


def _number(key: str, text: str) -> str:
    if re.fullmatch(r"[1-9]\d{0,2}[.,]\d{3}", text):
        raise TriodeError(f"{key} is {text}, which reads in two ways; leave out the separator")
    if not re.fullmatch(r"(\d+([.,]\d+)?([eE][+-]?\d+)?)?", text, re.ASCII):
        raise TriodeError(f"{key} is {text[:40]!r}; give a plain number, or nothing")
    return text.replace(",", ".")
