"""triode's own parsers give a result or a clear error, whatever is done to their input."""

import io
from contextlib import suppress
from functools import partial
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support import sampling
from tests.support.fuzzing import examples, mutations
from tests.support.model import call, say, think, usage
from tests.support.model.formatters import FORMATTERS, as_json
from triode.pipeline.batch.tasks import TaskReader
from triode.pipeline.config.keys import leaves
from triode.pipeline.config.layers import parse_toml
from triode.pipeline.errors import TriodeError
from triode.pipeline.history import ToolCall
from triode.pipeline.json_text import encode_json
from triode.pipeline.output_schema import OutputSchema
from triode.pipeline.patch import Update, heredoc_patch, parse_patch
from triode.pipeline.patch.rewrite import rewrite
from triode.pipeline.policy.rules import literal_calls, propose_prefix, rules_from
from triode.pipeline.protocol import catalog, jsonrpc
from triode.pipeline.sampling import ItemDone, ToolSpec
from triode.pipeline.sandbox.proxy_requests import BadRequest, parse_request
from triode.pipeline.skills import split_front_matter
from triode.pipeline.tools import admitted
from triode.pipeline.transcript import views
from triode.pipeline.transcript.reader import Transcript
from triode.pipeline.wire import faults

pytestmark = pytest.mark.filterwarnings("ignore:The metaschema")

PATCH = (
    "*** Begin Patch\n*** Add File: a\n+a\n*** Update File: b\n*** Move to: c\n@@ one\n two\n"
    "-three\n+3\n\n@@\n-four\n*** End of File\n*** Delete File: d\n*** End Patch\n"
)
SCRIPT = (
    "A=1 env -i git push \"$A\" $'\\x41\\101' >o 2>&1 && (cd x; bash -c 'rm {a,b}') | xargs rm\n"
    "for f in `ls` $(ls); do timeout 5 cat <<E\n${f:-$((1+2))}\nE\ndone; find . -exec rm {} +"
)
RULES = (
    'prefix_rule(["git", ["push", "pull"]], "forbidden", match=["git push"], not_match=[["ls"]])\n'
    'prefix_rule(pattern=["ls"])\nnetwork_rule("*.a.test", "https", "deny")\n'
    'host_executable(name="git", paths=["/bin/git"])\n'
)
SCHEMA = {
    "$schema": "https://json-schema.org/draft/2020-12/schema",
    "type": "object",
    "properties": {"a": {"$ref": "#/$defs/a"}, "b": {"type": "number", "multipleOf": 0.5}},
    "required": ["a", "b"],
    "additionalProperties": False,
    "$defs": {"a": {"anyOf": [{"type": "string", "pattern": "^a"}, {"items": {"enum": [1]}}]}},
}
TASK = {"id": "a", "prompt": "Go.", "check": "true", "max_time": 5, "config": {"model": "m"}}
TURN = {"threadId": "t", "input": [{"type": "text", "text": "Go."}], "sandboxPolicy": None}
TRANSCRIPT = next((Path(__file__).parents[1] / "samples/transcript-1").iterdir()).read_bytes()


def text(data):
    return data.decode(errors="replace")


def read_patch(data):
    for operation in parse_patch(text(data)):
        if isinstance(operation, Update):
            rewrite(b"one\r\ntwo\nthree\nfour", operation.chunks)


def read_script(data):
    heredoc_patch(text(data))
    propose_prefix(text(data), None)
    rules_from("rules", literal_calls(RULES)).judge(text(data))


def read_rules(data):
    rules_from("rules", literal_calls(text(data)) or ()).judge("git push")


def read_message(data):
    message = jsonrpc.parse(data)
    if kind := catalog.client_requests().get(message.method):
        jsonrpc.request(message.id, jsonrpc.typed(message.params, kind))


def read_transcript(data):
    transcript = Transcript(data, lambda line: line, "transcript")
    state = transcript.state(transcript.header())
    encode_json([transcript.turns(), views.stored_thread(transcript), state.history])
    encode_json([*views.usage_by_day(transcript, 0), *views.costly_results(transcript, 3)])
    views.context_shares(state.history, state.tokens_used(0))


def read_proxy_request(data):
    with suppress(BadRequest):
        request = parse_request(data)
        assert request.for_server() and request.for_proxy(None)


def read_tasks(data):
    reader = TaskReader(None)
    for _, task, _ in reader.tasks(reader.rows(io.StringIO(text(data), newline=None))):
        assert task.digest and task.settings is not None


def read_schema(data):
    if isinstance(schema := jsonrpc.parse(b'{"params":%s}' % data).params, dict):
        tools = (ToolSpec("tool", "A tool.", schema),)
        for name in FORMATTERS:
            sampling.body(sampling.target(name), tools=tools)
        OutputSchema(schema).problem_with('{"a": "a", "b": 1e308}')
        for name in FORMATTERS:
            sampling.body(
                sampling.target(name, facts={"structured_output": True}), output_schema=schema
            )


