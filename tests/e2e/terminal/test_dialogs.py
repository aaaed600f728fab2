"""Dialogs, through a real terminal."""

import base64
import re
import tomllib

import pytest

from tests.support.chatgpt import ChatGpt
from tests.support.model import Gate, call
from tests.support.model.calls import escalated, run
from tests.support.terminal import DOWN, ESC, ctrl, pasted
from tests.support.terminal_user import ARMED, FIXED, READY, SOURCE, fix
from tests.support.web import web_server


def test_an_approval_states_its_grant_and_always_saves_a_rule(terminal_user, model):
    model.script(*(escalated(f"touch {name}", prefix_rule=["touch"]) for name in "abc"), "Made.")
    terminal = terminal_user.open("-s", "read-only", "Make files")
    terminal.see("Run this command?", "$ touch a", "outside the sandbox", "Needed.", ARMED)
    assert terminal.emulator.bells == 1
    terminal.press("y")
    terminal.see("You allowed it once", "$ touch b")
    terminal.answer("start with `touch`", "3")
    terminal.see("You allowed it always, for commands that start with touch", "Made.")
    assert all((terminal_user.project / name).exists() for name in "abc")


def test_typing_and_pasting_never_answer_an_approval(terminal_user, model):
    gate = Gate()
    model.script([gate, escalated("touch never")], "Fine.")
    terminal = terminal_user.open("Begin")
    terminal.press("wh")
    gate.open()
    terminal.see("Run this command?", "ctrl+o to answer")
    terminal.press("y")
    terminal.see("› why")
    terminal.press(ctrl("c"))
    terminal.see(ARMED)
    terminal.press(pasted("y\r1\r"), "y\ry\r")
    terminal.see("› y\n  1\n  y\n  y")
    terminal.press(ctrl("o"))
    terminal.see(ARMED)
    terminal.press(ESC)
    terminal.see("refused, not run", "─ Interrupted", "› y\n  1")
    assert not (terminal_user.project / "never").exists()


def test_a_patch_can_be_refused_with_a_note_and_the_turn_goes_on(terminal_user, model):
    model.script(fix(), fix(), "Fixed.")
    terminal = terminal_user.open("-s", "read-only", "Fix it")
    terminal.see("Apply this patch?", "2 +     return sum(prices)")
    terminal.answer("Apply this patch?", "4")
    terminal.answer("What should it do instead?", "explain first")
    terminal.see("You refused to let it write to", "explain first", "refused, not applied")
    assert "explain first" in model.wait_for_requests(2).outputs[0]
    assert (terminal_user.project / "cart.py").read_text() == SOURCE
    terminal.answer("Apply this patch?")
    terminal.see("Fixed.")
    assert (terminal_user.project / "cart.py").read_text() == FIXED


def test_a_host_is_asked_for_by_name(terminal_user, model):
    fetch = "import urllib.request as r; r.urlopen('http://shop.invalid/')"
    model.script(run(f'python3 -c "{fetch}"'), "Blocked.")
    terminal_user.env |= {
        "http_proxy": model.url,
        "no_proxy": "127.0.0.1",
    }  # Nothing can leave the test.
    terminal = terminal_user.open("Fetch")
    terminal.see("Let this command connect to shop.invalid?", ARMED)
    terminal.press("n")
    terminal.see("You refused to let it connect to shop.invalid", "Blocked.")


def test_the_models_questions_take_a_choice_or_free_text(terminal_user, model):
    options = [{"label": "Red", "description": "warm"}, {"label": "Blue"}]
    asked = [
        {"id": name, "question": f"Which {name}?", "options": options} for name in ("door", "roof")
    ]
    model.script(call("request_user_input", questions=asked), "Painting.")
    terminal = terminal_user.open("Paint")
    terminal.answer("Which door?", DOWN)
    terminal.answer("Which roof?", "3")
    terminal.see_no("Something else")
    terminal.answer("Which roof?", "moss green")
    terminal.see("? Which door? Blue", "Painting.")
    assert '"roof":{"answers":["moss green"]}' in model.requests[1].outputs[0]


