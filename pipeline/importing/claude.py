"""Claude Code's settings, permissions, hooks and MCP servers, in triode's terms.

Where the two differ, a denial comes over wider and an allowance narrower, or not at all.
"""

import re
import shlex
import sys
from collections.abc import Collection, Mapping
from itertools import takewhile
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from triode.pipeline.config.keys import ConfigError, Key, Table, join_key, leaves, show
from triode.pipeline.config.schema import HookTable, Network
from triode.pipeline.config.validation import fits
from triode.pipeline.hooks.hook import hooks_in
from triode.pipeline.known_secrets import looks_secret
from triode.pipeline.paths import slashed, with_drive
from triode.pipeline.plugins import expanded
from triode.pipeline.policy.rules import WITH_SUBCOMMANDS, propose_prefix
from triode.pipeline.policy.shell import only_reads, plain_commands

_RULE = re.compile(r"([\w*.-]+)(?:\((.*)\))?", re.DOTALL)
_ONLY_A_VARIABLE = re.compile(r"(Bearer )?\$\{(\w+)\}")
_CLAUDES_VARIABLES = re.compile(r"(ANTHROPIC|CLAUDE|DISABLE|ENABLE|OTEL|MCP|MAX|BASH)_")
_EDITING = ("Edit", "Write", "MultiEdit", "NotebookEdit")
_SHELLS = ("Bash", "PowerShell") if sys.platform == "win32" else ("Bash",)
_TOOL_EVENTS = ("PreToolUse", "PermissionRequest", "PostToolUse")
_SANDBOX_LISTS: dict[Key, Key] = {
    ("filesystem", "denyRead"): ("sandbox", "deny_read"),
    ("filesystem", "allowRead"): ("sandbox", "allow_read"),
    ("filesystem", "denyWrite"): ("sandbox", "deny_write"),
    ("filesystem", "allowWrite"): ("sandbox_workspace_write", "writable_roots"),
    ("network", "allowedDomains"): ("network", "allow"),
    ("network", "deniedDomains"): ("network", "deny"),
}
# In these, a glob such as `**/*key*` would hide a library's source or a branch, and break programs.
_PROGRAMS_FOLDERS = ["node_modules", "site-packages", ".git"]
# These say where code and keys are sent, so the user is told how to choose the same.
_SET_UP_BY_HAND = {
    **dict.fromkeys(
        ("ANTHROPIC_BASE_URL", "ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN"),
        "export it in your shell, where triode reads it",
    ),
    "CLAUDE_CODE_USE_BEDROCK": 'set model_provider = "amazon-bedrock"',
    "CLAUDE_CODE_USE_VERTEX": 'set model_provider = "google-vertex"',
    "apiKeyHelper": "set auth.command under [model_providers.anthropic]",
}
_NO_COUNTERPART = "triode has no counterpart"


class Omission(Struct, frozen=True):
    name: str
    why: str
    is_restriction: bool = False


