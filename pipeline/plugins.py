"""What a plugin's files and a marketplace's say, in Codex's layout or Claude Code's."""

import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from msgspec import Struct

from triode.pipeline.config.keys import Table, show
from triode.pipeline.config.schema import HookTable
from triode.pipeline.config.validation import may_restrict
from triode.pipeline.errors import TriodeError
from triode.pipeline.hooks.hook import hooks_in
from triode.pipeline.skills import split_front_matter

MANIFESTS = tuple(f".{maker}-plugin/plugin.json" for maker in ("codex", "claude", "cursor"))
MARKETS = (".agents/plugins/marketplace.json", ".claude-plugin/marketplace.json")
_NAME = re.compile(r"\w[\w.-]{0,63}")
_GIT_URL = re.compile(r"(https?|ssh|git|file)://.+|\w[\w.-]*@\w[\w.-]*:(?!//).+")
_VARIABLE = re.compile(r"\$\{(\w+)(?::-([^}]*))?\}")
_DESCRIPTIVE = {"$schema", "author", "homepage", "repository", "license", "keywords", "interface"}
_DESCRIPTIVE |= {"displayName", "category", "tags", "logo", "icon", "publisher", "metadata"}
_TOOL_FIELDS = (("tools",), ("disallowedtools", "disallowed-tools"))
_EDITING = {"Edit", "MultiEdit", "NotebookEdit", "Write"}
# Tools of Claude Code that triode does not have, so forbidding them changes nothing.
_ABSENT = {"WebFetch", "TodoWrite", "ExitPlanMode"}

_Paths = str | list[str]
_PathsOrInline = str | Table | list[str | Table]


class PluginManifest(Struct, frozen=True, rename="camel"):
    name: str | None = None
    version: str | None = None
    description: str | None = None
    skills: _Paths = []
    commands: _Paths = []
    agents: _Paths = []
    mcp_servers: _PathsOrInline = []
    hooks: _PathsOrInline = []


class Plugin(Struct, frozen=True, kw_only=True):
    """An installed bundle of skills, prompts, roles, MCP servers and hooks."""

    name: str
    version: str
    description: str
    root: Path
    skills: tuple[Path, ...]
    prompts: tuple[Path, ...]
    agents: tuple[Path, ...]
    servers: dict[str, Table]  # As written, with their variables unexpanded.
    hooks: HookTable
    warnings: tuple[str, ...] = ()
    enabled: bool = True
    trusted: bool = False

    @property
    def runs(self) -> list[str]:
        """A line for each thing that it would start or connect to, for the user to approve."""
        servers = [
            f"MCP server {show(name)}: {show(table)}" for name, table in self.servers.items()
        ]
        hooks, warnings = hooks_in(self.hooks, "Hooks", "user")
        return [*servers, *(f"Hook: {hook.summary}" for hook in hooks), *warnings]

    @property
    def state(self) -> str:
        if not self.enabled:
            return "off"
        return "on" if self.trusted or not self.runs else "needs trust"

    @property
    def variables(self) -> dict[str, str]:
        return dict.fromkeys(("PLUGIN_ROOT", "CLAUDE_PLUGIN_ROOT"), str(self.root))


class Location(Struct, frozen=True):
    """A folder, or one inside a git repository."""

    path: str = ""
    url: str = ""
    repo: str = ""  # On GitHub.
    ref: str = ""
    sha: str = ""
    source: str = "local"


class MarketListing(Struct, frozen=True):
    name: str
    source: str | Location
    description: str = ""

    @property
    def location(self) -> Location:
        where = self.source
        if isinstance(where, str):
            return location_of(where)
        url = f"https://github.com/{where.repo}.git" if where.repo else where.url
        if not (_GIT_URL.fullmatch(url) if url else where.source == "local"):
            raise TriodeError(f"{self.name} comes neither from a folder nor from a git URL.")
        return Location(where.path, url, ref=where.sha or where.ref)


class Market(Struct, frozen=True):
    """A marketplace's list of plugins."""

    name: str
    plugins: tuple[MarketListing, ...]

    def listing(self, name: str) -> MarketListing:
        for listing in self.plugins:
            if listing.name == name:
                return listing
        offered = ", ".join(listing.name for listing in self.plugins) or "nothing"
        raise TriodeError(f"The marketplace {self.name} has no plugin {name}. It offers {offered}.")


def is_git_url(text: str) -> bool:
    return bool(_GIT_URL.fullmatch(text))


def location_of(text: str) -> Location:
    """A git URL may end in `#` and a branch, tag or commit."""
    url, _, ref = text.partition("#")
    return Location(url=url, ref=ref) if is_git_url(text) else Location(text)


def checked_name(name: str) -> str:
    """Raises unless the name is safe as a folder's name."""
    if not _NAME.fullmatch(name):
        raise TriodeError(f"{show(name)} cannot name a plugin. Use letters, digits, - and _.")
    return name


def unused_fields(file: Path, written: Table, known: Iterable[str]) -> list[str]:
    """A warning of the fields that triode ignores. Raises if one of them would restrict."""
    unused = sorted(written.keys() - {*known, *_DESCRIPTIVE})
    for name in unused:
        if written[name] and may_restrict((name,), [written[name]]):
            raise TriodeError(f"{file}: triode cannot enforce {show(name)}.")
    return [f"{file}: no effect in triode: {', '.join(map(show, unused))}."] if unused else []


def server_settings(written: Table, env: Mapping[str, str]) -> Table:
    """One server of a `.mcp.json`, with its variables filled in."""
    return {key: _expanded(value, env) for key, value in written.items()}


def _expanded(value: Any, env: Mapping[str, str]) -> Any:
    match value:
        case str():
            return _VARIABLE.sub(lambda found: env.get(found[1]) or found[2] or "", value)
        case list():
            return [_expanded(each, env) for each in value]
        case dict():
            return {name: _expanded(each, env) for name, each in value.items()}
    return value


def role_of(markdown: str, name: str) -> Table:
    """Claude Code's form of an agent, as the table of a role file."""
    fields, body = split_front_matter(markdown)
    role: Table = {"name": fields.get("name") or name, "description": fields.get("description", "")}
    tools, barred = (_tool_names(fields, *keys) for keys in _TOOL_FIELDS)
    planning = fields.get("permissionmode") == "plan"
    if planning or barred & {"Edit", "Write"} or (tools and not tools & _EDITING):
        role["sandbox_mode"] = "read-only"
    # What remains is judged with the role's other keys, so that none is lost unnoticed.
    read = {"name", "description", *_TOOL_FIELDS[1], *(["permissionmode"] if planning else [])}
    read |= {"tools"} if not tools or "Bash" in tools else set()
    read |= {"model"}  # It names one of Claude's, which the provider may not have.
    role |= {key: value for key, value in fields.items() if key not in read}
    if rest := sorted(barred - _EDITING - _ABSENT):
        role["disallowed_tools"] = rest
    return role | {"developer_instructions": body}


def _tool_names(fields: dict[str, str], *keys: str) -> set[str]:
    return {name for key in keys for name in re.findall(r"\w+", fields.get(key, ""))}
