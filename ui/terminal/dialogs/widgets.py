"""The three kinds of dialog (a menu, a text entry and a picker), and the stack of open ones."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, Generic, TypeVar

import trio

from triode.pipeline.errors import ungrouped
from triode.ui.chat.frontend import Search
from triode.ui.chat.notes import BOLD, FAINT, PLAIN, WARN, Choice, Row
from triode.ui.terminal.device.keys import Key, Paste, is_text
from triode.ui.terminal.input.draft import Field
from triode.ui.terminal.render.cells import PROMPT
from triode.ui.terminal.render.choices import choice_rows, numbered_rows
from triode.ui.terminal.render.fallback import or_plain
from triode.ui.terminal.render.rows import INDENT, clip, prefixed, text_of, wrap

Value = TypeVar("Value")
Body = Callable[[int], list[Row]]  # Rows for a width.

_STEPS: dict[Key, int] = {"up": -1, "ctrl p": -1, "down": 1, "ctrl n": 1}

IDLE_WAIT = 0.5
SHORTCUT_WAIT = 0.4
ANSWER_NOW = "ctrl o"


class Dialog(ABC, Generic[Value]):
    """A title, a body that scrolls, and controls. Its answer is None if the user backs out."""

    hint = "enter confirm · esc back"
    closes_on_text = False  # If so, typed text closes it and goes to the composer.

    def __init__(self, title: str, body: Body | None = None) -> None:
        self.title = title
        self.answer: Value | None = None
        self.closed = trio.Event()
        self._body = body or paragraphs()
        self._body_rows: tuple[int, list[Row]] = (0, [])
        self._scrolled = 0
        self._page = 1

    @property
    def unsent(self) -> str:
        """What the user has written in it for the model."""
        return ""

    def close(self, answer: Value | None = None) -> None:
        self.answer = answer
        self.closed.set()

    async def run(self, redraw: Callable[[], None]) -> None:
        """Background work, which is cancelled when the dialog closes."""

    def press(self, key: Key) -> bool:
        """Returns whether the dialog used the key."""
        if key in ("esc", "ctrl c"):
            self.close()
        elif key in ("page up", "page down"):
            self._scrolled += self._page if key == "page down" else -self._page
        else:
            return False
        return True

    def rows(self, width: int, height: int, focused: bool) -> list[Row]:
        if self._body_rows[0] != width:
            self._body_rows = width, self._body(width - 2)
        content = self.title, map(text_of, self._body_rows[1]), self.plain_controls()
        return or_plain(lambda: self._rows(width, height, focused), content, width)

    def plain_controls(self) -> list[str]:
        """The text to show in place of the controls if they cannot be rendered."""
        return []

    def _rows(self, width: int, height: int, focused: bool) -> list[Row]:
        title, body = wrap([(BOLD, self.title)], width, INDENT), self._body_rows[1]
        space = height - len(title) - 2
        # A long list of choices scrolls, so that it leaves the body half of the space.
        controls = self.controls(width, max(space - min(len(body), (space + 1) // 2), 1), focused)
        body = self._visible(body, width - 2, space - len(controls))
        return [[(FAINT, "─" * width)], *title, *prefixed(body, INDENT), [], *controls]

    @abstractmethod
    def controls(self, width: int, height: int, focused: bool) -> list[Row]:
        """The rows below the title and the body."""

    def _visible(self, rows: list[Row], width: int, height: int) -> list[Row]:
        if len(rows) <= max(height, 0):
            return rows
        self._page = max(height - 1, 0)
        self._scrolled = max(0, min(self._scrolled, len(rows) - self._page))
        end = self._scrolled + self._page
        place = f"… rows {self._scrolled + 1}-{end} of {len(rows)} · pgup/pgdn"
        return [*rows[self._scrolled : end], clip([(WARN, place)], width)]


class Menu(Dialog[Value]):
    def __init__(
        self,
        title: str,
        choices: Sequence[Choice[Value]],
        body: Body | None = None,
        selected: int = 0,
        escape: str = "back",
    ) -> None:
        super().__init__(title, body)
        self.hint = f"enter confirm · esc {escape}"
        self.choices = choices
        self.selected = selected

    def plain_controls(self) -> list[str]:
        marks = {self.selected: "›"}
        return [
            f"{marks.get(n, ' ')} {each.number or n + 1}. {each.label}"
            for n, each in enumerate(self.choices)
        ]

    def index_for(self, key: Key) -> int | None:
        """The choice that a digit or a letter names."""
        names = ((str(each.number or n), each.key) for n, each in enumerate(self.choices, 1))
        return next((index for index, pair in enumerate(names) if key in pair), None)

    def press(self, key: Key) -> bool:
        if key in _STEPS and self.choices:
            self.selected = (self.selected + _STEPS[key]) % len(self.choices)
        elif key == "enter" and self.choices:
            self.close(self.choices[self.selected].value)
        elif (index := self.index_for(key)) is not None:
            self.selected = index
        else:
            return super().press(key)
        return True

    def controls(self, width: int, height: int, focused: bool) -> list[Row]:
        blocks = numbered_rows(self.choices, self.selected if focused else -1, width)
        end = sum(map(len, blocks[: self.selected + 1]))
        return [row for block in blocks for row in block][max(end - height, 0) :][:height]


class TextEntry(Dialog[str]):
    def __init__(
        self,
        title: str,
        body: Body | None = None,
        secret: bool = False,
        text: str = "",
        for_model: bool = False,
    ) -> None:
        super().__init__(title, body)
        self._may_be_message = for_model and not secret
        self._field = Field(secret=secret)
        self._field.set(text)

    @property
    def unsent(self) -> str:
        return self._field.text if self._may_be_message else ""

    def press(self, key: Key) -> bool:
        if key == "enter":
            self.close(self._field.text.strip())
            return True
        return self._field.press(key) or super().press(key)

    def controls(self, width: int, height: int, focused: bool) -> list[Row]:
        return self._field.rows(width, min(height, 6), PROMPT, focused)


class Picker(Menu[Value]):
    """Asks `search` again whenever the query changes, and `preview` about the selected choice."""

    def __init__(
        self,
        title: str,
        search: Search[Value],
        preview: Callable[[Value], Awaitable[Body]] | None = None,
        toggle: tuple[str, Callable[[], None]] | None = None,
    ) -> None:
        super().__init__(title, ())
        self.hint += f" · tab {toggle[0]}" if toggle else ""
        self._search, self._preview, self._toggle = search, preview, toggle
        self._query = Field("Type to search")
        self._searched: str | None = None  # The query that the choices answer.
        self._previewed = paragraphs()
        self._confirmed = False
        self._loading = trio.CancelScope()

    async def run(self, redraw: Callable[[], None]) -> None:
        while True:
            with trio.CancelScope() as self._loading:
                if self._searched != (query := self._query.text):
                    self.choices, self.selected = await self._search(query.strip()), 0
                    self._searched = query
                if self._confirmed:
                    self._confirmed = False
                    super().press("enter")
                self._previewed = paragraphs()
                if self._preview and self.choices:
                    self._previewed = await self._preview(self.choices[self.selected].value)
                redraw()
                await trio.sleep_forever()

    def index_for(self, key: Key) -> None:
        return None

    def press(self, key: Key) -> bool:
        if key == "enter" and self._searched != self._query.text:
            self._confirmed = True  # It is meant for the results that are on their way.
            return True
        self._loading.cancel()
        if key == "tab" and self._toggle:
            self._toggle[1]()
            self._searched = None
            return True
        if key == "ctrl r":
            key = "down"
        elif isinstance(key, Paste):
            key = Paste(key.text.replace("\n", " "))
        return super().press(key) or self._query.press(key) or is_text(key)

    def controls(self, width: int, height: int, focused: bool) -> list[Row]:
        rows = self._query.rows(width, 1, [(FAINT, "  / ")])
        rows += choice_rows(self.choices, self.selected, width, min(8, height - 1))
        if not self.choices:
            rows.append([(FAINT, "  Looking…" if self._searched is None else "  Nothing found")])
        bar = [(FAINT, "  │ ")]
        preview = prefixed(
            self._previewed(width - 4)[: max(min(height - len(rows) - 1, 8), 0)], bar, bar
        )
        return [*rows, [], *preview] if preview else rows


class Dialogs:
    """The open dialogs, and the rule that typing or pasting never answers one by accident.

    A dialog that the user did not ask for is *armed*, and gets the keys, only once the composer is
    empty and the keyboard has been idle. Even then text goes to the composer, and a shortcut letter
    counts only if nothing follows it.

    The view owns this. Cancelling the task that awaits a dialog removes the dialog, and passes its
    `unsent` text to `give_back`.
    """

    def __init__(self, redraw: Callable[[], None], give_back: Callable[[str], None]) -> None:
        self._redraw = redraw
        self._give_back = give_back
        self._open: list[Dialog[Any]] = []
        self._unprompted: Dialog[Any] | None = None
        self._armed = False
        self._idle_since: float | None = None
        self._shortcut: tuple[Key, int] | None = None  # The key, and the selection before it.

    @property
    def top(self) -> Dialog[Any] | None:
        return next((each for each in reversed(self._open) if not each.closed.is_set()), None)

    @property
    def focused(self) -> bool:
        return self.top is not None and (self.top is not self._unprompted or self._armed)

    @property
    def needs_user(self) -> bool:
        """Whether a dialog that the user did not ask for is waiting."""
        return self._unprompted in self._open

    async def ask(self, dialog: Dialog[Value]) -> Value | None:
        """Shows a dialog that the user's last key opened, and waits for its answer."""
        self._open.append(dialog)
        return await self._wait(dialog)

    async def ask_unprompted(self, dialog: Dialog[Value]) -> Value | None:
        """Like `ask`, for one unexpected dialog at a time. It waits behind any that is open."""
        self._open.insert(0, dialog)
        self._unprompted, self._armed, self._idle_since, self._shortcut = dialog, False, None, None
        return await self._wait(dialog)

    async def choose(
        self,
        title: str,
        choices: Sequence[Choice[Value]],
        *body: Row,
        selected: int = 0,
        escape: str = "back",
        closes_on_text: bool = False,
    ) -> Value | None:
        menu = Menu(title, choices, paragraphs(*body), selected, escape)
        menu.closes_on_text = closes_on_text
        return await self.ask(menu)

    async def offer(
        self, title: str, choices: Sequence[Choice[Value]], escape: str
    ) -> Value | None:
        return await self.ask_unprompted(Menu(title, choices, escape=escape))

    async def enter(self, title: str, *body: Row | str, text: str = "") -> str | None:
        return await self.ask(TextEntry(title, paragraphs(*body), text=text))

    async def pick(self, title: str, search: Search[Value]) -> Value | None:
        return await self.ask(Picker(title, search))

    def press(self, key: Key) -> list[Key]:
        """Offers the key to the top dialog. Returns the keys that are for the composer instead."""
        self._idle_since = trio.current_time()
        if (dialog := self.top) is None:
            return [key]
        if not self.focused:
            self._armed = key == ANSWER_NOW
            return [] if self._armed else [key]
        held, self._shortcut = self._shortcut, None
        if dialog is self._unprompted and isinstance(dialog, Menu):
            if held and is_text(key):
                dialog.selected, self._armed = held[1], False
                return [held[0], key]
            if dialog.index_for(key) is not None:
                self._shortcut = key, dialog.selected
        if dialog.press(key) or not is_text(key):
            return []
        if dialog is self._unprompted:
            self._armed = False
        elif dialog.closes_on_text:
            dialog.close()
        else:
            return []
        return [key]

    def give_way(self) -> None:
        """Takes the focus from a question, as typing does, for text that came without keys."""
        self._armed, self._shortcut, self._idle_since = False, None, trio.current_time()

    def tick(self, drafting: bool) -> bool:
        """Advances the timers, once a frame. Returns whether one of them is still running."""
        dialog, now = self.top, trio.current_time()
        if dialog is None or dialog is not self._unprompted:
            return False
        if self._idle_since is None:
            self._idle_since = now
        if not self._armed:
            self._armed = not drafting and now - self._idle_since >= IDLE_WAIT
            return not (drafting or self._armed)
        if not (self._shortcut and isinstance(dialog, Menu)):
            return False
        # A choice's letter confirms it after a pause, but a digit only selects it.
        waits = self._shortcut[0] == dialog.choices[dialog.selected].key
        if waits and now - self._idle_since >= SHORTCUT_WAIT:
            dialog.press("enter")
        return waits

    async def _wait(self, dialog: Dialog[Value]) -> Value | None:
        self._redraw()
        try:
            with ungrouped():
                async with trio.open_nursery() as nursery:
                    nursery.start_soon(dialog.run, self._redraw)
                    await dialog.closed.wait()
                    nursery.cancel_scope.cancel()
        except BaseException:
            if dialog.unsent:
                self._give_back(dialog.unsent)
            raise
        finally:
            self._open.remove(dialog)
            self._redraw()
        return dialog.answer


def paragraphs(*lines: Row | str) -> Body:
    spans = [[(PLAIN, line)] if isinstance(line, str) else line for line in lines if line]
    texts = [text_of(line) for line in spans]
    return lambda width: or_plain(
        lambda: [row for line in spans for row in wrap(line, width)], texts, width
    )
