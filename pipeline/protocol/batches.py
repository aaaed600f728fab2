"""How far the user's batches have come. All of this is ours."""

from triode.pipeline.protocol.base import Request, WireStruct
from triode.pipeline.protocol.requests import Page


class VariantProgress(WireStruct):
    name: str
    planned: int  # Never fewer than the runs that have a result.
    results: dict[str, int]  # How many runs are `passed`, `failed`, `unscored` and `unchecked`.


class EndedRun(WireStruct):
    id: str
    variant: str
    repeat: int
    result: str
    cause: str | None  # Why it did not succeed.
    seconds: float


class BatchProgress(WireStruct):
    folder: str
    running: bool = False
    updated_at: int = 0
    tokens: int = 0  # Those of the runs that are under way too.
    cost: float = 0
    variants: tuple[VariantProgress, ...] = ()
    latest: tuple[EndedRun, ...] = ()  # The last few runs to end, newest first.
    problem: str | None = None  # Why the folder cannot be read.


class BatchList(Request[Page[BatchProgress]]):
    """The output folders that `triode batch` has used with this home, the latest first."""

    method = "batch/list"
