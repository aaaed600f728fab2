"""Every record shows what really ran, and data keeps its bytes."""

from tests.support.harness import items_in
from tests.support.model.calls import patch, run
from tests.support.terminal_user import TerminalUser
from triode.pipeline.protocol.items import CommandAction, CommandExecution
from triode.ui.acp.updates import tool_call

DISGUISED = "echo hello \x1b]0; rm notes.txt; : \x07"
SPELLED = r"echo hello \x1b]0; rm notes.txt; : \x07"


def test_progress_exports_and_undo_spell_out_what_a_terminal_would_hide(harness, model):
    (harness.work / "notes.txt").write_text("mine\n")
    answer = "<script>x</script>\u202e\x1b[8m"
    calls = run(DISGUISED), run("touch 'a\x1b[8m\nb'"), patch("*** Add File: f\n+seen\x1b[8m\u200b")
    model.script(*calls, answer)
    done = harness.exec("go")
    export = harness.run("threads", "export", "last").stdout
    assert done.stdout == f"{answer}\n" and "<script>" not in export
    for record in (done.stderr, export):
        assert SPELLED in record and r"seen\x1b[8m\u200b" in record and "\x1b" not in record
    assert "seen\x1b[8m\u200b" in harness.run("threads", "export", "last", "--patches").stdout
    assert r"a\x1b[8m\nb" in harness.run("undo").stdout


def test_json_keeps_the_true_command(harness, model):
    model.script(run(DISGUISED), "ok")
    [ran] = items_in(harness.exec("--json", "go").stdout, "command_execution")
    assert DISGUISED in ran["command"]


def test_an_editors_title_shows_the_whole_command():
    script = f"{DISGUISED}\nls"
    call = tool_call(CommandExecution("c", script, "/", (CommandAction(script),)), ended=False)
    assert (call["title"], call["rawInput"]["command"]) == (f"{SPELLED}\\nls", script)


def test_an_answer_of_deep_emphasis_is_shown_and_resumed(harness, model):
    model.script("*" * 500 + "Ж" + "*" * 500)
    with TerminalUser(harness) as terminal_user:
        for arguments, last in ((["go"], "─ Done"), (["resume", "--last"], "Resumed")):
            terminal = terminal_user.open(*arguments)
            terminal.see("Ж", last)
            terminal.quit()
