"""Finds the AGENTS.md files that apply, and what a CLAUDE.md brings with it."""

import os
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from triode.actors.config.project import check_in_project, check_target
from triode.actors.config.spelling import clash, spellings
from triode.actors.system.files import read_prose, resolved
from triode.actors.system.trees import files_under
from triode.pipeline.config.settings import Settings
from triode.pipeline.errors import TriodeError
from triode.pipeline.paths import folders_up_to, is_within
from triode.pipeline.policy.permissions import Permissions
from triode.pipeline.prompt.context import Document, fit_documents

_FEWEST_PAGES = 4
_NAMES = ("AGENTS.override.md", "AGENTS.md")
_CLAUDE, _CLAUDE_LOCAL = "CLAUDE.md", "CLAUDE.local.md"
_MAX_BYTES = 2**22
_MAX_HOPS, _MAX_IMPORTS = 5, 100
_CODE = re.compile(r"^[ \t]*(```|~~~).*?(?:^[ \t]*\1|\Z)|`[^`\n]*`", re.DOTALL | re.MULTILINE)
_IMPORT = re.compile(r"(?<![^\s(*])@((?:\\ |[^\s#])+)")
_IMPORT_ALONE = re.compile(r"^@((?:\\ |[^\s#])+)[ \t]*$", re.MULTILINE)


def project_documents(
    settings: Settings, permissions: Permissions
) -> tuple[list[Document], list[str]]:
    """The user's own, then the project's from the root down. Also returns warnings."""
    own = _Reader(settings, permissions, is_users=True)
    own.read(settings.caller.home, _NAMES)
    folders = folders_up_to(settings.caller.cwd, settings.project)[::-1]
    project, warnings = documents_in(folders, settings, permissions)
    return own.documents + project, own.problems + warnings


def documents_in(
    folders: list[Path], settings: Settings, permissions: Permissions
) -> tuple[list[Document], list[str]]:
    config = settings.config
    if settings.trust == "untrusted" or not config.project_doc_max_bytes:
        return [], []
    names = (*_NAMES, *config.project_doc_fallback_filenames)
    names += (f".claude/{_CLAUDE}", _CLAUDE_LOCAL) if _CLAUDE in names else ()
    reader = _Reader(settings, permissions, is_users=False)
    for folder in folders:
        reader.read(folder, names)
    fitted, cuts = fit_documents(reader.documents, config.project_doc_max_bytes)
    return fitted, reader.problems + cuts


def imports_in(text: str, anywhere: bool) -> list[str]:
    """The paths after an `@` outside code. Unless `anywhere`, each must be alone on its line."""
    found = (_IMPORT if anywhere else _IMPORT_ALONE).findall(_CODE.sub("`", text))
    return list(dict.fromkeys(name.rstrip(".,;:!?)*").replace("\\ ", " ") for name in found))


class _Reader:
    """Collects instructions, each file once, and the reasons for those that it skips."""

    def __init__(self, settings: Settings, permissions: Permissions, is_users: bool) -> None:
        self.documents: list[Document] = []
        self.problems: list[str] = []
        self._settings = settings
        self._permissions = permissions
        self._is_users = is_users
        self._seen: set[Path] = set()

    def read(self, folder: Path, names: tuple[str, ...]) -> None:
        """Reads the folder's file that has the first of these names."""
        for odd in (folder / name for name in names):
            if os.path.lexists(odd) and not os.path.isfile(odd):
                self.problems.append(f"Instructions skipped: {odd} is not a regular file.")
        if not (found := spellings(folder, *names)):
            return
        if found[0].name not in names and _is_a_page(found[0]):
            return
        if len(found) > 1:
            self.problems.append(f"{clash(found)} Only the first is read.")
        is_claudes = resolved(found[0]).name.lower().startswith("claude.")
        for path in (*(_companions(folder) if is_claudes else ()), found[0]):
            self._add(path, folder, hops=0, is_claudes=is_claudes)

    def _add(self, path: Path, folder: Path, hops: int, is_claudes: bool) -> None:
        if (real := resolved(path)) in self._seen:
            return
        try:
            self._check(path, folder, hops)
            self._seen.add(real)
            text = (read_prose(path, _MAX_BYTES) or "").strip().replace("\r\n", "\n")
        except TriodeError as error:
            self.problems.append(f"Instructions skipped: {error}")
            return
        is_claudes = is_claudes or path.name == _CLAUDE
        # Imports go first, since the budget is spent from the last document backwards.
        for imported in self._imported(path, imports_in(text, anywhere=is_claudes)):
            self._add(imported, folder, hops + 1, is_claudes)
        self.documents += [Document(path, text)] * bool(text)

    def _imported(self, file: Path, names: list[str]) -> Iterator[Path]:
        if len(names) > _MAX_IMPORTS:
            self.problems.append(f"{file}: only its first {_MAX_IMPORTS} imports are read.")
        for name in names[:_MAX_IMPORTS]:
            is_in_home = name.startswith("~/")
            path = self._settings.caller.locate(name) if is_in_home else file.parent / name
            if os.path.isfile(path):
                yield Path(os.path.normpath(path))
            elif name.endswith(".md"):  # Any other may be a person's or a package's name.
                self.problems.append(f"{file} imports {name}, which is not there.")

    def _check(self, path: Path, folder: Path, hops: int) -> None:
        """Raises for a file, found from a folder, that must not go to the provider."""
        if hops > _MAX_HOPS:
            raise TriodeError(f"{path} is more than {_MAX_HOPS} imports deep.")
        real = resolved(path)
        if not self._is_users:
            (check_target if hops else check_in_project)(path, folder, self._settings)
        elif not hops or (real.suffix == ".md" and is_within(real, resolved(folder))):
            return
        if not self._permissions.can_read(real):
            raise TriodeError(f"{path} leads to a file that the sandbox hides.")


def _companions(folder: Path) -> list[Path]:
    """What Claude Code reads beside a CLAUDE.md."""
    rules = sorted(file for file in files_under(folder / ".claude/rules") if file.suffix == ".md")
    others = (folder / ".claude" / _CLAUDE, folder / _CLAUDE_LOCAL)
    return [*rules, *filter(os.path.isfile, others)]


def _is_a_page(file: Path) -> bool:
    """In a manual, `agents.md` or `claude.md` is one page among others, and no instructions."""
    if os.path.lexists(file.with_name(".git")):
        return False
    pages = (path for path in file.parent.glob("*.md") if path.name.islower())
    return len([*islice(pages, _FEWEST_PAGES)]) == _FEWEST_PAGES
