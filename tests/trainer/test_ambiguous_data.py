"""A file gives the result of a clean one, or a message that names the setting that settles it."""

import struct
import zlib

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from trainer.helpers import shades, write_folder

from memconv.models import Preprocessing, UnreadableError
from memconv.models._images import read_image
from memconv.models._run_format import RunRecord
from train.config import Config
from train.data.class_names import parse_class_names
from train.data.dataset import open_dataset, open_for_scoring
from train.data.survey import find_repeated, survey
from train.errors import UserError

X, Y = shades(30)
X_TEST, Y_TEST = shades(9, seed=1)
NAMES = np.array(["cat", "dog", "emu"])


def config(path, **keys):
    return Config().replace(data={"path": str(path), **keys})


def npz(path, **arrays):
    np.savez(path, **arrays)
    return path.with_suffix(".npz")


def trained(path, **keys):
    """The record of a run on these data, and its digests."""
    data = open_dataset(config(path, **keys)).decoded()
    found = survey(data)
    facts = {"class_names": data.class_names, "first_label": data.first_label, "preprocessing": found.preprocessing}
    return RunRecord(config={}, versions={}, trained_on="-", data_fingerprint=data.fingerprint, **facts), found[1]


@pytest.mark.parametrize(
    ("train", "test"),
    [
        ("training_set/{}", "test_set/{}"),
        ("seg_train/seg_train/{}", "seg_test/seg_test/{}"),
        ("archive/TrainData/{}", "archive/ValData/{}"),
        ("Train Images/{}", "dev/{}"),
        ("train2017/{}", "val2017/{}"),
        ("{}/train", "{}/test"),
    ],
)
def test_splits_under_other_names(tmp_path, train, test):
    write_folder(tmp_path, X, map(train.format, NAMES[Y]))
    write_folder(tmp_path, X_TEST, map(test.format, NAMES[Y_TEST]))
    data = open_dataset(config(tmp_path))
    assert (data.class_names, len(data.train), len(data.test)) == (tuple(NAMES), 30, 9)


@pytest.mark.parametrize(("train", "test"), [("lernen", "prüfen"), ("train", "final"), ("train_1", "train_2")])
def test_folders_that_may_be_splits_or_classes(tmp_path, train, test):
    write_folder(tmp_path / train, X, NAMES[Y])
    write_folder(tmp_path / test, X_TEST, NAMES[Y_TEST])
    with pytest.raises(UserError, match=r"may be splits or classes.*data\.folders="):
        open_dataset(config(tmp_path))
    data = open_dataset(config(tmp_path, folders=(train, test)))
    assert (data.class_names, len(data.train), len(data.test)) == (tuple(NAMES), 30, 9)
    assert set(open_dataset(config(tmp_path, folders=".")).class_names) == {train, test}


def test_a_training_folder_is_never_taken_for_a_class_and_a_test_folder_never_dropped(tmp_path):
    write_folder(tmp_path / "training_set", X, NAMES[Y])
    write_folder(tmp_path, X_TEST, ["single_prediction"] * 9)
    with pytest.raises(UserError, match="may be splits or classes"):
        open_dataset(config(tmp_path))
    assert open_dataset(config(tmp_path, folders="training_set")).class_names == tuple(NAMES)
    write_folder(tmp_path / "test_set", X_TEST, np.char.add(NAMES, "s")[Y_TEST])
    with pytest.raises(UserError, match=r"'cats', which no training example has; did you mean 'cat'\?"):
        open_dataset(config(tmp_path))


def test_classes_may_sound_like_splits(tmp_path):
    write_folder(tmp_path, X, np.array(["bullet train/old", "test tube/glass", "cat"])[Y])
    assert open_dataset(config(tmp_path)).class_names == ("bullet train", "cat", "test tube")


@pytest.mark.parametrize("first", [0, 1])
@pytest.mark.parametrize("names", [{}, {"class_names": NAMES}])
@pytest.mark.parametrize("present", [[0, 1], [1, 2], [1]])
def test_a_label_keeps_its_meaning_in_a_file_that_lacks_classes(tmp_path, first, names, present):
    run, _ = trained(npz(tmp_path / "a", x=X, y=Y + first, **names))
    rows = np.isin(Y_TEST, present)
    for own_names in ({}, names):
        other = npz(tmp_path / "b", x=X_TEST[rows], y=Y_TEST[rows] + first, **own_names)
        assert open_for_scoring(config(other), run).test.labels.tolist() == Y_TEST[rows].tolist()
    write_folder(tmp_path / "c", X_TEST[rows], (Y_TEST[rows] + first).astype(str))
    assert open_for_scoring(config(tmp_path / "c"), run).test.labels.tolist() == sorted(Y_TEST[rows])


