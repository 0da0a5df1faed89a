"""Opens a picture as people see it: upright, in RGB, and on white where it is transparent."""

import base64
import io

import pillow_heif
from PIL import Image, ImageOps

from workbench.core import WorkbenchError
from workbench.inputs.reader import Unreadable
from workbench.read_input import NoGreyScale, as_seen

MAX_PIXELS = 64_000_000
FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "AVIF", "HEIF", "PPM")
THUMBNAIL = 96

pillow_heif.register_heif_opener()


def decode(name: str, content: bytes, at_least: int | None = None) -> Image.Image:
    """Return the picture. With `at_least`, a JPEG may come as small as that, which is much quicker."""
    too_large = WorkbenchError(f"{name} has more than {MAX_PIXELS:,} pixels. Scale it down, or leave it out.")
    try:
        picture: Image.Image = Image.open(io.BytesIO(content), formats=FORMATS)
        if picture.width * picture.height > MAX_PIXELS:
            raise too_large
        if at_least:
            picture.draft("RGB", (at_least, at_least))
        return as_seen(picture)
    except NoGreyScale as error:
        raise Unreadable(f"{name} {error}") from None
    except Image.DecompressionBombError:
        raise too_large from None
    except (OSError, ValueError, SyntaxError, EOFError, RuntimeError):
        raise Unreadable(f"{name} cannot be read as a picture. Save it again as JPEG or PNG.") from None


def thumbnail(name: str, content: bytes) -> str:
    """Return a small JPEG of the picture, in base64."""
    file = io.BytesIO()
    ImageOps.contain(decode(name, content, THUMBNAIL), (THUMBNAIL, THUMBNAIL)).save(file, "JPEG")
    return base64.b64encode(file.getvalue()).decode()
