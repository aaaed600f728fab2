"""Adds a folder's AGENTS.md to the context when work first touches that folder."""

import os
from collections.abc import Iterator
from pathlib import Path

from msgspec.structs import replace

from triode.actors.config.agents_md import documents_in
from triode.actors.config.project import locate
from triode.actors.extensions.base import Extension
from triode.actors.system.files import resolved
from triode.actors.system.project_root import project_top
from triode.actors.tools.tool import Call, Tool, ToolOutput
from triode.pipeline.config.settings import Settings
from triode.pipeline.history import Message
from triode.pipeline.json_text import valid_unicode
from triode.pipeline.paths import is_within
from triode.pipeline.paths_in_commands import is_third_party, paths_named
from triode.pipeline.prompt.context import Document
from triode.pipeline.prompt.notes import note


class FolderInstructions(Extension):
    async def after_call(
        self, call: Call, tool: Tool, arguments: object, output: ToolOutput
    ) -> ToolOutput:
        settings = call.settings
        # On another machine, the executor does this.
        is_off = call.config.target.facts.small or call.config.remote
        if is_off or not (paths := paths_named(output.item)):
            return output
        # This goes by the history, so a file is sent again after a compaction or a rewind drops it.
        sent = call.journal.state.latest_by_topic
        new = [
            folder
            for folder in sorted(set(_folders_of(paths, settings)))
            if not (_topic(folder) in sent or call.inbox.holds(_topic(folder)))
        ]
        documents, warnings = documents_in(new, settings, call.permissions)
        for document in documents:
            if _trust_in(document.path.parent, settings) != "untrusted":
                call.inbox.add_note(_note_of(document))
        if warnings:
            await call.journal.warn_once(*warnings)
        return output


def _folders_of(paths: list[str], settings: Settings) -> Iterator[Path]:
    """The project's folders above these paths, without those whose files the thread began with."""
    elsewhere = (path for path in paths if path.rstrip("/") != str(settings.caller.cwd))
    if not (found := [resolved(path) for path in elsewhere if os.path.exists(path)]):
        return
    cwd = resolved(settings.caller.cwd)
    found = [path for path in found if path != cwd and (path.parent != cwd or path.is_dir())]
    top = project_top(cwd, settings) if found else cwd
    # Below the home folder lie downloads and other people's projects.
    if is_within(resolved(settings.caller.user_home), top):
        return
    for folder in (up for path in found for up in (path, *path.parents)):
        below = is_within(folder, top) and not is_within(cwd, folder)
        if below and not is_third_party(folder.relative_to(top)) and os.path.isdir(folder):
            yield folder


def _trust_in(folder: Path, settings: Settings) -> str:
    return locate(replace(settings.caller, cwd=folder), settings.config).trust


def _topic(folder: Path) -> str:
    return f"folder_instructions {folder!a}"


def _note_of(document: Document) -> Message:
    text = f"For work in {document.path.parent}, from its {document.path.name}:\n{document.text}"
    message = note("folder_instructions", valid_unicode(text))
    return replace(message, topic=_topic(document.path.parent))
