import gzip
import importlib.util
import os
import pickle
import shutil
import struct
import sys
import tarfile
from pathlib import Path

import numpy as np
import pytest
import scipy.io
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from trainer.helpers import shades, write_folder

from memconv.models import UnreadableError
from train.config import Config
from train.data import bundles, source
from train.data.batches import Feeder, training_order
from train.data.class_names import parse_class_names
from train.data.dataset import open_dataset
from train.data.survey import survey
from train.devices import Devices
from train.errors import UserError

X, Y = shades(30)
X_TEST, Y_TEST = shades(9, seed=1)
FASHION = Path("/usr/share/datasets/fashion-mnist")
needs_grain = pytest.mark.skipif(not importlib.util.find_spec("grain"), reason="Grain has no build for Python 3.15")


def dataset(path, **keys):
    return open_dataset(Config().replace(data={"path": str(path), **keys}))


def measure(data):
    return survey(data.decoded()).preprocessing


def assert_is_shades(data):
    np.testing.assert_array_equal(data.train.images, X[..., None])
    np.testing.assert_array_equal(data.test.images, X_TEST[..., None])
    assert (data.train.labels.tolist(), data.test.labels.tolist()) == (Y.tolist(), Y_TEST.tolist())


def idx(array):
    return bytes([0, 0, 8, array.ndim]) + struct.pack(f">{array.ndim}I", *array.shape) + array.astype("u1").tobytes()


def write_idx(folder, pack=bytes, suffix="", separator="-"):
    folder.mkdir(parents=True, exist_ok=True)
    for name, array in {"train-images": X, "train-labels": Y, "t10k-images": X_TEST, "t10k-labels": Y_TEST}.items():
        (folder / f"{name}{separator}idx{array.ndim}-ubyte{suffix}").write_bytes(pack(idx(array)))


@pytest.mark.parametrize("form", [(bytes, ""), (gzip.compress, ".gz"), (bytes, ".gz"), (bytes, "", ".")])
def test_idx_zipped_or_not(tmp_path, form):
    write_idx(tmp_path / "data" / "MNIST" / "raw", *form)
    assert_is_shades(dataset(tmp_path / "data"))
    assert_is_shades(dataset(next((tmp_path / "data" / "MNIST" / "raw").iterdir())))
    assert_is_shades(dataset(shutil.make_archive(tmp_path / "all", "zip", tmp_path / "data")))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("t10k-labels-idx1-ubyte", None, r"t10k-labels-idx1-ubyte\(.gz\) is missing"),
        ("train-images-idx3-ubyte", idx(X)[:-1], "train-images-idx3-ubyte: truncated"),
        ("train-images-idx3-ubyte", b"", "train-images-idx3-ubyte: truncated"),
        ("train-images-idx3-ubyte", gzip.compress(idx(X))[:-20], "train-images-idx3-ubyte: truncated"),
        ("train-images-idx3-ubyte", idx(X)[:4] + b"\xff" * 12, "truncated"),
        ("train-images-idx3-ubyte", idx(Y), "not an IDX file of images"),
        ("train-labels-idx1-ubyte", idx(Y_TEST), "train-labels-idx1-ubyte: has 9 labels for 30 images"),
        ("train-labels-idx1-ubyte", idx(np.r_[Y[:-1], 255]), "train-labels-idx1-ubyte: example 29 has label 255"),
        ("t10k-labels-idx1-ubyte", idx(np.r_[Y_TEST[:-1], 3]), "t10k-labels-idx1-ubyte: example 8 has label 3"),
        ("train-labels-idx1-ubyte.gz", gzip.compress(idx(Y[::-1])), "differ"),
    ],
    ids=range(10),
)
def test_bad_idx_files_are_named(tmp_path, name, content, message):
    write_idx(tmp_path)
    (tmp_path / name).unlink() if content is None else (tmp_path / name).write_bytes(content)
    with pytest.raises(UserError, match=message):
        dataset(tmp_path)


