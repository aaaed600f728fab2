import re
from contextlib import suppress

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from triode.pipeline.config.schema import Handler
from triode.pipeline.hooks.hook import Hook, hook_tool_call
from triode.pipeline.hooks.verdict import verdict_of
from triode.pipeline.mcp import FormField, blocks_of, fields_in, model_names

names = st.text("a_-.é", min_size=1, max_size=3) | st.text(min_size=60, max_size=70)
scalars = st.none() | st.booleans() | st.integers(-9, 9) | st.sampled_from(["deny", "integer", ""])


def objects(*keys):
    def nested(inner):
        return st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(keys), inner)

    return st.dictionaries(st.sampled_from(keys), st.recursive(scalars, nested, max_leaves=6))


def guard(matcher=None):
    return Hook("PreToolUse", matcher, Handler(command="x"), "file", "user", "key")


@given(st.sets(st.tuples(names, names), max_size=12))
def test_every_tool_gets_a_name_of_its_own_that_providers_take(pairs):
    given_names = set(model_names(pairs).values())
    assert len(given_names) == len(pairs)
    assert all(re.fullmatch(r"mcp__[A-Za-z0-9_]{1,59}", name) for name in given_names)


@given(objects("continue", "decision", "reason", "hookSpecificOutput", "permissionDecision"))
def test_a_guards_answer_is_understood_or_blocks(answer):
    verdict = verdict_of(guard(), 0, msgspec.json.encode(answer).decode(), "")
    assert verdict.failure is None or verdict.decision == "deny"
    assert verdict.decision != "deny" or verdict.reason


@given(objects("type", "enum", "oneOf", "items", "const", "minimum", "default"), st.text("1,x"))
def test_any_form_can_be_shown_and_answered(schema, typed):
    [field] = fields_in({"properties": {"a": schema}})
    assert isinstance(field.hint, str) and isinstance(field.options, list)
    with suppress(ValueError):
        msgspec.json.encode(field.parse(typed))


@pytest.mark.parametrize("typed", ["", "0", "1.5", "nan", "many"])
def test_a_wrong_number_is_asked_for_again(typed):
    field = FormField("age", {"type": "integer", "minimum": 1}, required=True)
    with pytest.raises(ValueError, match=r"required|whole number from 1\."):
        field.parse(typed)


@pytest.mark.parametrize(
    ("matcher", "tool", "arguments", "matches"),
    [
        ("Bash", "exec_command", {"cmd": "ls"}, True),
        ("Bash", "write_stdin", {"chars": "rm -r .\n"}, True),
        ("Bash", "write_stdin", {"chars": ""}, False),
        ("Edit|Write", "apply_patch", {"input": "..."}, True),
        (" bash ", "exec_command", {"cmd": "ls"}, True),
        ("Read, Write", "apply_patch", {"input": "..."}, True),
        ("Bas", "exec_command", {"cmd": "ls"}, False),
        ("^mcp__[a-z]+__get", "mcp__docs__get_page", {}, True),
        ("*", "update_plan", {}, True),
    ],
)
def test_matchers(matcher, tool, arguments, matches):
    assert guard(matcher).matches(hook_tool_call(tool, arguments).names) == matches


@pytest.mark.parametrize(
    ("texts", "value", "is_added"),
    [
        (["Found 2 rows."], [{"id": 1}, {"id": 2}], True),
        (['{"id": 1}', '{"id": 2}'], [{"id": 1}, {"id": 2}], False),
        (["plain"], "plain", False),
        (["3"], 3, False),
    ],
)
def test_a_structured_result_is_dropped_only_if_the_text_repeats_it(texts, value, is_added):
    content = [{"type": "text", "text": text} for text in texts]
    blocks = blocks_of({"content": content, "structuredContent": {"result": value}})
    assert len(blocks) == len(texts) + is_added


@pytest.mark.parametrize(("said", "counts"), [("deny", "deny"), ("ask", "ask"), ("allow", None)])
def test_an_answer_after_other_output_can_only_restrict(said, counts):
    answer = msgspec.json.encode({"hookSpecificOutput": {"permissionDecision": said}})
    printed = f"Checking...\r\n{msgspec.json.format(answer).decode()}\n"
    assert verdict_of(guard(), 0, printed, "").decision == counts
