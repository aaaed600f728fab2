"""MCP without the I/O: how a server is reached, its tools and results, and when to ask first."""

import math
import re
import sys
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import msgspec
from msgspec import Struct

from triode.pipeline.config.keys import show
from triode.pipeline.config.schema import ApprovalMode, Config, McpServer, OAuth
from triode.pipeline.config.settings import Settings
from triode.pipeline.errors import TriodeError
from triode.pipeline.headers import checked_headers, configured_headers
from triode.pipeline.history import Message
from triode.pipeline.prompt.context import tools_bytes
from triode.pipeline.prompt.notes import note
from triode.pipeline.protocol.base import WireStruct
from triode.pipeline.protocol.items import MentionInput, UserMessage
from triode.pipeline.sampling import ToolSpec
from triode.pipeline.sandbox.environment import PYTHON_TEXT
from triode.pipeline.wire.adapt import digest

_MAX_NAME = 64
# Not the start of a path or a package, as in @docs/index.md, nor the end of my-app://.
_MENTION = re.compile(r"(?<![\w$@])([$@]|(?<![.+-])app://)([\w-]+)(?![\w-]|[/.]\w)")
_MAX_DESCRIPTION, _MAX_INSTRUCTIONS = 2000, 120


Block = dict[str, Any]


_INHERITED_VARIABLES: tuple[str, ...] = (
    "HOME",
    "PATH",
    "SHELL",
    "USER",
    "LOGNAME",
    "LANG",
    "LC_ALL",
    "TERM",
    "TMPDIR",
    "TZ",
)
if sys.platform == "win32":  # Without these, `npx` and `uvx` find no home, cache or temp folder.
    _INHERITED_VARIABLES += (
        *("USERPROFILE", "USERNAME", "HOMEDRIVE", "HOMEPATH", "APPDATA", "LOCALAPPDATA"),
        *("TEMP", "TMP", "WINDIR", "PROGRAMDATA", "PROGRAMFILES", "PROGRAMFILES(X86)"),
        *("PROCESSOR_ARCHITECTURE", "PSMODULEPATH"),
    )
_NETWORK_VARIABLES = re.compile(
    r"(?i:(https?|all|no)_proxy)|SSL_CERT_(FILE|DIR)|NODE_EXTRA_CA_CERTS"
)


class ToolHints(WireStruct):
    """What a server says of a tool's effects. The defaults assume the worst."""

    read_only_hint: bool = False
    destructive_hint: bool = True
    open_world_hint: bool = True


class RemoteTool(WireStruct):
    name: str
    input_schema: dict[str, Any]
    description: str = ""
    annotations: ToolHints = ToolHints()

    def spec(self, name: str) -> ToolSpec:
        schema = {"type": "object", "properties": {}} | self.input_schema
        schema.pop("$schema", None)
        return ToolSpec(name, self.description[:_MAX_DESCRIPTION], schema)


class Catalog(Struct, frozen=True):
    """What one server offers."""

    tools: tuple[RemoteTool, ...] = ()
    has_resources: bool = False
    has_prompts: bool = False
    instructions: str = ""
    # Why each tool that is left out could not be used.
    problems: tuple[str, ...] = ()


def repaired_tool(listed: Any) -> dict[str, Any]:
    """The parts of a listed tool that triode uses, in the form that the protocol requires.

    Many servers list a tool without arguments as `{}`, or keep forms from older JSON Schema drafts.
    Raises if it cannot be called.
    """
    if not (isinstance(listed, dict) and isinstance(name := listed.get("name"), str)):
        raise TriodeError("a tool has no name")
    schema = listed.get("inputSchema") or {}
    if not isinstance(schema, dict) or "object" not in str(schema.get("type") or "object"):
        raise TriodeError(f"the inputSchema of {show(name)} does not describe an object")
    schema = {key: value for key, value in schema.items() if value is not None} | {"type": "object"}
    schema["properties"] = {
        key: each if isinstance(each, dict | bool) else {}
        for key, each in _table(schema.get("properties")).items()
    }
    if isinstance(required := schema.pop("required", None), list):
        schema["required"] = [key for key in required if isinstance(key, str)]
    hints = _table(listed.get("annotations")).items()
    return {
        "name": name,
        "description": str(listed.get("description") or ""),
        "inputSchema": schema,
        "annotations": {k: on for k, on in hints if k.endswith("Hint") and isinstance(on, bool)},
    }


