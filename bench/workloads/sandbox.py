"""What the sandbox adds to a command, and to builds and installs that make many files."""

import io
import json
import subprocess
import sys
import tarfile
import tempfile
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from bench.harness import Harness
from bench.workload import Row, Workload, check

PROGRAM = Path(__file__).parents[1] / "sandbox_cost.py"
COMMANDS = 1000
PACKAGES, FILES_PER_PACKAGE, FUNCTIONS_PER_FILE = 100, 30, 40
C_FILES = 60
SIDES = ("outside", "inside")
NPM = "npm --offline --no-audit --no-fund --silent --cache $(mktemp -d)"
PIP = f"{sys.executable} -m pip install -q --no-index --no-cache-dir --disable-pip-version-check"

Costs = dict[str, dict[str, float]]  # Seconds, by side and then by clock.


@contextmanager
def _workspace(harness: Harness) -> Iterator[Path]:
    with tempfile.TemporaryDirectory(dir=harness.scratch) as folder:
        for side in SIDES:
            Path(folder, side).mkdir()
        yield Path(folder)


def _costs(harness: Harness, root: Path, script: str, count: int = 1, journal: str = "") -> Costs:
    arguments = [str(PROGRAM), script, str(count), journal]
    with harness.running(sys.executable).launch(arguments, root, stdout=subprocess.PIPE) as started:
        output = started[0].communicate()[0]
        check(started[0].returncode == 0, f"`{script}` failed:")
    costs: Costs = json.loads(output)
    return costs


def _cpu(cost: dict[str, float]) -> float:
    return cost["caller"] + cost["supervisor"] + cost["command"]


def command_cost(backend: str, harness: Harness) -> list[float]:
    with _workspace(harness) as root:
        subprocess.run(["git", "init", "-q", root], check=True)
        costs = _costs(harness.configured(f'sandbox.backend = "{backend}"'), root, ":", COMMANDS)
    outside, inside = (costs[side] for side in SIDES)
    parts = _cpu(outside), _cpu(inside) - _cpu(outside), inside["supervisor"], inside["caller"]
    return [seconds / COMMANDS * 1e3 for seconds in parts]


def _functions(template: str, file: int) -> str:
    return "".join(template.format(f"f{file}_{n}", n) for n in range(FUNCTIONS_PER_FILE))


def _slowdown(harness: Harness, root: Path, script: str, made: str, files: int) -> list[float]:
    """In per cent, by the wall clock and in CPU time. `made` matches the script's `files`."""
    costs = _costs(harness, root, script, journal="content")
    for side in SIDES:
        check(len(list((root / side).glob(made))) == files, f"files are missing {side}")
    outside, inside = (costs[side] for side in SIDES)
    return [(inside["wall"] / outside["wall"] - 1) * 100, (_cpu(inside) / _cpu(outside) - 1) * 100]


def npm_ci(harness: Harness) -> list[float]:
    function = "exports.{} = function (items) {{\n  return items.map((item) => item + {});\n}};\n"
    with _workspace(harness) as root:
        names = [f"package-{number}" for number in range(PACKAGES)]
        for name in names:
            files = {f"lib/{n}.js": _functions(function, n) for n in range(FILES_PER_PACKAGE)}
            files["package.json"] = json.dumps({"name": name, "version": "1.0.0"})
            with tarfile.open(root / f"{name}.tgz", "w:gz") as archive:
                for path, text in files.items():
                    (entry := tarfile.TarInfo(f"package/{path}")).size = len(text)
                    archive.addfile(entry, io.BytesIO(text.encode()))
        for side in SIDES:
            wanted = {name: f"file:../{name}.tgz" for name in names}
            (root / side / "package.json").write_text(json.dumps({"dependencies": wanted}))
        _costs(harness, root, f"{NPM} install --package-lock-only")
        made = "node_modules/*/lib/*.js", PACKAGES * FILES_PER_PACKAGE
        # The second time, the journal also has to save all that npm first removes.
        return [figure for _ in range(2) for figure in _slowdown(harness, root, f"{NPM} ci", *made)]


def pip_install(harness: Harness) -> list[float]:
    function = "def {}(items):\n    return [item + {} for item in items]\n\n\n"
    with _workspace(harness) as root:
        for name in (f"package_{number}" for number in range(PACKAGES // 2)):
            files = {f"{name}/m{n}.py": _functions(function, n) for n in range(FILES_PER_PACKAGE)}
            info = f"{name}-1.0.dist-info"
            files[f"{info}/METADATA"] = f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.0\n"
            files[f"{info}/WHEEL"] = "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n"
            files[f"{info}/RECORD"] = "".join(f"{path},,\n" for path in files)
            wheel = root / f"{name}-1.0-py3-none-any.whl"
            with zipfile.ZipFile(wheel, "w", zipfile.ZIP_DEFLATED) as archive:
                for path, text in files.items():
                    archive.writestr(path, text)
        script = f"{PIP} --prefix . ../*.whl"
        return _slowdown(harness, root, script, "**/*.pyc", PACKAGES // 2 * FILES_PER_PACKAGE)


def c_build(harness: Harness) -> list[float]:
    function = "int {}(const char *text) {{ return strlen(text) + atoi(text) + {}; }}\n"
    with _workspace(harness) as root:
        for folder in (root / side for side in SIDES):
            for number in range(C_FILES):
                headers = "#include <stdlib.h>\n#include <string.h>\n"
                (folder / f"part{number}.c").write_text(headers + _functions(function, number))
            (folder / "main.c").write_text("int main(void) { return 0; }\n")
            objects = " ".join(f"part{number}.o" for number in range(C_FILES))
            (folder / "Makefile").write_text(f"CFLAGS = -O1 -MD\nmain: main.o {objects}\n")
        return _slowdown(harness, root, "make -s -j2 && ./main", "*.o", C_FILES + 1)


def _command_workload(backend: str) -> Workload:
    titles = (
        "CPU of a bare shell",
        "a command's CPU beyond that",
        "the supervisor's CPU for a command",
        "triode's own CPU for a command",
    )
    rows = [Row(f"With {backend}: {title}", "ms") for title in titles]
    return Workload(f"command-{backend}", partial(command_cost, backend), rows, triode_only=True)


def _build_workload(name: str, measure: Callable[[Harness], list[float]], *jobs: str) -> Workload:
    costs = ("added time", "added CPU")
    rows = [Row(f"{job} with a journal: {cost}", "%") for job in jobs for cost in costs]
    return Workload(name, measure, rows, triode_only=True)


WORKLOADS = [
    *map(_command_workload, ("bubblewrap", "landlock")),
    _build_workload("npm-ci", npm_ci, "`npm ci`", "`npm ci` over an earlier install"),
    _build_workload("pip-install", pip_install, "`pip install`"),
    _build_workload("c-build", c_build, "A C build"),
]
