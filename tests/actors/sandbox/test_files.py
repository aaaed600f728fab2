import os

import pytest

from tests.support.sandbox import CONFINED, read_until
from tests.support.trees import contents
from triode.actors.sandbox.grants import granting
from triode.actors.sandbox.permissions import unwritable

confined = pytest.mark.parametrize("backend", CONFINED)


@confined
async def test_read_only_mode_blocks_writes_and_says_how_to_lift_that(machine, backend):
    async with machine.session(backend, sandbox_mode="read-only") as session:
        assert (await session.run("echo > $TMPDIR/f")).status == 0
        denial = (await session.run("echo > new")).denial
        assert "read-only until it is trusted or `-s workspace-write`" in denial.message
        assert (
            await session.run("echo > new", granting(session.permissions, denial.paths))
        ).status == 0


@confined
async def test_read_only_mode_blocks_a_change_of_mode_until_it_is_granted(machine, backend):
    script = machine.write("work/script")
    async with machine.session(backend, sandbox_mode="read-only") as session:
        denial = (await session.run("chmod +x script")).denial
        assert script.stat().st_mode & 0o777 == 0o644
        await session.run("chmod +x script", granting(session.permissions, denial.paths))
        assert script.stat().st_mode & 0o777 == 0o755


@confined
async def test_read_only_mode_allows_a_change_of_mode_in_the_temp_folder(machine, backend):
    assert (await machine.run("chmod +x $(mktemp)", backend, sandbox_mode="read-only")).status == 0


@confined
async def test_a_submodule_cannot_be_pointed_at_a_made_up_repository(machine, backend):
    machine.make_repository()
    machine.shell(
        "git clone -q . ../out; git -c protocol.file.allow=always submodule -q add ../out a"
    )
    pointer = (machine.work / "a/.git").read_text()
    async with machine.session(backend) as session:
        await session.run("echo 'gitdir: ../evil' > a/.git")
        assert (await session.run("echo two > a/tracked; git status -s")).status == 0
    assert (machine.work / "a/.git").read_text() == pointer


@confined
async def test_starting_at_or_above_home_does_not_make_it_writable(machine, backend):
    for cwd in (machine.home, machine.root):
        result = await machine.run("echo > new", backend, cwd=cwd)
        assert "start in a project's folder" in result.denial.message


@confined
async def test_the_grant_that_a_denial_names_is_enough_and_no_wider(machine, backend):
    key, other = machine.write("me/.ssh/known_hosts", "hosts"), machine.write("me/.ssh/id")
    file = machine.write("out/a/file")
    async with machine.session(backend) as session:
        for script, path in (
            (f"cat {key}", key),
            (f"echo > {file}", file),
            ("touch ../out/a/b", file.parent),
        ):
            denial = (await session.run(script)).denial
            assert denial.paths == (path,)
            granted = granting(session.permissions, denial.paths)
            assert (await session.run(script, granted)).status == 0
            for wider in (f"cat {other}", f"echo >> {key}", "touch ../out/b"):
                assert (await session.run(wider, granted)).status == 1


@confined
@pytest.mark.parametrize("checkout", ["work", "linked"])
async def test_granting_git_allows_a_commit_but_no_hook_or_setting(machine, backend, checkout):
    machine.make_repository()
    machine.shell("git worktree add -q ../linked")
    config = (machine.work / ".git/config").read_bytes()
    async with machine.session(backend, cwd=machine.root / checkout) as session:
        assert (await session.run("echo two > tracked; git status && git diff")).status == 0
        denial = (await session.run("git commit -qam second")).denial
        assert denial.paths == (machine.work / ".git",)
        granted = granting(session.permissions, denial.paths)
        result = await session.run("git commit -qam second && git log --format=%s", granted)
        assert (result.output, result.notes) == ("second\nfirst\n", [])
        await session.run("git config core.fsmonitor evil", granted)
        await session.run(f"echo evil > {machine.work}/.git/hooks/pre-commit", granted)
    assert (machine.work / ".git/config").read_bytes() == config
    assert not (machine.work / ".git/hooks/pre-commit").exists()


@confined
async def test_git_settings_can_be_granted_by_name(machine, backend):
    machine.make_repository()
    async with machine.session(backend) as session:
        granted = granting(session.permissions, [".git/config"])
        assert (await session.run("git config a.b c", granted)).status == 0
    assert machine.shell("git config a.b") == "c\n"


