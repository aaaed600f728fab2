"""Odd values, and valid JSON with one of them put in."""

import json
import math
import os

from hypothesis import HealthCheck, settings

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

    def spoiled(self, schema=None):
        """Each value that is valid but for one odd part."""
        for option in self._options(self._root if schema is None else schema):
            if "properties" in option:
                valid = self.valid(option)
                for name, inner in option["properties"].items():
                    # With no provider named, triode would look for one at its usual address.
                    values = self.spoiled(inner)
                    if "provider" in name.lower():
                        values = filter(lambda value: str(value or "").strip(), values)
                    yield from (valid | {name: value} for value in values)
            elif option.get("type") == "array":
                yield from ([item] for item in self.spoiled(option.get("items") or {}))
            elif option.get("type") == "object":
                inner = option.get("additionalProperties") or {}
                yield from ({"a": value} for value in self.spoiled(inner))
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


def spoiled_parts(value):
    """Each copy of this JSON value in which one part is missing or odd."""
    yield from ODD
    if isinstance(value, dict):
        for key, inner in value.items():
            yield {name: other for name, other in value.items() if name != key}
            yield from (value | {key: odd} for odd in spoiled_parts(inner))
    elif isinstance(value, list):
        for place, inner in enumerate(value):
            yield from ([*value[:place], odd, *value[place + 1 :]] for odd in spoiled_parts(inner))
