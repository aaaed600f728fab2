"""The manual and the help tell the truth about the command."""

import re
import shlex
import subprocess
from pathlib import Path

import click
import pytest

from triode.ui.cli.root import triode

ROOT = Path(__file__).parents[2]
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("*/README.md")]


def commands(group=triode, words=()):
    yield words, group
    if isinstance(group, click.Group):
        context = click.Context(group)
        for name in group.list_commands(context):
            yield from commands(group.get_command(context, name), (*words, name))


def test_the_help_lists_every_command_and_explains_every_flag(harness):
    shown = {(): harness.run("--help").stdout, ("exec",): harness.run("exec", "-h").stdout}
    for words, command in commands():
        assert command.help, words
        assert not command.get_short_help_str(60).endswith("..."), words
        if words and words[:-1] in shown:
            assert f"\n  {words[-1]} " in shown[words[:-1]]
        options = [p for p in command.params if isinstance(p, click.Option) and not p.hidden]
        assert not [(words, option.name) for option in options if not option.help]


def test_the_shell_completes_commands_and_flags(harness):
    script = """
        eval "$(triode completion bash)"
        complete() {
            COMP_WORDS=("$@") COMP_CWORD=$(($# - 1)) COMPREPLY=()
            _triode_completion triode
            echo "${COMPREPLY[@]}"
        }
        complete triode und
        complete triode exec -s work
    """
    shown = subprocess.check_output(["bash", "-c", script], env=harness.env, text=True)
    assert shown == "undo\nworkspace-write\n"
    for words, command in commands():
        for option in (p for p in command.params if p.metavar in ("FILE", "DIR")):
            assert isinstance(option.type, click.Path), f"no file names for {option} of {words}"


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("help mcp add", "Usage: triode mcp add"),
        ("help mcp nope", "There is no command 'nope'"),
        ("exce hi", "There is no command 'exce'. Did you mean 'exec'?"),
        ("exec -m any mend the bug", "A prompt goes in quotes"),
        ("docter", "Did you mean 'doctor'?"),
        ("udno", "Did you mean 'undo'?"),
        ("exec resum --last", "Did you mean 'resume'?"),
        ("hello", "needs a terminal"),
        ("-- docter", "needs a terminal"),
        ("-s write", "Try 'triode --help'"),
        ("review --title Mend", "--title goes with --commit"),
        ("--remote unix:// acp", "--remote"),
    ],
)
def test_a_lost_user_is_shown_the_way(harness, line, said):
    ran = harness.run(*line.split(), code=None)
    assert said in ran.stdout + ran.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_every_link_leads_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!\w+:)([^)#]*)#?([^)]*)\)", page.read_text()):
        linked = page.parent / target if target else page
        assert linked.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings]


def test_every_command_and_flag_in_the_manual_exists():
    known = dict(commands())
    lines = (
        line
        for page in PAGES
        for line in re.findall(
            r"(?:^|[`/]|[$|] )triode +([^`|#\s][^`|#\n]*)", code_in(page), re.MULTILINE
        )
    )
    checked = 0
    for line in lines:
        words = shlex.split(line.partition(" -- ")[0].rstrip("\\"))
        path = max((p for p in known if list(p) == words[: len(p)]), key=len)
        assert path or not words[0].isalpha() or not words[0].islower(), line
        flags = {name for parameter in known[path].params for name in parameter.opts} | {"--help"}
        assert {w.partition("=")[0] for w in words if w.startswith("--")} <= flags, line
        checked += 1
    assert checked > 50


def code_in(page):
    text = page.read_text()
    blocks = re.findall(r"^```(?:sh|console)\n(.*?)^```", text, re.MULTILINE | re.DOTALL)
    return "\n".join([*blocks, *re.findall(r"`triode [^`\n]+`", text)])
