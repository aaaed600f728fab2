"""Wires one `triode batch`: its tasks, its folder, its crews and its end."""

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
from triode.actors.batch.task_file import TaskFile
from triode.actors.batch.workers import run_child, spread_when_busy
from triode.pipeline.batch.runs import BatchOptions, Outcome, Run, runs_of, still_to_do
from triode.pipeline.batch.scores import scores_by_variant
from triode.pipeline.batch.tasks import TaskReader, Template
from triode.pipeline.config.settings import Caller
from triode.ui.batch.dispatch import Dispatcher, Limits, Progress, say
from triode.ui.batch.remote import attach_worker
from triode.ui.batch.worker import WorkerPool
from triode.ui.cli import batch_worker
from triode.ui.cli.printing import echo


class Batch(Struct, frozen=True, kw_only=True):
    caller: Caller
    terms: BatchOptions
    limits: Limits
    tasks: Path
    out: Path
    template: Template | None
    variants: dict[str, str]  # Each with its model, in words.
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
                say("Stopping. The same command goes on from here.")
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
            say(f"These columns are not used: {', '.join(sorted(reader.unused_columns))}.")

        def runs() -> Iterator[Run]:
            return (run for task in tasks for run in runs_of(task, batch.variants, batch.repeats))

        with open_output(batch.out, batch.caller.home) as output:
            output.claim(batch.variants, may_differ=batch.retry_failed)
            to_do = still_to_do(output, batch.retry_failed)
            if total := sum(map(to_do, runs())):
                say(f"{total:,} to run. Each starts from a commit, without uncommitted changes.")
            left, limit = await _dispatch(batch, filter(to_do, runs()), total, output)
            wanted = {(*run.key, run.task.digest) for run in runs()}
            broken = _sum_up(
                lambda: (o for o in output if (*o.key, o.task_digest) in wanted), batch
            )
    if left:
        why = f"The batch reached its {limit}. " if limit else ""
        say(f"{why}{left:,} still to run; the same command goes on from here.")
    return 3 if left and limit else int(bool(left or broken))


async def _dispatch(
    batch: Batch, runs: Iterator[Run], total: int, output: OutputFolder
) -> tuple[int, str | None]:
    """Returns how many runs are left, and the limit that was met."""
    if not total:
        return 0, None
    with closing(Progress(total)) as progress:
        async with _open_crews(batch) as crews:
            dispatcher = Dispatcher(crews, output, progress, batch.limits)
            await dispatcher.run(runs)
    return total - progress.done, dispatcher.limit_met


@asynccontextmanager
async def _open_crews(batch: Batch) -> AsyncIterator[WorkerPool]:
    crews = WorkerPool()
    take_on = partial(attach_worker, crews, batch.terms)
    if batch.scheduler:
        from triode.actors.batch.cluster import Cluster

        cluster = Cluster(batch_worker.work, take_on, say)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(cluster.tend, batch.scheduler)
            yield crews
            nursery.cancel_scope.cancel()
        return
    child = partial(run_child, batch.caller, batch_worker.__name__, take_on)
    async with batch_worker.open_workshop(batch.terms) as own, trio.open_nursery() as nursery:
        if batch.processes is None:
            nursery.start_soon(spread_when_busy, child, batch.limits.jobs)
        for _ in range(1, batch.processes or 1):
            nursery.start_soon(child)
        with crews.including(own):
            yield crews
        nursery.cancel_scope.cancel()


def _sum_up(outcomes: Callable[[], Iterable[Outcome]], batch: Batch) -> int:
    """Returns how many runs ended in an error."""
    statuses = Counter(outcome.status for outcome in outcomes())
    counts = ", ".join(f"{count:,} {status}" for status, count in sorted(statuses.items()))
    echo(f"{batch.out / RESULTS}: {counts or 'no results'}")
    for variant, score in scores_by_variant(outcomes()).items():
        figures = ", ".join(f"{name} {value}" for name, value in score.describe().items())
        echo(f"{variant}: {figures}")
    return statuses["failed"] + statuses["error"]
