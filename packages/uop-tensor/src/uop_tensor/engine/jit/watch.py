"""Running a function while noting the Python state that it reads.

Python can call us before each instruction, as it does for a debugger. Each frame of the user's code
gets a `Shadow`, which follows those instructions and tells `Reads` what they touch.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable
from types import FrameType
from typing import Any, TypeVar, cast

from uop_tensor.engine.jit.events import events_for
from uop_tensor.engine.jit.guards import Guards
from uop_tensor.engine.jit.lookup import find_in_class
from uop_tensor.engine.jit.modules import Kind, kind_of
from uop_tensor.engine.jit.reads import Reads
from uop_tensor.engine.jit.shadow import Shadow

R = TypeVar("R")


class Watcher:
    """`roots` are what the function is given, by name. Its globals need not be among them."""

    def __init__(self, roots: Iterable[tuple[str, object]] = ()) -> None:
        self.reads = Reads()
        for name, root in roots:
            self.reads.see(root, name)
            self.reads.methods(type(root))
            self.reads.facts.pop((id(root), "class"), None)  # which would keep it alive
        self.followed: Container[FrameType | None] = ()

    def run(self, function: Callable[..., R], /, *args: Any, **named: Any) -> R:
        self.reads.see_callable(function, getattr(function, "__name__", "self"))
        events = events_for(self._enter)
        self.followed = events.followers
        try:
            return cast(R, events.run(function, args, named))
        finally:
            if not events.is_complete:
                self.reads.streams.append("the debugger")

    def changes(self) -> list[str]:
        """The names of the Python state that the function read, and will find changed."""
        guards, _ = self.reads.outcome()
        return [*(guard.name for guard in Guards(guards).broken()), *self.reads.streams]

    def _enter(self, frame: FrameType) -> Shadow | None:
        kind = kind_of(frame.f_globals.get("__name__"))
        if kind is Kind.UNWATCHED or (kind is not Kind.WATCHED and not self._follows(frame, kind)):
            return None
        if kind is Kind.WATCHED:
            self.reads.enter(frame.f_code)
        return Shadow(self.reads, frame)

    def _follows(self, frame: FrameType, kind: Kind) -> bool:
        """Whether to watch this call of a library's code, or of an optimizer's."""
        given = {id(x): x for x in frame.f_locals.values() if id(x) in self.reads.outside}
        caller_is_watched = frame.f_back in self.followed
        if kind is Kind.LENT:
            return bool(given) or caller_is_watched
        self.reads.handed |= given
        # A property, such as a schedule's `last_epoch`, may give its caller a plain number.
        member = find_in_class(type(frame.f_locals.get("self")), frame.f_code.co_name)
        return caller_is_watched and type(member) is property
