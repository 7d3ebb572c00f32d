"""uop and its peers, each behind the same few operations (float32, 2 threads)."""

import itertools
from typing import Any

import numpy as np
from workloads import Arrays, Fn, T, mlp

LR, B1, B2, EPS, DECAY = 1e-3, 0.9, 0.999, 1e-8, 0.01
GELU_C = 0.7978845608028654

# A peer has the few ops the models need, plus:
#   kernel(f, inputs) -> run() that returns the finished result
#   trainer(model, weights) -> (step(x, y) -> loss, predict(x) -> logits), NumPy in and out


class Uop:
    def __init__(self, jitted: bool = True) -> None:
        import uop_tensor.nn

        self.nn, self.Tensor = uop_tensor.nn, uop_tensor.Tensor
        self.jit = uop_tensor.jit if jitted else lambda f: f
        self.relu, self.gelu, self.softmax = self.Tensor.relu, self.Tensor.gelu, self.Tensor.softmax
        self.xent, self.pool = self.Tensor.cross_entropy, self.Tensor.max_pool2d
        self.linear = lambda x, w, b: x.linear(w.T, b)
        self.embed = lambda w, i: w[i]
        self.conv = lambda x, w, b: x.conv2d(w, b, padding=1)
        self.attend = lambda q, k, v: q.scaled_dot_product_attention(k, v, is_causal=True)
        self.swap = lambda x: x.transpose(1, 2)

    def norm(self, x: T, g: T, b: T) -> T:
        return (x - x.mean(-1, keepdim=True)) * (x.var(-1, keepdim=True) + 1e-5).rsqrt() * g + b

    def kernel(self, f: Fn, inputs: Arrays) -> Fn:
        xs, g = [self.Tensor(x).realize() for x in inputs], self.jit(lambda *a: f(self, *a))
        return lambda: g(*xs).realize()

    def trainer(self, model: Fn, weights: Arrays) -> tuple[Fn, Fn]:
        tensor = self.Tensor
        p = [tensor(w, requires_grad=True) for w in weights]
        opt = self.nn.AdamW(p, LR, B1, B2, EPS, DECAY)

        def update(x: T, y: T) -> T:
            loss = self.xent(model(self, p, x), y)
            opt.zero_grad()
            loss.backward(p)
            opt.step(loss)
            return loss

        step = self.jit(update)
        return lambda x, y: step(tensor(x), tensor(y)).item(), lambda x: model(
            self, p, tensor(x)
        ).numpy()


class Torch:
    def __init__(self, compiled: bool = False) -> None:
        import torch

        torch.set_num_threads(2)
        self.torch, self.compiled, f = torch, compiled, torch.nn.functional
        self.relu, self.xent = f.relu, f.cross_entropy
        self.linear = f.linear
        self.embed = lambda w, i: f.embedding(i, w)
        self.gelu = lambda x: f.gelu(x, approximate="tanh")
        self.softmax = lambda x: x.softmax(-1)
        self.norm = lambda x, g, b: f.layer_norm(x, g.shape, g, b)
        self.conv = lambda x, w, b: f.conv2d(x, w, b, padding=1)
        self.pool = lambda x: f.max_pool2d(x, 2)
        self.attend = lambda *qkv: f.scaled_dot_product_attention(*qkv, is_causal=True)
        self.swap = lambda x: x.transpose(1, 2)

    def kernel(self, f: Fn, inputs: Arrays) -> Fn:
        xs = [self.torch.tensor(x) for x in inputs]
        g = self.torch.compile(f) if self.compiled else f
        return lambda: g(self, *xs)

    def trainer(self, model: Fn, weights: Arrays) -> tuple[Fn, Fn]:
        torch = self.torch
        p = [torch.tensor(w, requires_grad=True) for w in weights]
        opt = torch.optim.AdamW(p, LR, (B1, B2), EPS, DECAY, fused=True)

        def loss_of(x: T, y: T) -> T:
            return self.xent(model(self, p, x), y)

        forward = torch.compile(loss_of) if self.compiled else loss_of

        def step(x: np.ndarray, y: np.ndarray) -> float:
            opt.zero_grad()
            loss = forward(torch.from_numpy(x), torch.from_numpy(y))
            loss.backward()
            opt.step()
            return float(loss.item())

        return step, lambda x: model(self, p, torch.from_numpy(x)).detach().numpy()


