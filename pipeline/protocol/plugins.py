"""The messages that list, install and remove plugins and their marketplaces."""

from typing import Literal

from triode.pipeline.protocol.base import Empty, Request, Result, WireStruct


class PluginSource(WireStruct, omit_defaults=True):
    type: Literal["local", "git"]
    path: str | None = None
    url: str | None = None
    ref_name: str | None = None


class PluginInterface(WireStruct):
    short_description: str
    capabilities: tuple[()] = ()
    screenshots: tuple[()] = ()
    screenshot_urls: tuple[()] = ()


class PluginSummary(WireStruct):
    id: str  # NAME@MARKETPLACE
    name: str
    source: PluginSource
    interface: PluginInterface
    installed: bool = False
    enabled: bool = False
    local_version: str | None = None
    state: str | None = None  # Ours: "on", "off" or "needs trust", if it is installed.
    install_policy: Literal["AVAILABLE"] = "AVAILABLE"
    auth_policy: Literal["ON_USE"] = "ON_USE"


class ListedMarket(WireStruct):
    name: str
    path: str
    plugins: tuple[PluginSummary, ...]


class MarketError(WireStruct):
    marketplace_path: str
    message: str


class Markets(WireStruct):
    marketplaces: tuple[ListedMarket, ...]
    marketplace_load_errors: tuple[MarketError, ...]


class PluginList(Request[Markets]):
    """All that the user's marketplaces offer, and those of the projects of `cwds`."""

    method = "plugin/list"
    cwds: tuple[str, ...] = ()
    marketplace_kinds: tuple[str, ...] = ("local",)  # The other kinds are OpenAI's.


class PluginInstalled(Request[Markets]):
    """It fetches nothing."""

    method = "plugin/installed"
    cwds: tuple[str, ...] = ()


class PluginRequest(Request[Result]):
    plugin_name: str
    marketplace_path: str


class PluginSkill(WireStruct):
    name: str
    description: str
    enabled: bool


class PluginHook(WireStruct):
    key: str
    event_name: str


class PluginDetail(WireStruct):
    marketplace_name: str
    marketplace_path: str
    summary: PluginSummary
    description: str
    skills: tuple[PluginSkill, ...]
    hooks: tuple[PluginHook, ...]
    mcp_servers: tuple[str, ...]
    apps: tuple[()] = ()
    app_templates: tuple[()] = ()


class PluginResult(WireStruct):
    plugin: PluginDetail


class PluginRead(PluginRequest[PluginResult]):
    method = "plugin/read"


class Installed(WireStruct):
    auth_policy: Literal["ON_USE"] = "ON_USE"
    apps_needing_auth: tuple[()] = ()


class PluginInstall(PluginRequest[Installed]):
    """Its servers and hooks stay off until the user trusts it."""

    method = "plugin/install"


class PluginUninstall(Request[Empty]):
    method = "plugin/uninstall"
    plugin_id: str


class Reconciled(WireStruct):
    changed_plugins: tuple[()] = ()
    failed_remote_plugin_ids: tuple[()] = ()
    failed_materialization_remote_plugin_ids: tuple[()] = ()


class PluginReconcile(Request[Reconciled]):
    """Nothing ever changes, since no plugin follows a remote account."""

    method = "plugin/reconcile"


class MarketAdded(WireStruct):
    marketplace_name: str
    installed_root: str
    already_added: bool


class MarketAdd(Request[MarketAdded]):
    method = "marketplace/add"
    source: str
    ref_name: str | None = None


class MarketRemoved(WireStruct):
    marketplace_name: str


class MarketRemove(Request[MarketRemoved]):
    method = "marketplace/remove"
    marketplace_name: str


class UpgradeError(WireStruct):
    marketplace_name: str
    message: str


class Upgraded(WireStruct):
    selected_marketplaces: tuple[str, ...]
    upgraded_roots: tuple[str, ...]
    errors: tuple[UpgradeError, ...]


class MarketUpgrade(Request[Upgraded]):
    """Fetches the list of one marketplace again, or those of all. Installed plugins stay."""

    method = "marketplace/upgrade"
    marketplace_name: str | None = None
