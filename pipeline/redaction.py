"""Replaces secrets with placeholders, and puts them back into the file that they came from.

A secret is found in two ways: by its format in any text (`secrets.find_secrets`), or because its
value is known from the environment, the settings or a .env file (`Redactor.known`). It becomes
`[redacted:HASH]`. The hash is keyed, so a secret always has the same placeholder, but the
placeholder is of no use for guessing it. Redacting twice changes nothing more.

Half a secret matches nothing, so text must be redacted wherever it is cut:

- `redact` takes the text on both sides of a cut, and finds secrets that cross it.
- `shorten` redacts and truncates in one step.
- `StreamRedactor` holds back the end of each piece while that may be the start of a secret.

Files keep their true bytes, so the model edits text that it has seen only redacted. A patch is
applied to the redacted text, and `restore` then puts the values back. It refuses if that would copy
a secret to another file (other than a .env file), or leave it in a form that is
no longer recognised. Commands get no such translation: `refuse_placeholders` stops a call that
holds a placeholder, which a program would take for the real value.

What the model wrote itself is redacted only in exports, so that the user approves, and the
transcript shows, what really runs.
"""

import json
import re
from bisect import bisect_left, bisect_right
from collections import ChainMap, Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cache, lru_cache
from itertools import accumulate, chain
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar
from urllib.parse import quote

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from triode.pipeline.errors import TriodeError
from triode.pipeline.json_text import encode_json
from triode.pipeline.known_secrets import (
    KnownSecret,
    is_env_file,
    secrets_in_env_file,
    secrets_seen,
)
from triode.pipeline.output import COLOUR, HeadAndTail, clip
from triode.pipeline.protocol import items
from triode.pipeline.secrets import (
    KEY_BEGINS,
    LONGEST_SECRET,
    MARKERS,
    Span,
    find_secrets,
    unfinished_value,
)

if TYPE_CHECKING:
    from triode.pipeline.protocol.extensions import WholeThread

_OPENING = "[redacted:"
# Shortening may have taken a placeholder's end.
_PLACEHOLDER = r"\[redacted:[0-9a-f]{4,10}\]?"
# Up to this many values, one search for each is faster than one look at each place in the text.
_FEW_VALUES = 300
_ENDING = 6  # Characters by which a value is looked up. Many keys begin alike.
# Readers skip these: the colour of a search's match, and every other byte of UTF-16.
_UNSEEN = rf"(\0+|(?:{COLOUR})+)"
_Item = TypeVar("_Item", bound=items.ThreadItem)


