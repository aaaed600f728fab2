"""The settings that a front end can change with a menu: switches, choices and numbers."""

from collections.abc import Iterator
from typing import Any, Literal, get_args, get_origin

from msgspec import Struct
from msgspec.structs import fields

from triode.pipeline.config.keys import Key, alternatives, show
from triode.pipeline.config.schema import Config


class SimpleSetting(Struct, frozen=True):
    key: Key
    value: str
    choices: tuple[str, ...]  # Empty for a number.


def simple_settings(config: Config) -> list[SimpleSetting]:
    """The terminal's own come first, and the others in the schema's order."""
    return sorted(_settings_in(config, ()), key=lambda setting: setting.key[0] != "tui")


def _settings_in(table: Struct, above: Key) -> Iterator[SimpleSetting]:
    for field in fields(table):
        key, value = (*above, field.encode_name), getattr(table, field.name)
        kinds = alternatives(field.type)
        choices = tuple(choice for kind in kinds for choice in _choices(kind))
        if choices or int in kinds or float in kinds:
            text = "unset" if value is None else value if value in choices else show(value)
            yield SimpleSetting(key, text, choices)
        elif isinstance(value, Struct):
            yield from _settings_in(value, key)


def _choices(kind: Any) -> tuple[str, ...]:
    if kind is bool:
        return "true", "false"
    return tuple(map(str, get_args(kind))) if get_origin(kind) is Literal else ()
