"""Decides where a hook runs, and offers to move one that the sandbox blocks."""

import shlex
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import trio
from msgspec import Struct

from triode.actors.config.unsandboxed import (
    HookContent,
    content_of,
    leave_notice,
    notify_hook,
    obstacle,
    save_unsandboxed,
    take_notices,
)
from triode.actors.extensions.base import ActiveTurn
from triode.actors.extensions.hooks import access
from triode.actors.extensions.hooks.launch import Ended, Launcher, Order, SandboxedLauncher
from triode.actors.extensions.hooks.roster import HookRoster
from triode.actors.sandbox import Command, default_shell
from triode.actors.sandbox.permissions import granting
from triode.actors.system.clock import new_id
from triode.actors.transcript_writer import Journal
from triode.pipeline.config.keys import show
from triode.pipeline.errors import TriodeError
from triode.pipeline.hooks.hook import Hook, hook_environment, path_variables
from triode.pipeline.hooks.verdict import verdict_of
from triode.pipeline.json_text import encode_lines
from triode.pipeline.policy.permissions import Permissions
from triode.pipeline.protocol.questions import Option, UserInputRequest, UserQuestion

_STAY = Option("Keep it in the sandbox")
_LEAVE = Option("Run it outside, now and from now on", "It then has all of your rights.")
_AWAY = (
    "Outside the sandbox a hook starts in a folder that holds only the scripts that it names, "
    "not in the workspace."
)


class HookCall(Struct, frozen=True):
    turn: ActiveTurn
    hook: Hook
    event: dict[str, Any] | None
    last_arguments: tuple[str, ...] = ()


