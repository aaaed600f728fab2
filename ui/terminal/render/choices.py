"""The choices of a menu or a list of suggestions, as rows."""

from collections.abc import Sequence
from typing import Any

from triode.ui.chat.notes import ACCENT, BOLD, FAINT, PLAIN, Choice, Row
from triode.ui.terminal.render.rows import clip, width_of, wrap


def choice_rows(
    choices: Sequence[Choice[Any]], selected: int, width: int, height: int
) -> list[Row]:
    """One row each, for those around the selected one."""
    top = max(0, min(selected - height // 2, len(choices) - height))
    shown = choices[top : top + max(height, 0)]
    space = width - 2 - min(max((len(each.detail) + 2 for each in shown), default=0), width // 3)
    labels = [clip([(PLAIN, each.label[: 2 * width])], space) for each in shown]
    column = max(map(width_of, labels), default=0) + 2
    rows = []
    for index, (choice, label) in enumerate(zip(shown, labels, strict=True), top):
        style, mark = _marks(index == selected)
        detail = (
            [(FAINT, " " * (column - width_of(label)) + choice.detail)] if choice.detail else []
        )
        rows.append(clip([(style, mark), *((style, text) for _, text in label), *detail], width))
    return rows


def numbered_rows(choices: Sequence[Choice[Any]], selected: int, width: int) -> list[list[Row]]:
    """The rows of each choice, with nothing left out: the user agrees to these words."""
    labels = [[(PLAIN, each.label), (FAINT, f" ({each.key})" * bool(each.key))] for each in choices]
    column = max(map(width_of, labels), default=0) + 2
    beside = all(5 + column + width_of([(FAINT, each.detail)]) <= width for each in choices)
    blocks = []
    for index, (choice, label) in enumerate(zip(choices, labels, strict=True)):
        style, mark = _marks(index == selected)
        gap = " " * (column - width_of(label)) if beside else "\n"
        spans = [(style, choice.label), label[1], (FAINT, choice.detail and gap + choice.detail)]
        blocks.append(wrap(spans, width, [(style, f"{mark}{choice.number or index + 1}. ")]))
    return blocks


def _marks(selected: bool) -> tuple[str, str]:
    return (f"{ACCENT},{BOLD}", "› ") if selected else (PLAIN, "  ")
