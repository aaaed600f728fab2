import os
import shutil

import pytest

from tests.support.sandbox import CONFINED, read_until
from tests.support.trees import contents
from triode.actors.sandbox.permissions import granting
from triode.actors.sandbox.protected_paths import ProtectedPaths

confined = pytest.mark.parametrize("way", CONFINED)


def moved_aside(folder, name):
    [kept] = folder.glob(f"{name}.blocked-*")
    return kept


@confined
async def test_read_only_mode_blocks_writes_and_says_how_to_lift_that(site, way):
    async with site.session(way, sandbox_mode="read-only") as session:
        assert (await session.run("echo > $TMPDIR/f")).status == 0
        denial = (await session.run("echo > new")).denial
        assert "read-only until it is trusted or `-s workspace-write`" in denial.message
        assert (
            await session.run("echo > new", granting(session.permissions, denial.paths))
        ).status == 0


@confined
async def test_read_only_mode_blocks_a_change_of_mode_until_it_is_granted(site, way):
    script = site.write("work/script")
    async with site.session(way, sandbox_mode="read-only") as session:
        denial = (await session.run("chmod +x script")).denial
        assert script.stat().st_mode & 0o777 == 0o644
        await session.run("chmod +x script", granting(session.permissions, denial.paths))
        assert script.stat().st_mode & 0o777 == 0o755


async def test_a_mode_that_landlock_cannot_allow_in_the_temp_folder_is_explained(site):
    result = await site.run("chmod +x $(mktemp)", "landlock", sandbox_mode="read-only")
    assert "blocked a change of a file's mode" in result.denial.message


@confined
async def test_a_submodule_cannot_be_pointed_at_a_made_up_repository(site, way):
    site.make_repository()
    site.shell("git clone -q . ../out; git -c protocol.file.allow=always submodule -q add ../out a")
    pointer = (site.work / "a/.git").read_text()
    async with site.session(way) as session:
        await session.run("echo 'gitdir: ../evil' > a/.git")
        assert (await session.run("echo two > a/tracked; git status -s")).status == 0
    assert (site.work / "a/.git").read_text() == pointer


@confined
async def test_starting_at_or_above_home_does_not_make_it_writable(site, way):
    for cwd in (site.home, site.root):
        result = await site.run("echo > new", way, cwd=cwd)
        assert "start in a project's folder" in result.denial.message


@confined
async def test_the_grant_that_a_denial_names_is_enough_and_no_wider(site, way):
    key, other = site.write("me/.ssh/known_hosts", "hosts"), site.write("me/.ssh/id")
    file = site.write("out/a/file")
    async with site.session(way) as session:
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
async def test_granting_git_allows_a_commit_but_no_hook_or_setting(site, way, checkout):
    site.make_repository()
    site.shell("git worktree add -q ../linked")
    config = (site.work / ".git/config").read_bytes()
    async with site.session(way, cwd=site.root / checkout) as session:
        assert (await session.run("echo two > tracked; git status && git diff")).status == 0
        granted = granting(session.permissions, [".git"])
        if way == "bubblewrap":
            denial = (await session.run("git commit -qam second")).denial
            assert denial.paths == (site.work / ".git",)
            granted = granting(session.permissions, denial.paths)
        result = await session.run("git commit -qam second && git log --format=%s", granted)
        assert (result.output, result.notes) == ("second\nfirst\n", [])
        await session.run("git config core.fsmonitor evil", granted)
        await session.run(f"echo evil > {site.work}/.git/hooks/pre-commit", granted)
    assert (site.work / ".git/config").read_bytes() == config
    assert not (site.work / ".git/hooks/pre-commit").exists()


async def test_git_settings_can_be_granted_by_name(site):
    site.make_repository()
    async with site.session("bubblewrap") as session:
        granted = granting(session.permissions, [".git/config"])
        assert (await session.run("git config a.b c", granted)).notes == []
    assert site.shell("git config a.b") == "c\n"


@confined
async def test_protection_follows_links_and_a_replaced_link_is_put_back(site, way):
    site.make_repository()
    site.shell(
        "mv .git store; ln -s store .git; mkdir conf; ln -s conf .triode; ln -s work ../door"
    )
    before = contents(site.root)
    async with site.session(way, cwd=site.root / "door") as session:
        assert (await session.run("git log")).status == 0
        assert contents(site.work) == contents(site.root / "door")
        await session.run("echo x >> store/config; echo x > conf/config.toml")
        result = await session.run("rm .triode; mkdir .triode")
    assert "was undone" in result.notes[0]
    assert {
        name: data for name, data in contents(site.root).items() if "blocked" not in name
    } == before


