"""A thread as a Markdown document, or as a series of patches."""

from collections.abc import Iterator, Sequence
from email.header import Header
from email.utils import formatdate

from triode.pipeline.errors import TriodeError
from triode.pipeline.protocol import items
from triode.pipeline.protocol.extensions import WholeThread
from triode.pipeline.protocol.items import agent_name
from triode.pipeline.protocol.requests import TurnDiff
from triode.pipeline.protocol.threads import Thread
from triode.pipeline.text import spelled_line, spelled_out
from triode.ui.calls import call_view, plan_in
from triode.ui.markdown import sanitized
from triode.ui.text import fenced, one_line, printable_output, printable_prose
from triode.ui.wording import command_text, diff_lines

_STEP_MARKS = {"pending": " ", "inProgress": ">", "completed": "x"}


def as_markdown(whole: WholeThread) -> str:
    """Every heading is the export's own, so a message cannot pass for any other part."""
    thread = whole.thread
    blocks = [f"# {_heading(thread.title or thread.id)}", *_conversation(thread)]
    names = {
        receiver: agent_name(item.agent_path or "")
        for each in (thread, *whole.agents.values())
        for turn in each.turns
        for item in turn.items
        if isinstance(item, items.CollabAgentToolCall)
        for receiver in item.receiver_thread_ids
    }
    # An agent that no call names was started by a turn that has been rewound, or is a review.
    for agent in (agent for agent in whole.agents.values() if agent.id in names):
        blocks += [f"# Sub-agent {_heading(names[agent.id])}", *_conversation(agent)]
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


def _heading(text: str) -> str:
    # The word before the text keeps its start from being read as a list or a quote.
    return sanitized(f"Thread: {one_line(printable_prose(text), 80)}").removeprefix("Thread: ")


def _conversation(thread: Thread) -> Iterator[str]:
    for turn in thread.turns:
        after_record = False
        for item in turn.items:
            if isinstance(item, items.UserMessage):
                yield from ("## User", sanitized(item.text), "## triode")
                after_record = False
            elif isinstance(item, items.AgentMessage | items.Plan):
                is_cut = isinstance(item, items.AgentMessage) and item.cut
                if item.text and (after_record or is_cut):
                    yield "### Message, cut off" if is_cut else "### Message"
                if item.text:
                    yield sanitized(item.text)
                    after_record = True
            elif record := list(_record(item, thread.cwd)):
                yield from record
                after_record = True
        if turn.status in ("interrupted", "failed"):
            yield f"### {turn.status.capitalize()}"
            yield from [_fenced("text", turn.error.message)] if turn.error else []


def _record(item: items.ThreadItem, cwd: str) -> Iterator[str]:
    match item:
        case items.CommandExecution():
            kind = "The goal's check" if item.is_check else "Command"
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
        case items.Reasoning():
            if text := "\n\n".join(item.summary or item.content).strip():
                yield from ("### Thinking", sanitized(text))
        case items.ContextCompaction():
            yield "### Older history was summarised here"
        case _ if plan := plan_in(item):
            steps = (f"[{_STEP_MARKS[step.status]}] {step.step}" for step in plan[0])
            yield from ("### Plan", _fenced("text", "\n".join(steps)))
        case _:
            call = call_view(item, cwd)
            kind = "Sub-agent" if isinstance(item, items.CollabAgentToolCall) else "Tool call"
            if isinstance(item, items.EnteredReviewMode | items.ExitedReviewMode):
                kind = "Review"
            yield f"### {kind}" if call.status == "completed" else f"### {kind}, {call.status}"
            subject = spelled_out(f"{call.verb} {call.subject}")
            lines = [subject, call.prose, printable_output(call.output)]
            yield _fenced("text", "\n".join(filter(None, lines)))


def _fenced(language: str, text: str) -> str:
    return fenced(text.rstrip("\n"), language)
