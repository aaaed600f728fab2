"""The patch format: what a patch says, and a parser that reads it as it streams in."""

import re
from collections.abc import Callable

from msgspec import Struct
from msgspec.structs import replace

from triode.pipeline.errors import TriodeError

GRAMMAR = r"""start: "*** Begin Patch\n" (add | delete | update)+ "*** End Patch" "\n"?
add: "*** Add File: " NAME ("+" LINE)*
delete: "*** Delete File: " NAME
update: "*** Update File: " NAME ("*** Move to: " NAME edit* | edit+)
edit: "@@\n" | "@@ " NAME | (" " | "-" | "+") LINE | "*** End of File\n"
NAME: /[^\n]+\n/
LINE: /[^\n]*\n/
"""


MAX_PATCH_CHARACTERS = 32 * 2**20
# Matching gives each distinct line a code point, and there are only a few more than this.
MAX_PATCH_LINES = 500_000

_BEGIN, _END = "*** Begin Patch", "*** End Patch"
_HEADER = re.compile(r"\*\*\* (Add File|Delete File|Update File|Move to):(.*)")
_WRAPPER = re.compile(r"<<(['\"]?)EOF\1")
_LINE_NUMBERS = re.compile(r"-\d+(,\d+)? \+\d+(,\d+)? @@.*")


# The folder is taken only where the shell would not expand it.
_OPENING = r"""(?x)\s*
    (?: cd [ \t]+ (?: '([^']+)' | "([^"$`\\]+)" | ([\w./][\w./@%+=:,-]*) ) [ \t]* && \s* )?
    apply_?patch [ \t]* << [ \t]* (?P<quote>['"]?) (?P<delimiter>\w+) (?P=quote) [ \t]* \r?\n
    """


class PatchError(TriodeError):
    """The patch is malformed or does not fit the files."""


class Chunk(Struct, frozen=True):
    """One change to a file. `anchor` is the text after `@@`, a line somewhere above it."""

    # Each begins with its mark: a space, "-" or "+".
    lines: list[bytes]
    anchor: bytes | None = None
    at_end: bool = False

    @property
    def old(self) -> list[bytes]:
        return [line[1:] for line in self.lines if not line.startswith(b"+")]


class Substitution(Chunk, frozen=True):
    """Replaces exact text. Its `lines` are the old text and the new, which may be any length."""

    every: bool = False


class Overwrite(Chunk, frozen=True):
    """Replaces the whole of a file. Its one item in `lines` is the new text."""


class Add(Struct, frozen=True):
    path: str
    lines: list[bytes]


class Delete(Struct, frozen=True):
    path: str


class Update(Struct, frozen=True):
    path: str
    chunks: list[Chunk]
    move_to: str | None = None


Operation = Add | Delete | Update
Patch = tuple[Operation, ...]


def parse_patch(text: str) -> Patch:
    parser = PatchParser()
    parser.feed(text)
    return parser.finish()


