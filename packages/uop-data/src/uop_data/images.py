"""Labelled images, from the layouts in which people keep them."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from uop_data.errors import FormatError
from uop_data.formats import read_idx, read_npz

# A label is a class number, and a model has an output for each. One far above this is damage.
MAX_CLASSES = 1 << 20
_NPZ_NAMES = [
    ("x_train", "y_train", "x_test", "y_test"),
    ("train_images", "train_labels", "test_images", "test_labels"),
]


@dataclass(frozen=True, eq=False)
class Images:
    """`pixels` of shape (count, channels, height, width), and an i32 label for each image.

    Pixels that came as bytes stay bytes, a quarter of the memory; `floats` converts a batch.
    """

    pixels: NDArray[np.uint8] | NDArray[np.float32]
    labels: NDArray[np.int32]

    def __len__(self) -> int:
        return len(self.labels)

    def floats(self, rows: slice | NDArray[np.integer[Any]] = slice(None)) -> NDArray[np.float32]:
        """The chosen images as f32: bytes are divided by 255, and floats are left as they are."""
        scale = 255 if self.pixels.dtype == np.uint8 else 1
        batch: NDArray[np.float32] = np.divide(self.pixels[rows], scale, dtype=np.float32)
        return batch


def from_arrays(source: object, arrays: list[NDArray[Any]]) -> tuple[Images, Images]:
    """The training and test sets, from training images and labels, then test images and labels."""
    sets = []
    for part, pixels, labels in zip(("training", "test"), arrays[::2], arrays[1::2], strict=True):
        try:
            sets.append(Images(_pixels(pixels), _labels(labels)))
            if len(pixels) != len(labels):
                raise ValueError(f"{len(pixels)} images but {len(labels)} labels")
        except ValueError as error:
            raise FormatError(f"{source}: the {part} set has {error}") from None
    train, test = sets
    if train.pixels.shape[1:] != test.pixels.shape[1:]:
        shapes = f"{arrays[0].shape[1:]} and {arrays[2].shape[1:]}"
        raise FormatError(f"{source}: training and test images differ in shape: {shapes}")
    if train.pixels.dtype != test.pixels.dtype:
        raise FormatError(f"{source}: one set's pixels are bytes, and the other's are not")
    return train, test


def from_npz(path: Path) -> tuple[Images, Images]:
    arrays = {name.lower(): array for name, array in read_npz(path).items()}
    for names in _NPZ_NAMES:
        if all(name in arrays for name in names):
            return from_arrays(path, [arrays[name] for name in names])
    found = ", ".join(arrays) or "none"
    raise FormatError(f"{path}: expected arrays {', '.join(_NPZ_NAMES[0])}; found {found}")


def from_idx_folder(folder: Path) -> tuple[Images, Images]:
    files = [
        _find_idx(folder, part, kind, example)
        for part, example in (("train", "train"), ("t10k|test", "t10k"))
        for kind in ("images", "labels")
    ]
    return from_arrays(folder, [read_idx(file) for file in files])


def _find_idx(folder: Path, part: str, kind: str, example: str) -> Path:
    """A file named like train-images-idx3-ubyte.gz, maybe with a prefix, or in its own folder."""
    pattern = re.compile(rf"(.*[-_])?({part})[-_]{kind}[-._]idx\d[-._]ubyte(\.gz)?", re.IGNORECASE)
    found: dict[str, Path] = {}
    for entry in sorted(folder.iterdir()):
        if not entry.name.startswith(".") and pattern.fullmatch(entry.name):
            for path in sorted(entry.iterdir()) if entry.is_dir() else [entry]:
                if path.is_file() and (match := pattern.fullmatch(path.name)):
                    found.setdefault(match[1] or "", path)
    if len(found) > 1:
        names = ", ".join(path.name for path in found.values())
        raise FormatError(f"{folder} holds several data sets ({names}); give each its own folder")
    if not found:
        name = f"{example}-{kind}-idx{3 if kind == 'images' else 1}-ubyte"
        raise FormatError(f"{folder} has no file named like {name} or {name}.gz")
    return next(iter(found.values()))


def _pixels(array: NDArray[Any]) -> NDArray[Any]:
    if array.dtype.kind not in "buif" or not 2 <= array.ndim <= 4 or not array.size:
        raise ValueError(f"no images, but an array of {array.dtype} with shape {array.shape}")
    if array.ndim == 2:  # rows of pixels: a square picture, if they can be one
        side = math.isqrt(array.shape[1])
        array = array.reshape(len(array), side if side * side == array.shape[1] else 1, -1)
    if array.ndim == 3:
        array = array[:, None]
    elif array.shape[3] <= 4 and array.shape[1] > array.shape[3]:  # Keras puts the channels last
        array = array.transpose(0, 3, 1, 2)
    if array.dtype == np.uint8 or _holds_bytes(array):
        return np.ascontiguousarray(array, np.uint8)
    with np.errstate(over="ignore"):
        array = np.ascontiguousarray(array, np.float32)
    if not np.isfinite(array).all():
        raise ValueError("pixels that are NaN or infinite")
    return array


def _holds_bytes(array: NDArray[Any]) -> bool:
    """Whole numbers from 0 to 255 are bytes in any type, unless 1 is as bright as they get."""
    return bool(array.min() >= 0 and 1 < array.max() <= 255 and (array % 1 == 0).all())


def _labels(array: NDArray[Any]) -> NDArray[np.int32]:
    if array.dtype.kind in "buif" and array.ndim == 2:
        if array.shape[1] == 1:
            array = array[:, 0]
        elif ((array == 0) | (array == 1)).all() and (array.sum(1) == 1).all():
            array = array.argmax(1)
    if array.dtype.kind not in "buif" or array.ndim != 1 or not array.size:
        raise ValueError(f"no labels, but an array of {array.dtype} with shape {array.shape}")
    values = array.astype(np.float64)
    good = (values >= 0) & (values < MAX_CLASSES) & (values == np.floor(values))
    if not good.all():
        raise ValueError(f"the label {array[~good][0]}, which is not a class number")
    return array.astype(np.int32)
