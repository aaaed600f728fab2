"""Real tools in the sandbox: /tmp, caches, the home's hidden files and the shell."""

import os
import shutil
import sys
import tempfile
from functools import partial
from pathlib import Path

import pytest

from tests.support.requirements import need
from tests.support.sandbox import CONFINED
from tests.support.trees import contents
from triode.actors.sandbox import bubblewrap
from triode.actors.sandbox.grants import granting
from triode.actors.sandbox.home import caches_of

confined = pytest.mark.parametrize("backend", CONFINED)
CACHE = "${XDG_CACHE_HOME:-~/.cache}"


@pytest.fixture
def hosts_file():
    """A file of the user's in /tmp. Names that begin with its own are free."""
    with tempfile.NamedTemporaryFile("w", dir="/tmp", delete=False) as file:
        file.write("host\n")
    yield (path := Path(file.name))
    left = [*Path("/tmp").glob(f"{path.name}?*")]
    path.unlink()
    assert left == []


async def output_of(session, script, *permissions, **fields):
    result = await session.run(f"set -e; {script}", *permissions, **fields)
    assert result.status == 0, result
    return result.output


@confined
async def test_tmp_is_the_sessions_own_and_shows_the_hosts_files(machine, backend, hosts_file):
    new = f"{hosts_file}-new"
    async with machine.session(backend) as session, machine.session(backend) as other:
        script = f"""
            echo a > {new}; echo b >> {new}; sed -i s/a/c/ {new}; cat {new} {hosts_file}
            mkdir -p {new}.d/in; echo d > f; mv f {new}.f; cp {new}.f {new}.d/in; cp -r {new}.d d
            cat d/in/*; test ! -L d; (umask 027; : > {new}.mode; stat -c %a {new}.mode)
            mkfifo {new}.p; echo piped > {new}.p & cat {new}.p
            for n in $(seq 20); do echo $n > {new}.$n; mkdir {new}.$n.d; done; cat {new}.20"""
        assert await output_of(session, script) == "c\nb\nhost\nd\n640\npiped\n20\n"
        assert await output_of(session, "cat in/*", cwd=Path(f"{new}.d")) == "d\n"
        await output_of(session, f"rm -r {new}.d {new}.1; test ! -e {new}.d")
        assert (await other.run(f"cat {new}")).status == 1
        await session.run(f"echo mine > {hosts_file}; mv {new} {hosts_file}; rm {hosts_file}")
    assert hosts_file.read_text() == "host\n"


@confined
async def test_a_file_that_the_user_replaces_in_tmp_is_read_anew(machine, backend, hosts_file):
    async with machine.session(backend) as session:
        await output_of(session, f"cat {hosts_file}")
        os.replace(machine.write("newer", "newer"), hosts_file)
        assert await output_of(session, f"cat {hosts_file}") == "newer"


async def test_a_command_outside_is_told_where_the_sessions_file_is(machine, hosts_file):
    async with machine.session("bubblewrap") as session:
        await output_of(session, f"echo a > {hosts_file}-new")
        result = await session.run(f"cat {hosts_file}-new", session.permissions.unconfined())
        assert Path(result.notes[0].split()[-1].rstrip(".")).read_text() == "a\n"


async def test_tmp_works_where_the_kernel_refuses_its_overlay(machine, hosts_file, monkeypatch):
    monkeypatch.setattr(bubblewrap, "_ESCAPES", {ord("/"): "/absent/"})
    script = f"echo a > {hosts_file}-new; cat {hosts_file}-new {hosts_file}; echo b > f"
    assert (await machine.run(script, "bubblewrap")).output == "a\nhost\n"
    assert contents(machine.work) == {"f": b"b\n"}


async def test_the_users_file_is_kept_when_it_takes_a_name_of_the_sessions(machine, hosts_file):
    path = Path(f"{hosts_file}-new")
    async with machine.session("landlock") as session:
        await output_of(session, f"echo a > {path}")
        path.unlink()
        path.write_text("mine")
        assert (await session.run(f"rm {path}")).status == 1
    assert path.read_text() == "mine"
    path.unlink()


