"""Which settings a project may set freely, which need the user's approval, and which never."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, get_args

from msgspec import Struct

from triode.pipeline.config.choices import SandboxMode
from triode.pipeline.config.keys import ConfigError, Key, join_key, nest, show
from triode.pipeline.config.layers import DENIALS, Layer, combine, file_layer
from triode.pipeline.config.permission_profiles import profile_layer
from triode.pipeline.config.schema import Config, Project
from triode.pipeline.config.settings import Caller
from triode.pipeline.config.validation import STRICTEST, may_restrict

# Each of these could send the user's code or keys elsewhere, or decide trust itself.
USER_ONLY = {
    "model_provider",
    "model_providers",
    "openai_base_url",
    "chatgpt_base_url",
    "oss",
    "local_provider",
    "oss_provider",
    "search_service",
    "voice",
    "environment",
    "environments",
    "notify",
    "bypass_hook_trust",
    "unsandboxed_hooks",
    "otel",
    "telemetry",
    "profile",
    "profiles",
    "projects",
    "project_root_markers",
}
# A key that is not listed here needs approval, so a new setting is safe by default.
_HARMLESS = {
    "model",
    "model_reasoning_effort",
    "model_reasoning_summary",
    "model_verbosity",
    "model_context_window",
    "model_auto_compact_token_limit",
    "instructions",
    "developer_instructions",
    "compact_prompt",
    "personality",
    "plan_mode_reasoning_effort",
    "review_model",
    "project_doc_max_bytes",
    "tool_output_token_limit",
    "max_parallel_tools",
    "hide_agent_reasoning",
    "tui",
}
_LIMITS = {"max_steps", "max_tokens", "max_cost", "max_time", "max_checks", "max_check_time"}
# How a grant describes a script. An approval covers its content under either wording.
RUNS_OUTSIDE, DECIDES = "runs outside the sandbox", "decides on the model's calls"


class FileGrant(Struct, frozen=True):
    """What one file of a project would widen or run. The user approves exactly these lines."""

    file: Path
    lines: tuple[str, ...]

    @property
    def digest(self) -> str:
        from hashlib import sha256

        lines = (
            RUNS_OUTSIDE + line.removeprefix(DECIDES) if line.startswith(DECIDES) else line
            for line in self.lines
        )
        return "sha256:" + sha256(show(sorted(lines)).encode()).hexdigest()

    def is_approved(self, project: Project) -> bool:
        # A worktree or a subfolder can have several digests for one file, with spaces between.
        return not self.lines or self.digest in project.approved.get(str(self.file), "").split()


class TrustQuestion(Struct, frozen=True, kw_only=True):
    """What the user is asked before a project is trusted."""

    folder: Path
    # The folder is trusted already, but these grants are new or have changed.
    changed: bool
    grants: tuple[FileGrant, ...]


def grant_of(layer: Layer) -> FileGrant:
    lines = (f"{join_key(key)} = {show(layer.values[key])}" for key in _widening(layer))
    return FileGrant(Path(layer.source), tuple(lines))


def as_approved(layer: Layer, project: Project, own: Config) -> Layer:
    """A trusted project's layer, less any unapproved widening of the user's `own` settings."""
    withheld = [key for key in _widening(layer) if not _within(key[0], layer.values[key], own)]
    if not withheld or grant_of(layer).is_approved(project):
        return layer
    return layer.without(set(withheld)).warning(
        f"not in use until you approve with `triode trust`: {', '.join(map(join_key, withheld))}."
    )


def restrictions(
    source: str, written: dict[Key, Any], folder: Path, own: Config, caller: Caller
) -> Layer:
    """Those of a project's settings that can only narrow the user's `own`, and so need no trust.

    Each is checked alone, so that a mistake in one does not lift the others.
    """
    values: dict[Key, Any] = {}
    warnings: list[str] = []
    for key, value in _as_plain_settings(source, written, caller, warnings):
        try:
            combine([layer := file_layer(source, [(key, value)], folder, caller)])
        except ConfigError as error:
            warnings += [f"Setting skipped: {error}"] * may_restrict(key, value)
            continue
        for name, checked in layer.values.items():
            if name in DENIALS:
                values[name] = [*values.get(name, ()), *checked]
            elif _narrows(name, checked, own):
                values[name] = checked
                warnings += layer.warnings
    return Layer(source, values, tuple(warnings))


def _as_plain_settings(
    source: str, written: dict[Key, Any], caller: Caller, warnings: list[str]
) -> Iterator[tuple[Key, Any]]:
    """With the other ways to write a restriction turned into plain settings."""
    if name := written.get(("default_permissions",)):
        profiles = nest(written.items()).get("permissions", {})
        try:
            combine([Layer(source, {("permissions",): profiles})])
            yield from profile_layer(source, name, profiles, caller).values.items()
        except ConfigError as error:
            warnings.append(f"Permissions skipped: {error}")
    for key, value in written.items():
        match key, value:
            # As a filter it could replace the user's only "include", which would let all in.
            case ("shell_environment_policy", "filters", pattern), "exclude":
                yield (key[0], "exclude"), [pattern]
            case _ if key[0] not in USER_ONLY and key[0] != "hooks":
                yield key, value


def _narrows(key: Key, value: Any, own: Config) -> bool:
    if key == ("approval_policy",) and own.approval_policy == "never":
        return False  # Asking would let through what is now refused.
    if key == ("shell_environment_policy", "inherit"):
        order = ("none", "core", "all")
        return order.index(value) < order.index(own.shell_environment_policy.inherit)
    return STRICTEST.get(key) == value or _within(key[0], value, own)


def _within(name: str, value: Any, own: Config) -> bool:
    if name == "sandbox_mode":
        modes = get_args(SandboxMode)
        return modes.index(value) <= modes.index(own.sandbox_mode)
    return name in _LIMITS and bool(value <= (getattr(own, name) or value))


def _widening(layer: Layer) -> list[Key]:
    return [
        key
        for key, value in layer.values.items()
        if key[0] not in _HARMLESS and key not in DENIALS and STRICTEST.get(key) != value
    ]
