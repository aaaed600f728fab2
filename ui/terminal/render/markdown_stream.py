"""Renders Markdown while it streams, at a cost that is linear in its length.

Theory of operation
-------------------
A row in the scrollback cannot be changed, but later text can change what earlier Markdown means:
a line may turn out to be a table's header, and a new cell may widen a column. So the text is in
three parts:

    final   Its rows have been returned by `take_final`, and the text is forgotten.
    open    It has been parsed but may still change. `open_rows` draws it in the live area.
    fresh   It has arrived since the last parse.

`take_final` joins the open and the fresh text and parses its whole lines. Every block but the last
is closed, so it becomes final. To keep the open text short, `_split` also cuts the last block
where that does not show: before a list's last item, before a long paragraph's last line, and in
code between tokens. The open part of a table or of fenced code gets a copy of its header, so that
it parses as the same kind of block. A very long line of prose is cut between words.

Some text cannot be cut, such as one huge list item. It is parsed again only each time it has
doubled, and meanwhile the end of the fresh text is shown plain.

Two rules of Markdown reach further back. `ui.markdown.Parser` turns off setext headings. Text with
a reference link stays open until the link's definition has come, or until the text is long.
"""

import re

from markdown_it.tree import SyntaxTreeNode as Node

from triode.ui.chat.notes import Row
from triode.ui.markdown import awaits_definition
from triode.ui.terminal.render.fallback import or_plain, plain_rows
from triode.ui.terminal.render.highlight import separable_lines
from triode.ui.terminal.render.markdown import LISTS, block_rows, language_of, markdown_rows, parse
from triode.ui.text import printable_prose

# An open block that outgrows these becomes final in parts.
OPEN_LINES = 6
OPEN_CHARACTERS = 2000
# A cut in a table, or in a string in code, is visible, so these stay open for longer.
OPEN_LINES_AT_MOST = 60
# Open text longer than this is parsed again only once it has doubled.
COSTLY_CHARACTERS = 8000
LIVE_ROWS = 200


class MarkdownStream:
    """One streaming message. Call `feed` for each delta, and `close` at the end."""

    def __init__(self) -> None:
        self.begun = False  # Some rows have become final.
        self._open = ""
        self._fresh: list[str] = []  # What has come since the open text was parsed.
        self._fresh_size = 0
        self._wanted_size = 1  # How much of that is worth parsing again.
        self._fresh_end = ""
        self._continues = False  # The open text continues the last final block.
        self._targets: dict[str, str] = {}  # The links that have been defined so far.
        self._may_wait = True  # Waiting for a definition is costly, so it stops after one failure.
        self._shown: tuple[int, list[Row]] | None = None

    def feed(self, delta: str) -> None:
        self._fresh.append(delta)
        self._fresh_size += len(delta)
        self._fresh_end = (self._fresh_end + delta)[-OPEN_CHARACTERS:]

    def take_final(self, width: int) -> list[Row]:
        """The rows that have become final since the last call."""
        if self._fresh_size < self._wanted_size:
            return []
        text = self._take_open()
        rows = or_plain(lambda: self._finalize(text, width), text, width)
        self.begun |= bool(rows)
        last_line = self._open.rpartition("\n")[2]
        costly = len(self._open) > COSTLY_CHARACTERS or len(last_line) > OPEN_CHARACTERS
        self._wanted_size = len(self._open) if costly else 1
        return rows

    def open_rows(self, width: int) -> list[Row]:
        """The last rows of the text that is not final yet."""
        if self._shown is None or self._shown[0] != width:
            rows = markdown_rows(self._open, width, self._targets)
            self._shown = width, self._separated(rows)[-LIVE_ROWS:]
        return self._shown[1] + (plain_rows(self._fresh_end, width) if self._fresh_end else [])

    def close(self, width: int) -> list[Row]:
        """All the remaining rows, once the text is complete."""
        self._wanted_size = 1
        rows = self.take_final(width)
        return rows + self._separated(markdown_rows(self._take_open(), width, self._targets))

    def _take_open(self) -> str:
        text = self._open + "".join(self._fresh)
        self._open, self._fresh, self._fresh_size, self._fresh_end = "", [], 0, ""
        self._shown = None
        return text

    def _finalize(self, text: str, width: int) -> list[Row]:
        """Sets the open text last, so that after a failure none of it is shown twice."""
        # The last line is not whole, and may yet join any block.
        whole, newline, partial = text.rpartition("\n")
        lines = [line + "\n" for line in printable_prose(whole + newline).split("\n")[:-1]]
        closed = parse("".join(lines), self._targets)
        if self._may_wait and awaits_definition(_prose_in(closed), self._targets):
            self._may_wait = len(text) < COSTLY_CHARACTERS
            if self._may_wait:
                self._open = text
                return []
        last = closed.pop() if closed else None
        rows = self._emit(block_rows(closed, width), continues=False) if closed else []
        if last:
            done, lines = _split(last, lines)
            if done:
                rows += self._emit(
                    markdown_rows("".join(done), width, self._targets), continues=True
                )
        rest = "".join(lines) + partial
        in_prose = len(partial) > OPEN_CHARACTERS and (last is None or last.type == "paragraph")
        # The rest starts with a letter, so that it cannot be taken for another kind of block.
        if in_prose and (head := re.match(r"(?s).* (?=[^\W\d_])", rest)):
            rows += self._emit(markdown_rows(head[0], width, self._targets), continues=True)
            rest = rest[head.end() :]
        self._open = rest
        return rows

    def _emit(self, rows: list[Row], continues: bool) -> list[Row]:
        rows = self._separated(rows)
        self.begun |= bool(rows)
        self._continues = continues
        return rows

    def _separated(self, rows: list[Row]) -> list[Row]:
        """Puts a blank row first, unless these rows continue the last final block."""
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
        cut = (
            end - 1 if [each.type for each in parse(lines[end - 1], {})] == ["paragraph"] else start
        )
    elif block.type == "table" and repeatable and end - start > OPEN_LINES_AT_MOST:
        return lines[start : end - 1], lines[start : start + 2] + lines[end - 1 :]
    elif block.type == "fence" and repeatable and (size := block.content.count("\n")) > OPEN_LINES:
        code = block.content[: block.content.rindex("\n", 0, -1) + 1]
        long = size > OPEN_LINES_AT_MOST
        if final := size - 1 if long else separable_lines(code, language_of(block)):
            cut = start + 1 + final
            return lines[start:cut], [lines[start], *lines[cut:]]
    return lines[start:cut], lines[cut:]


def _prose_in(blocks: list[Node]) -> str:
    return "\n".join(n.content for block in blocks for n in block.walk() if n.type == "inline")


def _extent(block: Node) -> tuple[int, int]:
    assert block.map
    return block.map
