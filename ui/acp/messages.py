"""The messages of the Agent Client Protocol, version 1, as far as triode reads them."""

import re
from typing import Any, Literal
from urllib.parse import unquote, urlsplit

from triode.pipeline.paths import is_absolute
from triode.pipeline.protocol import items
from triode.pipeline.protocol.base import Notification, Request, WireStruct

Json = dict[str, Any]


class AuthCapabilities(WireStruct):
    terminal: bool | None = False


class ClientCapabilities(WireStruct):
    auth: AuthCapabilities | None = None


class Initialize(WireStruct):
    protocol_version: int
    client_capabilities: ClientCapabilities | None = None

    @property
    def has_terminal(self) -> bool:
        """Whether the editor can run triode in a terminal, for the user to sign in."""
        auth = self.client_capabilities and self.client_capabilities.auth
        return bool(auth and auth.terminal)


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

    def setting(self) -> Json:
        if self.type == "http":
            return {"url": self.url, "http_headers": {h.name: h.value for h in self.headers}}
        env = {variable.name: variable.value for variable in self.env}
        return {"command": self.command, "args": list(self.args), "env": env}


class NewSession(WireStruct, kw_only=True):
    cwd: str
    mcp_servers: tuple[McpServer, ...] = ()

    def __post_init__(self) -> None:
        if not is_absolute(self.cwd):
            raise ValueError("cwd must be an absolute path")

    def config(self) -> Json:
        """Names that differ only in characters which a key cannot have are numbered."""
        settings: Json = {}
        for server in self.mcp_servers:
            plain = key = f"mcp_servers.{re.sub(r'[^A-Za-z0-9_-]', '_', server.name)}"
            number = 1
            while key in settings:
                key = f"{plain}_{(number := number + 1)}"
            settings[key] = server.setting()
        return settings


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
    # Such as a PDF. The model can read it with a command, if it is a file.
    where = _path_or_uri(block.resource.uri)
    if is_absolute(where):
        return items.MentionInput(where.rpartition("/")[2], where)
    return items.TextInput(f"[The attachment {where} is left out, as it is not text or an image.]")


def _path_or_uri(uri: str) -> str:
    """The model works with paths. A fragment names the selected lines."""
    parts = urlsplit(uri)
    if parts.scheme != "file":
        return uri
    path = re.sub(r"^/(?=[A-Za-z]:/)", "", unquote(parts.path))  # A drive of Windows.
    return path + (f"#{parts.fragment}" if parts.fragment else "")
