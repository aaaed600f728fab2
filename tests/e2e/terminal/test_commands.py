"""Slash commands, rewinding, and coming back to a thread."""

import base64
import re
import tomllib
from inspect import signature
from unittest.mock import Mock

from tests.support.model import call, say, usage
from tests.support.model.calls import patch, run
from tests.support.terminal import DOWN, ENTER, ESC, TAB, UP, ctrl
from tests.support.terminal_user import FIXED, READY, SOURCE, fix
from triode.ui.chat.commands.table import SlashCommands
from triode.ui.terminal.commands import TerminalCommands

OWN = TerminalCommands(*(Mock() for _ in signature(TerminalCommands).parameters))
PARTS = dict.fromkeys(signature(SlashCommands).parameters, Mock()) | {"own": OWN}
COMMANDS = SlashCommands(**PARTS).table


def test_reports_and_unknown_commands_never_reach_the_model(terminal_user, model):
    model.script("The *answer*.")
    terminal = terminal_user.open()
    terminal.turn("Ask")
    terminal.press("/stat")
    terminal.see("show this thread's settings")
    terminal.press(ENTER)
    terminal.see("100 in (0% cached) · 10 out", "~/shop")
    for command, wanted in {
        "/help /exit": "/quit  leave triode",
        "/usage": "this thread         1  100",
        "/context": "of 128k tokens",
        "/ps": "No background job",
        "/copy": "clipboard",
        "/export talk.md": "Saved this thread",
        "/export cart.py": "File exists",
        "/undo 3": "/undo takes no argument",
        "/model a b c": "Write it as /model [NAME [EFFORT]], with an effort of none, ",
        "/nonesuch now": "There is no /nonesuch",
    }.items():
        terminal.enter(command)
        terminal.see(wanted)
    assert b"]52;c;" + base64.b64encode(b"The *answer*.") in terminal.output
    assert "The *answer*." in (terminal_user.project / "talk.md").read_text()
    assert terminal.caret_row == "› /nonesuch now"
    assert len(model.requests) == 1


def test_help_fits_a_small_screen_and_config_saves_settings(terminal_user):
    terminal = terminal_user.open("-c", "max_steps=7", columns=80, lines=24)
    terminal.press("?")
    terminal.see("ctrl+c", READY)
    assert "· Commands" in terminal.screen
    assert {f"/{name}" for name in COMMANDS} <= set(terminal.screen.split())
    terminal.enter("/help all")
    terminal.see("change a saved setting")
    terminal.press("q")
    terminal.enter("/config")
    terminal.answer("tui.animations", "vim")
    terminal.answer("Now false, the default.", UP)
    terminal.see("Saved tui.vim_mode_default = true in ")
    terminal.press("one two", ESC, "bdw")
    terminal.until(lambda: terminal.caret_row == "› one" and "normal" in terminal.screen)
    terminal.press("S")
    for command, wanted in {
        "/config sandbox_mode read-only": "scripted · read-only",
        "/config max_steps=9": "its value still comes",
        "/config max_steps many": "✗ Nothing was saved: max_steps must be",
        "/config max_steps default": "Removed max_steps from",
        "/config nonesuch 1": "/config has no setting nonesuch",
        "/vim": "Vim keys are off",
    }.items():
        terminal.enter(command)
        terminal.see(wanted)
    saved = tomllib.loads(terminal_user.config.read_text())
    assert saved["tui"] == {"vim_mode_default": True} and "max_steps" not in saved


def test_undo_asks_about_changes_of_unknown_author(terminal_user, model):
    model.script(run("touch made"), "Done.")
    terminal = terminal_user.open("-s", "danger-full-access")
    terminal.turn("Make it")
    terminal.enter("/undo")
    terminal.see("made: the sandbox did not log")
    terminal.answer("Reverse them too?", "2")
    terminal.see("Undid turn 1 “Make it”", "deleted")
    assert not (terminal_user.project / "made").exists()


