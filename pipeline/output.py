"""Shortens a command's output, in bounded memory: for the model, and for live display."""

import re
from collections.abc import Callable, Sequence

# Takes a text, and what was cut off before it and after it.
Redact = Callable[[str, str, str], str]
# With the codes that grep and tput put after a colour.
COLOUR = r"\x1b\[[\d;:]*[mK]|\x1b\(B"
_WORD_END = rb"""[\s"',]"""
# Counting the lines of a flood would slow the command that prints it.
_MAX_COUNTED_BYTES = 16 * 2**20


class HeadAndTail:
    """Keeps the first and the last bytes of a stream, `limit` in all, and counts the rest."""

    def __init__(self, limit: int) -> None:
        self.size = 0
        self._line_ends = 0
        self._half = limit // 2
        self._head = bytearray()
        self._tail = bytearray()

    @property
    def whole(self) -> bool:
        return self.size == len(self._head) + len(self._tail)

    def add(self, data: bytes) -> None:
        self.size += len(data)
        if self.size <= _MAX_COUNTED_BYTES:
            self._line_ends += data.count(b"\n")
        room = self._half - len(self._head)
        self._head += data[:room]
        if len(data) > room:
            self._tail += data[max(room, len(data) - self._half) :]
            del self._tail[: -self._half]

    def kept(self) -> bytes:
        return bytes(self._head) + self._tail

    def take_back(self, count: int) -> bytes:
        """Removes the last bytes, and returns them."""
        kept = self.kept()
        rest = len(kept) - count
        self.size -= count
        self._line_ends -= kept.count(b"\n", rest)
        self._tail = bytearray(kept[len(self._head) : rest])
        del self._head[rest:]
        return kept[rest:]

    def text(
        self,
        limit: int,
        hint: str = "",
        redact: Redact = lambda text, *_: text,
        numbers: Sequence[int] = range(1, _MAX_COUNTED_BYTES + 2),
    ) -> str:
        """About `limit` bytes. `hint` says where the rest is, with these line `numbers`."""
        kept = self.kept()
        if self.whole and self.size <= limit:
            return kept.decode(errors="replace")
        half = max(1, min(limit // 2, self._half))
        head, tail = _to_line_end(kept[:half]), _from_line_start(kept[-half:])
        cut = self._between(head, tail, kept, numbers)
        marker = f"[... {cut} truncated{hint and '; ' + hint} ...]"
        # A character that the cut splits is dropped, not shown as damage.
        before = head.decode(errors="replace").rstrip("\ufffd").removesuffix("\n")
        after = tail.decode(errors="replace").lstrip("\ufffd")
        before = redact(before, "", kept[len(before.encode()) :].decode(errors="replace"))
        after = redact(after, kept[: -len(tail) or None].decode(errors="replace"), "")
        return f"{before}\n{marker}\n{after}"

    def _between(self, head: bytes, tail: bytes, kept: bytes, numbers: Sequence[int]) -> str:
        first, omitted = numbers[head.count(b"\n")], self.size - len(head) - len(tail)
        if self.size > _MAX_COUNTED_BYTES:
            return f"{omitted} bytes from line {first} on"
        starts_a_line = kept[: -len(tail) or None].endswith(b"\n")
        after = numbers[min(self._line_ends - tail.count(b"\n"), len(numbers) - 1)]
        last = after - starts_a_line
        return f"lines {first}-{last}" if last > first else f"{omitted} bytes of line {first}"


def clip(text: str, limit: int) -> str:
    """The start and the end of the text, in about `limit` bytes."""
    output = HeadAndTail(max(limit, 2))
    output.add(text.encode())
    return output.text(limit)


def without_colours(text: str) -> str:
    return re.sub(COLOUR, "", text) if "\x1b" in text else text


def _to_line_end(head: bytes) -> bytes:
    end = head.rfind(b"\n", len(head) * 3 // 4)
    return head[: end + 1] if end >= 0 else to_word_end(head, len(head) // 4)


def to_word_end(head: bytes, most: int) -> bytes:
    """Drops a last word of up to `most` bytes, since half a secret could not be redacted."""
    found = re.search(_WORD_END, head[: -most - 1 : -1])
    return head[: len(head) - found.start()] if found else head


def _from_line_start(tail: bytes) -> bytes:
    start = tail[: len(tail) // 4]
    found = re.search(b"\n", start) or re.search(_WORD_END, start)
    return tail[found.end() :] if found else tail


class OutputThrottle:
    """Passes on output at a rate that a person could follow, and only samples of faster output."""

    _BURST = 2**18
    _PER_SECOND = 2**16
    _SAMPLE_BYTES = 2**12

    def __init__(self) -> None:
        self._allowance = float(self._BURST)
        self._at: float | None = None
        self.skipping = False

    def sample(self, data: bytes, now: float) -> tuple[bytes, bool]:
        """The end of `data` that is to be shown, and whether something was skipped before it."""
        earned = (now - (self._at or now)) * self._PER_SECOND
        self._at, self._allowance = now, min(self._BURST, self._allowance + earned)
        if len(data) > self._allowance:
            self.skipping = True
            if self._allowance < self._SAMPLE_BYTES:
                return b"", False
            data = _from_line_start(data[-self._SAMPLE_BYTES :])
        self._allowance -= len(data)
        skipped, self.skipping = self.skipping, False
        return data, skipped
