"""The conversation as a front end shows it: finished cells, and items that are still live."""

from collections.abc import Iterable, Sequence
from itertools import takewhile

from msgspec.structs import replace

from triode.pipeline.protocol import items
from triode.pipeline.protocol.threads import Turn
from triode.ui.chat.notes import Entry, Note, TurnEnd

LIVE_CHARACTERS = 8000  # How much is kept of a running command's output, and of reasoning.


class Transcript:
    """`Chat` owns it. An item is live from its start to its completion, and then becomes a cell."""

    def __init__(self) -> None:
        self.cells: list[Entry] = []
        self.live: dict[str, items.ThreadItem] = {}
        self.prompts: dict[str, items.UserMessage] = {}  # Each turn's first message, by turn id.
        self._numbers: dict[str, int] = {}
        self.in_turn = False
        # The turn and item ids of a loaded thread. Events sent during the load can repeat them.
        self._loaded: set[tuple[str, str]] = set()

    def load(self, turns: Iterable[Turn], replay: bool = True) -> None:
        """Starts over with a stored thread. Without `replay`, the user has seen it already."""
        self.end_turn()
        self.cells, self.prompts, self._loaded = [], {}, set()
        self._numbers = {}
        for turn in turns:
            self.number_of(turn.id)
            self._load_turn(turn)

    def rewind(self, turns: Sequence[Turn]) -> None:
        """Goes back to these turns, and keeps what is shown but not stored, where it can.

        The notes at the end always stay, since they may tell what the rewind did to the files.
        """
        shown, prompts, known = self.cells, self.prompts, [*self._numbers]
        notes = [*takewhile(lambda cell: isinstance(cell, Note), reversed(shown))][::-1]
        self.load(turns)
        if known == [*self._numbers]:
            self.cells = shown
            return
        if known[: len(turns)] == [*self._numbers] and (gone := prompts.get(known[len(turns)])):
            self.cells = [*takewhile(lambda cell: cell != gone, shown)]
        self.cells += notes

    def number_of(self, turn_id: str) -> int:
        """As in `triode threads turns`, which counts turns without a prompt. A new one is last."""
        return self._numbers.setdefault(turn_id, len(self._numbers) + 1)

    def add(self, entry: Entry) -> None:
        self.cells.append(entry)

    def start(self, turn_id: str, item: items.ThreadItem) -> None:
        if (turn_id, item.id) not in self._loaded and not isinstance(item, items.UserMessage):
            self.live[item.id], self.in_turn = item, True

    def extend(self, item_id: str, delta: str) -> None:
        match item := self.live.get(item_id):
            case items.AgentMessage():
                self.live[item_id] = replace(item, text=item.text + delta)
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
        if item != items.ContextCompaction(item.id):  # An interrupted one has no token counts.
            self.add(item)

    def end_turn(self) -> None:
        """An answer that never completed is kept as far as it came."""
        for item in self.live.values():
            if isinstance(item, items.AgentMessage) and item.text:
                self.add(replace(item, cut=True))
        self.live.clear()
        self.in_turn = False

    def _load_turn(self, turn: Turn) -> None:
        for item in turn.items:
            if turn.status == getattr(item, "status", None) == "inProgress":
                self.start(turn.id, item)
            else:
                self.complete(turn.id, item)
        self._loaded.update((turn.id, item.id) for item in turn.items if item.id not in self.live)
        if turn.status in ("interrupted", "failed"):
            self.add(TurnEnd(turn))
