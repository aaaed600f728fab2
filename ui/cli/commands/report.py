"""`triode report`: the results of batches as a web page, a summary, or SWE-bench's predictions."""

import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

import click
import trio

from triode.actors.batch.output import REPORT, Results, remember_results
from triode.actors.config.load import find_project
from triode.actors.config.secrets import redactor_for
from triode.pipeline.batch.runs import DIFF
from triode.pipeline.batch.tasks import column_name, folder_name
from triode.pipeline.json_text import encode_lines
from triode.ui.batch.report import summaries
from triode.ui.batch.report.page import page
from triode.ui.batch.report.runs import Entry
from triode.ui.cli.batch_results import read_batches
from triode.ui.cli.caller import current_caller
from triode.ui.cli.printing import echo

_FILE = click.Path(dir_okay=False, path_type=Path)
_FILE_OR_STDOUT = click.Path(dir_okay=False, allow_dash=True, path_type=Path)
_STDOUT = Path("-")


@click.command()
@click.argument(
    "folders",
    nargs=-1,
    required=True,
    metavar="DIR...",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
)
@click.option("-o", "--out", type=_FILE, help="The page; by default report.html in the first DIR.")
@click.option("--json", type=_FILE_OR_STDOUT, help="Also write the summary as JSON.")
@click.option("--markdown", type=_FILE_OR_STDOUT, help="Also write the summary as Markdown.")
@click.option("--junit", type=_FILE_OR_STDOUT, help="Also write the runs as JUnit XML.")
@click.option("--predictions", type=_FILE, help="Also write the diffs in SWE-bench's format.")
@click.option(
    "--group-by",
    multiple=True,
    metavar="COLUMN",
    help="Group by this column; by default, by each one with few values.",
)
def command(
    folders: tuple[Path, ...],
    out: Path | None,
    predictions: Path | None,
    group_by: tuple[str, ...],
    **formats: Path | None,
) -> None:
    """Write the results of batches as one HTML page.

    It holds the scores, the causes of failure, and each run's check, diff and transcript. Each DIR
    is the --out of a batch. A summary whose FILE is - goes to standard output.
    """
    out = out or folders[0] / REPORT
    targets = [path for path in (out, predictions, *formats.values()) if path]
    if len({path.resolve() for path in targets}) < len(targets):
        raise click.UsageError("Give each output a file of its own.")
    for target in targets:
        if target.is_file() and any(Results(folder).relies_on(target) for folder in folders):
            raise click.UsageError(f"An output would overwrite {target}, a file of the batch.")
    caller = current_caller()
    redactor = trio.run(redactor_for, find_project(caller))
    title, summary, entries = read_batches(folders, redactor, [*map(column_name, group_by)] or None)
    makers: dict[str, Callable[[], bytes]] = {
        "json": lambda: summaries.as_json(summary, entries),
        "markdown": lambda: summaries.as_markdown(summary),
        "junit": lambda: summaries.as_junit(summary, entries),
    }
    with out.open("wb") as file:
        file.writelines(piece.encode() for piece in page(title, summary, entries))
    written = [out, *(_write_predictions(entries, predictions) if predictions else ())]
    for name, path in formats.items():
        if path == _STDOUT:
            sys.stdout.buffer.write(makers[name]())
        elif path:
            path.write_bytes(makers[name]())
            written.append(path)
    inside = {folder.resolve() for folder in folders}  # Those are hidden from models already.
    if apart := [path for path in written if inside.isdisjoint(path.resolve().parents)]:
        with suppress(OSError):  # A home that cannot be written runs no batch.
            remember_results(apart, caller.home)
    for line in summary.unfinished():
        echo(line, err=True)
    for path in written:
        echo(str(path), err=_STDOUT in targets)


def _write_predictions(entries: list[Entry], path: Path) -> Iterator[Path]:
    """SWE-bench takes one prediction for each task, so each variant and repeat gets a file."""
    groups = defaultdict(list)
    for entry in entries:
        groups[f"{folder_name(entry.outcome.variant)}-{entry.outcome.repeat}"].append(entry)
    for name, group in groups.items():
        target = path if len(groups) == 1 else path.with_stem(f"{path.stem}.{name}")
        with target.open("wb") as file:
            file.writelines(encode_lines([_prediction(entry)]) for entry in group)
        yield target


def _prediction(entry: Entry) -> dict[str, str]:
    return {
        "instance_id": entry.outcome.id,
        "model_name_or_path": entry.outcome.model or "triode",
        "model_patch": entry.read(DIFF).decode(errors="replace"),
    }
