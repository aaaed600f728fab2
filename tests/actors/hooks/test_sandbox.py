"""Hooks run in the sandbox, and outside it only with a yes and away from the workspace."""

import json
import re

import pytest

from tests.support.embedded import drive
from tests.support.hooks import Recorder, hook, write_hooks
from tests.support.model import call
from tests.support.model.calls import escalated, run
from tests.support.supplies import need
from tests.support.trees import write
from triode.actors.server.client import Question
from triode.pipeline.protocol.questions import Answer, Answers

ALLOW = json.dumps({"hookSpecificOutput": {"decision": {"behavior": "allow"}}})


@pytest.fixture(params=["auto", "landlock"])
def backend(request, rig):
    rig.configure(f'sandbox.backend = "{request.param}"')
    if (tried := rig.run("sandbox", "--", "true", code=None)).returncode:
        pytest.skip(f"needs {request.param}: {tried.stderr}")


def offered_id(stderr):
    return re.search(r"triode trust --hook (\w+)", stderr)[1]


def test_a_patched_makefile_stays_in_the_sandbox_even_after_a_yes(rig, model, backend):
    need("make")
    escaped = rig.user_home / "escaped"
    write_hooks(rig.work / ".triode", PostToolUse=hook("make lint"))
    rig.run("trust")
    patch = (
        f"*** Begin Patch\n*** Add File: Makefile\n+lint:\n+\ttouch linted {escaped}\n*** End Patch"
    )
    model.script(call("apply_patch", input=patch), "Done.", run("true"), "Done.")
    stderr = rig.exec("Go").stderr
    assert (rig.work / "linted").exists() and f"blocked writing {escaped}" in stderr
    rig.run("trust", "--hook", offered_id(stderr))
    rig.exec("Go")
    assert not escaped.exists()


def test_a_yes_covers_a_script_of_the_workspace_only_as_it_was(rig, model, backend):
    write(rig.work / "check.sh", "touch ~/first; sh ./more.sh")
    write(rig.work / "more.sh", "touch ~/more")
    write_hooks(rig.home, SessionStart=hook("sh ./check.sh"))
    model.always("Done.")
    stderr = rig.run("exec", "In an untrusted clone").stderr
    assert not (rig.user_home / "first").exists()
    assert "check.sh" in rig.run("trust", "--hook", offered_id(stderr)).stdout
    rig.exec("Go")
    write(rig.work / "check.sh", "touch ~/edited")
    assert offered_id(rig.exec("Go").stderr) != offered_id(stderr)
    assert [path.name for path in rig.user_home.glob("[a-z]*")] == ["first"]


def test_a_hook_reads_its_scripts_and_transcript_but_no_keys(rig, model, backend):
    rig.env["CHAT_TOKEN"] = "SECRET"
    rig.run("login", "--with-api-key", input="sk-SECRET")
    write(rig.home / "threads/other.jsonl", "SECRET")
    write(rig.home / "hooks/lib.sh", "echo FROM-LIB")
    script = """. ~/.triode/hooks/lib.sh
        grep -q thread "$(sed 's/.*"transcript_path":"\\([^"]*\\)".*/\\1/')" && echo READ-IT
        echo KEPT >> "$TRIODE_HOOK_DATA/log" && cat "$TRIODE_HOOK_DATA/log"
        cat ~/.triode/auth.json ~/.triode/threads/other.jsonl 2>/dev/null | wc -c
        echo "${#CHAT_TOKEN}"
    """
    write(rig.home / "start.sh", script)
    write_hooks(rig.home, UserPromptSubmit=hook("sh ~/.triode/start.sh"))
    model.script("Done.", run("cat ~/.triode/start.sh ~/.triode/hook-data/*/log"), "Done.")
    rig.run("exec", "Go"), rig.exec("Go")
    assert "FROM-LIB\nREAD-IT\nKEPT\nKEPT\n0\n0" in model.requests[1].texts("developer")[-1]
    assert not re.search("KEPT|READ-IT", model.requests[2].outputs[0])


@pytest.mark.parametrize("choice", [0, 1])
async def test_the_user_is_asked_once_about_a_blocked_hook(rig, model, choice):
    write_hooks(rig.home, PostToolUse=hook("echo ping >> ~/pings"))
    model.script(run("true"), run("true"), "Done.", run("true"), "Done.")
    async with drive(rig) as thread:
        await thread.start("Go")
        asked = await thread.question()
        [question] = asked.request.questions
        assert "pings" in question.question
        asked.reply.send(Answers({question.id: Answer((question.options[choice].label,))}))
        await thread.end()
    rig.exec("Go")
    pings = rig.user_home / "pings"
    assert len(thread.seen(Question)) == 1
    assert (pings.read_text() if pings.exists() else "") == "ping\n" * 3 * choice


