"""`triode batch`: many tasks, each in its own copy of a repository."""

import sys
from pathlib import Path
from typing import Any

import click
import trio
from msgspec.structs import replace

from triode.actors.config.load import load_settings
from triode.actors.system.files import read_text
from triode.pipeline.batch.runs import DEFAULT_VARIANT, BatchOptions
from triode.pipeline.batch.tasks import Template
from triode.pipeline.config.environments import LOCAL, refuse_ssh
from triode.pipeline.config.settings import Caller
from triode.pipeline.errors import TriodeError
from triode.pipeline.protocol.handshake import CallerInfo, caller_info
from triode.ui.cli.caller import current_caller
from triode.ui.cli.options import agent_options, flags

_COUNT = click.IntRange(min=1)
_POSITIVE = click.FloatRange(min=0, min_open=True)
# Nobody is there to ask, so what needs approval is refused. Undo is off, since each run has a copy.
_UNATTENDED = {
    "sandbox_mode": "workspace-write",
    "approval_policy": "on-request",
    "approvals_reviewer": "user",
    "undo.enabled": False,
}


@click.command()
@click.argument("tasks", type=click.Path(exists=True, path_type=Path))
@click.option(
    "--out",
    type=click.Path(file_okay=False, path_type=Path),
    help="The folder for results.",
)
@click.option("-j", "--jobs", type=click.IntRange(1, 10_000), default=8, help="Runs at once (8).")
@click.option("--template", metavar="TEXT|FILE", help="Make each prompt from {columns}.")
@click.option("--setup", metavar="SCRIPT", help="For each task that has no setup of its own.")
@click.option("--check", metavar="SCRIPT", help="For each task that has no check of its own.")
@click.option("--only", multiple=True, metavar="ID,...", help="Run these tasks; * is a wildcard.")
@click.option("--limit", type=_COUNT, metavar="N", help="Run the first N tasks.")
@click.option("--dry-run", is_flag=True, help="Check the file and show what would run.")
@click.option("--oracle", is_flag=True, help="Test each check with its task's solution.")
@click.option("--regrade", is_flag=True, help="Check the stored diffs again, with no model.")
@click.option("--repeat", type=_COUNT, default=1, metavar="K", help="Runs of each task.")
@click.option(
    "--variant",
    "variants",
    multiple=True,
    metavar="PROFILE",
    help="Run each task with this profile; `default` is none.",
)
@click.option("--retry-failed", is_flag=True, help="Also run again what did not succeed.")
@click.option("--network", type=click.Choice(["setup", "all"]), help="Who may use the network.")
@click.option("--total-tokens", type=_COUNT, metavar="N", help="Tokens for the whole batch.")
@click.option("--total-cost", type=_POSITIVE, metavar="DOLLARS", help="Cost of the whole batch.")
@click.option("--total-time", type=_POSITIVE, metavar="SECONDS", help="Length of this command.")
@click.option(
    "--processes", type=click.IntRange(1, 256), help="By default, as many as the load needs."
)
@click.option("--scheduler", metavar="ADDRESS", help="Run on this Dask cluster.")
@agent_options
def command(tasks: Path, out: Path | None, variants: tuple[str, ...], **given: Any) -> None:
    """Run many tasks, each in its own copy of a repository.

    TASKS is a JSON, JSON Lines, CSV or .xlsx file, or a folder of Harbor tasks. Run it again to go
    on where it stopped. Several -m compare models. The --max flags limit each task. Exit codes: 0
    every run has a result, passed or not; 1 some ended in an error or could not run; 2 usage; 3
    stopped by a --total limit; 130 and 143 for signals.
    """
    from triode.ui.batch.dispatch import Limits
    from triode.ui.cli.batch_run import Batch, run_batch

    if out is None and not given["dry_run"]:
        raise click.UsageError("Missing option '--out'.")
    _check_conflicts(variants, given)
    caller = current_caller()
    refuse_ssh("A batch", load_settings(caller).config)
    batch = Batch(
        caller=caller,
        options=BatchOptions(
            flags=_flags(caller, given["network"]),
            setup_has_network=given["network"] == "setup",
            total_cost=given["total_cost"],
            variants=_variants(variants),
        ),
        limits=Limits(
            given["jobs"], given["total_tokens"], given["total_cost"], given["total_time"]
        ),
        tasks=tasks,
        out=out,
        template=_template(given["template"]),
        defaults={key: given[key] for key in ("setup", "check") if given[key]},
        only=given["only"],
        limit=given["limit"],
        mode="oracle" if given["oracle"] else "regrade" if given["regrade"] else "model",
        dry_run=given["dry_run"],
        repeats=given["repeat"],
        retry_failed=given["retry_failed"],
        processes=given["processes"],
        scheduler=given["scheduler"],
    )
    sys.exit(trio.run(run_batch, batch))


def _check_conflicts(variants: tuple[str, ...], given: dict[str, Any]) -> None:
    if variants and "profile" in flags():
        raise click.UsageError("A variant is a profile; give --variant or --profile, not both.")
    if given["oracle"] + given["regrade"] + given["retry_failed"] > 1:
        raise click.UsageError("Give only one of --oracle, --regrade and --retry-failed.")
    if given["processes"] and given["scheduler"]:
        raise click.UsageError("--processes is about this machine, not --scheduler.")
    if flags().keys() & {"image", "remote"}:
        raise click.UsageError("A batch takes neither --image nor --remote.")
    if flags().get("environment", LOCAL) != LOCAL:
        raise click.UsageError("A batch takes only `--env local`. Give its tasks an image instead.")


def _variants(profiles: tuple[str, ...]) -> dict[str, dict[str, Any]]:
    """Each profile with each model, if there are several."""
    from triode.pipeline.batch.ledger import variant_name

    models = list(dict.fromkeys(flags().get("models", ())))
    variants = {}
    for profile in profiles or (DEFAULT_VARIANT,):
        own = {} if profile == DEFAULT_VARIANT else {"profile": profile}
        if len(models) < 2:
            variants[profile] = own
        else:
            for model in models:
                variants[variant_name(own.get("profile"), model)] = own | {"model": model}
    return variants


def _flags(caller: Caller, network: str | None) -> CallerInfo:
    granted = {"sandbox_workspace_write.network_access": True} if network == "all" else {}
    overrides = _UNATTENDED | granted | caller.overrides
    info = caller_info(caller, stays_to_the_end=True)
    return replace(info, cwd=".", overrides=overrides, environment=None)


def _template(given: str | None) -> Template | None:
    if given is None:
        return None
    text = given if "{" in given else read_text(Path(given))
    if text is None or not (template := Template(text.replace("\r\n", "\n"))).columns:
        raise TriodeError("--template takes a text with at least one {column}, or a file with one")
    return template
