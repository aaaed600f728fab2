"""When each event happens, and what its verdict does."""

from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, Literal

import msgspec
import trio
from msgspec.structs import replace

from triode.actors.config.unsandboxed import notify_hook
from triode.actors.extensions.base import Extension, PromptContribution
from triode.actors.extensions.hooks.dispatch import Firing
from triode.actors.extensions.hooks.launch import Launcher, SandboxedLauncher
from triode.actors.extensions.hooks.roster import HookRoster
from triode.actors.extensions.hooks.runner import HookCall, Runner
from triode.actors.tools.tool import Call, Declined, Tool, ToolOutput
from triode.actors.turn.inbox import PendingInput
from triode.pipeline.config.settings import Settings
from triode.pipeline.errors import TriodeError
from triode.pipeline.history import Message
from triode.pipeline.hooks.hook import Event, SeenCall, as_seen, rewritten
from triode.pipeline.hooks.verdict import HookVerdict
from triode.pipeline.json_text import valid_unicode
from triode.pipeline.output import clip
from triode.pipeline.policy.permissions import Permissions
from triode.pipeline.prompt.notes import note
from triode.pipeline.protocol.items import UserMessage
from triode.pipeline.protocol.questions import Approval, ServerRequest
from triode.pipeline.protocol.threads import TurnStatus

if TYPE_CHECKING:
    from triode.actors.turn.resources import SessionResources
    from triode.actors.turn.turn import Turn


# MERGED actors/extensions/hooks/notify: `notify`: a program that is told of each finished turn, in its last argument.
# An argument may hold 128 KB, and JSON spells some characters with six bytes.
_ANSWER_BYTES, _INPUT_BYTES = 12_000, 6_000


async def notify(runner: Runner, turn: "Turn", typed: list[str]) -> None:
    if not (hook := notify_hook(turn.setup.settings)):
        return
    try:
        if (ended := await runner.run(HookCall(turn, hook, None, (_news(turn, typed),)))).status:
            raise TriodeError(f"exit code {ended.status}. {clip(ended.stderr, 500)}".strip())
    except TriodeError as error:
        await turn.around.warn_once(f"notify failed: {error}")


