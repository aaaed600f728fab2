"""Translates between the protocol's names for settings and the config's keys."""

from typing import Any, get_args

from msgspec import UNSET
from msgspec.structs import replace

from triode.pipeline.config.choices import LocalProvider, SandboxMode
from triode.pipeline.config.environments import LOCAL
from triode.pipeline.config.keys import join_key
from triode.pipeline.config.permission_profiles import BUILT_IN_PROFILES
from triode.pipeline.config.schema import Config
from triode.pipeline.config.settings import Caller
from triode.pipeline.protocol.base import ProtocolError
from triode.pipeline.protocol.requests import (
    ChosenEnvironment,
    SettingsChange,
    ThreadOpening,
    ThreadStart,
)
from triode.pipeline.protocol.threads import SandboxPolicy

_POLICY_TYPES: dict[SandboxMode, Any] = {
    "read-only": "readOnly",
    "workspace-write": "workspaceWrite",
    "danger-full-access": "dangerFullAccess",
}
MODES = {name: mode for mode, name in _POLICY_TYPES.items()}
_ROOTS = "sandbox_workspace_write.writable_roots"


def overrides_of(request: ThreadOpening[Any] | SettingsChange[Any]) -> dict[str, Any]:
    values: dict[str, Any] = {
        "model": request.model,
        "approval_policy": request.approval_policy,
        "approvals_reviewer": request.approvals_reviewer,
        "personality": request.personality,
    }
    if isinstance(request, ThreadOpening):
        values["sandbox_mode"] = request.sandbox
        values["instructions"] = request.base_instructions
        values["developer_instructions"] = request.developer_instructions
    else:
        values["model_reasoning_effort"] = request.effort
        values["model_reasoning_summary"] = request.summary
        if request.sandbox_policy:
            values |= policy_overrides(request.sandbox_policy)
        if chosen := request.collaboration_mode:
            if chosen.settings.developer_instructions:
                raise ProtocolError(
                    "a mode's developer_instructions cannot be replaced; "
                    "send developerInstructions or additionalContext instead"
                )
            values["collaboration_mode"] = chosen.mode
            values["model"] = chosen.settings.model or request.model
            values["model_reasoning_effort"] = chosen.settings.reasoning_effort or request.effort
        if (ids := request.disabled_plugin_ids) is not None:
            values["plugins"] = {id.partition("@")[0]: {"enabled": False} for id in ids}
    if request.permissions:
        values["sandbox_mode"] = mode_of_profile(request.permissions)
    if (roots := request.runtime_workspace_roots) is not None:
        values[_ROOTS] = [*values.get(_ROOTS, ()), *(root for root in roots if root != request.cwd)]
    if isinstance(request, ThreadStart) and request.environments == ():
        values |= {"shell_tool": False, "sandbox_mode": "read-only", "approval_policy": "never"}
    if isinstance(request, ThreadStart | SettingsChange) and request.environments:
        values |= _environment_overrides(request.environments, request.cwd)
    if request.model_provider:
        values |= provider_overrides(request.model_provider)
    config = request.config if isinstance(request, ThreadOpening) else {}
    if request.service_tier is not UNSET:
        config = config | tier_overrides(request.service_tier)
    return config | {key: value for key, value in values.items() if value is not None}


def _environment_overrides(
    listed: tuple[ChosenEnvironment, ...], cwd: str | None
) -> dict[str, Any]:
    chosen, name = listed[0], listed[0].environment_id
    if len(listed) > 1:
        raise ProtocolError("a thread has one environment, so environments may list only one")
    if {*chosen.runtime_workspace_roots} - {chosen.cwd}:
        raise ProtocolError("an environment's runtimeWorkspaceRoots may hold only its cwd")
    if name != LOCAL:
        return {"environment": name, join_key(("environments", name, "cwd")): chosen.cwd}
    if chosen.cwd not in (None, cwd):
        raise ProtocolError("give the local environment's folder as the request's cwd too")
    return {"environment": LOCAL}


def tier_overrides(tier: str | None) -> dict[str, Any]:
    """Codex's terminal asks for "default" in every turn, a word that not every provider takes."""
    return {"service_tier": "" if tier == "default" else tier}


def provider_overrides(provider_id: str) -> dict[str, Any]:
    """They choose this provider, also over an earlier `--oss` or `--local-provider`."""
    local = {"local_provider": provider_id} if provider_id in get_args(LocalProvider) else {}
    return {"model_provider": provider_id, "oss": False} | local


def mode_of_profile(name: str) -> str:
    if name not in BUILT_IN_PROFILES:
        raise ProtocolError(
            f"permissions must be one of {', '.join(BUILT_IN_PROFILES)}; "
            "choose a profile of your own with default_permissions in the config"
        )
    return BUILT_IN_PROFILES[name]


def policy_overrides(policy: SandboxPolicy) -> dict[str, Any]:
    if policy.type == "externalSandbox":  # The client has confined the whole server.
        return {"sandbox_mode": "danger-full-access"}
    return {
        "sandbox_mode": MODES[policy.type],
        "sandbox_workspace_write.network_access": policy.network_access,
        _ROOTS: list(policy.writable_roots),
    }


def with_overrides(caller: Caller, overrides: dict[str, Any], cwd: str | None) -> Caller:
    return replace(caller, cwd=caller.cwd / (cwd or ""), overrides=caller.overrides | overrides)


def sandbox_policy(config: Config) -> SandboxPolicy:
    kind, writes = _POLICY_TYPES[config.sandbox_mode], config.sandbox_workspace_write
    if config.sandbox_mode == "workspace-write":
        return SandboxPolicy(kind, writes.network_access, writes.writable_roots)
    return SandboxPolicy(kind, config.sandbox_mode == "danger-full-access")
