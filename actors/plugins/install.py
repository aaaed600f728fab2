"""Puts a plugin's files into the home and takes them out. None of them is run."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import tomlkit
from msgspec.structs import replace

from triode.actors.config.edit import write_values
from triode.actors.config.spelling import files_ending, spellings
from triode.actors.plugins import plugins_folder
from triode.actors.plugins.reading import first_json, inside, is_plugin, layer_of, read_plugin
from triode.actors.system.files import located, locked, private_folder, read_text
from triode.actors.system.git import GitError, users_git
from triode.actors.system.trees import scratch_folder, walk
from triode.pipeline.config.settings import Caller, Settings
from triode.pipeline.errors import TriodeError
from triode.pipeline.plugins import (
    MARKETS,
    Location,
    Market,
    Plugin,
    checked_name,
    is_git_url,
    location_of,
    role_of,
)

# MERGED actors/plugins/install: Puts a plugin's files into the home and takes them out. None of them is run.
MAX_FILES, MAX_BYTES = 50_000, 2**30


def examine(source: Path, name: str, caller: Caller) -> Plugin:
    """The plugin as it lies at its source. Raises if it could not be installed."""
    plugin = read_plugin(source)
    plugin = replace(plugin, name=checked_name(plugin.name or name))
    layer_of(plugin, caller)
    _check_tree(source, caller)
    return plugin


def install(source: Path, name: str, caller: Caller) -> Plugin:
    """Replaces an earlier version. The new one is not trusted; it is returned as it now lies."""
    name = examine(source, name, caller).name
    target = plugins_folder(caller) / name
    with _scratch(caller) as scratch:
        copy = scratch / "new"
        _copy_tree(source, copy)
        _check_tree(copy, caller)
        _write_roles(read_plugin(copy))
        write_values(caller, {("plugins", name, "trusted"): None})
        if os.path.lexists(target):
            target.rename(scratch / "old")
        copy.rename(target)
    return replace(read_plugin(target), name=name)


def trust(name: str, caller: Caller) -> None:
    write_values(caller, {("plugins", name, "trusted"): True})


def remove(name: str, caller: Caller) -> None:
    target = plugins_folder(caller) / checked_name(name)
    if not os.path.lexists(target):
        raise TriodeError(f"No plugin {name} is installed. `triode plugin list` shows them.")
    with _scratch(caller) as scratch:
        write_values(caller, {("plugins", name): None})
        target.rename(scratch / "old")


@contextmanager
def _scratch(caller: Caller) -> Iterator[Path]:
    """Beside the plugins, so that a running session sees each of them whole or not at all."""
    folder = private_folder(plugins_folder(caller))
    with locked(folder), scratch_folder(".", folder) as scratch:
        yield scratch


def _entries(root: Path) -> Iterator[Path]:
    for parent, folders, files in walk(root):
        folders[:] = [name for name in folders if name != ".git"]
        yield from (Path(parent, name) for name in (*folders, *files))


def _check_tree(root: Path, caller: Caller) -> None:
    if caller.home.resolve().is_relative_to(root.resolve()):
        raise TriodeError(f"{root} holds triode's home, so it cannot be copied there.")
    size = 0
    for count, path in enumerate(_entries(root), 1):
        inside(root, str(path.relative_to(root)))
        if not (path.is_symlink() or path.is_file() or path.is_dir()):
            raise TriodeError(f"{path} is not a file, a folder or a link.")
        size += path.lstat().st_size
        if count > MAX_FILES or size > MAX_BYTES:
            raise TriodeError(f"{root} is over the limit of {MAX_FILES:,} files and 1 GiB.")


def _copy_tree(source: Path, copy: Path) -> None:
    """Folders do not keep their modes, since a read-only one could not be moved."""
    copy.mkdir(0o700)
    for path in _entries(source):
        target = copy / path.relative_to(source)
        if path.is_dir() and not path.is_symlink():
            os.listdir(path)  # Raises for an unreadable folder, which the walk would leave out.
            target.mkdir(0o700)
        elif path.name != ".git":
            shutil.copy2(path, target, follow_symlinks=False)


def _write_roles(plugin: Plugin) -> None:
    for folder in plugin.agents:
        for file in files_ending(folder, ".md"):
            role = file.with_suffix(".toml")
            is_written = os.path.lexists(role) or spellings(folder, role.name)
            if file.stem.lower() != "readme" and not is_written:
                table = role_of(read_text(file) or "", file.stem)
                role.write_text(tomlkit.dumps(table), "utf-8")


# MERGED actors/plugins/sources: Finds the folder that a path, a git URL or a marketplace's entry stands for.
_FETCH_SECONDS = 600


@contextmanager
def plugin_source(source: str, settings: Settings) -> Iterator[tuple[Path, str]]:
    """The plugin's folder, and its name if its manifest should give none."""
    name, at, market = source.partition("@")
    if at and not is_git_url(source) and not os.path.exists(_local(source, settings)):
        with open_market(market, settings) as (folder, offered):
            where = offered.listing(name).location
            with _fetched(where, folder, settings) as root:
                yield root, name
        return
    with _folder_of(source, settings) as root:
        if not is_plugin(root):
            raise TriodeError(_no_plugin(source, root))
        stem = Path(location_of(source).url or root).name
        yield root, stem.rpartition(":")[2].removesuffix(".git")


@contextmanager
def open_market(source: str, settings: Settings) -> Iterator[tuple[Path, Market]]:
    """`source` may be the name under which it was saved."""
    saved = settings.config.marketplaces.get(source)
    with _folder_of(saved.source if saved else source, settings) as folder:
        if (market := first_json(folder, MARKETS, Market)) is None:
            raise TriodeError(f"{source} is not a marketplace: it has no {MARKETS[0]}.")
        yield folder, market


def lasting(source: str, settings: Settings) -> str:
    """Spelled so that it means the same in any folder."""
    return source if is_git_url(source) else str(_local(source, settings))


def _no_plugin(source: str, root: Path) -> str:
    if market := first_json(root, MARKETS, Market):
        names = ", ".join(listing.name for listing in market.plugins)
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
