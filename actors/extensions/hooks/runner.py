"""Decides where a hook runs, and offers to move one that the sandbox blocks.

The user chooses a hook's command, but the model can often change what that command does: `make
lint` runs whatever the Makefile says. So a hook never has both the workspace and the user's full
rights, unless the model's own commands have them too. It runs in one of three ways:

inside      The default. It starts in the workspace, with the permissions of the model's commands
            and the few more that access.py adds. Editing its files gains the model nothing.
outside     For a hook that the user has approved for it, such as a desktop notifier. It has the
            user's rights, but starts in a private folder that holds only copies of the scripts
            that it names. The approval is for a digest of the command and those scripts.
unconfined  In `danger-full-access` mode, where there is no sandbox to escape from. It starts in
            the workspace, with the user's rights.

When the sandbox blocks a hook, the user is offered the second way, once in a session. If nobody
can be asked, a warning gives the command that accepts. A hook that stays blocked has failed, even
if its shell exits with 2, the status with which a hook objects.

One answer from inside needs more care. A PermissionRequest hook's `allow` lets a command out of
the sandbox, so the workspace must not be able to cause it. Such a hook is run again, still in the
sandbox but in the private folder, and the `allow` counts only if it is repeated there.
"""

import json
import re
import shlex
import sys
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
from triode.actors.extensions.hooks.launch import (
    NOT_STARTED,
    HookResult,
    Launcher,
    ProcessSpec,
    SandboxedLauncher,
)
from triode.actors.extensions.hooks.loaded import LoadedHooks
from triode.actors.sandbox import Command, default_shell
from triode.actors.sandbox.grants import granting
from triode.actors.system.clock import new_id
from triode.actors.transcript_writer import Journal
from triode.pipeline.config.keys import show
from triode.pipeline.errors import TriodeError
from triode.pipeline.hooks.hook import Hook, hook_environment, path_variables
from triode.pipeline.hooks.verdict import verdict_of
from triode.pipeline.json_text import encode_lines
from triode.pipeline.policy.permissions import Permissions
from triode.pipeline.protocol.questions import Option, UserInputRequest, UserQuestion
from triode.pipeline.sandbox.environment import PYTHON_TEXT

_KEEP_INSIDE = Option("Keep it in the sandbox")
_RUN_OUTSIDE = Option("Run it outside, now and from now on", "It then has all of your rights.")
_NO_WORKSPACE = (
    "Outside the sandbox a hook starts in a folder that holds only the scripts that it names, "
    "not in the workspace."
)
_MISSING_FILE = r"(?i)no such file|no rule to make|no makefile|not a git repository"
_BETTER_FIX = (
    "If it needs the workspace, as `make lint` does, keep it in the sandbox and allow the folder "
    "(sandbox_workspace_write.writable_roots) or the host (network.allow) there."
)


class HookCall(Struct, frozen=True):
    """One run of a hook. `event` is its standard input, which `notify` does not have."""

    turn: ActiveTurn
    hook: Hook
    event: dict[str, Any] | None
    last_arguments: tuple[str, ...] = ()


