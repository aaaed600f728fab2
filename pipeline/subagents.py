"""Sub-agents as data: their roles, their paths in the tree, and the messages between them.

A path names each agent: `/root` is the user's thread, and `/root/a/b` is a child of `/root/a`.
"""

import itertools
import re
from collections.abc import Container, Iterable, Sequence
from pathlib import Path
from typing import Any, Literal

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from triode.pipeline.config.choices import SandboxMode
from triode.pipeline.config.codex import effort_named
from triode.pipeline.config.keys import ConfigError, Key, Table, join_key, leaves
from triode.pipeline.config.schema import Effort, WebSearch
from triode.pipeline.config.settings import Settings
from triode.pipeline.config.validation import is_known, may_restrict
from triode.pipeline.errors import TriodeError
from triode.pipeline.history import Item, Message, Text, from_model
from triode.pipeline.modes import held_read_only
from triode.pipeline.prompt.notes import note
from triode.pipeline.protocol import items, questions
from triode.pipeline.protocol.extensions import ROOT, AgentSummary

_SUB_AGENT_INSTRUCTIONS = """\
You are the sub-agent {path}, working for {parent}. Your final answer goes to it, not to the \
user, and is all that it sees of your work, so make it complete and brief. Your background \
commands end when you answer."""
_COSMETIC_KEYS = {"nickname_candidates", "color"}


_MAX_ACTIVITY_CHARS = 200


class Role(Struct, frozen=True, omit_defaults=True):
    """What a sub-agent is for. It can only take rights away. The fields are its file's keys."""

    name: str
    description: str = ""
    developer_instructions: str = ""
    model: str | None = None
    model_reasoning_effort: Effort | None = None
    sandbox_mode: SandboxMode | None = None
    web_search: WebSearch | None = None


REVIEWER = Role(
    "reviewer",
    "Read-only. Finds the faults in a change.",
    "Review the change as its most careful maintainer would. Read the code around it and its "
    "callers before you judge. Report only faults that the change brings in and that its author "
    "would fix: wrong results, lost data, security holes, races, broken callers, breaches of the "
    "project's stated rules. Leave out style, praise and guesses. For each, give the file and "
    "line, the input or state that sets it off, and a priority: 0 blocks a release, 1 fix before "
    "merging, 2 fix soon, 3 minor. Finding nothing is a fine result.",
    sandbox_mode="read-only",
)
BUILT_IN_ROLES = (
    Role("default", "Any task."),
    Role(
        "explorer",
        "Read-only. Answers a question about the code.",
        "Find the answer and stop. Cite `path:line` for each claim, and say what you did not find.",
        sandbox_mode="read-only",
    ),
    Role(
        "worker",
        "Makes a well-defined change and checks it.",
        "Others may be editing too: keep to the files that your task needs, and never revert "
        "their work. Report what you changed and how you checked it.",
    ),
    REVIEWER,
    Role(
        "awaiter",
        "Runs a long command and reports how it ended.",
        "Run the command and wait for its end with one long wait. Fix nothing. Report its exit "
        "code and the lines of its output that matter.",
    ),
)


def parse_role(file: Path, table: Table) -> tuple[Role, list[str]]:
    """Also returns notices of bad values, and of the keys that have no effect."""
    known: Table = {}
    notices, table = [], dict(table)
    for name, written in list(table.items()):
        value = effort_named(written) if name == "model_reasoning_effort" else written
        try:
            known |= {name: value} if is_known(Role, str(file), (name,), value) else {}
        except ConfigError as error:
            if name not in ("description", "model", "model_reasoning_effort"):
                raise
            notices.append(f"{error} It is left out.")
            del table[name]
    role = msgspec.convert({"name": file.stem, **known}, Role)
    for key, value in leaves({name: table[name] for name in table if name not in known}):
        if _would_restrict(key, value, role):
            raise ConfigError(f"{file}: a role cannot enforce {join_key(key)}. Remove it.")
    unused = ", ".join(sorted(table.keys() - known.keys() - _COSMETIC_KEYS))
    return role, notices + [f"{file}: no effect in a role: {unused}."] * bool(unused)


def role_named(roles: Iterable[Role], name: str) -> Role:
    by_name = {role.name.casefold(): role for role in roles}
    if role := by_name.get(name.casefold()):
        return role
    names = ", ".join(role.name for role in by_name.values())
    raise ConfigError(f"There is no role {name!r}. The roles are: {names}.")


