"""An unexpected exception is reported, and costs as little as it can."""

import re
import subprocess

import mcp
import pytest

from tests.support.batch import Batch
from tests.support.harness import TRIODE
from tests.support.model import say
from tests.support.model.calls import run
from tests.support.rpc import Refused, over_stdio, serving
from tests.support.terminal_user import TerminalUser
from tests.support.trees import write

PLANT = """
import pkgutil
owner, _, name = {target!r}.rpartition(".")
owner = pkgutil.resolve_name("triode." + owner)
real = getattr(owner, name)

def broken(*arguments, **options):
    if {trigger!r} in repr(arguments):
        raise KeyError("planted")
    return real(*arguments, **options)

setattr(owner, name, broken)
"""
WRITER = "actors.storage.store.TranscriptFile.add"


@pytest.fixture
def plant(harness):
    """Makes a function of triode raise if its arguments hold the trigger. Returns the message."""
    log = harness.home / "log/triode.log"

    def plant(target, trigger=""):
        write(
            harness.folder / "site/sitecustomize.py", PLANT.format(target=target, trigger=trigger)
        )
        harness.env["PYTHONPATH"] = str(harness.folder / "site")
        return f"Internal error in triode (KeyError: 'planted'). The details are in {log}."

    yield plant
    assert "KeyError: 'planted'" in log.read_text()
    log.unlink()


@pytest.mark.parametrize(
    "target",
    [
        "actors.tools.toolbox.Toolbox.resolve",
        "actors.sandbox.sandbox.Sandbox._prepare",
        "actors.sandbox.sandbox.Sandbox._clean_up",
        "actors.sandbox.supervisor.Supervisor._handle_report",
        "actors.sandbox.pool.SupervisorPool.release",
        "actors.tools.jobs.Capture.add",
        "actors.undo.recorder.TurnRecorder.finish",
        "actors.extensions.base.Extension.end_turn",
        "actors.extensions.base.Extension.close",
        "actors.turn.rewind.recover",
    ],
)
def test_a_fault_beside_the_turn_is_told_and_the_answer_stands(harness, model, plant, target):
    message = plant(target)
    model.script(run("echo hello"), say("Done."))
    done = harness.exec("Go.", code=1)
    assert done.stdout == "Done.\n" and message in done.stderr


@pytest.mark.parametrize(
    ("target", "trigger"),
    [
        ("actors.turn.response.Response._record_message", ""),
        ("actors.turn.loop._begin_turn", ""),
        ("actors.session.run_compactor", ""),
        (WRITER, "Go."),
        (WRITER, "Done."),
    ],
)
def test_a_fault_in_the_turn_or_the_session_fails_it_with_the_cause(
    harness, model, plant, target, trigger
):
    message = plant(target, trigger)
    model.script(say("Done."))
    done = harness.exec("Go.", code=1)
    assert message in done.stderr and "interrupted" not in done.stderr


def test_a_failed_session_costs_no_other_thread_and_can_be_resumed(harness, model, plant):
    message = plant(WRITER, "Fatal.")
    model.script("Fatal.", "Fine.", "Back.")
    with serving(harness, "unix") as server:
        client = server.client()
        failing, other = client.thread(), client.thread()
        turn = client.turn(failing)
        assert turn["status"] == "failed" and message in turn["error"]["message"]
        with pytest.raises(Refused, match="resume it to go on"):
            client.start(failing)
        assert client.turn(other)["status"] == "completed"
        client.call("thread/resume", threadId=failing)
        assert client.turn(failing)["status"] == "completed"


def test_a_fault_in_one_connection_costs_only_that(harness, plant):
    message = plant("pipeline.protocol.jsonrpc.parse", "Fatal.")
    with serving(harness, "unix") as server:
        dropped, other = server.client(), server.client()
        dropped.ask("Fatal.")
        assert dropped.read()["error"]["message"] == message
        assert other.thread()


def test_the_terminal_shows_a_fault_and_goes_on(harness, model, plant):
    plant("ui.chat.state.Chat._complete", "Fatal.")
    model.script("Fatal.", "Fine.")
    with TerminalUser(harness) as terminal_user:
        terminal = terminal_user.open()
        terminal.turn("One")
        terminal.see("Internal error in triode")
        terminal.turn("Two")
        terminal.quit()


async def test_an_mcp_caller_is_told_of_a_fault_with_the_answer_or_in_its_place(
    harness, model, plant
):
    message = plant("actors.undo.recorder.TurnRecorder.finish")
    model.script("Done.")
    program = mcp.StdioServerParameters(
        command=TRIODE, args=["mcp-server"], env=harness.env, cwd=harness.work
    )
    async with mcp.Client(program) as client:
        result = await client.call_tool("triode", {"prompt": "Go."})
    assert result.structured_content["content"] == "Done." and message in result.content[1].text
    plant(WRITER, "Go.")
    async with mcp.Client(program) as client:
        result = await client.call_tool("triode", {"prompt": "Go."})
    assert result.is_error and message in result.content[0].text


def test_an_editor_is_told_of_a_failed_session(harness, model, plant):
    message = plant(WRITER, "Done.")
    model.script("Done.")
    with harness.start("acp", stdin=subprocess.PIPE, encoding=None, bufsize=0) as process:
        editor = over_stdio(process)
        editor.call("initialize", protocolVersion=1)
        session = editor.call("session/new", cwd=str(harness.work), mcpServers=[])
        with pytest.raises(Refused, match=re.escape(message)):
            editor.call("session/prompt", **session, prompt=[{"type": "text", "text": "Go."}])


@pytest.mark.parametrize("target", [WRITER, "actors.tools.toolbox.Toolbox.resolve"])
def test_a_batch_does_not_score_a_fault_against_the_model(harness, plant, target):
    batch, message = Batch(harness), plant(target, "touch fatal")
    tasks = ({"id": n, "prompt": f"touch {n}", "check": f"test -f {n}"} for n in ("fatal", "fine"))
    batch.write(*tasks)
    batch.run(code=1)
    fatal, fine = batch.results()["fatal"], batch.results()["fine"]
    assert (fatal["status"], fatal["passed"], fine["passed"]) == ("error", None, True)
    assert message in fatal["error"]
