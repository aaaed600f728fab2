"""Goals, and ways to step into a running turn, through a real terminal."""

import json
import re
import time

from tests.support.agent_scripts import AgentScripts, spawn, until, wait
from tests.support.model import Gate, say, stall
from tests.support.model.calls import escalated, run
from tests.support.terminal import ENTER, ESC, TAB, ctrl
from tests.support.terminal_user import ARMED, fix

SERVER = "echo up-$((1 + 1)); sleep 300"


def test_a_goal_can_be_paused_and_goes_on_until_its_check_passes(terminal_user, model):
    model.script("It is fixed.", stall(), fix(), "Now it is.")
    terminal = terminal_user.open()
    terminal.enter("/goal Fix it --until pytest -q")
    terminal.see("A check of several words needs")
    terminal.enter("""/goal --budget 50k Fix the cart's total --until "! grep 1: cart.py\"""")
    terminal.see("› Fix the cart's total", "[check]", "sum(prices[1:])", "/50k")
    terminal.until(lambda: len(model.requests) == 2)
    terminal.press(ESC)
    terminal.see("─ Interrupted", "The goal waits.")
    terminal.enter("/goal")
    terminal.see("The work has stopped.")
    terminal.enter("/goal pasue")
    terminal.see("One word is too short")
    terminal.enter("/goal stop for now")
    terminal.see("Replace the unfinished goal?")
    terminal.press(ESC)
    terminal.see_no("Replace the")
    terminal.enter("/goal pause")
    terminal.see("Goal paused")
    terminal.enter("/goal resume")
    terminal.see("Now it is.", "Goal met", "─ Done")
    terminal.enter("/goal pause")
    terminal.see("The goal is already met.")
    terminal.enter("/help goal")
    terminal.see("/goal budget 400k")


def test_whoever_comes_back_to_a_met_goal_learns_that_its_tests_changed(terminal_user, model):
    (terminal_user.project / "test_cart.sh").write_text("false\n")
    model.script(run("echo true > test_cart.sh"), "It passes.")
    terminal = terminal_user.open()
    terminal.enter("/goal Fix it --until 'sh test_cart.sh'")
    terminal.see("Goal met", "─ Done")
    assert terminal.text.count("test_cart.sh (changed)") == 1
    terminal.quit()
    met = int(time.time())
    terminal = terminal_user.open("resume", "--last")
    terminal.see("Goal met", "test_cart.sh (changed)")
    while int(time.time()) == met:  # A turn's time is stored in whole seconds.
        time.sleep(0.05)
    model.script("Something else.", "Still here.")
    terminal.turn("Go on")
    terminal.quit()
    terminal = terminal_user.open("resume", "--last")
    terminal.turn("And on")
    assert "Goal met" not in terminal.text and "(changed)" not in terminal.text


def test_escape_at_an_approval_sends_the_steer_that_waits(terminal_user, model):
    gate = Gate()
    model.script([gate, escalated("touch made")], "Changed course.")
    terminal = terminal_user.open("Begin")
    terminal.until(lambda: len(model.requests) == 1)
    terminal.enter("not that")
    terminal.see("steering: not that")
    terminal.until(lambda: "not that" in str(terminal_user.harness.records("input")))
    gate.open()
    terminal.see("Run this command?", ARMED)
    terminal.press(ESC)
    terminal.see("Changed course.", "─ Done")
    assert not (terminal_user.project / "made").exists()


def test_a_command_that_must_wait_for_the_turn_stays_typed(terminal_user, model):
    gate = Gate()
    model.script([gate, say("Finished.")])
    terminal = terminal_user.open("Begin")
    terminal.until(lambda: len(model.requests) == 1)
    terminal.enter("/worktree new later")
    terminal.see("works between turns", "› /worktree new later")
    terminal.press(TAB)
    terminal.see("queued: /worktree new later")
    gate.open()
    terminal.see("Now in the worktree later")
    terminal.enter("/new ")
    terminal.see("New thread", "This thread works in")


def test_ctrl_b_a_steer_and_escape_get_through_to_the_model(terminal_user, model):
    waits = run(SERVER, yield_time_ms=300_000)
    model.script(waits, run(SERVER + " 1", yield_time_ms=300_000), stall(), "Changed course.")
    terminal = terminal_user.open("Begin")
    terminal.see("│ up-2", "ctrl+b to background")
    terminal.press(ctrl("b"))
    terminal.see("1 job (/ps)", "sleep 300 1")
    terminal.enter("first steer")
    terminal.see("2 jobs (/ps)", "› first steer")
    terminal.until(lambda: len(model.requests) == 3)
    terminal.enter("second steer")
    terminal.see("steering: second steer", "esc to send now")
    terminal.press(ESC)
    terminal.see("Changed course.", "─ Done")
    assert terminal.text.index("─ Interrupted") < terminal.text.index("› second steer")
    assert terminal.text.count("second steer") == 1


