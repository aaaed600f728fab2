"""The hooks of one thread, and which of them may run."""

from collections.abc import Iterable
from pathlib import Path

from msgspec.structs import replace

from triode.actors.config.hooks import changed_file, find_hooks, grants_of, is_approved
from triode.actors.config.project import trust_entry
from triode.pipeline.config.settings import Settings
from triode.pipeline.config.trust import FileGrant
from triode.pipeline.hooks.hook import Event, Hook


class LoadedHooks:
    """The hooks of the user's own session, which its sub-agents share.

    The model can edit scripts in the workspace, and editing a guard must not disable it. So the
    digests of a guard's scripts are kept from when it was loaded, and it fails once they differ.
    """

    settings: Settings

    def __init__(self) -> None:
        self.hooks: list[Hook] = []
        self._approved_grants: dict[tuple[str, str], tuple[FileGrant, ...]] = {}
        # These three go by `HookContent.id`. First, the hooks that the user has let out of the
        # sandbox since the settings were read. Then those that were offered, and their scripts.
        self.unsandboxed: set[str] = set()
        self.offered: set[str] = set()
        self.copies: dict[tuple[str, Path], tuple[Path, Path]] = {}

    def update(self, settings: Settings) -> list[str]:
        """Loads the hooks again. Returns warnings, such as one for each hook that is skipped."""
        found, warnings = find_hooks(settings)
        self.settings, self.hooks = settings, []
        if not settings.caller.ignore_user_config:
            self.unsandboxed.clear()  # The settings hold these now, unless they were revoked.
        for hook in found:
            identity = hook.key, hook.summary
            if hook.owner != "project":
                self._approved_grants.setdefault(identity, grants_of(hook, settings))
            elif settings.config.bypass_hook_trust or is_approved(hook, settings):
                self._approved_grants[identity] = grants_of(hook, settings)
            if identity in self._approved_grants:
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

    def refusal(self, hook: Hook) -> str | None:
        """Why the hook must not run now, if there is a reason."""
        if hook.refusal or self.settings.config.bypass_hook_trust:
            return hook.refusal
        if not hook.decides:
            return None
        approved = self._approved_grants[hook.key, hook.summary]
        if not (file := changed_file(approved, grants_of(hook, self.settings))):
            return None
        fix = "run `triode trust`" if hook.owner == "project" else "start triode again"
        return f"{file} changed in this session. Read it, then {fix}."
