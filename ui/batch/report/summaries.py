"""A summary as text for the terminal, as JSON, as Markdown and as JUnit XML."""

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any
from xml.etree.ElementTree import Element, SubElement, indent, tostring

import msgspec

from triode.pipeline.batch.summary import (
    Mention,
    Summary,
    Tally,
    cause_of,
    detail_of,
    result_of,
)
from triode.pipeline.output import clip
from triode.ui import humanize
from triode.ui.batch.report.runs import Entry
from triode.ui.markdown import code_span
from triode.ui.text import one_line, printable, printable_output

_FORMAT = 1
_MOST_CAUSES = 5
# GitHub takes a megabyte in a job's summary, and 65,536 characters in a comment.
_MOST_ROWS = 30
_OUTPUT_BYTES = 10_000


def as_lines(summary: Summary) -> Iterator[str]:
    for name, variant in summary.variants.items():
        if cells := variant.describe():
            yield f"{name}: {', '.join(f'{key} {value}' for key, value in cells.items())}"
    if summary.has_spent_more:  # This is the figure that the --total-* limits go by.
        yield f"With runs that are not counted above, the folder has used {_spending(summary)}."
    for cause, runs in list(summary.failures.items())[:_MOST_CAUSES]:
        yield f"{len(runs):,} × {cause}"
    if rest := sum(map(len, list(summary.failures.values())[_MOST_CAUSES:])):
        yield f"{rest:,} × Other causes, which `triode report` lists"
    yield from summary.notes()


def _spending(summary: Summary) -> str:
    return f"{summary.spent.tokens:,} tokens" + (f" and {summary.cost}" if summary.cost else "")


def as_json(summary: Summary, entries: Iterable[Entry]) -> bytes:
    by_key = {entry.outcome.key: entry for entry in entries}

    def failure(run: Mention) -> dict[str, Any]:
        return run._asdict() | {"detail": run.detail or by_key[run[:3]].last_line()}

    baseline = next(iter(summary.variants), None)
    whole = {
        "format": _FORMAT,
        "finished": not summary.unfinished(),
        "notes": [*summary.unfinished(), *summary.notes()],
        "runs": summary.total.runs,
        "tokens": summary.spent.tokens,
        "cost": summary.spent.cost,
        "cost_is_partial": summary.spent.is_partial,
        "unpriced": summary.total.unpriced,
        "variants": [
            {
                "name": name,
                "planned": variant.planned or None,
                "models": list(variant.models),
                "versions": list(variant.versions),
                "commits": list(variant.commits),
                "settings": {key: list(values) for key, values in variant.settings.items()},
                **_figures(variant),
            }
            for name, variant in summary.variants.items()
        ],
        "comparisons": [
            {"baseline": baseline, "variant": name, **msgspec.structs.asdict(c), "p": c.chance}
            for name, c in summary.comparisons().items()
        ],
        "failures": [
            {"cause": cause, "runs": list(map(failure, runs))}
            for cause, runs in summary.failures.items()
        ],
        "flagged": [run._asdict() for run in summary.flagged],
        "differing": [{"id": task, "passed": each} for task, each in summary.differing().items()],
        "groups": [
            {"column": column, "value": value, "variant": name, **_figures(tally)}
            for column, groups in summary.groups.items()
            for value, tallies in groups.items()
            for name, tally in tallies.items()
        ],
    }
    return msgspec.json.format(msgspec.json.encode(whole)) + b"\n"


def _figures(tally: Tally) -> dict[str, Any]:
    score = tally.score if tally.score.verdicts else None
    return {
        "runs": tally.runs,
        **{name: tally.results[name] for name in ("passed", "failed", "unscored", "unchecked")},
        "pass_rate": score and score.rate,
        "interval": score and score.interval,
        "pass_at": {k: score.pass_at(k) for k in range(1, score.repeats + 1)} if score else {},
        "mean_score": tally.mean_score,
        "flagged": tally.flagged,
        "changed": tally.changed,
        "nothing_to_do": tally.nothing_to_do,
        "tokens": tally.spent.tokens,
        "cost": tally.spent.cost,
        "unpriced": tally.unpriced,
        "retries": tally.retries,
        "second_chances": tally.second_chances,
        "retry_tokens": tally.spent_on_retries.tokens,
        "retry_cost": tally.spent_on_retries.cost,
    }


def as_markdown(summary: Summary) -> bytes:
    """Text from tasks and runs is in code spans, where it is no markup, link or mention."""
    return ("\n\n".join(_markdown_blocks(summary)) + "\n").encode()


