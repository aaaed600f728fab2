"""`triode execpolicy check`: what the rules say of a command."""

import json
import shlex
from pathlib import Path
from typing import Any

import click

from triode.actors.config.load import load_settings
from triode.actors.config.rules import load_rules, read_rules
from triode.pipeline.policy.rules import RuleMatch, Rules
from triode.ui.cli.caller import current_caller
from triode.ui.cli.options import config_options
from triode.ui.cli.printing import echo_warnings


@click.group()
def command() -> None:
    """Try out command rules."""


@command.command(context_settings={"allow_interspersed_args": False})
@click.option(
    "-r",
    "--rules",
    "files",
    multiple=True,
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="Use this file in place of the rules in force. Repeatable.",
)
@click.option("--shell", is_flag=True, help="Read COMMAND as a shell script, not as arguments.")
@click.option("--pretty", is_flag=True, help="Indent the JSON.")
# Codex's flag for what triode always does.
@click.option("--resolve-host-executables", is_flag=True, hidden=True, expose_value=False)
@click.argument("words", metavar="COMMAND...", nargs=-1, required=True)
@config_options
def check(files: tuple[Path, ...], shell: bool, pretty: bool, words: tuple[str, ...]) -> None:
    """Print what the rules say of COMMAND, as JSON. Nothing is run."""
    rules = Rules.joined(map(read_rules, files)) if files else _rules_in_force()
    echo_warnings(rules.warnings)
    verdict = rules.judge(" ".join(words) if shell else shlex.join(words))
    matches = [{"prefixRuleMatch": _describe(match)} for match in verdict.matched]
    report = _without_nulls(matchedRules=matches, decision=verdict.decision)
    click.echo(
        json.dumps(report, indent=2) if pretty else json.dumps(report, separators=(",", ":"))
    )


def _rules_in_force() -> Rules:
    settings = load_settings(current_caller())
    echo_warnings(settings.warnings)
    return load_rules(settings)


def _describe(match: RuleMatch) -> dict[str, Any]:
    return _without_nulls(
        matchedPrefix=match.prefix, decision=match.decision, justification=match.justification
    )


def _without_nulls(**fields: Any) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}
