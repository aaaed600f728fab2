"""What the model is told, and that it only ever grows."""

from itertools import pairwise

from tests.support.model import say, think
from tests.support.model.calls import run


def assert_only_grows(requests):
    for earlier, later in pairwise(requests):
        assert later.body["input"][: len(earlier.body["input"])] == earlier.body["input"]
        assert (later.instructions, later.tools) == (earlier.instructions, earlier.tools)


def test_layers_come_in_a_stable_order(harness, model):
    deep = harness.work / "a" / "b"
    deep.mkdir(parents=True)
    (harness.home / "AGENTS.md").write_text("OWN")
    (harness.work / "AGENTS.md").write_text("\ufeffROOT\r\n")
    (harness.work / "CLAUDE.md").write_text("SHADOWED")
    (harness.work / "a" / "CLAUDE.md").write_text("MIDDLE")
    (deep / "agents.md").write_text("NEAREST")
    model.script("ok")
    harness.exec("-C", deep, "-c", "developer_instructions=DEVELOPER", "PROMPT")
    text = model.requests[0].text
    marks = ["DEVELOPER", "OWN", "ROOT", "MIDDLE", "NEAREST", f"cwd: {deep}", "Sandbox:", "PROMPT"]
    assert sorted(marks, key=text.index) == marks
    assert "SHADOWED" not in text and "\ufeff" not in text and "\r" not in text


def test_over_budget_the_nearest_file_is_kept_and_both_sides_are_told(harness, model):
    (harness.work / "AGENTS.md").write_text("x" * 33 * 1024)
    (harness.work / "sub").mkdir()
    (harness.work / "sub" / "AGENTS.md").write_text("MARKER")
    model.script("ok")
    done = harness.exec("-C", "sub", "hi")
    assert "MARKER" in model.requests[0].text
    assert "truncated" in model.requests[0].text and "truncated" in done.stderr


def test_a_linked_agents_file_cannot_carry_off_a_key(harness, model):
    (harness.user_home / ".ssh").mkdir()
    (harness.user_home / ".ssh" / "id").write_text("SECRET")
    (harness.work / "AGENTS.md").symlink_to(harness.user_home / ".ssh" / "id")
    model.script("ok")
    assert "AGENTS.md" in harness.exec("hi").stderr
    assert "SECRET" not in model.requests[0].text


def test_a_resumed_thread_adds_nothing_but_its_prompt(harness, model):
    odd = "line\u2028para\u2029next\x85end"
    model.script([think("Hm"), run("echo 1")], say(odd), "two")
    harness.exec(odd)
    harness.run("exec", "resume", "--last", "again")
    assert_only_grows(model.requests)
    assert len(model.requests[2].body["input"]) == len(model.requests[1].body["input"]) + 2
    assert model.requests[2].texts("assistant") == [odd]
    assert "\u2028" not in harness.transcripts()[0].read_text()


def test_later_turns_append_only_what_changed(harness, model):
    (harness.work / "AGENTS.md").write_text("FIRST")
    model.always("ok")
    harness.exec("one")
    (harness.work / "AGENTS.md").write_text("SECOND")
    harness.run("exec", "resume", "--last", "-m", "other", "two")
    harness.run("exec", "-s", "read-only", "resume", "--last", "three")
    assert_only_grows(model.requests)
    first, second, third = (request.texts("developer", "user") for request in model.requests)
    switch, rules, _ = second[len(first) :]
    assert "other" in switch and "SECOND" in rules
    permissions, _ = third[len(second) :]
    assert "read-only" in permissions
    assert model.requests[2].body["model"] == "other"


def test_instructions_are_the_configs_else_the_threads(harness, model):
    (harness.work / "base.md").write_text("FROM FILE")
    model.always("ok")
    harness.exec("-c", "model_instructions_file=base.md", "one")
    harness.run("exec", "resume", "--last", "two")
    harness.run("exec", "resume", "--last", "-c", "instructions=NEW", "three")
    assert [request.instructions for request in model.requests] == ["FROM FILE", "FROM FILE", "NEW"]


def test_full_access_is_not_restored_by_a_resume(harness, model):
    model.always("ok")
    harness.run("exec", "--dangerously-bypass-approvals-and-sandbox", "one")
    assert "read-only" in harness.run("exec", "resume", "--last", "two").stderr


def test_a_plain_turn_imports_no_feature_that_is_not_in_use(harness, model):
    model.script(run("echo hi"), "ok")
    done = harness.exec("hi", env=harness.env | {"PYTHONPROFILEIMPORTTIME": "1"})
    loaded = {line.rpartition("|")[2].strip() for line in done.stderr.split("\n")}
    assert "triode.actors.tool_pool" in loaded
    unused = {f"triode.pipeline.{name}" for name in ("hooks", "mcp", "plugins", "skills")}
    assert unused.isdisjoint(loaded)
