"""Finds the AGENTS.md files that apply."""

from pathlib import Path

from triode.actors.config.spelling import clash, spellings
from triode.actors.files import read_text
from triode.actors.paths import resolved
from triode.pipeline.config.settings import Settings
from triode.pipeline.errors import TriodeError
from triode.pipeline.policy.permissions import Permissions
from triode.pipeline.policy.places import folders_up_to
from triode.pipeline.prompt.context import Document, fit_documents

_NAMES = ("AGENTS.override.md", "AGENTS.md")
_MAX_BYTES = 2**22


def project_documents(
    settings: Settings, permissions: Permissions
) -> tuple[list[Document], list[str]]:
    """The user's own, then the project's from the root down. Also returns warnings."""
    cwd = settings.launch.cwd
    folders = folders_up_to(cwd, settings.project_root or cwd)[::-1]
    own, problems = _read([settings.launch.home], _NAMES, permissions.unconfined())
    project, warnings = documents_in(folders, settings, permissions)
    return own + project, problems + warnings


def documents_in(
    folders: list[Path], settings: Settings, permissions: Permissions
) -> tuple[list[Document], list[str]]:
    config = settings.config
    if settings.trust == "untrusted" or not config.project_doc_max_bytes:
        return [], []
    names = (*_NAMES, *config.project_doc_fallback_filenames)
    documents, problems = _read(folders, names, permissions)
    fitted, cuts = fit_documents(documents, config.project_doc_max_bytes)
    return fitted, problems + cuts


def _read(
    folders: list[Path], names: tuple[str, ...], permissions: Permissions
) -> tuple[list[Document], list[str]]:
    documents, problems = [], []
    for path, *twins in filter(None, (spellings(folder, *names) for folder in folders)):
        if twins:
            problems.append(f"{clash([path, *twins])} Only the first is read.")
        try:
            # A repository's link must not carry a credential file to the provider.
            if not permissions.can_read(resolved(path)):
                raise TriodeError(f"{path} leads to a file that the sandbox hides.")
            if text := (read_text(path, _MAX_BYTES) or "").strip():
                documents.append(Document(path, text.replace("\r\n", "\n")))
        except TriodeError as error:
            problems.append(f"Instructions skipped: {error}")
    return documents, problems
