"""The page of usage: tokens and cost by day and by thread."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from datetime import date, timedelta
from typing import NamedTuple

from markupsafe import Markup

from triode.pipeline.errors import TriodeError
from triode.pipeline.protocol.requests import UsageRead, UsageRow
from triode.ui.app.tab import Page, macros
from triode.ui.wording import UsageSum

PERIODS = ("7", "30", "90")  # In days.
_MOST_THREADS = 20


class Bar(NamedTuple):
    day: date
    used: UsageSum
    parts: dict[str, float]  # From the bottom up.


class UsagePage(Page):
    title = "Usage"

    async def load(self) -> None:
        if (period := self.address.query.get("days", "30")) not in PERIODS:
            raise TriodeError(f"The period is one of {', '.join(PERIODS)} days.")
        report = await self.app.client.call(UsageRead(days=int(period)))
        today = date.today()
        days = [today - timedelta(back) for back in reversed(range(int(period)))]
        # The server counts back in hours, so it adds a part of the day before the first.
        rows = [row for row in report.rows if row.day >= str(days[0])]
        by_day = _grouped(rows, lambda row: row.day)
        sums = {day: UsageSum(by_day[str(day)]) for day in days}
        threads = [
            (own[-1], UsageSum(own)) for own in _grouped(rows, lambda r: r.thread_id).values()
        ]
        threads.sort(key=lambda each: (each[1].cost or 0, each[1].input), reverse=True)
        self._html = macros("usage").usage(
            PERIODS,
            period,
            total=UsageSum(rows),
            tokens=[Bar(day, used, _tokens(used)) for day, used in sums.items()],
            costs=[Bar(day, used, {"cost": used.cost or 0}) for day, used in sums.items()],
            threads=threads[:_MOST_THREADS],
            results=report.costly_results,
        )

    def render(self) -> Markup:
        return Markup(self._html)


def _grouped(
    rows: Iterable[UsageRow], key: Callable[[UsageRow], str]
) -> defaultdict[str, list[UsageRow]]:
    groups = defaultdict(list)
    for row in rows:
        groups[key(row)].append(row)
    return groups


def _tokens(used: UsageSum) -> dict[str, float]:
    return {"output": used.output, "fresh": used.input - used.cached, "cached": used.cached}
