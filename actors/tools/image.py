"""`view_image`: shows the model a local image, if a command could have read it too."""

from msgspec import Struct

from triode.actors.system.images import load_image
from triode.actors.tools.tool import Call, Declined, Tool, ToolOutput
from triode.pipeline.protocol.items import ImageView


class ViewImage(Struct, frozen=True):
    path: str


async def _view_image(call: Call, arguments: ViewImage) -> ToolOutput:
    path = call.locate(arguments.path)
    if not call.permissions.can_read(path):
        raise Declined(f"The sandbox does not allow reading {path}.")
    async with call.acting(may_write=False):
        image = await load_image(path)
    item = ImageView(call.id, str(path))
    await call.journal.start(item)
    return ToolOutput(str(path), item=item, images=(image,))


VIEW_IMAGE = Tool("view_image", "Look at a local image file.", ViewImage, _view_image)
