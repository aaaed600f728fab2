import random
import stat

import pytest

from triode.actors.storage.prompt_history import History
from triode.pipeline.config.settings import Caller
from triode.pipeline.file_search import FileFinder
from triode.ui.chat.message import TypedMessage
from triode.ui.terminal.device.keys import Paste
from triode.ui.terminal.input.composer import Composer


@pytest.fixture
def composer(tmp_path):
    return Composer(Caller(cwd=tmp_path, env={"HOME": str(tmp_path)}), History(tmp_path))


def press(composer, *keys):
    for key in keys:
        composer.press(key)
    return composer.draft.message.text


def test_readline_keys_edit_the_draft(composer):
    assert press(composer, Paste("one two three"), "ctrl w", "ctrl a", "ctrl y") == "threeone two "
    assert press(composer, "meta f", "ctrl k", "ctrl j", "x") == "threeone\nx"
    assert press(composer, "ctrl _") == "threeone\n"


def test_backspace_takes_a_whole_grapheme(composer):
    assert press(composer, Paste("a👨‍👩‍👧e\u0301"), "backspace", "backspace") == "a"


def test_a_large_paste_is_a_chip_and_is_sent_whole(composer):
    log = "!not a command\n" * 600
    assert press(composer, Paste(log), "left", "<", "right", ">") == f"<{log}>"
    assert composer.draft.text == "<[paste 1: 9,000 characters]>"


@pytest.mark.parametrize("command", ["!git status", "/compact"])
def test_a_command_that_is_given_back_takes_in_no_other_text(composer, command):
    composer.give_back([TypedMessage.typed(command)])
    assert composer.draft.message == TypedMessage(command, is_command=True)
    composer.load(TypedMessage("rm the old files"))
    composer.give_back([TypedMessage.typed(command)])
    assert composer.draft.message == TypedMessage(f" {command}\n\nrm the old files")


def test_a_pasted_message_does_not_come_back_as_a_shell_command(composer):
    press(composer, Paste("![logo](a.png)\n" + "touch up\n" * 20))
    composer.give_back([composer.take()])
    assert "touch up" in composer.draft.text and not composer.take().is_command
    assert "touch up" in press(composer, "up") and not composer.take().is_command
    press(composer, *"!ls")
    composer.take()
    assert press(composer, "up") == "!ls" and composer.take().is_command


@pytest.mark.parametrize("keys", [["backspace"], ["ctrl w"], ["left", "delete"]])
def test_deleting_part_of_a_chip_deletes_it_all(composer, keys):
    assert press(composer, "a", " ", Paste("x" * 2000), *keys) == "a "


def test_a_chip_never_makes_a_command(composer):
    press(composer, Paste("!rm this\n" * 20))
    assert not composer.draft.message.is_command


@pytest.mark.parametrize(
    "form", ["{}/my shot.PNG", "'{}/my shot.PNG' ", "file://{}/my%20shot.PNG", "~/my\\ shot.PNG"]
)
def test_a_dropped_image_is_attached(composer, tmp_path, form):
    (tmp_path / "my shot.PNG").touch()
    press(composer, Paste(form.format(tmp_path)))
    assert composer.take() == TypedMessage("[image 1] ", (tmp_path / "my shot.PNG",))


def test_recalling_history_keeps_the_draft(composer):
    press(composer, Paste("earlier"))
    composer.take()
    assert press(composer, Paste("mine"), "up", "up") == "earlier"
    assert press(composer, "down") == "mine"


def test_history_is_private_and_survives_a_torn_line(tmp_path):
    path = tmp_path / "home" / "history.jsonl"
    History(path.parent).add("one")
    with path.open("ab") as file:
        file.write(b'{"version":1,"te\xff\n')
    History(path.parent).add("two\nlines")
    assert History(path.parent).entries == ["two\nlines", "one"]
    assert stat.S_IMODE(path.stat().st_mode) == 0o600


def test_files_named_like_the_query_lead():
    paths = ["docs/a/p/p.md", "src/App.py", "apple/core.py", "zzz.py", "src/mapper.py"]
    found = FileFinder(paths).find("app")
    assert found[:4] == ["apple/", "src/App.py", "src/mapper.py", "apple/core.py"]
    assert found[4:] == ["docs/a/p/p.md"]


@pytest.mark.parametrize(
    ("text", "keys", "result"),
    [
        ("one two three", "0dw.", "three"),
        ("one two three", "0wcwsix⎋w.", "one six six"),
        ("one two three", "02dwP", "one two three"),
        ("one two three", "bbdawu⟲", "one three"),
        ("one two three", "0d2tewD", "e"),
        ("a.b c.d", "0dWi>⎋A<⎋uu", "c.d"),
        ("a,b,c,d", "0f,;x,r-", "a-bc,d"),
        ("f(a, (b), c) 'x y'", "0fcci(z⎋$di'", "f(z) ''"),
        ("one\n  two\nthree", "ggJjddOnew⎋", "new\none two"),
        ("one\ntwo\nthree", "ggyyGpkkdj", "one\none"),
        ("one\ntwo", "ggdw", "\ntwo"),
        ("ab", "0xp3~", "bA"),
        ("a👨‍👩‍👧e\u0301", "hx", "ae\u0301"),
        ("abc", "dzqd⎋9X", "c"),
    ],
)
def test_vim_keys(composer, text, keys, result):
    composer.use_vim(True)
    named = [{"⎋": "esc", "⟲": "ctrl r"}.get(key, key) for key in keys]
    assert press(composer, Paste(text), "esc", *named) == result


def test_vim_keeps_chips_whole_and_takes_no_paste_as_keys(composer):
    composer.use_vim(True)
    assert press(composer, "a", Paste("x" * 2000), "esc", "~", "x", "0", "P") == "x" * 2000 + "a"
    assert press(composer, "d", "d", Paste("dd")) == "dd"


def test_no_vim_key_fails_wherever_the_caret_is(composer):
    composer.use_vim(True)
    keys = [*"hjklwbeWBE0^$Gg;,fFtTdcyiaIAoOpPJ~u.xXDCsSYr2 ('", "esc", "esc", "ctrl r", "ctrl j"]
    for key in random.Random(1).choices(keys, k=4000):
        press(composer, key)
        if len(composer.draft.text) > 60:
            composer.load(TypedMessage("a (b) 'c'\n\n é"))
        assert 0 <= composer.draft.position <= len(composer.draft.text)