@pytest.mark.parametrize(
    ("key", "sandbox"), [("y", "workspace-write + network"), ("n", "read-only")]
)
def test_only_a_yes_saves_trust(terminal_user, key, sandbox):
    terminal_user.configure(trusted=False)
    (terminal_user.project / ".triode").mkdir()
    (terminal_user.project / ".triode/config.toml").write_text(
        "sandbox_workspace_write.network_access = true"
    )
    terminal = terminal_user.start()
    terminal.see("Trust this folder?", "~/shop", "network_access = true", ARMED)
    terminal.press(key)
    terminal.see(f"scripted · {sandbox} ·")
    assert ("projects" in tomllib.loads(terminal_user.config.read_text())) == (key == "y")


def test_a_first_run_takes_a_key_and_never_shows_it(terminal_user, model):
    terminal_user.config.write_text(f'[model_providers.openai]\nbase_url = "{model.url}"\n')
    model.script("Hello.")
    terminal = terminal_user.start("-s", "read-only", "Hi")
    for title, key in [("Choose a model", "two words"), ("not a key", "sk-secret\n")]:
        terminal.answer(title, "2")
        terminal.answer("Whose key?")
        terminal.answer("Paste your OpenAI key", pasted(key))
    terminal.see("• Hello.")
    assert model.requests[0].headers["authorization"] == "Bearer sk-secret"
    assert b"sk-secret" not in terminal.output
    assert "sk-secret" not in terminal_user.config.read_text()


def test_a_first_run_signs_in_with_chatgpt_from_another_machine(terminal_user, model):
    with ChatGpt(model) as chatgpt:
        terminal_user.config.write_text(chatgpt.config)
        model.always(chatgpt.serving("Hello."))
        terminal = terminal_user.start("-s", "read-only", "Hi")
        terminal.answer("Choose a model")
        terminal.see("Sign in at this address")
        terminal.press(ESC)
        terminal.answer("Choose a model")
        terminal.answer("Sign in at this address")
        terminal.see("clipboard")
        url = base64.b64decode(re.findall(rb"\]52;c;([\w+/=]+)", terminal.output)[0]).decode()
        terminal.answer("clipboard", pasted(url))
        terminal.answer("not the address", pasted(chatgpt.approve(url)))
        terminal.see("Signed in as me@example.com", "• Hello.")
        terminal.enter("/login")
        terminal.see("client_id=oaiapp_0")


def test_a_first_run_saves_a_local_server_only_if_it_answers(terminal_user, model):
    llama = {"/v1/models": {"data": [{"id": "tiny", "owned_by": "llamacpp"}]}}
    with web_server(llama) as stub:
        tables = (
            f'[model_providers.{name}]\nbase_url = "{stub.origin}"\n'
            for name in ("ollama", "llamacpp")
        )
        terminal_user.config.write_text("".join(tables))
        terminal = terminal_user.start("-s", "read-only")
        terminal.answer("Choose a model", "3")
        terminal.answer("Which server?")
        terminal.see("Ollama at ")
        assert "model_provider" not in tomllib.loads(terminal_user.config.read_text())
        terminal.answer("Choose a model", "3")
        terminal.answer("Which server?", "3")
        terminal.see("tiny · read-only", READY)
    assert tomllib.loads(terminal_user.config.read_text())["model_provider"] == "llamacpp"


def test_under_a_daemon_a_waiting_approval_outlasts_the_terminal(terminal_user, model):
    model.script(escalated("touch late"), "Made.")
    terminal_user.harness.run("daemon", "start")
    terminal_user.callback(terminal_user.harness.run, "daemon", "stop")
    first = terminal_user.open("Begin")
    first.see("Run this command?")
    first.quit()
    second, third = terminal_user.open("resume", "--last"), terminal_user.open("resume", "--last")
    third.see("Run this command?")
    second.answer("$ touch late")
    third.see("✓ $ touch late", "Made.", "─ Done")
    assert "Run this command?" not in third.text
    terminal_user.harness.run("daemon", "stop")
    assert third.exit_code() == 1
    assert "triode resume" in third.screen
    assert third.modes == third.modes_at_start
