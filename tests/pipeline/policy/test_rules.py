import re
import subprocess
from itertools import permutations
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from triode.pipeline.policy.rules import PrefixRule, Rules, propose_prefix
from triode.pipeline.policy.shell import only_reads, plain_commands

seeded = settings(derandomize=True, max_examples=300, deadline=None, database=None)


def rule(words, decision):
    return PrefixRule(tuple(tuple(word.split("|")) for word in words.split()), decision, words)


RULES = Rules(
    prefixes=(
        rule("touch", "allow"),
        rule("npm test|ci", "allow"),
        rule("whoami", "forbidden"),
        rule("git push", "forbidden"),
        rule("git tag", "prompt"),
    ),
    executables=("/usr/bin/touch",),
)


@pytest.mark.parametrize(
    "script",
    [
        "touch a",
        "touch a; touch b;",
        "touch a &&\n  npm ci | touch b || touch c\n",
        "'touch' \"a b\" --date=now é",
        "touch '$(whoami)' \"\\$x\"",
        "/usr/bin/touch a",
    ],
)
def test_plain_commands_that_all_match_are_allowed(script):
    assert RULES.judge(script).decision == "allow"


@pytest.mark.parametrize(
    "script",
    [
        "",
        "npm",
        "npm install",
        "touch a && echo hi",
        "touch a > b",
        "touch a &",
        "X=1 touch a",
        "touch $HOME",
        "touch $(ls)",
        "touch `ls`",
        "touch *",
        "touch {a,b}",
        "touch ~/a",
        "touch a\n\\\nls",
        "export A=b; touch a",
        "touch '\udc80'",
        "(touch a)",
        "./touch a",
        "env touch a",
        "bash -c 'touch a'",
    ],
)
def test_anything_else_is_left_to_the_policy(script):
    assert RULES.judge(script).decision is None


@pytest.mark.parametrize(
    "script",
    [
        "whoami",
        "/usr/bin/whoami",
        "touch a && whoami | cat",
        "whoami > f",
        "X=1 whoami",
        "echo $(whoami)",
        'echo "`whoami`"',
        "echo `echo \\`whoami\\``",
        "echo ${x:-`whoami`}",
        "cat <(whoami)",
        "cat <<E\n`whoami`\nE",
        "cat <<E\n  $(whoami)\nE",
        "echo ${x#$(whoami)}",
        "time { whoami; }",
        "ls\n\\whoami",
        "export A=$(whoami)",
        "if true; then whoami; fi",
        "f() { whoami; }",
        "! time -p whoami &",
        "bash -c whoami",
        "sh -euo pipefail -c 'ls; bash -lc \"git push\"'",
        "bash <<E\nwhoami\nE",
        "bash <<< whoami",
        "eval 'git' push",
        "trap whoami EXIT",
        "env -u A B=1 whoami",
        "env -S 'git push'",
        "sudo -u root -- nice -n 5 timeout -s KILL 5 whoami",
        "ls | xargs -0 -n 1 whoami",
        "find . -exec whoami {} +",
        "flock f -c whoami",
        "su me -c whoami",
        "command exec whoami",
        "w'ho'\"am\"\\i",
        "$'\\x77hoam\\151'",
        "who\\\nami",
        "ls # comment \\\nwhoami",
        "c=whoami; $c",
        'c="git push"; ${c}',
        '"$BIN"/whoami',
        "git >f push",
        "ls && git 2>&1 push",
        "git -C dir --no-pager push",
        "whoami; (",
        "time { { whoami; }; }",
        "time function f { whoami; }; f",
        "coproc name { whoami; }",
        "! if whoami; then :; fi",
        "a | b | c\nwhoami > f",
        "echo `:` `whoami`",
        ": # \\\nwho\\\nami",
        "echo \"${x:-'$(whoami)'}\"",
        "echo ${x:-<(whoami)}",
        "x='a[$(whoami)]'; echo $((x))",
        "git 2>&- push",
        'find . "$action" whoami {} +',
        "bash - <<E\nwhoami\nE",
        ". /dev/stdin <<< whoami",
        "env -S'git push'",
        "env --split-string=whoami",
        "env a.b=1 whoami",
        "noglob repeat 2 =whoami",
    ],
)
def test_a_forbidden_command_is_seen_wherever_it_stands(script):
    assert RULES.judge(script).decision == "forbidden"


