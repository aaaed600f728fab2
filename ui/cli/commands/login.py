"""`triode login` and `triode logout`: sign in with ChatGPT, and store and remove keys."""

import os
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial

import click
import trio

from triode.actors.config.load import find_project, load_settings
from triode.actors.providers.chatgpt.store import signed_in
from triode.actors.providers.keys import (
    LONGEST_KEY,
    chosen_provider,
    find_key,
    forget_keys,
    has_key,
    key_file,
    provider_for,
    save_key,
    stored_keys,
)
from triode.actors.system.programs import outside_environment
from triode.pipeline.config.settings import Settings
from triode.pipeline.errors import TriodeError
from triode.pipeline.models.built_in import BUILT_IN, CHATGPT, origin_of
from triode.ui.browser import open_browser
from triode.ui.cli.caller import current_caller
from triode.ui.cli.options import config_options
from triode.ui.cli.printing import echo, echo_warnings
from triode.ui.text import printable
from triode.ui.wording import PASTE_ADDRESS, SIGN_IN, signed_in_as


@click.command()
@click.argument("provider_id", metavar="[PROVIDER | status]", required=False)
@click.option("--no-browser", is_flag=True, help="For chatgpt: only print the address to open.")
@click.option("--new-account", is_flag=True, help="For chatgpt: use another account or workspace.")
@click.option("--with-api-key", is_flag=True, hidden=True, expose_value=False)
@config_options
def login(provider_id: str | None, no_browser: bool, new_account: bool) -> None:
    """Sign in with ChatGPT, or store a provider's key.

    `triode login chatgpt` signs in through a browser, which may be on another machine. For any
    other provider, type the key at the prompt or pipe it in.

    `triode login status` lists the providers that are set up, and exits with 1 if none is.
    """
    settings = load_settings(current_caller())
    if no_browser or new_account:
        if provider_id not in (None, CHATGPT):
            raise click.UsageError(f"--no-browser and --new-account are only for {CHATGPT}.")
        provider_id = CHATGPT
    provider_id = provider_id or _ask_for_provider(settings)
    if provider_id == "status":
        _show_status(settings)
    elif provider_id not in _provider_ids(settings):
        # The argument is not repeated, since it may be the key itself.
        raise click.UsageError(f"PROVIDER is one of {', '.join(_provider_ids(settings))}.")
    elif _signs_in(provider_id, settings):
        trio.run(_sign_in, settings, not no_browser, new_account)
    else:
        _store_key(provider_id, settings)


@click.command()
@click.argument("provider_id", metavar="[PROVIDER]", required=False)
@click.option("--all", "every", is_flag=True, help="Do so for all providers.")
def logout(provider_id: str | None, every: bool) -> None:
    """Sign out of ChatGPT, or remove a stored key."""
    home = current_caller().home
    keys = [name for name in stored_keys(home) if provider_id in (None, name)]
    signs_out = provider_id in (None, CHATGPT) and signed_in(home)
    if len(chosen := dict.fromkeys([*keys, CHATGPT] if signs_out else keys)) > 1 and not every:
        raise click.UsageError(printable(f"Name one of {', '.join(chosen)}, or give --all."))
    if keys:
        forget_keys(home, keys)
        echo(f"Removed the key for {', '.join(keys)}.")
    if signs_out:
        from triode.actors.providers.chatgpt.tokens import log_out

        doubt = trio.run(log_out, find_project(current_caller()))
        click.echo("Signed out of ChatGPT.")
        echo_warnings(filter(None, [doubt]))
    if not chosen:
        click.echo("You are not signed in." if provider_id == CHATGPT else "No such key is stored.")


def _provider_ids(settings: Settings) -> list[str]:
    return list(dict.fromkeys([*BUILT_IN, *settings.config.model_providers]))


def _signs_in(provider_id: str, settings: Settings) -> bool:
    return bool(provider_for(provider_id, settings).issuer)


def _ask_for_provider(settings: Settings) -> str:
    usual = settings.config.model_provider
    if not sys.stdin.isatty():  # What is piped in is a key.
        is_plan = usual == CHATGPT and _signs_in(CHATGPT, settings)
        return usual if usual and not is_plan else "openai"
    choices = click.Choice(_provider_ids(settings))
    return str(click.prompt("Provider", usual or CHATGPT, type=choices))


def _store_key(provider_id: str, settings: Settings) -> None:
    caller = settings.caller
    provider = provider_for(provider_id, settings)
    origin = origin_of(provider_id, provider)
    key = _read_key(printable(provider.name))
    save_key(provider_id, key, settings)
    echo(f"Stored the key for {origin} in {key_file(caller.home)}.")
    if (found := find_key(provider_id, provider, caller)) and found[0] != key:
        echo(f"For now it goes unused, as {found[1]} comes first.")


async def _sign_in(settings: Settings, opens_browser: bool, new_account: bool) -> None:
    from triode.actors.providers.chatgpt.login import open_login

    async with open_login(settings, new_account) as attempt, trio.open_nursery() as nursery:
        echo(f"{SIGN_IN} at this address:\n\n{attempt.url}\n\n{PASTE_ADDRESS}")
        if opens_browser:
            nursery.start_soon(open_browser, attempt.url, outside_environment(settings))
        nursery.start_soon(_read_addresses, attempt.accept)
        account = await attempt.finish()
        nursery.cancel_scope.cancel()
    echo(signed_in_as(account.email))
    if settings.config.oss or chosen_provider(settings) != CHATGPT:
        echo("Your settings choose another provider. Switch with /model, and keep it with --save.")
    elif has_key("openai", settings):
        echo("Your OpenAI key now goes unused. To pay with it instead, use /model openai/MODEL.")


async def _read_addresses(accept: Callable[[str], None]) -> None:
    """It reads the descriptor, since a thread that is left in `sys.stdin` aborts Python's exit."""
    read = partial(os.read, 0, 2**16)
    with suppress(OSError):
        while line := await trio.to_thread.run_sync(read, abandon_on_cancel=True):
            try:
                if not line.isspace():
                    accept(line.decode(errors="replace"))
            except TriodeError as error:
                echo(str(error), err=True)


def _read_key(provider_name: str) -> str:
    if sys.stdin.isatty():
        return str(click.prompt(f"Key for {provider_name}", hide_input=True)).strip()
    return sys.stdin.buffer.read(LONGEST_KEY + 1).decode("utf-8-sig", "replace").strip()


def _show_status(settings: Settings) -> None:
    lines = []
    for provider_id in _provider_ids(settings):
        provider = provider_for(provider_id, settings)
        if provider.issuer and (account := signed_in(settings.caller.home, provider)):
            lines.append(f"{provider_id}: signed in as {account.email or account.subject}")
        elif provider.auth:
            lines.append(f"{provider_id}: its auth.command")
        elif found := find_key(provider_id, provider, settings.caller):
            lines.append(f"{provider_id}: {found[1]}")
    if len(lines) > 1 and not settings.config.oss:
        lines.append(f"In use: {chosen_provider(settings)}")
    click.echo(printable("\n".join(lines)) or "No provider has a key.")
    if not lines:
        raise SystemExit(1)
