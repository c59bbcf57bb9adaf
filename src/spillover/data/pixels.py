"""One image: a file or array becomes upright 8-bit RGB, at the size of a study."""

import io
import re
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps
from pydantic import AfterValidator

from spillover.errors import SpilloverError, first_line

PIXEL_LIMIT = 80_000_000
SUFFIXES = {
    ".bmp", ".gif", ".jfif", ".jpe", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff",
    ".webp", ".avif", ".heic", ".heif",
}  # fmt: skip

Pixels = NDArray[Any]
Stored = Path | bytes | Pixels | Image.Image
FITTING = re.compile(r"(crop|squash)(?:,fraction=(1|[01]?\.\d+))?(?:,filter=(bicubic|bilinear))?")


class Fitting(NamedTuple):
    """How a photograph reaches a size. As text, it is the setting `resize`."""

    mode: str = "crop"
    fraction: float = 1.0
    """Of each side, around the centre."""
    filter: str = "bicubic"

    @classmethod
    def parse(cls, text: str) -> "Fitting":
        found = FITTING.fullmatch(text.replace(" ", ""))
        if found is None or not 0.1 <= float(found[2] or 1) <= 1:
            raise SpilloverError(
                f"'{text}' is no way to resize. Give crop or squash, then if needed a fraction "
                "from 0.1 to 1 and a filter, as in crop,fraction=0.875,filter=bilinear."
            )
        return cls(found[1], float(found[2] or 1), found[3] or "bicubic")

    def __str__(self) -> str:
        fraction = f",fraction={self.fraction:g}" if self.fraction < 1 else ""
        return self.mode + fraction + (f",filter={self.filter}" if self.filter != "bicubic" else "")


Resize = Annotated[str, AfterValidator(lambda text: str(Fitting.parse(text)))]


class CorruptImageError(SpilloverError):
    pass


def decode(stored: Stored, name: str, keep_floats: bool = False) -> Pixels:
    """Height x width x 3. Floats are rounded to 8 bits unless they must stay untouched."""
    if isinstance(stored, np.ndarray):
        return _from_array(stored, name, keep_floats)
    if isinstance(stored, Image.Image):
        check_shape((stored.height, stored.width), name)
        return _from_image(stored, name)
    name = str(stored) if isinstance(stored, Path) else name
    try:
        with Image.open(stored if isinstance(stored, Path) else io.BytesIO(stored)) as image:
            check_shape((image.height, image.width), name)
            ImageOps.exif_transpose(image, in_place=True)
            return _from_image(image, name)
    except Image.DecompressionBombError:
        raise _too_large(name) from None
    except SpilloverError:
        raise
    except (OSError, SyntaxError, ValueError, EOFError) as error:
        raise CorruptImageError(
            f"Cannot read the image {name}: {first_line(error)}. "
            "Replace it, or pass --skip-corrupt."
        ) from None


def _too_large(name: str) -> SpilloverError:
    return SpilloverError(f"{name} is past the limit of {PIXEL_LIMIT:,} pixels. Shrink it.")


def check_shape(shape: tuple[int, ...], name: str) -> None:
    """Needs no pixels, so that a reader can refuse an image before it spends memory on it."""
    sides = shape[1:] if _channels_first(shape) else shape[:2]
    is_image = len(shape) == 2 or _channels_first(shape) or shape[2:] in {(1,), (3,)}
    if not is_image or not all(sides):
        raise SpilloverError(f"{name} has shape {shape}, which is not a grey or RGB image.")
    if sides[0] * sides[1] > PIXEL_LIMIT:
        raise _too_large(name)


def _channels_first(shape: tuple[int, ...]) -> bool:
    return len(shape) == 3 and shape[0] in {1, 3} and shape[2] not in {1, 3}


def _from_image(image: Image.Image, name: str) -> Pixels:
    # Pillow's own conversion clips 16-bit and float images instead of scaling them.
    if image.mode.startswith("I"):
        deep = np.asarray(image)
        if deep.min() < 0 or deep.max() > 65535:
            raise SpilloverError(f"{name} has 32-bit pixels. Save it with 8 or 16 bits.")
        return _from_array(deep.astype(np.uint16), name)
    if image.mode == "F":
        return _from_array(np.asarray(image), name)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return np.asarray(image if image.mode == "RGB" else image.convert("RGB"))


def _from_array(array: Pixels, name: str, keep_floats: bool = False) -> Pixels:
    check_shape(array.shape, name)
    if array.dtype.kind not in "buif":
        raise SpilloverError(f"{name} holds {array.dtype}, not pixels.")
    array = array.transpose(1, 2, 0) if _channels_first(array.shape) else np.atleast_3d(array)
    if array.dtype == np.bool_:
        array = array * np.uint8(255)
    elif array.dtype == np.uint16:
        array = (array.astype(np.uint32) + 128) // 257
    elif array.dtype != np.uint8:
        is_float = array.dtype.kind == "f"
        if not (array.min() >= -1e-5 and array.max() <= (1 + 1e-5 if is_float else 255)):
            raise SpilloverError(
                f"{name} has values from {array.min():.3g} to {array.max():.3g}. Give uint8 "
                "pixels or floats in [0,1], not normalised: the model normalises them itself."
            )
        if is_float and keep_floats:
            return np.repeat(array.clip(0, 1), 3 // array.shape[2], axis=2).astype(np.float32)
        array = np.rint(array.astype(np.float32) * 255) if is_float else array
    return np.repeat(array.astype(np.uint8, copy=False), 3 // array.shape[2], axis=2)


def fit(pixels: Pixels, size: tuple[int, int], resize: Resize) -> Pixels:
    """Shorter side to the size and centre crop, or squash. An image that fits is untouched."""
    if pixels.shape[:2] == size:
        return pixels
    image, target = Image.fromarray(pixels), size[::-1]
    if resize != "crop":
        return _scale_and_crop(image, target, Fitting.parse(resize))
    top, left = (pixels.shape[0] - size[0]) // 2, (pixels.shape[1] - size[1]) // 2
    if min(pixels.shape[0] - size[0], pixels.shape[1] - size[1]) == 0:
        return pixels[top : top + size[0], left : left + size[1]]
    return np.asarray(ImageOps.fit(image, target, Image.Resampling.BICUBIC))


def _scale_and_crop(image: Image.Image, target: tuple[int, int], fitting: Fitting) -> Pixels:
    """With the rounding of torchvision's Resize and CenterCrop, which published figures use."""
    sides, wanted = np.array(image.size), np.array(target)
    scaled = (wanted / fitting.fraction).astype(int)
    if fitting.mode == "crop":
        tightest = (scaled / sides).argmax()
        scaled = sides * scaled[tightest] // sides[tightest]
    if scaled.prod() > PIXEL_LIMIT:
        raise _too_large(f"Once scaled, an image of {image.width}x{image.height}")
    left, top = np.rint((scaled - wanted) / 2).astype(int).tolist()
    image = image.resize(scaled.tolist(), Image.Resampling[fitting.filter.upper()])
    return np.asarray(image.crop((left, top, left + target[0], top + target[1])))


def encode(pixels: Pixels, jpeg_quality: int | None = None) -> bytes:
    """Lossless PNG, unless a JPEG quality is asked for."""
    buffer = io.BytesIO()
    if jpeg_quality is None:
        Image.fromarray(pixels).save(buffer, "PNG", compress_level=1)
    else:
        Image.fromarray(pixels).save(buffer, "JPEG", quality=jpeg_quality)
    return buffer.getvalue()
