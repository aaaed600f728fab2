"""`triode exec --until`."""

from tests.support.harness import events_in
from tests.support.model import stall
from tests.support.model.calls import run
from tests.support.waiting import wait_until


def test_it_goes_on_until_the_check_passes(harness, model):
    (harness.work / "check.sh").write_text("test -f done || { echo 'no such file'; exit 1; }")
    model.script("It is done.", run("touch done"), "Now it is.")
    result = harness.exec("--until", "sh check.sh", "Make the file")
    assert result.stdout == "Now it is.\n" and "the check passed" in result.stderr
    assert result.stderr.index("It is done.") < result.stderr.index("[check]")
    assert "warning" not in result.stderr
    assert "no such file\n[exit code 1]" in model.requests[1].texts("user")[-1]


def test_rounds_without_progress_exit_3(harness, model):
    model.always("It is done.")
    result = harness.exec("--until", "false", code=3)
    assert "no progress" in result.stderr and not result.stdout and len(model.requests) == 3


def test_after_a_crash_it_goes_on_and_names_the_tests_that_changed(harness, model):
    (harness.work / "check.sh").write_text("exit 1")
    model.script(run("echo true > check.sh"), stall(), "It passes.")
    with harness.start("exec", "-s", "workspace-write", "--until", "sh check.sh", "Fix") as process:
        wait_until(lambda: len(model.requests) == 2)
        process.kill()
    result = harness.exec("--json", "resume", "--last")
    *_, goal, end = events_in(result.stdout)
    assert (goal["status"], goal["changed_tests"]) == ("complete", {"check.sh": "changed"})
    assert end["type"] == "turn.completed" and "check.sh (changed)" in result.stderr
