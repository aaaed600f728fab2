"""The text and figures that several front ends show in the same way."""

import json
import re
from collections.abc import Iterator, Sequence
from itertools import compress

from triode.pipeline.errors import TriodeError
from triode.pipeline.protocol.items import (
    Change,
    CollabAgentToolCall,
    CommandExecution,
    McpToolCall,
    agent_name,
)
from triode.pipeline.protocol.overrides import MODES
from triode.pipeline.protocol.requests import GrantsAdd, KeptRight, UsageRow
from triode.pipeline.protocol.threads import ThreadSettings, TokenUsage, TurnError
from triode.pipeline.text import spelled_line, spelled_out
from triode.ui.text import one_line

SIGN_IN = "Continue with ChatGPT"  # OpenAI prescribes these words.
LOCAL_SERVERS = {"ollama": "Ollama", "lmstudio": "LM Studio", "llamacpp": "llama-server"}
PASTE_ADDRESS = (
    "A browser on another machine ends on a page that does not load. "
    "Paste that page's address here."
)
_VERBS = {
    "spawnAgent": "Start",
    "followupTask": "Follow up",
    "sendMessage": "Write to",
    "interruptAgent": "Stop",
    "listAgents": "List",
    "wait": "Wait for",
}


def agent_action(call: CollabAgentToolCall) -> tuple[str, str]:
    """Describes a call about sub-agents as a verb and its object."""
    unnamed = "a sub-agent" if call.prompt else "agents"
    whom = agent_name(call.agent_path) if call.agent_path else unnamed
    return _VERBS.get(call.tool, call.tool), f"{whom}: {call.prompt}" if call.prompt else whom


def command_setting(cwd: str, shell: str | None, usual_cwd: str) -> str:
    """Where a command runs and what runs it, as far as these are not the usual ones."""
    folder = f"in {cwd.removeprefix(f'{usual_cwd}/')}" if cwd != usual_cwd else ""
    return spelled_line(", ".join(filter(None, [folder, shell and f"run by {shell}"])))


def command_parts(command: CommandExecution, usual_cwd: str) -> tuple[str, str]:
    """A label for whatever is not a plain command, and the script or the typed input."""
    if command.is_check:
        return "[check]", spelled_out(command.script).strip("\n")
    who = command.agent_path and f"sub-agent {spelled_line(agent_name(command.agent_path))}"
    if command.source != "unifiedExecInteraction":
        setting = command_setting(command.cwd, command.shell, usual_cwd)
        label = ", ".join(filter(None, [who, setting]))
        return label and f"[{label}]", spelled_out(command.script).strip("\n")
    # Older transcripts do not have the input.
    action = {None: "wait for or input to", "": "wait for"}.get(command.stdin, "input to")
    job = " ".join(filter(None, ["job", command.process_id]))
    doing = f"{action} {job}: {one_line(spelled_line(command.script), 60)}"
    return f"[{', '.join(filter(None, [who, doing]))}]", typed_text(command.stdin or "")


def grant_scope(kept: KeptRight) -> str:
    scope = "for this session" if kept.scope == "session" else "always in this project"
    return scope if kept.in_force else f"{scope}; not in force now"


def paths_to_add(thread_id: str, argument: str) -> GrantsAdd:
    """The request for `/add-dir`. The folder's name may have spaces, with or without quotes."""
    name, saves = re.subn(r"^--save\b|\s--save$", "", argument.strip())
    if not (name := re.sub(r"""^(['"])(.*)\1$""", r"\2", name.strip())):
        raise TriodeError("Write it as /add-dir FOLDER. Add --save to keep it for this project.")
    return GrantsAdd(thread_id, (name,), "project" if saves else "session")


def typed_text(stdin: str) -> str:
    """Shows each press of Enter, since a line that lacks one has not run yet."""
    return spelled_out(stdin).replace("\n", "↵\n").removesuffix("\n")


def command_text(command: CommandExecution, usual_cwd: str) -> str:
    """Later lines get a shell's second prompt, so that they are not taken for output."""
    label, text = command_parts(command, usual_cwd)
    prompt = "$" * (command.source != "unifiedExecInteraction")
    return " ".join(filter(None, [label, prompt, text.replace("\n", "\n> ")]))


def diff_lines(change: Change) -> list[str]:
    """The lines of the change as a diff has them, each with its sign."""
    if change.kind.type == "update":
        return hunk_lines(change.diff)
    sign = "+" if change.kind.type == "add" else "-"
    *ended, last = change.diff.split("\n")
    unended = [sign + last, "\\ No newline at end of file"] if last else []
    return _without_crlf([sign + line for line in ended] + unended)


