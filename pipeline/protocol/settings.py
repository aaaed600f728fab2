"""The messages about settings and first-time setup, and how their results are built."""

from pathlib import Path
from typing import Any, Literal

import msgspec

from triode.pipeline.config.choices import ApprovalPolicy
from triode.pipeline.config.permission_profiles import BUILT_IN_PROFILES
from triode.pipeline.config.schema import Effort, Reviewer, Terminal
from triode.pipeline.config.settings import Requirements, Settings
from triode.pipeline.protocol.base import Empty, Request, WireStruct
from triode.pipeline.protocol.notifications import ThreadEvent
from triode.pipeline.protocol.overrides import MODES
from triode.pipeline.protocol.requests import CollaborationMode, ModeSettings, Page
from triode.pipeline.protocol.threads import ProfileName, SandboxPolicy, ThreadSettings

_PROFILES = {mode: name for name, mode in BUILT_IN_PROFILES.items()}


# The settings that Codex's protocol names. No provider's key or header is among them.
_PUBLIC_SETTINGS = """
    model model_provider model_reasoning_effort model_reasoning_summary model_verbosity
    model_context_window model_auto_compact_token_limit service_tier web_search approval_policy
    approvals_reviewer sandbox_mode sandbox_workspace_write instructions developer_instructions
    compact_prompt
""".split()  # noqa: SIM905


class UpdatedSettings(WireStruct):
    model: str
    model_provider: str
    effort: Effort | None
    cwd: str
    approval_policy: ApprovalPolicy
    approvals_reviewer: Reviewer
    sandbox_policy: SandboxPolicy
    active_permission_profile: ProfileName
    collaboration_mode: CollaborationMode
    model_context_window: int  # Ours


class SettingsUpdated(ThreadEvent):
    method = "thread/settings/updated"
    thread_settings: UpdatedSettings


class ConfigOrigin(WireStruct):
    name: dict[str, str]
    version: str = ""


class ConfigLayer(ConfigOrigin, kw_only=True):
    config: dict[str, Any]


class Configuration(WireStruct):
    config: dict[str, Any]
    origins: dict[str, ConfigOrigin]
    layers: tuple[ConfigLayer, ...] | None


class ConfigRead(Request[Configuration]):
    method = "config/read"
    cwd: str | None = None
    include_layers: bool = False


class Overridden(WireStruct):
    message: str
    overriding_layer: ConfigOrigin
    effective_value: Any  # None if it could be a secret.
    source: str  # Ours: the file, the variable or the flags.


class Saved(WireStruct):
    status: Literal["ok", "okOverridden"]
    file_path: str
    version: str
    overridden_metadata: Overridden | None


class ConfigEdit(WireStruct):
    key_path: str
    value: Any  # None removes the key.
    merge_strategy: Literal["replace", "upsert"] = (
        "replace"  # Whether a table keeps its other keys.
    )


class ConfigWrite(Request[Saved], kw_only=True):
    """Changes the user's config.toml, wholly or not at all. Each next turn reads it."""

    file_path: str | None = None
    expected_version: str | None = None
    cwd: str | None = None  # Ours: the folder in which to look for what overrides the change.


class ConfigValueWrite(ConfigWrite, kw_only=True):
    method = "config/value/write"
    key_path: str
    value: Any
    merge_strategy: Literal["replace", "upsert"] = "replace"

    @property
    def edits(self) -> tuple[ConfigEdit, ...]:
        return (ConfigEdit(self.key_path, self.value, self.merge_strategy),)


class ConfigBatchWrite(ConfigWrite, kw_only=True):
    method = "config/batchWrite"
    edits: tuple[ConfigEdit, ...]


class Feature(WireStruct):
    name: str
    description: str
    display_name: str
    enabled: bool
    default_enabled: bool
    stage: Literal["beta"] = "beta"  # Codex's terminal offers only these in /experimental.


class FeatureList(Request[Page[Feature]]):
    method = "experimentalFeature/list"
    thread_id: str | None = None


class Enablement(WireStruct):
    enablement: dict[str, bool]


class FeaturesSet(Request[Enablement]):
    """For this client's turns, until it leaves."""

    method = "experimentalFeature/enablement/set"
    enablement: dict[str, bool]


class Bounds(WireStruct):
    allowed_sandbox_modes: tuple[str, ...]
    allowed_approval_policies: tuple[str, ...]
    allowed_approvals_reviewers: tuple[str, ...]


class RequirementsResult(WireStruct):
    requirements: Bounds | None


class RequirementsRead(Request[RequirementsResult]):
    method = "configRequirements/read"


class PermissionProfile(WireStruct):
    id: str
    allowed: bool


class PermissionProfileList(Request[Page[PermissionProfile]]):
    method = "permissionProfile/list"
    cwd: str | None = None


class EffortOption(WireStruct):
    reasoning_effort: Effort
    description: str = ""


class ListedModel(WireStruct):
    id: str
    model: str
    display_name: str
    description: str
    is_default: bool
    default_reasoning_effort: Effort
    supported_reasoning_efforts: tuple[EffortOption, ...]
    model_provider: str  # Ours
    hidden: bool = False


