"""Solve a symmetric positive definite system by Jacobi-preconditioned conjugate gradients."""

import argparse

import jax
import jax.numpy as jnp
import numpy as np
import scipy.io
import scipy.sparse

from sparse_jit import asarray, sparse_jit


@sparse_jit
def solve(matrix, right_side, tolerance):
    inverse_diagonal = 1 / jnp.diagonal(matrix)

    def goes_on(state):
        step, _, residual, *_ = state
        is_far = jnp.linalg.norm(residual) > tolerance * jnp.linalg.norm(right_side)
        return is_far & (step < 10 * len(right_side))

    def iterate(state):
        step, x, residual, direction, weight = state
        image = matrix @ direction
        length = weight / (direction @ image)
        residual = residual - length * image
        scaled = inverse_diagonal * residual
        new_weight = residual @ scaled
        turned = scaled + new_weight / weight * direction
        return step + 1, x + length * direction, residual, turned, new_weight

    scaled = inverse_diagonal * right_side
    start = 0, jnp.zeros_like(right_side), right_side, scaled, right_side @ scaled
    steps, x, *_ = jax.lax.while_loop(goes_on, iterate, start)
    return x, steps


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("matrix", nargs="?", help="a Matrix Market file; by default, a grid")
    options = parser.parse_args(arguments)
    if options.matrix:
        matrix = scipy.io.mmread(options.matrix, spmatrix=False)
    else:
        line = scipy.sparse.diags_array([-1.0, 2.0, -1.0], offsets=[-1, 0, 1], shape=(60, 60))
        matrix = scipy.sparse.kronsum(line, line)
    right_side = matrix @ np.ones(matrix.shape[0])
    with jax.enable_x64(True):
        x, steps = solve(asarray(matrix), right_side, 1e-8)
    residual = np.linalg.norm(matrix @ np.asarray(x) - right_side) / np.linalg.norm(right_side)
    print(f"{matrix.shape[0]} unknowns: relative residual {residual:.1e} after {steps} iterations")
    return residual, int(steps)


if __name__ == "__main__":
    main()
