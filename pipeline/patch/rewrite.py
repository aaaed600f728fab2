"""Applies chunks to a file's bytes, leaving every other byte as it was, and makes the diff."""

import re
from bisect import bisect_right
from codecs import BOM_UTF8, BOM_UTF16_BE, BOM_UTF16_LE
from collections.abc import Collection, Iterator
from itertools import accumulate, groupby, islice

from msgspec import Struct
from msgspec.structs import replace

from triode.pipeline.patch.parser import (
    MAX_PATCH_CHARACTERS,
    Chunk,
    Overwrite,
    PatchError,
    Substitution,
)
from triode.pipeline.patch.placing import Placement, not_found, place_chunks

_CONTEXT = 3
_MOST_PLACES_NAMED = 10
_MOST_COMPARED_PAIRS = 10**9


class Rewrite(Struct, frozen=True):
    data: bytes
    diff: str
    # What had to be overlooked to find the chunks, such as "indentation".
    overlooked: tuple[str, ...]


def rewrite(data: bytes, chunks: list[Chunk], placeholders: Collection[bytes] = ()) -> Rewrite:
    """A substitution matches the whole of one of the `placeholders`, or none of it."""
    _check_encoding(data, chunks)
    bom = BOM_UTF8 if data.startswith(BOM_UTF8) else b""
    if bom:
        data, chunks = data[len(bom) :], [_without_bom(chunk) for chunk in chunks]
    # Unlike `str.splitlines`, this splits only at LF, CR and CRLF.
    lines = data.splitlines(keepends=True)
    if chunks and isinstance(chunks[0], Substitution | Overwrite):
        edits = _text_edits(lines, chunks[0], placeholders)
        return Rewrite(bom + _apply(lines, edits), unified_diff(lines, edits), ())
    placements = place_chunks(data.splitlines(), chunks)
    edits = [_with_endings(edit, lines) for edit in _merged(placements)]
    overlooked = dict.fromkeys(filter(None, (each.view.overlooks for each in placements)))
    return Rewrite(bom + _apply(lines, edits), unified_diff(lines, edits), tuple(overlooked))


class Edit(Struct, frozen=True):
    """Lines `start` up to `end` become `new`. All lines carry their endings."""

    start: int
    end: int
    new: list[bytes]


def unified_diff(lines: list[bytes], edits: list[Edit]) -> str:
    """The hunks, without file headers."""
    parts: list[bytes] = []
    shift = 0
    for group in _groups(edits):
        start, end = max(0, group[0].start - _CONTEXT), min(len(lines), group[-1].end + _CONTEXT)
        growth = sum(len(edit.new) - (edit.end - edit.start) for edit in group)
        old, new = _span(start, end - start), _span(start + shift, end - start + growth)
        parts.append(b"@@ -%s +%s @@\n" % (old, new))
        for edit in group:
            parts += _marked(b" ", lines[start : edit.start])
            parts += _marked(b"-", lines[edit.start : edit.end])
            parts += _marked(b"+", edit.new)
            start = edit.end
        parts += _marked(b" ", lines[start:end])
        shift += growth
    return b"".join(parts).decode(errors="replace")


def diff_stats(diff: str) -> tuple[int, int]:
    """How many lines a unified diff adds and removes, with or without git's file headers."""
    added = removed = 0
    in_hunk = False
    for line in diff.split("\n"):
        if line.startswith(("@@", "diff ")):
            in_hunk = line.startswith("@@")
        elif in_hunk:
            added += line.startswith("+")
            removed += line.startswith("-")
    return added, removed


def _groups(edits: list[Edit]) -> list[list[Edit]]:
    groups: list[list[Edit]] = []
    for edit in edits:
        if groups and edit.start - groups[-1][-1].end <= 2 * _CONTEXT:
            groups[-1].append(edit)
        else:
            groups.append([edit])
    return groups


def _span(start: int, length: int) -> bytes:
    return b"%d,%d" % (start + bool(length), length)


def _marked(mark: bytes, lines: list[bytes]) -> Iterator[bytes]:
    for line in lines:
        yield mark + line
        if not line.endswith(b"\n"):
            yield b"\n" if line.endswith(b"\r") else b"\n\\ No newline at end of file\n"


def _check_encoding(data: bytes, chunks: list[Chunk]) -> None:
    if chunks and data.startswith((BOM_UTF16_LE, BOM_UTF16_BE)):
        raise PatchError("the file is UTF-16, which this tool cannot edit. Use a command.")
    if all(line.isascii() for chunk in chunks for line in chunk.lines if line.startswith(b"+")):
        return
    try:
        data.decode()
    except UnicodeDecodeError:
        raise PatchError(
            "the file is not UTF-8, so this tool can add only ASCII to it. "
            "Use a command that writes the file's own encoding."
        ) from None


def _without_bom(chunk: Chunk) -> Chunk:
    lines = [line[:1] + line[1:].removeprefix(BOM_UTF8) for line in chunk.lines]
    return replace(chunk, lines=lines)


def _merged(placements: list[Placement]) -> list[Edit]:
    """Edits that touch become one, so that each has untouched lines for neighbours."""
    edits: list[Edit] = []
    for placement in placements:
        for edit in _edits(placement):
            if edits and edits[-1].end == edit.start:
                edits[-1].new.extend(edit.new)
                edits[-1] = replace(edits[-1], end=edit.end)
            else:
                edits.append(edit)
    return edits


