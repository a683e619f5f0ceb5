"""A dynamic-sparse transformer language model: block-sparse layers and a sparse attention mask."""

import argparse
import functools
import pathlib
import tempfile

import flax.linen as nn
import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import optax

import regrowth
from sparse_jit import asarray, sparse_jit


class Block(nn.Module):
    """Ordinary flax. Nothing here knows what is sparse."""

    heads: int

    @nn.compact
    def __call__(self, x, mask):
        def layer(name, features):
            return nn.Dense(features, name=name, dtype=x.dtype)

        width, normed = x.shape[-1], nn.LayerNorm(dtype=x.dtype)(x)
        query, key, value = (
            layer(name, width)(normed).reshape(*x.shape[:-1], self.heads, -1)
            for name in ("query", "key", "value")
        )
        scores = jnp.einsum("bqhd,bkhd->bhqk", query, key) * query.shape[-1] ** -0.5
        mixed = jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(scores, where=mask != 0), value)
        x = x + layer("output", width)(mixed.reshape(x.shape))
        hidden = nn.gelu(layer("up", 4 * width)(nn.LayerNorm(dtype=x.dtype)(x)))
        return x + layer("down", width)(hidden)


class LanguageModel(nn.Module):
    width: int
    layers: int

    @nn.compact
    def __call__(self, tokens, mask):
        embed = nn.Embed(256, self.width)
        x = embed(tokens) + nn.Embed(len(mask), self.width)(jnp.arange(len(mask)))
        for _ in range(self.layers):
            x = Block(heads=4)(x, mask)
        return embed.attend(nn.LayerNorm()(x))


def attention_mask(length, window=8):
    """Each position sees the last few, and every `window`-th before those."""
    back = np.arange(length)[:, None] - np.arange(length)
    return (back >= 0) & ((back < window) | (back % window == 0))


def sparsified(parameters, rng, density, block):
    def one(path, array):
        is_kernel = path[-1].key == "kernel"
        return regrowth.random_layer(rng, array.shape, density, block) if is_kernel else array

    return jax.tree.map_with_path(one, parameters)


def text_from(path, rng):
    if path:
        return np.frombuffer(pathlib.Path(path).read_bytes(), np.uint8)
    parts = ["the cat ", "a dog ", "one bird "], ["sees ", "follows "], ["the sun. ", "a river. "]
    sentences = ("".join(rng.choice(part) for part in parts) for _ in range(2000))
    return np.frombuffer("".join(sentences).encode(), np.uint8)


def parse(arguments):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", nargs="?", help="a text file; by default, made-up sentences")
    parser.add_argument("--block", type=int, default=8, choices=[1, 4, 8, 16])
    parser.add_argument("--density", type=float, default=0.25)
    parser.add_argument("--checkpoint", help="where to save the model, as dense arrays")
    sizes = {"width": 128, "layers": 2, "length": 64, "batch": 8, "steps": 200, "regrow-every": 25}
    for name, default in sizes.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--shards", type=int, default=1, help="data-parallel CPU devices")
    return parser.parse_args(arguments)


def main(arguments=None):
    options, rng = parse(arguments), np.random.default_rng(0)
    if options.shards > max(jax.config.jax_num_cpu_devices, 1):
        jax.config.update("jax_num_cpu_devices", options.shards)
    mesh = jax.sharding.Mesh(jax.devices()[: options.shards], "data")
    text, dense_mask = text_from(options.text, rng), attention_mask(options.length)
    model, mask = LanguageModel(options.width, options.layers), asarray(dense_mask, static=True)
    optimizer = optax.adam(3e-3)

    def next_batch():
        starts = rng.integers(0, len(text) - options.length, (options.batch, 1))
        return text[starts + np.arange(options.length + 1)].astype(np.int32)

    def loss(parameters, mask, batch):
        logits = model.apply(parameters, batch[:, :-1], mask)
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch[:, 1:]).mean()

    @functools.partial(
        jax.shard_map, mesh=mesh, in_specs=(jax.P(), jax.P("data")), out_specs=jax.P()
    )
    def mean_loss(parameters, batch):
        return jax.lax.pmean(sparse_jit(loss)(parameters, mask, batch), "data")

    @jax.jit
    def train(parameters, state, batch):
        # Differentiated from outside: one number for each stored entry.
        values = regrowth.values_of(parameters)
        value, gradients = jax.value_and_grad(
            lambda v: mean_loss(regrowth.with_values(parameters, v), batch)
        )(values)
        updates, state = optimizer.update(gradients, state)
        return regrowth.with_values(parameters, optax.apply_updates(values, updates)), state, value

    @jax.jit
    def regrow(parameters, state, batch):
        # Differentiated inside: the full gradient, also where nothing is stored.
        gradients = sparse_jit(jax.grad(loss), output_format="dense")(parameters, mask, batch)
        return regrowth.regrow(parameters, gradients, state)

    template = jax.jit(model.init)(jax.random.key(0), next_batch()[:, :-1], dense_mask)
    parameters = sparsified(template, rng, options.density, options.block)
    state, losses = optimizer.init(regrowth.values_of(parameters)), []
    parameters, state = jax.device_put((parameters, state), jax.NamedSharding(mesh, jax.P()))
    for step in range(1, options.steps + 1):
        parameters, state, value = train(parameters, state, next_batch())
        losses.append(float(value))
        if step % options.regrow_every == 0:
            parameters, state = regrow(parameters, state, next_batch())
            print(f"step {step}: loss {value:.3f}, pruned and regrown")

    with tempfile.TemporaryDirectory() as folder:
        path = pathlib.Path(options.checkpoint or f"{folder}/model.msgpack")
        path.write_bytes(flax.serialization.to_bytes(regrowth.dense_of(parameters)))
        restored = flax.serialization.from_bytes(template, path.read_bytes())
    batch = next_batch()
    final = (
        float(jax.jit(mean_loss)(parameters, batch)),
        float(jax.jit(loss)(restored, dense_mask, batch)),
    )
    print(
        f"loss {final[0]:.4f} sparse, and {final[1]:.4f} in the dense model restored from the "
        "checkpoint"
    )
    return losses, final


if __name__ == "__main__":
    main()