@confined
async def test_protection_follows_links_and_a_link_cannot_be_replaced(machine, backend):
    machine.make_repository()
    machine.shell(
        "mv .git store; ln -s store .git; mkdir conf; ln -s conf .triode; ln -s work ../door"
    )
    before = contents(machine.root)
    async with machine.session(backend, cwd=machine.root / "door") as session:
        assert (await session.run("git log")).status == 0
        assert contents(machine.work) == contents(machine.root / "door")
        await session.run("echo x >> store/config; echo x > conf/config.toml")
        result = await session.run("rm .triode; mkdir .triode")
    assert result.status == 1
    assert contents(machine.root) == before


@confined
@pytest.mark.parametrize(
    "script",
    [
        "mkdir .triode",
        "mkdir .TRIODE",
        "ln -s $TMPDIR .triode",
        "mkdir $TMPDIR/x; echo evil > $TMPDIR/x/config.toml; mv $TMPDIR/x .codex",
        "git init -q",
        "git init -q --separate-git-dir $TMPDIR/evil",
    ],
)
async def test_a_protected_name_is_refused_before_it_exists(machine, backend, script):
    result = await machine.run(script, backend)
    assert result.status and "Read-only file system" in result.output
    assert os.listdir(machine.work) == []


@confined
async def test_an_inner_repository_can_be_used_but_not_made_to_run_programs(machine, backend):
    ordinary = (
        "git init -q a; cd a; git config user.name me; git remote add origin ../../out;"
        "git commit -qm x --allow-empty; git branch config; git branch hooks/x; cd ..;"
        "git clone -q a b; mv b c; rm -rf c"
    )
    planting = [
        "git -C a config core.fsmonitor evil",
        "echo '[core] pager = evil' >> a/.git/config",
        "echo evil > a/.git/hooks/pre-commit",
        "cd a/.git/hooks; echo evil > x.sample; mv x.sample pre-commit",
        "mkdir h; echo evil > h/pre-commit; rm -r a/.git/hooks; mv -T h a/.git/hooks",
        "echo ../evil > a/.git/commondir",
        "mkdir b; echo 'gitdir: ../evil' > b/.git",
        "git init -q $TMPDIR/d; git -C $TMPDIR/d config core.pager evil; mv $TMPDIR/d d;"
        "git -C d config --local core.pager",
        "cd a/.git; exec 3> new; mv new config; echo '[core] pager = evil' >&3; grep evil config",
    ]
    async with machine.session(backend) as session:
        result = await session.run(f"set -e; {ordinary}")
        assert (result.status, result.output) == (0, "")
        for script in planting:
            assert (await session.run(script)).status, script
    planted = [name for name, data in contents(machine.work).items() if b"evil" in data]
    assert [name for name in planted if ".git" in name] == ["d/.git/config.refused"]


@confined
async def test_the_project_root_is_protected_from_a_subfolder(machine, backend):
    settings = machine.write("work/.triode/config.toml", "mine")
    (sub := machine.work / "sub").mkdir()
    roots = {"writable_roots": [str(machine.work)]}
    script = "echo x > ../.triode/config.toml; mkdir ../.agents .codex; touch ../plain"
    await machine.run(
        script, backend, cwd=sub, project_root=machine.work, sandbox_workspace_write=roots
    )
    assert settings.read_text() == "mine"
    assert [(machine.work / name).exists() for name in (".agents", "sub/.codex", "plain")] == [
        False,
        False,
        True,
    ]


@confined
async def test_the_users_own_changes_stay_and_are_protected_from_a_running_job(machine, backend):
    machine.make_repository()
    attempts = "echo evil >> .triode/config.toml; echo evil >> .git/config; echo done"
    async with machine.session(backend) as session:
        job = await session.spawn(f"echo ready; until [ -e go ]; do sleep 0.01; done; {attempts}")
        await read_until(job, "ready")
        machine.shell("git remote add mine ../out; mkdir .triode; echo mine > .triode/config.toml")
        before = contents(machine.work)
        (machine.work / "go").touch()
        await read_until(job, "done")
    assert contents(machine.work) == before | {"go": b""}