def test_a_side_question_leaves_no_trace_and_the_queue_outlasts_a_kill(terminal_user, model):
    model.script(run(SERVER, yield_time_ms=300_000), "It is a server.", "Documented.", "Anew.")
    terminal = terminal_user.open("Begin")
    terminal.see("│ up-2")
    terminal.enter("/side what is that?")
    terminal.see("On the side  what is that?", "It is a server.", "ctrl+b to background")
    assert "still running" in model.requests[1].outputs[0] and not model.rejections
    for count, text in enumerate(["then docs", "/new ", "and more"], 1):
        terminal.press(text, TAB)
        terminal.until(lambda count=count: len(terminal_user.harness.records("queued")) == count)
    terminal.process.kill()
    terminal.exit_code()
    terminal = terminal_user.open("resume", "--last")
    terminal.see("queued, enter sends it: then docs", "sends it: /new")
    terminal.see(f"$ {SERVER}  stopped", "triode ended before this command did")
    terminal.press(ENTER)
    terminal.see("› then docs", "Documented.", "New thread", "› and more", "Anew.")
    assert "what is that" not in model.requests[-2].text and "↳" not in terminal.text
    assert "then docs" not in model.requests[-1].text and len(model.requests) == 4


def test_a_side_question_can_be_cancelled_with_or_without_its_turn(terminal_user, model):
    gate = Gate()
    model.script([gate, say("Finished.")], stall(), stall())
    terminal = terminal_user.open("Begin")
    terminal.until(lambda: len(model.requests) == 1)
    terminal.enter("/side why?")
    terminal.see("on the side, /side cancels it: why?")
    terminal.until(lambda: len(model.requests) == 2)
    terminal.enter("/side")
    terminal.see("The side question is cancelled.")
    gate.open()
    terminal.see("Finished.", "─ Done")
    terminal.enter("/side how?")
    terminal.see("on the side, esc cancels it: how?")
    terminal.press(ESC)
    terminal.until(lambda: terminal.text.count("The side question is cancelled.") == 2)
    terminal.see_no("cancels it")


def test_a_stopped_turn_never_makes_a_queued_message_part_of_a_command(terminal_user, model):
    model.script(stall(), "Touched up.")
    terminal, work = terminal_user.open("Begin"), terminal_user.harness.work
    terminal.until(lambda: len(model.requests) == 1)
    for count, text in enumerate(["!echo ran-$((1 + 1))", "touch up"], 1):
        terminal.press(text, TAB)
        terminal.until(lambda count=count: len(terminal_user.harness.records("queued")) == count)
    terminal.press(ESC)
    terminal.see("queued, enter sends it: !echo", "queued, enter sends it: touch up")
    terminal.press(ENTER)
    terminal.see("│ ran-2", "› touch up", "Touched up.")
    assert not (work / "up").exists()


def test_a_sub_agent_can_be_watched_steered_and_stopped(terminal_user, model):
    scripts, gate = AgentScripts(model), Gate()
    scripts.script("root", spawn("worker"), until("The user stopped it."), "It was stopped.")
    serve = run(SERVER, yield_time_ms=300_000)
    scripts.script("worker", fix(), [gate, serve], [say("Noted."), stall()])
    terminal = terminal_user.open("Delegate")
    terminal.see("Edited cart.py")
    terminal.enter("/agents")
    terminal.answer("Sub-agents")
    terminal.see("worker · running", "return sum(prices)")
    gate.open()
    terminal.see("│ up-2")
    terminal.press("m")
    terminal.see("Message to worker")
    terminal.press("use port 81", ENTER)
    terminal.see("› use port 81", "Noted.", "x stop")
    terminal.press("x")
    terminal.see("worker · interrupted")
    terminal.press("q")
    terminal.see("It was stopped.", "─ Done")
    assert "The user wrote to /root/worker" in scripts.last("root").text


