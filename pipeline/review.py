"""What a reviewer is asked, the form of its answer, and how that is shown."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from triode.pipeline.output import clip
from triode.pipeline.protocol.extensions import BaseBranch, Commit, Custom, ReviewTarget
from triode.pipeline.protocol.items import Finding


class ReviewVerdict(Struct, frozen=True):
    findings: tuple[Finding, ...]
    summary: str


def _closed(**properties: Any) -> dict[str, Any]:
    return {
        "type": "object",
        "properties": properties,
        "required": list(properties),
        "additionalProperties": False,
    }


VERDICT_SCHEMA = _closed(
    findings={
        "type": "array",
        "items": _closed(
            priority={"type": "integer", "enum": [0, 1, 2, 3]},
            title={"type": "string", "description": "One short line."},
            file={"type": "string"},
            line={"type": "integer", "description": "In the file after the change."},
            body={"type": "string", "description": "When it goes wrong, and how."},
        ),
    },
    summary={"type": "string", "description": "The verdict, in a sentence or two."},
)


class Changes(Struct, frozen=True):
    command: str  # Prints the diff again.
    diff: str
    untracked: Sequence[str] = ()


def subject(target: ReviewTarget) -> str:
    match target:
        case BaseBranch(branch):
            return f"the changes against {branch}"
        case Commit(sha, title):
            return f"commit {sha}: {title}" if title else f"commit {sha}"
        case Custom(instructions):
            return instructions
    return "the uncommitted changes"


def brief(target: ReviewTarget, changes: Changes, limit: int) -> str:
    """The reviewer's task. It includes the diff, which saves the reviewer its first steps."""
    parts = [f"Review {subject(target)}."]
    if changes.untracked:
        names = clip("\n".join(changes.untracked), limit // 4)
        parts.append(f"These files are new and in no diff, so read them:\n{names}")
    if len(changes.diff.encode()) > limit:
        parts.append(f"The diff is cut. Read the rest file by file: {changes.command} -- FILE")
    if changes.diff:
        parts.append(f"<diff>\n{clip(changes.diff, limit)}</diff>")
    return "\n\n".join(parts)


def read_verdict(answer: str, cwd: Path) -> ReviewVerdict:
    """The most urgent first, with paths from the working folder."""
    verdict = msgspec.json.decode(answer, type=ReviewVerdict, strict=False)
    findings = (replace(f, file=f.file.removeprefix(f"{cwd}/")) for f in verdict.findings)
    ranked = sorted(findings, key=lambda finding: (finding.priority, finding.file, finding.line))
    return replace(verdict, findings=tuple(ranked))


def as_markdown(verdict: ReviewVerdict) -> str:
    findings = [
        f"- [P{f.priority}] {f.title} — `{f.file}:{f.line}`\n  " + f.body.replace("\n", "\n  ")
        for f in verdict.findings
    ]
    return "\n\n".join(filter(None, [verdict.summary, *(findings or ["No findings."])]))
