"""Sets values in the text of a TOML file, keeping its comments, order and line ends."""

from collections.abc import Callable, Mapping, MutableMapping
from contextlib import suppress
from typing import Any

from triode.pipeline.config.keys import ConfigError, Key, join_key, leaves, nest, show
from triode.pipeline.config.layers import parse_toml

_Table = MutableMapping[str, Any]
_Maker = Callable[[], _Table]


def rewrite(source: str, text: str, values: Mapping[Key, Any]) -> str:
    """`text` with each key set to its value, or removed where that is None."""
    import tomlkit

    expected = _changed(parse_toml(source, text), values, dict)
    uses_crlf = 0 < text.count("\r\n") == text.count("\n")
    text = text.replace("\r\n", "\n") if uses_crlf else text
    # Among dotted keys, a new table's heading would capture the lines below it.
    for new_table in (dict, tomlkit.inline_table):
        result = tomlkit.dumps(_changed(tomlkit.parse(text), values, new_table))
        with suppress(ConfigError):
            if _content(parse_toml(source, result)) == _content(expected):
                return result.replace("\n", "\r\n") if uses_crlf else result
    names = ", ".join(map(join_key, values))
    raise ConfigError(f"{source} is laid out so that {names} must be set by hand.")


def _changed(document: _Table, values: Mapping[Key, Any], new_table: _Maker) -> _Table:
    for key, value in values.items():
        _put(document, key, nest(leaves(value)) if isinstance(value, Mapping) else value, new_table)
    return document


def _put(table: _Table, key: Key, value: Any, new_table: _Maker) -> None:
    name, rest = key[0], key[1:]
    if rest and isinstance(table.get(name), MutableMapping):
        _put(table[name], rest, value, new_table)
    elif value is not None:
        table[name] = _changed(new_table(), {rest: value}, new_table) if rest else value
    elif not rest and name in table:
        del table[name]


def _content(table: Mapping[str, Any]) -> dict[Key, str]:
    return {key: show(value) for key, value in leaves(table)}