@pytest.mark.parametrize(
    "script",
    [
        "git tag v1",
        "git $ACTION",
        "git pu*",
        "git pus[h]",
        "git {push,x}",
        "$(cat f)",
        "c=ls; c=whoami; $c",
        "echo whoami | sh",
        "echo push | xargs git",
        "touch 'a",
        "touch\ra",
        "git${IFS}push",
        'set -- git push; "$@"',
        'c="git push"; $c""',
        "c=ls; for c in git; do $c push; done",
        "c=ls; for i in 1 2; do $c push; c=git; done",
        "c=ls; read $name; $c",
        "c=ls true; $c whoami",
        "false && c=ls; $c whoami",
        "c=ls & $c whoami",
        'c="git push "; $c/x',
        'bash -c "echo $X"',
        "bash <<E\necho $X\nE",
        "cat <<E\n $(( whoami ) )\nE",
        "cat <<E\n $((whoami); (:))\nE",
        "bash <(cat f)",
        "source <(cat f)",
        "bash <<< : < f",
        "alias a=git\na push",
        "timeout $(cat f) push",
        "find . $(cat f)",
        "xargs -I@ env @ push",
        "git {fd}>f push",
        "echo \\ #; whoami",
        "cat <<E\n $(: #)\nwhoami)\nE",
        "cat <<E\n E\n'\nE\nwhoami #'",
        'echo "$\\\n(whoami)"',
        "cat <<E\n" + "$a " * 30_000 + "\nE",
        "env " * 100 + "ls",
        "ls " * 100_000,
        "touch a;" * 3000,
    ],
    ids=lambda script: script[:30],
)
def test_what_cannot_be_ruled_out_prompts(script):
    assert RULES.judge(script).decision == "prompt"


@pytest.mark.parametrize(
    "script",
    [
        "echo whoami",
        "git log $REV -- push",
        "git commit -m 'git push'",
        "ls | xargs -0 grep whoami",
        "timeout 5 echo whoami",
        "command -v whoami",
        "cat <<'E'\n`whoami` $(whoami)\nE",
        "$VENV/bin/pytest",
        "bash script.sh whoami",
        "for f in *.py; do wc -l $f; done # whoami",
        "grep x \\\n  whoami",
        "PY=.venv/bin/python; $PY -m whoami",
        '. "$HOME/.cargo/env"; bash "$HOME/run.sh"',
        'find "$folder" -name "$pattern" -type f',
        "time for i in 1 2; do echo whoami; done",
        "ls | grep a | head\necho whoami > f",
        "python - <<'E'\nwhoami \\\n\\a\nE",
        "cat <<-E\n\t$(date) $((1 + 2)) whoami\n\tE\n",
        "git commit -m \"$(cat <<'E'\nFix whoami (again)\nE\n)\"",
        "find . -exec grep -l a {} + | xargs -I{} wc -l {}",
    ],
)
def test_a_mere_mention_is_no_match(script):
    assert RULES.judge(script).decision is None


TYPICAL = Rules(prefixes=(rule("rm -rf /", "forbidden"), rule("git push", "prompt")))


@pytest.mark.parametrize(
    "script",
    [
        "$HOME/.local/bin/uv run --read-only a",
        "cd app && dir=src && find $dir -name '*.py' > list",
        "cd app && PY=python && $PY a.py | tail",
        "export PY=python3; $PY a.py",
        "for d in src tests; do find $d -type f; done",
        "for c in node cargo; do command -v $c && $c --version; done",
        'for t in tests/*.sh; do bash "$t"; done',
        'tmp=$(mktemp -d); cp -r src "$tmp"; rm -rf "$tmp"',
        'out="$TMPDIR/out"; rm -rf "$out"',
        "find . -name __pycache__ -exec rm -rf {} +",
        "bash -lc 'source $HOME/.cargo/env && cargo test'",
        "python - <<'E' 2>&1 | tail\nprint(1)\nE",
    ],
)
def test_everyday_scripts_do_not_ask(script):
    assert TYPICAL.judge(script).decision is None