def _markdown_blocks(summary: Summary) -> Iterator[str]:
    yield "# Batch report"
    for name, variant in summary.variants.items():
        if variant.is_unfinished:
            yield f"**Unfinished:** {_code(name)} has {variant.runs:,} of {variant.planned:,} runs."
    yield from (f"**Note:** {_code(note, 1000)}" for note in summary.notes())
    runs = humanize.count(summary.total.runs, "run")
    others = ", with those that were interrupted or set aside," * summary.has_spent_more
    yield f"{runs}{others} used {_spending(summary)}."
    variants, names = summary.variants.values(), list(map(_code, summary.variants))
    described = [{"model": _code(", ".join(v.models)), **v.describe()} for v in variants]
    keys = dict.fromkeys(key for cells in described for key in cells)
    if variants:
        yield _table(["", *names], [[key, *(c.get(key, "") for c in described)] for key in keys])
    if comparisons := summary.comparisons():
        yield f"## Compared with {names[0]}"
        yield _table(
            ["variant", "pass rate", "tasks better", "worse", "same", "p"],
            [
                [_code(name), c.points, *map(str, (c.better, c.worse, c.same)), f"{c.chance:.2g}"]
                for name, c in comparisons.items()
            ],
        )
    if summary.failures:
        rows = [
            [f"{len(runs):,}", _code(cause), _ids(runs)] for cause, runs in summary.failures.items()
        ]
        yield from ("## Failures by cause", _table(["runs", "cause", "tasks"], rows))
    if summary.flagged:
        rows = [[_code(run.id), _code(run.variant), _code(run.detail)] for run in summary.flagged]
        yield from ("## Flagged runs", _table(["task", "variant", "why"], rows))
    if differing := summary.differing():
        rows = [
            [_code(task), *("".join("✗✓"[v] for v in own.get(n, ())) for n in summary.variants)]
            for task, own in differing.items()
        ]
        yield from ("## Tasks that differ", _table(["task", *names], rows))
    for column, groups in summary.groups.items():
        rows = [
            [_code(value), *(own[n].brief() if n in own else "" for n in summary.variants)]
            for value, own in groups.items()
        ]
        yield from (f"## By {_code(column)}", _table(["", *names], rows))


def _table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    lines = (header, ["---"] * len(header), *rows[:_MOST_ROWS])
    more = len(rows) - _MOST_ROWS
    return "\n".join(f"| {' | '.join(line)} |" for line in lines) + f"\n\nAnd {more:,} more." * (
        more > 0
    )


def _ids(runs: Iterable[Mention]) -> str:
    ids = list(dict.fromkeys(run.id for run in runs))
    return ", ".join(map(_code, ids[:10])) + ", …" * (len(ids) > 10)


def _code(text: str, width: int = 200) -> str:
    return code_span(line, in_table=True) if (line := one_line(text, width)) else ""


def as_junit(summary: Summary, entries: Iterable[Entry]) -> bytes:
    """A suite for each variant. One that is unfinished has an error, so it cannot look green."""
    root = Element("testsuites", name="triode")
    suites = {name: _child(root, "testsuite", name=name) for name in summary.variants}
    for name, variant in summary.variants.items():
        properties = _child(suites[name], "properties")
        for key, value in ({"model": ", ".join(variant.models)} | variant.describe()).items():
            _child(properties, "property", name=key, value=value)
        if variant.is_unfinished:
            case = _child(suites[name], "testcase", classname=name, name="(unfinished)", time="0")
            _child(case, "error", message=f"{variant.runs} of {variant.planned} runs have a result")
    for entry in entries:
        _add_case(suites[entry.outcome.variant], entry)
    for element in (root, *suites.values()):
        counted = {"tests": "testcase", "failures": "failure", "errors": "error"}
        element.attrib |= {key: str(len([*element.iter(tag)])) for key, tag in counted.items()}
        element.set("time", f"{sum(float(c.attrib['time']) for c in element.iter('testcase')):.3f}")
    indent(root)
    document: bytes = tostring(root, encoding="utf-8", xml_declaration=True)
    return document + b"\n"


def _add_case(suite: Element, entry: Entry) -> None:
    o = entry.outcome
    name = o.id if o.repeat == 1 else f"{o.id} #{o.repeat}"
    case = _child(suite, "testcase", classname=o.variant, name=name, time=f"{o.seconds:.3f}")
    if cause := cause_of(o):
        output = [clip(printable_output(p.output), _OUTPUT_BYTES) for p in entry.phases()[:1]]
        text = "\n".join(filter(None, [detail_of(o), *output]))
        _child(case, "error" if result_of(o) == "unscored" else "failure", text, message=cause)
    if remarks := "\n".join(o.flags + o.warnings):
        _child(case, "system-err", remarks)


def _child(parent: Element, tag: str, text: str = "", **attributes: str) -> Element:
    def valid(text: str) -> str:
        return re.sub("[\ufffe\uffff]", "\ufffd", printable(text))

    element = SubElement(parent, tag, {key: valid(value) for key, value in attributes.items()})
    element.text = valid(text)
    return element