class Jax:
    def __init__(self) -> None:
        import jax

        self.jax, jnp, nn = jax, jax.numpy, jax.nn
        self.relu, self.gelu, self.softmax = nn.relu, nn.gelu, nn.softmax
        self.xent = lambda z, y: -jnp.take_along_axis(nn.log_softmax(z), y[:, None], 1).mean()
        self.linear = lambda x, w, b: x @ w.T + b
        self.embed = lambda w, i: w[i]
        self.norm = lambda x, g, b: nn.standardize(x) * g + b
        self.conv = lambda x, w, b: jax.lax.conv(x, w, (1, 1), "SAME") + b[:, None, None]
        window = (1, 1, 2, 2)
        self.pool = lambda x: jax.lax.reduce_window(
            x, -np.inf, jax.lax.max, window, window, "VALID"
        )
        self.swap = lambda x: x.swapaxes(1, 2)

    def attend(self, q: T, k: T, v: T) -> T:
        s = (q * q.shape[-1] ** -0.5) @ k.swapaxes(2, 3)
        return self.softmax(self.jax.numpy.where(self.jax.numpy.tri(s.shape[-1]), s, -np.inf)) @ v

    def kernel(self, f: Fn, inputs: Arrays) -> Fn:
        xs, g = self.jax.device_put(inputs), self.jax.jit(lambda *a: f(self, *a))
        return lambda: g(*xs).block_until_ready()

    def trainer(self, model: Fn, weights: Arrays) -> tuple[Fn, Fn]:
        jax = self.jax
        zeros = [np.zeros_like(w) for w in weights]
        state = jax.device_put((weights, zeros, [z.copy() for z in zeros], np.float32(0)))

        def update(state: Any, x: T, y: T) -> Any:
            p, m, v, t = state
            loss, grads = jax.value_and_grad(lambda p: self.xent(model(self, p, x), y))(p)
            m = [B1 * a + (1 - B1) * g for a, g in zip(m, grads, strict=True)]
            v = [B2 * a + (1 - B2) * g * g for a, g in zip(v, grads, strict=True)]
            c1, c2 = LR / (1 - B1 ** (t + 1)), 1 / (1 - B2 ** (t + 1))
            p = [
                w * (1 - LR * DECAY) - c1 * a / (jax.numpy.sqrt(b * c2) + EPS)
                for w, a, b in zip(p, m, v, strict=True)
            ]
            return (p, m, v, t + 1), loss

        jitted = jax.jit(update, donate_argnums=0)

        def step(x: np.ndarray, y: np.ndarray) -> float:
            nonlocal state
            state, loss = jitted(state, x, y)
            return float(loss)

        return step, lambda x: np.asarray(jax.jit(lambda p, x: model(self, p, x))(state[0], x))


