"""Image files as a model takes them."""

import base64
import io
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

import trio

from triode.pipeline.errors import TriodeError
from triode.pipeline.history import Image

if TYPE_CHECKING:
    from PIL.Image import Image as Picture

MAX_FILE_BYTES = 50 * 2**20
_MAX_SIDE = 2000
_MAX_SENT_BYTES = 3 * 2**20  # Under the strictest provider's limit, after base64.
_SENT_FORMATS = ("PNG", "JPEG", "WEBP")
_FORMATS = (*_SENT_FORMATS, "GIF", "BMP", "TIFF", "AVIF", "ICO")
_NEARLY_WHITE = 230


async def load_image(path: Path) -> Image:
    if not path.is_file():
        raise TriodeError(f"there is no image file at {path}")
    if path.stat().st_size > MAX_FILE_BYTES:
        raise TriodeError(f"the image {path} is larger than {MAX_FILE_BYTES >> 20} MB")
    try:
        data = await trio.Path(path).read_bytes()
    except OSError as error:
        raise TriodeError(f"{path} is not a readable image: {error.strerror}") from None
    return await image_from(data, str(path))


async def image_from(data: bytes, name: str) -> Image:
    """The image as a viewer shows it, scaled down if it is larger than providers accept."""
    kind, sent = await trio.to_thread.run_sync(_encode, data, name, abandon_on_cancel=True)
    return Image(f"data:image/{kind.lower()};base64,{base64.b64encode(sent).decode()}")


def _encode(data: bytes, name: str) -> tuple[str, bytes]:
    """Always decodes it, since one broken image in history would fail every later request."""
    from PIL import Image as Pillow
    from PIL import UnidentifiedImageError

    try:
        with Pillow.open(io.BytesIO(data), formats=_FORMATS) as image:
            image.load()
            shown = _as_displayed(image)
    except (OSError, ValueError, SyntaxError, RuntimeError, Pillow.DecompressionBombError) as error:
        cause = "unknown format" if isinstance(error, UnidentifiedImageError) else error
        raise TriodeError(f"{name} is not a readable image: {cause}") from None
    is_small = max(image.size) <= _MAX_SIDE and len(data) <= _MAX_SENT_BYTES
    is_still = not getattr(image, "is_animated", False)
    if shown is image and is_small and is_still and image.format in _SENT_FORMATS:
        return image.format, data
    shown = shown.convert("RGB")
    shown.info.clear()
    shown.thumbnail((_MAX_SIDE, _MAX_SIDE))
    if image.format not in ("JPEG", "MPO"):
        shown.save(png := io.BytesIO(), "PNG")
        if png.tell() <= _MAX_SENT_BYTES:
            return "PNG", png.getvalue()
    shown.save(jpeg := io.BytesIO(), "JPEG", quality=85)
    return "JPEG", jpeg.getvalue()


def _as_displayed(image: "Picture") -> "Picture":
    """Upright, opaque and in 8-bit sRGB, since a provider may read nothing but the raw pixels.

    It returns `image` itself if that needs no change.
    """
    from PIL import ExifTags, ImageOps

    if image.getexif().get(ExifTags.Base.Orientation, 1) != 1:
        image = ImageOps.exif_transpose(image)
    if image.mode.startswith(("I", "F")):
        image = _in_eight_bits(image)
    alpha = image.convert("RGBA").getchannel("A") if image.has_transparency_data else None
    image = _in_srgb(image)
    return _on_background(image, alpha) if alpha and alpha.getextrema() != (255, 255) else image


def _in_eight_bits(image: "Picture") -> "Picture":
    """Pillow's own conversion clips at 255, which leaves most such images white or black."""
    values = image.convert("F")
    low, high = (end for end in values.getextrema() if not isinstance(end, tuple))
    # Only 16-bit images have a fixed range. The others are stretched to fit.
    low, high = (0, 65535) if image.mode.startswith("I;16") else (min(low, 0), max(high, 1))
    return values.point(lambda value: (value - low) * (255 / (high - low))).convert("L")


def _in_srgb(image: "Picture") -> "Picture":
    if (embedded := image.info.get("icc_profile")) or image.mode == "LAB":
        from PIL import ImageCms

        with suppress(OSError, ImageCms.PyCMSError):  # Viewers pass over a damaged profile too.
            profile = io.BytesIO(embedded) if embedded else ImageCms.createProfile("LAB")
            source = ImageCms.ImageCmsProfile(profile)
            if "sRGB" not in ImageCms.getProfileDescription(source):
                colours = image if image.mode in ("CMYK", "LAB", "L") else image.convert("RGB")
                srgb = ImageCms.createProfile("sRGB")
                image = ImageCms.profileToProfile(colours, source, srgb, outputMode="RGB") or image
    return image if image.mode in ("1", "L", "P", "RGB", "RGBA") else image.convert("RGB")


def _on_background(image: "Picture", alpha: "Picture") -> "Picture":
    """The background is white, unless all that is drawn would then vanish, as a white logo does."""
    from PIL import Image as Pillow

    colours = image.convert("RGBA").convert("RGB")
    shades = colours.convert("L").histogram(mask=alpha)
    is_light = any(shades) and not any(shades[:_NEARLY_WHITE])
    background = Pillow.new("RGB", image.size, "dimgray" if is_light else "white")
    return Pillow.composite(colours, background, alpha)
