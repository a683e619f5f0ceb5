"""Formulas whose cheap form is known, spelled at random by identities.

Each spelling must agree with the dense program when it is small. At 100,000 rows its plan must take
no more than four times the memory of the cheap form's.
"""

import functools
import random
from types import SimpleNamespace
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse as sp
from jax.experimental.sparse import BCSR

from helpers import assert_close, bcsr, densify, normal, random_csr
from sparse_jit import sparse_jit
from sparse_jit.backend import compiler
from sparse_jit.execution import inlining

SMALL, LARGE, RANK, IN_ROW = 240, 100_000, 3, 4


class Speller:
    """Each method has several spellings, and notes which it took."""

    def __init__(self, seed):
        self.choose, self.taken = random.Random(seed), []

    def one_of(self, **spellings):
        self.taken.append(name := self.choose.choice(sorted(spellings)))
        return spellings[name]()

    def matmul(self, a, b):
        return self.one_of(
            matmul=lambda: a @ b,
            einsum=lambda: jnp.einsum("ij,jk->ik", a, b),
            transposed=lambda: (b.T @ a.T).T,
            scaled=lambda: (4 * a) @ b / 4,
            negated=lambda: -(a @ -b),
            by_rows=lambda: jax.vmap(lambda row: row @ b)(a),
            by_columns=lambda: jax.vmap(lambda column: a @ column, 1, 1)(b),
            broadcast=lambda: (a[:, :, None] * b).sum(1),
            jitted=lambda: jax.jit(jnp.matmul)(a, b),
        )

    def chain(self, *matrices):
        if len(matrices) == 1:
            return matrices[0]
        cut = self.choose.randrange(1, len(matrices))
        return self.matmul(self.chain(*matrices[:cut]), self.chain(*matrices[cut:]))

    def power(self, a, n):
        return self.one_of(
            matrix_power=lambda: jnp.linalg.matrix_power(a, n), chain=lambda: self.chain(*[a] * n)
        )

    def square(self, make):
        return self.one_of(
            power=lambda: make() ** 2,
            float_power=lambda: make() ** 2.0,
            square=lambda: jnp.square(make()),
            modulus=lambda: abs(make()) ** 2,
            twice=lambda: make() * make(),
            halved=lambda: 4 * (make() / 2) ** 2,
        )

    def total(self, a):
        return self.one_of(
            sum=a.sum,
            flat=lambda: a.ravel().sum(),
            in_steps=lambda: a.sum(0).sum(),
            mean=lambda: a.mean() * float(a.size),
            ones=lambda: jnp.ones(len(a)) @ a @ jnp.ones(a.shape[1]),
            each_row=lambda: jax.vmap(jnp.sum)(a.T).sum(),
        )

    def sum_of_squares(self, make):
        return self.one_of(
            total=lambda: self.total(self.square(make)),
            flat=lambda: self.square(lambda: make().ravel()).sum(),
            vdot=lambda: jnp.vdot(make(), make()),
            norm=lambda: jnp.linalg.norm(make()) ** 2,
            trace=lambda: self.trace(make().T @ make()),
        )

    def trace(self, a):
        return self.one_of(
            trace=lambda: jnp.trace(a),
            diagonal=lambda: jnp.diag(a).sum(),
            einsum=lambda: jnp.einsum("ii", a),
        )

    def scaled_rows(self, d, a):
        return self.one_of(
            broadcast=lambda: d[:, None] * a,
            divided=lambda: a / (1 / d[:, None]),
            diag=lambda: jnp.diag(d) @ a,
            eye=lambda: (jnp.eye(len(d)) * d) @ a,
        )

    def masked(self, scores, mask):
        low = self.choose.choice([-1e4, -1e9, float(np.finfo("f4").min)])
        return self.one_of(
            where=lambda: jnp.where(mask, scores, low),
            added=lambda: scores + jnp.where(mask, 0, low),
            subtracted=lambda: scores - (1 - mask) * -low,
            blended=lambda: scores * mask + low * (1 - mask),
        )


