"""Hooks as they are written, in config.toml and in hooks.json."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, field


class Handler(Struct, frozen=True, kw_only=True, rename="camel"):
    type: str = "command"
    command: str = ""
    # With these, `command` is a program, and no shell interprets either.
    args: tuple[str, ...] | None = None
    condition: str | None = field(default=None, name="if")
    shell: str = "bash"
    env: dict[str, str] = {}
    sandbox: bool = True
    timeout: Annotated[float, Meta(ge=0, le=10**9)] = 600
    on_failure: Literal["block", "continue", "allow"] | None = None
    status_message: str | None = None
    in_background: bool = field(default=False, name="async")


class HookGroup(Struct, frozen=True, kw_only=True):
    matcher: str | None = None
    hooks: tuple[Handler, ...]
    source: str = ""  # Set by whoever reads it, since the hooks of all layers add up.


# The groups of each event. They stay as written until `hooks_in` reads them, because converting
# them to `HookGroup` drops the fields that it does not have.
HookTable = dict[str, tuple[dict[str, Any], ...]]
