"""The step of action.yml that runs triode. It uses only the standard library.

The checkout, the prompt and all that the model says are untrusted. They reach the runner only as
files, as one-line JSON, or as annotations that triode has escaped.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

_MAX_REPORT_CHARACTERS = 60_000  # A comment on GitHub holds 65,536.
# The runner's copies of the job's scripts, outputs and git credentials may hold secrets.
_RUNNER_FILES = ("*.sh", "_runner_file_commands", "_github_workflow", "git-credentials-*")
_STORED_CREDENTIALS = r"^(http\..*extraheader|core\.sshcommand)$"
_ONLY_FOR = {"review": ("fail-on",), "exec": ("input-file", "until")}


class Action:
    """One run, with a folder of its own outside the checkout."""

    def __init__(self) -> None:
        self.inputs = {
            name.removeprefix("INPUT_").lower().replace("_", "-"): os.environ.pop(name)
            for name in list(os.environ)
            if name.startswith("INPUT_")
        }
        self.folder = Path(tempfile.mkdtemp(prefix="triode-", dir=os.environ["RUNNER_TEMP"]))
        self.events = self.folder / "events.jsonl"
        self.report = self.folder / "report.md"

    def run(self) -> int:
        self.check()
        code = self.review() if self.inputs["command"] == "review" else self.task()
        if self.report.exists():
            self.shorten_report()
            output("report-file", self.report)
            with open(os.environ["GITHUB_STEP_SUMMARY"], "ab") as summary:
                summary.write(self.report.read_bytes())
        return code

    def check(self) -> None:
        if (command := self.inputs["command"]) not in _ONLY_FOR:
            refuse("`command` must be review or exec.")
        for other in _ONLY_FOR.keys() - {command}:
            for name in filter(self.inputs.get, _ONLY_FOR[other]):
                refuse(f"`{name}` goes with `command: {other}`.")
        if self.inputs["sandbox"] not in ("workspace-write", "read-only"):
            refuse("`sandbox` must be workspace-write or read-only, since the job holds a key.")
        if (path := self.inputs["input-file"]) and not os.path.isfile(path):
            refuse("`input-file` names no file.")
        asked = ("config", "--local", "--includes", "--get-regexp", _STORED_CREDENTIALS)
        if subprocess.run(["git", *asked], capture_output=True).stdout:
            refuse(
                "The checkout holds the job's credentials, which the model's commands could read. "
                "Give actions/checkout `persist-credentials: false`."
            )

    def review(self) -> int:
        sarif, annotations = self.folder / "review.sarif", self.folder / "annotations"
        files = {"markdown": self.report, "sarif": sarif, "github": annotations}
        # The change under review must not instruct its reviewer, through AGENTS.md or a skill.
        root = json.dumps(git("rev-parse", "--show-toplevel").decode()[:-1], ensure_ascii=False)
        arguments = ["review", f'--config=projects={{{root}={{trust_level="untrusted"}}}}']
        arguments += (f"--format={name}={path}" for name, path in files.items())
        arguments += self.flags("fail-on")
        if not (self.inputs["prompt"] or self.inputs["base"]):
            refuse("Outside a pull request, a review needs a `base` or a `prompt`.")
        code = self.triode(arguments + ([] if self.inputs["prompt"] else self.flags("base")))
        if annotations.exists():
            sys.stdout.buffer.write(annotations.read_bytes())
            output("sarif-file", sarif)
        return code

    def task(self) -> int:
        answer, before = self.folder / "answer.txt", self.snapshot()
        code = self.triode(["exec", "-o", str(answer), *self.flags("sandbox", "until")])
        if patch := git("diff-tree", "--patch", "--binary", before, self.snapshot()):
            (self.folder / "changes.patch").write_bytes(patch)
            output("patch-file", self.folder / "changes.patch")
        if answer.exists() and (text := answer.read_text("utf-8")):
            fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
            self.report.write_text(f"{fence}text\n{text}\n{fence}\n", "utf-8")
        return code

    def flags(self, *names: str) -> list[str]:
        return [f"--{name}={self.inputs[name]}" for name in names if self.inputs[name]]

    def triode(self, arguments: list[str]) -> int:
        home = self.folder / "home"
        home.mkdir()
        (home / "config.toml").write_text(self.inputs["config"], "utf-8")
        env = {**os.environ, "TRIODE_HOME": str(home)}
        if key := self.inputs["api-key"]:
            env[self.inputs["api-key-variable"]] = key
        hidden = json.dumps([str(self.folder.parent / name) for name in _RUNNER_FILES])
        arguments += ["--json", "--strict-config", f"--config=sandbox.deny_read={hidden}"]
        arguments += self.flags("model", "max-cost")
        prompt = ["--", self.inputs["prompt"]] if self.inputs["prompt"] else []
        with (
            open(self.inputs["input-file"] or os.devnull, "rb") as stdin,
            self.events.open("wb") as stdout,
        ):
            command = [self.inputs["triode"], *arguments, *prompt]
            code = subprocess.run(command, env=env, stdin=stdin, stdout=stdout).returncode
        lines = self.events.read_bytes().splitlines()
        end: dict[str, Any] = json.loads(lines[-1]) if lines else {}
        output("events-file", self.events)
        output("reason", end.get("reason", "error"))
        output("cost", "" if end.get("cost") is None else end["cost"])
        output("changed-files", json.dumps(end.get("changed_files")))
        return code

    def snapshot(self) -> str:
        """The working tree as a tree of git's, without touching the checkout's index."""
        index = {"GIT_INDEX_FILE": str(self.folder / "index")}
        git("read-tree", "HEAD", **index)
        git("add", "--all", "--", ":/", **index)
        return git("write-tree", **index).decode().strip()

    def shorten_report(self) -> None:
        """It only cuts the end off, so that a fence which is open there stays open."""
        text = self.report.read_text("utf-8")
        if len(text) > _MAX_REPORT_CHARACTERS:
            kept = text[:_MAX_REPORT_CHARACTERS].rpartition("\n")[0]
            self.report.write_text(f"{kept}\n\n(The rest was cut off.)\n", "utf-8")


def git(*arguments: str, **env: str) -> bytes:
    """Its errors are escaped, since they may quote names that the model chose."""
    command = ["git", "-c", "core.fsmonitor=false", "-c", "core.hooksPath=/dev/null", *arguments]
    done = subprocess.run(command, env=os.environ | env, capture_output=True)
    if done.returncode:
        refuse(f"git {arguments[0]} failed: {done.stderr.decode(errors='replace')!a}")
    return done.stdout


def output(name: str, value: object) -> None:
    with open(os.environ["GITHUB_OUTPUT"], "a", encoding="utf-8") as outputs:
        outputs.write(f"{name}={value}\n")


def refuse(message: str) -> None:
    print(f"::error title=triode::{message}")
    sys.exit(2)


if __name__ == "__main__":
    sys.exit(Action().run())