class Tinygrad:
    def __init__(self) -> None:
        import tinygrad.nn

        self.tg, tensor = tinygrad, tinygrad.Tensor
        self.relu, self.gelu, self.softmax = tensor.relu, tensor.gelu, tensor.softmax
        self.xent, self.pool = tensor.sparse_categorical_crossentropy, tensor.max_pool2d
        self.linear = lambda x, w, b: x.linear(w.T, b)
        self.embed = lambda w, i: w[i]
        self.norm = lambda x, g, b: x.layernorm() * g + b
        self.conv = lambda x, w, b: x.conv2d(w, b, padding=1)
        self.attend = lambda q, k, v: q.scaled_dot_product_attention(k, v, is_causal=True)
        self.swap = lambda x: x.transpose(1, 2)

    def kernel(self, f: Fn, inputs: Arrays) -> Fn:
        xs = [self.tg.Tensor(x).realize() for x in inputs]
        g = self.tg.TinyJit(lambda *a: f(self, *a).realize())
        return lambda: (g(*xs), self.tg.Device["CPU"].synchronize())[0]

    def trainer(self, model: Fn, weights: Arrays) -> tuple[Fn, Fn]:
        tg = self.tg
        p = [tg.Tensor(w).realize() for w in weights]
        opt = tg.nn.optim.AdamW(p, LR, B1, B2, EPS, DECAY)

        def update(x: T, y: T) -> T:
            with tg.Context(TRAINING=1):
                opt.zero_grad()
                loss = self.xent(model(self, p, x), y).backward()
                return loss.realize(*opt.schedule_step())

        jitted = tg.TinyJit(update)
        return lambda x, y: jitted(tg.Tensor(x), tg.Tensor(y)).item(), lambda x: model(
            self, p, tg.Tensor(x)
        ).numpy()


class Numpy:
    def gelu(self, x: T) -> T:
        return 0.5 * x * (1 + np.tanh(GELU_C * (x + 0.044715 * x * x * x)))

    def softmax(self, x: T) -> T:
        e = x - x.max(-1, keepdims=True)
        return np.divide(np.exp(e, out=e), e.sum(-1, keepdims=True), out=e)

    def norm(self, x: T, g: T, b: T) -> T:
        d = x - x.mean(-1, keepdims=True)
        return d / np.sqrt((d * d).mean(-1, keepdims=True) + 1e-5) * g + b

    def conv(self, x: T, w: T, b: T) -> T:
        padded = np.pad(x, [(0, 0), (0, 0), (1, 1), (1, 1)])
        patches = np.lib.stride_tricks.sliding_window_view(padded, x.shape[2:], (2, 3))
        y = w.reshape(len(w), -1) @ patches.reshape(len(x), w[0].size, -1) + b[:, None]
        return y.reshape(len(x), -1, *x.shape[2:])

    def attend(self, q: T, k: T, v: T) -> T:
        mask = np.triu(np.full((q.shape[2],) * 2, -np.inf, np.float32), 1)
        return self.softmax((q * q.shape[-1] ** -0.5) @ k.swapaxes(2, 3) + mask) @ v

    def kernel(self, f: Fn, inputs: Arrays) -> Fn:
        return lambda: f(self, *inputs)

    def trainer(self, model: Fn, weights: Arrays) -> tuple[Fn, Fn]:
        if model is not mlp:
            raise SystemExit("numpy has a hand-written backward pass for the MLP only")
        (w1, b1, w2, b2), clock = weights, itertools.count(1)
        moments = [(np.zeros_like(w), np.zeros_like(w)) for w in weights]

        def step(x: np.ndarray, y: np.ndarray) -> float:
            h, rows, t = np.maximum(x @ w1.T + b1, 0), np.arange(len(y)), next(clock)
            dz = self.softmax(h @ w2.T + b2)
            loss = -np.log(dz[rows, y]).mean()
            dz[rows, y] -= 1
            dz /= len(y)
            dh = (dz @ w2) * (h > 0)
            for w, g, (m, v) in zip(
                weights, (dh.T @ x, dh.sum(0), dz.T @ h, dz.sum(0)), moments, strict=True
            ):
                m += (1 - B1) * (g - m)
                v += (1 - B2) * (g * g - v)
                w *= 1 - LR * DECAY
                w -= LR / (1 - B1**t) * m / (np.sqrt(v / (1 - B2**t)) + EPS)
            return float(loss)

        return step, lambda x: np.maximum(x @ w1.T + b1, 0) @ w2.T + b2


PEERS: dict[str, Fn] = {
    "uop": Uop,
    "uop_plain": lambda: Uop(jitted=False),
    "torch": Torch,
    "torch_compile": lambda: Torch(compiled=True),
    "jax": Jax,
    "tinygrad": Tinygrad,
    "numpy": Numpy,
}
