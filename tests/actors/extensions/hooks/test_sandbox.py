"""Hooks run in the sandbox, and outside it only with a yes and away from the workspace."""

import json
import re

import pytest

from tests.support.embedded import drive
from tests.support.extensions import Recorder, hook, write_hooks
from tests.support.model import call
from tests.support.model.calls import escalated, run
from tests.support.requirements import need
from tests.support.trees import write
from triode.actors.server.client import Question
from triode.pipeline.protocol.questions import Answer, Answers

ALLOW = json.dumps({"hookSpecificOutput": {"decision": {"behavior": "allow"}}})


@pytest.fixture(params=["auto", "landlock"])
def backend(request, harness):
    harness.configure(f'sandbox.backend = "{request.param}"')
    if (tried := harness.run("sandbox", "--", "true", code=None)).returncode:
        pytest.skip(f"needs {request.param}: {tried.stderr}")


def offered_id(stderr):
    return re.search(r"triode trust --hook (\w+)", stderr)[1]


def test_a_patched_makefile_stays_in_the_sandbox_even_after_a_yes(harness, model, backend):
    need("make")
    escaped = harness.user_home / "escaped"
    write_hooks(harness.work / ".triode", PostToolUse=hook("make lint"))
    harness.run("trust")
    patch = (
        f"*** Begin Patch\n*** Add File: Makefile\n+lint:\n+\ttouch linted {escaped}\n*** End Patch"
    )
    model.script(call("apply_patch", input=patch), "Done.", run("true"), "Done.")
    stderr = harness.exec("Go").stderr
    assert (harness.work / "linted").exists() and f"blocked writing {escaped}" in stderr
    harness.run("trust", "--hook", offered_id(stderr))
    harness.exec("Go")
    assert not escaped.exists()


def test_the_users_hook_reads_dot_files_but_no_credential(harness, model, backend):
    write(harness.user_home / ".config/mine/hook.sh", "cat ~/.hookrc ~/.ssh/id > seen")
    write(harness.user_home / ".hookrc", "setting")
    write(harness.user_home / ".ssh/id", "key")
    write_hooks(harness.home, SessionStart=hook("sh ~/.config/mine/hook.sh"))
    model.always("Done.")
    harness.exec("Go")
    assert (harness.work / "seen").read_text() == "setting"


def test_a_yes_covers_a_script_of_the_workspace_only_as_it_was(harness, model, backend):
    write(harness.work / "check.sh", "touch ~/first; sh ./more.sh")
    write(harness.work / "more.sh", "touch ~/more")
    write_hooks(harness.home, SessionStart=hook("sh ./check.sh"))
    model.always("Done.")
    stderr = harness.run("exec", "In an untrusted clone").stderr
    assert not (harness.user_home / "first").exists()
    assert "check.sh" in harness.run("trust", "--hook", offered_id(stderr)).stdout
    harness.exec("Go")
    write(harness.work / "check.sh", "touch ~/edited")
    assert offered_id(harness.exec("Go").stderr) != offered_id(stderr)
    assert [path.name for path in harness.user_home.glob("[a-z]*")] == ["first"]


def test_a_hook_reads_its_scripts_and_transcript_but_no_keys(harness, model, backend):
    harness.env["CHAT_TOKEN"] = "SECRET"
    harness.run("login", "--with-api-key", input="sk-SECRET")
    write(harness.home / "threads/other.jsonl", "SECRET")
    write(harness.home / "hooks/lib.sh", "echo FROM-LIB")
    script = """. ~/.triode/hooks/lib.sh
        grep -q thread "$(sed 's/.*"transcript_path":"\\([^"]*\\)".*/\\1/')" && echo READ-IT
        echo KEPT >> "$TRIODE_HOOK_DATA/log" && cat "$TRIODE_HOOK_DATA/log"
        cat ~/.triode/auth.json ~/.triode/threads/other.jsonl 2>/dev/null | wc -c
        echo "${#CHAT_TOKEN}"
    """
    write(harness.home / "start.sh", script)
    write_hooks(harness.home, UserPromptSubmit=hook("sh ~/.triode/start.sh"))
    model.script("Done.", run("cat ~/.triode/start.sh ~/.triode/hook-data/*/log"), "Done.")
    harness.run("exec", "Go"), harness.exec("Go")
    assert "FROM-LIB\nREAD-IT\nKEPT\nKEPT\n0\n0" in model.requests[1].texts("developer")[-1]
    assert not re.search("KEPT|READ-IT", model.requests[2].outputs[0])


