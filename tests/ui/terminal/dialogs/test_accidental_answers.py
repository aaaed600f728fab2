"""The guard against answering by accident, on a clock that the test turns."""

from contextlib import asynccontextmanager

import pytest
import trio
from trio.testing import wait_all_tasks_blocked

from triode.ui.chat.notes import Choice
from triode.ui.terminal.device.keys import Paste
from triode.ui.terminal.dialogs.widgets import Dialogs, Menu, paragraphs
from triode.ui.terminal.render.rows import text_of

CHOICES = [Choice("Yes", "yes", key="y"), Choice("Always", "always"), Choice("No", "no", key="n")]


class User:
    def __init__(self, clock):
        self.clock, self.dialogs = clock, Dialogs(lambda: None, lambda _: None)
        self.menu, self.draft = Menu("Run it?", CHOICES), []

    def press(self, *keys):
        for key in keys:
            self.draft += self.dialogs.press(key)
            self.wait(0.15)

    def wait(self, seconds):
        self.clock.jump(seconds)
        self.dialogs.tick(drafting=any(key != "enter" for key in self.draft))


@asynccontextmanager
async def asked(clock):
    user = User(clock)
    async with trio.open_nursery() as nursery:
        nursery.start_soon(user.dialogs.ask_unprompted, user.menu)
        await wait_all_tasks_blocked()
        user.wait(0)
        yield user
        nursery.cancel_scope.cancel()


@pytest.mark.parametrize("pause", [0, 60])
@pytest.mark.parametrize(
    "keys",
    [
        [*"yes", "enter"],
        [*"why", "enter"],
        [*"2 more", "enter"],
        [Paste("y"), "enter"],
        [Paste("y\n")],
    ],
)
async def test_text_goes_to_the_composer(mock_clock, pause, keys):
    async with asked(mock_clock) as user:
        user.wait(pause)
        user.press(*keys)
        user.wait(60)
        assert user.draft == keys
        assert not user.menu.closed.is_set()


async def test_an_enter_that_was_already_on_its_way_answers_nothing(mock_clock):
    async with asked(mock_clock) as user:
        user.press(*["enter"] * 20)
        assert not user.menu.closed.is_set()


async def test_a_draft_keeps_the_keys_however_long_the_user_thinks(mock_clock):
    async with asked(mock_clock) as user:
        user.press("a")
        user.wait(60)
        user.press("y")
        user.wait(60)
        assert user.draft == ["a", "y"]
        user.press("ctrl o", "down", "enter")
        assert user.menu.answer == "always"


@pytest.mark.parametrize(
    ("keys", "answer"), [(["y"], "yes"), (["n"], "no"), (["2"], None), (["2", "enter"], "always")]
)
async def test_a_lone_letter_answers_and_a_digit_selects(mock_clock, keys, answer):
    async with asked(mock_clock) as user:
        user.wait(1)
        user.press(*keys)
        user.wait(1)
        assert user.menu.answer == answer


def test_a_body_taller_than_the_screen_says_so_and_scrolls():
    menu = Menu("Run it?", CHOICES, paragraphs(*(f"line {n}" for n in range(50))))
    assert len(rows := menu.rows(40, 12, True)) == 12
    assert "rows 1-5 of 50" in text_of(rows[7])
    for _ in range(10):
        menu.press("page down")
    assert "line 49" in text_of(menu.rows(40, 12, True)[6])


def test_on_a_small_screen_the_choices_scroll_and_the_subject_stays():
    menu = Menu("Run it?", [Choice(f"choice {n}", n) for n in range(9)], paragraphs("a", "b", "c"))
    menu.press("up")
    shown = [text_of(row).strip() for row in menu.rows(40, 9, True)]
    assert shown[2:5] == ["a", "b", "c"]
    assert shown[-1] == "› 9. choice 8"
