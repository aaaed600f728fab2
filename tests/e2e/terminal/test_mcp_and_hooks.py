"""MCP and hooks, through a real terminal."""

from tests.support.extensions import hook, write_hooks
from tests.support.mcp import Stub, everything, server_settings
from tests.support.model import call

FORM = {
    "type": "object",
    "properties": {"age": {"type": "integer"}, "size": {"type": "string", "enum": ["S", "M"]}},
    "required": ["age"],
}


def test_a_tool_is_approved_and_a_servers_form_is_filled_in(terminal_user, model):
    terminal_user.configure(Stub(terminal_user.harness).settings())
    form = call("mcp__stub__ask", message="About you", requestedSchema=FORM)
    model.script(call("mcp__stub__erase", row=7), form, "Thanks.")
    terminal = terminal_user.open("Go")
    terminal.see("call stub.erase, which acts outside the sandbox", 'stub.erase {"row":7}')
    terminal.answer("Call this tool?")
    terminal.see("did erase")
    terminal.answer("The MCP server stub asks")
    terminal.see("age (1 of 2)")
    terminal.enter("old")
    terminal.see("It must be a whole number.")
    terminal.enter("41")
    terminal.answer("size (2 of 2)", "2")
    terminal.see("Thanks.")
    assert '"content": {"age": 41, "size": "M"}' in model.requests[-1].outputs[-1]


def test_servers_prompts_and_hooks_are_listed(terminal_user, model):
    node, script = everything()
    terminal_user.configure(
        server_settings("all", command=node, args=[script], required=True)
        + Stub(terminal_user.harness, "broken").settings()
    )
    write_hooks(
        terminal_user.harness.home, UserPromptSubmit=hook("sleep 600", statusMessage="Checking it")
    )
    terminal = terminal_user.open()
    terminal.enter("/mcp")
    terminal.see("all  connected", "get-sum", "the database is missing")
    terminal.enter("/hooks")
    terminal.see("UserPromptSubmit", "sleep 600", "~/.triode/hooks.json")
    terminal.enter("/mcp all args-prompt city=Oslo")
    terminal.see("› What's weather in Oslo?")
    terminal.enter("")
    terminal.see("Checking it")


def test_a_blocked_hook_can_be_let_out_of_the_sandbox(terminal_user, model):
    write_hooks(terminal_user.harness.home, UserPromptSubmit=hook("touch ~/pinged"))
    model.script("All done.")
    terminal = terminal_user.open("Go")
    terminal.see("The sandbox blocked writing")
    terminal.answer("Run this hook outside the sandbox?", "2")
    terminal.see("All done.")
    assert (terminal_user.harness.user_home / "pinged").exists()
