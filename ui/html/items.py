"""Renders items, plans, turns and diffs. `items.html` has the markup."""

import re
from base64 import b64decode, b64encode
from bisect import bisect_right
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from io import BytesIO
from itertools import accumulate
from typing import Any, NamedTuple

from markupsafe import Markup

from triode.pipeline.output import clip
from triode.pipeline.protocol import items
from triode.pipeline.protocol.diffs import ChangedFile
from triode.pipeline.protocol.threads import PlanStep, Turn
from triode.pipeline.text import spelled_line
from triode.ui import humanize
from triode.ui.calls import CallView, call_view, plan_in
from triode.ui.html.code import code_html, hunks_of
from triode.ui.html.prose import markdown_html
from triode.ui.html.templates import environment
from triode.ui.syntax import language_of
from triode.ui.text import one_line, printable_output, printable_prose
from triode.ui.wording import diff_lines, hunk_lines

_NOTHING = Markup()
_SUBJECT_LENGTH = 160
_THUMBNAIL_SIZE = 640, 320
# SVG is left out, since it can hold a script.
_EMBEDDED_IMAGE = re.compile(r"data:image/(?:png|jpeg|gif|webp);base64,[A-Za-z0-9+/=]+")
_KINDS = {"add": "new", "delete": "deleted"}


class Place(NamedTuple):
    """What an item's HTML depends on, besides the item."""

    cwd: str = ""  # Paths are shown from here.
    # The address at which the page may load an image file. Without one, it is only named.
    image_url: Callable[[str], str | None] = lambda path: None
    # The work of sub-agents as HTML, by thread id. It goes in the call that started each.
    agents: Mapping[str, Markup] = {}
    most_bytes: int | None = None  # Each larger text, diff or image in an item is made smaller.

    def shortened(self, text: str) -> str:
        most = self.most_bytes
        return clip(text, most) if most and len(text) > most else text


_NOWHERE = Place()


def item_html(item: items.ThreadItem, place: Place = _NOWHERE) -> Markup:
    """One element with the class `item` and a `data-item` id, or nothing for an empty message."""
    macros = _macros()
    html: Markup
    match item:
        case items.UserMessage():
            images = [_image(source, place) for source in map(_image_of, item.content) if source]
            named = [
                p for p in item.content if isinstance(p, items.SkillInput | items.MentionInput)
            ]
            html = macros.user(item.id, printable_prose(place.shortened(item.text)), images, named)
        case items.AgentMessage() | items.Plan():
            is_cut = isinstance(item, items.AgentMessage) and item.cut
            kind = "proposal" if isinstance(item, items.Plan) else "answer"
            prose = item.text and markdown_html(place.shortened(item.text))
            html = macros.message(item.id, kind, prose, is_cut) if prose else _NOTHING
        case items.Reasoning():
            text = place.shortened("\n\n".join(item.summary or item.content))
            gist = one_line(text[: 4 * _SUBJECT_LENGTH].replace("**", ""), _SUBJECT_LENGTH)
            html = macros.reasoning(item.id, gist, markdown_html(text)) if gist else _NOTHING
        case _ if plan := plan_in(item):
            html = plan_html(*plan)
        case _:
            html = _call_html(item, call_view(item, place.cwd), place)
    return html


def turn_html(turn: Turn, place: Place = _NOWHERE) -> Markup:
    return _NOTHING.join(item_html(item, place) for item in turn.items) + ending_html(turn)


def ending_html(turn: Turn) -> Markup:
    """Says that a turn failed or was interrupted. For any other it is empty."""
    return Markup(_macros().ending(turn))


def plan_html(steps: Sequence[PlanStep], explanation: str | None = None) -> Markup:
    return Markup(_macros().plan(steps, explanation))


def output_html(text: str) -> Markup:
    """What a program printed."""
    return Markup(_macros().output(_output(text)))


def file_html(
    file: ChangedFile,
    actions: Markup = _NOTHING,
    hunk_actions: Callable[[int], Markup] = lambda index: _NOTHING,
    most_bytes: int | None = None,
) -> Markup:
    """One file of a diff. The actions go in its heading, and in that of each hunk."""
    return _file_html(file, hunk_lines(file.hunks), most_bytes, actions, hunk_actions)


