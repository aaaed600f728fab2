"""The questions before a folder's first thread: whether to trust it, and which model to use."""

from contextlib import suppress

import trio
from markupsafe import Markup

from triode.pipeline.errors import TriodeError
from triode.pipeline.protocol.account import LoginCancel, LoginFinish, LoginStart, LoginStarted
from triode.pipeline.protocol.settings import ProviderSave, TrustRequest, TrustSave
from triode.pipeline.text import spelled_out
from triode.ui import wording
from triode.ui.app.tab import Address, Page, Redirect, Tab, macros
from triode.ui.app.thread import new_address
from triode.ui.browser import open_browser

_CANCEL_SECONDS = 1


class SetupPage(Page):
    """`/setup?cwd=FOLDER`. It goes on to a new thread once nothing is left to ask."""

    title = "Set-up"

    def __init__(self, tab: Tab, address: Address) -> None:
        super().__init__(tab, address)
        self.folder = address.query.get("cwd") or str(self.app.caller.cwd)
        self.problem = ""
        self.login: LoginStarted | None = None
        self._wants_login = trio.Event()
        self._signing_in = trio.CancelScope()

    async def load(self) -> None:
        self.setup = await self.app.read_setup(self.folder)
        if not (self.setup.trust or self.setup.providers):
            raise Redirect(new_address(self.folder))

    async def run(self) -> None:
        """A sign-in runs here, so that leaving the page ends it."""
        while True:
            await self._wants_login.wait()
            try:
                with trio.CancelScope() as self._signing_in:
                    await self._sign_in()
            except TriodeError as error:
                self.problem = str(error)
            self.login, self._wants_login = None, trio.Event()
            self.tab.redraw()

    def render(self) -> Markup:
        return Markup(macros("setup").setup(self.tab, self, wording, spelled_out))

    async def trust(self, shown: TrustRequest, is_trusted: bool) -> None:
        if is_trusted:
            await self.app.client.call(TrustSave(shown))
        else:
            self.app.untrusted.add(shown)
        self._go_on()

    async def save_provider(self, fields: dict[str, str]) -> None:
        key = fields["key"].strip() if "key" in fields else None
        self.problem = ""
        try:
            await self.app.client.call(ProviderSave(fields["provider"], key))
        except TriodeError as error:
            self.problem = str(error)
        else:
            self._go_on()

    async def sign_in(self) -> None:
        self.problem = ""
        self._wants_login.set()

    async def cancel_sign_in(self) -> None:
        self._signing_in.cancel()

    async def paste_address(self, login_id: str, fields: dict[str, str]) -> None:
        await self.app.client.call(LoginFinish(login_id, fields["address"].strip()))

    async def _sign_in(self) -> None:
        client = self.app.client
        self.login = login = await client.call(LoginStart("chatgpt"))
        self.tab.redraw()
        self.app.nursery.start_soon(open_browser, login.auth_url, self.app.browser_env())
        try:
            account = await client.call(LoginFinish(login.login_id))
        except trio.Cancelled:
            with trio.move_on_after(_CANCEL_SECONDS, shield=True), suppress(TriodeError):
                await client.call(LoginCancel(login.login_id))
            raise
        self.tab.toast(wording.signed_in_as(account.email))
        self._go_on()

    def _go_on(self) -> None:
        self.tab.go(self.tab.link())  # That loads the page again.
