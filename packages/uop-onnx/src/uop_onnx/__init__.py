"""ONNX models as functions of tensors, which can be run, trained and exported.

files      reads a model's file and its arrays
reader     checks each node, and finds its definition in the table that `ops` fills
graph      is the result, and applies those definitions in order
model      checks a call's inputs, and compiles the graph for their shapes
"""

from uop_onnx import backend
from uop_onnx.errors import InputError, ModelError, UnsupportedError
from uop_onnx.model import Model, load

__all__ = ["InputError", "Model", "ModelError", "UnsupportedError", "backend", "load"]
