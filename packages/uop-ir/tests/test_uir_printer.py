"""Printing and then parsing gives back the very same nodes."""

import numpy as np
import pytest
from naive_loops import random_program

from uop_ir import (
    DOT_OPS,
    AxisKind,
    Graph,
    Hazard,
    Kernel,
    Op,
    ParseError,
    UOp,
    Window,
    dtypes,
    format_uir,
    parse,
    toposort,
)
from uop_ir.ops import ELEMENTWISE_OPS
from uop_ir.text.forms import HEADER, NAMES

f32, i32, i64 = dtypes.f32, dtypes.i32, dtypes.i64


def test_standard_nodes_print_as_standard_text():
    x = UOp.param(0, f32, (2,))
    assert format_uir((x * 0.1).reduce(Op.ADD) + -0.0).splitlines() == [
        "%0 = param 0 dtype=f32 shape=[2]",
        "%1 = expand 0.1 shape=[2]",
        "%2 = mul %0 %1",
        "%3 = reduce %2 op=add",
        "%out = add %3 -0.0",
    ]


def test_floats_read_back_to_the_same_bits():
    bits = np.random.default_rng(0).integers(0, 2**32, 2000).astype(np.uint32)
    edges = [0.0, -0.0, 1e-45, 3.4028235e38, 16777216.0, 1e16, np.inf, -np.inf, np.nan]
    twice_rounded = np.array([0x15AE43FD], np.uint32).view(np.float32).tolist()
    values = [*bits.view(np.float32).tolist(), *edges, *twice_rounded]
    node = UOp(Op.STACK, tuple(UOp.const(value, f32) for value in values))
    assert parse(format_uir(node))["out"] is node


def every_op():
    x, n = UOp.param(0, f32, (4, 6)), UOp.param(1, i64, (3,))
    window = Window((2, 2), (1, 2), (2, 1))
    windows = UOp(Op.WINDOW, (x,), window)
    rows = UOp(Op.GATHER, (x, n))
    zero = UOp.const(0, i64)
    hazard = Hazard("index", 'a "label" # [é]\\ \n=')
    nodes = [
        *(x.apply(Op(name)) for name in ("detach", "stage", "argsort")),
        *(x.cast(dtype) for dtype in dtypes.all),
        *(UOp.const(1 / 3 if d.is_float else d.limits[1], d) for d in dtypes.all),
        x.lt(x).where(x, x).bitcast(i32),
        x.reshape((24,)).pad([(1, 0)]).shrink([1], (0,)),
        x.permute((1, 0)).reduce(Op.MAX, 2).expand((2**33,)),
        UOp(Op.STACK, (UOp(Op.INDEX, (x, zero)),)),
        UOp(Op.INDEX, (x,)),
        UOp(Op.IOTA, (), None, i32, (5,)),
        UOp(Op.FLIP, (x,), (1,)),
        UOp(Op.CAT, (x, x), 1),
        UOp(Op.FOLD, (windows,), window, shape=x.shape),
        UOp(Op.SCATTER_ADD, (x, n, rows)),
        UOp(Op.UPDATE, (x, rows, zero, zero)),
        UOp(Op.SCAN, (x,), Op.MUL),
        UOp(Op.GUARD, (x, x.lt(x)), hazard),
        UOp(Op.CALL, (x * x, x + x)),
        UOp(Op.ASSERT, (x, x)),
        UOp.alloc(7, f32, 1).load(),
        UOp.range(4, 3, AxisKind.UNROLL),
        x.reduce(Op.ADD).shrink([UOp.param(2, i32).maximum(0) % 2 ^ 1], (2,)),
    ]
    for op in ELEMENTWISE_OPS - {Op.WHERE, Op.CAST, Op.BITCAST}:
        for src in ((x,), (x, x), (n, n)):
            try:
                nodes.append(UOp(op, src))
            except ValueError:
                continue
    return nodes