def thin(s, o):
    return s.matmul(o.U, o.V.T)


def gram(o):
    return ((o.U.T @ o.U) * (o.V.T @ o.V)).sum()


def applied(a, x, count):
    return functools.reduce(lambda x, _: a @ x, range(count), x)


def attention(scores, o):
    return jax.nn.softmax(scores) @ o.V


# Each has a function that spells it, and its cheap form. `A` and `B` are sparse, `U` and `V` are
# thin, and `d` is a positive vector.
FORMULAS = {
    "residual": (
        lambda s, o: s.sum_of_squares(lambda: o.A - thin(s, o)),
        lambda o: ((o.A - o.U @ o.V.T) ** 2).sum(),
    ),
    "implicit feedback": (
        lambda s, o: s.total((1 + 9 * o.A) * s.square(lambda: (o.A > 0) - thin(s, o))),
        lambda o: ((1 + 9 * o.A) * ((o.A > 0) - o.U @ o.V.T) ** 2).sum(),
    ),
    "Poisson": (
        lambda s, o: s.total((rate := s.matmul(o.U**2, o.V.T**2) + 1) - o.A * jnp.log(rate)),
        lambda o: (
            ((o.U**2).sum(0) @ (o.V**2).sum(0) + float(o.A.size))
            - (o.A * jnp.log(o.U**2 @ o.V.T**2 + 1)).sum()
        ),
    ),
    "two thin products": (lambda s, o: s.sum_of_squares(lambda: thin(s, o)), gram),
    "power": (lambda s, o: s.matmul(s.power(o.A, 7), o.U), lambda o: applied(o.A, o.U, 7)),
    "chain": (
        lambda s, o: s.chain(o.V.T, o.A, o.B.T, o.U, o.V.T, o.A, o.U),
        lambda o: (o.V.T @ (o.A @ (o.B.T @ o.U))) @ (o.V.T @ (o.A @ o.U)),
    ),
    "polynomial": (
        lambda s, o: s.matmul(jnp.eye(len(o.d)) - s.matmul(o.A, o.B + s.power(o.A, 2) / 2), o.U),
        lambda o: o.U - o.A @ (o.B @ o.U + applied(o.A, o.U, 2) / 2),
    ),
    "low-rank update": (
        lambda s, o: s.chain(o.A + thin(s, o), o.B - thin(s, o).T, o.U),
        lambda o: o.A @ (x := o.B @ o.U - o.V @ (o.U.T @ o.U)) + o.U @ (o.V.T @ x),
    ),
    "normalised": (
        lambda s, o: s.matmul(s.scaled_rows(o.d, s.scaled_rows(o.d, s.power(o.A, 2).T).T), o.U),
        lambda o: o.d[:, None] * applied(o.A, o.d[:, None] * o.U, 2),
    ),
    "trace": (
        lambda s, o: s.trace(s.chain(o.A, o.U, o.V.T, o.B)),
        lambda o: ((o.A @ o.U) * (o.B.T @ o.V)).sum(),
    ),
    "covariance": (
        lambda s, o: s.chain((o.A - o.d).T, o.A - o.d, o.U),
        lambda o: (o.A - o.d).T @ ((o.A - o.d) @ o.U),
    ),
    "Kronecker": (
        lambda s, o: s.matmul(jnp.kron(o.V[:2, :2], o.A), jnp.concatenate([o.U, o.V])),
        lambda o: jnp.concatenate([o.A @ (x * o.U + y * o.V) for x, y in o.V[:2, :2]]),
    ),
    "attention": (
        lambda s, o: attention(s.masked(thin(s, o) + o.d, o.A != 0), o),
        lambda o: attention(jnp.where(o.A != 0, o.U @ o.V.T + o.d, -1e9), o),
    ),
    "inverse": (
        lambda s, o: s.chain(o.B, jnp.linalg.inv(o.A + 9 * jnp.eye(len(o.d))), o.U),
        lambda o: o.B @ jnp.linalg.solve(o.A + 9 * jnp.eye(len(o.d)), o.U),
    ),
}


