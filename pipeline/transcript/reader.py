"""Reads a transcript's state and turns, decoding only the records that each needs."""

import re
from collections.abc import Callable, Iterator
from functools import cache
from mmap import mmap
from typing import Any, NamedTuple, TypeVar

import msgspec
from msgspec.structs import replace

from triode.pipeline.errors import TriodeError
from triode.pipeline.protocol.items import CommandExecution, ThreadItem, UserMessage
from triode.pipeline.protocol.threads import Turn
from triode.pipeline.transcript import records
from triode.pipeline.transcript.records import FORMAT, HeaderRecord, Record, TranscriptLine
from triode.pipeline.transcript.state import ThreadState

Kind = TypeVar("Kind", bound=TranscriptLine)
_CUT_OFF = "triode ended before this command did, so its output was not kept."


def turn_of(began: records.TurnStartRecord, ended: records.TurnEndRecord | None = None) -> Turn:
    turn = Turn(began.turn_id, started_at=int(began.at))
    if ended is None:
        return turn
    seconds = max(ended.at - began.at, 0) if ended.seconds is None else ended.seconds
    return replace(
        turn,
        status=ended.status,
        error=ended.error,
        completed_at=int(ended.at),
        duration_ms=round(seconds * 1000),
    )


def split_transcripts(joined: bytes) -> list[bytes]:
    """Takes apart transcripts that were written one after another."""
    return list(filter(None, re.split(rb'(?m)^(?=\{"type":"thread",)', joined)))


class TurnSpan(NamedTuple):
    """Where a turn's records lie."""

    began: records.TurnStartRecord
    start: int
    end: int


class Transcript:
    """A read-only view of one transcript's bytes, which are usually mapped from its file.

    It finds records by searching for their tags, and decodes only those. A damaged line is skipped
    and noted in `damaged`.
    """

    def __init__(
        self, data: bytes | mmap, restore_images: Callable[[bytes], bytes], name: str
    ) -> None:
        self.name = name
        self.data = data
        self.damaged: set[int] = set()  # Offsets of the lines that were skipped.
        self._restore_images = restore_images

    def header(self) -> HeaderRecord:
        header = self._record_at(0)
        if not isinstance(header, HeaderRecord):
            raise TriodeError(f"{self.name} does not begin with a transcript's header")
        if header.format > FORMAT:
            raise TriodeError(f"{self.name} has format {header.format}; upgrade triode to open it")
        return header

    def state(self, header: HeaderRecord, end: int | None = None) -> ThreadState:
        """The state at offset `end`, from the last state record before it."""
        start = next((offset for offset, _ in self.backward(records.StateRecord, end)), 0)
        state = ThreadState(header)
        for record in self.between(start, end):
            state.apply(record)
        return state

    def between(self, start: int, end: int | None = None) -> Iterator[Record]:
        end = len(self.data) if end is None else end
        while start < end:
            if record := self._record_at(start):
                yield record
            start = self._line_end(start) + 1

    def select(
        self, *kinds: type[TranscriptLine], start: int = 0, end: int | None = None
    ) -> Iterator[Any]:
        """Only the records of these kinds; the others are not decoded."""
        pattern = _any_opening(*kinds)
        while found := pattern.search(self.data, start, len(self.data) if end is None else end):
            start = found.end()
            if record := self._record_at(found.start() + 1):
                yield record

    def backward(self, kind: type[Kind], end: int | None = None) -> Iterator[tuple[int, Kind]]:
        end = len(self.data) if end is None else end
        while (end := self.data.rfind(_opening(kind), 0, end)) >= 0:
            if isinstance(record := self._record_at(end + 1), kind):
                yield end + 1, record

    def spans(self) -> Iterator[TurnSpan]:
        """Each turn that no rewind hides, newest first."""
        end = len(self.data)
        hidden_back_to: set[str] = set()
        for start, began in self.backward(records.TurnStartRecord):
            rewinds = self.select(records.RewindRecord, start=start, end=end)
            hidden_back_to.update(rewind.before_turn_id for rewind in rewinds)
            if not hidden_back_to:
                yield TurnSpan(began, start, end)
            hidden_back_to.discard(began.turn_id)
            end = start

    def span_of(self, turn_id: str) -> TurnSpan:
        for span in self.spans():
            if span.began.turn_id == turn_id:
                return span
        raise TriodeError(f"this thread has no turn {turn_id}")

    def turn(self, span: TurnSpan, active: str | None = None) -> Turn:
        """A turn with no end was cut short by a crash, unless it is the `active` one."""
        shown = self.select(records.ItemRecord, start=span.start, end=span.end)
        items = (each.item for each in shown if not _is_erased(each.item))
        ended = next(self.select(records.TurnEndRecord, start=span.start, end=span.end), None)
        turn = replace(turn_of(span.began, ended), items=tuple(items), items_view="full")
        if ended or turn.id == active:
            return turn
        unshown = self.state(self.header(), span.end).unshown_input()
        cut_off = self.unfinished_commands(span)
        return replace(turn, status="interrupted", items=(*turn.items, *cut_off, *unshown))

    def unfinished_commands(self, span: TurnSpan) -> list[CommandExecution]:
        """Those that a crash cut off, as items that have failed."""
        running: dict[str, CommandExecution] = {}
        kinds = records.CommandStartRecord, records.ItemRecord
        for record in self.select(*kinds, start=span.start, end=span.end):
            if isinstance(record, records.CommandStartRecord):
                running[record.item.id] = record.item
            else:
                running.pop(record.item.id, None)
        return [replace(c, status="failed", aggregated_output=_CUT_OFF) for c in running.values()]

    def turns(self, active: str | None = None) -> tuple[Turn, ...]:
        return tuple(self.turn(span, active) for span in reversed(list(self.spans())))

    def _line_end(self, start: int) -> int:
        end = self.data.find(b"\n", start)
        return len(self.data) if end < 0 else end

    def _record_at(self, start: int) -> Record | None:
        # A power cut can leave NULs where data never reached the disk.
        line = self.data[start : self._line_end(start)].strip(b"\0\r \xef\xbb\xbf")
        try:
            return _decoder().decode(self._restore_images(line)) if line else None
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
            self.damaged.add(start)
            return None


@cache
def _decoder() -> msgspec.json.Decoder[Record]:
    return msgspec.json.Decoder(Record)


@cache
def _opening(kind: type[TranscriptLine]) -> bytes:
    # Quotes inside JSON strings are escaped, so this is found only at the start of a line.
    return f'\n{{"type":"{kind.__struct_config__.tag}"'.encode()


@cache
def _any_opening(*kinds: type[TranscriptLine]) -> re.Pattern[bytes]:
    return re.compile(b"|".join(re.escape(_opening(kind)) for kind in kinds))


def _is_erased(item: ThreadItem) -> bool:
    return isinstance(item, UserMessage) and not item.content
