"""The terminal as the client of a server in another process."""

import shlex

from tests.support.agent_scripts import AgentScripts, done, spawn
from tests.support.harness import TRIODE
from tests.support.mcp import Stub
from tests.support.model import call
from tests.support.rpc import serving
from tests.support.terminal_user import ARMED, TriodeTerminal


def test_a_sub_agents_approval_waits_for_the_terminal_to_come_back(harness, model):
    stub, scripts = Stub(harness), AgentScripts(model)
    harness.configure(f'{stub.settings()}projects."{harness.work}".trust_level = "trusted"')
    scripts.script("root", spawn("a"), done("a"), "All done.")
    scripts.script("a", call("mcp__stub__erase"), "Erased.")
    with serving(harness, "ws") as server:
        env = harness.env | {"HOME": str(harness.temp), "TOKEN": server.token}
        remote = "--remote", server.url, "--remote-auth-token-env", "TOKEN"
        with TriodeTerminal([TRIODE, *remote, "Go."], env, harness.work, columns=250) as terminal:
            terminal.see("erase", ARMED)
            terminal.process.terminate()
            terminal.see("The turn is still running on the server", "resume")
            _, *again = shlex.split(terminal.text.rpartition("To watch or stop: ")[2])
        assert not stub.calls()
        with TriodeTerminal([TRIODE, *again], env, harness.work) as terminal:
            terminal.answer("erase")
            terminal.see("All done.")
    assert stub.calls() == ["erase"]
