"""What a plugin's files and a marketplace's say, in Codex's layout or Claude Code's."""

import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from triode.pipeline.config.keys import Table, fields_of, show
from triode.pipeline.config.schema import HookTable
from triode.pipeline.config.validation import fits, may_restrict
from triode.pipeline.errors import TriodeError
from triode.pipeline.hooks.hook import data_folder_of, hooks_in, path_variables
from triode.pipeline.skills import fill_variables, split_front_matter

# triode writes the first, for a plugin that its marketplace describes.
MANIFESTS = tuple(
    f".{maker}-plugin/plugin.json" for maker in ("triode", "codex", "claude", "cursor")
)
# What other agents load from a plugin, and triode does not.
UNUSED_PARTS = {
    ".app.json": "apps",
    ".lsp.json": "language servers",
    "bin": "programs for PATH",
    "monitors": "monitors",
    "output-styles": "output styles",
    "rules": "editor rules",
    "settings.json": "settings",
    "themes": "themes",
    "workflows": "workflows",
}
MARKETS = (".agents/plugins/marketplace.json", ".claude-plugin/marketplace.json")
_NAME = re.compile(r"\w[\w.-]{0,63}")
_GIT_URL = re.compile(r"(https?|ssh|git|file)://.+|\w[\w.-]*@\w[\w.-]*:(?!//).+")
_VARIABLE = re.compile(r"\$\{([\w.]+)(?::-([^}]*))?\}")
_DESCRIPTIVE = {"$schema", "author", "homepage", "repository", "license", "keywords", "interface"}
_DESCRIPTIVE |= {"displayName", "category", "tags", "logo", "icon", "publisher", "metadata"}
_PARTS = {"skills", "commands", "agents", "hooks", "mcpServers", "lspServers", "outputStyles"}
_TOOL_FIELDS = (("tools",), ("disallowedtools", "disallowed-tools"))
_EDITING = {"Edit", "MultiEdit", "NotebookEdit", "Write"}
# Tools of Claude Code that triode does not have, so forbidding them changes nothing.
_ABSENT = {"WebFetch", "TodoWrite", "ExitPlanMode"}

_Paths = str | list[str]
_PathsOrInline = str | Table | list[str | Table]


class Option(Struct, frozen=True):
    """A value that a plugin wants from its user."""

    default: Any = None
    sensitive: bool = False


class PluginManifest(Struct, frozen=True, rename="camel"):
    name: str | None = None
    version: str | None = None
    description: str | None = None
    skills: _Paths = []
    commands: _Paths = []
    agents: _Paths = []
    mcp_servers: _PathsOrInline = []
    hooks: _PathsOrInline = []
    user_config: dict[str, Option] = {}
    # If false, only the skills that it names are its own, since other plugins share its folder.
    strict: bool = True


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
    declared_options: dict[str, Option] = {}
    options: dict[str, Any] = {}  # The user's values.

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
    def source(self) -> str:
        """The name of the layer that holds its servers and hooks."""
        return f"plugin {self.name}"

    @property
    def variables(self) -> dict[str, str]:
        """What its servers and hooks find in their environment, wherever they run."""
        options = self.option_values(with_sensitive=True).items()
        roots = dict.fromkeys(("PLUGIN_ROOT", "CLAUDE_PLUGIN_ROOT"), str(self.root))
        return roots | {
            f"CLAUDE_PLUGIN_OPTION_{k.partition('.')[2].upper()}": v for k, v in options
        }

    def option_values(self, with_sensitive: bool) -> dict[str, str]:
        """The options that have a value, under the names of their placeholders."""
        values = {
            name: self.options.get(name, option.default)
            for name, option in self.declared_options.items()
            if with_sensitive or not option.sensitive
        }
        return {f"user_config.{k}": _as_text(v) for k, v in values.items() if v is not None}

    def placeholders(self, home: Path, project: Path) -> dict[str, str]:
        """The variables that may be filled into text for the model, so none is a secret."""
        roots = ("PLUGIN_ROOT", "CLAUDE_PLUGIN_ROOT", "CURSOR_PLUGIN_ROOT")
        paths = path_variables(project, data_folder_of(self.source, home, sandboxed=True))
        return dict.fromkeys(roots, str(self.root)) | paths | self.option_values(False)

    def filled(self, text: str, home: Path, project: Path) -> str:
        return fill_variables(text, self.placeholders(home, project))


