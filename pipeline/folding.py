"""Folds the noise in the output of tests, builds and installs, to save the model's tokens.

Only lines of a known form are folded, never those in the report of a failure, and only if no
command in the script prints a file, a search or a diff. So a mistake leaves too much, not too
little. The last line of each run stays, since it says how far a tool got before it hung or died.
"""

import re
from collections.abc import Iterator
from itertools import dropwhile, groupby
from typing import NamedTuple

from triode.pipeline.policy.shell import every_command
from triode.pipeline.policy.shell_syntax import Argv
from triode.pipeline.policy.wrappers import SHELLS, WRAPPERS, program_of

_TOOLS = (
    r"pytest|py\.test|unittest|tox|nox|pip[\d.]*|npm|pnpm|yarn|bun|jest|vitest|mocha|playwright|tsc"
    r"|cargo|go|g?make|cmake|ctest|ninja|mvnw?|gradlew?|dotnet|apt(-get)?|conda|(micro)?mamba"
    r"|tape?|ava|nyc|c8"
    r"|coverage|compileall|venv|build|ruff|mypy|eslint|[\w.-]{0,20}(test|check)s?(\.sh|\.py)?"
)
# These run the tool that their first operand names.
_LAUNCHERS = r"python[\d.]*|npx|bunx|uvx?|poetry|pdm|hatch|pipenv|node"
_LAUNCHERS_OWN = {"add", "install", "sync", "lock", "--test"}
_PRINT_NO_FILE = {"apply_patch", "cd", "echo", "printf", "export", "set", "source", ".", "true"}
_PRINT_NO_FILE |= {"cp", "mkdir", "mv", "rm", "touch", "ls", "pwd", "sleep", "tee", "exit", "["}
_GIT_SUMMARY = (
    r"(status|clone|stash)\b.*|(diff|show) .*--(stat|check|name-only)\b.*|log .*--oneline.*"
)
_GIT_PATCH = r"-[puUvL].*|--(patch|unified|verbose).*"
# With one of these words, a tool prints a file or a diff, or runs a program that may.
_SHOWS = {"cat", "grep", "rg", "sed", "diff", "--diff", "show", "view", "doc", "expand", "fmt"}
# A redirection or a device through which one of the quiet programs can print a file.
_READS_A_FILE = r"(?<!<)<(?!<)|/dev/std(out|err)"

_PASSING = (
    r"\S+::\S.* PASSED *(\[ *\d+%\])?|PASSED \S+::.*|(\S+\.py )?\.[.s]* *\[ *\d+%\]",  # pytest
    r"(\S+\.py::\S.*\n)?\[gw\d+\] \[ *\d+%\] PASSED .*",  # pytest-xdist
    r"\w+ \([\w.]+\)(\n.*)? \.\.\. ok",  # unittest, which prints a docstring on a second line
    r" *[✓√✔] .*|PASS \S+( \([\d.]+ m?s\))?",  # jest, vitest, mocha
    r"( *# Subtest: .*\n)? *ok \d+ [^#\n]*(\n *---\n *duration_ms: \S+(\n *type: \S+)?\n *\.\.\.)?",
    # tape. The heading of a test goes only if all of its assertions passed.
    r"(# (?!(?i:.*(warn|deprecat)|(skip|todo)\b)).*\n){1,3}"
    r"(ok \d+ [^#\n]*\n)*ok \d+ [^#\n]*(?=\n[#\n])",
    r"test \S.* \.\.\. ok| +PASS \[ *[\d.]+s\] .*",  # cargo
    r"=== (RUN|PAUSE|CONT|NAME) .*| *--- PASS: .*|\? +\t\S+\t\[no test files\]",  # go
    r"( +Start +\d+: .*\n)? *\d+/\d+ Test +#\d+: .* Passed .*",  # ctest
)
_PROGRESS = (
    r" *(Collecting|Downloading|Downloaded|Using cached|Requirement already satisfied:) \S.*",
    r" *(Obtaining dependency information|Created wheel|Stored in directory:) .*",
    r" .*: (started|finished with status 'done')| *[━╸╺]{10,}.*| \+ [\w.-]+==\S+",  # pip, uv
    r" +(Compiling|Checking|Fresh|Adding) \S+ v\d.*|go: (downloading|finding) .*",
    r"npm (http fetch \w+ [23]\d\d|http cache|timing) .*|Progress:? (resolved|\(\d+\)).*",
    r"(\[INFO\] )?Download(ing|ed) from .*|\[ *\d+(%|/\d+)\] (Building|Linking|Built) .*",
    r"(Get|Hit):\d+ .*|(Selecting previously|Preparing to unpack|Unpacking|Setting up) .*",
)
_NOISE = (
    # Any tool may print a diff. In TAP, the comments after a failure explain it.
    r"(?P<report>@@ -\d.*\n(?:[-+ \\].*\n)*|not ok .*\n(?:#.*\n)+)|"
    r"(?=.{0,500}\n)"  # On a longer line, the patterns could take quadratic time.
    rf"(?:(?P<passing>{'|'.join(_PASSING)})|(?P<progress>{'|'.join(_PROGRESS)}))\n+|.*\n"
)
_LABELS = {"passing": "passing tests", "progress": "progress"}
# The report of a failure can quote anything. It lasts until the summary or the next run.
_REPORT_BEGINS = (
    r"=+ (FAILURES|ERRORS|warnings summary) =|(FAIL|ERROR): |failures:| +● |⎯+ Failed"
    r"| *\d+ failing"
)
_REPORT_ENDS = (
    r"=+ (short test summary|test session|\d+ \w+)|Ran \d+ test|test result: |Tests: |PASS \S"
    r"| *Test Files "
)
_FRAME = r'(?m)^[ \t]*(File "|at |❯ )|^\S+:\d+: in '
# A failed assertion prints a diff that has no header.
_CHANGE, _CHANGE_OR_CONTEXT = r"(?m)^[ \t]*[-+]", r"(?m)^E?[-+ ]"
# A colour or another control sequence, and the earlier states of a line that was drawn again.
_UNSEEN = r"(?m)\x1b\[[\d;?]*[A-Za-z]|\r+$|^.*\r(?=[^\r\n])"
_SHORTEST_RUN, _LONGEST_BLOCK, _FEWEST_REPEATS = 4, 8, 4


