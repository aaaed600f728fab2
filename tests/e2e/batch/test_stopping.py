import shutil
import signal
import subprocess
import sys
import threading
import time

import pytest

from tests.support.batch import obey
from tests.support.harness import TRIODE
from tests.support.model import cut, http_error, usage
from tests.support.waiting import PATIENCE, wait_until


def with_two_that_wait(batch, harness):
    """Returns the file that lets them end."""
    go = harness.folder / "go"
    waiting = [{"prompt": f"test -e {go} || sleep 300 # {n}"} for n in range(2)]
    batch.write({"prompt": "echo first"}, {"prompt": "echo second"}, *waiting)
    return go


def test_a_killed_batch_goes_on_with_only_what_is_unfinished(batch, harness):
    go = with_two_that_wait(batch, harness)
    with batch.start("--processes", "2") as process:
        wait_until(lambda: len(batch.lines()) == 2 and len(harness.processes("sleep")) == 2)
        assert "another batch" in batch.run(code=1).stderr
        process.kill()
    wait_until(lambda: not harness.processes())
    with (batch.out / "results.jsonl").open("a") as results:
        results.write('{"format":1,"id":"3","sta')
    go.touch()
    batch.run()
    assert sorted(batch.results()) == ["1", "2", "3", "4"]
    assert len(batch.prompts()) == 6

    batch.write({"prompt": "echo first"}, {"prompt": "echo changed"})
    batch.run()
    assert batch.prompts()[6:] == ["echo changed"]
    assert "changed" in batch.results()["2"]["answer"]


def test_ctrl_c_ends_the_running_tasks_and_records_none_of_them(batch, harness):
    with_two_that_wait(batch, harness)
    with batch.start() as process:
        wait_until(lambda: len(batch.lines()) == 2 and len(harness.processes("sleep")) == 2)
        process.send_signal(signal.SIGINT)
        assert process.wait(PATIENCE) == 130
    assert not harness.processes("sleep")
    assert sorted(batch.results()) == ["1", "2"]


@pytest.mark.parametrize("flags", [(), ("-m", "second")], ids=["in place", "scored apart"])
def test_interrupted_retries_go_on_and_give_no_run_an_extra_try(batch, harness, flags):
    hold = harness.folder / "hold"
    quick, slow = "echo quick", f"test ! -e {hold} || sleep 300"
    batch.write(*({"prompt": prompt, "check": "false"} for prompt in (quick, slow)))
    batch.run()
    hold.touch()
    with batch.start("--retry-failed", *flags) as process:
        wait_until(lambda: len(batch.lines()) == 3 and harness.processes("sleep"))
        process.send_signal(signal.SIGINT)
        assert process.wait(PATIENCE) == 130
    hold.unlink()

    def report():
        return harness.run("report", batch.out, "--markdown", "-").stdout

    assert ("has 1 of 2 runs" if flags else "yet to try 1 of the failed runs") in report()
    batch.run("--retry-failed", *flags)
    assert batch.prompts()[4:] == [slow]
    assert "unfinished" not in report().lower()

    batch.run("--retry-failed", *flags)
    assert sorted(batch.prompts()[5:]) == [quick, slow]


def test_the_batchs_limits_hold_across_commands(batch, harness, model):
    harness.configure("models.scripted.price = { input = 1000, output = 0 }")
    model.always(["Done.", usage(input=1000)])
    batch.write(*({"prompt": f"task {n}"} for n in range(9)))
    for limit in (["--total-cost", "2.5"], ["--total-tokens", "3000"]):
        assert f"reached its {limit[0]}" in batch.run("-j", "1", *limit, code=3).stderr
        assert len(model.requests) == 3
    assert [line["cost"] for line in batch.lines()] == [1, 1]


def test_a_bad_key_stops_the_batch_and_counts_against_no_task(batch, model):
    model.always(http_error(401, "bad key"))
    batch.write(*({"prompt": f"task {n}", "check": "true"} for n in range(30)))
    assert "bad key" in batch.run("-j", "2", code=1).stderr
    assert batch.lines() == []
    assert len(set(batch.prompts())) < 10


def test_a_spent_quota_says_to_run_the_command_again(batch, model):
    model.always(http_error(429, "No quota left", "insufficient_quota"))
    batch.write({"prompt": "true"})
    assert (
        "No quota left. Add credit or wait for the quota to renew, then run the same command again."
    ) in batch.run(code=1).stderr


def test_a_pause_names_the_provider_once(batch, harness, model):
    model.always(http_error(429, "slow down", headers={"retry-after": "500"}))
    batch.write({"prompt": "true"})
    with batch.start() as process:
        wait_until(lambda: list(harness.home.glob("pauses/[!.]*")))
        process.terminate()
    with batch.start() as process:
        line = next(line for line in process.stderr if "for a pause" in line)
        process.terminate()
    assert line == "Retrying scripted: The provider asked for a pause.\n"


