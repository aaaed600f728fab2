"""Unusual values and texts for fuzz tests, and valid JSON with one of them put in."""

import json
import math
import os

from hypothesis import HealthCheck, settings
from hypothesis import strategies as st

TEXTS = ["", " ", "\0", "a\0b", "\ud800", "x" * 300, "x" * 200_000, "a/" * 1500, "\n", "-1", "é*["]
TEXTS += [
    "9" * 5000,
    "²",
    "nan",
    "data:image/png;base64,@",
    "data:image/png;base64,AAAA",
    "~nobody",
]
NUMBERS = [0, -1, 2**31, 2**63 - 1, -(2**63 - 1), 2**64, 10**400, 1e308, 0.5, math.nan, math.inf]
NESTED = [
    json.loads(a * depth + "1" + b * depth)
    for a, b in (("[", "]"), ('{"a":', "}"))
    for depth in (120, 400)
]
WRONG_TYPES = [None, True, 7, "text", [], [None], {}, {"\0": "\0"}, {"": []}]
ODD = [*TEXTS, *NUMBERS, *NESTED, *WRONG_TYPES]


def examples(count):
    """Hypothesis's settings. `TRIODE_TEST_FUZZ=100` tries a hundred times as many."""
    times = int(os.getenv("TRIODE_TEST_FUZZ", "1"))
    return settings(max_examples=count * times, suppress_health_check=list(HealthCheck))


class Schema:
    """`usual` gives the fields whose values must mean something, such as a thread's id."""

    def __init__(self, schema, usual):
        self._root, self._usual = schema, usual

    def mutations(self, schema=None):
        """Each value that is valid but for one odd part."""
        for option in self._options(self._root if schema is None else schema):
            if "properties" in option:
                valid = self.valid(option)
                for name, inner in option["properties"].items():
                    # With no provider named, triode would look for one at its usual address.
                    values = self.mutations(inner)
                    if "provider" in name.lower():
                        values = filter(lambda value: str(value or "").strip(), values)
                    yield from (valid | {name: value} for value in values)
            elif option.get("type") == "array":
                yield from ([item] for item in self.mutations(option.get("items") or {}))
            elif option.get("type") == "object":
                inner = option.get("additionalProperties") or {}
                yield from ({"a": value} for value in self.mutations(inner))
                yield from ({text: "a"} for text in TEXTS)
            elif option.get("type") != "null" and "enum" not in option:
                kinds = {"string": TEXTS, "integer": NUMBERS, "number": NUMBERS, "boolean": []}
                yield from kinds.get(option.get("type"), ODD)
        yield from WRONG_TYPES[:4]

    def valid(self, schema):
        option = next(o for o in self._options(schema) if o.get("type") != "null")
        if "enum" in option:
            return option["enum"][0]
        if "properties" in option:
            return {
                name: self._usual[name] if name in self._usual else self.valid(inner)
                for name, inner in option["properties"].items()
                if name in option.get("required", ())
            }
        if option.get("type") == "array":
            return [self.valid(option.get("items") or {})]
        return {"integer": 1, "number": 1, "boolean": False, "object": {}}.get(
            option.get("type"), "a"
        )

    def _options(self, schema):
        if "$ref" in schema:
            return [self._root["$defs"][schema["$ref"].rpartition("/")[2]]]
        return [o for inner in schema.get("anyOf", ()) for o in self._options(inner)] or [schema]


def mutations(value):
    """Each copy of this JSON value in which one part is missing or odd."""
    yield from ODD
    if isinstance(value, dict):
        for key, inner in value.items():
            yield {name: other for name, other in value.items() if name != key}
            yield from (value | {key: odd} for odd in mutations(inner))
    elif isinstance(value, list):
        for place, inner in enumerate(value):
            yield from ([*value[:place], odd, *value[place + 1 :]] for odd in mutations(inner))


# Text that is hard on a Markdown parser, a layout or a terminal.
PIECES = [
    *("\n", "\n", "\n", "\n\n", " ", "  ", "    ", "\t", "\r", "\r\n", "\xa0", "a", "word ", "W"),
    *("- ", "* ", "+ ", "-", "1. ", "2) ", "123456789. ", "> ", ">", "# ", "## User", "===", "---"),
    *("*", "**", "_", "~~", "~~~", "`", "``", "```", "```python\n", "\\", "|", "|-|-|\n", "a|b\n"),
    *("[", "]", "(", ")", "![", "](", "!", "[x]", "[x]: ", ":", '"', "<", "&", "&lt;", "&#10;"),
    *("<script>", "<img src=x>", "<!--", "<javascript:x>", "](javascript:x)", "](//a.test/i)"),
    *("javascript&colon;x", "&amp;colon;", "http://a.test/", "&#x202e;", "&#27;", "&#32;"),
    *("\x1b[2J", "\x1b]0;", "\x07", "\0", "\x9b", "\u202e", "\u2028", "山", "\u0301", "👩\u200d💻"),
    *("@@ -1 +1 @@\n", "diff --git ", 'diff --git "a\\x" "b/\\x"\n'),
]
_runs = st.tuples(st.sampled_from(PIECES), st.sampled_from([1] * 20 + [2, 3, 40]))
odd_text = st.lists(_runs, max_size=30).map(lambda runs: "".join(piece * n for piece, n in runs))
