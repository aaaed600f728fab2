"""Repositories for a migration, each with a bare remote, and a stand-in for `gh`."""

import json
import sys

_GH = """\
import json, os, pathlib, sys
log = pathlib.Path(sys.argv[0]).with_name("gh.log")
if log.with_name("refuse").exists():
    sys.exit("HTTP 401: Bad credentials")
request = {"cwd": os.getcwd(), "argv": sys.argv[1:], "body": sys.stdin.read()}
with log.open("a") as file:
    print(json.dumps(request), file=file)
print(f"https://example.com/pull/{len(log.read_text().splitlines())}")
"""


class Fleet:
    def __init__(self, harness):
        self.harness = harness
        self.programs = harness.folder / "programs"
        self.programs.mkdir()
        (self.programs / "gh").write_text(f"#!{sys.executable} -IS\n{_GH}")
        (self.programs / "gh").chmod(0o755)
        harness.env["PATH"] = f"{self.programs}:{harness.env['PATH']}"

    def add(self, name, text="old\n"):
        """A checkout whose `main` has one file, and is pushed."""
        checkout = self.harness.folder / name
        self.harness.git("init", "-q", "--bare", "-b", "main", self.remote(checkout))
        self.harness.git("init", "-q", "-b", "main", checkout)
        self.git(checkout, "remote", "add", "origin", self.remote(checkout))
        self.commit(checkout, "app.txt", text)
        self.git(checkout, "push", "-q", "origin", "main")
        return checkout

    def remote(self, checkout):
        return checkout.with_suffix(".git")

    def git(self, repository, *arguments):
        return self.harness.git("-C", repository, *arguments).strip()

    def commit(self, checkout, name, text):
        (checkout / name).write_text(text)
        self.git(checkout, "add", ".")
        self.git(checkout, "commit", "-qm", f"Write {name}")

    def branches(self, repository):
        return self.git(repository, "branch", "--format=%(refname:short)").split()

    def pull_requests(self):
        log = self.programs / "gh.log"
        return [*map(json.loads, log.read_text().splitlines())] if log.exists() else []