def test_labels_that_may_count_from_0_or_from_1(tmp_path):
    write_folder(tmp_path / "a", X, NAMES[Y])
    run, _ = trained(tmp_path / "a")
    other = npz(tmp_path / "b", x=X[:4], y=[1, 2, 1, 2])
    for read in (lambda **keys: open_for_scoring(config(other, **keys), run), lambda **k: named(other, **k)):
        with pytest.raises(UserError, match=r"data\.first_label=0 or"):
            read()
        assert [set(read(first_label=first).train.labels) for first in (0, 1)] == [{1, 2}, {0, 1}]
    run, _ = trained(npz(tmp_path / "c", x=X, y=Y + 1))
    with pytest.raises(UserError, match="has label 0, but 3 classes have labels 1 to 3"):
        open_for_scoring(config(npz(tmp_path / "d", x=X, y=Y)), run)


def named(path, **keys):
    return open_dataset(config(path, class_names=tuple(NAMES), classes=3, **keys))


@pytest.mark.parametrize("shape", [(6, 6, 2), (6, 6, 4), (6, 6, 13), (5, 7, 2), (5, 7, 4), (4, 4, 3)])
def test_channels_first_or_last(tmp_path, shape):
    images = np.random.default_rng(0).integers(0, 255, (30, *shape), np.uint8)
    for stored in (images, np.moveaxis(images, -1, 1)):
        data = open_dataset(config(npz(tmp_path / "a", x=stored, y=Y, x_test=stored, y_test=Y)))
        np.testing.assert_array_equal(data.train.images, images)


def test_a_shape_that_does_not_tell_its_channels(tmp_path):
    path = npz(tmp_path / "a", x=np.random.default_rng(0).random((30, 5, 6, 7)), y=Y)
    with pytest.raises(UserError, match=r"data\.layout=channels_last or data\.layout=channels_first"):
        open_dataset(config(path))
    assert open_dataset(config(path, layout="channels_first")).shape == (6, 7, 5)


SCALES = {"0 to 255": (0, 255), "0 to 1": (0, 1), "-1 to 1": (-1, 1), "16 bits": (0, 65535), "0 to 16": (0, 16)}


@pytest.mark.parametrize("own", SCALES.values(), ids=SCALES)
def test_arrays_in_other_units_are_refused_or_converted(tmp_path, own):
    def scaled(images, units):
        return units[0] + images / 255 * (units[1] - units[0])

    run, _ = trained(npz(tmp_path / "a", x=scaled(X, own), y=Y), range=own)
    for other in SCALES.values():
        images = scaled(X_TEST, other)
        np.save(tmp_path / "b.npy", images)
        both = config(npz(tmp_path / "c", x=scaled(X, own), y=Y, x_test=images, y_test=Y_TEST))
        converted = run.preprocessing.read(tmp_path / "b.npy", range=None if other == own else other)
        np.testing.assert_allclose(converted[..., 0], scaled(X_TEST, own), atol=1e-6 * own[1])
        if other != own:
            with pytest.raises(UnreadableError, match=r"units may differ.*--range="):
                run.preprocessing.read(tmp_path / "b.npy")
            with pytest.raises(UserError, match=r"units may differ.*data\.range="):
                open_for_scoring(both, run)
            with pytest.raises(UserError, match=r"units may differ.*data\.range="):
                open_dataset(both)


def test_an_array_to_predict_has_its_channels_anywhere(tmp_path):
    images = np.random.default_rng(0).integers(0, 255, (2, 5, 7, 3), np.uint8)
    preprocessing, path = Preprocessing(shape=(5, 7, 3), mean=(128,), std=(70,)), tmp_path / "a.npy"
    for stored, expected in ((np.moveaxis(images, -1, 1), images), (np.moveaxis(images[0], -1, 0), images[:1])):
        np.save(path, stored)
        np.testing.assert_array_equal(preprocessing.read(path), expected)
    np.save(path, images.reshape(2, -1))
    with pytest.raises(UnreadableError, match="flattened images"):
        preprocessing.read(path)


@pytest.mark.parametrize("labels", [NAMES[Y].tolist(), list(NAMES[Y]), Y.tolist(), list(Y + 1.0)])
def test_labels_as_python_objects(tmp_path, labels):
    objects = np.array(labels, object)
    data = open_dataset(config(npz(tmp_path / "a", x=X, y=objects, x_test=X, y_test=objects)))
    assert data.train.labels.tolist() == Y.tolist()
    objects[3] = None
    with pytest.raises(UserError, match=r"array y: it holds Python objects of the types NoneType and"):
        open_dataset(config(npz(tmp_path / "a", x=X, y=objects)))


def wide_png(values):
    def chunk(content):
        return struct.pack(">I", len(content) - 4) + content + struct.pack(">I", zlib.crc32(content))

    height, width, channels = values.shape
    header = struct.pack(">IIBBBBB", width, height, 16, {1: 0, 2: 4, 3: 2, 4: 6}[channels], 0, 0, 0)
    rows = zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in values))
    return b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR" + header) + chunk(b"IDAT" + rows) + chunk(b"IEND")


def wide_tiff(values, compression):
    pixels = values.astype("<u2").tobytes()
    pixels = zlib.compress(pixels) if compression == 8 else pixels
    tags = {256: 6, 257: 4, 258: 16, 259: compression, 262: 2, 273: 8, 277: 3, 278: 4, 279: len(pixels)}
    entries = b"".join(struct.pack("<HHII", tag, 4, 1, value) for tag, value in tags.items())
    return b"II*\0" + struct.pack("<I", 8 + len(pixels)) + pixels + struct.pack("<H", len(tags)) + entries + bytes(4)


