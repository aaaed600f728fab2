"""No secret reaches the provider, a client or a stored file, and no file is the worse for it."""

import json
import logging
import os

import msgspec
import pytest

from tests.support.agent_scripts import AgentScripts, done, spawn
from tests.support.batch import Batch
from tests.support.embedded import Driver, drive
from tests.support.extensions import hook, write_hooks
from tests.support.mcp import Stub, server_settings
from tests.support.model import call
from tests.support.model.calls import edit, patch, run
from tests.support.oauth_server import GuardedServer
from tests.support.requirements import need
from tests.support.secrets import made_up, pieces_shown, placeholders, private_key
from tests.support.trees import write, write_tree
from triode.actors.config import secrets
from triode.actors.config.secrets import Secrets
from triode.actors.server.client import Question, open_client
from triode.actors.storage.log import _LogFile
from triode.pipeline.protocol import extensions, notifications, questions, requests

A, B, C, D, E, F = (made_up(name) for name in "ABCDEF")
ENV_FILE = f"DEBUG=true\nSTRIPE_KEY={A}\nPORT=3000\n"


def everything(harness, *told):
    """All that was sent to the provider, stored, or told to a client."""
    stored = [
        path for name in ("threads", "traces", "log") for path in harness.home.glob(f"{name}/*")
    ]
    texts = [path.read_text(errors="replace") for path in stored if path.is_file()]
    return "\n".join([*texts, *(json.dumps(r.body) for r in harness.model.requests), *told])


def told_to(thread):
    events = [event for event in thread.events if not isinstance(event, Question)]
    deltas = "".join(event.delta for event in thread.seen(notifications.CommandOutputDelta))
    return msgspec.json.encode(events).decode() + deltas


def test_everyday_commands_show_no_secret(harness, model):
    harness.env |= {"LLM": B, "DEPLOY_TOKEN": C}
    header = server_settings("web", url=model.url, enabled=False, **{"http_headers.X-Id": F})
    harness.configure(f"trace = true\n{header}", env_key="LLM")
    write(harness.home / "auth.json", {"version": 1, "keys": {"x": {"key": D, "origin": "x"}}})
    write(harness.user_home / "profile.sh", f"export LLM={B}\n# export {C} {D} {F}\n")
    write_tree(harness.work, {"a/b/.env.local": ENV_FILE, "app.py": f"pay('{A}')  # STRIPE"})
    write(harness.work / "AGENTS.md", f"Deploy with {C}.")
    harness.git("remote", "add", "origin", f"https://me:{E}@example.com/a.git")
    reading = run('. a/b/.env.local; echo "${#STRIPE_KEY}"')
    commands = [run("grep -rn STRIPE ."), run("git remote -v"), run("grep export ~/profile.sh")]
    model.script(commands, reading, "ok")
    result = harness.exec("--json", "go")
    found, remotes, profile, length = model.requests[-1].outputs
    assert not pieces_shown(everything(harness, result.stdout, result.stderr), A, B, C, D, E, F)
    assert len(placeholders(found)) == 2 and len(set(placeholders(found))) == 1
    assert "@example.com/a.git" in remotes and len(placeholders(profile)) == 4
    assert length == "32\n" and model.requests[-1].text.count("Deploy with") == 1


@pytest.mark.parametrize("mode", ["workspace-write", "danger-full-access"])
def test_a_token_in_a_registrys_address_reaches_the_tool_but_not_the_model(harness, model, mode):
    harness.env["UV_INDEX_URL"] = f"https://a.test/{A}/simple"
    pip = f"[global]\nextra-index-url =\n  https://a.test/{C}/simple\n"
    files = {".npmrc": f"registry=https://a.test/{B}/", ".config/pip/pip.conf": pip}
    write_tree(harness.user_home, files | {".condarc": f"channels:\n- https://a.test/t/{D}/a"})
    lock = "".join(f"resolved https://a.test/{token}/a.tgz\n" for token in (A, B, C, D, E))
    write_tree(harness.work, {"lock": lock, "web/.npmrc": f"registry=https://a.test/{E}/"})
    intact = 'grep -cF "${UV_INDEX_URL%simple}" lock'
    model.script(call("read_file", file_path="lock"), [run("cut -d/ -f4 lock"), run(intact)], "ok")
    result = harness.exec("--json", "-s", mode, "go")
    read, cut, count = model.requests[-1].outputs
    assert not pieces_shown(everything(harness, result.stdout, result.stderr), A, B, C, D, E)
    assert placeholders(read) == cut.split() and read.count("/a.tgz") == 5 and count == "1\n"


