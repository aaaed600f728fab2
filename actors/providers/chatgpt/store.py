"""The file that holds the ChatGPT sign-in, for its owner alone."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Literal

import msgspec
import trio
from msgspec import Struct

from triode.actors import system
from triode.actors.system.files import open_lock, read_text, replace_file
from triode.pipeline.config.schema import Provider
from triode.pipeline.errors import TriodeError
from triode.pipeline.models.built_in import CHATGPT, origin_of

_POLL_SECONDS = 0.05
_LOCK_SECONDS = 60


class Tokens(Struct, frozen=True):
    access_token: str
    refresh_token: str
    # Both are Unix times.
    renew_at: float
    expires_at: float


class Account(Struct, frozen=True, kw_only=True):
    """This installation's registration. It outlasts a sign-out, so the next sign-in reuses it."""

    version: Literal[1] = 1
    host_id: str
    # Tokens are sent to these two, and to no other: the authorization server and the API.
    issuer: str
    origin: str
    # OpenAI issues one for each user and workspace.
    client_id: str | None = None
    subject: str | None = None
    email: str | None = None
    # The user did not let triode use the plan, so the next sign-in must ask again.
    declined: bool = False
    tokens: Tokens | None = None

    def is_for(self, provider: Provider) -> bool:
        return (self.issuer, self.origin) == (provider.issuer, origin_of(CHATGPT, provider))


def account_file(home: Path) -> Path:
    return home / "chatgpt.json"


def read_account(home: Path) -> Account | None:
    if not (text := read_text(account_file(home))) or text.isspace():
        return None
    try:
        return msgspec.json.decode(text, type=Account)
    except ValueError:
        raise TriodeError(
            f"{account_file(home)} is not a sign-in that this version of triode can read. "
            "Move it away and run `triode login chatgpt` again."
        ) from None


def signed_in(home: Path, provider: Provider | None = None) -> Account | None:
    """The account, if it has tokens. With a provider, only if they may be sent to it."""
    account = read_account(home)
    usable = account and account.tokens and (provider is None or account.is_for(provider))
    return account if usable else None


def save_account(home: Path, account: Account) -> None:
    """Call it only while `holding_lock`."""
    file = account_file(home)
    try:
        with suppress(FileNotFoundError):
            file.chmod(0o600)
        replace_file(file, msgspec.json.encode(account) + b"\n")
    except OSError as error:
        raise TriodeError(f"Cannot write {file}: {error.strerror}.") from None


@asynccontextmanager
async def holding_lock(home: Path) -> AsyncIterator[None]:
    """Keeps other tasks and processes out. It polls, so that the wait can be cancelled."""
    file = account_file(home)
    try:
        lock = open_lock(file)
    except OSError as error:
        raise TriodeError(f"Cannot write {file}: {error.strerror}.") from None
    with lock:
        for _ in range(round(_LOCK_SECONDS / _POLL_SECONDS)):
            with suppress(BlockingIOError):
                system.lock(lock)
                break
            await trio.sleep(_POLL_SECONDS)
        else:
            raise TriodeError(f"Another triode has held {file} for {_LOCK_SECONDS} s. Try again.")
        yield
