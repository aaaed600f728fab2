"""`triode login` and `triode logout`: store and remove a provider's key."""

import sys

import click

from triode.actors.config.load import load_settings
from triode.actors.providers.keys import (
    LONGEST_KEY,
    StoredKey,
    find_key,
    forget_keys,
    key_file,
    store_key,
    stored_keys,
)
from triode.pipeline.config.settings import Settings
from triode.pipeline.models.built_in import BUILT_IN, origin_of, provider_named
from triode.ui.cli.caller import current_caller
from triode.ui.cli.options import config_options
from triode.ui.cli.printing import echo
from triode.ui.text import printable


@click.command()
@click.argument("provider_id", metavar="[PROVIDER | status]", required=False)
@click.option("--with-api-key", is_flag=True, hidden=True, expose_value=False)
@config_options
def login(provider_id: str | None) -> None:
    """Store a provider's key, typed at a prompt or piped in.

    `triode login status` lists the providers that have a key, and exits with 1 if none has.
    """
    settings = load_settings(current_caller())
    if provider_id == "status":
        _show_status(settings)
    else:
        _log_in(provider_id or _ask_for_provider(settings), settings)


@click.command()
@click.argument("provider_id", metavar="[PROVIDER]", required=False)
@click.option("--all", "every", is_flag=True, help="Remove the keys of all providers.")
def logout(provider_id: str | None, every: bool) -> None:
    """Remove a key that `triode login` stored."""
    home = current_caller().home
    chosen = [name for name in stored_keys(home) if provider_id in (None, name)]
    if len(chosen) > 1 and not every:
        raise click.UsageError(printable(f"Name one of {', '.join(chosen)}, or give --all."))
    if chosen:
        forget_keys(home, chosen)
        echo(f"Removed the key for {', '.join(chosen)}.")
    else:
        click.echo("No such key is stored.")


def _provider_ids(settings: Settings) -> list[str]:
    return list(dict.fromkeys([*BUILT_IN, *settings.config.model_providers]))


def _ask_for_provider(settings: Settings) -> str:
    usual = settings.config.model_provider or "openai"
    if not sys.stdin.isatty():
        return usual
    return str(click.prompt("Provider", usual, type=click.Choice(_provider_ids(settings))))


def _log_in(provider_id: str, settings: Settings) -> None:
    caller = settings.caller
    if provider_id not in _provider_ids(settings):
        # The argument is not repeated, since it may be the key itself.
        raise click.UsageError(f"PROVIDER is one of {', '.join(_provider_ids(settings))}.")
    provider = provider_named(provider_id, settings.config, caller.env)
    origin = origin_of(provider_id, provider)
    key = _read_key(printable(provider.name))
    store_key(caller.home, provider_id, StoredKey(key, origin))
    echo(f"Stored the key for {origin} in {key_file(caller.home)}.")
    if (found := find_key(provider_id, provider, caller)) and found[0] != key:
        echo(f"For now it goes unused, as {found[1]} comes first.")


def _read_key(provider_name: str) -> str:
    if sys.stdin.isatty():
        return str(click.prompt(f"Key for {provider_name}", hide_input=True)).strip()
    return sys.stdin.buffer.read(LONGEST_KEY + 1).decode("utf-8-sig", "replace").strip()


def _show_status(settings: Settings) -> None:
    lines = []
    for provider_id in _provider_ids(settings):
        provider = provider_named(provider_id, settings.config, settings.caller.env)
        if provider.auth:
            lines.append(f"{provider_id}: its auth.command")
        elif found := find_key(provider_id, provider, settings.caller):
            lines.append(f"{provider_id}: {found[1]}")
    click.echo(printable("\n".join(lines)) or "No provider has a key.")
    if not lines:
        raise SystemExit(1)
