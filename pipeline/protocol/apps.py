"""Messages about apps, which are the remote MCP servers in the settings, with their sign-ins."""

from typing import Annotated

from msgspec import Meta

from triode.pipeline.protocol.base import Notification, Request, WireStruct
from triode.pipeline.protocol.extensions import RuntimeStatus
from triode.pipeline.protocol.requests import Page


class App(WireStruct):
    id: str
    name: str
    description: str  # Its address, without the parts that may hold a secret.
    is_accessible: bool
    is_enabled: bool
    state: RuntimeStatus  # Ours
    error: str | None = None  # Ours


class AppList(Request[Page[App]]):
    """Each list tries again those that are not connected."""

    method = "app/list"
    thread_id: str | None = None


class AppListUpdated(Notification):
    method = "app/list/updated"
    data: tuple[App, ...]


class InstalledApp(WireStruct):
    id: str
    enabled: bool
    callable: bool


class InstalledApps(WireStruct):
    apps: tuple[InstalledApp, ...]


class AppInstalled(Request[InstalledApps]):
    """Without `force_refresh`, it answers at once from what is known."""

    method = "app/installed"
    thread_id: str | None = None
    force_refresh: bool = False


class AppTool(WireStruct):
    name: str
    description: str
    is_read_only: bool
    is_enabled: bool = True


class AppDetails(WireStruct):
    id: str
    name: str
    description: str
    tool_summaries: tuple[AppTool, ...] = ()


class AppsRead(WireStruct):
    apps: tuple[AppDetails, ...]
    missing_app_ids: tuple[str, ...]


class AppRead(Request[AppsRead]):
    method = "app/read"
    app_ids: Annotated[tuple[str, ...], Meta(max_length=100)]
    include_tools: bool = False
    thread_id: str | None = None


class AppConnecting(WireStruct):
    authorization_url: str | None = None  # The page to sign in at, if the app asks for that.


class AppConnect(Request[AppConnecting]):
    """Ours. With a `url`, it first adds the app to config.toml, unless nothing answers there."""

    method = "app/connect"
    id: str
    url: str | None = None
    thread_id: str | None = None


class AppConnectWait(Request[App]):
    """Ours. It answers when the sign-in that this client began has ended."""

    method = "app/connect/wait"
    id: str
    thread_id: str | None = None
