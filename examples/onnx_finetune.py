"""Fine-tune a model that came from an ONNX file: teach all-MiniLM-L6-v2 to tell praise from blame.

The reviews are made from templates, and half of them are negated. The test ones use adjectives
that training never saw. With --frozen only the last layer learns, and "not bad" mostly fools it.

    pip install ".[onnx,examples]"
    python examples/onnx_finetune.py --save tuned.safetensors
"""

import argparse
import itertools

import numpy as np
from onnx_embed import NAME, Embedder

from uop_tensor import Tensor, jit, nn, no_grad

THINGS = ["film", "meal", "hotel", "book", "concert", "service"]
BLAME = ["bad", "awful", "dull", "poor", "horrible", "boring", "terrible", "disappointing"]
PRAISE = ["good", "great", "lovely", "superb", "pleasant", "brilliant", "excellent", "wonderful"]
BATCH = 16


def reviews(embedder, adjectives):
    """Ids, masks and labels, for a slice of the adjectives."""
    texts, labels = [], []
    for thing, negated, praises in itertools.product(THINGS, (0, 1), (0, 1)):
        for word in (PRAISE if praises else BLAME)[adjectives]:
            texts.append(f"The {thing} was {'not ' * negated}{word}.")
            labels.append(praises ^ negated)
    return *embedder.tokens(texts), np.array(labels)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--model", default=NAME, help="a name on the hub, or a folder")
    parser.add_argument("--steps", type=int, default=60)
    parser.add_argument("--frozen", action="store_true", help="leave the imported weights alone")
    parser.add_argument("--save", metavar="FILE", help="write the weights, as safetensors")
    args = parser.parse_args()

    embedder, head = Embedder(args.model), nn.Linear(384, 2)
    groups = [{"params": nn.parameters(head), "lr": 3e-2}]
    groups += [] if args.frozen else [{"params": nn.parameters(embedder.model), "lr": 1e-4}]
    opt = nn.AdamW(groups)
    training, test = reviews(embedder, slice(6)), reviews(embedder, slice(6, None))

    @jit
    def step(ids, mask, labels):
        loss = head(embedder(ids, mask)).cross_entropy(labels)
        opt.zero_grad()
        loss.backward(opt.params)
        opt.step(loss)
        return loss

    for k in range(args.steps):
        rows = Tensor.rng.choice(len(training[0]), BATCH, replace=False)
        loss = step(*(Tensor(x[rows]) for x in training))
        if k % 10 == 0:
            print(f"step {k:3}  loss {loss.item():.4f}")
    with no_grad():
        guesses = head(embedder(Tensor(test[0]), Tensor(test[1]))).argmax().numpy()
    print(f"test accuracy {(guesses == test[2]).mean():.0%}")
    if args.save:
        nn.save(nn.state_dict({"model": embedder.model, "head": head}), args.save)


if __name__ == "__main__":
    main()
