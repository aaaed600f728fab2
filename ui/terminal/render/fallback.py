"""What cannot be rendered is shown as plain text, so that no content can end the terminal."""

import logging
from collections.abc import Callable, Iterator

from msgspec import Struct
from msgspec.structs import astuple

from triode.ui.chat.notes import PLAIN, Row
from triode.ui.text import printable

_log = logging.getLogger(__name__)
_logged: set[str] = set()  # A live row would fail again in every frame.


def or_plain(draw: Callable[[], list[Row]], content: object, width: int) -> list[Row]:
    """The rows that `draw` gives, or if it fails, the text in `content`."""
    try:
        return draw()
    except Exception as error:
        if (kind := f"{type(content).__name__} ({type(error).__name__})") not in _logged:
            _logged.add(kind)
            _log.exception("Could not render %s, so it is shown as plain text", kind)
        return plain_rows(text_in(content), width)


def plain_rows(text: str, width: int) -> list[Row]:
    """Uses no layout, which may be what failed. Any character beyond ASCII may be wide."""
    rows = []
    for line in printable(text).expandtabs(4).split("\n"):
        step = max(width if line.isascii() else width // 2, 1)
        rows += [[(PLAIN, line[at : at + step])] for at in range(0, len(line) or 1, step)]
    return rows


def text_in(content: object) -> str:
    """Every string and number in a value, one on each line, however deeply they are nested."""
    found, waiting = [], [content]
    while waiting:
        match value := waiting.pop():
            case str() | float():
                found.append(str(value))
            case int() if not isinstance(value, bool) and value.bit_length() <= 64:
                found.append(str(value))
            case Struct():
                waiting.append(astuple(value))
            case dict():
                waiting.append(list(value.items()))
            case list() | tuple() | Iterator():
                waiting += reversed(list(value))
    return "\n".join(filter(None, found))
