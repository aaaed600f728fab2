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


def printable(text: str) -> str:
    """Spells out control characters, except that CRLF is an ordinary line end."""
    return spelled_out(text.replace("\r\n", "\n"))


def printable_output(text: str) -> str:
    """What a program printed. Its colours and cursor moves hold no text, so they are dropped."""
    return printable(re.sub(rf"{_CSI}|\x1b\(B", "", text))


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
