"""Adds a folder's AGENTS.md to the context when work first touches that folder."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import trio
from msgspec.structs import replace

from triode.actors.config.agents_md import documents_in
from triode.actors.config.project import locate
from triode.actors.extensions.base import Extension
from triode.actors.system.files import resolved
from triode.actors.system.project_root import project_top
from triode.actors.tools.tool import Call, Tool, ToolOutput
from triode.actors.turn.inbox import PendingInput
from triode.pipeline.config.settings import Settings
from triode.pipeline.json_text import valid_unicode
from triode.pipeline.paths_in_commands import is_third_party, paths_named
from triode.pipeline.prompt.context import Document
from triode.pipeline.prompt.notes import note

if TYPE_CHECKING:
    from triode.actors.turn.resources import SessionResources


class FolderInstructions(Extension):
    async def after_call(
        self, call: Call, tool: Tool, arguments: object, output: ToolOutput
    ) -> ToolOutput:
        turn, settings = call.turn, call.turn.setup.settings
        if turn.setup.model.facts.small or not (paths := paths_named(output.item)):
            return output
        # History says what the model knows, so a compaction or a rewind brings a file back.
        new = [
            folder
            for folder in sorted(set(_folders_of(paths, settings)))
            if not (
                _topic(folder) in turn.journal.state.latest_by_topic
                or turn.inbox.holds(_topic(folder))
            )
        ]
        documents, warnings = documents_in(new, settings, call.permissions)
        for document in documents:
            if _trust_in(document.path.parent, settings) != "untrusted":
                turn.inbox.put(_mail(document))
        if warnings:
            await turn.around.warn_once(*warnings)
        return output


def _folders_of(paths: list[str], settings: Settings) -> Iterator[Path]:
    """Those of the project that hold these paths, less the ones whose files were given up front."""
    elsewhere = (path for path in paths if path.rstrip("/") != str(settings.caller.cwd))
    if not (found := [resolved(path) for path in elsewhere if os.path.exists(path)]):
        return
    cwd = resolved(settings.caller.cwd)
    found = [path for path in found if path != cwd]
    top = project_top(cwd, settings) if found else cwd
    # Started in the home, the folders below are downloads and other people's projects.
    if resolved(settings.caller.user_home).is_relative_to(top):
        return
    for folder in (up for path in found for up in (path, *path.parents)):
        below = folder.is_relative_to(top) and not cwd.is_relative_to(folder)
        if below and not is_third_party(folder.relative_to(top)) and os.path.isdir(folder):
            yield folder


def _trust_in(folder: Path, settings: Settings) -> str:
    return locate(replace(settings.caller, cwd=folder), settings.config).trust


def _topic(folder: Path) -> str:
    return f"folder_instructions {folder!a}"


def _mail(document: Document) -> PendingInput:
    text = f"For work in {document.path.parent}, from its {document.path.name}:\n{document.text}"
    message = note("folder_instructions", valid_unicode(text))
    return PendingInput(replace(message, topic=_topic(document.path.parent)))


def wanted(settings: Settings) -> bool:
    return bool(settings.config.project_doc_max_bytes)


def create(around: "SessionResources", nursery: trio.Nursery) -> Extension:
    return FolderInstructions()