def test_the_middle_of_a_key_another_projects_env_file_and_netrc(harness, model):
    key, lines = private_key("k")
    write(harness.work / "certs/server.key", key)
    write_tree(harness.user_home, {"b/.env": f"MAILGUN={A}", ".netrc": "login a password sunshine"})
    (harness.work / ".env").write_text(f"TWILIO={B}\r\n", "utf-16")
    model.script(run("sed -n 5,6p certs/*; cat ~/b/.env; echo; cat ~/.netrc; echo; cat .env"), "ok")
    harness.exec("-s", "danger-full-access", "go")
    assert len(placeholders(model.requests[-1].outputs[0])) == 5
    assert not pieces_shown(everything(harness), A, "sunshine", *lines)


async def test_live_output_jobs_saved_output_and_new_env_files(harness, model):
    write_tree(harness.work, {".env": ENV_FILE, "half": A[:16], "rest": A[16:]})
    write(harness.folder / "new", B)
    making = f'mkdir -p x/y; echo "NEW_TOKEN=$(cat {harness.folder}/new)" > x/y/.env'
    split = "cat half; until test -e go; do sleep 0.02; done; cat rest; echo"
    model.script(
        [run(making), run("yes $(cat half rest) | head -9000 | tr -d '\\n'")],
        lambda request: run(f"head -c 64 {request.outputs[-1].split(' is in ')[1].split()[0]}"),
        run(f"cat {harness.folder}/new"),
        run(split, yield_time_ms=250),
        [run("touch go"), call("write_stdin", session_id=1)],
        run("cat half rest; sleep 300", yield_time_ms=250),
        "ok",
    )
    async with drive(harness) as thread:
        await thread.turn("go")
        await thread.call(requests.ThreadShellCommand(thread.id, f"cat .env; echo {B}"))
        await thread.end()
        diffs = await thread.call(requests.ThreadDiffsList(thread.id))
    assert "+NEW_TOKEN=[redacted:" in diffs.data[0].diff
    assert diffs.data[0].diff == thread.seen(notifications.DiffUpdated)[0].diff
    assert len(placeholders(model.requests[-1].outputs[2])) == 2
    assert not pieces_shown(everything(harness, told_to(thread)), A, B)
    assert "ended with triode" in everything(harness)


async def test_servers_clients_hooks_agents_and_reviews(harness, model):
    harness.git("commit", "-q", "--allow-empty", "-m", "Start")
    write_tree(harness.work, {".env": ENV_FILE, "app.py": f"pay('{A}')\n"})
    harness.git("add", "app.py")
    harness.configure(Stub(harness).settings(**{"env.SERVICE_TOKEN": B}))
    write_hooks(harness.home, UserPromptSubmit=hook("cat .env"))
    scripts = AgentScripts(model)
    calls = [call("mcp__stub__env"), call("lookup"), spawn("a"), edit(".env", "DEBUG=tru", "")]
    scripts.script("root", calls, done("a"), "ok")
    scripts.script("a", run("cat app.py"), lambda request: request.outputs[-1])
    scripts.script("reviewer_1", json.dumps({"findings": [], "summary": "Fine."}))
    async with open_client(harness.caller(), "test") as client:
        opened = await client.call(requests.ThreadStart(dynamic_tools=({"name": "lookup"},)))
        thread = Driver(client, opened.thread.id)
        await thread.start("go")
        answer = questions.DynamicToolResult(True, ({"type": "inputText", "text": A},))
        (await thread.question()).reply.send(answer)
        await thread.end()
        await thread.call(extensions.ReviewStart(thread.id, extensions.UncommittedChanges()))
        await thread.end()
    server, own, _, mismatch = scripts.last("root").outputs[:4]
    assert all(map(placeholders, (server, own, mismatch, scripts.last("reviewer_1").text)))
    assert "STRIPE_KEY=[redacted:" in scripts.last("root").text
    assert not pieces_shown(everything(harness, told_to(thread)), A, B)


def test_the_token_of_an_mcp_sign_in_is_known(harness, model):
    need("curl")
    harness.env["BROWSER"] = "curl -sL -o /dev/null %s"
    with GuardedServer() as server:
        harness.configure(server_settings("web", url=server.url))
        harness.run("mcp", "login", "web")
        write(harness.work / "note", server.token)
    harness.configure()
    model.script(run("cat note"), "ok")
    harness.exec("go")
    assert placeholders(model.requests[-1].outputs[0])


