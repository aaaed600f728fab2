"""The plain form: progress on standard error, and only the answer on standard output."""

import textwrap
from typing import Any

import click

from triode.pipeline.output import clip
from triode.pipeline.patch import diff_stats
from triode.pipeline.protocol import items, notifications
from triode.pipeline.protocol.base import Notification
from triode.pipeline.protocol.extensions import AgentSummary, AgentUpdated
from triode.pipeline.protocol.items import agent_name
from triode.pipeline.protocol.overrides import MODES
from triode.pipeline.protocol.requests import ThreadOpened
from triode.pipeline.protocol.threads import TokenUsage
from triode.pipeline.text import spelled_line, spelled_out
from triode.ui.exec.ending import EndReason, Tally
from triode.ui.exec.run import ExecView
from triode.ui.text import one_line, printable, printable_output, printable_prose
from triode.ui.wording import (
    agent_action,
    call_line,
    command_parts,
    command_text,
    diff_lines,
    outcome_text,
    totals,
    workplace,
)
from triode.version import __version__

_SHOWN_BYTES = 1500
_SHOWN_CALL_BYTES = 20_000
_SHOWN_LINE = 200
_PLAN_HINT = (
    'To implement: triode exec resume {} -c collaboration_mode=default "Implement the plan."'
)
_MARKS = {"completed": "[x]", "inProgress": "[>]", "pending": "[ ]"}


