"""Whose settings a thread has, since several clients may share it."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from triode.actors.subagents.manager import SubAgents
from triode.actors.turn.resources import SessionResources
from triode.actors.turn.setup import (
    TurnSetup,
    apply_config,
    changed_caller,
    resolve_config,
    thread_settings,
)
from triode.actors.worktrees.use import WorktreeUse
from triode.pipeline.config.environments import LOCAL
from triode.pipeline.config.settings import Caller
from triode.pipeline.errors import TriodeError
from triode.pipeline.protocol.overrides import provider_overrides, with_overrides
from triode.pipeline.protocol.threads import ThreadSettings
from triode.pipeline.transcript.settings import environment_of, to_remember
from triode.pipeline.turn_config import TurnConfig

if TYPE_CHECKING:
    from triode.actors.ssh.machine import Machine


class Configuration:
    """The settings of a thread's next turn. It holds the lock of the worktree that they name."""

    def __init__(self, session: SessionResources, subagents: SubAgents, caller: Caller) -> None:
        self._session = session
        self._subagents = subagents
        self._worktree_use = WorktreeUse()
        # The client that last acted on the thread, with the settings that it has changed since.
        self.caller = caller
        self._caller_key = ""
        self._other_callers: dict[str, Caller] = {}
        self._missed: dict[str, dict[str, Any]] = {}  # The switches since each was last heard.

    def close(self) -> None:
        self._worktree_use.close()

    def switch_to(self, caller: Caller, client_id: str, is_attaching: bool) -> None:
        """Callers share the thread and its folder, but not each other's keys or rights.

        One that attaches has seen no earlier switch, so its own flags stand.
        """
        self._switch(client_id or repr(replace(caller, defaults={})), caller, is_attaching)
        if caller.defaults != self.caller.defaults:
            self.caller = replace(self.caller, defaults=caller.defaults)

    @contextmanager
    def switching_back(self) -> Iterator[None]:
        """The present caller is the one whose rights a queued turn or a goal goes on with."""
        key, caller = self._caller_key, self.caller
        try:
            yield
        finally:
            self._switch(key, caller, is_attaching=False)

    def _switch(self, key: str, caller: Caller, is_attaching: bool) -> None:
        if key != self._caller_key:
            self._other_callers[self._caller_key] = self.caller
            self._caller_key = key
            self.caller = replace(self._other_callers.pop(key, caller), cwd=self.caller.cwd)
            if (missed := self._missed.pop(key, None)) and not is_attaching:
                self.caller = with_overrides(self.caller, missed, None)

    def share(self, now: ThreadSettings) -> None:
        """Gives the other callers this model and mode, since their clients are told of them."""
        shared = provider_overrides(now.model_provider)
        shared |= {"model": now.model, "collaboration_mode": now.mode}
        if effort := now.reasoning_effort:
            shared["model_reasoning_effort"] = effort
        self._missed = dict.fromkeys(self._other_callers, shared)

    async def changed(
        self, overrides: dict[str, Any], cwd: str | None, is_switch: bool = False
    ) -> Caller:
        return await changed_caller(self._session, self.caller, overrides, cwd, is_switch)

    async def change(
        self, caller: Caller, in_use: TurnSetup | None
    ) -> tuple[TurnConfig, TurnSetup]:
        """Returns what the caller's next turn will have, and what is in use now."""
        if not in_use:
            setup = await self.set_up(caller)
            return setup.config, setup
        chosen, _ = await resolve_config(self._session, caller)
        self.caller = caller
        return chosen, in_use

    async def set_up(self, caller: Caller) -> TurnSetup:
        """Applies the caller's settings, so it is called only between turns."""
        config, model = await resolve_config(self._session, caller)
        role_warnings = self._subagents.configure(config.settings)
        setup = await apply_config(self._session, config, model, self._subagents)
        self._worktree_use.move_to(caller.cwd, caller.home)
        self.caller = caller  # Only now, so that no bad setting is kept.
        return replace(setup, warnings=(*setup.warnings, *role_warnings))

    def machine(self) -> "Machine | None":
        """The other machine that the thread runs on, also if no client has opened the thread."""
        slot, state = self._session.machine, self._session.journal.state
        if slot.in_use is None and environment_of(state.settings) not in (None, LOCAL):
            slot.in_use = slot.for_settings(settings := thread_settings(self.caller, state))
            if slot.in_use:
                slot.in_use.use(settings)
        return slot.in_use

    def refuse_plan_mode(self, caller: Caller) -> None:
        if thread_settings(caller, self._session.journal.state).config.collaboration_mode == "plan":
            raise TriodeError("plan mode can change nothing, so it cannot work on a goal")

    async def remember_folder(self, now: ThreadSettings) -> None:
        """A thread that has left a worktree must not be resumed there, nor seem to be using it."""
        stored = self._session.journal.state.settings
        if stored and stored.cwd != now.cwd:
            await self._session.journal.record(
                to_remember(stored, self.caller, now.model_provider, now.model)
            )
