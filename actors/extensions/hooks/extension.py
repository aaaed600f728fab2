"""When each event happens, and what its verdict does."""

from collections.abc import Sequence
from functools import partial
from typing import Any, Literal

import msgspec
import trio
from msgspec.structs import replace

from triode.actors.config.secrets import Secrets
from triode.actors.config.unsandboxed import notify_hook
from triode.actors.extensions.base import ActiveTurn, Extension, PromptContribution
from triode.actors.extensions.hooks.dispatch import Dispatcher
from triode.actors.extensions.hooks.launch import Launcher, SandboxedLauncher
from triode.actors.extensions.hooks.loaded import LoadedHooks
from triode.actors.extensions.hooks.runner import HookCall, Runner
from triode.actors.sandbox import Sandbox
from triode.actors.sandbox.supervisor import SupervisorHost
from triode.actors.tools.approvals import Declined
from triode.actors.tools.tool import Call, Tool, ToolOutput
from triode.actors.transcript_writer import Journal
from triode.pipeline.errors import TriodeError
from triode.pipeline.history import Message
from triode.pipeline.hooks.hook import Event, HookToolCall, hook_tool_call, rewritten
from triode.pipeline.hooks.verdict import HookVerdict
from triode.pipeline.json_text import valid_unicode
from triode.pipeline.output import clip
from triode.pipeline.prompt.notes import note
from triode.pipeline.protocol.items import CommandExecution, UserMessage
from triode.pipeline.protocol.questions import Approval, ApprovalRequest
from triode.pipeline.protocol.threads import TurnStatus
from triode.pipeline.turn_config import TurnConfig

# For `notify`. An argument may hold 128 KB, and JSON spells some characters in six bytes.
_ANSWER_BYTES, _INPUT_BYTES = 12_000, 6_000
_UNCHECKED = "Interrupted after the call had run, before a hook had checked its result."
# A broken Stop hook would otherwise spend requests until the turn's limit.
_MAX_IDLE_ROUNDS = 3