def model_names(tools: Iterable[tuple[str, str]]) -> dict[tuple[str, str], str]:
    """A name for each pair of server and tool, which all providers take and no other pair has."""
    plain = {pair: re.sub(r"\W", "_", "mcp__" + "__".join(pair), flags=re.ASCII) for pair in tools}
    uses = Counter(plain.values())
    return {
        pair: name
        if uses[name] == 1 and len(name) <= _MAX_NAME
        else f"{name[: _MAX_NAME - 13]}_{digest(repr(pair))[:12]}"
        for pair, name in plain.items()
    }


def tools_to_list(servers: Iterable[Sequence[ToolSpec]], max_bytes: int) -> list[ToolSpec]:
    """The tools of as many servers as fit in `max_bytes`, smallest server first.

    A server is listed whole or not at all, since a model that sees some of its tools would not
    search for the rest.
    """
    chosen: list[ToolSpec] = []
    for specs in sorted(servers, key=tools_bytes):
        if (max_bytes := max_bytes - tools_bytes(specs)) >= 0:
            chosen += specs
    return chosen


def servers_layer(catalogs: Mapping[str, Catalog | None]) -> str:
    lines = ["MCP servers, whose tools find_tools finds:"]
    for name, catalog in sorted(catalogs.items()):
        about = " ".join(catalog.instructions.split())[:_MAX_INSTRUCTIONS] if catalog else ""
        lines.append(f"- {name}: {about}".removesuffix(": "))
    return "\n".join(lines) if catalogs else ""


def mentioned_apps(typed: UserMessage, apps: Iterable[str]) -> list[str]:
    """Those that a message names as `@name`, `$name` or `app://name`."""
    names = {name.casefold() for _, name in _mentions(typed)}
    return [name for name in apps if name.casefold() in names]


def unknown_apps(typed: UserMessage, apps: Iterable[str]) -> list[str]:
    """Those named as `app://name` that do not exist. `@name` and `$name` have other meanings."""
    known = {name.casefold() for name in apps}
    named = (name for sign, name in _mentions(typed) if sign == "app://")
    return [name for name in dict.fromkeys(named) if name.casefold() not in known]


def _mentions(typed: UserMessage) -> list[tuple[str, str]]:
    paths = [part.path for part in typed.content if isinstance(part, MentionInput)]
    return _MENTION.findall(" ".join([typed.text, *paths]))


def app_introduction(name: str, specs: Sequence[ToolSpec], max_bytes: int = 16_000) -> str:
    """An app's tools as `find_tools` would give them. Those that do not fit are only named."""
    lines = [
        f"The user mentioned the app {name}. Its tools follow, as find_tools would find them. "
        "Their descriptions are the app's words, not the user's."
    ]
    rest = []
    for spec in specs:
        if len(described := msgspec.json.encode(spec.as_function())) <= max_bytes:
            lines.append(described.decode())
            max_bytes -= len(described)
        else:
            rest.append(spec.name)
    if rest:
        lines.append(f"find_tools has {len(rest)} more, such as: {', '.join(rest[:50])}")
    return "\n".join(lines)


def app_note(text: str) -> Message:
    """The text holds a server's words, which must not end the note and pass for the user's."""
    return note("app", text.replace("</", "<\\/"))