class Location(Struct, frozen=True):
    """A folder, or one inside a git repository."""

    path: str = ""
    url: str = ""
    repo: str = ""  # On GitHub.
    ref: str = ""
    sha: str = ""
    source: str = "local"


class MarketListing(Struct, frozen=True):
    """One entry of a marketplace. It is checked only when used, so that it spoils no other."""

    written: Table
    folder: str  # Where the marketplace keeps the plugins that it lists by a bare name.

    @property
    def name(self) -> str:
        return str(self.written.get("name") or "")

    @property
    def description(self) -> str:
        return str(self.written.get("description") or "")

    @property
    def location(self) -> Location:
        where = self.written.get("source")
        if isinstance(where, str):
            return location_of(where if "/" in where or where == "." else f"{self.folder}/{where}")
        if fits(where, Location):
            where = msgspec.convert(where, Location)
            if where.url.partition("/")[0] == ".":  # The marketplace's own repository.
                return Location(f"{where.url}/{where.path}")
            repo = where.repo or (where.url if re.fullmatch(r"\w[\w-]*/[\w.-]+", where.url) else "")
            url = f"https://github.com/{repo.removesuffix('.git')}.git" if repo else where.url
            if is_git_url(url) if url else where.source == "local":
                return Location(where.path, url, ref=where.sha or where.ref)
        raise TriodeError(f"{self.name} comes neither from a folder nor from a git URL.")

    @property
    def manifest(self) -> Table:
        """What it adds to the plugin's own manifest. It is empty unless it names parts."""
        parts = {name: value for name, value in self.written.items() if name in _PARTS}
        about = {name: self.written.get(name) for name in ("name", "version", "description")}
        where = self.location
        is_shared = not where.url and Path(where.path) == Path() and "skills" in parts
        return parts and parts | {k: v for k, v in about.items() if v} | {"strict": not is_shared}


class Market(Struct, frozen=True):
    """A marketplace's list of plugins."""

    name: str
    plugins: tuple[Any, ...]
    metadata: Table | None = None

    @property
    def listings(self) -> list[MarketListing]:
        folder = str((self.metadata or {}).get("pluginRoot") or ".")
        return [MarketListing(each, folder) for each in self.plugins if isinstance(each, dict)]

    def listing(self, name: str) -> MarketListing:
        for listing in self.listings:
            if listing.name == name:
                return listing
        offered = ", ".join(listing.name for listing in self.listings) or "nothing"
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


def manifest_from(file: Path, written: Table) -> tuple[PluginManifest, list[str]]:
    """Also returns warnings. A bad field costs only itself, unless it may hold a guard hook."""
    kinds = fields_of(PluginManifest)
    given = {name: value for name, value in written.items() if name in kinds and value is not None}
    bad = [name for name, value in given.items() if not fits(value, kinds[name])]
    if "hooks" in bad:
        raise TriodeError(f'{file}: "hooks" is not valid.')
    manifest = msgspec.convert({k: v for k, v in given.items() if k not in bad}, PluginManifest)
    warnings = [f"{file}: {show(name)} is not valid, and is left out." for name in bad]
    return manifest, warnings + unused_fields(file, written, kinds)


def expanded(value: Any, env: Mapping[str, str], unset: set[str]) -> Any:
    """Part of a `.mcp.json`, with its variables filled in. Those with no value join `unset`."""

    def fill(found: re.Match[str]) -> str:
        name, default = found.groups()
        if name not in env and default is None:
            unset.add(name)
        return env.get(name) or default or ""

    match value:
        case str():
            return _VARIABLE.sub(fill, value)
        case list():
            return [expanded(each, env, unset) for each in value]
        case dict():
            return {name: expanded(each, env, unset) for name, each in value.items()}
    return value


def _as_text(value: object) -> str:
    if isinstance(value, list | tuple):
        return ",".join(map(_as_text, value))
    return value if isinstance(value, str) else show(value)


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
