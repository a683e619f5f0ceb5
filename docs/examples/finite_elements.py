"""Heat flow through a plate with an inclusion, differentiated in the inclusion's conductivity."""

import argparse

import jax
import jax.numpy as jnp
import numpy as np

from sparse_jit import asarray, sparse_jit

# The stiffness of one square bilinear element, with its corners in counter-clockwise order.
ELEMENT = np.array([[4, -1, -2, -1], [-1, 4, -1, -2], [-2, -1, 4, -1], [-1, -2, -1, 4]]) / 6


def mesh(side):
    """Each element's corners, whether it lies in the inclusion, and the nodes on the boundary."""
    node = np.arange(side * side).reshape(side, side)
    corners = np.stack([node[:-1, :-1], node[1:, :-1], node[1:, 1:], node[:-1, 1:]], -1)
    centres = (np.indices((side - 1, side - 1)) + 0.5) / (side - 1)
    is_inside = ((centres - 0.4) ** 2).sum(0) < 0.25**2
    return corners.reshape(-1, 4), is_inside.ravel(), np.setdiff1d(node, node[1:-1, 1:-1])


@sparse_jit
def solve(stiffness, load, boundary):
    """With the temperature held at zero on the boundary."""
    held = stiffness.at[boundary, :].set(0).at[:, boundary].set(0).at[boundary, boundary].set(1)
    diagonal = jnp.diagonal(held)
    return jax.scipy.sparse.linalg.cg(
        held, load.at[boundary].set(0), tol=1e-10, M=lambda r: r / diagonal
    )[0]


def mean_temperature(conductivity, corners, is_inside, boundary, nodes):
    values = jnp.where(is_inside, conductivity, 1.0)[:, None] * ELEMENT.ravel()
    rows, columns = jnp.repeat(corners, 4, 1), jnp.tile(corners, 4)
    # Neighbouring elements list the same positions. Those add up.
    stiffness = asarray(
        (values.ravel(), (rows.ravel(), columns.ravel())), shape=(nodes, nodes), nse=9 * nodes
    )
    return solve(stiffness, jnp.full(nodes, 1 / nodes), boundary).mean()


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--unknowns", type=int, default=200_000)
    side = int(np.ceil(parser.parse_args(arguments).unknowns ** 0.5))
    with jax.enable_x64(True):
        solved = jax.jit(jax.value_and_grad(mean_temperature), static_argnums=4)
        problem, step = (*mesh(side), side * side), 1e-3
        value, slope = map(float, solved(3.0, *problem))
        print(f"{side * side} unknowns: mean temperature {value:.8f}, derivative {slope:.6e}")
        above, below = (float(solved(3.0 + change, *problem)[0]) for change in (step, -step))
    estimate = (above - below) / (2 * step)
    print(f"by finite differences: {estimate:.6e}")
    return slope, estimate


if __name__ == "__main__":
    main()