def test_a_sub_agents_commands_are_shown_from_its_own_worktree(terminal_user, model):
    scripts = AgentScripts(model)
    scripts.script("root", spawn("worker", worktree=True), until("Echoed."), "Over.")
    scripts.script("worker", run("echo hi"), "Echoed.")
    terminal = terminal_user.open("Delegate")
    terminal.see("Over.", "─ Done")
    terminal.enter("/agents")
    terminal.answer("Sub-agents")
    terminal.see("worker · completed", "✓ $ echo hi")
    assert terminal.screen.count("• Echoed.") == 1


def test_ctrl_b_ends_the_wait_for_a_sub_agent_and_leaves_its_command(terminal_user, model):
    scripts = AgentScripts(model)
    scripts.script("root", [spawn("tests"), wait()], "I can go on.")
    scripts.script("tests", run(SERVER, yield_time_ms=300_000))
    terminal = terminal_user.open("Delegate")
    terminal.see("sleep 300", "ctrl+b to background")
    terminal.press(ctrl("b"))
    terminal.see("I can go on.")
    terminal.press(ctrl("b"))
    terminal.see("Sub-agents already work in the background.")
    assert len(scripts.requests["tests"]) == 1


def test_ctrl_b_gets_through_to_a_review(terminal_user, model):
    verdict = json.dumps({"findings": [], "summary": "All is well."})
    model.script(run(SERVER, yield_time_ms=300_000), verdict)
    terminal = terminal_user.open()
    terminal.enter("/review the cart")
    terminal.see("sleep 300", "ctrl+b to background")
    terminal.press(ctrl("b"))
    terminal.see("All is well.", "─ Done")


def test_a_message_during_a_review_is_shown_to_wait_for_it(terminal_user, model):
    model.script(stall(), "Fixed.")
    terminal = terminal_user.open()
    terminal.enter("/review the cart")
    terminal.until(lambda: len(model.requests) == 1)
    terminal.enter("then fix it")
    terminal.see("after the review: then fix it", "esc to stop the review and send now")
    terminal.press(ESC)
    terminal.see("─ Interrupted", "Fixed.", "─ Done")


def test_a_rewind_clears_a_later_goal_and_updates_the_footer(terminal_user, model):
    def context():
        return int(re.findall(r"(\d+)% context", terminal.text)[-1])

    model.script(say("word " * 3000), [say("Begun."), stall()])
    terminal = terminal_user.open("-c", "model_context_window=20000")
    terminal.enter("/goal Fix the cart --until false")
    terminal.see("Begun.")
    terminal.press(ESC)
    terminal.see("─ Interrupted")
    assert context() > 15
    terminal.enter("/rewind")
    terminal.answer("Rewind to before…")
    terminal.answer("Rewind what?", "2")
    terminal.see("The goal is cleared, since", "% context")
    terminal.until(lambda: context() < 15)
    terminal.press(ctrl("u"))
    terminal.enter("/goal")
    terminal.see("There is no goal.")


def queue(terminal, *entries):
    for entry in entries:
        terminal.press(f"{entry} ")
        terminal.see(f"› {entry}")
        terminal.press(TAB)
        terminal.see(f"queued: {entry}")


def test_queued_commands_that_start_turns_wait_for_each_other(terminal_user, model):
    gate = Gate()
    model.script([gate, say("Finished.")], "A summary.", "Went on.")
    terminal = terminal_user.open("Begin")
    terminal.until(lambda: len(model.requests) == 1)
    queue(terminal, "/status", "!echo one-$((1 + 1))", "/compact", "!echo two-$((1 + 2))", "Go on")
    gate.open()
    terminal.see("one-2", "Compacted", "two-3", "Went on.")
    terminal.until(lambda: "─ Done" in terminal.text.partition("Went on.")[2])
    assert "between turns" not in terminal.text and "a turn is running" not in terminal.text
    terminal.quit()
    listed = terminal_user.harness.run("threads", "turns", "last").stdout
    prompts = re.findall(r"\d +completed +(\S+)", listed)
    assert prompts == ["Begin", "!echo", "/compact", "!echo", "Go"]


def test_an_undo_queued_during_a_goal_takes_back_that_round(terminal_user, model):
    gate = Gate()
    model.script(run("echo bad > made"), [gate, say("Round one.")], "A summary.")
    terminal = terminal_user.open()
    terminal.enter("/goal Tidy the cart")
    terminal.until(lambda: len(model.requests) == 2)
    queue(terminal, "/compact")
    terminal.see("/compact waits until the goal's work ends.")
    queue(terminal, "/undo")
    terminal.see("Goal paused")
    gate.open()
    terminal.see("Compacted", "Undid turn 1")
    assert not (terminal_user.project / "made").exists()
    assert len(model.requests) == 3
