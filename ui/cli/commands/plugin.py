"""`triode plugin`: installs, lists and removes plugins."""

import sys

import click

from triode.actors.config.load import find_project
from triode.actors.plugins import install, installed_plugins
from triode.actors.plugins.sources import forget_market, open_market, plugin_source, save_market
from triode.pipeline.config.settings import Caller
from triode.pipeline.errors import TriodeError
from triode.pipeline.plugins import Plugin
from triode.pipeline.text import spelled_line
from triode.ui.cli.caller import current_caller
from triode.ui.cli.options import config_options
from triode.ui.cli.printing import echo, echo_table, echo_warnings
from triode.ui.text import one_line

_yes = click.option("-y", "--yes", is_flag=True, help="Let its servers and hooks run, unasked.")


@click.group()
@config_options
def command() -> None:
    """Manage plugins.

    A plugin is a bundle of skills, prompts, MCP servers, hooks and agents.
    """


@command.command()
@click.argument("source")
@_yes
def add(source: str, yes: bool) -> None:
    """Install or update a plugin.

    SOURCE is a folder, a git URL[#REF] or NAME@MARKETPLACE.
    """
    settings = find_project(current_caller())
    with plugin_source(source, settings) as (folder, name):
        plugin = install.install(folder, name, settings.caller)
    echo(f"Installed {plugin.name} {plugin.version}".strip() + f" in {plugin.root}.")
    echo_warnings(plugin.warnings)
    if plugin.runs:
        _ask_for_trust(plugin, settings.caller, yes)


@command.command()
@click.argument("name")
@_yes
def trust(name: str, yes: bool) -> None:
    """Show a plugin's servers and hooks, and let them run."""
    settings = find_project(current_caller())
    plugins, _ = installed_plugins(settings.caller, settings.config)
    if (plugin := next((each for each in plugins if each.name == name), None)) is None:
        raise TriodeError(f"There is no usable plugin {name}. `triode plugin list` shows them.")
    if not plugin.runs:
        echo(f"{name} has no servers or hooks, so it needs no trust.")
    elif not _ask_for_trust(plugin, settings.caller, yes):
        raise SystemExit(1)


def _ask_for_trust(plugin: Plugin, caller: Caller, yes: bool) -> bool:
    echo("\n  ".join(["It would run these outside the sandbox:", *map(spelled_line, plugin.runs)]))
    if agreed := yes or (sys.stdin.isatty() and click.confirm("Let them run?")):
        install.trust(plugin.name, caller)
    echo(
        "They are on." if agreed else f"They are off until `triode plugin trust {plugin.name} -y`."
    )
    return agreed


@command.command("list")
@click.argument("market", metavar="[MARKETPLACE]", required=False)
def list_plugins(market: str | None) -> None:
    """List the installed plugins, or a marketplace's."""
    settings = find_project(current_caller())
    if market:
        with open_market(market, settings) as (_, offered):
            listed = [(one_line(p.name, 64), one_line(p.description, 80)) for p in offered.listings]
        echo_table(("NAME", "DESCRIPTION"), listed)
        return
    plugins, warnings = installed_plugins(settings.caller, settings.config)
    rows = [
        (p.name, one_line(p.version, 20), p.state, one_line(p.description, 80)) for p in plugins
    ]
    if rows:
        echo_table(("NAME", "VERSION", "STATE", "DESCRIPTION"), rows)
    warnings += (warning for plugin in plugins for warning in plugin.warnings)
    for line in warnings if rows or warnings else ["No plugin is installed."]:
        echo(line)


@command.command()
@click.argument("name")
def remove(name: str) -> None:
    """Remove a plugin and its settings."""
    install.remove(name.partition("@")[0], current_caller())
    echo(f"Removed {name}.")


@command.group()
def marketplace() -> None:
    """Remember marketplaces by name."""


@marketplace.command("add")
@click.argument("source")
def add_market(source: str) -> None:
    """Remember the marketplace in a folder or at a git URL."""
    name = save_market(source, find_project(current_caller()))
    echo(f"Added {name}. `triode plugin list {name}` shows what it offers.")


@marketplace.command("remove")
@click.argument("name")
def remove_market(name: str) -> None:
    """Forget a marketplace. The plugins that came from it stay."""
    forget_market(name, find_project(current_caller()))
    echo(f"Removed {name}.")
