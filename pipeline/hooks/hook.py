"""Hooks as they are read from their files, when each applies, and what it is given."""

import os
import re
import shlex
import sys
from collections.abc import Iterable, Iterator, Mapping
from hashlib import sha256
from pathlib import Path
from typing import Any, Literal, get_args

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from triode.pipeline.config.keys import ConfigError, Table, leaves, show
from triode.pipeline.config.schema import Handler, HookGroup, HookTable
from triode.pipeline.config.settings import Settings
from triode.pipeline.config.trust import FileGrant
from triode.pipeline.errors import TriodeError
from triode.pipeline.models.built_in import BUILT_IN
from triode.pipeline.patch.edits import ApplyPatch, EditFile, WriteFile, as_patch_text
from triode.pipeline.reading import ReadFile

Event = Literal[
    "SessionStart",
    "UserPromptSubmit",
    "PreToolUse",
    "PermissionRequest",
    "PostToolUse",
    "PreCompact",
    "PostCompact",
    "SubagentStart",
    "SubagentStop",
    "Stop",
    "Interrupt",
    "SessionEnd",
]
Owner = Literal["system", "user", "project"]
# The longest timeout for hooks that run while a turn is interrupted or a session ends.
MAX_SHUTDOWN_SECONDS = 3
# The source of the hook that stands for the `notify` setting.
NOTIFY = "notify"

_EVENTS: dict[str, Event] = {name.lower(): name for name in get_args(Event)}
_TOOL_EVENTS = ("PreToolUse", "PermissionRequest", "PostToolUse")
_DECIDING_EVENTS = ("PreToolUse", "PermissionRequest", "UserPromptSubmit")
_PLACEHOLDER = r"\$\{(CLAUDE_PROJECT_DIR|(?:CLAUDE_)?PLUGIN_(?:ROOT|DATA)|TRIODE_HOOK_DATA)\}"
# Fields that only describe a hook, or that are meant for another operating system.
_DESCRIPTIVE_FIELD = r"description|comments?|name|id|version|command_?[wW]indows|(_|//|#|\$).*"
# Fields of other agents. A hook runs the same program without them, and at least as often.
_WITHOUT_EFFECT = ("once", "additionalContextLimit")


# For each tool: the names that match it, and the argument that hooks see as `command`. Hooks are
# given the first name.
_KNOWN_AS = {
    "exec_command": (("Bash",), "cmd"),
    # What is typed into a shell must not get past a hook that guards commands.
    "write_stdin": (("Bash",), "chars"),
    "apply_patch": (("apply_patch", "Edit", "Write"), "input"),
}


class Hook(Struct, frozen=True):
    """One command to run at one event, with the file that defines it."""

    event: Event
    matcher: str | None
    handler: Handler
    source: str
    owner: Owner
    key: str
    # A project's hook is approved together with the rest of its file.
    definition: FileGrant | None = None
    # Why it is not run. It then fails each time, so that a guard still blocks.
    refusal: str | None = None

    def __str__(self) -> str:
        kind = "notify program" if self.source == NOTIFY else f"{self.event} hook"
        return f"{kind} `{self.line[:200] or self.handler.type}`"

    @property
    def line(self) -> str:
        """What it runs, as a shell would spell it."""
        command, args = self.handler.command, self.handler.args
        return command if args is None else shlex.join([command, *args])

    @property
    def summary(self) -> str:
        """All that decides what runs, for the user to approve."""
        handler = self.handler
        return (
            f"{self.event} {show(self.matcher or '*')} runs {show(handler.command)}"
            + (f" with the arguments {show(handler.args)}" if handler.args is not None else "")
            + (f" with {show(handler.env)}" if handler.env else "")
            + (f" if {show(handler.condition)}" if handler.condition else "")
            + ("" if handler.sandbox else " OUTSIDE the sandbox")
        )

    @property
    def is_guard(self) -> bool:
        """Whether something would get through if it did not run."""
        return self.blocks_on_failure and not self.handler.in_background

    @property
    def decides(self) -> bool:
        """Whether an edit of its script could change what the model may do."""
        return self.is_guard or self.event in ("PreToolUse", "PermissionRequest")

    @property
    def is_awaited(self) -> bool:
        """Whether a running turn waits for it."""
        after_turn = self.event in ("Interrupt", "SessionEnd") or self.source == NOTIFY
        return not (after_turn or self.handler.in_background)

    def argv(self, variables: Mapping[str, str]) -> list[str] | None:
        """The program and its arguments, with path placeholders filled in.

        None for a shell line.
        """
        if self.handler.args is None:
            return None
        return [
            re.sub(_PLACEHOLDER, lambda found: variables.get(found[1], found[0]), word)
            for word in (self.handler.command, *self.handler.args)
        ]

    @property
    def place(self) -> str:
        """Its position in its file, as `EVENT:GROUP:NUMBER`."""
        return self.key.removeprefix(f"{self.source}:")

    @property
    def event_name(self) -> str:
        """The event's name as the protocol spells it."""
        return self.event[0].lower() + self.event[1:]

    @property
    def seconds(self) -> float:
        seconds = max(self.handler.timeout, 1)
        return (
            min(seconds, MAX_SHUTDOWN_SECONDS)
            if self.event in ("Interrupt", "SessionEnd")
            else seconds
        )

    @property
    def blocks_on_failure(self) -> bool:
        if self.handler.on_failure is None:
            return self.event == "PreToolUse"
        return self.handler.on_failure == "block"

    def matches(self, names: Iterable[str] | None) -> bool:
        """`names` is None for an event that has nothing to match."""
        matcher = (self.matcher or "").strip()
        if names is None or matcher in ("", "*"):
            return True
        if "mcp__" in matcher and "[" not in matcher:  # Claude Code keeps hyphens in these names.
            matcher = matcher.replace("-", "_")
        # A guard written for `bash` or `Edit, Write` must not silently fail to match.
        if re.fullmatch(r"[\w|, ]+", matcher):
            listed = re.findall(r"\w+", matcher.casefold())
            return any(name.casefold() in listed for name in names)
        return any(re.search(matcher, name, re.IGNORECASE) for name in names)


