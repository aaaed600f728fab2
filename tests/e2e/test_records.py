"""Every record shows what really ran, and data keeps its bytes."""

from tests.support.model.calls import patch, run
from tests.support.rig import items_in
from tests.support.seat import Seat
from triode.pipeline.protocol.items import CommandAction, CommandExecution
from triode.ui.acp.tool_calls import tool_call

DISGUISED = "echo hello \x1b]0; rm notes.txt; : \x07"
SPELLED = r"echo hello \x1b]0; rm notes.txt; : \x07"


def test_progress_exports_and_undo_spell_out_what_a_terminal_would_hide(rig, model):
    (rig.work / "notes.txt").write_text("mine\n")
    answer = "<script>x</script>\u202e\x1b[8m"
    calls = run(DISGUISED), run("touch 'a\x1b[8m\nb'"), patch("*** Add File: f\n+seen\x1b[8m\u200b")
    model.script(*calls, answer)
    done = rig.exec("go")
    export = rig.run("threads", "export", "last").stdout
    assert done.stdout == f"{answer}\n" and "<script>" not in export
    for record in (done.stderr, export):
        assert SPELLED in record and r"seen\x1b[8m\u200b" in record and "\x1b" not in record
    assert "seen\x1b[8m\u200b" in rig.run("threads", "export", "last", "--patches").stdout
    assert r"a\x1b[8m\nb" in rig.run("undo").stdout


def test_json_keeps_the_true_command(rig, model):
    model.script(run(DISGUISED), "ok")
    [ran] = items_in(rig.exec("--json", "go").stdout, "command_execution")
    assert DISGUISED in ran["command"]


def test_an_editors_title_shows_the_whole_command():
    script = f"{DISGUISED}\nls"
    call = tool_call(CommandExecution("c", script, "/", (CommandAction(script),)), ended=False)
    assert (call["title"], call["rawInput"]["command"]) == (f"{SPELLED}\\nls", script)


def test_an_answer_of_deep_emphasis_is_shown_and_resumed(rig, model):
    model.script("*" * 500 + "Ж" + "*" * 500)
    with Seat(rig) as seat:
        for arguments, last in ((["go"], "─ Done"), (["resume", "--last"], "Resumed")):
            terminal = seat.open(*arguments)
            terminal.see("Ж", last)
            terminal.quit()
