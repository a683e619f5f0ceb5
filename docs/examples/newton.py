"""Heat flow with a conductivity that grows with the temperature, differentiated in the material."""

import argparse

import jax
import jax.numpy as jnp
import numpy as np

from finite_elements import ELEMENT, mesh
from sparse_jit import sparse_jit

MOST_STEPS = 20


def residual(u, material, corners, boundary):
    """`material` has a number for each element. The boundary is held at zero."""
    local = u[corners]
    conductivity = material * (1 + 50 * local.mean(1) ** 2)
    flows = jnp.zeros_like(u).at[corners].add(conductivity[:, None] * (local @ ELEMENT))
    return (flows - 4 / len(u)).at[boundary].set(u[boundary])


def linear_solve(function, u, right):
    """On paper the Jacobian is a dense square. Only its entries are computed."""
    return jnp.linalg.solve(jax.jacfwd(function)(u), right)


def newton(function, u):
    def step(state):
        count, u = state
        return count + 1, u - linear_solve(function, u, function(u))

    def goes_on(state):
        return (state[0] < MOST_STEPS) & (abs(function(state[1])).max() > 1e-14)

    return jax.lax.while_loop(goes_on, step, (0, u))[1]


@sparse_jit(static_argnames="nodes")
@jax.value_and_grad
def mean_temperature(material, corners, boundary, *, nodes):
    """`custom_root` differentiates the solution by one more solve, and not through the steps."""
    return jax.lax.custom_root(
        lambda u: residual(u, material, corners, boundary),
        jnp.zeros(nodes),
        newton,
        lambda tangent, right: linear_solve(tangent, right, right),
    ).mean()


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--unknowns", type=int, default=100_000)
    side = int(np.ceil(parser.parse_args(arguments).unknowns ** 0.5))
    corners, is_inside, boundary = mesh(side)

    def solved(inclusion):
        material = np.where(is_inside, inclusion, 1.0)
        return mean_temperature(material, corners, boundary, nodes=side * side)

    with jax.enable_x64(True):
        (value, gradient), step = solved(3.0), 1e-3
        slope = float(gradient[is_inside].sum())
        estimate = float(solved(3.0 + step)[0] - solved(3.0 - step)[0]) / (2 * step)
    print(f"{side * side} unknowns: mean temperature {value:.8f}, derivative {slope:.6e}")
    print(f"by finite differences: {estimate:.6e}")
    return slope, estimate


if __name__ == "__main__":
    main()