def gradient(function):
    return jax.grad(lambda *operands: (function(*operands) ** 2).sum(), (2, 3))


def batched(function):
    def each(A, B, U, V, d):
        return jax.vmap(function, (None, None, 0, None, None))(A, B, jnp.stack([U, V]), V, d)

    return each


# Each takes what compiles, and the formula.
TRANSFORMS = {
    "none": lambda compiled, f: compiled(f),
    "grad inside": lambda compiled, f: compiled(gradient(f)),
    "grad outside": lambda compiled, f: gradient(compiled(f)),
    "vmap inside": lambda compiled, f: compiled(batched(f)),
    "vmap outside": lambda compiled, f: batched(compiled(f)),
}


def small_operands(seed):
    A, B = (abs(random_csr(SMALL, SMALL, IN_ROW * SMALL, seed + n)) / 3 for n in range(2))
    A = A + sp.eye_array(SMALL, k=1, dtype="f4") / 3  # one row may still be empty
    thin = (normal(SMALL, RANK, seed=seed + n) / 4 for n in range(2))
    return bcsr(A), bcsr(B), *thin, 1 + abs(normal(SMALL))


def large_operands():
    def array(*shape, dtype="f4"):
        return jax.ShapeDtypeStruct(shape, dtype)

    buffers = array(IN_ROW * LARGE), array(IN_ROW * LARGE, dtype="i4"), array(LARGE + 1, dtype="i4")
    facts = {"shape": (LARGE, LARGE), "indices_sorted": True, "unique_indices": True}
    square = BCSR.tree_unflatten(facts, buffers)
    return square, square, array(LARGE, RANK), array(LARGE, RANK), array(LARGE)


def planned_bytes(function):
    """The arguments, and the most that any of its plans takes besides. Nothing is compiled."""
    peaks = [sum(4 * x.size for x in jax.tree.leaves(large_operands()))]

    def make_plan(*arguments, original=inlining.make_plan):
        peaks.append((plan := original(*arguments)).peak.nbytes)
        return plan

    with (
        mock.patch.object(inlining, "make_plan", make_plan),
        mock.patch.object(compiler, "compile_kernel", lambda *_: 0),
    ):
        jax.jit(function).lower(*large_operands())
    return peaks[0] + max(peaks[1:])


def of_operands(formula):
    return lambda *operands: formula(SimpleNamespace(**dict(zip("ABUVd", operands, strict=True))))


@functools.cache
def cheap_bytes(name, transform):
    return planned_bytes(TRANSFORMS[transform](sparse_jit, of_operands(FORMULAS[name][1])))


def check_a_spelling(seed, *, runs=True):
    name = list(FORMULAS)[seed % len(FORMULAS)]
    transform, taken = random.Random(seed).choice(list(TRANSFORMS)), []

    @of_operands
    def spelled(o):
        result = FORMULAS[name][0](speller := Speller(seed), o)
        taken[:] = speller.taken
        return result

    around = TRANSFORMS[transform]
    try:
        assert planned_bytes(around(sparse_jit, spelled)) <= 4 * cheap_bytes(name, transform)
        if runs:
            operands = small_operands(seed)
            ours = functools.partial(sparse_jit, max_dense_bytes=SMALL**2)
            # Under jit, jax 0.10 miscompiles some of these sums of transposed broadcasts.
            want = around(lambda f: f, spelled)(*densify(operands))
            assert_close(around(ours, spelled)(*operands), want, 2e-3)
    except Exception as error:
        error.add_note(f"check_a_spelling({seed}): {name}, {transform}, {' '.join(taken)}")
        raise
