"""Commands that flood their output, or reach for the user's terminal."""

import shutil

import pytest

from tests.support.harness import TRIODE
from tests.support.model.calls import run
from tests.support.rpc import serving
from tests.support.terminal import Terminal

FLOOD = "head -c 200000000 /dev/zero | tr '\\0' x"


def peak_memory(process):
    with open(f"/proc/{process.pid}/status") as status:
        return next(int(line.split()[1]) * 1024 for line in status if line.startswith("VmHWM"))


@pytest.mark.parametrize("stream", [1, 2])
def test_a_flood_costs_no_memory_and_an_endless_one_can_be_interrupted(harness, model, stream):
    floods = f"{FLOOD} >&{stream}; echo FAILED-7; exit 1", f"yes endless >&{stream}"
    limited, endless = (run(flood, yield_time_ms=300_000) for flood in floods)
    model.script(run("echo small"), "ok", limited, endless)
    with serving(harness, "stdio") as server:
        rpc = server.client()
        rpc.turn(thread := rpc.thread())
        before = peak_memory(server.process)
        turn = rpc.start(thread)
        rpc.next("item/commandExecution/outputDelta", lambda params: "endless" in params["delta"])
        rpc.call("turn/interrupt", threadId=thread, turnId=turn)
        assert rpc.end()["status"] == "interrupted" and not harness.processes("yes")
        assert peak_memory(server.process) - before < 20 * 2**20
    assert model.requests[-1].outputs[-1].endswith("FAILED-7\n[exit code 1]")


@pytest.mark.parametrize(
    "setting",
    ["sandbox.backend=auto", "sandbox.backend=landlock", "sandbox_mode=danger-full-access"],
)
def test_no_command_gets_the_terminal_that_triode_runs_in(harness, model, setting):
    harness.configure('sandbox_mode = "workspace-write"')
    harness.git("commit", "-q", "--allow-empty", "-m", "Start")
    harness.git("config", "core.pager", "sleep 300 #")
    asking = "echo $((6 * 7))-seized > /dev/tty; read line < /dev/tty"
    model.script([run("cat"), run(asking), run("git --paginate log --format=%s", tty=True)], "ok")
    with Terminal([TRIODE, "exec", "-c", setting, "go"], harness.env, harness.work) as terminal:
        assert terminal.exit_code() == 0
    cat, asked, log = model.requests[-1].outputs
    assert "session ID" not in cat + asked + log
    assert "/dev/tty" in asked and b"42-seized" not in terminal.output
    assert "Start" in log


def test_without_a_working_bubblewrap_the_repository_is_as_safe(harness, model):
    (programs := harness.folder / "bin").mkdir()
    (programs / "bwrap").symlink_to(shutil.which("false"))
    harness.env["PATH"] = f"{programs}:{harness.env['PATH']}"
    model.script(run("mkdir .triode; rm -rf .git"), "Done.")
    harness.exec("go")
    assert "The sandbox blocked writing" in model.requests[1].outputs[0]
    assert (harness.work / ".git/HEAD").exists() and not (harness.work / ".triode").exists()
