"""The sidebar: the pages, and the projects with their threads."""

import time
from collections.abc import Mapping
from pathlib import Path

import trio
from markupsafe import Markup

from triode.pipeline.protocol.threads import Thread
from triode.ui.app.listing import Project
from triode.ui.app.tab import Tab, macros
from triode.ui.app.thread import attempts_address, new_address

SHOWN_THREADS = 8  # For each project, besides those that need attention.


class Sidebar:
    attempts_address = staticmethod(attempts_address)

    def __init__(self, tab: Tab) -> None:
        self.tab, self.listing = tab, tab.app.listing
        self.query = ""
        self.found: tuple[Thread, ...] = ()
        self.archived: tuple[Thread, ...] = ()  # Those that match the query.
        self._expanded: set[str] = set()
        self._searching = trio.CancelScope()

    @property
    def folder(self) -> str:
        """Where a new thread starts, unless the user names a project."""
        if thread := self.tab.thread:
            return thread.folder if thread.is_new else self.listing.project_folder(thread.chat.cwd)
        return str(self.tab.app.caller.cwd)

    async def search(self, query: str) -> None:
        self._searching.cancel()
        with trio.CancelScope() as self._searching:
            if query := query.strip():
                self.found = await self.listing.search(query)
                self.archived = await self.listing.search(query, archived=True)
            self.query = query

    async def expand(self, key: str) -> None:
        self._expanded.add(key)

    async def add_project(self, fields: dict[str, str]) -> None:
        folder: Path = self.tab.app.caller.locate(fields["folder"].strip())
        await self.tab.app.read_setup(cwd := str(folder.resolve()))  # It refuses a bad folder.
        self.tab.go(new_address(cwd))

    def shown(self, project: Project) -> list[Thread]:
        if self.query or project.key in self._expanded:
            return project.threads
        return [
            thread
            for place, thread in enumerate(project.threads)
            if place < SHOWN_THREADS
            or self.listing.mark(thread.id) in ("working", "waiting")
            or thread.id in (self.tab.address.subject, *self.listing.unread)
        ]

    def render(self, pages: Mapping[str, object]) -> Markup:
        listing = self.listing
        if self.tab.thread:
            listing.unread.discard(self.tab.thread.id)
        if self.query:
            projects = listing.projects(self.found)
        else:
            threads = (each for each in listing.threads.values() if not listing.is_attempt(each))
            projects = listing.projects(threads, str(self.tab.app.caller.cwd), with_best_of=True)
        return Markup(macros("sidebar").sidebar(self.tab, self, pages, projects, time.time()))
