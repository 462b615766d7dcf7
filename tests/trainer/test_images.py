import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from memconv.models import Preprocessing, UnreadableError
from memconv.models._images import conform, read_image

GREY = np.arange(0, 240, 10, dtype=np.uint8).reshape(4, 6)
RGB = np.stack([GREY, GREY[::-1], 255 - GREY], axis=-1)


def read(tmp_path, image, name="a.png", shape=(4, 6, 3), **options):
    image.save(tmp_path / name, **options)
    return read_image(tmp_path / name, shape)


@pytest.mark.parametrize(
    ("image", "name"),
    [
        (Image.fromarray(GREY), "grey.png"),
        (Image.fromarray(GREY).convert("LA"), "alpha.png"),
        (Image.fromarray(GREY.astype(np.uint16) * 257), "deep.png"),
        (Image.fromarray(GREY.astype(np.uint16) * 257), "deep.pgm"),
        (Image.fromarray((GREY.astype(np.uint16) * 257).astype(">u2")), "big-endian.tif"),
        (Image.fromarray(GREY.astype(np.float32) / 255), "float.TIFF"),
    ],
)
def test_grey_images_of_any_depth(tmp_path, image, name):
    np.testing.assert_allclose(read(tmp_path, image, name), np.dstack([GREY] * 3), rtol=1e-6)


@pytest.mark.parametrize(("mode", "name"), [("RGBA", "a.png"), ("P", "a.png"), ("P", "a.gif"), ("CMYK", "a.tif")])
def test_colour_modes(tmp_path, mode, name):
    image = Image.fromarray(RGB).convert(mode, palette=Image.Palette.ADAPTIVE)
    np.testing.assert_array_equal(read(tmp_path, image, name), RGB)


def test_what_is_transparent_is_white(tmp_path):
    assert (read(tmp_path, Image.new("RGBA", (6, 4), (9, 9, 9, 0))) == 255).all()
    assert (read(tmp_path, Image.new("P", (6, 4), 0), transparency=0) == 255).all()


def test_exif_rotation(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6  # To be turned clockwise for viewing.
    np.testing.assert_array_equal(read(tmp_path, Image.fromarray(np.rot90(RGB)), exif=exif), RGB)


def test_other_sizes_keep_the_centre_without_stretching(tmp_path):
    wide = np.pad(np.full((40, 60), 200, np.uint8), ((0, 0), (30, 30)))
    assert np.abs(read(tmp_path, Image.fromarray(wide), "a.jpg", (4, 4, 1)).astype(int) - 200).max() <= 2


def test_arrays_are_conformed_as_files_are(tmp_path):
    from_file = read(tmp_path, Image.fromarray(RGB), shape=(3, 3, 1))
    np.testing.assert_allclose(conform(RGB[None], (3, 3, 1))[0], from_file, atol=1)
    np.testing.assert_array_equal(conform(GREY[None, ..., None], (4, 6, 3))[0], np.dstack([GREY] * 3))


def test_damaged_and_oversized_files_are_named(tmp_path):
    noise = np.random.default_rng(0).integers(0, 255, (64, 64), np.uint8)
    Image.fromarray(noise).save(tmp_path / "whole.png")
    whole = (tmp_path / "whole.png").read_bytes()
    header = b"IHDR" + struct.pack(">II", 50_000, 50_000) + whole[24:29]
    huge = whole[:12] + header + struct.pack(">I", zlib.crc32(header)) + whole[33:]
    cases = {"cut": (whole[:2000], "truncated"), "empty": (b"", "not an image"), "huge": (huge, "exceeds limit")}
    for name, (content, cause) in cases.items():
        (tmp_path / f"{name}.png").write_bytes(content)
        with pytest.raises(UnreadableError, match=f"{name}.png: .*{cause}"):
            read_image(tmp_path / f"{name}.png", (4, 4, 1))


def test_files_arrive_in_the_units_of_the_training_data(tmp_path):
    preprocessing = Preprocessing(shape=(4, 6, 1), white=16, mean=(8,), std=(4,))
    Image.fromarray(GREY).save(tmp_path / "a.png")
    expected = GREY[None, ..., None] / 255 * 16
    np.testing.assert_allclose(preprocessing.read(tmp_path / "a.png"), expected, rtol=1e-6)
    for array in (expected, expected[0], expected[..., 0], expected[0, ..., 0]):
        np.save(tmp_path / "a.npy", array)
        np.testing.assert_allclose(preprocessing.read(tmp_path / "a.npy"), expected, rtol=1e-6)
    np.testing.assert_allclose(preprocessing.normalize(expected), (expected - 8) / 4, atol=1e-6)
