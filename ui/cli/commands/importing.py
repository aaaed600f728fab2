"""`triode import`: shows what it would bring over, and then does."""

import sys
from collections import defaultdict
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path

import click
from tqdm import tqdm

from triode.actors.config.load import find_project
from triode.actors.importing.claude import plan_claude
from triode.actors.importing.plan import plan_import
from triode.actors.importing.steps import ImportJob, ImportStep, LeftOut, PlanEntry
from triode.pipeline.errors import explained
from triode.pipeline.importing.settings import without_known_keys
from triode.ui.cli.caller import current_caller
from triode.ui.cli.options import together
from triode.ui.cli.printing import echo


@click.group()
def command() -> None:
    """Bring over your set-up and sessions from another agent."""


_options = together(
    click.option(
        "--from",
        "folder",
        type=click.Path(file_okay=False, path_type=Path),
        metavar="DIR",
        help="The agent's home, if it is not the usual one.",
    ),
    click.option("--dry-run", is_flag=True, help="Only show what would be done."),
    click.option("-y", "--yes", is_flag=True, help="Import without asking."),
    click.option("--with-keys", is_flag=True, help="Also copy API keys and tokens."),
)


@command.command()
@_options
def codex(folder: Path | None, dry_run: bool, yes: bool, with_keys: bool) -> None:
    """Import Codex's set-up and sessions.

    That is its settings, rules, hooks, skills, plugins and sessions. Nothing of Codex's is changed,
    and nothing of yours is replaced.
    """
    caller = current_caller()
    job = ImportJob(caller.cwd / (folder or caller.codex_home), caller, with_keys)
    _carry_out(plan_import(job), job, dry_run, yes)


@command.command()
@_options
@click.option("--project", is_flag=True, help="Import this project's set-up into its .triode.")
def claude(folder: Path | None, dry_run: bool, yes: bool, with_keys: bool, project: bool) -> None:
    """Import Claude Code's set-up.

    That is its settings, permissions, hooks, commands, agents, skills, plugins and MCP servers.
    Nothing of Claude Code's is changed, and nothing of yours is replaced.
    """
    if project and folder:
        raise click.UsageError("--project reads this project's .claude, so it takes no --from.")
    settings = find_project(caller := current_caller())
    source = settings.project / ".claude" if project else folder or caller.claude_home
    job = ImportJob(caller.cwd / source, caller, with_keys, settings.project if project else None)
    _carry_out(plan_claude(job, settings), job, dry_run, yes)


def _carry_out(plan: list[PlanEntry], job: ImportJob, dry_run: bool, yes: bool) -> None:
    steps = [each for each in plan if isinstance(each, ImportStep)]
    left_out = [each for each in plan if isinstance(each, LeftOut)]
    source = job.source
    echo(f"From {source} to {job.target}:" if steps else f"Nothing new to import from {source}.")
    for line in _preview(steps, left_out):
        echo(without_known_keys(line))
    failures = []
    if steps and not dry_run:
        if not (yes or (sys.stdin.isatty() and click.confirm("\nImport these?"))):
            raise click.ClickException("Nothing was imported. --yes imports without asking.")
        failures = list(_run_steps(steps))
        done = f"Imported {len(steps) - len(failures)} of {len(steps)}"
        echo(
            "\n".join(
                [*failures, f"{done}, without what is named above." if left_out else f"{done}."]
            )
        )
        if job.project:
            echo("Its restrictions apply now. Run `triode trust` here for the rest.")
    if failures or any(each.is_failure for each in left_out):
        raise SystemExit(1)


def _preview(steps: list[ImportStep], left_out: list[LeftOut]) -> Iterator[str]:
    for kind, group in groupby(steps, lambda step: step.kind):
        alike = list(group)
        yield f"  {kind}: {len(alike) if kind == 'sessions' else ', '.join(s.name for s in alike)}"
        yield from (f"    {line}" for step in alike for line in step.details)
    if any("hook" in f"{step.kind} {step.details}" for step in steps):
        yield "These hooks will run, whether or not you had approved them there."
    for title, is_failure in (("Left out:", False), ("Could not be imported:", True)):
        names = defaultdict[str, list[str]](list)
        for each in (each for each in left_out if each.is_failure == is_failure):
            names[each.why].append(each.name)
        yield from [title] * bool(names)
        yield from (f"  {', '.join(alike)}: {why}" for why, alike in names.items())


def _run_steps(steps: list[ImportStep]) -> Iterator[str]:
    for step in tqdm(steps, delay=1, leave=False, disable=None):
        try:
            if remark := step.run():
                echo(f"{step.name}: {remark}")
        except Exception as error:
            yield f"Not imported: {step.kind} {step.name}: {explained(error)}"
