"""Which of a session's settings go to its executor. Only listed ones do, so no key can."""

import os
from collections.abc import Iterator
from functools import reduce
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from triode.actors.ssh.messages import Brief
from triode.pipeline.config.schema import Environment
from triode.pipeline.config.settings import Settings
from triode.pipeline.policy.rules import Rules

# What the user is shown must be what holds, so the other machine's config cannot change these.
_ALWAYS = ("sandbox_mode", "approval_policy", "approvals_reviewer", "headless")
# These go only if something has set them. A table stands for each of its keys.
_IF_SET = (
    *("network.allow", "network.deny", "sandbox_workspace_write.network_access", "undo"),
    *("shell_environment_policy.inherit", "shell_environment_policy.exclude"),
    *("shell_environment_policy.include_only", "shell_environment_policy.pass_through"),
    *("allow_login_shell", "max_parallel_tools", "max_check_time", "project_facts"),
    *("project_doc_max_bytes", "project_doc_fallback_filenames"),
    *("shell_environment_policy.ignore_default_excludes", "redaction", "project_root_markers"),
    *("sandbox.image", "sandbox.workdir", "sandbox.glob_skips"),
)
_DENIALS = ("deny_read", "deny_write")


def brief_for(
    settings: Settings, environment: Environment, rules: Rules, is_small_model: bool
) -> Brief:
    config, cwd = settings.config, environment.cwd or "~"
    chosen = (key for key in settings.origins if key in _IF_SET or key.partition(".")[0] in _IF_SET)
    overrides: dict[str, Any] = {
        key: msgspec.to_builtins(reduce(getattr, key.split("."), config))
        for key in (*_ALWAYS, *chosen)
    }
    filters = config.shell_environment_policy.filters
    overrides |= {"shell_environment_policy.filters": filters} if filters else {}
    for name in _DENIALS:
        if paths := getattr(config.sandbox, name):
            overrides[f"sandbox.{name}"] = [
                each for path in paths for each in _meant(path, settings)
            ]
    if environment.image:
        overrides["sandbox.image"] = environment.image
    # These are about providers, servers and hooks, which stay here and may hold secrets.
    bounds = replace(
        settings.requirements, model_provider=None, model_providers={}, hooks={}, mcp_servers=None
    )
    rules = replace(rules, warnings=())
    is_untrusted = settings.trust == "untrusted"
    return Brief(
        cwd, overrides, rules, bounds, settings.read_only_reason, is_small_model, is_untrusted
    )


def _meant(denied: str, settings: Settings) -> Iterator[str]:
    """All that a denial may mean there: itself, and the same place in that project and home."""
    path, home = settings.caller.locate(denied), settings.caller.user_home
    yield denied
    if not (os.path.isabs(denied) or denied.startswith("~/")):
        return
    if path.is_relative_to(settings.project) and not home.is_relative_to(settings.project):
        yield Path(os.path.relpath(path, settings.project)).as_posix()
    if path.is_relative_to(home):
        yield f"~/{path.relative_to(home).as_posix()}"
