import re
import subprocess
import sys

import pytest

from tests.support.trees import mode_of
from triode.actors.config.edit import write_values
from triode.actors.config.rules import load_rules
from triode.actors.config.trust import save_trust
from triode.pipeline.config.keys import ConfigError

MINE = """\
# My settings
model = "a"  # the good one
sandbx_mode = "read-only"

[undo]
# a week
keep_days = 7
"""


@pytest.mark.parametrize("end", ["\n", "\r\n"])
def test_edits_keep_comments_and_line_ends(config_dirs, end):
    config_dirs.write(config_dirs.config, MINE.replace("\n", end))
    write_values(config_dirs.caller(), {("model",): "b"})
    save_trust(config_dirs.caller(), config_dirs.project, True)
    entry = f'\n[projects."{config_dirs.project}"]\ntrust_level = "trusted"\n'
    assert config_dirs.config.read_bytes().decode() == (MINE.replace('"a"', '"b"') + entry).replace(
        "\n", end
    )
    assert "Did you mean sandbox_mode?" in config_dirs.load().warnings[0]


@pytest.mark.parametrize(
    "text",
    [
        "",
        MINE,
        'model = "a"',
        "undo.enabled = true\n",
        "undo = {keep_days = 1}\n",
        'projects = {"/a" = {trust_level = "trusted"}}\n',
        'projects."/a".trust_level = "trusted"\nmodel = "a"\n',
        '[projects."/a"]\ntrust_level = "trusted"\n[undo]\n[projects."/b"]\n',
    ],
)
def test_values_land_in_the_right_table_whatever_the_layout(config_dirs, text):
    config_dirs.write(config_dirs.config, text)
    config_dirs.write("app/.triode/config.toml", "max_steps = 900")
    save_trust(config_dirs.caller(), config_dirs.project, True)
    write_values(config_dirs.caller(), {("undo", "keep_days"): 2})
    write_values(config_dirs.caller(), {("trace",): True})
    write_values(config_dirs.caller(), {("model",): None})
    config = config_dirs.load().config
    assert (config.max_steps, config.undo.keep_days) == (900, 2)
    assert (config.trace, config.model) == (True, None)


@pytest.mark.parametrize(
    ("key", "value"),
    [(("sandbox_mode",), "x"), (("provider",), "x"), (("network", "allow"), ["not a host"])],
)
def test_a_bad_setting_is_not_written(config_dirs, key, value):
    config_dirs.write(config_dirs.config, MINE)
    with pytest.raises(ConfigError):
        write_values(config_dirs.caller(), {key: value})
    assert config_dirs.config.read_text() == MINE


def test_a_linked_file_stays_a_link_and_keeps_its_mode(config_dirs):
    real = config_dirs.write("dotfiles/triode.toml", MINE)
    real.chmod(0o640)
    config_dirs.home.mkdir()
    config_dirs.config.symlink_to(real)
    write_values(config_dirs.caller(), {("model",): "b"})
    assert config_dirs.config.is_symlink() and '"b"' in real.read_text()
    assert (mode_of(real), list(real.parent.iterdir())) == (0o640, [real])


def test_new_files_are_private(config_dirs):
    write_values(config_dirs.caller(), {("model",): "b"})
    assert [mode_of(path) for path in (config_dirs.home, config_dirs.config)] == [0o700, 0o600]


SAVER = """
import os, pathlib, sys
from triode.actors.config.edit import write_values
from triode.actors.config.rules import save_allow_rule
from triode.pipeline.config.settings import Caller
caller = Caller(cwd=pathlib.Path.cwd(), env=dict(os.environ))
print(flush=True)
name = input()
for count in "123":
    save_allow_rule(caller, [name, count])
    write_values(caller, {("models", name + count, "context_window"): 9})
"""


def test_eight_processes_on_a_fresh_home_lose_nothing(config_dirs):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    command, env = [sys.executable, "-c", SAVER], config_dirs.caller().env
    savers = {name: subprocess.Popen(command, env=env, **pipes) for name in "abcdefgh"}
    for saver in savers.values():
        saver.stdout.readline()
    for name, saver in savers.items():
        saver.stdin.write(f"{name}\n".encode())
    for saver in savers.values():
        saver.communicate()
    assert [saver.returncode for saver in savers.values()] == [0] * 8
    loaded = config_dirs.load()
    assert len(loaded.config.models) == len(load_rules(loaded).prefixes) == 24


SERVERS = """\
# Mine
[mcp_servers.a]
command = "a"
args = [
  # "--slow",
  "-v",
]

# Off for now:
# [mcp_servers.old]

# b needs the VPN
[mcp_servers.b]
command = "b"

# Notes
"""


@pytest.mark.parametrize("end", ["\n", "\r\n"])
@pytest.mark.parametrize(
    ("key", "value"),
    [
        (("mcp_servers", "a"), None),
        (("mcp_servers", "b"), None),
        (("mcp_servers",), None),
        (("mcp_servers", "a"), {"command": "c"}),
        (("mcp_servers", "a", "args"), ["-q"]),
    ],
)
def test_removing_or_replacing_a_value_keeps_every_comment(config_dirs, key, value, end):
    config_dirs.write(config_dirs.config, SERVERS.replace("\n", end))
    write_values(config_dirs.caller(), {key: value})
    after = config_dirs.config.read_bytes().decode()
    assert re.findall("#.*", after.replace(end, "\n")) == re.findall("#.*", SERVERS)
    assert after.count("\n") == after.count(end)
    if "[mcp_servers.b]" in after:
        assert f"# b needs the VPN{end}[mcp_servers.b]" in after


def test_an_edit_keeps_the_files_bom(config_dirs):
    config_dirs.write(config_dirs.config, '\ufeffmodel = "a"\n')
    write_values(config_dirs.caller(), {("model",): "b"})
    assert config_dirs.config.read_text() == '\ufeffmodel = "b"\n'
