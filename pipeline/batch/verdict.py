"""What the rules of a published benchmark say of a run."""

from msgspec import Struct


class Verdict(Struct, frozen=True):
    passed: bool
    score: float
    tests: dict[str, bool] = {}  # Whether each did as it must.
