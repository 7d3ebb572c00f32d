"""IDX and npz files as people have them, and as they should not be."""

import gzip
import io
import random
import struct
import tracemalloc
import zipfile
from pathlib import Path

import numpy as np
import pytest

import uop_data
from uop_data import DataError, FormatError, load_images, read_idx, read_npz

SHARED = Path(__file__).resolve().parents[4] / "shared" / "data"
PIXELS = np.random.default_rng(0).integers(256, size=(6, 5, 5), dtype=np.uint8)
LABELS = np.array([0, 1, 2, 2, 1, 0], np.uint8)


def idx(array, shape=None, code=8):
    shape = array.shape if shape is None else shape
    return struct.pack(f">HBB{len(shape)}I", 0, code, len(shape), *shape) + array.tobytes()


def npz(save=np.savez, **arrays):
    file = io.BytesIO()
    save(file, **arrays)
    return file.getvalue()


def lying_npz(*, index_too):
    header, file = io.BytesIO(), io.BytesIO()
    claim = {"descr": "|u1", "fortran_order": False, "shape": (2**31,)}
    np.lib.format.write_array_header_1_0(header, claim)
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("x.npy", header.getvalue() + bytes(100))
        if index_too:
            archive.filelist[0].file_size = header.tell() + 2**31
    return file.getvalue()


@pytest.fixture
def saved(tmp_path):
    def save(data):
        (tmp_path / "file").write_bytes(data)
        return tmp_path / "file"

    return save


def in_two_members(data):
    return gzip.compress(data[:9]) + gzip.compress(data[9:])


@pytest.mark.parametrize("pack", [bytes, gzip.compress, in_two_members])
@pytest.mark.parametrize(("code", "dtype"), [(8, "u1"), (0x0B, ">i2"), (0x0E, ">f8")])
def test_idx(pack, code, dtype, saved):
    array = read_idx(saved(pack(idx(PIXELS.astype(dtype), code=code))))
    assert array.dtype.isnative and array.tolist() == PIXELS.tolist()


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_npz(save, saved):
    arrays = {"c": PIXELS, "f": PIXELS.astype(">f4").T, "none": np.zeros((0, 2)), "one": np.int8(3)}
    got = read_npz(saved(npz(save, **arrays)))
    assert {k: v.tolist() for k, v in got.items()} == {k: v.tolist() for k, v in arrays.items()}


HUGE = idx(PIXELS, (2**15, 2**8, 2**8))
BIG = idx(np.zeros(10**7, np.uint8))
REFUSED = {
    "empty": (read_idx, b""),
    "html": (read_idx, b"<html>Not found</html>"),
    "cut_header": (read_idx, idx(PIXELS)[:10]),
    "cut_body": (read_idx, BIG[:-1]),
    "cut_gzip": (read_idx, gzip.compress(BIG)[:-100]),
    "extra_bytes": (read_idx, idx(PIXELS) + b"\0"),
    "huge": (read_idx, HUGE),
    "huge_gzip": (read_idx, gzip.compress(HUGE)),
    "huge_gzip_trailer_too": (read_idx, gzip.compress(HUGE)[:-4] + struct.pack("<I", 2**31 + 16)),
    "beyond_64_bits": (read_idx, idx(PIXELS, (2**32 - 1,) * 5)),
    "npz_cut": (read_npz, npz(x=PIXELS)[:-30]),
    "npz_huge": (read_npz, lying_npz(index_too=False)),
    "npz_huge_index_too": (read_npz, lying_npz(index_too=True)),
    "npz_pickle": (read_npz, npz(x=np.array([{}]))),
}


@pytest.mark.parametrize("name", REFUSED)
def test_refused_before_allocating(name, saved):
    read, data = REFUSED[name]
    path = saved(data)
    tracemalloc.start()
    try:
        with pytest.raises(FormatError, match=str(path)):
            read(path)
        assert tracemalloc.get_traced_memory()[1] < 2_000_000
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("read", "data"),
    [
        (read_idx, gzip.compress(idx(PIXELS))),
        (read_npz, npz(x=PIXELS)),
        (read_npz, npz(np.savez_compressed, x=PIXELS)),
    ],
    ids=["idx", "npz", "npz_compressed"],
)
def test_a_damaged_byte_is_refused_or_harmless(read, data, saved):
    rng, refused = random.Random(0), 0
    for at in range(len(data)):
        try:
            got = read(
                saved(data[:at] + bytes([data[at] ^ rng.randrange(1, 256)]) + data[at + 1 :])
            )
        except FormatError:
            refused += 1
        else:
            for array in got.values() if isinstance(got, dict) else [got]:
                assert array.tolist() == PIXELS.tolist()
    assert refused > len(data) / 2


