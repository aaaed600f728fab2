"""An administrator's requirements and Codex's permission profiles, each turned into a layer.

What triode cannot enforce in either is refused.
"""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, get_args

import msgspec
from msgspec.structs import replace

from triode.pipeline.config.choices import ApprovalPolicy, SandboxMode
from triode.pipeline.config.keys import ConfigError, Key, Table, join_key, leaves, show
from triode.pipeline.config.layers import GIVEN, Layer, make_layer, resolve
from triode.pipeline.config.schema import Config, Reviewer, WebSearch
from triode.pipeline.config.settings import Caller, Requirements
from triode.pipeline.config.validation import is_known, unknown_key
from triode.pipeline.paths import PROTECTED_NAMES

BUILT_IN_PROFILES = {
    ":read-only": "read-only",
    ":workspace": "workspace-write",
    ":danger-full-access": "danger-full-access",
}
_WORKSPACE = (":workspace_roots", ":project_roots")
_WRITABLE = ("sandbox_workspace_write", "writable_roots")
_DENIED = ("sandbox", "deny_read")


def parse_requirements(source: str, table: Table) -> Requirements:
    for key, value in leaves(table):
        if not is_known(Requirements, source, key, value):
            problem = unknown_key(Requirements, source, key)
            raise ConfigError(f"{problem} triode does not run with a bound that it cannot enforce.")
    return msgspec.convert(table, Requirements)


def bounding_layer(
    file: Path, required: Requirements, config: Config, origins: dict[str, str], caller: Caller
) -> Layer:
    """The top layer, which enforces the administrator's requirements.

    A value from a file is lowered to the nearest allowed one, with a warning. A flag that is out of
    bounds is an error.
    """
    values: dict[Key, Any] = {
        ("sandbox", "deny_read"): required.permissions.filesystem.deny_read,
        ("network", "deny"): required.network_proxy.denied_domains,
    }
    if "network.allow" not in origins:
        values["network", "allow"] = required.network_proxy.allowed_domains
    values = {key: value for key, value in values.items() if value}
    values |= leaves(required.model_providers, ("model_providers",))
    values |= leaves(msgspec.json.decode(msgspec.json.encode(required.hooks)), ("hooks",))
    warnings = []
    for key, asked, allowed in _violations(required, config):
        origin = origins.get(join_key(key))
        problem = f"{origin}: {file} does not allow {join_key(key)} = {show(asked)}."
        if origin == GIVEN:
            raise ConfigError(f"{problem} It allows {', '.join(map(show, allowed))}.")
        values[key] = allowed[0]
        if origin:
            warnings.append(f"{problem} Using {show(allowed[0])}.")
    layer = make_layer(str(file), values.items(), file.parent, replace(caller, strict_config=True))
    return Layer(layer.source, layer.values, (*layer.warnings, *warnings))


def profile_layer(source: str, name: str, profiles: Table, caller: Caller) -> Layer:
    """The settings that `default_permissions = name` stands for."""
    base, entries = _inherited(source, name, profiles)
    source = f"{source} (permissions {name})"
    if base is None and entries.get(("filesystem", ":root")) != "read":
        raise ConfigError(
            f"{source}: triode cannot limit reading to listed paths. "
            'Add extends = ":read-only" or ":workspace", and deny what must stay unread.'
        )
    access = _path_access(source, entries, caller)
    mode = base or "read-only"
    if mode == "read-only" and access.get(caller.cwd) == "write":
        mode = "workspace-write"
    values = {("sandbox_mode",): mode} | _paths(source, access, mode, caller.cwd)
    return make_layer(source, (values | _network(source, entries)).items(), caller.cwd, caller)


def _violations(required: Requirements, config: Config) -> Iterator[tuple[Key, Any, Sequence[Any]]]:
    """Each setting that is out of bounds, its value, and the allowed values, best first."""
    for key, allowed in _choices(required, config).items():
        asked: Any = config
        for part in key:
            asked = getattr(asked, part)
        if asked not in allowed:
            yield key, asked, allowed


