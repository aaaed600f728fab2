"""Finds or fetches the folder that a path, a git URL or a marketplace's entry stands for."""

import hashlib
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from triode.actors.config.edit import write_values
from triode.actors.config.plugins import first_json, inside, is_plugin
from triode.actors.plugins.install import copy_tree
from triode.actors.system.files import located, locked, private_folder, replace_file
from triode.actors.system.git import GitError, users_git
from triode.actors.system.trees import remove_tree, scratch_folder
from triode.pipeline.config.keys import Table
from triode.pipeline.config.settings import Settings
from triode.pipeline.errors import TriodeError
from triode.pipeline.json_text import encode_json
from triode.pipeline.plugins import (
    MANIFESTS,
    MARKETS,
    Location,
    Market,
    MarketListing,
    is_git_url,
    location_of,
)

_FETCH_SECONDS = 600


@contextmanager
def plugin_source(source: str, settings: Settings) -> Iterator[tuple[Path, str]]:
    """Yields the plugin's folder, and the name to use if its manifest gives none."""
    name, at, market = source.partition("@")
    if at and not is_git_url(source) and not os.path.exists(_local(source, settings)):
        with (
            open_market(market, settings) as (folder, offered),
            listed_plugin(offered.listing(name), folder, settings) as root,
        ):
            yield root, name
        return
    with _folder_of(source, settings) as root:
        if not is_plugin(root):
            raise TriodeError(_no_plugin(source, root))
        stem = Path(location_of(source).url or root).name
        yield root, stem.rpartition(":")[2].removesuffix(".git")


@contextmanager
def listed_plugin(listing: MarketListing, market: Path, settings: Settings) -> Iterator[Path]:
    with (
        _fetched(listing.location, market, settings) as fetched,
        _described(fetched, listing.manifest, settings) as root,
    ):
        yield root


@contextmanager
def open_market(source: str, settings: Settings) -> Iterator[tuple[Path, Market]]:
    """`source` may be the name under which it was saved."""
    saved = settings.config.marketplaces.get(source)
    with _folder_of(saved.source if saved else source, settings) as folder:
        if (market := first_json(folder, MARKETS, Market)) is None:
            raise TriodeError(f"{source} is not a marketplace: it has no {MARKETS[0]}.")
        yield folder, market


def save_market(source: str, settings: Settings) -> str:
    """Remembers the marketplace, and returns its name."""
    source = absolute_source(source, settings)
    with open_market(source, settings) as (folder, market):
        if is_git_url(source):
            _keep_copy(folder, source, settings)
        write_values(settings.caller, {("marketplaces", market.name, "source"): source})
    return market.name


def forget_market(name: str, settings: Settings) -> None:
    source = saved_source(name, settings)
    write_values(settings.caller, {("marketplaces", name): None})
    remove_tree(_copy_of(source, settings))


def saved_source(name: str, settings: Settings) -> str:
    if name not in settings.config.marketplaces:
        raise TriodeError(f"There is no marketplace {name}.")
    return settings.config.marketplaces[name].source


def market_folder(source: str, settings: Settings) -> Path:
    """Where to browse a marketplace. One at a git URL has a copy there, once it is fetched."""
    return _copy_of(source, settings) if is_git_url(source) else _local(source, settings)


def fetch_market(source: str, settings: Settings) -> None:
    with open_market(source, settings) as (folder, _):
        _keep_copy(folder, source, settings)


def _copy_of(url: str, settings: Settings) -> Path:
    return settings.caller.home / "marketplaces" / hashlib.sha256(url.encode()).hexdigest()[:16]


def _keep_copy(folder: Path, url: str, settings: Settings) -> None:
    target = _copy_of(url, settings)
    with locked(target.parent), scratch_folder(".", private_folder(target.parent)) as scratch:
        copy_tree(folder, scratch / "new", settings.caller)
        remove_tree(target)
        (scratch / "new").rename(target)


def absolute_source(source: str, settings: Settings) -> str:
    """The source, written so that it means the same in any folder."""
    return source if is_git_url(source) else str(_local(source, settings))


def _no_plugin(source: str, root: Path) -> str:
    if market := first_json(root, MARKETS, Market):
        names = ", ".join(listing.name for listing in market.listings)
        return f"{source} is a marketplace. Add one of its plugins as NAME@{source}: {names}."
    return f"{source} is not a plugin: it has no .codex-plugin/plugin.json, skills or .mcp.json."


def _local(path: str, settings: Settings) -> Path:
    return located(path, settings.caller.cwd, settings.caller.user_home)


@contextmanager
def _folder_of(source: str, settings: Settings) -> Iterator[Path]:
    where = location_of(source) if is_git_url(source) else Location()
    with _fetched(where, _local(source, settings), settings) as folder:
        yield folder


@contextmanager
def _fetched(where: Location, otherwise: Path, settings: Settings) -> Iterator[Path]:
    with scratch_folder("triode-plugin-") as scratch:
        if where.url:
            _check_out(where, scratch, settings)
        folder = inside(scratch if where.url else otherwise, where.path)
        if not os.path.isdir(folder):
            raise TriodeError(f"There is no folder {where.path if where.url else folder}.")
        yield folder


@contextmanager
def _described(root: Path, listed: Table, settings: Settings) -> Iterator[Path]:
    """The plugin, or a copy whose manifest also has what its marketplace says of it."""
    if not listed:
        yield root
        return
    with scratch_folder("triode-plugin-") as scratch:
        copy_tree(root, copy := scratch / "plugin", settings.caller)
        own = first_json(copy, MANIFESTS, dict) or {}
        (manifest := copy / MANIFESTS[0]).parent.mkdir(exist_ok=True)
        replace_file(manifest, encode_json(own | listed))
        yield copy


def _check_out(where: Location, folder: Path, settings: Settings) -> None:
    """With no hooks and no submodules, so that fetching runs nothing of the repository's."""
    git = users_git(settings, folder).online()
    try:
        for step in (
            ["init", "--quiet"],
            ["fetch", "--quiet", "--depth=1", "--", where.url, where.ref or "HEAD"],
            ["checkout", "--quiet", "FETCH_HEAD"],
        ):
            git.at_terminal(*step, seconds=_FETCH_SECONDS)
    except GitError as error:
        raise TriodeError(f"Cannot fetch {where.url}: {error}") from None
