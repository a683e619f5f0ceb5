"""GPT-2, pruned, generating text with a KV cache: under `jit`, with the weights as arguments.

The model is ordinary JAX. The sparse run differs in two calls, `prepare` and `sparse_jit`.
The real weights need `pip install huggingface_hub safetensors "tokenizers>=1"`.
"""

import argparse
import pathlib
import time

import jax
import jax.numpy as jnp
import numpy as np

from sparse_jit import asarray, prepare, sparse_jit

HEAD_SIZE = 64
MATRICES = {"attn.c_attn": (1, 3), "attn.c_proj": (1, 1), "mlp.c_fc": (1, 4), "mlp.c_proj": (4, 1)}
PROMPT = (
    "A sparse matrix is one in which most of the elements are zero. Such matrices arise wherever "
    "each thing touches only a few others: in networks of roads, in the equations of a bridge, "
    "and in the links between pages. Storing only the elements that are not zero saves both "
    "memory and time, because"
)


def forward(weights, cache, tokens, start):
    """The logits of the next token, and the cache with the keys and values of `tokens`."""

    def dense(x, name):
        return x @ weights[f"{name}.weight"] + weights[f"{name}.bias"]

    def norm(x, name):
        return jax.nn.standardize(x) * weights[f"{name}.weight"] + weights[f"{name}.bias"]

    positions, updated = start + jnp.arange(len(tokens)), []
    x = weights["wte.weight"][tokens] + weights["wpe.weight"][positions]
    for n, (keys, values) in enumerate(cache):
        projected = dense(norm(x, f"h.{n}.ln_1"), f"h.{n}.attn.c_attn")
        q, k, v = projected.reshape(len(x), 3, -1, HEAD_SIZE).transpose(1, 2, 0, 3)
        keys = jax.lax.dynamic_update_slice_in_dim(keys, k, start, 1)
        values = jax.lax.dynamic_update_slice_in_dim(values, v, start, 1)
        is_seen = jnp.arange(keys.shape[1]) <= positions[:, None]
        attention = jax.nn.softmax(q @ keys.mT / HEAD_SIZE**0.5, where=is_seen)
        x += dense((attention @ values).swapaxes(0, 1).reshape(x.shape), f"h.{n}.attn.c_proj")
        hidden = jax.nn.gelu(dense(norm(x, f"h.{n}.ln_2"), f"h.{n}.mlp.c_fc"))
        x += dense(hidden, f"h.{n}.mlp.c_proj")
        updated.append((keys, values))
    return weights["wte.weight"] @ norm(x[-1], "ln_f"), updated


def generate(step, weights, prompt, count):
    """Greedily. Returns the tokens, the seconds for the prompt, and those for each token."""
    layers = sum(name.endswith("ln_1.bias") for name in weights)
    shape = len(weights["ln_f.bias"]) // HEAD_SIZE, len(prompt) + count, HEAD_SIZE
    cache = [(jnp.zeros(shape), jnp.zeros(shape)) for _ in range(layers)]
    tokens, seconds, done = list(prompt), [], 0
    for _ in range(count):
        began = time.perf_counter()
        logits, cache = step(weights, cache, np.array(tokens[done:]), done)
        done = len(tokens)
        tokens.append(int(np.argmax(logits)))
        seconds.append(time.perf_counter() - began)
    return tokens[len(prompt) :], seconds[0], np.median(seconds[1:])


def pruned(weights, sparsity):
    """The smallest weights of each output go. The embeddings stay dense, as is usual."""
    dense, sparse = dict(weights), dict(weights)
    for name, w in weights.items():
        if name.endswith(tuple(f"{matrix}.weight" for matrix in MATRICES)):
            size = np.abs(w)
            dense[name] = jnp.asarray(np.where(size > np.quantile(size, sparsity, 0), w, 0))
            sparse[name] = asarray(dense[name], "csc")
    return dense, prepare(sparse, "x @ W")


def pretrained(name):
    """The weights and the tokenizer, from a folder or from the Hugging Face hub."""
    import huggingface_hub
    import safetensors.numpy
    import tokenizers

    def path(file):
        local = pathlib.Path(name, file)
        return str(local) if local.exists() else huggingface_hub.hf_hub_download(name, file)

    tensors = safetensors.numpy.load_file(path("model.safetensors"))
    weights = {k.removeprefix("transformer."): x for k, x in tensors.items() if x.ndim <= 2}
    return weights, tokenizers.Tokenizer.from_file(path("tokenizer.json")).compile()


def tiny_model(width=128, layers=2, vocabulary=256):
    shapes = {"wte.weight": (vocabulary, width), "wpe.weight": (1024, width)}
    for name in ("ln_f", *(f"h.{n}.ln_{k}" for n in range(layers) for k in (1, 2))):
        shapes |= {f"{name}.weight": (width,), f"{name}.bias": (width,)}
    for name, (rows, columns) in MATRICES.items():
        for n in range(layers):
            shapes[f"h.{n}.{name}.weight"] = rows * width, columns * width
            shapes[f"h.{n}.{name}.bias"] = (columns * width,)
    rng = np.random.default_rng(0)
    return {name: rng.normal(0, 0.3, shape).astype(np.float32) for name, shape in shapes.items()}


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--weights", default="openai-community/gpt2", help="a name or a folder")
    parser.add_argument("--tiny", action="store_true", help="a small model with random weights")
    parser.add_argument("--sparsity", type=float, nargs="+", default=[0.5, 0.7, 0.9])
    parser.add_argument("--tokens", type=int, default=24)
    options = parser.parse_args(arguments)
    weights, tokenizer = (tiny_model(), None) if options.tiny else pretrained(options.weights)
    weights = jax.tree.map(jnp.asarray, weights)
    prompt = tokenizer.encode(PROMPT).ids if tokenizer else list(PROMPT.encode())
    steps = [jax.jit(f, donate_argnums=1) for f in (forward, sparse_jit(forward))]
    spell = tokenizer.decode if tokenizer else str
    print(f"unpruned: {spell(generate(steps[0], weights, prompt, options.tokens)[0])!r}")
    for sparsity in options.sparsity:
        models = list(zip(steps, pruned(weights, sparsity), strict=True))
        # They take turns, and the first turn compiles.
        turns = [[generate(*each, prompt, options.tokens) for each in models] for _ in range(6)]
        print(f"{sparsity:.0%} pruned: {spell(turns[0][1][0])!r}")
        for n, name in enumerate(("dense XLA", "sparse_jit")):
            first, later = np.median([turn[n][1:] for turn in turns[1:]], 0)
            megabytes = sum(x.nbytes for x in jax.tree.leaves(models[n][1])) / 1e6
            print(
                f"  {name:10}  {megabytes:4.0f} MB of weights, {len(prompt) / first:4.0f} tokens/s "
                f"for the prompt, then {1 / later:3.0f} tokens/s"
            )
    return [tokens for tokens, *_ in turns[0]]


if __name__ == "__main__":
    main()
