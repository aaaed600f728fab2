"""The methods that an editor may call, and the sessions that they open."""

import shlex
from collections.abc import Awaitable, Callable
from datetime import UTC, datetime
from functools import partial
from typing import Any

import trio

from triode.actors.server.client import Client
from triode.pipeline.config.settings import Caller
from triode.pipeline.errors import NotSignedIn, TriodeError
from triode.pipeline.protocol import items, requests, threads
from triode.pipeline.protocol.base import ProtocolError, Transport
from triode.pipeline.protocol.jsonrpc import typed
from triode.pipeline.protocol.overrides import MODES
from triode.pipeline.protocol.questions import (
    AcceptAlways,
    CommandApproval,
    Decision,
    decisions_for,
)
from triode.pipeline.protocol.threads import LIMIT_REACHED
from triode.pipeline.text import spelled_line, spelled_out
from triode.ui.acp import commands, messages
from triode.ui.acp.editor import Editor, WithFollowUp
from triode.ui.acp.messages import Json
from triode.ui.acp.options import ConfigOptions
from triode.ui.acp.updates import UpdateTranslator, listing, notice, tool_call, verbatim
from triode.ui.api import Thread, TurnFailed
from triode.ui.api.agent import Agent, open_agent_for
from triode.ui.api.events import ApprovalRequest, Event
from triode.ui.api.tools import ThreadOptions
from triode.version import __version__

_OPTIONS: dict[Decision, tuple[str, str]] = {
    "accept": ("allow_once", "Allow"),
    "acceptForSession": ("allow_always", "Allow for this session"),
    "acceptForProject": ("allow_always", "Always allow in this project"),
    "decline": ("reject_once", "Refuse"),
}
_NO_SUCH_METHOD, _NO_SUCH_SESSION = -32601, -32002
_PICKER_SECONDS = 1  # The longest that a session's opening waits for the lists of models.
_LOGIN = {
    "id": "login",
    "type": "terminal",
    "name": "Sign in",
    "description": "Choose a provider, and sign in or give its key.",
    "args": ["--login"],
}
_MODES = {
    "read-only": ("Read only", "Asks before it writes anything."),
    "workspace-write": ("Workspace", "Writes in the project, and asks before it goes further."),
    "danger-full-access": ("Full access", "Commands run without a sandbox."),
}


async def serve(caller: Caller, transport: Transport) -> None:
    """Serves one editor until it closes the connection."""
    editor = Editor(transport)
    async with open_agent_for(caller, "triode-acp") as agent:
        await editor.serve(Methods(agent, editor).handle)


class Session:
    """One of the editor's sessions, which is a thread. Its prompts run one at a time, in order."""

    thread: Thread
    config_options: ConfigOptions

    def __init__(self, editor: Editor) -> None:
        self._editor = editor
        self._updates = UpdateTranslator()
        self._prompts: set[trio.CancelScope] = set()
        self._one_at_a_time = trio.StrictFIFOLock()

    def options(self, request: messages.NewSession) -> ThreadOptions:
        return ThreadOptions(
            cwd=request.cwd, config=request.config(), on_event=self._show, approve=self._approve
        )

    async def attach(self, thread: Thread, client: Client) -> None:
        self.thread, self._client = thread, client
        self._updates.cwd = thread.settings.files_cwd
        self.config_options = ConfigOptions(client, thread)
        with trio.move_on_after(_PICKER_SECONDS):
            await self.config_options.load()

    async def send_choices(self) -> None:
        """Sends the commands, and then the models if a provider was too slow for the opening."""
        await self._send(commands.AVAILABLE)
        if not (pickers := self.config_options).is_loaded:
            await pickers.load()
            update = {"sessionUpdate": "config_option_update", "configOptions": pickers.as_json()}
            await self._send(update)

    async def replay(self) -> None:
        for turn in await self.thread.history():
            for item in turn.items:
                await self._send(*self._updates.for_completed(item))

    def accept(self, prompt: messages.Prompt) -> Callable[[], Awaitable[Json]]:
        """Registers a prompt, so that `cancel` reaches it even before it starts."""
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
                    if shown := await commands.run_command(self._client, self.thread.id, inputs):
                        await self._send(listing(shown))
                    else:
                        await self.thread.run(inputs)
        except TurnFailed as failed:
            if (error := failed.result.error) is None or scope.cancel_called:
                return {"stopReason": "cancelled"}
            if error.codex_error_info == "unauthorized":
                raise NotSignedIn(error.message) from None
            if error.codex_error_info != LIMIT_REACHED:
                raise
            await self._send(notice(error.message))
            return {"stopReason": "max_turn_requests"}
        finally:
            self._prompts.remove(scope)
        return {"stopReason": "cancelled" if scope.cancel_called else "end_turn"}

    async def _show(self, event: Event) -> None:
        await self._send(*self._updates.for_event(event))

    async def _send(self, *updates: Json) -> None:
        for update in updates:
            await self._editor.notify(messages.SessionUpdate(self.thread.id, update))

    async def _approve(self, request: ApprovalRequest) -> Decision:
        offered = decisions_for(request)
        choices = {
            option["optionId"]: (d, option) for d in offered if (option := _permission_option(d))
        }
        options = tuple(option for _, option in choices.values())
        question = messages.RequestPermission(
            self.thread.id, self._tool_call_to_approve(request), options
        )
        try:
            outcome = (await self._editor.ask(question)).outcome
        except TriodeError:
            return "decline"
        if outcome.outcome == "cancelled":
            return "cancel"
        return choices[outcome.option_id][0] if outcome.option_id in choices else "decline"

    def _tool_call_to_approve(self, request: ApprovalRequest) -> Json:
        """The tool call with everything that approving it allows, since a title is cut short."""
        item = self._updates.running.get(request.item_id)
        call = (item and tool_call(item, self._updates.cwd, ended=False)) or {
            "toolCallId": request.item_id
        }
        if isinstance(request, CommandApproval):
            shown = [
                verbatim(spelled_out(f"{request.command}\n\nIn {request.cwd}\n{request.reason}"))
            ]
        else:
            shown = [verbatim(spelled_out(f"{request.reason} Approving lets it {request.grant}."))]
            shown += call.get("content", ())
        return call | {"content": shown}