class ModelPage(WireStruct):
    data: tuple[ListedModel, ...]
    problems: tuple[str, ...]  # Ours: why a provider's models may be missing.
    next_cursor: str | None = None


class ModelList(Request[ModelPage]):
    method = "model/list"
    # Ours: those that a thread is using, if not the configured ones.
    model_provider: str | None = None
    model: str | None = None
    all_providers: bool = False  # Ours: also those of every other provider that is set up.


class ShownGrant(WireStruct):
    """What one of a project's files would widen or run."""

    file: str
    lines: tuple[str, ...]


class TrustRequest(WireStruct):
    folder: str
    changed: bool  # The folder is trusted, but these grants are new.
    grants: tuple[ShownGrant, ...]
    remote: str | None = None  # The project that the answer also covers, as HOST:FOLDER.


class ProviderOffer(WireStruct):
    id: str
    name: str
    key_variable: str


class FrontEndSetup(WireStruct):
    trust: TrustRequest | None
    providers: tuple[ProviderOffer, ...]  # Those that take a key, while no provider is usable.
    terminal: Terminal
    hide_reasoning: bool


class SetupRead(Request[FrontEndSetup]):
    """Ours."""

    method = "setup/read"
    cwd: str | None = None


class TrustSave(Request[Empty]):
    """Ours: the user said yes to exactly this."""

    method = "setup/trust/save"
    shown: TrustRequest


class ProviderSave(Request[Empty]):
    """Ours: makes it the user's default. A local server must be running."""

    method = "setup/provider/save"
    provider: str
    key: str | None = None


class ListedSetting(WireStruct):
    key: str
    value: str
    choices: tuple[str, ...]  # Empty for a number.
    origin: str | None  # The file, variable or flag that sets it.


class SettingsList(Request[Page[ListedSetting]]):
    """Ours: each setting that is a switch, a choice or a number. None of those is a secret."""

    method = "setup/settings/list"
    cwd: str | None = None


class Branch(WireStruct):
    name: str | None  # With no branch, the start of the commit's id. Unset outside a repository.


class BranchRead(Request[Branch]):
    """Ours."""

    method = "git/branch/read"
    cwd: str
    thread_id: str | None = None  # If it is on another machine, its folder there is meant.


class FilesList(Request[Page[str]]):
    """Ours: the files under a folder, by their paths from there."""

    method = "files/list"
    cwd: str
    thread_id: str | None = None  # If it is on another machine, its folder there is meant.


def settings_updated(thread_id: str, now: ThreadSettings) -> SettingsUpdated:
    updated = UpdatedSettings(
        now.model,
        now.model_provider,
        now.reasoning_effort,
        now.cwd,
        known_policy(now.approval_policy),
        now.approvals_reviewer,
        now.sandbox,
        profile_of(now.sandbox),
        CollaborationMode(now.mode, ModeSettings(now.model, now.reasoning_effort)),
        now.model_context_window,
    )
    return SettingsUpdated(thread_id, updated)


def profile_of(sandbox: SandboxPolicy) -> ProfileName:
    return ProfileName(_PROFILES[MODES[sandbox.type]])


def known_policy(approval_policy: Any) -> Any:
    """Codex's protocol has no "on-failure"."""
    return "on-request" if approval_policy == "on-failure" else approval_policy


def configuration(settings: Settings, with_layers: bool, version: str) -> Configuration:
    """`version` is that of the user's config.toml."""
    config = {key: msgspec.to_builtins(getattr(settings.config, key)) for key in _PUBLIC_SETTINGS}
    config["approval_policy"] = known_policy(config["approval_policy"])
    sources = {key: at for key, at in settings.origins.items() if key.partition(".")[0] in config}

    def layer(source: str) -> ConfigLayer:
        keys = (key.partition(".")[0] for key, at in sources.items() if at == source)
        found = origin(source, settings, version)
        return ConfigLayer(found.name, found.version, config={key: config[key] for key in keys})

    origins = {key: origin(source, settings, version) for key, source in sources.items()}
    return Configuration(
        config, origins, tuple(map(layer, settings.sources)) if with_layers else None
    )


def bounds(required: Requirements) -> Bounds | None:
    if required == Requirements():
        return None
    policies = tuple(p for p in required.allowed_approval_policies if known_policy(p) == p)
    return Bounds(required.allowed_sandbox_modes, policies, required.allowed_approvals_reviewers)


def origin(source: str, settings: Settings, version: str) -> ConfigOrigin:
    is_writable = source == str(settings.caller.config_file)
    return ConfigOrigin(_named(source, settings), version if is_writable else "")


def _named(source: str, settings: Settings) -> dict[str, str]:
    folder = Path(source).parent
    if folder in settings.project_folders:
        return {"type": "project", "dotCodexFolder": str(folder)}
    kind = {settings.caller.home: "user", settings.system_folder: "system"}.get(folder)
    return {"type": kind, "file": source} if kind else {"type": "sessionFlags"}
