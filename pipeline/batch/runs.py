"""One run of a task: what a worker is given, and what comes of it."""

from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any, Literal

from msgspec import Struct

from triode.pipeline.batch.tasks import Task, folder_name
from triode.pipeline.protocol.handshake import CallerInfo

FORMAT = 1
DIFF, TRANSCRIPT, LOG = "diff.patch", "transcript.jsonl", "commands.log"
DEFAULT_VARIANT = "default"
# `limit`: the turn met one of the task's limits. `failed`: the turn failed. `error`: a step before
# or after the turn failed.
Status = Literal["completed", "limit", "failed", "error"]
TestStatus = Literal["passed", "failed", "skipped"]
Key = tuple[str, str, int]


class BatchOptions(Struct, frozen=True):
    """What holds for every run of a batch. It has no environment: a worker uses its own keys."""

    flags: CallerInfo
    setup_has_network: bool
    total_cost: float | None
    hidden_from_model: tuple[str, ...]  # The task file and the results, which give answers away.
    shell: tuple[str, ...] = ("bash", "-eo", "pipefail")  # What runs `setup` and `check`.


class Source(Struct, frozen=True):
    """A repository and a revision of it; without a revision, a plain folder."""

    location: str
    revision: str | None
    subfolder: str = ""  # Where the task works.


class PlannedTask(Struct, frozen=True):
    """A checked task, with its repository and revision resolved."""

    task: Task
    source: Source
    columns: dict[str, Any] = {}  # The row's other cells.


class Run(Struct, frozen=True):
    """One task, in one variant, for one repeat."""

    task: Task
    source: Source
    variant: str
    repeat: int
    folder: str  # Where its files go, relative to the output folder.
    columns: dict[str, Any] = {}
    hidden: bytes = b""  # The task's hidden folder as a tar file, since workers share no disk.

    @property
    def key(self) -> Key:
        return self.task.id, self.variant, self.repeat

    @property
    def settings(self) -> dict[str, Any]:
        profile = {} if self.variant == DEFAULT_VARIANT else {"profile": self.variant}
        return profile | self.task.settings


class Retry(Struct, frozen=True):
    """An earlier try at a run, whose result was put aside or that had none."""

    reason: str
    tokens: int = 0
    cost: float | None = None
    was_scored: bool = False  # It failed its check, so the run has had a second chance.


class Outcome(Struct, frozen=True, kw_only=True):
    """A line of results.jsonl."""

    format: int = FORMAT
    id: str
    variant: str = DEFAULT_VARIANT
    repeat: int = 1
    status: Status
    passed: bool | None  # None without a check, and after a fault that is not the model's.
    score: float | None = None  # From 0 to 1: the share of tests that passed, or a reward.
    tests: dict[str, TestStatus] = {}
    flags: tuple[str, ...] = ()  # Reasons to doubt a pass.
    changed: bool | None = None  # Whether the diff holds anything. None if that is not known.
    answer: str = ""
    error: str | None = None
    warnings: tuple[str, ...] = ()
    steps: int = 0
    tokens: int = 0
    input_tokens: int = 0
    cached_input_tokens: int = 0
    output_tokens: int = 0
    cost: float | None = None
    seconds: float = 0
    retries: tuple[Retry, ...] = ()  # What they spent is not in the figures above.
    model: str | None = None
    settings: dict[str, Any] = {}
    limits: dict[str, float] = {}
    version: str | None = None  # Of triode.
    thread_id: str | None = None
    repo: str | None = None  # An absolute path, or a URL without its password.
    subfolder: str = ""
    commit: str | None = None
    columns: dict[str, Any] = {}
    folder: str
    task_digest: str

    @property
    def key(self) -> Key:
        return self.id, self.variant, self.repeat

    @property
    def succeeded(self) -> bool:
        return self.status == "completed" if self.passed is None else self.passed

    @property
    def verdict(self) -> str:
        checked = {True: "passed", False: "did not pass", None: ""}[self.passed]
        return ", ".join(filter(None, [checked, self.status])).replace(", completed", "")


class FinishedRun(Struct, frozen=True, tag="FinishedRun"):
    """A run's outcome, and the contents of its files."""

    outcome: Outcome
    diff: bytes = b""
    transcript: bytes = b""
    log: str = ""  # The output of `setup` and `check`.


class Deferred(Struct, frozen=True, tag="PutOff"):
    """A run that failed for a reason unrelated to its task. It gets no line in the results."""

    cause: Literal["throttled", "lost", "blocked"]
    reason: str


RunResult = FinishedRun | Deferred


class Spent(Struct, frozen=True, tag="Spent"):
    """An amount of tokens and dollars."""

    tokens: int = 0
    cost: float = 0

    def __add__(self, other: "Spent") -> "Spent":
        return Spent(self.tokens + other.tokens, self.cost + other.cost)


def runs_of(planned: PlannedTask, variants: Collection[str], repeats: int) -> Iterator[Run]:
    """Variants alternate, so that a batch which stops early still compares like with like."""
    own = folder_name(planned.task.id)
    alone = repeats == 1 and list(variants) == [DEFAULT_VARIANT]
    for repeat in range(1, repeats + 1):
        for variant in variants:
            folder = own if alone else f"{own}/{folder_name(variant)}-{repeat}"
            yield Run(planned.task, planned.source, variant, repeat, folder, planned.columns)


def pending_filter(outcomes: Iterable[Outcome], retry_failed: bool) -> Callable[[Run], bool]:
    """Returns a test of whether a run still lacks a result for its task as that now reads."""
    done = {(*o.key, o.task_digest) for o in outcomes if o.succeeded or not retry_failed}
    return lambda run: (*run.key, run.task.digest) not in done
