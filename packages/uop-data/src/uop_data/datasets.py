"""The data sets that are known by name."""

from __future__ import annotations

import os
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from uop_data.errors import DataError
from uop_data.fetcher import fetch
from uop_data.formats import read_idx
from uop_data.images import Images, from_arrays, from_idx_folder, from_npz

SAMPLE = Path(__file__).parent / "sample" / "mnist-sample.npz"
MNIST_HOSTS = (
    "https://storage.googleapis.com/cvdf-datasets/mnist/",
    "https://ossci-datasets.s3.amazonaws.com/mnist/",
)
MNIST_FILES = {
    "train-images-idx3-ubyte.gz": (
        9_912_422,
        "440fcabf73cc546fa21475e81ea370265605f56be210a4024d2ca8f203523609",
    ),
    "train-labels-idx1-ubyte.gz": (
        28_881,
        "3552534a0a558bbed6aed32b30c495cca23d567ec52cac8be1a0730e8010255c",
    ),
    "t10k-images-idx3-ubyte.gz": (
        1_648_877,
        "8d422c7b0a1c1c79245a5bcf07fe86e33eeafee792b84584aec276f5a2dbc4e6",
    ),
    "t10k-labels-idx1-ubyte.gz": (
        4_542,
        "f7ae60f92e00ec6debd23a6088c31dbd2371eca3ffa0defaefb259924204aec6",
    ),
}
SHAKESPEARE_URL = (
    "https://raw.githubusercontent.com/karpathy/char-rnn/master/data/tinyshakespeare/input.txt"
)
SHAKESPEARE_SHA256 = "86c4e6aa9db7c042ec79f339dcb96d42b0075e16b8fc2e86bf0ca57e2dc565ed"


def mnist_files() -> list[Path]:
    first, *others = MNIST_HOSTS
    return [
        fetch(first + name, sha256, size=size, mirrors=[host + name for host in others])
        for name, (size, sha256) in MNIST_FILES.items()
    ]


def shakespeare_files() -> list[Path]:
    return [fetch(SHAKESPEARE_URL, SHAKESPEARE_SHA256, size=1_115_394, name="tinyshakespeare.txt")]


def load_images(source: str | os.PathLike[str]) -> tuple[Images, Images]:
    """A training set and a test set.

    `source` is "sample" (5,000 and 1,000 MNIST digits, which come with this package), "mnist",
    a folder of four IDX files, or an npz file with x_train, y_train, x_test and y_test.
    """
    if source == "mnist":
        return from_arrays("MNIST", [read_idx(path) for path in mnist_files()])
    path = SAMPLE if source == "sample" else Path(os.path.expanduser(source))
    if not path.exists():
        raise DataError(
            f"no data set {os.fspath(source)!r}: expected sample, mnist, "
            "a folder of IDX files or an .npz file"
        )
    return from_idx_folder(path) if path.is_dir() else from_npz(path)


def mnist() -> tuple[
    NDArray[np.float32], NDArray[np.int32], NDArray[np.float32], NDArray[np.int32]
]:
    """Training images (60000, 784) as byte / 255, their labels, then the 10,000 of the test set.

    MNIST is by Yann LeCun, Corinna Cortes and Christopher Burges, under CC BY-SA 3.0.
    """
    train, test = load_images("mnist")
    train_images, test_images = (part.floats().reshape(len(part), -1) for part in (train, test))
    return train_images, train.labels, test_images, test.labels


def shakespeare() -> str:
    """Tiny Shakespeare, 1.1 million characters, from Andrej Karpathy's char-rnn."""
    return shakespeare_files()[0].read_bytes().decode()
