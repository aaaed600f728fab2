"""Hooks that were written for Claude Code see each file of a patch."""

import json

import pytest

from tests.support.extensions import Recorder, hook, specific, write_hooks
from tests.support.model.calls import edit, patch, run
from tests.support.trees import write

ENV_GUARD = """grep -q '"file_path":"[^"]*[.]env"' && { echo PROTECTED >&2; exit 2; }; exit 0"""
MIXED = patch(
    "*** Add File: new.py\n+x\n*** Delete File: gone.py\n"
    "*** Update File: from.py\n*** Move to: sub/../to.py\n-old\n+new"
)


@pytest.mark.parametrize("matcher", ["Edit|Write", None])
def test_a_file_guard_sees_every_way_to_a_file(harness, model, matcher):
    write(harness.work / ".env", "old\n"), write(harness.work / "a", "old\n")
    (harness.work / "link").symlink_to(".env")
    write_hooks(harness.home, PreToolUse=hook(ENV_GUARD, matcher))
    refused = [
        patch("*** Add File: b\n+x\n*** Update File: .env\n-old\n+new"),
        patch("*** Update File: a\n*** Move to: sub/.env"),
        patch("*** Update File: .env\n*** Move to: c"),
        patch("*** Delete File: .env"),
        edit("link", "old", "new"),
    ]
    model.script([*refused, edit("a", "old", "new")], "Done.")
    harness.exec("Go")
    assert ["PROTECTED" in each for each in model.requests[1].outputs] == [True] * 5 + [False]
    assert (harness.work / ".env").read_text() == "old\n" and not (harness.work / "b").exists()


def test_the_matcher_chooses_between_files_and_the_whole_patch(harness, model):
    write(harness.work / "gone.py", ""), write(harness.work / "from.py", "old\n")
    recorder = Recorder(harness)
    write_hooks(
        harness.home,
        PreToolUse=recorder.hook | {"matcher": "apply_patch|Edit|Write"},
        PostToolUse=recorder.hook | {"matcher": "Edit|Write"},
    )
    model.script(MIXED, "Done.")
    harness.exec("Go")
    [whole] = recorder.inputs("PreToolUse")
    assert (whole["tool_name"], list(whole["tool_input"])) == ("apply_patch", ["command"])
    added, moved = recorder.inputs("PostToolUse")
    assert (added["tool_name"], moved["tool_name"]) == ("Write", "Edit")
    command = whole["tool_input"]
    assert added["tool_input"] == command | {
        "file_path": f"{harness.work}/new.py",
        "content": "x\n",
    }
    texts = {"old_string": "old\n", "new_string": "new\n"}
    assert moved["tool_input"] == command | texts | {"file_path": f"{harness.work}/to.py"}


def test_if_chooses_the_files_of_a_patch_that_came_as_a_command(harness, model):
    write(harness.work / "sub/old", "")
    recorder = Recorder(harness)
    recorder.hook["hooks"][0]["if"] = "Edit(sub/*.py)"
    write_hooks(harness.home, PostToolUse=recorder.hook | {"matcher": "Edit"})
    text = "*** Begin Patch\n*** Add File: a.py\n+x\n*** Add File: b.md\n+x\n*** End Patch"
    model.script(run(f"cd sub && apply_patch <<EOF\n{text}\nEOF"), "Done.")
    harness.exec("Go")
    paths = [each["tool_input"]["file_path"] for each in recorder.inputs()]
    assert paths == [f"{harness.work}/sub/a.py"]


def test_an_allow_for_one_file_does_not_approve_the_others(harness, model):
    allow = json.dumps({"hookSpecificOutput": {"decision": {"behavior": "allow"}}})
    line = f"""grep -q '"file_path":"[^"]*[.]md"' && echo '{allow}'; exit 0"""
    write_hooks(harness.home, PermissionRequest=hook(line, "Write"))
    both = patch("*** Add File: ../a.md\n+x\n*** Add File: ../b.py\n+x")
    model.script(both, patch("*** Add File: ../c.md\n+x"), "Done.")
    harness.exec("Go")
    assert [path.name for path in harness.folder.glob("?.??")] == ["c.md"]


def test_a_rewritten_path_is_not_silently_ignored(harness, model):
    write_hooks(harness.home, PreToolUse=specific("Write", updatedInput={"file_path": "/other"}))
    model.script(patch("*** Add File: a\n+x"), "Done.")
    harness.exec("Go")
    assert "only through `command`" in model.requests[1].outputs[0]
