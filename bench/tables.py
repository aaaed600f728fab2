"""The report as Markdown."""

from statistics import median

from bench.agents import PEERS
from bench.runner import Report, Result


def markdown(report: Report) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in report.versions.items())
    remarks = [" ".join(remark.split()) for remark in report.notes + report.failures]
    sections = [
        f"`{report.command}` with {versions}, on {report.machine}.",
        "Each cell is the median of the runs, with their range. A ratio is the peer over triode.",
        _comparison([result for result in report.results if not result.row.live_threads]),
        _growth(report),
        "\n".join(f"- {remark}" for remark in remarks),
    ]
    return "\n\n".join(filter(None, sections)) + "\n"


def curves(report: Report) -> dict[str, list[Result]]:
    """The growth rows, by what they measure."""
    found: dict[str, list[Result]] = {}
    for result in report.results:
        if result.row.live_threads:
            found.setdefault(f"{result.row.title} ({result.row.unit})", []).append(result)
    return found


def _comparison(results: list[Result]) -> str:
    rows = [
        [
            f"{result.row.title} ({result.row.unit})",
            _cell(result, "triode"),
            *(cell for peer in PEERS for cell in (_cell(result, peer), _ratio(result, peer))),
        ]
        for result in results
    ]
    return _table(["Workload", "triode", *(title for p in PEERS for title in (p, "Ratio"))], rows)


def _growth(report: Report) -> str:
    by_title = curves(report)
    counts = [f"{result.row.live_threads:,}" for result in next(iter(by_title.values()), [])]
    rows = [[title, *(_cell(r, "triode") for r in results)] for title, results in by_title.items()]
    return _table(["Live threads", *counts], rows)


def _table(header: list[str], rows: list[list[str]]) -> str:
    ruler = ["---", *["---:"] * (len(header) - 1)]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in [header, ruler, *rows]) if rows else ""


def _cell(result: Result, agent: str) -> str:
    if not (figures := result.figures.get(agent)):
        return ""
    low, middle, high = (_number(pick(figures)) for pick in (min, median, max))
    return middle if low == high else f"{middle} ({low} to {high})"


def _ratio(result: Result, peer: str) -> str:
    return f"{_number(ratio)}x" if (ratio := result.ratio(peer)) else ""


def _number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
