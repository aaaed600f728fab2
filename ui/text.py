"""Text from a model, a tool or a file, made safe to show.

Commands, file names and diffs go through `spelled_out` first, since every character counts there.
"""

import re

from triode.pipeline.text import spelled_out

_CSI = r"\x1b\[[0-?]*[ -/]*[@-~]"  # Colours and cursor moves.
_UNTYPABLE = (
    rf"{_CSI}|\x1b[\]PX^_][^\x07\x1b\n]*(?:\x07|\x1b\\)|\x1b[ -/]*[0-~]"
    r"|[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]"
)
_TO_LINE_START = r"\x1b\[[01]?G"  # Some spinners use this in place of a carriage return.
_LINK_END = r"(?:\x07|\x1b\\)"
_HYPERLINK = (
    rf"\x1b\]8;(?:id=[\w.-]*)?;([^\x00-\x1f]+){_LINK_END}([^\x00-\x1f]*)\x1b\]8;;{_LINK_END}"
)

# Ordinary writing has these: a soft hyphen, two marks of where a line may break, and three of
# direction. Unlike the overrides of direction, none of them can reverse letters.
_BREAKS, _DIRECTIONS = "\u200b\u2060", "\u200e\u200f\u061c"
_MARKS = f"\xad{_BREAKS}{_DIRECTIONS}"
_RIGHT_TO_LEFT = "[\u05d0-\u05f4\u0620-\u08ff\ufb1d-\ufdff\ufe70-\ufefc]"
_MARK_IN_A_WORD = (
    rf"(?<=\w)\xad(?=\w)|(?<=[^\x00-\x7f{_MARKS}])[{_BREAKS}]|[{_BREAKS}](?=[^\x00-\x7f{_MARKS}])"
)
_LONE_DIRECTION = f"(?<![{_MARKS}])[{_DIRECTIONS}](?![{_MARKS}])"
_CODE = r"(?s:```.*?(?:```|\Z))|`[^`\n]*`"


class Prose(str):
    """Text whose soft hyphens and marks of breaks and direction are known to be ordinary."""


def printable(text: str) -> str:
    """Spells out control characters, except that CRLF is an ordinary line end."""
    if isinstance(text, Prose) and not text.isascii():
        parts = re.split(f"([{_MARKS}])", text)
        parts[::2] = map(printable, parts[::2])
        return "".join(parts)
    return spelled_out(text.replace("\r\n", "\n"))


def printable_prose(text: str) -> Prose:
    """A message. Outside its code, it keeps the invisible marks that its script needs."""
    if text.isascii():
        return Prose(printable(text))
    ordinary = _MARK_IN_A_WORD + f"|{_LONE_DIRECTION}" * bool(re.search(_RIGHT_TO_LEFT, text))
    parts: list[str] = []
    start = 0
    for found in re.finditer(f"{_CODE}|({ordinary})", text):
        if found[1]:
            parts += printable(text[start : found.start()]), found[1]
            start = found.end()
    return Prose("".join(parts) + printable(text[start:]))


def printable_output(text: str, every_frame: bool = False) -> str:
    """What a program printed. Its colours and cursor moves hold no text, so they are dropped.

    Of a line that was overwritten, as a progress bar is, only the last frame is shown, with a
    count of the others. With `every_frame` they all stay, with `\\r` between them.
    """
    text = re.sub(rf"{_CSI}|\x1b\(B", "", re.sub(_TO_LINE_START, "\r", text))
    text = re.sub(_HYPERLINK, _link_as_text, text)
    if "\r" in text:
        text = "\n".join(_overwritten(line, every_frame) for line in text.split("\n"))
    return spelled_out(text)


def _link_as_text(link: re.Match[str]) -> str:
    address, label = link.groups()
    return address if label in ("", address) else f"{label} ({address})"


def _overwritten(line: str, every_frame: bool) -> str:
    """A blank frame only clears the line, and a carriage return at either end hides nothing."""
    frames = [frame for frame in line.split("\r") if frame.strip(" ")] or line.split("\r")[:1]
    if every_frame or len(frames) < 2:
        return "\r".join(frames)
    count = len(frames) - 1
    return f"[{count:,} line{'s' * (count > 1)} overwritten] {frames[-1].rstrip(' ')}"


def typable(text: str) -> str:
    """For an input field, which sends what it shows: control sequences are removed."""
    return re.sub(_UNTYPABLE, "", text)


def one_line(text: str, width: int) -> str:
    line = " ".join(printable(text).split())
    return line if len(line) <= width else f"{line[: width - 1]}…"


def fenced(text: str, language: str = "") -> str:
    """A Markdown block whose fence is longer than any inside, so the text cannot break out."""
    fence = backticks_around(text, at_least=3)
    return f"{fence}{language}\n{printable(text)}\n{fence}"


def backticks_around(text: str, at_least: int) -> str:
    return "`" * max([at_least, *(len(run) + 1 for run in re.findall("`+", text))])