class PatchParser:
    """`operations` grows as text arrives. A fault stops it, and is raised by `finish`."""

    def __init__(self) -> None:
        self.operations: list[Operation] = []
        self._read: Callable[[str], None] = self._read_opening
        self._unfinished: list[str] = []
        self._size = 0
        self._line_number = 0
        self._after_blank = False
        self._error: PatchError | None = None

    def feed(self, text: str) -> None:
        if self._error is None:
            try:
                self._feed(text)
            except PatchError as error:
                self._error = error

    def finish(self) -> Patch:
        if any(self._unfinished):
            self.feed("\n")
        if self._error:
            raise self._error
        if self._read != self._read_closing:
            self._take_indented_end()
        if not self.operations:
            raise PatchError("Invalid patch: it names no file.")
        return tuple(self.operations)

    def _feed(self, text: str) -> None:
        self._size += len(text)
        if self._size > MAX_PATCH_CHARACTERS:
            raise PatchError(f"The patch is over {MAX_PATCH_CHARACTERS:,} characters. Split it.")
        if self._line_number + text.count("\n") > MAX_PATCH_LINES:
            raise PatchError(f"The patch is over {MAX_PATCH_LINES:,} lines. Split it.")
        self._unfinished.append(text)
        if "\n" in text:
            *lines, rest = "".join(self._unfinished).split("\n")
            self._unfinished = [rest]
            for line in lines:
                self._line_number += 1
                self._read(line.removesuffix("\r"))

    def _read_opening(self, line: str) -> None:
        line = line.removeprefix("\ufeff").strip()
        if line == _BEGIN:
            self._read = self._read_body
        elif line and not _WRAPPER.fullmatch(line):
            raise self._invalid(f"the first line must be '{_BEGIN}'")

    def _read_closing(self, line: str) -> None:
        if line.strip() not in ("", "EOF"):
            raise self._invalid(f"nothing may follow '{_END}'")

    def _read_body(self, line: str) -> None:
        current = self.operations[-1] if self.operations else None
        if isinstance(current, Update) and self._read_chunk_line(current.chunks, line):
            return
        if isinstance(current, Add) and line.startswith("+"):
            if self._after_blank:
                raise self._invalid("the blank line above needs a '+' too")
            current.lines.append(self._encode(line[1:]))
        elif marker := line.strip():
            self._read_marker(marker)
        self._after_blank = not line.strip()

    def _read_chunk_line(self, chunks: list[Chunk], line: str) -> bool:
        """False if the line is not part of a chunk."""
        if line.startswith("@@"):
            self._open_chunk(chunks, line[2:].removeprefix(" "))
        elif chunks and line.rstrip() == "*** End of File":
            chunks[-1] = replace(chunks[-1], at_end=True)
        elif line[:1] not in " -+":
            return False
        elif chunks and not chunks[-1].at_end:
            chunks[-1].lines.append(self._encode(line or " "))
        elif not line or (chunks and not line.strip()) or line.lstrip().startswith("*** "):
            return False
        else:
            chunks.append(Chunk([self._encode(line)]))
        return True

    def _open_chunk(self, chunks: list[Chunk], anchor: str) -> None:
        if chunks and not chunks[-1].lines:
            raise self._invalid("two '@@' lines in a row; keep the nearer one")
        # A model's line numbers are often wrong, and an ambiguous chunk is refused anyway.
        named = anchor.strip() and not _LINE_NUMBERS.fullmatch(anchor)
        chunks.append(Chunk([], self._encode(anchor) if named else None))

    def _read_marker(self, marker: str) -> None:
        if marker == _END:
            self._close_operation()
            self._read = self._read_closing
        elif header := _HEADER.fullmatch(marker):
            self._read_header(header[1], header[2].strip())
        else:
            raise self._invalid(f"expected {self._expected()}, got {marker[:80]!r}")

    def _read_header(self, verb: str, path: str) -> None:
        if not path or b"\0" in self._encode(path) or path.endswith("/"):
            raise self._invalid(f"{path!r} is not the path of a file")
        if verb == "Move to":
            self._read_move(path)
            return
        self._close_operation()
        if verb == "Add File":
            self.operations.append(Add(path, []))
        else:
            self.operations.append(Update(path, []) if verb == "Update File" else Delete(path))

    def _read_move(self, path: str) -> None:
        match self.operations[-1:]:
            case [Update(chunks=[], move_to=None) as update]:
                self.operations[-1] = replace(update, move_to=path)
            case _:
                raise self._invalid("'*** Move to:' must come right after '*** Update File:'")

    def _close_operation(self) -> None:
        match self.operations[-1:]:
            case [Update(path, [], None) | Update(path, [*_, Chunk([])])]:
                raise self._invalid(f"the update of {path} has an empty chunk")

    def _take_indented_end(self) -> None:
        """Inside a chunk an indented marker is context, unless it is the patch's last line."""
        match self.operations[-1:]:
            case [Update(chunks=[*_, Chunk(lines)])]:
                while lines and lines[-1].isspace():
                    lines.pop()
                if lines and lines.pop().strip() == _END.encode():
                    self._close_operation()
                    return
        raise PatchError(f"Invalid patch: it must run from '{_BEGIN}' to '{_END}'.")

    def _expected(self) -> str:
        match self.operations[-1:]:
            case [Add()]:
                return "a line that starts with '+'"
            case [Update()]:
                return "a line that starts with ' ', '-', '+' or '@@'"
        return "'*** Add File: ', '*** Update File: ' or '*** Delete File: '"

    def _encode(self, text: str) -> bytes:
        try:
            return text.encode()
        except UnicodeEncodeError:
            raise self._invalid("it is not valid Unicode") from None

    def _invalid(self, reason: str) -> PatchError:
        return PatchError(f"Invalid patch, line {self._line_number}: {reason}.")


def heredoc_patch(command: str) -> tuple[str | None, str] | None:
    """The folder and the patch of `[cd FOLDER &&] apply_patch <<EOF`, or None for all else."""
    opening = re.match(_OPENING, command) if "patch" in command else None
    if not opening:
        return None
    rest = command[opening.end() :]
    closing = re.search(rf"^{opening['delimiter']}\r?$", rest, re.MULTILINE)
    if not closing or rest[closing.end() :].strip():
        return None
    return opening[1] or opening[2] or opening[3], rest[: closing.start()]
