"""Opens a picture as people see it: upright, in RGB, and on white where it is transparent."""

import base64
import io

from PIL import Image, ImageOps

from workbench.core import WorkbenchError

MAX_PIXELS, MAX_BYTES = 64_000_000, 200_000_000
FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "AVIF", "PPM")
THUMBNAIL = 96


class Unreadable(WorkbenchError):
    """The file is damaged, or is in a format that Pillow lacks."""


def decode(name: str, content: bytes, at_least: int | None = None) -> Image.Image:
    """Return the picture. With `at_least`, a JPEG may come as small as that, which is much quicker."""
    too_large = WorkbenchError(f"{name} has more than {MAX_PIXELS:,} pixels. Scale it down, or leave it out.")
    try:
        picture: Image.Image = Image.open(io.BytesIO(content), formats=FORMATS)
        if picture.width * picture.height > MAX_PIXELS:
            raise too_large
        if at_least:
            picture.draft("RGB", (at_least, at_least))
        ImageOps.exif_transpose(picture, in_place=True)
        if picture.mode.startswith("I"):  # 16 bits of grey, which a plain conversion would clip to white
            picture = picture.convert("I").point(lambda value: value / 257)
        if picture.has_transparency_data:
            picture = Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture.convert("RGBA"))
        return picture.convert("RGB")
    except Image.DecompressionBombError:
        raise too_large from None
    except (OSError, ValueError, SyntaxError, EOFError):
        raise Unreadable(f"{name} cannot be read as a picture. Save it again as JPEG or PNG.") from None


def thumbnail(name: str, content: bytes) -> str:
    """Return a small JPEG of the picture, in base64."""
    ImageOps.contain(decode(name, content, THUMBNAIL), (THUMBNAIL, THUMBNAIL)).save(file := io.BytesIO(), "JPEG")
    return base64.b64encode(file.getvalue()).decode()
