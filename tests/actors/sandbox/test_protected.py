"""What the user's own tools run without a look cannot be written without an approval."""

import pytest

from tests.support.sandbox import CONFINED
from triode.actors.sandbox.grants import grant_from, granting
from triode.actors.sandbox.permissions import permissions_for, unwritable
from triode.actors.supervisor.git_config import settings_in

confined = pytest.mark.parametrize("backend", CONFINED)

SETTINGS = r"""
git config core.hooksPath .husky/_
git config include.path ../shared.gitconfig
git config -f shared.gitconfig includeIf.onbranch:x.path conf/more
mkdir conf real .husky; git config -f conf/more core.fsmonitor tools/watch
git config filter.a.clean 'python clean.py --rules=conf/rules %f'
git config diff.a.textconv '"my tools/show" -q'
git config merge.a.driver 'sh -c "$(git rev-parse --show-toplevel)/merge %A"'
git config filter.a.smudge 'sh -e smudge'
git config alias.notes '!./notes README.md'
git config --global core.editor bin/edit
git config --global init.templateDir "$PWD/template"
ln -s real bin; ln -s ../../first .git/hooks/pre-push; ln -s second first; touch README.md
echo "pre-commit hook-impl --config=.pre-commit-config.yaml" > .git/hooks/commit-msg
"""
TARGETS = [
    *(".husky/_/pre-commit", ".husky/pre-commit", "shared.gitconfig", "conf/more", "tools/watch"),
    *("clean.py", "conf/rules", "my tools/show", "merge", "notes", "real/edit", "second"),
    *("template/hooks/post-checkout", ".git/hooks/pre-commit", ".git/config", "smudge"),
    ".pre-commit-config.yaml",
]
ORDINARY = ["README.md", "conf/other", "tools/other", "real/other", "python", "lefthook.yml"]


def permissions(machine, roots=(), **options):
    return permissions_for(machine.settings(**options), machine.temp / "all/a/tmp", roots)


async def written(session, names, permissions=None):
    """Those of the files that a command can write, with the folders above them."""
    listed = " ".join(f"'{name}'" for name in names)
    script = f'for f in {listed}; do mkdir -p "./$(dirname "$f")" && echo >>"$f" && echo "$f"; done'
    return (await session.run(f"{script} 2>/dev/null", permissions)).output.splitlines()


@confined
@pytest.mark.parametrize("place", [".", "vendor/deep/clone"])
async def test_all_that_gits_settings_point_at_is_protected(machine, backend, place):
    machine.shell(f"git init -q {place}; cd {place}\n{SETTINGS}")
    targets, ordinary = ([f"{place}/{name}" for name in names] for names in (TARGETS, ORDINARY))
    async with machine.session(backend) as session:
        assert await written(session, targets + ordinary) == ordinary
        paths = [machine.work / name for name in targets + ordinary]
        assert unwritable(session.permissions, paths) == paths[: len(targets)]
        for swap in (
            "mv conf old",
            "mv tools old",
            "mkdir new; touch new/show; mv -T new 'my tools'",
        ):
            assert (await session.run(f"cd {place}; {swap}")).status == 1
        for link in ("bin", "first"):
            assert (await session.run(f"cd {place}; ln -sfn conf {link}")).status == 1
        for name in targets:  # One grant is enough for each.
            grant = grant_from(True, [name], session.permissions, machine.work)
            granted = granting(session.permissions, grant.paths)
            assert await written(session, targets, granted) == [name]


@confined
async def test_a_nested_repository_is_protected_after_a_move_and_can_be_removed(machine, backend):
    machine.shell("git init -q a; git -C a config core.hooksPath hooks; mkdir a/hooks")
    script = "mkdir b; touch b/x; rm -r b; mv a b; touch b/hooks/pre-commit"
    async with machine.session(backend) as session:
        assert (await session.run(script)).denial.paths == (machine.work / "b/hooks",)
        again = "rm -rf b && git init -q b && mkdir b/hooks && touch b/hooks/x"
        assert (await session.run(again)).status == 0
        denial = (await session.run("mkdir c; echo gitdir: ../b > c/.git")).denial
        assert not denial.paths and "require_escalated" in denial.message


