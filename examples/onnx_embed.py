"""Embed sentences with all-MiniLM-L6-v2, straight from its ONNX file, and rank them by a query.

pip install ".[onnx,examples]"
python examples/onnx_embed.py "a hungry pet" "The cat wants its dinner." "Prices fell today."
"""

import argparse

import numpy as np
from pretrained import model_file

import uop_onnx
from uop_tensor import Tensor, no_grad

NAME = "Xenova/all-MiniLM-L6-v2"
MOST_TOKENS = 256  # as it was trained
TEXTS = [
    "How do I make my program run faster?",
    "Profile slow code before you try to speed it up.",
    "The train to the coast runs faster on Sundays.",
    "Knead the dough, and let it rise overnight.",
]


class Embedder:
    def __init__(self, name=NAME, file="onnx/model.onnx"):
        from tokenizers import Tokenizer

        self.model = uop_onnx.load(model_file(name, file))
        self.tokenizer = Tokenizer.from_file(str(model_file(name, "tokenizer.json")))
        self.tokenizer.enable_padding()  # to the longest text of a batch
        self.tokenizer.enable_truncation(MOST_TOKENS)

    def tokens(self, texts):
        """The ids of each text, and a mask that is 0 in the padding."""
        encoded = self.tokenizer.encode_batch(texts)
        return np.array([x.ids for x in encoded]), np.array([x.attention_mask for x in encoded])

    def __call__(self, ids, mask):
        """For each text, the mean of its tokens' states, scaled to length 1."""
        states = self.model(input_ids=ids, attention_mask=mask, token_type_ids=ids.zeros_like())
        return (states * mask[..., None]).sum(1).normalize()


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("texts", nargs="*", default=TEXTS, help="the query, and then the sentences")
    parser.add_argument("--model", default=NAME, help="a name on the hub, or a folder")
    parser.add_argument("--int8", action="store_true", help="use the quantised file")
    args = parser.parse_args()
    if len(args.texts) < 2:
        parser.error("give a query and at least one sentence")
    embedder = Embedder(args.model, f"onnx/model{'_quantized' * args.int8}.onnx")
    with no_grad():
        vectors = embedder(*map(Tensor, embedder.tokens(args.texts)))
        scores = (vectors[1:] @ vectors[0]).tolist()
    print(args.texts[0])
    for score, text in sorted(zip(scores, args.texts[1:], strict=True), reverse=True):
        print(f"{score:6.3f}  {text}")


if __name__ == "__main__":
    main()
