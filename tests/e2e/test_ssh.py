"""A thread whose commands and edits run on another machine."""

import pytest

from tests.support.model import call
from tests.support.model.calls import patch, run
from tests.support.sshd import open_box


@pytest.fixture
def box(harness):
    with open_box(harness) as box:
        yield box


def test_smoke(harness, model, box):
    (box.work / "a.txt").write_text("one\n")
    model.script(run("pwd; echo b > b.txt"), patch("*** Update File: a.txt\n@@\n-one\n+two"), call("read_file", file_path="a.txt"), "Done.")
    print(harness.exec("--env", box.address, "Work.").stderr)
    print(model.requests[-1].outputs, model.requests[0].texts("user"))
    print(harness.run("threads", "export", "last", "--patches"))
    print(harness.run("undo"))
    print(harness.run("redo"))
    assert 0
