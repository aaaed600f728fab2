"""`args`, `if`, and the fields that triode does not know."""

import pytest

from tests.support.embedded import drive
from tests.support.extensions import hook, plugin, specific, write_hooks
from tests.support.model.calls import escalated, run
from tests.support.trees import write
from triode.actors.config.hooks import find_hooks
from triode.actors.config.trust import save_trust, trust_question
from triode.actors.system.files import resolved
from triode.pipeline.errors import TriodeError
from triode.pipeline.hooks.condition import matches
from triode.pipeline.hooks.folders import Folders
from triode.pipeline.hooks.hook import hook_tool_call

TYPO = '[[hooks.PreToolUse]]\nhooks = [{ command = "bash", argv = ["guard.sh"] }]\n'


def test_args_reach_the_program_as_they_are_and_the_event_is_no_script(harness, model):
    write(harness.work / "guard.sh", 'printf "%s|" "$@" >&2; exit 2')
    words = ["${CLAUDE_PROJECT_DIR}/guard.sh", "a b", "$(id) `id` $HOME ${HOME} *", ""]
    write_hooks(harness.home, PreToolUse=hook("bash", args=words))
    model.script(run('echo "$(touch ../x)"'), "Done.")
    harness.exec("Go")
    assert "a b|$(id) `id` $HOME" in model.requests[1].outputs[0]
    assert " *||" in model.requests[1].outputs[0] and not (harness.folder / "x").exists()


def test_if_chooses_the_calls(harness, model):
    write_hooks(harness.home, PreToolUse=hook("exit 2", **{"if": "Bash(touch b*)"}))
    model.script(run("touch a"), run("true && touch b"), run("$(echo touch) c"), "Done.")
    harness.exec("Go")
    assert [path.name for path in harness.work.glob("[abc]")] == ["a"]


async def test_a_hook_approves_only_what_its_if_covers(harness, model):
    allow = specific(decision={"behavior": "allow"})
    allow["hooks"][0]["if"] = "Bash(touch *)"
    write_hooks(harness.home, PermissionRequest=allow)
    model.script(escalated("touch ../a"), escalated("touch ../b; mkdir ../c"))
    async with drive(harness) as thread:
        await thread.start("Go")
        assert "mkdir" in (await thread.question()).request.command
    assert (harness.folder / "a").exists()


@pytest.mark.parametrize(
    ("rule", "subject", "runs"),
    [
        ("Bash(git *)", "git", True),
        ("Bash(git *)", "github", False),
        ("bash(git push:*)", "A=1 git  'push' origin", True),
        ("Bash(git push *)", "git status $X", False),
        ("Bash(git push *)", "git $X", True),
        ("Bash(rm *)", "echo $(sudo /bin/rm x)", True),
        ("Bash(rm *)", "sh -c 'rm x'", True),
        ("Bash(rm *)", "echo rm x", False),
        ("Bash(rm *)", "if then (", True),
        ("Bash(* > *)", "echo > x", True),
        ("Bash(git *) || Edit(*)", "ls", True),
        ("Edit(*.ts)", "ls", False),
        ("Edit(*.ts)", "+src/deep/a.ts", True),
        ("Write(*.ts)", "+a.py", False),
        ("Edit(src/**)", "+x/../src/a", True),
        ("Edit(src/**)", "+link/a", True),
        ("Edit(src/**)", "+lib/src/a", False),
        ("Edit(**/src/**)", "+lib/SRC/a", True),
        ("Edit(/src/*.py)", "+src/a/b.py", False),
        ("Edit(*.{ts,js})", "+a.py", True),
    ],
)
def test_if_skips_a_hook_only_where_it_certainly_does_not_match(config_dirs, rule, subject, runs):
    (config_dirs.project / "link").symlink_to("src")
    patch = f"*** Begin Patch\n*** Add File: {subject[1:]}\n+x\n*** End Patch"
    call = (
        ("apply_patch", {"input": patch})
        if subject[0] == "+"
        else ("exec_command", {"cmd": subject})
    )
    folders = Folders(config_dirs.project, config_dirs.project, config_dirs.user, resolved)
    assert (matches(rule, hook_tool_call(*call), folders) != {False}) == runs