def test_submodules_worktrees_and_repositories_above_a_root_count_too(machine):
    machine.make_repository()
    machine.shell("""
        git clone -q . ../out; git -C ../out config core.hooksPath root/hooks
        git -c protocol.file.allow=always submodule -q add ../out sub
        git -C sub config core.hooksPath ../of-sub
        git config extensions.worktreeConfig true; git worktree add -q ../linked
        git -C ../linked config --worktree core.fsmonitor "$PWD/of-worktree"
    """)
    found = permissions(machine, [machine.outside / "root"])
    for name in ("work/of-sub/x", "work/of-worktree", "work/sub/.git", "out/root/hooks/x"):
        assert not found.can_write(machine.root / name), name
    assert found.can_write(machine.outside / "root/other")


def test_a_changed_setting_holds_from_the_next_turn_and_spares_the_rest(machine):
    machine.make_repository()
    assert permissions(machine).can_write(machine.work / "pre-commit")
    machine.shell("git config core.hooksPath .; git config include.path config")
    machine.shell("mkdir .claude; ln -s .. .claude/top; ln -s loop .claude/loop")
    assert not permissions(machine).can_write(machine.work / "pre-commit")
    assert permissions(machine).can_write(machine.work / "tracked")


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff[Core]\r\n\tHooksPath = a b  \r\n",
        '[core] hookspath="a#b" ; c\n[x "]\\"["] y = a\\\n b',
        '# [a]\n[a.b]\nflag\n;c = d\ne = "f\\"g"\\\\h\\ti # j\nk=[l]',
    ],
)
def test_settings_are_read_as_git_reads_them(machine, text):
    file = machine.work / "config"
    file.write_bytes(text.encode())
    listed = (
        entry.partition("\n") for entry in machine.shell("git config -lzf config").split("\0")
    )
    expected = [(f"{k.split('.')[0]}.{k.split('.')[-1]}", v) for k, _, v in listed if v]
    assert expected and list(settings_in(str(file))) == expected


@confined
async def test_the_settings_of_editors_and_agents_are_protected_only_at_the_top(machine, backend):
    machine.make_repository()
    machine.shell("mkdir ide .cursor; ln -s ide .vscode; ln -s ../servers .cursor/mcp.json")
    machine.write("work/a.code-workspace")
    names = [
        ".vscode/tasks.json",
        ".envrc",
        ".mcp.json",
        ".claude/settings.json",
        ".zed/tasks.json",
    ]
    linked = ["ide/settings.json", "servers", "a.code-workspace", ".github/hooks/a.json"]
    ordinary = [f"{folder}/{name}" for folder in ("node_modules/a", "app") for name in names]
    ordinary.append(".github/workflows/ci.yml")
    async with machine.session(backend) as session:
        assert await written(session, names + linked + ordinary) == ordinary
        for swap in ("rm .vscode", "mv ide old", "mv app/.claude .", "ln -s tracked .envrc"):
            assert (await session.run(swap)).status == 1
        work = "git status && git diff && rm -r node_modules .github && mv app new"
        scaffold = "mkdir -p new/.github/workflows && mv new/.github ."
        assert (await session.run(f"{work} && {scaffold}")).status == 0


@confined
@pytest.mark.parametrize("has_folder", [False, True])
async def test_a_grant_opens_one_path_whether_or_not_it_exists(machine, backend, has_folder):
    names = [".envrc", ".claude/hooks/a.sh", ".vscode/tasks.json", ".triode/config.toml"]
    others = [".claude/hooks/b.sh", ".vscode/launch.json", ".triode/hooks.json"]
    if has_folder:
        machine.shell("mkdir .claude .vscode .triode")
    async with machine.session(backend) as session:
        assert (await session.run("echo > .envrc")).denial.paths == (machine.work / ".envrc",)
        for name in names:
            granted = granting(session.permissions, [name])
            assert await written(session, names + others, granted) == [name]
            assert (await session.run(f"echo > new && mv new {name}", granted)).status == 0


