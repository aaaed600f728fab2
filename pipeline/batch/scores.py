"""How well a set of runs did, and how sure one can be of that."""

import math
from collections.abc import Iterable, Set
from statistics import fmean, pvariance

from msgspec import Struct

from triode.pipeline.batch.runs import DEFAULT_VARIANT, ORACLE, Outcome

_Z = 1.959964  # For 95%.


class Score(Struct):
    """The score of the runs that have a check. Each task weighs the same, however often it ran."""

    verdicts: dict[str, list[bool]] = {}  # By task.
    tokens: int = 0
    cost: float | None = 0
    seconds: float = 0
    shared_repeats: int = 0  # The largest k for which every repeated variant has a pass@k.

    def add(self, outcome: Outcome) -> None:
        if outcome.passed is not None:
            self.verdicts.setdefault(outcome.id, []).append(outcome.passed)
            self._spend(outcome.tokens, outcome.cost if outcome.steps else 0.0, outcome.seconds)
            for retry in outcome.retries:
                if retry.was_scored:  # A second chance would otherwise make a pass look cheaper.
                    self._spend(retry.tokens, retry.cost, retry.seconds)

    def _spend(self, tokens: int, cost: float | None, seconds: float) -> None:
        self.tokens += tokens
        self.seconds += seconds
        self.cost = None if cost is None or self.cost is None else self.cost + cost

    @property
    def runs(self) -> int:
        return sum(map(len, self.verdicts.values()))

    @property
    def solved(self) -> int:
        return sum(map(sum, self.verdicts.values()))

    @property
    def rates(self) -> dict[str, float]:
        return {task: fmean(verdicts) for task, verdicts in self.verdicts.items()}

    @property
    def rate(self) -> float:
        return fmean(self.rates.values())

    @property
    def interval(self) -> tuple[float, float]:
        """The 95% Wilson interval. Repeats of a task count only as far as their results differ."""
        rate, tasks = self.rate, len(self.verdicts)
        variance = pvariance(self.rates.values())
        effective_size = tasks * rate * (1 - rate) / variance if variance else tasks
        return wilson(rate, min(effective_size, self.runs))

    @property
    def repeats(self) -> int:
        return min(map(len, self.verdicts.values()))

    def pass_at(self, k: int) -> float:
        """The chance that some of k runs passes, estimated without bias."""
        return fmean(
            1 - math.comb(v.count(False), k) / math.comb(len(v), k) for v in self.verdicts.values()
        )

    def describe(self) -> dict[str, str]:
        low, high = self.interval
        cells = {
            "passed": f"{self.solved} of {self.runs}",
            "pass rate": percent(self.rate),
            "95% interval": f"{percent(low)} to {percent(high)}",
        }
        for k in sorted({self.shared_repeats, self.repeats} - {0, 1}):
            cells[f"pass@{k}"] = percent(self.pass_at(k))
        if self.solved and self.tokens:
            cells["tokens per solved"] = f"{self.tokens / self.solved:,.0f}"
        if self.solved:
            cells["time per solved"] = f"{self.seconds / self.solved:,.1f} s"
        if self.solved and self.tokens and self.cost is not None:
            cells["cost per solved"] = f"${self.cost / self.solved:,.4f}"
        return cells


class Comparison(Struct, frozen=True):
    """Two variants compared on the tasks that both ran."""

    difference: float
    better: int
    worse: int
    same: int

    @property
    def points(self) -> str:
        return f"{self.difference * 100:+.1f} points"

    @property
    def chance(self) -> float:
        """The p-value of the two-sided sign test."""
        differing = self.better + self.worse
        tail, ways = 0, 1
        for count in range(min(self.better, self.worse) + 1):
            tail, ways = tail + ways, ways * (differing - count) // (count + 1)
        return min(1.0, 2 * tail / (1 << differing))


def percent(share: float) -> str:
    """A whole percentage, with as many decimals as it takes to tell it from none and from all."""
    share = round(share, 12)
    shown = (f"{share:.{places}%}" for places in range(11))
    return next(text for text in shown if share in (0, 1) or float(text[:-1]) not in (0, 100))


def wilson(rate: float, size: float) -> tuple[float, float]:
    shrinkage = _Z**2 / size
    margin = math.sqrt(shrinkage * rate * (1 - rate) + shrinkage**2 / 4)
    low, high = ((rate + shrinkage / 2 + side * margin) / (1 + shrinkage) for side in (-1, 1))
    return max(0.0, low), min(1.0, high)


def default_first(variant: str) -> tuple[bool, str]:
    return variant != DEFAULT_VARIANT, variant


def in_order(planned: Iterable[str], others: Iterable[str] = ()) -> list[str]:
    """Variants as the user gave them, since the first is the baseline. The oracle never is."""
    names = dict.fromkeys([*planned, *sorted(set(others))])
    return sorted(names, key=lambda name: (name != DEFAULT_VARIANT, name == ORACLE))


def compare(baseline: Score, other: Score, unlike: Set[str] = frozenset()) -> Comparison | None:
    """Leaves out the `unlike` ids, which do not stand for the same task in both."""
    before, after = baseline.rates, other.rates
    gains = [after[task] - before[task] for task in (before.keys() & after.keys()) - unlike]
    if not gains:
        return None
    better, worse = sum(gain > 0 for gain in gains), sum(gain < 0 for gain in gains)
    return Comparison(fmean(gains), better, worse, len(gains) - better - worse)
