"""Markdown that begins with YAML fields, as people write them rather than as YAML wants them."""

import re
from contextlib import suppress
from typing import Any

from triode.pipeline.jsonl import valid_unicode

_BLOCK = re.compile(r"\A\s*---[ \t]*\n(.*?)^(?:---|\.\.\.)[ \t]*$", re.DOTALL | re.MULTILINE)
_KEY = re.compile(r"""^["']?([\w-]+)["']?[ \t]*:""", re.MULTILINE)
_COMMENT = re.compile(r"^#.*|\s#\s.*", re.MULTILINE)
_MOST_YAML = 2**14


def split_front_matter(text: str) -> tuple[dict[str, str], str]:
    """The top-level fields, each as one line under a key like `argument-hint`, and the rest.

    Each field is read alone, so that a slip in one does not cost the others.
    """
    text = re.sub(r"\r\n?", "\n", text)
    if not (block := _BLOCK.match(text)):
        return {}, text.strip()
    _, *parts = _KEY.split(block[1])
    pairs = zip(parts[::2], parts[1::2], strict=True)
    fields = {key.lower().replace("_", "-"): " ".join(_value(raw).split()) for key, raw in pairs}
    return fields, text[block.end() :].strip()


def is_on(value: object, default: bool) -> bool:
    if not isinstance(value, str) or not value:
        return default
    return value.lower() in ("true", "yes", "on")


def read_yaml(text: str) -> Any:
    """Every scalar stays text. None if it is not valid."""
    import yaml

    with suppress(yaml.YAMLError, ValueError, OverflowError, RecursionError):
        return yaml.load(text, yaml.BaseLoader) if len(text) <= _MOST_YAML else None
    return None


def _value(raw: str) -> str:
    # Unquoted text stays away from YAML, which would choke on `: ` and cut it off at ` #12`.
    if raw.lstrip().startswith(("'", '"', "|", ">")):
        match read_yaml(f"field: {raw.lstrip()}"):
            case {"field": str(text)}:
                return valid_unicode(text)
    return _COMMENT.sub("", raw)
