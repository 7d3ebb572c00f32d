"""Running a function while noting the Python state that it reads.

Python can call us before each instruction, as it does for a debugger. Each frame of the user's code
gets a `Shadow`, which follows those instructions and tells `Reads` what they touch.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable
from types import FrameType, FunctionType, MethodType
from typing import Any, TypeVar

from uop_tensor.engine.handle import state
from uop_tensor.engine.jit.guards import Guards
from uop_tensor.engine.jit.lookup import find_in_class
from uop_tensor.engine.jit.modules import Kind, kind_of
from uop_tensor.engine.jit.reads import Reads
from uop_tensor.engine.jit.shadow import Shadow

R = TypeVar("R")


def _nothing() -> None:
    """A call that Python should report, even if the function to be watched makes none."""


class Watcher:
    """`roots` are what the function is given, by name. Its globals need not be among them."""

    def __init__(self, roots: Iterable[tuple[str, object]] = ()) -> None:
        self.reads = Reads()
        for name, root in roots:
            self.reads.see(root, name)
            self.reads.methods(type(root))
            self.reads.facts.pop((id(root), "class"), None)  # which would keep it alive
        self.debugger: Any = None
        self.is_called = False

    def run(self, function: Callable[..., R], /, *args: Any, **named: Any) -> R:
        self.reads.see_callable(function, getattr(function, "__name__", "self"))
        outer, mine, was_watching = sys.gettrace(), self._enter, state.watching
        self.debugger = outer if type(outer) in (FunctionType, MethodType) else None
        sys._getframe().f_trace_opcodes = True  # Python 3.12 reports none unless a frame has asked
        try:
            sys._getframe().f_trace_opcodes = False
            state.watching = True
            sys.settrace(mine)
            _nothing()
            return function(*args, **named)
        finally:
            state.watching, last = was_watching, None
            try:
                last = sys.gettrace()
            finally:
                sys.settrace(outer if last is None or last is mine else last)
            # `breakpoint()` may have taken over, and at a debugger's prompt nothing is reported.
            if last is not mine or not self.is_called:
                self.reads.streams.append("the debugger")

    def changes(self) -> list[str]:
        """The names of the Python state that the function read, and will find changed."""
        guards, _ = self.reads.outcome()
        return [*(guard.name for guard in Guards(guards).broken()), *self.reads.streams]

    def _enter(self, frame: FrameType, event: str, argument: Any) -> Any:
        """Python calls this for each new frame, and then what this gives for each instruction."""
        self.is_called, kind = True, kind_of(frame.f_globals.get("__name__"))
        if kind is Kind.UNWATCHED or (kind is not Kind.WATCHED and not self._follows(frame, kind)):
            return None
        if kind is Kind.WATCHED:
            self.reads.enter(frame.f_code)
        shadow = Shadow(self.reads, frame, self.debugger and self.debugger(frame, event, argument))
        frame.f_trace, frame.f_trace_opcodes = shadow, True
        return shadow

    def _follows(self, frame: FrameType, kind: Kind) -> bool:
        """Whether to watch this call of a library's code, or of an optimizer's."""
        given = {id(x): x for x in frame.f_locals.values() if id(x) in self.reads.outside}
        caller_is_watched = isinstance(frame.f_back and frame.f_back.f_trace, Shadow)
        if kind is Kind.LENT:
            return bool(given) or caller_is_watched
        self.reads.handed |= given
        # A property, such as a schedule's `last_epoch`, may give its caller a plain number.
        member = find_in_class(type(frame.f_locals.get("self")), frame.f_code.co_name)
        return caller_is_watched and type(member) is property
