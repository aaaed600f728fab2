"""Asks for and records the user's trust in a folder."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from triode.actors.config.edit import write_values
from triode.actors.config.hooks import project_hook_grants, server_scripts
from triode.actors.config.load import find_project
from triode.actors.config.project import check_in_project, project_layer, trust_entry
from triode.actors.config.rules import project_rule_files, read_rules
from triode.actors.config.spelling import spellings
from triode.pipeline.config.keys import Key
from triode.pipeline.config.settings import Caller, Settings
from triode.pipeline.config.trust import FileGrant, TrustQuestion, grant_of
from triode.pipeline.errors import TriodeError
from triode.pipeline.policy.rules import widening_lines


def trust_question(settings: Settings) -> TrustQuestion | None:
    """What to ask, if the user has not decided on this folder or on its present content."""
    if settings.trust == "untrusted":
        return None
    folder, entry = settings.trust_folder or settings.caller.cwd, trust_entry(settings)
    grants = project_grants(settings)
    if settings.trust == "unknown":
        return TrustQuestion(folder=folder, changed=False, grants=grants)
    pending = tuple(grant for grant in grants if not grant.is_approved(entry))
    return TrustQuestion(folder=folder, changed=True, grants=pending) if pending else None


def save_trust(
    caller: Caller, folder: Path, trusted: bool, shown: Sequence[FileGrant] | None = None
) -> None:
    """Records the user's answer. Trust approves `shown`, or else the files as they are now."""
    entry = ("projects", str(folder.resolve()))
    values: dict[Key, Any] = {(*entry, "trust_level"): "trusted" if trusted else "untrusted"}
    if not trusted:
        values[*entry, "approved"] = None
    else:
        grants = project_grants(project_in(caller, folder)) if shown is None else shown
        values |= {(*entry, "approved", str(grant.file)): grant.digest for grant in grants}
    write_values(caller, values)


def project_in(caller: Caller, folder: Path) -> Settings:
    """The settings of `folder` as a project of its own, with nothing of it loaded."""
    folder = folder.resolve()
    cwd = caller.cwd if caller.cwd.resolve().is_relative_to(folder) else folder
    distrust = {"projects": {str(folder): {"trust_level": "untrusted"}}}
    return find_project(replace(caller, cwd=cwd, overrides=caller.overrides | distrust))


def project_grants(settings: Settings) -> tuple[FileGrant, ...]:
    """All that the project's files would widen or run. Add any new kind of file to `_grants`."""
    return tuple(dict.fromkeys(grant for grant in _grants(settings) if grant.lines))


def _grants(settings: Settings) -> Iterator[FileGrant]:
    def config_lines(file: Path) -> tuple[str, ...]:
        check_in_project(file, file.parent.parent, settings)
        layer = project_layer(file.parent, settings.caller)
        return grant_of(layer).lines if layer else ()

    def rule_lines(file: Path) -> tuple[str, ...]:
        check_in_project(file, file.parents[2], settings)
        return widening_lines(read_rules(file))

    for folder in settings.project_folders:
        yield from (_grant(file, config_lines) for file in spellings(folder, "config.toml"))
    for file in project_rule_files(settings):
        yield _grant(file, rule_lines)
    yield from project_hook_grants(settings)
    with suppress(TriodeError):  # The file is shown above as one that cannot be read.
        yield from chain(*server_scripts(settings).values())


def _grant(file: Path, read: Callable[[Path], tuple[str, ...]]) -> FileGrant:
    try:
        return FileGrant(file, read(file))
    except TriodeError as error:
        # A broken file must not stop triode before the user can decline to trust the project.
        return FileGrant(file, (f"cannot be read: {error}",))
