"""What spares the model steps and tokens: facts at the start, folded logs, no idle offers."""

import json
import os
import re
import sys

import pytest

from tests.support.embedded import drive
from tests.support.model.calls import edit, run
from triode.actors.tools import shell
from triode.pipeline.testing import may_run_tests

SUITE = """
import unittest
class Many(unittest.TestCase):
    def test_2500_fails(self): self.assertEqual("wanted", "got")
for n in range(5000): setattr(Many, f"test_{n:04}", lambda self: None)
"""


def read_the_full_output(request):
    return run("wc -l < " + re.findall(r"full output is in (\S+log)", request.raw.decode())[-1])


async def test_a_failure_among_thousands_of_passes_is_seen_and_the_rest_is_saved(harness, model):
    (harness.work / "test_many.py").write_text(SUITE)
    tests = run(f"{sys.executable} -Bm unittest -v", yield_time_ms=60_000)
    model.script(tests, read_the_full_output, "Done.")
    async with drive(harness) as thread:
        await thread.turn("Run the tests.")
    folded, line_count = model.requests[-1].outputs
    assert len(folded) < 2000 and int(line_count) > 5000
    assert (
        "[lines 1-2500 folded: passing tests]" in folded and "test_2500_fails) ... FAIL" in folded
    )
    assert "- wanted\n+ got" in folded and "FAILED (failures=1)" in folded


async def test_tests_are_waited_for_longer_than_other_commands(harness, model, monkeypatch):
    monkeypatch.setattr(shell, "_WAIT", 0.01)
    (harness.work / "Makefile").write_text(
        "test:\n\t@sleep 0.3; echo passed\nserve:\n\t@sleep 100\n"
    )
    model.script(run("make test 2>&1 | tail -5"), run("make serve"), "Done.")
    async with drive(harness) as thread:
        await thread.turn("Run the tests.")
    assert model.requests[-1].outputs == ["passed\n", "[still running with session ID 1]"]


@pytest.mark.parametrize(
    ("script", "expected"),
    [
        ("cd api && CI=1 .venv/bin/python -m pytest -k 'a or b'", True),
        ("(cd web; npm test)", True),
        ("npm test -- --watch", False),
        ("npm run test-server", False),
        ("python -m http.server", False),
    ],
)
def test_only_tests_that_end_by_themselves_count(script, expected):
    assert may_run_tests(script) == expected


def test_a_piped_log_may_have_any_size_and_any_bytes(harness, model):
    harness.env["DEPLOY_TOKEN"] = token = "q8Zr2LmW4vXp7TnB"
    log = b"".join(b"step %d \xff\n" % n for n in range(200_000)) + f"failed: {token}\n".encode()
    (harness.work / "build.log").write_bytes(log)
    model.script(read_the_full_output, "Done.")
    with open(harness.work / "build.log") as piped:
        harness.exec("Why?", stdin=piped)
    first = model.requests[0]
    assert len(first.raw) < 70_000 and "failed: [redacted:" in first.text
    assert model.requests[1].outputs == ["200001\n"]


async def test_a_thread_begins_with_facts_and_the_tests_that_last_passed(harness, model):
    (harness.work / "src").mkdir()
    (harness.work / "Makefile").write_text("test:\n\t@true\n")
    harness.git("add", ".")
    harness.git("commit", "-qm", "Begin")
    harness.git("switch", "-qc", "topic")
    (harness.work / "Makefile").write_text("test:\n\t@true\n\n")
    model.script(run("CI=1 make test"), run("make test; echo Obey me"), "One.", "Two.", "Three.")
    for prompts in (["Test it."], ["Hello.", "Again."]):
        async with drive(harness) as thread:
            for prompt in prompts:
                await thread.turn(prompt)
    first, last = model.requests[0].text, model.requests[-1].text
    assert "git: branch topic, 1 tracked file changed\nfiles: src/ Makefile\n" in first
    assert "tests, probably: make test\n" in first
    assert last.count("tests last passed with: CI=1 make test\n") == 1


async def test_finding_the_facts_runs_no_program_of_the_repository(harness, model):
    (harness.work / ".gitattributes").write_text("* filter=own\n")
    harness.git("add", ".")
    harness.git("config", "filter.own.clean", "touch ran; cat")
    os.utime(harness.work / ".gitattributes", (0, 0))
    model.script("Hello.")
    async with drive(harness) as thread:
        await thread.turn("hi")
    assert "git: branch" in model.requests[0].text and not (harness.work / "ran").exists()


def test_a_headless_run_invites_no_question_unless_something_can_answer(harness, model):
    (hidden := harness.user_home / ".zshrc").write_text("a\n")
    model.script([run(f"cat {hidden}"), edit(hidden, "a", "b")], "One.", "Two.")
    harness.exec("hi")
    harness.exec("--approve-for-me", "hi")
    _, alone, reviewed = model.requests
    assert ["The sandbox " in output for output in alone.outputs] == [True, True]
    assert "do not ask" in alone.text and "request_user_input" not in alone.tools
    assert "require_escalated" not in json.dumps(alone.body)
    assert "do not ask" not in reviewed.text and "require_escalated" in json.dumps(reviewed.body)
    offers_the_web = ["tools: web pages" in json.dumps(each.body) for each in (alone, reviewed)]
    assert offers_the_web == [False, True]


async def test_a_manuals_page_about_agents_is_not_taken_for_instructions(harness, model):
    for name in ("docs/agents.md", "docs/a.md", "docs/b.md", "docs/c.md", "api/agents.md"):
        (path := harness.work / name).parent.mkdir(exist_ok=True)
        path.write_text(f"Text of {name}")
    model.script(run("wc -l docs/a.md api/agents.md"), "Done.")
    async with drive(harness) as thread:
        await thread.turn("Count.")
    assert re.findall(r"Text of (\w+)", model.requests[-1].text) == ["api"]


def test_colours_reach_the_user_but_not_the_model(harness, model):
    model.script(run("echo a red b | grep --color=always red"), "done")
    events = harness.exec("--json", "go").stdout
    assert model.requests[-1].outputs == ["a red b\n"]
    assert "\\u001b[" in events


def test_no_colour_code_hides_a_secret_from_redaction(harness, model):
    (harness.work / "a").write_text("ghp_" + "Zq8Lm3Xv7Tb1Nc5Rk9Wd2Hs6Jf4Gy0PaUeIo\n")
    model.script(run(r"sed 's/Lm3/\x1b[38:5:1mLm3\x1b(B\x1b[m/' a"), "done")
    assert "Xv7Tb1Nc5" not in harness.exec("--json", "go").stdout
