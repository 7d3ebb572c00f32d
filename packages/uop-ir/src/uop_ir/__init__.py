"""What programs mean: the IR, its interpreter, and the contracts between compiler stages."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from uop_ir.bands import band_of
    from uop_ir.course.explainer import explain
    from uop_ir.driver.compiled import Compiled, KernelTime
    from uop_ir.driver.disk_cache import DiskCache
    from uop_ir.driver.pipeline import compile as compile
    from uop_ir.driver.pipeline import current_target, make_plan
    from uop_ir.driver.profiling import profiling
    from uop_ir.driver.stopwatch import fastest
    from uop_ir.driver.toolchain import CCompiler, c_compiler
    from uop_ir.dtype import DType, Scalar, dtypes
    from uop_ir.errors import (
        CompilerError,
        FaultError,
        InvalidGraphError,
        SettingError,
        StageError,
        UopError,
    )
    from uop_ir.expander import expand, expand_math
    from uop_ir.files import replacing
    from uop_ir.folding import fold_op
    from uop_ir.graph import Graph, run_order, version_of
    from uop_ir.hazards import may_fault
    from uop_ir.inlining import inline_calls
    from uop_ir.interpreter import FailedAssertError, evaluate, interpret, interpret_plan
    from uop_ir.interval import may_wrap
    from uop_ir.linear import Linear
    from uop_ir.loops import lower_loops
    from uop_ir.node import UOp
    from uop_ir.ops import (
        CORE_ALU_OPS,
        CORE_GRAPH_OPS,
        CORE_KERNEL_OPS,
        DOT_OPS,
        ELEMENTWISE_OPS,
        MATH_OPS,
        MOVEMENT_OPS,
        Axis,
        AxisKind,
        Hazard,
        Op,
        Reduce,
        Window,
    )
    from uop_ir.origins import Origin, Origins
    from uop_ir.plan import Kernel, Note, Plan, Storage
    from uop_ir.plan_text import format_kernel, format_plan
    from uop_ir.ports import Exporter, Port, Sizing, Variant
    from uop_ir.repeats.loop import Loop
    from uop_ir.rewrite import Rules, record_rewrites
    from uop_ir.stages import Context, Program, Target
    from uop_ir.swap.boundary import simplify
    from uop_ir.swap.config import Settings, configure, options, settings, wants_origins
    from uop_ir.swap.cores import usable_cores
    from uop_ir.swap.gradients import gradients
    from uop_ir.swap.registry import stage, stage_name
    from uop_ir.swap.system import describe_processor
    from uop_ir.swap.verify import verify_plan
    from uop_ir.text.module import Module
    from uop_ir.text.parser import parse
    from uop_ir.text.printer import format_uir
    from uop_ir.text.source import ParseError
    from uop_ir.walk import substitute, toposort, transform

# `compile` is public too. It is not listed, so that `import *` leaves Python's own alone.
__all__ = [
    "CORE_ALU_OPS",
    "CORE_GRAPH_OPS",
    "CORE_KERNEL_OPS",
    "DOT_OPS",
    "ELEMENTWISE_OPS",
    "MATH_OPS",
    "MOVEMENT_OPS",
    "Axis",
    "AxisKind",
    "CCompiler",
    "Compiled",
    "CompilerError",
    "Context",
    "DType",
    "DiskCache",
    "Exporter",
    "FailedAssertError",
    "FaultError",
    "Graph",
    "Hazard",
    "InvalidGraphError",
    "Kernel",
    "KernelTime",
    "Linear",
    "Loop",
    "Module",
    "Note",
    "Op",
    "Origin",
    "Origins",
    "ParseError",
    "Plan",
    "Port",
    "Program",
    "Reduce",
    "Rules",
    "Scalar",
    "SettingError",
    "Settings",
    "Sizing",
    "StageError",
    "Storage",
    "Target",
    "UOp",
    "UopError",
    "Variant",
    "Window",
    "band_of",
    "c_compiler",
    "configure",
    "current_target",
    "describe_processor",
    "dtypes",
    "evaluate",
    "expand",
    "expand_math",
    "explain",
    "fastest",
    "fold_op",
    "format_kernel",
    "format_plan",
    "format_uir",
    "gradients",
    "inline_calls",
    "interpret",
    "interpret_plan",
    "lower_loops",
    "make_plan",
    "may_fault",
    "may_wrap",
    "options",
    "parse",
    "profiling",
    "record_rewrites",
    "replacing",
    "run_order",
    "settings",
    "simplify",
    "stage",
    "stage_name",
    "substitute",
    "toposort",
    "transform",
    "usable_cores",
    "verify_plan",
    "version_of",
    "wants_origins",
]

# Each name loads on first use. So a command starts with only the modules that it needs, and is
# ready for Ctrl-C before the slow import of numpy.
_NAMES_BY_MODULE = {
    "bands": "band_of",
    "course.explainer": "explain",
    "driver.compiled": "Compiled KernelTime",
    "driver.disk_cache": "DiskCache",
    "driver.pipeline": "compile current_target make_plan",
    "driver.profiling": "profiling",
    "driver.stopwatch": "fastest",
    "driver.toolchain": "CCompiler c_compiler",
    "dtype": "DType Scalar dtypes",
    "errors": "CompilerError FaultError InvalidGraphError SettingError StageError UopError",
    "expander": "expand expand_math",
    "files": "replacing",
    "folding": "fold_op",
    "graph": "Graph run_order version_of",
    "hazards": "may_fault",
    "inlining": "inline_calls",
    "interpreter": "FailedAssertError evaluate interpret interpret_plan",
    "interval": "may_wrap",
    "linear": "Linear",
    "loops": "lower_loops",
    "node": "UOp",
    "ops": "CORE_ALU_OPS CORE_GRAPH_OPS CORE_KERNEL_OPS DOT_OPS ELEMENTWISE_OPS MATH_OPS "
    "MOVEMENT_OPS Axis AxisKind Hazard Op Reduce Window",
    "origins": "Origin Origins",
    "plan": "Kernel Note Plan Storage",
    "plan_text": "format_kernel format_plan",
    "ports": "Exporter Port Sizing Variant",
    "repeats.loop": "Loop",
    "rewrite": "Rules record_rewrites",
    "stages": "Context Program Target",
    "swap.boundary": "simplify",
    "swap.config": "Settings configure options settings wants_origins",
    "swap.cores": "usable_cores",
    "swap.gradients": "gradients",
    "swap.registry": "stage stage_name",
    "swap.system": "describe_processor",
    "swap.verify": "verify_plan",
    "text.module": "Module",
    "text.parser": "parse",
    "text.printer": "format_uir",
    "text.source": "ParseError",
    "walk": "substitute toposort transform",
}
_LAZY = {name: module for module, names in _NAMES_BY_MODULE.items() for name in names.split()}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _LAZY:
            raise AttributeError(f"module 'uop_ir' has no attribute {name!r}")
        globals()[name] = getattr(importlib.import_module(f"uop_ir.{_LAZY[name]}"), name)
        return globals()[name]

    def __dir__() -> list[str]:
        return sorted({*globals(), *_LAZY})
