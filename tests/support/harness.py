"""A simulated user's machine: a home, a repository, a scripted model and the installed command."""

import json
import os
import shutil
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil

from tests.support.waiting import PATIENCE, wait_until
from triode.pipeline.config.settings import Caller

TRIODE = str(Path(sys.executable).with_name("triode.exe" if sys.platform == "win32" else "triode"))


def events_in(stdout):
    return [json.loads(line) for line in stdout.split("\n") if line]


def items_in(stdout, kind):
    completed = (e["item"] for e in events_in(stdout) if e["type"] == "item.completed")
    return [item for item in completed if item["type"] == kind]


def processes_with(variable, value, name=None):
    """The live processes that inherited this variable, whoever their parent is by now."""
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            ours = process.environ().get(variable) == str(value)
            if ours and process.status() != "zombie" and name in (None, process.name()):
                found.append(process)
    return found


class Harness:
    # Each home starts with what the sandbox's self-test found in earlier ones, to save its time.
    _self_test_results = {}

    def __init__(self, folder, model):
        self.folder = folder
        self.model = model
        self.user_home = folder / "home"
        self.home = self.user_home / ".triode"
        self.work = folder / "work"
        self.temp = folder / "temp"
        for made in (self.home, self.work, self.temp):
            made.mkdir(parents=True)
        self.env = {
            "HOME": str(self.user_home),
            "TMPDIR": str(self.temp),
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
            "SHELL": shutil.which("bash"),
            "LANG": "C.UTF-8",
            "TRIODE_MEMORIES__SEARCH_BY_MEANING": "false",  # Or each search would fetch its model.
            # Every process that triode starts carries this, which is how leftover ones are found.
            "TRIODE_TEST_HARNESS": str(folder),
        }
        if sys.platform == "win32":
            needed = ("SYSTEMROOT", "COMSPEC", "PATHEXT", "USERPROFILE", "LOCALAPPDATA", "APPDATA")
            self.env |= {name: os.environ[name] for name in needed} | {"SHELL": ""}
            self.env |= dict.fromkeys(("TMP", "TEMP"), str(self.temp))
        (self.user_home / ".bash_profile").write_text(f"PATH='{self.env['PATH']}'\n")
        self._self_test_file = self.home / "sandbox-test.json"
        self._self_test_file.touch(0o600)
        self._self_test_file.write_text(json.dumps(self._self_test_results))
        self.configure()
        self.git("init", "-q")

    def configure(self, settings="", wire="responses", **provider):
        """`settings` may hold dotted keys, but no table headers."""
        config = f"{settings}\n{self.model.config(wire, **provider)}"
        (self.home / "config.toml").write_text(config, "utf-8")

    def git(self, *arguments):
        identity = ["-c", "user.name=Test", "-c", "user.email=test@example.invalid"]
        command = ["git", *identity, *arguments]
        return subprocess.check_output(command, cwd=self.work, env=self.env, text=True)

    def caller(self, **overrides):
        """For an embedded client. It may write unless the test says otherwise."""
        overrides = {"sandbox_mode": "workspace-write", **overrides}
        return Caller(cwd=self.work, env=self.env, overrides=overrides)

    def start(self, *arguments, **options):
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        defaults = {**pipes, "cwd": self.work, "env": self.env, "encoding": "utf-8"}
        return subprocess.Popen([TRIODE, *map(str, arguments)], **defaults | options)

    def run(self, *arguments, input=None, code=0, **options):
        """Runs the command to its end, and checks its exit code unless `code` is None."""
        piped = {} if input is None else {"stdin": subprocess.PIPE}
        with self.start(*arguments, **piped, **options) as process:
            try:
                stdout, stderr = process.communicate(input, timeout=PATIENCE)
            finally:
                process.kill()
        assert code in (None, process.returncode), f"exit {process.returncode}\n{stderr}\n{stdout}"
        return subprocess.CompletedProcess(arguments, process.returncode, stdout, stderr)

    def exec(self, *arguments, **options):
        return self.run("exec", "-s", "workspace-write", *arguments, **options)

    def transcripts(self):
        return sorted((self.home / "threads").glob("*.jsonl"))

    def records(self, kind):
        lines = self.transcripts()[-1].read_bytes().split(b"\n")
        return [
            json.loads(line) for line in lines if line.startswith(b'{"type":"%s"' % kind.encode())
        ]

    def processes(self, name=None):
        return processes_with("TRIODE_TEST_HARNESS", self.folder, name)

    def check_nothing_is_left(self):
        try:
            wait_until(lambda: not self.processes(), seconds=10)
        finally:
            for stray in self.processes():
                with suppress(psutil.Error):
                    stray.kill()
        with suppress(OSError, ValueError):
            results = json.loads(self._self_test_file.read_text()).items()
            # A failure or a fallback may be the test's own doing.
            passed = {key: [name, 0] for key, (name, expiry) in results if name and not expiry}
            self._self_test_results.update(passed)
        log = self.home / "log" / "triode.log"
        assert "Traceback" not in (log.read_text() if log.exists() else ""), log.read_text()


def running_in(folder, name):
    """For processes that were started with no environment to know them by."""
    found = psutil.process_iter(["name", "cwd"])
    return [each for each in found if each.info == {"name": name, "cwd": str(folder)}]
