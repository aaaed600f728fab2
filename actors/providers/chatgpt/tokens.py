"""Talks to OpenAI's authorization server, and keeps the stored access token valid.

A refresh token works once, and using it again ends the sign-in. So a renewal holds a lock between
processes, reads the file again once it has the lock, and cannot be cancelled between sending the
old token and saving the new one.
"""

import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import httpx
import msgspec
import trio
from msgspec import Struct
from msgspec.structs import replace

from triode.actors.providers.chatgpt.store import (
    Account,
    Tokens,
    holding_lock,
    read_account,
    save_account,
    signed_in,
)
from triode.actors.providers.http import HttpClient
from triode.actors.system.channels import Reply
from triode.pipeline.config.schema import Provider
from triode.pipeline.config.settings import Caller, Settings
from triode.pipeline.errors import NotSignedIn, TriodeError
from triode.pipeline.headers import is_header_value
from triode.pipeline.models.built_in import CHATGPT, NOT_SIGNED_IN, provider_named
from triode.pipeline.models.endpoint import endpoint_of
from triode.pipeline.wire.faults import Fault, dropped

_RESOURCE = "https://api.openai.com/v1"
_SECONDS = 20
_RETRY_DELAYS = (0.25, 1.0)
_RENEW_EARLY_SECONDS = 300
# The refresh token will never work again. After any other failure it is kept.
_ENDED = {"invalid_grant", "invalid_refresh_token", "token_expired"}
_ENDED |= {"refresh_token_expired", "refresh_token_invalidated", "refresh_token_reused"}


class Refusal(TriodeError):
    """The authorization server could not be reached, or answered with an error."""

    def __init__(self, message: str, code: str = "") -> None:
        super().__init__(message)
        self.code = code


class Issued(Struct, frozen=True):
    """The answer to a request for tokens."""

    access_token: str = ""
    refresh_token: str | None = None
    id_token: str | None = None
    scope: str | None = None
    expires_in: float = 3600

    def tokens(self, refresh_token: str | None = None) -> Tokens:
        """A renewal may leave the `refresh_token` as it was."""
        refresh_token = self.refresh_token or refresh_token
        if not (refresh_token and self.access_token and is_header_value(self.access_token)):
            raise Refusal("ChatGPT's answer held no usable tokens.")
        expires_at = time.time() + self.expires_in
        renew_at = expires_at - min(_RENEW_EARLY_SECONDS, self.expires_in / 2)
        return Tokens(self.access_token, refresh_token, renew_at, expires_at)


class Issuer:
    """The authorization server, reached with the caller's proxy and certificates."""

    def __init__(self, address: str, provider: Provider, caller: Caller) -> None:
        server = Provider(name=provider.name, base_url=address, ca_file=provider.ca_file)
        self._endpoint = endpoint_of(CHATGPT, server, caller.env, None, "")

    def authorization_url(self, query: dict[str, str]) -> str:
        address = self._endpoint.url("api/accounts/authorize")
        return str(httpx.URL(address, params=query | {"resource": _RESOURCE}))

    async def issue(self, **form: str) -> Issued:
        answer = await self._ask("api/accounts/oauth/token", form | {"resource": _RESOURCE})
        try:
            return msgspec.convert(answer, Issued, strict=False)
        except msgspec.ValidationError as error:
            raise Refusal(f"ChatGPT's answer held no usable tokens: {error}.") from None

    async def signing_keys(self) -> Any:
        return await self._ask(".well-known/jwks.json")

    async def revoke(self, account: Account) -> None:
        if account.tokens and account.client_id:
            form = {"token": account.tokens.refresh_token, "token_type_hint": "refresh_token"}
            await self._ask("api/accounts/oauth/revoke", form | {"client_id": account.client_id})

    async def _ask(self, path: str, form: dict[str, str] | None = None) -> Any:
        http, headers = HttpClient(self._endpoint), self._endpoint.headers(None)
        answer = dropped(f"No answer came from {self._endpoint.origin} within {_SECONDS} s.")
        try:
            with trio.move_on_after(_SECONDS):
                answer = await http.request_json(path, headers, form=form)
                for delay in _RETRY_DELAYS:
                    if isinstance(answer, Fault) and answer.transient:
                        await trio.sleep(delay)
                        answer = await http.request_json(path, headers, form=form)
        finally:
            await http.aclose()
        if not isinstance(answer, Fault):
            return answer
        message = answer.message
        for name in ("token", "refresh_token", "code"):
            message = self._endpoint.redact(message, (form or {}).get(name))
        # In OAuth's own form of error, the code is all that there is of a message.
        raise Refusal(f"ChatGPT sign-in: {message.rstrip('.')}.", answer.code or answer.message)


async def access_token(
    nursery: trio.Nursery, provider: Provider, caller: Caller, refused: str | None
) -> str:
    """The stored token, renewed first if it is old or is the one that the API has `refused`.

    The renewal runs in `nursery`, so that an interrupt neither waits for it nor cuts it short.
    """
    tokens = _stored(caller.home, provider)[1]
    if not _is_due(tokens, refused):
        return tokens.access_token
    renewed = Reply[str]()

    async def renew() -> None:
        with renewed.catching():
            async with holding_lock(caller.home):
                with trio.CancelScope(shield=True):
                    renewed.send(await _renew(provider, caller, refused))

    nursery.start_soon(renew)
    return await renewed.wait()


async def log_out(settings: Settings) -> str | None:
    """Revokes the tokens and removes them. Returns a warning if the server did not confirm it."""
    caller = settings.caller
    provider = provider_named(CHATGPT, settings.config, caller.env)
    async with holding_lock(caller.home):
        if (account := read_account(caller.home)) is None:
            return None
        try:
            await Issuer(account.issuer, provider, caller).revoke(account)
        except Refusal as error:
            return (
                f"{error} The tokens are gone from this machine, but may still be valid. "
                "To end them, disconnect triode in ChatGPT's settings."
            )
        finally:
            save_account(caller.home, replace(account, tokens=None))
    return None


def _stored(home: Path, provider: Provider) -> tuple[Account, Tokens]:
    account = signed_in(home, provider)
    if not (account and account.tokens):
        raise NotSignedIn(NOT_SIGNED_IN)
    return account, account.tokens


def _is_due(tokens: Tokens, refused: str | None) -> bool:
    return tokens.access_token == refused or time.time() >= tokens.renew_at


async def _renew(provider: Provider, caller: Caller, refused: str | None) -> str:
    account, old = _stored(caller.home, provider)
    if not _is_due(old, refused):
        return old.access_token  # Another session or process has just renewed it.
    # If the disk is full or read-only, that must show before the refresh token is spent.
    save_account(caller.home, account)
    try:
        issued = await Issuer(account.issuer, provider, caller).issue(
            grant_type="refresh_token",
            client_id=account.client_id or "",
            refresh_token=old.refresh_token,
        )
        new = issued.tokens(old.refresh_token)
    except Refusal as error:
        if error.code in _ENDED:
            with suppress(TriodeError):
                save_account(caller.home, replace(account, tokens=None))
            raise NotSignedIn(
                "Your ChatGPT sign-in has expired or was revoked. Run `triode login chatgpt`."
            ) from None
        if old.access_token != refused and time.time() < old.expires_at:
            return old.access_token
        raise TriodeError(f"{error} It could not be renewed just now, so try again.") from None
    save_account(caller.home, replace(account, tokens=new))
    return new.access_token