def _news(turn: "Turn", typed: list[str]) -> str:
    latest = typed[-20:]
    news = {
        "type": "agent-turn-complete",
        "thread-id": turn.journal.thread_id,
        "turn-id": turn.id,
        "cwd": str(turn.setup.settings.caller.cwd),
        "input-messages": [clip(text, _INPUT_BYTES // len(latest)) for text in latest],
        "last-assistant-message": turn.answer and clip(turn.answer.text, _ANSWER_BYTES),
    }
    return msgspec.json.encode(news).decode()


# MERGED actors/extensions/hooks/events: When each event happens, and what its verdict does.
_UNCHECKED = "Interrupted after the call had run, before a hook had checked its result."
# A broken Stop hook would otherwise spend requests until the turn's limit.
_MOST_IDLE_ROUNDS = 3


class Hooks(Extension):
    def __init__(self, around: "SessionResources", nursery: trio.Nursery) -> None:
        self._parent = around.parent
        above = around.parent.root.around.extensions if around.parent else ()
        # A sub-agent is held to the same hooks and scripts as the thread that it works for.
        self.roster: HookRoster = next(
            (e.roster for e in above if isinstance(e, Hooks)), HookRoster()
        )
        self._launcher = Launcher(around, nursery)
        sandbox = around.parent.root.around.sandbox if around.parent else around.sandbox
        self._sandboxed = SandboxedLauncher(sandbox, self._launcher, nursery)
        self._runner = Runner(self.roster, self._launcher, self._sandboxed)
        self._firing = Firing(self.roster, self._launcher, self._runner)
        self._start: str | None = "resume" if around.journal.state.history else "startup"
        self._last_turn: Turn | None = None
        # Of the running turn.
        self._calls: dict[str, SeenCall] = {}
        self._typed: list[str] = []
        self._continued = False
        self._idle_rounds = 0  # Times that it was continued since the last call of a tool.

    async def offer(self, settings: Settings, permissions: Permissions) -> PromptContribution:
        if self._parent:
            return PromptContribution()
        warnings = self.roster.update(settings)
        return PromptContribution(
            warnings=(*warnings, *(self._runner.warnings() if permissions.confined else ()))
        )

    async def before_step(self, turn: "Turn") -> Sequence[Message]:
        self._last_turn = turn
        self._sandboxed.prepare()
        if self._start and not self._parent:
            await self._fire(turn, "SessionStart", [self._start], source=self._start)
        elif self._start and self._parent:
            await self._fire(turn, "SubagentStart", [self._parent.role])
        self._start = None
        return self._context()

    async def on_input(self, turn: "Turn", typed: UserMessage) -> Sequence[Message]:
        verdict = await self._firing.fire(turn, "UserPromptSubmit", prompt=typed.text)
        context = self._context()
        if verdict.stop or verdict.decision == "deny":
            raise Declined(verdict.stop or f"A hook blocked the prompt: {verdict.reason}")
        self._typed.append(typed.text)
        return context

    async def before_call(self, call: Call, tool: Tool, arguments: object) -> object:
        seen, self._idle_rounds = as_seen(tool.name, arguments), 0
        verdict = await self._about_call(call.turn, "PreToolUse", seen, tool_use_id=call.id)
        if verdict.decision == "deny":
            await call.turn.root.journal.warn(f"A hook blocked {seen.names[0]}: {verdict.reason}")
            raise Declined(f"Blocked by a hook: {verdict.reason}")
        if verdict.updated_input is not None:
            arguments = rewritten(tool.name, arguments, verdict.updated_input)
            seen = as_seen(tool.name, arguments)
        if verdict.decision == "ask":
            action = _described(seen)
            reason = f"A hook asks you to confirm this. {verdict.reason}".strip()
            await call.turn.approvals.require_other(call.id, action, reason, ("hook", action))
        self._calls[call.id] = seen  # Only now, so that no hook answers what a hook asks.
        return arguments

    async def on_approval(self, turn: "Turn", request: ServerRequest[Approval]) -> Approval | None:
        if (seen := self._calls.get(getattr(request, "item_id", ""))) is None:
            return None
        seen = replace(seen, input={"description": getattr(request, "reason", "")} | seen.input)
        verdict = await self._about_call(turn, "PermissionRequest", seen)
        if verdict.decision == "deny":
            return Approval("decline", f"A hook refused it: {verdict.reason}")
        return Approval("accept") if verdict.decision == "allow" else None

    async def after_call(
        self, call: Call, tool: Tool, arguments: object, output: ToolOutput
    ) -> ToolOutput:
        seen = as_seen(tool.name, arguments)
        if not self.roster.matching("PostToolUse", seen.names):
            return output
        # The hook may be there to keep something in the result from the model.
        call.so_far = lambda: ToolOutput(_UNCHECKED, failed=True, item=output.item)
        verdict = await self._about_call(
            call.turn,
            "PostToolUse",
            seen,
            tool_use_id=call.id,
            tool_response=valid_unicode(output.text),
        )
        if verdict.decision == "deny":
            return ToolOutput(verdict.reason, failed=True, item=output.item)
        if verdict.updated_output is not None:
            return ToolOutput(verdict.updated_output, output.failed, output.item)
        return output

    async def on_compaction(
        self, turn: "Turn", stage: Literal["before", "after"], trigger: Literal["manual", "auto"]
    ) -> None:
        event: Event = "PreCompact" if stage == "before" else "PostCompact"
        await self._fire(turn, event, [trigger], trigger=trigger)
        if stage == "after" and not self._parent:
            await self._fire(turn, "SessionStart", ["compact"], source="compact")
        if stage == "after":
            await turn.journal.add_history(*self._context())

    async def before_stop(self, turn: "Turn") -> None:
        verdict = await self._firing.fire(
            turn,
            "SubagentStop" if self._parent else "Stop",
            [self._parent.role] if self._parent else None,
            stop_hook_active=self._continued,
            last_assistant_message=turn.answer and turn.answer.text,
        )
        if verdict.stop:
            await turn.root.journal.warn(verdict.stop)
        elif verdict.decision == "deny" and self._idle_rounds == _MOST_IDLE_ROUNDS:
            await turn.root.journal.warn("A hook still objects, but the model does nothing more.")
        elif verdict.decision == "deny":
            self._continued, self._idle_rounds = True, self._idle_rounds + 1
            await turn.journal.warn(f"A hook continues the turn: {verdict.reason}")
            turn.inbox.put(PendingInput(note("hook", verdict.reason), wakes=True))

    async def turn_ended(self, turn: "Turn", status: TurnStatus) -> None:
        self._sandboxed.rest()
        typed = self._typed
        self._calls, self._typed, self._continued, self._idle_rounds = {}, [], False, 0
        if status == "interrupted" and not self._parent:
            self._launcher.in_background(partial(self._firing.fire, turn, "Interrupt"))
        elif status == "completed" and typed and not self._parent:
            self._launcher.in_background(partial(notify, self._runner, turn, typed))

    async def close(self) -> None:
        if self._last_turn and not self._parent:
            self._launcher.in_background(
                partial(self._firing.fire, self._last_turn, "SessionEnd", ["other"], reason="other")
            )
        await self._launcher.finish()
        self._sandboxed.rest()

    async def _fire(
        self, turn: "Turn", event: Event, names: Sequence[str], **facts: Any
    ) -> HookVerdict:
        verdict = await self._firing.fire(turn, event, names, **facts)
        if verdict.stop:
            await turn.root.journal.warn(verdict.stop)
            turn.interrupt()
            await trio.lowlevel.checkpoint()
        return verdict

    async def _about_call(
        self, turn: "Turn", event: Event, seen: SeenCall, **facts: Any
    ) -> HookVerdict:
        facts |= {"tool_name": seen.names[0], "tool_input": seen.input}
        return await self._fire(turn, event, seen.names, call=seen, **facts)

    def _context(self) -> list[Message]:
        return [
            replace(note("hook", text), role="developer") for text in self._firing.take_context()
        ]


def _described(seen: SeenCall) -> str:
    if len(seen.names) > 1:
        return str(seen.input["command"])
    return f"{seen.names[0]} {msgspec.json.encode(seen.input).decode()}"
