"""Decides which runs a command has to do, so that each variant's score means one thing.

All the results of a variant have the same conditions, and all those of a repository's `ref` have
the same commit. A result that is not scored binds nothing.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, count
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from triode.pipeline.batch.conditions import Conditions, Plan
from triode.pipeline.batch.runs import (
    DEFAULT_VARIANT,
    DIFF,
    ORACLE,
    Key,
    Mode,
    Outcome,
    PlannedTask,
    Retry,
    Run,
)
from triode.pipeline.batch.summary import natural_order, some
from triode.pipeline.batch.tasks import Task, folder_name
from triode.pipeline.errors import TriodeError
from triode.pipeline.paths import is_absolute

_SAMPLED = 5  # Rows move together, so the first and last few results show whether any have.
_Place = tuple[str | None, str | None]  # A task's `repo` and `ref`.


class Variant(Struct, frozen=True):
    """One way of doing the tasks."""

    name: str
    overrides: dict[str, Any]  # Its profile and model.
    conditions: Conditions | None = None  # None if no model takes part.
    retry_of: tuple[str, ...] = ()  # It does only what these variants did without success.


def variant_name(profile: str | None, model: str | None) -> str:
    return " ".join(filter(None, [profile, model])) or DEFAULT_VARIANT


class Ledger:
    """The results in an output folder, against the tasks and flags of one command."""

    def __init__(
        self,
        stored: Iterable[Outcome],
        plan: Plan,
        task_file: str,
        retry_failed: bool,
        file_exists: Callable[[str], bool],
    ) -> None:
        """`task_file`, and the paths given to `file_exists`, start from the output folder."""
        self._file_exists = file_exists
        self._results = {outcome.key: outcome for outcome in stored}
        self._by_id: dict[str, list[Outcome]] = {}
        for outcome in self._results.values():
            self._by_id.setdefault(outcome.id, []).append(outcome)
        self._plan = plan
        self._task_file = task_file
        self._retry_failed = retry_failed
        self._retrying = {(id, variant, repeat): n for id, variant, repeat, n in plan.retrying}
        self._outdated: set[Key] = set()
        self._reviewed: set[str] = set()
        self._removed: set[str] = set()  # The ids that the task file had, and has no more.
        self._revisions: dict[_Place, str] = {}
        self._models: dict[tuple[str, str | None], str] = {}  # By variant and the task's own.
        self._images: dict[str, str] = {}  # The digest that each image's name stood for.
        self.notes: set[str] = set()
        self.with_new_columns: list[Outcome] = []  # To store, so that groups follow the task file.

    @property
    def lenient_shell(self) -> bool:
        return self._plan.lenient_shell or any(not o.version for o in self._results.values())

    def review(self, tasks: Iterable[PlannedTask]) -> None:
        """Finds the results of edited and removed tasks, and the commits that others ran on.

        It may go through `tasks` twice.
        """
        for planned in tasks if self._by_id else ():
            self._reviewed.add((task := planned.task).id)
            for index, outcome in enumerate(outcomes := self._by_id.get(task.id, [])):
                other = outcome.task_file
                is_foreign = other and other != self._task_file and self._file_exists(other)
                if _is_of(outcome, task):
                    self._keep(outcome, planned)
                    if outcome.columns != planned.columns and not is_foreign:
                        updated = replace(outcome, columns=planned.columns)
                        outcomes[index] = self._results[outcome.key] = updated
                        self.with_new_columns.append(updated)
                elif is_foreign:
                    raise TriodeError(
                        f"it holds another task with the id {task.id!r}, from {other}. "
                        "Give each task file its own --out, or its own ids."
                    )
                else:
                    self._outdated.add(outcome.key)
        own = (o for o in self._results.values() if o.task_file == self._task_file)
        self._removed = {o.id for o in own} - self._reviewed
        self._refuse_renumbering(tasks)
        if gone := self._removed - self._plan.removed:
            self.notes.add(
                f"These tasks are no longer in the task file, so their results do not count "
                f"until you put them back: {some(gone)}."
            )

    def earlier_conditions(self, variant: str) -> Conditions | None:
        """Results of edited and removed tasks bind too, since they can come to count again."""
        results = chain(self._current(), self._results.values())
        binding = (o for o in results if o.variant == variant and not o.is_unscored)
        return next((o.conditions for o in binding if o.version), None)

    def admitted(self, variant: Variant) -> Variant:
        """Refuses conditions that differ from the earlier results', or gives a retry its name."""
        variant = replace(variant, name=self._stored_name(variant))
        if not (changes := self._changes(variant)):
            return variant
        if not self._retry_failed:
            raise TriodeError(
                f"it holds results of {variant.name} under other conditions: {changes}. Give these "
                "their own --out, or pass --retry-failed to try only what did not succeed."
            )
        for number in count(1):
            name, before = variant.name, variant.retry_of
            variant = replace(
                variant, name=f"{(*before, name)[0]} retry {number}", retry_of=(*before, name)
            )
            if not self._changes(variant):
                break
        self.notes.add(f"The retries are scored apart, as {variant.name!r}, since {changes}.")
        return variant

    def runs(
        self, planned: PlannedTask, variants: list[Variant], repeats: int, mode: Mode
    ) -> Iterator[Run]:
        """Variants alternate, so that a batch which stops early still compares like with like."""
        task, own = planned.task, folder_name(planned.task.id)
        alone = repeats == 1 and [variant.name for variant in variants] == [DEFAULT_VARIANT]
        if planned.source.revision and (commit := self._revisions.get((task.repo, task.ref))):
            planned = planned.at(commit)
        for repeat in range(1, repeats + 1):
            for variant in variants:
                tried = [self._results.get((task.id, name, repeat)) for name in variant.retry_of]
                if tried and (not tried[0] or any(o and o.succeeded for o in tried)):
                    continue
                folder = own if alone else f"{own}/{folder_name(variant.name)}-{repeat}"
                run = planned.run(variant.name, repeat, folder, variant.overrides)
                yield replace(run, conditions=variant.conditions, mode=mode)

    def regrading(
        self, tasks: Iterable[PlannedTask], overrides: dict[str, dict[str, Any]]
    ) -> Iterator[Run]:
        """A run for each stored diff that the task's check can grade."""
        for planned in tasks:
            task = planned.task
            for o in self._by_id.get(task.id, ()) if task.check and task.grade == "diff" else ():
                is_same = o.question_digest in (None, task.question_digest)
                if o.has_models_diff and is_same and _has_limits(o, task):
                    own = overrides.get(o.variant, {}) | o.limits
                    at = planned.at(o.commit) if o.commit else planned
                    yield replace(at.run(o.variant, o.repeat, o.folder, own), mode="regrade")

    def pending(self, runs: Callable[[], Iterable[Run]]) -> Iterator[Run]:
        """Second tries come last, so that a fault which persists never holds up the rest."""
        yield from (self._cheapest(run) for run in runs() if self._lacks_result(run))
        for run in runs() if self._results else ():
            if not self._lacks_result(run):
                earlier = self._results[run.key]
                if earlier.is_unscored and earlier.version:
                    yield self._cheapest(run)
                elif self._retry_failed and not earlier.succeeded and not self._had_try(earlier):
                    yield run

    def begin_retries(self, runs: Iterable[Run]) -> None:
        """Notes where each run stands, so that an interrupt gives none of them an extra try."""
        for run in runs if self._retry_failed else ():
            earlier = None if self._lacks_result(run) else self._results[run.key]
            if not earlier or (earlier.is_unscored and earlier.version):
                self._retrying[run.key] = None
            elif not earlier.succeeded:
                self._retrying.setdefault(run.key, len(earlier.retries))
                if self._had_try(earlier):
                    self.notes.add(
                        "An earlier --retry-failed is unfinished. The runs that it has already "
                        "tried are left as they are."
                    )

    def is_edited(self, run: Run) -> bool:
        return run.key in self._outdated

    def plan(self, runs: Iterable[Run]) -> Plan:
        """`runs` are those of the whole task file. Others count as far as they were planned."""
        keys = dict.fromkeys(run.key for run in runs)
        planned = dict.fromkeys(variant for _, variant, _ in keys)
        kept = (o for o in self._results.values() if not self._is_removed(o.id))
        keys |= dict.fromkeys(o.key for o in (self._current() if keys else kept))
        numbers = Counter(variant for _, variant, _ in keys)
        gone = Counter(
            o.variant for id in self._removed - self._plan.removed for o in self._by_id[id]
        )
        outdated = [o for o in self._results.values() if o.thread_id and self._is_outdated(o)]
        waiting = {o.variant for o in outdated if not self._is_removed(o.id)}
        counts = {
            name: max(
                numbers[name], 0 if name in planned else self._plan.runs.get(name, 0) - gone[name]
            )
            for name in (*self._plan.runs, *numbers)
            if numbers[name] or name in waiting
        }
        return Plan(
            counts,
            frozenset((o.thread_id, o.task_digest) for o in outdated),
            self.lenient_shell,
            frozenset(filter(self._is_removed, self._by_id)),
            frozenset((*key, retries) for key, retries in self._retrying.items()),
        )

    def entered(self, run: Run, outcome: Outcome) -> Outcome:
        """Adds the result that this one replaces to its retries. Raises if it does not belong."""
        if not outcome.is_unscored:
            self._bind(outcome, run.task)
        earlier = self._results.get(run.key)
        if earlier and run.key not in self._outdated and run.mode == "model":
            retries = (*earlier.retries, earlier.as_retry(), *outcome.retries)
            outcome = replace(outcome, retries=retries)
        return replace(outcome, task_file=self._task_file)

    def standing(self, run: Run, outcome: Outcome) -> Outcome | None:
        """The earlier result with this as a retry, if this try never reached the model.

        To replace a failure with it would lose the diff, and raise the pass rate.
        """
        if self._lacks_result(run) or outcome.turn or not outcome.is_unscored:
            return None
        if not (earlier := self._results[run.key]).has_models_diff:
            return None
        retry = Retry(outcome.error or outcome.verdict, outcome.tokens, outcome.cost)
        return replace(earlier, retries=(*earlier.retries, *outcome.retries, retry))

    def _had_try(self, outcome: Outcome) -> bool:
        """Whether an unfinished --retry-failed is done with this run."""
        return self._retrying.get(outcome.key, len(outcome.retries)) != len(outcome.retries)

    def _lacks_result(self, run: Run) -> bool:
        return run.key not in self._results or run.key in self._outdated or run.mode == "oracle"

    def _cheapest(self, run: Run) -> Run:
        """If the model has already answered this very question, its diff only needs grading."""
        task, earlier = run.task, self._results.get(run.key)
        if not (earlier and earlier.has_models_diff and task.check and task.grade == "diff"):
            return run
        asked = (earlier.question_digest, earlier.task_limits, earlier.conditions)
        if asked != (task.question_digest, task.limits, run.conditions) or earlier.tree:
            return run
        if not self._file_exists(f"{earlier.folder}/{DIFF}"):
            return run
        source = run.source
        is_fixed = is_absolute(source.location) or (task.repo, task.ref) in self._revisions
        if source.revision and earlier.commit not in (None, source.revision):
            if is_fixed:
                return run
            source = replace(source, revision=earlier.commit)
        return replace(run, mode="regrade", folder=earlier.folder, source=source)

    def _is_removed(self, id: str) -> bool:
        return id in self._removed or (id in self._plan.removed and id not in self._reviewed)

    def _is_outdated(self, outcome: Outcome) -> bool:
        if outcome.id in self._reviewed:
            return outcome.key in self._outdated
        return (outcome.thread_id, outcome.task_digest) in self._plan.outdated

    def _current(self) -> Iterator[Outcome]:
        results = self._results.values()
        return (o for o in results if not (self._is_outdated(o) or self._is_removed(o.id)))

    def _refuse_renumbering(self, tasks: Iterable[PlannedTask]) -> None:
        """Tasks without ids are numbered, so one new row would redo and overwrite all below it."""
        stale = {
            o.id: o.task_digest
            for o in self._results.values()
            if o.id.isdecimal() and (o.key in self._outdated or o.id in self._removed)
            if o.variant != ORACLE and o.thread_id and o.counts_in(self._plan)
        }
        ids = sorted(stale, key=natural_order)
        for planned in tasks if stale else ():
            task = planned.task
            if not task.id.isdecimal() or (task.id in self._by_id and task.id not in stale):
                continue
            for id in {*ids[:_SAMPLED], *ids[-_SAMPLED:]} - {task.id}:
                if replace(task, id=id).digest == stale[id]:
                    raise TriodeError(
                        f"task {task.id} was task {id} in its results, so rows have moved. Give "
                        "each row its earlier number as its `id`, or use a new --out."
                    )

    def _stored_name(self, variant: Variant) -> str:
        """A variant has its model's name only beside other models. It goes on under either name."""
        conditions = variant.conditions
        if not conditions or self.earlier_conditions(variant.name) == conditions:
            return variant.name
        model = None if "model" in variant.overrides else conditions.settings.get("model")
        other = variant_name(variant.overrides.get("profile"), model)
        return other if self.earlier_conditions(other) == conditions else variant.name

    def _changes(self, variant: Variant) -> str:
        if variant.conditions is None:
            return ""
        if earlier := self.earlier_conditions(variant.name):
            return variant.conditions.changes_since(earlier)
        if not (was := self._models.get((variant.name, None))):
            return ""
        self.notes.add("The earlier results name no settings or limits, so give the same ones.")
        model = variant.conditions.settings.get("model", was)
        return f"model is {model} and was {was}" if model != was else ""

    def _keep(self, outcome: Outcome, planned: PlannedTask) -> None:
        if outcome.is_unscored or outcome.variant == ORACLE:  # An oracle always runs anew.
            return
        task, source = planned.task, planned.source
        if outcome.model and (outcome.tokens or outcome.answer):
            self._models.setdefault((outcome.variant, task.model), outcome.model)
        if outcome.image:
            self._images.setdefault(_image_key(outcome, task), outcome.image)
        if not (revision := outcome.commit or outcome.tree):
            return
        revision = self._revisions.setdefault((task.repo, task.ref), revision)
        if source.revision and source.revision != revision and is_absolute(source.location):
            if outcome.repo not in (None, source.location):
                raise TriodeError(f"its results are of {outcome.repo}. Give this its own --out.")
            self.notes.add(
                f"{source.location} has moved on. The batch stays at {revision[:10]}, "
                "as its earlier results do; a new --out starts from the new commit."
            )

    def _bind(self, outcome: Outcome, task: Task) -> None:
        """Checks what is known only once a run has begun."""
        revision = outcome.commit or outcome.tree
        if revision and self._revisions.setdefault((task.repo, task.ref), revision) != revision:
            raise TriodeError(
                f"{outcome.repo} has changed since the earlier results. "
                "Put it back as it was, or give the batch a new --out."
            )
        image = outcome.image
        if (
            image
            and (earlier := self._images.setdefault(_image_key(outcome, task), image)) != image
        ):
            raise TriodeError(
                f"the image of {task.id} is now {image}, but the earlier results ran in {earlier}. "
                "Move its tag back, or give the batch a new --out."
            )
        if model := outcome.model:
            was = self._models.setdefault((outcome.variant, task.model), model)
            if was != model:
                raise TriodeError(f"the default model is {model} and was {was}. Name one with -m.")


def _image_key(outcome: Outcome, task: Task) -> str:
    """An edited Dockerfile is another image. A task with none has that of its variant."""
    return f"{task.image} {task.built_from}" if task.image else outcome.variant


def _is_of(outcome: Outcome, task: Task) -> bool:
    return outcome.task_digest == task.digest and _has_limits(outcome, task)


def _has_limits(outcome: Outcome, task: Task) -> bool:
    return not outcome.version or outcome.task_limits == task.limits