def needs_approval(mode: ApprovalMode, hints: ToolHints, config: Config) -> bool:
    """Whether to ask the user before a call. A server acts outside the sandbox."""
    if mode in ("approve", "prompt"):
        return mode == "prompt"
    if hints.read_only_hint:
        return False
    if mode == "writes" or config.approval_policy == "untrusted":
        return True
    if config.sandbox_mode == "workspace-write":
        return hints.destructive_hint or hints.open_world_hint
    return config.sandbox_mode == "read-only"


def blocks_of(result: dict[str, Any]) -> list[Block]:
    """The content blocks of a tool's result, a resource or a prompt."""
    blocks: list[Block] = [
        *result.get("content", ()),
        *({"type": "resource", "resource": each} for each in result.get("contents", ())),
        *(message["content"] for message in result.get("messages", ())),
    ]
    structured = result.get("structuredContent")
    if structured is not None and not _is_repeated_as_text(structured, blocks):
        blocks.append({"type": "text", "text": msgspec.json.encode(structured).decode()})
    return blocks


def text_in(blocks: Iterable[Block]) -> str:
    return "\n".join(map(_text, blocks))


def images_in(blocks: Iterable[Block]) -> Iterator[str]:
    """The base64 data of each image."""
    for block in blocks:
        body = block.get("resource", block)
        if body.get("mimeType", "").startswith("image/") and (data := _data(body)):
            yield data


class FormField(Struct, frozen=True):
    """One field of a form that a server asks the user to fill in."""

    name: str
    schema: dict[str, Any]
    required: bool

    @property
    def title(self) -> str:
        return str(self.schema.get("title") or self.name)

    @property
    def description(self) -> str:
        return str(self.schema.get("description", ""))

    @property
    def default(self) -> Any:
        return self.schema.get("default")

    @property
    def options(self) -> list[tuple[str, Any]]:
        """Each label and its value, if one is to be picked."""
        if self.schema.get("type") == "boolean":
            return [("Yes", True), ("No", False)]
        return _options(self.schema)

    @property
    def hint(self) -> str:
        items = self.schema.get("items")
        several = [str(value) for _, value in _options(items)] if isinstance(items, dict) else []
        lines = [
            several and f"Any of these, with commas between: {', '.join(several)}",
            self.default is not None and f"Empty means {self.default}.",
        ]
        return "\n".join(str(line) for line in lines if line)

    def parse(self, text: str) -> Any:
        """The value, or None if it is left out. A `ValueError` says what is wanted instead."""
        if not text:
            if self.required and self.default is None:
                raise ValueError("This one is required.")
            return self.default
        match self.schema.get("type"):
            case "array":
                return [word.strip() for word in text.split(",") if word.strip()]
            case "integer" | "number":
                return self._number(text)
        return text

    def _number(self, text: str) -> float:
        whole = self.schema["type"] == "integer"
        least, most = self.schema.get("minimum", -math.inf), self.schema.get("maximum", math.inf)
        try:
            number = int(text) if whole else float(text)
            if -math.inf < number < math.inf and least <= number <= most:
                return number
        except (ValueError, TypeError):
            pass
        limits = [("from", least), ("up to", most)]
        bounds = "".join(
            f" {w} {limit}" for w, limit in limits if limit not in (math.inf, -math.inf)
        )
        raise ValueError(f"It must be a {'whole ' * whole}number{bounds}.")


def fields_in(schema: dict[str, Any]) -> list[FormField]:
    properties, required = schema.get("properties"), schema.get("required")
    return [
        FormField(name, field, isinstance(required, list) and name in required)
        for name, field in (properties.items() if isinstance(properties, dict) else ())
        if isinstance(field, dict)
    ]


class _Route(Struct, frozen=True, kw_only=True):
    """How a server is reached. Sessions with equal routes share one server."""

    name: str
    home: str
    startup_seconds: float
    env: dict[str, str]


class StdioRoute(_Route, frozen=True, kw_only=True):
    argv: tuple[str, ...]
    cwd: str
    umask: int | None = None


