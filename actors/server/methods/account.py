"""Requests that sign in to OpenAI and out again, with ChatGPT or with an API key."""

from contextlib import suppress
from functools import partial
from types import NoneType

import trio

from triode.actors.providers.chatgpt.store import signed_in
from triode.actors.providers.keys import forget_keys, has_key, save_key
from triode.actors.providers.listing import is_any_usable
from triode.actors.server.connection import BrowserLogin, Connection, Handlers, ResultWithFollowUp
from triode.actors.system.clock import new_id
from triode.pipeline.config.settings import Settings
from triode.pipeline.errors import TriodeError, explained
from triode.pipeline.protocol import account as protocol
from triode.pipeline.protocol.base import Empty

_AUTH_MODES: dict[type, protocol.AuthMode] = {
    protocol.ChatGptAccount: "chatgpt",
    protocol.ApiKeyAccount: "apikey",
    NoneType: None,
}


async def read_account(connection: Connection, _: object) -> protocol.AccountResult:
    settings = connection.settings()
    return protocol.AccountResult(_account(settings), not is_any_usable(settings))


async def start_login(connection: Connection, request: protocol.LoginStart) -> object:
    settings = connection.settings()
    if request.type == "chatgpt":
        run = partial(_sign_in, connection, settings, request.new_account)
        return await connection.server.handlers.start(run)
    await trio.to_thread.run_sync(save_key, "openai", request.api_key, settings)
    announce = partial(_announce, connection, settings, protocol.LoginCompleted(None, True))
    return ResultWithFollowUp(protocol.LoginStarted("apiKey"), announce)


async def finish_login(
    connection: Connection, request: protocol.LoginFinish
) -> protocol.ChatGptAccount:
    if not (login := connection.login) or login.id != request.login_id:
        raise TriodeError("there is no such sign-in")
    if request.address is not None:
        login.accept(request.address)
    await login.ended.wait()
    if isinstance(login.result, str):
        raise TriodeError(login.result)
    return login.result


async def cancel_login(
    connection: Connection, request: protocol.LoginCancel
) -> protocol.LoginCancelled:
    if not (login := connection.login) or login.id != request.login_id or login.ended.is_set():
        return protocol.LoginCancelled("notFound")
    login.waiting.cancel()
    return protocol.LoginCancelled("canceled")


async def log_out(connection: Connection, _: object) -> ResultWithFollowUp:
    """Removes only the account that `account/read` shows."""
    from triode.actors.providers.chatgpt import tokens

    settings, caller = connection.settings(), connection.caller
    if not signed_in(caller.home):
        await trio.to_thread.run_sync(forget_keys, caller.home, ["openai"])
    elif doubt := await tokens.log_out(settings):
        _announce(connection, settings)
        raise TriodeError(doubt)
    return ResultWithFollowUp(Empty(), partial(_announce, connection, settings))


async def _sign_in(
    connection: Connection,
    settings: Settings,
    new_account: bool,
    task_status: trio.TaskStatus[protocol.LoginStarted],
) -> None:
    """A failure before the start answers the request. A later one goes into the notification."""
    from triode.actors.providers.chatgpt.login import open_login

    async with open_login(settings, new_account) as attempt:
        if connection.login:
            connection.login.waiting.cancel()
        login = connection.login = BrowserLogin(new_id(), attempt.accept)
        task_status.started(protocol.LoginStarted("chatgpt", login.id, attempt.url))
        try:
            with login.waiting:
                login.result = protocol.ChatGptAccount((await attempt.finish()).email)
        except Exception as error:
            login.result = str(explained(error))
    login.ended.set()
    if isinstance(login.result, str):
        connection.deliver(protocol.LoginCompleted(login.id, False, login.result))
    else:
        _announce(connection, settings, protocol.LoginCompleted(login.id, True))


def _account(settings: Settings) -> protocol.ChatGptAccount | protocol.ApiKeyAccount | None:
    if account := signed_in(settings.caller.home):
        return protocol.ChatGptAccount(account.email)
    return protocol.ApiKeyAccount() if has_key("openai", settings) else None


def _announce(
    connection: Connection, settings: Settings, login: protocol.LoginCompleted | None = None
) -> None:
    if login:
        connection.deliver(login)
    with suppress(TriodeError):  # A damaged file is for the next request to report.
        connection.server.broadcast(protocol.AccountUpdated(_AUTH_MODES[type(_account(settings))]))


HANDLERS: Handlers = {
    protocol.AccountRead: read_account,
    protocol.LoginStart: start_login,
    protocol.LoginFinish: finish_login,
    protocol.LoginCancel: cancel_login,
    protocol.Logout: log_out,
}