@confined
async def test_cache_writes_stay_with_the_project(machine, backend):
    machine.write("me/.cache/pip/old", "old")
    machine.write("me/.npmrc", "cache = ~/.elsewhere\r\n")
    machine.write("me/.elsewhere/old", "old")
    before = contents(machine.home)
    files = f"{CACHE}/pip/f ${{npm_config_cache:-~/.elsewhere}}/f $CARGO_HOME/f"
    write = f"for f in {files}; do mkdir -p ${{f%/f}}; echo kept > $f$N; done"
    session = partial(machine.session, backend, sandbox={"max_cache_mb": 10})
    async with session() as first, session() as second:
        await output_of(first, write)
        await output_of(second, f"cat {files}; N=2; {write}")
    async with session() as later:
        read = f"for f in {files}; do cat $f ${{f}}2; done; cat ~/.cache/pip/old"
        assert await output_of(later, read) == "kept\n" * 6 + "old"
    async with session(cwd=machine.outside) as elsewhere:
        assert "kept" not in (await elsewhere.run(f"cat {files}")).output
    shutil.rmtree(machine.home / ".triode")
    assert contents(machine.home) == before


@confined
async def test_kept_caches_have_a_limit_and_a_read_only_session_keeps_none(machine, backend):
    machine.write("me/.cache/pip/old")
    fill = f"mkdir -p {CACHE}/pip; head -c 700000 /dev/zero > {CACHE}/pip/large"
    run = partial(machine.run, fill, backend, sandbox={"max_cache_mb": 1})
    for cwd in (machine.outside, machine.work):
        assert (await run(cwd=cwd)).status == 0
    assert (await run(cwd=machine.temp, sandbox_mode="read-only")).status == 0
    (kept,) = (machine.home / ".triode/caches").iterdir()
    assert kept.name.startswith("work-") and any(kept.rglob("large"))


async def test_a_moved_cache_gets_the_users_downloads(machine):
    machine.write("work/backend/Cargo.toml")
    machine.write("me/.cargo/config.toml", "settings ")
    machine.write("me/.cargo/registry/cache/index/a.crate", "crate ")
    index = machine.write("me/.cargo/registry/index/index/a", "index")
    script = "cd $CARGO_HOME; echo 2 >> registry/index/*/a; cat config.toml registry/*/*/a*"
    run = partial(machine.run, backend="landlock", sandbox={"max_cache_mb": 10})
    assert (await run(script)).output == "settings crate index2\n"
    assert index.read_text() == "index"
    index.write_text("newer")
    assert (await run(script)).output == "settings crate newer2\n"
    # triode must not write where a link of the command's leads.
    await run(f"cd $CARGO_HOME; rm -r registry/index; ln -s {machine.outside} registry/index")
    index.write_text("newest")
    await run("true")
    assert os.listdir(machine.outside) == []


@pytest.mark.parametrize(
    ("name", "file", "text", "env"),
    [
        ("pip", ".config/pip/pip.conf", "\ufeff[global]\r\ncache-dir = /found\r\n", {}),
        ("uv", "xdg/uv/uv.toml", 'cache-dir = "/found"', {"XDG_CONFIG_HOME": "{home}/xdg"}),
        ("npm", ".npmrc", "cache=/other", {"NPM_CONFIG_CACHE": "/found"}),
        ("npm", ".npmrc", ";cache=/other\ncache=${WHERE}", {"WHERE": "/found"}),
        ("go-modules", ".config/go/env", "GOMODCACHE=/found\n", {}),
        ("cargo", "none", "", {"CARGO_HOME": "/found"}),
        (
            "maven",
            ".m2/settings.xml",
            "<!-- <localRepository>/a</localRepository> --><localRepository>/found<",
            {"MAVEN_OPTS": "-Duser.home={home}"},
        ),
    ],
)
def test_a_cache_is_found_where_its_tool_looks(machine, name, file, text, env):
    machine.write(f"me/{file}", text)
    env = {variable: value.format(home=machine.home) for variable, value in env.items()}
    found = {cache.name: path for cache, path in caches_of(machine.home, env).items()}
    assert found[name] == Path("/found")


