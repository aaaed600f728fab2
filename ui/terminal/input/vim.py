"""Vim's normal mode for the draft: counts, motions, operators, text objects, undo and repeat.

Positions here count *units*: a chip, or what is drawn as one character. Motions search a `shape`,
a string with one character for each unit, so no command can split either.
"""

import re
from bisect import bisect_left
from collections.abc import Iterator
from itertools import accumulate
from typing import Literal, NamedTuple

from triode.ui.terminal.device.keys import Key, Paste
from triode.ui.terminal.input.draft import Draft

_COUNT = r"(?:[1-9]\d{0,3})?"
_MOTION = r"[hjklwbeWBE0^$G;,]|gg|[fFtT]."
_COMMAND = re.compile(
    rf"(?P<count>{_COUNT})(?:(?P<operator>[dcy])(?P<times>{_COUNT})"
    rf"(?P<target>(?P=operator)|{_MOTION}|[ia].)|(?P<motion>{_MOTION})|(?P<other>r.|[iaIAoOpPJ~u.]))"
)
_UNFINISHED = re.compile(rf"{_COUNT}(?:[dcy]{_COUNT}[gfFtTia]?|[gfFtTr])?")
_SHORT_FORMS = {"x": "dl", "X": "dh", "D": "d$", "C": "c$", "s": "cl", "S": "cc", "Y": "yy"}
_KEYS = {"left": "h", "backspace": "h", "right": "l", " ": "l", "delete": "x"}
_WORDS = {False: r"\w+|[^\w\s]+", True: r"\S+"}  # By whether the motion's letter is a capital.
_BRACKETS = ("()b", "{}B", "[]", "<>")


class _Target(NamedTuple):
    """Where a motion ends, and what an operator takes on the way there."""

    at: int
    kind: Literal["exclusive", "inclusive", "lines"] = "exclusive"


