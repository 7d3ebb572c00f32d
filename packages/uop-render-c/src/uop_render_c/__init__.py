"""Plans to C (`render`), and C to something that runs (`load`). Either works without the other."""

from uop_render_c.runtime.program import load
from uop_render_c.stage import render

__all__ = ["load", "render"]
