"""`triode usage`: tokens and cost, by day and thread."""

from pathlib import Path

import click
import msgspec

from triode.actors.server.client import Client
from triode.pipeline.protocol.requests import UsageRead, UsageReport
from triode.ui.cli.client import with_client
from triode.ui.cli.options import config_options
from triode.ui.cli.printing import echo, echo_table
from triode.ui.text import one_line
from triode.ui.threads import find_thread
from triode.ui.wording import UsageSum

_HEADER = ("day", "thread", "requests", "fresh", "cached", "output", "cost", "")


@click.command()
@click.argument("thread", required=False)
@click.option(
    "--days", type=click.IntRange(min=1), default=30, metavar="N", help="How far back (30)."
)
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
@config_options
def command(thread: str | None, days: int, as_json: bool) -> None:
    """Show tokens and cost by day and thread.

    It also lists the tool results that cost the most. THREAD is an id, a name or `last`.
    """

    async def ask(client: Client, cwd: Path) -> UsageReport:
        return await client.call(UsageRead(thread and await find_thread(client, thread, cwd), days))

    report = with_client(ask)
    if as_json:
        click.echo(msgspec.json.encode(report))
    elif not report.rows:
        echo(f"No requests in the last {days} days.")
    else:
        _print(report)


def _print(report: UsageReport) -> None:
    total = UsageSum(report.rows)
    rows = [
        (row.day, row.thread_id, *_figures(UsageSum([row])), one_line(row.title, 40))
        for row in report.rows
    ]
    echo_table(_HEADER, [*rows, ("total", "", *_figures(total), "")], numeric=range(2, 7))
    if total.caveat:
        echo(total.caveat)
    if report.costly_results:
        echo("\nThe tool results that cost the most, by size times the requests that carried them:")
        costly = [
            (f"{r.tokens:,}", f"{r.requests:,}", one_line(r.call, 80))
            for r in report.costly_results
        ]
        echo_table(("tokens", "requests", "call"), costly, numeric=range(2))


def _figures(used: UsageSum) -> tuple[str, ...]:
    tokens = (used.input - used.cached, used.cached, used.output)
    cost = "-" if used.cost is None else used.qualified(f"${used.cost:.4f}")
    return f"{used.requests:,}", *(used.qualified(f"{count:,}") for count in tokens), cost
