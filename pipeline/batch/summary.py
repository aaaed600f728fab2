"""What the results of batches add up to: totals, scores, causes of failure and groups.

It takes each result once and keeps little of it, so a large batch costs little memory.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from statistics import fmean
from typing import Literal, NamedTuple

import msgspec

from triode.pipeline.batch.runs import Outcome, Spent
from triode.pipeline.batch.scores import Comparison, Score, compare, percent

# `unscored`: a fault that is not the model's. `unchecked`: it completed, and has no check.
Result = Literal["passed", "failed", "unscored", "unchecked"]

# A column with more values, or longer ones, describes tasks and does not group them.
_MOST_GROUPS, _LONGEST_VALUE = 100, 200
_LONGEST_CAUSE = 120
_NAMED = 5
# What differs between two errors of one cause: paths, addresses, ids and large numbers.
_PARTICULARS = r"\S*/[^\s:;,]+|\b[0-9a-f-]{7,}\b|\b\d[\d,.]{3,}\b"
_KINDS = {
    "error": "Fault of the set-up",
    "failed": "The turn failed",
    "limit": "Stopped at a limit",
}


class Mention(NamedTuple):
    """A run in a list, and what there is to say about it."""

    id: str
    variant: str
    repeat: int
    detail: str


class Tally:
    """The sums of some runs."""

    def __init__(self) -> None:
        self.score = Score()
        self.results: Counter[Result] = Counter()
        self.changed = self.nothing_to_do = self.flagged = 0
        self.retries = self.second_chances = 0
        self.spent = self.spent_on_retries = Spent()
        self.unpriced = 0  # Runs whose cost is not known.
        self._partial_scores: defaultdict[str, list[float]] = defaultdict(list)  # By task.
        self._has_partial_score = False

    def add(self, outcome: Outcome) -> None:
        self.score.add(outcome)
        self.results[result_of(outcome)] += 1
        self.changed += bool(outcome.succeeded and outcome.changed)
        self.nothing_to_do += outcome.succeeded and outcome.changed is False
        self.flagged += bool(outcome.flags and outcome.passed)
        self.spent += Spent(outcome.tokens, outcome.cost or 0)
        self.unpriced += bool(outcome.steps) and outcome.cost is None
        for retry in outcome.retries:
            self.retries += 1
            self.spent_on_retries += Spent(retry.tokens, retry.cost or 0)
        self.second_chances += any(retry.was_scored for retry in outcome.retries)
        if outcome.passed is not None:
            score = outcome.passed if outcome.score is None else outcome.score
            self._partial_scores[outcome.id].append(score)
            self._has_partial_score |= outcome.score is not None

    @property
    def runs(self) -> int:
        return self.results.total()

    @property
    def mean_score(self) -> float | None:
        """Tasks weigh the same, as in the pass rate. A run with no partial score has 1 or 0."""
        return fmean(map(fmean, self._partial_scores.values())) if self._has_partial_score else None

    def describe(self) -> dict[str, str]:
        """The figures that apply, by name. Those that qualify the pass rate come right after it."""
        scored = list(self.score.describe().items()) if self.score.verdicts else []
        counts = {
            "not scored": self.results["unscored"],
            "flagged": self.flagged,
            "second chances": self.second_chances,
            "without a check": self.results["unchecked"],
        }
        cells = dict(scored[:3]) | {name: f"{n:,}" for name, n in counts.items() if n}
        if self.mean_score is not None:
            cells["mean score"] = percent(self.mean_score)
        if self.nothing_to_do:
            cells |= {"changed": f"{self.changed:,}", "nothing to do": f"{self.nothing_to_do:,}"}
        cells |= scored[3:]
        if self.retries:
            cells["retries"] = f"{self.retries:,} ({spending(self.spent_on_retries)})"
        if cost := dollars(self.spent.cost + self.spent_on_retries.cost, bool(self.unpriced)):
            cells["cost"] = cost
        return cells

    def brief(self) -> str:
        """The main figures in one line, for a table of groups."""
        score, results = self.score, self.results
        counts = {
            "completed": results["unchecked"],
            "failed": results["failed"] - (score.runs - score.solved),
            "not scored": results["unscored"],
            "with nothing to do": self.nothing_to_do,
        }
        rate = [f"{score.solved:,} of {score.runs:,} ({percent(score.rate)})"] if score.runs else []
        return ", ".join([*rate, *(f"{n:,} {name}" for name, n in counts.items() if n)])


class Variant(Tally):
    """The runs of one variant, and what they ran with."""

    def __init__(self, planned: int) -> None:
        super().__init__()
        self.planned = planned  # Zero if it is not known.
        self.retries_left = 0  # Of a --retry-failed that was stopped.
        self.models: Counter[str] = Counter()
        self.versions: Counter[str | None] = Counter()
        self.commits: Counter[str] = Counter()
        # The values of each setting and limit. A task can have limits of its own.
        self.settings: defaultdict[str, Counter[str]] = defaultdict(Counter)
        self.identities: dict[str, int] = {}  # A hash of each task's text and commit.
        self.mixed_tasks: set[str] = set()

    def add(self, outcome: Outcome) -> None:
        super().add(outcome)
        self.models.update(filter(None, [outcome.model]))
        self.versions[outcome.version] += 1
        self.commits.update(filter(None, [outcome.commit]))
        for key, value in (outcome.settings | outcome.limits | outcome.task_limits).items():
            self.settings[key][_as_text(value)] += 1
        if outcome.passed is not None:
            identity = hash((outcome.task_digest, outcome.commit or outcome.tree))
            if self.identities.setdefault(outcome.id, identity) != identity:
                self.mixed_tasks.add(outcome.id)

    @property
    def is_unfinished(self) -> bool:
        return self.runs < self.planned

    def unlike(self, other: "Variant") -> set[str]:
        """The ids that stand for another task, or another commit, in the other variant."""
        shared = self.identities.keys() & other.identities.keys()
        differing = {id for id in shared if self.identities[id] != other.identities[id]}
        return differing | (shared & (self.mixed_tasks | other.mixed_tasks))


class Summary:
    """The first variant is the baseline of the comparisons."""

    def __init__(
        self,
        outcomes: Iterable[Outcome],
        planned: Mapping[str, int],
        spent: Spent,
        group_by: Collection[str] | None = None,
    ) -> None:
        """`planned` has the runs of each variant in order, where known. `spent` is the true total.

        Runs are grouped by the columns in `group_by`, or else by each one that is suitable.
        """
        self.total = Tally()
        self.variants = {name: Variant(runs) for name, runs in planned.items()}
        self.failures: dict[str, list[Mention]] = {}  # By cause, the most frequent first.
        self.flagged: list[Mention] = []
        # By column, value and variant.
        self.groups: dict[str, dict[str, defaultdict[str, Tally]]] = {}
        self._group_by = group_by
        self._unsuitable: set[str] = set()
        for outcome in outcomes:
            self._add(outcome)
        scores = (variant.score for variant in self.variants.values())
        repeated = [score for score in scores if score.verdicts and score.repeats > 1]
        for score in repeated:
            score.shared_repeats = min(other.repeats for other in repeated)
        for runs in (*self.failures.values(), self.flagged):
            runs.sort(key=lambda run: (natural_order(run.id), run))
        self.failures = dict(sorted(self.failures.items(), key=lambda cause: -len(cause[1])))
        self.groups = {
            column: {value: groups[value] for value in sorted(groups, key=natural_order)}
            for column, groups in self.groups.items()
            if group_by or self._is_telling(column)
        }
        known = self.total.spent + self.total.spent_on_retries
        self.spent = Spent(
            max(spent.tokens, known.tokens),
            max(spent.cost, known.cost),
            spent.is_partial or bool(self.total.unpriced),
        )
        self.has_spent_more = spent.tokens > known.tokens  # On runs that have no result here.

    @property
    def cost(self) -> str:
        return dollars(self.spent.cost, self.spent.is_partial)

    def unfinished(self) -> list[str]:
        """What must be said before any figure."""
        return [
            unfinished_line(name, variant.runs, variant.planned)
            for name, variant in self.variants.items()
            if variant.is_unfinished
        ]

    def notes(self) -> Iterator[str]:
        """Other reasons to read the figures with care."""
        for name, variant in self.variants.items():
            score, unscored = variant.score, variant.results["unscored"]
            if unscored and score.solved:
                yield (
                    f"The pass rate of {name} leaves out {unscored:,} of its "
                    f"{score.runs + unscored:,} runs, which could not be scored. If those count as "
                    f"failures, {percent(score.solved / (score.runs + unscored))} passed."
                )
            if variant.retries_left:
                yield (
                    f"--retry-failed is unfinished: in {name}, it has yet to try "
                    f"{variant.retries_left:,} of the failed runs."
                )
            if score.solved and "danger-full-access" in variant.settings.get("sandbox_mode", ()):
                yield f"The runs of {name} had no sandbox, so the model could read any answers."
            if len(variant.models) > 1:
                models = ", ".join(f"{model} ({runs:,})" for model, runs in variant.models.items())
                yield f"The runs of {name} used several models, so its score mixes them: {models}."
            if len(variant.versions) > 1:
                versions = (f"{v or 'an earlier one'} ({n:,})" for v, n in variant.versions.items())
                yield f"The runs of {name} used several versions of triode: {', '.join(versions)}."
            if variant.mixed_tasks:
                yield (
                    f"In {name}, the repeats of these tasks differ in their text or commit: "
                    f"{some(variant.mixed_tasks)}."
                )
            elif None in variant.versions and len(variant.commits) > 1:
                yield (
                    f"The runs of {name} began at {len(variant.commits):,} commits. An earlier "
                    "release stored them, and did not record whether their tasks asked for that."
                )
        for baseline, name, unlike in self._pairs():
            if unlike:
                yield (
                    f"{baseline} and {name} are not compared on these tasks, which differ in their "
                    f"text, check or commit: {some(unlike)}."
                )

    def comparisons(self) -> dict[str, Comparison]:
        """How each later variant did against the first."""
        found = (
            (name, compare(self.variants[baseline].score, self.variants[name].score, unlike))
            for baseline, name, unlike in self._pairs()
        )
        return {name: comparison for name, comparison in found if comparison}

    def differing(self) -> dict[str, dict[str, list[bool]]]:
        """The verdicts, by variant, of each task that both passed and failed."""
        verdicts: defaultdict[str, dict[str, list[bool]]] = defaultdict(dict)
        for name, variant in self.variants.items():
            for task, own in variant.score.verdicts.items():
                verdicts[task][name] = own
        unlike = {task for _, _, tasks in self._pairs() for task in tasks}
        return {
            task: verdicts[task]
            for task in sorted(verdicts.keys() - unlike, key=natural_order)
            if len({verdict for own in verdicts[task].values() for verdict in own}) > 1
        }

    def _pairs(self) -> Iterator[tuple[str, str, set[str]]]:
        names = list(self.variants)
        for name in names[1:]:
            yield names[0], name, self.variants[names[0]].unlike(self.variants[name])

    def _add(self, outcome: Outcome) -> None:
        self.total.add(outcome)
        if outcome.variant not in self.variants:
            self.variants[outcome.variant] = Variant(planned=0)
        self.variants[outcome.variant].add(outcome)
        if cause := cause_of(outcome):
            self.failures.setdefault(cause, []).append(Mention(*outcome.key, detail_of(outcome)))
        elif outcome.flags:
            self.flagged.append(Mention(*outcome.key, "; ".join(outcome.flags)))
        for column, value in columns_of(outcome).items():
            if self._group_by is None:
                is_crowded = column != "repo" and len(self.groups.get(column, ())) > _MOST_GROUPS
                if column in self._unsuitable or is_crowded or len(value) > _LONGEST_VALUE:
                    self._unsuitable.add(column)
                    continue
            elif column not in self._group_by:
                continue
            groups = self.groups.setdefault(column, {})
            groups.setdefault(value, defaultdict(Tally))[outcome.variant].add(outcome)

    def _is_telling(self, column: str) -> bool:
        if column == "model":
            return any(len(variant.models) > 1 for variant in self.variants.values())
        return column not in self._unsuitable and len(self.groups[column]) > 1


def result_of(outcome: Outcome) -> Result:
    if outcome.passed is None and (outcome.succeeded or outcome.is_unscored):
        return "unchecked" if outcome.succeeded else "unscored"
    return "passed" if outcome.passed else "failed"


def cause_of(outcome: Outcome) -> str | None:
    """Why a run did not succeed, in words that runs with the same trouble share."""
    if outcome.succeeded:
        return None
    # A completed run has an error if `--oracle` found fault with its task.
    if kind := _KINDS.get(outcome.status, outcome.error and "Fault of the task"):
        line = (outcome.error or "").strip().partition("\n")[0][: 4 * _LONGEST_CAUSE]
        said = re.sub(_PARTICULARS, "…", line).partition(". ")[0].rstrip(".")
        return f"{kind}: {said[:_LONGEST_CAUSE]}" if said else kind
    if outcome.cause:
        return f"The check failed, since {outcome.cause[:_LONGEST_CAUSE]}"
    if outcome.changed is False:
        return "Nothing was changed, and the check failed"
    return "Tests failed" if "failed" in outcome.tests.values() else "The check failed"


def detail_of(outcome: Outcome) -> str:
    if outcome.error:
        return outcome.error[:1000]
    return some([name for name, status in outcome.tests.items() if status == "failed"])


def columns_of(outcome: Outcome) -> dict[str, str]:
    """All that runs can be grouped by."""
    known = {"repo": outcome.repo, "model": outcome.model}
    cells = outcome.columns | {name: value for name, value in known.items() if value}
    return {column: _as_text(cell) for column, cell in cells.items()}


def unfinished_line(variant: str, done: int, planned: int) -> str:
    return f"Unfinished: {variant} has {done:,} of {planned:,} runs."


def repository_name(location: str) -> str:
    """The last part of a path or a URL."""
    return re.split("[/:]", location.rstrip("/"))[-1].removesuffix(".git")


def dollars(cost: float, is_partial: bool = False) -> str:
    """Empty if there is no cost to speak of."""
    shown = f"${cost:,.2f}" if cost >= 1 else f"${cost:.4f}"
    return f"{'at least ' * is_partial}{shown}" if cost else ""


def spending(spent: Spent) -> str:
    return " and ".join(filter(None, [f"{spent.tokens:,} tokens", dollars(spent.cost)]))


def some(names: Collection[str]) -> str:
    more = len(names) - _NAMED
    named = ", ".join(sorted(names, key=natural_order)[:_NAMED])
    return named + f" and {more:,} more" * (more > 0)


def natural_order(name: str) -> str:
    """Sorts numbers within names by value, so that task 2 comes before task 10."""
    return re.sub(r"\d+", lambda number: number[0].zfill(20), name)


def _as_text(value: object) -> str:
    if value is None or isinstance(value, str):
        return (value or "").strip()
    return msgspec.json.encode(value).decode()
