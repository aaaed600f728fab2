"""What the shared parts need of a front end. The terminal and the app each provide all of it."""

from collections.abc import Awaitable, Callable, Sequence
from typing import Protocol, TypeVar

from triode.pipeline.protocol.diffs import Diff
from triode.pipeline.protocol.settings import FrontEndSetup
from triode.ui.chat.message import TypedMessage
from triode.ui.chat.notes import Choice, Entry, Row

Value = TypeVar("Value")
Search = Callable[[str], Awaitable[Sequence[Choice[Value]]]]


class Dialogs(Protocol):
    """Each returns None if the user backs out. Cancelling the call closes its dialog."""

    async def choose(
        self,
        title: str,
        choices: Sequence[Choice[Value]],
        *body: Row,
        selected: int = 0,
        escape: str = "back",
        closes_on_text: bool = False,
    ) -> Value | None:
        """`escape` says what backing out does."""

    async def offer(
        self, title: str, choices: Sequence[Choice[Value]], escape: str
    ) -> Value | None:
        """A menu that the user did not ask for, which must not be answered by accident."""

    async def enter(self, title: str, *body: Row | str, text: str = "") -> str | None: ...

    async def pick(self, title: str, search: Search[Value]) -> Value | None: ...


class View(Protocol):
    @property
    def dialogs(self) -> Dialogs: ...

    def show(self, *entries: Entry) -> None:
        """Adds them to the conversation, for the user alone."""

    def show_diff(self, title: str, diff: Diff) -> None: ...

    def copy(self, text: str) -> str:
        """Returns the name of the clipboard that the text was sent to."""

    def configure(self, setup: FrontEndSetup) -> None: ...

    def redraw(self) -> None: ...


class Composer(Protocol):
    """Where the user writes."""

    def insert(self, text: str) -> None: ...

    def give_back(self, messages: Sequence[TypedMessage]) -> None:
        """Puts unsent messages in front of the draft."""

    def withhold(self, blocked: TypedMessage) -> None:
        """Keeps a message that a hook blocked out of the history."""

    def refresh(self) -> None:
        """Suggests again, because a completer's list has changed."""


def search_labels(choices: Sequence[Choice[Value]]) -> Search[Value]:
    """A search for the choices whose labels hold each word of the query."""

    async def search(query: str) -> Sequence[Choice[Value]]:
        wanted = query.lower().split()
        return [each for each in choices if all(word in each.label.lower() for word in wanted)]

    return search
