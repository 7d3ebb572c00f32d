"""`jit` follows the Python state that a function reads, and only that.

Each case is a small program. It is run twice, with `jit` and without, and the two must agree.
"""

import os
import random
import sys
import threading
import warnings

import numpy as np
import pytest

from uop_tensor import Tensor, jit, nn

PRELUDE = """
import argparse, collections, contextlib, contextvars, copy, dataclasses, enum, functools
import io, itertools, logging, operator, os, queue, random, threading, types, weakref
import numpy as np
from uop_tensor import Tensor, nn, no_grad
class Box:
    def __init__(self, **named): vars(self).update(named)
def times(k):
    layer = nn.Linear(1, 1, bias=False)
    layer.weight.assign([[k]])
    return layer
"""

# What exists, the body of `def f(x)`, and a change that alters what `f` gives.
CHANGES = [
    # Variables and functions.
    ("k = 2", "return x * k", "k = 3"),
    ("k = 0.0", "return 1 / (x * k)", "k = -0.0"),
    ("k = 1", "return x * isinstance(k, bool)", "k = True"),
    ("", "return x * abs(-2)", "abs = lambda n: 7"),
    ("k = 2", "return x * globals()['k']", "k = 3"),
    ("k = 2", "return x * eval('k')", "k = 3"),
    ("k = 2", "return x * sum(k for _ in range(2))", "k = 3"),
    ("def g(k=2): return k", "return x * g()", "g.__defaults__ = (3,)"),
    ("def g(): return 2", "return x * g()", "g.__code__ = (lambda: 3).__code__"),
    ("ks = [2]\ndef g(*, t=ks): return t[0]", "return x * g()", "ks[0] = 3"),
    ("def g(): pass\ng.k = 2", "return x * g.k", "g.k = 3"),
    (
        "def make(k):\n def put(n):\n  nonlocal k; k = n\n return lambda: [k for _ in 'a'][0], put"
        "\nget, put = make(2)",
        "return x * get()",
        "put(3)",
    ),
    ("c = Box(k=2)\ng = no_grad(lambda x, c=c: x * c.k)", "return g(x)", "c.k = 3"),
    ("c = Box(k=2)\ng = jit(lambda x, c=c: x * c.k)", "return g(x)", "c.k = 3"),
    ("c = Box(k=2)\ng = functools.partial(lambda c: c.k, c)", "return x * g()", "c.k = 3"),
    ("g = functools.partial(lambda k: k, k=2)", "return x * g()", "g.keywords['k'] = 3"),
    ("g = functools.cache(lambda: Box(k=2))", "return x * g().k", "g().k = 3"),
    (
        "k = 2\n@contextlib.contextmanager\ndef g(): yield k",
        "with g() as n: return x * n",
        "k = 3",
    ),
    (
        "def make(ks): return functools.singledispatch(lambda n: ks[0])\nks = [2]; g = make(ks)",
        "return x * g(0)",
        "ks[0] = 3",
    ),
    ("m = types.ModuleType('m'); m.k = 2", "return x * m.k", "m.k = 3"),
    ("m = modules['settings']; m.k = 2", "from settings import k; return x * k", "m.k = 3"),
    ("m = modules['settings']; m.k = 2", "import settings; return x * settings.k", "m.k = 3"),
    ("v = contextvars.ContextVar('v'); v.set(2)", "return x * v.get()", "v.set(3)"),
    ("v = threading.local(); v.k = 2", "return x * v.k", "v.k = 3"),
    ("os.environ['K'] = '2'", "return x * int(os.getenv('K'))", "os.environ['K'] = '3'"),
    ("e = threading.Event()", "return x * e.is_set()", "e.set()"),
    # Attributes.
    ("c = argparse.Namespace()", "return x * ('k' in c)", "c.k = 3"),
    (
        "from uop_tensor import nn; c = types.SimpleNamespace(a=Tensor(2.0, requires_grad=True))",
        "return x * sum(nn.parameters(c))",
        "c.b = Tensor(3.0, requires_grad=True)",
    ),
    ("c = argparse.Namespace(k=2)", "return x * c.k", "c.k = 3"),
    ("c = types.SimpleNamespace(d=Box(k=2))", "return x * c.d.k", "c.d.k = 3"),
    ("c = Box(k=2); r = weakref.ref(c)", "return x * r().k", "c.k = 3"),
    ("c = Box(k=2); p = weakref.proxy(c)", "return x * p.k", "c.k = 3"),
    ("c = Box()", "return x * getattr(c, 'k', 2)", "c.k = 3"),
    ("c = Box(k=1)", "return x * hasattr(c, 'k')", "del c.k"),
    ("c = Box()", "try: return x * c.k\n except AttributeError: return x", "c.k = 3"),
    ("c = Box(k0=2)", "return x * sum(getattr(c, f'k{i}') for i in [0])", "c.k0 = 3"),
    ("c = Box(k=2)", "return x * getattr(c, 'K'.lower())", "c.k = 3"),
    ("c = Box(k=2)", "return x * operator.attrgetter('k')(c)", "c.k = 3"),
    ("c = Box(k=2)", "return x * sum(vars(c).values())", "c.j = 3"),
    ("c = Box(k=2)", "return x * c.__dict__['k']", "c.k = 3"),
    ("c = Box(k=2)", "return x * copy.copy(c).k", "c.k = 3"),
    ("c = Box(k=[2])", "return x * copy.deepcopy(c).k[0]", "c.k[0] = 3"),
    ("c = Box(k=2)", "return x * Box(inner=c).inner.k", "c.k = 3"),
    ("c = Box(k=2)", "return x * (c or None).k", "c.k = 3"),
    ("a, b = Box(k=2), Box(k=1)", "return x * max([a, b], key=lambda c: c.k).k", "b.k = 3"),
    ("c = dataclasses.make_dataclass('C', 'k', slots=True)(2)", "return x * c.k", "c.k = 3"),
    (
        "c = dataclasses.make_dataclass('C', 'k')(2)",
        "return x * dataclasses.asdict(c)['k']",
        "c.k = 3",
    ),
    ("c = Box(k=2)", "match c:\n  case Box(k=k): return x * k", "c.k = 3"),
    ("c = Box(k=2)", "return x * int('{0.k}'.format(c))", "c.k = 3"),
    ("a, b = (types.SimpleNamespace(k=2) for _ in 'ab')", "return x * (a == b)", "b.k = 3"),
    ("E = enum.Enum('E', 'A B'); e = E.A", "return x * e.value", "e = E.B"),
    ("w = Tensor([[1.0]]); w.k = 2", "return x * w.k", "w.k = 3"),
    # Classes.
    ("class A: k = 2\nclass B(A): pass\nb = B()", "return x * b.k", "A.k = 3"),
    ("class A: k = 2\nclass B(A): pass\nb = B()", "return x * b.k", "B.k = 3"),
    ("class M(type): k = 2\nclass A(metaclass=M): pass", "return x * A.k", "M.k = 3"),
    ("class A: k = 2", "return x * A().k", "A.k = 3"),
    ("class A: k = 2\nclass B: k = 3\na = A()", "return x * a.k", "a.__class__ = B"),
    ("class A:\n def __call__(s): return 2\na = A()", "return x * a()", "A.__call__ = lambda s: 3"),
    ("class A:\n def g(s): return 2\na = A()", "return x * a.g()", "a.g = lambda: 3"),
    ("class A(Box):\n k = property(lambda s: s.j)\na = A(j=2)", "return x * a.k", "a.j = 3"),
    ("class A:\n k = 2\n g = classmethod(lambda c: c.k)", "return x * A.g()", "A.k = 3"),
    (
        "class A(Box):\n k = functools.cached_property(lambda s: s.j)\na = A(j=2)",
        "return x * a.k",
        "a.j = 3; del a.k",
    ),
    (
        "class A:\n def g(s): return 2\nclass B(A):\n def g(s): return super().g()\nb = B()",
        "return x * b.g()",
        "A.g = lambda s: 3",
    ),
    (
        "class A(Box):\n def __getattr__(s, n): return s.table[n]\na = A(table={'k': 2})",
        "return x * a.k",
        "a.table['k'] = 3",
    ),
    ("class A(dict): __getattr__ = dict.__getitem__\na = A(k=2)", "return x * a.k", "a['k'] = 3"),
    (
        "class A(dict):\n def __getitem__(s, n): return super().__getitem__(n)\na = A(k=2)",
        "return x * a['k']",
        "a['k'] = 3",
    ),
    ("Tensor.act = lambda x: x * 2", "return (x * 1).act()", "Tensor.act = lambda x: x * 3"),
    # Containers and arrays.
    ("d = {}", "return x * d.get('k', 2)", "d['k'] = 3"),
    ("d = {}", "return x * ('k' in d)", "d['k'] = 3"),
    ("d = {'k': 2}", "return x * (lambda k: k)(**d)", "d['k'] = 3"),
    ("d = {'k': 2}; v = d.values()", "return x * sum(v)", "d['k'] = 3"),
    ("d = {'k': 2}; p = types.MappingProxyType(d)", "return x * p['k']", "d['k'] = 3"),
    ("d = {}; c = collections.ChainMap(d, {'k': 2})", "return x * c['k']", "d['k'] = 3"),
    ("d = collections.defaultdict(lambda: 2)", "return x * d['k']", "d['k'] = 3"),
    ("d = collections.OrderedDict(a=2, b=3)", "return x * [*d.values()][0]", "d.move_to_end('a')"),
    ("ks = collections.UserList([2])", "return x * sum(ks)", "ks.append(3)"),
    ("ks = collections.deque([2], 1)", "return x * ks[0]", "ks.append(3)"),
    ("ks = {2}", "return x * (3 in ks)", "ks.add(3)"),
    ("ks = [2]", "return x * ks[-1]", "ks.append(3)"),
    ("ks = []", "return x * (3 if ks else 2)", "ks.append(3)"),
    ("ks = [2] * 5000", "return x * sum(ks)", "ks[4000] = 3"),
    ("ks = ([[2.0]],)", "return x * Tensor(ks[0])", "ks[0][0][0] = 3.0"),
    ("P = collections.namedtuple('P', 'ks'); p = P([2])", "return x * p.ks[0]", "p.ks[0] = 3"),
    ("a = np.ones((1, 1), 'f')", "return x * a", "a += 2"),
    ("a = np.ones((3, 1), 'f')", "return x * Tensor(a[1 : 1 + x.shape[0]])", "a[1] = 3"),
    ("a = np.ones(3)", "return x * a[1]", "a[1] = 3"),
    ("a = np.ones((300, 300)).T", "return x * a.sum()", "a[7, 9] = 3"),
    ("a = np.ones(4)", "return x * a.shape[0] * len(a)", "a.resize((2, 2))"),
    ("a = bytearray([2])", "return x * a[0]", "a[0] = 3"),
    (
        "class A(Box):\n def __array__(s, *_, **__): return s.a\nb = A(a=np.ones((1, 1), 'f'))",
        "return x * Tensor(b)",
        "b.a += 2",
    ),
    # Layers and optimizers.
    ("m = nn.Sequential(times(2))", "return m(x)", "m[0].bias = Tensor([1.0])"),
    ("m = jit(times(2))", "return m(x)", "m.weight = Tensor([[3.0]])"),
    ("m = jit(times(2))", "return x * m.weight", "m.weight = Tensor([[3.0]])"),
    ("m = nn.Dropout(0.0)", "with nn.train(): return m(x)", "m.p = 1.0"),
    ("m = Box(a=times(2))", "return sum(nn.parameters(m), x)", "m.b = times(3)"),
    ("m = Box(a=times(2), b=None)", "return sum(nn.parameters(m), x)", "m.b = times(3)"),
    ("m = Box(a=times(2), b=[])", "return sum(nn.parameters(m), x)", "m.b.append(times(3))"),
    ("o = nn.SGD(nn.parameters(times(2)))", "return x * dict(o.param_groups[0])['lr']", "o.lr = 3"),
    (
        "opt = nn.SGD(nn.parameters(times(2)), wd=0.5)",
        "return x * sum(group['wd'] for group in opt.param_groups)",
        "opt.wd = 0.25",
    ),
    ("s = nn.LinearLR(nn.SGD(nn.parameters(times(2))))", "return x * s.last_epoch", "s.step()"),
]

