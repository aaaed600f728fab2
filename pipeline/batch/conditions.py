"""What a run's score depends on besides its task, and what a batch set out to do."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

from msgspec import Struct


class Conditions(Struct, frozen=True):
    """The model, settings and limits of a variant. Runs that differ in them never share a score."""

    model: str
    settings: dict[str, Any] = {}  # By dotted key. Long or private values are digests.
    limits: dict[str, float] = {}


class Plan(Struct, frozen=True):
    """The runs that an output folder holds once its batch is finished."""

    runs: dict[str, int] = {}  # How many, by variant.

    def unfinished(self, variants: Iterable[str]) -> dict[str, tuple[int, int]]:
        """Given each result's variant, how many runs the unfinished variants have and need."""
        done = Counter(variants)
        return {name: (done[name], runs) for name, runs in self.runs.items() if done[name] < runs}
