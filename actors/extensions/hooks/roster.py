"""The hooks of one thread, and which of them may run."""

from collections.abc import Iterable
from pathlib import Path

from msgspec.structs import replace

from triode.actors.config.hooks import changed_file, find_hooks, grants_of, is_approved
from triode.actors.config.project import trust_entry
from triode.pipeline.config.settings import Settings
from triode.pipeline.config.trust import FileGrant
from triode.pipeline.hooks.hook import Event, Hook


class HookRoster:
    """The model can edit scripts in the workspace, and editing a guard must not lift it.

    So a guard is held to what it was when it was admitted, and fails after a change.
    """

    settings: Settings

    def __init__(self) -> None:
        self.hooks: list[Hook] = []
        self._admitted: dict[tuple[str, str], tuple[FileGrant, ...]] = {}
        # By the id of a hook's content: the user's answers in this session, and who was asked.
        self.unsandboxed: dict[str, bool] = {}
        self.offered: set[str] = set()
        self.copies: dict[tuple[str, Path], tuple[Path, Path]] = {}

    def update(self, settings: Settings) -> list[str]:
        """Returns warnings, one of them for each hook that is skipped."""
        found, warnings = find_hooks(settings)
        self.settings, self.hooks = settings, []
        for hook in found:
            identity = hook.key, hook.summary
            if hook.owner != "project":
                self._admitted.setdefault(identity, grants_of(hook, settings))
            elif settings.config.bypass_hook_trust or is_approved(hook, settings):
                self._admitted[identity] = grants_of(hook, settings)
            if identity in self._admitted:
                self.hooks.append(hook)
            elif hook.is_guard and hook.source in trust_entry(settings).approved:
                why = f"{hook.source} or its script has changed. Read it, then run `triode trust`."
                self.hooks.append(replace(hook, refusal=why))
                warnings.append(f"The {hook} blocks what it guards, because {why}")
            else:
                warnings.append(
                    f"{hook.source}: skipped the {hook}, which is new or has changed. "
                    "Approve it with `triode trust`."
                )
        return warnings

    def matching(self, event: Event, names: Iterable[str] | None) -> list[Hook]:
        return [hook for hook in self.hooks if hook.event == event and hook.matches(names)]

    def objection(self, hook: Hook) -> str | None:
        if hook.refusal or self.settings.config.bypass_hook_trust:
            return hook.refusal
        if not hook.decides:
            return None
        admitted = self._admitted[hook.key, hook.summary]
        if not (file := changed_file(admitted, grants_of(hook, self.settings))):
            return None
        fix = "run `triode trust`" if hook.owner == "project" else "start triode again"
        return f"{file} changed in this session. Read it, then {fix}."