@pytest.mark.parametrize(
    "pattern",
    [
        "{part}-{kind}-idx{n}-ubyte",
        "{part}-{kind}.idx{n}-ubyte",
        "{part}-{kind}-idx{n}-ubyte.gz",
        "emnist-digits-{part}-{kind}-idx{n}-ubyte.gz",
        "{part}-{kind}-idx{n}-ubyte/{part}-{kind}.idx{n}-ubyte",
    ],
)
def test_idx_folder(pattern, tmp_path):
    for part, count in (("train", 6), ("t10k", 2)):
        for kind, array in (("images", PIXELS), ("labels", LABELS)):
            path = tmp_path / pattern.format(part=part, kind=kind, n=array.ndim)
            path.parent.mkdir(exist_ok=True)
            path.write_bytes((gzip.compress if path.suffix == ".gz" else bytes)(idx(array[:count])))
    train, test = load_images(tmp_path)
    assert (train.pixels[:, 0].tolist(), test.labels.tolist()) == (PIXELS.tolist(), [0, 1])
    path.unlink()
    with pytest.raises(FormatError, match="no file named like t10k-labels-idx1-ubyte"):
        load_images(tmp_path)


@pytest.mark.parametrize(
    ("x", "y"),
    [
        (PIXELS, LABELS),
        (PIXELS.reshape(6, 25), LABELS[:, None]),
        (PIXELS[..., None], np.eye(3)[LABELS]),
        (PIXELS[:, None].astype(np.int64), LABELS.astype(np.float32)),
        (PIXELS / np.float32(255), LABELS),
    ],
)
def test_keras_layouts(x, y, saved):
    train, _ = load_images(saved(npz(x_train=x, y_train=y, x_test=x, y_test=y)))
    np.testing.assert_array_equal(train.floats(), PIXELS[:, None] / np.float32(255), strict=True)
    np.testing.assert_array_equal(train.labels, LABELS.astype(np.int32), strict=True)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"y_train": LABELS[:5]}, "6 images but 5 labels"),
        ({"y_test": LABELS - 0.5}, "the label -0.5"),
        ({"y_test": LABELS.astype(np.int64) << 32}, "the label 4294967296"),
        ({"x_test": PIXELS[:, :4]}, "differ in shape"),
        ({"x_test": PIXELS / 255}, "are bytes"),
        ({"x_train": PIXELS * np.nan}, "NaN"),
        ({"x_train": PIXELS[:0]}, "no images"),
        ({"x_test": None}, "found x_train, y_train, y_test"),
    ],
)
def test_a_set_that_makes_no_sense(change, message, saved):
    arrays = {"x_train": PIXELS, "y_train": LABELS, "x_test": PIXELS, "y_test": LABELS} | change
    with pytest.raises(FormatError, match=message):
        load_images(saved(npz(**{k: v for k, v in arrays.items() if v is not None})))


def test_unknown_name():
    with pytest.raises(DataError, match="expected sample, mnist"):
        load_images("mnsit")


def test_the_sample_comes_with_its_credit():
    train, test = load_images("sample")
    assert (train.pixels.shape, len(test)) == ((5000, 1, 28, 28), 1000)
    assert train.labels[:5].tolist() == [5, 0, 4, 1, 9]
    assert "LeCun" in (Path(uop_data.__file__).parent / "sample" / "CREDIT.txt").read_text()


@pytest.mark.skipif(not SHARED.is_dir(), reason="needs ../shared/data")
def test_named_data_sets(monkeypatch, tmp_path):
    monkeypatch.setenv("UOP_CACHE", str(tmp_path))
    monkeypatch.setenv("UOP_DATA_MIRROR", str(SHARED / "mnist"))
    arrays = uop_data.mnist()
    assert [(a.shape, a.dtype.name) for a in arrays] == [
        *(((60000, 784), "float32"), ((60000,), "int32")),
        *(((10000, 784), "float32"), ((10000,), "int32")),
    ]
    sample = load_images("sample")[1].pixels.reshape(1000, 784)
    np.testing.assert_array_equal(arrays[2][:1000], sample.astype(np.float32) / 255)
    monkeypatch.setenv("UOP_DATA_MIRROR", str(SHARED))
    assert uop_data.shakespeare().startswith("First Citizen:\n")
