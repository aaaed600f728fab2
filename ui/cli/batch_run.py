"""Wires one `triode batch` together: its task file, output folder, workers and exit code."""

import math
import os
import tempfile
from collections.abc import AsyncIterator, Iterable, Iterator
from contextlib import asynccontextmanager, closing, contextmanager
from difflib import get_close_matches
from functools import partial
from pathlib import Path
from textwrap import indent

import trio
from msgspec import Struct
from msgspec.structs import replace

from triode.actors.batch.answers import can_hide, results_to_hide
from triode.actors.batch.conditions import conditions_for
from triode.actors.batch.output import (
    RESULTS,
    OutputFolder,
    Results,
    known_results,
    open_output,
    outputs_in,
    refuse_overwriting,
    remember_results,
)
from triode.actors.batch.processes import add_processes_when_busy, run_child
from triode.actors.batch.task_file import TaskFile
from triode.actors.system.files import resolved
from triode.pipeline.batch.conditions import Plan
from triode.pipeline.batch.ledger import Ledger, Variant
from triode.pipeline.batch.runs import (
    DIFF,
    IGNORED,
    ORACLE,
    BatchOptions,
    FinishedRun,
    Mode,
    Outcome,
    PlannedTask,
    Run,
    first_outcome,
    regraded,
    reinstated,
)
from triode.pipeline.batch.tasks import FIELDS, TaskReader, Template, chosen_ids, folder_name
from triode.pipeline.config.settings import Caller
from triode.pipeline.errors import NotSignedIn, TriodeError, ungrouped
from triode.pipeline.paths import relative
from triode.pipeline.protocol.handshake import caller_from
from triode.pipeline.signals import ENDING_SIGNALS
from triode.ui.batch.dispatch import Dispatcher, Limits, Progress, print_status, run_name
from triode.ui.batch.remote import attach_worker
from triode.ui.batch.worker import THIS_MACHINE, ByVariant, WorkerPool
from triode.ui.cli import batch_worker
from triode.ui.cli.batch_results import print_summary
from triode.ui.cli.printing import echo

_NETWORK = "sandbox_workspace_write.network_access"


class Batch(Struct, frozen=True, kw_only=True):
    """Everything that the command line says about a batch."""

    caller: Caller
    options: BatchOptions
    limits: Limits
    tasks: Path
    out: Path | None  # Only a dry run can do without.
    template: Template | None
    defaults: dict[str, str]  # For the tasks' empty cells.
    only: tuple[str, ...]
    limit: int | None
    mode: Mode
    dry_run: bool
    repeats: int
    retry_failed: bool
    processes: int | None
    scheduler: str | None


async def run_batch(batch: Batch) -> int:
    """Returns the exit code."""
    code = 1
    with trio.open_signal_receiver(*ENDING_SIGNALS) as signals:
        async with trio.open_nursery() as nursery:

            async def stop_on_signal() -> None:
                nonlocal code
                number = await anext(signals)
                if nursery.cancel_scope.cancel_called:  # The command ended first.
                    return
                code = 128 + number
                print_status("Stopping. The same command goes on from here.")
                nursery.cancel_scope.cancel()

            nursery.start_soon(stop_on_signal)
            code = await _run(batch)
            nursery.cancel_scope.cancel()
    return code


async def _run(batch: Batch) -> int:
    with tempfile.TemporaryFile() as spool:
        tasks = TaskFile(batch.tasks, batch.caller, spool)
        reader = TaskReader(batch.template, batch.defaults)
        await tasks.check(reader)
        if unused := ", ".join(map(_with_guess, sorted(reader.unused_columns))):
            print_status(f"These columns are only copied to the results: {unused}.")
        if tasks.expects_network and not batch.options.flags.overrides.get(_NETWORK):
            print_status(
                "Harbor would give these tasks the network. Without `--network all`, the model "
                "has only what your settings allow."
            )
        chosen = _chosen(tasks, batch)
        _refuse_own_models(tasks, chosen, batch)
        if batch.dry_run or not batch.out:
            return _Command(batch, tasks, chosen).show()
        if not (can_hide(resolved(batch.out), batch.caller) or (batch.out / RESULTS).exists()):
            raise TriodeError(
                f"{batch.out} holds your home or temp folder, so it cannot be hidden from the "
                f"model; give --out a folder of its own, such as {batch.out / 'results'}"
            )
        refuse_overwriting(batch.out, (folder_name(planned.task.id) for planned in tasks))
        with open_output(batch.out, batch.caller.home) as output:
            beside = {batch.out.parent, batch.tasks.parent, batch.caller.cwd}
            home = batch.caller.home
            remember_results([batch.out, *known_results(home), *outputs_in(beside)], home)
            return await _Command(batch, tasks, chosen).run(output)


