"""Plan mode, reviews and the tree of agents, through a real terminal."""

import json

from tests.support.agent_scripts import AgentScripts, done, spawn
from tests.support.model import Gate, say
from tests.support.model.calls import run
from tests.support.terminal_user import FIXED, SOURCE, fix

SHIFT_TAB = "\x1b[Z"


def test_a_plan_ends_with_an_offer_that_leaves_plan_mode(terminal_user, model):
    model.script(fix(), "Drop the slice.", "Drop the slice, then test.", fix(), "Fixed.")
    terminal = terminal_user.open()
    terminal.press(SHIFT_TAB)
    terminal.see("plan mode · scripted · read-only")
    terminal.turn("Fix the total")
    terminal.see("Implement this plan?")
    assert (terminal_user.project / "cart.py").read_text() == SOURCE
    terminal.turn("Add a test")
    terminal.answer("Implement this plan?")
    terminal.see("Plan mode is off", "Fixed.")
    terminal.see_no("Implement this plan?")
    assert (terminal_user.project / "cart.py").read_text() == FIXED


def test_a_plan_can_be_implemented_with_a_fresh_context(terminal_user, model):
    model.script("Drop the slice.", fix(), "Fixed.")
    terminal = terminal_user.open()
    terminal.enter("/plan A long story")
    terminal.answer("Implement this plan?", "2")
    terminal.see("New thread", "Fixed.")
    assert "Drop the slice." in model.requests[-1].text
    assert "long story" not in model.requests[-1].text
    assert (terminal_user.project / "cart.py").read_text() == FIXED


def test_agents_show_as_a_live_tree_and_can_be_read_afterwards(terminal_user, model):
    scripts, gate = AgentScripts(model), Gate()
    scripts.script(
        "root", [spawn("lead", "Lead the fix."), spawn("quick")], done("lead"), "All done."
    )
    scripts.script("lead", spawn("scout", role="explorer"), done("lead/scout"), "Led it.")
    scripts.script("lead/scout", run("cat cart.py"), [gate, say("Line 2\x1b[2J is wrong.")])
    scripts.script("quick", "Quickly.")
    terminal = terminal_user.open("Delegate")
    terminal.see("├ ○ lead", "│ └ ○ scout  explorer", "$ cat cart.py", "└ ✓ quick")
    gate.open()
    terminal.see(
        "Start lead: Lead the fix.", "lead/scout completed  Line 2\\x1b[2J is wrong.", "─ Done"
    )
    terminal.enter("/agents")
    terminal.see("Sub-agents")
    terminal.answer("Sub-agents")
    terminal.see("lead · completed", "› Lead the fix.", "• Led it.")


def test_review_asks_what_and_shows_the_findings(terminal_user, model):
    finding = {"priority": 1, "title": "Skips one", "file": "cart.py", "line": 2, "body": "Slice."}
    model.script(run("cat cart.py"), json.dumps({"findings": [finding], "summary": "One fault."}))
    terminal = terminal_user.open("--plan")
    terminal.enter("/review")
    terminal.answer("Review what?")
    terminal.see("› Review the uncommitted changes.", "✓ Read cart.py", "[P1] Skips one", "─ Done")
    assert "Implement" not in terminal.text and "findings" not in terminal.text


def test_a_sub_agents_command_is_not_taken_for_the_threads_own(terminal_user, model):
    scripts = AgentScripts(model)
    scripts.script("root", spawn("tests"), done("tests"), "All done.")
    scripts.script("tests", run("git add missing.py"), run("true"), "Recovered.")
    terminal = terminal_user.open("Delegate")
    terminal.see("This comes from the sub-agent tests. Git hooks")
    terminal.answer("Let this command change the repository?")
    terminal.see("✗ [sub-agent tests] $ git add missing.py", "All done.", "─ Done")
    assert "last command failed" not in terminal.text