def table_in(file: Table, source: str) -> HookTable:
    """The hooks of a JSON file.

    An unknown top-level field could apply to all of them, so it is copied into each group and
    reported there.
    """
    if misplaced := next(filter(_event_named, file), None):
        raise ConfigError(f'{source}: {misplaced} must be inside "hooks".')
    unknown = _unknown(file, ["hooks"])
    if unknown and "hooks" not in file:
        raise ConfigError(f'{source} has {show(unknown[0])}, but hooks must be inside "hooks".')
    table: HookTable = _converted(file.get("hooks") or {}, HookTable, f'{source}: "hooks"')
    beside = {f"{name} (at the top of the file)": None for name in unknown}
    return {event: tuple(group | beside for group in groups) for event, groups in table.items()}


def hooks_in(table: HookTable, source: str, owner: Owner) -> tuple[list[Hook], list[str]]:
    """The hooks of one file, and a warning for all that triode cannot honour.

    A guard that is refused stays in the list.
    """
    hooks, warnings, lines = [], [], []
    for name, groups in table.items():
        if (event := _event_named(name)) is None:
            warnings.append(f"{source}: skipped the hooks for {show(name)}, which is no event.")
        for hook, unknown in _read_groups(groups, event or "Stop", source, owner, name, warnings):
            lines.append(name + hook.summary.removeprefix(hook.event))
            if event is None:
                continue
            if why := _refusal(hook, [each for each in unknown if each not in _WITHOUT_EFFECT]):
                effect = " What it guards is blocked until that is fixed." * hook.is_guard
                warnings.append(f"{source}: refused the {hook}: {why}{effect}")
                hooks += [replace(hook, refusal=f"{why} See {source}.")] * hook.is_guard
            else:
                warnings += (f"{source}: {show(n)} has no effect on the {hook}." for n in unknown)
                hooks.append(hook)
    definition = FileGrant(Path(source), tuple(lines)) if owner == "project" else None
    return [replace(hook, definition=definition) for hook in hooks], warnings


def switched_off(config: Table) -> Iterator[tuple[Path, str]]:
    """The file and `Hook.place` of each hook that Codex's `hooks.state` table disables."""
    for key, value in leaves(config):
        match key, value:
            case ("hooks", "state", hook, "enabled"), False if hook.count(":") >= 3:
                file, event, group, number = hook.rsplit(":", 3)
                yield Path(file), f"{_event_named(event)}:{group}:{number}"


def hook_environment(settings: Settings) -> dict[str, str]:
    """The environment of an unsandboxed hook: the caller's, without providers' keys."""
    keys = {
        "TRIODE_API_KEY",
        *(name for known in BUILT_IN.values() for name in known.key_variables),
    }
    for provider in settings.config.model_providers.values():
        keys.update(provider.secret_variables)
    return {
        name: value
        for name, value in settings.caller.env.items()
        if name not in keys and not name.startswith("TRIODE_MODEL_PROVIDERS")
    }


def data_folder_of(source: str, home: Path, sandboxed: bool) -> Path:
    """The folder that the hooks of one file or plugin may write.

    Runs outside the sandbox get another, so that they never read what a sandboxed run has left.
    """
    digest = sha256(os.fsencode(source)).hexdigest()[:12]
    name = f"{re.sub(r'[^A-Za-z0-9]+', '-', source)[-40:].strip('-')}-{digest}"
    return home / "hook-data" / (name if sandboxed else f"{name}-outside")


def path_variables(project: Path, data: Path) -> dict[str, str]:
    names = ("TRIODE_HOOK_DATA", "PLUGIN_DATA", "CLAUDE_PLUGIN_DATA")
    return {"CLAUDE_PROJECT_DIR": str(project), **dict.fromkeys(names, str(data))}


