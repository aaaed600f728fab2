"""Changes to files, as coloured and numbered lines."""

import codecs
import re
from collections.abc import Iterator
from typing import NamedTuple

from triode.pipeline.protocol.items import Change
from triode.pipeline.text import spelled_out
from triode.ui.terminal.look import words
from triode.ui.terminal.look.rows import BAD, FAINT, GOOD, INDENT, PLAIN, Row, wrap

_HUNK = re.compile(r"@@ -(\d+)(?:,\d+)? \+(\d+)")


class FileDiff(NamedTuple):
    name: str
    lines: list[str]  # Those of its unified hunks.

    @classmethod
    def of(cls, change: Change, cwd: str) -> "FileDiff":
        name = words.short_path(change.path, cwd)
        if change.kind.move_path:
            name += f" → {words.short_path(change.kind.move_path, cwd)}"
        if change.kind.type == "update":
            return cls(name, _hunk_lines(change.diff))
        sign = "+" if change.kind.type == "add" else "-"
        return cls(name, [sign + line for line in _lines(change.diff)])

    def counts(self) -> Row:
        signs = [line[:1] for line in self.lines]
        totals = ((GOOD, "+", signs.count("+")), (BAD, "-", signs.count("-")))
        return [(style, f" {sign}{total}") for style, sign, total in totals if total]

    def rows(self, width: int, limit: int | None = None) -> list[Row]:
        numbered = list(_numbered(self.lines[:limit]))
        digits = max((len(number) for number, _ in numbered), default=0)
        # A file with CRLF throughout is shown without it. A mix of line ends is spelled out.
        line_end = "\r" * all(line.endswith("\r") for _, line in numbered if line)
        rows = []
        for number, line in numbered:
            sign = line[0] if line.startswith(("+", "-")) else " "
            style = {"+": GOOD, "-": BAD}.get(sign, PLAIN)
            gutter = [*INDENT, (FAINT, f"{number:>{digits}} "), (style, f"{sign} ")]
            text = spelled_out(line.removeprefix(sign).removesuffix(line_end))
            rows += wrap([(style, text)], width, gutter, at="any")
        return rows


def file_diffs(git_diff: str) -> list[FileDiff]:
    sections = re.split(r"^diff --git ", git_diff, flags=re.MULTILINE)[1:]
    return [FileDiff(_name(section), _hunk_lines(section)) for section in sections]


def _name(section: str) -> str:
    header = section.partition("\n@@")[0]
    pair = header.partition("\n")[0]
    renamed = re.search(r"^rename to (.*)", header, re.MULTILINE)
    # Unless it was renamed, the header names the file twice: as a/NAME and as b/NAME.
    name = renamed[1] if renamed else pair[len(pair) // 2 + 1 :].replace("b/", "", 1)
    if name.startswith('"'):
        raw = codecs.decode(name[1:-1].encode(), "unicode_escape").encode("latin-1")
        name = raw.decode(errors="replace")
    return words.short_path(name, "")


def _lines(text: str) -> list[str]:
    return text.removesuffix("\n").split("\n") if text else []


def _hunk_lines(diff: str) -> list[str]:
    start = re.search(r"^@@ ", diff, re.MULTILINE)
    return _lines(diff[start.start() :]) if start else []


def _numbered(lines: list[str]) -> Iterator[tuple[str, str]]:
    old = new = 1
    for index, line in enumerate(lines):
        if hunk := _HUNK.match(line):
            old, new = int(hunk[1]), int(hunk[2])
            if index:
                yield "⋮", ""
        elif not line.startswith("\\"):
            yield str(old if line.startswith("-") else new), line
            old += not line.startswith("+")
            new += not line.startswith("-")