@confined
async def test_a_hidden_path_in_the_workspace_cannot_be_renamed_into_view(machine, backend):
    machine.env["TRIODE_HOME"] = str(machine.write("work/a/home/auth.json", "secret").parent)
    machine.write("work/b/.env", "secret")
    async with machine.session(backend, sandbox={"deny_read": ["b/.env"]}) as session:
        await session.run("mv a c; mv b d; mv a/home a/x; mv b/.env b/y; ln b/.env z")
        assert "secret" not in (await session.run("grep -r '' . 2>&-")).output
    assert (machine.work / "b/.env").read_text() == "secret"


@confined
@pytest.mark.parametrize("home", [".triode", ".triode/home"])
async def test_triodes_own_writes_to_a_home_in_the_workspace_stay(machine, backend, home):
    config = machine.write("work/.triode/config.toml", "mine")
    machine.env["TRIODE_HOME"] = str(machine.write(f"work/{home}/auth.json").parent)
    async with machine.session(backend) as session:
        job = await session.spawn("echo evil > .triode/config.toml; echo ready; sleep 300")
        await read_until(job, "ready")
        transcript = machine.write(f"work/{home}/thread.jsonl")
        await job.aclose()
    assert (job.notes, transcript.exists(), config.read_text()) == ([], True, "mine")


async def test_a_root_swapped_for_a_link_does_not_widen(machine):
    roots = {"writable_roots": [str(machine.work / "build")]}
    async with machine.session(sandbox_workspace_write=roots) as session:
        await session.run("ln -s ../out build")
        next_turn = session.sandbox.permissions(machine.settings(sandbox_workspace_write=roots))
        assert (await session.run("touch build/f", next_turn)).status == 1


async def test_the_sessions_own_files_stay_out_of_reach_inside_a_writable_root(machine):
    async with machine.session("bubblewrap", cwd=machine.temp) as session:
        assert (await session.run("touch plain $TMPDIR/f")).status == 0
        assert (await session.run("echo evil > $(which apply_patch)")).status == 1


@confined
async def test_temp_files_last_for_the_session_and_no_longer(machine, backend):
    async with machine.session(backend) as session:
        await session.run("echo kept > $TMPDIR/f")
        assert (await session.run("cat $TMPDIR/f")).output == "kept\n"
    assert os.listdir(machine.temp) == []


async def test_a_read_only_workspace_inside_a_cache_refuses_writes(machine):
    cwd = machine.write("me/.cache/project/file").parent
    assert (
        await machine.run("touch new", "bubblewrap", cwd=cwd, sandbox_mode="read-only")
    ).status == 1


async def test_shared_memory_is_private_and_capped(machine):
    async with machine.session("bubblewrap") as session:
        session.sandbox.prepare(session.permissions)
        await session.run("touch /dev/shm/mine")
        await session.run("ipcmk -M 100")
        await session.run("ipcmk -S 1")
        await session.run("ipcmk -Q")
        assert "0x" not in (await session.run("ipcs")).output
        result = await session.run("ls -A /dev/shm; df --output=size /dev/shm | tail -1")
    assert result.output.split() == [str(2**20)]


@confined
async def test_triodes_own_check_agrees_with_the_sandbox(machine, backend):
    machine.make_repository()
    machine.write("out/skills/SKILL.md")
    (machine.home / ".triode").mkdir()
    (machine.home / ".triode/skills").symlink_to(machine.outside / "skills")
    (machine.work / ".codex").symlink_to(machine.home / ".ssh")
    names = ["work/a", "work/.agents/a", "work/sub/.triode/a", "out/a", "out/private/a", "me/a"]
    names += [
        "me/.ssh/id",
        "me/.triode/auth.json",
        "me/.triode/skills/SKILL.md",
        "me/.codex/skills/a",
    ]
    paths = [*map(machine.write, names), machine.work / ".git/HEAD", machine.work / ".git/config"]
    async with machine.session(backend, sandbox={"deny_read": ["../out/private"]}) as session:
        for grants in ([], [".git"], ["../out"], ["~"], ["~/.ssh"], [".agents/a"]):
            view = granting(session.permissions, grants)
            script = "".join(f"true < {path}; echo $?; true >> {path}; echo $?;" for path in paths)
            seen = (await session.run(f"exec 2>/dev/null; {script}", view)).output.split()
            real = [path.resolve() for path in paths]
            pairs = ((view.can_read(path), not unwritable(view, [path])) for path in real)
            checks = [can for pair in pairs for can in pair]
            assert [status == "0" for status in seen] == checks, grants
