"""Copies a plugin's files into the home, and removes them. None of them is run."""

import os
import shutil
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import tomlkit
from msgspec.structs import replace

from triode.actors.config.edit import write_values
from triode.actors.config.load import plugins_folder
from triode.actors.config.plugins import inside, layer_of, read_plugin
from triode.actors.config.spelling import files_ending, spellings
from triode.actors.system.files import locked, private_folder, read_prose
from triode.actors.system.trees import scratch_folder, walk
from triode.pipeline.config.settings import Caller
from triode.pipeline.errors import TriodeError
from triode.pipeline.plugins import (
    Plugin,
    checked_name,
    role_of,
)

MAX_FILES, MAX_BYTES = 50_000, 2**30


def examine(source: Path, name: str, caller: Caller) -> Plugin:
    """Reads the plugin at its source. Raises if it could not be installed."""
    plugin = read_plugin(source)
    plugin = replace(plugin, name=checked_name(plugin.name or name))
    layer = layer_of(plugin, caller, caller.cwd)
    _check_tree(source, caller)
    return replace(plugin, warnings=plugin.warnings + layer.warnings)


def install(source: Path, name: str, caller: Caller) -> Plugin:
    """Replaces any earlier version, and returns the installed plugin, which is not yet trusted."""
    name = examine(source, name, caller).name
    target = plugins_folder(caller) / name
    with _scratch(caller) as scratch:
        copy = scratch / "new"
        copy_tree(source, copy, caller)
        _write_roles(read_plugin(copy))
        write_values(caller, {("plugins", name, "trusted"): None})
        if os.path.lexists(target):
            target.rename(scratch / "old")
        copy.rename(target)
    return examine(target, name, caller)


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
    """A folder beside the plugins, so that one rename installs or removes a whole plugin."""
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


def copy_tree(source: Path, copy: Path, caller: Caller) -> None:
    """Folders do not keep their modes, since a read-only one could not be moved."""
    _check_tree(source, caller)
    copy.mkdir(0o700)
    for path in _entries(source):
        target = copy / path.relative_to(source)
        if path.is_dir() and not path.is_symlink():
            os.listdir(path)  # Raises for an unreadable folder, which the walk would leave out.
            target.mkdir(0o700)
        elif path.name != ".git":
            shutil.copy2(path, target, follow_symlinks=False)
    _check_tree(copy, caller)


def _write_roles(plugin: Plugin) -> None:
    for folder in plugin.agents:
        for name, file in agent_files(folder).items():
            role = folder / f"{name}.toml"
            is_written = os.path.lexists(role) or spellings(folder, role.name)
            if not is_written:
                role.write_text(role_text(file, name), "utf-8")


def agent_files(folder: Path) -> dict[str, Path]:
    """The agents in Claude Code's form, by name. Of two namesakes, each has its subfolder's too."""
    files = (file for parent, _, _ in walk(folder) for file in files_ending(Path(parent), ".md"))
    agents = sorted(file for file in files if file.stem.lower() != "readme")
    uses = Counter(file.stem for file in agents)

    def name(file: Path) -> str:
        above = file.parent.relative_to(folder).parts if uses[file.stem] > 1 else ()
        return "-".join([*above, file.stem])

    return {name(file): file for file in agents}


def role_text(agent: Path, name: str) -> str:
    return tomlkit.dumps(role_of(read_prose(agent) or "", name))
