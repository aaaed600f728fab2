import enum
import json
from typing import Annotated

import jsonschema
import msgspec
import pytest
from msgspec import Meta, Struct

from triode import TriodeError
from triode.pipeline.wire.adapt import is_strict
from triode.ui.api.tools import schema_of


class Level(enum.Enum):
    LOW = "low"
    HIGH = "high"


class Finding(Struct):
    title: str  # Also a keyword of JSON Schema, like the next.
    default: int | None = None
    level: Level = Level.LOW


class Report(Struct):
    worst: Annotated[Finding, Meta(description="The one to fix first.")]
    others: list[Finding] = []


class Tree(Struct):
    children: "list[Tree]"
    finding: Finding | None = None


@pytest.mark.parametrize(
    "value", [Report(Finding("a"), [Finding("b", 2)]), Tree([Tree([], Finding("c"))])]
)
def test_a_strict_schema_takes_its_values_and_nothing_more(value):
    schema, given = schema_of(type(value), strict=True), json.loads(msgspec.json.encode(value))
    assert is_strict(schema)
    assert schema["type"] == "object"
    jsonschema.validate(given, schema)
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(given | {"extra": 1}, schema)


def test_references_are_spelled_out_and_keep_their_description():
    schema = schema_of(Report)
    assert "$ref" not in json.dumps(schema)
    assert schema["properties"]["worst"]["description"] == "The one to fix first."
    assert list(schema["properties"]["worst"]["properties"]) == ["title", "default", "level"]


@pytest.mark.parametrize("kind", [int, int | None, complex])
def test_a_type_without_fields_is_refused(kind):
    with pytest.raises(TriodeError, match=r"use .*msgspec\.Struct"):
        schema_of(kind)
