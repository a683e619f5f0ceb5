"""CP decomposition of a 3-way tensor by alternating least squares."""

import argparse

import jax.numpy as jnp
import numpy as np

from sparse_jit import asarray, sparse_jit


@sparse_jit
def sweep(tensor, factors):
    """Better factors, and the share of the tensor's norm that they explain."""
    factors = list(factors)
    for mode, contraction in enumerate(["ijk,jr,kr->ir", "ijk,ir,kr->jr", "ijk,ir,jr->kr"]):
        one, other = factors[:mode] + factors[mode + 1 :]
        matched = jnp.einsum(contraction, tensor, one, other)
        gram = (one.T @ one) * (other.T @ other)
        factors[mode] = matched @ jnp.linalg.pinv(gram, hermitian=True)
    last, norm = factors[2], (tensor**2).sum()
    error = norm - 2 * (matched * last).sum() + (gram * (last.T @ last)).sum()
    return factors, 1 - jnp.sqrt(jnp.maximum(error, 0) / norm)


def tensor_from(path, rank, rng):
    if path:
        table = np.loadtxt(path, ndmin=2)
        coords = table[:, :3].T.astype(np.int32) - 1
        return asarray((table[:, 3], tuple(coords)), "csf", shape=coords.max(1) + 1)
    parts = [rng.random((n, rank)) * (rng.random((n, rank)) < 0.15) for n in (90, 70, 50)]
    return asarray(np.einsum("ir,jr,kr->ijk", *parts), "csf")


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tensor", nargs="?", help="a FROSTT file; by default, one of low rank")
    parser.add_argument("--rank", type=int, default=8)
    parser.add_argument("--sweeps", type=int, default=20)
    options, rng = parser.parse_args(arguments), np.random.default_rng(0)
    tensor = tensor_from(options.tensor, options.rank // 2, rng)
    factors = [rng.random((n, options.rank), np.float32) for n in tensor.shape]
    for number in range(1, options.sweeps + 1):
        factors, fit = sweep(tensor, factors)
        print(f"sweep {number}: fit {fit:.4f}")
    return tensor, factors, float(fit)


if __name__ == "__main__":
    main()
