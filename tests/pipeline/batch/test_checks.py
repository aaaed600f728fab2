"""Mistakes in a check's script, and what its output says about who is at fault."""

import pytest

from triode.pipeline.batch.checks import refuse_ignored_failure, refuse_leaving_copy
from triode.pipeline.batch.faults import suspect
from triode.pipeline.errors import TriodeError

PATCH = b"diff --git a/calc.py b/calc.py\nindex 1..2\n--- a/calc.py\n+++ b/calc.py\n import numpy\n"
CRASH = 'INTERNALERROR> Traceback\nINTERNALERROR>   File "/repo/{}", line 1\n'
NO_MODULE = "Traceback\nModuleNotFoundError: No module named '{}'\n"


@pytest.mark.parametrize(
    "check",
    [
        "pytest && echo ok\nruff check",
        "! grep -r old .; make test",
        "! grep old a > /dev/null\nmake test",
        "! cat a | grep old\nmake test",
        "test -f a && grep new a\nmake test",
        "test -f a && test -f b\nmake test",
    ],
)
def test_a_failure_that_bash_would_ignore_is_refused(check):
    with pytest.raises(TriodeError, match="could pass"):
        refuse_ignored_failure(check)


@pytest.mark.parametrize(
    "check",
    [
        "make test\n! grep old a\n# The end.",
        "! grep old a || exit 1\nmake test",
        "[ -f .env ] && . ./.env\nmake test",
        "(cd api && make test)\nruff check",
        "cd api && serve &\ncurl localhost",
        "if ! make; then exit 1; fi\nmake test",
        "make && ./a\ntest $? = 3",
        "python - <<E\n! a && b\nE\ntrue",
    ],
)
def test_other_checks_are_accepted(check):
    assert refuse_ignored_failure(check) is None


def test_a_check_may_read_the_checkout_but_not_run_in_it():
    for check in ("cd ~/api; pytest", 'make -C "$HOME/api/" test'):
        with pytest.raises(TriodeError, match="your checkout"):
            refuse_leaving_copy(check, {"/home/me/api"}, "/home/me")
    for check in ("cd api", "~/api/.venv/bin/pytest", "(cd ~/api && git show fix:t.py) > t.py"):
        refuse_leaving_copy(check, {"/home/me/api"}, "/home/me")


@pytest.mark.parametrize(
    ("output", "prompt", "is_fault"),
    [
        (NO_MODULE.format("numpy"), "Fix add.", True),
        (NO_MODULE.format("numpy") + "make: *** [Makefile:2: test] Error 1\n", "Fix add.", True),
        (NO_MODULE.format("jsno"), "Fix the import error.", False),
        (NO_MODULE.format("parser"), "Write a parser.", False),
        (NO_MODULE.format("calc"), "Fix add.", False),
        (NO_MODULE.format("calc.new"), "Fix add.", None),
        (NO_MODULE.format("numpy") + "1 failed, 2 passed\n", "Fix add.", None),
        (CRASH.format("plugin.py"), "Fix add.", True),
        (CRASH.format("calc.py"), "Fix add.", False),
        ('npm error Missing script: "test"\nnpm error\nnpm error   npm run\n', "Fix a test.", True),
        ("usage: calc\ncalc: error: unrecognized arguments: --sum\n", "Fix add.", None),
        ("bash: line 1: out.txt: No such file or directory\n", "Fix add.", None),
    ],
)
def test_who_may_be_at_fault(output, prompt, is_fault):
    found = suspect(1, output, PATCH, prompt)
    assert (found and found.is_fault) is is_fault
