"""Random linear systems of the kinds that defeat careless pivoting, judged beside SuperLU."""

import functools
import os

import jax
import jax.numpy as jnp
import jax.scipy.linalg as sl
import numpy as np
import scipy.sparse as sp
from jax.experimental.sparse import BCSR
from scipy.sparse.linalg import splu

from sparse_jit import sparse_jit

# Few sizes and one capacity for each, so that thousands of systems share a few compiled programs.
SIDES, ENTRIES_PER_ROW = (8, 20, 32), 16


def circulant(rng, n):
    offsets = rng.choice(np.arange(-3, 4), rng.integers(2, 6), replace=False)
    weights = rng.uniform(-2, 2, len(offsets))
    rows = np.repeat(np.arange(n), len(offsets))
    return sp.csr_array((np.tile(weights, n), (rows, (rows + np.tile(offsets, n)) % n)), (n, n))


def line(n):
    return sp.diags_array([-1.0, 2, -1], offsets=[-1, 0, 1], shape=(n, n))


def periodic(rng, side):
    if rng.random() < 0.7:
        return circulant(rng, side**2)
    return sp.kronsum(circulant(rng, side), circulant(rng, side))


def indefinite(rng, side):
    mesh = sp.kronsum(line(side), line(side))
    wind = rng.choice([0, 1, 30]) * (sp.triu(mesh, 1) - sp.tril(mesh, -1))
    return mesh + wind - rng.uniform(0, 8) * sp.eye_array(side**2)


def saddle_point(rng, side):
    count = int(side**2 * rng.choice([0.02, 0.3, 0.5]))
    free = side**2 - count
    links = sp.random_array((count, free), density=2 / free, rng=rng) + sp.eye_array(count, free)
    corner = -rng.choice([0, 1e-12, 1e-3]) * sp.eye_array(count)
    return sp.block_array([[10 ** rng.uniform(-6, 3) * line(free), links.T], [links, corner]])


def bordered(rng, side):
    """A band with a full row and column. Partial pivoting in this order may grow without end."""
    n = side**2 - 1
    band = sp.eye_array(n) - rng.uniform(0.5, 1) * (sp.eye_array(n, k=-1) + sp.eye_array(n, k=-2))
    row = rng.standard_normal((1, n)) * (rng.random((1, n)) < rng.choice([0.01, 1]))
    return sp.block_array([[band, np.ones((n, 1))], [sp.csr_array(row), np.ones((1, 1))]])


def unstructured(rng, side):
    n, draw = side**2, rng.standard_normal
    others = sp.random_array((n, n), density=2 / n, rng=rng, data_sampler=lambda size: draw(size))
    matrix = sp.csr_array(others + sp.diags_array(draw(n)))
    return matrix[rng.permutation(n)] if rng.random() < 0.5 else matrix


def well_scaled(rng, side):
    kinds = periodic, indefinite, saddle_point, bordered, unstructured
    return kinds[rng.integers(len(kinds))](rng, side)


def complex_valued(rng, side):
    matrix = sp.csr_array(well_scaled(rng, side), dtype=complex)
    if rng.random() < 0.5:
        return matrix + 1j * rng.uniform(-1, 1) * sp.triu(matrix, rng.integers(2))
    matrix.data *= np.exp(2j * np.pi * rng.random(matrix.nnz))
    return matrix


def scales(rng, n):
    """For the rows, the columns or both, over as many as 60 orders of magnitude."""
    ranges = rng.choice([3, 9, 30]) * np.array([[1, 0], [0, 1], [1, 1]])[rng.integers(3)]
    return [10 ** rng.uniform(-each, each, n) for each in ranges]


def badly_scaled(rng, side):
    return well_scaled(rng, side)  # `check_a_system` scales it, and so knows the scales


def nearly_singular(rng, side):
    if rng.random() < 0.5:  # a pure Neumann problem
        links = sp.triu(sp.kronsum(line(side), line(side)), 1).tocsr()
        links.data = rng.uniform(0.1, 1, links.nnz)
        return sp.diags_array((links + links.T).sum(1)) - links - links.T
    mesh, (one, other) = sp.kronsum(line(side), line(side)), rng.integers(1, side + 1, 2)
    value = 4 - 2 * np.cos(np.pi * one / (side + 1)) - 2 * np.cos(np.pi * other / (side + 1))
    return mesh - (value + rng.choice([0, 1e-14, 1e-10])) * sp.eye_array(side**2)


