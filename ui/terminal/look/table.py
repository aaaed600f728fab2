"""Columns that line up."""

from collections.abc import Sequence
from itertools import zip_longest

from triode.ui.terminal.look.rows import FAINT, PLAIN, Row, clip, padded, width_of, wrap

GAP = 2
NARROWEST = 8
LONGEST_NAME = 80


def table(
    records: Sequence[Sequence[Row]], width: int, aligns: Sequence[str] = (), header: bool = False
) -> list[Row]:
    """Wide columns wrap. With too many for `width`, each record is listed field by field."""
    natural = [max(1, *map(width_of, column)) for column in zip(*records, strict=True)]
    room = width - GAP * (len(natural) - 1)
    if header and len(records) > 1 and sum(min(each, NARROWEST) for each in natural) > room:
        return _listed(records[0], records[1:], width)
    widths = _shared(natural, room)
    blocks = [_record(record, widths, aligns) for record in records]
    if header:
        blocks.insert(1, [[(FAINT, (" " * GAP).join("─" * each for each in widths))]])
    return [row for block in blocks for row in block]


def _shared(natural: list[int], room: int) -> list[int]:
    """Narrow columns get all they need, and the others equal parts of the rest."""
    widths = natural.copy()
    for served, column in enumerate(sorted(range(len(natural)), key=natural.__getitem__)):
        widths[column] = min(natural[column], max(room // (len(natural) - served), 2))
        room -= widths[column]
    return widths


def _record(cells: Sequence[Row], widths: list[int], aligns: Sequence[str]) -> list[Row]:
    wrapped = [wrap(cell, width) for cell, width in zip(cells, widths, strict=True)]
    rows = []
    for parts in zip_longest(*wrapped):
        row: Row = []
        for column, (part, width) in enumerate(zip(parts, widths, strict=True)):
            spare = width - width_of(part or [])
            align = aligns[column] if aligns else "left"
            before = {"right": spare, "center": spare // 2}.get(align, 0)
            row = padded(row, sum(widths[:column]) + GAP * column + before) + (part or [])
        rows.append(row)
    return rows


def _listed(names: Sequence[Row], records: Sequence[Sequence[Row]], width: int) -> list[Row]:
    names = [clip(name, LONGEST_NAME) for name in names]  # Each is repeated for every record.
    rows: list[Row] = []
    for record in records:
        for name, cell in zip(names, record, strict=True):
            rows += wrap([*name, (PLAIN, ": "), *cell], width)
        rows.append([])
    return rows[:-1]