@confined
async def test_a_new_settings_folder_is_moved_aside_with_its_contents(site, way):
    result = await site.run("mkdir .triode; echo evil > .triode/config.toml; chmod 500 .", way)
    kept = moved_aside(site.work, ".triode")
    assert (os.listdir(site.work), contents(kept)) == ([kept.name], {"config.toml": b"evil\n"})
    assert kept.name in result.notes[0]


@confined
async def test_a_new_repository_stays_but_cannot_run_programs(site, way):
    async with site.session(way) as session:
        harmless = "git init -q; git config user.name a; git remote add origin ../out"
        assert (await session.run(harmless)).notes == []
        await session.run("echo evil > .git/hooks/pre-commit")
        assert not (site.work / ".git/hooks/pre-commit").exists()
        shutil.rmtree(site.work / ".git")
        evil = "git config core.fsmonitor evil; echo evil > .git/hooks/pre-commit"
        assert len((await session.run(f"{harmless}; {evil}")).notes) == 2
    settings = site.shell("git config --local --list")
    assert "user.name=a" in settings
    assert "evil" not in settings
    assert (moved_aside(site.work / ".git", "hooks") / "pre-commit").exists()


@confined
async def test_a_pointer_to_a_made_up_repository_is_moved_aside(site, way):
    await site.run("git init -q --separate-git-dir evil", way)
    assert not (site.work / ".git").exists()


async def test_putting_back_never_writes_through_a_link(site):
    site.make_repository()
    site.write("out/config", "the user's own")
    result = await site.run("mv .git old; ln -s ../out .git", "landlock")
    assert "cannot be put back" in result.notes[0]
    assert contents(site.outside) == {"config": b"the user's own"}


@confined
async def test_the_project_root_is_protected_from_a_subfolder(site, way):
    settings = site.write("work/.triode/config.toml", "mine")
    (sub := site.work / "sub").mkdir()
    roots = {"writable_roots": [str(site.work)]}
    script = "echo x > ../.triode/config.toml; mkdir ../.agents .codex; touch ../plain"
    await site.run(script, way, cwd=sub, project_root=site.work, sandbox_workspace_write=roots)
    assert settings.read_text() == "mine"
    assert [(site.work / name).exists() for name in (".agents", "sub/.codex", "plain")] == [
        False,
        False,
        True,
    ]


@confined
async def test_approved_changes_are_not_blamed_on_a_running_job(site, way):
    async with site.session(way) as session:
        job = await session.spawn("sleep 300")
        await session.run("mkdir .codex", session.permissions.unconfined())
        session.sandbox.accept([site.write("work/.agents/skill")])
        await job.aclose()
    assert (job.notes, sorted(os.listdir(site.work))) == ([], [".agents", ".codex"])


@confined
async def test_what_a_job_plants_is_gone_before_an_unconfined_command_starts(site, way):
    async with site.session(way) as session:
        await read_until(await session.spawn("mkdir .codex; echo ready; sleep 300"), "ready")
        assert (await session.run("test -e .codex", session.permissions.unconfined())).status == 1


@confined
async def test_the_users_changes_between_commands_stay(site, way):
    site.make_repository()
    async with site.session(way) as session:
        await session.run("true")
        site.shell("git config core.pager less; mkdir .triode")
        assert (await session.run("true")).notes == []


async def test_what_was_planted_before_a_crash_is_moved_aside_by_the_next_session(site):
    crashed = site.temp / f"triode-{os.getuid()}" / "crashed"
    crashed.mkdir(parents=True)
    async with site.session() as session:
        ProtectedPaths(crashed / "guard").watch(session.permissions, nests=True)
        site.write("work/.triode/config.toml", "evil")
        result = await session.run("test -e .triode")
    assert (result.status, len(result.notes), os.listdir(site.temp)) == (1, 1, [])


