"""The dialogs that slash commands open. They belong to a thread, so they outlive a reload."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import Any, Generic, Literal, TypeVar

import trio

from triode.ui.chat.frontend import Search
from triode.ui.chat.notes import PLAIN, Choice, Row

Value = TypeVar("Value")

_MOST_CHOICES = 200
_ids = count()


@dataclass(eq=False)
class Dialog(Generic[Value]):
    kind: Literal["menu", "offer", "entry", "picker"]
    title: str
    body: Sequence[Row] = ()
    choices: Sequence[Choice[Value]] = ()
    selected: int = 0
    text: str = ""  # What an entry begins with, or the query that a picker's choices answer.
    search: Search[Value] | None = None
    is_loading: bool = False
    id: int = field(default_factory=_ids.__next__)
    answer: Value | None = None
    closed: trio.Event = field(default_factory=trio.Event)
    _searching: trio.CancelScope = field(default_factory=trio.CancelScope)

    async def close(self, answer: Value | None = None) -> None:
        if not self.closed.is_set():
            self.answer = answer
            self.closed.set()
            self._searching.cancel()

    async def choose(self, label: str, place: int) -> None:
        """The label counts first, since a picker's list may have changed since it was drawn."""
        candidates = *self.choices[place : place + 1], *self.choices
        if chosen := next((each for each in candidates if each.label == label), None):
            await self.close(chosen.value)

    async def look_for(self, query: str) -> None:
        assert self.search
        self._searching.cancel()
        with trio.CancelScope() as self._searching:
            self.choices = (await self.search(query.strip()))[:_MOST_CHOICES]
            self.text, self.is_loading = query, False

    async def submit(self: "Dialog[Any]", fields: dict[str, str]) -> None:
        """Enter takes an entry's text, or the first of what a picker finds."""
        if self.kind == "entry":
            await self.close(fields["text"].strip())
            return
        await self.look_for(fields["text"])
        if self.choices:
            await self.close(self.choices[0].value)


class AppDialogs:
    """One thread's open dialogs, oldest first."""

    def __init__(self, redraw: Callable[[], None]) -> None:
        self.open: list[Dialog[Any]] = []
        self._redraw = redraw

    async def choose(
        self,
        title: str,
        choices: Sequence[Choice[Value]],
        *body: Row,
        selected: int = 0,
        escape: str = "back",
        closes_on_text: bool = False,
    ) -> Value | None:
        return await self._ask(Dialog("menu", title, body, choices, selected))

    async def offer(
        self, title: str, choices: Sequence[Choice[Value]], escape: str
    ) -> Value | None:
        return await self._ask(Dialog("offer", title, choices=choices))

    async def enter(self, title: str, *body: Row | str, text: str = "") -> str | None:
        rows = [[(PLAIN, line)] if isinstance(line, str) else line for line in body if line]
        return await self._ask(Dialog[str]("entry", title, rows, text=text))

    async def pick(self, title: str, search: Search[Value]) -> Value | None:
        return await self._ask(Dialog("picker", title, search=search, is_loading=True))

    async def _ask(self, dialog: Dialog[Value]) -> Value | None:
        self.open.append(dialog)
        self._redraw()
        try:
            if dialog.search:
                await dialog.look_for("")
                self._redraw()
            await dialog.closed.wait()
        finally:
            self.open.remove(dialog)
            self._redraw()
        return dialog.answer
