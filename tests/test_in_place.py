"""Memory that nobody else holds is updated in place, and nobody can tell."""

import signal
import threading

import numpy as np
import pytest
from plan_counts import data, operations

import uop_ir
from uop_ir.driver.compiled import OBSERVERS
from uop_tensor import Tensor, jit, nn, no_grad, plan
from uop_tensor.engine.value import Value
from uop_tensor.internal import peek

both_ways = pytest.mark.parametrize("compiler", [jit, lambda step: step], ids=["jit", "plain"])


def addresses(*tensors):
    return [peek(x).ctypes.data for x in tensors]


def plans_run_by(action):
    found = []
    OBSERVERS.append(lambda compiled, _: found.append(compiled.plan))
    try:
        action()
    finally:
        OBSERVERS.pop()
    return found


def trainer(compiler, optimizer=nn.AdamW, widths=(67, 131, 5)):
    Tensor.manual_seed(0)
    model = nn.Sequential(nn.Linear(*widths[:2]), Tensor.relu, nn.Linear(*widths[1:]))
    opt, x = optimizer(nn.parameters(model)), data(37, widths[0])

    @compiler
    def step(labels):
        loss = model(x).cross_entropy(labels)
        opt.zero_grad()
        loss.backward()
        opt.step()
        return loss

    return model, opt, lambda label=1: step(Tensor([label] * 37)).item()


def state_of(opt):
    return [x.numpy().tobytes() for x in (*opt.params, *opt.v)]


@both_ways
def test_parameters_and_moments_stay_where_they_are(compiler):
    _, opt, step = trainer(compiler)
    step()
    before = addresses(*opt.params, *opt.m, *opt.v)
    for _ in range(3):
        step()
        assert addresses(*opt.params, *opt.m, *opt.v) == before


@pytest.mark.parametrize(
    "optimizer", [nn.AdamW, lambda params: nn.SGD(params, 0.1, 0.9)], ids=["adam", "sgd"]
)
def test_training_in_place_gives_what_training_into_fresh_memory_does(optimizer):
    def trained():
        _, opt, step = trainer(jit, optimizer)
        return [step() for _ in range(3)], state_of(opt)

    ours = uop_ir.stage("runtime")
    with uop_ir.options(runtime=lambda *given: ours(*given)):  # which is never lent memory
        expected = trained()
    assert trained() == expected


def test_a_result_is_rounded_alike_in_place_and_in_fresh_memory():
    p, a, b = (data(3, 4000)[k].realize() for k in range(3))
    fresh = (p + a * b).tolist()
    assert p.assign(p + a * b).tolist() == fresh


@pytest.mark.parametrize(("rows", "n"), [(37, 131), (2048, 65)])
def test_a_fold_whose_tiles_overlap_updates_each_element_once(rows, n):
    x = Tensor(np.arange(rows * n).reshape(rows, n) % 7).float().realize()
    totals = [Tensor.zeros(n), Tensor.zeros(rows), Tensor.zeros(n, n)]

    def folds(x):
        return x.sum(0), x.sum(1), x.T @ x

    step = jit(lambda x: [t.assign(t - y) for t, y in zip(totals, folds(x), strict=True)] and None)
    step(x), step(x)
    for total, expected in zip(totals, folds(x.numpy()), strict=True):
        assert np.array_equal(total.numpy(), -2 * expected)


HOLDERS = {
    "a lazy reader": lambda p: (p * 1).detach().numpy,
    "a detached tensor": lambda p: p.detach().numpy,
    "a view": lambda p: peek(p).copy,
    "a graph": lambda p: lambda node=p.uop: uop_ir.evaluate([node])[0],
    "a state dict": lambda p: nn.state_dict([p])["0"].numpy,
}


@both_ways
@pytest.mark.parametrize("holder", HOLDERS)
def test_whoever_holds_a_parameter_keeps_its_value(compiler, holder):
    _, opt, step = trainer(compiler)
    step(), step()
    old = [p.numpy() for p in opt.params]  # of which some are pooled, and some too small for that
    readers = [HOLDERS[holder](p) for p in opt.params]
    assert len(plans_run_by(step)) == 1
    for p, was, read in zip(opt.params, old, readers, strict=True):
        assert np.array_equal(read(), was) and not np.array_equal(p.numpy(), was)


@both_ways
def test_a_saved_history_keeps_the_weights_that_it_was_built_with(compiler):
    w, other = (Tensor([x], requires_grad=True) for x in (3.0, 5.0))
    opt = nn.SGD([w], lr=1.0)

    @compiler
    def step():
        loss = (w * 2 * other).sum()
        opt.zero_grad()
        loss.backward([w])
        opt.step(loss)
        return loss

    step()
    step().backward([other])
    assert (w.item(), other.grad.item()) == (-17, -14)