class Redactor(Struct, frozen=True):
    """Redacts text, given the secret values that are known. `knowing` returns an extended copy."""

    # Returns the key of the hashes. It is called only once a secret has been found.
    hash_key: Callable[[], bytes]
    known: frozenset[KnownSecret] = frozenset()
    # Found by their format in earlier output. A resumed thread no longer knows these.
    seen: frozenset[KnownSecret] = frozenset()
    not_secret: frozenset[str] = frozenset()  # The values that the user wants to be shown.

    def knowing(self, secrets: Iterable[KnownSecret]) -> "Redactor":
        more = {form for secret in secrets for form in _spellings(secret)}
        return self if more <= self.known else replace(self, known=self.known | more)

    def having_seen(self, text: str) -> "Redactor":
        """Remembers what the text shows by its format, since that may come again in another."""
        more = frozenset(secrets_seen(text, find_secrets(text)))
        return self if more <= self.seen else replace(self, seen=self.seen | more)

    def showing_those_in(self, text: str) -> "Redactor":
        """Leaves alone the secrets that the model spells out whole, as when it made them up."""
        quoted = {text[start:end] for start, end in self._spans(text)}
        return replace(self, not_secret=self.not_secret | quoted)

    def redact(self, text: str, before: str = "", after: str = "") -> str:
        """`before` and `after` are what was cut off, since a secret may reach into them."""
        before, after = before[-LONGEST_SECRET:], after[:LONGEST_SECRET]
        whole, position = before + text + after, len(before)
        parts, stop = list[str](), position + len(text)
        for start, end in self._spans(whole):
            if end > position and start < stop:
                parts += whole[position:start], self._placeholder(whole[start:end])
                position = end
        return "".join([*parts, whole[position:stop]])

    def knows_secret_in(self, data: bytes) -> bool:
        """Looks only for known values, which is quick enough for a large binary file."""
        values = (lead + value for value, lead in self.known if value not in self.not_secret)
        return any(value.encode(errors="replace") in data for value in values)

    def shorten(self, text: str, limit: int) -> str:
        """Redacts and cuts to about `limit` bytes, without searching all that is cut out."""
        if len(text) <= limit + 2 * LONGEST_SECRET:
            return clip(self.redact(text), limit)
        output = HeadAndTail(limit + 2 * LONGEST_SECRET)
        output.add(text.encode())
        return output.text(limit, redact=self.redact)

    def redact_json(self, value: Any) -> Any:
        @cache  # Keys come again and again.
        def redact_string(literal: str) -> str:
            return json.dumps(self.redact(json.loads(literal)))

        # Going through the encoded form needs no recursion, however deep the value is.
        encoded = encode_json(value).decode()
        return msgspec.json.decode(
            re.sub(r'"[^"\\]*(?:\\.[^"\\]*)*"', lambda found: redact_string(found[0]), encoded)
        )

    def redact_item(self, item: _Item) -> _Item:
        """What the model wrote stays as it is, so that records show what really ran."""
        changed: dict[str, Any] = {}
        match item:
            case items.CommandExecution():
                if item.aggregated_output:
                    changed["aggregated_output"] = self.redact(item.aggregated_output)
                if item.source == "userShell":
                    changed["command"] = self.redact(item.command)
                    changed["command_actions"] = (items.CommandAction(self.redact(item.script)),)
            case items.FileChange():
                diffs = (replace(each, diff=self._redact_diff(each)) for each in item.changes)
                changed = {"changes": tuple(diffs), "error": item.error and self.redact(item.error)}
            case items.DynamicToolCall() if item.content_items:
                changed["content_items"] = tuple(self.redact_json(item.content_items))
            case items.McpToolCall():
                if result := item.result:
                    blocks, data = self.redact_json((result.content, result.structured_content))
                    changed["result"] = items.McpResult(tuple(blocks), data)
                if item.error:
                    changed["error"] = items.McpError(self.redact(item.error.message))
        return replace(item, **changed) if changed else item

    def redact_thread(self, whole: "WholeThread") -> "WholeThread":
        """For a copy that is to be shared, so also the prompts and what the model wrote."""
        redactor, threads = self, (whole.thread, *whole.agents.values())
        said = (item for thread in threads for turn in thread.turns for item in turn.items)
        prompts = [item.text for item in said if isinstance(item, items.UserMessage)]
        for prompt in prompts:  # The model may repeat a value without the name that marked it.
            redactor = redactor.having_seen(prompt)
        # A preview may end in half a secret, so it is cut anew.
        preview = whole.thread.preview
        source = next((text for text in prompts if text.strip().startswith(preview)), preview)
        preview = redactor.redact(source).strip()[: len(preview)]
        whole = replace(whole, thread=replace(whole.thread, preview=preview))
        return msgspec.convert(redactor.redact_json(whole), type(whole))

    def unfinished(self, text: str, before: str = "") -> int:
        """How many characters at the end may be the start of a secret, and so must wait."""
        whole = (before + text)[-LONGEST_SECRET:]
        line = whole[whole.rfind("\n") + 1 :]
        if not line:
            return 0
        words = re.split(r"[\s\"']", line)
        in_key = "-----END" not in whole.rpartition(KEY_BEGINS)[2] and "PRIVATE KEY" in whole
        word, earlier = words[-1], line.removesuffix(words[-1]).rstrip("\"'")
        marked = earlier.endswith(MARKERS) or any(marker in word for marker in MARKERS)
        waiting = max(len(word) if in_key or marked else 0, unfinished_value(whole))
        waiting = max(waiting, _begun(line, self.known), _begun(line, self.seen))
        return min(waiting, len(text))

    def values_in(self, text: str) -> dict[str, str]:
        """What each placeholder in the redacted text stands for."""
        values = {found: found for found in placeholders_in(text)}
        for start, end in self._spans(text):
            values[self._placeholder(text[start:end])] = text[start:end]
        return values

    def restore(
        self, redacted: str, path: Path, held: Mapping[Path, Mapping[str, str]], old: str
    ) -> str:
        """The true text to replace `old`. Raises if that would lose a secret, spread or show it.

        `held` has the `values_in` each file of the patch, and in the readable .env files. No other
        secret is put back, so a patch cannot hand a command anything that it could not read.
        """
        is_env = is_env_file(path.name)
        values = ChainMap(*(dict(held[p]) for p in held if is_env or p == path))
        wanted = Counter(placeholders_in(redacted))
        if unknown := [found for found in wanted if found not in values]:
            problem = (
                f"neither this patch's files nor a readable .env file of the project holds it, so "
                f"it cannot be copied to {path}. Ask the user to put it there"
                if is_env
                else f"{path} does not hold it. A secret can be copied only to a file such as .env "
                "or .env.test, and never to an example file. Have the program read it from there"
            )
            raise TriodeError(f"Nothing was written: {unknown[0]} is a secret, and {problem}.")
        text = re.sub(_PLACEHOLDER, lambda found: values[found[0]], redacted)
        # A later thread must recognise each secret too, unless it could not have before.
        later = replace(self, seen=frozenset())
        hidden = self._count(old) - later._count(old) if self.seen else Counter()
        hidden += later.knowing(secrets_in_env_file(text) if is_env else ())._count(text)
        if shown := wanted - hidden:
            raise TriodeError(
                f"{next(iter(shown))} would no longer be recognised as a secret in {path}, so "
                "nothing was written. Keep the text around it, or give it a name such as "
                "DB_PASSWORD in a .env file."
            )
        return text

    def _count(self, text: str) -> Counter[str]:
        return Counter(placeholders_in(self.redact(text)))

    def _redact_diff(self, change: items.Change) -> str:
        """Added lines are the model's, and whoever approves them must see all of them."""
        if change.kind.type == "add":
            return change.diff
        if (hidden := self.redact(change.diff)) == change.diff or change.kind.type == "delete":
            return hidden
        lines = change.diff.split("\n")
        # A last line that only gains its line ending is shown as removed and added.
        removed = {line[1:].rstrip() for line in lines if line.startswith("-")}
        return "\n".join(
            line if line.startswith("+") and line[1:].rstrip() not in removed else redacted
            for line, redacted in zip(lines, hidden.split("\n"), strict=False)
        )

    def _found(self, text: str) -> list[Span]:
        found = list(find_secrets(text))
        groups = self.known, self.seen, frozenset(secrets_seen(text, found)) - self.seen
        spans = chain(found, *(_known_spans(text, known) for known in groups))
        return [(start, end) for start, end in spans if text[start:end] not in self.not_secret]

    def _found_as_read(self, text: str) -> Iterator[Span]:
        """Searches the text without what a reader skips, which may lie inside a secret."""
        parts = re.split(_UNSEEN, text)
        if spans := self._found("".join(parts[::2])):
            ends = [*accumulate(map(len, parts[::2]))]
            skipped = [*accumulate(map(len, parts[1::2]), initial=0)]
            for start, end in spans:
                before, up_to_end = (skipped[bisect_right(ends, at)] for at in (start, end - 1))
                yield start + before, end + up_to_end

    def _spans(self, text: str) -> list[Span]:
        as_read = self._found_as_read(text) if "\0" in text or "\x1b" in text else ()
        spans = sorted([*self._found(text), *as_read])
        if spans and _OPENING in text:  # Redacting twice must change nothing more.
            taken = {at for f in re.finditer(_PLACEHOLDER, text) for at in range(*f.span())}
            spans = [span for span in spans if taken.isdisjoint((span[0], span[1] - 1))]
        merged: list[Span] = []
        for start, end in spans:
            if merged and start < merged[-1][1]:
                merged[-1] = merged[-1][0], max(end, merged[-1][1])
            else:
                merged.append((start, end))
        return merged

    def _placeholder(self, secret: str) -> str:
        from hashlib import blake2s

        digest = blake2s(secret.encode(errors="replace"), key=self.hash_key(), digest_size=5)
        return f"{_OPENING}{digest.hexdigest()}]"