class Runner:
    """Runs the hooks of one session, each in the place that its approvals allow."""

    def __init__(
        self,
        journal: Journal,
        loaded: LoadedHooks,
        launcher: Launcher,
        sandboxed: SandboxedLauncher,
    ) -> None:
        self._journal = journal.root  # Warnings and questions are for the user's own thread.
        self._loaded = loaded
        self._launcher = launcher
        self._sandboxed = sandboxed
        # By hook. Working them out for every call would slow each step.
        self._access: dict[str, tuple[ActiveTurn, Path, Permissions]] = {}

    async def run(self, call: HookCall) -> HookResult:
        """Raises if the hook cannot start, takes too long or is stopped by the sandbox."""
        try:
            return await self._run(call)
        except OSError as error:
            raise TriodeError(f"it could not be started: {error}.") from None

    def warnings(self) -> Iterator[str]:
        """Warnings to give before a turn, since the user may be gone when a later hook runs."""
        settings = self._loaded.settings
        yield from take_notices(settings)
        for hook in filter(None, [*self._loaded.hooks, notify_hook(settings)]):
            if not (hook.handler.sandbox or hook.refusal or self._approved_for_outside(hook)):
                content = content_of(hook, settings)
                scripts = ", ".join(str(script.file) for script in content.scripts)
                unread = f"You have not approved {scripts} as it is now. " * bool(scripts)
                why = obstacle(hook, content, settings) or unread + _advice(content)
                yield f"The {hook} runs in the sandbox. {why}"

    async def _run(self, call: HookCall) -> HookResult:
        hook, settings = call.hook, self._loaded.settings
        here = settings.caller.cwd, settings.project_root or settings.caller.cwd
        if not call.turn.config.root.permissions.confined:  # The model's commands are not either.
            return await self._run_unconfined(call, hook_environment(settings), *here)
        if content := self._approved_for_outside(hook):
            return await self._run_outside(call, content)
        result = await self._run_inside(call, {}, *here)
        await self._journal.warn(*result.warnings)
        if result.blocked and (content := await self._offer_outside(call, result.blocked)):
            return await self._run_outside(call, content)
        if result.failed_by_sandbox:
            raise TriodeError(f"exit code {result.status}. {result.blocked}")
        if hook.event == "PermissionRequest" and _allows(hook, result):
            return await self._confirm_allow(call, result)
        return result

    def _approved_for_outside(self, hook: Hook) -> HookContent | None:
        settings, saved = self._loaded.settings, self._saved_approvals()
        if hook.handler.sandbox and not saved:
            return None
        content = content_of(hook, settings)
        approved = content.id in saved or (content.approved and not hook.handler.sandbox)
        return content if approved and not obstacle(hook, content, settings) else None

    def _saved_approvals(self) -> set[str]:
        saved = self._loaded.settings.config.unsandboxed_hooks
        return self._loaded.unsandboxed | {content_id for content_id in saved if saved[content_id]}

    async def _confirm_allow(self, call: HookCall, result: HookResult) -> HookResult:
        """An `allow` lets a command out of the sandbox, so it must not come from the workspace."""
        settings = self._loaded.settings
        content = content_of(call.hook, settings)
        if content.approved and not content.into_workspace:
            given = hook_environment(settings)
            clean = access.without_workspace(given, settings)
            changed = {name: value for name, value in clean.items() if value != given[name]}
            if _allows(
                call.hook, await self._run_inside(call, changed, *self._copies(call, content))
            ):
                return result
        await self._journal.warn_once(
            f"The {call.hook} cannot approve in your place, as its answer depends on files in the "
            f"workspace. Keep its script in {settings.caller.home}/hooks."
        )
        return HookResult(0, "", "")

    async def _offer_outside(self, call: HookCall, blocked: str) -> HookContent | None:
        """Returns the content if the user accepts. No hook or reviewer may answer for them."""
        turn, hook, settings = call.turn, call.hook, self._loaded.settings
        content = content_of(hook, settings)
        if content.id in self._loaded.offered:
            return None
        self._loaded.offered.add(content.id)
        report = f"The {hook} ran in the sandbox. {blocked}"
        if blocked == NOT_STARTED:
            report = f"The {hook} did not run. {blocked}"
        if why := obstacle(hook, content, settings):
            await self._journal.warn(f"{report} {why}")
            return None
        if hook.is_awaited and turn.config.settings.config.approval_policy != "never":
            scripts = ", ".join(show(str(script.file)) for script in content.scripts)
            covers = f"\n\nA yes covers {scripts} as it is now. Read it first." * bool(scripts)
            advice = f"{_NO_WORKSPACE} {_BETTER_FIX}{covers}"
            text = f"{hook.source}: {hook.summary}\n\n{blocked} {advice}"
            question = UserQuestion(
                "hook",
                "Run this hook outside the sandbox?",
                text,
                (_KEEP_INSIDE, _RUN_OUTSIDE),
                False,
            )
            request = UserInputRequest(*self._journal.ids, new_id(), (question,))
            answer = None
            with suppress(TriodeError):  # Not every client can ask.
                answer = (await self._journal.ask(request)).answers.get("hook")
            if answer and answer.answers == (_RUN_OUTSIDE.label,):
                self._loaded.unsandboxed.add(content.id)
                await trio.to_thread.run_sync(save_unsandboxed, settings.caller, hook, content)
                return content
        elif not hook.is_awaited and hook.handler.sandbox:
            leave_notice(
                content, f"In {settings.caller.cwd}: {report} {_advice(content)}", settings
            )
        await self._journal.warn(f"{report} {_advice(content)}")
        return None

    async def _run_inside(
        self, call: HookCall, env: dict[str, str], cwd: Path, root: Path
    ) -> HookResult:
        turn, hook = call.turn, call.hook
        data, permissions = self._access_of(hook, turn)
        env = access.restored_variables(hook, self._loaded.settings) | env
        env |= path_variables(root, data) | hook.handler.env
        argv = (*own, *call.last_arguments) if (own := hook.argv(env)) else ()
        script = f"exec {shlex.join(argv)}" if argv else hook.line
        journal = await turn.recorder.before_command(permissions)
        command = Command(script, cwd, login=False, argv=argv, variables=env, journal=journal)
        with trio.move_on_after(hook.seconds):
            stdin = self._stdin(call, cwd)
            return await self._sandboxed.run(command, permissions, stdin, turn.recorder.follow)
        raise TriodeError(f"it timed out after {hook.seconds:g} s.")

    def _access_of(self, hook: Hook, turn: ActiveTurn) -> tuple[Path, Permissions]:
        """Its data folder, and its permissions in the sandbox."""
        if hook.key not in self._access or self._access[hook.key][0] is not turn:
            settings, base = self._loaded.settings, turn.config.root.permissions
            if turn.config.role:  # A sub-agent may have a worktree of its own.
                base = granting(base, turn.config.permissions.writable)
            data = access.data_folder(hook, settings, sandboxed=True)
            transcript = self._journal.path
            permissions = access.hook_permissions(hook, settings, base, data, transcript)
            self._access[hook.key] = turn, data, permissions
        return self._access[hook.key][1:]

    async def _run_outside(self, call: HookCall, content: HookContent) -> HookResult:
        settings = self._loaded.settings
        env = access.without_workspace(hook_environment(settings), settings)
        env = {name: value for name, value in env.items() if value}
        is_saved = content.id in self._saved_approvals()
        result = await self._run_unconfined(call, env, *self._copies(call, content))
        if result.status and re.search(_MISSING_FILE, result.stderr + result.stdout):
            undo = f"To put it back in the sandbox: `triode trust --hook {content.id} --revoke`"
            await self._journal.warn_once(
                f"The {call.hook} missed a file. {_NO_WORKSPACE} {undo if is_saved else ''}".strip()
            )
        return result

    async def _run_unconfined(
        self, call: HookCall, env: dict[str, str], cwd: Path, root: Path
    ) -> HookResult:
        hook, settings = call.hook, self._loaded.settings
        sandboxed = not call.turn.config.root.permissions.confined and hook.handler.sandbox
        data = access.data_folder(hook, settings, sandboxed)
        env = PYTHON_TEXT | env | path_variables(root, data)
        env |= hook.handler.env
        argv = hook.argv(env) or [default_shell(settings), "-c", hook.line]
        if sys.platform == "win32" and not hook.argv(env):
            from triode.pipeline.sandbox.windows_shells import shell_command

            argv, added = shell_command(argv[0], hook.line)
            env |= added
        argv += call.last_arguments
        spec = ProcessSpec(
            argv, env, cwd, self._stdin(call, cwd), hook.seconds, settings.caller.umask
        )
        # One that starts away from the workspace seldom writes there, unless it follows a call.
        if cwd == settings.caller.cwd or hook.event == "PostToolUse":
            await call.turn.recorder.before_unjournalled()
        return await self._launcher.run(spec)

    def _copies(self, call: HookCall, content: HookContent) -> tuple[Path, Path]:
        """The copies last for the session, since what a hook leaves running may use them."""
        settings = self._loaded.settings
        key = content.id, settings.caller.cwd
        if key not in self._loaded.copies:
            parent = self._sandboxed.output_dir()
            self._loaded.copies[key] = access.copy_scripts(content, settings, parent)
        return self._loaded.copies[key]

    def _stdin(self, call: HookCall, cwd: Path) -> bytes:
        if call.event is None:
            return b""
        # A hook that changes to the event's `cwd` must not end up in the workspace that way.
        moved = {"cwd": str(cwd), "workspace_cwd": call.event["cwd"]}
        line = encode_lines(
            [call.event | (moved if cwd != self._loaded.settings.caller.cwd else {})]
        )
        if sys.platform == "win32":  # Programs read a pipe in a code page, and ASCII is in all.
            return json.dumps(json.loads(line), separators=(",", ":")).encode() + b"\n"
        return line


def _advice(content: HookContent) -> str:
    accept = f"To run it outside from now on: `triode trust --hook {content.id}`"
    return f"{_NO_WORKSPACE} {_BETTER_FIX} {accept}"


def _allows(hook: Hook, result: HookResult) -> bool:
    return verdict_of(hook, result.status, result.stdout, result.stderr).decision == "allow"
