"""Fast numerics rearrange convolutions: the values stay, and the loops are the good ones."""

import pytest
from kernelize_helpers import AVX2, check, conv, data, fold, plan_of, schedules_of

from uop_ir import Context, Op, UOp, Window, dtypes


def depthwise(x, w, step=1):
    x = x.pad([(0, 0), (0, 0), (1, 1), (1, 1)])
    patches = UOp(Op.WINDOW, (x,), Window(w.shape[1:], (step, step), (1, 1)))
    taps = w.reshape((1, w.shape[0], 1, 1, *w.shape[1:])).expand(patches.shape)
    return fold(patches * taps, Op.ADD, 4, 5)


def transposed(g, w, step, dilation=(1, 1), crop=0, extra=0):
    """`g` is (inputs, outputs or 1, *places), and `w` is (inputs, outputs, *taps)."""
    n = len(step)
    window, places = Window(w.shape[2:], step, dilation[:n]), g.shape[2:]
    shape = (*w.shape[:2], *places, *window.size)
    image = g.reshape((*g.shape, *[1] * n)).expand(shape)
    kernel = w.reshape((*w.shape[:2], *[1] * n, *window.size)).expand(shape)
    full = [
        (p - 1) * s + (k - 1) * d + 1 + extra for p, k, s, d in zip(places, *window, strict=True)
    ]
    y = UOp(Op.FOLD, (fold(image * kernel, Op.ADD, 0),), window, shape=(w.shape[1], *full))
    return y.shrink([0, *[crop] * n], (w.shape[1], *(x - 2 * crop for x in full))) if crop else y


def folds_left(plan):
    return sum(node.op is Op.FOLD for kernel in plan.kernels for node in kernel.note.nodes)


@pytest.mark.parametrize(
    ("g", "w", "step", "more"),
    [
        ((3, 1, 5, 6), (3, 2, 3, 3), (1, 1), {"crop": 1}),
        ((3, 1, 5, 6), (3, 2, 2, 3), (1, 1), {"dilation": (2, 1)}),
        ((2, 1, 4, 5), (2, 2, 3, 3), (2, 2), {"crop": 1, "extra": 1}),
        ((2, 1, 3, 4), (2, 2, 4, 2), (2, 2), {}),
        ((2, 1, 4, 4), (2, 2, 5, 1), (3, 2), {"crop": 2}),
        ((2, 1, 9), (2, 3, 5), (4,), {"crop": 5}),
        ((1, 2, 2, 18), (1, 2, 3, 3), (2, 2), {"crop": 1}),
        ((1, 8, 3, 3), (1, 8, 3, 3), (1, 1), {"crop": 1}),
    ],
)
def test_a_transposed_convolution_becomes_a_plain_one(g, w, step, more):
    assert folds_left(check(transposed(data(*g), data(*w), step, **more))) == 0


def test_a_fold_stays_where_a_convolution_would_waste_work_or_change_exact_bits():
    one_place = transposed(data(64, 1, 1, 1), data(64, 2, 4, 4), (1, 1))
    gaps = transposed(data(2, 1, 3, 3), data(2, 2, 2, 2), (2, 2), (2, 2))
    assert folds_left(plan_of(one_place)) == folds_left(check(gaps)) == 1
    plain = transposed(data(3, 1, 4, 4), data(3, 2, 3, 3), (1, 1))
    assert folds_left(check(plain, context=Context("exact", 1, AVX2))) == 1


@pytest.mark.parametrize("channels", [9, 80])
def test_a_convolution_sums_its_channels_innermost(channels):
    plan = check(conv(data(1, channels, 2, 3), data(8, channels, 3, 3)))
    (line,) = (line for line in schedules_of(plan) if "Tiles(" in line)
    assert line.split(":")[0].endswith({9: "k0=3 k1=3 k2=9", 80: "k0=2 k1=3 k2=3 k3=40"}[channels])


@pytest.mark.parametrize("step", [1, 2])
def test_a_depthwise_convolution_of_small_planes_has_channels_in_its_lanes(step):
    plan = check(depthwise(data(1, 11, 5, 5), data(11, 3, 3), step))
    assert "i0=11 " in schedules_of(plan)[-1] and "lane='i0', lanes=8" in schedules_of(plan)[-1]


def test_a_depthwise_convolution_of_wide_planes_pads_each_as_it_goes():
    plan = plan_of(depthwise(data(4, 16, 56, 56), data(16, 3, 3)))
    assert len(plan.kernels) == 1 and schedules_of(plan)[0].startswith("Rows(")


@pytest.mark.parametrize(("height", "width", "padding"), [(3, 4, 1), (1, 3, 1), (2, 2, 2)])
def test_an_image_is_made_inside_its_padding_and_read_there(height, width, padding):
    x = conv(data(1, 2, height, width), data(8, 2, 1, 1), padding=0).maximum(0.0)
    size = 2 * padding + 1
    plan = check(conv(x, data(8, 8, size, size), padding) + x)
    large = [b.size for b in plan.buffers if b.slot is None and b.size >= x.size]
    assert large == [8 * (height + 2 * padding) * (width + 2 * padding)]


def test_an_image_that_is_also_an_output_or_padded_twice_keeps_its_values():
    x = conv(data(1, 8, 3, 3), data(8, 8, 1, 1), padding=0).maximum(0.0)
    narrow, wide = conv(x, data(8, 8, 3, 3)), conv(x, data(8, 8, 5, 5), padding=2)
    check(narrow, x)
    check(narrow + wide, fold(x, Op.ADD, 2, 3), x.reshape((9, 8)) * 2)
    check(narrow, UOp(Op.UPDATE, (x, data(1, 1, 1, 3), *[UOp.const(0, dtypes.i64)] * 4)) * 2)


def test_wide_planes_that_a_product_makes_go_channels_last():
    x = conv(data(1, 8, 56, 56), data(48, 8, 1, 1), padding=0).maximum(0.0)
    plan = plan_of(depthwise(x, data(48, 3, 3)))
    assert "i0=48 " in schedules_of(plan)[-1] and "lane='i0', lanes=8" in schedules_of(plan)[-1]
    assert sum(b.size > x.size for b in plan.buffers if b.slot is None) == 1
    assert all(b.size != x.size for b in plan.buffers if b.slot is None)
