import subprocess
import sys

import pytest

from tests.support.model import ScriptedModel, http_error, say, usage
from tests.support.sampling import open_model, request, sample, settings_for, user
from tests.support.web import web_server
from triode.actors.providers import telemetry

otlp = pytest.importorskip(
    "opentelemetry.proto.collector.trace.v1.trace_service_pb2", reason="needs the `otel` extra"
)


@pytest.fixture
def collector():
    with web_server() as server:
        yield server


def spans_in(posts):
    batches = [otlp.ExportTraceServiceRequest.FromString(post.body) for post in posts]
    scopes = [scope for b in batches for r in b.resource_spans for scope in r.scope_spans]
    return [span for scope in scopes for span in scope.spans]


def attributes(span):
    return {a.key: a.value.string_value or a.value.int_value for a in span.attributes}


@pytest.mark.parametrize("enabled", [True, False])
async def test_spans_reach_the_collector_only_when_asked_for(collector, tmp_path, enabled):
    env = {"OTEL_EXPORTER_OTLP_ENDPOINT": collector.origin}
    env["OTEL_EXPORTER_OTLP_HEADERS"] = "x-team=a%20b"
    with ScriptedModel([say("private"), usage(input=7)], http_error(400, "private")) as server:
        settings = settings_for(server, tmp_path, env=env, telemetry=enabled)
        async with open_model(settings) as model:
            with telemetry.turn_span(model):
                await sample(model, request(user("private")))
                with telemetry.tool_span(settings, "shell", "c1") as span:
                    span.fail("tool_error")
                await sample(model)
    if not enabled:
        assert collector.seen == []
        return
    answered, tool, refused, turn = spans = spans_in(collector.seen)
    names = ["chat scripted", "execute_tool shell", "chat scripted", "invoke_agent triode"]
    assert [span.name for span in spans] == names
    assert {span.parent_span_id for span in spans[:3]} == {turn.span_id}
    assert attributes(answered)["gen_ai.usage.input_tokens"] == 7
    assert attributes(turn)["gen_ai.conversation.id"] == "thread-1"
    assert [attributes(span)["error.type"] for span in (tool, refused)] == ["tool_error", "request"]
    assert collector.seen[0].headers["x-team"] == "a b"
    assert b"private" not in b"".join(post.body for post in collector.seen)


def test_the_stream_reader_loads_nothing_optional():
    code = "import sys, triode.actors.stream_reader; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"opentelemetry", "genai_prices", "trio_websocket"} & set(loaded)
