"""Applying an operation. Its Python runs once for each signature; after that it is only recorded.

`apply` takes a function on `UOp`s, and `traced` one on tensors. Either checks its arguments as it
runs, so a mistake raises at the line that made it, and is not cached.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, ParamSpec, TypeVar

from uop_ir import DType, Scalar, UOp, wants_origins
from uop_tensor.engine.cache import Cache
from uop_tensor.engine.handle import H, Handle, state, unwatched, value_of, wrap
from uop_tensor.engine.origins import located
from uop_tensor.engine.realize import catch_up
from uop_tensor.engine.repeats import like_runs, turns_of_total
from uop_tensor.engine.value import Recipe, Value, Walk, number_value, params_for

P = ParamSpec("P")
R = TypeVar("R")

# So that a running total which nobody reads does not grow for ever, a lazy chain is computed
# without being asked for once it is this long; a forward pass of 30 transformer blocks is shorter.
DEEPEST = 1200
# Each link may hold a whole forward pass and the weights of its day, so a chain is also computed
# once it has grown in this many turns of a loop.
MOST_TURNS = 8

_recipes: Cache[Recipe] = Cache(16384)
_traces: Cache[tuple[Recipe, bool]] = Cache(4096)


def record(recipe: Recipe, src: Sequence[Value]) -> Value:
    """The lazy value of `recipe` on `src`. A chain that has grown too long is computed first.

        for batch in loader:
            total = total + loss_of(batch)      # nobody reads `total`, and it holds every batch

    If an operand is still lazy although the clock has moved since it was made, then its chain has
    lived through one more turn. So has a total whose new term repeats its last: see `repeats`.
    """
    if wants_origins():
        recipe = located(recipe)
    tracked, depth, turns, now = False, 0, 0, state.clock
    for x in src:
        if x.tracked:
            tracked = True
        if x.depth:
            if x.depth > depth:
                depth = x.depth
            if x.turns >= turns:
                # A chain with a gradient may be a recurrent network, which takes new data at each
                # position of one sequence. So for it only a plan that ran ends a turn.
                turn_began = state.last_run if x.tracked else now
                turns = x.turns + (x.made_at < turn_began)
        elif x.turns > turns:
            turns = x.turns
    if len(src) == 2 and (src[0].op is recipe or src[1].op is recipe):
        turns = max(turns, turns_of_total(recipe, src))
    elif len(src) > 2 * MOST_TURNS and not (tracked or state.symbolic):
        for run in like_runs(src, MOST_TURNS):
            catch_up(run)
    if tracked and (state.no_grad or True not in recipe.differentiable):
        tracked = False
    if (depth >= DEEPEST or turns >= MOST_TURNS) and not state.symbolic:
        catch_up([x for x in src if x.depth > DEEPEST // 2 or x.turns >= MOST_TURNS - 1])
        depth, turns = max(x.depth for x in src), 0
    value = Value(recipe.types[0], recipe, tuple(src), tracked, depth + 1)
    value.turns, value.made_at = turns, now
    return value


def outputs_of(application: Value) -> list[Value]:
    recipe, tracked = application.op, application.tracked
    assert isinstance(recipe, Recipe)
    return [
        application.part(k, type, tracked and recipe.differentiable[k])
        for k, type in enumerate(recipe.types)
    ]


def apply(build: Callable[..., UOp], operands: Sequence[H], *settings: Hashable) -> H:
    """Record `build(*operands as nodes, *settings)`."""
    try:
        if (trace := state.trace) is None:
            result: H = wrap(apply_to_values(build, [x._value for x in operands], settings))
        else:
            src = [*map(value_of, operands)]
            result = wrap(unwatched(trace.precision.apply, build, src, settings))
    except AttributeError:
        if not (strangers := [x for x in operands if not isinstance(x, Handle)]):
            raise
        raise TypeError(f"expected a Tensor, not {type(strangers[0]).__name__}") from None
    return result


def apply_to_values(
    build: Callable[..., UOp], src: list[Value], settings: tuple[Hashable, ...]
) -> Value:
    key = (build, settings, *[x.type for x in src])
    if (recipe := _recipes.young.get(key) or _recipes.get(key)) is None:
        params = [UOp.param(k, *x.type) for k, x in enumerate(src)]
        recipe = _recipes.put(key, Recipe(params, [unwatched(build, *params, *settings)]))
    return record(recipe, src)


def interned(params: Sequence[UOp], outputs: Sequence[UOp]) -> Recipe:
    key = (tuple(params), tuple(outputs))
    return _recipes.get(key) or _recipes.put(key, Recipe(params, outputs))


def number(value: Scalar, dtype: DType) -> Any:
    """A Python number as a scalar operand: a constant until it is seen to change, then data."""
    return wrap(number_value(value, dtype))


def traced(function: Callable[P, R]) -> Callable[P, R]:
    """Make a pure function from tensors to a tensor, or a tuple of them, cost one operation.

    Its other arguments must be hashable, and each new value of one traces it again.
    """

    @functools.wraps(function)
    def call(*args: Any, **named: Any) -> Any:
        trace, src = state.trace, []
        parts: list[Any] = [function, *named]
        for x in (*args, *named.values()) if named else args:
            if isinstance(x, Handle):
                src.append(operand := x._value if trace is None else value_of(x))
                parts.append(operand.type)
            else:
                parts.append(x)
        key = tuple(parts)
        found = _traces.get(key) or _traces.put(key, unwatched(_trace, function, args, named))
        recipe, several = found
        value = record(recipe, src)
        return tuple(map(wrap, outputs_of(value))) if several else wrap(value)

    return call


def _trace(
    function: Callable[..., Any], args: Sequence[Any], named: dict[str, Any]
) -> tuple[Recipe, bool]:
    holes: list[Value] = []

    def hole(x: Any) -> Any:
        if not isinstance(x, Handle):
            return x
        holes.append(Value(x._value.type, tracked=x._value.type[0].is_float))
        return wrap(holes[-1])

    outside = state.trace, state.symbolic, state.no_grad
    try:
        state.trace, state.symbolic, state.no_grad = None, True, []
        result = function(*map(hole, args), **{name: hole(x) for name, x in named.items()})
    finally:
        state.trace, state.symbolic, state.no_grad = outside
    several = isinstance(result, tuple)
    walk, params = Walk([y._value for y in (result if several else [result])]), params_for(holes)
    if any(x not in params for x in walk.inputs):
        raise TypeError(f"{function.__name__} is traced, so each tensor must be an argument")
    return Recipe(list(params.values()), walk.lower(params, detach=True)), several