PRIVATE = (
    *(".bash_history", ".claude.json", ".config/any/token", ".local/share/any/db", "snap/a/db"),
    *(".cache/browser/page", ".cache/huggingface/token", ".m2/settings.xml", ".fly/config.yml"),
    *(".gradle/gradle.properties", ".cargo/credentials.toml", ".config/git/credentials"),
    ".gemrc",
)
NEEDED = (
    *("notes.txt", "src/a", ".pyenv/versions/a", ".cargo/bin/cargo", ".local/share/mise/a"),
    *(".fly/bin/fly", ".sdk/bin/sdk", ".sdk/lib/a", ".local/share/app/bin/app", ".cache/own/a"),
    *(".local/share/app/lib/a", ".git-work", ".config/git/ignore", ".cache/pip/a", ".condarc"),
)


@confined
async def test_the_homes_private_files_are_hidden_and_toolchains_are_not(machine, backend):
    for name in (*PRIVATE, *NEEDED):
        machine.write(f"me/{name}", f'token = "<{name}>"' if name in PRIVATE else f"#<{name}>")
    machine.write("me/.dotfiles/git", "[include]\npath = ~/.git-work\n[user]\nname = Me")
    machine.shell(
        "ln -s .dotfiles/git .gitconfig; mkdir .local/bin; ln -s ../share/app/bin/app .local/bin",
        machine.home,
    )
    (machine.work / "bin").symlink_to(machine.home / ".config/any")  # As a command could.
    folders = (".fly/bin", ".sdk/bin", ".local/bin", ".cache/own", ".config", "../work/bin")
    machine.env["PATH"] += "".join(f":{machine.home / folder}" for folder in folders)
    async with machine.session(backend) as session:
        script = f"cd; cat {' '.join((*PRIVATE, *NEEDED))} 2>/dev/null; git config user.name"
        output = (await session.run(script)).output
        assert [name for name in (*PRIVATE, *NEEDED) if f"<{name}>" in output] == [*NEEDED]
        assert output.endswith("Me\n")
        can_read = session.permissions.can_read
        assert [name for name in (*PRIVATE, *NEEDED) if can_read(machine.home / name)] == [*NEEDED]
        assert "token>" not in (await session.run("grep -rhs token $TMPDIR/.. /dev/pts")).output


@confined
async def test_a_hidden_file_is_asked_for_first_to_read_and_then_to_write(machine, backend):
    path = machine.write("me/.toolrc", "a")
    async with machine.session(backend) as session:
        denial = (await session.run("cat ~/.toolrc")).denial
        assert f'grant: ["{path}"]' in denial.message
        readable = granting(session.permissions, denial.paths)
        result = await session.run("cat ~/.toolrc; echo b >> ~/.toolrc", readable)
        assert result.output.startswith("a") and result.denial.paths == (path,)
        await output_of(session, "echo b >> ~/.toolrc", granting(readable, [path]))
    assert path.read_text() == "ab\n"


@confined
async def test_a_file_that_the_user_saves_during_a_command_stays_hidden(machine, backend):
    history = machine.write("me/.zsh_history")
    async with machine.session(backend) as session:
        job = await session.spawn("read; cat ~/.zsh_history || cat ~/.new", tty=True)
        os.replace(machine.write("me/.new"), history)
        machine.write("me/.new")
        await job.write(b"\n")
        assert await job.wait() == 1


