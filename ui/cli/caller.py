"""Builds the `Caller` (folder, environment and settings) from the command line's flags."""

import os
from pathlib import Path
from typing import Any

import click
from msgspec.structs import replace

from triode.actors.storage.log import log_to
from triode.actors.system.installation import keep_code_if_lasting
from triode.pipeline.config.layers import parse_override
from triode.pipeline.config.settings import DAEMON, Caller
from triode.pipeline.errors import TriodeError
from triode.ui.cli.options import flags

_SETTINGS = (
    *("oss", "local_provider", "sandbox_mode", "approval_policy", "trace", "environment"),
    *("max_steps", "max_tokens", "max_cost", "max_time", "bypass_hook_trust"),
)
_BYPASS = {"sandbox_mode": "danger-full-access", "approval_policy": "never"}
_ROOTS = "sandbox_workspace_write.writable_roots"


def current_caller() -> Caller:
    """The caller that the flags describe. Also opens the log, whose folder is known only now."""
    given = flags()
    _check_conflicts(given)
    cwd = _working_folder(given.get("cd", Path()), remote="remote" in given)
    os.umask(umask := os.umask(0o077))  # It can be read only by setting it.
    caller = Caller(
        cwd=cwd,
        umask=umask,
        env=dict(os.environ),
        overrides=_overrides(given),
        profile=given.get("profile"),
        ignore_user_config=given.get("ignore_user_config", False),
        ignore_rules=given.get("ignore_rules", False),
        strict_config=given.get("strict_config", False),
        server=given.get("remote", None if "no_daemon" in given else DAEMON),
        server_token_variable=given.get("remote_auth_token_env"),
    )
    log_to(caller.home)
    keep_code_if_lasting()
    if given.get("trust"):
        from triode.actors.config.load import find_project
        from triode.actors.config.trust import save_trust

        save_trust(caller, find_project(caller).trust_folder or cwd, trusted=True)
    return caller


def server_caller() -> Caller:
    """The caller for a command that runs its threads itself, and never in a daemon."""
    if "remote" in flags():
        raise click.UsageError("This command is a server itself, so it takes no --remote.")
    return replace(current_caller(), server=None)


def attached_images() -> list[Path]:
    """The files of `--image`. One flag may name several, separated by commas."""
    names: list[str] = []
    for given in flags().get("image", ()):
        names += [given] if os.path.exists(given) else given.split(",")
    return [Path(name).absolute() for name in names]


def _check_conflicts(given: dict[str, Any]) -> None:
    if "remote_auth_token_env" in given and "remote" not in given:
        raise click.UsageError("--remote-auth-token-env needs --remote.")
    if "remote" in given and given.keys() & {"no_daemon", "trust"}:
        raise click.UsageError("--no-daemon and --trust are about this machine, not --remote.")
    if "bypass" in given and any(given.get(key, off) != off for key, off in _BYPASS.items()):
        raise click.UsageError("--yolo turns off what -s and -a ask for. Give one or the other.")


def _working_folder(folder: Path, remote: bool) -> Path:
    try:
        cwd = folder.absolute() if remote else folder.resolve()
        str(cwd).encode()
    except (FileNotFoundError, UnicodeEncodeError):
        raise TriodeError("the working folder is gone, or its name is not UTF-8") from None
    if not (remote or cwd.is_dir()):
        raise click.UsageError(f"-C: the folder {folder} does not exist.")
    return cwd


def _overrides(given: dict[str, Any]) -> dict[str, Any]:
    try:
        overrides = dict(map(parse_override, given.get("config", ())))
    except TriodeError as error:
        raise click.UsageError(str(error)) from None
    overrides |= {f"features.{name}": True for name in given.get("enable", ())}
    overrides |= {f"features.{name}": False for name in given.get("disable", ())}
    overrides |= {key: given[key] for key in _SETTINGS if key in given}
    if "models" in given:
        overrides["model"] = given["models"][-1]
    if "local_provider" in given:
        overrides["oss"] = True
    if "plan" in given:
        overrides["collaboration_mode"] = "plan"
    if "approve_for_me" in given:
        overrides["approvals_reviewer"] = "auto_review"
    if "bypass" in given:
        overrides |= _BYPASS
    if "add_dir" in given:
        if not isinstance(roots := overrides.get(_ROOTS, []), list):
            raise click.UsageError(f'{_ROOTS} must be a list, such as ["/data"].')
        overrides[_ROOTS] = roots + [str(folder.resolve()) for folder in given["add_dir"]]
    return overrides
