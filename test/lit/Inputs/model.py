import jax


def layer(w, x):
    return jax.nn.relu(w @ x)


def masked(m, u, v):
    return m * (u @ v.T)
