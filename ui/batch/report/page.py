"""One HTML page about one or more batches. It fetches nothing, and its script only filters."""

from base64 import b64encode
from collections.abc import Iterable, Iterator, Sequence
from hashlib import sha256
from importlib.resources import files
from itertools import accumulate
from typing import NamedTuple

from markupsafe import Markup

from triode.pipeline.batch import summary as figures
from triode.pipeline.batch.scores import percent
from triode.pipeline.batch.summary import Summary
from triode.pipeline.errors import TriodeError
from triode.pipeline.protocol.threads import Thread
from triode.ui import humanize
from triode.ui.batch.report.runs import Entry
from triode.ui.html.items import Place, ending_html, file_html, item_html, output_html
from triode.ui.html.templates import environment, stylesheet

# These bound what one run adds to the page.
_ITEM_BYTES = 20_000
_THREAD_BYTES = 400_000
_DIFF_BYTES = 100_000
_MOST_FILES = 200
_MOST_TESTS = 200
_TEST_ORDER = ("failed", "skipped", "passed")


class Bar(NamedTuple):
    """One bar of a chart."""

    label: str
    length: float  # From 0 to 1.
    shown: str


def page(title: str, summary: Summary, entries: Sequence[Entry]) -> Iterator[str]:
    """Yields the page in pieces, so that only one run's files are in memory at a time."""
    order = {name: place for place, name in enumerate(summary.variants)}
    entries = sorted(
        entries,
        key=lambda e: (
            figures.natural_order(e.outcome.id),
            order[e.outcome.variant],
            e.outcome.key,
        ),
    )
    anchors = {entry.outcome.key: f"run{number}" for number, entry in enumerate(entries)}
    runs_of: dict[tuple[str, str], list[Entry]] = {}
    for entry in entries:
        runs_of.setdefault(entry.outcome.key[:2], []).append(entry)
    style, script = _assets()
    return (
        environment(__package__)
        .get_template("page.html")
        .generate(
            title=title,
            policy=content_security_policy(),
            style=Markup(style),
            script=Markup(script),
            summary=summary,
            entries=entries,
            anchors=anchors,
            by_key={entry.outcome.key: entry for entry in entries},
            runs_of=runs_of,
            charts=dict(_charts(summary)),
            figures=figures,
            percent=percent,
            filters_of=_Filters(summary).of,
            tests_of=_tests,
            most_tests=_MOST_TESTS,
            output_html=output_html,
            diff_html=_diff_html,
            transcript_html=_transcript_html,
        )
    )


def content_security_policy() -> str:
    """It allows the page's own style and script, and nothing else but embedded images."""
    style, script = (b64encode(sha256(text.encode()).digest()).decode() for text in _assets())
    return (
        f"default-src 'none'; style-src 'sha256-{style}'; script-src 'sha256-{script}'; "
        "img-src data:; base-uri 'none'; form-action 'none'"
    )


def _assets() -> tuple[str, str]:
    own = files(__package__)
    style = stylesheet() + own.joinpath("page.css").read_text("utf-8")
    return style, own.joinpath("page.js").read_text("utf-8")


class _Filters:
    """Gives each choice of a filter a short word. A run's element lists the words that it fits."""

    def __init__(self, summary: Summary) -> None:
        self._variants = _words("v", summary.variants)
        self._causes = _words("c", summary.failures)
        self._groups = {
            column: _words(f"g{number}-", values)
            for number, (column, values) in enumerate(summary.groups.items())
        }

    def of(self, entry: Entry) -> str:
        outcome = entry.outcome
        cells = figures.columns_of(outcome)
        words = [
            figures.result_of(outcome),
            outcome.flags and outcome.succeeded and "flagged",
            outcome.succeeded and {True: "changed", False: "idle", None: ""}[outcome.changed],
            outcome.retries and "retried",
            self._variants[outcome.variant],
            self._causes.get(figures.cause_of(outcome) or ""),
            *(own[cells[column]] for column, own in self._groups.items() if column in cells),
        ]
        return " ".join(str(word) for word in words if word)


def _words(prefix: str, choices: Iterable[str]) -> dict[str, str]:
    return {choice: f"{prefix}{number}" for number, choice in enumerate(choices)}


def _charts(summary: Summary) -> Iterator[tuple[str, list[Bar]]]:
    scores = {name: v.score for name, v in summary.variants.items() if v.score.verdicts}
    at_k = [
        Bar(f"{name}, k = {k}", score.pass_at(k), percent(score.pass_at(k)))
        for name, score in scores.items()
        for k in sorted({1, 2, 5, 10, score.shared_repeats or 1, score.repeats})
        if k <= score.repeats > 1
    ]
    if at_k:
        yield "pass@k", at_k
    for name, field in (("tokens", "tokens"), ("cost", "cost"), ("time", "seconds")):
        column = f"{name} per solved"
        bars = [
            Bar(label, getattr(score, field) / score.solved, shown)
            for label, score in scores.items()
            if (shown := score.describe().get(column))
        ]
        if len(bars) > 1 and (longest := max(bar.length for bar in bars)):
            yield (
                f"{column.capitalize()} task",
                [b._replace(length=b.length / longest) for b in bars],
            )


def _tests(entry: Entry) -> list[tuple[str, str]]:
    return sorted(entry.outcome.tests.items(), key=lambda test: _TEST_ORDER.index(test[1]))


def _diff_html(entry: Entry) -> Markup:
    """Past the limit, a file has only its heading."""
    changed = entry.files()
    parts, room = [], _DIFF_BYTES
    for file in changed[:_MOST_FILES]:
        parts.append(file_html(file, most_bytes=max(room, 0)))
        room -= len(file.hunks)
    return Markup().join(parts) + _left_out(len(changed) - len(parts), "more file")


def _transcript_html(entry: Entry) -> Markup:
    try:
        whole = entry.thread()
    except TriodeError as error:
        return output_html(str(error))
    if whole is None:
        return Markup()
    agents: dict[str, Markup] = {}
    for agent in reversed(whole.agents.values()):  # A parent is older than the agents it holds.
        agents[agent.id] = _thread_html(agent, agents, _THREAD_BYTES // 8)
    return _thread_html(whole.thread, agents, _THREAD_BYTES)


def _thread_html(thread: Thread, agents: dict[str, Markup], most_bytes: int) -> Markup:
    """A long thread keeps its start, where the task is, and its end, where it went wrong."""
    place = Place(thread.cwd, agents=agents, most_bytes=_ITEM_BYTES)
    parts = [
        html
        for turn in thread.turns
        for html in (*(item_html(item, place) for item in turn.items), ending_html(turn))
        if html.strip()
    ]

    def fitting(some: list[Markup]) -> int:
        return max(1, sum(size <= most_bytes // 2 for size in accumulate(map(len, some))))

    head, tail = fitting(parts), fitting(parts[::-1])
    if (between := len(parts) - head - tail) > 0:
        parts[head:-tail] = [_left_out(between, "item")]
    return Markup().join(parts)


def _left_out(number: int, noun: str) -> Markup:
    note = Markup('<p class="left-out">{} not shown. The run’s folder has everything.</p>')
    return note.format(humanize.count(number, noun)) if number else Markup()
