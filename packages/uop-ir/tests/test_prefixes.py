"""Lengths that are known only at run time: what the ops mean, and their lowering."""

import numpy as np
import pytest

import uop_ir
from uop_ir import Graph, Op, UOp, band_of, dtypes
from uop_ir.lower.prefixes import lower_prefixes

FOLDS = {Op.ADD: np.sum, Op.MUL: np.prod, Op.MAX: np.max}


def scalar(n):
    return UOp.array(np.array(n, np.int64))


@pytest.mark.parametrize("op", FOLDS)
@pytest.mark.parametrize("dtype", [np.float32, np.int32])
def test_only_the_terms_within_the_lengths_are_folded(op, dtype):
    data = np.full((4, 2, 5), np.nan if dtype is np.float32 else 99, dtype)
    data[:3, :, :2] = -np.arange(1, 13).reshape(3, 2, 2)
    total = UOp.array(data).reduce(op, 2, [scalar(3), None, scalar(2)])
    lowered = lower_prefixes(Graph.of([], [total])).roots[0].src[1].src[1]
    assert Op.REDUCE_PREFIX not in {u.op for u in uop_ir.toposort([lowered])}
    for node in (total, lowered):
        (found,) = uop_ir.evaluate([node])
        assert found[:2].tolist() == FOLDS[op](data[:3, :, :2], (0, 1)).tolist()


def test_a_length_is_clamped_and_the_interpreter_spoils_what_lies_past_it():
    x = UOp.array(np.ones(3, np.float32))
    found = uop_ir.evaluate([x.prefix([scalar(n)]) for n in (-1, 2, 7)])
    assert [int(np.isnan(row).sum()) for row in found] == [2, 1, 0]
    assert x.prefix([None]) is x


def test_the_ops_are_printed_and_read_back():
    length = UOp.buffer(1, dtypes.i64, 1).load().reshape(())
    x = UOp.buffer(0, dtypes.f32, 12).load().reshape((3, 4))
    y = x.reduce(Op.ADD, 1, [length, None]).prefix([length])
    assert uop_ir.parse(uop_ir.format_uir(y)).names["out"] is y


def test_each_size_is_in_its_own_band_with_all_the_others_of_that_band():
    for size in range(5000):
        band = band_of(size)
        assert size in band
        assert band_of(band[0]) == band_of(band[-1]) == band
    assert len(band_of(0)) == len(band_of(1)) == 1