def read_stream(name, data):
    """What it gives must be fit to store, and to send back."""
    events = list(sampling.parse(sampling.target(name), data).events)
    items = [event.item for event in events if isinstance(event, ItemDone)]
    kept = [admitted(item, False)[0] if isinstance(item, ToolCall) else item for item in items]
    encode_json(events)
    sampling.body(sampling.target(name), *kept)


def events_of(name, *parts):
    formatter = FORMATTERS[name]()
    return [
        *formatter.start(),
        *(e for part in parts for e in formatter.part(part)),
        *formatter.end(),
    ]


def as_stream(events):
    events = events if isinstance(events, list) else [events]
    return b"".join(e if isinstance(e, bytes) else b"data: %s\n\n" % as_json(e) for e in events)


REPLY = (think("Hm."), say("Hello."), call("shell", cmd="ls"), usage())
ERROR = {"error": {"message": "Try again in 2s. Limit 10", "code": 429, "type": "rate_limit"}}
# Each parser, with valid JSON and the way to write that out.
OF_JSON = {
    "message": (read_message, {"id": 1, "method": "turn/start", "params": TURN}, as_json),
    "schema": (read_schema, SCHEMA, as_json),
    "tasks": (read_tasks, TASK, as_json),
    "error": (lambda data: faults.from_response(400, {}, data, 0), ERROR, as_json),
    **{n: (partial(read_stream, n), events_of(n, *REPLY), as_stream) for n in FORMATTERS},
}
# Each parser, with valid input.
PARSERS = {
    "patch": (read_patch, PATCH.encode()),
    "script": (read_script, SCRIPT.encode()),
    "heredoc": (read_script, f"cd a && apply_patch <<'E'\n{PATCH}E\n".encode()),
    "rules": (read_rules, RULES.encode()),
    "transcript": (read_transcript, TRANSCRIPT),
    "proxy": (
        read_proxy_request,
        b"GET http://[::1]:81/a?b HTTP/1.1\r\nHost: a\r\nProxy-Authorization: Basic YTpi",
    ),
    "tunnel": (read_proxy_request, b"CONNECT a.test:443 HTTP/1.1\r\nHost: a.test"),
    "table": (read_tasks, b'id,prompt,max_time,config\na,"Go, now.",5,"{""model"": ""m""}"\n'),
    "front matter": (
        lambda data: encode_json(split_front_matter(text(data))),
        b'---\nname: "a\\u00e9"\ndescription: >\n  b\ntools: [c, {d: &e f}, *e]\n---\nBody',
    ),
    "toml": (
        lambda data: list(leaves(parse_toml("file", text(data)))),
        b'a = [1, {b = 2.5}]\n[c."d"]\ne = 2027-01-01T00:00:00Z\n',
    ),
    **{name: (read, write(valid)) for name, (read, valid, write) in OF_JSON.items()},
}
PIECES = [
    *(bytes([byte]) for byte in b"\0\xff\n\r \"'\\`$([{}])<>|&;:,.-=#@*9"),
    *(b"$(", b"${a:-", b"<(", b"((", b'{"a":', b"\\ud800", b"\\U00110000", b"e999", b"null"),
    *(
        "²".encode(),
        "\ufeff".encode(),
        b"env ",
        b"eval ",
        b"<<E ",
        b"if a; then ",
        b"<think></think>",
    ),
]
# Where in the input, how many bytes to take out, what to put in, and how many times.
EDITS = st.tuples(
    st.floats(0, 1), st.integers(0, 8), st.sampled_from(PIECES), st.sampled_from([0, 1, 20, 1200])
)


def edited(data, edits):
    for place, cut, piece, times in edits:
        start = int(place * len(data))
        data = data[:start] + piece * times + data[start + cut :]
    return data


@pytest.mark.parametrize("name", PARSERS)
@examples(25)
@given(edits=st.lists(EDITS, min_size=1, max_size=3))
def test_damaged_input(name, edits):
    read, valid = PARSERS[name]
    with suppress(TriodeError):
        read(edited(valid, edits))


@pytest.mark.parametrize("name", PARSERS)
def test_the_undamaged_input_is_read_without_an_error(name):
    read, valid = PARSERS[name]
    read(valid)


@pytest.mark.parametrize(
    "schema", [{"$schema": 1}, {"$schema": "http://["}, {"$ref": "#/title", "title": "a"}]
)
def test_a_schema_that_the_library_cannot_use_is_named_as_the_cause(schema):
    with pytest.raises(TriodeError, match="the output schema"):
        OutputSchema(schema).problem_with("{}")


@pytest.mark.parametrize("part", ["a.", '"a\\"b" . '])
def test_a_dotted_key_without_an_end_is_refused(part):
    with pytest.raises(TriodeError, match="nests too deeply"):
        parse_toml("file", part * 5000 + "a = 1")


def test_an_escape_beyond_unicode_costs_front_matter_nothing():
    assert split_front_matter('---\na: "\\U00110000"\nb: c\n---\n')[0]["b"] == "c"


@pytest.mark.parametrize("name", OF_JSON)
def test_odd_values(name):
    read, valid, write = OF_JSON[name]
    cases = list(mutations(valid))

    @examples(60)
    @given(st.integers(0, len(cases) - 1))
    def check(number):
        with suppress(TriodeError):
            read(write(cases[number]))

    check()