def child_settings(parent: Settings, users_own: str | None, role: Role, path: str) -> Settings:
    """`users_own` are the developer instructions of the user's thread."""
    place = _SUB_AGENT_INSTRUCTIONS.format(path=path, parent=path.rpartition("/")[0])
    config = replace(
        parent.config,
        model=role.model or parent.config.model,
        model_reasoning_effort=role.model_reasoning_effort or parent.config.model_reasoning_effort,
        developer_instructions="\n\n".join(
            filter(None, [users_own, place, role.developer_instructions])
        ),
        web_search="disabled" if role.web_search == "disabled" else parent.config.web_search,
        collaboration_mode="default",
        personality="none",
    )
    settings = replace(parent, config=config)
    if role.sandbox_mode == "read-only":
        return held_read_only(settings, f"The {role.name} role is read-only. Report the change.")
    if role.sandbox_mode == "workspace-write" and config.sandbox_mode == "danger-full-access":
        return replace(settings, config=replace(config, sandbox_mode="workspace-write"))
    return settings


def task_message(text: str) -> Message:
    """The task for a sub-agent. It has no topic, like a user's message, so compaction keeps it."""
    return Message("user", (Text(text),))


def agent_message(sender: str, text: str) -> Message:
    return note("agent_message", f"From {sender}, an agent, not the user:\n{text}")


def steered_message(path: str) -> Message:
    return note("agent_steered", f"The user wrote to {path} directly, which may change its task.")


def result_message(agent: AgentSummary) -> Message:
    """What a parent is told when its sub-agent's turn ends."""
    return note("agent_result", f"{agent.path} {agent.status}.\n{agent.message}".strip())


def inherited_history(history: Sequence[Item]) -> tuple[Item, ...]:
    """A history up to the step that is under way, whose calls have no results yet."""
    return tuple(itertools.dropwhile(from_model, reversed(history)))[::-1]


class StoredAgent(Struct, frozen=True):
    """All that it takes to load a sub-agent again, besides its transcript."""

    summary: AgentSummary
    role: Role
    unread: tuple[Message, ...] = ()


class StoredAgents(Struct, frozen=True):
    """The stored list of a thread's sub-agents."""

    format: Literal[1]
    members: tuple[StoredAgent, ...]


def parent_of(path: str) -> str:
    return path.rpartition("/")[0]


def child_path(parent: str, name: str, max_depth: int) -> str:
    if parent.count("/") > max_depth:
        raise TriodeError(
            f"Sub-agents nest at most {max_depth} deep (agents.max_depth). Do the task yourself."
        )
    if not re.fullmatch(r"[\w-]{1,40}", name, re.ASCII):
        raise TriodeError("task_name takes 1 to 40 letters, digits, `_` or `-`.")
    return f"{parent}/{name.lower()}"


def find_path(target: str, asker: str, paths: Container[str]) -> str | None:
    """A bare name means a child, or failing that a sibling."""
    name = target.strip().lower()
    meant = (name, f"{asker}/{name}", f"{parent_of(asker)}/{name}", f"/{name}")
    return next((path for path in meant if path == ROOT or path in paths), None)


def activity_line(item: items.ThreadItem) -> str | None:
    """What a sub-agent is doing, in one line for the user."""
    match item:
        case items.CommandExecution(stdin=str(typed)):
            doing = f"typing {typed!r} into" if typed else "waiting for"
            return f"{doing} job {item.process_id}"[:_MAX_ACTIVITY_CHARS]
        case items.CommandExecution():
            return f"$ {item.script[:_MAX_ACTIVITY_CHARS]}"
        case items.FileChange():
            names = ", ".join(Path(change.path).name for change in item.changes)
            return f"editing {names}"[:_MAX_ACTIVITY_CHARS]
        case items.McpToolCall():
            return f"{item.server}.{item.tool}"
        case items.CollabAgentToolCall(tool="wait"):
            return "waiting for mail"
    return None


def attributed_to(path: str, request: Any) -> questions.ServerRequest[Any]:
    """The same request, saying who asks in a field that every client shows."""
    name = items.agent_name(path)
    # A sentence of its own, since what follows may be the words of triode, a hook or a server.
    origin = f"This comes from the sub-agent {name}."
    changes: dict[str, Any] = {
        field: f"{origin} {getattr(request, field)}".rstrip()
        for field in ("reason", "message")
        if hasattr(request, field)
    }
    if isinstance(request, questions.UserInputRequest):
        changes["questions"] = tuple(
            replace(asked, question=f"The sub-agent {name} asks: {asked.question}")
            for asked in request.questions
        )
    asked: questions.ServerRequest[Any] = replace(request, **changes)
    return asked


def _would_restrict(key: Key, value: object, role: Role) -> bool:
    if key == ("sandbox_workspace_write", "network_access") and role.sandbox_mode == "read-only":
        return False
    if key[-1] in ("allow", "writable_roots"):
        return False
    name, is_off = key[-1], value is False
    if key[0] == "mcp_servers":
        return name in ("enabled_tools", "disabled_tools") or (name == "enabled" and is_off)
    is_guard = key[0] in ("hooks", "default_permissions") or (name == "shell_tool" and is_off)
    return is_guard or may_restrict(key, value)
