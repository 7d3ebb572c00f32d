"""Writing to tensors: every kind of index, views, histories, and no write that vanishes."""

import runpy

import numpy as np
import pytest
from pytest import raises, warns
from tensor_checks import compiles, grid, ones, param, same, together

from uop_tensor import GradientError, Tensor, dtypes, jit, nn, no_grad

pytestmark = pytest.mark.filterwarnings("error")
both_ways = pytest.mark.parametrize("wrap", [lambda f: f, jit], ids=["plain", "jit"])

CUBE = np.arange(60, dtype=np.float32).reshape(3, 4, 5)
at = np.s_
INDICES = [
    *(at[1], at[-1, 2, 0], at[...], at[:, 1:3], at[None, ..., 2, None], at[:, 3:1]),
    *(at[::2, ::-1, 1::3], at[[2, 0]], at[:, [0, 3], [-1, 1]], at[[[0], [1]], 1:, [4, 2]]),
    *(at[CUBE % 7 == 0], at[:, CUBE[0] > 11], at[..., CUBE[0, 0] > 2], at[::2, CUBE[0, :, 0] > 5]),
    at[CUBE[:, 0, 0] > 5, 1],
]


@pytest.mark.slow
def test_every_index_that_reads_also_writes_and_passes_gradients():
    expected = {}
    for index in INDICES:
        x, want = param(CUBE), CUBE.copy()
        patch = param(-np.arange(want[index].size, dtype="f").reshape(want[index].shape))
        filled, y = Tensor(CUBE), x * 1
        filled[index], want[index] = 7, 7
        expected[filled] = want.copy()
        y[index], want[index] = patch, patch.numpy()
        (y * Tensor(CUBE)).sum().backward([x, patch])
        kept = CUBE.copy()
        kept[index] = 0
        expected |= {y: want, x.grad: kept, patch.grad: CUBE[index]}
    together(expected)


def test_the_value_is_broadcast_and_cast_and_the_last_write_counts():
    x, flags, earlier = Tensor.zeros(3, 2, dtype=dtypes.i32), Tensor([False, False]), grid()
    row = earlier[0]
    x[[0, 2, 0]] = Tensor([[[1.9], [2.0], [3.0]]])
    x[1] = [4, 5]
    x[1] += 10
    flags[[1]] = True
    earlier[0] = 9
    together({x: [[3, 3], [14, 15], [2, 2]], flags: [False, True], row: [0, 1, 2]})
    with raises(ValueError, match=r"\(3,\) does not fit"):
        x[0] = ones(3)
    with raises(OverflowError):
        x[0] = 2**31


def test_a_bad_index_leaves_the_tensor_as_it_was():
    x = Tensor([1.0, 2.0])
    x[Tensor([0, 5])] = 0
    with raises(IndexError, match="it is 5"):
        x.tolist()
    same(x, [1, 2])


def test_a_loop_of_writes_is_not_compiled_for_each_index():
    x = Tensor.zeros(41)
    with compiles() as built:
        for k in range(41):
            x[k] = k
        same(x, np.arange(41))
    assert len(built) <= 4


@both_ways
def test_a_write_to_a_view_reaches_the_tensor(wrap):
    xs = [grid() for _ in range(9)]

    @wrap
    def write(a, b, c, d, e, f, g, h):
        a[0].assign(a[0] + 10)
        b.T.assign(b.T * 2)
        c.reshape(-1)[4] += 10
        d[1][2] += 4
        d[1, 2].data += 6
        e.detach().assign(e + 1)
        f.T[1:].flatten()[0] += 10
        g.diagonal().assign(g.diagonal() + 10)
        h.chunk(3, 1)[2][h[:, 2:] > 4] = -1
        xs[8].data[:, 0] += 10

    write(*xs[:8])
    write(*xs[:8])
    changed = [
        *([[20, 21, 22], [3, 4, 5]], [[0, 4, 8], [12, 16, 20]], [[0, 1, 2], [3, 24, 5]]),
        *([[0, 1, 2], [3, 4, 25]], [[2, 3, 4], [5, 6, 7]], [[0, 21, 2], [3, 4, 5]]),
        *([[20, 1, 2], [3, 24, 5]], [[0, 1, 2], [3, 4, -1]], [[20, 1, 2], [23, 4, 5]]),
    ]
    together(dict(zip(xs, changed, strict=True)))


@both_ways
def test_writes_to_a_parameter_and_to_its_gradient(wrap):
    p = param([1.0, 2.0, 3.0])
    opt = nn.SGD([p], lr=1)

    @wrap
    def edit():
        p.grad[0] = 0
        p.grad.data.assign(p.grad * 2)
        p.data.assign(p + 10)
        p.data[p > 12] = 0
        p[1].assign(5)
        with no_grad():
            p[0] += 1

    p.sum().backward()
    edit()
    opt.step()
    same(p, [12, 3, -2])
    assert p.is_leaf and p.requires_grad
    with raises(GradientError, match="no_grad"):
        p[0] = 1


def test_a_view_that_is_held_is_a_value_of_its_own():
    x = grid()
    row, rows, made = x[0], [x[1]], x[0].assign([7, 7, 7])
    row[1:].assign([8, 9])
    rows[0].assign([0, 0, 0])
    with warns(UserWarning, match="clone"):
        row[0] = 5
    with warns(UserWarning, match="clone"):
        rows[0][1] = 1
    together({x: grid().numpy(), row: [5, 8, 9], rows[0]: [0, 1, 0], made: [7, 7, 7]})


def test_a_view_of_what_is_no_longer_in_use_is_written_quietly():
    whole = grid() + 1
    flat, other = whole.flatten(), Tensor.zeros(4).reshape(2, 2)
    flat[0] = other[0] = 9
    together({flat: [9, 2, 3, 4, 5, 6], other: [[9, 9], [0, 0]]})


