"""One browser tab: what it shows, what has been sent to it, and what it may ask for.

A frame is a set of parts, each a piece of HTML with a name. Only the parts that differ from the
last frame are sent. An element that acts carries a key, for which the tab keeps the function, so
the browser can do nothing but what it has been shown.
"""

import secrets
from collections.abc import Awaitable, Callable, Hashable, Mapping
from functools import cache, partial
from itertools import count
from typing import Any, NamedTuple
from urllib.parse import parse_qsl, unquote, urlencode

import trio
from markupsafe import Markup

from triode.pipeline.errors import explained
from triode.ui.app.state import AppState
from triode.ui.app.thread import AppThread
from triode.ui.html.items import kind_text
from triode.ui.html.templates import environment

FRAME = 1 / 20  # The shortest time between frames, in seconds.

Action = Callable[..., Awaitable[object]]


class Address(NamedTuple):
    """What follows the `#`, such as `/thread/ID?pane=agents`."""

    page: str = ""
    subject: str = ""
    query: Mapping[str, str] = {}

    @classmethod
    def parse(cls, text: str) -> "Address":
        path, _, query = text.removeprefix("/").partition("?")
        page, _, subject = path.partition("/")
        return cls(page, unquote(subject), dict(parse_qsl(query)))


class Redirect(Exception):
    """A page's `load` raises it with the address to show instead."""


class Page:
    """What fills the window beside the sidebar. A `Pane` is a page beside a thread.

    `load` and then `run` are cancelled when the user leaves. If either raises, the error is shown
    in place of the page. A page is drawn again after each of its actions, and when it or its thread
    asks for that.
    """

    title = ""
    thread: AppThread | None = None  # Its events redraw the page, and panes can open beside it.

    def __init__(self, tab: "Tab", address: Address) -> None:
        self.tab, self.app, self.address = tab, tab.app, address
        # What scripts may ask of it with `request(name, detail)`. The detail is the arguments.
        self.requests: dict[str, Action] = {}

    async def load(self) -> None:
        """Fetches what the first frame needs."""

    async def run(self) -> None:
        """Keeps it up to date."""

    def render(self) -> Markup:
        raise NotImplementedError


class Pane(Page):
    thread: AppThread

    def __init__(self, tab: "Tab", address: Address, thread: AppThread) -> None:
        super().__init__(tab, address)
        self.thread = thread


