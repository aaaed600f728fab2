import base64
import io

import pytest
from PIL import ExifTags, Image

from tests.support.embedded import drive
from tests.support.model import call
from triode.actors.system.images import image_from
from triode.pipeline.errors import TriodeError
from triode.pipeline.protocol import requests
from triode.pipeline.protocol.items import ImageInput, LocalImageInput

WHITE, BLACK, GREY = (255,) * 3, (0,) * 3, (128,) * 3


def halves(mode, left, right, kind="PNG", **options):
    image = Image.new(mode, (32, 16), right)
    image.paste(Image.new(mode, (16, 16), left))
    image.save(saved := io.BytesIO(), kind, **options)
    return saved.getvalue()


def upside_down():
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 3
    return halves("RGB", WHITE, BLACK, "JPEG", exif=exif)


CASES = {
    "16 bits": (halves("I;16", 0, 2**15), BLACK, GREY),
    "floats": (halves("F", 1.0, 0.5, "TIFF"), WHITE, GREY),
    "32 bits": (halves("I", 10**6, 10**6 // 2, "TIFF"), WHITE, GREY),
    "CMYK": (halves("CMYK", (0, 255, 255, 0), (0,) * 4, "JPEG"), (255, 0, 0), WHITE),
    "Lab": (halves("LAB", (255, 128, 128), (0, 128, 128), "TIFF"), WHITE, BLACK),
    "black on nothing": (halves("RGBA", (0, 0, 0, 255), (0,) * 4), BLACK, WHITE),
    "white on nothing": (halves("LA", (255, 255), (255, 0)), WHITE, (105,) * 3),
    "a transparent shade": (halves("L", 128, 0, transparency=0), GREY, WHITE),
    "turned": (upside_down(), BLACK, WHITE),
}


@pytest.mark.parametrize("case", CASES)
async def test_the_raw_pixels_that_are_sent_are_what_a_viewer_shows(case):
    data, left, right = CASES[case]
    sent = Image.open(io.BytesIO(base64.b64decode((await image_from(data, "")).url.split(",")[1])))
    assert sent.mode == "RGB"
    assert sent.getpixel((4, 8)) + sent.getpixel((28, 8)) == pytest.approx(left + right, abs=4)


@pytest.mark.parametrize("kind", ["PNG", "AVIF"])
async def test_a_damaged_image_is_refused_by_name(kind):
    with pytest.raises(TriodeError, match="photo is not a readable image"):
        await image_from(halves("RGB", WHITE, BLACK, kind)[:-30] + bytes(30), "photo")


async def test_every_way_in_prepares_the_image_and_takes_the_plain_spelling(harness, model):
    data = CASES["black on nothing"][0]
    (harness.work / "Capture d’e\u0301cran 9.41\u202fAM.png").write_bytes(data)
    plain = "Capture d'écran 9.41 AM.png"
    pasted = ImageInput(f"data:image/png;base64,{base64.b64encode(data).decode()}")
    model.script(call("view_image", path=plain), "Seen.")
    async with drive(harness) as thread:
        await thread.call(requests.TurnStart(thread.id, input=(LocalImageInput(plain), pasted)))
        await thread.end()
    assert model.requests[-1].images == [(await image_from(data, "")).url] * 3
