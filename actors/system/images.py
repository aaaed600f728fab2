"""Image files as a model takes them."""

import base64
import io
from pathlib import Path

import trio

from triode.pipeline.errors import TriodeError
from triode.pipeline.history import Image

MAX_FILE_BYTES = 50 * 2**20
_MAX_SIDE = 2000
_MAX_SENT_BYTES = 3 * 2**20  # Under the strictest provider's limit, after base64.
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF")


async def load_image(path: Path) -> Image:
    """Reads the file, and scales it down if it is larger than providers accept."""
    if not path.is_file():
        raise TriodeError(f"there is no image file at {path}")
    if path.stat().st_size > MAX_FILE_BYTES:
        raise TriodeError(f"the image {path} is larger than {MAX_FILE_BYTES >> 20} MB")
    kind, data = await trio.to_thread.run_sync(_encode, path, abandon_on_cancel=True)
    return Image(f"data:image/{kind.lower()};base64,{base64.b64encode(data).decode()}")


def _encode(path: Path) -> tuple[str, bytes]:
    """Always decodes it, since one broken image in history would fail every later request."""
    from PIL import Image as Pillow
    from PIL import ImageOps, UnidentifiedImageError

    try:
        data = path.read_bytes()
        with Pillow.open(io.BytesIO(data), formats=_FORMATS) as image:
            image.load()
            small = max(image.size) <= _MAX_SIDE and len(data) <= _MAX_SENT_BYTES
            if small and image.format in ("PNG", "JPEG", "WEBP"):
                return image.format, data
            upright = ImageOps.exif_transpose(image).convert("RGBA")
    except (OSError, ValueError, SyntaxError, Pillow.DecompressionBombError) as error:
        cause = "unknown format" if isinstance(error, UnidentifiedImageError) else error
        raise TriodeError(f"{path} is not a readable image: {cause}") from None
    upright.thumbnail((_MAX_SIDE, _MAX_SIDE))
    upright.save(png := io.BytesIO(), "PNG")
    if png.tell() <= _MAX_SENT_BYTES:
        return "PNG", png.getvalue()
    upright.convert("RGB").save(jpeg := io.BytesIO(), "JPEG", quality=85)
    return "JPEG", jpeg.getvalue()
