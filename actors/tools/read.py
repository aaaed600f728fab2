"""`read_file` and `view_image`. The model sees only files that a command could have read too."""

from pathlib import Path

import trio
from msgspec import Struct
from msgspec.structs import replace

from triode.actors.config.secrets import Secrets
from triode.actors.patching.files import File, read_entry
from triode.actors.sandbox.denials import hidden_from_tools
from triode.actors.sandbox.folder import in_private_tmp
from triode.actors.system.files import as_spelled_on_disk, resolved
from triode.actors.system.images import load_image
from triode.actors.tools.approvals import Declined
from triode.actors.tools.tool import Call, Tool, ToolOutput, run_shown
from triode.pipeline.errors import TriodeError
from triode.pipeline.protocol.items import ImageView
from triode.pipeline.reading import ReadFile, excerpt

_READ_FILE = (
    "Read a file with line numbers{}. symbol (f, Class.method) reads one definition; "
    "outline lists them all."
)
_IMAGES = (".png", ".jpg", ".jpeg", ".gif", ".webp")
# Here triode would see its own process and devices, and not those that commands see.
_OF_THIS_PROCESS = (Path("/proc"), Path("/dev"))


class ViewImage(Struct, frozen=True):
    path: str


class Reader:
    """`read_file`, bound to one session's secrets."""

    def __init__(self, secrets: Secrets) -> None:
        self._secrets = secrets

    def tool(self, sees_images: bool) -> Tool:
        description = _READ_FILE.format(", or an image" if sees_images else "")
        return Tool("read_file", description, ReadFile, self._read_file)

    async def _read_file(self, call: Call, arguments: ReadFile) -> ToolOutput:
        if arguments.file_path.lower().endswith(_IMAGES):
            return await _view_image(call, ViewImage(arguments.file_path))

        async def read() -> str:
            path, real = _readable(call, arguments.file_path)
            async with call.acting(may_write=False):
                entry = await trio.to_thread.run_sync(read_entry, real, abandon_on_cancel=True)
                if not isinstance(entry, File):
                    raise TriodeError(f"There is no file {path}.")
                await self._secrets.refresh(str(path))
                asked = entry.data, arguments, self._secrets.redactor, call.output_limit
                return await trio.to_thread.run_sync(excerpt, *asked, abandon_on_cancel=True)

        shown = replace(arguments, file_path=str(call.cwd / arguments.file_path))
        return await run_shown(call, "read_file", shown, read)


async def _view_image(call: Call, arguments: ViewImage) -> ToolOutput:
    path, real = _readable(call, arguments.path)
    async with call.acting(may_write=False):
        image = await load_image(real)
    item = ImageView(call.id, str(path))
    await call.journal.start(item)
    return ToolOutput(str(path), item=item, images=(image,))


VIEW_IMAGE = Tool("view_image", "Look at a local image file.", ViewImage, _view_image)


def _readable(call: Call, name: str) -> tuple[Path, Path]:
    """The file's path for commands, and for triode. They differ in the session's own /tmp."""
    path = resolved(as_spelled_on_disk(call.locate(name)))
    real = in_private_tmp(path, call.permissions) or path
    if not (call.permissions.can_read(path) and call.permissions.can_read(real)):
        raise Declined(hidden_from_tools(path, call.permissions, call.may_escalate))
    if any(map(real.is_relative_to, _OF_THIS_PROCESS)) and not call.permissions.can_write(real):
        raise TriodeError(f"Use a command to read {path}.")
    return path, real
