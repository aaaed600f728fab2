"""The API as a program of its own uses it."""

import re
import signal
import subprocess
import sys
from pathlib import Path

from tests.support.model import call
from tests.support.model.calls import run
from tests.support.waiting import PATIENCE, wait_until

MANUAL = Path(__file__).parents[3] / "docs" / "python-api.md"


def python(harness, source):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen(
        [sys.executable, "-c", source], cwd=harness.work, env=harness.env, **pipes
    )


def test_the_manuals_examples_run(harness, model):
    def reply(request):
        if "format" in request.body.get("text", {}):
            return '{"safe": true, "reasons": ["no keys"]}'
        wants_ticket = "ticket" in request.tools and not request.outputs
        return call("ticket", number=7) if wants_ticket else "Done."

    model.always(reply)
    harness.git("commit", "-q", "--allow-empty", "-m", "Start")
    examples = re.findall(r"```python\n(.*?)```", MANUAL.read_text(), re.DOTALL)
    source = f"for example in {examples!r}: exec(example, {{'__name__': '__main__'}})"
    stdout, stderr = python(harness, source).communicate(timeout=PATIENCE)
    assert stderr == ""
    assert "True ['no keys']" in stdout
    assert stdout.count("TokenCounts") == 2
    assert "completed" in stdout
    assert "True [(" in stdout
    assert any("off by one" in "".join(request.outputs) for request in model.requests)


def test_importing_the_package_loads_nothing_else(harness):
    source = "import sys; before = {*sys.modules}; import triode; print({*sys.modules} - before)"
    assert python(harness, source).communicate(timeout=PATIENCE) == ("{'triode'}\n", "")


def test_ctrl_c_interrupts_a_blocking_run_cleanly(harness, model):
    model.script(run("sleep 300"))
    source = "import triode\ntry: triode.run('Wait.')\nexcept KeyboardInterrupt: print('stopped')"
    program = python(harness, source)
    wait_until(lambda: harness.processes("sleep"))
    program.send_signal(signal.SIGINT)
    assert program.communicate(timeout=PATIENCE) == ("stopped\n", "")
    assert b'"interrupted"' in harness.transcripts()[0].read_bytes()
