"""The sign-in itself: OAuth's code flow with PKCE, which the user completes in a browser.

The browser is then sent to a port on this machine. A browser elsewhere cannot reach that, so the
user can instead paste the address where it ended. The stored account changes only once the new
identity has been verified.
"""

import secrets
from base64 import urlsafe_b64encode
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from hashlib import sha256
from typing import Any
from urllib.parse import parse_qsl
from uuid import uuid4

import h11
import jwt
import trio
from msgspec.structs import replace

from triode.actors.providers.chatgpt.store import (
    Account,
    holding_lock,
    read_account,
    save_account,
    signed_in,
)
from triode.actors.providers.chatgpt.tokens import Issued, Issuer, Refusal
from triode.actors.system.faults import contained
from triode.pipeline.config.settings import Settings
from triode.pipeline.errors import TriodeError, ungrouped
from triode.pipeline.models.built_in import CHATGPT, origin_of, provider_named

# The first sign-in names this client, and is given an id of its own.
_REGISTRATION = "dynamic_agent_client"
_USE_PLAN = "chatgpt.tokens.use.direct"
_SCOPE = f"openid profile email offline_access resource.invoke {_USE_PLAN}"
_WAIT_MINUTES = 15
_CLOCK_SKEW_SECONDS = 300
_OTHER_ACCOUNT = "To use another account, run `triode login chatgpt --new-account`."


@asynccontextmanager
async def open_login(settings: Settings, new_account: bool = False) -> AsyncIterator["Login"]:
    """Listens for the browser for the length of the block."""
    account = await _account_to_use(settings, new_account)
    with ungrouped():
        async with trio.open_nursery() as nursery:
            # OpenAI takes any port, but only this host, and not by the name `localhost`.
            [listener] = await trio.open_tcp_listeners(0, host="127.0.0.1")
            login = Login(settings, account, listener.socket.getsockname()[1])

            async def answer(stream: trio.SocketStream) -> None:
                async with contained("Answering the browser"):
                    await _answer_browser(login, stream)

            await nursery.start(trio.serve_listeners, answer, [listener])
            yield login
            nursery.cancel_scope.cancel()


