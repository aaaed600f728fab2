"""Which of a session's settings go to its executor. Only listed ones do, so no key can."""

import os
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
    *("sandbox.image", "sandbox.workdir"),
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
            overrides[f"sandbox.{name}"] = [_moved(path, settings) for path in paths]
    if environment.image:
        overrides["sandbox.image"] = environment.image
    # These are about providers, servers and hooks, which stay here and may hold secrets.
    bounds = replace(
        settings.requirements, model_provider=None, model_providers={}, hooks={}, mcp_servers=None
    )
    rules = replace(rules, warnings=())
    return Brief(cwd, overrides, rules, bounds, settings.read_only_reason, is_small_model)


def _moved(path: str, settings: Settings) -> str:
    """A path in the project or the home means the same one in the other machine's."""
    home = settings.caller.user_home
    if Path(path).is_relative_to(settings.project) and not home.is_relative_to(settings.project):
        return os.path.relpath(path, settings.project)
    return f"~/{os.path.relpath(path, home)}" if Path(path).is_relative_to(home) else path
