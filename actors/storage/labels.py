"""Stores the sections, attachments and git facts of all threads in one file.

They are not in the transcripts, since a client may change them while another process has the
thread loaded, and a fork must not copy them.
"""

from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from msgspec import Struct, field
from msgspec.structs import replace

from triode.actors.system.files import locked, read_text, replace_file
from triode.pipeline.errors import TriodeError
from triode.pipeline.json_text import encode_json, parse_json
from triode.pipeline.protocol.labels import PINNED, Attachment
from triode.pipeline.protocol.threads import GitInfo, Section, Thread

Result = TypeVar("Result")
_NAME = "labels.json"
_MAX_BYTES = 16 * 2**20


class Labels(Struct):
    sections: dict[str, Section] = field(default_factory=lambda: {PINNED.id: PINNED})
    # These three are by thread. The order of `placed` is that within each section.
    placed: dict[str, str] = {}
    git: dict[str, GitInfo] = {}
    attachments: dict[str, list[Attachment]] = {}

    def section(self, section_id: str) -> Section:
        if section_id not in self.sections:
            raise TriodeError(f"there is no section {section_id}")
        return self.sections[section_id]

    def members(self, section_id: str) -> list[str]:
        return [thread_id for thread_id, its in self.placed.items() if its == section_id]

    def added_to(self, thread: Thread) -> Thread:
        section = self.sections.get(self.placed.get(thread.id, ""))
        return replace(thread, section=section, git_info=self.git.get(thread.id))


def read_labels(home: Path) -> Labels:
    text = read_text(file := home / _NAME, _MAX_BYTES)
    return parse_json(text, Labels, f"{file} is damaged; mend or delete it") if text else Labels()


def change_labels(home: Path, change: Callable[[Labels], Result]) -> Result:
    """Blocks. Nothing is saved if `change` raises."""
    with locked(file := home / _NAME):
        result = change(labels := read_labels(home))
        if len(data := encode_json(labels)) > _MAX_BYTES:
            raise TriodeError(f"Sections and attachments may take {_MAX_BYTES >> 20} MiB in all.")
        replace_file(file, data)
    return result


def erase_labels(home: Path, thread_id: str) -> None:
    def erase(labels: Labels) -> None:
        for table in (labels.placed, labels.git, labels.attachments):
            table.pop(thread_id, None)

    if (home / _NAME).exists():
        change_labels(home, erase)
