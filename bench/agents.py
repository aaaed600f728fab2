"""The two programs under test, and how each is set up."""

import compileall
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import triode
from bench.workload import check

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

    def set_up_home(
        self, home: Path, model_url: str, settings: tuple[str, ...] = ()
    ) -> dict[str, str]:
        """Writes the configuration into a home, and returns the whole environment."""
        folder = home / f".{self.name.lower()}"
        folder.mkdir(exist_ok=True)
        lines = [
            *settings,
            SHARED_CONFIG.format(model=self.model, url=model_url),
            self.extra_config,
        ]
        (folder / "config.toml").write_text("\n".join(lines))
        return {
            "HOME": str(home),
            "PATH": "/usr/local/bin:/usr/bin:/bin",
            "SHELL": "/bin/bash",
            "LANG": "C.UTF-8",
            "TERM": "xterm-256color",
        }

    def version(self) -> str:
        with tempfile.TemporaryDirectory() as home:
            argv = [self.program, "--version"]
            run = subprocess.run(argv, env={"HOME": home}, capture_output=True, check=True)
        return run.stdout.decode().split()[-1]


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
