"""One HTML page about one or more batches. It has no script, and fetches nothing.

The markup is built as a tree, so that text from a model can never become a tag.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from importlib.resources import files
from textwrap import indent
from typing import NamedTuple
from xml.etree.ElementTree import Element, tostring

from msgspec.structs import replace

from triode.pipeline.batch.runs import DIFF, LOG, TRANSCRIPT, Outcome
from triode.pipeline.batch.scores import Score, compare, scores_by_variant
from triode.pipeline.errors import TriodeError
from triode.pipeline.output import clip
from triode.pipeline.redaction import Redactor
from triode.pipeline.text import spelled_out
from triode.pipeline.transcript.reader import Transcript
from triode.pipeline.transcript.views import stored_thread
from triode.ui.export import conversation
from triode.ui.text import Prose, one_line, printable, printable_output, printable_prose
from triode.ui.wording import hunk_lines

# The sizes of a bar chart and its bars, in SVG units.
_WIDTH, _LENGTH, _ROW, _THICKNESS = 400, 320, 40, 14
_PART_BYTES = 100_000
_CONTENT_SECURITY_POLICY = "default-src 'none'; style-src 'unsafe-inline'"


class Entry(NamedTuple):
    """A run on the page, and a function that reads its files by name."""

    outcome: Outcome  # Its variant is the label that it has on the page.
    read: Callable[[str], bytes]
    redactor: Redactor  # A stored diff has the true bytes, but a page is made to be passed on.


class Bar(NamedTuple):
    """One bar of a chart."""

    label: str
    colour: int
    value: float
    shown: str
    interval: tuple[float, float] | None = None


def page(entries: Sequence[Entry]) -> Iterator[str]:
    """Yields the page in pieces, so that only one run's files are in memory at a time.

    The first entry's variant is the baseline of the comparisons.
    """
    labels = list(dict.fromkeys(entry.outcome.variant for entry in entries))
    head = tag(
        "head",
        tag("meta", charset="utf-8"),
        tag("meta", http_equiv="Content-Security-Policy", content=_CONTENT_SECURITY_POLICY),
        Element("meta", name="viewport", content="width=device-width"),
        tag("title", "Batch report"),
        tag("style", files(__package__).joinpath("report.css").read_text("utf-8")),
    )
    entries = sorted(entries, key=_sort_key)
    outcomes = [entry.outcome for entry in entries]
    yield f'<!doctype html><html lang="en">{markup(head)}<body>'
    yield from map(markup, _overview(outcomes, labels))
    for number, entry in enumerate(entries):
        yield markup(_run_details(number, entry)) + "\n"
    yield "</body></html>\n"


def _sort_key(entry: Entry) -> tuple[object, ...]:
    """Sorts numbers within ids by value, so that task 2 comes before task 10."""
    padded = re.sub(r"\d+", lambda number: number[0].zfill(20), entry.outcome.id)
    return padded, *entry.outcome.key


def _overview(outcomes: list[Outcome], labels: list[str]) -> Iterator[Element]:
    yield tag("h1", "Batch report")
    yield tag("p", _totals(outcomes))
    scored = scores_by_variant(outcomes)
    if scores := {label: scored[label] for label in labels if label in scored}:
        yield _scores(scores)
        yield tag("div", *_charts(scores), class_="charts")
        yield from _comparisons(scores)
    yield tag("h2", "Tasks")
    yield _grid(outcomes, labels)
    yield tag("h2", "Runs")


def _totals(outcomes: list[Outcome]) -> str:
    tasks, tokens = len({o.id for o in outcomes}), sum(o.tokens for o in outcomes)
    models = ", ".join(sorted({o.model for o in outcomes if o.model})) or "none"
    broken = sum(o.status in ("failed", "error") for o in outcomes)
    return (
        f"{len(outcomes):,} runs of {tasks:,} tasks used {tokens:,} tokens; "
        f"{broken:,} ended in an error. Models: {models}."
    )


def _scores(scores: dict[str, Score]) -> Element:
    described = {label: score.describe() for label, score in scores.items()}
    columns = list(dict.fromkeys(name for cells in described.values() for name in cells))
    rows = ([label, *(cells.get(c, "–") for c in columns)] for label, cells in described.items())
    return table(["variant", *columns], rows)


def _charts(scores: dict[str, Score]) -> Iterator[Element | None]:
    series = [(label, colour, score) for colour, (label, score) in enumerate(scores.items())]
    rates = [Bar(label, c, s.rate, f"{s.rate:.0%}", s.interval) for label, c, s in series]
    yield chart("Pass rate, with its 95% interval", rates, maximum=1)
    at_k = [
        Bar(f"{label}, k = {k}", colour, score.pass_at(k), f"{score.pass_at(k):.0%}")
        for label, colour, score in series
        for k in sorted({1, 2, 5, 10, score.repeats})
        if k <= score.repeats > 1
    ]
    yield chart("pass@k", at_k, maximum=1)
    for name, field in (("tokens", "tokens"), ("cost", "cost"), ("time", "seconds")):
        column = f"{name} per solved"
        bars = [
            Bar(label, colour, getattr(score, field) / score.solved, shown)
            for label, colour, score in series
            if (shown := score.describe().get(column))
        ]
        yield chart(f"{column.capitalize()} task", bars)


def _comparisons(scores: dict[str, Score]) -> Iterator[Element]:
    (first, baseline), *others = scores.items()
    rows = [
        [
            label,
            f"{c.difference * 100:+.1f} points",
            *map(str, (c.better, c.worse, c.same)),
            f"{c.chance:.2g}",
        ]
        for label, score in others
        if (c := compare(baseline, score))
    ]
    if rows:
        yield tag("h2", f"Compared with {first}")
        yield table(["variant", "pass rate", "tasks better", "worse", "same", "p"], rows)
        yield tag("p", "On the tasks that both ran. A p above 0.05 (sign test) may well be chance.")


def _grid(outcomes: list[Outcome], labels: list[str]) -> Element:
    marks: defaultdict[str, defaultdict[str, list[Element]]] = defaultdict(
        lambda: defaultdict(list)
    )
    for number, outcome in enumerate(outcomes):
        link = tag("a", _mark(outcome), href=f"#run{number}", title=outcome.verdict)
        marks[outcome.id][outcome.variant].append(link)
    rows = (
        [tag("b", task), *(tag("span", *own[n]) for n in labels)] for task, own in marks.items()
    )
    return table(["task", *labels], rows)


def _mark(outcome: Outcome) -> Element:
    sign = ("●" if outcome.passed is None else "✔") if outcome.succeeded else "✘"
    return tag("span", sign, class_="good" if outcome.succeeded else "bad")


def _run_details(number: int, entry: Entry) -> Element:
    o = entry.outcome
    figures = f"{o.verdict} · {o.steps} step(s) · {o.tokens:,} tokens · {o.seconds:.1f} s"
    summary = tag("summary", _mark(o), f" {o.id} · {o.variant} #{o.repeat}", tag("small", figures))
    parts: dict[str, Sequence[Element | str]] = {
        "Problems": ["\n".join(filter(None, [o.error, *o.warnings]))],
        "Transcript": [Prose(clip(_transcript(entry.read(TRANSCRIPT)), _PART_BYTES))],
        "Diff": list(_diff_lines(_text(entry, DIFF))),
        "Setup and check": [printable_output(_text(entry, LOG))],
    }
    shown = (
        tag("section", tag("h4", title), tag("pre", *content))
        for title, content in parts.items()
        if content not in ([], [""])
    )
    # A link to something inside a closed `details` opens it.
    return tag("details", summary, tag("div", *shown, id=f"run{number}"))


def _transcript(data: bytes) -> str:
    if not data:
        return ""
    transcript = Transcript(data, lambda line: line, "the transcript")
    try:
        thread = replace(stored_thread(transcript), turns=transcript.turns())
    except TriodeError as error:
        return str(error)
    # The page shows this as plain text, where the indent tells a message from a heading.
    return conversation(thread, lambda text: indent(printable_prose(text), "    "))


def _text(entry: Entry, name: str) -> str:
    return entry.redactor.shorten(entry.read(name).decode(errors="replace"), _PART_BYTES)


def _diff_lines(diff: str) -> Iterator[Element]:
    for of_file in filter(None, re.split("(?m)^(?=diff --git )", diff)):
        header = of_file.partition("\n@@ ")[0].removesuffix("\n").split("\n")
        for line in header + hunk_lines(of_file):
            yield tag({"+": "ins", "-": "del"}.get(line[:1], "span"), f"{spelled_out(line)}\n")


def chart(title: str, bars: Sequence[Bar], maximum: float = 0) -> Element | None:
    """A bar chart as inline SVG."""
    if not bars:
        return None
    scale = _LENGTH / (maximum or max(bar.value for bar in bars) or 1)
    rows = (
        tag("g", *_bar_elements(bar, scale), transform=f"translate(1 {row * _ROW})")
        for row, bar in enumerate(bars)
    )
    box = f"0 0 {_WIDTH} {len(bars) * _ROW}"
    return tag("figure", tag("figcaption", title), tag("svg", *rows, viewBox=box, role="img"))


def _bar_elements(bar: Bar, scale: float) -> list[Element]:
    top, middle = 18, 18 + _THICKNESS // 2
    length = round(bar.value * scale, 1)
    parts = [
        tag("text", one_line(bar.label, 55), y=13),
        tag("rect", y=top, width=_LENGTH, height=_THICKNESS, class_="track"),
        tag("rect", y=top, width=length, height=_THICKNESS, class_=f"c{bar.colour % 6}"),
        tag("text", bar.shown, x=_LENGTH + 8, y=middle + 4),
    ]
    if bar.interval:
        low, high = (round(end * scale, 1) for end in bar.interval)
        parts.append(tag("path", d=f"M{low} {middle - 4}v8m0 -4H{high}m0 -4v8"))
    return parts


def tag(name: str, *children: Element | str | None, **attributes: object) -> Element:
    """Makes an element. In attribute names `_` becomes `-`, and a trailing one is dropped."""
    named = {key.rstrip("_").replace("_", "-"): printable(str(v)) for key, v in attributes.items()}
    element = Element(name, named)
    for child in children:
        if isinstance(child, Element):
            element.append(child)
        elif child and len(element):
            element[-1].tail = (element[-1].tail or "") + printable(child)
        elif child:
            element.text = (element.text or "") + printable(child)
    return element


def table(header: Iterable[str], rows: Iterable[Iterable[Element | str]]) -> Element:
    head = tag("thead", tag("tr", *(tag("th", cell, scope="col") for cell in header)))
    body = tag("tbody", *(tag("tr", *(tag("td", cell) for cell in row)) for row in rows))
    return tag("div", tag("table", head, body), class_="scrolls")


def markup(element: Element) -> str:
    return tostring(element, encoding="unicode", method="html")
