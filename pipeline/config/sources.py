"""Turns a file's text, a flag or a variable into keys and values."""

import re
import tomllib
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from triode.pipeline.config.check import fits
from triode.pipeline.config.keys import (
    ConfigError,
    Key,
    Table,
    fields_of,
    follow,
    leaves,
    split_key,
)
from triode.pipeline.config.schema import Config

# The time and memory that tomllib spends on a dotted key grow with the square of its length.
_ENDLESS_KEY = r"""(?:\.[ \t]*(?:[\w-]+|"(?:[^"\\\n]|\\.)*"|'[^'\n]*')[ \t]*){200}"""
_PREFIX = "TRIODE_"
# Where triode keeps its files, a likely `env_key`, and what it tells the commands that it runs.
_NOT_SETTINGS = {"HOME", "API_KEY", "THREAD_ID", "SANDBOX"}
_SWITCHES = {"1": True, "true": True, "yes": True, "on": True}
_SWITCHES |= {"0": False, "false": False, "no": False, "off": False}


def parse_toml(source: str, text: str) -> Table:
    if text.count(".") >= 200 and re.search(_ENDLESS_KEY, text):
        raise ConfigError(f"{source} nests too deeply.")
    try:
        return tomllib.loads(text)
    except ValueError as error:
        raise ConfigError(f"{source} is not valid TOML: {error}.") from None
    except RecursionError:
        raise ConfigError(f"{source} nests too deeply.") from None


def parse_override(text: str) -> tuple[str, Any]:
    """The key and value of `-c key=value`."""
    key, equals, value = (part.strip() for part in text.partition("="))
    if not equals:
        raise ConfigError(f"-c takes key=value, and {text!r} has no equals sign.")
    return key, _parse_value(split_key(key), value)


def dotted_values(overrides: Mapping[str, Any]) -> Iterator[tuple[Key, Any]]:
    """The values of a mapping whose keys may be dotted and whose values may be tables."""
    for dotted, value in overrides.items():
        *above, name = split_key(dotted)
        yield from leaves({name: value}, tuple(above))


def variable_values(env: Mapping[str, str]) -> Iterator[tuple[str, Key, Any]]:
    """The name, key and value of each variable that is a setting. An empty one is not set."""
    for variable, text in env.items():
        name = variable.removeprefix(_PREFIX)
        if name != variable and text and _is_setting(name):
            key = _variable_key(name)
            yield variable, key, _parse_value(key, text)


def _is_setting(name: str) -> bool:
    is_notice = name.startswith("SANDBOX") and name.endswith("_DISABLED")
    return not (name in _NOT_SETTINGS or name.startswith("TEST_") or is_notice)


def _variable_key(name: str) -> Key:
    *above, last = name.split("__")
    table = tuple(part.lower() for part in above)
    # The names in a map of variables or headers are the user's own, and keep their case.
    is_map = fields_of(follow(Config, table)[1]).get("*") is str
    return (*table, last if is_map else last.lower())


def _parse_value(key: Key, text: str) -> Any:
    """The reading that suits the key, so that `model=4.1` is text and `oss=1` is true."""
    readings: list[Any] = [text]
    with suppress(ConfigError):
        if len(table := parse_toml("", f"value = {text}")) == 1:
            readings.insert(0, table["value"])
    if text.lower() in _SWITCHES:
        readings.append(_SWITCHES[text.lower()])
    kind = follow(Config, key)[1]
    suited = (each for each in readings if isinstance(each, dict) or fits(each, kind))
    return next(suited, readings[0])
