"""A turn that spends too much, or gets nowhere, stops cleanly and can go on."""

import time

import pytest

from tests.support.embedded import drive
from tests.support.model import usage
from tests.support.model.calls import edit, run


def busy(request):
    return [run(f"echo {len(request.outputs)}"), usage(input=900, output=100)]


@pytest.mark.parametrize(
    ("flags", "key"),
    [
        (["--max-steps", "5"], "max_steps"),
        (["--max-tokens", "5000"], "max_tokens"),
        (["--max-cost", "0.0049", "-c", "models.scripted.price={input=1,output=1}"], "max_cost"),
    ],
)
def test_a_limit_warns_the_model_then_stops_with_code_3(harness, model, flags, key):
    model.always(busy)
    assert key in harness.exec(*flags, "go", code=3).stderr
    assert ["<limit>" in request.text for request in model.requests] == [False] * 4 + [True]
    model.always("done")
    assert harness.run("exec", "resume", "--last", "go on").stdout == "done\n"
    assert len(model.requests[-1].outputs) == 5


@pytest.mark.parametrize("jump", [10**6, -(10**6)])
async def test_a_jump_of_the_wall_clock_changes_no_limit_or_duration(
    harness, model, monkeypatch, jump
):
    def set_the_clock(request, now=time.time):
        monkeypatch.setattr(time, "time", lambda: now() + jump)
        return run("true")

    model.script(set_the_clock, "Done.")
    async with drive(harness, max_time=3600) as thread:
        turn = await thread.turn("go")
    assert turn.status == "completed" and 0 <= turn.duration_ms < abs(jump)


def test_the_time_limit_stops_a_running_command(harness, model):
    model.script(run("sleep 300", yield_time_ms=60_000))
    assert "max_time" in harness.exec("--max-time", "1", "go", code=3).stderr


def test_a_repeated_call_is_nudged_then_stopped(harness, model):
    model.always(run("seq 20000; false"))
    assert "repeated" in harness.exec("go", code=3).stderr
    assert ["<repeated_call>" in r.text for r in model.requests] == [False] * 3 + [True] * 7


def test_the_same_failure_after_each_new_edit_is_no_loop(harness, model):
    (harness.work / "f").write_text("0\n")
    model.script(*([edit("f", n, n + 1), run("false")] for n in range(12)), "done")
    harness.exec("go")
    assert "<repeated_call>" not in model.requests[-1].text


def test_usage_is_reported_by_thread_with_the_costliest_results(harness, model):
    spent = usage(input=1000, output=10, cached=400)
    model.script([run("seq 2000"), run("true"), spent], [spent])
    harness.exec("-c", "models.scripted.price={input=1000,output=0}", "count things")
    harness.run("threads", "fork", "last")
    lines = harness.run("usage").stdout.split("\n")
    assert lines[1].split()[2:] == ["2", "1,200", "800", "20", "$2.0000", "count", "things"]
    assert lines[2].split()[:2] == ["total", "2"]
    assert "seq 2000" in lines[6]
