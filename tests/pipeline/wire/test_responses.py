"""The ways in which gateways depart from Responses."""

import pytest

from tests.support.sampling import parse, target

THOUGHT = {"type": "reasoning", "summary": []}
SAID = {"type": "message", "content": [{"type": "output_text", "text": "Looking."}]}
CALL = {"type": "function_call", "call_id": "1", "name": "shell", "arguments": "{}"}


@pytest.mark.parametrize("streamed", range(4))
def test_an_item_counts_once_whether_or_not_it_was_streamed(streamed):
    items = [THOUGHT, SAID, CALL]
    events = [{"type": "response.output_item.done", "item": item} for item in items[:streamed]]
    closing = {"output": [item | {"id": "another"} for item in items]}
    got = parse(target("responses"), *events, {"type": "response.completed", "response": closing})
    assert [type(item).__name__ for item in got.items] == ["Reasoning", "Message", "ToolCall"]
