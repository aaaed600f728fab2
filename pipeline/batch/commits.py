"""Which diffs of a batch become commits, and what those commits say."""

import hashlib
import re
from collections.abc import Collection, Iterable
from typing import NamedTuple

from triode.pipeline.batch.grading import file_patches
from triode.pipeline.batch.runs import Outcome
from triode.pipeline.batch.scores import default_first

_TRAILERS = re.compile(r"(?m)^Triode-Task: (.*)\nTriode-Diff: (\w+) (.*)$")


class Commit(NamedTuple):
    """A run's diff, to be committed."""

    task_id: str
    patch: bytes
    message: str

    @property
    def digest(self) -> str:
        return hashlib.sha256(self.patch).hexdigest()[:12]

    def message_on(self, branch: str) -> str:
        """Its trailers let a later command tell its own commits, and its own branch."""
        trailers = f"Triode-Task: {self.task_id}\nTriode-Diff: {self.digest} {branch}"
        return f"{self.message.strip()}\n\n{trailers}\n"


def digests_in(log: str, branch: str) -> dict[str, str]:
    """By task, the diffs that these commit messages say were committed for this branch."""
    return {task: digest for task, digest, name in _TRAILERS.findall(log) if name == branch}


def best_runs(outcomes: Iterable[Outcome]) -> list[Outcome]:
    """One run of each task: the first that passed, unless it is flagged and a later one is not."""

    def rank(o: Outcome) -> tuple[object, ...]:
        return not o.passed, not o.succeeded, bool(o.flags), default_first(o.variant), o.repeat

    best: dict[str, Outcome] = {}
    for outcome in outcomes:
        best[outcome.id] = min(best.get(outcome.id, outcome), outcome, key=rank)
    return list(best.values())


def split_by_submodule(patch: bytes, submodules: Collection[str]) -> dict[str, bytes]:
    """The parts of a patch by the submodule that they change. The rest is under an empty name."""
    parts: dict[str, list[bytes]] = {}
    for file in file_patches(patch):
        inside = next((path for path in submodules if file.path.startswith(f"{path}/")), "")
        parts.setdefault(inside, []).append(file.text)
    return {path: b"".join(own) for path, own in parts.items()}


def added_text(patch: bytes) -> str:
    return b"\n".join(re.findall(rb"(?m)^\+(.*)", patch)).decode(errors="replace")