class Login:
    """One attempt to sign in. The user opens `url`, and `finish` waits for the result."""

    def __init__(self, settings: Settings, account: Account, port: int) -> None:
        self._caller, self._account = settings.caller, account
        self._provider = provider_named(CHATGPT, settings.config, settings.caller.env)
        self._issuer = Issuer(account.issuer, self._provider, settings.caller)
        self._redirect_uri = f"http://127.0.0.1:{port}/auth/callback"
        self._state, self._nonce, self._verifier = (secrets.token_urlsafe(32) for _ in range(3))
        self._answer: dict[str, str] = {}
        self._answered = trio.Event()

    @property
    def url(self) -> str:
        account = self._account
        challenge = urlsafe_b64encode(sha256(self._verifier.encode()).digest()).rstrip(b"=")
        query = {
            "response_type": "code",
            "client_id": account.client_id or _REGISTRATION,
            "agent_name_hint": None if account.client_id else "triode",
            "ext_agent_host_id": account.host_id,
            "login_hint": account.email,
            "prompt": "consent" if account.declined else None,
            "redirect_uri": self._redirect_uri,
            "scope": _SCOPE,
            "state": self._state,
            "nonce": self._nonce,
            "code_challenge": challenge.decode(),
            "code_challenge_method": "S256",
        }
        return self._issuer.authorization_url({k: v for k, v in query.items() if v})

    def accept(self, address: str) -> None:
        """Takes the address where the browser ended. After a wrong one, the attempt goes on."""
        query = "".join(address.split()).strip("'\"").partition("?")[2].partition("#")[0]
        answer = dict(parse_qsl(query))
        is_ours = secrets.compare_digest(ascii(answer.get("state")), ascii(self._state))
        if not (is_ours and answer.keys() & {"code", "error"}):
            raise TriodeError(
                "That is not the address where this sign-in ends. "
                f"It begins with {self._redirect_uri}, and must be whole."
            )
        if not self._answered.is_set():
            self._answer = answer
            self._answered.set()

    async def finish(self) -> Account:
        """Waits for the browser, gets the tokens and stores them."""
        with trio.move_on_after(_WAIT_MINUTES * 60):
            await self._answered.wait()
        client_id = self._client_id()
        account = replace(self._account, client_id=client_id)
        await self._keep_registration(account)
        issued = await self._exchange_code(client_id)
        claims = await self._verified_claims(issued, client_id)
        if account.subject not in (None, claims["sub"]):
            raise TriodeError(f"That is not the account that signed in before. {_OTHER_ACCOUNT}")
        email = claims.get("email")
        account = replace(account, subject=claims["sub"], email=email and str(email))
        # OAuth leaves out the scope when all of it was granted.
        if issued.scope is not None and _USE_PLAN not in issued.scope.split():
            await self._keep_registration(replace(account, declined=True))
            raise TriodeError("triode was not allowed to use your plan. Sign in again to allow it.")
        return await self._replace_stored(replace(account, declined=False, tokens=issued.tokens()))

    def _client_id(self) -> str:
        answer, known = self._answer, self._account.client_id
        if not answer:
            raise TriodeError(f"The sign-in was not completed within {_WAIT_MINUTES} minutes.")
        if error := answer.get("error"):
            why = answer.get("error_description") or error
            raise TriodeError(f"ChatGPT did not sign you in: {why[:300].rstrip('.')}.")
        issued = answer.get("client_id") or known
        if issued in (None, _REGISTRATION) or known not in (None, issued):
            raise TriodeError(f"ChatGPT did not confirm triode's registration. {_OTHER_ACCOUNT}")
        return str(issued)

    async def _exchange_code(self, client_id: str) -> Issued:
        try:
            return await self._issuer.issue(
                grant_type="authorization_code",
                client_id=client_id,
                code=self._answer["code"],
                code_verifier=self._verifier,
                redirect_uri=self._redirect_uri,
            )
        except Refusal as error:
            if error.code != "invalid_grant":
                raise
            raise TriodeError(
                f"{error} Either it took too long, or the account's plan cannot be used in other "
                f"apps, as Plus and Pro can. {_OTHER_ACCOUNT}"
            ) from None

    async def _verified_claims(self, issued: Issued, client_id: str) -> dict[str, Any]:
        keys, token = await self._issuer.signing_keys(), issued.id_token or ""
        try:
            claims = jwt.decode(
                token,
                jwt.PyJWKSet.from_dict(dict(keys or {}))[jwt.get_unverified_header(token)["kid"]],
                algorithms=["RS256"],
                issuer=self._account.issuer,
                audience=client_id,
                leeway=_CLOCK_SKEW_SECONDS,
                options={"require": ["exp", "sub", "nonce"]},
            )
            if claims["nonce"] != self._nonce:
                raise jwt.InvalidTokenError("It belongs to another sign-in")
        except (jwt.PyJWTError, KeyError, TypeError, ValueError) as error:
            raise TriodeError(f"ChatGPT's ID token is not valid: {error}.") from None
        return claims

    async def _keep_registration(self, account: Account) -> None:
        """So that a failed attempt does not register again. A working sign-in is not touched."""
        async with holding_lock(self._caller.home):
            if not signed_in(self._caller.home):
                save_account(self._caller.home, account)

    async def _replace_stored(self, account: Account) -> Account:
        async with holding_lock(self._caller.home):
            earlier = signed_in(self._caller.home)
            save_account(self._caller.home, account)
        if earlier and earlier.client_id != account.client_id:
            with suppress(Refusal):
                await Issuer(earlier.issuer, self._provider, self._caller).revoke(earlier)
        return account


async def _account_to_use(settings: Settings, is_new: bool) -> Account:
    """The stored registration without its tokens, or a blank one. The host's id never changes."""
    home = settings.caller.home
    provider = provider_named(CHATGPT, settings.config, settings.caller.env)
    if not provider.issuer:
        raise TriodeError(
            f"[model_providers.{CHATGPT}] in your settings is a provider of your own. "
            "Rename it to sign in with ChatGPT."
        )
    async with holding_lock(home):
        stored = read_account(home)
        host_id = stored.host_id if stored else uuid4().urn
        blank = Account(
            host_id=host_id, issuer=provider.issuer, origin=origin_of(CHATGPT, provider)
        )
        if stored is None:
            save_account(home, blank)
    return (
        replace(stored, tokens=None) if stored and stored.is_for(provider) and not is_new else blank
    )


async def _answer_browser(login: Login, stream: trio.SocketStream) -> None:
    http = h11.Connection(h11.SERVER)
    with suppress(h11.ProtocolError, trio.BrokenResourceError):
        while (request := http.next_event()) is h11.NEED_DATA:
            http.receive_data(await stream.receive_some())
        if not isinstance(request, h11.Request):
            return
        status, text = 200, "You can close this tab and go back to triode."
        try:
            login.accept(request.target.decode())
        except TriodeError as error:
            status, text = 400, str(error)
        headers = [("content-type", "text/plain"), ("content-length", str(len(text)))]
        head = http.send(h11.Response(status_code=status, headers=headers))
        # A refusal ends the attempt at once, and the browser should still get its page.
        with trio.CancelScope(shield=True):
            await stream.send_all(head + text.encode())