def test_every_op_and_dtype_round_trips():
    x, lengths = UOp.param(0, dtypes.f32, (3,)), [UOp.param(1, dtypes.i64)]
    nodes = [*every_op(), x.prefix(lengths).reduce(Op.MAX, 1, lengths)]
    for node in nodes:
        assert parse(format_uir(node))["out"] is node, format_uir(node)
    elsewhere = {Op.ARRAY, Op.BUFFER, Op.STORE, Op.AFTER, Op.END, Op.CHECK, Op.KERNEL}
    unwritten = {Op.PREFETCH, *DOT_OPS, Op.REPEAT, Op.LAST, Op.HISTORY}
    assert {u.op for u in toposort(nodes)} | elsewhere == set(Op) - unwritten == set(NAMES)


@pytest.mark.parametrize("dtype", dtypes.all)
@pytest.mark.parametrize("shape", [(), (0, 2), (2, 3)])
def test_an_array_keeps_its_contents(dtype, shape):
    data = np.asarray(np.random.default_rng(1).uniform(0, 100, shape)).astype(dtype.numpy).T
    back = parse(format_uir(UOp.array(data)))["out"]
    assert (back.op, back.dtype, back.shape) == (Op.ARRAY, dtype, data.shape)
    assert back.arg.data.tobytes() == data.tobytes()


def test_a_graph_keeps_its_buffers_checks_and_kernels():
    a, b, unused = UOp.buffer(0, f32, 8), UOp.buffer(1, f32, 8), UOp.buffer(4, i32, 0)
    i = UOp.range(8, 5, AxisKind.VECTOR)
    x = a.at(i).load()
    body = i.end(UOp(Op.CHECK, (x.lt(9.0),), 1), b.at(i).store(x + 1.0))
    kernel = UOp(Op.KERNEL, (a.load() * 2.0, b), Kernel("e_8", (a, b), (body,)))
    roots = (UOp(Op.CHECK, (a.load().lt(5.0),), 0), b.after(kernel))
    graph = Graph((a, b, unused), roots, (Hazard("value", "too big"), Hazard("index", "far")))
    module = parse(format_uir(graph))
    assert (module.buffers, module.hazards) == (graph.buffers, graph.hazards)
    assert (module["out0"], module["out1"]) == roots
    assert set(roots) <= set(module.graph().roots)


def test_modules_with_loops_round_trip_before_and_after_lowering():
    count = 0
    for seed in range(40):
        try:
            module = parse(random_program(seed))
        except ParseError:
            continue
        text, graph = format_uir(module), module.graph()
        again = parse(text)
        assert not text.startswith(HEADER)
        assert again.names == module.names
        assert [a.tolist() for a in again.arrays()] == [a.tolist() for a in module.arrays()]
        assert parse(format_uir(graph)).graph() == graph
        count += 1
    assert count > 20


def test_names_are_kept_and_never_clash():
    x = UOp.param(0, i32)
    named = {"1": x * 2 + 3, "0": x, "same": x}
    module = parse(format_uir(named))
    assert {name: module[name] for name in named} == named
    with pytest.raises(ValueError, match="letters"):
        format_uir({"a b": x})


KERNEL = """extensions 1
%b = buffer 4 dtype=i32 slot=0
%k = kernel %b name={name} {{
  %p = buffer 4 dtype=i32 slot={slot}
  %i = range {count}
  %v = shrink %p %i shape=[]
  %s = store %v {value}
  %e = end %s %i
{close}
%b1 = after %b %k
"""
SOUND = {"name": "l_4", "slot": 0, "count": 4, "value": "%i", "close": "} %e"}


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"name": "main(){}"}, "a name such as"),
        ({"slot": 1}, "gap"),
        ({"count": 5}, "provably"),
        ({"value": "%b"}, "defined above"),
        ({"close": "} %s"}, "still open"),
        ({"close": "} %i"}, "stores, ends and checks"),
        ({"close": "%x = load %p\n} %e"}, "a scalar"),
        ({"close": "%x = stack 1\n} %e"}, "may hold"),
    ],
)
def test_a_kernel_is_checked_too(change, reason):
    parse(KERNEL.format(**SOUND))
    with pytest.raises(ParseError, match=reason):
        parse(KERNEL.format(**SOUND | change))
