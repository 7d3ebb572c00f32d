"""Having Python call us before each instruction of chosen frames, on this thread alone.

Python 3.11 does that through `sys.settrace`. Later ones have `sys.monitoring`, and only imitate
`settrace` with it. The imitation is not safe: when another thread runs the same code, 3.13 stops
reporting its instructions, and 3.12 may crash.
"""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable
from types import CodeType, FrameType, FunctionType, MethodType
from typing import Any, ClassVar, Protocol

from uop_tensor.engine.handle import state
from uop_tensor.engine.jit.modules import Kind, kind_of


class Follower(Protocol):
    def step(self, frame: FrameType) -> None: ...
    def raised(self, frame: FrameType) -> None: ...


def _nothing() -> None:
    """A call that Python should report, even if the function to be watched makes none."""


class Events:
    """`enter` is given each frame that starts or resumes, and may give it a follower."""

    def __init__(self, enter: Callable[[FrameType], Follower | None]) -> None:
        self.enter = enter
        self.followers: dict[FrameType | None, Follower] = {}  # of the frames that are running
        # At a debugger's prompt nothing is reported, and `breakpoint()` may take over midway.
        self.is_complete = False

    def run(self, function: Callable[..., Any], args: Any, named: Any) -> Any:
        raise NotImplementedError


class _Traced(Events):
    """A thread has one trace function, so ours hands on to the debugger that had its place."""

    def run(self, function: Callable[..., Any], args: Any, named: Any) -> Any:
        outer, mine, was_watching = sys.gettrace(), self.called, state.watching
        self.debugger: Any = outer if type(outer) in (FunctionType, MethodType) else None
        try:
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
            self.is_complete &= last is mine

    def called(self, frame: FrameType, event: str, argument: Any) -> Any:
        self.is_complete |= frame.f_code is _nothing.__code__
        if (follower := self.enter(frame)) is None:
            return None
        debugger = self.debugger and self.debugger(frame, event, argument)

        def follow(frame: FrameType, event: str, argument: Any) -> Any:
            nonlocal debugger
            if event == "opcode":
                follower.step(frame)
                return None  # which keeps this function in its place
            if event == "exception":
                follower.raised(frame)
            elif event == "return":
                self.followers.pop(frame, None)
            debugger = debugger and debugger(frame, event, argument)
            return None

        self.followers[frame], frame.f_trace_opcodes = follower, True
        return follow


class _Monitored(Events):
    """Events are switched on for all threads at once, so they stay on until the last is done."""

    lock = threading.Lock()
    running: ClassVar[dict[int, tuple[_Monitored, ...]]] = {}  # by thread
    codes: ClassVar[dict[int, CodeType]] = {}  # by id, those that report their instructions

    def run(self, function: Callable[..., Any], args: Any, named: Any) -> Any:
        debugger, was_watching, thread = sys.gettrace(), state.watching, threading.get_ident()
        outer = self.running.get(thread, ())
        try:
            with self.lock:
                self.running[thread], state.watching = (*outer, self), True
                _monitoring.set_events(_TOOL, _EVERYWHERE)
            _nothing()
            return function(*args, **named)
        finally:
            self.running[thread], state.watching = outer, was_watching
            self.is_complete &= sys.gettrace() is debugger
            with self.lock:
                if not outer:
                    del self.running[thread]
                if not self.running:
                    _monitoring.set_events(_TOOL, 0)
                    while self.codes:
                        _monitoring.set_local_events(_TOOL, self.codes.popitem()[1], 0)

    def entered(self, frame: FrameType) -> None:
        self.is_complete |= frame.f_code is _nothing.__code__
        if (follower := self.enter(frame)) is not None:
            self.followers[frame] = follower
            self.codes[id(frame.f_code)] = frame.f_code
            _monitoring.set_local_events(_TOOL, frame.f_code, _IN_FOLLOWED_CODE)

    def stepped(self, frame: FrameType) -> None:
        if follower := self.followers.get(frame):
            follower.step(frame)

    def raised(self, frame: FrameType) -> None:
        if follower := self.followers.get(frame):
            follower.raised(frame)

    def left(self, frame: FrameType) -> None:
        self.followers.pop(frame, None)


def _callback(method: Callable[[_Monitored, FrameType], None], may_disable: bool) -> Any:
    """What Python calls for an event, on any thread."""

    def callback(code: CodeType, *_: object) -> Any:
        frame = sys._getframe(1)
        is_unwatched = may_disable and kind_of(frame.f_globals.get("__name__")) is Kind.UNWATCHED
        if is_unwatched and code is not _nothing.__code__:
            return _monitoring.DISABLE  # this code need not be reported again
        for events in _Monitored.running.get(threading.get_ident(), ()) if state.watching else ():
            try:
                method(events, frame)
            except BaseException:  # the function may catch this and go on, with a step unseen
                events.is_complete = False
                raise
        return None

    return callback


_monitoring: Any = getattr(sys, "monitoring", None)
if _monitoring:
    # The numbers 3 and 4 are set aside for no kind of tool, and Hypothesis takes 3.
    _TOOL = next(k for k in (4, 3, 5, 2, 1, 0) if _monitoring.get_tool(k) is None)
    _monitoring.use_tool_id(_TOOL, "uop jit")
    _on = _monitoring.events
    _EVERYWHERE = _on.PY_START | _on.PY_RESUME | _on.PY_THROW | _on.RAISE | _on.PY_UNWIND
    _IN_FOLLOWED_CODE = _on.INSTRUCTION | _on.PY_RETURN | _on.PY_YIELD
    for _method, _events in [
        (_Monitored.entered, (_on.PY_START, _on.PY_RESUME, _on.PY_THROW)),
        (_Monitored.stepped, (_on.INSTRUCTION,)),
        (_Monitored.raised, (_on.RAISE,)),
        (_Monitored.left, (_on.PY_RETURN, _on.PY_YIELD, _on.PY_UNWIND)),
    ]:
        for _event in _events:
            _may_disable = _event in (_on.PY_START, _on.PY_RESUME)
            _monitoring.register_callback(_TOOL, _event, _callback(_method, _may_disable))

events_for: type[Events] = _Monitored if _monitoring else _Traced
