"""Read by mypy, which checks here that each of our stages keeps its protocol."""

import uop_kernelize
import uop_render_c
from uop_ir import stages
from uop_ir.autodiff import autodiff
from uop_ir.expander import expander
from uop_ir.simplifier import simplifier

our_autodiff: stages.Autodiff = autodiff
our_expander: stages.Expander = expander
our_simplifier: stages.Simplifier = simplifier
our_kernelizer: stages.Kernelizer = uop_kernelize.kernelize
our_scheduler: stages.Scheduler[uop_kernelize.Work, uop_kernelize.Schedule] = uop_kernelize.schedule
our_renderer: stages.Renderer = uop_render_c.render
our_runtime: stages.Runtime = uop_render_c.load