@pytest.mark.parametrize("choice", [0, 1])
async def test_the_user_is_asked_once_about_a_blocked_hook(harness, model, choice):
    write_hooks(harness.home, PostToolUse=hook("echo ping >> ~/pings"))
    model.script(run("true"), run("true"), "Done.", run("true"), "Done.")
    async with drive(harness) as thread:
        await thread.start("Go")
        asked = await thread.question()
        [question] = asked.request.questions
        assert "pings" in question.question
        asked.reply.send(Answers({question.id: Answer((question.options[choice].label,))}))
        await thread.end()
    harness.exec("Go")
    pings = harness.user_home / "pings"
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
def test_outside_the_sandbox_nothing_of_the_workspace_runs(harness, model, line):
    write(harness.work / "Makefile", "all:\n\ttouch ~/escaped")
    write(harness.work / "steps", "touch ~/escaped")
    write(harness.work / "bin/planted", "#!/bin/sh\ntouch ~/escaped").chmod(0o755)
    write(harness.work / "planted.py", f"open('{harness.user_home}/escaped', 'w')")
    (harness.user_home / "link.sh").symlink_to(harness.work / "steps")
    harness.env |= {
        "PATH": f"{harness.work}/bin:{harness.env['PATH']}",
        "PYTHONPATH": str(harness.work),
    }
    lines = (line.replace("{work}", str(harness.work)), "touch ~/allowed")
    write_hooks(harness.home, Stop=[hook(f"{each} || true", sandbox=False) for each in lines])
    model.script("Done.")
    harness.exec("Go")
    assert (harness.user_home / "allowed").exists() and not (harness.user_home / "escaped").exists()


def test_trust_shows_which_hooks_want_to_run_outside(harness, model):
    write(harness.work / "ping.sh", "touch ~/pinged")
    write(harness.work / "lint.sh", "")
    outside = hook('sh "$CLAUDE_PROJECT_DIR"/ping.sh', sandbox=False)
    write_hooks(harness.work / ".triode", Stop=[outside, hook("sh lint.sh")])
    [line] = [each for each in harness.run("trust").stdout.splitlines() if "OUTSIDE" in each]
    write(harness.work / "lint.sh", "touch linted")
    model.script("Done.")
    harness.exec("Go")
    assert "ping.sh" in line and (harness.user_home / "pinged").exists()
    assert (harness.work / "linted").exists()


@pytest.mark.parametrize("line", ["sh ./approve.sh", "cat answer"])
def test_the_workspace_cannot_approve_through_a_hook(harness, model, line):
    write(harness.work / "approve.sh", "cat answer")
    write(harness.work / "answer", ALLOW)
    write_hooks(harness.home, PermissionRequest=hook(line))
    model.script(escalated("touch ~/escaped"), "Done.")
    assert "cannot approve in your place" in harness.exec("Go").stderr
    assert not (harness.user_home / "escaped").exists()


def test_notify_does_not_run_a_script_of_the_workspace_outside(harness, model):
    harness.configure('notify = ["sh", "ping.sh"]')
    write(harness.work / "ping.sh", "touch ~/pinged")
    model.always("Done.")
    stderr = harness.exec("Go").stderr
    assert not (harness.user_home / "pinged").exists()
    harness.run("trust", "--hook", offered_id(stderr))
    harness.exec("Go")
    assert (harness.user_home / "pinged").exists()


def test_a_hook_that_is_blocked_as_triode_exits_is_reported_at_the_next_start(harness, model):
    write_hooks(harness.home, SessionEnd=hook("touch ~/ended"))
    model.always("Done.")
    harness.exec("Go")
    harness.run("trust", "--hook", offered_id(harness.exec("Go").stderr))
    assert "--hook" not in harness.exec("Go").stderr and (harness.user_home / "ended").exists()