@confined
async def test_pytest_runs_in_a_workspace_inside_a_hidden_folder(machine, backend):
    cwd = machine.write("me/.triode/runs/one/test_a.py", "def test_a(): pass").parent
    machine.write("me/pytest.ini")  # It makes pytest list each folder from there down.
    machine.env["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    script = f"{sys.executable} -m pytest -qp no:cacheprovider"
    assert "1 passed" in (await machine.run(script, backend, cwd=cwd)).output


@pytest.mark.parametrize("shell", ["bash", "zsh"])
async def test_an_activated_environment_stays_first_and_commands_are_bash(machine, shell):
    need(shell)
    for folder in ("work/.venv/bin", "me/.shims", "me/.later"):
        machine.write(f"{folder}/tool", f"#!/bin/sh\necho {folder}", 0o755)
    machine.write("me/.later/only", "#!/bin/sh\necho found", 0o755)
    machine.write("work/pages/[slug].js", "page\n")
    for name in (".zprofile", ".bash_profile"):
        machine.write(f"me/{name}", "export PATH=~/.later:$PATH")
    start_up = machine.write("me/.zshenv", "export PATH=~/.shims:$PATH")
    machine.env |= {"SHELL": shutil.which(shell), "BASH_ENV": str(start_up)}
    machine.env["PATH"] = f"{machine.work}/.venv/bin:/usr/bin:/bin"
    async with machine.session(allow_login_shell=True) as session:
        script = "tool; only; cat pages/[slug].js; status=$?; echo $status $#"
        assert await output_of(session, script) == "work/.venv/bin\nfound\npage\n0 0\n"
        assert await output_of(session, "tool", shell=shell) == "work/.venv/bin\n"


@confined
async def test_files_are_made_and_read_beside_a_hidden_one(machine, backend):
    for name in (".env", "api/.env"):
        machine.write(f"work/{name}", "secret")
    script = """echo a > new; sed -i s/a/b/ new; mkdir -p d/e api/f; cp new d/e; mv d/e/new api/f
        ln -s .env link; cat new api/f/new; cp /bin/true program
        { cat .env api/.env link; cat <> .env; ln .env hard; cat hard; mv api d; cat d/api/.env
        python -Sc 'import os; print(os.read(os.open(".env", os.O_CREAT), 9))'; } 2>/dev/null"""
    async with machine.session(backend, sandbox={"deny_read": [".env", "api/.env"]}) as session:
        output = (await session.run(script)).output
        assert output.startswith("b\nb\n") and "secret" not in output
        assert (await session.run("./program")).status == 0
        at_once = await session.run("mkdir bin; cp program bin; bin/program")
        assert at_once.status == 0 or "separate commands" in at_once.denial.message


@confined
async def test_cargo_and_yarn_find_their_settings_without_the_credentials(machine, backend):
    machine.write("work/yarn.lock")
    machine.write("me/.cargo/config.toml", '[registries.own]\nindex = "a"\ntoken = "s3cret"\n')
    machine.write("me/.npmrc", "fund=false\n//own.example/:_authToken=s3cret\n")
    machine.write("me/.yarnrc.yml", "enableColors: false\nnpmAuthToken: s3cret\n")
    result = await machine.run("cd; cat .cargo/config.toml ~/.npmrc .yarnrc.yml", backend)
    assert result.status == 0 and "fund=false" in result.output and "s3cret" not in result.output


@confined
async def test_a_writable_home_gets_no_new_dot_file(machine, backend):
    machine.write("me/notes/a")
    async with machine.session(backend) as session:
        script = "cd; touch notes/.b .zshenv; mkdir .bashrc.d"
        await session.run(script, granting(session.permissions, [machine.home]))
    made = [(machine.home / name).exists() for name in ("notes/.b", ".zshenv", ".bashrc.d")]
    assert made == [True, False, False]


@confined
async def test_git_reads_the_users_settings_without_their_tokens(machine, backend):
    rewrite = '[url "https://me:s3cret@git.example/"]\n\tinsteadOf = ssh://git@git.example/\n'
    machine.write("me/.gitconfig", f"{rewrite}[include]\n\tpath = ~/.gitconfig.local\n")
    machine.write("me/.gitconfig.local", "[user]\n\tname = Own\n[github]\n\ttoken = s3cret\n")
    machine.env.pop("GIT_CONFIG_GLOBAL", None)
    result = await machine.run("git config --list && cat ~/.gitconfig{,.local}", backend)
    assert result.status == 0 and "s3cret" not in result.output
    assert "user.name=Own" in result.output and "insteadof=ssh://git@git.example/" in result.output
