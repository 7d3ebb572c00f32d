"""A solution to the simplifier lab: a few local rules, applied from the leaves up.

uop check simplifier my_simplifier:simplify
"""

import math

from uop_ir import CORE_ALU_OPS, FaultError, Op, UOp, evaluate, transform

COMMUTATIVE = (Op.ADD, Op.MUL, Op.MAX, Op.XOR)


def simplify(roots, context):
    """For each root, a node with the same bits and no more work."""
    return transform(roots, simplest)


def simplest(node):
    """Apply rules until none fits. The node's operands are as simple as they can be already."""
    while node.src:
        results = (rule(node) for rule in (fold, arithmetic, choices, shapes))
        if (simpler := next(filter(None, results), None)) is None:
            break
        node = simpler
    return node


def constant(node):
    """The number that every element of `node` is, or None."""
    scalar = node.src[0] if node.op is Op.EXPAND else node
    return scalar.arg if scalar.op is Op.CONST else None


def fold(node):
    """The interpreter rounds and wraps as the op does, which Python's own arithmetic would not."""
    if node.op not in CORE_ALU_OPS or any(constant(x) is None for x in node.src):
        return None
    scalar = node.with_src(tuple(UOp.const(constant(x), x.dtype) for x in node.src))
    try:
        [value] = evaluate([scalar])
    except FaultError:
        return None
    return node.like(value.item())


def arithmetic(node):
    if node.op not in (*COMMUTATIVE, Op.DIV, Op.MOD, Op.SHL):
        return None
    op, (x, y) = node.op, node.src
    if op in COMMUTATIVE and constant(x) is not None and constant(y) is None:
        return node.with_src((y, x))  # so that the rules below look for a constant on one side
    if x is y and op in (Op.MAX, Op.XOR):
        return x if op is Op.MAX else x.like(0)
    if (c := constant(y)) is None:
        return None
    if x.dtype.is_float:
        # -0.0 + 0.0 is 0.0, so only the negative zero changes nothing.
        is_negative_zero = c == 0 and math.copysign(1, c) < 0
        return x if (op is Op.MUL and c == 1) or (op is Op.ADD and is_negative_zero) else None
    if (op, c) in ((Op.ADD, 0), (Op.XOR, 0), (Op.SHL, 0), (Op.MUL, 1), (Op.DIV, 1)):
        return x
    if (op, c) in ((Op.MUL, 0), (Op.MOD, 1)):
        return x.like(0)
    if op in (Op.ADD, Op.MUL) and x.op is op and constant(x.src[1]) is not None:
        return x.src[0].apply(op, fold(x.src[1].apply(op, y)))  # wrapping keeps this law
    return None


def choices(node):
    first = node.src[0]
    if node.op is Op.WHERE:
        if constant(first) is not None:
            return node.src[1] if constant(first) else node.src[2]
        if node.src[1] is node.src[2]:
            return node.src[1]
    if node.op is Op.CAST and first.dtype is node.dtype:
        return first
    if node.op is Op.CMPLT and first is node.src[1]:
        return node.like(False)
    return None


def shapes(node):
    x = node.src[0]
    if node.op in (Op.RESHAPE, Op.EXPAND, Op.PAD, Op.SHRINK) and node.shape == x.shape:
        return x
    if node.op is Op.RESHAPE and x.op is Op.RESHAPE:
        return x.src[0].reshape(node.shape)
    if node.op is Op.PERMUTE and list(node.arg) == sorted(node.arg):
        return x
    if node.op is Op.PERMUTE and x.op is Op.PERMUTE:
        return x.src[0].permute([x.arg[axis] for axis in node.arg])
    if node.op is Op.INDEX and x.op is Op.STACK and len(node.src) == 2:
        k = constant(node.src[1])
        return x.src[k] if k in range(len(x.src)) else None
    return None
