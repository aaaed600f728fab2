"""Shows a run of calls that only read, search or list files as one row."""

from msgspec import Struct

from triode.pipeline.protocol import items
from triode.pipeline.text import spelled_line
from triode.ui import humanize
from triode.ui.chat.notes import BOLD, FAINT, PLAIN, Row
from triode.ui.looks import Look, Verb
from triode.ui.terminal.render.calls import MARKS
from triode.ui.terminal.render.rows import Layout, clip, width_of

_NOUNS: dict[Verb, str] = {"Read": "file", "Searched": "pattern", "Listed": "folder"}
_MOST_NAMED = 8


class Reads(Struct, frozen=True):
    """The cell for a run of calls that only looked at files."""

    looks: tuple[Look, ...]
    status: items.Status


def reads_row(reads: Reads, layout: Layout) -> Row:
    """It names as many subjects as fit, and counts the others."""
    subjects: dict[Verb, list[str]] = {}
    for verb, subject in sorted(dict.fromkeys(reads.looks), key=_rank):
        is_pattern = verb == "Searched"
        name = f"“{subject}”" if is_pattern else humanize.short_path(subject, layout.cwd)
        subjects.setdefault(verb, []).append(spelled_line(name))

    def naming(most: int) -> Row:
        row = [MARKS[reads.status]]
        for verb, names in subjects.items():
            named = ", ".join(names[:most]) or humanize.count(len(names), _NOUNS[verb])
            others = f" +{len(names) - most}" * (0 < most < len(names))
            row += [(BOLD, verb), (PLAIN, f" {named}"), (FAINT, others), (FAINT, " · ")]
        return row[:-1]

    rows = map(naming, range(_MOST_NAMED, 0, -1))
    return clip(
        next((row for row in rows if width_of(row) <= layout.width), naming(0)), layout.width
    )


def _rank(look: Look) -> int:
    """Parallel calls end in any order, which must not reorder the row."""
    return [*_NOUNS].index(look.verb)
