"""The messages of the Agent Client Protocol, version 1, as far as triode reads them."""

import re
from typing import Any, Literal
from urllib.parse import unquote, urlsplit

from triode.pipeline.protocol import items
from triode.pipeline.protocol.base import Notification, ProtocolError, Request, WireStruct

Json = dict[str, Any]


class Initialize(WireStruct):
    protocol_version: int


class Pair(WireStruct):
    name: str
    value: str


class McpServer(WireStruct):
    name: str
    type: Literal["stdio", "http"] = "stdio"
    command: str = ""
    args: tuple[str, ...] = ()
    env: tuple[Pair, ...] = ()
    url: str = ""
    headers: tuple[Pair, ...] = ()

    def setting(self) -> tuple[str, Json]:
        key = f"mcp_servers.{re.sub(r'[^A-Za-z0-9_-]', '_', self.name)}"
        if self.type == "http":
            return key, {"url": self.url, "http_headers": {h.name: h.value for h in self.headers}}
        env = {variable.name: variable.value for variable in self.env}
        return key, {"command": self.command, "args": list(self.args), "env": env}


class NewSession(WireStruct, kw_only=True):
    cwd: str
    mcp_servers: tuple[McpServer, ...] = ()

    def __post_init__(self) -> None:
        if not self.cwd.startswith("/"):
            raise ValueError("cwd must be an absolute path")


class LoadSession(NewSession, kw_only=True):
    session_id: str


class ListSessions(WireStruct):
    cwd: str | None = None
    cursor: str | None = None


class AboutSession(WireStruct):
    session_id: str


class SetMode(AboutSession):
    mode_id: Literal["read-only", "workspace-write", "danger-full-access"]


class SetConfigOption(AboutSession):
    config_id: str
    value: str


class Text(WireStruct, tag="text"):
    text: str


class Image(WireStruct, tag="image"):
    data: str
    mime_type: str


class ResourceLink(WireStruct, tag="resource_link"):
    uri: str
    name: str


class Contents(WireStruct):
    uri: str
    text: str | None = None
    blob: str = ""
    mime_type: str = ""


class Resource(WireStruct, tag="resource"):
    resource: Contents


Block = Text | Image | ResourceLink | Resource


class Prompt(AboutSession):
    prompt: tuple[Block, ...]


class SessionUpdate(Notification):
    method = "session/update"
    session_id: str
    update: Json


class Outcome(WireStruct):
    outcome: Literal["selected", "cancelled"]
    option_id: str = ""


class Permission(WireStruct):
    outcome: Outcome


class RequestPermission(Request[Permission]):
    method = "session/request_permission"
    session_id: str
    tool_call: Json
    options: tuple[Json, ...]


def as_input(block: Block) -> items.Input:
    match block:
        case Text():
            return items.TextInput(block.text)
        case Image():
            return items.ImageInput(f"data:{block.mime_type};base64,{block.data}")
        case ResourceLink():
            return items.MentionInput(block.name, _path_or_uri(block.uri))
        case Resource(Contents(uri, str(text))):
            return items.TextInput(f'<attached from="{_path_or_uri(uri)}">\n{text}\n</attached>')
        case Resource(contents) if contents.mime_type.startswith("image/"):
            return as_input(Image(contents.blob, contents.mime_type))
    raise ProtocolError(
        f"{block.resource.uri} is neither text nor an image", ProtocolError.BAD_PARAMS
    )


def _path_or_uri(uri: str) -> str:
    """The model works with paths. A fragment names the selected lines."""
    parts = urlsplit(uri)
    if parts.scheme != "file":
        return uri
    return unquote(parts.path) + (f"#{parts.fragment}" if parts.fragment else "")