def test_diff_undo_redo_and_rewind(terminal_user, model):
    cart = terminal_user.project / "cart.py"
    model.script("Hello.", fix(), "Fixed.", "Afresh.")
    terminal = terminal_user.open()
    terminal.turn("Greet")
    terminal.turn("Fix it")
    terminal.enter("/diff")
    terminal.see("Thread   Turn 2   ", "cart.py +2  new\n1 + def total(prices):")
    terminal.press("[")
    terminal.see("› Fix it", "cart.py +1 -1\n1   def total(prices):")
    terminal.press("q")
    for command, said, content in [("/undo", "Undid", SOURCE), ("/redo", "Redid", FIXED)]:
        terminal.enter(command)
        terminal.see(f"{said} turn 2 “Fix it”")
        assert cart.read_text() == content
    terminal.press(ESC, ESC)
    terminal.see("Rewind to before…")
    terminal.press("x")
    terminal.until(lambda: terminal.caret_row == "› x", "typing to return to the composer")
    terminal.press(ctrl("u"), ESC, ESC)
    terminal.answer("Rewind to before…")
    terminal.answer("Rewind what?")
    terminal.see("Rewound to before")
    assert (cart.read_text(), terminal.caret_row) == (SOURCE, "› Fix it")
    terminal.turn(" better")
    assert "Fixed." not in model.requests[-1].text
    assert model.requests[-1].texts("user")[-1] == "Fix it better"
    terminal.enter("/redo")
    terminal.see("Redid the rewound turn “Fix it”")
    assert cart.read_text() == FIXED
    terminal.enter("/diff")
    terminal.see("Thread   Rewound turn")


def test_a_malformed_call_is_shown_with_its_reason(terminal_user, model):
    model.script([patch("nonsense"), call("exec_command", command="ls"), call("nosuch")], "Added.")
    terminal = terminal_user.open()
    terminal.turn("Add it")
    terminal.see("✗ Patch  not applied\n  │ Invalid patch")
    terminal.see('✗ exec_command {"command": "ls"}\n  │ Invalid arguments')
    terminal.see("✗ nosuch {}\n  │ Unknown tool")


def test_the_model_and_permissions_can_be_changed(terminal_user, model):
    model.pages["/v1/models"] = {"data": [{"id": "scripted"}, {"id": "gpt-5.5"}]}
    model.always("Yes.")
    terminal_user.configure(f'model_providers.other.base_url = "{model.url}"')
    terminal = terminal_user.open()
    terminal.enter("/model")
    terminal.answer("other/gpt-5.5", "other 5.5")
    terminal.answer("Reasoning effort", DOWN)
    terminal.see("The model is now gpt-5.5 high on other")
    terminal.enter("/model --save")
    terminal.see("Saved other/gpt-5.5")
    assert 'model_provider = "other"' in terminal_user.config.read_text()
    (terminal_user.user / "my notes").mkdir()
    terminal.enter("/add-dir ~/my notes --save")
    terminal.see("Commands may write to")
    assert "my notes" in (saved := terminal_user.harness.home / "grants.json").read_text()
    terminal.enter("/permissions")
    terminal.answer("5. Revoke: write to", "5")
    terminal.see("New commands need an approval again")
    assert "my notes" not in saved.read_text()
    terminal.enter("/permissions")
    terminal.answer("Permissions", "4")
    terminal.answer("Turn the sandbox off?")
    terminal.enter("/permissions")
    terminal.answer("› 2. Workspace", UP)
    terminal.see("gpt-5.5 high · read-only")
    terminal.turn("/init")
    request = model.requests[0]
    assert (request.body["model"], request.body["reasoning"]["effort"]) == ("gpt-5.5", "high")
    assert "AGENTS.md" in request.texts("user")[-1]


def test_background_jobs_are_listed_and_stopped_singly(terminal_user, model):
    model.script([run(f"echo up-{n}; sleep 99{n}", yield_time_ms=250) for n in (1, 2)], "Up.")
    terminal = terminal_user.open("Serve")
    terminal.see("─ Done", "goes on as job", "2 jobs (/ps)")
    terminal.enter("/stop")
    terminal.answer("Stop which job?")
    terminal.see("Stopped job", "1 job (/ps)")
    terminal.enter("/ps")
    terminal.see("○ Job ")
    terminal.enter("/stop all")
    terminal.see("Stopped 1 job.")
    terminal.see_no("(/ps)")


