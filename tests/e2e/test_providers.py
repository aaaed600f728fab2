"""Whole turns through the installed command, on each transport."""

import pytest

from tests.support.model import cut, http_error, raw, say, think
from tests.support.model.calls import run
from tests.support.sampling import TRANSPORTS


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_a_dropped_stream_repeats_no_command_and_no_text(harness, model, transport):
    websocket = transport == "websocket"
    harness.configure(wire="responses" if websocket else transport, supports_websockets=websocket)
    broken = [think("Hm."), say("Appending."), run("echo x >> n.txt"), cut()]
    model.always(lambda seen: "Done." if seen.outputs else broken)
    done = harness.exec("Append a line.")
    assert (harness.work / "n.txt").read_text() == "x\n"
    assert (done.stdout, done.stderr.count("Appending.")) == ("Done.\n", 1)
    assert "retry 1" in done.stderr


def test_a_thread_that_ran_out_of_quota_goes_on_at_another_provider(harness, model):
    spent = http_error(429, "No credit is left.", "insufficient_quota")
    model.script([think("Hm."), run("echo kept")], spent, "Done.")
    assert "No credit is left." in harness.exec("Work.", code=1).stderr
    other = f'model_providers.other={{base_url="{model.url}", wire_api="anthropic"}}'
    switch = ["-c", other, "-c", "model_provider=other", "-m", "claude-opus-5-6"]
    assert harness.exec(*switch, "resume", "--last", "Go on.").stdout == "Done.\n"
    assert model.requests[-1].wire == "anthropic"
    assert "kept" in model.requests[-1].outputs[0]


@pytest.mark.parametrize("code", ["server_error", "invalid_prompt"], ids=["retried", "final"])
def test_the_tokens_of_a_failed_response_count(harness, model, code):
    response = {"error": {"code": code, "message": "no"}, "usage": {"input_tokens": 5000}}
    model.script(raw({"type": "response.failed", "response": response}))
    model.always("done")
    is_retried = code == "server_error"
    events = harness.exec("--json", "go", code=int(not is_retried)).stdout
    assert f'"input_tokens":{5100 if is_retried else 5000},' in events.splitlines()[-1]
