"""A real Dask cluster on loopback. Each worker has a home, and so a key, of its own."""

import signal

import psutil

from tests.support.batch import obey
from tests.support.model import http_error
from tests.support.trees import write
from tests.support.waiting import PATIENCE, wait_until


def sleepers(worker):
    try:
        return [p for p in psutil.Process(worker.pid).children(True) if p.name() == "sleep"]
    except psutil.NoSuchProcess:  # One of them ended meanwhile.
        return []


def test_a_lost_workers_tasks_run_again_and_ctrl_c_reaches_the_rest(batch, harness, model, cluster):
    address, (lost, kept) = cluster
    (harness.home / "config.toml").unlink()
    go = harness.folder / "go"
    # Short tasks keep coming until both workers have joined and hold one.
    prompt = f"echo {{n}} > mine; sleep 0.3; while test -e {go}; do sleep 0.1; done"
    batch.write(
        *({"n": n, "repo": harness.work.as_uri(), "check": "test -s mine"} for n in range(200))
    )
    flags = ["--scheduler", address, "-j", "4", "--template", prompt]
    with batch.start(*flags) as process:
        wait_until(lambda: sleepers(lost) and sleepers(kept))
        go.touch()
        wait_until(lambda: len(harness.processes("sleep")) == 4 and sleepers(lost))
        lost.kill()
        wait_until(lambda: len(batch.prompts()) > len(set(batch.prompts())))
        go.unlink()
        again = {p.split()[1] for p in batch.prompts() if batch.prompts().count(p) > 1}
        wait_until(lambda: {str(int(n) + 1) for n in again} <= batch.results().keys())
        go.touch()
        wait_until(lambda: len(sleepers(kept)) == 4)
        process.send_signal(signal.SIGINT)
        assert process.wait(PATIENCE) == 130, process.stderr.read()
    assert not harness.processes("sleep")
    assert kept.poll() is None
    assert "queue_get" not in (harness.folder / "dask.log").read_text()
    assert {r.headers["authorization"] for r in model.requests} == {
        "Bearer key-one",
        "Bearer key-two",
    }
    for result in batch.results().values():
        assert result["passed"]
        assert (
            f"+{int(result['id']) - 1}\n" in (batch.out / result["id"] / "diff.patch").read_text()
        )
        assert (harness.home / "threads" / f"{result['thread_id']}.jsonl").exists()


def test_a_worker_that_differs_or_fails_is_named_and_left_out(batch, harness, model, cluster):
    flags, config = ("--scheduler", cluster[0]), harness.folder / "two/config.toml"
    write(harness.folder / "hidden/want", "two\n")
    task = {"prompt": "echo two > a.txt", "hidden": "hidden", "check": "cmp want a.txt"}
    usual = config.read_text()
    config.write_text(f'developer_instructions = "Be brief."\n{usual}')
    wait_until(lambda: (harness.folder / "dask.log").read_text().count("Registered to") == 2)
    batch.write(task, task)
    assert "left out, since its settings differ" in batch.run(*flags).stderr
    assert {r.headers["authorization"] for r in model.requests} == {"Bearer key-one"}

    config.write_text(usual)
    refusal = http_error(401, "bad key")
    model.always(lambda r: refusal if "two" in r.headers["authorization"] else obey(r))
    batch.write(*[task] * 6)
    assert "left out, since it failed where another did not" in batch.run(*flags).stderr
    assert [line["passed"] for line in batch.lines()] == [True] * 6
    assert any("bad key" in retry["reason"] for line in batch.lines() for retry in line["retries"])
