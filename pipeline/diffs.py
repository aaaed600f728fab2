"""Splits git's diffs by file, joins successive ones into one, and finds the words that changed."""

import codecs
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from io import BytesIO
from itertools import accumulate, groupby
from typing import Any, Literal, NamedTuple

from msgspec.structs import replace

from triode.pipeline.errors import TriodeError
from triode.pipeline.protocol.diffs import ChangedFile

HUNK = re.compile(r"@@ -(\d+)(?:,(\d+))? \+(\d+)")
Extent = tuple[int, int]

_HEADER_LINE = re.compile(
    r"^((?:new|deleted) file|(?:old|new) mode|rename (?:from|to)|index|Binary|GIT binary) (.*)",
    re.MULTILINE,
)
_SECTION = re.compile(r"^diff --git ", re.MULTILINE)
_BINARY = "binary, or too large to show"
_WORD = re.compile(r"\w+|\s+|.")
_LONGEST_COMPARED = 1000
_LOOK_AHEAD = 12
_ALIKE = 0.6
_SHORTEST_KEPT = 8  # A shorter line, such as `}`, is part of too many others.

_Kind = Literal["add", "delete", "update"]


class _Section(NamedTuple):
    """One file's part of a git diff, with the ids of its old and new content, if they differ."""

    file: ChangedFile
    before: str
    after: str


class _Line:
    """A line of a file. Its text is unknown until a hunk shows it."""

    def __init__(self, text: str | None = None) -> None:
        self.text = text


def changed_files(git_diff: str) -> list[ChangedFile]:
    return [section.file for section in _sections(git_diff)]


def versioned_files(git_diff: str) -> list[ChangedFile]:
    """Each file's version is a digest of all that the diff says of its path.

    That has the ids of both sides, so it also covers what the hunks do not show.
    """
    from hashlib import sha256

    files, digests = changed_files(git_diff), defaultdict[str, Any](sha256)
    for file, text in zip(files, _SECTION.split(git_diff)[1:], strict=True):
        digests[file.path].update(text.encode())
    return [replace(file, version=digests[file.path].hexdigest()[:32]) for file in files]


def hunk_headers(hunks: str) -> list[str]:
    return re.findall(r"^@@ [-+\d, ]+ @@", hunks, re.MULTILINE)


def without_hunk(hunks: str, header: str, old: bytes, new: bytes) -> bytes:
    """`new` with one of its hunks taken back to `old`.

    The hunk only says where: every byte comes from the two files, whatever their encoding.
    """
    if header not in (headers := hunk_headers(hunks)):
        raise TriodeError(f"Its diff has no hunk {header[:100]}.")
    old_at, lines = list(_hunks_in(hunks))[headers.index(header)]
    start, _, length = header.split()[2].partition(",")
    first = new_at = int(start) - (length != "0")
    old_lines, new_lines = BytesIO(old).readlines(), BytesIO(new).readlines()
    kept: list[tuple[str, bytes]] = []
    has_crlf = False  # The file has line ends that git stores without the CR.
    for line in lines:
        sign, shown = line[0], line[1:].partition("\n")[0]
        source, at = (old_lines, old_at) if sign == "-" else (new_lines, new_at)
        actual = b"".join(source[at : at + 1])
        if (text := actual.decode(errors="replace").removesuffix("\n")) not in (
            shown,
            f"{shown}\r",
        ):
            raise TriodeError("Git converts this file as it reads it, so revert the whole file.")
        has_crlf |= text != shown
        kept += [(sign, actual)] * (sign != "+")
        old_at, new_at = old_at + (sign != "+"), new_at + (sign != "-")
    restored = (
        re.sub(rb"\r?\n", b"\r\n", line) if has_crlf and sign == "-" else line
        for sign, line in kept
    )
    return b"".join([*new_lines[:first], *restored, *new_lines[new_at:]])


