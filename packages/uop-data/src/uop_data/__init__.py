"""Downloads verified by sha256, and small data sets."""

from uop_data.datasets import load_images, mnist, shakespeare
from uop_data.errors import DataError, FetchError, FormatError
from uop_data.fetcher import fetch
from uop_data.formats import read_idx, read_npz
from uop_data.images import Images

__all__ = [
    "DataError",
    "FetchError",
    "FormatError",
    "Images",
    "fetch",
    "load_images",
    "mnist",
    "read_idx",
    "read_npz",
    "shakespeare",
]