def hunk_lines(diff: str) -> list[str]:
    """The lines of one file's diff, from its first hunk on."""
    start = re.search(r"^@@ ", diff, re.MULTILINE)
    return _without_crlf(diff[start.start() :].removesuffix("\n").split("\n")) if start else []


def _without_crlf(lines: list[str]) -> list[str]:
    """A diff with CRLF throughout is shown without it. A mix of line ends stays visible."""
    ended = [
        line.startswith(("+", "-", " ")) and not following.startswith("\\")
        for line, following in zip(lines, [*lines[1:], ""], strict=False)
    ]
    if not all(line.endswith("\r") for line in compress(lines, ended)):
        return lines
    return [line[:-1] if has_end else line for line, has_end in zip(lines, ended, strict=True)]


def call_line(call: McpToolCall) -> str:
    try:
        arguments = json.dumps(call.arguments, ensure_ascii=False)
    except RecursionError:
        arguments = "(arguments nested too deeply to show)"
    return spelled_line(f"{call.server}.{call.tool} {arguments}")


def outcome_text(call: McpToolCall) -> str:
    if result := call.result:
        from triode.pipeline.mcp import blocks_of, text_in

        given = {"content": result.content, "structuredContent": result.structured_content}
        return text_in(blocks_of(given))
    return call.error.message if call.error else ""


def model_name(settings: ThreadSettings) -> str:
    return f"{settings.model} {settings.reasoning_effort or ''}".strip()


def permissions(settings: ThreadSettings) -> str:
    sandbox = settings.sandbox
    if sandbox.type == "dangerFullAccess":
        return "full access"
    return MODES[sandbox.type] + (" + network" if sandbox.network_access else "")


def retry_cause(error: TurnError) -> str:
    match error.codex_error_info:
        case {"responseStreamDisconnected": {"httpStatusCode": int(status)}}:
            return f"HTTP {status}: {error.message[:500]}"
    return error.message[:500]


def totals(usage: TokenUsage) -> str:
    total = usage.total
    if not total.total_tokens:
        return "not reported by the provider"
    cached = total.cached_input_tokens / max(total.input_tokens, 1)
    cost = "" if usage.cost is None else f" · ${usage.cost:,.4f}"
    return f"{total.input_tokens:,} in ({cached:.0%} cached) · {total.output_tokens:,} out{cost}"


class UsageSum:
    """Sums of tokens and cost, for `triode usage` and /usage."""

    def __init__(self, rows: Sequence[UsageRow]) -> None:
        self.requests = sum(row.requests for row in rows)
        self.input = sum(row.tokens.input_tokens for row in rows)
        self.cached = sum(row.tokens.cached_input_tokens for row in rows)
        self.output = sum(row.tokens.output_tokens for row in rows)
        costs = [row.cost for row in rows if row.cost is not None]
        self.cost = sum(costs) if costs else None
        self._unreported = sum(row.unreported for row in rows)

    def qualified(self, figure: str) -> str:
        """Marks the figure as a lower bound, or as unknown, if some requests had no counts."""
        if not self._unreported:
            return figure
        return "?" if self._unreported == self.requests else f"≥{figure}"

    @property
    def caveat(self) -> str | None:
        if not self._unreported:
            return None
        return f"The provider gave no counts for {self._unreported:,} of these requests."


def signed_in_as(email: str | None) -> str:
    who = f" as {spelled_line(email)}" if email else ""
    return (
        f"Signed in{who}. Requests to ChatGPT's models now use your ChatGPT plan. "
        "Manage usage at https://chatgpt.com/settings/usage."
    )


def table_lines(
    header: Sequence[str], rows: Sequence[Sequence[str]], numeric: range = range(0)
) -> Iterator[str]:
    """The last column is free text, and is not padded."""
    rows = [[spelled_line(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    for row in (header, *rows):
        cells = (
            cell.rjust(width) if position in numeric else cell.ljust(width)
            for position, (cell, width) in enumerate(zip(row, widths, strict=True))
        )
        yield "  ".join(cells).rstrip()


def meaning_of_trust(remote: str | None) -> str:
    text = "triode may then edit its files without asking, and follows its settings."
    if remote:
        text += f" It may also edit {spelled_line(remote)}, and any other project that you open"
        text += " over ssh from this folder."
    return text


def workplace(settings: ThreadSettings | None, local_folder: str) -> str:
    """Where a thread's commands run. `local_folder` is its `cwd` as it is to be shown."""
    if settings is None or (environment := settings.environment) is None:
        return local_folder
    if environment.host:
        return spelled_line(f"{environment.host.removeprefix('ssh://')}:{environment.cwd}")
    return f"{local_folder} in {spelled_line(environment.environment_id)}"


SERVER_STATES = {
    "connected": "connected",
    "starting": "starting",
    "disabled": "disabled",
    "failed": "failed",
    "authenticationRequired": "not signed in",
}
