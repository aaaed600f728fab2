"""`triode models`: what the provider offers, and what triode knows of each model."""

import click
import trio

from triode.actors.config.load import load_settings
from triode.actors.providers import listing
from triode.actors.providers.shared import open_providers
from triode.pipeline.config.settings import Settings
from triode.pipeline.errors import TriodeError
from triode.pipeline.json_text import encode_lines
from triode.pipeline.models.facts import EFFORTS
from triode.ui.cli.caller import current_caller
from triode.ui.cli.options import config_options, model_options
from triode.ui.cli.printing import echo_table, echo_warnings
from triode.ui.text import one_line, printable

_HEADINGS = ("  MODEL", "PROVIDER", "WINDOW", "IMAGES", "PATCHES", "EFFORTS")


@click.command()
@click.option("--json", "as_json", is_flag=True, help="Print all facts, one model a line.")
@click.option("--all", "every", is_flag=True, help="List every provider that is set up.")
@model_options
@config_options
def command(as_json: bool, every: bool) -> None:
    """List the provider's models. A star marks the selected one."""
    listed = trio.run(_list, load_settings(current_caller()), every)
    if listed.problems and not (every and listed.models):
        raise TriodeError("\n".join(listed.problems))
    echo_warnings(listed.problems)
    if as_json:
        click.echo(encode_lines(listed.models), nl=False)
    elif listed.models:
        echo_table(_HEADINGS, [_row(model) for model in listed.models])
    else:
        click.echo("The provider lists no models. Name one with -m.")


async def _list(usual: Settings, every: bool) -> listing.Listing:
    async with open_providers() as providers:
        settings = await listing.with_name_split(providers, usual)
        if every:
            return await listing.list_every_provider(providers, settings, settings)
        return await listing.list_models(providers, settings)


def _row(model: listing.OfferedModel) -> tuple[str, ...]:
    facts = model.facts
    return (
        f"{'*' if model.is_default else ' '} {one_line(model.name, 200)}",
        printable(model.provider_id),
        f"{facts.context_window:,}",
        "yes" if facts.images else "no",
        "freeform" if facts.freeform_tools else "function",
        "any" if facts.efforts == EFFORTS else " ".join(facts.efforts) or "-",
    )
