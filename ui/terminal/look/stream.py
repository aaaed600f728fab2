"""Markdown that is still arriving. What can no longer change settles, and is never parsed again."""

import re

from markdown_it.tree import SyntaxTreeNode as Node

from triode.ui.terminal.look.code import separable_lines
from triode.ui.terminal.look.fallback import or_plain, plain_rows
from triode.ui.terminal.look.markdown import LISTS, block_rows, language_of, markdown_rows, parse
from triode.ui.terminal.look.rows import Row
from triode.ui.text import printable

# An open block that outgrows these settles in parts.
OPEN_LINES = 6
OPEN_CHARACTERS = 2000
# Cutting a table, or a string in code, shows. So these stay open for longer.
OPEN_LINES_AT_MOST = 60
# Open text that cannot settle is parsed again only once it has doubled, which keeps the cost
# linear. Meanwhile the end of what has come since is shown as plain text.
COSTLY_CHARACTERS = 8000
LIVE_ROWS = 200


class MarkdownStream:
    def __init__(self) -> None:
        self.begun = False  # Some rows have settled.
        self._open = ""
        self._fresh: list[str] = []  # What has come since the open text was parsed.
        self._fresh_size = 0
        self._wanted_size = 1  # How much of that is worth parsing again.
        self._fresh_end = ""
        self._continues = False  # The open text goes on with the block that settled last.
        self._shown: tuple[int, list[Row]] | None = None

    def feed(self, delta: str) -> None:
        self._fresh.append(delta)
        self._fresh_size += len(delta)
        self._fresh_end = (self._fresh_end + delta)[-OPEN_CHARACTERS:]

    def settle(self, width: int) -> list[Row]:
        """The rows that have become final since the last call."""
        if self._fresh_size < self._wanted_size:
            return []
        text = self._take_open()
        rows = or_plain(lambda: self._settle(text, width), text, width)
        self.begun |= bool(rows)
        last_line = self._open.rpartition("\n")[2]
        costly = len(self._open) > COSTLY_CHARACTERS or len(last_line) > OPEN_CHARACTERS
        self._wanted_size = len(self._open) if costly else 1
        return rows

    def open_rows(self, width: int) -> list[Row]:
        """The end of what has not settled."""
        if self._shown is None or self._shown[0] != width:
            self._shown = width, self._after_settled(markdown_rows(self._open, width))[-LIVE_ROWS:]
        return self._shown[1] + (plain_rows(self._fresh_end, width) if self._fresh_end else [])

    def close(self, width: int) -> list[Row]:
        """All that has not settled, once the text is whole."""
        self._wanted_size = 1
        rows = self.settle(width)
        return rows + self._after_settled(markdown_rows(self._take_open(), width))

    def _take_open(self) -> str:
        text = self._open + "".join(self._fresh)
        self._open, self._fresh, self._fresh_size, self._fresh_end = "", [], 0, ""
        self._shown = None
        return text

    def _settle(self, text: str, width: int) -> list[Row]:
        """Sets the open text last, so that after a failure none of it is shown twice."""
        # The last line is not whole, and may yet join any block.
        whole, newline, partial = text.rpartition("\n")
        lines = [line + "\n" for line in printable(whole + newline).split("\n")[:-1]]
        closed = parse("".join(lines))
        last = closed.pop() if closed else None
        rows = self._take(block_rows(closed, width), continues=False) if closed else []
        if last:
            done, lines = _split(last, lines)
            if done:
                rows += self._take(markdown_rows("".join(done), width), continues=True)
        rest = "".join(lines) + partial
        in_prose = len(partial) > OPEN_CHARACTERS and (last is None or last.type == "paragraph")
        # The rest starts with a letter, so that it cannot be taken for another kind of block.
        if in_prose and (head := re.match(r"(?s).* (?=[^\W\d_])", rest)):
            rows += self._take(markdown_rows(head[0], width), continues=True)
            rest = rest[head.end() :]
        self._open = rest
        return rows

    def _take(self, rows: list[Row], continues: bool) -> list[Row]:
        rows = self._after_settled(rows)
        self.begun |= bool(rows)
        self._continues = continues
        return rows

    def _after_settled(self, rows: list[Row]) -> list[Row]:
        return [[], *rows] if rows and self.begun and not self._continues else rows


def _split(block: Node, lines: list[str]) -> tuple[list[str], list[str]]:
    """The lines of the open block that are final, and those that stay open."""
    start, end = _extent(block)
    cut = start
    # Each part of a table or of fenced code repeats its header.
    repeatable = len("".join(lines[start : start + 1 + (block.type == "table")])) < OPEN_CHARACTERS
    if block.type in LISTS:
        cut = _extent(block.children[-1])[0]
    elif block.type == "paragraph" and end - start > OPEN_LINES:
        # The last line may become a table's header. Others may only look like a block's start.
        cut = end - 1 if [each.type for each in parse(lines[end - 1])] == ["paragraph"] else start
    elif block.type == "table" and repeatable and end - start > OPEN_LINES_AT_MOST:
        return lines[start : end - 1], lines[start : start + 2] + lines[end - 1 :]
    elif block.type == "fence" and repeatable and (size := block.content.count("\n")) > OPEN_LINES:
        code = block.content[: block.content.rindex("\n", 0, -1) + 1]
        long = size > OPEN_LINES_AT_MOST
        if final := size - 1 if long else separable_lines(code, language_of(block)):
            cut = start + 1 + final
            return lines[start:cut], [lines[start], *lines[cut:]]
    return lines[start:cut], lines[cut:]


def _extent(block: Node) -> tuple[int, int]:
    assert block.map
    return block.map