class Vim:
    """Takes the keys of normal mode. In insert mode it takes only Esc, and records the others."""

    def __init__(self, draft: Draft) -> None:
        self._draft = draft
        self._register = ""  # It holds whole lines if `_holds_lines` is set.
        self._holds_lines = False
        self._last_find = ""
        self._last_change: list[Key] = []
        self.restart()

    def restart(self) -> None:
        """Each new message begins in insert mode."""
        self.is_normal = False
        self.pending = ""
        self._is_recording = False
        self._undo, self._redo = [("", 0)], list[tuple[str, int]]()

    def press(self, key: Key) -> bool:
        """Returns whether it used the key."""
        if not self.is_normal:
            return self._press_inserting(key)
        if isinstance(key, Paste):
            return False
        if key == "ctrl r":
            self._go_back(self._redo, self._undo)
        elif len(typed := key if self.pending and key == " " else _KEYS.get(key, key)) == 1:
            return self._type(typed)
        elif key == "esc" and self.pending:
            self.pending = ""
        else:
            self.pending = ""
            return False
        return True

    def _press_inserting(self, key: Key) -> bool:
        if self._is_recording and key not in ("enter", "tab"):
            self._last_change.append(key)
        if key != "esc":
            return False
        self.is_normal, self._is_recording = True, False
        self._read()
        self._move(max(self._at - 1, _line_start(self._shape, self._at)))
        return bool(self._draft.text)  # With nothing written, one Esc still stops the turn.

    def _type(self, character: str) -> bool:
        if not (self.pending or self._draft.text) and character in "/!@$":
            self.is_normal = False
            return False
        if re.fullmatch(_COUNT, self.pending):
            character = _SHORT_FORMS.get(character, character)
        typed, self.pending = self.pending + character, ""
        if not (command := _COMMAND.fullmatch(typed)):
            self.pending = typed if _UNFINISHED.fullmatch(typed) else ""
        elif command["other"] == "u":
            for _ in range(int(command["count"] or 1)):
                self._go_back(self._undo, self._redo)
        elif command["other"] == ".":
            self._repeat(command["count"])
        else:
            before = self._draft.text, self._draft.position
            self._run(command)
            if self._draft.text != before[0] or not self.is_normal:
                self._undo, self._redo = [*self._undo[-100:], before], []
                self._last_change, self._is_recording = [*typed], not self.is_normal
        return True

    def _run(self, command: re.Match[str]) -> None:
        self._read()
        counted = bool(command["count"] or command["times"])
        count = int(command["count"] or 1) * int(command["times"] or 1)
        if motion := command["motion"]:
            if target := self._target(motion, count, counted):
                self._move(target.at)
        elif other := command["other"]:
            self._edit(other, count)
        elif extent := self._extent(command["operator"], command["target"], count, counted):
            self._operate(command["operator"], *extent)

    def _repeat(self, count: str) -> None:
        keys = self._last_change.copy()
        while count and keys and str(keys[0]).isdigit():
            del keys[0]
        for key in [*count, *keys] if keys else ():
            if not self.press(key):
                self._draft.press(key)

    def _go_back(self, source: list[tuple[str, int]], other: list[tuple[str, int]]) -> None:
        while source and source[-1][0] == self._draft.text:
            source.pop()
        if source:
            other.append((self._draft.text, self._draft.position))
            text, position = source.pop()
            self._draft.set(text)
            self._draft.move_to(position)
            self._read()
            self._move(self._at)

    def _target(self, motion: str, count: int, counted: bool) -> _Target | None:
        shape, at = self._shape, self._at
        start, end = _line_start(shape, at), _line_end(shape, at)
        match motion:
            case "h" | "l":
                return _Target(max(at - count, start) if motion == "h" else min(at + count, end))
            case "0" | "^":
                return _Target(start if motion == "0" else _first_letter(shape, at))
            case "$":
                return _Target(_line_end(shape, _lines_on(shape, at, count - 1)))
            case "j" | "k":
                line = _lines_on(shape, at, count if motion == "j" else -count)
                column = min(line + at - start, _line_end(shape, line))
                return _Target(column, "lines") if line != start else None
            case "gg" | "G":
                line = _lines_on(shape, 0, count - 1 if counted or motion == "gg" else len(shape))
                return _Target(_first_letter(shape, line), "lines")
            case "w" | "W":
                starts = [word.start() for word in _words(shape, motion) if word.start() > at]
                return _Target([*starts, len(shape)][:count][-1])
            case "b" | "B":
                starts = [word.start() for word in _words(shape, motion) if word.start() < at]
                return _Target([0, *starts][-count:][0])
            case "e" | "E":
                return self._word_end(motion, at + 1, count)
            case ";" | ",":
                kind, sought = self._last_find[:1], self._last_find[1:]
                kind = kind if motion == ";" else kind.swapcase()
                return self._find(kind, sought, count, again=True) if sought else None
        self._last_find = motion
        return self._find(motion[0], motion[1], count, again=False)

    def _word_end(self, motion: str, first: int, count: int) -> _Target | None:
        ends = [word.end() - 1 for word in _words(self._shape, motion) if word.end() > first]
        return _Target(ends[:count][-1], "inclusive") if ends else None

    def _find(self, kind: str, sought: str, count: int, again: bool) -> _Target | None:
        shape, at = self._shape, self._at
        step, short = 1 if kind.islower() else -1, kind in "tT"
        beyond = _line_end(shape, at) if step > 0 else _line_start(shape, at) - 1
        ahead = range(at + step * (1 + (again and short)), beyond, step)
        if len(found := [place for place in ahead if shape[place] == sought]) < count:
            return None
        return _Target(found[count - 1] - step * short, "inclusive" if step > 0 else "exclusive")

    def _extent(
        self, operator: str, motion: str, count: int, counted: bool
    ) -> tuple[int, int, bool] | None:
        """The start and the end of what an operator takes, and whether that is whole lines."""
        shape, at = self._shape, self._at
        if motion[0] in "ia":
            found = _text_object(shape, at, motion[1], around=motion[0] == "a")
            return (*found, False) if found else None
        if motion == operator:
            target: _Target | None = _Target(_lines_on(shape, at, count - 1), "lines")
        elif operator == "c" and motion in "wW" and shape[at : at + 1].strip():
            target = self._word_end(motion, at, count)  # `cw` keeps the space after the word.
        else:
            target = self._target(motion, count, counted)
        if target is None:
            return None
        start, end = sorted((at, target.at))
        if target.kind == "lines":
            return _line_start(shape, start), _line_end(shape, end), True
        if motion in "wW" and (line_break := re.search(r"\n\s*\Z", shape[start:end])):
            end = start + line_break.start()
        return start, end + (target.kind == "inclusive"), False

    def _operate(self, operator: str, start: int, end: int, lines: bool) -> None:
        if lines or start < end:
            self._register, self._holds_lines = "".join(self._units[start:end]), lines
        if operator == "y":
            self._move(self._at if lines else start)
        elif operator == "d" and lines:
            is_last = end == len(self._shape)
            self._replace(max(start - is_last, 0), end + (not is_last), "")
            self._move(_first_letter(self._shape, self._at))
        else:
            self.is_normal = operator == "d"
            self._replace(start, end, "")
            self._move(start)

    def _edit(self, command: str, count: int) -> None:
        shape, at = self._shape, self._at
        start, end = _line_start(shape, at), _line_end(shape, at)
        after = min(at + 1, end)
        inserts = {"i": at, "a": after, "I": _first_letter(shape, at), "A": end}
        self.is_normal = command not in (*inserts, "o", "O")
        match command:
            case "o" | "O":
                self._replace(edge := end if command == "o" else start, edge, "\n")
                self._move(edge + (command == "o"))
            case "p" | "P" if self._holds_lines:
                edge, line = (end, "\n{}") if command == "p" else (start, "{}\n")
                self._replace(edge, edge, line.format(self._register) * count)
                self._move(_first_letter(self._shape, edge + (command == "p")))
            case "p" | "P" if self._register:
                self._replace(edge := after if command == "p" else at, edge, self._register * count)
                self._move(self._at - 1)
            case "J" if end < len(shape):
                self._replace(end, _first_letter(shape, end + 1), " ")
                self._move(end)
            case "~":
                taken = self._units[at : min(at + count, end)]
                swapped = (unit if self._draft.is_chip(unit) else unit.swapcase() for unit in taken)
                self._replace(at, at + len(taken), "".join(swapped))
                self._move(self._at)
            case _ if command in inserts:
                self._move(inserts[command])
            case _ if command[0] == "r" and at + count <= end:
                self._replace(at, at + count, command[1] * count)
                self._move(self._at - 1)

    def _read(self) -> None:
        self._units = self._draft.units()
        self._offsets = list(accumulate(map(len, self._units), initial=0))
        self._shape = "".join("\ufffc" if self._draft.is_chip(u) else u[0] for u in self._units)
        self._at = bisect_left(self._offsets, self._draft.position)

    def _replace(self, start: int, end: int, text: str) -> None:
        self._draft.replace(self._offsets[start], self._offsets[end], text)
        self._read()

    def _move(self, at: int) -> None:
        """In normal mode the caret is on a character, never after a line's last."""
        if self.is_normal and _line_start(self._shape, at) < at == _line_end(self._shape, at):
            at -= 1
        self._draft.move_to(self._offsets[at])


