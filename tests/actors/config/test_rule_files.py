import sys

import pytest

from triode.actors.config.rules import load_rules, save_allow_rule, with_rule_hosts
from triode.pipeline.errors import TriodeError

FILE = "me/.triode/rules/default.rules"
LITERAL = """\
# Ask first.
prefix_rule(
    pattern = ["git", ["push", "pull"]],
    decision = "prompt",
    justification = "It is shared.",
    match = ["git push -f", ["git", "pull"]],
    not_match = ["git log"],
)

host_executable(name = "git", paths = ["/usr/bin/git"])
network_rule(host = "a.test", protocol = "https", decision = "allow")
network_rule(host = "b.test", protocol = "https", decision = "deny")
"""


def rules_of(config_dirs, text):
    config_dirs.write(FILE, text)
    return load_rules(config_dirs.load())


def test_a_file_gives_prefixes_and_hosts(config_dirs):
    rules = rules_of(config_dirs, LITERAL)
    verdict = rules.judge("git pull")
    assert (verdict.decision, verdict.justification) == ("prompt", "It is shared.")
    network = with_rule_hosts(config_dirs.load(), rules).config.network
    assert (network.allow, network.deny) == (("a.test",), ("b.test",))


@pytest.mark.parametrize("first_line", ["", "needs_starlark = 1\n"])
def test_both_readers_agree_also_on_a_file_from_windows(config_dirs, first_line):
    saved = "\ufeff" + (first_line + LITERAL).replace("\n", "\r\n")
    assert rules_of(config_dirs, saved) == rules_of(config_dirs, LITERAL)


def test_loops_and_functions_work(config_dirs):
    text = 'def no(x):\n  prefix_rule([x], "forbidden", justification=f"no {x}")\n'
    rules = rules_of(config_dirs, text + 'for x in ["a", "b"]:\n  no(x)')
    assert rules.judge("b").justification == "no b"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('\nprefix_rule(["a"], "deny")', ':2: prefix_rule: decision must be one of "allow"'),
        ('prefix_rule(["a"], desicion="prompt")', "Did you mean decision"),
        ("prefix_rule([])", "pattern must be a list"),
        ('prefix_rule("git push")', "pattern must be a list"),
        ("prefix_rule()", "missing required field `pattern`"),
        ('prefix_rule(["a"], pattern=["b"])', "given twice"),
        ('prefix_rule(["a"], match=["b"])', "does not match its sample"),
        ('prefix_rule(["a"], not_match=["a b"])', "matches its sample"),
        ('network_rule("a b", "https", "allow")', "is not a host"),
        ('\n\nprefix_rule(["a"]]', "default.rules:3"),
        ('open("x")', "`open` not found"),
        ('load("other.rules", "x")', "import|load"),
        ('for i in range(30000):\n  prefix_rule(["a"])', "at most 20,000"),
        ("for i in range(2000000000):\n  x = str(i)", "limit of (2 seconds|512 MiB)"),
        ('x = "a" * 2000000000', "limit of 512 MiB of memory"),
        ("x = " + "[" * 100_000 + "]" * 100_000, "nested too deeply"),
        ("#" * (2**20 + 1), "larger than the limit"),
    ],
    ids=lambda value: value[:30],
)
def test_a_bad_file_is_refused_by_name(config_dirs, text, message):
    with pytest.raises(TriodeError, match=message) as raised:
        rules_of(config_dirs, text)
    assert "default.rules" in str(raised.value)


@pytest.mark.parametrize("first_line", ["# mine", "needs_starlark = 1"])
def test_a_saved_rule_reads_back_exactly_and_once(config_dirs, first_line):
    file = config_dirs.write(FILE, first_line)
    prefix = ["make", 'a"b\\c\n")', "é😀\x1b\x7f\u2028\U000e0001"]
    for _ in range(2):
        save_allow_rule(config_dirs.caller(), prefix)
    (rule,) = load_rules(config_dirs.load()).prefixes
    assert rule.pattern == tuple((word,) for word in prefix)
    assert file.read_text().startswith(first_line + "\n")


def test_an_empty_prefix_is_not_saved(config_dirs):
    with pytest.raises(TriodeError):
        save_allow_rule(config_dirs.caller(), [])
    assert not config_dirs.home.exists()


def test_rules_can_be_ignored(config_dirs):
    config_dirs.write(FILE, "broken(")
    assert load_rules(config_dirs.load(ignore_rules=True)).prefixes == ()


@pytest.mark.parametrize(
    "text", ['x = "b" * 2000000000', "def f():\n  x=[1]\n  for i in range(99): x=x+x\nf()"]
)
def test_a_runaway_file_is_refused_in_one_line_also_with_rusts_backtraces_on(config_dirs, text):
    config_dirs.write(FILE, text)
    done = config_dirs.triode("execpolicy", "check", "ls", env={"RUST_BACKTRACE": "1"})
    [line] = done.stderr.splitlines()
    assert "default.rules needs more than the limit of 512 MiB of memory" in line


def test_a_computed_file_is_evaluated_once_for_each_text(config_dirs, monkeypatch):
    text = 'word = "once"\nprefix_rule([word])'
    rules = rules_of(config_dirs, text)
    monkeypatch.setattr("triode.actors.config.rules._SECONDS", 0)
    assert rules_of(config_dirs, text) == rules
    with pytest.raises(TriodeError, match="took more than 0 seconds"):
        rules_of(config_dirs, text + "\n")


@pytest.mark.parametrize(
    ("script", "decision"),
    [
        ('make test > "$HOME/log" 2>&1\n', "allow"),
        ("""bash -c 'make test > "$HOME/log" 2>&1'""", "allow"),
        ('make test > "$HOME/log" 2>&1; touch more', None),
        ("""./bash -c 'make test > "$HOME/log" 2>&1'""", None),
        ("cd site\ndeploy > log", "forbidden"),
        ("env sh -c 'deploy > log'", "forbidden"),
        ("X=1 whoami", "prompt"),
    ],
)
def test_a_rule_that_codex_saved_for_a_whole_script_matches_it(config_dirs, script, decision):
    text = """
prefix_rule(["/bin/zsh", "-lc", 'make test > "$HOME/log" 2>&1'], decision="allow")
prefix_rule(["/bin/bash", "-lc", "deploy > log"], decision="forbidden")
prefix_rule(["/bin/bash", "-lc", "X=1 whoami"], decision="allow")
prefix_rule(["whoami"], decision="prompt")
"""
    assert rules_of(config_dirs, text).judge(script).decision == decision


def test_a_faulty_rule_that_only_allows_costs_only_itself(config_dirs):
    rules = rules_of(config_dirs, 'prefix_rule([], decision="allow")\nprefix_rule(["a"], "prompt")')
    assert (rules.judge("a").decision, "rules:1" in rules.warnings[0]) == ("prompt", True)


def test_without_an_interpreter_only_a_computed_file_is_refused(config_dirs, monkeypatch):
    monkeypatch.setitem(sys.modules, "starlark", None)
    assert rules_of(config_dirs, LITERAL + "# Plain").judge("git pull").decision == "prompt"
    for text, said in (
        ("x = 'computed'", r"pip install '.\[starlark]'"),
        ("\nprefix_rule(]", "rules:2"),
    ):
        with pytest.raises(TriodeError, match=said):
            rules_of(config_dirs, text)
