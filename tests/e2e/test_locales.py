"""Any text works under any locale, and commands keep the user's own."""

import subprocess

import pytest

from tests.support.extensions import hook, write_hooks
from tests.support.harness import events_in
from tests.support.model.calls import patch, run
from tests.support.requirements import need
from tests.support.terminal_user import TerminalUser

LATIN_1 = "en_US.ISO-8859-1"
SHOW_LOCALE = 'echo "[$LANG|$LC_CTYPE|$PYTHONUTF8]"'


@pytest.fixture(scope="module")
def latin_1(tmp_path_factory):
    need("localedef")
    folder = tmp_path_factory.mktemp("locales")
    command = ["localedef", "-i", "en_US", "-f", "ISO-8859-1", folder / LATIN_1]
    if subprocess.run(command, capture_output=True).returncode:
        pytest.skip("needs the sources of locales")
    return {"LANG": LATIN_1, "LOCPATH": str(folder)}


@pytest.fixture(params=["Latin-1", "C", "ASCII"])
def locale(request, harness):
    if request.param == "Latin-1":
        harness.env |= request.getfixturevalue("latin_1")
    else:
        harness.env |= {"LANG": "C", "PYTHONUTF8": "0", "PYTHONIOENCODING": "ascii"}
        harness.env |= {"LC_ALL": "C"} if request.param == "ASCII" else {}
    return f"[{harness.env['LANG']}||{harness.env.get('PYTHONUTF8', '')}]"


def work():
    return [run(f"echo 雪é > 山; {SHOW_LOCALE}"), patch("*** Add File: 川é\n+水")]


def assert_done(harness, model, locale):
    assert (harness.work / "山").read_text() == "雪é\n" and (
        harness.work / "川é"
    ).read_text() == "水\n"
    assert "作れ" in model.requests[0].texts("user") and locale in model.requests[1].outputs[0]


def test_commands_patches_hooks_and_undo(harness, model, locale):
    harness.work = harness.work.rename(harness.folder / "仕事")
    model.script(work(), "完了")
    write_hooks(harness.home, PreToolUse=hook("cat >> 鉤"))
    assert harness.exec("作れ").stdout == "完了\n"
    assert_done(harness, model, locale)
    assert "雪é" in events_in((harness.work / "鉤").read_text())[0]["tool_input"]["command"]
    assert "作れ" in harness.run("threads", "search", "作れ").stdout
    assert "川é" in harness.run("undo").stdout and not (harness.work / "山").exists()


def test_the_terminal_through_the_daemon(harness, model, latin_1):
    harness.env |= latin_1
    model.script(work(), "完了")
    with TerminalUser(harness) as terminal_user:
        harness.run("daemon", "start")
        try:
            terminal = terminal_user.open("作れ")
            terminal.see("Added 川é", "完了", "─ Done")
            terminal.quit()
        finally:
            harness.run("daemon", "stop")
    assert_done(harness, model, f"[{LATIN_1}||]")


@pytest.mark.parametrize("folder", ["plain", "caf\udce9"])
def test_a_prompt_and_a_folder_in_the_locales_own_encoding(harness, model, latin_1, folder):
    harness.env |= latin_1
    harness.work = harness.work.rename(harness.folder / folder)
    model.script(run("echo 雪 > made"), "ok")
    harness.exec("caf\udce9")
    assert "café" in model.requests[0].texts("user")
    assert (harness.work / "made").read_text() == "雪\n"
