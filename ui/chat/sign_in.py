"""The dialog that signs in with ChatGPT."""

from collections.abc import Callable
from dataclasses import dataclass

import trio

from triode.actors.server.client import Client
from triode.pipeline.errors import TriodeError, ungrouped
from triode.pipeline.protocol.account import LoginCancel, LoginFinish, LoginStart, LoginStarted
from triode.ui.browser import open_browser
from triode.ui.chat.frontend import View
from triode.ui.chat.notes import ACCENT, BAD, FAINT, Row, notice
from triode.ui.wording import PASTE_ADDRESS, SIGN_IN, signed_in_as


@dataclass(frozen=True)
class SignIn:
    client: Client
    view: View
    browser_env: Callable[[], dict[str, str]]

    async def run(self) -> bool:
        """False if the user backs out. Raises `TriodeError` if the sign-in fails."""
        login = await self.client.call(LoginStart("chatgpt"))

        async def until_user_backs_out() -> None:
            await self._ask_for_address(login)
            nursery.cancel_scope.cancel()

        with ungrouped():
            async with trio.open_nursery() as nursery:
                nursery.start_soon(open_browser, login.auth_url, self.browser_env())
                nursery.start_soon(until_user_backs_out)
                account = await self.client.call(LoginFinish(login.login_id))
                self.view.show(notice(signed_in_as(account.email)))
                nursery.cancel_scope.cancel()
                return True
        await self.client.call(LoginCancel(login.login_id))
        return False

    async def _ask_for_address(self, login: LoginStarted) -> None:
        ask = "Sign in at this address, if your browser has not opened it. Enter copies it."
        status: Row = []
        while True:
            body = status, ask, [(ACCENT, login.auth_url)], PASTE_ADDRESS
            if (address := await self.view.dialogs.enter(SIGN_IN, *body)) is None:
                return
            if not address:
                status = [(FAINT, f"Sent the address to {self.view.copy(login.auth_url)}.")]
                continue
            try:
                await self.client.call(LoginFinish(login.login_id, address))
            except TriodeError as error:
                status = [(BAD, str(error))]
