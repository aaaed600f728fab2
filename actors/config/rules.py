"""Finds, reads and extends `.rules` files."""

import os
import re
import signal
from collections.abc import Iterator
from functools import lru_cache
from importlib.util import find_spec
from pathlib import Path

import msgspec
from msgspec.structs import replace

from triode.actors.config.project import check_in_project, restricting_folders, trust_entry
from triode.actors.config.spelling import files_ending
from triode.actors.system.files import read_text, update_text
from triode.actors.system.interpreter import python_command
from triode.pipeline.config.keys import ConfigError
from triode.pipeline.config.settings import Caller, Settings
from triode.pipeline.config.trust import FileGrant
from triode.pipeline.errors import TriodeError
from triode.pipeline.policy.rules import (
    FUNCTIONS,
    RuleCall,
    Rules,
    allow_line,
    literal_calls,
    required_rules,
    rules_from,
    widening_lines,
)

_SECONDS = 30


def load_rules(settings: Settings) -> Rules:
    """The administrator's rules, the user's, and the project's. This can wait for a process."""
    parts = [required_rules(settings.requirements), *map(read_rules, _own_files(settings))]
    for folder in () if settings.caller.ignore_rules else restricting_folders(settings):
        parts += _project_rules(folder, settings)
    return Rules.joined(parts)


def with_rule_hosts(settings: Settings, rules: Rules) -> Settings:
    """`settings` with the hosts of `network_rule` calls in its lists."""
    network = settings.config.network
    allowed = settings.requirements.hosts_within(rules.allowed_hosts)
    network = replace(
        network, allow=network.allow + allowed, deny=network.deny + rules.denied_hosts
    )
    return replace(settings, config=replace(settings.config, network=network))


def save_allow_rule(caller: Caller, prefix: list[str]) -> None:
    """Add a rule to the user's default.rules, unless that line is there already."""
    file, line = caller.home / "rules" / "default.rules", allow_line(prefix)
    # One bad line would stop every later run.
    rules_from(str(file), [RuleCall("prefix_rule", [prefix], {})])

    def append(text: str) -> str:
        end = "\r\n" if "\r\n" in text else "\n"
        if line in text.split(end):
            return text
        return text + (end if text and not text.endswith("\n") else "") + line + end

    update_text(file, append)


def read_rules(file: Path) -> Rules:
    if (text := read_text(file)) is None:
        raise ConfigError(f"There is no rules file {file}.")
    if isinstance(rules := _parsed(file, text), str):
        raise ConfigError(rules)
    return rules


def project_rule_files(settings: Settings) -> list[Path]:
    return [file for folder in settings.project_folders for file in _files_in(folder)]


def _project_rules(folder: Path, settings: Settings) -> Iterator[Rules]:
    """Without trust only the restrictions count, and a broken file stops nothing."""
    trusted = settings.trust == "trusted" and folder in settings.project_folders
    try:
        files = _files_in(folder)
    except TriodeError as error:
        if trusted:
            raise
        yield Rules(warnings=(f"Rules skipped: {error}",))
        return
    for file in files:
        try:
            check_in_project(file, folder.parent, settings)
            rules = (
                None
                if trusted
                else _without_untrusted_text(read_rules(file).restrictions(), settings)
            )
        except TriodeError as error:
            rules = Rules(warnings=(f"Rules skipped: {error}",))
        yield rules or _as_approved(file, settings)


def _without_untrusted_text(rules: Rules, settings: Settings) -> Rules:
    """No text of a folder that the user distrusts reaches the model."""
    if settings.trust != "untrusted":
        return rules
    return replace(rules, prefixes=tuple(replace(r, justification=None) for r in rules.prefixes))


def _own_files(settings: Settings) -> Iterator[Path]:
    if settings.system_folder:
        yield from _files_in(settings.system_folder)
    if not settings.caller.ignore_rules:
        yield from _files_in(settings.caller.home)


def _files_in(folder: Path) -> list[Path]:
    return files_ending(folder / "rules", ".rules")


def _as_approved(file: Path, settings: Settings) -> Rules:
    rules = read_rules(file)
    if FileGrant(file, widening_lines(rules)).is_approved(trust_entry(settings)):
        return rules
    warning = f"{file}: its allow rules are not in use until you approve with `triode trust`."
    return replace(rules.restrictions(), warnings=(*rules.warnings, warning))


@lru_cache(maxsize=256)
def _parsed(file: Path, text: str) -> Rules | str:
    """The rules, or what is wrong with them. Both follow from the text alone."""
    if (calls := literal_calls(text)) is not None:
        return rules_from(str(file), calls)
    if not find_spec("starlark"):
        return _without_interpreter(file, text)
    import subprocess

    from triode.actors.config import run_starlark

    try:
        child = subprocess.run(
            python_command(run_starlark.__file__, str(file), *FUNCTIONS),
            input=text.encode(),
            capture_output=True,
            cwd="/",
            # Printing a backtrace needs memory, so a child that has run out would hang in it.
            env=os.environ | {"RUST_BACKTRACE": "0", "RUST_LIB_BACKTRACE": "0"},
            timeout=_SECONDS,
        )
    except subprocess.TimeoutExpired:
        raise ConfigError(f"{file} took more than {_SECONDS} seconds to evaluate.") from None
    if child.returncode == 0:
        return rules_from(str(file), msgspec.json.decode(child.stdout, type=list[RuleCall]))
    errors = child.stderr.decode(errors="replace").strip()
    if child.returncode == run_starlark.INVALID_FILE:
        return f"{file}: {errors[-2000:]}"
    if re.search("out of memory|memory allocation|capacity overflow|MemoryError", errors):
        limit = f"{run_starlark.MAX_MEBIBYTES} MiB of memory"
    elif child.returncode < 0 and -child.returncode in (signal.SIGXCPU, signal.SIGKILL):
        limit = f"{run_starlark.CPU_SECONDS} seconds of processor time"
    elif -child.returncode == signal.SIGSEGV:
        return f"{file} is nested too deeply to evaluate."
    else:
        cause = errors.rpartition("\n")[2][:200] or f"exit code {child.returncode}"
        return f"{file} could not be evaluated: {cause}"
    return f"{file} needs more than the limit of {limit}. Look for a runaway loop."


def _without_interpreter(file: Path, text: str) -> str:
    import ast

    try:
        ast.parse(text)
    except SyntaxError as error:
        return f"{file}:{error.lineno}: {error.msg}."
    except (ValueError, RecursionError, MemoryError):
        pass
    return (
        f"{file} has more than plain calls of {', '.join(FUNCTIONS)}, so it needs a Starlark "
        "interpreter. In triode's checkout, run `pip install '.[starlark]'` (or the same with "
        "`pipx install --force` or `uv tool install`), or write the rules out."
    )
