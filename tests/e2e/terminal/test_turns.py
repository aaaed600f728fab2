"""What a turn shows, and what the user can do while it runs."""

import shutil
import subprocess

from tests.support.extensions import hook, write_hooks
from tests.support.model import Gate, call, http_error, say, stall, think, unfinished, usage
from tests.support.model.calls import edit, run
from tests.support.terminal import ENTER, ESC, TAB, ctrl, pasted
from tests.support.terminal_user import FIXED, fix
from tests.support.trees import write

WAIT = "until [ -e go ]; do sleep 0.05; done"


def test_a_bug_fix_shows_each_step_and_ends_with_a_summary(terminal_user, model):
    check = run("python3 -B -c 'import cart; assert cart.total([1, 2]) == 3'")
    plan = [{"step": "Reproduce", "status": "completed"}, {"step": "Fix", "status": "in_progress"}]
    model.script(
        [think("**Checking** the total"), check],
        [call("update_plan", plan=plan), fix()],
        check,
        [say("It skipped the ", "`first` price."), usage(input=12_800, output=0, cached=6550)],
    )
    terminal_user.configure("models.scripted.price = { input = 100, output = 100 }")
    terminal = terminal_user.open("Fix the total")
    terminal.see(
        "─ Done", "1 file changed", "scripted · workspace-write · 10% context · 50% cached · $1.31"
    )
    shown = [
        "› Fix the total",
        "• Checking the total",
        "exit 1",
        "│ AssertionError",
        "✓ Reproduce",
        "▸ Fix",
    ]
    shown += ["✓ Edited cart.py +1 -1", "2 -     return sum(prices[1:])", "✓ $ python3"]
    shown += ["• It skipped the first price.", "13.1k tokens", "\n  cart.py +1 -1"]
    terminal.see(*shown)
    assert (terminal_user.project / "cart.py").read_text() == FIXED
    terminal.quit()
    assert "13,100 in (50% cached)" in terminal.screen
    assert "To go on: triode resume " in terminal.screen


def test_parallel_commands_and_a_streaming_patch_are_live(terminal_user, model):
    model.script([run(f"echo $((10 + {n})); {WAIT}; exit {n}") for n in (1, 2)], "Both failed.")
    terminal = terminal_user.open("Run both")
    terminal.see("○ $ echo $((10 + 1))", "│ 11", "○ $ echo $((10 + 2))", "│ 12", "Working")
    (terminal_user.project / "go").touch()
    terminal.see("Both failed.", "last command failed")
    assert terminal.text.count("│ 11") == 1
    model.script([unfinished(fix()), stall()])
    terminal.enter("Patch it")
    terminal.see("○ Edit cart.py")


def test_reads_fold_and_only_real_failures_are_shown_as_such(terminal_user, model):
    server = "trap 'exit 1' INT; echo up; sleep 987"
    gate = Gate()
    model.script(
        [run("cat cart.py | head -n 5"), run("grep -rn --include=*.py nonesuch . 2>/dev/null")],
        [gate, think("And the folder."), run("ls")],
        run("cat missing.py"),
        edit("cart.py", "    return sum(costs[1:])", "    return 0"),
        run(server, yield_time_ms=500),
        call("write_stdin", session_id=1, chars="\x03", yield_time_ms=20_000),
        "All good.",
    )
    terminal = terminal_user.open("Look", columns=80)
    terminal.see("✓ Read cart.py · Searched “nonesuch”")
    gate.open()
    terminal.see("─ Done", "“nonesuch” · Listed .\n\n✗ $ cat missing.py", "■ [input to job 1")
    assert "not applied\n  │ " in terminal.text and "is not in the file" in terminal.text
    assert terminal.text.count("Read cart.py") == 1 and "last command" not in terminal.text
    terminal.press(ctrl("t"), "g")
    terminal.see("$ cat cart.py | head -n 5", "│ def total(prices):")


def test_the_footer_and_the_title_say_where_and_what(terminal_user, model):
    def git(*arguments):
        subprocess.run(["git", *arguments], cwd=terminal_user.project, check=True)

    git("symbolic-ref", "HEAD", "refs/heads/main")
    gate = Gate()
    model.script([gate, say("Hello.")])
    terminal = terminal_user.open("Greet")
    terminal.see("~/shop (main)")
    terminal.until(lambda: terminal.emulator.title == "Working · shop · triode")
    git("symbolic-ref", "HEAD", "refs/heads/fix/\u202etotal")
    gate.open()
    terminal.see("~/shop (fix/\\u202etotal)")
    terminal.enter("/rename cart\u200b")
    terminal.until(lambda: terminal.emulator.title == "cart\\u200b · shop · triode")
    terminal.quit()
    assert terminal.emulator.title == ""
    assert terminal.output.count(b"\x1b[22;") == terminal.output.count(b"\x1b[23;") == 1