class Methods:
    """Handles the requests of one editor, and owns its sessions."""

    def __init__(self, agent: Agent, editor: Editor) -> None:
        self._agent = agent
        self._editor = editor
        self._sessions: dict[str, Session] = {}
        self._table: dict[str, tuple[type, Callable[[Any], Awaitable[object]]]] = {
            "initialize": (messages.Initialize, self._initialize),
            "session/new": (messages.NewSession, self._new),
            "session/load": (messages.LoadSession, self._load),
            "session/list": (messages.ListSessions, self._list),
            "session/set_mode": (messages.SetMode, self._set_mode),
            "session/set_config_option": (messages.SetConfigOption, self._set_config_option),
            "session/close": (messages.AboutSession, self._close),
        }

    def handle(self, method: str, params: object) -> Callable[[], Awaitable[object]]:
        if method == "session/prompt":
            prompt = _parse_params(params, messages.Prompt)
            return self._session(prompt).accept(prompt)
        if method == "session/cancel":
            self._session(_parse_params(params, messages.AboutSession)).cancel()
            return _empty_result
        if method not in self._table:
            raise ProtocolError(f"triode does not offer {method}", _NO_SUCH_METHOD)
        kind, handler = self._table[method]
        return partial(handler, _parse_params(params, kind))

    async def _initialize(self, request: messages.Initialize) -> Json:
        return {
            "protocolVersion": 1,
            "agentInfo": {"name": "triode", "version": __version__},
            "authMethods": [_LOGIN] if request.has_terminal else [],
            "agentCapabilities": {
                "loadSession": True,
                "promptCapabilities": {"image": True, "embeddedContext": True},
                "mcpCapabilities": {"http": True},
                "sessionCapabilities": {"list": {}, "close": {}},
            },
        }

    async def _new(self, request: messages.NewSession) -> WithFollowUp:
        session = Session(self._editor)
        thread = await self._agent.start(**session.options(request))
        await session.attach(thread, self._agent.client)
        self._sessions[session.thread.id] = session
        return _opened(session, sessionId=session.thread.id)

    async def _load(self, request: messages.LoadSession) -> WithFollowUp:
        if (session := self._sessions.get(request.session_id)) is None:
            session = Session(self._editor)
            thread = await self._agent.resume(request.session_id, **session.options(request))
            await session.attach(thread, self._agent.client)
            self._sessions[session.thread.id] = session
        await session.replay()
        return _opened(session)

    async def _list(self, request: messages.ListSessions) -> Json:
        page = await self._agent.client.call(
            requests.ThreadList(request.cwd or (), sort_key="updated_at", cursor=request.cursor)
        )
        return {"sessions": [_session_info(t) for t in page.data], "nextCursor": page.next_cursor}

    async def _set_mode(self, request: messages.SetMode) -> Json:
        thread = self._session(request).thread
        # Opening it again changes the mode alone, and keeps what is set about the network.
        thread.settings = await self._agent.client.call(
            requests.ThreadResume(thread_id=thread.id, sandbox=request.mode_id, exclude_turns=True)
        )
        return {}

    async def _set_config_option(self, request: messages.SetConfigOption) -> Json:
        options = self._session(request).config_options
        await options.set(request)
        return {"configOptions": options.as_json()}

    async def _close(self, request: messages.AboutSession) -> Json:
        session = self._session(request)
        del self._sessions[request.session_id]
        await session.close()
        return {}

    def _session(self, request: messages.AboutSession) -> Session:
        if request.session_id not in self._sessions:
            raise ProtocolError(f"session {request.session_id} is not open", _NO_SUCH_SESSION)
        return self._sessions[request.session_id]


def _permission_option(decision: Decision) -> Json | None:
    if isinstance(decision, AcceptAlways):
        prefix = spelled_line(shlex.join(decision.prefix.words))
        name = f"Always allow, outside the sandbox: {prefix}"
        return {"optionId": "acceptAlways", "kind": "allow_always", "name": name}
    if decision not in _OPTIONS:
        return None
    kind, name = _OPTIONS[decision]
    return {"optionId": decision, "kind": kind, "name": name}


async def _empty_result() -> Json:
    return {}


def _parse_params(params: object, kind: type) -> Any:
    try:
        return typed(params, kind)
    except ProtocolError as error:
        raise ProtocolError(str(error), ProtocolError.BAD_PARAMS) from None


def _opened(session: Session, **more: str) -> WithFollowUp:
    """An editor drops an update for a session that it does not know, so the choices come last."""
    result = {**more, "modes": _modes(session), "configOptions": session.config_options.as_json()}
    return WithFollowUp(result, session.send_choices)


def _modes(session: Session) -> Json:
    """Full access is listed only where the user's settings chose it."""
    current = MODES[session.thread.settings.sandbox.type]
    offered = [
        {"id": mode, "name": name, "description": description}
        for mode, (name, description) in _MODES.items()
        if mode != "danger-full-access" or mode == current
    ]
    return {"currentModeId": current, "availableModes": offered}


def _session_info(thread: threads.Thread) -> Json:
    return {
        "sessionId": thread.id,
        "cwd": thread.cwd,
        "title": thread.title,
        "updatedAt": datetime.fromtimestamp(thread.updated_at, UTC).isoformat(),
    }
