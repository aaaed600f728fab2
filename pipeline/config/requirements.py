"""An administrator's requirements as a layer. What triode cannot enforce in them is refused."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, get_args

import msgspec
from msgspec.structs import replace

from triode.pipeline.config.choices import ApprovalPolicy, SandboxMode
from triode.pipeline.config.keys import (
    GIVEN,
    ConfigError,
    Key,
    Table,
    heading,
    join_key,
    leaves,
    show,
)
from triode.pipeline.config.layers import Layer, make_layer
from triode.pipeline.config.schema import Config, Reviewer, WebSearch
from triode.pipeline.config.settings import Caller, Requirements
from triode.pipeline.config.validation import is_known, unknown_key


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
        problem = f"{heading(origin)}{file} does not allow {join_key(key)} = {show(asked)}."
        if origin == GIVEN:
            raise ConfigError(f"{problem} It allows {', '.join(map(show, allowed))}.")
        values[key] = allowed[0]
        if origin:
            warnings.append(f"{problem} Using {show(allowed[0])}.")
    layer = make_layer(str(file), values.items(), file.parent, replace(caller, strict_config=True))
    return Layer(layer.source, layer.values, (*layer.warnings, *warnings))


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
