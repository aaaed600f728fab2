"""Finds the lines that rewriting a whole file would delete although the model has never seen them.

A model rewrites a file from its memory of it, and the user may have edited the file since. Any
command can show a file, so only the conversation itself tells what the model has seen.
"""

import hashlib
import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice

from msgspec import Struct

from triode.pipeline.history import Item, Message, ToolCall, ToolResult, text_of

_COLUMNS = 200  # Tools cut long lines, so only a line's start is compared.
_SHOWN_LINES = 30
_SAMPLED_LINES = 50
_CHECKED_LINES = 50_000  # No model remembers more of one file.
_SEARCHES = 200  # Each reads the whole conversation.
_NUMBER_OR_MARK = re.compile(r"\s*\d+[:\t|-]|[^\s:]{1,200}[:-]\d+[:-]|[+-]")
_ESCAPE = re.compile(r"""\\([nt"'`\\])""")
_WORD = re.compile(r"\.?[\w-]+(?:\.[\w-]+)*")
_VERSION = re.compile(r"\(version (\w{8})\):")
_IN_SCRIPT = re.compile(
    r"^\*\*\* Add File:(?P<path>.*)(?P<lines>(?:\n\+.*)*)"
    r"|^[+-].*"  # What a patch writes or removes is not a command.
    r"""|(?:^|[;&(])[ \t]*cd[ \t]+(?P<folder>'[^'\n]+'|"[^"\n]+"|[^\s;&|)]+)""",
    re.MULTILINE,
)


class Rewrite(Struct, frozen=True):
    """What the check needs of a file. That may be on another machine than the conversation."""

    name: str
    version: str  # Stands for its present text.
    sample: list[str]  # Lines from all over it.
    dropped: list[tuple[int, str]]  # Each line that the new text lacks, after its number.

    @classmethod
    def of(cls, name: str, old: str, new: str) -> "Rewrite":
        kept = {"", *map(_key, new.split("\n"))}
        lines = {_key(line): n for n, line in enumerate(old.split("\n"), 1) if line.strip()}
        dropped = ((number, key) for key, number in lines.items() if key not in kept)
        version = hashlib.sha256(old.encode()).hexdigest()[:8]
        sample = [*lines][:: len(lines) // _SAMPLED_LINES + 1]
        return cls(name, version, sample, [*islice(dropped, _CHECKED_LINES)])


def refusal_of(rewrites: Sequence[Rewrite], history: Sequence[Item], also_read: str) -> str:
    """It is empty if they may go on. Once the model has read it, the same versions pass.

    A file that the model has not looked at, such as a generator's template, is replaced knowingly.
    """
    conversation, room, parts = _Conversation(history, also_read), _SHOWN_LINES, list[str]()
    for each in rewrites:
        if each.version in conversation.refused or not conversation.has_looked_at(each):
            continue
        if lost := [f"{n}:{key}" for n, key in each.dropped if not conversation.has(key)]:
            shown = lost[:room]
            parts += (f"{each.name} (version {each.version}):", *shown)
            if more := len(lost) - len(shown):
                parts.append(f"[{more:,} lines are not shown, so read the file]")
            room -= len(shown)
    opening = (
        "Nothing was written. This would delete lines that you have not seen, which may be the "
        "user's edits. Keep them, or send it again to delete them."
    )
    return "\n".join([opening, *parts]) if parts else ""


def added_by(script: str) -> Iterator[tuple[tuple[str, ...], str]]:
    """Each `Add File` that a shell script spells out: the folders and name, and the new text."""
    folders: tuple[str, ...] = ()
    for found in _IN_SCRIPT.finditer(script):
        if found["folder"]:
            folders = (*folders[-15:], found["folder"].strip("'\""))
        elif found["path"]:
            yield (*folders, found["path"].strip()), found["lines"].replace("\n+", "\n")


class _Conversation:
    """What the model has read and written, apart from the calls that have not ended."""

    def __init__(self, history: Sequence[Item], also_read: str) -> None:
        texts, asked, pending = [also_read], [], {}
        for item in history:
            if isinstance(item, ToolCall):
                pending[item.call_id] = item
            elif isinstance(item, Message | ToolResult):
                texts.append(text_of(item.content))
            if isinstance(item, ToolResult) and (call := pending.pop(item.call_id, None)):
                texts.append(_arguments(call))
                asked += texts[-1:] * (not item.failed)
        # Scripts write, and often print, a file as one string with escapes.
        texts += [_ESCAPE.sub(_unescaped, text) for text in texts if "\\n" in text]
        self._text = "\n".join(texts)
        self.refused = {*_VERSION.findall(self._text)}
        self._words = {*_WORD.findall("\n".join(asked))}
        self._searches = _SEARCHES
        self._lines = set[str]()
        for line in {*self._text.split("\n")}:
            self._lines.add(_key(line))
            if prefix := _NUMBER_OR_MARK.match(line):
                self._lines.add(_key(line[prefix.end() :]))

    def has(self, key: str) -> bool:
        if key in self._lines:
            return True
        self._searches -= 1
        return self._searches >= 0 and key in self._text

    def has_looked_at(self, file: Rewrite) -> bool:
        is_named = self._words.issuperset(_WORD.findall(file.name))
        return is_named or 2 * sum(map(self.has, file.sample)) >= len(file.sample)


def _key(line: str) -> str:
    return line.strip()[:_COLUMNS].rstrip()


def _unescaped(found: re.Match[str]) -> str:
    return {"n": "\n", "t": "\t"}.get(found[1], found[1])


def _arguments(call: ToolCall) -> str:
    with suppress(ValueError, RecursionError):
        if isinstance(given := json.loads(call.arguments), dict):
            return "\n".join(map(str, given.values()))
    return call.arguments