@pytest.mark.skipif(not FASHION.exists(), reason="needs Debian's dataset-fashion-mnist")
def test_the_real_fashion_mnist():
    data = dataset(FASHION)
    assert (len(data.train), len(data.test), data.shape) == (60_000, 10_000, (28, 28, 1))
    assert data.class_names[data.train.labels[0]] == "Ankle boot"
    preprocessing = measure(data)
    np.testing.assert_allclose(np.divide([*preprocessing.mean, *preprocessing.std], 255), [0.2860, 0.3530], atol=1e-4)


def write_cifar(folder, classes, suffix, protocol=2):
    """Four images in each batch. Gives the training images, their labels and the class names."""
    folder.mkdir()
    rng, names = np.random.default_rng(0), [f"class {n}" for n in range(classes)]
    batches = [f"data_batch_{n}" for n in range(1, 6)] + ["test_batch"] if classes == 10 else ["train", "test"]
    label, meta = ("label", "batches.meta") if classes == 10 else ("fine_label", "meta")
    images, labels = (
        rng.integers(0, 256, (len(batches), 4, 32, 32, 3), "u1"),
        rng.integers(0, classes, (len(batches), 4)),
    )
    tables = {meta: {f"{label}_names": names}}
    for batch, x, y in zip(batches, images, labels, strict=True):
        tables[batch] = {"data": x.transpose(0, 3, 1, 2).reshape(4, -1), f"{label}s": list(y)}
    for name, table in tables.items():
        if suffix == ".mat":
            scipy.io.savemat(
                folder / f"{name}.mat", {k: np.array(v, object) if name == meta else v for k, v in table.items()}
            )
        elif suffix == "":
            (folder / name).write_bytes(pickle.dumps({key.encode(): v for key, v in table.items()}, protocol))
        elif name == meta:
            (folder / ("batches.meta.txt" if classes == 10 else "fine_label_names.txt")).write_text(
                "\n".join(names) + "\n\n"
            )
        else:
            coarse = [np.full(4, 19)] * (classes == 100)
            np.column_stack([*coarse, table[f"{label}s"], table["data"]]).astype("u1").tofile(folder / f"{name}.bin")
    return images[:-1].reshape(-1, 32, 32, 3), labels[:-1].ravel(), tuple(names)


@pytest.mark.parametrize("classes", [10, 100])
@pytest.mark.parametrize("form", [("", 2), ("", 5), (".bin",), (".mat",)])
def test_cifar_as_published(tmp_path, classes, form):
    images, labels, names = write_cifar(tmp_path / "cifar", classes, *form)
    (tmp_path / "download").mkdir()
    with tarfile.open(tmp_path / "download" / "cifar.tar.gz", "w:gz") as tar:
        tar.add(tmp_path / "cifar", "cifar")
    for path in (tmp_path, tmp_path / "cifar", tmp_path / "download", tmp_path / "download" / "cifar.tar.gz"):
        data = dataset(path)
        np.testing.assert_array_equal(data.train.images, images)
        assert (data.train.labels.tolist(), data.class_names, len(data.test)) == (labels.tolist(), names, 4)


def test_cifar_as_python_2_pickled_it(tmp_path):
    write_cifar(tmp_path / "cifar", 100, "")
    pixels = (np.arange(3072) % 251).astype("u1")
    (tmp_path / "cifar" / "test").write_bytes(
        b"\x80\x02}(U\x04datacnumpy.core.multiarray\n_reconstruct\ncnumpy\nndarray\nK\x00\x85U\x01b\x87R"
        b"(K\x01K\x01M\x00\x0c\x86cnumpy\ndtype\nU\x02u1K\x00K\x01\x87R(K\x03U\x01|NNNJ\xff\xff\xff\xffJ\xff\xff\xff\xffK\x00tb"
        b"\x89T\x00\x0c\x00\x00" + pixels.tobytes() + b"tbU\x0bfine_labels]K\x07au."
    )
    test = dataset(tmp_path / "cifar").test
    assert (test.labels.tolist(), test.images[0, 0, 1].tolist()) == ([7], [1, 1025 % 251, 2049 % 251])


class MakesFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_no_code_from_a_data_file_runs(tmp_path):
    write_cifar(tmp_path / "cifar", 10, "")
    (tmp_path / "cifar" / "data_batch_2").write_bytes(pickle.dumps({b"data": MakesFolder(tmp_path / "ran")}))
    with pytest.raises(UserError, match=r"data_batch_2: .*runs no code"):
        dataset(tmp_path / "cifar")
    np.savez(tmp_path / "a.npz", x=np.array([MakesFolder(tmp_path / "ran")]), y=[0])
    with pytest.raises(UserError, match=r"a\.npz: "):
        dataset(tmp_path / "a.npz")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("suffix", ["", ".bin", ".mat"])
def test_bad_cifar_files_are_named(tmp_path, suffix):
    write_cifar(tmp_path / "cifar", 10, suffix)
    with pytest.raises(UserError, match=r"has 10 classes, but data\.classes = 100"):
        dataset(tmp_path, classes=100)
    batch = tmp_path / "cifar" / f"data_batch_3{suffix}"
    batch.write_bytes(batch.read_bytes()[:5000])
    with pytest.raises(UserError, match=f"data_batch_3{suffix}: truncated"):
        dataset(tmp_path)
    batch.unlink()
    with pytest.raises(UserError, match=f"data_batch_3{suffix} is missing"):
        dataset(tmp_path)


@pytest.mark.parametrize(
    "arrays",
    [
        {"x_train": X, "y_train": Y, "x_test": X_TEST, "y_test": Y_TEST},
        {"train_images": X, "train_labels": Y[:, None], "val_images": X_TEST, "val_labels": Y_TEST[:, None]},
        {"X_train": X[:, None], "y_train": np.eye(3)[Y], "X_test": X_TEST[:, None], "y_test": np.eye(3)[Y_TEST]},
        {"x_train": X * 1.0, "y_train": Y + 1.0, "x_test": X_TEST * 1.0, "y_test": Y_TEST + 1.0},
        {
            "x": X[..., None],
            "y": np.array(list("abc"))[Y],
            "x_test": X_TEST,
            "y_test": np.array(list("abc"), "S")[Y_TEST],
        },
    ],
)
def test_forms_of_npz(tmp_path, arrays):
    np.savez_compressed(tmp_path / "a.npz", **arrays)
    assert_is_shades(dataset(tmp_path / "a.npz"))


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"pictures": X}, "needs arrays x_train and y_train.*it has pictures"),
        ({"x": X, "y": Y, "x_test": X}, "has x_test, but its labels are missing"),
        ({"x": X.reshape(30, -1), "y": Y}, r"array x: must be numbers of \(count, height, width"),
        ({"x": X, "y": Y[:-1]}, "has 29 labels for 30 images"),
        ({"x": X, "y": Y / 2}, "label 0.5 of example 1"),
        ({"x": X, "y": Y - 1}, "example 0 has label -1"),
        ({"x": X, "y": Y * 0}, "the one class"),
        ({"x": X[:0], "y": Y[:0]}, "holds no images"),
        ({"x": np.where(Y[:, None, None] == 2, np.nan, X), "y": Y}, "image 2 holds NaN"),
        ({"x": X, "y": Y, "x_test": X[:, :5], "y_test": Y}, "its test images"),
        ({"x": X, "y": Y, "x_test": X / 255, "y_test": Y}, "units may differ"),
    ],
)
def test_bad_npz_files_are_named(tmp_path, arrays, message):
    np.savez(tmp_path / "a.npz", **arrays)
    with pytest.raises(UserError, match=f"a.npz.*{message}"):
        dataset(tmp_path / "a.npz")


def test_data_past_the_limits_are_refused(tmp_path, monkeypatch):
    write_idx(tmp_path / "idx", gzip.compress)
    np.savez_compressed(tmp_path / "a.npz", x=X, y=Y)
    with pytest.raises(UserError, match="past the limit of 16 GB"):
        dataset(tmp_path / "a.npz", size=8192, channels=1024)
    monkeypatch.setattr(source, "MAX_ARRAY_BYTES", 1000)
    monkeypatch.setattr(bundles, "MAX_MEMBER_BYTES", 1000)
    for path in (tmp_path / "idx", tmp_path / "a.npz"):
        with pytest.raises(UserError, match="the limit"):
            dataset(path)


