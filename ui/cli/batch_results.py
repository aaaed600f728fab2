"""Reads the output folders of batches for a report, and prints the summary that ends a batch."""

import os
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from triode.actors.batch.output import RESULTS, Results
from triode.pipeline.batch.runs import DEFAULT_VARIANT, DIFF, LOG, ORACLE, Outcome, Spent
from triode.pipeline.batch.scores import in_order
from triode.pipeline.batch.summary import Summary, columns_of, natural_order, unfinished_line
from triode.pipeline.errors import TriodeError
from triode.pipeline.redaction import Redactor
from triode.ui.batch.report.runs import Entry
from triode.ui.batch.report.summaries import as_lines
from triode.ui.cli.printing import echo
from triode.ui.text import printable


class Batches(NamedTuple):
    """All that the report's page is made from."""

    title: str
    summary: Summary
    entries: list[Entry]


def read_batches(
    folders: Sequence[Path], redactor: Redactor, group_by: Collection[str] | None = None
) -> Batches:
    """With several folders, each variant is labelled with what tells its folder from the rest."""
    distinct = list(dict.fromkeys(folder.resolve() for folder in folders))
    shared = os.path.commonpath([folder.parent for folder in distinct])
    names = [printable(str(folder.relative_to(shared))) for folder in distinct]
    entries: list[Entry] = []
    planned: dict[str, int] = {}
    retries_left: Counter[str] = Counter()
    spent = Spent()
    for name, results in zip(names, map(Results, distinct), strict=True):
        outcomes, plan = [_to_show(o, results, redactor) for o in results], results.plan()
        outcomes.sort(key=lambda o: (natural_order(o.id), o.id, o.repeat))
        labels = {
            variant: _label(name, variant) if len(distinct) > 1 else variant
            for variant in in_order(plan.runs, (o.variant for o in outcomes))
        }
        planned |= {label: plan.runs.get(variant, 0) for variant, label in labels.items()}
        retries_left.update(labels[o.variant] for o in outcomes if o.awaits_retry_in(plan))
        spent += results.spent()
        entries += (
            Entry(replace(o, variant=labels[o.variant]), partial(results.read, o.folder), redactor)
            for o in outcomes
        )
    summary = Summary((entry.outcome for entry in entries), planned, spent, group_by)
    for label, left in retries_left.items():
        summary.variants[label].retries_left = left
    if unknown := set(group_by or ()) - summary.groups.keys():
        known = sorted({column for entry in entries for column in columns_of(entry.outcome)})
        raise TriodeError(f"no run has the column {min(unknown)}; there are: {', '.join(known)}")
    return Batches(", ".join(names), summary, entries)


def print_summary(outcomes: Iterable[Outcome], results: Results) -> int:
    """Prints the totals and scores, and returns how many runs ended in an error."""
    statuses: Counter[str] = Counter()
    faulty: dict[str, str] = {}  # The folder of a run that is not scored, by its status.

    def counted() -> Iterator[Outcome]:
        for outcome in outcomes:
            statuses[outcome.status] += 1
            if outcome.is_unscored and outcome.variant != ORACLE:
                faulty.setdefault(outcome.status, outcome.folder)
            yield outcome

    print_unfinished(results)
    variants = dict.fromkeys(in_order(results.plan().runs), 0)
    summary = Summary(counted(), variants, results.spent(), group_by=())
    counts = ", ".join(f"{count:,} {status}" for status, count in sorted(statuses.items()))
    echo(f"{results.folder / RESULTS}: {counts or 'no results'}")
    for line in as_lines(summary):
        echo(line)
    if faulty:
        log = faulty.get("error")
        echo(
            "Fix the cause, and the same command finishes the runs that are not scored."
            + (f" For an example, see {results.folder / log / LOG}." if log else "")
        )
    return statuses["failed"] + statuses["error"]


def print_unfinished(results: Results) -> None:
    """This is about the whole folder, whichever of its runs a command has chosen."""
    for variant, counts in results.plan().unfinished(o.variant for o in results).items():
        echo(unfinished_line(variant, *counts))


def _label(folder: str, variant: str) -> str:
    return folder if variant == DEFAULT_VARIANT else f"{folder}: {variant}"


def _to_show(outcome: Outcome, results: Results, redactor: Redactor) -> Outcome:
    """An earlier release did not record `changed`. A task file's cells may hold a secret."""
    changed = outcome.changed
    if not outcome.version and outcome.status != "error":
        changed = bool(results.read(outcome.folder, DIFF))
    columns = outcome.columns and redactor.redact_json(outcome.columns)
    return replace(outcome, answer="", changed=changed, columns=columns)
