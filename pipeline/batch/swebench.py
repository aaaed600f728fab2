"""Reads a SWE-bench row as a task, and grades the log of its tests as SWE-bench does.

A current row brings its image, its script and the name of a parser for the log. pytest's summary is
read here, and any other log by the `swebench` package. An older row has none of the three, so it
can be run only if its tests are pytest's.
"""

import re
import shlex
from collections.abc import Set
from importlib.util import find_spec
from typing import Any

import msgspec
from msgspec import Struct

from triode.pipeline.batch.verdict import Verdict
from triode.pipeline.errors import TriodeError

COLUMNS = frozenset({"instance_id", "problem_statement", "test_patch"})
WORKDIR = "/testbed"
_START, _END, _EXIT = (
    f">>>>> {x}" for x in ("Start Test Output", "End Test Output", "Test Exit Code")
)
_PYTEST = "parse_log_pytest"
_LONG = {"problem_statement", "hints_text", "patch", "test_patch", "eval_script"}
_LONG |= {"fail_to_pass", "pass_to_pass"}
_ACTIVATE = (
    "if [ -d /opt/miniconda3/envs/testbed ]; then . /opt/miniconda3/bin/activate testbed; fi"
)
_PROMPT = "Change the code in this repository to resolve the issue below.\n\n"
_CHECK_SECONDS = 1800
_PASSING = ("PASSED", "XFAIL")


class SweBench(Struct, frozen=True, tag=True):
    """What decides whether a patch resolves the issue."""

    script: str
    fail_to_pass: tuple[str, ...]
    pass_to_pass: tuple[str, ...]
    log_parser: str
    eval_type: str

    @property
    def test_commands(self) -> str:
        lines = self.script.partition(_START)[2].partition(_END)[0].splitlines()
        return "\n".join(lines[1:-2])

    @property
    def needs_package(self) -> bool:
        return (self.log_parser, self.eval_type) != (_PYTEST, "pass_and_fail")


class _Row(Struct, frozen=True):
    instance_id: str
    problem_statement: str
    repo: str
    base_commit: str
    test_patch: str
    fail_to_pass: list[str] | str
    pass_to_pass: list[str] | str = []
    patch: str | None = None
    image: str | None = None
    eval_script: str | None = None
    log_parser: str | None = None
    eval_type: str | None = None
    image_assets: object = None


def task_cells(cells: dict[str, Any], is_repository: bool, needed: Set[str]) -> dict[str, Any]:
    """`is_repository` says whether the row's `repo` is a folder or URL, and not a project's name.

    A cell that names a field of a task, such as `max_time`, keeps its meaning. The long cells are
    dropped, unless a template has them among its `needed` columns.
    """
    row = msgspec.convert(cells, _Row)
    if row.image_assets not in (None, "", "{}", {}):
        raise TriodeError("its tests need image_assets, which triode does not download")
    failing, passing = _names(row.fail_to_pass), _names(row.pass_to_pass)
    if not failing:
        raise TriodeError("FAIL_TO_PASS is empty, so any patch would pass")
    script = _with_exit_code(row.eval_script or _pytest_script(row, [*failing, *passing]))
    parser, kind = row.log_parser or _PYTEST, row.eval_type or "pass_and_fail"
    rules = SweBench(script, tuple(failing), tuple(passing), parser, kind)
    if rules.needs_package:
        _require_package(parser)
    made: dict[str, Any] = {
        "id": row.instance_id,
        "prompt": _PROMPT + row.problem_statement,
        "ref": row.base_commit,
        "solution": row.patch,
        "max_check_time": _CHECK_SECONDS,
    }
    if row.image or not is_repository:
        published = f"swebench/sweb.eval.x86_64.{row.instance_id.replace('__', '_1776_').lower()}"
        made |= {"image": row.image or published, "cwd": WORKDIR, "setup": _ACTIVATE}
    own = {name: cell for name, cell in cells.items() if name in needed or cell not in (None, "")}
    if not is_repository:
        own["project"] = own.pop("repo")
    kept = {name: own[name] for name in own if name in needed or name not in _LONG}
    return made | kept | {"check": "eval.sh", "grading_rules": rules}


def grade(rules: SweBench, log: str) -> Verdict:
    """The score is the share of FAIL_TO_PASS that passes, or 0 if another test broke."""
    tests = _results(rules, log)
    fixed = sum(map(tests.__getitem__, rules.fail_to_pass)) / len(rules.fail_to_pass)
    is_unbroken = all(map(tests.__getitem__, rules.pass_to_pass))
    return Verdict(all(tests.values()), fixed * is_unbroken, tests)