def test_enter_steers_and_tab_queues(terminal_user, model):
    gate = Gate()
    model.script([gate, run("true")], "Steered.", "Second turn.")
    terminal = terminal_user.open("Begin")
    terminal.see("Working")
    terminal.press("mind the tests", ENTER, "then docs", TAB, "a typo", TAB)
    terminal.see("steering: mind the tests", "queued: then docs", "queued: a typo")
    terminal.press("\x1b[1;2D")
    terminal.see("› a typo")
    gate.open()
    terminal.see("Second turn.")
    assert [request.texts("user")[-1] for request in model.requests[1:]] == [
        "mind the tests",
        "then docs",
    ]
    assert "↳" not in terminal.text


def test_a_queued_command_does_not_hold_up_what_follows_it(terminal_user, model):
    gate = Gate()
    model.script([gate, say("First turn.")], "Second turn.")
    terminal = terminal_user.open("Begin")
    terminal.see("Working")
    terminal.press("/help ", TAB, "then docs", TAB)
    terminal.see("queued: /help", "queued: then docs")
    gate.open()
    terminal.see("· Commands", "Second turn.")


def test_escape_keeps_partial_text_kills_the_command_and_returns_the_queue(terminal_user, model):
    model.script([run("echo started; sleep 4321"), unfinished(say("Half a thou")), stall()], "On.")
    terminal = terminal_user.open("Begin")
    terminal.see("│ started", "Half a thou")
    terminal.press("later", TAB, ESC)
    terminal.see("─ Interrupted", "• Half a thou\n  … cut short", "› later")
    assert not terminal_user.harness.processes("sleep")
    terminal.turn("")
    assert "Half a thou" in model.requests[-1].text


def test_a_retry_shows_its_cause_and_a_countdown(terminal_user, model):
    model.script(http_error(400, "no such model"))
    model.script(http_error(500, "the disk is on fire", headers={"retry-after": "20"}))
    terminal = terminal_user.open("Begin")
    terminal.see("no such model", "─ Failed")
    terminal.enter("Again")
    terminal.see("Retrying in ", "attempt 1 of ", "HTTP 500: the disk is on fire")
    terminal.press(ESC)
    terminal.see("─ Interrupted")


def test_the_full_transcript_unfolds_output_and_finds_text(terminal_user, model):
    model.script(run("seq 1000 1200"), "Counted.")
    terminal = terminal_user.open("Count")
    terminal.see("─ Done", "198 earlier lines")
    terminal.see("220 tokens · ~/shop (master)", "? for help")  # The footer must have settled too.
    before = terminal.text
    terminal.press(ctrl("t"), "/", "1042", ENTER)
    terminal.see("│ 1042", "Transcript")
    terminal.press("q")
    terminal.until(lambda: terminal.text == before, "the screen as it was")


def test_a_shell_command_runs_outside_the_sandbox(terminal_user, model):
    terminal = terminal_user.open("-s", "read-only")
    terminal.enter("!touch mine && echo made-$((1 + 1))")
    terminal.see("✓ ! touch mine", "│ made-2")
    assert (terminal_user.project / "mine").exists()
    assert not model.requests


def test_a_turn_that_ends_out_of_sight_rings(terminal_user, model):
    model.always("Hello.")
    terminal = terminal_user.open()
    terminal.turn("Watched")
    assert terminal.emulator.bells == 0
    terminal.write("\x1b[O" + pasted("Unwatched") + ENTER)
    terminal.until(lambda: terminal.emulator.bells == 1, "the bell")
    assert b"\x1b]777;notify;triode;" in terminal.output


def test_a_prompt_that_a_hook_blocked_comes_back_and_holds_nothing_up(terminal_user, model):
    write_hooks(terminal_user.harness.home, UserPromptSubmit=hook("! grep -q hunter2 || exit 2"))
    terminal = terminal_user.open()
    terminal.enter("My password is hunter2")
    terminal.see("A hook blocked the prompt")
    terminal.until(lambda: "› My password is hunter2" in terminal.screen, "the draft")
    assert "sending" not in terminal.screen


def test_the_footer_counts_no_tokens_that_were_not_reported(terminal_user, model):
    model.script([say("Hello."), usage(input=0, output=0)])
    terminal = terminal_user.open("hi")
    terminal.see("─ Done")
    assert "0 tokens" not in terminal.screen and "cached" not in terminal.screen


def test_a_slow_first_checkpoint_is_named_while_a_write_waits(terminal_user, model):
    held = terminal_user.harness.folder / "held"
    git = f'while [ -e {held} ]; do sleep 0.05; done; exec {shutil.which("git")} "$@"'
    write(terminal_user.harness.folder / "bin/git", f"#!/bin/sh\n{git}\n")
    (terminal_user.harness.folder / "bin/git").chmod(0o755)
    terminal_user.env["PATH"] = f"{terminal_user.harness.folder}/bin:{terminal_user.env['PATH']}"
    model.script(run("true"), stall())
    terminal = terminal_user.open("-s", "danger-full-access")
    held.touch()
    terminal.enter("Fix the total")
    terminal.see("Saving files for undo")
    held.unlink()
    terminal.until(lambda: "Working" in terminal.screen, "the turn to go on")