def _choices(required: Requirements, config: Config) -> dict[Key, Sequence[Any]]:
    modes = set(required.allowed_sandbox_modes)
    if not required.may_leave_sandbox:
        modes = modes - {"danger-full-access"} or {"read-only"}
    searches = {"disabled", *required.allowed_web_search_modes}
    choices: dict[Key, Sequence[Any]] = {
        ("sandbox_mode",): _nearest_first(SandboxMode, modes, config.sandbox_mode),
        ("approval_policy",): _nearest_first(
            ApprovalPolicy, set(required.allowed_approval_policies), config.approval_policy
        ),
        ("approvals_reviewer",): _nearest_first(
            Reviewer, set(required.allowed_approvals_reviewers), config.approvals_reviewer
        ),
        ("web_search",): _nearest_first(WebSearch, searches, config.web_search),
    }
    if not required.may_grant_hosts:
        choices["sandbox_workspace_write", "network_access"] = [False]
        choices["network", "allow"] = [required.hosts_within(config.network.allow)]
    if required.model_provider:
        choices["model_provider",] = [required.model_provider]
        choices["oss",] = [False]
    return choices


def _nearest_first(kind: Any, allowed: set[Any], asked: str) -> list[str]:
    """The allowed values of a type that lists them strictest first: stricter ones, then wider."""
    order = get_args(kind)
    place = order.index(asked)
    return [value for value in order[place::-1] + order[place + 1 :] if value in allowed]


def _inherited(source: str, name: Any, profiles: Table) -> tuple[str | None, dict[Key, Any]]:
    """The mode at the end of a chain of `extends`, and the entries along it."""
    entries: dict[Key, Any] = {}
    unvisited = dict(profiles)
    while name is not None and str(name) not in BUILT_IN_PROFILES:
        if str(name) not in unvisited:
            choices = ", ".join([*BUILT_IN_PROFILES, *unvisited])
            raise ConfigError(f"{source}: permissions {show(name)} must be one of {choices}.")
        own = dict(leaves(unvisited.pop(name)))
        name = own.pop(("extends",), None)
        entries = own | entries
    return BUILT_IN_PROFILES.get(name), entries


def _path_access(source: str, entries: dict[Key, Any], caller: Caller) -> dict[Path, str]:
    access = {}
    for key, value in entries.items():
        match key, value:
            case ("description",) | ("network", *_) | ("filesystem", "glob_scan_max_depth"), _:
                pass
            case ("filesystem", ":root" | ":minimal"), "read":
                pass
            case ("filesystem", ":tmpdir" | ":slash_tmp"), "write":
                pass
            case ("filesystem", root, *below), "read" | "write" | "deny" | "none" if (
                root in _WORKSPACE or root.startswith(("/", "~/"))
            ) and not set("*?[") & set("".join(key)):
                path = "/".join(["." if root in _WORKSPACE else root, *below])
                access[Path(resolve(path, caller.cwd, caller))] = value
            case _:
                raise _refusal(source, join_key(key), value)
    return access


def _paths(source: str, access: dict[Path, str], mode: str, cwd: Path) -> dict[Key, Any]:
    writable = [path for path, level in access.items() if level == "write" and path != cwd]
    roots = [cwd, *writable] if mode != "read-only" else []
    for path, level in access.items():
        is_protected = path.parent == cwd and path.name in PROTECTED_NAMES
        if level == "read" and not is_protected and any(map(path.is_relative_to, roots)):
            raise _refusal(source, f"{path}, inside a writable folder,", level)
    denied = [path for path, level in access.items() if level in ("deny", "none")]
    lists = {_WRITABLE: writable, _DENIED: denied}
    return {key: list(map(str, paths)) for key, paths in lists.items() if paths}


def _network(source: str, entries: dict[Key, Any]) -> dict[Key, Any]:
    lists: dict[Key, Any] = {}
    for key, value in entries.items():
        match key, value:
            case ("network", "domains", host), "allow" | "deny":
                lists.setdefault(("network", value), []).append(host)
            case ("network", "enabled" | "allow_local_binding"), bool():
                pass
            case ("network", *_), _ if (key[1:], value) != (("mode",), "full"):
                raise _refusal(source, join_key(key), value)
    enabled = entries.get(("network", "enabled"), False)
    if not enabled:
        lists.pop(("network", "allow"), None)
    return lists | {("sandbox_workspace_write", "network_access"): enabled and not lists}


def _refusal(source: str, what: str, value: object) -> ConfigError:
    return ConfigError(
        f"{source}: triode cannot enforce {what} = {show(value)}. "
        "Remove it, or choose other permissions."
    )