class PlainProgress(ExecView):
    """Shows progress for people to read."""

    def __init__(self, coloured: bool, answer_to_terminal: bool) -> None:
        super().__init__()
        self._coloured = coloured
        self._answer_to_terminal = answer_to_terminal
        self._cwd = ""
        self._stored_id: str | None = None
        self._usage: TokenUsage | None = None
        self._held_message = ""  # It may be the answer, which belongs on standard output.
        self._last_command = ""
        self._changed = ""
        self._plan_hint = ""
        self._agents: dict[str, str] = {}  # The last status line of each sub-agent.

    def opened(self, thread: ThreadOpened) -> None:
        self._cwd = thread.files_cwd
        self._stored_id = thread.thread.id if thread.thread.path else None
        self._plan_hint = (
            _PLAN_HINT.format(thread.thread.id)
            if thread.mode == "plan" and thread.thread.path
            else ""
        )
        model = f"{thread.model} ({thread.model_provider})"
        self._print(
            f"triode {__version__} · {model} · {MODES[thread.sandbox.type]}", "bright_black"
        )
        place = workplace(thread, thread.cwd)
        self._print(f"workdir: {place}\nsession id: {thread.thread.id}", "bright_black")

    def show(self, event: Notification) -> None:
        if isinstance(event, notifications.ItemStarted | notifications.PlanUpdated):
            self._release_message()
        match event:
            case notifications.ItemStarted(item=items.CommandExecution() as command):
                self._last_command = command.id
                self._announce(command_text(command, self._cwd))
            case notifications.ItemStarted(item=items.McpToolCall() as call):
                self._announce(f"called {call_line(call)}")
            case notifications.ItemCompleted(item=item):
                self._completed(item)
            case notifications.PlanUpdated(plan=plan):
                steps = "\n".join(f"{_MARKS[s.status]} {s.step}" for s in plan)
                self._print(printable_prose(steps), "cyan")
            case notifications.TokenUsageUpdated(token_usage=usage):
                self._usage = usage
            case notifications.DiffUpdated(diff=diff, files=files) if files:
                added, removed = diff_stats(diff)
                # The lines of a diff that leaves files out are not the turn's total.
                is_whole = f"\n{diff}".count("\ndiff --git ") >= files
                lines = f" (+{added} -{removed})" * is_whole
                self._changed = f"{files} file{'s' * (files != 1)} changed{lines} · "
            case AgentUpdated(agent=agent):
                self._agent(agent)
            case notifications.TurnWaiting(reason=str(reason)):
                self._print(f"{reason}…", "bright_black")
            case notifications.JobListening():
                self._print(str(event), "cyan")
            case notifications.ThreadWarning(message=message):
                self._print(f"warning: {message}", "yellow")
            case notifications.TurnErrored(will_retry=True):
                attempt = f"{event.attempt} of {event.max_attempts}"
                wait = f"retry {attempt} in {(event.delay_ms or 0) / 1000:.1f} s"
                self._print(f"{event.error.message} ({wait})", "yellow")

    def report(self, text: str, event: dict[str, Any] | None = None) -> None:
        self._print(text)

    def succeeded(self, answer: str | None, reason: EndReason, tally: Tally) -> None:
        self._totals()
        self._print(self._plan_hint, "cyan")
        if answer is not None:
            shown = printable_prose(answer) if self._answer_to_terminal else answer
            self.stdout += f"{shown}\n".encode()

    def failed(self, message: str, reason: EndReason, tally: Tally) -> None:
        self._release_message()
        self._totals()
        self._print(f"Error: {message}", "red")

    def _release_message(self) -> None:
        self._print(printable_prose(self._held_message))
        self._held_message = ""

    def _announce(self, call: str) -> None:
        """A call is cut only if it is very long, and if a transcript has the whole of it."""
        shown = clip(call, _SHOWN_CALL_BYTES) if self._stored_id else call
        self._print(shown, "green")
        if shown != call:
            self._print(f"  To read all of it: triode threads export {self._stored_id}", "yellow")

    def _completed(self, item: items.ThreadItem) -> None:
        match item:
            case items.AgentMessage() if item.text:
                self._held_message = item.text
            case items.Reasoning() if item.summary:
                self._print(printable_prose("\n".join(item.summary)), "bright_black")
            case items.CommandExecution():
                self._command(item)
            case items.FileChange(status="completed"):
                for change in item.changes:
                    paths = map(self._relative, filter(None, [change.path, change.kind.move_path]))
                    self._print(f"{change.kind.type} {' → '.join(paths)}", "green")
                    if change.kind.type != "delete":
                        self._print_detail(spelled_out("\n".join(diff_lines(change))))
            case items.FileChange():
                self._print(f"patch {item.status}: {item.error}", "red")
            case items.CollabAgentToolCall(prompt=str()):
                failed = " (failed)" * (item.status == "failed")
                self._print(one_line(" ".join(agent_action(item)), _SHOWN_LINE) + failed, "magenta")
            case items.EnteredReviewMode():
                self._plan_hint = ""
                self._print(f"reviewing: {one_line(item.review, _SHOWN_LINE)}", "cyan")
            case items.McpToolCall():
                self._print_detail(printable_output(outcome_text(item)))
                if item.status == "failed":
                    self._print(f"  {item.server}.{item.tool} failed", "red")
            case items.DynamicToolCall(
                tool="read_file", arguments={"file_path": str(path)}, success=True
            ):
                self._print(f"read {self._relative(path)}", "green")
            case items.ImageView():
                self._print(f"viewed {self._relative(item.path)}", "green")
            case items.WebSearch():
                self._print(f"searched the web: {spelled_line(item.query)}", "green")
            case items.ImageGeneration():
                self._print(f"generated {item.saved_path}", "green")
            case items.ContextCompaction(tokens_after=int(after)):
                self._print(f"compacted {item.tokens_before:,} tokens to {after:,}", "cyan")

    def _command(self, item: items.CommandExecution) -> None:
        if item.id != self._last_command and (item.aggregated_output or item.exit_code != 0):
            origin = " ".join(command_parts(item, self._cwd))
            self._print(f"  from: {one_line(origin, 70)}", "bright_black")
            self._last_command = ""
        self._print_detail(printable_output(item.aggregated_output or ""))
        if item.is_check and item.status == "completed":
            self._print("  the check passed", "cyan")
        elif item.exit_code:
            self._print(f"  exit code {item.exit_code}", "red")
        elif item.exit_code is None and item.process_id and item.stdin is None:
            self._print(f"  goes on as background job {item.process_id}", "bright_black")

    def _agent(self, agent: AgentSummary) -> None:
        status = agent.message if agent.status == "running" else f"{agent.status}: {agent.message}"
        if status and status != self._agents.get(agent.path):
            self._print(f"[{agent_name(agent.path)}] {one_line(status, _SHOWN_LINE)}", "magenta")
        self._agents[agent.path] = status

    def _totals(self) -> None:
        if usage := self._usage:
            self._print(f"{self._changed}tokens: {totals(usage)}", "bright_black")

    def _relative(self, path: str) -> str:
        return spelled_line(path.removeprefix(f"{self._cwd}/"))

    def _print_detail(self, text: str) -> None:
        self._print(textwrap.indent(clip(text, _SHOWN_BYTES).rstrip(), "  "))

    def _print(self, text: str, colour: str | None = None) -> None:
        if text := printable(text):
            shown = click.style(text, fg=colour) if colour and self._coloured else text
            self.stderr += f"{shown}\n".encode()