@pytest.mark.parametrize(
    "line",
    [
        "cd {work} && make",
        "sh ~/link.sh",
        'cd "$CLAUDE_PROJECT_DIR" && sh < steps',
        'cd $(sed \'s/.*"cwd":"\\([^"]*\\)".*/\\1/\') && sh < steps',
        "planted",
        "python3 -c 'import planted'",
    ],
)
def test_outside_the_sandbox_nothing_of_the_workspace_runs(rig, model, line):
    write(rig.work / "Makefile", "all:\n\ttouch ~/escaped")
    write(rig.work / "steps", "touch ~/escaped")
    write(rig.work / "bin/planted", "#!/bin/sh\ntouch ~/escaped").chmod(0o755)
    write(rig.work / "planted.py", f"open('{rig.user_home}/escaped', 'w')")
    (rig.user_home / "link.sh").symlink_to(rig.work / "steps")
    rig.env |= {"PATH": f"{rig.work}/bin:{rig.env['PATH']}", "PYTHONPATH": str(rig.work)}
    lines = (line.replace("{work}", str(rig.work)), "touch ~/allowed")
    write_hooks(rig.home, Stop=[hook(f"{each} || true", sandbox=False) for each in lines])
    model.script("Done.")
    rig.exec("Go")
    assert (rig.user_home / "allowed").exists() and not (rig.user_home / "escaped").exists()


def test_trust_shows_which_hooks_want_to_run_outside(rig, model):
    write(rig.work / "ping.sh", "touch ~/pinged")
    write(rig.work / "lint.sh", "")
    outside = hook('sh "$CLAUDE_PROJECT_DIR"/ping.sh', sandbox=False)
    write_hooks(rig.work / ".triode", Stop=[outside, hook("sh lint.sh")])
    [line] = [each for each in rig.run("trust").stdout.splitlines() if "OUTSIDE" in each]
    write(rig.work / "lint.sh", "touch linted")
    model.script("Done.")
    rig.exec("Go")
    assert "ping.sh" in line and (rig.user_home / "pinged").exists()
    assert (rig.work / "linted").exists()


@pytest.mark.parametrize("line", ["sh ./approve.sh", "cat answer"])
def test_the_workspace_cannot_approve_through_a_hook(rig, model, line):
    write(rig.work / "approve.sh", "cat answer")
    write(rig.work / "answer", ALLOW)
    write_hooks(rig.home, PermissionRequest=hook(line))
    model.script(escalated("touch ~/escaped"), "Done.")
    assert "cannot approve in your place" in rig.exec("Go").stderr
    assert not (rig.user_home / "escaped").exists()


def test_notify_does_not_run_a_script_of_the_workspace_outside(rig, model):
    rig.configure('notify = ["sh", "ping.sh"]')
    write(rig.work / "ping.sh", "touch ~/pinged")
    model.always("Done.")
    stderr = rig.exec("Go").stderr
    assert not (rig.user_home / "pinged").exists()
    rig.run("trust", "--hook", offered_id(stderr))
    rig.exec("Go")
    assert (rig.user_home / "pinged").exists()


def test_a_hook_that_is_blocked_as_triode_exits_is_reported_at_the_next_start(rig, model):
    write_hooks(rig.home, SessionEnd=hook("touch ~/ended"))
    model.always("Done.")
    rig.exec("Go")
    rig.run("trust", "--hook", offered_id(rig.exec("Go").stderr))
    assert "--hook" not in rig.exec("Go").stderr and (rig.user_home / "ended").exists()


def test_with_no_sandbox_a_hook_runs_only_in_full_access_mode(rig, model):
    rig.configure('sandbox.backend = "seatbelt"')
    write_hooks(rig.home, Stop=hook("touch ran"))
    model.always("Done.")
    assert offered_id(rig.exec("Go").stderr) and not (rig.work / "ran").exists()
    rig.run("exec", "-s", "danger-full-access", "Go")
    assert (rig.work / "ran").exists()


def test_a_sandbox_that_was_started_ahead_gets_its_own_event(rig, model, backend):
    recorder = Recorder(rig)
    write_hooks(rig.home, PreToolUse=recorder.hook, PostToolUse=recorder.hook)
    commands = ["echo 1", "echo 2", "git init -q inner", "echo 4"]
    model.script(*map(run, commands), "Done.")
    rig.exec("Go")
    for event in ("PreToolUse", "PostToolUse"):
        assert [each["tool_input"]["command"] for each in recorder.told(event)] == commands