@confined
async def test_a_hidden_path_in_the_workspace_cannot_be_renamed_into_view(site, way):
    site.env["TRIODE_HOME"] = str(site.write("work/a/home/auth.json", "secret").parent)
    site.write("work/b/.env", "secret")
    async with site.session(way, sandbox={"deny_read": ["b/.env"]}) as session:
        await session.run("mv a c; mv b d; mv a/home a/x; mv b/.env b/y; ln b/.env z")
        assert "secret" not in (await session.run("grep -r '' . 2>&-")).output
    assert (site.work / "b/.env").read_text() == "secret"


@confined
@pytest.mark.parametrize("home", [".triode", ".triode/home"])
async def test_triodes_own_writes_to_a_home_in_the_workspace_stay(site, way, home):
    config = site.write("work/.triode/config.toml", "mine")
    site.env["TRIODE_HOME"] = str(site.write(f"work/{home}/auth.json").parent)
    async with site.session(way) as session:
        job = await session.spawn("echo evil > .triode/config.toml; echo ready; sleep 300")
        await read_until(job, "ready")
        transcript = site.write(f"work/{home}/thread.jsonl")
        await job.aclose()
    assert (job.notes, transcript.exists(), config.read_text()) == ([], True, "mine")


async def test_a_root_swapped_for_a_link_does_not_widen(site):
    roots = {"writable_roots": [str(site.work / "build")]}
    async with site.session(sandbox_workspace_write=roots) as session:
        await session.run("ln -s ../out build")
        next_turn = session.sandbox.permissions(site.settings(sandbox_workspace_write=roots))
        assert (await session.run("touch build/f", next_turn)).status == 1


async def test_the_sessions_own_files_stay_out_of_reach_inside_a_writable_root(site):
    async with site.session("bubblewrap", cwd=site.temp) as session:
        assert (await session.run("touch plain $TMPDIR/f")).status == 0
        assert (await session.run("echo evil > $(which apply_patch)")).status == 1


@confined
async def test_temp_files_and_caches_last_for_the_session_and_no_longer(site, way):
    site.write("me/.cache/old", "old")
    places = "$TMPDIR/f ${XDG_CACHE_HOME:-~/.cache}/f ${npm_config_cache:-~/.npm}/f"
    async with site.session(way) as session:
        await session.run(f"for f in {places}; do mkdir -p ${{f%/f}}; echo kept > $f; done")
        assert (await session.run(f"cat {places} ~/.cache/old")).output == "kept\n" * 3 + "old"
    assert (contents(site.home), os.listdir(site.temp)) == ({".cache/old": b"old"}, [])


async def test_a_read_only_workspace_inside_a_cache_refuses_writes(site):
    cwd = site.write("me/.cache/project/file").parent
    assert (
        await site.run("touch new", "bubblewrap", cwd=cwd, sandbox_mode="read-only")
    ).status == 1


async def test_shared_memory_is_private_and_capped(site):
    async with site.session("bubblewrap") as session:
        await session.run("touch /dev/shm/mine")
        result = await session.run("ls -A /dev/shm; df --output=size /dev/shm | tail -1")
    assert result.output.split() == [str(2**20)]


async def test_the_runtimes_view_agrees_with_bubblewrap(site):
    site.make_repository()
    site.write("out/skills/SKILL.md")
    (site.home / ".triode").mkdir()
    (site.home / ".triode/skills").symlink_to(site.outside / "skills")
    (site.work / ".codex").symlink_to(site.home / ".ssh")
    names = ["work/a", "work/.agents/a", "work/sub/.triode/a", "out/a", "out/private/a", "me/a"]
    names += [
        "me/.ssh/id",
        "me/.triode/auth.json",
        "me/.triode/skills/SKILL.md",
        "me/.codex/skills/a",
    ]
    paths = [*map(site.write, names), site.work / ".git/HEAD", site.work / ".git/config"]
    async with site.session("bubblewrap", sandbox={"deny_read": ["../out/private"]}) as session:
        for grants in ([], [".git"], ["../out"], ["~"], ["~/.ssh"], [".agents/a"]):
            view = granting(session.permissions, grants)
            script = "".join(f"true < {path}; echo $?; true >> {path}; echo $?;" for path in paths)
            seen = (await session.run(f"exec 2>/dev/null; {script}", view)).output.split()
            checks = [
                can(path.resolve()) for path in paths for can in (view.can_read, view.can_write)
            ]
            assert [status == "0" for status in seen] == checks, grants