@pytest.mark.parametrize(
    "script",
    [
        "for c in ls git; do $c push; done",
        "for a in x y; do for b in pull push; do git -C $a $b; done; done",
        "for c in; do :; done; $c git push",
        "for c in ls; do :; done | :; $c git push",
        "for c in a*; do $c/x; done",
        f"for c in {'ls ' * 99} git; do $c push; done",
        "select c in ls; do $c git push; done",
        "false && c=ls || $c git push",
        "true || c=ls && $c git push",
        "false && c=ls && :; $c git push",
        ": | c=ls && $c git push",
        "c=ls | $c git push",
        "c=ls && : & $c git push",
        'c="x$(git "pu$c"sh)"',
        'export a=x b="$a"; git "pu$b"sh',
        "export -f c=ls; $c git push",
        'tmp=$(mktemp -d); rm -rf "$tmp/"',
        'mktemp() { echo /; }; tmp=$(mktemp -d); rm -rf "$tmp"',
        "cat <<'E' 2>&1 | git push\nE",
        "find / -exec rm -rf {} +",
        "find . / -exec rm -rf {} +",
        "find -L / -exec rm -rf {} +",
        "c='git push ' bash -c '$c/x'",
    ],
    ids=lambda script: script[:40],
)
def test_their_dangerous_neighbours_do(script):
    assert TYPICAL.judge(script).decision in ("prompt", "forbidden")


def test_the_strictest_rule_wins_in_any_order():
    rules = [rule("git", "allow"), rule("git push", "forbidden"), rule("git push -f", "prompt")]
    for order in permutations(rules):
        verdict = Rules(prefixes=order).judge("git push -f")
        assert (verdict.decision, verdict.justification) == ("forbidden", "git push")


def test_a_rule_for_the_session_allows_at_once_but_lifts_no_ban():
    assert RULES.allowing(["make", "test"]).judge("make test -j").decision == "allow"
    assert RULES.allowing(["whoami"]).judge("whoami").decision == "forbidden"


def test_deep_nesting_is_read_without_recursion():
    assert RULES.judge("echo $(" * 1500 + "whoami" + ")" * 1500).decision == "forbidden"


@pytest.mark.parametrize(
    ("script", "suggested", "offered"),
    [
        ("npm test -- a", ["npm", "test"], ["npm", "test"]),
        ("npm test -- a", None, ["npm", "test", "--", "a"]),
        ("npm test", ["npm"], ["npm", "test"]),
        ("npm test", ["curl"], ["npm", "test"]),
        ("pytest a; pytest b", ["pytest"], ["pytest"]),
        ("python3.12 -m pytest a", ["python3.12", "-m", "pytest"], ["python3.12", "-m", "pytest"]),
        ("/bin/python3 a.py", ["/bin/python3"], ["/bin/python3", "a.py"]),
        ("uv run python a.py", ["uv", "run", "python"], ["uv", "run", "python", "a.py"]),
        ("python -c 'print(1)'", ["python", "-c"], None),
        ("bash -lc ls", ["bash"], None),
        ("sudo ls", ["sudo"], None),
        ("rm -rf build", ["rm", "-rf"], None),
        ("npm test > log", ["npm", "test"], None),
        ("npm test && ls", ["npm", "test"], None),
    ],
)
def test_only_a_narrow_prefix_that_matches_is_offered(script, suggested, offered):
    assert propose_prefix(script, suggested) == offered
    assert offered is None or Rules().allowing(offered).judge(script).decision == "allow"


@pytest.mark.parametrize(
    "script",
    ["ls -la | wc -l", "cd a && git diff HEAD~1", "sed -n '1,9p' a", "rg -n 'a|b' .", "find ."],
)
def test_known_readers_only_read(script):
    assert only_reads(script)


@pytest.mark.parametrize(
    "script",
    [
        *("", "ls > f", "ls; rm f", "./ls", "cat $(rm f)", "find . -delete", "find -execdir x"),
        *("sed -n 1p -i f", "sed -n '1w f'", "rg --pre=x a", "sort -uo f", "sort --out=f"),
        *("git", "git push", "git -c a=b log", "git diff --output=f", "git grep -Ox a"),
    ],
)
def test_writers_and_runners_do_not(script):
    assert not only_reads(script)