def _edits(placement: Placement) -> Iterator[Edit]:
    start = placement.start
    for is_context, group in groupby(placement.chunk.lines, lambda line: line.startswith(b" ")):
        run = list(group)
        new = [line[1:] for line in run if line.startswith(b"+")]
        end = start + len(run) - len(new)
        if not is_context:
            yield Edit(start, end, new)
        start = end


def _with_endings(edit: Edit, lines: list[bytes]) -> Edit:
    start, new = edit.start, edit.new
    if lines and start == len(lines) and not _ending(lines[-1]):
        start, new = start - 1, [lines[-1], *new]
    ending = _usual_ending(lines, start, edit.end)
    return Edit(start, edit.end, [line + ending for line in new])


def _text_edits(
    lines: list[bytes], chunk: Substitution | Overwrite, placeholders: Collection[bytes]
) -> list[Edit]:
    """A line break in the chunk stands for any, unless the chunk spells out a carriage return."""
    texts = [line[1:] for line in chunk.lines]
    is_literal = any(b"\r" in text for text in texts)
    plain = lines if is_literal else [_ending_with(line, b"\n") for line in lines]
    if isinstance(chunk, Substitution):
        regions = _substituted(plain, texts[0], texts[1], chunk.every, placeholders)
    else:
        regions = [Edit(0, len(lines), texts[0].splitlines(keepends=True))]
    edits = [edit for region in regions for edit in _differences(plain, region)]
    if is_literal:
        return edits
    endings = (_usual_ending(lines, edit.start, edit.end) for edit in edits)
    return [
        replace(edit, new=[_ending_with(line, ending) for line in edit.new])
        for edit, ending in zip(edits, endings, strict=True)
    ]


def _substituted(
    lines: list[bytes], old: bytes, new: bytes, every: bool, placeholders: Collection[bytes]
) -> list[Edit]:
    """An edit for each run of lines that holds `old`."""
    text, starts = b"".join(lines), list(accumulate(map(len, lines), initial=0))
    matches = _matches(text, old, placeholders, overlapping=not every)
    places = list(matches if every else islice(matches, _MOST_PLACES_NAMED + 1))
    if not places:
        raise not_found(text.splitlines(), "old_string", old.splitlines())
    if not every and len(places) > 1:
        named = ", ".join(str(bisect_right(starts, at)) for at in places[:_MOST_PLACES_NAMED])
        raise PatchError(
            f"old_string fits at lines {named}{' and more' * (len(places) > _MOST_PLACES_NAMED)}. "
            "Add the text around it, or set replace_all."
        )
    if len(new) * len(places) > MAX_PATCH_CHARACTERS:
        raise PatchError(f"the edit would add over {MAX_PATCH_CHARACTERS:,} bytes.")
    runs: list[tuple[int, int, list[int]]] = []
    for at in places:
        # The line after a match is included, since the match may hold the break before it.
        first, end = bisect_right(starts, at) - 1, bisect_right(starts, at + len(old))
        held: list[int] = []
        if runs and first < runs[-1][1]:
            first, _, held = runs.pop()
        held.append(at)
        runs.append((first, min(end, len(lines)), held))
    edits = []
    for first, end, held in runs:
        between = zip(
            [starts[first], *(at + len(old) for at in held)], [*held, starts[end]], strict=True
        )
        changed = new.join(text[start:stop] for start, stop in between)
        edits.append(Edit(first, end, changed.splitlines(keepends=True)))
    return edits


def _matches(
    text: bytes, old: bytes, placeholders: Collection[bytes], overlapping: bool
) -> Iterator[int]:
    """Where `old` starts, unless it would start or end inside a placeholder."""
    pattern = b"|".join(map(re.escape, placeholders))
    found = re.finditer(pattern, text) if pattern else ()
    inside = {at for each in found for at in range(each.start() + 1, each.end())}
    at = text.find(old)
    while at >= 0:
        if fits := inside.isdisjoint((at, at + len(old))):
            yield at
        at = text.find(old, at + (len(old) if fits and not overlapping else 1))


def _differences(lines: list[bytes], edit: Edit) -> Iterator[Edit]:
    """The parts of an edit that change something."""
    from rapidfuzz.distance import Levenshtein

    old = lines[edit.start : edit.end]
    # A comparison takes quadratic time, and only shortens the diff.
    if len(old) * len(edit.new) > _MOST_COMPARED_PAIRS:
        yield edit
        return
    steps = Levenshtein.opcodes(old, edit.new)
    for is_same, group in groupby(steps, lambda step: step.tag == "equal"):
        if not is_same:
            run = list(group)
            new = edit.new[run[0].dest_start : run[-1].dest_end]
            yield Edit(edit.start + run[0].src_start, edit.start + run[-1].src_end, new)


def _usual_ending(lines: list[bytes], start: int, end: int) -> bytes:
    # The line below, the first line replaced and the line above vote, and the first wins a tie.
    neighbours = [index for index in (end, start, start - 1) if 0 <= index < len(lines)]
    votes = [ending for index in neighbours if (ending := _ending(lines[index]))]
    return max(votes, key=votes.count, default=b"\n")


def _ending_with(line: bytes, ending: bytes) -> bytes:
    """A last line that has no ending gets none."""
    return line.rstrip(b"\r\n") + ending if _ending(line) else line


def _ending(line: bytes) -> bytes:
    return line[len(line.rstrip(b"\r\n")) :]


def _apply(lines: list[bytes], edits: list[Edit]) -> bytes:
    result: list[bytes] = []
    kept = 0
    for edit in edits:
        result += lines[kept : edit.start]
        result += edit.new
        kept = edit.end
    return b"".join(result + lines[kept:])
