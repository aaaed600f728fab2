"""One run of a task: what a worker is given, and what comes of it."""

import re
from typing import Any, Literal

from msgspec import Struct
from msgspec.structs import replace

from triode.pipeline.batch.conditions import Conditions, Plan
from triode.pipeline.batch.tasks import Task
from triode.pipeline.errors import TriodeError, mentions_internal_error
from triode.pipeline.protocol.handshake import CallerInfo
from triode.version import __version__

FORMAT = 1
DIFF, TRANSCRIPT, LOG = "diff.patch", "transcript.jsonl", "commands.log"
COMMIT_DIFF = "commit.patch"
AGENTS = "agents.jsonl"  # The transcripts of the sub-agents, one after another.
IGNORED = "ignored.tar"  # What the model wrote and git ignores, which a later check may need.
NEEDS_IGNORED = "it passes only with files that git ignores, so the diff holds them"
DEFAULT_VARIANT, ORACLE = "default", "oracle"
# `limit`: the turn met one of the task's limits. `failed`: the turn failed. `error`: a step before
# or after the turn failed.
Status = Literal["completed", "limit", "failed", "error"]
Phase = Literal["setup", "solution", "check"]
TestStatus = Literal["passed", "failed", "skipped"]
Mode = Literal["model", "oracle", "regrade"]  # Where a run's diff comes from.
Key = tuple[str, str, int]


class BatchOptions(Struct, frozen=True):
    """What holds for every run of a batch. It has no environment: a worker uses its own keys."""

    flags: CallerInfo
    setup_has_network: bool
    total_cost: float | None
    variants: dict[str, dict[str, Any]]  # The profile and model of each.
    hidden_from_model: tuple[str, ...] = ()  # The paths that give answers away.
    shell: tuple[str, ...] = ("bash", "-eo", "pipefail")  # What runs `setup` and `check`.


class Source(Struct, frozen=True):
    """A repository and a revision of it; without a revision, a plain folder."""

    location: str  # Empty for the working folder of the task's image.
    revision: str | None
    subfolder: str = ""  # Where the task works.
    withheld: tuple[str, ...] = ()  # The paths in it that hold answers, which its copies lack.
    checkouts: tuple[str, ...] = ()  # Other checkouts of the project, which may hold its future.


class PlannedTask(Struct, frozen=True):
    """A checked task, with its repository and revision resolved."""

    task: Task
    source: Source
    columns: dict[str, Any] = {}  # The row's other cells.

    def at(self, commit: str) -> "PlannedTask":
        return replace(self, source=replace(self.source, revision=commit))

    def run(self, variant: str, repeat: int, folder: str, overrides: dict[str, Any]) -> "Run":
        return Run(self.task, self.source, variant, repeat, folder, self.columns, overrides)


class Run(Struct, frozen=True):
    """One task, in one variant, for one repeat."""

    task: Task
    source: Source
    variant: str
    repeat: int
    folder: str  # Where its files go, relative to the output folder.
    columns: dict[str, Any] = {}
    overrides: dict[str, Any] = {}  # The variant's profile and model.
    conditions: Conditions | None = None  # What a worker must have, if a model takes part.
    mode: Mode = "model"
    diff: bytes = b""  # To regrade.
    ignored: bytes = b""  # To regrade: the ignored files that the diff lacks, as a tar file.
    hidden: bytes = b""  # The task's hidden folder as a tar file, since workers share no disk.

    @property
    def key(self) -> Key:
        return self.task.id, self.variant, self.repeat

    @property
    def settings(self) -> dict[str, Any]:
        return self.overrides | self.task.settings


class Retry(Struct, frozen=True):
    """An earlier try at a run, whose result was put aside or that had none."""

    reason: str
    tokens: int = 0
    cost: float | None = None
    was_scored: bool = False  # It failed its check, so the run has had a second chance.
    seconds: float = 0  # Of one that had a result.


