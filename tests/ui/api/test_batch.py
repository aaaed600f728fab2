import asyncio

import pytest

import triode
from tests.support.batch import Batch
from tests.support.waiting import wait_until


def test_a_cancelled_batch_leaves_nothing_running_and_a_later_call_goes_on(harness, monkeypatch):
    batch, go, progress = Batch(harness), harness.folder / "go", []
    monkeypatch.chdir(harness.folder)
    prompts = {"quick": "echo two >a.txt", "slow": f"test -e {go} || sleep 300"}
    rows = [{"id": id, "prompt": prompt, "repo": "work"} for id, prompt in prompts.items()]
    options = {"env": harness.env, "check": "grep two a.txt", "config": {"instructions": "Bé."}}

    async def cancelled():
        task = asyncio.create_task(triode.batch_async(rows, "out", jobs=1, **options))
        await asyncio.to_thread(wait_until, lambda: task.done() or harness.processes("sleep"))
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
        assert not harness.processes("sleep")

    asyncio.run(cancelled())
    go.touch()
    result = triode.batch(rows, "out", on_progress=progress.append, **options)
    assert {run.id: run.passed for run in result.runs} == {"quick": True, "slow": False}
    assert result.finished and result.folder == batch.out and result.tokens
    assert batch.prompts().count(prompts["quick"]) == 1
    assert any("slow" in line for line in progress)
    assert "Bé." in harness.model.requests[0].body["instructions"]


def test_a_mistake_is_raised_in_the_commands_words(harness):
    out = harness.folder / "out"
    with pytest.raises(triode.TriodeError, match=r"No such option.*--job\b"):
        triode.batch([{"prompt": "Hi"}], out, env=harness.env, job=2)
    with pytest.raises(triode.TriodeError, match="at least one task"):
        triode.batch([], out, env=harness.env)