# What exists, and a body that changes it. What is printed as `seen` must agree too.
CHANGED_INSIDE = [
    ("n = 0", "global n; n += 1; return x * n", "n"),
    ("c = Box(n=0)", "y = x * (c.n % 2); c.n += 1; return y", "c.n"),
    ("d = {'n': 0}", "d['n'] += 1; return x * sum(d.values())", "d"),
    ("c = Box(t=0.0)", "c.t += 0.1; return x * 2", "c.t"),
    ("c = Box(on=False)", "c.on = not c.on; return x * c.on", "c.on"),
    ("c = Box(on=False)", "y = x * c.on; setattr(c, 'on', True); return y", "c.on"),
    ("log = []", "log.append(1); return x * len(log)", "log"),
    ("log = [1]", "log.append(log[-1] * 2); return x * log[-1]", "log"),
    ("log = []\ndef n(): return len(log)", "log.append(1); return x * n()", "log"),
    ("ks = list(range(9))", "return x * ks.pop()", "ks"),
    ("ks = collections.deque([1, 2])", "ks.rotate(); return x * ks[0]", "ks"),
    ("a = np.zeros(1)", "a[0] += 1; return x * a[0]", "a.tolist()"),
    ("ks = itertools.count()", "return x * next(ks)", "next(ks)"),
    ("ks = (k for k in range(99))", "return x * next(ks)", "next(ks)"),
    ("ks = queue.Queue(); [*map(ks.put, range(9))]", "return x * ks.get()", "ks.get()"),
    ("file = io.StringIO('1\\n2\\n' * 9)", "return x * int(file.readline())", "file.tell()"),
    ("random.seed(0)", "return x * random.random()", "random.random()"),
    ("random.seed(0)", "return x * random.randint(0, 99)", "random.random()"),
    ("np.random.seed(0)", "return x * np.random.rand()", "np.random.rand()"),
    ("c = Box(rng=np.random.default_rng(0))", "return x * c.rng.normal()", "c.rng.normal()"),
    (
        "def make(n=0):\n def g():\n  nonlocal n; n += 1; return n\n return g\ng = make()",
        "return x * g()",
        "g()",
    ),
    (
        "class A(Box):\n def __setattr__(s, n, v): object.__setattr__(s, n, v)\nc = A(n=0)",
        "c.n += 1; return x * 2",
        "c.n",
    ),
]