KINDS = [periodic, indefinite, saddle_point, bordered, unstructured]
KINDS += [complex_valued, badly_scaled, nearly_singular]


def backward_error(matrix, x, b):
    """The largest over the rows, each relative to its own size."""
    sizes = abs(matrix).sum(1) * abs(x).max() + abs(b)
    return (abs(b - matrix @ x) / sizes).max()


def padded(matrix):
    extra = ENTRIES_PER_ROW * matrix.shape[0] - matrix.nnz
    data, columns = (np.pad(x, (0, extra)) for x in (matrix.data, matrix.indices))
    index = (x.astype(np.int32) for x in (columns, matrix.indptr))
    return BCSR(tuple(map(jax.device_put, (data, *index))), shape=matrix.shape)


def programs():
    return programs_for(os.environ.get("SPARSE_JIT_SOLVER"))


@functools.cache
def programs_for(solver):
    def solves(a, b):
        return jnp.linalg.solve(a, b), sl.lu_solve(sl.lu_factor(a), b, trans=1)

    slogdet = sparse_jit(lambda a: tuple(jnp.linalg.slogdet(a)))
    return (
        jax.jit(sparse_jit(solves)),
        jax.jit(slogdet),
        jax.jit(jax.grad(lambda a: slogdet(a)[1], allow_int=True)),
    )


def check_solves(matrix, b):
    try:
        peer = splu(matrix.tocsc())
    except RuntimeError:  # it is exactly singular
        return
    found = map(np.asarray, programs()[0](padded(matrix), b))
    for x, system, trans in zip(found, (matrix, matrix.T), "NT", strict=True):
        theirs = peer.solve(b, trans)
        if abs(theirs).max() < 1e250:
            error = backward_error(system, x, b)
            assert error <= 1e-13, (trans, error, backward_error(system, theirs, b))


def check_against_qr(unscaled, rows, columns, b):
    """The solution, the determinant and the inverse, as accurate as the condition allows.

    Dense LU would be no oracle, since it is unstable for some of these.
    """
    dense = unscaled.toarray()
    singular = np.linalg.svd(dense, compute_uv=False)
    if (condition := singular[0] / max(singular[-1], 1e-300)) > 1e8:
        return
    (q, r), tolerance = np.linalg.qr(dense), 1e-11 * condition
    inverse, (i, j) = np.linalg.solve(r, q.conj().T), unscaled.tocoo().coords
    given = padded(scaled(unscaled, rows, columns))
    x, want = columns * programs()[0](given, rows * b)[0], inverse @ b
    assert abs(x - want).max() <= tolerance * abs(want).max()
    sign, logarithm = programs()[1](given)
    assert abs(logarithm - np.log([singular, rows, columns]).sum()) <= tolerance + 1e-11
    assert abs(sign - np.linalg.eigvals(q).prod() * np.sign(np.diag(r)).prod()) <= tolerance
    slope = programs()[2](given).data[: unscaled.nnz] * rows[i] * columns[j]
    assert abs(slope - inverse[j, i]).max() <= tolerance / singular[-1]


def scaled(matrix, rows, columns):
    i, j = matrix.tocoo().coords
    return sp.csr_array(
        (matrix.data * rows[i] * columns[j], matrix.indices, matrix.indptr), matrix.shape
    )


def check_a_system(seed):
    """It needs `jax_enable_x64`."""
    rng, kind = np.random.default_rng(seed), KINDS[seed % len(KINDS)]
    side = SIDES[rng.integers(len(SIDES))]
    matrix, n = sp.csr_array(kind(rng, side)), side**2
    matrix.sum_duplicates()
    rows, columns = scales(rng, n) if kind is badly_scaled else np.ones((2, n))
    b = rng.standard_normal(n).astype(matrix.dtype)
    b = [b, matrix @ b, b * (np.arange(n) == 7)][rng.integers(3)]
    if side <= 20 and rng.random() < 0.5:
        check_against_qr(matrix, rows, columns, b)
    check_solves(scaled(matrix, rows, columns), b * rows ** rng.integers(2))
