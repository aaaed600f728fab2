"""The conversation as the terminal shows it: finished cells, and items that are still live."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby, takewhile

from msgspec.structs import replace

from triode.pipeline.protocol import items
from triode.pipeline.protocol.threads import Turn
from triode.ui import humanize
from triode.ui.chat.notes import Entry, Row, notice
from triode.ui.chat.transcript import Transcript
from triode.ui.looks import looks_of
from triode.ui.terminal.render.cells import BULLET, Cell, cell_rows, cut_mark
from triode.ui.terminal.render.reads import Reads
from triode.ui.terminal.render.rows import INDENT, Layout, prefixed, spaced

REPLAYED_CELLS = 100


class ShownTranscript(Transcript):
    """Decides which rows go to the scrollback and which are redrawn in the live area.

    `Chat` owns it. An item is live from its start to its completion. It then becomes a cell, whose
    rows `take_final` returns once. A streaming answer is the exception: its rows become final a few
    at a time, and cells that finish meanwhile wait behind it. A run of reads and searches is one
    row, which stays live until something else follows it.

    The cost of a frame depends on what is live, never on the length of the thread.
    """

    def __init__(self) -> None:
        super().__init__()
        self.in_dialog = ""  # The id of a live item that a dialog is showing.
        self._unprinted: list[Cell] = []
        self._answers: dict[str, _StreamedAnswer] = {}  # Only the first one prints as it streams.
        # The live cells of the last frame with their rows. Holding a cell keeps its id unique.
        self._drawn: dict[tuple[int, Layout], tuple[Cell, list[Row]]] = {}

    def load(self, turns: Iterable[Turn], replay: bool = True) -> None:
        """Starts over with a stored thread, of which only the end is printed."""
        self.end_turn()
        unprinted, self._unprinted = self._unprinted, []
        super().load(turns)
        if replay and (earlier := len(self.cells[:-REPLAYED_CELLS])):
            unprinted.append(notice(f"{humanize.count(earlier, 'earlier item')} (ctrl+t)"))
        self._unprinted = [*unprinted, *(self.cells[-REPLAYED_CELLS:] if replay else ())]

    def add(self, entry: Entry) -> None:
        super().add(entry)
        self._unprinted.append(entry)

    def extend(self, item_id: str, delta: str) -> None:
        if not isinstance(self.live.get(item_id), items.AgentMessage):
            super().extend(item_id, delta)
            return
        if item_id not in self._answers:
            self._answers[item_id] = _StreamedAnswer()
        self._answers[item_id].feed(delta)

    def end_turn(self) -> None:
        for item_id, answer in self._answers.items():
            if item_id in self.live:
                self.live[item_id] = items.AgentMessage(item_id, answer.text)
        super().end_turn()

    def take_final(self, layout: Layout) -> list[Row]:
        """The rows that are ready for the scrollback. Each is returned only once."""
        first_id, first = next(iter(self._answers.items()), ("", None))
        if first and first.stream.begun:
            if first_id in self.live:  # Other cells wait, so that they do not split the answer.
                return first.take_final(layout)
            self._unprinted.sort(key=lambda cell: getattr(cell, "id", "") != first_id)
        may_grow = self.in_turn and not self._answers
        end = _start_of_last_run(self._unprinted) if may_grow else len(self._unprinted)
        cells, self._unprinted = self._unprinted[:end], self._unprinted[end:]
        rows = [row for cell in _with_reads_folded(cells) for row in self._final_rows(cell, layout)]
        return rows + (
            next(iter(self._answers.values())).take_final(layout) if self._answers else []
        )

    def live_rows(self, layout: Layout) -> list[Row]:
        rows = next(iter(self._answers.values())).open_rows(layout) if self._answers else []
        live = [_latest(item) for item in self.live.values() if item.id != self.in_dialog]
        earlier, self._drawn = self._drawn, {}
        for cell in _with_reads_folded([*self._unprinted, *live]):
            key = id(cell), layout
            self._drawn[key] = earlier.get(key) or (cell, cell_rows(cell, layout))
            rows += spaced([self._drawn[key][1]])
        return rows

    def all_cells(self) -> list[Cell]:
        """Every cell and live item, for the pager."""
        answers = {
            key: items.AgentMessage(key, answer.text) for key, answer in self._answers.items()
        }
        return [*self.cells, *(answers.get(item.id, item) for item in self.live.values())]

    def _final_rows(self, cell: Cell, layout: Layout) -> list[Row]:
        if isinstance(cell, items.AgentMessage) and (answer := self._answers.pop(cell.id, None)):
            return answer.finish(cell, layout)
        return spaced([cell_rows(cell, layout)])


class _StreamedAnswer:
    """The agent's message while it streams."""

    def __init__(self) -> None:
        from triode.ui.terminal.render.markdown_stream import MarkdownStream

        self.stream = MarkdownStream()
        self._deltas: list[str] = []

    @property
    def text(self) -> str:
        return "".join(self._deltas)

    def feed(self, delta: str) -> None:
        self._deltas.append(delta)
        self.stream.feed(delta)

    def take_final(self, layout: Layout) -> list[Row]:
        begun = self.stream.begun
        return _as_answer(self.stream.take_final(layout.width - 2), begun)

    def open_rows(self, layout: Layout) -> list[Row]:
        return _as_answer(self.stream.open_rows(layout.width - 2), self.stream.begun)

    def finish(self, message: items.AgentMessage, layout: Layout) -> list[Row]:
        streamed = self.text.rstrip()
        if self.stream.begun and message.text.startswith(streamed):
            self.feed(message.text[len(self.text) :])
            return prefixed(self.stream.close(layout.width - 2), INDENT) + cut_mark(message)
        # Printed rows cannot be taken back, so say when a retry has replaced them.
        withdrawn = (
            cell_rows(notice("The text above was withdrawn."), layout) if self.stream.begun else []
        )
        return spaced([withdrawn, cell_rows(message, layout)])


def _with_reads_folded(cells: Iterable[Cell]) -> Iterator[Cell]:
    """Models think before each step, so a run takes in the reasoning between its calls."""
    for in_run, group in groupby(cells, _may_join_run):
        run = list(group)
        calls = [index for index, cell in enumerate(run) if in_run and looks_of(cell)]
        if not calls:
            yield from run
            continue
        running = any(getattr(cell, "status", None) == "inProgress" for cell in run)
        looks = tuple(look for cell in run for look in looks_of(cell))
        yield from run[: calls[0]]
        yield Reads(looks, "inProgress" if running else "completed")
        yield from run[calls[-1] + 1 :]


def _start_of_last_run(cells: Sequence[Cell]) -> int:
    """Where the run that the cells end with begins, or their length if there is none."""
    tail = takewhile(lambda at: _may_join_run(cells[at]), reversed(range(len(cells))))
    return min((at for at in tail if looks_of(cells[at])), default=len(cells))


def _may_join_run(cell: Cell) -> bool:
    return isinstance(cell, items.Reasoning) or bool(looks_of(cell))


def _as_answer(rows: list[Row], begun: bool) -> list[Row]:
    return prefixed(rows, INDENT) if begun else spaced([prefixed(rows, BULLET)])


def _latest(item: items.ThreadItem) -> items.ThreadItem:
    """Shortens reasoning that is still streaming to its end. Other items are unchanged."""
    if isinstance(item, items.Reasoning):
        text = "".join(item.summary).rstrip().rpartition("\n\n")[2]
        return replace(item, summary=(text if len(text) < 200 else f"…{text[-200:]}",))
    return item
