"""What a hook's exit status and output ask for, in Codex's and Claude Code's JSON."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, Literal, get_args

import msgspec
from msgspec import Struct

from triode.pipeline.hooks.hook import Hook
from triode.pipeline.output import clip
from triode.pipeline.protocol.base import WireStruct
from triode.pipeline.protocol.extensions import HookEntry, RunStatus

MAX_TEXT_BYTES = 10_000
_BLOCKING_STATUS = 2
_PLAIN_TEXT_IS_CONTEXT = ("SessionStart", "SubagentStart", "UserPromptSubmit")
# Strictest first.
Decision = Literal["deny", "ask", "allow"]


class HookVerdict(Struct, frozen=True, kw_only=True):
    """What one hook, or several combined, ask triode to do."""

    decision: Decision | None = None
    reason: str = ""
    updated_input: dict[str, Any] | None = None
    updated_output: str | None = None
    context: str = ""  # For the model.
    message: str = ""  # For the user.
    stop: str | None = None  # Why the turn must end.
    failure: str | None = None

    @property
    def status(self) -> RunStatus:
        if self.failure or self.stop:
            return "failed" if self.failure else "stopped"
        return "blocked" if self.decision == "deny" else "completed"

    def entries(self) -> tuple[HookEntry, ...]:
        texts: dict[Any, str | None] = {
            "warning": self.message,
            "context": self.context,
            "feedback": None if self.failure else self.reason,
            "stop": self.stop,
            "error": self.failure,
        }
        return tuple(HookEntry(kind, text) for kind, text in texts.items() if text)


class _Permission(WireStruct):
    behavior: Literal["allow", "deny"]
    message: str | None = None


class _Specific(WireStruct):
    additional_context: str | None = None
    permission_decision: Decision | None = None
    permission_decision_reason: str | None = None
    updated_input: dict[str, Any] | None = None
    updated_tool_output: Any = None
    updated_mcp_tool_output: Any = msgspec.field(default=None, name="updatedMCPToolOutput")
    decision: _Permission | None = None


class _Answer(WireStruct):
    should_continue: bool = msgspec.field(default=True, name="continue")
    stop_reason: str | None = None
    system_message: str | None = None
    decision: Literal["block", "deny", "approve", "allow"] | None = None
    reason: str | None = None
    hook_specific_output: _Specific | None = None


def verdict_of(
    hook: Hook, status: int, stdout: str, stderr: str, redact: Callable[[str], str] = str
) -> HookVerdict:
    """What a hook asks for by its exit status and its output."""

    def short(text: str | None) -> str:
        return clip(redact((text or "").strip()), MAX_TEXT_BYTES)

    if status == _BLOCKING_STATUS:
        return HookVerdict(decision="deny", reason=short(stderr) or f"The {hook} said no.")
    if status:
        return failed(hook, f"exit code {status}. {short(stderr)}".strip())
    text = stdout.removeprefix("\ufeff").strip()
    if not text.startswith("{"):
        # A guard may log before it answers. Such text may be anyone's, so it can only restrict.
        with suppress(msgspec.DecodeError, RecursionError):
            answer = msgspec.json.decode("{" + text.rpartition("\n{")[2], type=_Answer)
            if (last := _from_answer(hook, answer, short)).decision in ("deny", "ask"):
                return HookVerdict(decision=last.decision, reason=last.reason)
        return HookVerdict(context=short(text) if hook.event in _PLAIN_TEXT_IS_CONTEXT else "")
    try:
        return _from_answer(hook, msgspec.json.decode(text, type=_Answer), short)
    except (msgspec.DecodeError, RecursionError) as error:
        return failed(hook, f"its output is not understood: {error}")


def failed(hook: Hook, why: str) -> HookVerdict:
    """The verdict of a hook that did not work. If it is a guard, that denies the action."""
    failure = f"The {hook} failed: {why}"
    if hook.blocks_on_failure:
        return HookVerdict(failure=failure, decision="deny", reason=failure)
    return HookVerdict(failure=failure)


def combined(verdicts: Sequence[HookVerdict]) -> HookVerdict:
    """The strictest decision wins. Of several rewrites, the last in file order wins."""
    made = [verdict.decision for verdict in verdicts if verdict.decision]
    decision = min(made, key=get_args(Decision).index) if made else None
    reasons = [v.reason for v in verdicts if v.reason and v.decision == decision]
    inputs = [v.updated_input for v in verdicts if v.updated_input is not None]
    outputs = [v.updated_output for v in verdicts if v.updated_output is not None]
    return HookVerdict(
        decision=decision,
        reason="\n".join(dict.fromkeys(reasons)),
        updated_input=inputs[-1] if inputs else None,
        updated_output=outputs[-1] if outputs else None,
        stop=next((verdict.stop for verdict in verdicts if verdict.stop), None),
    )


def _from_answer(hook: Hook, answer: _Answer, short: Callable[[str | None], str]) -> HookVerdict:
    specific = answer.hook_specific_output or _Specific()
    decision, reason = _decision(answer, specific)
    output = specific.updated_tool_output
    output = specific.updated_mcp_tool_output if output is None else output
    stop = f"The {hook} stopped the turn. {short(answer.stop_reason)}".strip()
    return HookVerdict(
        decision=decision,
        reason=short(reason) or (f"The {hook} said no." if decision == "deny" else ""),
        updated_input=specific.updated_input,
        updated_output=output if isinstance(output, str | None) else _json(output),
        context=short(specific.additional_context),
        message=short(answer.system_message),
        stop=None if answer.should_continue else stop,
    )


def _decision(answer: _Answer, specific: _Specific) -> tuple[Decision | None, str | None]:
    if answer.decision in ("block", "deny"):
        return "deny", answer.reason
    if specific.decision:
        return specific.decision.behavior, specific.decision.message
    return specific.permission_decision, specific.permission_decision_reason


def _json(value: object) -> str:
    return msgspec.json.encode(value).decode()
