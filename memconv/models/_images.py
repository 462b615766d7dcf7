"""Image files and arrays, brought to one size and one number of channels."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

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


def open_image(path: Path, at_least: int | None = None) -> Image.Image:
    """The picture in a file as a viewer shows it: upright, on white, in 8-bit grey or RGB.

    With `at_least`, a JPEG may be decoded at a smaller scale that leaves each side that long.
    """
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise ValueError(f"larger than the limit of {MAX_FILE_BYTES // 10**9} GB")
        with Image.open(path, formats=_FORMATS) as image:
            if at_least:
                image.draft(None, (at_least, at_least))
            return _flatten(ImageOps.exif_transpose(image))
    except UnidentifiedImageError:
        raise UnreadableError(f"{path}: damaged, or not an image in one of {', '.join(_FORMATS)}") from None
    except Exception as error:  # Pillow's decoders raise errors of many types.
        raise UnreadableError(f"{path}: cannot read the image: {getattr(error, 'strerror', None) or error}") from error


def _flatten(image: Image.Image) -> Image.Image:
    if image.mode.startswith(("I", "F")):  # Pillow's own conversion clips these at 255.
        values = np.asarray(image, np.float32)
        white = 1 if image.mode == "F" else 65535
        if not (values.min() >= 0 and values.max() <= white):
            raise ValueError(f"its values run from {values.min():g} to {values.max():g}, outside 0 to {white}")
        return Image.fromarray(np.rint(values * (255 / white)).astype(np.uint8))
    mode = "L" if image.mode in ("1", "L", "LA") else "RGB"
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert(mode)


def _fit(image: Image.Image, shape: Shape) -> np.ndarray:
    """Scale the image until it covers `shape`, and keep its centre."""
    return np.asarray(ImageOps.fit(image, (shape[1], shape[0]), Image.Resampling.BILINEAR))


def read_image(path: Path, shape: Shape) -> np.ndarray:
    """The picture in a file as uint8 of `shape`, which is (height, width, channels)."""
    if shape[2] not in _MODES:
        raise UnreadableError(f"{path}: an image file gives 1 or 3 channels, but {shape[2]} are needed")
    image = open_image(path, at_least=2 * max(shape[:2]))
    return _fit(image.convert(_MODES[shape[2]]), shape).reshape(shape)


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
