"""What is said of each item that is not a message, in HTML and in the Markdown export."""

import json
from contextlib import suppress
from typing import Any, Literal, NamedTuple

from triode.pipeline.protocol import items
from triode.pipeline.protocol.items import agent_name
from triode.pipeline.protocol.threads import PlanStep
from triode.ui import humanize
from triode.ui.wording import agent_action, command_parts, outcome_text

_LONGEST_INLINE_ARGUMENTS = 100
_STEP_STATUSES: dict[str, Any] = {
    "pending": "pending",
    "in_progress": "inProgress",
    "completed": "completed",
}
_ENDINGS = {"failed": "failed", "declined": "refused, not run"}


class CallView(NamedTuple):
    """Its texts are as they were given, so they must be made printable."""

    verb: str
    subject: str = ""
    status: items.Status | Literal["stopped"] = "completed"
    facts: str = ""
    language: str = ""  # Set if the subject is code.
    arguments: str = ""  # As indented JSON, if they are too long for the subject.
    prose: str = ""  # Markdown, such as the task of a sub-agent.
    output: str = ""
    images: tuple[str, ...] = ()  # Paths and addresses.


def call_view(item: items.ThreadItem, cwd: str) -> CallView:
    match item:
        case items.CommandExecution():
            return _command(item, cwd)
        case items.FileChange():
            paths = (humanize.short_path(change.final_path, cwd) for change in item.changes)
            ending = {"failed": "failed, not applied", "declined": "refused, not applied"}
            facts = ending.get(item.status, "")
            return CallView("Patch", ", ".join(paths), item.status, facts, output=item.error or "")
        case items.McpToolCall():
            view = _tool(f"{item.server}.{item.tool}", item.arguments, item.status)
            return view._replace(output=outcome_text(item), images=_mcp_images(item))
        case items.DynamicToolCall():
            return _dynamic(item, cwd)
        case items.CollabAgentToolCall():
            whom = agent_name(item.agent_path or "") or ("a sub-agent" if item.prompt else "agents")
            said = "\n".join(filter(None, (state.message for state in item.agents_states.values())))
            verb = "Result of" if item.tool == "result" else agent_action(item)[0]
            facts = _ENDINGS.get(item.status, "")
            return CallView(verb, whom, item.status, facts, prose=item.prompt or "", output=said)
        case items.ImageView():
            return CallView("View", humanize.short_path(item.path, cwd), images=(item.path,))
        case items.ImageGeneration(saved_path=path):
            name, images = humanize.short_path(path or "", cwd), (path,) if path else ()
            return CallView("Draw", name, item.status, prose=item.revised_prompt, images=images)
        case items.WebSearch():
            return CallView("Search", item.query)
        case items.EnteredReviewMode():
            return CallView("Review", item.review)
        case items.ExitedReviewMode(findings=None):
            return CallView("Review", "did not finish", "failed")
        case items.ExitedReviewMode(findings=tuple(findings)):
            return CallView("Review", f"ended with {humanize.count(len(findings), 'finding')}")
        case items.ContextCompaction(tokens_before=int(before), tokens_after=int(after)):
            change = f"{humanize.tokens(before)} → {humanize.tokens(after)} tokens"
            return CallView("Summarise", "older history", facts=change)
        case items.ContextCompaction():
            return CallView("Summarise", "older history")
    raise TypeError(f"{type(item).__name__} is a message")


def plan_in(item: items.ThreadItem) -> tuple[list[PlanStep], str | None] | None:
    """The steps and the explanation, if the item is a call that set the plan."""
    match item:
        case items.DynamicToolCall(tool="update_plan", success=True, arguments=given):
            # The tool takes some other spellings, and such a call is shown like any other.
            with suppress(LookupError, TypeError):
                steps = [
                    PlanStep(str(s["step"]), _STEP_STATUSES[s["status"]]) for s in given["plan"]
                ]
                return steps, given.get("explanation")
    return None


def _command(command: items.CommandExecution, cwd: str) -> CallView:
    label, text = command_parts(command, cwd or command.cwd)
    status, ending = command.status, ""
    if status == "declined":
        ending = _ENDINGS[status]
    elif command.stopped:
        ending = "stopped"
    elif command.exit_code:
        status, ending = "failed", f"exit code {command.exit_code}"
    elif command.exit_code is None and status != "inProgress":
        is_job = command.process_id and status == "completed"
        ending = f"goes on as job {command.process_id}" if is_job else "stopped"
    took = humanize.took(ms) if (ms := command.duration_ms or 0) >= 100 else ""
    verb = "You ran" if command.source == "userShell" else "Run"
    if command.is_check:
        verb, label = "Check", ""
    elif command.source == "unifiedExecInteraction":
        verb = "Type" if command.stdin else "Wait"
    facts = " · ".join(filter(None, [label[1:-1], ending, took]))
    view = CallView(verb, text, status, facts, "bash", output=command.aggregated_output or "")
    return view._replace(status="stopped") if ending == "stopped" else view


def _dynamic(call: items.DynamicToolCall, cwd: str) -> CallView:
    view = _tool(".".join(filter(None, [call.namespace, call.tool])), call.arguments, call.status)
    match call:
        case items.DynamicToolCall(tool="read_file", arguments={"file_path": str(path)}):
            view = CallView("Read", humanize.short_path(path, cwd), call.status, view.facts)
        case items.DynamicToolCall(tool="view_image", arguments={"path": str(path)}):
            view = CallView("View", humanize.short_path(path, cwd), call.status, view.facts)
    parts = call.content_items or ()
    return view._replace(
        output="\n".join(str(part["text"]) for part in parts if "text" in part),
        images=tuple(str(part["imageUrl"]) for part in parts if "imageUrl" in part),
    )


def _tool(name: str, arguments: Any, status: items.Status) -> CallView:
    """Arguments that are a string are the text of a freeform call, or were not valid JSON."""
    view = CallView(name, "", status, _ENDINGS.get(status, ""), "text")
    if isinstance(arguments, str) or arguments in (None, {}):
        return view._replace(subject=arguments or "")
    try:
        line = json.dumps(arguments, ensure_ascii=False)
        is_long = len(line) > _LONGEST_INLINE_ARGUMENTS
        whole = json.dumps(arguments, ensure_ascii=False, indent=2) if is_long else ""
    except RecursionError:
        line, whole = "(arguments nested too deeply to show)", ""
    return view._replace(subject=line, arguments=whole)


def _mcp_images(call: items.McpToolCall) -> tuple[str, ...]:
    blocks = (
        (block for block in call.result.content if isinstance(block, dict)) if call.result else ()
    )
    return tuple(
        f"data:{block.get('mimeType')};base64,{block['data']}"
        for block in blocks
        if block.get("type") == "image" and block.get("data")
    )
