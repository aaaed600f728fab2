"""Reads the progress of batches from their output folders, since they run outside the server."""

from collections import Counter, defaultdict, deque
from functools import lru_cache
from pathlib import Path

import trio
from msgspec.structs import replace

from triode.actors.batch.output import PLAN, RESULTS, Results, is_being_written, known_outputs
from triode.actors.server.connection import Connection, Handlers
from triode.pipeline.batch.runs import Outcome, Spent
from triode.pipeline.batch.scores import in_order
from triode.pipeline.batch.summary import cause_of, result_of
from triode.pipeline.errors import TriodeError, explained
from triode.pipeline.protocol.batches import BatchList, BatchProgress, EndedRun, VariantProgress
from triode.pipeline.protocol.requests import Page

_LATEST_BATCHES, _LATEST_RUNS = 100, 5


async def list_batches(connection: Connection, _: BatchList) -> Page[BatchProgress]:
    home = connection.caller.home

    def read() -> Page[BatchProgress]:
        folders = known_outputs(home)[:_LATEST_BATCHES]
        return Page(tuple(_progress(folder, home) for folder in folders))

    return await trio.to_thread.run_sync(read, abandon_on_cancel=True)


def _progress(folder: Path, home: Path) -> BatchProgress:
    try:
        # This comes first, so that a batch which has just ended is not taken for a stopped one.
        running = is_being_written(folder, home)
        files = [file.stat() for name in (RESULTS, PLAN) if (file := folder / name).exists()]
        counted = _counted(folder, tuple((each.st_mtime_ns, each.st_size) for each in files))
        spent = Results(folder).spent()
    except (TriodeError, OSError) as error:
        return BatchProgress(str(folder), problem=str(explained(error)))
    return replace(
        counted,
        running=running,
        updated_at=int(max((each.st_mtime for each in files), default=0)),
        tokens=max(spent.tokens, counted.tokens),
        cost=max(spent.cost, counted.cost),
    )


@lru_cache(_LATEST_BATCHES)
def _counted(folder: Path, _version: object) -> BatchProgress:
    """A client asks every second, and most folders have not changed."""
    results, spent = Results(folder), Spent()
    counts: defaultdict[str, Counter[str]] = defaultdict(Counter)
    latest: deque[Outcome] = deque(maxlen=_LATEST_RUNS)
    for outcome in results:
        counts[outcome.variant][result_of(outcome)] += 1
        spent += Spent(outcome.tokens, outcome.cost or 0)
        latest.appendleft(outcome)
    planned = results.plan().runs
    variants = tuple(
        VariantProgress(name, max(planned.get(name, 0), counts[name].total()), dict(counts[name]))
        for name in in_order(planned, counts)
    )
    runs = tuple(EndedRun(*o.key, result_of(o), cause_of(o), o.seconds) for o in latest)
    return BatchProgress(
        str(folder), tokens=spent.tokens, cost=spent.cost, variants=variants, latest=runs
    )


HANDLERS: Handlers = {BatchList: list_batches}