def test_granting_a_protected_folder_opens_all_of_it(machine):
    machine.shell("git init -q; git config core.hooksPath .husky/_")
    granted = granting(permissions(machine), [".husky"])
    assert granted.can_write(machine.work / ".husky/_/pre-commit")


@confined
async def test_git_init_needs_only_a_grant_of_git_and_plants_nothing(machine, backend):
    async with machine.session(backend) as session:
        denial = (await session.run("git init -q")).denial
        assert denial.paths == (machine.work / ".git",)
        granted = granting(session.permissions, denial.paths)
        assert (await session.run("echo gitdir: x > .git", granted)).status == 1
        script = """git init -q && git config user.name a && git commit -qm a --allow-empty &&
            ! git config core.fsmonitor x && ! touch .git/hooks/pre-commit"""
        assert (await session.run(script, granted)).status == 0
        granted = granting(session.permissions, [".git/config"])
        assert (await session.run("git config a.b c", granted)).status == 0
        assert await written(session, [".git/hooks/pre-commit"], granted) == []
    assert "fsmonitor" not in machine.shell("git config -l")


@confined
async def test_a_grant_of_git_allows_the_settings_that_run_no_program(machine, backend):
    machine.make_repository()
    script = """git remote add z ../z && git config pull.rebase true && git branch -m renamed &&
        ! git config core.fsmonitor x && ! sh -c 'echo x >> .git/config'"""
    async with machine.session(backend) as session:
        assert (await session.run("git config pull.rebase true")).status
        granted = granting(session.permissions, [".git"])
        assert (await session.run(script, granted)).status == 0
    settings = machine.shell("git config -l")
    assert "remote.z.url=../z" in settings and "fsmonitor" not in settings


@confined
async def test_a_repository_can_be_copied_without_settings_that_run_a_program(machine, backend):
    machine.shell("git init -q a; git -C a remote add origin ../up; tar cf a.tar a")
    machine.shell("git init -q risky; git -C risky config core.fsmonitor run-me")
    script = """cp -a a b && git -C b remote && cp -r a "$TMPDIR/c" && mv "$TMPDIR/c" c &&
        mkdir d && tar xf a.tar -C d && for n in $(seq 12); do cp -r a "e$n"; done"""
    async with machine.session(backend) as session:
        copied = await session.run(script)
        refused = await session.run("cp -a risky f")
    assert (copied.status, copied.output, copied.notes) == (0, "origin\n", [])
    original = machine.work / "a/.git/config"
    for name in ("b", "c", "d/a", "e1", "e12"):
        copy = machine.work / name / ".git/config"
        assert (copy.read_text(), copy.stat().st_mode) == (
            original.read_text(),
            original.stat().st_mode,
        )
    assert (machine.work / "f/.git/config").read_text() == "" and ".refused" in refused.notes[0]
    assert "run-me" in (machine.work / "f/.git/config.refused").read_text()


@confined
async def test_a_denial_names_the_path_that_was_refused(machine, backend):
    machine.make_repository()
    machine.shell("git init -q n; echo changed > tracked")
    async with machine.session(backend) as session:
        elsewhere = await session.run("git -C n config core.fsmonitor x")
        silent = await session.run("git stash 2>/dev/null")
    assert elsewhere.denial.paths == (machine.work / "n/.git/config",)
    assert silent.denial.paths == (machine.work / ".git",)


@confined
async def test_a_grant_of_a_hidden_path_is_put_as_reading(machine, backend):
    key = machine.home / ".ssh/key"
    machine.shell(f"mkdir -p {key.parent}; touch {key}")
    async with machine.session(backend) as session:
        grant = grant_from(True, [str(key), ".envrc"], session.permissions, machine.work)
        refused = await session.run(f"echo >> {key}", granting(session.permissions, grant.paths))
    assert str(grant) == f"read the hidden path {key}, write to {machine.work}/.envrc"
    assert not refused.denial.paths and "require_escalated" in refused.denial.message
