"""The programs under test, and how each is set up."""

import compileall
import json
import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import triode
from bench.script import Event, call, command
from bench.workload import check

PEERS = ("Codex", "pi")

SHARED_CONFIG = """\
model = "{model}"
model_provider = "bench"
sandbox_mode = "workspace-write"

[model_providers.bench]
name = "bench"
base_url = "{url}"
wire_api = "responses"
"""
CODEX_CONFIG = """
[analytics]
enabled = false

[features]
plugins = false
apps = false
"""


@dataclass(frozen=True)
class Agent:
    name: str
    program: Path
    extra_config: str = ""
    model: str = "gpt-5.5"

    def argv(self, arguments: list[str]) -> list[str | Path]:
        return [self.program, *arguments]

    def headless(self, prompt: str) -> list[str]:
        """The arguments for one turn that prints JSON events."""
        return ["exec", "--json", prompt]

    def command(self, call_id: str, cmd: str) -> Event:
        """A call of its shell tool."""
        return command(call_id, cmd)

    def set_up_home(
        self, home: Path, model_url: str, settings: tuple[str, ...] = ()
    ) -> dict[str, str]:
        """Writes the configuration into a home, and returns the whole environment."""
        folder = home / f".{self.name.lower()}"
        folder.mkdir(exist_ok=True)
        self._configure(folder, model_url, settings)
        return {
            "HOME": str(home),
            "PATH": "/usr/local/bin:/usr/bin:/bin",
            "SHELL": "/bin/bash",
            "LANG": "C.UTF-8",
            "TERM": "xterm-256color",
        }

    def version(self) -> str:
        with tempfile.TemporaryDirectory() as home:
            argv = self.argv(["--version"])
            run = subprocess.run(argv, env={"HOME": home}, capture_output=True, check=True)
        return run.stdout.decode().split()[-1]

    def _configure(self, folder: Path, model_url: str, settings: tuple[str, ...]) -> None:
        shared = SHARED_CONFIG.format(model=self.model, url=model_url)
        (folder / "config.toml").write_text("\n".join([*settings, shared, self.extra_config]))


@dataclass(frozen=True)
class Pi(Agent):
    """`program` is its script. It has no sandbox and no undo."""

    node: str = "node"

    def argv(self, arguments: list[str]) -> list[str | Path]:
        return [self.node, self.program, "--offline", *arguments]

    def headless(self, prompt: str) -> list[str]:
        return ["--model", f"bench/{self.model}", "--mode", "json", "--print", prompt]

    def command(self, call_id: str, cmd: str) -> Event:
        return call(call_id, "bash", command=cmd)

    def _configure(self, folder: Path, model_url: str, settings: tuple[str, ...]) -> None:
        models = [{"id": self.model, "contextWindow": 400_000}]
        provider = {"baseUrl": model_url, "api": "openai-responses", "apiKey": "-"}
        (folder / "agent").mkdir(exist_ok=True)
        (folder / "agent/models.json").write_text(
            json.dumps({"providers": {"bench": provider | {"models": models}}})
        )


def find_triode() -> Agent:
    """Byte-compiled, as `pip install` leaves it."""
    package = Path(triode.__file__).parent
    for folder in (package, *(entry for entry in package.iterdir() if entry.is_symlink())):
        compileall.compile_dir(folder, quiet=2)
    return Agent("triode", Path(sys.executable).with_name("triode"))


def find_codex(program: Path) -> Agent:
    """npm's `codex` starts Node first. That is not held against Codex: we run the binary itself."""
    program = program.resolve()
    if program.suffix == ".js":
        # Not from deeper in a package beside it, since Codex's SDK brings another version.
        package, binary = program.parents[1], "vendor/*/*/codex"
        binaries = [*package.glob(f"**/{binary}"), *package.parent.glob(f"*/{binary}")]
        check(binaries, f"{program} has no binary beside it; give --codex the binary itself")
        program = binaries[0]
    return Agent("Codex", program, CODEX_CONFIG)


def find_pi(program: Path) -> Agent:
    node = shutil.which("node")
    check(node, "pi needs node on PATH")
    return Pi("pi", program.resolve(), node=str(node))
