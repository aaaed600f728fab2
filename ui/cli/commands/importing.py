"""`triode import codex`: shows what it would bring over, and then does."""

import sys
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path

import click
from tqdm import tqdm

from triode.actors.importing.plan import plan_import
from triode.actors.importing.steps import ImportJob, ImportStep, LeftOut
from triode.pipeline.errors import explained
from triode.pipeline.importing.settings import without_known_keys
from triode.ui.cli.caller import current_caller
from triode.ui.cli.printing import echo


@click.group()
def command() -> None:
    """Bring over your set-up and sessions from another agent."""


@command.command()
@click.option(
    "--from",
    "folder",
    type=click.Path(file_okay=False, path_type=Path),
    metavar="DIR",
    help="Codex's home, if not $CODEX_HOME or ~/.codex.",
)
@click.option("--dry-run", is_flag=True, help="Only show what would be done.")
@click.option("-y", "--yes", is_flag=True, help="Import without asking.")
@click.option("--with-keys", is_flag=True, help="Also copy API keys and tokens.")
def codex(folder: Path | None, dry_run: bool, yes: bool, with_keys: bool) -> None:
    """Import Codex's set-up and sessions.

    That is its settings, rules, hooks, skills, plugins and sessions. Nothing of Codex's is changed,
    and nothing of yours is replaced.
    """
    caller = current_caller()
    home = caller.cwd / (folder or caller.codex_home)
    plan = plan_import(ImportJob(home, caller, with_keys))
    steps = [each for each in plan if isinstance(each, ImportStep)]
    echo(f"From {home} to {caller.home}:" if steps else f"Nothing new to import from {home}.")
    for line in _preview(steps, [each for each in plan if isinstance(each, LeftOut)]):
        echo(without_known_keys(line))
    if dry_run or not steps:
        return
    if not (yes or (sys.stdin.isatty() and click.confirm("\nImport these?"))):
        raise click.ClickException("Nothing was imported. --yes imports without asking.")
    failures = list(_run_steps(steps))
    echo("\n".join([*failures, f"Imported {len(steps) - len(failures)} of {len(steps)}."]))
    if failures:
        raise SystemExit(1)


def _preview(steps: list[ImportStep], left_out: list[LeftOut]) -> Iterator[str]:
    for kind, group in groupby(steps, lambda step: step.kind):
        alike = list(group)
        yield f"  {kind}: {len(alike) if kind == 'sessions' else ', '.join(s.name for s in alike)}"
        yield from (f"    {line}" for step in alike for line in step.details)
    if any("hook" in f"{step.kind} {step.details}" for step in steps):
        yield "These hooks will run, whether or not Codex had them approved."
    if left_out:
        yield "Left out:"
        yield from (f"  {each.name}: {each.why}" for each in left_out)


def _run_steps(steps: list[ImportStep]) -> Iterator[str]:
    for step in tqdm(steps, delay=1, leave=False, disable=None):
        try:
            if remark := step.run():
                echo(f"{step.name}: {remark}")
        except Exception as error:
            yield f"Not imported: {step.kind} {step.name}: {explained(error)}"
