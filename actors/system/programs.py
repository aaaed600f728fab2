"""Finds the programs that triode runs outside the sandbox, and makes their environment.

The model can write to the workspace, and a project can ship programs of its own. So neither may
supply a program, or a folder on a search path, for anything that runs unconfined.
"""

import os
from collections.abc import Iterator
from pathlib import Path

from triode.actors.system.files import is_in_checkout, located, resolved
from triode.actors.system.project_root import original_of, project_top
from triode.pipeline.config.settings import Settings
from triode.pipeline.sandbox.environment import speaks_bash

SEARCH_PATHS = {"PATH", "PYTHONPATH", "NODE_PATH", "PERL5LIB", "RUBYLIB", "CLASSPATH"}
SEARCH_PATHS |= {"LD_LIBRARY_PATH", "DYLD_LIBRARY_PATH", "GIT_EXEC_PATH"}


def outside_environment(settings: Settings) -> dict[str, str]:
    """The caller's variables, less the folders where the model or its project can put code."""
    untrusted, env = _untrusted_folders(settings), dict(settings.caller.env)
    for name in SEARCH_PATHS & env.keys():
        # An empty or relative entry means the working folder.
        absolute = (entry for entry in env.pop(name).split(":") if entry.startswith("/"))
        if kept := [
            each for each in absolute if _are_outside(untrusted, each, str(resolved(each)))
        ]:
            env[name] = ":".join(kept)
    return {"PATH": os.defpath} | env


def find_programs(settings: Settings, *names: str) -> Iterator[str | None]:
    """Where each of triode's own tools is on PATH, passing over any that a project supplies."""
    folders, home = _search_path(settings), resolved(settings.caller.user_home)
    projects = (name for name in settings.config.projects if not home.is_relative_to(name))
    untrusted = (*_untrusted_folders(settings), *(f"{name.rstrip('/')}/" for name in projects))

    def is_from_project(path: str) -> bool:
        folder = Path(path).parent
        in_environment = folder.name == ".bin" or os.path.exists(folder.parent / "pyvenv.cfg")
        return in_environment or is_in_checkout(folder, home)

    def candidates(name: str) -> Iterator[str]:
        for path in (os.path.join(folder, name) for folder in folders):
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


def default_shell(settings: Settings) -> str:
    """Bash, which models write whatever they are told. Without it, zsh or sh."""
    return next(filter(None, find_programs(settings, "bash", "/bin/bash", "zsh")), "/bin/sh")


def users_shell(settings: Settings) -> str:
    """For the login profile and the user's own commands: their shell, if it is bash or zsh."""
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
    entries = settings.caller.env.get("PATH", os.defpath).split(":")
    return [entry for entry in entries if entry.startswith("/")]


def _untrusted_folders(settings: Settings) -> tuple[str, ...]:
    """The folders in which the model or a project can put code, each with a trailing slash."""
    cwd = settings.caller.cwd
    # The caller's shell may have set PATH up for another folder than the one that is worked in.
    shell_folder = Path(settings.caller.env.get("PWD") or cwd)
    is_elsewhere = shell_folder.is_absolute() and shell_folder != cwd
    others = [project_top(shell_folder, settings)] if is_elsewhere else []
    others += filter(None, [original_of(settings.project_root or cwd, settings)])
    return tuple(f"{root}/" for root in workspace_folders(settings, *others))


def _are_outside(untrusted: tuple[str, ...], *paths: str) -> bool:
    return not any(f"{path}/".startswith(untrusted) for path in paths)
