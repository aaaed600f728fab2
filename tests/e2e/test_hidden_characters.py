"""Every record shows what really ran, and data keeps its bytes."""

import sys

from msgspec.structs import replace

from tests.support.harness import items_in
from tests.support.model.calls import escalated, patch, run
from tests.support.model.parts import call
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
    shown = tool_call(
        CommandExecution("c", script, "/", (CommandAction(script),)), "/", ended=False
    )
    assert (shown["title"], shown["rawInput"]["command"]) == (f"{SPELLED}\\nls", script)


def test_an_answer_of_deep_emphasis_is_shown_and_resumed(harness, model):
    model.script("*" * 500 + "Ж" + "*" * 500)
    with TerminalUser(harness) as terminal_user:
        for arguments, last in ((["go"], "─ Done"), (["resume", "--last"], "Resumed")):
            terminal = terminal_user.open(*arguments)
            terminal.see("Ж", last)
            terminal.quit()


def unusual_calls(harness):
    """Returns the calls, and the lines that a record of them must have."""
    (harness.work / "sub").mkdir()
    calls = [
        run("bash --norc", tty=True, yield_time_ms=250),
        call("write_stdin", session_id=1, chars="stty -echo\n"),
        call("write_stdin", session_id=1, chars="rm -f win.txt\n"),
        call("write_stdin", session_id=1, yield_time_ms=250),
        run("rm -f new.txt", workdir="sub"),
        run("pass", shell=sys.executable),
        run(r"printf 'one\rtwo\rall fine\n'"),
    ]
    return calls, [
        "[input to job 1: bash --norc] rm -f win.txt↵",
        "[wait for job 1: bash --norc]",
        "[in sub] $ rm -f new.txt",
        "[2 lines overwritten] all fine",
    ]


def test_progress_and_the_export_show_input_folders_interpreters_and_long_commands(harness, model):
    calls, expected = unusual_calls(harness)
    padded = [run(f"# {'x' * size}\nrm -f {size}.txt\n# {'x' * size}") for size in (900, 20_000)]
    model.script(*calls, *padded, "Done.")
    progress = harness.exec("go").stderr
    export = harness.run("threads", "export", "last").stdout
    for record in (progress, export):
        assert record.count("$ bash --norc") == 1
        for line in (*expected, f"[run by {sys.executable}] $ pass", "> rm -f 900.txt"):
            assert line in record
    assert progress.count("triode threads export") == 1 and "> rm -f 20000.txt" in export


def test_the_terminal_shows_input_folders_and_interpreters(harness, model):
    calls, expected = unusual_calls(harness)
    model.script(*calls[:-2], calls[-1], escalated("true", workdir="sub", shell="dash"), "Done.")
    with TerminalUser(harness) as terminal_user:
        terminal = terminal_user.open("go")
        terminal.see(*expected, "Run this command?", "in sub, run by dash")


def test_an_editor_is_shown_input_and_the_whole_of_a_long_command():
    script = f"# {'x' * 300}\nrm a"
    item = CommandExecution("c", script, "/w/sub", (CommandAction(script),))
    shown = tool_call(item, "/w", ended=False)
    assert shown["title"].startswith("[in sub] # x") and "rm a" in str(shown["content"])
    typed = replace(item, source="unifiedExecInteraction", process_id="1", stdin="rm b\n")
    assert tool_call(typed, "/w", ended=False)["title"].endswith("] rm b↵")


def test_a_hidden_path_is_not_reported_as_a_blocked_write(harness, model):
    (harness.work / "private").mkdir()
    (harness.work / "private" / "key").write_text("x")
    settings = ["-s", "read-only", "-c", "sandbox.backend=landlock"]
    settings += ["-c", f'sandbox.deny_read=["{harness.work}/private"]']
    model.script(run("cat private/*"), "Done.")
    progress = harness.exec(*settings, "go").stderr
    assert "is hidden from commands" in progress and "triode trust" not in progress
    model.script(run("touch made"), "Done.")
    assert "A write was blocked" in harness.exec(*settings, "go").stderr
