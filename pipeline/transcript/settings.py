"""Which settings a thread stores, and which of them it gets back when it is resumed."""

from pathlib import Path
from typing import Any

from msgspec.structs import asdict

from triode.pipeline.config.environments import LOCAL, chosen_environment
from triode.pipeline.config.keys import join_key
from triode.pipeline.config.schema import Config, Environment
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
    config: Config | None = None,
) -> SettingsRecord:
    """The model, and what the user chose for this thread. Full access is never stored."""
    chosen = {key: value for key, value in caller.overrides.items() if key in _REMEMBERED}
    values = remembered(earlier, caller.cwd) | chosen | {"model_provider": provider, "model": model}
    if config and (name := config.environment) != LOCAL:
        # With its definition, so that any client can resume it, and no edit of a file moves it.
        fields = asdict(chosen_environment(config)).items()
        defined = {key: value for key, value in fields if value != getattr(Environment(), key)}
        values |= {join_key(("environments", name, key)): value for key, value in defined.items()}
        values["environment"] = name
    if values.get("sandbox_mode") == "danger-full-access":
        del values["sandbox_mode"]
        values.pop("approval_policy", None)
    return SettingsRecord(str(caller.cwd), values)
