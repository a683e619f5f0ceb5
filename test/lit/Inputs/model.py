import jax


def layer(w, x):
    return jax.nn.relu(w @ x)


def masked(m, u, v):
    return m * (u @ v.T)


def merged(a, b):
    return jax.numpy.exp(a) + b, a * b


def chain(a, x):
    return (a.T @ a) @ x


def transposed(a, x):
    return a.T @ x


def polynomial(a, x):
    return (2 * (a + a @ a)).T @ x


def traced(a, u):
    return jax.numpy.trace(a @ (u @ u.T))


def kronecker(a, b, x):
    return jax.numpy.kron(a, b) @ x