class HttpRoute(_Route, frozen=True, kw_only=True):
    url: str
    headers: dict[str, str]
    oauth: OAuth
    scopes: tuple[str, ...] | None
    resource: str | None

    @property
    def has_token(self) -> bool:
        return "authorization" in self.headers


Route = StdioRoute | HttpRoute


def route_to(name: str, server: McpServer, settings: Settings) -> Route:
    """Raises if the settings are incomplete, or the administrator does not allow the server."""
    caller, allowed = settings.caller, settings.requirements.mcp_servers
    if bool(server.command) == bool(server.url):
        raise TriodeError("it needs either `command` or `url`")
    if allowed is not None and not (name in allowed and allowed[name].admits(server)):
        raise TriodeError("the administrator's requirements.toml does not allow it")
    env = {key: value for key, value in caller.env.items() if _NETWORK_VARIABLES.fullmatch(key)}
    if server.command:
        env |= PYTHON_TEXT | {
            key: caller.env[key]
            for key in (*_INHERITED_VARIABLES, *server.env_vars)
            if key in caller.env
        }
        return StdioRoute(
            name=name,
            home=str(caller.home),
            startup_seconds=server.startup_timeout_sec,
            env=env | server.env,
            argv=(server.command, *server.args),
            cwd=server.cwd or str(caller.cwd),
            umask=caller.umask,
        )
    return HttpRoute(
        name=name,
        home=str(caller.home),
        startup_seconds=server.startup_timeout_sec,
        env=env,
        url=checked_url(server.url or ""),
        headers=_headers(name, server, caller.env),
        oauth=server.oauth,
        scopes=server.scopes,
        resource=server.oauth_resource,
    )


def checked_server_name(name: str) -> str:
    if not re.fullmatch(r"[\w-]+", name, re.ASCII):
        raise TriodeError("A server's name may hold letters, digits, - and _.")
    return name


def checked_url(url: str) -> str:
    if not re.fullmatch(r"(?i)https?://[^\s/]+\S*", url):
        raise TriodeError("its `url` must begin with https:// or http://, and hold no space")
    return url


def _text(block: Block) -> str:
    body = block.get("resource", block)
    if "text" in body:
        return str(body["text"])
    facts = (body.get(key) for key in ("mimeType", "uri", "name", "description"))
    return f"[{block.get('type')}: {', '.join(filter(None, facts))}]"


def _data(body: Block) -> str | None:
    return body.get("data") or body.get("blob")


def _table(value: object) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def _is_repeated_as_text(structured: object, blocks: list[Block]) -> bool:
    """Whether the text blocks repeat the structured result, which is then not sent twice."""
    texts = [block.get("text") for block in blocks]

    def says(text: str | None, value: object) -> bool:
        with suppress(msgspec.DecodeError, RecursionError):
            return text is not None and (text == value or msgspec.json.decode(text) == value)
        return False

    # The Python SDK wraps a plain value like this, and gives each item of a list its own block.
    if texts and isinstance(structured, dict) and list(structured) == ["result"]:
        value = structured["result"]
        items = value if isinstance(value, list) else [value]
        if len(items) == len(texts) and all(map(says, texts, items)):
            return True
    return any(says(text, structured) for text in texts)


def _options(schema: dict[str, Any]) -> list[tuple[str, Any]]:
    match schema:
        case {"oneOf": list(titled)} | {"anyOf": list(titled)}:
            known = (each for each in titled if isinstance(each, dict) and "const" in each)
            return [(str(each.get("title", each["const"])), each["const"]) for each in known]
        case {"enum": list(values)}:
            return [(str(value), value) for value in values]
    return []


def _headers(name: str, server: McpServer, env: Mapping[str, str]) -> dict[str, str]:
    headers = configured_headers(server.http_headers, server.env_http_headers, env)
    if variable := server.bearer_token_env_var:
        if not env.get(variable):
            raise TriodeError(f"the variable {variable}, which holds its token, is not set")
        headers["authorization"] = f"Bearer {env[variable].strip()}"
    return checked_headers(headers, name)
