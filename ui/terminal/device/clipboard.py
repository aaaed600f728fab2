"""Reads an image from the system's clipboard. A terminal itself can paste only text."""

import base64
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator, Mapping

import trio

from triode.pipeline.errors import TriodeError
from triode.pipeline.protocol.items import ImageInput

_SECONDS = 5
_POWERSHELL = (
    "Add-Type -AssemblyName System.Windows.Forms; $png = New-Object IO.MemoryStream; "
    "[Windows.Forms.Clipboard]::GetImage().Save($png, [Drawing.Imaging.ImageFormat]::Png); "
    "$png.WriteTo([Console]::OpenStandardOutput())"
)
_TYPES = {
    b"\x89PNG": "png",
    b"\xff\xd8\xff": "jpeg",
    b"GIF8": "gif",
    b"RIFF": "webp",
    b"BM": "bmp",
}
_OTHERWISE = "You can also paste an image file's path."


async def clipboard_image(env: Mapping[str, str]) -> ImageInput:
    """The image is its own data, so that it needs no file and reaches a remote server too."""
    readers = list(_readers(env))
    if not readers:
        raise TriodeError(f"There is no clipboard here, since no display is set. {_OTHERWISE}")
    installed = [each for each in readers if shutil.which(each[0], path=env.get("PATH"))]
    if not installed:
        raise TriodeError(f"To paste an image, install {readers[0][0]}. {_OTHERWISE}")
    for command in installed:
        data = await _output(command, env)
        if printed := re.match(rb".{1,2}data PNGf((?:[0-9A-F]{2})+)", data):
            data = bytes.fromhex(printed[1].decode())  # AppleScript prints it in hexadecimal.
        if kind := next((kind for start, kind in _TYPES.items() if data.startswith(start)), None):
            return ImageInput(f"data:image/{kind};base64,{base64.b64encode(data).decode()}")
    raise TriodeError("The clipboard holds no image. For text, use your terminal's own paste key.")


def _readers(env: Mapping[str, str]) -> Iterator[list[str]]:
    if sys.platform == "darwin":
        yield ["osascript", "-e", "get the clipboard as «class PNGf»"]
    if sys.platform == "win32":  # By its full path, since a name is first sought in the workspace.
        program = env.get("SYSTEMROOT", "") + r"\System32\WindowsPowerShell\v1.0\powershell.exe"
        yield [program, "-NoProfile", "-Command", _POWERSHELL]
    elif env.get("WSL_DISTRO_NAME"):
        yield ["powershell.exe", "-NoProfile", "-Command", _POWERSHELL]
    if env.get("WAYLAND_DISPLAY"):
        yield ["wl-paste", "--no-newline", "--type", "image"]
    if env.get("DISPLAY"):
        for kind in ("image/png", "image/jpeg"):
            yield ["xclip", "-out", "-selection", "clipboard", "-target", kind]


async def _output(command: list[str], env: Mapping[str, str]) -> bytes:
    with trio.move_on_after(_SECONDS):
        ran = await trio.run_process(
            command, capture_stdout=True, stderr=subprocess.DEVNULL, check=False, env=env, cwd="/"
        )
        return b"" if ran.returncode else ran.stdout
    raise TriodeError(f"{command[0]} did not answer within {_SECONDS} seconds. {_OTHERWISE}")