class Translation:
    """Takes Claude Code's servers, then its settings, and collects what stands for them."""

    def __init__(
        self,
        env: Mapping[str, str],
        with_keys: bool,
        folder: Path,
        own_servers: Collection[str] = (),
        is_project: bool = False,
    ) -> None:
        """Relative paths in the settings start at `folder`. `own_servers` are those in triode."""
        self._own_servers = own_servers
        self._is_project = is_project
        self.values: dict[Key, Any] = {}
        self.omissions: list[Omission] = []
        self._env = env
        self._with_keys = with_keys
        self._folder = folder
        self._restricting: list[tuple[list[str], str]] = []
        self._allowing: list[list[str]] = []
        self._may_allow = True
        self._restricted_servers: list[str] = []

    def rules(self) -> list[str]:
        """The lines of a `.rules` file."""
        allowing = [(words, "allow") for words in self._allowing if self._may_allow]
        return list(
            dict.fromkeys(
                f"prefix_rule(pattern={show(words)}, decision={show(decision)})"
                for words, decision in (*self._restricting, *allowing)
            )
        )

    def restricts_plugin(self, name: str) -> bool:
        """Whether a rule limits the tools of this plugin's servers."""
        return any(each.startswith(f"plugin_{name}_") for each in self._restricted_servers)

    def add_server(self, name: str, written: Any) -> None:
        """A variable stays a reference wherever triode has a setting for one."""
        if not isinstance(written, dict):
            self._omit(f"MCP server {name}", "it is not a table")
            return
        server: dict[Key, Any] = {}
        for key, value in leaves(written):
            named = _ONLY_A_VARIABLE.fullmatch(str(value))
            match key, named and named.groups():
                case ("env", variable), (None, source) if source == variable:
                    server.setdefault(("env_vars",), []).append(variable)
                case ("headers", header), (None, source):
                    server["env_http_headers", header] = source
                case ("headers", "Authorization" | "authorization"), (_, source):
                    server["bearer_token_env_var",] = source
                case _:
                    server[key] = value
        unset: set[str] = set()
        used = re.findall(r"\$\{(\w+)", str(list(server.values())))
        server = {key: expanded(value, self._env, unset) for key, value in server.items()}
        if unset:
            self._omit(f"MCP server {name}", f"it uses {', '.join(sorted(unset))}, which is unset")
        elif not self._with_keys and any(looks_secret(v, self._env.get(v, "")) for v in used):
            self._omit(f"MCP server {name}", "it holds a key; --with-keys brings it")
        else:
            self.values |= {("mcp_servers", name, *key): value for key, value in server.items()}

    def add_settings(self, settings: Table) -> None:
        """Raises if a restriction in them is malformed."""
        permissions = _typed(settings, "permissions", dict[str, Any], {})
        for level in ("allow", "ask", "deny"):  # The strictest is last, and so wins.
            for rule in _typed(permissions, level, list[str], []):
                self._add_rule(rule, level)
        for name in _typed(settings, "disabledMcpjsonServers", list[str], []):
            self._add_rule(f"mcp__{name}", "deny")
        if settings.get("disableAllHooks") is True:
            self._omit("hooks", "disableAllHooks switches them off")
        else:
            self._add_hooks(_typed(settings, "hooks", HookTable, {}))
        for key, value in leaves(settings):
            self._add_setting(key, value, permissions.get("defaultMode"))

    def restrict_servers(self, settings: Table) -> None:
        """Takes only what these further settings deny or ask about the servers that were added."""
        permissions = _typed(settings, "permissions", dict[str, Any], {})
        for level in ("ask", "deny"):
            for rule in _typed(permissions, level, list[str], []):
                if rule.startswith("mcp__") and _servers_meant(rule, self._servers()):
                    self._add_tool_rule(rule, level)

    def _servers(self) -> set[str]:
        return {key[1] for key in self.values if key[0] == "mcp_servers"}

    def _add_setting(self, key: Key, value: Any, mode: object) -> None:
        match key, value:
            case ("permissions", "allow" | "ask" | "deny") | ("disabledMcpjsonServers",), _:
                pass
            case ("$schema" | "hooks" | "disableAllHooks" | "enabledPlugins", *_), _:
                pass
            case ("permissions", "defaultMode"), "plan":
                self.values["collaboration_mode",] = "plan"
            case ("permissions", "defaultMode"), "dontAsk":
                self.values["approval_policy",] = "never"
            case ("permissions", "defaultMode"), _:
                self._omit(f"defaultMode {show(value)}", "`triode trust` lets a project be edited")
            case ("permissions", "additionalDirectories"), list():
                if mode in ("acceptEdits", "bypassPermissions"):
                    self._add_paths(("sandbox_workspace_write", "writable_roots"), value)
                else:
                    self._omit(key[1], "they are readable already, and an edit there asks")
            case ("sandbox", *rest), _ if ours := _SANDBOX_LISTS.get(tuple(rest)):
                listed = _typed({join_key(key): value}, join_key(key), list[str], [])
                (self._extend if ours[0] == "network" else self._add_paths)(ours, listed)
            case ("sandbox", "enabled" | "autoAllowBashIfSandboxed"), True:
                pass
            case ("sandbox", "allowUnsandboxedCommands"), False:
                self.values["approval_policy",], self._may_allow = "never", False
            case ("env", name), _ if not _CLAUDES_VARIABLES.match(name):
                self.values["shell_environment_policy", "set", name] = str(value)
            case _ if advice := _SET_UP_BY_HAND.get(key[-1]):
                self._omit(join_key(key), advice)
            case ("model",), str() if value.startswith("claude-"):
                self.values["model",] = value.partition("[")[0]
            case ("model",), _:
                self._omit(f"model {show(value)}", "choose one by its full name, with /model")
            case ("effortLevel",), _:
                self.values["model_reasoning_effort",] = value
            case _:
                self._omit(join_key(key[: 2 if key[0] in ("env", "permissions", "sandbox") else 1]))

    def _add_rule(self, rule: str, level: str) -> None:
        parsed = _RULE.fullmatch(rule.strip())
        tool, pattern = (parsed[1], (parsed[2] or "*").strip()) if parsed else ("", "")
        if tool.startswith("mcp__"):
            self._add_tool_rule(rule, level)
        elif level == "allow":
            self._add_allowance(rule, tool, pattern)
        elif tool in _SHELLS:
            self._add_command_denial(rule, pattern, level)
        elif tool in _EDITING and pattern in ("*", "**"):
            self.values["sandbox_mode",] = "read-only"
        elif tool in _EDITING or (tool == "Read" and pattern not in ("*", "**")):
            self._add_path_denial(f"{level} {rule}", tool == "Read", _globs(pattern))
        elif tool == "WebFetch" and fits(
            {"deny": [host := pattern.removeprefix("domain:")]}, Network
        ):
            if level == "deny" and host != "*":
                self._extend(("network", "deny"), [host])
            elif level == "deny":  # In triode, that would cut off every command too.
                self._omit(f"deny {rule}", "triode asks before it fetches from a host instead")
        elif tool == "WebSearch":
            self.values["web_search",] = "disabled"
        elif tool in ("Task", "Agent") and pattern == "*":
            self.values["agents", "max_depth"] = 0
        elif tool in ("Read", "Skill", "Task", "Agent", "") or "*" in tool:
            self._omit(f"{level} {rule}", "triode cannot enforce it", is_restriction=True)
        else:
            self._omit(f"{level} {rule}", "triode has no such tool")

    def _add_path_denial(self, name: str, hides: bool, globs: list[str]) -> None:
        """Claude Code's holds for its file tools alone, and triode's for every program."""
        self._extend(("sandbox", "deny_read" if hides else "deny_write"), globs)
        if hides and Path(globs[0]).name in _PROGRAMS_FOLDERS:
            self._omit(name, "it is hidden from commands too, so those that need it will fail")
        if any("**/" in glob for glob in globs):
            self._extend(("sandbox", "glob_skips"), _PROGRAMS_FOLDERS)

    def _add_allowance(self, rule: str, tool: str, pattern: str) -> None:
        """An `allow` rule lets a command leave the sandbox, so only a narrow one is kept."""
        script = re.sub(r"[: ]?\*$", "", pattern)
        commands = plain_commands(script) or []
        if tool != "Bash" or only_reads(script):
            self._omit(f"allow {rule}", "the sandbox decides that")
        elif "*" not in pattern:
            self._allowing.append(["bash", "-lc", script])
        elif len(commands) == 1 and "*" not in script and (words := propose_prefix(script, None)):
            self._allowing.append(words)
        else:
            self._omit(
                f"allow {rule}", "it runs unasked in the sandbox, but is too wide to leave it"
            )

    def _add_command_denial(self, rule: str, pattern: str, level: str) -> None:
        decision = "forbidden" if level == "deny" else "prompt"
        script = re.sub(r"[: ]\*$", "", pattern)
        try:
            words = shlex.split(script)
        except ValueError:
            words = script.split()
        literal = list(takewhile(re.compile(r"[^*|&;<>$`~]*").fullmatch, words))
        if pattern == "*" and level == "deny":
            self.values["shell_tool",] = False
        elif words and literal == words:
            self._restricting.append((words, decision))
        else:
            # Rules match whole words from the start, so the user must judge the rest.
            if re.fullmatch(r"[^*|&;<>$`]+\*?", script):
                self._restricting.append(([*words[:-1], words[-1].removesuffix("*")], decision))
            # `git push*` means that subcommand, and is no reason to ask about `git status`.
            if re.fullmatch(rf"(({'|'.join(WITH_SUBCOMMANDS)}) )?\w[\w-]*\*", script):
                why = f"only `{script[:-1]}` is covered, not longer names"
            elif literal:
                self._restricting.append((literal, "prompt"))
                why = f"triode asks about every `{shlex.join(literal)}` instead"
            else:
                self.values.setdefault(("approval_policy",), "untrusted")
                self._may_allow = False
                why = "triode asks about every command that does more than read, and allows none"
            self._omit(f"{level} {rule}", why)

    def _add_tool_rule(self, rule: str, level: str) -> None:
        server, _, tool = rule.partition("(")[0].removeprefix("mcp__").partition("__")
        self._restricted_servers += [server] * (level != "allow")
        names = _servers_meant(rule, self._servers())
        own = _servers_meant(rule, self._own_servers) if level != "allow" else []
        if not self._is_project:
            names = sorted({*names, *own})
        elif unreached := [name for name in own if name not in names]:
            why = f"set it for your server {unreached[0]} in your own config.toml"
            self._omit(f"{level} {rule}", why, is_restriction=True)
            if not names:
                return
        is_partial = "(" in rule or ("*" in tool and tool != "*")
        if not names or (level == "allow" and is_partial):
            self._omit(f"{level} {rule}", "it names no server or tool that is imported")
            return
        mode = "approve" if level == "allow" else "prompt"
        for table in (("mcp_servers", name) for name in names):
            if tool and "*" not in tool and level == "deny":
                self._extend((*table, "disabled_tools"), [tool])
            elif tool and "*" not in tool:
                self.values[*table, "tools", tool, "approval_mode"] = mode
            elif level == "deny":
                self.values[*table, "enabled"] = False
                if table[1] in own:  # An import never switches off a server of the user's.
                    self.values[*table, "enabled_tools"] = []
            else:
                self.values[*table, "default_tools_approval_mode"] = mode
                each_tool = [key for key in self.values if key[:3] == (*table, "tools")]
                self.values |= dict.fromkeys(each_tool if level == "ask" else (), mode)

    def _add_hooks(self, table: HookTable) -> None:
        """Only those that would run come over, since a refused guard would block every call."""
        for event, groups in table.items():
            for group in groups:
                for handler in _typed(group, "hooks", list[Any], []):
                    self._add_hook(event, group, handler)

    def _add_hook(self, event: str, group: Table, handler: Any) -> None:
        single = {k: v for k, v in group.items() if v is not None} | {"hooks": [handler]}
        try:
            hooks, problems = hooks_in({event: (single,)}, "settings.json", "user")
        except ConfigError as error:
            hooks, problems = [], [str(error)]
        if not hooks or hooks[0].refusal:
            why = problems[0].removeprefix("settings.json: ").partition(" What it guards")[0]
            self._omit(f"a {event} hook", why, is_restriction=event == "PreToolUse")
            return
        matcher = hooks[0].matcher or ""
        has_tool = hooks[0].matches(("Bash", "Edit", "Write")) or "mcp" in matcher
        sees_reads = hooks[0].matches(("Read",))
        if is_blind := event in _TOOL_EVENTS and not has_tool:
            why = (
                "it is imported, but sees only read_file"
                if sees_reads
                else "triode has no such tool"
            )
            why += "; the model reads and searches with commands" + " too" * sees_reads
            self._omit(f"the {hooks[0]} on {matcher}", why, is_restriction=hooks[0].is_guard)
        if sees_reads or not is_blind:
            given = {name: value for name, value in handler.items() if value is not None}
            self._extend(("hooks", event), [single | {"hooks": [given]}])

    def _add_paths(self, key: Key, paths: list[Any]) -> None:
        written = (with_drive(re.sub("^//", "/", str(path))) for path in paths)
        self._extend(key, [p if p.startswith("~") else str(self._folder / p) for p in written])

    def _extend(self, key: Key, items: list[Any]) -> None:
        if new := [item for item in items if item not in self.values.get(key, ())]:
            self.values[key] = [*self.values.get(key, ()), *new]

    def _omit(self, name: str, why: str = _NO_COUNTERPART, is_restriction: bool = False) -> None:
        self._may_allow &= not is_restriction
        self.omissions.append(Omission(name, why, is_restriction))


