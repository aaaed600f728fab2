"""What `read_file` shows of a file: a range of numbered lines, a definition, or the outline."""

import re
from codecs import BOM_UTF16_BE, BOM_UTF16_LE
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Annotated

from msgspec import Meta, Struct

from triode.pipeline.errors import TriodeError
from triode.pipeline.redaction import Redactor
from triode.pipeline.secrets import LONGEST_SECRET

if TYPE_CHECKING:
    from triode.pipeline.syntax import Definition

_BLOCK_LINES = 250
_LONGEST_LINE = 2000
_LONGEST_HEADING = 120


class ReadFile(Struct, frozen=True):
    file_path: str
    offset: Annotated[int, Meta(ge=0)] = 1
    limit: Annotated[int, Meta(gt=0)] | None = None
    symbol: str = ""
    outline: bool = False


def excerpt(data: bytes, asked: ReadFile, redactor: Redactor, max_bytes: int) -> str:
    """The part of the file that was asked for, redacted, in at most about `max_bytes`."""
    file = _Lines(_text(data, asked.file_path), redactor)
    if not file.lines:
        return "[The file is empty.]"
    first = max(asked.offset, 1)
    if first > len(file.lines):
        raise TriodeError(f"{asked.file_path} ends at line {len(file.lines)}.")
    if not (asked.symbol or asked.outline):
        rows = file.numbered(first, first + (asked.limit or len(file.lines)) - 1)
        return _fitted(rows, max_bytes, len(file.lines))
    from triode.pipeline.syntax import definitions_in

    definitions = definitions_in(asked.file_path, "\n".join(file.lines).encode())
    if found := [each for each in definitions if asked.symbol and each.is_named(asked.symbol)]:
        rows = (row for d in found for row in file.numbered(d.first, d.last))
        return _fitted(rows, max_bytes, len(file.lines))
    outline = _fitted(file.outline(definitions, first), max_bytes, len(file.lines))
    if asked.symbol:
        raise TriodeError(f"There is no definition of {asked.symbol}. The file has:\n{outline}")
    return outline


class _Lines:
    """A file's lines. They are redacted before they are numbered or cut, which splits secrets."""

    def __init__(self, text: str, redactor: Redactor) -> None:
        self.lines = text.removesuffix("\n").split("\n") if text else []
        self._redactor = redactor

    def numbered(self, first: int, last: int) -> Iterator[tuple[int, str]]:
        """It goes in blocks, so that what does not fit the result is never redacted."""
        for start in range(first - 1, min(last, len(self.lines)), _BLOCK_LINES):
            end = min(start + _BLOCK_LINES, last, len(self.lines))
            block = "\n".join(self._cut(line, _LONGEST_LINE) for line in self.lines[start:end])
            before = "\n".join([*reversed(self._context(range(start - 1, -1, -1))), ""])
            after = "\n".join(["", *self._context(range(end, len(self.lines)))])
            lines = self._redactor.redact(block, before, after).split("\n")
            yield from ((n, f"{n}\t{line}") for n, line in enumerate(lines, start + 1))

    def outline(self, definitions: Sequence["Definition"], first: int) -> Iterator[tuple[int, str]]:
        for each in definitions:
            if each.heading >= first:
                first = each.heading + 1  # A line may begin several definitions.
                heading = self._cut(self.lines[each.heading - 1].rstrip(" {:"), _LONGEST_HEADING)
                yield each.heading, f"{each.first}-{each.last}\t{self._redactor.redact(heading)}"

    def _cut(self, line: str, most: int) -> str:
        if len(line) <= most:
            return line
        start = self._redactor.redact(line[:most], "", line[most : most + LONGEST_SECRET])
        return f"{start}[... {len(line) - most} more characters]"

    def _context(self, indexes: range) -> list[str]:
        """As many of these lines as a secret can span."""
        lines, size = [], 0
        for index in indexes:
            lines.append(self.lines[index])
            if (size := size + len(lines[-1]) + 1) > LONGEST_SECRET:
                break
        return lines


def _text(data: bytes, name: str) -> str:
    is_utf16 = data.startswith((BOM_UTF16_LE, BOM_UTF16_BE))
    text = data.decode("utf-16" if is_utf16 else "utf-8-sig", errors="replace")
    if "\0" in text:
        raise TriodeError(f"{name} is not text. It has {len(data):,} bytes.")
    return re.sub(r"\r\n?", "\n", text)


def _fitted(rows: Iterable[tuple[int, str]], max_bytes: int, total: int) -> str:
    shown: list[str] = []
    for number, row in rows:
        if (max_bytes := max_bytes - len(row.encode()) - 1) < 0 and shown:
            shown.append(f"[The file has {total} lines. Go on with offset {number}.]")
            break
        shown.append(row)
    return "\n".join(shown) or "[No definitions.]"