# What exists, a body, what happens between calls, and what must agree. None needs a new trace.
HARMLESS = [
    ("i = 0; verbose = False", "return x * (i if verbose else 2)", "i += 1", ""),
    ("log = []", "log.append('step'); return x * 2", "log.append(1)", ""),
    ("c = Box(log=[])", "c.log is None or c.log.append(x.shape); return x * 2", "", ""),
    ("log = []\ndef note(to, n): to.append(n)", "note(log, 1); return x * 2", "", ""),
    (
        "log = io.StringIO()",
        "log.write('a'); print(1, file=log); return x * 2",
        "log.write('b')",
        "",
    ),
    ("class Generator(Box): pass\ng = Generator(k=2)", "return x * g.k", "", ""),
    ("", "logging.getLogger('a').info('step %d', 1); return x * 2", "", ""),
    ("d = {'k': 2, 'step': 0}", "return x * d['k'] * d.get('j', 1)", "d['step'] += 1", ""),
    ("c = Box(k=2.5)", "return x * c.k", "c.k = float('2.5')", ""),
    ("c = Box(k=2, mean=0.0)", "return (x * c.k).mean()", "c.mean += 1", ""),
    ("c = Box(k=2, data=list(range(99999)))", "return x * c.k", "c.data[5] += 1", ""),
    ("c = Box(data=list(range(99999)))", "return x * len(c.data)", "c.data[5] += 1", ""),
    ("c = Box(data=np.zeros((9, 2)))", "return x * c.data.shape[1]", "c.data += 1", ""),
    ("c = Box(k0=2, i=0)", "return x * getattr(c, f'k{len(x.shape) - 2}')", "c.i += 1", ""),
    ("n = 0", "global n; n += 1; return x * 2", "n += 10", "n"),
    ("c = Box(n=0)", "c.n += x.shape[0]; return x * 2", "", "c.n"),
    ("n = [0]", "n[0] -= 2; return x * 2", "", "n"),
    ("d = collections.Counter(n=0)", "d['n'] += 1; return x * 2", "", "d"),
    ("c = Box(on=False)", "c.on = True; return x * c.on", "was = c.on; c.on = False", "was"),
    ("c = Box(k=2)", "k, c.k = c.k, 3; y = x * c.k; c.k = k; return y", "", "c.k"),
    ("c = Box(skips=[])", "c.skips.append(x * 2); return c.skips.pop()", "", "c.skips"),
    ("c = Box(h=None)", "c.h = x * 2; y = c.h; c.h = None; return y", "", "c.h"),
    ("", "return x * np.random.default_rng(0).normal()", "", ""),
    ("k = 2", "ys = []\n for i in range(k): ys.append(x * i)\n return ys[-1]", "", ""),
    (
        "c = Box(layer=times(2), step=0, losses=[])\nopt = nn.SGD(nn.parameters(c), lr=0.1)",
        "opt.zero_grad(); y = c.layer(x); y.sum().backward()"
        "\n nn.clip_grad_norm(nn.parameters(c), 9)"
        "\n for group in opt.param_groups: group['params']\n opt.step(y); return y",
        "c.step += 1; c.losses.append(1.0); opt.lr *= 0.5",
        "",
    ),
]