def test_the_log_is_redacted(tmp_path):
    found = Secrets(tmp_path)
    found.add_key(A)
    line = _LogFile(tmp_path / "log", delay=True).format(logging.makeLogRecord({"msg": f"a {A}"}))
    assert line == f"a {placeholders(line)[0]}"


def test_a_patch_keeps_true_values_after_a_resume_and_undo_does_too(harness, model):
    key, _ = private_key("pem")
    files = {
        ".env": ENV_FILE.replace("\n", "\r\n"),
        "db.py": f'URL = "postgres://me:{B}@old/db"\nSTRIPE = "sk_live_{C}"\n',
        "key.pem": key,
    }
    write_tree(harness.work, files)
    model.script([run(f"cat {name}") for name in files], "ok")
    harness.exec("look")
    env, code, pem = model.requests[-1].outputs
    [a], [b, c] = placeholders(env), placeholders(code)
    changes = (
        f"*** Update File: .env\n STRIPE_KEY={a}\n-PORT=3000\n+PORT=80\n+LIVE_KEY={c}\n"
        f'*** Update File: db.py\n-URL = "postgres://me:{b}@old/db"\n-STRIPE = "{c}"\n'
        f'+URL = "postgres://me:{b}@new/db"\n*** Add File: key.pem\n+# Ours\n'
    )
    model.script(patch(changes + "\n".join(f"+{line}" for line in pem.splitlines())), "ok")
    result = harness.run("exec", "-s", "workspace-write", "resume", "--last", "edit")
    assert [(harness.work / name).read_bytes().decode() for name in files] == [
        f"DEBUG=true\r\nSTRIPE_KEY={A}\r\nPORT=80\r\nLIVE_KEY=sk_live_{C}\r\n",
        f'URL = "postgres://me:{B}@new/db"\n',
        f"# Ours\n{key}",
    ]
    assert not pieces_shown(everything(harness, result.stderr), A, B, C)
    harness.run("undo")
    assert {name: (harness.work / name).read_bytes().decode() for name in files} == files


@pytest.mark.parametrize(
    "attempt",
    [
        lambda held, _: run(f"echo '{held}' > out"),
        lambda held, _: patch(f"*** Add File: out\n+{held}"),
        lambda held, _: patch(f"*** Add File: .env\n+A_KEY={held}"),
        lambda held, _: call("mcp__stub__reply", text=held),
        lambda _, own: edit("db", f"mysql://me:{own}@db", own),
        lambda _, own: patch(f"*** Update File: db\n {own}\n+x"),
        lambda _, own: edit("db", f"mysql://me:{own}@db", f"mysql://me:{own[:-3]}]@db"),
    ],
)
async def test_a_placeholder_is_no_way_to_get_a_secret(harness, model, attempt):
    harness.env["DEPLOY_TOKEN"] = A
    harness.configure((stub := Stub(harness)).settings())
    write(harness.folder / "elsewhere", A)
    db = write(harness.work / "db", f"mysql://me:{B}@db\n")
    model.script(
        run(f"cat {harness.folder}/elsewhere db"),
        lambda request: attempt(*placeholders(request.outputs[0])),
        "ok",
    )
    async with drive(harness) as thread:
        await thread.turn("go")
    assert "[redacted:" in model.requests[-1].outputs[1] and not stub.calls()
    assert {path.name for path in harness.work.iterdir()} == {".git", "db"}
    assert db.read_text() == f"mysql://me:{B}@db\n"
    assert not pieces_shown(everything(harness, told_to(thread)), A, B)


def test_a_batchs_diff_keeps_true_bytes(harness):
    write(harness.work / "db", f"mysql://me:{B}@db\n")
    batch = Batch(harness)
    batch.write({"id": "a", "prompt": "echo more >> db"})
    batch.run()
    assert B in (batch.out / "a" / "diff.patch").read_text()


def test_a_batch_knows_the_ignored_env_files_of_its_source(harness):
    write_tree(harness.work, {".gitignore": ".env*", "a/.env.local": f"MAILGUN={A}\n"})
    source, batch = harness.work / "a/.env.local", Batch(harness)
    show = f"cut -d= -f2 {source}"
    batch.write(
        {"id": "a", "prompt": "cat c | tee b", "setup": f"{show} | tee c", "check": f"echo {A}"}
    )
    batch.run()
    harness.run("report", batch.out)
    stored = {p.name: p.read_text() for p in batch.out.rglob("*") if p.is_file()}
    assert A in stored.pop("diff.patch") and len(placeholders(stored["commands.log"])) == 3
    assert "report.html" in stored and not pieces_shown(everything(harness, *stored.values()), A)


