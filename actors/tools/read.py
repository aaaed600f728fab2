"""`read_file` and `view_image`. The model sees only files that a command could have read too."""

from pathlib import Path

import trio
from msgspec import Struct
from msgspec.structs import replace

from triode.actors.config.secrets import Secrets
from triode.actors.patching.files import File, read_entry
from triode.actors.sandbox import Sandbox
from triode.actors.sandbox.denials import hidden_from_tools
from triode.actors.sandbox.folder import in_private_tmp
from triode.actors.system.files import as_spelled_on_disk, resolved
from triode.actors.system.images import image_from, load_image
from triode.actors.tools.approvals import Declined
from triode.actors.tools.tool import Call, Tool, ToolOutput, run_shown
from triode.pipeline.errors import TriodeError
from triode.pipeline.protocol.items import ImageView
from triode.pipeline.reading import ReadFile, excerpt

VIEW_IMAGE = "view_image"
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
    """The tools that read files, bound to one session."""

    def __init__(self, secrets: Secrets, sandbox: Sandbox) -> None:
        self._secrets = secrets
        self._sandbox = sandbox
        self.view_image = Tool(VIEW_IMAGE, "Look at a local image file.", ViewImage, self._view)

    def tool(self, sees_images: bool) -> Tool:
        description = _READ_FILE.format(", or an image" if sees_images else "")
        return Tool("read_file", description, ReadFile, self._read_file)

    async def _read_file(self, call: Call, arguments: ReadFile) -> ToolOutput:
        if arguments.file_path.lower().endswith(_IMAGES):
            return await self._view(call, ViewImage(arguments.file_path))

        async def read() -> str:
            path, real = _readable(call, arguments.file_path)
            async with call.acting(may_write=False):
                data = await self._content(call, path, real)
                await self._secrets.refresh(str(path))
                asked = data, arguments, self._secrets.redactor, call.output_limit
                return await trio.to_thread.run_sync(excerpt, *asked, abandon_on_cancel=True)

        shown = replace(arguments, file_path=str(call.cwd / arguments.file_path))
        return await run_shown(call, "read_file", shown, read)

    async def _view(self, call: Call, arguments: ViewImage) -> ToolOutput:
        path, real = _readable(call, arguments.path)
        async with call.acting(may_write=False):
            if real:
                image = await load_image(real)
            else:
                image = await image_from(await self._content(call, path, real), str(path))
        item = ImageView(call.id, str(path))
        await call.journal.start(item)
        return ToolOutput(str(path), item=item, images=(image,))

    async def _content(self, call: Call, path: Path, real: Path | None) -> bytes:
        if real:
            entry = await trio.to_thread.run_sync(read_entry, real, abandon_on_cancel=True)
        else:
            from triode.actors.sandbox.files import SandboxFiles

            entry = await SandboxFiles(self._sandbox, call.permissions).read(path)
        if not isinstance(entry, File):
            raise TriodeError(f"There is no file {path}.")
        return entry.data


def _readable(call: Call, name: str) -> tuple[Path, Path | None]:
    """The file's path for commands, and for triode, which has none for a container image's file."""
    if call.permissions.is_in_image(path := call.locate(name)):
        return path, None
    path = resolved(as_spelled_on_disk(path))
    real = in_private_tmp(path, call.permissions) or path
    if not (call.permissions.can_read(path) and call.permissions.can_read(real)):
        raise Declined(hidden_from_tools(path, call.permissions, call.may_escalate))
    if any(map(real.is_relative_to, _OF_THIS_PROCESS)) and not call.permissions.can_write(real):
        raise TriodeError(f"Use a command to read {path}. This tool cannot read /proc or /dev.")
    return path, real
