"""What users install is a wheel, not this checkout."""

import shutil
import subprocess
import sys
import sysconfig
import tomllib
import venv
import zipfile
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from tests.support import harness as harness_module
from tests.support.batch import Batch
from tests.support.extensions import hook, write_hooks
from tests.support.model.calls import run
from tests.support.trees import write

ROOT = Path(__file__).parents[2]
PIP = (sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check")
ALONE = ("--no-deps", "--no-index", "--no-cache-dir")


def build(folder):
    """From a copy, since a build leaves files behind."""
    source = folder / "source"
    # The type checker's settings are not shipped, and the editor's extension has its own package.
    unshipped = shutil.ignore_patterns("__pycache__", "jsconfig.json", "vscode")
    for name in ("triode", "actors", "pipeline", "ui"):
        shutil.copytree(ROOT / name, source / name, symlinks=True, ignore=unshipped)
    for name in ("pyproject.toml", "setup.py", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    shipped = {
        f"triode/{path.relative_to(source).as_posix().removeprefix('triode/')}"
        for name in ("triode", "actors", "pipeline", "ui")
        for path in (source / name).rglob("*")
        if path.is_file()
    }
    # Installing an earlier version from the same clone left a package where a module is now.
    write(source / "build/lib/triode/pipeline/mcp/__init__.py", "")
    subprocess.run([*PIP, "wheel", *ALONE, "--no-build-isolation", source], cwd=folder, check=True)
    shutil.rmtree(source)
    return next(folder.glob("*.whl")), shipped


def install(wheel, folder):
    """The libraries are borrowed by path, which leaves out the checkout's editable install."""
    venv.create(folder, symlinks=True)
    python = folder / "bin" / "python"
    subprocess.run([*PIP, "--python", python, "install", *ALONE, wheel], check=True)
    [packages] = folder.glob("lib/*/site-packages")
    (packages / "libraries.pth").write_text(sysconfig.get_path("purelib"))
    return str(python.with_name("triode"))


def test_the_wheel_holds_every_file_and_runs_a_task_and_a_batch(harness, model, monkeypatch):
    wheel, shipped = build(harness.folder)
    with zipfile.ZipFile(wheel) as archive:
        assert {name for name in archive.namelist() if ".dist-info/" not in name} == shipped
    monkeypatch.setattr(harness_module, "TRIODE", install(wheel, harness.folder / "venv"))

    # Each of these starts one of triode's own programs.
    write(harness.home / "rules/own.rules", 'for c in ["rm"]:\n    prefix_rule([c], "forbidden")\n')
    write_hooks(harness.home, SessionStart=hook("echo HOOKED"))
    patch = "*** Begin Patch\n*** Add File: hello.txt\n+hello\n*** End Patch"
    model.script([run(f"echo '{patch}' | apply_patch"), run("rm hello.txt")], "Done.")
    assert harness.exec("Say hello.").stdout == "Done.\n"
    assert (harness.work / "hello.txt").read_text() == "hello\n"
    assert "HOOKED" in model.requests[0].text and "You are triode" in model.requests[0].instructions

    batch = Batch(harness)
    batch.write({"id": "a", "prompt": "echo two > a.txt", "check": "grep two a.txt"})
    batch.run()
    assert batch.results()["a"]["status"] == "completed"
    harness.run("report", batch.out)


@pytest.mark.parametrize("extra", ["memory", "voice"])
def test_an_extra_alone_gets_a_tokenizers_whose_interface_triode_uses(extra):
    """The tests install all extras together, where faster-whisper's own bound hides this."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    required = map(Requirement, project["optional-dependencies"][extra])
    [versions] = (each.specifier for each in required if each.name == "tokenizers")
    assert "0.23.3" in versions and "1.0.1" not in versions
