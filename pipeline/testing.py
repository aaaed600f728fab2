"""Recognises the commands that run a project's tests."""

import re

_RUNNER = (
    r"(\w+=[\w./:-]* )*((uv|poetry|npx)( run)? )?([\w./-]*/)?(python[\d.]* (-m )?)?"
    r"(pytest|unittest|tox|jest|vitest|mocha|tape|ctest|(?<=/)test|node --test"
    r"|(npm|pnpm|yarn|bun|cargo|go|make|mvnw?|gradlew?|manage\.py)( run)? test)"
)
_PLAIN_ARGUMENTS = r"( (?!--version|--help|--collect)[\w./:=@,+-]+)*"
_STAYS = r"--(watch|ui)|\bvitest (watch|dev)\b"
_LONGEST_COMMAND = 500


def only_runs_tests(script: str) -> bool:
    """Whether it is one plain command, so that its exit code is that of the tests."""
    return bool(re.fullmatch(_RUNNER + _PLAIN_ARGUMENTS, script))


def may_run_tests(script: str) -> bool:
    """Whether one of its commands seems to run tests and then end. Quotes are not understood."""
    commands = (each.strip()[:_LONGEST_COMMAND] for each in re.split(r"[;&|(\n]", script))
    return any(re.match(rf"{_RUNNER}(\s|\)|$)", c) and not re.search(_STAYS, c) for c in commands)
