"""The definitions of ONNX's ops, by subject. Importing a module enters its ops in the table."""

from uop_onnx.ops import (  # noqa: F401
    control,
    elementwise,
    images,
    indexing,
    layers,
    legacy,
    quantised,
    recurrent,
    reductions,
    selection,
    shapes,
    signals,
    windows,
)
