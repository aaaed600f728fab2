import enum
import json
from dataclasses import dataclass
from datetime import date, datetime, timedelta
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, TypedDict
from uuid import UUID

import jsonschema
import msgspec
import pytest
from msgspec import Meta, Struct

from triode import TriodeError
from triode.pipeline.tools import check_arguments, schema_of
from triode.pipeline.wire.adapt import is_strict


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
    schema, given = schema_of(type(value), "strict"), json.loads(msgspec.json.encode(value))
    assert is_strict(schema)
    assert schema["type"] == "object"
    jsonschema.validate(given, schema)
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(given | {"extra": 1}, schema)


def test_references_are_spelled_out_and_keep_their_description():
    schema = schema_of(Report, "full")
    assert "$ref" not in json.dumps(schema)
    assert schema["properties"]["worst"]["description"] == "The one to fix first."
    assert list(schema["properties"]["worst"]["properties"]) == ["title", "default", "level"]


@pytest.mark.parametrize("kind", [int, int | None, complex])
def test_a_type_without_fields_is_refused(kind):
    with pytest.raises(TriodeError, match=r"use .*msgspec\.Struct"):
        schema_of(kind, "full")


@dataclass
class Point:
    x: float


class Pair(NamedTuple):
    name: str
    count: int


class Options(TypedDict):
    quiet: bool


class Cat(Struct, tag=True):
    lives: int


class Dog(Struct, tag=True):
    breed: str


@pytest.mark.parametrize(
    ("kind", "good", "bad"),
    [
        (float, 0.5, "half"),
        (list[str], ["a"], [1]),
        (list[int | None], [1, None], ["a"]),
        (set[int], [1, 2], {"a": 1}),
        (frozenset[str], ["a"], [1]),
        (tuple[int, str], [1, "a"], [1]),
        (dict[str, int], {"a": 1}, {"a": "b"}),
        (int | str, "a", [1]),
        (int | None, None, "a"),
        (Literal[1, 2], 2, 3),
        (Level, "high", "HIGH"),
        (bytes, "YQ==", 1),
        (date, "2020-01-02", []),
        (datetime, "2020-01-02T03:04:05Z", []),
        (timedelta, "PT5S", []),
        (UUID, str(UUID(int=1)), 1),
        (Decimal, "1.5", []),
        (list[Any], [1, "a"], "a"),
        (Point, {"x": 1.5}, {}),
        (Pair, ["a", 1], ["a"]),
        (Options, {"quiet": True}, {"quiet": []}),
        (Cat | Dog, {"type": "Dog", "breed": "pug"}, {"type": "Cat", "breed": "pug"}),
        (Tree, {"children": [{"children": []}]}, {"children": [{"children": [1]}]}),
    ],
)
def test_a_tools_schema_and_its_check_agree_on_every_type(kind, good, bad):
    arguments = msgspec.defstruct("Arguments", [("value", kind)])
    validator = jsonschema.Draft202012Validator(schema_of(arguments))

    assert validator.is_valid({"value": good})
    assert check_arguments({"value": good}, arguments).value == msgspec.convert(good, kind)
    assert not validator.is_valid({"value": bad})
    with pytest.raises(TriodeError, match="Invalid arguments"):
        check_arguments({"value": bad}, arguments)


@pytest.mark.parametrize(
    ("kind", "cause"), [(Path, "Path"), (list[complex], "complex"), ("Missing", "Missing")]
)
def test_an_argument_that_json_cannot_hold_is_named(kind, cause):
    with pytest.raises(TriodeError, match=f"Arguments cannot be described as JSON.*{cause}"):
        schema_of(msgspec.defstruct("Arguments", [("value", kind)]))


def test_a_terse_schema_says_only_what_the_model_needs():
    class Arguments(Struct):
        """This is for developers."""

        limit: Annotated[int, Meta(gt=0, description="At most.")] = 8
        level: Level | None = None
        given: dict[str, Any] | str = {}
        names: dict[str, str] = {}

    properties = {
        "limit": {"type": "integer", "description": "At most."},
        "level": {"type": "string", "enum": ["high", "low"]},
        "given": {"type": "object"},
        "names": {"type": "object"},
    }
    expected = {"type": "object", "properties": properties, "required": []}
    assert json.dumps(schema_of(Arguments)) == json.dumps(expected)
