"""Requests that browse marketplaces, and install and remove plugins. They all block on files."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import trio
from msgspec.structs import replace

from triode.actors.config.load import load_settings
from triode.actors.extensions.skill_files import skills_of_plugin
from triode.actors.plugins import install, installed_plugins, plugins_folder, sources
from triode.actors.server.connection import Connection, Handler, Handlers
from triode.actors.system.files import checked_path
from triode.pipeline.config.settings import Settings
from triode.pipeline.errors import TriodeError, explained
from triode.pipeline.hooks.hook import hooks_in
from triode.pipeline.plugins import MARKETS, MarketListing, Plugin, is_git_url
from triode.pipeline.protocol import plugins as protocol
from triode.pipeline.protocol.base import Empty
from triode.pipeline.protocol.overrides import with_overrides

_OTHERS = "installed"  # The marketplace of the installed plugins that no other one lists.


def list_offered(settings: Settings, request: protocol.PluginList) -> protocol.Markets:
    if "local" not in request.marketplace_kinds:
        return protocol.Markets((), ())
    return _markets(settings, request.cwds, may_fetch=True)


def list_installed(settings: Settings, request: protocol.PluginInstalled) -> protocol.Markets:
    found = _markets(settings, request.cwds, may_fetch=False)
    markets = (
        replace(market, plugins=tuple(each for each in market.plugins if each.installed))
        for market in found.marketplaces
    )
    return replace(found, marketplaces=tuple(market for market in markets if market.plugins))


def read(settings: Settings, request: protocol.PluginRead) -> protocol.PluginResult:
    installed = _installed(settings)
    with _source_of(request, settings) as (market, folder):
        plugin = install.examine(folder, request.plugin_name, settings.caller)
        summary = _summary(installed.get(plugin.name, plugin), market, plugin.name in installed)
        skills = skills_of_plugin(plugin, settings)
    hooks, _ = hooks_in(plugin.hooks, plugin.source, "user")
    is_held = plugin.runs and summary.state != "on"
    advice = f"Its servers and hooks run only after `triode plugin trust {plugin.name}`."
    return protocol.PluginResult(
        protocol.PluginDetail(
            market,
            request.marketplace_path,
            summary,
            f"{plugin.description} {advice if is_held else ''}".strip(),
            tuple(protocol.PluginSkill(s.name, s.description, s.enabled) for s in skills),
            tuple(protocol.PluginHook(hook.key, hook.event_name) for hook in hooks),
            tuple(plugin.servers),
        )
    )


def add(settings: Settings, request: protocol.PluginInstall) -> protocol.Installed:
    with _source_of(request, settings) as (_, folder):
        install.install(folder, request.plugin_name, settings.caller)
    return protocol.Installed()


def remove(settings: Settings, request: protocol.PluginUninstall) -> Empty:
    install.remove(request.plugin_id.partition("@")[0], settings.caller)
    return Empty()


def add_market(settings: Settings, request: protocol.MarketAdd) -> protocol.MarketAdded:
    source = request.source
    if request.ref_name:
        if not is_git_url(source):
            raise TriodeError("refName goes only with a git URL.")
        source = f"{source.partition('#')[0]}#{request.ref_name}"
    name = sources.save_market(source, settings)
    folder = sources.market_folder(source, settings)
    return protocol.MarketAdded(name, str(folder), name in settings.config.marketplaces)


def remove_market(settings: Settings, request: protocol.MarketRemove) -> protocol.MarketRemoved:
    sources.forget_market(request.marketplace_name, settings)
    return protocol.MarketRemoved(request.marketplace_name)


def upgrade_markets(settings: Settings, request: protocol.MarketUpgrade) -> protocol.Upgraded:
    names = [request.marketplace_name] if request.marketplace_name else settings.config.marketplaces
    urls = {n: url for n in names if is_git_url(url := sources.saved_source(n, settings))}
    roots, errors = [], []
    for name, url in urls.items():
        try:
            sources.fetch_market(url, settings)
            roots.append(str(sources.market_folder(url, settings)))
        except (TriodeError, OSError) as error:
            errors.append(protocol.UpgradeError(name, str(explained(error))))
    return protocol.Upgraded(tuple(urls), tuple(roots), tuple(errors))


def _markets(settings: Settings, cwds: tuple[str, ...], may_fetch: bool) -> protocol.Markets:
    """Each installed plugin is shown as such once, in the first marketplace that lists its name."""
    unlisted, broken = installed_plugins(settings.caller, settings.config)
    left, markets = {plugin.name: plugin for plugin in unlisted}, []
    others = str(plugins_folder(settings.caller))
    errors = [protocol.MarketError(others, warning) for warning in broken]
    saved = [market.source for market in settings.config.marketplaces.values()]
    for source in dict.fromkeys([*saved, *_project_markets(settings, cwds)]):
        folder = sources.market_folder(source, settings)
        try:
            if is_git_url(source) and not folder.exists():
                if not may_fetch:
                    continue
                sources.fetch_market(source, settings)
            with sources.open_market(str(folder), settings) as (_, market):
                listed = [_offer(each, market.name, folder, left) for each in market.listings]
            file = next(folder / name for name in MARKETS if (folder / name).exists())
            markets.append(protocol.ListedMarket(market.name, str(file), tuple(listed)))
        except (TriodeError, OSError) as error:
            errors.append(protocol.MarketError(str(folder), str(explained(error))))
    if left:
        rest = tuple(_summary(plugin, _OTHERS, is_installed=True) for plugin in left.values())
        markets.append(protocol.ListedMarket(_OTHERS, others, rest))
    return protocol.Markets(tuple(markets), tuple(errors))


def _project_markets(settings: Settings, cwds: tuple[str, ...]) -> Iterator[str]:
    for cwd in cwds:
        there = load_settings(with_overrides(settings.caller, {}, cwd))
        if there.trust == "trusted" and any((there.project / name).exists() for name in MARKETS):
            yield str(there.project)


def _offer(
    listing: MarketListing, market: str, folder: Path, left: dict[str, Plugin]
) -> protocol.PluginSummary:
    """Takes the plugin out of `left`, if it is installed."""
    if plugin := left.pop(listing.name, None):
        return _summary(plugin, market, is_installed=True)
    source = protocol.PluginSource("local", str(folder))
    with suppress(TriodeError):  # Reading or installing it says what is wrong.
        if (where := listing.location).url:
            source = protocol.PluginSource("git", where.path or None, where.url, where.ref or None)
        else:
            source = replace(source, path=str(folder / where.path))
    about = protocol.PluginInterface(listing.description)
    return protocol.PluginSummary(f"{listing.name}@{market}", listing.name, source, about)


def _summary(plugin: Plugin, market: str, is_installed: bool) -> protocol.PluginSummary:
    return protocol.PluginSummary(
        f"{plugin.name}@{market}",
        plugin.name,
        protocol.PluginSource("local", str(plugin.root)),
        protocol.PluginInterface(plugin.description),
        installed=is_installed,
        enabled=is_installed and plugin.enabled,
        local_version=plugin.version or None,
        state=plugin.state if is_installed else None,
    )


def _installed(settings: Settings) -> dict[str, Plugin]:
    return {each.name: each for each in installed_plugins(settings.caller, settings.config)[0]}


@contextmanager
def _source_of(
    request: protocol.PluginRequest[Any], settings: Settings
) -> Iterator[tuple[str, Path]]:
    """Yields the marketplace's name and the plugin's folder."""
    name, path = request.plugin_name, checked_path(request.marketplace_path)
    if path == str(plugins_folder(settings.caller)):
        if (plugin := _installed(settings).get(name)) is None:
            raise TriodeError(f"No plugin {name} is installed.")
        yield _OTHERS, plugin.root
        return
    root = next((path.removesuffix(file) for file in MARKETS if path.endswith(f"/{file}")), path)
    with (
        sources.open_market(root, settings) as (folder, market),
        sources.listed_plugin(market.listing(name), folder, settings) as found,
    ):
        yield market.name, found


def _in_thread(work: Callable[[Settings, Any], object]) -> Handler:
    async def handle(connection: Connection, request: Any) -> object:
        # A server has no terminal of the user's, where git could ask for a password.
        env = connection.caller.env | {"GIT_TERMINAL_PROMPT": "0"}
        settings = load_settings(replace(connection.caller, env=env))
        return await trio.to_thread.run_sync(work, settings, request, abandon_on_cancel=True)

    return handle


HANDLERS: Handlers = {
    protocol.PluginList: _in_thread(list_offered),
    protocol.PluginInstalled: _in_thread(list_installed),
    protocol.PluginRead: _in_thread(read),
    protocol.PluginInstall: _in_thread(add),
    protocol.PluginUninstall: _in_thread(remove),
    protocol.PluginReconcile: _in_thread(lambda settings, request: protocol.Reconciled()),
    protocol.MarketAdd: _in_thread(add_market),
    protocol.MarketRemove: _in_thread(remove_market),
    protocol.MarketUpgrade: _in_thread(upgrade_markets),
}