def _results(rules: SweBench, log: str) -> dict[str, bool]:
    if _START not in log or _END not in log:
        raise TriodeError("the script of the tests stopped early; see commands.log")
    code = int(found[1]) if (found := re.search(f"{_EXIT}: (\\d+)", log)) else 0
    if code in (126, 127):
        raise TriodeError("the program that runs the tests could not start; see commands.log")
    if rules.needs_package:
        return _grade_with_package(rules, log)
    statuses = _pytest_statuses(log.split(_START)[1].split(_END)[0]) or _pytest_statuses(log)
    if code and not {"FAILED", "ERROR"} & {*statuses.values()}:
        statuses = {}  # The patch may have printed these lines itself.
    kept = {name: _status(name, statuses) in (*_PASSING, "SKIPPED") for name in rules.pass_to_pass}
    return kept | {name: _status(name, statuses) in _PASSING for name in rules.fail_to_pass}


def _names(cell: list[str] | str) -> list[str]:
    try:
        return msgspec.json.decode(cell or "[]", type=list[str]) if isinstance(cell, str) else cell
    except msgspec.DecodeError:
        raise TriodeError("FAIL_TO_PASS and PASS_TO_PASS must be JSON lists of names") from None


def _pytest_script(row: _Row, tests: list[str]) -> str:
    """Puts the tests in place, whatever the patch did to their files, and runs those files."""
    if not (files := sorted({name.partition("::")[0] for name in tests if "::" in name})):
        raise TriodeError(
            "it has no eval_script, and its tests are not pytest's; "
            "use the current release of the data set"
        )
    touched = {*re.findall(r"(?m)^(?:--- a|\+\+\+ b)/([^\t\r\n]+)", row.test_patch)}
    restore = f"git checkout -q {shlex.quote(row.base_commit)} --"
    lines = [
        f"rm -f {path}; {restore} {path} 2>/dev/null" for path in map(shlex.quote, sorted(touched))
    ]
    if patch := row.test_patch:
        lines.append(
            f"printf '%s\\n' {shlex.quote(patch.removesuffix(chr(10)))} | git apply -v || exit"
        )
    lines += [f"echo '{_START}'", f"pytest -rA {shlex.join(files)}", f"echo '{_END}'"]
    return "\n".join(lines)


def _with_exit_code(script: str) -> str:
    """The script goes on after the tests, so its own status is not theirs."""
    pattern = f"(?m)^.*{_END}.*$"
    return re.sub(pattern, rf'tests_ended=$?\n\g<0>\necho "{_EXIT}: $tests_ended"', script, count=1)


def _pytest_statuses(log: str) -> dict[str, str]:
    lines = re.findall(r"(?m)^(PASSED|FAILED|SKIPPED|ERROR|XFAIL)[ \t]+(\S+)", log)
    return {name: status for status, name in lines if not re.fullmatch(r"\[\d+\]", name)}


def _status(name: str, statuses: dict[str, str]) -> str | None:
    """Some published names are cut off inside their parameters, and stand for all that they fit."""
    if name in statuses or name.count("[") <= name.count("]"):
        return statuses.get(name)
    fitting = [status for each, status in statuses.items() if each.startswith(name)]
    return fitting[0] if len({status in _PASSING for status in fitting}) == 1 else None


def _require_package(parser: str) -> None:
    if not find_spec("swebench"):
        raise TriodeError(f"its log is read by {parser}; install triode's `swebench` extra")


def _grade_with_package(rules: SweBench, log: str) -> dict[str, bool]:
    _require_package(rules.log_parser)
    import tempfile

    from swebench.harness.grading import get_eval_report
    from swebench.harness.log_parsers import PARSER_REGISTRY
    from swebench.types import TestSpec

    if rules.log_parser not in PARSER_REGISTRY:
        raise TriodeError(f"the swebench package has no parser named {rules.log_parser}")
    names = [*rules.fail_to_pass], [*rules.pass_to_pass]
    spec = TestSpec("task", "", [], "", "", *names, rules.log_parser, rules.eval_type)
    with tempfile.NamedTemporaryFile("w") as file:
        print(log, file=file, flush=True)
        prediction = {"instance_id": "task", "model_patch": ""}
        report = get_eval_report(spec, prediction, file.name, include_tests_status=True)["task"]
    good = {name for group in report.get("tests_status", {}).values() for name in group["success"]}
    return {name: name in good for name in (*rules.pass_to_pass, *rules.fail_to_pass)}
