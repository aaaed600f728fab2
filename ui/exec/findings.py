"""A review's findings in the forms that CI systems read.

A reviewer repeats what it read in the change, which a stranger may have written. So each form
escapes every word of a finding, and none can act as markup or as a command to the runner.
"""

import textwrap
from collections.abc import Callable
from typing import Any
from urllib.parse import quote

import msgspec

from triode.pipeline.protocol.items import ExitedReviewMode, Finding
from triode.pipeline.review import doubt, unread_text
from triode.pipeline.text import spelled_line
from triode.ui.text import backticks_around, fenced, printable
from triode.version import __version__

_MEANINGS = ("Blocks a release", "Fix before merging", "Fix soon", "Minor")
_SARIF_LEVELS = ("error", "error", "warning", "note")
_ANNOTATION_LEVELS = ("error", "error", "warning", "notice")
_SARIF_SCHEMA = "https://json.schemastore.org/sarif-2.1.0.json"
_DATA_ESCAPES = str.maketrans({"%": "%25", "\r": "%0D", "\n": "%0A"})
_PROPERTY_ESCAPES = _DATA_ESCAPES | str.maketrans({":": "%3A", ",": "%2C"})
_SARIF_ESCAPES = str.maketrans({"\\": "\\\\", "[": "\\[", "]": "\\]", "{": "{{", "}": "}}"})


def why_it_fails(review: ExitedReviewMode, fail_on: int) -> str:
    """Empty if the review passes."""
    count = sum(finding.priority <= fail_on for finding in review.findings or ())
    if count:
        return f"{count} finding{'s' * (count > 1)} at P{fail_on} or above."
    return unread_text(review.unread)


def _json(review: ExitedReviewMode) -> str:
    return _indented(
        {"summary": review.summary, "findings": review.findings, "unread": review.unread}
    )


def _markdown(review: ExitedReviewMode) -> str:
    """Only in code does GitHub leave mentions, addresses and images alone."""
    parts = ["### Review by triode", _block(review.summary)]
    for each in review.findings or ():
        title, place = _span(each.title), _span(f"{each.path or each.file}:{each.line}")
        parts += f"**P{each.priority}** {title} in {place}{doubt(each)}", _block(each.body)
    parts += "" if review.findings else "No findings.", _block(unread_text(review.unread))
    return "\n\n".join(filter(None, parts)) + "\n"


def _annotations(review: ExitedReviewMode) -> str:
    lines = []
    for each in review.findings or ():
        properties = {
            "file": each.path,
            "line": str(each.line) if each.found == "line" else "",
            "title": printable(f"[P{each.priority}] {each.title}"),
        }
        lines.append(_annotation(_ANNOTATION_LEVELS[each.priority], _body(each), properties))
    if review.unread:
        lines.append(_annotation("warning", unread_text(review.unread), {"title": "Not reviewed"}))
    return "".join(lines)


def _annotation(level: str, message: str, properties: dict[str, str]) -> str:
    given = ",".join(f"{k}={v.translate(_PROPERTY_ESCAPES)}" for k, v in properties.items() if v)
    return f"::{level} {given}::{printable(message).translate(_DATA_ESCAPES)}\n"


def _sarif(review: ExitedReviewMode) -> str:
    rules = [
        {
            "id": f"P{priority}",
            "shortDescription": {"text": meaning},
            "defaultConfiguration": {"level": _SARIF_LEVELS[priority]},
        }
        for priority, meaning in enumerate(_MEANINGS)
    ]
    notes = [{"message": _sarif_message(unread_text(review.unread))}] if review.unread else []
    run = {
        "tool": {"driver": {"name": "triode", "version": __version__, "rules": rules}},
        "invocations": [{"executionSuccessful": True, "toolExecutionNotifications": notes}],
        "results": [_sarif_result(finding) for finding in review.findings or ()],
    }
    return _indented({"$schema": _SARIF_SCHEMA, "version": "2.1.0", "runs": [run]})


def _sarif_result(finding: Finding) -> dict[str, Any]:
    # GitHub refuses a whole file for one result without a location, so the root stands in.
    place: dict[str, Any] = {
        "artifactLocation": {"uri": quote(finding.path or "."), "uriBaseId": "%SRCROOT%"}
    }
    if finding.found == "line":
        place["region"] = {"startLine": finding.line}
    return {
        "ruleId": f"P{finding.priority}",
        "ruleIndex": finding.priority,
        "level": _SARIF_LEVELS[finding.priority],
        "message": _sarif_message(f"{finding.title}\n\n{_body(finding)}"),
        "locations": [{"physicalLocation": place}],
    }


def _sarif_message(text: str) -> dict[str, str]:
    """Even in SARIF's plain text, brackets make a link and braces a placeholder."""
    return {"text": printable(text).translate(_SARIF_ESCAPES)}


def _body(finding: Finding) -> str:
    if finding.found == "line":
        return finding.body
    return f"{finding.body}\n\nThe reviewer named {finding.file}:{finding.line}{doubt(finding)}."


def _indented(value: object) -> str:
    return msgspec.json.format(msgspec.json.encode(value)).decode() + "\n"


def _span(text: str) -> str:
    ticks = backticks_around(text, at_least=1)
    return f"{ticks} {spelled_line(text)} {ticks}"


def _block(text: str) -> str:
    return text and fenced("\n".join(textwrap.fill(line, 100) for line in text.split("\n")), "text")


FORMATS: dict[str, Callable[[ExitedReviewMode], str]] = {
    "text": lambda review: f"{review.review}\n",
    "markdown": _markdown,
    "json": _json,
    "sarif": _sarif,
    "github": _annotations,
}