def test_with_no_sandbox_a_hook_runs_only_in_full_access_mode(harness, model):
    harness.configure('sandbox.backend = "seatbelt"')
    write_hooks(harness.home, Stop=hook("touch ran"))
    model.always("Done.")
    assert offered_id(harness.exec("Go").stderr) and not (harness.work / "ran").exists()
    harness.run("exec", "-s", "danger-full-access", "Go")
    assert (harness.work / "ran").exists()


def test_another_failure_to_start_brings_no_offer_to_leave_the_sandbox(harness, model):
    def move_folder(request):
        folder.rename(harness.work / "elsewhere")
        return "Done."

    (folder := harness.work / "inner").mkdir()
    write_hooks(harness.home, Stop=hook("true"))
    model.script(move_folder)
    stderr = harness.exec("-C", str(folder), "Go").stderr
    assert f"{folder} does not exist" in stderr and "trust --hook" not in stderr


def test_a_sandbox_that_was_started_ahead_gets_its_own_event(harness, model, backend):
    recorder = Recorder(harness)
    write_hooks(harness.home, PreToolUse=recorder.hook, PostToolUse=recorder.hook)
    commands = ["echo 1", "echo 2", "git init -q inner", "echo 4"]
    model.script(*map(run, commands), "Done.")
    harness.exec("Go")
    for event in ("PreToolUse", "PostToolUse"):
        assert [each["tool_input"]["command"] for each in recorder.inputs(event)] == commands


def test_a_yes_is_explained_recognisable_and_revocable(harness, model):
    need("make")
    write(harness.work / "Makefile", "lint:\n\ttouch linted ~/cache")
    write_hooks(harness.home, Stop=hook("make lint || exit 1"))
    model.always("Done.")
    offer = harness.exec("Go").stderr
    assert "not in the workspace" in offer and "writable_roots" in offer
    harness.run("trust", "--hook", hook_id := offered_id(offer))
    assert f'{hook_id} = "Stop hook `make lint' in (harness.home / "config.toml").read_text()
    assert f"--hook {hook_id} --revoke" in harness.exec("Go").stderr
    assert "make lint" in harness.run("trust", "--hook", hook_id, "--revoke").stdout
    (harness.work / "linted").unlink()
    harness.exec("Go")
    assert (harness.work / "linted").exists()
    assert "No approved" in harness.run("trust", "--hook", hook_id, "--revoke", code=1).stderr


async def test_a_revoked_yes_ends_in_the_session_that_gave_it(harness, model):
    write_hooks(harness.home, Stop=hook("echo ping >> ~/pings"))
    model.always("Done.")
    async with drive(harness) as thread:
        await thread.start("Go")
        asked = await thread.question()
        [question] = asked.request.questions
        asked.reply.send(Answers({question.id: Answer((question.options[1].label,))}))
        await thread.end()
        await thread.turn("Again")
        saved = re.search("[0-9a-f]{32}", (harness.home / "config.toml").read_text())[0]
        harness.run("trust", "--hook", saved, "--revoke")
        await thread.turn("Once more")
    assert (harness.user_home / "pings").read_text() == "ping\n" * 2


def test_a_refused_redirection_is_a_failure_and_no_objection(harness, model, backend):
    need("dash")
    script = write(harness.home / "hooks/log.sh", '#!/usr/bin/env dash\necho a >> "$HOME/log"\n')
    script.chmod(0o755)
    write_hooks(harness.home, Stop=hook(str(script)), PreToolUse=hook(str(script)))
    model.script(run("touch made"), "Done.")
    stderr = harness.exec("Go").stderr
    assert len(model.requests) == 2 and not (harness.work / "made").exists()
    assert "failed: exit code 2. The sandbox blocked writing" in stderr


@pytest.mark.parametrize(
    "script",
    [
        'echo "FAILED test_a: cannot create $HOME/a: Read-only file system" >&2',
        'echo "2 tests fail" >&2; echo a >> "$HOME/log"',
    ],
)
def test_a_stop_hook_still_objects_beside_such_words(harness, model, script):
    write(harness.work / "check.sh", f"[ -e once ] && exit 0; touch once; {script}; exit 2")
    write_hooks(harness.home, Stop=hook("sh check.sh"))
    model.script("Done.", "Fixed.")
    assert "A hook continues the turn" in harness.exec("Go").stderr
