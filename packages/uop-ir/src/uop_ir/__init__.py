"""What programs mean: the IR, its interpreter, and the contracts between compiler stages."""

from uop_ir.dtype import DType, dtypes
from uop_ir.errors import FaultError, InvalidGraphError, SettingError, StageError, UopError
from uop_ir.graph import Graph, run_order, version_of
from uop_ir.interpreter import FailedAssertError, evaluate, interpret, interpret_plan
from uop_ir.node import UOp
from uop_ir.ops import Axis, AxisKind, Hazard, Op, Reduce, Window
from uop_ir.plan import Kernel, Note, Plan, Storage
from uop_ir.stages import Context, Program, Target
from uop_ir.walk import inline_calls, substitute, toposort, transform

__all__ = [
    "Axis",
    "AxisKind",
    "Context",
    "DType",
    "FailedAssertError",
    "FaultError",
    "Graph",
    "Hazard",
    "InvalidGraphError",
    "Kernel",
    "Note",
    "Op",
    "Plan",
    "Program",
    "Reduce",
    "SettingError",
    "StageError",
    "Storage",
    "Target",
    "UOp",
    "UopError",
    "Window",
    "dtypes",
    "evaluate",
    "inline_calls",
    "interpret",
    "interpret_plan",
    "run_order",
    "substitute",
    "toposort",
    "transform",
    "version_of",
]