def test_a_write_to_a_view_whose_result_is_only_realized_reaches_the_tensor():
    x, p = grid(), param([1.0])
    x[0].assign([7, 7, 7]).realize()
    _ = x[1].assign([8, 8, 8])
    p.data.assign([5]).realize()
    together({x: [[7, 7, 7], [8, 8, 8]], p: [5]})


def test_a_script_is_told_of_a_write_that_it_never_reads(tmp_path):
    script = tmp_path / "script.py"
    script.write_text("row = x[0]\nrow.assign(row * 0)\n")
    with warns(UserWarning, match="never read"):
        runpy.run_path(str(script), {"x": grid()}, "__main__")
    script.write_text("def later(): return row\n" + script.read_text())
    runpy.run_path(str(script), {"x": grid()}, "__main__")


def test_a_last_increment_that_nobody_needs_is_quiet():
    def advance(x):
        x += 1
        return x

    position = Tensor(0)
    advance(position)
    same(position, 0)
    position += 1


@both_ways
def test_backward_tells_of_a_gradient_that_assign_cut_off(wrap):
    w, v, average = param([2.0]), param([3.0]), Tensor([0.0])

    def lost():
        h = Tensor.zeros(1)
        h.assign(h + w)
        h.assign(h + w)
        (h * v).sum().backward()

    def averaged():
        average.assign(average + (w - average) * 0.5)
        (average * w).sum().backward()

    with warns(UserWarning, match="no gradient") as caught:
        wrap(lost)()
    assert caught[0].filename == __file__
    wrap(averaged)()
    same(w.grad, [1])


@both_ways
def test_a_write_to_a_temporary_copy_is_an_error(wrap):
    def by_index(x):
        x[[0, 1]][0] = 1

    def by_assign(x):
        x.float().assign(x + 1)

    for write in (by_index, by_assign):
        with raises(TypeError, match="temporary copy"):
            wrap(write)(grid())


def test_a_write_that_nobody_can_read_gets_a_warning():
    def each_row(x):
        for row in x:
            row.assign(row * 0)

    def through_a_name(x):
        flat = x.flatten()
        flat[0] = 1

    def decay(x):
        for average in [x]:
            average *= 0.9

    for write in (each_row, through_a_name, decay, lambda x: x[0].assign([1, 1, 1])):
        with warns(UserWarning, match="assign") as caught:
            write(grid())
        assert caught[0].filename == __file__
    with warns(UserWarning, match="never read"):
        exec("for e in averages: e *= 0.9", {"averages": [grid()]})
    exec("total += 1", {"total": grid()})


@both_ways
def test_an_activation_keeps_its_gradient_through_a_write(wrap):
    w = param([2.0, -3.0])

    def slope(write):
        w.grad, h = None, w * 5
        write(h)
        (h * h).sum().backward()
        return w.grad

    def by_data(h):
        h.data = h.sign()

    def unseen(h):
        with no_grad():
            h[0] = 1

    writes = (lambda h: h.assign(h + w), by_data, unseen)
    got = wrap(lambda: [slope(write) for write in writes])()
    together(dict(zip(got, [[144, -216], [10, -10], [10, -150]], strict=True)))


def test_state_takes_no_history_from_assign():
    w = param([1.0])
    state, average = Tensor([0.0]), w.clone()
    state.assign(w * 2)
    assert not w.clone().assign(w).requires_grad
    w.assign([3.0])
    average.assign(average * 0.5 + w * 0.5)
    assert not state.requires_grad and not average.requires_grad


def test_jit_warns_that_an_argument_loses_its_history():
    h = param([1.0]) * 2
    with warns(UserWarning, match="no history"):
        jit(lambda x: x.assign(x + 1))(h)


@pytest.mark.parametrize("derive", [lambda w: w.T, lambda w: w * 0.1], ids=["tied", "scaled"])
def test_backward_tells_of_a_weight_that_stopped_following_its_parameter(derive):
    w, v = param(np.eye(2)), param([1.0, 2.0])
    opt, weight = nn.SGD([w, v]), derive(w)
    (v @ weight).sum().backward()
    opt.step()
    with warns(UserWarning, match="has not followed"):
        (v @ weight).sum().backward()


def test_a_state_or_a_snapshot_from_an_earlier_step_is_no_stale_weight():
    w, h = param(np.eye(2)), ones(2)
    opt, anchor = nn.SGD([w], lr=0.5), w * 1
    for _ in range(2):
        opt.zero_grad()
        h = h @ w.T
        (h.sum() + (w - anchor).square().sum()).backward()
        opt.step()
    same(w, [[0.5, -0.5], [-0.5, 0.5]])  # the second step's two gradients cancel


def test_one_loss_may_serve_two_optimizers_and_data_may_follow_a_gradient():
    w, v, x = param(np.eye(2)), param([1.0, 1.0]), Tensor([1.0, 1.0])
    loss = (v @ w.T).sum()
    loss.backward([w])
    nn.SGD([w]).step()
    loss.backward([v])
    x.assign(x + v * 2)
    w.grad = None
    (x @ w).sum().backward()
    together({v.grad: [1, 1], w.grad: [[3, 3], [3, 3]]})


def test_a_helper_that_returns_the_view_to_nobody_gets_a_warning():
    def fill(t):
        t.assign(t * 0)
        return t

    def halve(t):
        return t.assign(t / 2)

    p = param([2.0])
    for helper in (fill, halve):
        with warns(UserWarning, match="never read"):
            helper(p.data)
    together({fill(p.data): [0], halve(p.data): [1], p: [2]})
