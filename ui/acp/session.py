"""One of the editor's sessions, which is a thread."""

import shlex
from collections.abc import Awaitable, Callable
from functools import partial

import trio

from triode.pipeline.errors import TriodeError
from triode.pipeline.protocol import items
from triode.pipeline.protocol.questions import AcceptAlways, CommandApproval, Decision
from triode.pipeline.protocol.threads import LIMIT_REACHED
from triode.pipeline.text import spelled_line, spelled_out
from triode.ui.acp import messages
from triode.ui.acp.editor import Editor
from triode.ui.acp.messages import Json
from triode.ui.acp.tool_calls import tool_call, verbatim
from triode.ui.acp.updates import Updates, remark
from triode.ui.api import Thread, TurnFailed
from triode.ui.api.events import ApprovalRequest, Event
from triode.ui.api.options import ThreadOptions

_OPTIONS: dict[Decision, tuple[str, str]] = {
    "accept": ("allow_once", "Allow"),
    "acceptForSession": ("allow_always", "Allow for this session"),
    "decline": ("reject_once", "Refuse"),
}


class Session:
    thread: Thread

    def __init__(self, editor: Editor) -> None:
        self._editor = editor
        self._updates = Updates()
        self._prompts: set[trio.CancelScope] = set()
        self._one_at_a_time = trio.StrictFIFOLock()

    def options(self, request: messages.NewSession) -> ThreadOptions:
        config = dict(server.setting() for server in request.mcp_servers)
        return ThreadOptions(
            cwd=request.cwd, config=config, on_event=self._show, approve=self._approve
        )

    async def replay(self) -> None:
        for turn in await self.thread.history():
            for item in turn.items:
                await self._send(*self._updates.whole(item))

    def accept(self, prompt: messages.Prompt) -> Callable[[], Awaitable[Json]]:
        """From here on `cancel` reaches it, even before it starts."""
        inputs = [messages.as_input(block) for block in prompt.prompt]
        self._prompts.add(scope := trio.CancelScope())
        return partial(self._run, inputs, scope)

    def cancel(self) -> None:
        for scope in self._prompts:
            scope.cancel()

    async def close(self) -> None:
        self.cancel()
        async with self._one_at_a_time:
            await self.thread.aclose()

    async def _run(self, inputs: list[items.Input], scope: trio.CancelScope) -> Json:
        try:
            with scope:
                async with self._one_at_a_time:
                    await self.thread.run(inputs)
        except TurnFailed as failed:
            if (error := failed.result.error) is None or scope.cancel_called:
                return {"stopReason": "cancelled"}
            if error.codex_error_info != LIMIT_REACHED:
                raise
            await self._send(remark(error.message))
            return {"stopReason": "max_turn_requests"}
        finally:
            self._prompts.remove(scope)
        return {"stopReason": "cancelled" if scope.cancel_called else "end_turn"}

    async def _show(self, event: Event) -> None:
        await self._send(*self._updates.of(event))

    async def _send(self, *updates: Json) -> None:
        for update in updates:
            await self._editor.notify(messages.SessionUpdate(self.thread.id, update))

    async def _approve(self, request: ApprovalRequest) -> Decision:
        offered = request.available_decisions if isinstance(request, CommandApproval) else _OPTIONS
        choices = {option["optionId"]: (d, option) for d in offered if (option := _option(d))}
        options = tuple(option for _, option in choices.values())
        question = messages.RequestPermission(self.thread.id, self._subject(request), options)
        try:
            outcome = (await self._editor.ask(question)).outcome
        except TriodeError:
            return "decline"
        if outcome.outcome == "cancelled":
            return "cancel"
        return choices[outcome.option_id][0] if outcome.option_id in choices else "decline"

    def _subject(self, request: ApprovalRequest) -> Json:
        """The call with all that a yes allows, of which a title shows only the start."""
        item = self._updates.running.get(request.item_id)
        call = (item and tool_call(item, ended=False)) or {"toolCallId": request.item_id}
        if isinstance(request, CommandApproval):
            shown = [
                verbatim(spelled_out(f"{request.command}\n\nIn {request.cwd}\n{request.reason}"))
            ]
        else:
            shown = [verbatim(spelled_out(f"{request.reason} Approving lets it {request.grant}."))]
            shown += call.get("content", ())
        return call | {"content": shown}


def _option(decision: Decision) -> Json | None:
    if isinstance(decision, AcceptAlways):
        prefix = spelled_line(shlex.join(decision.prefix.words))
        name = f"Always allow, outside the sandbox: {prefix}"
        return {"optionId": "acceptAlways", "kind": "allow_always", "name": name}
    if decision not in _OPTIONS:
        return None
    kind, name = _OPTIONS[decision]
    return {"optionId": decision, "kind": kind, "name": name}
