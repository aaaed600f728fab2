"""Wires one `triode batch` together: its task file, output folder, workers and exit code."""

import signal
import tempfile
from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from contextlib import asynccontextmanager, closing
from functools import partial
from pathlib import Path

import trio
from msgspec import Struct

from triode.actors.batch.output import RESULTS, OutputFolder, open_output
from triode.actors.batch.processes import add_processes_when_busy, run_child
from triode.actors.batch.task_file import TaskFile
from triode.pipeline.batch.runs import BatchOptions, Outcome, Run, pending_filter, runs_of
from triode.pipeline.batch.scores import scores_by_variant
from triode.pipeline.batch.tasks import TaskReader, Template
from triode.pipeline.config.settings import Caller
from triode.ui.batch.dispatch import Dispatcher, Limits, Progress, print_status
from triode.ui.batch.remote import attach_worker
from triode.ui.batch.worker import WorkerPool
from triode.ui.cli import batch_worker
from triode.ui.cli.printing import echo


class Batch(Struct, frozen=True, kw_only=True):
    """Everything that the command line says about a batch."""

    caller: Caller
    options: BatchOptions
    limits: Limits
    tasks: Path
    out: Path
    template: Template | None
    variants: dict[str, str]  # The description of the model, by variant.
    repeats: int
    retry_failed: bool
    processes: int | None
    scheduler: str | None


async def run_batch(batch: Batch) -> int:
    """Returns the exit code."""
    code = 1
    with trio.open_signal_receiver(signal.SIGINT, signal.SIGTERM, signal.SIGHUP) as signals:
        async with trio.open_nursery() as nursery:

            async def stop_on_signal() -> None:
                nonlocal code
                code = 128 + await anext(signals)
                print_status("Stopping. The same command goes on from here.")
                nursery.cancel_scope.cancel()

            nursery.start_soon(stop_on_signal)
            code = await _run(batch)
            nursery.cancel_scope.cancel()
    return code


async def _run(batch: Batch) -> int:
    with tempfile.TemporaryFile() as spool:
        tasks, reader = TaskFile(batch.tasks, batch.caller, spool), TaskReader(batch.template)
        await tasks.check(reader)
        if reader.unused_columns:
            print_status(f"These columns are not used: {', '.join(sorted(reader.unused_columns))}.")

        def runs() -> Iterator[Run]:
            return (run for task in tasks for run in runs_of(task, batch.variants, batch.repeats))

        with open_output(batch.out, batch.caller.home) as output:
            output.check_models(batch.variants, may_differ=batch.retry_failed)
            is_pending = pending_filter(output, batch.retry_failed)
            if total := sum(map(is_pending, runs())):
                print_status(
                    f"{total:,} to run. Each starts from a commit, without uncommitted changes."
                )
            left, limit = await _dispatch(batch, filter(is_pending, runs()), total, output)
            wanted = {(*run.key, run.task.digest) for run in runs()}
            broken = _print_summary(
                lambda: (o for o in output if (*o.key, o.task_digest) in wanted), batch
            )
    if left:
        why = f"The batch reached its {limit}. " if limit else ""
        print_status(f"{why}{left:,} still to run; the same command goes on from here.")
    return 3 if left and limit else int(bool(left or broken))


async def _dispatch(
    batch: Batch, runs: Iterator[Run], total: int, output: OutputFolder
) -> tuple[int, str | None]:
    """Returns how many runs are left, and the limit that was met."""
    if not total:
        return 0, None
    with closing(Progress(total)) as progress:
        async with _open_workers(batch) as pool:
            dispatcher = Dispatcher(pool, output, progress, batch.limits)
            await dispatcher.run(runs)
    return total - progress.done, dispatcher.limit_met


@asynccontextmanager
async def _open_workers(batch: Batch) -> AsyncIterator[WorkerPool]:
    """A pool of the cluster's workers, or else of this process and its children."""
    pool = WorkerPool()
    attach = partial(attach_worker, pool, batch.options)
    if batch.scheduler:
        from triode.actors.batch.cluster import Cluster

        cluster = Cluster(batch_worker.work, attach, print_status)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(cluster.run, batch.scheduler)
            yield pool
            nursery.cancel_scope.cancel()
        return
    child = partial(run_child, batch.caller, batch_worker.__name__, attach)
    async with (
        batch_worker.open_local_worker(batch.options) as local,
        trio.open_nursery() as nursery,
    ):
        if batch.processes is None:
            nursery.start_soon(add_processes_when_busy, child, batch.limits.jobs)
        for _ in range(1, batch.processes or 1):
            nursery.start_soon(child)
        with pool.registered(local):
            yield pool
        nursery.cancel_scope.cancel()


def _print_summary(outcomes: Callable[[], Iterable[Outcome]], batch: Batch) -> int:
    """Prints the totals and scores, and returns how many runs ended in an error."""
    statuses = Counter(outcome.status for outcome in outcomes())
    counts = ", ".join(f"{count:,} {status}" for status, count in sorted(statuses.items()))
    echo(f"{batch.out / RESULTS}: {counts or 'no results'}")
    for variant, score in scores_by_variant(outcomes()).items():
        figures = ", ".join(f"{name} {value}" for name, value in score.describe().items())
        echo(f"{variant}: {figures}")
    return statuses["failed"] + statuses["error"]
