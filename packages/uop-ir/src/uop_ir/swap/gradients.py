"""Calling an autodiff that has no rule for some of the nodes.

Take  y = f(tanh(g(x))),  and a stage that knows f and g but not tanh. The tanh is hidden behind a
param p, which cuts the graph into the two pieces f(p) and g(x). The gradient must still cross it:

    y  --stage-->  p  --our rule for tanh-->  g(x)  --stage-->  x

We could call the stage once for each piece. But the share that tanh will hand to g(x) can be a
param too, s, and the gradient of  sum(g(x) * s)  with respect to g(x) is just s. So one call does:

  1. The stage differentiates  f(p) + sum(g(x) * s)  with respect to p and x.
  2. Its answer for p is the gradient of the tanh. From that, our rule builds the real share.
  3. The real share replaces s in the stage's answer for x.

With many hidden nodes, steps 2 and 3 go from y backwards, so each share is known before it is used.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from functools import partial, reduce

from uop_ir.dtype import dtypes
from uop_ir.node import UOp
from uop_ir.ops import Op
from uop_ir.repeats.gradient import Differentiate, gradients_across_loops
from uop_ir.stages import Context
from uop_ir.swap.boundary import PAGE_VALUE_OPS, call_stage, describe
from uop_ir.swap.config import settings
from uop_ir.swap.registry import declared_ops, is_swapped, load_stage, stage
from uop_ir.swap.verify import verify_leaves, verify_nodes
from uop_ir.swap.view import Restorer, View, has_unknown_dtype, is_value
from uop_ir.walk import substitute, toposort


def gradients(
    y: UOp, xs: Sequence[UOp], context: Context | None = None, inside: Differentiate | None = None
) -> list[UOp]:
    """The gradient of the scalar `y` with respect to each of `xs`, from the autodiff in use.

    Calls must have been inlined. `inside(y, xs)` stands in for this function in a loop's body.
    """
    context = context or settings().context()
    if any(u.op is Op.REPEAT for u in toposort([y])):
        plain = partial(gradients, context=context)
        return gradients_across_loops(y, xs, plain, inside or plain)
    if not is_swapped("autodiff"):
        return verify_nodes(call_stage("autodiff", y, xs, context), xs, describe("autodiff"))
    graph = _CutGraph(y, xs, context)
    return graph.cross_the_cuts(graph.ask_the_stage())


class _CutGraph:
    """The graph from `xs` to `y`, cut at each node that the autodiff in use has no rule for."""

    def __init__(self, y: UOp, xs: Sequence[UOp], context: Context) -> None:
        self.y, self.xs, self.context = y, xs, context
        self.nodes = toposort([y, *xs])
        theirs = stage("autodiff")
        extra_ops = declared_ops(theirs)

        def hides(node: UOp) -> bool:
            has_no_rule = node.op not in extra_ops and _has_no_rule(node)
            return has_no_rule or has_unknown_dtype(node, theirs)

        self.view = view = View(self.nodes, hides)
        self.path = _on_a_path(self.nodes, y, xs)
        # The hidden nodes that the gradient must cross: the tanh.
        self.cuts = [u for u in view.hidden if u in self.path]
        # Their operands that the stage can see, each with a param for its share: g(x), and s.
        below = [x for u in self.cuts for x in u.src if x in self.path and x not in view.hidden]
        self.share_params = {x: view.new_param(x) for x in dict.fromkeys(below)}

    def ask_the_stage(self) -> dict[UOp, UOp]:
        """Step 1: the stage's gradient for each x and each cut that it can see, made of params."""
        shown, hidden = self.view.shown, self.view.hidden
        terms = [] if self.y in hidden else [shown[self.y]]
        terms += [_dot(shown[x], share) for x, share in self.share_params.items()]
        used_by_shown_nodes = {x for u in self.path if u not in hidden for x in u.src}
        asked = [x for x in self.xs if x not in hidden]
        asked += [u for u in self.cuts if u in used_by_shown_nodes]
        if not terms or not asked:
            return {}
        total, variables, who = _sum(terms), [shown[x] for x in asked], describe("autodiff")
        answers = call_stage("autodiff", total, variables, self.context)
        answers = verify_nodes(answers, variables, who)
        verify_leaves(answers, [total, *variables], who)
        return dict(zip(asked, answers, strict=True))

    def cross_the_cuts(self, answers: dict[UOp, UOp]) -> list[UOp]:
        """Steps 2 and 3: the gradient for each x, made of real nodes."""
        restore = Restorer(set(self.share_params.values()), describe("autodiff"))
        restore.known |= {self.view.shown[u]: u for u in self.nodes}
        from_cuts: dict[UOp, list[UOp]] = defaultdict(list)  # the shares that our rules handed out
        if self.y in self.view.hidden:
            from_cuts[self.y].append(self.y.like(1))

        def gradient_of(node: UOp) -> UOp:
            shares = [restore(answers[node])] if node in answers else []
            # The stage's answer for a node that it can see has the cuts' shares in it already.
            shares += from_cuts[node] if node in self.view.hidden else []
            return _sum(shares or [node.like(0)])

        for node in reversed(self.nodes):  # so that all of a node's users come before it
            if node in self.share_params:
                restore.known[self.share_params[node]] = _sum(from_cuts[node] or [node.like(0)])
            elif node in self.view.hidden and node in self.path:
                for x, share in _our_shares(node, gradient_of(node), self.path, self.context):
                    from_cuts[x].append(share)
        return [gradient_of(x) for x in self.xs]