def _line_start(shape: str, at: int) -> int:
    return shape.rfind("\n", 0, at) + 1


def _line_end(shape: str, at: int) -> int:
    return f"{shape}\n".index("\n", at)


def _first_letter(shape: str, at: int) -> int:
    end = _line_end(shape, at)
    return end - len(shape[_line_start(shape, at) : end].lstrip())


def _lines_on(shape: str, at: int, lines: int) -> int:
    """The start of the line that is so many further down, or else of the first or the last."""
    starts = [0, *(found.end() for found in re.finditer("\n", shape))]
    return starts[max(0, min(shape.count("\n", 0, at) + lines, len(starts) - 1))]


def _words(shape: str, motion: str) -> Iterator[re.Match[str]]:
    return re.finditer(_WORDS[motion.isupper()], shape)


def _text_object(shape: str, at: int, name: str, around: bool) -> tuple[int, int] | None:
    line = _line_start(shape, at), _line_end(shape, at)
    if name in "wW":
        runs = re.compile(rf"{_WORDS[name.isupper()]}|\s+").finditer(shape, *line)
        start, end = next((run.span() for run in runs if run.end() > at), (at, at))
        rest, before = shape[end : line[1]], shape[line[0] : start]
        if around and rest[:1].isspace():
            return start, line[1] - len(rest.lstrip())
        return line[0] + len(before.rstrip()) if around else start, end
    if name in "\"'`":
        quoted = re.compile(f"{name}[^{name}]*{name}").finditer(shape, *line)
        found = next((each.span() for each in quoted if each.end() > at), None)
    else:
        found = next((_enclosing(shape, at, pair) for pair in _BRACKETS if name in pair), None)
    return found if around or not found else (found[0] + 1, found[1] - 1)


def _enclosing(shape: str, at: int, pair: str) -> tuple[int, int] | None:
    """The innermost pair of these brackets around `at`."""
    opened = []
    for place, character in enumerate(shape):
        if character == pair[0]:
            opened.append(place)
        elif character == pair[1] and opened and (start := opened.pop()) <= at <= place:
            return start, place + 1
    return None
