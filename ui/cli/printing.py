"""Prints commands' output, with control characters made harmless to the terminal."""

from collections.abc import Iterable, Sequence

import click

from triode.ui.text import printable
from triode.ui.wording import table_lines


def echo(text: str, *, err: bool = False) -> None:
    click.echo(printable(text), err=err)


def echo_warnings(warnings: Iterable[str]) -> None:
    for warning in warnings:
        echo(f"warning: {warning}", err=True)


def echo_table(
    header: Sequence[str], rows: Sequence[Sequence[str]], numeric: range = range(0)
) -> None:
    echo("\n".join(table_lines(header, rows, numeric)))
