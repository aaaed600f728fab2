"""`triode batch`: many tasks, each in its own copy of a repository."""

import hashlib
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import click
import trio
from msgspec.structs import asdict, replace

from triode.actors.config.load import find_project
from triode.actors.system.files import read_text, resolved
from triode.pipeline.batch.runs import DEFAULT_VARIANT, BatchOptions
from triode.pipeline.batch.tasks import Template
from triode.pipeline.config.settings import Caller
from triode.pipeline.errors import TriodeError
from triode.pipeline.protocol.handshake import CallerInfo, caller_info
from triode.ui.cli.caller import current_caller
from triode.ui.cli.options import agent_options, flags

_COUNT = click.IntRange(min=1)
_POSITIVE = click.FloatRange(min=0, min_open=True)
_MODEL_DETAILS = ("model_provider", "model_reasoning_effort")
_INSTRUCTIONS = ("instructions", "developer_instructions", "compact_prompt")
# Nobody is there to ask, so what needs approval is refused. Undo is off, since each run has a copy.
_UNATTENDED = {
    "sandbox_mode": "workspace-write",
    "approval_policy": "on-request",
    "approvals_reviewer": "user",
    "undo.enabled": False,
}


@click.command()
@click.argument("tasks", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option(
    "--out",
    required=True,
    type=click.Path(file_okay=False, path_type=Path),
    help="The folder for results.",
)
@click.option("-j", "--jobs", type=click.IntRange(1, 10_000), default=8, help="Runs at once (8).")
@click.option("--template", metavar="TEXT|FILE", help="Make each prompt from {columns}.")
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
def command(tasks: Path, out: Path, variants: tuple[str, ...], **given: Any) -> None:
    """Run many tasks, each in its own copy of a repository.

    TASKS is a JSON Lines or CSV file. Run it again to go on where it stopped. The --max flags limit
    each task. Exit codes: 0 every run has a result, passed or not; 1 some ended in an error or
    could not run; 2 usage; 3 stopped by a --total limit; 130 and 143 for signals.
    """
    from triode.ui.batch.dispatch import Limits
    from triode.ui.cli.batch_run import Batch, run_batch

    _check_conflicts(variants, given)
    caller = current_caller()
    batch = Batch(
        caller=caller,
        options=BatchOptions(
            flags=_flags(caller, given["network"]),
            setup_has_network=given["network"] == "setup",
            total_cost=given["total_cost"],
            hidden_from_model=_paths_to_hide(tasks, out, caller.cwd),
        ),
        limits=Limits(
            given["jobs"], given["total_tokens"], given["total_cost"], given["total_time"]
        ),
        tasks=tasks,
        out=out,
        template=_template(given["template"]),
        variants={
            variant: _describe_model(caller, variant, on_cluster=bool(given["scheduler"]))
            for variant in variants or (DEFAULT_VARIANT,)
        },
        repeats=given["repeat"],
        retry_failed=given["retry_failed"],
        processes=given["processes"],
        scheduler=given["scheduler"],
    )
    sys.exit(trio.run(run_batch, batch))


def _check_conflicts(variants: tuple[str, ...], given: dict[str, Any]) -> None:
    if variants and "profile" in flags():
        raise click.UsageError("A variant is a profile; give --variant or --profile, not both.")
    if given["processes"] and given["scheduler"]:
        raise click.UsageError("--processes is about this machine, not --scheduler.")
    if flags().keys() & {"image", "remote"}:
        raise click.UsageError("A batch takes neither --image nor --remote.")


def _describe_model(caller: Caller, variant: str, on_cluster: bool) -> str:
    """Names a variant's model and instructions, so that a later run can tell if they changed.

    A cluster's workers have settings of their own, so for them only the flags are known here.
    """
    chosen = caller.overrides
    if not on_cluster:
        profile = caller.profile if variant == DEFAULT_VARIANT else variant
        chosen = asdict(find_project(replace(caller, profile=profile)).config)
    details = [str(chosen[key]) for key in _MODEL_DETAILS if chosen.get(key)]
    if any(texts := _instructions(chosen)):
        details.append(f"instructions {hashlib.sha256(repr(texts).encode()).hexdigest()[:8]}")
    name = chosen.get("model") or "the default model"
    return f"{name} ({', '.join(details)})" if details else str(name)


def _instructions(chosen: Mapping[str, Any]) -> list[str | None]:
    file = chosen.get("model_instructions_file")
    return [file and read_text(Path(file)), *map(chosen.get, _INSTRUCTIONS)]


def _flags(caller: Caller, network: str | None) -> CallerInfo:
    granted = {"sandbox_workspace_write.network_access": True} if network == "all" else {}
    overrides = _UNATTENDED | granted | caller.overrides
    info = caller_info(caller, stays_to_the_end=True)
    return replace(info, cwd=".", overrides=overrides, environment=None)


def _paths_to_hide(tasks: Path, out: Path, cwd: Path) -> tuple[str, ...]:
    """The task file and the results, which could give the answers away.

    A pipe cannot be hidden, and neither can an `--out` such as `.` that holds the working folder.
    """
    paths = [resolved(out), *([resolved(tasks)] if tasks.is_file() else [])]
    return tuple(str(path) for path in paths if not resolved(cwd).is_relative_to(path))


def _template(given: str | None) -> Template | None:
    if given is None:
        return None
    text = given if "{" in given else read_text(Path(given))
    if text is None or not (template := Template(text.replace("\r\n", "\n"))).columns:
        raise TriodeError("--template takes a text with at least one {column}, or a file with one")
    return template
