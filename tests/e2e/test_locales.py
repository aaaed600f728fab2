"""Any text works under any locale, and commands keep the user's own."""

import subprocess

import pytest

from tests.support.hooks import hook, write_hooks
from tests.support.model.calls import patch, run
from tests.support.rig import events_in
from tests.support.seat import Seat
from tests.support.supplies import need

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
def locale(request, rig):
    if request.param == "Latin-1":
        rig.env |= request.getfixturevalue("latin_1")
    else:
        rig.env |= {"LANG": "C", "PYTHONUTF8": "0", "PYTHONIOENCODING": "ascii"}
        rig.env |= {"LC_ALL": "C"} if request.param == "ASCII" else {}
    return f"[{rig.env['LANG']}||{rig.env.get('PYTHONUTF8', '')}]"


def work():
    return [run(f"echo 雪é > 山; {SHOW_LOCALE}"), patch("*** Add File: 川é\n+水")]


def assert_done(rig, model, locale):
    assert (rig.work / "山").read_text() == "雪é\n" and (rig.work / "川é").read_text() == "水\n"
    assert "作れ" in model.requests[0].texts("user") and locale in model.requests[1].outputs[0]


def test_commands_patches_hooks_and_undo(rig, model, locale):
    rig.work = rig.work.rename(rig.folder / "仕事")
    model.script(work(), "完了")
    write_hooks(rig.home, PreToolUse=hook("cat >> 鉤"))
    assert rig.exec("作れ").stdout == "完了\n"
    assert_done(rig, model, locale)
    assert "雪é" in events_in((rig.work / "鉤").read_text())[0]["tool_input"]["command"]
    assert "作れ" in rig.run("threads", "search", "作れ").stdout
    assert "川é" in rig.run("undo").stdout and not (rig.work / "山").exists()


def test_the_terminal_through_the_daemon(rig, model, latin_1):
    rig.env |= latin_1
    model.script(work(), "完了")
    with Seat(rig) as seat:
        rig.run("daemon", "start")
        try:
            terminal = seat.open("作れ")
            terminal.see("Added 川é", "完了", "─ Done")
            terminal.quit()
        finally:
            rig.run("daemon", "stop")
    assert_done(rig, model, f"[{LATIN_1}||]")


@pytest.mark.parametrize("folder", ["plain", "caf\udce9"])
def test_a_prompt_and_a_folder_in_the_locales_own_encoding(rig, model, latin_1, folder):
    rig.env |= latin_1
    rig.work = rig.work.rename(rig.folder / folder)
    model.script(run("echo 雪 > made"), "ok")
    rig.exec("caf\udce9")
    assert "café" in model.requests[0].texts("user")
    assert (rig.work / "made").read_text() == "雪\n"
