"""A server that dies again and again."""

import trio

from tests.support.embedded import drive
from tests.support.mcp import Stub
from tests.support.model import call
from triode.actors.extensions.mcp import servers


async def test_the_pause_before_a_restart_doubles_up_to_a_limit(harness, model, monkeypatch):
    hours = []

    async def note_the_pause(deadline):
        hours.append(round((deadline - trio.current_time()) / 3600))

    monkeypatch.setattr(servers, "_FIRST_PAUSE", 3600)
    monkeypatch.setattr(servers, "_LONGEST_PAUSE", 5 * 3600)
    monkeypatch.setattr(trio, "sleep_until", note_the_pause)
    harness.configure(Stub(harness).settings(required=True))
    deaths = (call("mcp__stub__die", attempt=number) for number in range(3))
    model.script(*deaths, call("mcp__stub__add_note"), "Done.")
    async with drive(harness) as thread:
        await thread.turn("Go")
    assert hours == [2, 4, 5]
    assert model.requests[-1].outputs[-1] == "did add-note"
