"""Finds the programs that triode runs outside the sandbox, and makes their environment.

The model can write to the workspace, and a project can ship programs of its own. So neither may
supply a program, or a folder on a search path, for anything that runs unconfined.
"""

import os
import sys
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from triode.actors.system.files import is_in_checkout, located, resolved
from triode.actors.system.project_root import original_of, project_top
from triode.pipeline.config.settings import Settings
from triode.pipeline.paths import is_absolute
from triode.pipeline.sandbox.environment import speaks_bash

SEARCH_PATHS = {"PATH", "PYTHONPATH", "NODE_PATH", "PERL5LIB", "RUBYLIB", "CLASSPATH"}
SEARCH_PATHS |= {"LD_LIBRARY_PATH", "DYLD_LIBRARY_PATH", "GIT_EXEC_PATH"}
if sys.platform == "win32":  # Its `os.defpath` begins with the working folder.
    DEFAULT_PATH = os.path.join(os.environ.get("SYSTEMROOT", r"C:\Windows"), "System32")
else:
    DEFAULT_PATH = os.defpath
_PROGRAM_ENDINGS = (".exe", ".com", ".cmd", ".bat")


def outside_environment(settings: Settings) -> dict[str, str]:
    """The caller's variables, less the folders where the model or its project can put code."""
    untrusted, env = _untrusted_folders(settings), dict(settings.caller.env)
    for name in SEARCH_PATHS & env.keys():
        # An empty or relative entry means the working folder.
        absolute = (entry for entry in env.pop(name).split(os.pathsep) if is_absolute(entry))
        if kept := [
            each for each in absolute if _are_outside(untrusted, each, str(resolved(each)))
        ]:
            env[name] = os.pathsep.join(kept)
    return {"PATH": DEFAULT_PATH} | env


def find_programs(settings: Settings, *names: str) -> Iterator[str | None]:
    """Where each of triode's own tools is on PATH, passing over any that a project supplies."""
    folders, home = _search_path(settings), resolved(settings.caller.user_home)
    projects = (name for name in settings.config.projects if not home.is_relative_to(name))
    untrusted = (*_untrusted_folders(settings), *(_as_prefix(p.rstrip("/")) for p in projects))

    def is_from_project(path: str) -> bool:
        folder = Path(path).parent
        in_environment = folder.name == ".bin" or os.path.exists(folder.parent / "pyvenv.cfg")
        return in_environment or is_in_checkout(folder, home)

    def candidates(name: str) -> Iterator[str]:
        for path in _spellings(name, folders):
            if os.access(path, os.X_OK) and os.path.isfile(path):
                # With its folder resolved, no link on the way can be swapped later.
                folder, file = os.path.split(path)
                real = os.path.join(resolved(folder), file)
                target = str(resolved(real)) if os.path.islink(real) else real
                if _are_outside(untrusted, real, target) and not any(
                    map(is_from_project, {real, target})
                ):
                    yield real

    return (next(candidates(name), None) for name in names)


def folders_on_path(env: Mapping[str, str]) -> list[str]:
    """Without the relative ones, which would lead into the working folder."""
    return [*filter(is_absolute, env.get("PATH", DEFAULT_PATH).split(os.pathsep))]


def which(name: str, folders: Iterable[str], cwd: Path) -> str | None:
    """Unlike `shutil.which` on Windows, it looks in `cwd` only for a name with a folder in it."""
    paths = _spellings(name, [str(cwd)] if os.path.dirname(name) else folders)
    return next((path for path in paths if os.access(path, os.X_OK) and os.path.isfile(path)), None)


def default_shell(settings: Settings) -> str:
    """Bash, which models write whatever they are told. Without it, zsh or sh.

    On Windows it is PowerShell, unless triode was started from Git Bash. The `bash` on PATH is
    often that of WSL, which is another machine.
    """
    if sys.platform == "win32":
        own = settings.caller.env.get("SHELL", "")
        bash = [own] if is_absolute(own) and speaks_bash(own) else []
        built_in = os.path.join(DEFAULT_PATH, r"WindowsPowerShell\v1.0\powershell.exe")
        return next(filter(None, find_programs(settings, *bash, "pwsh")), built_in)
    return next(filter(None, find_programs(settings, "bash", "/bin/bash", "zsh")), "/bin/sh")


def users_shell(settings: Settings) -> str:
    """For the login profile and the user's own commands: their shell, if it is bash or zsh."""
    if sys.platform == "win32":
        return default_shell(settings)
    own = settings.caller.env.get("SHELL", "")
    return (speaks_bash(own) and next(find_programs(settings, own))) or default_shell(settings)


def workspace_folders(settings: Settings, *projects: Path) -> list[Path]:
    """The real folders of the workspace, its writable roots and any other `projects`.

    A project that holds the user's home is left out, since the sandbox never lets all of it be
    written.
    """
    cwd, home = settings.caller.cwd, resolved(settings.caller.user_home)
    own = {cwd, settings.project_root or cwd, settings.trust_folder or cwd, *projects}
    roots = [root for root in map(resolved, own) if not home.is_relative_to(root)]
    added = settings.config.sandbox_workspace_write.writable_roots
    return roots + [located(root, cwd, home) for root in added]


def _search_path(settings: Settings) -> list[str]:
    return folders_on_path(settings.caller.env)


def _spellings(name: str, folders: Iterable[str]) -> Iterator[str]:
    endings: tuple[str, ...] = ("",)
    if sys.platform == "win32" and not name.lower().endswith(_PROGRAM_ENDINGS):
        endings = _PROGRAM_ENDINGS
    return (os.path.join(folder, name + ending) for folder in folders for ending in endings)


def _as_prefix(folder: str | Path) -> str:
    return os.path.normcase(folder) + os.sep


def _untrusted_folders(settings: Settings) -> tuple[str, ...]:
    """The folders in which the model or a project can put code, each with a trailing slash."""
    cwd = settings.caller.cwd
    # The caller's shell may have set PATH up for another folder than the one that is worked in.
    shell_folder = Path(settings.caller.env.get("PWD") or cwd)
    is_elsewhere = shell_folder.is_absolute() and shell_folder != cwd
    others = [project_top(shell_folder, settings)] if is_elsewhere else []
    others += filter(None, [original_of(settings.project_root or cwd, settings)])
    return tuple(map(_as_prefix, workspace_folders(settings, *others)))


def _are_outside(untrusted: tuple[str, ...], *paths: str) -> bool:
    return not any(_as_prefix(path).startswith(untrusted) for path in paths)
