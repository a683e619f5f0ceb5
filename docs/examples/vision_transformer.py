"""ViT-B/16 with every 2-D and 3-D kernel pruned by magnitude, against the dense model.

`--weights google/vit-base-patch16-224` needs the packages huggingface_hub and safetensors.
"""

import argparse
import functools
import pathlib
import time

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.sparse import BCOO

from sparse_jit import sparse_jit

HEADS, WIDTH = 12, 768
Norm = functools.partial(nn.LayerNorm, epsilon=1e-12)


class Layer(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        attention = nn.MultiHeadDotProductAttention(HEADS, name="attention")
        x = x + attention(Norm(name="before")(x), deterministic=not train)
        hidden = nn.gelu(nn.Dense(4 * WIDTH, name="up")(Norm(name="after")(x)), approximate=False)
        return x + nn.Dense(WIDTH, name="down")(hidden)


class ViT(nn.Module):
    layers: int = 12

    @nn.compact
    def __call__(self, images, train):
        patches = nn.Conv(WIDTH, (16, 16), 16, name="patches")(images).reshape(
            len(images), -1, WIDTH
        )
        token = self.param("token", nn.initializers.normal(0.02), (1, 1, WIDTH))
        x = jnp.concatenate([jnp.tile(token, (len(images), 1, 1)), patches], 1)
        x = x + self.param("positions", nn.initializers.normal(0.02), (1, *x.shape[1:]))
        for n in range(self.layers):
            x = Layer(name=f"layer_{n}")(x, train)
        return nn.Dense(1000, name="head")(Norm(name="norm")(x)[:, 0])


def pretrained(name, layers):
    """From the Hugging Face hub, or from a folder with a model.safetensors."""
    from huggingface_hub import hf_hub_download
    from safetensors.numpy import load_file

    path = pathlib.Path(name, "model.safetensors")
    tensors = load_file(path if path.exists() else hf_hub_download(name, path.name))

    def dense(prefix, inputs=(-1,), outputs=None):
        weight, bias = tensors[f"{prefix}.weight"], tensors[f"{prefix}.bias"]
        outputs = outputs or bias.shape
        return {"kernel": weight.T.reshape(*inputs, *outputs), "bias": bias.reshape(outputs)}

    def norm(prefix):
        return {"scale": tensors[f"{prefix}.weight"], "bias": tensors[f"{prefix}.bias"]}

    def layer(prefix):
        by_head = HEADS, WIDTH // HEADS
        attention = {
            x: dense(f"{prefix}.attention.attention.{x}", outputs=by_head)
            for x in ("query", "key", "value")
        }
        return {
            "attention": attention | {"out": dense(f"{prefix}.attention.output.dense", by_head)},
            "before": norm(f"{prefix}.layernorm_before"),
            "after": norm(f"{prefix}.layernorm_after"),
            "up": dense(f"{prefix}.intermediate.dense"),
            "down": dense(f"{prefix}.output.dense"),
        }

    patches = "vit.embeddings.patch_embeddings.projection"
    parameters = {
        "patches": {
            "kernel": tensors[f"{patches}.weight"].transpose(2, 3, 1, 0),
            "bias": tensors[f"{patches}.bias"],
        },
        "token": tensors["vit.embeddings.cls_token"],
        "positions": tensors["vit.embeddings.position_embeddings"],
        "norm": norm("vit.layernorm"),
        "head": dense("classifier"),
    }
    return {
        "params": parameters
        | {f"layer_{n}": layer(f"vit.encoder.layer.{n}") for n in range(layers)}
    }


def pruned(parameters, sparsity):
    """The same pruned weights twice: as dense arrays, and as BCOO."""

    def both(path, weights):
        weights = np.asarray(weights)
        if path[-1].key != "kernel" or weights.ndim not in (2, 3):
            return jnp.asarray(weights), jnp.asarray(weights)
        keep = abs(weights) > np.quantile(abs(weights), sparsity)
        buffers = weights[keep], np.argwhere(keep).astype(np.int32)
        return jnp.asarray(weights * keep), BCOO(buffers, shape=weights.shape)

    pairs = jax.tree.map_with_path(both, parameters)
    return [jax.tree.map(lambda _, pair, n=n: pair[n], parameters, pairs) for n in (0, 1)]


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--weights", help="a model's name or folder; by default, random weights")
    parser.add_argument("--sparsity", type=float, default=0.8)
    parser.add_argument("--layers", type=int, default=12)
    options = parser.parse_args(arguments)
    model, image = (
        ViT(options.layers),
        jax.random.uniform(jax.random.key(0), (1, 224, 224, 3), minval=-1),
    )
    if options.weights:
        parameters = pretrained(options.weights, options.layers)
    else:
        parameters = model.init(jax.random.key(1), image, train=False)
    logits = []
    for jit, weights in zip(
        (jax.jit, sparse_jit), pruned(parameters, options.sparsity), strict=True
    ):
        start = time.perf_counter()
        compiled = jit(functools.partial(model.apply, train=False)).lower(weights, image).compile()
        compiling, runs = time.perf_counter() - start, []
        for _ in range(5):
            start = time.perf_counter()
            result = compiled(weights, image).block_until_ready()
            runs.append(time.perf_counter() - start)
        logits.append(result)
        print(f"{jit.__name__}: compiled in {compiling:.1f} s, runs in {1e3 * min(runs):.0f} ms")
    print(f"the logits differ by at most {abs(logits[0] - logits[1]).max():.1e}")
    return logits


if __name__ == "__main__":
    main()
