"""A running turn keeps the settings that it began with, whatever clients ask meanwhile."""

import pytest

from tests.support.clients import open_clients
from tests.support.extensions import hook, write_hooks
from tests.support.model import Gate
from tests.support.model.calls import run
from triode.pipeline.protocol import items, requests

GUARD = hook("echo not today >&2; exit 2", "Bash")


@pytest.mark.parametrize("through", ["flags", "request"])
async def test_a_client_that_opens_the_thread_does_not_lift_the_turns_guard(
    harness, model, through
):
    write_hooks(harness.home, PreToolUse=GUARD)
    model.script([gate := Gate(), run("touch made")], "Done.")
    no_hooks = {"features.hooks": False}
    async with open_clients(harness) as clients:
        first = await clients.join()
        await first.start("Go.")
        if through == "flags":
            await clients.join(first.id, harness.caller(**no_hooks))
        else:
            await clients.join(first.id, config=no_hooks)
        gate.open()
        await first.end()
    assert not (harness.work / "made").exists()


@pytest.mark.parametrize("asking", [requests.ThreadContextRead, requests.ThreadSettingsUpdate])
async def test_edited_settings_wait_for_the_next_turn(harness, model, asking):
    write_hooks(harness.home, PreToolUse=hook("grep -q forbidden && exit 2; exit 0", "Bash"))
    show = run("echo colour=$COLOUR")
    model.script([gate := Gate(), run("touch forbidden"), show], "Done.", show, "Done.")
    async with open_clients(harness) as clients:
        client = await clients.join()
        await client.start("Go.")
        (harness.home / "hooks.json").unlink()
        harness.configure('shell_environment_policy.set.COLOUR = "red"')
        await client.call(asking(client.id))
        gate.open()
        await client.end()
        await client.turn("Again.")

    outputs = [command.aggregated_output for command in client.items(items.CommandExecution)]
    assert outputs == ["colour=\n", "colour=red\n"]
    assert not (harness.work / "forbidden").exists()


async def test_a_change_in_mid_turn_is_acknowledged_and_holds_from_the_next_turn(harness, model):
    model.script([gate := Gate(), run("true")], "Done.", "Done.")
    async with open_clients(harness) as clients:
        client = await clients.join()
        await client.start("Go.")
        changed = await client.call(requests.ThreadSettingsUpdate(client.id, model="other"))
        gate.open()
        await client.end()
        await client.turn("Again.")

    assert changed.model == "other"
    assert [seen.body["model"] == "other" for seen in model.requests] == [False, False, True]