class Tab:
    """The server's side of one WebSocket. A reload makes a new one."""

    def __init__(self, app: AppState) -> None:
        self.app = app
        self.address = Address()
        self.thread: AppThread | None = None
        self.pane_buttons = Markup()  # For the heading of a page that has a thread.
        self.reload_if_failed: Callable[[], None] = lambda: None
        self._changed = trio.Event()
        self._urgent = trio.Event()
        self._parts: dict[str, str] = {}
        self._sent: dict[str, str] = {}
        self._events: list[tuple[str, dict[str, Any]]] = []
        self._unconfirmed: dict[str, Callable[[], None]] = {}
        self._keys: dict[tuple[Action, Hashable], str] = {}
        self._actions: dict[str, Action] = {}
        # A key from before a reconnection must not mean something else now.
        self._new_keys = map(f"{secrets.token_hex(3)}{{}}".format, count())

    def part(self, name: str, html: Markup) -> Markup:
        """Makes a piece of a frame a part, which is sent only when it has changed."""
        self._parts[name] = html
        return Markup(f'<x-part id="part-{name}"></x-part>')

    def click(self, action: Action, *arguments: Hashable) -> Markup:
        """The attribute for a button that calls `action` with the arguments."""
        return self._attribute("click", action, arguments)

    def submit(self, action: Action, *arguments: Hashable) -> Markup:
        """The same for a form. A dict of its fields is the last argument."""
        return self._attribute("submit", action, arguments)

    def input(self, action: Action, *arguments: Hashable) -> Markup:
        """The same for a field, whenever it changes. Its value is the last argument."""
        return self._attribute("input", action, arguments)

    def link(self, **query: str | None) -> str:
        """The present address with some of its query changed, or with None removed."""
        page, subject, present = self.address
        kept = {key: value for key, value in {**present, **query}.items() if value is not None}
        return f"#/{page}{'/' * bool(subject)}{subject}{'?' * bool(kept)}{urlencode(kept)}"

    def leave_new_address(self, thread: AppThread) -> None:
        """Goes to the address that a thread has after its first turn. An open pane stays open."""
        query = {key: value for key, value in self.address.query.items() if key != "cwd"}
        self.send("go", address=thread.address(**query), replaces=True)

    def send(self, name: str, /, **detail: Any) -> None:
        """An event for the scripts, which get it after the next frame."""
        self._events.append((name, detail))
        self.redraw_now()

    def hand_over(self, name: str, take_back: Callable[[], None], /, **detail: Any) -> None:
        """An event that must not be lost. It is taken back if no script confirms its `receipt`."""
        self._unconfirmed[receipt := next(self._new_keys)] = take_back
        self.send(name, receipt=receipt, **detail)

    async def confirm(self, receipt: str) -> None:
        self._unconfirmed.pop(receipt, None)

    def close(self) -> None:
        for take_back in self._unconfirmed.values():
            take_back()

    def go(self, address: str, replaces: bool = False) -> None:
        self.send("go", address=address.removeprefix("#"), replaces=replaces)

    def toast(self, text: str) -> None:
        self.send("toast", text=text)

    def redraw(self) -> None:
        self._changed.set()

    def redraw_now(self) -> None:
        self._changed.set()
        self._urgent.set()

    def forget_actions(self, *staying: object) -> None:
        """Drops all but the methods of `staying`, whose elements remain when the page changes."""
        for (action, arguments), key in list(self._keys.items()):
            if getattr(action, "__self__", None) not in staying:
                del self._keys[action, arguments], self._actions[key]

    async def act(self, key: str, arguments: list[Any]) -> bool:
        """False if the element was on a page that has been left."""
        if action := self._actions.get(key):
            await action(*arguments)
        return action is not None

    async def answer(
        self,
        request_id: int,
        work: Callable[[], Awaitable[object]],
        task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED,
    ) -> None:
        """Carries out a script's request. A failure is shown, and ends nothing else."""
        task_status.started()  # This makes requests begin in order.
        try:
            self.send("reply", id=request_id, ok=True, value=await work())
        except Exception as error:
            self.toast(str(explained(error)))
            self.send("reply", id=request_id, ok=False)

    async def paint(
        self, render: Callable[[], Markup], deliver: Callable[[object], Awaitable[None]]
    ) -> None:
        """Sends a frame whenever something has changed, but no more often than `FRAME` allows."""
        while True:
            await self._changed.wait()
            self._changed, self._urgent, began = trio.Event(), trio.Event(), trio.current_time()
            self._parts = {}
            self.part("root", render())
            changed = {
                key: html for key, html in self._parts.items() if self._sent.get(key) != html
            }
            gone = [*self._sent.keys() - self._parts.keys()]
            events, self._events, self._sent = self._events, [], self._parts
            if changed or events:
                parts = {key: str.__str__(html) for key, html in changed.items()}
                await deliver({"parts": parts, "gone": gone, "events": events})
            # However costly a frame is, most of the time is left for the other tabs.
            with trio.move_on_after(max(FRAME, 3 * (trio.current_time() - began))):
                await self._urgent.wait()

    def _attribute(self, event: str, action: Action, arguments: tuple[Hashable, ...]) -> Markup:
        if (key := self._keys.get((action, arguments))) is None:
            key = self._keys[action, arguments] = next(self._new_keys)
            self._actions[key] = partial(action, *arguments)
        return Markup(f'data-{event}="{key}"')


@cache
def macros(template: str) -> Any:
    """The macros of a file in `templates/`."""
    return _environment().get_template(f"{template}.html").module


def compile_templates() -> None:
    """Saves the first frame from waiting for that."""
    for name in _environment().list_templates():
        _environment().get_template(name)


@cache
def _environment() -> Any:
    made = environment(__package__, "templates")
    made.globals["kind_text"] = kind_text
    return made
