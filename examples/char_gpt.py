"""Train a small GPT on the characters of Tiny Shakespeare, then let it write."""

import argparse

import numpy as np

from uop_data import shakespeare
from uop_tensor import Tensor, jit, nn, no_grad

CONTEXT, WIDTH, HEADS, BATCH = 64, 128, 4, 16


class Block:
    def __init__(self):
        self.norm1, self.norm2 = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.attention = nn.MultiheadAttention(WIDTH, HEADS, batch_first=True)
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

    def __call__(self, x):
        x = x + self.attention(self.norm1(x), is_causal=True, need_weights=False)[0]
        return x + self.down(self.up(self.norm2(x)).gelu())


class GPT:
    def __init__(self, vocab, layers):
        self.tokens, self.positions = nn.Embedding(vocab, WIDTH), nn.Embedding(CONTEXT, WIDTH)
        self.blocks = nn.Sequential(*(Block() for _ in range(layers)))
        self.norm, self.head = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, vocab)

    def __call__(self, ids):
        return self.head(self.norm(self.blocks(self.tokens(ids) + self.positions.weight)))


def examples(ids, starts):
    """Windows of the text, and for each of their characters the next one."""
    windows = ids[starts[:, None] + np.arange(CONTEXT + 1)]
    return Tensor(windows[:, :-1]), Tensor(windows[:, 1:])


def train(model, ids, steps):
    opt = nn.AdamW(nn.parameters(model), lr=3e-3, b2=0.99, wd=0.1)
    schedule = nn.CosineAnnealingLR(opt, steps, eta_min=1e-4, warmup=steps // 20)

    @jit
    def train_step(inputs, targets):
        loss = model(inputs).cross_entropy(targets)
        opt.zero_grad()
        loss.backward()
        nn.clip_grad_norm(opt.params, 1.0)
        opt.step(loss)
        return loss

    for step in range(steps):
        loss = train_step(*examples(ids, Tensor.rng.integers(len(ids) - CONTEXT, size=BATCH)))
        schedule.step()
        if step % 100 == 0:
            print(f"step {step:4}: loss {loss.item():.4f}", flush=True)


def mean_loss(model, ids):
    """Over consecutive windows: all of the text but for a last, partial batch."""
    starts = np.arange(0, len(ids) - CONTEXT, CONTEXT)
    batches = starts[: len(starts) // BATCH * BATCH].reshape(-1, BATCH)
    loss = jit(lambda inputs, targets: model(inputs).cross_entropy(targets))
    return np.mean([loss(*examples(ids, batch)).item() for batch in batches])


def sample(model, context, count, temperature):
    """The window is always full, so one compiled plan serves every character."""
    draw = jit(lambda window: (model(window)[0, -1] / temperature).softmax().multinomial(1))
    ids = list(context)
    for _ in range(count):
        ids.append(draw(Tensor([ids[-CONTEXT:]])).item())
    return ids[len(context) :]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--layers", type=int, default=3)
    parser.add_argument("--characters", type=int, default=400, help="how many to write")
    args = parser.parse_args()

    alphabet, ids = np.unique(np.frombuffer(shakespeare().encode(), np.uint8), return_inverse=True)
    training, validation = np.split(ids.astype(np.int32), [len(ids) * 9 // 10])
    model = GPT(len(alphabet), args.layers)
    train(model, training, args.steps)
    with no_grad():
        print(f"validation loss {mean_loss(model, validation):.4f}\n")
        written = sample(model, validation[:CONTEXT].tolist(), args.characters, temperature=0.8)
    print(alphabet[written].tobytes().decode())


if __name__ == "__main__":
    main()
