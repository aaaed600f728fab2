"""Hooks, servers, imports, goals and reviews, with the paths and code pages of Windows."""

import json
import os
from pathlib import Path

import pytest

from tests.support.extensions import hook, write_hooks
from tests.support.model import call
from tests.support.model.calls import patch
from tests.support.trees import write, write_tree
from tests.windows.test_tools import UNCONFINED, outputs
from tests.windows.test_turns import commit
from triode.actors.config.load import load_settings
from triode.actors.extensions.goals.watched import fingerprints
from triode.actors.sandbox.permissions import permissions_for
from triode.pipeline.hooks.condition import matches
from triode.pipeline.hooks.folders import Folders, normal
from triode.pipeline.hooks.hook import HookToolCall
from triode.pipeline.importing.claude import Translation

# It reads its input in the code page, as PowerShell and many other programs do.
GUARD = """
import json, sys
name = json.loads(sys.stdin.buffer.read().decode("cp437"))["tool_input"]["file_path"]
print(name, file=sys.stderr)
exit(2)
"""
SERVER = """
import json, os, sys
for line in sys.stdin:
    if "id" in (asked := json.loads(line)):
        text = f"{len(asked.get('params', {}).get('arguments', {}).get('word', ''))} "
        result = {
            "protocolVersion": "2025-06-18",
            "capabilities": {"tools": {}},
            "serverInfo": {"name": "s", "version": "1"},
            "tools": [{"name": "count", "inputSchema": {"type": "object"}}],
            "content": [{"type": "text", "text": text + os.getenv("APPDATA", "")}],
        }
        print(json.dumps({"jsonrpc": "2.0", "id": asked["id"], "result": result}), flush=True)
"""


@pytest.mark.parametrize(
    ("pattern", "name", "expected"),
    [
        ("src/**", r"src\a\b.py", True),
        ("src/**", r"SRC\b.py", None),
        ("src/*.py", r"src\a\b.py", False),
        (".env", r"sub\.env", True),
        (".env", r"D:\other\.env", None),
        ("//c/work/src/**", r"src\b.py", True),
        ("//d/work/src/**", r"src\b.py", False),
        ("C:/work/src/**", r"src\b.py", True),
        ("~/notes/**", r"~\notes\a.txt", True),
    ],
)
def test_a_hooks_condition_matches_a_path(pattern, name, expected):
    folders = Folders(Path(r"C:\work"), Path(r"C:\work"), Path(r"C:\me"), normal)
    read = HookToolCall(("Read", "read_file"), {"file_path": name})
    assert matches(f"Read({pattern})", read, folders) == {expected}


async def test_a_hook_and_a_server_get_any_letter(harness):
    guard = write(harness.user_home / "guard.py", GUARD)
    server = write(harness.user_home / "server.py", SERVER)
    fields = {"args": [str(guard)], "if": "Write(a/**)"}
    write_hooks(harness.home, PreToolUse=hook("python", "Write", **fields))
    harness.env["APPDATA"] = r"C:\roaming"
    harness.configure(
        f"mcp_servers.s = {{command = 'python', args = ['{server}'], required = true, "
        "startup_timeout_sec = 120}"
    )
    calls = patch("*** Add File: a/Ж🎉.txt\n+x"), call("mcp__s__count", word="Жé")
    blocked, counted = await outputs(harness, *calls, **UNCONFINED)
    assert blocked.endswith("a\\Ж🎉.txt") and not (harness.work / "a").exists()
    assert counted == r"2 C:\roaming"


def test_trust_is_read_as_codex_saves_it(harness):
    harness.configure(rf"projects.'\\?\{harness.work}'.trust_level = 'untrusted'")
    assert load_settings(harness.caller()).trust == "untrusted"


def test_claude_codes_denials_are_imported():
    found = Translation({}, with_keys=False, folder=Path(r"C:\me"))
    denied = ["Read(//d/keys/**)", r"Read(C:\private\**)", "PowerShell(git push *)"]
    found.add_settings({"permissions": {"deny": denied}})
    assert found.values["sandbox", "deny_read"] == ["D:/keys", "C:/private"]
    assert found.rules() == ['prefix_rule(pattern=["git", "push"], decision="forbidden")']


def test_a_goal_watches_tests_in_folders(harness):
    write_tree(harness.work, {"tests/data/a.txt": b"1", "src/a.py": b"1"})
    permissions = permissions_for(load_settings(harness.caller()), harness.user_home / "temp", ())
    assert [*fingerprints("Q:/python/python -m pytest tests", permissions)] == ["tests/data/a.txt"]


def test_a_review_needs_no_sandbox_and_hides_what_is_denied(harness, model):
    commit(harness, {"src/a.py": b"one\n", "src/gone.py": b"x\n", "src/hidden.txt": b"old\n"})
    write_tree(harness.work, {"src/a.py": b"two\n", "src/hidden.txt": b"private\n"})
    os.remove(harness.work / "src/gone.py")
    finding = {"priority": 1, "title": "Bad", "file": "src/gone.py", "line": 1, "body": "Why"}
    model.script(json.dumps({"findings": [finding], "summary": "One fault."}))
    done = harness.run("review", "--format", "json", "-c", "sandbox.deny_read=['src/hidden.txt']")
    task = model.requests[0].texts("user")[-1]
    assert "+two" in task and "private" not in task
    [found] = json.loads(done.stdout)["findings"]
    assert (found["path"], found["found"]) == ("src/gone.py", "file")