class Outcome(Struct, frozen=True, kw_only=True):
    """A line of results.jsonl."""

    format: int = FORMAT
    id: str
    variant: str = DEFAULT_VARIANT
    repeat: int = 1
    status: Status
    turn: Status | None = None  # How the turn ended, if the model had its chance.
    passed: bool | None  # None without a check, and after a fault that is not the model's.
    score: float | None = None  # From 0 to 1: the share of tests that passed, or a reward.
    tests: dict[str, TestStatus] = {}
    flags: tuple[str, ...] = ()  # Reasons to doubt a pass.
    cause: str | None = None  # Why the check failed, where that is not simply a failing test.
    changed: bool | None = None  # Whether the diff holds anything. None if that is not known.
    holds_ignored: bool = False  # Whether the diff has files that git ignores.
    answer: str = ""
    error: str | None = None
    turn_error: str | None = None  # It outlasts a fault of the check, which replaces `error`.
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
    limits: dict[str, int | float] = {}  # The variant's.
    task_limits: dict[str, int | float] = {}  # The task's own, which win.
    version: str | None = None  # Of triode.
    thread_id: str | None = None
    repo: str | None = None  # An absolute path, or a URL without its password.
    subfolder: str = ""
    commit: str | None = None
    tree: str | None = None  # Identifies the files of a plain folder, which has no commit.
    image: str | None = None  # The digest of its manifest, or of its Dockerfile's folder.
    columns: dict[str, Any] = {}
    folder: str
    task_file: str | None = None  # From the output folder.
    task_digest: str
    question_digest: str | None = None

    @property
    def key(self) -> Key:
        return self.id, self.variant, self.repeat

    def awaits_retry_in(self, plan: Plan) -> bool:
        return not self.succeeded and (*self.key, len(self.retries)) in plan.retrying

    def as_retry(self) -> Retry:
        return Retry(self.verdict, self.tokens, self.cost, self.passed is False, self.seconds)

    def is_second_chance_for(self, earlier: "Outcome") -> bool:
        """Whether this try, or one before it, was made because `earlier` failed its check."""
        history = (*earlier.retries, earlier.as_retry())
        is_same = (earlier.key, earlier.question_digest) == (self.key, self.question_digest)
        return is_same and earlier.passed is False and self.retries[: len(history)] == history

    @property
    def conditions(self) -> Conditions:
        return Conditions(self.settings, self.limits)

    def counts_in(self, plan: Plan) -> bool:
        is_outdated = (self.thread_id, self.task_digest) in plan.outdated
        return not is_outdated and self.id not in plan.removed

    @property
    def is_refused(self) -> bool:
        """Whether the provider refused a request, and so ended the turn."""
        return self.status == "failed" and bool(self.version) and self.turn is None

    @property
    def is_unscored(self) -> bool:
        return self.status == "error" or self.is_refused

    @property
    def has_models_diff(self) -> bool:
        """Whether the stored diff is all that the model made of a fair turn."""
        if not self.version:
            return bool(self.thread_id)
        is_spoiled = self.is_unscored and mentions_internal_error(self.error or "")
        return bool(self.turn) and self.changed is not None and not is_spoiled

    @property
    def succeeded(self) -> bool:
        return self.status == "completed" if self.passed is None else self.passed

    @property
    def verdict(self) -> str:
        if self.passed is None:
            return "not scored" if self.is_unscored else self.status
        ending = {"limit": " after it met a limit", "failed": " after its turn failed"}
        return ("passed" if self.passed else "did not pass") + ending.get(self.status, "")


class FinishedRun(Struct, frozen=True, tag="FinishedRun"):
    """A run's outcome, and the contents of its files."""

    outcome: Outcome
    diff: bytes = b""
    transcript: bytes = b""
    log: str = ""  # The output of `setup` and `check`.
    commit_diff: bytes = b""  # The diff without `setup`, where that changed the same file.
    ignored: bytes = b""


class Deferred(Struct, frozen=True, tag="PutOff"):
    """A run that failed for a reason unrelated to its task. It gets no line in the results."""

    cause: Literal["throttled", "lost", "blocked", "broken", "unfit"]
    reason: str


RunResult = FinishedRun | Deferred


class Notice(Struct, frozen=True, tag="Notice"):
    """What the user should hear before the run ends."""

    text: str


class Spent(Struct, frozen=True, tag="Spent"):
    """An amount of tokens and dollars."""

    tokens: int = 0
    cost: float = 0
    is_partial: bool = False  # Some of the tokens have no known price.

    def __add__(self, other: "Spent") -> "Spent":
        is_partial = self.is_partial or other.is_partial
        return Spent(self.tokens + other.tokens, self.cost + other.cost, is_partial)


def first_outcome(run: Run) -> Outcome:
    """What is known of a run before it starts."""
    conditions = run.conditions or Conditions({}, {})
    return Outcome(
        id=run.task.id,
        variant=run.variant,
        repeat=run.repeat,
        status="error",
        passed=None,
        settings=conditions.settings,
        limits=conditions.limits,
        task_limits=run.task.limits,
        version=__version__,
        repo=re.sub(r"^(https?://)[^/]*@", r"\1", run.source.location) or None,
        subfolder=run.source.subfolder,
        columns=run.columns,
        folder=run.folder,
        task_digest=run.task.digest,
        question_digest=run.task.question_digest,
    )


def regraded(earlier: Outcome, grade: Outcome) -> Outcome:
    """The earlier result with a new grade. A fault of the old check is forgotten."""
    if earlier.tree and grade.tree not in (None, earlier.tree):
        raise TriodeError(f"{earlier.repo} has changed, so its diffs cannot be graded again")
    status, error = earlier.status, earlier.error
    if grade.status == "error":
        status, error = grade.status, grade.error
    elif status == "error":
        status, error = earlier.turn or "completed", earlier.turn_error
    if earlier.holds_ignored and grade.passed:
        grade = replace(grade, flags=(*grade.flags, NEEDS_IGNORED))
    elif grade.holds_ignored:
        earlier = replace(earlier, changed=True, holds_ignored=True)
    fields = ["passed", "score", "tests", "flags", "cause"]
    fields += ["columns", "task_digest", "question_digest"]
    return replace(earlier, status=status, error=error, **{f: getattr(grade, f) for f in fields})


def reinstated(earlier: Outcome, latest: Outcome) -> Outcome:
    """`earlier` as the run's result again. The tries after it keep their cost, but no score."""
    last = replace(latest.as_retry(), was_scored=True)
    later = (*latest.retries[len(earlier.retries) + 1 :], last)
    reason = "not needed, since an earlier try passes the corrected check"
    unneeded = (replace(r, reason=reason, was_scored=False) if r.was_scored else r for r in later)
    retries = (*earlier.retries, *unneeded)
    return replace(earlier, retries=retries, folder=latest.folder, task_file=latest.task_file)
