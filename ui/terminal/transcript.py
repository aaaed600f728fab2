"""The conversation as the terminal shows it: cells that have settled, and items still live."""

from collections.abc import Iterable

from msgspec.structs import replace

from triode.pipeline.protocol import items
from triode.pipeline.protocol.threads import Turn
from triode.ui.terminal.render import humanize
from triode.ui.terminal.render.cells import BULLET, Cell, TurnEnd, cell_rows, cut_mark, notice
from triode.ui.terminal.render.rows import INDENT, Look, Row, led, spaced

REPLAYED_CELLS = 100
LIVE_CHARACTERS = 8000  # Of a running command's output, and of a thought.


class ShownTranscript:
    """The cost of a frame depends on what is live, never on how much has settled."""

    def __init__(self) -> None:
        self.cells: list[Cell] = []
        self.live: dict[str, items.ThreadItem] = {}
        self.prompts: dict[str, items.UserMessage] = {}  # The first of each turn.
        self.in_question = ""  # The id of a live item that a dialog is showing.
        # Turn and item ids. Events that overlap the loading of a thread tell of some again.
        self._loaded: set[tuple[str, str]] = set()
        self._unprinted: list[Cell] = []
        self._answers: dict[str, _StreamedAnswer] = {}  # Only the first one prints as it streams.
        # The live cells of the last frame with their rows. Holding a cell keeps its id unique.
        self._drawn: dict[tuple[int, Look], tuple[Cell, list[Row]]] = {}

    def load(self, turns: Iterable[Turn], replay: bool = True) -> None:
        """Starts over with a stored thread, of which only the end is printed."""
        self.end_turn()
        unprinted, self._unprinted = self._unprinted, []
        self.cells, self.prompts, self._loaded = [], {}, set()
        for turn in turns:
            self._load_turn(turn)
        if replay and (earlier := len(self.cells[:-REPLAYED_CELLS])):
            unprinted.append(notice(f"{humanize.count(earlier, 'earlier item')} (ctrl+t)"))
        self._unprinted = unprinted + (self.cells[-REPLAYED_CELLS:] if replay else [])

    def add(self, cell: Cell) -> None:
        self.cells.append(cell)
        self._unprinted.append(cell)

    def start(self, turn_id: str, item: items.ThreadItem) -> None:
        if (turn_id, item.id) not in self._loaded and not isinstance(item, items.UserMessage):
            self.live[item.id] = item

    def extend(self, item_id: str, delta: str) -> None:
        match item := self.live.get(item_id):
            case items.AgentMessage():
                if item_id not in self._answers:
                    self._answers[item_id] = _StreamedAnswer()
                self._answers[item_id].feed(delta)
            case items.Reasoning():
                text = ("".join(item.summary) + delta)[-LIVE_CHARACTERS:]
                self.live[item_id] = replace(item, summary=(text,))
            case items.CommandExecution():
                text = ((item.aggregated_output or "") + delta)[-LIVE_CHARACTERS:]
                self.live[item_id] = replace(item, aggregated_output=text)

    def complete(self, turn_id: str, item: items.ThreadItem) -> None:
        if (turn_id, item.id) in self._loaded:
            return
        self.live.pop(item.id, None)
        if isinstance(item, items.UserMessage):
            self.prompts.setdefault(turn_id, item)
        if item != items.ContextCompaction(item.id):  # Without figures, it was interrupted.
            self.add(item)

    def end_turn(self) -> None:
        """An answer that never completed is kept as far as it came."""
        for item_id, answer in self._answers.items():
            if item_id in self.live:
                self.add(items.AgentMessage(item_id, answer.text, cut=True))
        self.live.clear()

    def settle(self, look: Look) -> list[Row]:
        """The rows that are ready for the scrollback. Each is given once."""
        first_id, first = next(iter(self._answers.items()), ("", None))
        if first and first.stream.begun:
            if first_id in self.live:  # What has ended meanwhile waits, so as not to split it.
                return first.settle(look)
            self._unprinted.sort(key=lambda cell: getattr(cell, "id", "") != first_id)
        cells, self._unprinted = self._unprinted, []
        rows = [row for cell in cells for row in self._final_rows(cell, look)]
        return rows + (next(iter(self._answers.values())).settle(look) if self._answers else [])

    def live_rows(self, look: Look) -> list[Row]:
        rows = next(iter(self._answers.values())).open_rows(look) if self._answers else []
        live = [_latest(item) for item in self.live.values() if item.id != self.in_question]
        earlier, self._drawn = self._drawn, {}
        for cell in [*self._unprinted, *live]:
            key = id(cell), look
            self._drawn[key] = earlier.get(key) or (cell, cell_rows(cell, look))
            rows += spaced([self._drawn[key][1]])
        return rows

    def everything(self) -> list[Cell]:
        said = {key: items.AgentMessage(key, answer.text) for key, answer in self._answers.items()}
        return self.cells + [said.get(item.id, item) for item in self.live.values()]

    def _load_turn(self, turn: Turn) -> None:
        for item in turn.items:
            if turn.status == getattr(item, "status", None) == "inProgress":
                self.start(turn.id, item)
            else:
                self.complete(turn.id, item)
        self._loaded.update((turn.id, item.id) for item in turn.items if item.id not in self.live)
        if turn.status in ("interrupted", "failed"):
            self.add(TurnEnd(turn))

    def _final_rows(self, cell: Cell, look: Look) -> list[Row]:
        if isinstance(cell, items.AgentMessage) and (answer := self._answers.pop(cell.id, None)):
            return answer.finish(cell, look)
        return spaced([cell_rows(cell, look)])


class _StreamedAnswer:
    """The agent's message while it streams."""

    def __init__(self) -> None:
        from triode.ui.terminal.render.markdown import MarkdownStream

        self.stream = MarkdownStream()
        self._deltas: list[str] = []

    @property
    def text(self) -> str:
        return "".join(self._deltas)

    def feed(self, delta: str) -> None:
        self._deltas.append(delta)
        self.stream.feed(delta)

    def settle(self, look: Look) -> list[Row]:
        begun = self.stream.begun
        return _as_answer(self.stream.settle(look.width - 2), begun)

    def open_rows(self, look: Look) -> list[Row]:
        return _as_answer(self.stream.open_rows(look.width - 2), self.stream.begun)

    def finish(self, message: items.AgentMessage, look: Look) -> list[Row]:
        streamed = self.text.rstrip()
        if self.stream.begun and message.text.startswith(streamed):
            self.feed(message.text[len(self.text) :])
            return led(self.stream.close(look.width - 2), INDENT) + cut_mark(message)
        # Printed rows cannot be taken back, so say when a retry made them void.
        void = cell_rows(notice("The text above was withdrawn."), look) if self.stream.begun else []
        return spaced([void, cell_rows(message, look)])


def _as_answer(rows: list[Row], begun: bool) -> list[Row]:
    return led(rows, INDENT) if begun else spaced([led(rows, BULLET)])


def _latest(item: items.ThreadItem) -> items.ThreadItem:
    """Of a thought that goes on, the end is the news."""
    if isinstance(item, items.Reasoning):
        text = "".join(item.summary).rstrip().rpartition("\n\n")[2]
        return replace(item, summary=(text if len(text) < 200 else f"…{text[-200:]}",))
    return item
