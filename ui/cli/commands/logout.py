"""`triode logout`: removes a stored key."""

import click

from triode.actors.providers.keys import forget_keys, stored_keys
from triode.ui.cli.launch import current_caller
from triode.ui.cli.printing import echo
from triode.ui.text import printable


@click.command()
@click.argument("provider_id", metavar="[PROVIDER]", required=False)
@click.option("--all", "every", is_flag=True, help="Remove the keys of all providers.")
def command(provider_id: str | None, every: bool) -> None:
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