def _has_no_rule(node: UOp) -> bool:
    """Whether the language's table of gradients leaves this node out."""
    if not is_value(node):
        return node.op is Op.KERNEL
    if any(
        not u.size or (u.dtype.is_float and u.dtype is not dtypes.f32) for u in (node, *node.src)
    ):
        return True
    if node.op in (Op.SHRINK, Op.INDEX):
        return any(x.op is not Op.CONST for x in node.src[1:])
    if node.op is Op.REDUCE:
        return node.arg.op is Op.MUL
    return node.op not in PAGE_VALUE_OPS and node.op not in (Op.LOAD, Op.RANGE, Op.CALL)


def _on_a_path(nodes: Sequence[UOp], y: UOp, xs: Sequence[UOp]) -> set[UOp]:
    """The float values through which a gradient can flow from `y` to one of `xs`."""
    varying = set(xs)
    for node in nodes:
        if node.dtype.is_float and node.op is not Op.DETACH and not varying.isdisjoint(node.src):
            varying.add(node)

    def receivers(node: UOp) -> list[UOp]:
        return [] if node.op is Op.DETACH else [x for x in node.src if x in varying]

    return set(toposort([y], receivers))


def _our_shares(
    node: UOp, gradient: UOp, path: set[UOp], context: Context
) -> list[tuple[UOp, UOp]]:
    """What our autodiff hands to each operand on the path, for one node whose gradient is given.

    It is shown that node alone, on params, so that it walks no further.
    """
    params = {
        x: UOp.param(k, x.dtype, x.shape)
        for k, x in enumerate(node.src)
        if x.op is not Op.CONST or x in path
    }
    if not (receivers := [x for x in params if x in path]):
        return []
    alone = node.with_src(tuple(params.get(x, x) for x in node.src))
    weight = UOp.param(len(node.src), node.dtype, node.shape)
    wide = dtypes.f32 if node.dtype.is_storage else node.dtype
    y = _dot(alone.cast(wide), weight.cast(wide))
    shares = load_stage("autodiff", "default")(y, [params[x] for x in receivers], context)
    real = {weight: gradient} | {param: x for x, param in params.items()}
    return list(zip(receivers, substitute(shares, real), strict=True))


def _sum(terms: Sequence[UOp]) -> UOp:
    if len(terms) > 1 and terms[0].dtype.is_storage:  # f16 and bf16 have no addition
        return _sum([term.cast(dtypes.f32) for term in terms]).cast(terms[0].dtype)
    return reduce(UOp.__add__, terms)


def _dot(a: UOp, b: UOp) -> UOp:
    return (a * b).reduce(Op.ADD, len(a.shape)) if a.shape else a * b