@pytest.fixture(autouse=True)
def _tidy(monkeypatch):
    monkeypatch.setitem(sys.modules, "settings", type(sys)("settings"))
    monkeypatch.setenv("K", "")
    monkeypatch.setattr(Tensor, "act", None, raising=False)


def run(compiler, setup, body, script, seen=""):
    """What `f` gives before each line of `script`, the value of `seen`, and the count of traces."""
    cell, traces = {"__name__": "notebook", "jit": compiler, "modules": sys.modules}, []
    exec(f"{PRELUDE}{setup}\ndef f(x):\n {body}", cell)
    inner = cell["f"]
    f, results = compiler(lambda x: (traces.append(1), inner(x))[1]), []
    for line in script:
        results.append(f(Tensor([[1.0]])).item())
        exec(line, cell)
    return results, eval(seen or "None", cell), len(traces)


def plain(function):
    return function


@pytest.mark.parametrize(("setup", "body", "change"), CHANGES, ids=range(len(CHANGES)))
def test_a_change_is_followed(setup, body, change):
    script = ["", "", change, "", "", ""]
    (expected, _, _), (got, _, traces) = (run(c, setup, body, script) for c in (plain, jit))
    assert expected[0] != expected[-1]
    assert got == expected
    assert traces <= 4  # one on each side of the change, and one more if a cache was filled