PIECES = st.sampled_from(
    [*"ab1=~^,:%@+/-é' \"\\$*#{}\t\n", " ", "''", '""', "'a b'", '"\\"\\a"', '" \n"', "==", "=~"]
)


def test_plain_commands_have_the_arguments_that_bash_gives_them():
    found = {}

    @settings(seeded, max_examples=1500)
    @given(st.lists(PIECES, max_size=7).map("".join))
    def collect(tail):
        commands = plain_commands(f"show {tail}")
        if commands and len(commands) == 1:
            found[tail] = "".join(f"<{word}>" for word in commands[0][1:])

    collect()
    script = "show() { for a; do printf '<%s>' \"$a\"; done; printf '\\0'; }\n"
    script += "\n".join(f"show {tail}" for tail in found)
    printed = subprocess.check_output(["bash"], input=script, text=True).split("\0")[:-1]
    assert len(found) > 100
    assert dict(zip(found, printed, strict=True)) == found


SYNTAX = st.sampled_from(
    [
        *"();|&<>`'\"\\$#{}*=! \n\0\ud800",
        *("$(", "${", "$'", "<<E\n", "\nE\n", "<<<", "if ", "touch ", "x=", "$x", "a"),
        *("bash -c ", "env ", "xargs ", "git ", "eval ", "flock ", "find -exec ", "sh "),
    ]
)


@seeded
@given(st.lists(SYNTAX, max_size=12).map("".join))
def test_no_text_after_a_forbidden_command_makes_it_run_unasked(rest):
    assert RULES.judge(f"whoami\n{rest}").decision in ("forbidden", "prompt")
    assert RULES.judge(rest).decision != "allow" or rest.lstrip(" \n'\"").startswith("touch")


NESTS = st.sampled_from(
    [
        *("{ @; }", "( @ )", "time @", "! @", ': "$( @ )"', ": `@`", "if @; then :; fi"),
        *("case x in x) @;; esac", "f() { @; }; f", ": ${x:-$( @ )}", ": | : | :\n@", "@ 2>&1"),
        *(": <<E\n $( @ )\nE\n:", ": <<F\n $(( @ ) )\nF\n:", ": <<'G' &&\na\nG\n@", "@ # c\n:"),
    ]
)
NOISE = st.sampled_from([*"\n #'\"\\`$;(){}=", "\\\n", "$(", "''", "<<E\n", "\nE\n"])


def test_whatever_makes_bash_run_a_forbidden_command_is_seen(tmp_path):
    rules, passed = Rules(prefixes=(rule("mark it", "forbidden"),)), set()

    @settings(seeded, max_examples=400)
    @given(
        st.lists(NESTS, min_size=1, max_size=3),
        st.lists(st.tuples(st.integers(0, 99), NOISE), max_size=2),
    )
    def collect(nests, noise):
        script = "mark it"
        for nest in nests:
            script = nest.replace("@", script)
        for place, text in noise:
            place %= len(script)
            script = script[:place] + text + script[place:]
        if rules.judge(script).decision is None:
            passed.add(script)

    def runs_it(script):
        mark = 'mark() { [[ $1 == it ]] && echo RAN >&3; }; exec 3>&1; PATH=; eval "$0"'
        run = subprocess.run(
            ["bash", "-c", mark, script], cwd=tmp_path, input=b"", capture_output=True
        )
        return b"RAN" in run.stdout

    collect()
    assert len(passed) > 20
    assert runs_it("mark it")
    assert list(filter(runs_it, passed)) == []


def test_no_pattern_has_a_group_that_early_python_3_11_matches_wrongly():
    possessive_or_atomic = re.compile(r"\)(?:[*+?]|\{[\d,]+\})\+|\(\?>")
    root = Path(__file__).parents[3]
    files = [f for top in ("actors", "pipeline", "ui") for f in (root / top).rglob("*.py")]
    assert files
    assert [file for file in files if possessive_or_atomic.search(file.read_text())] == []
