"""Finds the lines that rewriting a whole file would delete although the model has never seen them.

A model rewrites a file from its memory of it, and the user may have edited the file since. Any
command can show a file, so only the conversation itself tells what the model has seen.
"""

import json
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice, takewhile

from triode.pipeline.history import Item, Message, ToolCall, ToolResult, text_of
from triode.pipeline.patch.parser import PatchError

_COLUMNS = 200  # Tools cut long lines, so only a line's start is compared.
_SHOWN_LINES = 30
_SAMPLED_LINES = 50
_NUMBER_OR_MARK = re.compile(r"\A(\s*\d+[:\t|]|[+-])")


def refuse_unseen(name: str, old: str, new: str, history: list[Item], call_id: str) -> None:
    """The error shows those lines, and the same call then passes.

    A file that the model has not looked at, such as a generator's template, is replaced knowingly.
    """
    kept = {*map(_key, new.split("\n"))}
    lines = {_key(line): number for number, line in enumerate(old.split("\n"), 1) if line.strip()}
    if kept.issuperset(lines) or _repeats_refused(name, history, call_id):
        return
    # The calls after this one were made without knowing the file either.
    all_calls = (item for item in history if isinstance(item, ToolCall))
    calls = [*takewhile(lambda call: call.call_id != call_id, all_calls)]
    told = (text_of(item.content) for item in history if isinstance(item, Message | ToolResult))
    text = "\n".join([*map(_arguments, calls), *told])
    whole = {_key(_NUMBER_OR_MARK.sub("", line)) for line in text.split("\n")}

    def unseen(keys: Iterable[str]) -> Iterator[str]:
        return (key for key in keys if key not in whole and key not in text)

    failed = {item.call_id for item in history if isinstance(item, ToolResult) and item.failed}
    asked = "\n".join(_arguments(call) for call in calls if call.call_id not in failed)
    if not re.search(rf"(?<![\w.-]){re.escape(name)}(?![\w-])", asked):
        sample = [*lines][:: len(lines) // _SAMPLED_LINES + 1]
        if 2 * len([*unseen(sample)]) > len(sample):
            return
    if lost := [*islice(unseen(key for key in lines if key not in kept), _SHOWN_LINES + 1)]:
        shown = "\n".join(f"{lines[key]}:{key}" for key in lost[:_SHOWN_LINES])
        more = "\nThere are more. Read the file to see them." * (len(lost) > _SHOWN_LINES)
        raise PatchError(f"{_refusal(name)}\n{shown}{more}")


def _refusal(name: str) -> str:
    return (
        f"Nothing was written. This would delete lines of {name} that you have not seen, "
        "which may be the user's edits. Keep them, or send it again to delete them:"
    )


def _repeats_refused(name: str, history: list[Item], call_id: str) -> bool:
    """Only a refusal since the last prompt counts, as the user edits files between turns."""
    recent = [*takewhile(lambda item: not _is_from_user(item), reversed(history))]
    arguments = {item.call_id: item.arguments for item in recent if isinstance(item, ToolCall)}
    return call_id in arguments and any(
        arguments.get(item.call_id) == arguments[call_id]
        and _refusal(name) in text_of(item.content)
        for item in recent
        if isinstance(item, ToolResult)
    )


def _is_from_user(item: Item) -> bool:
    return isinstance(item, Message) and item.role == "user" and not item.topic


def _key(line: str) -> str:
    return line.strip()[:_COLUMNS].rstrip()


def _arguments(call: ToolCall) -> str:
    with suppress(ValueError, RecursionError):
        if isinstance(given := json.loads(call.arguments), dict):
            return "\n".join(map(str, given.values()))
    return call.arguments
