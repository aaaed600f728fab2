"""JSON as text: encoding it for any reader, reading it from files, and limits on its size."""

import json
import math
import re
from collections import Counter
from collections.abc import Iterable
from typing import Any, TypeVar

import msgspec
from msgspec import Struct

from triode.pipeline.config.keys import ConfigError, show

_encoder = msgspec.json.Encoder()
# Valid inside a JSON string, but some readers take them for line ends.
_LOOKALIKES = {c.encode(): b"\\u%04x" % ord(c) for c in "\x85\u2028\u2029"}


Kind = TypeVar("Kind")


# Limits on JSON from a model, a provider, an MCP server or a client, checked where it enters.
# Within them, later code may recurse over a value, compute with its numbers and keep it in memory.
MAX_DEPTH = 128
MAX_VALUES = 1_000_000  # A value of three bytes, such as `[],`, takes 64 once it is decoded.
_LARGEST_INTEGER = 2**63 - 1


def encode_json(value: object) -> bytes:
    try:
        return _encoder.encode(value)
    except UnicodeEncodeError:  # A file name that is not UTF-8, or half an emoji.
        return valid_unicode(
            json.dumps(msgspec.to_builtins(value), ensure_ascii=False, separators=(",", ":"))
        ).encode()


def encode_lines(values: Iterable[object]) -> bytes:
    return without_lookalikes(b"\n".join([*map(encode_json, values), b""]))


def without_lookalikes(lines: bytes) -> bytes:
    if not lines.isascii():
        for raw, escaped in _LOOKALIKES.items():
            lines = lines.replace(raw, escaped)
    return lines


def valid_unicode(text: str) -> str:
    """Replaces the lone surrogates that stand for odd bytes in file names and arguments."""
    return text.encode(errors="replace").decode()


def parse_json(text: str, kind: type[Kind], complaint: str) -> Kind:
    """Decodes a file that people write by hand.

    An error begins with `complaint`, and gives a line and a column.
    """

    def place(found: re.Match[str]) -> str:
        lines = text.encode()[: int(found[1])].decode(errors="ignore").split("\n")
        return f"(at line {len(lines)}, column {len(lines[-1]) + 1})"

    try:
        return msgspec.json.decode(text, type=kind)
    except (msgspec.DecodeError, RecursionError) as error:
        fault = re.sub(r"\(byte (\d+)\)$", place, str(error))
        raise ConfigError(f"{complaint}: {fault}.") from None


def parse_table(text: str, complaint: str) -> dict[str, Any]:
    """As `parse_json`, but refuses a repeated key.

    This is for files that name programs to run, where silently losing the first value could drop a
    guard.
    """

    def check(pairs: list[tuple[str, Any]]) -> None:
        for name, count in Counter(name for name, _ in pairs).items():
            if count > 1 and name[:1].isalpha():  # Comments such as "//" may repeat.
                raise ConfigError(f"{complaint}: {show(name)} is given twice in one object.")

    table = parse_json(text, dict[str, Any], complaint)
    try:
        json.loads(text, object_pairs_hook=check, parse_int=str)
    except RecursionError:
        raise ConfigError(f"{complaint}: it is nested too deeply.") from None
    return table


class OverLimit(ValueError):
    """Its message states the limit."""


def check_size(data: bytes) -> None:
    """Call this before decoding, since decoding is what takes the memory."""
    if len(data) > MAX_VALUES and count_values(data) > MAX_VALUES:
        raise OverLimit(f"JSON may hold {MAX_VALUES:,} values at most")


def count_values(data: bytes) -> int:
    """Roughly how many values the JSON holds, without decoding it. It may stop past the limit."""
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
    """Checks the numbers in a struct's own fields. Free-form data may hold any number."""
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