class HookToolCall(Struct, frozen=True):
    """A tool call as hooks see it, under the names that Codex and Claude Code use."""

    names: tuple[str, ...]
    input: dict[str, Any]


def hook_tool_call(tool: str, arguments: object) -> HookToolCall:
    values = msgspec.to_builtins(arguments)
    match arguments:
        case EditFile() | WriteFile():
            names = (*_KNOWN_AS["apply_patch"][0], tool)
            return HookToolCall(names, {"command": as_patch_text(arguments), **values})
        case ApplyPatch():
            tool = "apply_patch"  # A hook may have made a patch of an edit.
        case ReadFile():
            return HookToolCall(("Read", tool), values)
    names, text_field = _KNOWN_AS.get(tool, ((), ""))
    if not values.get(text_field):
        return HookToolCall((tool,), values)
    command = values.pop(text_field)
    return HookToolCall((*names, tool), {"command": command, **values})


def rewritten(tool: str, arguments: object, updated: dict[str, Any]) -> object:
    """A call's arguments after a hook's update. A built-in tool keeps those that the hook omits."""
    if isinstance(arguments, dict):
        return updated
    if isinstance(arguments, EditFile | WriteFile):
        patch = as_patch_text(arguments)
        if updated.get("command", patch) != patch:
            tool, arguments = "apply_patch", ApplyPatch(patch)
    text_field = _KNOWN_AS.get(tool, ((), "command"))[1]
    changes = {text_field if name == "command" else name: value for name, value in updated.items()}
    try:
        return msgspec.convert(msgspec.to_builtins(arguments) | changes, type(arguments))
    except msgspec.ValidationError as error:
        raise TriodeError(f"A hook rewrote the call into one that is not valid: {error}.") from None


def _event_named(name: str) -> Event | None:
    return _EVENTS.get(name.lower().replace("_", ""))


def _read_groups(
    groups: Iterable[Table], event: Event, source: str, owner: Owner, name: str, warnings: list[str]
) -> Iterator[tuple[Hook, list[str]]]:
    """Each hook, with the fields of it and of its group that triode does not know.

    A malformed one adds to `warnings`, or raises if it may be meant to block something.
    """

    def skip(error: ConfigError, written: object) -> None:
        if event in _DECIDING_EVENTS or '"onFailure"' in show(written):
            raise error
        warnings.append(f"Hook skipped: {error}")

    for place, written in enumerate(groups):
        what = f"{source}: a group of {show(name)}"
        try:
            group = _converted(written | {"hooks": []}, HookGroup, what)
            _check_matcher(group.matcher, source)
            handlers = _converted(written.get("hooks"), list[Any], f'{what}: "hooks"')
        except ConfigError as error:
            skip(error, written)
            continue
        of_group = _unknown(written, HookGroup.__struct_encode_fields__)
        for number, each in enumerate(handlers):
            try:
                handler = _converted(each, Handler, f"{source}: a hook of {show(name)}")
            except ConfigError as error:
                skip(error, each)
                continue
            own_line = each.get("commandWindows") or each.get("command_windows")
            if sys.platform == "win32" and isinstance(own_line, str) and handler.args is None:
                handler = replace(handler, command=own_line)
            key = f"{source}:{event}:{place}:{number}"
            own = _unknown(each, Handler.__struct_encode_fields__)
            yield Hook(event, group.matcher, handler, source, owner, key), of_group + own


def _unknown(written: Table, known: Iterable[str]) -> list[str]:
    return [
        name for name in written if name not in known and not re.fullmatch(_DESCRIPTIVE_FIELD, name)
    ]


def _refusal(hook: Hook, unknown: list[str]) -> str | None:
    handler = hook.handler
    if handler.type != "command":
        return f"its type is {show(handler.type)}, and triode runs only commands."
    if unknown:
        names = ", ".join(map(show, unknown))
        return f"triode does not know the field {names}, which could change what runs."
    if not handler.command.strip():
        return "it has no command."
    if handler.shell != "bash" and handler.args is None:
        return f"triode cannot run it in the shell {show(handler.shell)}. Name that with `args`."
    if handler.condition and hook.event not in _TOOL_EVENTS:
        return f"`if` is matched against a tool call, and {hook.event} has none."
    if "\0" in "".join([hook.line, *handler.env, *handler.env.values()]):
        return "it holds a NUL character."
    if not all(name and "=" not in name for name in handler.env):
        return "a name in its `env` is empty or holds `=`."
    return None


def _converted(value: object, kind: Any, what: str) -> Any:
    try:
        return msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        raise ConfigError(f"{what} is not valid: {error}.") from None


def _check_matcher(matcher: str | None, source: str) -> None:
    pattern = (matcher or "").strip()
    try:
        re.compile("" if pattern == "*" else pattern)
    except re.error as error:
        raise ConfigError(f"{source}: the matcher {show(matcher)} is not valid: {error}.") from None