class Hooks(Extension):
    """Fires each hook event at its point in the session, and acts on the verdict."""

    _turn: ActiveTurn  # The running turn, or else the last one.

    def __init__(
        self,
        journal: Journal,
        sandbox: Sandbox,
        secrets: Secrets,
        supervisor_host: SupervisorHost,
        nursery: trio.Nursery,
        root: "Hooks | None",
    ) -> None:
        """A sub-agent gets the hooks of the user's own session, `root`, and runs them there."""
        self._journal = journal
        self._loaded: LoadedHooks = root._loaded if root else LoadedHooks()
        self._sandbox: Sandbox = root._sandbox if root else sandbox
        self._launcher = Launcher(supervisor_host, lambda: sandbox.output_dir, nursery)
        sandboxed = SandboxedLauncher(self._sandbox, self._launcher)
        self._runner = Runner(journal, self._loaded, self._launcher, sandboxed)
        self._new_dispatcher = partial(
            Dispatcher, journal, secrets, self._loaded, self._launcher, self._runner
        )
        self._dispatcher = self._new_dispatcher()
        self._role: str | None = None  # Set in a sub-agent.
        fresh = "clear" if journal.state.header.follows_clear else "startup"
        # Why the session began, until its first step has fired SessionStart.
        self._start: str | None = "resume" if journal.state.history else fresh
        self._took_step = False
        # The rest is about the running turn.
        self._calls: dict[str, HookToolCall] = {}
        self._typed: list[str] = []
        self._continued = False
        self._idle_rounds = 0  # How often a Stop hook has continued it since the last tool call.

    async def configure(self, config: TurnConfig) -> PromptContribution:
        self._role = config.role
        warnings: list[str] = []
        if not self._role:
            warnings += self._loaded.update(config.settings)
            warnings += self._runner.warnings() if config.permissions.confined else ()
        if config.remote and self._loaded.hooks:
            warnings.append(f"Hooks run on this machine, and see no file on {config.remote.host}.")
        may_approve = bool(self._loaded.matching("PermissionRequest", None))
        after_commands = self._loaded.matching("PostToolUse", ("Bash", "exec_command"))
        checks_output = any(not hook.handler.in_background for hook in after_commands)
        return PromptContribution({}, tuple(warnings), may_approve, checks_output)

    def begin_turn(self, turn: ActiveTurn) -> None:
        self._turn = turn

    async def before_step(self) -> Sequence[Message]:
        self._took_step = True
        if self._start and not self._role:
            await self._fire("SessionStart", [self._start], source=self._start)
        elif self._start and self._role:
            await self._fire("SubagentStart", [self._role])
        self._start = None
        return self._context()

    async def on_input(self, typed: UserMessage) -> Sequence[Message]:
        verdict = await self._dispatcher.fire(self._turn, "UserPromptSubmit", prompt=typed.text)
        context = self._context()
        _refuse_if_blocked(verdict)
        self._typed.append(typed.text)
        return context

    async def screen(self, turn: ActiveTurn, prompt: str) -> None:
        """A dispatcher of its own keeps the hooks' context out of the thread."""
        verdict = await self._new_dispatcher().fire(turn, "UserPromptSubmit", prompt=prompt)
        _refuse_if_blocked(verdict)

    async def before_call(self, call: Call, tool: Tool, arguments: object) -> object:
        hook_call, self._idle_rounds = hook_tool_call(tool.name, arguments), 0
        verdict = await self._fire_for_call("PreToolUse", hook_call, tool_use_id=call.id)
        if verdict.decision == "deny":
            await self._journal.root.warn(f"A hook blocked {hook_call.names[0]}: {verdict.reason}")
            raise Declined(f"Blocked by a hook: {verdict.reason}")
        if verdict.updated_input is not None:
            arguments = rewritten(tool.name, arguments, verdict.updated_input)
            hook_call = hook_tool_call(tool.name, arguments)
        if verdict.decision == "ask":
            action = _described(hook_call)
            reason = f"A hook asks you to confirm this. {verdict.reason}".strip()
            await call.approvals.require_other(
                call.id, action, reason, f"{action}, which a hook asks about"
            )
        # It is recorded only now, so that no PermissionRequest hook answers the question above.
        self._calls[call.id] = hook_call
        return arguments

    async def on_approval(self, request: ApprovalRequest) -> Approval | None:
        if (hook_call := self._calls.get(request.item_id)) is None:
            return None
        hook_call = replace(hook_call, input={"description": request.reason} | hook_call.input)
        verdict = await self._fire_for_call("PermissionRequest", hook_call)
        if verdict.decision == "deny":
            return Approval("decline", f"A hook refused it: {verdict.reason}")
        return Approval("accept") if verdict.decision == "allow" else None

    async def after_call(
        self, call: Call, tool: Tool, arguments: object, output: ToolOutput
    ) -> ToolOutput:
        hook_call = hook_tool_call(tool.name, arguments)
        if hook_call.names == ("write_stdin",) and isinstance(output.item, CommandExecution):
            # It typed nothing, and gives more of the output of a command that became a job.
            names, command = ("Bash", tool.name, "exec_command"), {"command": output.item.script}
            hook_call = HookToolCall(names, command | hook_call.input)
        if not self._loaded.matching("PostToolUse", hook_call.names):
            return output
        # The hook may be there to keep something in the result from the model.
        call.if_interrupted = lambda: ToolOutput(_UNCHECKED, failed=True, item=output.item)
        verdict = await self._fire_for_call(
            "PostToolUse",
            hook_call,
            tool_use_id=call.id,
            tool_response=valid_unicode(output.text),
        )
        if verdict.decision == "deny":
            return ToolOutput(verdict.reason, failed=True, item=output.item)
        if verdict.updated_output is not None:
            return ToolOutput(verdict.updated_output, output.failed, output.item)
        return output

    async def on_compaction(
        self, stage: Literal["before", "after"], trigger: Literal["manual", "auto"]
    ) -> None:
        event: Event = "PreCompact" if stage == "before" else "PostCompact"
        await self._fire(event, [trigger], trigger=trigger)
        if stage == "after" and not self._role:
            await self._fire("SessionStart", ["compact"], source="compact")
        if stage == "after":
            await self._journal.add_history(*self._context())

    async def before_stop(self, answer: str | None) -> Message | None:
        verdict = await self._dispatcher.fire(
            self._turn,
            "SubagentStop" if self._role else "Stop",
            [self._role] if self._role else None,
            stop_hook_active=self._continued,
            last_assistant_message=answer,
        )
        if verdict.stop:
            await self._journal.root.warn(verdict.stop)
        elif verdict.decision == "deny" and self._idle_rounds == _MAX_IDLE_ROUNDS:
            await self._journal.root.warn("A hook still objects, but the model does nothing more.")
        elif verdict.decision == "deny":
            self._continued, self._idle_rounds = True, self._idle_rounds + 1
            await self._journal.warn(f"A hook continues the turn: {verdict.reason}")
            return note("hook", verdict.reason)
        return None

    async def end_turn(self, status: TurnStatus, answer: str | None) -> None:
        typed = self._typed
        self._calls, self._typed, self._continued, self._idle_rounds = {}, [], False, 0
        if status == "interrupted" and not self._role:
            self._launcher.in_background(partial(self._dispatcher.fire, self._turn, "Interrupt"))
        elif status == "completed" and typed and not self._role:
            self._launcher.in_background(
                partial(_notify, self._runner, self._journal, self._turn, typed, answer)
            )

    async def close(self) -> None:
        if self._took_step and not self._role:
            self._launcher.in_background(
                partial(self._dispatcher.fire, self._turn, "SessionEnd", ["other"], reason="other")
            )
        await self._launcher.finish()

    async def _fire(self, event: Event, names: Sequence[str], **fields: Any) -> HookVerdict:
        verdict = await self._dispatcher.fire(self._turn, event, names, **fields)
        if verdict.stop:
            await self._journal.root.warn(verdict.stop)
            self._turn.interrupt()
            await trio.lowlevel.checkpoint()
        return verdict

    async def _fire_for_call(
        self, event: Event, hook_call: HookToolCall, **fields: Any
    ) -> HookVerdict:
        return await self._fire(event, hook_call.names, call=hook_call, **fields)

    def _context(self) -> list[Message]:
        return [
            replace(note("hook", text), role="developer")
            for text in self._dispatcher.take_context()
        ]


