"""Editing a draft in the user's own editor."""

import tempfile
from pathlib import Path

import trio

from triode.pipeline.errors import TriodeError


async def edited(text: str, cwd: Path, env: dict[str, str]) -> str:
    editor = env.get("VISUAL") or env.get("EDITOR") or "vi"
    with tempfile.TemporaryDirectory(prefix="triode-") as folder:
        file = Path(folder, "prompt.md")
        file.write_text(text, "utf-8", "replace")
        # As in git, the variable may hold arguments.
        command = ["/bin/sh", "-c", f'exec {editor} "$1"', "sh", str(file)]
        ran = await trio.run_process(command, stdin=None, check=False, cwd=cwd, env=env)
        if ran.returncode or not file.exists():
            raise TriodeError(
                f"The editor `{editor}` ended with status {ran.returncode}, so the draft is "
                "unchanged. VISUAL or EDITOR names the editor."
            )
        return file.read_text("utf-8-sig", "replace").rstrip("\n")
