"""JSON that people write by hand."""

import json
import re
from collections import Counter
from typing import Any, TypeVar

import msgspec

from triode.pipeline.config.keys import ConfigError, show

Kind = TypeVar("Kind")


def parse_json(text: str, kind: type[Kind], complaint: str) -> Kind:
    """A fault follows the `complaint`, with a line and a column in place of its offset in bytes."""

    def place(found: re.Match[str]) -> str:
        lines = text.encode()[: int(found[1])].decode(errors="ignore").split("\n")
        return f"(at line {len(lines)}, column {len(lines[-1]) + 1})"

    try:
        return msgspec.json.decode(text, type=kind)
    except (msgspec.DecodeError, RecursionError) as error:
        fault = re.sub(r"\(byte (\d+)\)$", place, str(error))
        raise ConfigError(f"{complaint}: {fault}.") from None


def parse_table(text: str, complaint: str) -> dict[str, Any]:
    """For a file that runs programs. A key that is given twice would lose its first value."""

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