def kind_text(file: ChangedFile) -> str:
    """Says that a file is new, deleted or moved. It is empty for one that was only edited."""
    moved = file.old_path and f"moved from {spelled_line(file.old_path)}"
    return " · ".join(filter(None, [_KINDS.get(file.kind), moved]))


def _file_html(
    file: ChangedFile,
    lines: list[str],
    most_bytes: int | None,
    actions: Markup = _NOTHING,
    hunk_actions: Callable[[int], Markup] = lambda index: _NOTHING,
) -> Markup:
    sizes = list(accumulate(len(line) + 1 for line in lines))
    kept = len(lines) if most_bytes is None else bisect_right(sizes, most_bytes)
    cut = f"{humanize.count(len(lines) - kept, 'line')} not shown" if kept < len(lines) else ""
    facts = " · ".join(filter(None, [kind_text(file), file.note, cut]))
    signs = [line[:1] for line in lines]
    counts = signs.count("+"), signs.count("-")
    hunks = hunks_of(lines[:kept], language_of(file.path))
    name = spelled_line(file.path)
    return Markup(_macros().file(name, facts, *counts, hunks, actions, hunk_actions))


def _call_html(item: items.ThreadItem, call: CallView, place: Place) -> Markup:
    subject = one_line(call.subject[: 4 * _SUBJECT_LENGTH], _SUBJECT_LENGTH)
    parts = []
    if subject != call.subject and not call.arguments:
        parts.append(code_html(place.shortened(call.subject), call.language))
    if call.arguments:
        parts.append(code_html(place.shortened(call.arguments), "json"))
    if isinstance(item, items.FileChange):
        parts += (_change_html(change, place) for change in item.changes)
    if call.prose:
        parts.append(_macros().prose(markdown_html(place.shortened(call.prose))))
    if output := _output(place.shortened(call.output)):
        parts.append(_macros().output(output))
    if images := [_image(source, place) for source in call.images]:
        parts.append(_macros().images(images))
    if isinstance(item, items.CollabAgentToolCall) and item.tool == "spawnAgent":
        work = (place.agents.get(thread) for thread in item.receiver_thread_ids)
        parts += map(_macros().nested, filter(None, work))
    is_over = call.status in ("completed", "stopped")
    is_open = not is_over or isinstance(item, items.FileChange) or bool(images)
    return Markup(_macros().call(item.id, call, subject, _NOTHING.join(parts), is_open))


def _change_html(change: items.Change, place: Place) -> Markup:
    old_path = change.kind.move_path and humanize.short_path(change.path, place.cwd)
    path = humanize.short_path(change.final_path, place.cwd)
    file = ChangedFile(path, change.kind.type, old_path=old_path)
    return _file_html(file, diff_lines(change), place.most_bytes)


def _output(text: str) -> str:
    return text and printable_output(text).rstrip().lstrip("\n")


def _image_of(part: items.Input) -> str | None:
    if isinstance(part, items.ImageInput):
        return part.url
    return part.path if isinstance(part, items.LocalImageInput) else None


def _image(source: str, place: Place) -> tuple[str | None, str]:
    """The address of an image, if it may be loaded, and its name."""
    if source.startswith("data:"):
        if not _EMBEDDED_IMAGE.fullmatch(source):
            return None, "image"
        is_large = place.most_bytes and len(source) > place.most_bytes
        return _thumbnail(source) if is_large else source, "image"
    if "://" in source:
        return None, source
    return place.image_url(source), humanize.short_path(source, place.cwd)


def _thumbnail(source: str) -> str | None:
    from PIL import Image

    try:
        data = BytesIO(b64decode(source.partition(",")[2]))
        with Image.open(data, formats=("PNG", "JPEG", "GIF", "WEBP")) as image:
            image.thumbnail(_THUMBNAIL_SIZE)
            image.save(small := BytesIO(), "WEBP", quality=60)
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError):
        return None
    return f"data:image/webp;base64,{b64encode(small.getvalue()).decode()}"


@cache
def _macros() -> Any:
    return environment(__package__).get_template("items.html").module