def _with_guess(column: str) -> str:
    close = get_close_matches(column, FIELDS, n=1, cutoff=0.8)
    return f"{column} (did you mean {close[0]}?)" if close else column


def _chosen(tasks: TaskFile, batch: Batch) -> set[str]:
    """The ids that `--only` and `--limit` leave."""
    ids = [planned.task.id for planned in tasks]
    named = chosen_ids(ids, batch.only)
    return set([id for id in ids if id in named][: batch.limit])


def _refuse_own_models(tasks: TaskFile, chosen: set[str], batch: Batch) -> None:
    """A task's model wins, so it would be scored under the name of each model to compare."""
    if batch.mode == "model" and any("model" in own for own in batch.options.variants.values()):
        for task in (planned.task for planned in tasks):
            if task.model and task.id in chosen:
                raise TriodeError(
                    f"{batch.tasks}: the task {task.id} names its own model, so it cannot compare "
                    "those of -m; empty or rename the column `model`"
                )


class _Command:
    """What one command does to an output folder."""

    def __init__(self, batch: Batch, tasks: TaskFile, chosen: set[str]) -> None:
        self._batch = batch
        self._tasks = tasks
        self._chosen = chosen
        self._out = out = resolved(batch.out or Path())
        self._results = results = Results(out)
        exists = batch.out and (out / RESULTS).is_file()
        self._stored = {outcome.key: outcome for outcome in results.stored()} if exists else {}
        self._ledger = Ledger(
            self._stored.values(),
            results.plan() if exists else Plan(),
            relative(resolved(batch.tasks), out),
            batch.retry_failed,
            lambda name: os.path.isfile(out / name),
        )
        self._variants = [Variant(ORACLE, {})]
        with self._naming_folder():
            self._ledger.review(tasks)
        if not self._ledger.lenient_shell:  # A batch that an earlier release began goes on.
            tasks.refuse_unsound_checks(chosen)

    def show(self) -> int:
        """Lists the runs that are to be done, and changes nothing."""
        self._admit(self._own_conditions())
        count = regraded = 0
        for run in self._pending():
            count += 1
            task, source = run.task, run.source
            echo(
                f"{run_name(run)}: {first_outcome(run).repo or task.image} {source.revision or ''}"
            )
            if run.mode == "regrade":
                regraded += 1
                echo("    Its stored diff is graded again, with no model.")
            for field in ("prompt", "setup", "check"):
                if text := getattr(task, field):
                    echo(indent(f"{field}: {text}", "    "))
        if regraded:
            echo(f"{regraded:,} to grade again, with no model.")
        echo(f"{count - regraded:,} to run.")
        return 0

    async def run(self, output: OutputFolder) -> int:
        batch, own = self._batch, self._own_conditions()
        # A cluster's workers may share this disk, but not the home that knows these.
        results = results_to_hide(known_results(batch.caller.home), batch.caller)
        options = replace(
            batch.options,
            variants=batch.options.variants if batch.mode == "model" else {},
            hidden_from_model=(*self._tasks.answers.hidden_from_all(), *results),
            shell=("bash",) if self._ledger.lenient_shell else batch.options.shell,
        )
        if not batch.scheduler:
            self._plan(output, own)
        left, limit = 0, None
        if batch.scheduler or next(self._pending(), None):
            with ungrouped():
                left, limit = await self._dispatch(output, options, own)
        # After a signal while the workers closed, the same command must not begin new retries.
        await trio.lowlevel.checkpoint_if_cancelled()
        keys = {run.key for run in self._runs(self._chosen_tasks())}
        if batch.retry_failed and not left:  # The next such command tries every failure anew.
            plan = output.plan()
            others = frozenset(run for run in plan.retrying if run[:3] not in keys)
            output.save_plan(replace(plan, retrying=others))

        def outcomes() -> Iterator[Outcome]:
            is_regrading = batch.mode == "regrade"
            return (o for o in output if o.key in keys or (is_regrading and o.id in self._chosen))

        broken = print_summary(outcomes(), output)
        if batch.only or batch.limit:
            echo("These figures are for the chosen tasks. `triode report` covers the whole folder.")
        if batch.mode == "oracle":
            broken += sum(not outcome.passed for outcome in outcomes())
        if left:
            why = f"The batch reached its {limit}. " if limit else ""
            print_status(f"{why}{left:,} still to run; the same command goes on from here.")
        return 3 if left and limit else int(bool(left or broken))

    async def _dispatch(
        self, output: OutputFolder, options: BatchOptions, own: ByVariant
    ) -> tuple[int, str | None]:
        """Returns how many runs are left, and the limit that was met."""
        batch = self._batch
        async with _open_workers(batch, options) as pool:
            if not pool.conditions:
                return len(self._chosen), "--total-time"
            if batch.scheduler:
                known = {name: self._ledger.earlier_conditions(name) for name in options.variants}
                self._plan(output, pool.agree({v: c for v, c in known.items() if c}, own))
            total = self._announce()
            with closing(Progress(total)) as progress:
                record = partial(self._record, output)
                dispatcher = Dispatcher(pool, record, output, progress, batch.limits)
                dispatcher.answered |= {o.model for o in self._stored.values() if o.steps}
                await dispatcher.run(map(self._tries, self._pending()))
        return total - progress.done, dispatcher.limit_met

    def _announce(self) -> int:
        """Says what is about to be done, and returns the number of runs."""
        total = regraded = edited = 0
        for run in self._pending():
            total += 1
            regraded += run.mode == "regrade"
            edited += run.mode == "model" and self._ledger.is_edited(run)
        if edited:
            print_status("Edited tasks run again, and their earlier results are set aside.")
        if regraded:
            print_status(f"{regraded:,} to grade again, with no model.")
        if others := total - regraded:
            print_status(
                f"{others:,} to run. Each starts from a commit, without uncommitted changes."
            )
        return total

    def _own_conditions(self) -> ByVariant:
        """This machine's. It need not have any if it only hands out the runs."""
        batch = self._batch
        caller = caller_from(batch.options.flags, batch.caller)
        variants = batch.options.variants if batch.mode == "model" else {}
        try:
            return {name: conditions_for(caller, own) for name, own in variants.items()}
        except TriodeError as error:
            if batch.scheduler or (batch.dry_run and isinstance(error, NotSignedIn)):
                return {}
            raise

    def _admit(self, conditions: ByVariant) -> None:
        if self._batch.mode == "model":
            with self._naming_folder():
                self._variants = [
                    self._ledger.admitted(Variant(name, overrides, conditions.get(name)))
                    for name, overrides in self._batch.options.variants.items()
                ]
            self._ledger.begin_retries(self._runs(self._chosen_tasks()))
        for note in sorted(self._ledger.notes):
            print_status(note)

    def _plan(self, output: OutputFolder, conditions: ByVariant) -> None:
        if self._batch.mode == "regrade":
            self._admit(conditions)
            self._explain_regrading()
            output.save_plan(self._ledger.plan(()))
        else:
            self._admit(conditions)
            output.save_plan(self._ledger.plan(self._runs(self._tasks)))
        for outcome in self._ledger.with_new_columns:
            self._stored[outcome.key] = outcome
            output.amend(outcome)

    def _chosen_tasks(self) -> Iterator[PlannedTask]:
        return (planned for planned in self._tasks if planned.task.id in self._chosen)

    def _runs(self, tasks: Iterable[PlannedTask]) -> Iterator[Run]:
        for planned in tasks:
            yield from self._ledger.runs(
                planned, self._variants, self._batch.repeats, self._batch.mode
            )

    def _pending(self) -> Iterator[Run]:
        if self._batch.mode == "regrade":
            return self._ledger.regrading(self._chosen_tasks(), self._batch.options.variants)
        return self._ledger.pending(lambda: self._runs(self._chosen_tasks()))

    def _explain_regrading(self) -> None:
        graded = {run.key for run in self._pending()}
        why = (
            "the model never ran, or the task has no check, is graded by its state, or has "
            "changed in more than its check"
        )
        if not graded:
            raise TriodeError(
                f"{self._batch.out} has no diff of these tasks that a check can grade: {why}"
            )
        runs = (o for o in self._stored.values() if o.id in self._chosen and o.variant != ORACLE)
        if kept := sum(outcome.key not in graded for outcome in runs):
            print_status(f"{kept:,} cannot be regraded: {why}.")

    def _tries(self, run: Run) -> Iterator[Run]:
        """A try that only the old check failed had no need of a second chance, so it goes first."""
        run = replace(run, hidden=self._tasks.hidden_files(run.task))
        if run.mode != "regrade":
            yield run
            return
        if not (self._out / run.folder / DIFF).is_file():
            raise TriodeError(f"{self._out / run.folder / DIFF} is missing")
        for folder in (*self._results.failed_tries(self._stored[run.key]), run.folder):
            read = partial(self._results.read, folder)
            yield replace(run, folder=folder, diff=read(DIFF), ignored=read(IGNORED))

    def _record(self, output: OutputFolder, run: Run, finished: FinishedRun) -> Outcome:
        if run.mode == "regrade":
            graded = latest = self._stored[run.key]
            earlier = output.failed_tries(latest).get(run.folder)
            if earlier and finished.outcome.passed:
                graded = reinstated(earlier, latest)
            outcome = regraded(graded, finished.outcome)
            if self._batch.mode == "model":  # It joins the results of this command's other runs.
                outcome = self._ledger.entered(run, outcome)
            if run.folder == latest.folder:
                output.regrade(replace(finished, outcome=outcome))
            elif graded is latest:  # It is not known yet which try counts, so no diff moves.
                output.amend(outcome, finished.log)
            else:
                output.reinstate(run.folder, latest, replace(finished, outcome=outcome))
        elif standing := self._ledger.standing(run, outcome := finished.outcome):
            output.amend(standing)
        else:
            outcome = self._ledger.entered(run, outcome)
            if (earlier := self._stored.get(run.key)) and earlier.steps:
                output.set_aside(earlier)
            output.record(replace(finished, outcome=outcome))
        return outcome

    @contextmanager
    def _naming_folder(self) -> Iterator[None]:
        try:
            yield
        except TriodeError as error:
            raise TriodeError(f"{self._batch.out}: {error}") from None


@asynccontextmanager
async def _open_workers(batch: Batch, options: BatchOptions) -> AsyncIterator[WorkerPool]:
    """A pool of the cluster's workers, or else of this process and its children."""
    pool = WorkerPool(print_status)
    attach = partial(attach_worker, pool, options)
    if batch.scheduler:
        from triode.actors.batch.cluster import Cluster

        cluster = Cluster(batch_worker.work, attach, print_status)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(cluster.run, batch.scheduler)
            with trio.move_on_after(batch.limits.seconds or math.inf):
                await cluster.wait_for_workers(pool.conditions.keys())
            yield pool
            nursery.cancel_scope.cancel()
        return
    child = partial(run_child, batch.caller, batch_worker.__name__, partial(attach, THIS_MACHINE))
    async with batch_worker.open_local_worker(options) as local, trio.open_nursery() as nursery:
        if batch.processes is None:
            nursery.start_soon(add_processes_when_busy, child, batch.limits.jobs)
        for _ in range(1, batch.processes or 1):
            nursery.start_soon(child)
        with pool.registered(local, THIS_MACHINE, {}):
            yield pool
        nursery.cancel_scope.cancel()
