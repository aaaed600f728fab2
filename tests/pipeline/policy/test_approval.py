from pathlib import Path

import pytest

from triode.pipeline.config.schema import Config
from triode.pipeline.config.settings import Caller, Settings
from triode.pipeline.policy.approval import rule_on_typing
from triode.pipeline.policy.rules import PrefixRule, Rules

SETTINGS = Settings(caller=Caller(cwd=Path("/work"), env={}), config=Config())
RULES = Rules(prefixes=(PrefixRule((("whoami",),), "forbidden"),))


@pytest.mark.parametrize(
    ("chars", "action"),
    [
        ("ls\n", "run"),
        ("ls\r", "run"),
        ("\x03ls\n\x04", "run"),
        ("whoami", "refuse"),
        ("ls\rwhoami\r", "refuse"),
        ("who", "ask"),
        ("who\\\n", "ask"),
        ("whoa\t\n", "ask"),
        ("x\x7fwhoami\n", "ask"),
    ],
)
def test_rules_see_typed_input_as_the_shell_will(chars, action):
    assert rule_on_typing(SETTINGS, RULES, "bash", chars).action == action
    assert rule_on_typing(SETTINGS, Rules(), "bash", chars).action == "run"
