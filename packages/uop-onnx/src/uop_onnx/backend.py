"""The ONNX standard's interface to a back end: `prepare(model).run(inputs)` gives arrays."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper
from onnx.backend.base import Backend, BackendRep, namedtupledict

from uop_onnx.errors import UnsupportedError
from uop_onnx.model import Model, load
from uop_onnx.reader import NEWEST_OPSET
from uop_tensor import Tensor, no_grad

__all__ = ["is_compatible", "prepare", "run_model", "run_node", "supports_device"]


class Prepared(BackendRep):
    def __init__(self, model: Model) -> None:
        self.model = model
        self.results = namedtupledict("Outputs", [port.name for port in model.outputs])

    def run(self, inputs: Any, **options: Any) -> tuple[Any, ...]:
        """The outputs for a list of arrays, a dict of them, or just one."""
        with no_grad():
            if isinstance(inputs, Mapping):
                results = self.model(dict(inputs))
            else:
                results = self.model(*(inputs if isinstance(inputs, list | tuple) else [inputs]))
        tensors = [results] if isinstance(results, Tensor) else results
        return self.results(*[x.numpy() for x in tensors])


class UopBackend(Backend):
    @classmethod
    def supports_device(cls, device: str) -> bool:
        return device.partition(":")[0] == "CPU"

    @classmethod
    def prepare(cls, model: onnx.ModelProto, device: str = "CPU", **options: Any) -> Prepared:
        if not cls.supports_device(device):
            raise UnsupportedError(f"uop runs on the CPU, not on {device}")
        return Prepared(load(model))

    @classmethod
    def is_compatible(cls, model: onnx.ModelProto, device: str = "CPU", **options: Any) -> bool:
        try:
            cls.prepare(model, device)
        except UnsupportedError:
            return False
        return True

    @classmethod
    def run_node(
        cls,
        node: onnx.NodeProto,
        inputs: Any,
        device: str = "CPU",
        outputs_info: Sequence[Any] | None = None,
        **options: Any,
    ) -> tuple[Any, ...]:
        """One node's outputs, in the opset `opset_version`, or else in the newest."""
        names = [name for name in node.input if name]
        given = inputs if isinstance(inputs, Mapping) else dict(zip(names, inputs, strict=True))
        codes = {k: helper.np_dtype_to_tensor_dtype(np.asarray(x).dtype) for k, x in given.items()}
        ports = [helper.make_tensor_value_info(name, code, None) for name, code in codes.items()]
        outputs = [helper.make_empty_tensor_value_info(name) for name in node.output if name]
        opset = helper.make_opsetid("", options.get("opset_version", NEWEST_OPSET))
        graph = helper.make_graph([node], "node", ports, outputs)
        return cls.prepare(helper.make_model(graph, opset_imports=[opset]), device).run(given)


is_compatible, prepare = UopBackend.is_compatible, UopBackend.prepare
run_model, run_node = UopBackend.run_model, UopBackend.run_node
supports_device = UopBackend.supports_device