FAINT = np.random.default_rng(0).integers(1000, 1200, (4, 6, 3))
OPAQUE = np.full((4, 6, 1), 65535)


@pytest.mark.parametrize(
    ("content", "values"),
    [
        (wide_png(FAINT[..., :1]), FAINT[..., :1]),
        (wide_png(np.dstack([FAINT[..., :1], OPAQUE])), FAINT[..., :1]),
        (wide_png(FAINT), FAINT),
        (wide_png(np.dstack([FAINT, OPAQUE])), FAINT),
        (wide_tiff(FAINT, 1), FAINT),
        (wide_tiff(FAINT, 8), FAINT),
        (b"P6 6 4 4095 " + FAINT.astype(">u2").tobytes(), FAINT * 65535 / 4095),
    ],
    ids=["grey", "grey alpha", "colour", "colour alpha", "TIFF", "zipped TIFF", "12-bit PPM"],
)
def test_all_16_bits_of_a_file_are_read(tmp_path, content, values):
    (tmp_path / "a").write_bytes(content)
    np.testing.assert_allclose(read_image(tmp_path / "a", values.shape) * 257, values, atol=0.02)


def test_a_faint_signal_reaches_the_network(tmp_path):
    faint = 1000 + X.astype(np.uint16) // 2
    write_folder(tmp_path, faint, NAMES[Y])
    run, _ = trained(tmp_path)
    inputs = run.preprocessing.normalize(run.preprocessing.read(tmp_path / "dog" / "001.png"))
    np.testing.assert_allclose(inputs[0, ..., 0], (faint[1] - faint.mean()) / faint.std(), atol=0.05)


def test_training_images_are_known_in_any_form(tmp_path):
    run, digests = trained(npz(tmp_path / "a", x=X, y=Y, x_test=X_TEST, y_test=Y_TEST))
    images, labels = np.r_[X_TEST[:2], X[:3]], np.zeros(5, int)
    write_folder(tmp_path / "colour", np.stack([images] * 3, -1), "00000")
    write_folder(tmp_path / "deep", images.astype(np.uint16) * 257, "00000")
    floats = config(npz(tmp_path / "b", x=images[:, None] / 255, y=labels), range=(0, 1))
    for other in (config(tmp_path / "colour"), config(tmp_path / "deep"), floats):
        assert find_repeated(open_for_scoring(other, run).decoded(), digests) == (2, 3, 4)


def test_a_test_split_loses_its_copies_of_training_images(tmp_path):
    data = open_dataset(config(npz(tmp_path / "a", x=X, y=Y, x_test=np.r_[X[:3], X_TEST], y_test=Y[:12])))
    np.testing.assert_array_equal(data.without(survey(data).repeated).test.images[..., 0], X_TEST)
    data = open_dataset(config(npz(tmp_path / "a", x=X, y=Y, x_test=X, y_test=Y)))
    assert data.without(survey(data).repeated).split == "training"


def test_the_fingerprint_follows_pixels_and_not_names(tmp_path):
    for index, name in enumerate(NAMES[Y]):
        (tmp_path / name).mkdir(exist_ok=True)
        Image.fromarray(X[index]).save(tmp_path / name / f"{index:02}.bmp")
    run, _ = trained(tmp_path)
    edited = (tmp_path / "cat" / "00.bmp").rename(tmp_path / "cat" / "0.bmp")
    assert open_dataset(config(tmp_path), run).is_the_runs
    Image.fromarray(X[3]).save(edited)
    assert not open_dataset(config(tmp_path), run).is_the_runs


@settings(max_examples=60)
@given(st.sampled_from([",", ", ", ";", "\t", "|"]), st.permutations(range(4)), st.integers(0, 1), st.booleans())
def test_a_table_of_class_names_may_have_further_figures(delimiter, columns, first, has_heading):
    rows = [("id", "name", "count", "share")] * has_heading
    rows += [(1 + first, "dog", 95, "0.3"), (first, "big cat", 120, "0.4"), (2 + first, "emu", 7, "0.3")]
    text = "\n".join(delimiter.join(str(row[column]) for column in columns) for row in rows)
    assert parse_class_names(text, "") == (["big cat", "dog", "emu"], first)


def test_a_column_that_groups_the_classes_does_not_name_them():
    assert parse_class_names("0,pet,cat\n1,pet,dog\n2,bird,emu\n3,bird,owl", "").names == ["cat", "dog", "emu", "owl"]


@pytest.mark.parametrize(
    "text",
    [
        "0,cat,pet\n1,emu,bird",
        "0, cat, pet\n1, emu, bird",
        "cat,pet,0\nemu,bird,1",
        "cat,pet\nemu,bird",
        "cat, 120\nemu, 7",
        "0 cat 120\n1 emu 7",
        "0,cat,1\n1,emu,0",
        "0,cat,120\n1,emu\n2,dog,95",
    ],
)
def test_a_table_of_class_names_in_doubt(text):
    with pytest.raises(UserError, match="cannot read"):
        parse_class_names(text, "")
