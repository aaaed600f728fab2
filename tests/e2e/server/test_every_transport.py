"""One suite, run over each way of reaching the server. A transport's tests share one server."""

import base64
import json
import tempfile
from pathlib import Path

import pytest

from tests.support.harness import Harness
from tests.support.model import Gate, ScriptedModel, call, say, stall, unfinished
from tests.support.model.calls import run
from tests.support.rpc import TRANSPORTS, Refused, serving
from tests.support.waiting import wait_until

ASKS = "item/commandExecution/requestApproval"


@pytest.fixture(scope="module", params=TRANSPORTS)
def served(request):
    with tempfile.TemporaryDirectory() as folder, ScriptedModel() as model:
        harness = Harness(Path(folder).resolve(), model)
        with serving(harness, request.param) as server:
            rpc = server.connect()
            with pytest.raises(Refused, match="Not initialized"):
                rpc.call("thread/list")
            yield harness, rpc.initialize()
        harness.check_nothing_is_left()


@pytest.fixture
def harness(served):
    return served[0]


@pytest.fixture
def rpc(served):
    served[1].forget()
    return served[1]


def test_a_turn_is_told_in_order_after_its_response(harness, rpc):
    harness.model.script(run("echo made > made.txt; echo ran"), say("All ", "done\u2028😀"))
    thread = rpc.thread(model=None, config=None, dynamicTools=None, somethingNew=1)
    rpc.next("thread/started")
    rpc.forget()
    turn = rpc.turn(thread, effort=None)

    order = [message.get("method", "response") for message in rpc.log]
    assert order[:4] == ["response", "thread/status/changed", "turn/started", "item/started"]
    assert order[-2:] == ["thread/status/changed", "turn/completed"]
    assert order.count("item/started") == order.count("item/completed") == 3
    assert "".join(e["delta"] for e in rpc.seen("item/agentMessage/delta")) == "All done\u2028😀"
    assert turn["status"] == "completed"
    assert (harness.work / "made.txt").read_text() == "made\n"


@pytest.mark.parametrize(
    ("answer", "status"),
    [
        ({"result": {"decision": "accept"}}, "completed"),
        ({"result": {"decision": "decline"}}, "declined"),
        ({"result": {"decision": "perhaps"}}, "declined"),
        ({"error": {"code": -32601, "message": "no"}}, "declined"),
    ],
)
def test_only_a_yes_runs_the_command(harness, rpc, answer, status):
    (made := harness.work / "approved").unlink(missing_ok=True)
    harness.model.script(run("touch approved"), "Over.")
    rpc.start(rpc.thread(approvalPolicy="untrusted"))
    question = rpc.next(ASKS)
    rpc.send({"id": question["id"], **answer})

    assert rpc.next("serverRequest/resolved")["params"]["requestId"] == question["id"]
    assert rpc.end()["status"] == "completed"
    assert [item["status"] for item in rpc.items("commandExecution")] == [status]
    assert made.exists() == (status == "completed")


def test_a_dynamic_tool_runs_in_the_client(harness, rpc):
    schema = {"type": "object", "properties": {"key": {"default": None}}}
    tool = {"type": "function", "name": "look_up", "description": "Finds.", "inputSchema": schema}
    harness.model.script(call("look_up", key=None), "Found.")
    rpc.start(rpc.thread(dynamicTools=[tool]))
    asked = rpc.next("item/tool/call")
    result = {"success": True, "contentItems": [{"type": "inputText", "text": "42"}]}
    rpc.send({"id": asked["id"], "result": result})
    rpc.end()

    assert asked["params"]["arguments"] == {"key": None}
    assert harness.model.requests[-1].tools["look_up"]["parameters"] == schema
    assert harness.model.requests[-1].outputs == ["42"]


def test_steering_joins_the_turn_and_an_interrupt_completes_its_items(harness, rpc):
    harness.model.script([gate := Gate(), say("First.")], [unfinished(say("Half")), stall()])
    turn = rpc.start(thread := rpc.thread())
    gate.reached.wait()
    more = [{"type": "text", "text": "Also this.", "text_elements": []}]
    steered = rpc.call("turn/steer", threadId=thread, expectedTurnId=turn, input=more)
    gate.open()
    rpc.next("item/agentMessage/delta", lambda event: event["delta"] == "Half")
    with pytest.raises(Refused, match=f"but found {turn}$"):
        rpc.call("turn/interrupt", threadId=thread, turnId="another")
    rpc.call("turn/interrupt", threadId=thread, turnId=turn)

    assert steered == {"turnId": turn}
    assert rpc.end()["status"] == "interrupted"
    assert len(rpc.seen("item/started")) == len(rpc.seen("item/completed"))


@pytest.mark.parametrize(
    ("sent", "id", "code", "cause"),
    [
        (b'{"id":0,"method":"thread/list"', 0, -32700, "not JSON"),
        (b"hello", None, -32700, "not JSON"),
        (b'[{"id":0,"method":"thread/list"}]', None, -32600, "not a JSON-RPC message"),
        (b'{"id":"a","method":"no/such"}', "a", -32600, "unknown method no/such"),
        (b'{"id":0,"method":"thread/read"}', 0, -32600, "threadId"),
        (b'{"id":0,"method":"thread/list","params":{"limit":"9"}}', 0, -32600, "limit"),
        (b'{"id":0,"method":"thread/read","params":{"threadId":"\\ud83d"}}', 0, -32600, "thread"),
        (b'{"id":0,"method":"x","params":' + b"[" * 9999 + b"]" * 9999 + b"}", 0, -32600, "nest"),
    ],
    ids=["cut", "words", "batch", "method", "missing", "type", "surrogate", "deep"],
)
def test_bad_input_is_answered_and_the_connection_lives_on(rpc, sent, id, code, cause):
    rpc.send({"method": "unheard/of"}, {"id": 999_999, "result": {}}, sent)
    with pytest.raises(Refused, match=cause) as refusal:
        rpc.answer_to(id)
    assert refusal.value.code == code
    assert rpc.call("account/read")["requiresOpenaiAuth"] is False
    assert sum("method" not in message for message in rpc.log) == 2


def test_ten_thousand_requests_at_once_get_ten_thousand_answers(rpc):
    ids = [f"n{number}" for number in range(10_000)]
    rpc.send(*(json.dumps({"id": id, "method": "thread/loaded/list"}).encode() for id in ids))
    answers = []
    while len(answers) < len(ids):
        answers += [message for message in [rpc.read()] if "method" not in message]
    assert sorted(answer["id"] for answer in answers if "result" in answer) == sorted(ids)


def test_a_command_streams_both_ways_and_can_be_stopped(harness, rpc):
    streams = {"processId": "p", "streamStdin": True, "streamStdoutStderr": True}
    running = rpc.ask("command/exec", command=["sh", "-c", "cat >&2; sleep 99"], **streams)
    rpc.call("command/exec/write", processId="p", deltaBase64="/wA=", closeStdin=True)
    output = rpc.next("command/exec/outputDelta")["params"]
    wait_until(lambda: harness.processes("sleep"))
    rpc.call("command/exec/terminate", processId="p")

    assert (output["stream"], base64.b64decode(output["deltaBase64"])) == ("stderr", b"\xff\0")
    assert rpc.answer_to(running)["exitCode"] > 128
    assert not harness.processes("sleep")
