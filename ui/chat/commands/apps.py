"""/apps: list the remote MCP servers with their state, and connect one."""

from collections.abc import Callable
from dataclasses import dataclass

import trio

from triode.actors.server.client import Client
from triode.pipeline.errors import TriodeError, ungrouped
from triode.pipeline.protocol.apps import App, AppConnect, AppConnectWait, AppList
from triode.ui.browser import open_browser
from triode.ui.chat.frontend import Composer, View
from triode.ui.chat.notes import ACCENT, FAINT, Choice, Row, notice
from triode.ui.chat.state import AnyChat
from triode.ui.wording import SERVER_STATES

_USAGE = "Connect a new one with /apps NAME URL."


@dataclass(frozen=True)
class AppCommands:
    client: Client
    chat: AnyChat
    view: View
    composer: Composer
    browser_env: Callable[[], dict[str, str]]

    async def apps(self, argument: str) -> None:
        match argument.split():
            case []:
                await self._choose()
            case [name] if "://" not in name:
                await self._connect(name)
            case [name, url]:
                await self._connect(name, url)
            case _:
                raise TriodeError(f"An app needs a name and an address. {_USAGE}")

    async def _choose(self) -> None:
        apps = (await self.client.call(AppList(self.chat.thread_id))).data
        choices = [Choice(a.name, a, f"{SERVER_STATES[a.state]} · {a.description}") for a in apps]
        if not choices:
            self.view.show(notice(f"There are no apps. An app is a remote MCP server. {_USAGE}"))
        elif app := await self.view.dialogs.choose("Use or connect an app", choices):
            if app.is_accessible:
                self.composer.insert(f"@{app.id} ")
            else:
                await self._connect(app.id)

    async def _connect(self, name: str, url: str | None = None) -> None:
        begun = await self.client.call(AppConnect(name, url, self.chat.thread_id))
        page = begun.authorization_url
        app = await self._signed_in(name, page) if page else await self._outcome(name)
        if app is None:
            self.view.show(notice(f"{name} is not signed in. /apps {name} tries again."))
        elif not app.is_accessible:
            raise TriodeError(f"Could not connect {name}: {app.error or SERVER_STATES[app.state]}")
        else:
            self.view.show(notice(f"Connected {name}. Write @{name} in a message to use it."))

    async def _outcome(self, name: str) -> App:
        return await self.client.call(AppConnectWait(name, self.chat.thread_id))

    async def _signed_in(self, name: str, page: str) -> App | None:
        """None if the user backs out."""

        async def until_user_backs_out() -> None:
            ask: Row = [(FAINT, "Sign in at this address, if your browser has not opened it.")]
            copy = [Choice("Copy the address", True)]
            dialogs = self.view.dialogs
            while await dialogs.choose(f"Connect {name}", copy, ask, [(ACCENT, page)]):
                ask = [(FAINT, f"Sent the address to {self.view.copy(page)}.")]
            nursery.cancel_scope.cancel()

        app = None
        with ungrouped():
            async with trio.open_nursery() as nursery:
                nursery.start_soon(open_browser, page, self.browser_env())
                nursery.start_soon(until_user_backs_out)
                app = await self._outcome(name)
                nursery.cancel_scope.cancel()
        return app
