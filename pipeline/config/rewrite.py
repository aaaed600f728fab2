"""Sets values in the text of a TOML file, keeping its comments, order and line ends."""

from collections import Counter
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
        result = _with_comments_of(text, result)
        with suppress(ConfigError):
            if _content(parse_toml(source, result)) == _content(expected):
                return result.replace("\n", "\r\n") if uses_crlf else result
    names = ", ".join(map(join_key, values))
    raise ConfigError(
        f"triode cannot change {names} without disturbing {source}. Edit it yourself."
    )


def _with_comments_of(before: str, after: str) -> str:
    """Puts back the lines of comment that went with a removed or replaced value.

    To tomlkit a table reaches to the next heading, so it includes the comments about that one.
    """
    old, new = before.split("\n"), after.split("\n")
    lost = Counter(line for line in old if line.lstrip().startswith("#")) - Counter(new)
    if not lost:
        return after
    from difflib import SequenceMatcher

    lines: list[str] = []
    for change, start, end, new_start, new_end in SequenceMatcher(None, old, new).get_opcodes():
        lines += new[new_start:new_end]
        gone = [] if change == "equal" else old[start:end]
        if any(lost[line] for line in gone):
            for line in gone:
                if lost[line] or (not line.strip() and lines and lines[-1].strip()):
                    lines.append(line)
                    lost[line] = max(lost[line] - 1, 0)
    return "\n".join(lines)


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