def test_statistics_are_exact_far_from_zero(tmp_path):
    images = np.stack([X + 1e6, X * 0 + 5, X], axis=-1).astype(np.float32)
    np.savez(tmp_path / "a.npz", x=images, y=Y, x_test=images, y_test=Y)
    preprocessing = measure(dataset(tmp_path / "a.npz"))
    np.testing.assert_allclose(preprocessing.mean, [X.mean() + 1e6, 5, X.mean()], rtol=1e-12)
    np.testing.assert_allclose(preprocessing.std, [X.std(), 1, X.std()], rtol=1e-9)


def test_a_folder_as_people_keep_it(tmp_path):
    names = np.array(["cat", "dog", "train"])
    write_folder(tmp_path, X, names[Y])
    (tmp_path / "cat" / "more").mkdir()
    Image.new("RGB", (40, 25)).save(tmp_path / "cat" / "more" / "PHOTO.JPG")
    (tmp_path / "cat" / "loop").symlink_to(tmp_path)
    strays = (
        "README.md",
        "cat/notes.txt",
        "cat/._000.png",
        "dog/Thumbs.db",
        "meta.mat",
        ".git/a.png",
        "__MACOSX/a.png",
    )
    for stray in (*strays, "out/run.json", "out/curves.png"):
        (tmp_path / stray).parent.mkdir(exist_ok=True)
        (tmp_path / stray).write_text("no image")
    data = dataset(tmp_path).decoded()
    assert (data.class_names, data.shape) == (("cat", "dog", "train"), (6, 6, 3))
    assert (np.bincount(data.train.labels).tolist(), np.bincount(data.test.labels).tolist()) == ([9, 8, 8], [2, 2, 2])
    assert "README.md" in data.notes[0]
    assert (data.train.images.mean(axis=(1, 2, 3)) // 80 == data.train.labels).all()


@pytest.mark.parametrize("test", ["test", "Val"])
def test_a_folder_with_a_test_split_that_lacks_a_class(tmp_path, test):
    write_folder(tmp_path / "Train", X, np.array(["a", "b", "c"])[Y])
    write_folder(tmp_path / test, X_TEST[:2], ["c", "c"])
    data = dataset(tmp_path)
    assert (len(data.train), data.test.labels.tolist()) == (30, [2, 2])
    write_folder(tmp_path / test, X_TEST[:1], ["C "])
    with pytest.raises(UserError, match="label 'C ', which no training example has; did you mean 'c'"):
        dataset(tmp_path)


@pytest.mark.parametrize("resident_mb", [pytest.param(0, marks=needs_grain), 1])
def test_a_damaged_image_is_found_before_training(tmp_path, resident_mb):
    write_folder(tmp_path / "train", X, Y.astype(str))
    write_folder(tmp_path / "test", X_TEST, Y_TEST.astype(str))
    (tmp_path / "test" / "1" / "001.png").write_bytes((tmp_path / "test" / "1" / "004.png").read_bytes()[:50])
    with pytest.raises(UnreadableError, match=r"^\S*001\.png: .*truncated"):
        measure(dataset(tmp_path, resident_mb=resident_mb))


def test_no_data(tmp_path):
    with pytest.raises(UserError, match="no such file or folder"):
        dataset(tmp_path / "absent")
    with pytest.raises(UserError, match="found no data"):
        dataset(tmp_path)


def test_a_folder_with_two_data_sets_is_refused(tmp_path):
    for name in "ab":
        np.savez(tmp_path / f"{name}.npz", x=X, y=Y)
    with pytest.raises(UserError, match=r"both a\.npz and b\.npz; set data\.path"):
        dataset(tmp_path)
    write_idx(tmp_path / "MNIST" / "raw")
    write_cifar(tmp_path / "cifar", 10, "")
    with pytest.raises(UserError, match=r"both IDX and CIFAR files; set data\.path"):
        dataset(tmp_path)


def test_only_streamed_image_files_need_grain(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "grain", None)
    write_folder(tmp_path / "images", X, Y.astype(str))
    np.savez(tmp_path / "a.npz", x=X, y=Y)
    streamed_arrays = measure(dataset(tmp_path / "a.npz", resident_mb=0))
    assert measure(dataset(tmp_path / "images")).mean == pytest.approx(streamed_arrays.mean, abs=3)
    with pytest.raises(UserError, match=r"^.*needs Grain.*raise data\.resident_mb$"):
        measure(dataset(tmp_path / "images", resident_mb=0))


@needs_grain
def test_streamed_and_resident_batches_are_the_same(tmp_path):
    write_folder(tmp_path, X, Y.astype(str))
    streamed, resident = dataset(tmp_path, resident_mb=0).decoded(), dataset(tmp_path).decoded()
    assert isinstance(streamed.train.images, source.ImageFiles)
    assert measure(streamed) == measure(resident)
    order = training_order(24, 10, seed=0, epoch=0)
    for data in (streamed, resident):
        batches = Feeder(data.train, Devices(2), data.resident).batches(order)
        for rows, (images, labels) in zip(order, batches, strict=True):
            np.testing.assert_array_equal(images, resident.train.images[rows])
            np.testing.assert_array_equal(labels, resident.train.labels[rows])
            assert images.addressable_shards[0].data.shape[0] == 5


@settings(max_examples=50, derandomize=True, deadline=None)
@given(st.integers(1, 200), st.integers(1, 64), st.integers(0, 2**32 - 1))
def test_an_epoch_sees_every_example(count, batch_size, seed):
    order = training_order(count, batch_size, seed, epoch=3)
    assert sorted(order.ravel()[:count]) == list(range(count))
    assert order.size - count < batch_size


def test_the_digits_splits_share_no_example():
    test, validation = dataset("sklearn:digits"), dataset("sklearn:digits", split="validation")
    parts = [{image.tobytes() for image in split.images} for split in (validation.train, validation.test, test.test)]
    assert (len(test.train), len(test.test), len(set().union(*parts)), sum(map(len, parts))) == (1438, 359, 1797, 1797)


@pytest.mark.parametrize(
    "text",
    [
        "T shirt\nbag, small\nété",
        "\ufeffT shirt \r\n\r\nbag, small\r\nété\r\n\r\n",
        '# classes\n"T shirt",\n"bag, small",\n"été",\n,\n',
        "2: été\n0: T shirt\n1: bag, small",
        '1,T shirt\n2,"bag, small"\n3,été',
        'id;name\n"0";"T shirt"\n"1";"bag, small"\n"2";"été"',
        'name,id\nété,2\nT shirt,0\n"bag, small",1',
        ",0.0,,T shirt\n,1.0,,bag, small\n,2.0,,été",
        "sep=;\nMy classes\nid;name;count\n0;T\xa0shirt;1,200\n1;bag, small;n/a\n2;e\u0301te\u0301;7",
        "0\tT shirt\n1\tbag, small\n2\tété",
    ],
)
def test_forms_of_a_label_file(tmp_path, text):
    write_idx(tmp_path)
    (tmp_path / "names.txt").write_bytes(text.encode())
    assert dataset(tmp_path, class_names=str(tmp_path / "names.txt")).class_names == ("T shirt", "bag, small", "été")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("name\na\nb\nc", "has 4 class names"),
        ("a\nb\na", "names 2 classes 'a'"),
        ("0 a\n0 b\n2 c", "numbered"),
        ("0,a\nb\n2,c", "cannot read '0,a'"),
        ("a\tx\nb\ty\nc\tz", "cannot read"),
        ("a, " * 400, "over 1,000 characters"),
        ("", "has 0"),
    ],
)
def test_bad_label_files_are_named(tmp_path, text, message):
    write_idx(tmp_path)
    (tmp_path / "names.txt").write_text(text)
    with pytest.raises(UserError, match=f"names.txt: .*{message}"):
        dataset(tmp_path, class_names=str(tmp_path / "names.txt"))


@pytest.mark.parametrize("text", ['"1 euro"\n"2 euro"\n"5 euro"', "20 km/h\nstop\n30 km/h", "10\n20\n30"])
def test_names_may_start_with_a_number(text):
    assert parse_class_names(text, "").names == text.replace('"', "").split("\n")
