"""`triode report`: the results of batches as a web page, or as SWE-bench's predictions."""

import os
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import click
import trio
from msgspec.structs import replace

from triode.actors.batch.output import Results
from triode.actors.config.load import find_project
from triode.actors.config.secrets import redactor_for
from triode.pipeline.batch.runs import DEFAULT_VARIANT, DIFF
from triode.pipeline.batch.scores import default_first
from triode.pipeline.batch.tasks import folder_name
from triode.pipeline.json_text import encode_lines
from triode.pipeline.redaction import Redactor
from triode.ui.batch.report import Entry, page
from triode.ui.cli.caller import current_caller
from triode.ui.cli.printing import echo
from triode.ui.text import printable

_FILE = click.Path(dir_okay=False, path_type=Path)


@click.command()
@click.argument(
    "folders",
    nargs=-1,
    required=True,
    metavar="DIR...",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
)
@click.option("-o", "--out", type=_FILE, help="The page; by default report.html in the first DIR.")
@click.option("--predictions", type=_FILE, help="Also write the diffs in SWE-bench's format.")
def command(folders: tuple[Path, ...], out: Path | None, predictions: Path | None) -> None:
    """Write the results of batches as one HTML page.

    It holds the scores, transcripts and diffs. Each DIR is the --out of a batch.
    """
    redactor = trio.run(redactor_for, find_project(current_caller()))
    entries = list(_entries(list(dict.fromkeys(folder.resolve() for folder in folders)), redactor))
    out = out or folders[0] / "report.html"
    with out.open("wb") as file:
        file.writelines(piece.encode() for piece in page(entries))
    for written in (out, *(_write_predictions(entries, predictions) if predictions else ())):
        echo(str(written))


def _entries(folders: list[Path], redactor: Redactor) -> Iterator[Entry]:
    """With several folders, each variant is labelled with what tells its folder from the rest."""
    shared = os.path.commonpath([folder.parent for folder in folders])
    for folder in folders:
        results, name = Results(folder), printable(str(folder.relative_to(shared)))
        for outcome in sorted(results, key=lambda outcome: default_first(outcome.variant)):
            own = "" if outcome.variant == DEFAULT_VARIANT else f": {outcome.variant}"
            label = name + own if len(folders) > 1 else outcome.variant
            yield Entry(
                replace(outcome, variant=label, answer=""),
                partial(results.read, outcome.folder),
                redactor,
            )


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