@both_ways
def test_a_lazy_activation_holds_the_weights_behind_it(compiler):
    w = Tensor([3.0], requires_grad=True)
    opt = nn.SGD([w], lr=1.0)
    update = compiler(opt.step)
    for expected in (6, 2, -2):
        hidden = w * 2
        opt.zero_grad()
        hidden.sum().backward()
        update()
        assert hidden.item() == expected


def test_a_step_searches_its_history_once_for_all_the_gradients(monkeypatch):
    (_, opt, step), searches, search = trainer(lambda f: f), [], Value._current_leaves
    step()
    monkeypatch.setattr(Value, "_current_leaves", lambda x: searches.append(1) or search(x))
    step()
    assert len(searches) == 2 < len(opt.params)  # the other is for the loss


def test_memory_from_outside_is_never_written():
    array = np.ones(8, np.float32)
    x = Tensor(uop_ir.UOp.array(array))
    x.assign(x + 1).realize()
    assert array.tolist() == [1] * 8 and x.tolist() == [2] * 8


@both_ways
def test_a_failed_step_changes_nothing(compiler):
    _, opt, step = trainer(compiler)
    step(), step()
    before = state_of(opt), opt.t
    with pytest.raises(IndexError, match="it is 5"):
        step(label=5)
    assert (state_of(opt), opt.t) == before


@both_ways
def test_patches_are_taken_back_if_a_check_on_their_result_fails(compiler):
    cache, table = Tensor.zeros(2, 6, 3), Tensor.arange(100)

    @compiler
    def step(row, at):
        cache.assign(cache.update_slice(row, at, 1).update_slice(row * 2, at + 1, 1))
        cache[1, 2] = 7.0
        return table[cache.sum().int()]

    assert step(Tensor.ones(2, 1, 3), Tensor(0)).item() == 39
    before = cache.tolist()
    for row, at in [(Tensor.ones(2, 1, 3), 5), (Tensor.ones(2, 1, 3) * 50, 1)]:
        with pytest.raises(IndexError):
            step(row, Tensor(at)).item()
        if at == 5 or compiler is jit:  # without `jit`, an assignment that can be computed stands
            assert cache.tolist() == before


@pytest.mark.parametrize("is_checked", [False, True])
def test_a_failed_step_spares_a_value_that_others_are_made_from(is_checked):
    (a, b, c), table = ((Tensor.ones(40) * k).realize() for k in (1, 2, 3)), Tensor.arange(10)

    @jit
    def step(at):
        new = a * 2 + b
        a.assign(new), b.assign(new), c.assign(c + new)
        return table[at] + (table[c[0].int()] if is_checked else 7), new

    with pytest.raises(IndexError):
        step(Tensor(10))
    assert [x.tolist() for x in (a, b, c)] == [[k] * 40 for k in (1, 2, 3)]
    found, new = step(Tensor(1))
    assert [x.tolist() for x in (new, a, b, c)] == [[k] * 40 for k in (4, 4, 4, 7)]
    assert found.item() == 8


def test_results_that_read_each_others_operands_see_the_old_values():
    a, b, c = (data(33, 33) + k for k in range(3))
    x, y, z = (t.numpy() for t in (a, b, c))

    @jit
    def step():
        total = a + b
        new = total, total - b * 3, c.T + c.flip(0)
        for tensor, value in zip((a, b, c), new, strict=True):
            tensor.assign(value)

    for _ in range(3):
        step()
        x, y, z = x + y, x + y - y * 3, z.T + z[::-1]
    for found, expected in zip((a, b, c), (x, y, z), strict=True):
        np.testing.assert_allclose(found.numpy(), expected, rtol=1e-5, atol=1e-5)


def assigned(cache, row, at):
    return cache.assign(cache.update_slice(row, at, 1))


def indexed(cache, row, at):
    cache[:, at] = row[:, 0]
    return cache


@both_ways
@pytest.mark.parametrize("store", [assigned, indexed])
def test_storing_a_token_costs_the_same_whatever_the_capacity(compiler, store):
    def work(capacity):
        cache, row = Tensor.zeros(3, capacity, 16), data(3, 1, 16)
        step = compiler(lambda at: store(cache, row, at)[:, 0].sum())
        before = addresses(cache)
        (found,) = plans_run_by(lambda: step(Tensor(5)).item())
        assert addresses(cache) == before and cache[:, 5:6].tolist() == row.tolist()
        return operations(found)

    with uop_ir.options(scheduler=lambda work, context: None):  # so that no size is padded
        assert work(4096) == work(64)


