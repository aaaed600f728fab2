"""What a server offers, and how the model is shown it."""

import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import msgspec
from msgspec import Struct

from triode.pipeline.config.schema import ApprovalMode, Config, McpServer, OAuth
from triode.pipeline.config.settings import Settings
from triode.pipeline.errors import TriodeError
from triode.pipeline.headers import checked_headers, configured_headers
from triode.pipeline.prompt.context import tools_bytes
from triode.pipeline.protocol.base import WireStruct
from triode.pipeline.sampling import ToolSpec
from triode.pipeline.wire.adapt import digest

# MERGED pipeline/mcp/catalog: What a server offers, and how the model is shown it.
_MAX_NAME = 64
_MAX_DESCRIPTION, _MAX_INSTRUCTIONS = 2000, 120


class Hints(WireStruct):
    """The server's own word. What it leaves unsaid is taken at its worst."""

    read_only_hint: bool = False
    destructive_hint: bool = True
    open_world_hint: bool = True


class RemoteTool(WireStruct):
    name: str
    input_schema: dict[str, Any]
    description: str = ""
    annotations: Hints = Hints()

    def spec(self, name: str) -> ToolSpec:
        schema = {"type": "object", "properties": {}} | self.input_schema
        schema.pop("$schema", None)
        return ToolSpec(name, self.description[:_MAX_DESCRIPTION], schema)


class Catalog(Struct, frozen=True):
    tools: tuple[RemoteTool, ...] = ()
    has_resources: bool = False
    has_prompts: bool = False
    instructions: str = ""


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


def tools_to_list(servers: Iterable[Sequence[ToolSpec]], room: int) -> list[ToolSpec]:
    """The smallest that fit, each whole: of half a list, the model would not look for the rest."""
    chosen: list[ToolSpec] = []
    for specs in sorted(servers, key=tools_bytes):
        if (room := room - tools_bytes(specs)) >= 0:
            chosen += specs
    return chosen


def introduction(catalogs: Mapping[str, Catalog | None]) -> str:
    lines = ["MCP servers, whose tools tool_search finds:"]
    for name, catalog in sorted(catalogs.items()):
        about = " ".join(catalog.instructions.split())[:_MAX_INSTRUCTIONS] if catalog else ""
        lines.append(f"- {name}: {about}".removesuffix(": "))
    return "\n".join(lines) if catalogs else ""


# MERGED pipeline/mcp/consent: Which MCP calls go ahead unasked. A server acts outside the sandbox.
def needs_approval(mode: ApprovalMode, hints: Hints, config: Config) -> bool:
    if mode in ("approve", "prompt"):
        return mode == "prompt"
    if hints.read_only_hint:
        return False
    if mode == "writes" or config.approval_policy == "untrusted":
        return True
    if config.sandbox_mode == "workspace-write":
        return hints.destructive_hint or hints.open_world_hint
    return config.sandbox_mode == "read-only"


# MERGED pipeline/mcp/content: What a server returns, as text and pictures for the model.
Block = dict[str, Any]


def blocks_of(result: dict[str, Any]) -> list[Block]:
    """Of a tool's result, a resource or a prompt."""
    blocks: list[Block] = [
        *result.get("content", ()),
        *({"type": "resource", "resource": each} for each in result.get("contents", ())),
        *(message["content"] for message in result.get("messages", ())),
    ]
    structured = result.get("structuredContent")
    if structured is not None and not _said_already(structured, blocks):
        blocks.append({"type": "text", "text": msgspec.json.encode(structured).decode()})
    return blocks


def text_in(blocks: Iterable[Block]) -> str:
    return "\n".join(map(_text, blocks))


def pictures_in(blocks: Iterable[Block]) -> Iterator[str]:
    """Each in base64."""
    for block in blocks:
        body = block.get("resource", block)
        if body.get("mimeType", "").startswith("image/") and (data := _data(body)):
            yield data