@pytest.mark.parametrize(("setup", "body", "seen"), CHANGED_INSIDE, ids=range(len(CHANGED_INSIDE)))
def test_state_that_changes_inside(setup, body, seen):
    expected, got = (run(c, setup, body, [""] * 5, seen)[:2] for c in (plain, jit))
    assert got == expected


@pytest.mark.parametrize(("setup", "body", "between", "seen"), HARMLESS, ids=range(len(HARMLESS)))
def test_what_is_not_read_costs_no_trace(setup, body, between, seen):
    with warnings.catch_warnings(action="error"):
        expected, got = (run(c, setup, body, [between] * 5, seen) for c in (plain, jit))
    assert got == (pytest.approx(expected[0]), expected[1], 1)


def test_a_flag_that_comes_back_finds_its_old_trace():
    got = run(jit, "on = True", "return x * on", ["on = not on"] * 6)
    assert got == ([1, 0] * 3, None, 2)


def test_state_that_never_settles_is_named_in_a_warning():
    with pytest.warns(RuntimeWarning, match=r"reads c\.heat, which keeps changing") as caught:
        results, _, _ = run(jit, "c = Box(heat=0)", "return x * c.heat", ["c.heat += 1"] * 120)
    assert results == list(range(120))
    assert [warning.filename for warning in caught] == [__file__]


@pytest.mark.parametrize("draw", ["np.random.default_rng().normal()", "time.time_ns() % 10**7"])
def test_what_is_new_each_time_is_not_frozen(draw):
    assert len(set(run(jit, "import time", f"return x * ({draw})", [""] * 3)[0])) == 3


def test_a_long_function_is_followed_too():
    """Past 256 names, an instruction has a prefix."""
    setup = "c = Box(**{f'k{i}': 0 for i in range(300)})"
    body = f"return x * ({' + '.join(f'c.k{i}' for i in range(300))})"
    assert run(jit, setup, body, ["c.k299 = 3", ""])[0] == [0, 3]


def test_a_debugger_still_sees_the_lines():
    lines = []

    def debugger(frame, event, argument):
        if frame.f_code.co_name == "f":
            lines.append(event)
            return debugger
        return None

    outer = sys.gettrace()
    sys.settrace(debugger)
    try:
        results, _, _ = run(jit, "k = 2", "return x * k", ["k = 3", ""])
        assert sys.gettrace() is debugger
    finally:
        sys.settrace(outer)
    assert results == [2, 3] and lines == ["call", "line", "return"] * 2


def test_a_trace_made_at_a_debuggers_prompt_is_not_trusted():
    scale, results = [2], []
    f = jit(lambda x: x * scale[0])

    def prompt(frame, event, argument):
        for scale[0] in (2, 3):
            results.append(f(Tensor([[1.0]])).item())

    outer = sys.gettrace()
    sys.settrace(prompt)
    plain(None)
    sys.settrace(outer)
    assert results == [2, 3]


