"""Keys of settings: how they are spelled, and which type the schema gives each."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from functools import cache, lru_cache
from types import UnionType
from typing import Annotated, Any, Union, get_args, get_origin, get_type_hints

import msgspec

from triode.pipeline.errors import TriodeError

Key = tuple[str, ...]
Table = dict[str, Any]

_PART = r""""[^"]*"|'[^']*'|[^."']+"""
_MAX_DEPTH = 32
# The source of settings from flags, a call of the Python API or a client's request.
GIVEN = "the given settings"


class ConfigError(TriodeError):
    """A setting, or the file that holds it, cannot be used."""


def split_key(dotted: str) -> Key:
    """`a."b.c"` has the parts `a` and `b.c`."""
    parts = re.findall(_PART, dotted)
    if ".".join(parts) != dotted or not 0 < len(parts) <= _MAX_DEPTH:
        raise ConfigError(f"{dotted!r} is not a key. Write it as name or table.name.")
    return tuple(part[1:-1] if part[0] in "\"'" else part.strip() for part in parts)


@lru_cache(maxsize=1024)
def join_key(key: Key) -> str:
    return ".".join(part if re.fullmatch(r"[\w-]+", part) else show(part) for part in key)


def match_key(patterns: str, key: Key) -> Key | None:
    """The start of `key` that one of the dotted patterns names. A part may end in `*`."""

    def matches(name: str, part: str) -> bool:
        return name.startswith(part[:-1]) if part.endswith("*") else name == part

    for pattern in patterns.split():
        parts = pattern.split(".")
        if len(parts) <= len(key) and all(map(matches, key, parts)):
            return key[: len(parts)]
    return None


def show(value: object) -> str:
    """A value on one line, much as TOML spells it, with control characters escaped."""
    text = json.dumps(value, ensure_ascii=False, default=str)
    return text if text.isprintable() else "".join(map(_visible, text))


def _visible(character: str) -> str:
    if character.isprintable():
        return character
    code = ord(character)
    return f"\\u{code:04x}" if code < 0x10000 else f"\\U{code:08x}"


def leaves(table: Mapping[str, Any], above: Key = ()) -> Iterator[tuple[Key, Any]]:
    """Every value that is not a table. A null stands for a key that is not set."""
    if len(above) > _MAX_DEPTH:
        raise ConfigError(f"{above[0]} nests more than {_MAX_DEPTH} tables deep.")
    for name, value in table.items():
        if value == {} and above == ("language_servers",):  # The name alone asks for the server.
            yield (*above, name, "enabled"), True
        elif isinstance(value, Mapping):
            yield from leaves(value, (*above, name))
        elif value is not None:
            yield (*above, name), value


def nest(values: Iterable[tuple[Key, Any]]) -> Table:
    """The inverse of `leaves`. Of two values that clash, the later stays."""
    root: Table = {}
    for key, value in values:
        table = root
        for part in key[:-1]:
            if not isinstance(table.get(part), dict):
                table[part] = {}
            table = table[part]
        table[key[-1]] = value
    return root


def alternatives(kind: Any) -> list[Any]:
    """The plain types that an annotation allows."""
    if get_origin(kind) is Annotated:
        return alternatives(get_args(kind)[0])
    if get_origin(kind) in (Union, UnionType):
        return [plain for member in get_args(kind) for plain in alternatives(member)]
    return [kind]


@cache
def fields_of(kind: Any) -> dict[str, Any]:
    """The types inside a table of this type by name, or under `*` where any name will do."""
    for plain in alternatives(kind):
        if plain is Any:
            return {"*": Any}
        if get_origin(plain) is dict:
            return {"*": get_args(plain)[1]}
        if isinstance(plain, type) and issubclass(plain, msgspec.Struct):
            hints = get_type_hints(plain, include_extras=True)
            names = zip(plain.__struct_encode_fields__, plain.__struct_fields__, strict=True)
            return {spelled: hints[name] for spelled, name in names}
    return {}


def follow(kind: Any, key: Key) -> tuple[Key, Any]:
    """The longest start of `key` that the schema `kind` knows, and the type at that point."""
    for depth, part in enumerate(key):
        fields = fields_of(kind)
        if part not in fields and "*" not in fields:
            return key[:depth], kind
        kind = fields.get(part) or fields["*"]
    return key, kind


def heading(source: str | None) -> str:
    """Begins a message about a setting. Whoever has just given one knows where it is from."""
    return "" if source == GIVEN else f"{source}: "