def _refuse_if_blocked(verdict: HookVerdict) -> None:
    if verdict.stop or verdict.decision == "deny":
        raise Declined(verdict.stop or f"A hook blocked the prompt: {verdict.reason}")


def _described(hook_call: HookToolCall) -> str:
    if len(hook_call.names) > 1:
        return str(hook_call.input["command"])
    return f"{hook_call.names[0]} {msgspec.json.encode(hook_call.input).decode()}"


async def _notify(
    runner: Runner, journal: Journal, turn: ActiveTurn, typed: list[str], answer: str | None
) -> None:
    """Runs the `notify` program, whose last argument describes the finished turn."""
    if not (hook := notify_hook(turn.config.settings)):
        return
    argument = _notify_argument(journal.thread_id, turn, typed, answer)
    try:
        result = await runner.run(HookCall(turn, hook, None, (argument,)))
        if result.status:
            raise TriodeError(f"exit code {result.status}. {clip(result.stderr, 500)}".strip())
    except TriodeError as error:
        await journal.warn_once(f"notify failed: {error}")


def _notify_argument(thread_id: str, turn: ActiveTurn, typed: list[str], answer: str | None) -> str:
    latest = typed[-20:]
    fields = {
        "type": "agent-turn-complete",
        "thread-id": thread_id,
        "turn-id": turn.id,
        "cwd": str(turn.config.cwd),
        "input-messages": [clip(text, _INPUT_BYTES // len(latest)) for text in latest],
        "last-assistant-message": answer and clip(answer, _ANSWER_BYTES),
    }
    return msgspec.json.encode(fields).decode()
