import pytest

from triode.pipeline.policy.powershell import for_rules
from triode.pipeline.policy.rules import PrefixRule, Rules

STATUS = PrefixRule((("git",), ("status",)))
PUSH = PrefixRule((("git",), ("push",)), "forbidden")


def decision(script, *rules):
    return Rules(prefixes=rules).judge(for_rules(script)[0]).decision


@pytest.mark.parametrize("script", ["git status -s", "git status 'a b' && git status\r\n"])
def test_programs_with_literal_words_can_be_allowed(script):
    assert decision(script, STATUS, PUSH) == "allow"


@pytest.mark.parametrize(
    "script",
    [
        "git status (git push)",
        "git status 'a’; git push; ‘b'",
        "git status \\; git push",
        "git status 'a&calc'",
        "git status\rgit push",
        "git status @words",
        "git status --% x",
        "git pu`sh",
        "& git push",
        "git status; iex 'git push'",
        "Start-Process git push",
    ],
)
def test_any_other_script_is_never_allowed_and_meets_every_restriction(script):
    assert decision(script, STATUS) is None
    assert decision(script, STATUS, PUSH) in ("prompt", "forbidden")