@pytest.mark.parametrize("other_is_traced", [False, True])
def test_another_thread_runs_the_same_code_in_the_middle_of_a_line(other_is_traced):
    """The threads take turns by pipes, which leave no Python state to spoil the trace."""
    scale, go, done, spare = [2], os.pipe(), os.pipe(), os.pipe()

    def f(x, tell, wait):
        return x * (os.write(tell, b"1") and os.read(wait, 1) and scale[0])

    def other():
        while os.read(go[0], 1) == b"1":
            (jit(f) if other_is_traced else f)(Tensor([1.0]), spare[1], spare[0])
            os.write(done[1], b"1")

    thread, jitted = threading.Thread(target=other, daemon=True), jit(f)
    thread.start()
    results = [jitted(Tensor([1.0]), go[1], done[0]).item() for scale[0] in (2, 3)]
    os.write(go[1], b"0")
    thread.join()
    for end in (*go, *done, *spare):
        os.close(end)
    assert results == [2, 3]


def test_a_class_from_globals_without_a_name():
    cell = {}
    exec("class A:\n def __call__(self, x): return x * 2", cell)
    f = jit(cell["A"]())
    f(Tensor([[1.0]]))
    cell["A"].__call__ = lambda self, x: x * 3
    assert f(Tensor([[1.0]])).item() == 3


class Net:
    gain = 1.0

    def __init__(self):
        self.blocks = [self.layer(1.0), self.layer(0.5)]
        self.adapter, self.options, self.history = None, {"skip": False}, []
        self.table, self.act, self.calls = np.ones(2, np.float32), Tensor.tanh, 0

    @staticmethod
    def layer(scale):
        layer = nn.Linear(2, 2)
        layer.weight.assign(np.float32([[1, 0.5], [-0.5, 1]]) * scale)
        return layer

    def __call__(self, x):
        self.calls += 1
        for block in self.blocks:
            x = self.act(block(x)) + (x if self.options["skip"] else 0)
        if self.adapter is not None:
            x = x + self.adapter(x)
        return x * self.gain * self.table


MUTATIONS = [
    lambda net, k: None,
    lambda net, k: net.history.append(k),
    lambda net, k: setattr(net, "gain", k),
    lambda net, k: vars(net).pop("gain", None),
    lambda net, k: setattr(type(net), "gain", k),
    lambda net, k: setattr(net, "adapter", None if net.adapter else net.layer(k)),
    lambda net, k: setattr(net, "act", Tensor.relu if net.act is Tensor.tanh else Tensor.tanh),
    lambda net, k: net.blocks.pop() if net.blocks[1:] else net.blocks.append(net.layer(k)),
    lambda net, k: net.blocks.reverse(),
    lambda net, k: net.options.update(skip=not net.options["skip"]),
    lambda net, k: net.table.fill(k),
    lambda net, k: net.blocks[0].bias.assign([k, 0]),
    lambda net, k: setattr(net.blocks[0], "weight", net.layer(k).weight),
]


@pytest.mark.parametrize("seed", [0, *[pytest.param(k, marks=pytest.mark.slow) for k in (1, 2, 3)]])
def test_a_model_changed_at_random_trains_as_in_the_plain_loop(seed):
    def train(compiler):
        net, draw = type("Net", (Net,), {})(), random.Random(seed)
        shift = Tensor([0.0, 0.0], requires_grad=True)
        opt, losses = nn.SGD([shift], lr=0.1), []

        @compiler
        def step(x):
            loss = (net(x) + shift).square().mean()
            opt.zero_grad()
            loss.backward([shift])
            opt.step(loss)
            return loss

        for _ in range(40):
            losses.append(step(Tensor([[draw.random(), 1.0]])).item())
            draw.choice(MUTATIONS)(net, draw.uniform(0.5, 2))
        return [*losses, *shift.tolist(), net.calls]

    assert train(jit) == pytest.approx(train(plain), rel=1e-4, abs=1e-6)


def test_each_of_many_like_guards_counts_and_an_equal_value_passes():
    table, traces = {k: k + 0.5 for k in range(20)}, []

    @jit
    def f(x):
        traces.append(1)
        for k in range(20):
            x = x + table[k]
        return x

    x = Tensor([0.0])
    assert f(x).item() == 200
    table[7] = float("7.5")
    assert (f(x).item(), f(x).item(), len(traces)) == (200, 200, 1)
    for changes, k in enumerate((0, 7, 19), 1):
        table[k] += 1
        assert f(x).item() == 200 + changes