def text_before(hunks: str, now: str) -> str | None:
    """The text that the hunks made `now` of, to be shown. None if they do not fit it."""
    lines = re.findall(r".*\n|.+", now.replace("\r\n", "\n"))
    before: list[str] = []
    done = 0
    for old_at, hunk in _hunks_in(hunks.replace("\r\n", "\n")):
        start = done + old_at - len(before)
        before += lines[done:start]
        done = start
        for line in hunk:
            text, _, unended = line[1:].partition("\n")
            shown = text if unended else f"{text}\n"
            if line[0] == "-":
                before.append(shown)
            elif done < len(lines) and (lines[done] == shown or "[redacted:" in shown):
                before += [lines[done]] * (line[0] == " ")
                done += 1
            else:
                return None
    return "".join(before + lines[done:])


def net_change(git_diffs: Iterable[str]) -> list[ChangedFile]:
    """What the diffs, oldest first, do in all. It needs none of the files.

    A file's diffs are joined as long as each begins with the content that the last one left.
    """
    chains: list[list[_Section]] = []
    open_at: dict[str, list[_Section]] = {}
    for git_diff in git_diffs:
        extended = {}
        for section in _sections(git_diff):
            chain = open_at.pop(section.file.old_path or section.file.path, [])
            left = next((each.after for each in reversed(chain) if each.after), "")
            if not chain or not (
                left.startswith(section.before) or section.before.startswith(left)
            ):
                chains.append(chain := [])
            chain.append(section)
            extended[section.file.path] = chain
        open_at |= extended
    return sorted(filter(None, map(_joined, chains)), key=lambda file: file.path)


def partners(lines: Sequence[str]) -> dict[int, int]:
    """Pairs each removed line of some hunks with the added line that is a new form of it."""
    from rapidfuzz.distance import Postfix, Prefix
    from rapidfuzz.distance.Indel import normalized_similarity

    def likeness(old: int, new: int) -> float:
        if max(len(lines[old]), len(lines[new])) > _LONGEST_COMPARED:
            return 0
        short, long = sorted((lines[old][1:].strip(), lines[new][1:].strip()), key=len)
        # One long insertion or deletion lowers the similarity, but the line is still the same one.
        kept = Prefix.similarity(short, long) + Postfix.similarity(short, long)
        is_whole = kept >= len(short) >= _SHORTEST_KEPT
        return max(normalized_similarity(short, long), _ALIKE * is_whole)

    pairs: dict[int, int] = {}
    for _, block in groupby(range(len(lines)), lambda at: lines[at].startswith(("+", "-", "\\"))):
        places = list(block)
        removed, added = ([at for at in places if lines[at].startswith(sign)] for sign in "-+")
        first = 0
        for old in removed:
            scores = [likeness(old, new) for new in added[first : first + _LOOK_AHEAD]]
            if lines[old][1:].strip() and (best := max(scores, default=0)) >= _ALIKE:
                first += scores.index(best) + 1
                pairs[old], pairs[added[first - 1]] = added[first - 1], old
    return pairs


def changed_words(old: str, new: str) -> tuple[list[Extent], list[Extent]]:
    """The parts of each line that the other lacks. Parts with only a space between are one."""
    from rapidfuzz.distance.Indel import opcodes

    words = _WORD.findall(old), _WORD.findall(new)
    old_at, new_at = (list(accumulate(map(len, each), initial=0)) for each in words)
    changes = [each for each in opcodes(*words) if each.tag != "equal"]
    return (
        _merged(old, ((old_at[each.src_start], old_at[each.src_end]) for each in changes)),
        _merged(new, ((new_at[each.dest_start], new_at[each.dest_end]) for each in changes)),
    )


def _merged(text: str, extents: Iterable[Extent]) -> list[Extent]:
    merged: list[Extent] = []
    for start, end in (extent for extent in extents if extent[0] < extent[1]):
        is_adjacent = merged and not text[merged[-1][1] : start].strip()
        merged.append((merged.pop()[0] if is_adjacent else start, end))
    return merged


