"""What a reviewer is asked, the form of its answer, and how that is shown."""

import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from triode.pipeline.diffs import changed_files
from triode.pipeline.output import clip
from triode.pipeline.paths import is_within, relative
from triode.pipeline.protocol.extensions import BaseBranch, Commit, Custom, ReviewTarget
from triode.pipeline.protocol.items import Finding


class ReviewVerdict(Struct, frozen=True):
    findings: tuple[Finding, ...]
    summary: str
    unread: tuple[str, ...] = ()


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
    unread: tuple[str, ...] = ()  # Changed, but hidden by the sandbox.

    def paths(self) -> set[str]:
        """Those in the diff, from the repository's root."""
        return {file.path for file in changed_files(self.diff)}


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


def read_verdict(answer: str) -> ReviewVerdict:
    return msgspec.json.decode(answer, type=ReviewVerdict, strict=False)


def possible_paths(name: str, cwd: Path, root: Path) -> list[str]:
    """What a reviewer may mean by a file's name, from the root. It sees both folders' paths."""
    in_diff = name[2:] if name.startswith(("a/", "b/")) else name
    meant = (Path(os.path.normpath(path)) for path in (cwd / name, root / name, root / in_diff))
    inside = (path for path in meant if is_within(path, root) and "\0" not in name)
    return list(dict.fromkeys(relative(path, root) for path in inside))


def placed(
    finding: Finding, lengths: Mapping[str, int], changed: set[str], cwd: Path, root: Path
) -> Finding:
    """Checks a finding's place, given how many lines each file has.

    A finding whose place is wrong is kept and marked, since the fault may still be real.
    """
    paths = [path for path in possible_paths(finding.file, cwd, root) if path in lengths]
    if not paths:
        return replace(finding, path="", found="nothing")
    path = max(paths, key=lambda path: (path in changed, finding.line <= lengths[path]))
    has_line = 0 < finding.line <= lengths[path]
    file = os.path.relpath(root / path, cwd)
    return replace(finding, file=file, path=path, found="line" if has_line else "file")


def ranked(findings: Iterable[Finding]) -> tuple[Finding, ...]:
    return tuple(sorted(findings, key=lambda each: (each.priority, each.file, each.line)))


def doubt(finding: Finding) -> str:
    """What to say after a finding's place."""
    return {"line": "", "file": " (no such line)", "nothing": " (no such file)"}[finding.found]


def unread_text(paths: Sequence[str]) -> str:
    return f"Not reviewed, since the sandbox hides them: {', '.join(paths)}" if paths else ""


def as_markdown(verdict: ReviewVerdict) -> str:
    findings = [
        f"- [P{f.priority}] {f.title} — `{f.file}:{f.line}`{doubt(f)}\n  "
        + f.body.replace("\n", "\n  ")
        for f in verdict.findings
    ]
    parts = [verdict.summary, *(findings or ["No findings."]), unread_text(verdict.unread)]
    return "\n\n".join(filter(None, parts))
