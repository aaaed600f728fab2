"""Real work in a Python and a Node project, counting the questions that the user is asked."""

import io
import json
import tarfile
import urllib.request
import zipfile

import trio

from tests.support.embedded import drive
from tests.support.model.calls import patch, run
from tests.support.requirements import need
from tests.support.trees import write
from tests.support.waiting import PATIENCE
from tests.support.web import web_server
from triode.actors.server.client import Question
from triode.pipeline.protocol import items
from triode.pipeline.protocol.notifications import JobsUpdated, TurnCompleted
from triode.pipeline.protocol.questions import Approval

PACKAGES = ("apples", "pears")  # One for each day.
SERVER = """\
const server = require("http").createServer((_, reply) => reply.end(require(process.argv[2])));
server.listen(0, "127.0.0.1", () => console.log(`http://localhost:${server.address().port}/`));
"""


def add_file(name, text):
    return patch(f"*** Add File: {name}\n" + "\n".join(f"+{line}" for line in text.splitlines()))


def waited(script):
    return run(script, yield_time_ms=PATIENCE * 1000)


async def work(thread, model, *calls):
    """The model makes plain calls, and the user answers "always". Every call must succeed."""
    model.script(*calls, "Done.")
    await thread.start("Do the next task.")
    while isinstance(event := await thread.next(Question | TurnCompleted), Question):
        assert event.request.for_project and not event.request.grant.unconfined
        event.reply.send(Approval("acceptForProject"))
    done = thread.items(items.CommandExecution | items.FileChange)
    assert [item.status for item in done] == ["completed"] * len(calls), model.requests[-1].outputs


def begin_project(harness, ignored):
    write(harness.user_home / ".gitconfig", "[user]\nname = T\nemail = t@example.invalid\n")
    write(harness.work / ".gitignore", ignored)


def wheel(name):
    with zipfile.ZipFile(data := io.BytesIO(), "w") as files:
        about = f"{name}-1.dist-info"
        files.writestr(f"{name}.py", "PRICE = 3\n")
        files.writestr(f"{about}/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: 1\n")
        files.writestr(f"{about}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        files.writestr(f"{about}/RECORD", "")
    return data.getvalue()


def tarball(name):
    manifest = json.dumps({"name": name, "version": "1.0.0"})
    with tarfile.open(fileobj=(data := io.BytesIO()), mode="w:gz") as files:
        for file, text in (("package.json", manifest), ("index.js", f'module.exports = "{name}"')):
            (entry := tarfile.TarInfo(f"package/{file}")).size = len(text)
            files.addfile(entry, io.BytesIO(text.encode()))
    return data.getvalue()


async def test_a_python_project_takes_two_questions_and_then_none(harness, model):
    begin_project(harness, ".venv\n__pycache__\n")
    asked = []
    with web_server({}, {"Content-Type": "text/html"}) as index:
        write(harness.user_home / ".config/pip/pip.conf", f"[global]\nindex-url = {index.origin}\n")
        for name in PACKAGES:
            file = f"{name}-1-py3-none-any.whl"
            index.routes |= {f"/{name}/": f'<a href="/{file}">{file}</a>'.encode()}
            index.routes |= {f"/{file}": wheel(name)}
            check = f"import {name}\n\ndef check():\n    '''\n    >>> {name}.PRICE\n    3\n    '''"
            async with drive(harness) as thread:
                await work(
                    thread,
                    model,
                    waited("[ -d .venv ] || python -m venv .venv"),
                    waited(f".venv/bin/pip install {name}"),
                    add_file(f"check_{name}.py", check),
                    waited(f".venv/bin/python -m doctest check_{name}.py"),
                    waited(f"git switch -c {name} && git add -A && git commit -m {name}"),
                )
            asked.append(len(thread.seen(Question)))
    assert asked == [2, 0]
    assert harness.git("log", "--format=%s").split() == [*reversed(PACKAGES)]
    assert not harness.git("status", "--short")


async def test_a_node_project_takes_two_questions_and_then_none(harness, model):
    need("node", "npm")
    begin_project(harness, "node_modules\n")
    write(harness.work / "package.json", '{"name": "shop", "scripts": {"test": "node --test"}}')
    write(harness.work / "serve.js", SERVER)
    asked, pages = [], []
    browser = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with web_server({}) as registry:
        write(harness.user_home / ".npmrc", f"registry={registry.origin}/\n")
        for name in PACKAGES:
            dist = {"tarball": f"{registry.origin}/{name}.tgz"}
            versions = {"1.0.0": {"name": name, "version": "1.0.0", "dist": dist}}
            registry.routes[f"/{name}"] = {"dist-tags": {"latest": "1.0.0"}, "versions": versions}
            registry.routes[f"/{name}.tgz"] = tarball(name)
            check = f'require("assert").equal(require("{name}"), "{name}");'
            async with drive(harness) as thread:
                await work(
                    thread,
                    model,
                    waited(f"npm install {name}"),
                    run(f"node serve.js {name}", yield_time_ms=250),
                    add_file(f"{name}.test.js", check),
                    waited("npm test"),
                    waited(f"git add -A && git commit -m {name}"),
                )
                while not (job := thread.seen(JobsUpdated)[-1].data[0]).urls:
                    await thread.next(JobsUpdated)
                with await trio.to_thread.run_sync(browser.open, *job.urls) as page:
                    pages.append(page.read().decode())
            asked.append(len(thread.seen(Question)))
    assert asked == [2, 0] and pages == [*PACKAGES]
    assert harness.git("log", "--format=%s").split() == [*reversed(PACKAGES)]
    assert not harness.git("status", "--short")
