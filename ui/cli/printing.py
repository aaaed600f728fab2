"""Prints commands' output, with control characters made harmless to the terminal."""

from collections.abc import Iterable, Sequence

import click

from triode.pipeline.text import spelled_line
from triode.ui.text import printable


def echo(text: str, *, err: bool = False) -> None:
    click.echo(printable(text), err=err)


def echo_warnings(warnings: Iterable[str]) -> None:
    for warning in warnings:
        echo(f"warning: {warning}", err=True)


def echo_table(
    header: Sequence[str], rows: Sequence[Sequence[str]], numeric: range = range(0)
) -> None:
    """The last column is free text, and is not padded."""
    rows = [[spelled_line(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    for row in (header, *rows):
        cells = (
            cell.rjust(width) if position in numeric else cell.ljust(width)
            for position, (cell, width) in enumerate(zip(row, widths, strict=True))
        )
        echo("  ".join(cells).rstrip())