class Runner:
    def __init__(
        self, journal: Journal, roster: HookRoster, launcher: Launcher, sandboxed: SandboxedLauncher
    ) -> None:
        self._journal = journal.root  # Warnings and questions are for the user's own thread.
        self._roster = roster
        self._launcher = launcher
        self._sandboxed = sandboxed
        # By hook. Working them out for every call would slow each step.
        self._access: dict[str, tuple[ActiveTurn, Path, Permissions]] = {}

    async def run(self, call: HookCall) -> Ended:
        """Raises if it cannot start or takes too long."""
        try:
            return await self._run(call)
        except OSError as error:
            raise TriodeError(f"it could not be started: {error}.") from None

    def warnings(self) -> Iterator[str]:
        """Said before a turn, since what runs after one may find nobody listening."""
        settings = self._roster.settings
        yield from take_notices(settings)
        for hook in filter(None, [*self._roster.hooks, notify_hook(settings)]):
            if not (hook.handler.sandbox or hook.refusal or self._cleared_to_leave(hook)):
                content = content_of(hook, settings)
                scripts = ", ".join(str(script.file) for script in content.scripts)
                unread = f"You have not approved {scripts} as it is now. " * bool(scripts)
                why = obstacle(hook, content, settings) or unread + _advice(content)
                yield f"The {hook} runs in the sandbox. {why}"

    async def _run(self, call: HookCall) -> Ended:
        hook, settings = call.hook, self._roster.settings
        here = settings.caller.cwd, settings.project_root or settings.caller.cwd
        if not call.turn.config.root.permissions.confined:  # Then so are the model's commands.
            return await self._unconfined(call, hook_environment(settings), *here)
        if content := self._cleared_to_leave(hook):
            return await self._outside(call, content)
        ended = await self._inside(call, {}, *here)
        await self._journal.warn(*ended.warnings)
        if ended.blocked and (content := await self._offer(call, ended.blocked)):
            return await self._outside(call, content)
        if hook.event == "PermissionRequest" and _allows(hook, ended):
            return await self._confirmed(call, ended)
        return ended

    def _cleared_to_leave(self, hook: Hook) -> HookContent | None:
        settings = self._roster.settings
        saved = self._roster.unsandboxed | settings.config.unsandboxed_hooks
        if hook.handler.sandbox and not saved:
            return None
        content = content_of(hook, settings)
        cleared = saved.get(content.id, content.approved and not hook.handler.sandbox)
        return content if cleared and not obstacle(hook, content, settings) else None

    async def _confirmed(self, call: HookCall, ended: Ended) -> Ended:
        """An `allow` lets a command out of the sandbox, so it must not come from the workspace."""
        settings = self._roster.settings
        content = content_of(call.hook, settings)
        if content.approved and not content.into_workspace:
            given = hook_environment(settings)
            clean = access.without_workspace(given, settings)
            changed = {name: value for name, value in clean.items() if value != given[name]}
            if _allows(call.hook, await self._inside(call, changed, *self._copies(call, content))):
                return ended
        await self._journal.warn_once(
            f"The {call.hook} cannot approve in your place, as its answer depends on files in the "
            f"workspace. Keep its script in {settings.caller.home}/hooks."
        )
        return Ended(0, "", "")

    async def _offer(self, call: HookCall, blocked: str) -> HookContent | None:
        """The user alone answers: neither a hook nor the reviewer does."""
        turn, hook, settings = call.turn, call.hook, self._roster.settings
        content = content_of(hook, settings)
        if content.id in self._roster.offered:
            return None
        self._roster.offered.add(content.id)
        news = f"The {hook} ran in the sandbox. {blocked}"
        if why := obstacle(hook, content, settings):
            await self._journal.warn(f"{news} {why}")
            return None
        if hook.is_awaited and turn.config.settings.config.approval_policy != "never":
            scripts = ", ".join(show(str(script.file)) for script in content.scripts)
            covers = f"\n\nA yes covers {scripts} as it is now. Read it first." * bool(scripts)
            text = f"{hook.source}: {hook.summary}\n\n{blocked} {_AWAY}{covers}"
            question = UserQuestion(
                "hook", "Run this hook outside the sandbox?", text, (_STAY, _LEAVE), False
            )
            request = UserInputRequest(*self._journal.ids, new_id(), (question,))
            answer = None
            with suppress(TriodeError):  # Not every client can ask.
                answer = (await self._journal.ask(request)).answers.get("hook")
            if answer and answer.answers == (_LEAVE.label,):
                self._roster.unsandboxed[content.id] = True
                await trio.to_thread.run_sync(save_unsandboxed, settings.caller, content)
                return content
        elif not hook.is_awaited and hook.handler.sandbox:
            leave_notice(content, f"In {settings.caller.cwd}: {news} {_advice(content)}", settings)
        await self._journal.warn(f"{news} {_advice(content)}")
        return None

    async def _inside(self, call: HookCall, env: dict[str, str], cwd: Path, root: Path) -> Ended:
        turn, hook = call.turn, call.hook
        data, permissions = self._access_of(hook, turn)
        env = access.restored_variables(hook, self._roster.settings) | env
        env |= path_variables(root, data) | hook.handler.env
        argv = hook.argv(env)
        script = f"exec {shlex.join([*argv, *call.last_arguments])}" if argv else hook.line
        command = Command(script, cwd, login=False, variables=env)
        recurs_as = hook.key if hook.event in ("PreToolUse", "PostToolUse") else None
        with turn.writing(), trio.move_on_after(hook.seconds):
            return await self._sandboxed.run(
                command, permissions, self._stdin(call, cwd), recurs_as
            )
        raise TriodeError(f"it timed out after {hook.seconds:g} s.")

    def _access_of(self, hook: Hook, turn: ActiveTurn) -> tuple[Path, Permissions]:
        """Its data folder, and its permissions in the sandbox."""
        if hook.key not in self._access or self._access[hook.key][0] is not turn:
            settings, held = self._roster.settings, turn.config.root.permissions
            if turn.config.role:  # A sub-agent may have a worktree of its own.
                held = granting(held, turn.config.permissions.writable)
            data = access.data_folder(hook, settings, sandboxed=True)
            transcript = self._journal.path
            permissions = access.hook_permissions(hook, settings, held, data, transcript)
            self._access[hook.key] = turn, data, permissions
        return self._access[hook.key][1:]

    async def _outside(self, call: HookCall, content: HookContent) -> Ended:
        settings = self._roster.settings
        env = access.without_workspace(hook_environment(settings), settings)
        env = {name: value for name, value in env.items() if value}
        ended = await self._unconfined(call, env, *self._copies(call, content))
        if ended.status and "no such file" in ended.stderr.lower() + ended.stdout.lower():
            await self._journal.warn_once(f"The {call.hook} missed a file. {_AWAY}")
        return ended

    async def _unconfined(
        self, call: HookCall, env: dict[str, str], cwd: Path, root: Path
    ) -> Ended:
        hook, settings = call.hook, self._roster.settings
        sandboxed = not call.turn.config.root.permissions.confined and hook.handler.sandbox
        env = env | path_variables(root, access.data_folder(hook, settings, sandboxed))
        env |= hook.handler.env
        argv = hook.argv(env) or [default_shell(settings), "-c", hook.line]
        argv += call.last_arguments
        order = Order(argv, env, cwd, self._stdin(call, cwd), hook.seconds, settings.caller.umask)
        with call.turn.writing():
            return await self._launcher.run(order)

    def _copies(self, call: HookCall, content: HookContent) -> tuple[Path, Path]:
        """The copies last for the session, since what a hook leaves running may use them."""
        settings = self._roster.settings
        key = content.id, settings.caller.cwd
        if key not in self._roster.copies:
            parent = self._sandboxed.output_dir()
            self._roster.copies[key] = access.copy_scripts(content, settings, parent)
        return self._roster.copies[key]

    def _stdin(self, call: HookCall, cwd: Path) -> bytes:
        if call.event is None:
            return b""
        # A hook that changes to the event's `cwd` must not end up in the workspace that way.
        moved = {"cwd": str(cwd), "workspace_cwd": call.event["cwd"]}
        return bytes(
            encode_lines([call.event | (moved if cwd != self._roster.settings.caller.cwd else {})])
        )


def _advice(content: HookContent) -> str:
    return f"To run it outside from now on: `triode trust --hook {content.id}`"


def _allows(hook: Hook, ended: Ended) -> bool:
    return verdict_of(hook, ended.status, ended.stdout, ended.stderr).decision == "allow"
