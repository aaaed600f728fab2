"""A run in a report, and what its stored files hold."""

import re
from collections.abc import Callable
from typing import NamedTuple

from triode.pipeline.batch.runs import AGENTS, DIFF, LOG, TRANSCRIPT, Outcome
from triode.pipeline.diffs import changed_files
from triode.pipeline.protocol.diffs import ChangedFile
from triode.pipeline.protocol.extensions import WholeThread
from triode.pipeline.protocol.items import UserMessage
from triode.pipeline.redaction import Redactor
from triode.pipeline.transcript.reader import Transcript, split_transcripts
from triode.pipeline.transcript.records import ItemRecord
from triode.pipeline.transcript.whole import whole_thread
from triode.ui.text import printable_output

_OUTPUT_BYTES = 100_000
_PHASE_END = re.compile(r"(?m)^\[([a-z][a-z ]*): (exit code (-?\d+).*)\]\n")


class Phase(NamedTuple):
    """A script of the task, such as its check."""

    name: str
    ending: str
    failed: bool
    output: str  # It begins with the script.


class Entry(NamedTuple):
    """A run, and a function that reads its files by name."""

    outcome: Outcome  # Its variant is the label that it has in the report.
    read: Callable[[str], bytes]
    redactor: Redactor  # A stored diff has the true bytes, but a report is made to be passed on.

    def phases(self) -> list[Phase]:
        """The last one first, since that decided the result."""
        log = self.read(LOG).decode(errors="replace")
        phases, start = [], 0
        for end in _PHASE_END.finditer(log):
            phases.append(Phase(end[1], end[2], end[3] != "0", self._fit(log[start : end.start()])))
            start = end.end()
        if log[start:].strip():
            phases.append(Phase("commands", "", False, self._fit(log[start:])))
        return phases[::-1]

    def last_line(self) -> str:
        """The end of what the deciding script printed, which often says why it failed."""
        for phase in self.phases()[:1]:
            _, *printed = phase.output.strip().split("\n")
            if printed and not phase.ending.endswith("out of time"):
                return printable_output(printed[-1]).strip()
            return phase.ending
        return ""

    def files(self) -> list[ChangedFile]:
        return changed_files(self.redactor.redact(self.read(DIFF).decode(errors="replace")))

    def prompt(self) -> str:
        shown = (record.item for record in _transcript(self.read(TRANSCRIPT)).select(ItemRecord))
        return next((item.text for item in shown if isinstance(item, UserMessage)), "")

    def thread(self) -> WholeThread | None:
        if not (data := self.read(TRANSCRIPT)):
            return None
        agents = map(whole_thread, map(_transcript, split_transcripts(self.read(AGENTS))))
        whole = WholeThread(whole_thread(_transcript(data)), {each.id: each for each in agents})
        return self.redactor.redact_thread(whole)

    def _fit(self, text: str) -> str:
        return self.redactor.shorten(text, _OUTPUT_BYTES)


def _transcript(data: bytes) -> Transcript:
    return Transcript(data, lambda line: line, "the transcript")
