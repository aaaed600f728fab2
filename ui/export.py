"""A thread as a Markdown document, or as a series of patches."""

from collections.abc import Callable, Iterator, Sequence
from email.header import Header
from email.utils import formatdate

from triode.pipeline.errors import TriodeError
from triode.pipeline.protocol import items
from triode.pipeline.protocol.requests import TurnDiff
from triode.pipeline.protocol.threads import Thread
from triode.pipeline.text import spelled_line, spelled_out
from triode.ui.text import fenced, one_line, printable_output, printable_prose
from triode.ui.wording import call_line, command_text, diff_lines, outcome_text


def as_markdown(thread: Thread) -> str:
    """Every heading is the export's own, so a message cannot pass for any other part."""
    from triode.ui.markdown import sanitized

    # The word before the title keeps its start from being read as a list or a quote.
    title = sanitized(f"Thread: {one_line(printable_prose(thread.title or thread.id), 80)}")
    return f"# {title.removeprefix('Thread: ')}\n\n{conversation(thread, sanitized)}"


def conversation(thread: Thread, message: Callable[[str], str]) -> str:
    """The turns under headings. `message` formats what the user and the model wrote."""
    blocks = []
    for turn in thread.turns:
        after_record = False
        for item in turn.items:
            if isinstance(item, items.UserMessage):
                blocks += ["## User", message(item.text), "## triode"]
                after_record = False
            elif isinstance(item, items.AgentMessage) and item.text:
                if after_record or item.cut:
                    blocks.append("### Message, cut off" if item.cut else "### Message")
                blocks.append(message(item.text))
                after_record = True
            elif record := list(_record(item, thread.cwd)):
                blocks += record
                after_record = True
        if turn.status in ("interrupted", "failed"):
            blocks.append(f"### {turn.status.capitalize()}")
            blocks += [_fenced("text", turn.error.message)] if turn.error else []
    return "\n\n".join(blocks) + "\n"


def as_patches(diffs: Sequence[TurnDiff]) -> list[str]:
    """One email for each turn, which `git am --keep-cr` or `git apply` replays in order."""
    for turn in diffs:
        if turn.missing:  # The later patches would not apply without it.
            raise TriodeError(turn.missing)
    return [
        "From 0000000000000000000000000000000000000000 Mon Sep 17 00:00:00 2001\n"
        f"From: triode <triode@localhost>\nDate: {formatdate()}\n"
        f"Subject: [PATCH {number}/{len(diffs)}] {Header(one_line(turn.prompt, 60)).encode()}\n"
        f"\n---\n{turn.diff}"
        for number, turn in enumerate(diffs, 1)
    ]


def _record(item: items.ThreadItem, cwd: str) -> Iterator[str]:
    match item:
        case items.CommandExecution():
            kind = "Command"
            if item.source == "unifiedExecInteraction":
                kind = "Input to a job" if item.stdin else "Wait for a job"
            yield f"### {kind}, refused and not run" if item.status == "declined" else f"### {kind}"
            status = f"[exit code {item.exit_code}]" if item.exit_code else ""
            output = printable_output(item.aggregated_output or "").rstrip("\n")
            lines = [command_text(item, cwd), output, status]
            yield _fenced("console", "\n".join(filter(None, lines)))
        case items.FileChange(status="completed"):
            yield "### Patch"
            for change in item.changes:
                paths = " → ".join(filter(None, [change.path, change.kind.move_path]))
                title = f"# {change.kind.type} {spelled_line(paths)}"
                yield _fenced("diff", spelled_out("\n".join([title, *diff_lines(change)])))
        case items.FileChange():
            yield "### Patch, not applied"
            yield _fenced("text", f"Patch {item.status}: {item.error}")
        case items.McpToolCall():
            yield "### Tool call" if item.status == "completed" else f"### Tool call, {item.status}"
            yield _fenced("text", f"{call_line(item)}\n{printable_output(outcome_text(item))}")
        case items.ContextCompaction():
            yield "### Older history was summarised here"


def _fenced(language: str, text: str) -> str:
    return fenced(text.rstrip("\n"), language)