def _sections(git_diff: str) -> Iterator[_Section]:
    for text in _SECTION.split(git_diff)[1:]:
        header, start, rest = text.partition("\n@@ ")
        facts = dict(_HEADER_LINE.findall(header))
        # Unless it was renamed, the first line names the file twice: as a/NAME and as b/NAME.
        pair = header.partition("\n")[0]
        path = facts.get("rename to") or pair[len(pair) // 2 + 1 :].replace("b/", "", 1)
        kind: _Kind = (
            "add" if "new file" in facts else "delete" if "deleted file" in facts else "update"
        )
        mode = "new mode" in facts and f"mode {facts['old mode'][-3:]} → {facts['new mode'][-3:]}"
        note = _BINARY if facts.keys() & {"Binary", "GIT binary"} else mode or None
        old_path = _unquoted(facts.get("rename from", "")) or None
        before, _, after = facts.get("index", "").partition(" ")[0].partition("..")
        file = ChangedFile(_unquoted(path), kind, start[1:] + rest, old_path, note)
        yield _Section(file, before, after)


def _unquoted(name: str) -> str:
    if not name.startswith('"'):
        return name
    raw = codecs.decode(name[1:-1].encode(), "unicode_escape").encode("latin-1")
    return raw.decode(errors="replace")


def _joined(chain: list[_Section]) -> ChangedFile | None:
    """None if the file ended as it began."""
    first, last = chain[0].file, chain[-1].file
    if len(chain) == 1:
        return first
    if first.kind == "add" and last.kind == "delete":
        return None
    kind: _Kind = "add" if first.kind == "add" else "delete" if last.kind == "delete" else "update"
    origin = first.old_path or first.path
    moved_from = origin if origin != last.path and kind == "update" else None
    file = ChangedFile(origin if kind == "delete" else last.path, kind, old_path=moved_from)
    edits = [section for section in chain if section.before]
    notes = [section.file.note for section in chain if section.file.note]
    if edits and edits[0].before == edits[-1].after:
        file = replace(file, note=next((note for note in notes[::-1] if note != _BINARY), None))
    elif _BINARY in notes:
        file = replace(file, note=_BINARY)
    else:
        hunks = "".join(_net_hunks(section.file.hunks for section in edits))
        file = replace(file, hunks=hunks, note=notes[-1] if notes else None)
    return None if file == ChangedFile(file.path) else file


def _net_hunks(diffs: Iterable[str]) -> Iterator[str]:
    """Applies the diffs to a file of unknown lines, and compares the lines that they show."""
    old: list[_Line] = []
    new: list[_Line] = []
    for hunks in diffs:
        for start, lines in reversed(list(_hunks_in(hunks))):
            end = start + sum(not line.startswith("+") for line in lines)
            unknown = [_Line() for _ in range(end - len(new))]
            old += unknown
            new += unknown
            there, result = iter(new[start:end]), []
            for text in lines:
                line = _Line() if text.startswith("+") else next(there)
                line.text = text[1:]
                result += [] if text.startswith("-") else [line]
            new[start:end] = result
    # No diff touched an unknown line, so these split both sides into matching stretches.
    for (old_at, before), (new_at, after) in zip(_stretches(old), _stretches(new), strict=True):
        if before != after:
            yield from _compared(before, after, old_at, new_at)


def _hunks_in(hunks: str) -> Iterator[tuple[int, list[str]]]:
    """Each hunk's index in the old file, and its lines. A mark of no line end stays on its line."""
    for hunk in re.split(r"^(?=@@ )", hunks, flags=re.MULTILINE)[1:]:
        heading, *lines = re.findall(r".*\n(?:\\.*\n)?", hunk)
        if found := HUNK.match(heading):
            yield int(found[1]) - (found[2] != "0"), lines


def _stretches(lines: list[_Line]) -> Iterator[tuple[int, list[str]]]:
    texts: list[str] = []
    for at, line in enumerate([*lines, _Line()]):
        if line.text is None:
            yield at - len(texts), texts
            texts = []
        else:
            texts.append(line.text)


def _compared(old: list[str], new: list[str], old_at: int, new_at: int) -> Iterator[str]:
    from difflib import SequenceMatcher

    def extent(start: int, end: int, offset: int) -> str:
        return f"{offset + start + (end > start)},{end - start}"

    for group in SequenceMatcher(None, old, new).get_grouped_opcodes():
        first, last = group[0], group[-1]
        yield f"@@ -{extent(first[1], last[2], old_at)} +{extent(first[3], last[4], new_at)} @@\n"
        for tag, *ends in group:
            before, after = old[ends[0] : ends[1]], new[ends[2] : ends[3]]
            yield from (("-", " ")[tag == "equal"] + line for line in before)
            yield from (f"+{line}" for line in after if tag != "equal")
