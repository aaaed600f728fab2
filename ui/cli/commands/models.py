"""`triode models`: what the provider offers, and what triode knows of each model."""

import click
import trio

from triode.actors.config.load import load_settings
from triode.actors.providers.listing import OfferedModel, list_models
from triode.actors.providers.shared import open_providers
from triode.pipeline.config.settings import Settings
from triode.pipeline.json_text import encode_lines
from triode.pipeline.models.facts import EFFORTS
from triode.ui.cli.caller import current_caller
from triode.ui.cli.options import config_options, model_options
from triode.ui.cli.printing import echo_table
from triode.ui.text import one_line, printable

_HEADINGS = ("  MODEL", "PROVIDER", "WINDOW", "IMAGES", "PATCHES", "EFFORTS")


@click.command()
@click.option("--json", "as_json", is_flag=True, help="Print all facts, one model a line.")
@model_options
@config_options
def command(as_json: bool) -> None:
    """List the provider's models. A star marks the selected one."""
    listed = trio.run(_list, load_settings(current_caller()))
    if as_json:
        click.echo(encode_lines(listed), nl=False)
    elif listed:
        echo_table(_HEADINGS, [_row(model) for model in listed])
    else:
        click.echo("The provider lists no models. Name one with -m.")


async def _list(settings: Settings) -> list[OfferedModel]:
    async with open_providers() as providers:
        return await list_models(providers, settings)


def _row(model: OfferedModel) -> tuple[str, ...]:
    facts = model.facts
    return (
        f"{'*' if model.is_default else ' '} {one_line(model.name, 200)}",
        printable(model.provider_id),
        f"{facts.context_window:,}",
        "yes" if facts.images else "no",
        "freeform" if facts.freeform_tools else "function",
        "any" if facts.efforts == EFFORTS else " ".join(facts.efforts) or "-",
    )
