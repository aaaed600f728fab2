"""A project with a virtual environment and npm workspaces, laid out as installers leave them."""

import subprocess
import sys

from tests.support.trees import write, write_tree

# It prints the file that the environment imports, and the environment's own folder.
WHERE = "where-is-shop"


def python_environment(folder, project):
    """A real one, with `project` installed as editable."""
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
    write(packages_in(folder) / "__editable__.shop-1.pth", f"{project}/src\n")
    script = f"#!{folder}/bin/python\nimport shop, sys\nprint(shop.__file__, sys.prefix)\n"
    write(folder / "bin" / WHERE, script).chmod(0o755)


def packages_in(environment):
    return next(environment.glob("lib/python*/site-packages"))


def activate(harness, environment):
    harness.env["VIRTUAL_ENV"] = str(environment)
    harness.env["PATH"] = f"{environment}/bin:{harness.env['PATH']}"


def shop(harness):
    work = harness.work
    files = {
        ".gitignore": ".env\nnode_modules/\n__pycache__/\n*.log\n",
        "src/shop.py": "PRICE = 1\n",
        "packages/ui/index.js": "ui\n",
    }
    write_tree(work, files)
    harness.git("add", ".")
    harness.git("commit", "-qm", "Start")
    write_tree(work, {".env": f"DATABASE={work}/db\n", "node_modules/left/index.js": "left\n"})
    (work / "node_modules/ui").symlink_to("../packages/ui")
    (work / "node_modules/absolute").symlink_to(work / "packages/ui")
