"""Finds the AGENTS.md files that apply."""

import os
from collections.abc import Callable
from pathlib import Path

from triode.actors.config.project import check_in_project
from triode.actors.config.spelling import clash, spellings
from triode.actors.system.files import read_text, resolved
from triode.pipeline.config.settings import Settings
from triode.pipeline.errors import TriodeError
from triode.pipeline.paths import folders_up_to
from triode.pipeline.policy.permissions import Permissions
from triode.pipeline.prompt.context import Document, fit_documents

_NAMES = ("AGENTS.override.md", "AGENTS.md")
_MAX_BYTES = 2**22


def project_documents(
    settings: Settings, permissions: Permissions
) -> tuple[list[Document], list[str]]:
    """The user's own, then the project's from the root down. Also returns warnings."""
    cwd = settings.caller.cwd
    folders = folders_up_to(cwd, settings.project_root or cwd)[::-1]
    own, problems = _read([settings.caller.home], _NAMES, lambda path, folder: None)
    project, warnings = documents_in(folders, settings, permissions)
    return own + project, problems + warnings


def documents_in(
    folders: list[Path], settings: Settings, permissions: Permissions
) -> tuple[list[Document], list[str]]:
    config = settings.config
    if settings.trust == "untrusted" or not config.project_doc_max_bytes:
        return [], []
    names = (*_NAMES, *config.project_doc_fallback_filenames)

    def check(path: Path, folder: Path) -> None:
        check_in_project(path, folder, settings)
        if not permissions.can_read(resolved(path)):
            raise TriodeError(f"{path} leads to a file that the sandbox hides.")

    documents, problems = _read(folders, names, check)
    fitted, cuts = fit_documents(documents, config.project_doc_max_bytes)
    return fitted, problems + cuts


def _read(
    folders: list[Path], names: tuple[str, ...], check: Callable[[Path, Path], None]
) -> tuple[list[Document], list[str]]:
    """`check` raises for a file, found from a folder, that must not go to the provider."""
    documents, problems = [], []
    for folder in folders:
        for odd in (folder / name for name in names):
            if os.path.lexists(odd) and not os.path.isfile(odd):
                problems.append(f"Instructions skipped: {odd} is not a regular file.")
        if not (found := spellings(folder, *names)):
            continue
        if len(found) > 1:
            problems.append(f"{clash(found)} Only the first is read.")
        try:
            check(path := found[0], folder)
            if text := (read_text(path, _MAX_BYTES) or "").strip():
                documents.append(Document(path, text.replace("\r\n", "\n")))
        except TriodeError as error:
            problems.append(f"Instructions skipped: {error}")
    return documents, problems