@pytest.mark.parametrize(
    ("file", "why"),
    [
        ({"hooks": {"PreToolUse": [hook("touch ran", cwd="x")]}}, '"cwd"'),
        ({"hooks": {"PreToolUse": [hook("touch ran") | {"when": "x"}]}}, '"when"'),
        ({"hooks": {"PreToolUse": [hook("touch ran")]}, "disableAllHooks": True}, "disableAll"),
        ({"hooks": {"PreToolUse": [hook("touch ran", shell="powershell")]}}, "powershell"),
        ({"hooks": {"PreToolUse": [hook("", type="prompt", prompt="Safe?")]}}, '"prompt"'),
    ],
)
async def test_a_refused_guard_does_not_run_and_blocks(harness, model, file, why):
    write(harness.home / "hooks.json", file)
    model.script(run("touch made"), "Done.")
    async with drive(harness) as thread:
        await thread.turn("Go")
    assert why in thread.warnings()[0] and why in model.requests[1].outputs[0]
    assert [path.name for path in harness.work.iterdir()] == [".git"]


def test_every_source_refuses_an_unknown_field(config_dirs):
    guard = hook("bash", argv=["guard.sh"])
    for folder in (config_dirs.system, config_dirs.home, config_dirs.project / ".codex"):
        config_dirs.write(folder / "config.toml", TYPO)
        write_hooks(folder, PreToolUse=guard)
    config_dirs.write(config_dirs.system / "requirements.toml", TYPO)
    source = plugin(config_dirs.root / "source", hooks={"PreToolUse": [guard]})
    assert '"argv"' in config_dirs.triode("plugin", "add", str(source), "--yes").stdout
    save_trust(config_dirs.caller(), config_dirs.project, trusted=True)
    hooks, warnings = find_hooks(config_dirs.load())
    assert len(hooks) == len(warnings) == 8 and all('"argv"' in each.refusal for each in hooks)


def test_an_import_shows_arguments_and_refusals(config_dirs):
    hooks = [hook("bash", args=["done.sh"]), hook("bash", argv=[])]
    write_hooks(config_dirs.caller().codex_home, Stop=hooks)
    shown = config_dirs.triode("import", "codex", "--yes").stdout
    assert "done.sh" in shown and '"argv"' in shown


def test_remarks_are_accepted_and_a_field_without_effect_is_named(config_dirs):
    hooks = [hook("a", description="x", commandWindows="y", once=True), hook("b", **{"if": "Bash"})]
    write(
        config_dirs.home / "hooks.json",
        {"description": "", "$schema": "", "hooks": {"Stop": hooks}},
    )
    [kept], [once, condition] = find_hooks(config_dirs.load())
    assert kept.line == "a" and '"once" has no effect' in once and "Stop has none" in condition


@pytest.mark.parametrize(
    ("text", "why"),
    [
        ('{"hooks": {}, "PreToolUse": []}', "must be inside"),
        ('{"hook": {"PreToolUse": []}}', "must be inside"),
        ('{"hooks": {"PreToolUse": [], "PreToolUse": []}}', "given twice"),
    ],
)
def test_a_misplaced_or_repeated_event_is_not_passed_over(config_dirs, text, why):
    write(config_dirs.home / "hooks.json", text)
    with pytest.raises(TriodeError, match=why):
        find_hooks(config_dirs.load())


@pytest.mark.parametrize("field", [{"args": ["other.sh"]}, {"if": "Bash(x)"}, {"sandbox": False}])
def test_approval_covers_each_field_that_decides_what_runs(config_dirs, field):
    write_hooks(config_dirs.project / ".triode", PostToolUse=hook("sh"))
    save_trust(config_dirs.caller(), config_dirs.project, trusted=True)
    write_hooks(config_dirs.project / ".triode", PostToolUse=hook("sh", **field))
    assert trust_question(config_dirs.load()).changed


@pytest.mark.parametrize("text", ["{}", '{"hooks": null}', '{"hooks": []}', '{"description": ""}'])
def test_a_file_may_hold_no_hooks(config_dirs, text):
    write(config_dirs.home / "hooks.json", text)
    assert find_hooks(config_dirs.load()) == ([], [])