SIGNAL_WHILE_WORKERS_CLOSE = """
import contextlib, signal, sys, trio
from triode.__main__ import main
from triode.ui.cli import batch_run

@contextlib.asynccontextmanager
async def closing_slowly(*arguments, open_workers=batch_run._open_workers):
    async with open_workers(*arguments) as pool:
        yield pool
    signal.raise_signal(signal.SIGTERM)
    with contextlib.suppress(trio.Cancelled):  # As a shielded clean-up would.
        await trio.sleep_forever()

batch_run._open_workers = closing_slowly
sys.exit(main())
"""


def test_retries_that_are_stopped_at_their_very_end_are_not_begun_again(batch, harness):
    batch.write({"prompt": "true", "check": "false"})
    batch.run()
    flags = ["batch", batch.file, "--out", batch.out, "--retry-failed"]
    command = [sys.executable, "-c", SIGNAL_WHILE_WORKERS_CLOSE, *flags]
    run = subprocess.run(
        command, cwd=harness.work, env=harness.env, capture_output=True, text=True, timeout=PATIENCE
    )
    assert "The same command goes on from here" in run.stderr
    assert run.returncode == 128 + signal.SIGTERM
    assert [len(line["retries"]) for line in batch.lines()] == [1]
    batch.run("--retry-failed")
    assert batch.prompts() == ["true", "true"]


def test_a_pause_that_one_process_is_told_of_holds_for_the_other(batch, harness, model):
    """The first task's command waits until the second, in the child, has been told to pause."""
    told, early = [], []

    def reply(request):
        if not told and request.texts("user")[-1] == "true":
            told.append(time.time())
            return http_error(429, "slow down", headers={"retry-after": "1"})
        if told and request.outputs and time.time() < told[0] + 1:
            early.append(request)
        return obey(request)

    model.always(reply)
    go, joined = harness.folder / "go", harness.folder / "joined"
    wait = "until test -e {}; do sleep 0.02; done".format
    batch.write({"prompt": wait(go)}, {"prompt": wait(joined)}, {"prompt": "true"})
    with batch.start("-j", "2", "--processes", "2") as process:
        wait_until(
            lambda: len(list(harness.home.glob("batch/*"))) == 2 and len(model.requests) == 2
        )
        time.sleep(0.5)  # For the child to report. If it is late, the test merely shows less.
        joined.touch()
        wait_until(lambda: list(harness.home.glob("pauses/[!.]*")))
        go.touch()
        assert process.wait(PATIENCE) == 0
    assert told
    assert not early


def test_a_storm_of_rate_limits_costs_no_task(batch, harness, model):
    """The provider takes two sessions at a time, and a session gets only one retry."""
    harness.configure(request_max_retries=1)
    admitted, lock = set(), threading.Lock()

    def reply(request):
        with lock:
            prompt = request.texts("user")[-1]
            if prompt not in admitted and len(admitted) == 2:
                return http_error(429, "slow down", headers={"retry-after-ms": "20"})
            (admitted.discard if request.outputs else admitted.add)(prompt)
        return obey(request)

    model.always(reply)
    batch.write(*({"prompt": f"echo {n}"} for n in range(16)))
    batch.run("-j", "16")
    assert [line["status"] for line in batch.results().values()] == ["completed"] * 16
    assert len(batch.prompts()) > 16


def test_results_are_not_credited_to_instructions_that_were_edited_since(batch, harness):
    (harness.home / "terse.config.toml").write_text('model_instructions_file = "terse.md"')
    (harness.home / "terse.md").write_text("Be brief.")
    batch.write({"prompt": "true"})
    batch.run("--variant", "terse")
    batch.run("--variant", "terse")
    (harness.home / "terse.md").write_text("Be very brief.")
    assert "holds results of" in batch.run("--variant", "terse", code=1).stderr


@pytest.mark.parametrize("outage", [http_error(503, "overloaded"), cut()], ids=["503", "cut"])
def test_a_providers_outage_counts_against_no_task(batch, harness, model, outage):
    harness.configure(request_max_retries=0, stream_max_retries=0)
    model.always(outage)
    batch.write({"prompt": "touch made", "check": "test -e made"})
    assert "1 still to run" in batch.run(code=1).stderr
    assert not batch.lines()
    model.always(obey)
    assert "passed 1 of 1" in batch.run().stdout


def test_a_full_disk_counts_against_no_task(batch, harness):
    if not (bwrap := shutil.which("bwrap")):
        pytest.skip("bubblewrap is not installed")
    fill = "head -c 9M /dev/urandom > big"
    batch.write({"prompt": fill}, {"prompt": "true", "check": fill})
    (copies := harness.home / "batch").mkdir()
    small_disk = [bwrap, "--dev-bind", "/", "/", "--size", str(2**23), "--tmpfs", copies]
    command = [*small_disk, TRIODE, "batch", batch.file, "--out", batch.out, "-j1"]
    run = subprocess.run(
        command, cwd=harness.work, env=harness.env, capture_output=True, text=True, timeout=PATIENCE
    )
    assert "left for next time" in run.stderr
    assert "No space left" in run.stderr
    assert not batch.lines()