def _text(block: Block) -> str:
    body = block.get("resource", block)
    if "text" in body:
        return str(body["text"])
    facts = (body.get(key) for key in ("mimeType", "uri", "name", "description"))
    return f"[{block.get('type')}: {', '.join(filter(None, facts))}]"


def _data(body: Block) -> str | None:
    return body.get("data") or body.get("blob")


def _said_already(structured: object, blocks: list[Block]) -> bool:
    """Servers are meant to repeat it as text, and the model should not pay for both."""
    if blocks and isinstance(structured, dict) and list(structured) == ["result"]:
        return True  # How the Python SDK wraps a plain value.
    for block in blocks:
        with suppress(msgspec.DecodeError, RecursionError):
            if msgspec.json.decode(block.get("text", "")) == structured:
                return True
    return False


# MERGED pipeline/mcp/forms: The form that a server asks the user to fill in.
class FormField(Struct, frozen=True):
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
        """None if it is left out. Raises `ValueError` with what is wanted instead."""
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


def _options(schema: dict[str, Any]) -> list[tuple[str, Any]]:
    match schema:
        case {"oneOf": list(titled)} | {"anyOf": list(titled)}:
            known = (each for each in titled if isinstance(each, dict) and "const" in each)
            return [(str(each.get("title", each["const"])), each["const"]) for each in known]
        case {"enum": list(values)}:
            return [(str(value), value) for value in values]
    return []


# MERGED pipeline/mcp/route: How a server is reached. Sessions with equal routes share one server.
_BASICS = ("HOME", "PATH", "SHELL", "USER", "LOGNAME", "LANG", "LC_ALL", "TERM", "TMPDIR", "TZ")
_NETWORK = re.compile(r"(?i:(https?|all|no)_proxy)|SSL_CERT_(FILE|DIR)|NODE_EXTRA_CA_CERTS")


class _Route(Struct, frozen=True, kw_only=True):
    name: str
    home: str
    startup_seconds: float
    env: dict[str, str]


class Stdio(_Route, frozen=True, kw_only=True):
    argv: tuple[str, ...]
    cwd: str
    umask: int | None = None


class Http(_Route, frozen=True, kw_only=True):
    url: str
    headers: dict[str, str]
    oauth: OAuth
    scopes: tuple[str, ...] | None
    resource: str | None

    @property
    def has_token(self) -> bool:
        return "authorization" in self.headers


Route = Stdio | Http


def route_to(name: str, server: McpServer, settings: Settings) -> Route:
    """Raises if the settings give no way there, or an administrator allows none."""
    caller, allowed = settings.caller, settings.requirements.mcp_servers
    if bool(server.command) == bool(server.url):
        raise TriodeError("it needs either `command` or `url`")
    if allowed is not None and not (name in allowed and allowed[name].admits(server)):
        raise TriodeError("the administrator's requirements.toml does not allow it")
    env = {key: value for key, value in caller.env.items() if _NETWORK.fullmatch(key)}
    if server.command:
        env |= {key: caller.env[key] for key in (*_BASICS, *server.env_vars) if key in caller.env}
        return Stdio(
            name=name,
            home=str(caller.home),
            startup_seconds=server.startup_timeout_sec,
            env=env | server.env,
            argv=(server.command, *server.args),
            cwd=server.cwd or str(caller.cwd),
            umask=caller.umask,
        )
    return Http(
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


def checked_url(url: str) -> str:
    if not re.fullmatch(r"(?i)https?://[^\s/]+\S*", url):
        raise TriodeError("its `url` must begin with https:// or http://, and hold no space")
    return url


def _headers(name: str, server: McpServer, env: Mapping[str, str]) -> dict[str, str]:
    headers = configured_headers(server.http_headers, server.env_http_headers, env)
    if variable := server.bearer_token_env_var:
        if not env.get(variable):
            raise TriodeError(f"the variable {variable}, which holds its token, is not set")
        headers["authorization"] = f"Bearer {env[variable].strip()}"
    return checked_headers(headers, name)