def test_a_value_that_was_redacted_stays_so_unless_the_user_lists_it(harness, model):
    write_tree(harness.work, {"a.yml": f"password: {A}\ntoken: {B}\n", "b": f"{A} {B}"})
    write(harness.work / ".triode/config.toml", f'redaction.not_secret = ["{A}"]')
    harness.configure(f'redaction.not_secret = ["{B}"]')
    model.script(
        run("cat a.yml"),
        run("cat b"),
        lambda request: edit("b", request.outputs[1], f"x {request.outputs[1]}"),
        "ok",
    )
    harness.exec("-s", "workspace-write", "go")
    first, second, _ = model.requests[-1].outputs
    assert (harness.work / "b").read_text().startswith(f"x {A} {B}")
    assert B in first and second == f"{placeholders(first)[0]} {B}"


@pytest.mark.parametrize("readable", [True, False])
def test_a_patch_copies_a_secret_only_from_a_readable_env_file(harness, model, readable):
    write_tree(harness.work, {"a/.env": f"DB_PASSWORD={A}\n", "note": A})
    harness.configure("" if readable else 'sandbox.deny_read = ["a/.env"]')
    model.script(
        run("cat note"),
        lambda request: patch(f"*** Add File: .env.test\n+DB_PASSWORD={request.outputs[0]}"),
        "ok",
    )
    harness.exec("-s", "workspace-write", "go")
    copy = harness.work / ".env.test"
    assert copy.read_text() == f"DB_PASSWORD={A}\n" if readable else not copy.exists()
    assert ("nor a readable .env file" in model.requests[-1].outputs[1]) != readable


async def test_the_user_is_told_once_that_git_has_a_denied_file(harness, model):
    write_tree(harness.work, {"private/k.txt": "1", "priv/k.txt": "2"})
    harness.git("add", "private")
    harness.configure('sandbox.deny_read = ["private", "priv"]')
    model.script(run("sleep 0.3"), "ok", run("sleep 0.1"), "ok")
    async with drive(harness) as thread:
        await thread.turn("go")
        await thread.turn("again")
    [warning] = [each for each in thread.warnings() if "git tracks" in each]
    assert "hides private," in warning


async def test_both_are_told_once_which_variables_are_withheld(harness, model):
    harness.env |= {"SSHPASS": "x", "MAX_TOKENS": "9", "OPENAI_API_KEY": A, "NPM_TOKEN": B}
    with (harness.user_home / ".bash_profile").open("a") as profile:
        profile.write(f"export DB='Server=x;Password={C}' FROM_PROFILE_TOKEN={D}\n")
    write(harness.work / "note", D)
    harness.configure('shell_environment_policy.pass_through = ["NPM_TOKEN"]')
    model.script(run('echo "$SSHPASS$DB$MAX_TOKENS ${#NPM_TOKEN}"'), run("cat note; env"), "ok")
    async with drive(harness) as thread:
        await thread.turn("go")
    [warning] = [each for each in thread.warnings() if "pass_through" in each]
    assert ": DB, FROM_PROFILE_TOKEN, SSHPASS." in warning
    assert model.requests[-1].text.count(": DB, FROM_PROFILE_TOKEN, OPENAI_API_KEY, SSHPASS.") == 1
    assert model.requests[-1].outputs[0] == "9 32\n"
    assert not pieces_shown(everything(harness), A, B, C, D)


async def test_a_stored_search_lists_only_changed_folders_and_misses_no_file(
    config_dirs, monkeypatch
):
    async def hides(value):
        return value not in (await secrets.redactor_for(settings)).redact(value)

    monkeypatch.setattr(secrets, "_SLOW_SECONDS", 0)
    monkeypatch.setattr(secrets, "_CLOCK_TICK_NS", -1)
    settings, listed, scandir = config_dirs.load(), [], os.scandir
    work = settings.caller.cwd
    write_tree(work, {"same/.env": f"TOKEN={A}", "changed/f": ""})
    assert await hides(A)
    stamp = (work / "changed").stat().st_ctime_ns
    write_tree(work, {"same/.env": f"TOKEN={B}", "changed/new/.env": f"TOKEN={C}"})
    while (work / "changed").stat().st_ctime_ns == stamp:  # The clock is coarse.
        os.utime(work / "changed")
    monkeypatch.setattr(os, "scandir", lambda path: listed.append(path) or scandir(path))
    assert await hides(B) and await hides(C) and str(work / "same") not in listed
    write(next(settings.caller.home.glob("cache/env-files-v1/*")), "[1")
    assert await hides(C)
