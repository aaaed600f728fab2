"""`triode doctor --live`, against servers and models that each fall short in one way."""

import pytest

from tests.support.model import http_error, say, think, usage
from tests.support.model.calls import edit, run
from tests.support.sampling import TRANSPORTS, settings_for
from triode.ui.cli.live_check import check_live

GOOD = {
    "tool call": [think("Hm."), run("cat word.txt")],
    "second step": [say("It is pineapple."), usage(5000, cached=4096)],
    "patch": edit("shop.ini", "port = 80", "port = 8080"),
    "image": "Green.",
}


def replies(**changes):
    def reply(seen):
        step = "second step" if seen.outputs else "tool call"
        step = "patch" if "shop.ini" in seen.text else "image" if "colour" in seen.text else step
        return changes.get(step.replace(" ", "_"), GOOD[step])

    return reply


async def findings(server, home, transport="responses", **config):
    found = []
    await check_live(settings_for(server, home, transport, **config), found.append)
    return found


@pytest.mark.parametrize("transport", TRANSPORTS)
async def test_a_good_model_passes_every_check_in_four_requests(model, tmp_path, transport):
    model.always(replies())
    found = await findings(model, tmp_path, transport, model="gpt-5.5")
    subjects = ["request", "tool call", "second step", "cache", "patch", "image", "usage"]
    assert [each[:2] for each in found] == [(subject, "ok") for subject in subjects]
    assert (len(model.requests), model.rejections) == (4, [])
    assert model.requests[-1].images


@pytest.mark.parametrize(
    ("change", "subject", "verdict", "words"),
    [
        ({"tool_call": http_error(401)}, "request", "problem", "No key was sent"),
        (
            {"tool_call": http_error(429, headers={"retry-after": "99"})},
            "request",
            "problem",
            "wait",
        ),
        ({"tool_call": '<tool_call>{"name": "exec_command"}'}, "tool call", "problem", "--jinja"),
        ({"tool_call": "I cannot."}, "tool call", "problem", "trained to use tools"),
        ({"second_step": http_error(400, "Roles differ.")}, "second step", "problem", "Roles"),
        ({"second_step": [say("What?"), usage(cached=9)]}, "second step", "problem", "template"),
        ({"second_step": "Pineapple."}, "cache", "warning", "Turn on prompt caching"),
        ({"second_step": [say("Pineapple."), usage(0, 0)]}, "cache", "warning", "no token counts"),
        ({"patch": edit("shop.ini", "nonesuch", "x")}, "patch", "warning", "does not apply"),
        ({"patch": edit("shop.ini", "port = 80", "x")}, "patch", "warning", "does not make"),
        ({"image": "Blue."}, "image", "warning", 'images = false under [models."scripted"]'),
        ({"image": http_error(400, "No image input.")}, "image", "warning", "No image input."),
    ],
)
async def test_a_fault_is_named_with_what_to_change(
    model, tmp_path, change, subject, verdict, words
):
    model.always(replies(**change))
    [fault] = [each for each in await findings(model, tmp_path) if each.verdict != "ok"]
    assert fault[:2] == (subject, verdict)
    assert words in fault.detail


@pytest.mark.parametrize(
    ("status", "refuses", "fix"),
    [
        (404, lambda seen: seen.wire != "chat", 'wire_api = "chat" under [model_providers.'),
        (400, lambda seen: b'"custom"' in seen.raw, "freeform_tools = false"),
        (400, lambda seen: "reasoning" in seen.body, "efforts = []"),
    ],
)
async def test_the_setting_that_mends_a_refusal_is_found(model, tmp_path, status, refuses, fix):
    model.always(lambda seen: http_error(status) if refuses(seen) else "Hello.")
    facts = {"scripted": {"freeform_tools": True}}
    [finding] = await findings(model, tmp_path, models=facts, model_reasoning_effort="high")
    assert f"It works with {fix}" in finding.detail


def test_the_command_carries_out_no_call_and_fails_only_for_a_problem(harness, model):
    model.always(replies(tool_call=run("touch word.txt"), image="Blue.\x1b[2J"))
    shown = harness.run("doctor", "--live", "-s", "danger-full-access").stdout
    assert "ok: tool call" in shown and "warning: image" in shown and "\x1b" not in shown
    assert not (harness.work / "word.txt").exists()
    model.always("No.")
    harness.run("doctor", "--live", "-s", "danger-full-access", code=1)
