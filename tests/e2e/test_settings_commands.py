import json
import re
from pathlib import Path

from tests.support.model import ScriptedModel

RULES = """
prefix_rule(pattern=["git", ["push", "pull"]], decision="prompt", justification="why")
prefix_rule(pattern=["git"])
"""


def test_trust_shows_what_it_approves_and_can_be_revoked(config_dirs):
    file = config_dirs.write("app/.triode/config.toml", 'network.allow = ["a.test"]')
    result = config_dirs.triode("trust", cwd=config_dirs.write("app/lib/x", "").parent)
    assert result.stdout.splitlines() == [
        f"{config_dirs.project} is trusted.",
        f"Approved in {file}:",
        '  network.allow = ["a.test"]',
    ]
    assert config_dirs.load().config.network.allow == ("a.test",)
    file.write_text("broken since")
    assert config_dirs.triode("trust", "--revoke").returncode == 0
    assert config_dirs.load().trust == "untrusted"


def test_trust_takes_another_folder_and_prints_its_text_harmlessly(config_dirs):
    config_dirs.write("app/.triode/rules/\x1b[2J.rules", 'prefix_rule(["\\x1b[2J"])')
    result = config_dirs.triode("trust", "app", cwd=config_dirs.root)
    assert "outside the sandbox" in result.stdout and "\x1b" not in result.stdout
    assert config_dirs.load().trust == "trusted"
    assert config_dirs.triode("trust", "missing").returncode == 2


def test_check_prints_codexs_json_for_given_files(config_dirs):
    file = config_dirs.write("a.rules", RULES)
    report = json.loads(
        config_dirs.triode("execpolicy", "check", "-r", file, "git", "push", "-f").stdout
    )
    assert report["decision"] == "prompt"
    assert [match["prefixRuleMatch"] for match in report["matchedRules"]] == [
        {"matchedPrefix": ["git", "push"], "decision": "prompt", "justification": "why"},
        {"matchedPrefix": ["git"], "decision": "allow"},
    ]
    assert (
        config_dirs.triode("execpolicy", "check", "-r", file, "ls").stdout
        == '{"matchedRules":[]}\n'
    )


def test_check_uses_the_rules_in_force_as_the_manual_shows(config_dirs):
    page = (Path(__file__).parents[2] / "docs/approvals.md").read_text()
    config_dirs.write(
        config_dirs.home / "rules/a.rules", re.search(r"```python\n(.*?)```", page, re.DOTALL)[1]
    )
    shown = config_dirs.triode("execpolicy", "check", "git", "push").stdout
    assert shown.startswith("{") and shown in page
    assert config_dirs.triode("execpolicy", "check", "--shell", "ls && git push").stdout == shown


def test_check_names_the_line_of_a_broken_file(config_dirs):
    result = config_dirs.triode(
        "execpolicy", "check", "-r", config_dirs.write("a.rules", "\n)"), "ls"
    )
    assert (result.returncode, result.stdout) == (1, "")
    assert "a.rules:2" in result.stderr and "Traceback" not in result.stderr


def test_doctor_reports_sources_without_a_request_or_a_secret(config_dirs):
    config_dirs.write(config_dirs.home / "rules/a.rules", RULES)
    with ScriptedModel() as model:
        provider = model.config(env_key="MY_KEY", ask_model_facts=True)
        config_dirs.write(
            config_dirs.config, f'sandbx_mode = 1\n{provider}\nhttp_headers.a = "sk-header"\n'
        )
        env = {"MY_KEY": "sk-variable", "TRIODE_MAX_STEPS": "9"}
        result = config_dirs.triode("doctor", "-c", "trace=true", env=env)
        assert (result.returncode, model.requests) == (0, []), result.stdout + result.stderr
    expected = [
        "the given settings: trace",
        "TRIODE_MAX_STEPS: max_steps",
        "Did you mean sandbox_mode?",
    ]
    expected += ["not decided", "1 prompt, 1 allow", "the key in MY_KEY", "back end: "]
    assert [text for text in expected if text not in result.stdout] == []
    assert "sk-" not in result.stdout


def test_doctor_goes_on_past_a_problem_and_fails(config_dirs):
    config_dirs.write(config_dirs.home / "rules/a.rules", "prefix_rule()")
    result = config_dirs.triode("doctor")
    assert result.returncode == 1
    assert result.stdout.count("problem: ") == 2
    assert "No model is set up yet" in result.stdout and "mode: read-only" in result.stdout