def test_threads_can_be_named_forked_compacted_and_resumed(terminal_user, model):
    model.script("About apples.", "In the fork.", "A summary.", "About pears.", "Back.")
    terminal = terminal_user.open()
    terminal.turn("Apples?")
    terminal.enter("/rename orchard")
    terminal.enter("/fork")
    terminal.turn("And here?")
    assert "About apples." in model.requests[-1].text
    terminal.enter("/compact")
    terminal.see("Compacted the conversation")
    terminal.enter("/rename copy")
    terminal.enter("/new")
    terminal.turn("Pears?")
    assert "apples" not in model.requests[-1].text
    terminal.enter("/resume orchard")
    terminal.turn("Again")
    assert model.requests[-1].texts("assistant") == ["About apples."]
    assert terminal.text.count("• About apples.") == 2


def test_resume_and_fork_from_the_shell(terminal_user, model):
    model.script("About apples.", "About pears.", "Forked.")
    first = terminal_user.open()
    first.turn("Fruit one?")
    first.enter("/new")
    first.turn("Fruit two?")
    first.quit()
    [hint] = re.findall(r"triode (resume \S+)", first.screen)
    for arguments in (hint.split(), ["resume", "--last"]):
        resumed = terminal_user.open(*arguments)
        resumed.see("› Fruit two?", "• About pears.", "110 tokens")
        resumed.quit()

    picker = terminal_user.start("fork")
    picker.see("Fork a thread", "› Fruit two?", "│ • About pears.")
    picker.press(TAB, "apples")
    picker.see("│ • About apples.", "~/shop")
    picker.press(ENTER)
    picker.see(READY, "Forked")
    picker.turn("More")
    assert model.requests[-1].texts("assistant") == ["About apples."]


def test_the_way_back_names_the_profile(terminal_user, model):
    (terminal_user.harness.home / "work.config.toml").write_text('model = "other"')
    model.script("Hello.")
    terminal = terminal_user.open("-p", "work")
    terminal.enter("/modle")
    terminal.see("There is no /modle. Did you mean /model?")
    terminal.press(ctrl("u"))
    terminal.turn("Greet")
    terminal.quit()
    assert "To go on: triode --profile=work resume " in terminal.screen


def test_requests_that_came_without_counts_are_not_shown_as_free(terminal_user, model):
    model.script([say("Uncounted."), usage(0, 0)], "Counted.")
    terminal = terminal_user.open()
    terminal.turn("One")
    assert re.search(r"total +1 +\? +\? +\? +-", terminal_user.harness.run("usage").stdout)
    terminal.turn("Two")
    assert re.search(r"total +2 +≥100 +≥0 +≥10 +-", terminal_user.harness.run("usage").stdout)
    terminal.enter("/usage")
    terminal.see("≥100", "The provider gave no counts for 1 of these requests.")


def test_an_unknown_thread_is_an_error(terminal_user):
    terminal = terminal_user.start("resume", "nonesuch")
    assert terminal.exit_code() == 1
    assert "nonesuch" in terminal.screen
    assert terminal.modes == terminal.modes_at_start


def test_the_rewind_menu_counts_turns_that_have_no_prompt(terminal_user, model):
    model.script("Hello.", "A summary.", "Again.")
    terminal = terminal_user.open()
    terminal.turn("Greet")
    terminal.enter("/compact")
    terminal.see("Compacted the conversation")
    terminal.turn("Repeat")
    terminal.enter("/rewind")
    terminal.see("1. Greet", "3. Repeat")
    terminal.press(ESC)
    terminal.see_no("Rewind to before…")
    terminal.quit()
    terminal = terminal_user.open("resume", "--last")
    terminal.enter("/rewind")
    terminal.see("1. Greet", "3. Repeat")
