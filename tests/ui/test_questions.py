"""A question's title does not understate what a yes allows."""

import pytest

from triode.pipeline.protocol.questions import CommandApproval, Grant, NetworkContext
from triode.ui.chat.questions import approval_title


@pytest.mark.parametrize(
    "hosts, named",
    [(("a.test",), "a.test"), (("a.test", "b.test"), "a.test and the other hosts below")],
)
def test_a_title_says_when_more_hosts_are_granted(hosts, named):
    request = CommandApproval(
        *("thread", "turn"),
        item_id="item",
        started_at_ms=0,
        reason="",
        grant=Grant(hosts=hosts),
        command="npm ci",
        cwd="/",
        command_actions=(),
        available_decisions=("accept",),
        network_approval_context=NetworkContext("a.test", "https"),
    )
    assert approval_title(request) == f"Let this command connect to {named}?"