def _known_spans(text: str, known: frozenset[KnownSecret]) -> Iterator[Span]:
    search = _search_each if len(known) <= _FEW_VALUES else _search_at_once
    for value, end in search(text, known):
        # A short value is no secret where it merely begins a longer word.
        if len(value) >= 12 or not text[end : end + 1].isalnum():
            yield end - len(value), end


def _search_each(text: str, known: Iterable[KnownSecret]) -> Iterator[tuple[str, int]]:
    """Each value that the text holds, with where it ends."""
    for value, lead in known:
        sought, end = lead + value, 0
        while (start := text.find(sought, end)) >= 0:
            yield value, (end := start + len(sought))


def _search_at_once(text: str, known: frozenset[KnownSecret]) -> Iterator[tuple[str, int]]:
    index = _by_ending(known)
    yield from _search_each(text, index.get("", ()))
    for end in range(_ENDING, len(text) + 1):
        for value, lead in index.get(text[end - _ENDING : end], ()):
            if text.endswith(lead + value, 0, end):
                yield value, end


@lru_cache(maxsize=8)
def _by_ending(known: frozenset[KnownSecret]) -> dict[str, list[KnownSecret]]:
    """Those that are too short to have such an ending are under the empty one."""
    index: dict[str, list[KnownSecret]] = {}
    for secret in known:
        sought = secret.lead + secret.value
        index.setdefault(sought[-_ENDING:] if len(sought) >= _ENDING else "", []).append(secret)
    return index


