import itertools
import os
import time

import pytest
import trio

from triode.actors.batch.processes import add_processes_when_busy


@pytest.mark.parametrize(("cpu_per_look", "jobs", "children"), [(0.2, 9, 0), (2, 9, 3), (2, 2, 1)])
async def test_a_batch_takes_more_cores_only_while_it_fills_its_own(
    autojump_clock, monkeypatch, cpu_per_look, jobs, children
):
    monkeypatch.setattr(time, "thread_time", itertools.count(step=cpu_per_look).__next__)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(4), raising=False)
    monkeypatch.setattr(os, "cpu_count", lambda: 4)
    started = []

    async def child():
        started.append(None)
        await trio.sleep_forever()

    with trio.move_on_after(60):
        await add_processes_when_busy(child, jobs)
    assert len(started) == children