class Folded(NamedTuple):
    text: str
    numbers: list[int]  # For each of its lines, the line of the output at which it begins.


class _Entry(NamedTuple):
    """One or more whole lines, the first of which has this number."""

    number: int
    text: str
    kind: str | None = None  # A key of `_LABELS`, or "report" within a failure or a diff.

    @property
    def last_number(self) -> int:
        return self.number + self.text.count("\n") - 1


def prints_a_log(script: str) -> bool:
    """Whether all that the script prints comes from tests, builds and installs."""
    if not re.search(rf"\b({_TOOLS}|uvx?|poetry|pdm|pipenv)\b", script[:4096]):
        return False  # Most scripts are spared the parser.
    if re.search(_READS_A_FILE, script):
        return False
    commands = [command for command in every_command(script) if not _is_quiet(command)]
    return bool(commands) and all(map(_is_tool, commands))


def fold(output: str) -> Folded:
    ending = "" if output.endswith("\n") else "\n"
    entries = list(_without_repeats(list(_without_noise(re.sub(_UNSEEN, "", output) + ending))))
    numbers = [n for entry in entries for n in range(entry.number, entry.last_number + 1)]
    return Folded("".join(entry.text for entry in entries).removesuffix(ending), numbers)


def _is_quiet(command: Argv) -> bool:
    program, arguments = program_of(command), command[1:]
    if program in ("head", "tail"):  # With no file, it only cuts what comes through the pipe.
        return all(re.fullmatch(r"-.*|\+?\d+", word) for word in arguments)
    if program == "git":
        has_patch = any(re.fullmatch(_GIT_PATCH, word) for word in arguments)
        words = " ".join(dropwhile(lambda word: word.startswith("-"), arguments))
        return bool(re.fullmatch(_GIT_SUMMARY, words)) and not has_patch
    # What a wrapper or `sh -c` runs is among the commands too.
    is_shell = program in SHELLS and any(re.fullmatch(r"-\w*c", word) for word in arguments)
    return program in _PRINT_NO_FILE or program in WRAPPERS or is_shell


def _is_tool(command: Argv) -> bool:
    program, arguments = program_of(command), command[1:]
    if _SHOWS & {*arguments} or (program in ("cargo", "go") and "run" in arguments[:1]):
        return False
    if not (re.fullmatch(_LAUNCHERS, program) or program in SHELLS):
        return bool(re.fullmatch(_TOOLS, program)) or (program, *arguments[:1]) == (
            "manage.py",
            "test",
        )
    if _LAUNCHERS_OWN & {*arguments[:1]}:
        return True
    launched = tuple(dropwhile(_comes_before_the_tool, arguments))
    return bool(launched) and _is_tool(launched)


def _comes_before_the_tool(word: str) -> bool:
    return word in ("run", "exec", "error", "dev") or (word.startswith("-") and word != "-c")


def _entries(text: str) -> Iterator[_Entry]:
    number, is_in_report = 1, False
    for found in re.finditer(_NOISE, text):
        if re.match(_REPORT_ENDS, found[0]) if is_in_report else re.match(_REPORT_BEGINS, found[0]):
            is_in_report = not is_in_report
        yield _Entry(number, found[0], "report" if is_in_report else found.lastgroup)
        number += found[0].count("\n")


def _without_noise(text: str) -> Iterator[_Entry]:
    for kind, entries in groupby(_entries(text), key=lambda entry: entry.kind):
        *earlier, last = entries
        if kind in _LABELS and len(earlier) + 1 >= _SHORTEST_RUN:
            yield _marker(earlier[0], earlier[-1], _LABELS[kind])
        else:
            yield from earlier
        yield last


def _without_repeats(entries: list[_Entry]) -> Iterator[_Entry]:
    """Keeps the first of a block of lines that repeats, as the frames of a recursion do."""
    texts, start = [entry.text for entry in entries], 0
    while start < len(entries):
        for size in range(1, _LONGEST_BLOCK + 1):
            if texts[start] not in texts[start + size : start + size + 1]:
                continue
            block, end = texts[start : start + size], start + size
            while texts[end : end + size] == block:
                end += size
            if (end - start) // size > _FEWEST_REPEATS:
                yield from _once(entries[start:end], size)
                start = end
                break
        else:
            yield entries[start]
            start += 1


def _once(run: list[_Entry], size: int) -> list[_Entry]:
    """Folds the repeats of a block of `size` entries, unless they may be lines of a diff."""
    text = "".join(entry.text for entry in run[:size])
    in_a_diff = re.search(_CHANGE_OR_CONTEXT if run[0].kind == "report" else _CHANGE, text)
    if in_a_diff and not re.search(_FRAME, text):
        return run
    above = run[size].number - run[0].number
    lines = f"{above} lines" if above > 1 else "line"
    label = f"the {lines} above, {len(run) // size - 1} more times"
    return [*run[:size], _marker(run[size], run[-1], label)]


def _marker(first: _Entry, last: _Entry, label: str) -> _Entry:
    return _Entry(first.number, f"[lines {first.number}-{last.last_number} folded: {label}]\n")
