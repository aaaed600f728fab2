"""The composer, through a real terminal."""

import signal

import pytest
from PIL import Image

from tests.support.terminal import BACKSPACE, DOWN, ENTER, LEFT, TAB, UP, ctrl, pasted
from tests.support.terminal_user import READY


@pytest.mark.parametrize("flags", [(), ("-m", "scripted")])
def test_what_is_typed_before_the_first_frame_is_kept(terminal_user, flags):
    terminal = terminal_user.start(*flags)
    terminal.write("typed ")
    terminal.see("› typed")
    terminal.write(f"earlx{BACKSPACE}y")
    terminal.see(READY, "› typed early")
    assert terminal.text.count("typed") == 1
    assert terminal.text.count("─" * 100) == 2


def test_an_interrupt_while_it_loads_restores_the_terminal(terminal_user):
    terminal = terminal_user.start()
    terminal.see("›")
    terminal.process.send_signal(signal.SIGINT)
    assert terminal.exit_code() == 130
    assert terminal.modes == terminal.modes_at_start
    assert "Traceback" not in terminal.text


def test_a_mistake_in_a_flag_leaves_no_composer_behind(terminal_user):
    terminal = terminal_user.start("-C", "nowhere")
    assert terminal.exit_code() == 2
    assert "nowhere does not exist" in terminal.text and "›" not in terminal.text
    assert terminal.modes == terminal.modes_at_start


def test_pasted_lines_are_one_draft_that_only_enter_sends(terminal_user, model):
    model.always("Got it.")
    terminal = terminal_user.open()
    ways = [[pasted("a\rb\rc")], ["a\rb\rc"], ["\x1b[200~a\rb\rc\x1b[2", "01~"]]
    for sent, writes in enumerate(ways):
        terminal.press(*writes)
        terminal.until(lambda: terminal.caret_row == "  c", "the draft")
        assert len(model.requests) == sent
        terminal.turn("")
    terminal.turn("a\rb\rc")
    assert [request.texts("user")[-1] for request in model.requests] == ["a\nb\nc"] * 4


def test_a_large_paste_is_sent_whole_and_stays_folded(terminal_user, model):
    log = "\n".join(f"entry {number}" for number in range(600))
    model.always("Read.")
    terminal = terminal_user.open()
    terminal.write(pasted(log))
    terminal.see(f"[paste 1: {len(log):,} characters]")
    terminal.turn("")
    assert model.requests[0].texts("user")[-1] == log
    assert "592 more lines" in terminal.text


def test_wide_and_combining_characters_are_edited_whole(terminal_user):
    terminal = terminal_user.open(columns=20)
    cursor = terminal.emulator.cursor
    terminal.press("山川ab", LEFT, LEFT, LEFT, "林")
    terminal.until(lambda: (terminal.caret_row, cursor.x) == ("› 山林川ab", 6))
    terminal.press(BACKSPACE)
    terminal.until(lambda: (terminal.caret_row, cursor.x) == ("› 山川ab", 4))
    terminal.press(ctrl("c"), "x" * 16 + "e\u0301o\u0301z")
    terminal.until(lambda: (terminal.caret_row, cursor.x) == ("  óz", 4))
    terminal.press(LEFT, LEFT, BACKSPACE)
    terminal.see("› " + "x" * 16 + "ó\n  z")


def test_at_finds_files_and_attaches_images(terminal_user, model):
    (terminal_user.project / "my notes.txt").touch()
    Image.new("RGB", (4, 4)).save(terminal_user.project / "shot.png")
    model.always("Seen.")
    terminal = terminal_user.open()
    for query, name, key in [("@mnts", "my notes.txt", TAB), ("@shot", "shot.png", ENTER)]:
        terminal.press(query)
        terminal.see(f"› {name}")
        terminal.press(key)
    terminal.see("› 'my notes.txt' [image 1]")
    terminal.turn("")
    assert len(model.requests[0].images) == 1


def test_at_finds_folders_and_ctrl_v_attaches_the_clipboards_image(terminal_user, model, tmp_path):
    (terminal_user.project / "src/deep").mkdir(parents=True)
    (terminal_user.project / "src/deep/a.py").touch()
    (programs := tmp_path / "programs").mkdir()
    (programs / "wl-paste").write_text(f"#!/bin/sh\nexec cat {tmp_path}/copied.png")
    (programs / "wl-paste").chmod(0o755)
    terminal_user.env["PATH"] = f"{programs}:{terminal_user.env['PATH']}"
    terminal_user.env["WAYLAND_DISPLAY"] = "none"
    model.always("Seen.")
    terminal = terminal_user.open()
    terminal.press("@sr")
    terminal.see("› src/\n")
    terminal.press(TAB, DOWN, ENTER, ctrl("v"))
    terminal.see("The clipboard holds no image")
    Image.new("RGB", (4, 4)).save(tmp_path / "copied.png")
    terminal.press(ctrl("v"))
    terminal.see("› src/deep/ [image 1]")
    terminal.turn("")
    assert len(model.requests[0].images) == 1


def test_history_outlasts_the_run_and_can_be_searched(terminal_user, model):
    model.always("Yes.")
    first = terminal_user.open()
    first.turn("about apples")
    first.turn("about pears")
    first.quit()
    terminal = terminal_user.open()
    terminal.press(UP)
    terminal.see("› about pears")
    terminal.press(ctrl("r"))
    terminal.answer("Earlier prompts", "appl")
    terminal.until(lambda: terminal.caret_row == "› about apples")


def test_the_draft_goes_through_the_external_editor(terminal_user):
    terminal_user.env["EDITOR"] = """sh -c 'echo editing; read word; echo " $word" >> "$0"'"""
    terminal = terminal_user.open()
    terminal.press("begun", ctrl("g"))
    terminal.see("editing")
    assert terminal.modes == terminal.modes_at_start
    terminal.press("finished", ENTER)
    terminal.see("› begun finished")