def _begun(line: str, known: frozenset[KnownSecret]) -> int:
    """How many characters at the end of the line are the start of one of the values."""
    ordered, initials, longest = _in_order(known)
    for start in range(max(0, len(line) - longest), len(line)):
        if line[start] in initials:
            at = bisect_left(ordered, KnownSecret(rest := line[start:]))
            while at < len(ordered) and ordered[at].value.startswith(rest):
                if line.endswith(ordered[at].lead, 0, start):
                    return len(rest)
                at += 1
    return 0


@lru_cache(maxsize=32)
def _in_order(known: frozenset[KnownSecret]) -> tuple[list[KnownSecret], set[str], int]:
    """Sorted, with the characters that they begin with and the length of the longest."""
    values = [secret.value for secret in known]
    return sorted(known), {value[0] for value in values}, max(map(len, values), default=0)


def _spellings(secret: KnownSecret) -> Iterator[KnownSecret]:
    """As it is, and as programs print it in JSON and in addresses."""
    value, lead = secret
    yield secret
    if not lead:
        yield KnownSecret(json.dumps(value)[1:-1])
        yield KnownSecret(quote(value, safe="", errors="replace"))


def placeholders_in(text: str) -> list[str]:
    return re.findall(_PLACEHOLDER, text) if _OPENING in text else []


def refuse_placeholders(arguments: object) -> None:
    """Raises if there is a placeholder, which a program might write over the real value."""
    if found := placeholders_in(encode_json(arguments).decode()):
        raise TriodeError(
            f"Not run: {found[0]} only stands for a secret that you cannot see. Have the program "
            "read the value from its file, or edit that file with a tool."
        )


class StreamRedactor:
    """Redacts text that comes in pieces, where a secret may be split between two."""

    def __init__(self, before: str = "") -> None:
        self._before = before
        self._waiting = ""

    def feed(self, text: str, redactor: Redactor, final: bool = False) -> str:
        text = self._waiting + text
        ready = len(text) - (0 if final else redactor.unfinished(text, self._before))
        text, self._waiting = text[:ready], text[ready:]
        if not text:
            return ""
        shown = redactor.redact(text, self._before, self._waiting)
        recent = (self._before + text)[-LONGEST_SECRET:]
        # A value's name may be on the line above it. Only a private key reaches further.
        self._before = recent if KEY_BEGINS in recent else "\n".join(recent.split("\n")[-2:])
        return shown
