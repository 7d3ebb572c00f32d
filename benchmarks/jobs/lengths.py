"""all-MiniLM-L6-v2 on 60 sentences, one at a time, each of another length. A step is all 60."""

from collections.abc import Callable

from common import T, np, options, run

NAME, LAYERS, HEADS = "sentence-transformers/all-MiniLM-L6-v2", 6, 12
Embed = Callable[[np.ndarray], np.ndarray]


def uop_model() -> Embed:
    from huggingface_hub import hf_hub_download

    from uop_tensor import Tensor, jit, nn

    w = nn.load(hf_hub_download(NAME, "model.safetensors"))

    def linear(name: str, x: T) -> T:
        return x @ w[f"{name}.weight"].T + w[f"{name}.bias"]

    def norm(name: str, x: T) -> T:
        return x.layer_norm(w[f"{name}.LayerNorm.weight"], w[f"{name}.LayerNorm.bias"], 1e-12)

    def attention(name: str, x: T) -> T:
        q, k, v = (
            linear(f"{name}.self.{part}", x).reshape(*x.shape[:2], HEADS, -1).transpose(1, 2)
            for part in ("query", "key", "value")
        )
        seen = q.scaled_dot_product_attention(k, v).transpose(1, 2).reshape(x.shape)
        return norm(f"{name}.output", x + linear(f"{name}.output.dense", seen))

    @jit
    def model(ids: T) -> T:
        x = w["embeddings.word_embeddings.weight"].embedding(ids)
        x = x + w["embeddings.position_embeddings.weight"][: ids.shape[1]]
        x = norm("embeddings", x + w["embeddings.token_type_embeddings.weight"][0])
        for layer in (f"encoder.layer.{k}" for k in range(LAYERS)):
            x = attention(f"{layer}.attention", x)
            inner = linear(f"{layer}.intermediate.dense", x).gelu(approximate="none")
            x = norm(f"{layer}.output", x + linear(f"{layer}.output.dense", inner))
        return x.mean(1)

    return lambda ids: model(Tensor(ids)).numpy()


def torch_model() -> Embed:
    import torch
    from transformers import AutoModel

    model = AutoModel.from_pretrained(NAME).eval().requires_grad_(False)
    return lambda ids: model(torch.from_numpy(ids)).last_hidden_state.mean(1).numpy()


if __name__ == "__main__":
    args = options(__doc__, calls=4)
    rng = np.random.default_rng(0)
    sentences = [rng.integers(1000, 20000, (1, n)) for n in rng.permutation(np.arange(4, 64))]
    embed = uop_model() if args.peer == "uop" else torch_model()
    run(lambda: float(sum(np.square(embed(ids)).sum() for ids in sentences)), args.calls)