def joined_settings(shared: Table, local: Table) -> Table:
    """As Claude Code joins them: lists add up, tables merge, and a local value wins."""

    def join(old: Any, new: Any) -> Any:
        if isinstance(old, dict) and isinstance(new, dict):
            return joined_settings(old, new)
        return old + new if isinstance(old, list) and isinstance(new, list) else new

    return shared | {name: join(shared.get(name), value) for name, value in local.items()}


def _servers_meant(rule: str, servers: Collection[str]) -> list[str]:
    server = rule.partition("(")[0].removeprefix("mcp__").partition("__")[0]
    spelled = re.escape(server).replace(r"\*", ".*").replace("_", "[\\W_]")
    return [name for name in sorted(servers) if re.fullmatch(spelled, name)]


def _globs(pattern: str) -> list[str]:
    """A pattern in gitignore's style, as entries of `deny_read` or `deny_write`."""
    pattern = slashed(pattern)
    path = re.sub(r"(?<!:)/\*{0,2}$", "", pattern) or pattern
    if path.startswith("//"):
        return [with_drive(path[1:])]
    if path.startswith("/"):  # It starts at the project, but is often meant as absolute.
        return [path[1:] or ".", *[path] * (path != "/")]
    is_anchored = "/" in pattern.rstrip("/")
    return [path.removeprefix("./")] if is_anchored else [path, f"**/{path}"]


def _typed(table: Table, name: str, kind: Any, default: Any) -> Any:
    try:
        return msgspec.convert(table.get(name) or default, kind)
    except msgspec.ValidationError as error:
        raise ConfigError(f"{name} is not valid: {error}.") from None
