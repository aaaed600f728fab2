"""Chooses the words that Whisper is told to expect: those of the project that it does not know."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from pathlib import Path

# Whisper reads the hints before each piece of speech, so more of them cost time.
MAX_TOKENS = 120
_MAX_FILES = 400
_HEAD_BYTES = 2048  # The start of a file names its subject and what it imports.
_IDENTIFIER = re.compile(r"\b[A-Za-z][A-Za-z0-9_]{2,28}[A-Za-z0-9]\b")

CountTokens = Callable[[str], int]


def project_words(folder: Path, paths: Sequence[str]) -> list[str]:
    """The identifiers that are in several files, the most widespread first."""
    visible = [path for path in paths if not re.search(r"(^|/)\.|/$", path)]
    counts = Counter[str]()
    for path in visible[:: len(visible) // _MAX_FILES + 1]:
        text = f"{Path(path).with_suffix('')} {_head(folder / path)}"
        counts.update(dict.fromkeys(_IDENTIFIER.findall(text), 1))
    # What is in one file alone may be a password.
    return [word for word, count in counts.most_common(2000) if count > 1]


def hints(context: str, project: Iterable[str], count_tokens: CountTokens) -> str:
    """The latest words of `context` get up to half of the room, and the project's the rest."""
    chosen: dict[str, str] = {}
    spent = 0
    recent = reversed(_IDENTIFIER.findall(context))
    for words, limit in ((recent, MAX_TOKENS // 2), (project, MAX_TOKENS)):
        for word in words:
            # A word that is one token is a common one, which needs no hint.
            if word.lower() in chosen or count_tokens(f" {word.lower()}") == 1:
                continue
            if spent + (cost := count_tokens(f" {word},")) > limit:
                break
            chosen[word.lower()], spent = word, spent + cost
    # Whisper goes on in the style of its hints, so they end as a sentence does.
    return f"Terms: {', '.join(chosen.values())}." if chosen else ""


def _head(file: Path) -> str:
    with suppress(OSError):
        if file.is_file() and not file.is_symlink():
            with file.open("rb") as opened:
                head = opened.read(_HEAD_BYTES)
            return "" if b"\0" in head else head.decode(errors="replace")
    return ""
