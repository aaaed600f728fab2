"""Reads what grading needs from a patch and from JUnit XML."""

import codecs
import os
import re
from collections.abc import Iterable
from typing import Literal
from xml.etree import ElementTree

from msgspec import Struct

from triode.pipeline.batch.runs import TestStatus
from triode.pipeline.batch.tasks import Task
from triode.pipeline.errors import TriodeError

_JUNIT_FLAG = re.compile(r"""--(?:junit-?xml|junitfile)[= ]["']?([^\s"';&|$]+)""")


class FilePatch(Struct, frozen=True):
    """One file's part of a patch that git made, without renames."""

    path: str
    kind: Literal["added", "changed", "deleted"]
    text: bytes


def file_patches(patch: bytes) -> list[FilePatch]:
    return [_file_patch(text) for text in re.split(rb"(?m)^(?=diff --git )", patch) if text]


def is_patch(solution: str) -> bool:
    """As `diff`, `git diff`, `git show` or `git format-patch` writes it."""
    return bool(re.match(r"\s*(diff -|--- |Index: |(commit|From) [0-9a-f]{7,}\b)", solution))


def junit_pattern(task: Task) -> str | None:
    named = _JUNIT_FLAG.search(task.check or "")
    return task.junit or (named[1] if named else None)


def junit_tests(reports: Iterable[bytes]) -> dict[str, TestStatus]:
    """A name that comes twice keeps its failure, as when a test passes and its teardown fails."""
    tests: dict[str, TestStatus] = {}
    for report in reports:
        try:
            cases = ElementTree.fromstring(report).iter("testcase")
        except (ElementTree.ParseError, LookupError, ValueError) as error:
            raise TriodeError(f"A JUnit file is not XML ({error}).") from None
        for case in cases:
            name = "::".join(filter(None, [case.get("classname"), case.get("name")]))
            parts = {part.tag for part in case}
            if parts & {"failure", "error"}:
                tests[name] = "failed"
            else:
                tests.setdefault(name, "skipped" if "skipped" in parts else "passed")
    return tests


def share_passed(tests: dict[str, TestStatus]) -> float | None:
    ran = [status == "passed" for status in tests.values() if status != "skipped"]
    return sum(ran) / len(ran) if ran else None


def _file_patch(text: bytes) -> FilePatch:
    first, second, _ = text.split(b"\n", 2)
    names = first.removeprefix(b"diff --git ")
    name = names[: len(names) // 2]  # The two names differ only in `a/` and `b/`.
    if name.startswith(b'"'):
        name = codecs.decode(name[1:-1], "unicode_escape").encode("latin-1")
    path = os.fsdecode(name[2:])
    if second.startswith(b"new file"):
        return FilePatch(path, "added", text)
    return FilePatch(path, "deleted" if second.startswith(b"deleted") else "changed", text)