@pytest.mark.parametrize("positions", [-2, [3], [1, -1, 1]])
def test_writing_at_a_few_positions_agrees_with_numpy(positions):
    for index in [
        lambda at: (at,),
        lambda at: (None, slice(1, 3), at),
        lambda at: (..., at, slice(2, 5)),
        lambda at: (slice(None), 2, None, at),
    ]:
        x = data(4, 5, 6)
        expected, patch = x.numpy(), data(*x[index(Tensor(positions))].shape) + 10
        places = Tensor.arange(120).reshape(4, 5, 6)[index(Tensor(positions))].numpy()
        expected.reshape(-1)[places] = patch.numpy()
        x[index(Tensor(positions))] = patch
        assert np.array_equal(x.numpy(), expected)
    x[:, Tensor(5)] = 0
    with pytest.raises(IndexError, match="size 5: it is 5"):
        x.realize()


def test_a_cache_that_is_replaced_by_its_update_is_not_copied():
    cache, row = Tensor.zeros(3, 1024, 16), data(3, 1, 16)
    before = addresses(cache)
    for at in range(12):
        cache = cache.update_slice(row, Tensor(at), 1)
        assert cache[0, :, 0].sum().item() == pytest.approx(row[0, 0, 0].item() * (at + 1))
        assert not plans_run_by(cache.realize) and addresses(cache) == before
    kept = cache
    cache = cache.update_slice(row, Tensor(20), 1).realize()
    assert cache[0, 20, 0].item() and not kept[0, 20, 0].item()


def test_filling_a_tensor_row_by_row_is_linear_work():
    def work(n, reads_last_row):
        x, row = Tensor.zeros(n, 64), data(1, 64)
        for i in range(n):
            x = x.update_slice(x[i - 1][None] + row if reads_last_row else row * i, i)
        return operations(plan(x))

    assert work(200, False) <= 15 * work(20, False)
    assert work(100, True) <= 15 * work(10, True)


def test_the_gradient_of_a_chain_of_updates_is_linear_work():
    def gradient(n):
        x, row = Tensor.zeros(n, 64), data(1, 64, requires_grad=True)
        for i in range(n):
            x = x.update_slice(row * i, i)
        x.square().sum().backward()
        return row

    assert operations(plan(gradient(160).grad)) <= 2.1 * operations(plan(gradient(80).grad))
    row = gradient(20)
    np.testing.assert_allclose(row.grad.numpy(), 2 * 2470 * row.numpy(), rtol=1e-5)


def test_an_earlier_link_of_a_chain_can_still_be_read():
    x, expected, seen = Tensor.zeros(4, 8) * 1, np.zeros((4, 8)), []
    for i in range(4):
        x = x.update_slice(x[i - 1][None].flip(1) + Tensor.arange(8), i)
        expected = expected.copy()
        expected[i] = expected[i - 1, ::-1] + np.arange(8)
        seen.append((x, expected))
    assert np.array_equal((seen[1][0] * x.sum()).numpy(), seen[1][1] * expected.sum())


@both_ways
def test_other_threads_see_only_whole_values(compiler):
    x = Tensor.zeros(1 << 18)
    step, torn, done = compiler(lambda: x.assign(x + 1).realize()), [], threading.Event()

    def watch():
        while not done.is_set():
            for seen in (x.numpy(), (x * 1).numpy()):
                torn.extend([seen] * int(seen.min() != seen.max()))

    step(), (x * 1).numpy()
    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        for _ in range(300):
            step()
    finally:
        done.set()
        watcher.join()
    assert not torn and x.min().item() == x.max().item() == 301


@both_ways
@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="it needs a timer's signal")
def test_an_error_from_a_signal_never_parts_a_step_from_its_count(compiler):
    w = Tensor.zeros(1 << 20, requires_grad=True)
    opt = nn.AdamW([w], lr=1.0, b1=0, b2=0, eps=0)  # so each step subtracts 1
    step = compiler(lambda: (opt.zero_grad(), w.sum().backward(), opt.step()))
    step(), step()

    def as_c_returns(number, frame):
        if frame.f_code.co_filename.endswith("program.py"):
            raise TimeoutError

    usual = signal.signal(signal.SIGALRM, as_c_returns)
    timer, stopped = signal.setitimer(signal.ITIMER_REAL, 3e-4, 3e-4), 0
    try:
        while stopped < 5:
            try:
                step()
            except TimeoutError:
                stopped += 1
    finally:
        signal.setitimer(signal.ITIMER_REAL, *timer)
        signal.signal(signal.SIGALRM, usual)
    with no_grad():
        assert -w.min().item() == -w.max().item() == opt.t
