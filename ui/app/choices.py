"""What the user has chosen for a thread's next turn, kept for the app's next run.

The daemon stores a thread's settings only with a turn, and a new thread not at all. Without this,
a draft that was written for a read-only thread could come back in one that writes.
"""

import hashlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from triode.pipeline.config.settings import Caller
from triode.pipeline.protocol.address import server_folder
from triode.pipeline.protocol.requests import CollaborationMode, ThreadSettingsUpdate
from triode.pipeline.protocol.threads import SandboxPolicy, ThreadSettings

_MOST_THREADS = 200


class Choices(Struct, frozen=True):
    """What is None follows the configuration."""

    model: tuple[str, str, str | None] | None = None  # With its provider and effort.
    sandbox: SandboxPolicy | None = None
    mode: CollaborationMode | None = None
    cwd: str | None = None
    wants_worktree: bool = False

    @classmethod
    def of(cls, settings: ThreadSettings, sandbox: SandboxPolicy | None) -> "Choices":
        model = settings.model, settings.model_provider, settings.reasoning_effort
        return cls(model, sandbox, CollaborationMode(settings.mode), settings.cwd)

    def with_changes(self, before: "Choices", now: "Choices") -> "Choices":
        differing = (n for n in self.__struct_fields__ if getattr(before, n) != getattr(now, n))
        changed = replace(self, **{name: getattr(now, name) for name in differing})
        # As when a thread is resumed, full access has to be chosen again.
        has_sandbox = changed.sandbox and changed.sandbox.type in ("readOnly", "workspaceWrite")
        return changed if has_sandbox else replace(changed, sandbox=None)

    def updates(self, thread_id: str) -> list[ThreadSettingsUpdate]:
        """One for each, so that a model that is gone does not cost the thread its permissions."""
        model, provider, effort = self.model or (None, None, None)
        updates = (
            ThreadSettingsUpdate(thread_id, cwd=self.cwd),
            ThreadSettingsUpdate(thread_id, sandbox_policy=self.sandbox),
            ThreadSettingsUpdate(thread_id, model=model, model_provider=provider, effort=effort),
            ThreadSettingsUpdate(thread_id, collaboration_mode=self.mode),
        )
        return [each for each in updates if each != ThreadSettingsUpdate(thread_id)]


class _Entry(Struct, frozen=True):
    choices: Choices
    last_turn: str
    flags: str


class ChoiceStore:
    """By a thread's draft key. They give way to other flags, and to a turn that ran elsewhere."""

    def __init__(self, caller: Caller, write: Callable[[Path, bytes], None]) -> None:
        self._write = write
        self._file = server_folder(caller.home) / "app-choices.json"
        flags = repr((sorted(caller.overrides.items()), caller.profile))
        self._flags = hashlib.sha256(flags.encode()).hexdigest()  # `-c` may hold a key.

    def get(self, key: str, last_turn: str) -> Choices:
        entry = self._read().get(key)
        applies = entry and (entry.last_turn, entry.flags) == (last_turn, self._flags)
        return entry.choices if entry and applies else Choices()

    def put(self, key: str, last_turn: str, choices: Choices) -> None:
        before = self._read()  # Another app, such as an editor's, shares the file.
        entries = {name: entry for name, entry in before.items() if name != key}
        if choices != Choices():
            entries[key] = _Entry(choices, last_turn, self._flags)
        if entries != before:
            with suppress(OSError):  # On a full disk they still hold for this run.
                latest = dict([*entries.items()][-_MOST_THREADS:])
                self._write(self._file, msgspec.json.encode(latest))

    def _read(self) -> dict[str, _Entry]:
        try:
            return msgspec.json.decode(self._file.read_bytes(), type=dict[str, _Entry])
        except (OSError, msgspec.DecodeError):
            return {}
