"""A turn's items as the tool calls that an editor shows."""

import re
from collections.abc import Iterator

from triode.pipeline.protocol import items
from triode.pipeline.text import spelled_line, spelled_out
from triode.ui.acp.messages import Json
from triode.ui.text import fenced, one_line, printable_output
from triode.ui.wording import deed, outcome_text

_HUNK = re.compile(r"^@@ -[\d,]+ \+(\d+).*\n", re.MULTILINE)
_TITLE_WIDTH = 200


def tool_call(item: items.ThreadItem, ended: bool) -> Json | None:
    if (details := _details(item)) is None:
        return None
    # A background job is still in progress when its call has ended.
    failed = getattr(item, "status", None) in ("failed", "declined")
    status = "in_progress" if not ended else "failed" if failed else "completed"
    title = one_line(spelled_line(details["title"].strip("\n")), _TITLE_WIDTH)
    return {"toolCallId": item.id, "status": status, **details, "title": title}


def verbatim(text: str) -> Json:
    """Editors render Markdown."""
    block = fenced(printable_output(text).rstrip())
    return {"type": "content", "content": {"type": "text", "text": block}}


def _details(item: items.ThreadItem) -> Json | None:
    match item:
        case items.CommandExecution():
            shown = _shown(item.aggregated_output)
            given = {"command": item.script, "cwd": item.cwd}
            return {"title": item.script, "kind": "execute", "rawInput": given, "content": shown}
        case items.FileChange():
            return _edit(item)
        case items.McpToolCall():
            title, shown = f"{item.server}: {item.tool}", _shown(outcome_text(item))
            return {"title": title, "rawInput": item.arguments, "content": shown}
        case items.DynamicToolCall():
            said = "\n".join(str(part.get("text", "")) for part in item.content_items or ())
            return {"title": item.tool, "rawInput": item.arguments, "content": _shown(said)}
        case items.CollabAgentToolCall():
            return {"title": " ".join(deed(item)), "content": _shown(item.prompt)}
        case items.ImageView():
            at = [{"path": item.path}]
            return {"title": f"View {item.path}", "kind": "read", "locations": at}
        case items.WebSearch():
            return {"title": f"Search the web: {item.query}", "kind": "fetch"}
        case items.ImageGeneration():
            return {"title": "Generate an image", "content": _shown(item.saved_path)}
        case items.ContextCompaction():
            return {"title": "Summarise earlier history", "kind": "think"}
    return None


def _shown(output: str | None) -> list[Json]:
    return [verbatim(output)] if output else []


def _edit(item: items.FileChange) -> Json:
    names = ", ".join(change.path.rpartition("/")[2] for change in item.changes)
    return {
        "title": f"Edit {names or 'files'}",
        "kind": "edit",
        "locations": [_location(change) for change in item.changes],
        "content": [*(part for c in item.changes for part in _diffs(c)), *_shown(item.error)],
    }


def _location(change: items.Change) -> Json:
    first = _HUNK.search(change.diff) if change.kind.type == "update" else None
    return {"path": change.final_path, "line": int(first[1]) if first else None}


def _diffs(change: items.Change) -> Iterator[Json]:
    diff = {"type": "diff", "path": change.final_path}
    if change.kind.move_path:
        yield verbatim(spelled_out(f"Move {change.path}\n  to {change.kind.move_path}"))
    if change.kind.type == "add":
        yield diff | {"oldText": None, "newText": change.diff}
    elif change.kind.type == "delete":
        yield diff | {"oldText": change.diff, "newText": ""}
    else:
        for hunk in _HUNK.split(change.diff)[2::2]:
            yield diff | {"oldText": _side(hunk, "-"), "newText": _side(hunk, "+")}


def _side(hunk: str, mark: str) -> str:
    lines = re.findall(rf"^[ {mark}](.*)\n(\\)?", hunk, re.MULTILINE)
    return "".join(line if unterminated else f"{line}\n" for line, unterminated in lines)
