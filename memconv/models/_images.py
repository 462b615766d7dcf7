"""Image files and arrays, brought to one size and one number of channels."""

import contextlib
import re
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image, ImageFile, ImageOps, UnidentifiedImageError

from memconv.models._errors import UnreadableError

Shape = tuple[int, int, int]

SUFFIXES = frozenset({
    ".avif", ".bmp", ".gif", ".jfif", ".jpe", ".jpeg", ".jpg", ".pbm", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp",
})  # fmt: skip
MAX_FILE_BYTES = 2_000_000_000
# Pillow can also hand a file to another program, such as Ghostscript. None of these formats does.
_FORMATS = ("JPEG", "PNG", "AVIF", "BMP", "GIF", "PPM", "TIFF", "WEBP")
_MODES = {1: "L", 3: "RGB"}
_LUMA = np.array([0.299, 0.587, 0.114], np.float32)
_OTHER_ORDER = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}
_WIDE_COLOUR = re.compile(r"[A-Za-z]+;16[BLN]")


@contextlib.contextmanager
def open_image(path: Path) -> Iterator[ImageFile.ImageFile]:
    """An image file whose header has been read. Whatever fails while it is open is blamed on the file."""
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise ValueError(f"larger than the limit of {MAX_FILE_BYTES // 10**9} GB")
        with Image.open(path, formats=_FORMATS) as image:
            yield image
    except UnreadableError:
        raise
    except UnidentifiedImageError:
        raise UnreadableError(f"{path}: damaged, or not an image in one of {', '.join(_FORMATS)}") from None
    except Exception as error:  # Pillow's decoders raise errors of many types.
        raise UnreadableError(f"{path}: cannot read the image: {getattr(error, 'strerror', None) or error}") from error


def _decoder_arguments(image: ImageFile.ImageFile) -> list[tuple]:
    """For each part of the file: how its samples are packed, and what else its decoder takes."""
    return [tile.args if isinstance(tile.args, tuple) else (tile.args,) for tile in image.tile]


def white_of(image: ImageFile.ImageFile) -> int:
    """The value of full light in a file that is not yet decoded: 255, 65,535, or 1 for floating point."""
    if image.mode.startswith(("I", "F")):
        return 1 if image.mode == "F" else 65535
    arguments = next(iter(_decoder_arguments(image)), ("",))
    is_wide_ppm = image.format == "PPM" and image.tile[0].codec_name == "ppm" and arguments[-1] > 255
    return 65535 if is_wide_ppm or _WIDE_COLOUR.fullmatch(str(arguments[0])) else 255


def is_grey(image: Image.Image) -> bool:
    return image.mode.startswith(("1", "L", "I", "F")) and image.mode != "LAB"


def _wide_colour(path: Path) -> np.ndarray:
    """Samples of 16 bits in several channels, upright and on white, from 0 to 255.

    Pillow unpacks only their high bytes. Told that the file has the other byte order, it unpacks the low ones.
    """
    halves, white = [], 65535
    for is_low in (False, True):
        with open_image(path) as image:
            for index, (packing, *others) in enumerate(_decoder_arguments(image)):
                tile = image.tile[index]
                if tile.codec_name == "ppm":
                    tile, packing, white, others = tile._replace(codec_name="raw"), "RGB;16B", others[-1], []
                if is_low:  # Grey with alpha has no other order, but its four bytes can be read as they lie.
                    packing = "RGBA" if packing == "LA;16B" else packing[:-1] + _OTHER_ORDER[packing[-1]]
                image.tile[index] = tile._replace(args=packing if image.format == "PNG" else (packing, *others))
            half = np.asarray(ImageOps.exif_transpose(image), np.float32)
        halves.append(half[..., [1, 1, 1, 3]] if packing == "RGBA" else half)
    values = (256 * halves[0] + halves[1]) * (255 / white)
    if image.mode == "CMYK":
        return (255 - values[..., :3]) * (1 - values[..., 3:] / 255)
    return 255 - (255 - values[..., :3]) * (values[..., 3:] / 255) if image.mode == "RGBA" else values[..., :3]


def _wide_grey(image: Image.Image, white: int) -> np.ndarray:
    """From 0 to 255. Pillow's own conversion would clip at 255."""
    values = np.asarray(image, np.float32)
    if not (values.min() >= 0 and values.max() <= white):
        raise ValueError(f"its values run from {values.min():g} to {values.max():g}, outside 0 to {white}")
    return values * (255 / white)


def _fit(image: Image.Image, shape: Shape) -> np.ndarray:
    """Scale the image until it covers `shape`, and keep its centre."""
    return np.asarray(ImageOps.fit(image, (shape[1], shape[0]), Image.Resampling.BILINEAR))


def read_image(path: Path, shape: Shape, *, eight_bits: bool = False) -> np.ndarray:
    """The picture in a file as a viewer shows it, upright and on white, in `shape` and from 0 to 255.

    It is uint8, or float32 if the file has more than 8 bits and `eight_bits` is not set.
    """
    if shape[2] not in _MODES:
        raise UnreadableError(f"{path}: an image file gives 1 or 3 channels, but {shape[2]} are needed")
    with open_image(path) as file:
        white = white_of(file)
        if white != 255 and not is_grey(file) and not eight_bits:
            return conform(_wide_colour(path)[None], shape)[0]
        file.draft(None, (2 * max(shape[:2]),) * 2)  # A JPEG is decoded at a smaller scale.
        image = ImageOps.exif_transpose(file)
        if white != 255 and is_grey(image):
            values = _wide_grey(image, white)
            if not eight_bits:
                return conform(values[None, ..., None], shape)[0]
            image = Image.fromarray(np.rint(values).astype(np.uint8))
        mode = "L" if is_grey(image) else "RGB"
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        image = image.convert(mode).convert(_MODES[shape[2]])
    return _fit(image, shape).reshape(shape)


def conform(images: np.ndarray, shape: Shape) -> np.ndarray:
    """A batch of (count, height, width, channels), scaled, cropped and recoloured to `shape`, in its own type."""
    if images.shape[1:] == shape:
        return images
    channels = images.shape[-1]
    if channels != shape[2] and {channels, shape[2]} != {1, 3}:
        raise ValueError(f"images of {channels} channels cannot be turned into {shape[2]}")
    result = np.empty((len(images), *shape), images.dtype)
    for index, image in enumerate(images):
        planes = np.moveaxis(image.astype(np.float32), -1, 0)
        if channels > shape[2]:
            planes = np.tensordot(_LUMA, planes, 1)[None]
        fitted = np.stack([_fit(Image.fromarray(plane), shape) for plane in planes], axis=-1)
        result[index] = fitted if images.dtype.kind == "f" else np.rint(fitted)
    return result
