"""The window: the sidebar, the page that the address names, and the pane beside a thread."""

from collections.abc import Callable
from typing import NamedTuple

import trio
from markupsafe import Markup

from triode.pipeline.errors import TriodeError, explained, ungrouped
from triode.ui.app.batches import BatchesPage
from triode.ui.app.best_of import BestOfPage
from triode.ui.app.conversation import ThreadPage
from triode.ui.app.inbox import InboxPage
from triode.ui.app.panes import AgentsPane, DiffPane, HelpPane, JobsPane
from triode.ui.app.review import ReviewPane
from triode.ui.app.setup import SetupPage
from triode.ui.app.sidebar import Sidebar
from triode.ui.app.tab import Action, Address, Page, Pane, Redirect, Tab, macros
from triode.ui.app.usage import UsagePage
from triode.ui.app.voice import TabVoice

_QUIET_SECONDS = 0.2  # For this long the last page stays, so that a quick load shows no spinner.


class PageKind(NamedTuple):
    make: type[Page]
    label: str = ""  # With a label and an icon, the sidebar has a link to it.
    icon: str = ""


class PaneKind(NamedTuple):
    make: type[Pane]
    label: str
    icon: str = ""  # With one, a thread's heading has a button for it.


PAGES = {
    "new": PageKind(ThreadPage),
    "thread": PageKind(ThreadPage),
    "inbox": PageKind(InboxPage, "Inbox", "inbox"),
    "batches": PageKind(BatchesPage, "Batches", "batch"),
    "usage": PageKind(UsagePage, "Usage", "chart"),
    "best-of": PageKind(BestOfPage),
    "setup": PageKind(SetupPage),
}
PANES = {
    "review": PaneKind(ReviewPane, "Review", "diff"),
    "agents": PaneKind(AgentsPane, "Sub-agents", "agents"),
    "jobs": PaneKind(JobsPane, "Jobs"),
    "diff": PaneKind(DiffPane, "Changes"),
    "help": PaneKind(HelpPane, "Keys and commands"),
}


class _Slot:
    """A place for a page, which it loads and runs."""

    def __init__(self, tab: Tab, on_show: Callable[[], None] = lambda: None) -> None:
        self.page: Page | None = None
        self.problem = ""
        self._tab = tab
        self._on_show = on_show
        self._scope = trio.CancelScope()

    def clear(self) -> None:
        self._scope.cancel()
        self.page, self.problem = None, ""

    def fill(self, nursery: trio.Nursery, page: Page) -> None:
        self._scope.cancel()
        self._scope = trio.CancelScope()
        nursery.start_soon(self._run, page, self._scope)

    def render(self) -> Markup:
        if self.page:
            try:
                return self.page.render()
            except Exception as error:
                self.page, self.problem = None, str(explained(error))
        return Markup(macros("layout").placeholder(self.problem))

    async def _run(self, page: Page, scope: trio.CancelScope) -> None:
        async def show_loading() -> None:
            await trio.sleep(_QUIET_SECONDS)
            self._show(None)

        with scope:
            try:
                with ungrouped():
                    async with trio.open_nursery() as nursery:
                        nursery.start_soon(show_loading)
                        await page.load()
                        nursery.cancel_scope.cancel()
                self._show(page)
                await page.run()
            except Redirect as redirect:
                self._tab.go(str(redirect), replaces=True)
            except Exception as error:
                self._show(None, str(explained(error)))

    def _show(self, page: Page | None, problem: str = "") -> None:
        self.page, self.problem = page, problem
        self._on_show()
        self._tab.redraw_now()


class Layout:
    def __init__(self, tab: Tab, nursery: trio.Nursery) -> None:
        self.tab = tab
        self.main = _Slot(tab, self._page_changed)
        self.side = _Slot(tab)
        self.sidebar = Sidebar(tab)
        self._voice = TabVoice(tab, nursery)
        self._nursery = nursery
        self._place: object = None  # The part of the address that the main page depends on.
        tab.reload_if_failed = self._reload_if_failed

    def handler(self, name: str) -> Action:
        """The function for a script's request."""
        own: dict[str, Action] = {"go": self.go, "act": self.tab.act, "reload": self.reload}
        own |= {"was_taken": self.tab.app.deliveries.was_taken, "confirm": self.tab.confirm}
        own |= self._voice.requests
        for page in filter(None, (self.main.page, self.side.page)):
            own |= page.requests
        return own.get(name, _refuse)

    async def go(self, address: str) -> None:
        self.tab.address = parsed = Address.parse(address or "/new")
        self.tab.app.listing.refresh()  # A process that is not the daemon's client may add threads.
        place = parsed.page, parsed.subject, parsed.query.get("cwd")
        if place == self._place and self.tab.thread:
            self._open_pane()
        else:
            self._place = place
            self._open_page()

    async def reload(self) -> None:
        await self.tab.app.client.revive()
        self._open_page()

    def render(self) -> Markup:
        tab, page = self.tab, self.main.page
        pane = PANES.get(tab.address.query.get("pane", "")) if tab.thread else None
        tab.pane_buttons = macros("layout").pane_buttons(tab, PANES)
        main = self.main.render()  # First, since a page sets its title as it is drawn.
        return Markup(
            macros("layout").window(
                tab,
                title=page.title if page else "",
                place=f"{page.address.page}/{page.address.subject}" if page else "",
                sidebar=tab.part("sidebar", self.sidebar.render(PAGES)),
                main=tab.part("main", main),
                pane=pane,
                side=pane and tab.part("side", self.side.render()),
            )
        )

    def _open_page(self) -> None:
        kind = PAGES.get(self.tab.address.page, PageKind(_MissingPage))
        self.main.fill(self._nursery, kind.make(self.tab, self.tab.address))

    def _page_changed(self) -> None:
        self.tab.thread = self.main.page.thread if self.main.page else None
        if self.main.page or self.main.problem:
            self._voice.keep_to(self.tab.thread)
        self.tab.forget_actions(self.sidebar, self.tab.app.client)
        self.side.clear()
        self._open_pane()

    def _open_pane(self) -> None:
        tab = self.tab
        if tab.thread and (kind := PANES.get(tab.address.query.get("pane", ""))):
            self.side.fill(self._nursery, kind.make(tab, tab.address, tab.thread))
        else:
            self.side.clear()

    def _reload_if_failed(self) -> None:
        if self.main.problem:
            self._open_page()
        elif self.side.problem:
            self._open_pane()


class _MissingPage(Page):
    async def load(self) -> None:
        raise TriodeError("There is no such page.")


async def _refuse(**_: object) -> None:
    raise TriodeError("The page has not loaded yet.")
