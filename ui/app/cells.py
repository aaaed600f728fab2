"""Draws the end of a conversation as parts, each of which is rendered once."""

from collections.abc import Callable, Iterator, Sequence
from itertools import groupby
from operator import is_

from markupsafe import Markup

from triode.pipeline.diffs import changed_files
from triode.pipeline.protocol import items
from triode.pipeline.protocol.notifications import PlanUpdated
from triode.ui import humanize
from triode.ui.app.tab import Tab, macros
from triode.ui.chat.notes import Entry, Note, TurnEnd
from triode.ui.html.items import Place, ending_html, item_html, plan_html
from triode.ui.looks import looks_of

FIRST_CELLS = 80
MORE_CELLS = 200
_NOUNS = {"Read": "file", "Searched": "pattern", "Listed": "folder"}

# The buttons under a message, or nothing.
Buttons = Callable[[Entry], Markup]


class CellList:
    """The cost of a frame depends on what is shown, never on the length of the thread."""

    def __init__(self, tab: Tab, name: str, buttons: Buttons = lambda cell: Markup()) -> None:
        self._tab = tab
        self._name = name
        self._buttons = buttons
        self._shown = FIRST_CELLS
        self._drawn: dict[str, tuple[Sequence[Entry], Markup]] = {}

    async def show_earlier(self) -> None:
        self._shown += MORE_CELLS

    def render(
        self,
        cells: Sequence[Entry],
        live: Sequence[items.ThreadItem],
        cwd: str,
        is_here: bool = True,
    ) -> Markup:
        """Without `is_here` the paths are another machine's, and no picture is loaded."""
        # It moves on by many cells at once, so that what the user is reading seldom goes.
        start = max(len(cells) - self._shown, 0) // FIRST_CELLS * FIRST_CELLS
        groups = list(_grouped(cells, start))
        groups += [(f"live-{n}", [each]) for n, each in enumerate(live)]
        place = Place(cwd, self._tab.app.image_url) if is_here else Place(cwd)
        earlier, self._drawn, parts = self._drawn, {}, []
        for key, group in groups:
            drawn = earlier.get(key)
            if not (drawn and len(drawn[0]) == len(group) and all(map(is_, drawn[0], group))):
                drawn = group, self._group_html(group, place)
            self._drawn[key] = drawn
            parts.append(self._tab.part(f"{self._name}-{key}", drawn[1]))
        return Markup(macros("cells").cells(self._tab, self, start, Markup().join(parts)))

    def _group_html(self, group: Sequence[Entry], place: Place) -> Markup:
        html = Markup().join(self._cell_html(cell, place) for cell in group)
        if len(group) == 1:
            return html
        looks = dict.fromkeys(look for cell in group for look in looks_of(cell))
        counts = ((sum(look.verb == verb for look in looks), noun) for verb, noun in _NOUNS.items())
        summary = ", ".join(humanize.count(*each) for each in counts if each[0])
        return Markup(macros("cells").looks(summary, html))

    def _cell_html(self, cell: Entry, place: Place) -> Markup:
        match cell:
            case Note():
                return Markup(macros("cells").note(cell))
            case PlanUpdated():
                return plan_html(cell.plan, cell.explanation)
            case TurnEnd():
                files = changed_files(cell.diff)
                summary = Markup(macros("cells").turn_end(cell, files, self._buttons(cell)))
                return ending_html(cell.turn) + summary
        html = item_html(cell, place)
        if html and (buttons := self._buttons(cell)):
            return Markup(
                macros("cells").message(html, buttons, isinstance(cell, items.UserMessage))
            )
        return html


def _grouped(cells: Sequence[Entry], start: int) -> Iterator[tuple[str, list[Entry]]]:
    """Each cell by itself, except that a run of calls that only looked at files is one group."""
    numbered = enumerate(cells[start:], start)
    for only_looks, run in groupby(numbered, lambda each: bool(looks_of(each[1]))):
        if only_looks:
            numbers, group = zip(*run, strict=True)
            yield str(numbers[0]), list(group)
        else:
            yield from ((str(number), [cell]) for number, cell in run)
