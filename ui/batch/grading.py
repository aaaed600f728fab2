"""Runs a task's scripts, and grades a patch with its check."""

import errno
import os
from collections.abc import Awaitable, Callable
from typing import Any

from triode.pipeline.batch.faults import suspect
from triode.pipeline.batch.grading import junit_pattern, junit_tests, share_passed
from triode.pipeline.batch.runs import Phase, Run
from triode.pipeline.batch.swebench import SweBench
from triode.pipeline.errors import TriodeError
from triode.pipeline.protocol.commands import TIMED_OUT, CommandResult
from triode.pipeline.redaction import Redactor
from triode.ui.batch.environment import Environment, WorkingCopy

NO_SPACE = os.strerror(errno.ENOSPC)


class Grader:
    """Keeps the log of one run's scripts."""

    def __init__(
        self, run: Run, redactor_for: Callable[[WorkingCopy], Awaitable[Redactor]]
    ) -> None:
        self.log = ""
        self._run = run
        self._redactor_for = redactor_for

    async def prepare(self, environment: Environment, again: bool) -> None:
        """Runs `setup`. Its output is logged only once, unless it fails."""
        task, before = self._run.task, self.log
        if task.setup:
            await self.require("setup", task.setup, environment)
        if again:
            self.log = before
        await environment.copy.changes.set_baseline(
            was_set_up=task.has_environment or bool(environment.image)
        )

    async def require(self, phase: Phase, script: str, environment: Environment) -> None:
        if code := (await self._shell(phase, script, environment)).exit_code:
            raise TriodeError(f"{phase} ended with {_describe_exit(code)}; see commands.log")

    async def check(self, environment: Environment, patch: bytes) -> dict[str, Any]:
        """Returns the result's fields for a copy that has the patch."""
        task, copy = self._run.task, environment.copy
        assert task.check
        if task.grading_rules:
            return await self._check_as_published(environment, patch, task.check)
        flags = await copy.changes.doubts(patch, task.check, copy.cwd, self._run.hidden)
        if not patch and task.grade == "diff" and (task.hidden or task.solution):
            flags.append("nothing was changed")
        if self._run.hidden:
            copy.changes.lay_over(self._run.hidden)
        if pattern := junit_pattern(task):
            list(copy.changes.take(copy.cwd / pattern))  # Only what the check writes counts.
        ended = await self._shell("check", task.check, environment)
        passed = ended.exit_code == 0
        redactor = await self._redactor_for(copy)
        if ended.exit_code and ended.denial:
            return unscored(redactor.redact(f"the check was denied. {ended.denial}"))
        found = None if passed else suspect(ended.exit_code, ended.stdout, patch, task.prompt)
        cause = found and redactor.redact(found.reason)
        if found and found.is_fault:
            return unscored(f"the check could not run, since {cause}; see commands.log")
        tests = {}
        try:
            tests = junit_tests(copy.changes.take(copy.cwd / pattern)) if pattern else {}
        except TriodeError as error:
            self.log += f"[{error}]\n"
        score = share_passed(tests)
        if score is None and pattern:
            flags.append(f"{pattern} shows no test that ran")
            score = float(passed)
        elif "failed" in tests.values():
            flags.append(f"{pattern} shows tests that failed")
        flagged = (*flags,) * passed
        return {"passed": passed, "score": score, "tests": tests, "flags": flagged, "cause": cause}

    async def _check_as_published(
        self, environment: Environment, patch: bytes, check: str
    ) -> dict[str, Any]:
        rules, copy, flags = self._run.task.grading_rules, environment.copy, []
        if isinstance(rules, SweBench):
            flags = await copy.changes.doubts(patch, rules.test_commands, copy.cwd, b"")
        ended, verdict = await environment.run_published_check(check)
        await self._log("check", check, ended, copy)
        if ended.denial:
            fault = f"the check was denied. {ended.denial} `--network setup` gives it the network."
            return unscored((await self._redactor_for(copy)).redact(fault))
        if isinstance(verdict, str):
            return unscored(verdict)
        tests = {name: "passed" if passed else "failed" for name, passed in verdict.tests.items()}
        grade = {"passed": verdict.passed, "score": verdict.score, "tests": tests}
        if isinstance(rules, SweBench) and rules.pass_to_pass and "passed" not in tests.values():
            grade["cause"] = "no test passed, not even those that passed before"
        return grade | {"flags": (*flags,) * verdict.passed}

    async def _shell(self, phase: Phase, script: str, environment: Environment) -> CommandResult:
        ended = await environment.run(phase, script)
        await self._log(phase, script, ended, environment.copy)
        return ended

    async def _log(
        self, phase: Phase, script: str, ended: CommandResult, copy: WorkingCopy
    ) -> None:
        if ended.exit_code and copy.is_out_of_space():
            raise TriodeError(NO_SPACE)
        redactor = await self._redactor_for(copy)
        shown = redactor.redact(f"$ {script}\n{ended.stdout}{ended.stderr}")
        self.log += f"{shown}\n[{phase}: {_describe_exit(ended.exit_code)}]\n"


def unscored(fault: str) -> dict[str, Any]:
    return {"status": "error", "error": fault, "passed": None}


def _describe_exit(code: int) -> str:
    return f"exit code {code}" + (", out of time" if code == TIMED_OUT else "")
