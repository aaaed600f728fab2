"""Limits on JSON from a model, a provider, an MCP server or a client, checked where it enters.

Within them, later code may recurse over a value, compute with its numbers and keep it in memory.
"""

import math
from typing import Any

from msgspec import Struct

MAX_DEPTH = 128
MAX_VALUES = 1_000_000  # A value of three bytes, such as `[],`, takes 64 once it is decoded.
_LARGEST_INTEGER = 2**63 - 1


class OverLimit(ValueError):
    """Its message states the limit."""


def check_size(data: bytes) -> None:
    """Before decoding, which is what takes the memory."""
    if len(data) > MAX_VALUES and count_values(data) > MAX_VALUES:
        raise OverLimit(f"JSON may hold {MAX_VALUES:,} values at most")


def count_values(data: bytes) -> int:
    """Roughly, and without decoding. It may stop once it is past the limit."""
    pieces = data.replace(b"\\\\", b"").replace(b'\\"', b"").split(b'"', 2 * MAX_VALUES + 2)
    outside_strings = b"".join(pieces[::2])
    return max(len(pieces) // 2, sum(map(outside_strings.count, b",[{")))


def check_depth(value: Any) -> None:
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        nests = [v.values() if type(v) is dict else v for v in level if type(v) in (dict, list)]
        if not nests:
            return
        level = [inner for nest in nests for inner in nest]
    raise too_deep()


def too_deep() -> OverLimit:
    return OverLimit(f"JSON may nest {MAX_DEPTH} deep at most")


def check_numbers(value: object, name: str = "") -> None:
    """Those in a struct's own fields. Free-form data, such as a schema, may hold any number."""
    match value:
        case Struct():
            names = zip(value.__struct_fields__, value.__struct_encode_fields__, strict=True)
            for attribute, public_name in names:
                check_numbers(getattr(value, attribute), public_name)
        case tuple():
            for item in value:
                check_numbers(item, name)
        case int() | float() if abs(value) > _LARGEST_INTEGER or math.isnan(value):
            raise OverLimit(f"`{name}` must be a number that fits in 64 bits")
