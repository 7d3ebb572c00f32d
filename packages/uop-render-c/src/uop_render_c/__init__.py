"""Plans to C (`render`), and C to something that runs (`load`). Either works without the other."""

from uop_render_c.renderer import render
from uop_render_c.runtime import load

__all__ = ["load", "render"]
