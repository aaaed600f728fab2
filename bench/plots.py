"""The report as pictures."""

import math
from pathlib import Path
from statistics import median

from matplotlib.figure import Figure

from bench.agents import PEERS
from bench.runner import Report, Result
from bench.tables import curves

COLOURS = ("#2a7f62", "#5b6fb5")


def draw(report: Report, folder: Path) -> None:
    if compared := [result for result in report.results if any(map(result.ratio, PEERS))]:
        _ratios(compared).savefig(folder / "ratios.svg")
    if by_title := curves(report):
        _growth(by_title).savefig(folder / "growth.svg")


def _ratios(results: list[Result]) -> Figure:
    figure = Figure(figsize=(9, 1.2 + 0.35 * len(results)), layout="constrained")
    axes = figure.subplots()
    titles = [result.row.title.replace("`", "") for result in results]
    for peer, colour, height in zip(PEERS, COLOURS, (-0.4, 0.4), strict=True):
        # Bars start at parity, so a loss points left.
        lengths = [(result.ratio(peer) or 1) - 1 for result in results]
        axes.barh(titles, lengths, height, left=1, align="edge", color=colour, label=peer)
    axes.axvline(1, color="grey", linewidth=1)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.set_xlabel("The peer's cost over triode's (further right is better for triode)")
    axes.invert_yaxis()
    figure.legend(loc="outside upper right", ncols=2, frameon=False)
    return figure


def _growth(by_title: dict[str, list[Result]]) -> Figure:
    rows = math.ceil(len(by_title) / 3)
    figure = Figure(figsize=(9, 2.6 * rows), layout="constrained")
    for axes, (title, results) in zip(
        figure.subplots(rows, 3).flat, by_title.items(), strict=False
    ):
        measured = [result for result in results if "triode" in result.figures]
        counts = [result.row.live_threads for result in measured]
        axes.plot(counts, [median(r.figures["triode"]) for r in measured], "o-", color=COLOURS[0])
        axes.set(title=title, xlabel="Live threads", xscale="log")
        axes.set_ylim(bottom=0)
        axes.xaxis.set_major_formatter("{x:,.0f}")
    return figure
