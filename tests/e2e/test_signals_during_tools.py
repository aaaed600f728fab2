"""A signal or a kill at the worst moment leaves the workspace and the thread whole."""

import os
import signal

import pytest

from tests.support.model.calls import escalated, patch, run
from tests.support.rpc import serving
from tests.support.waiting import PATIENCE, wait_until

SLEEPER = run("sleep 300", yield_time_ms=300_000)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_between_the_writes_of_a_patch_does_not_halve_it(harness, model, number):
    names = {f"{count:03}" for count in range(500)}
    adding = patch("\n".join(f"*** Add File: new/{name}\n+text" for name in sorted(names)))
    model.script([adding, SLEEPER], "ok")
    with harness.start("exec", "--json", "-s", "workspace-write", "go") as process:
        wait_until((harness.work / "new").exists)
        process.send_signal(number)
        process.communicate(timeout=PATIENCE)
    assert process.returncode == 128 + number
    assert set(os.listdir(harness.work / "new")) == names
    harness.run("exec", "resume", "--last", "again")
    assert model.requests[-1].outputs[0].startswith("A new/000\n")


def test_after_a_kill_a_finished_a_running_and_a_waiting_call_each_have_a_result(harness, model):
    model.script([run("echo finished"), SLEEPER, escalated("touch asked")], "ok")
    with serving(harness, "stdio", exit_code=-signal.SIGKILL) as server:
        rpc = server.client()
        thread = rpc.thread(approvalPolicy="on-request")
        rpc.start(thread)
        rpc.next("item/commandExecution/requestApproval")
        while not rpc.items("commandExecution"):
            rpc.read()
        wait_until(lambda: harness.processes("sleep"))
        server.process.kill()
    harness.run("exec", "resume", thread, "again")
    finished, running, waiting = model.requests[-1].outputs
    assert finished == "finished\n" and "Interrupted" in running and "Interrupted" in waiting
    assert not model.rejections and not (harness.work / "asked").exists()


@pytest.mark.parametrize("backend", ["bubblewrap", "landlock"])
def test_a_kill_leaves_no_stand_in_for_an_absent_protected_folder(
    harness, model, backend, bubblewrap
):
    (harness.work / ".git").rename(harness.work / "store")
    (harness.work / ".git").symlink_to("store")
    before = sorted(harness.work.rglob("*"))
    model.script(SLEEPER)
    flags = ["-s", "workspace-write", "-c", f"sandbox.backend={backend}"]
    with harness.start("exec", *flags, "go") as process:
        wait_until(lambda: harness.processes("sleep"))
        process.kill()
    harness.check_nothing_is_left()
    assert sorted(harness.work.rglob("*")) == before
