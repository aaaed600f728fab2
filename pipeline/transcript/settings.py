"""Which settings a thread stores, and which of them it gets back when it is resumed."""

from pathlib import Path
from typing import Any

from triode.pipeline.config.environments import LOCAL
from triode.pipeline.config.settings import Caller
from triode.pipeline.transcript.records import SettingsRecord

_FOLDER_BOUND = ("sandbox_mode", "sandbox_workspace_write.writable_roots")
_REMEMBERED = (
    *_FOLDER_BOUND,
    "approval_policy",
    "collaboration_mode",
    "personality",
    "developer_instructions",
    "model_reasoning_effort",
    "model_reasoning_summary",
)


def remembered(stored: SettingsRecord | None, cwd: Path) -> dict[str, Any]:
    """The stored settings that apply in `cwd`. Sandbox rights hold only in their own folder."""
    if stored is None:
        return {}
    forgotten = () if stored.cwd == str(cwd) else _FOLDER_BOUND
    return {key: value for key, value in stored.values.items() if key not in forgotten}


def environment_of(stored: SettingsRecord | None) -> str | None:
    """Where the thread's turns have run. None if it has had none."""
    return str(stored.values.get("environment", LOCAL)) if stored else None


def to_remember(
    earlier: SettingsRecord | None,
    caller: Caller,
    provider: str,
    model: str,
    environment: str = LOCAL,
) -> SettingsRecord:
    """The model, and what the user chose for this thread. Full access is never stored."""
    chosen = {key: value for key, value in caller.overrides.items() if key in _REMEMBERED}
    values = remembered(earlier, caller.cwd) | chosen | {"model_provider": provider, "model": model}
    if environment != LOCAL:  # With what no file says of it, so that any client can resume it.
        given = (caller.defaults | caller.overrides).items()
        values |= {key: value for key, value in given if key.startswith("environments")}
        values["environment"] = environment
    if values.get("sandbox_mode") == "danger-full-access":
        del values["sandbox_mode"]
        values.pop("approval_policy", None)
    return SettingsRecord(str(caller.cwd), values)
