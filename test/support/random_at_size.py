"""Random programs at the sizes where rewrites and layouts fire, with values of many magnitudes.

An error is judged element by element, against the sum of the absolute terms that the dense program
adds there. So a large term that it leaves out excuses nothing.
"""

import contextlib
import random
from types import SimpleNamespace
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse as sp

from helpers import bcoo, bcsr, check, normal, random_csr
from random_programs import LargeProgram, assert_same, dense_of
from sparse_jit import asarray, sparse_jit
from sparse_jit.execution import inlining, runner
from sparse_jit.planning.state.rewriting import REWRITES
from sparse_jit_passes.support import machine

EPSILONS = 400  # of the sum of the absolute terms

# Each is an m x k matrix. A pair has also the terms that it may be regrouped into.
MATRICES = {
    "plain": lambda o: o.A,
    "halved": lambda o: o.A / 2,
    "quantized": lambda o: o.Q.astype(o.u.dtype) * o.u[:, None],
    "scaled": lambda o: o.A * o.v,
    "sum": lambda o: o.A - o.B,
    "diagonal": lambda o: jnp.diag(o.u) @ o.A,
    "repeated row": lambda o: jnp.broadcast_to(o.A[3], o.A.shape),
    "default by column": lambda o: jnp.where(o.A != 0, o.A, o.v),
    "default by row": lambda o: jnp.where(o.A != 0, o.A, o.u[:, None]),
    "gaps": lambda o: (o.A == 0).astype(o.u.dtype),
    "weighted gaps": lambda o: jnp.where(o.A != 0, 0, o.v),
    "kernel": lambda o: 1 / (1 + abs(o.A)),
    "centred": lambda o: o.A - o.v,
    "softmax": lambda o: jax.nn.softmax(jnp.where(o.A != 0, -abs(o.A), -1e4)),
    "ones": lambda o: jnp.nan_to_num(o.A / o.A),
    "low-rank default": (
        lambda o: jnp.where(o.A != 0, o.A, o.U @ o.V),
        lambda o: np.where(o.A != 0, abs(o.A), abs(o.U) @ abs(o.V)),
    ),
    "low-rank update": (lambda o: o.A + o.U @ o.V, lambda o: abs(o.A) + abs(o.U) @ abs(o.V)),
    "chain": (lambda o: o.A @ o.C, lambda o: abs(o.A) @ abs(o.C)),
}
# Each adds up products, so it bounds its own terms if it is given absolute values.
USES = {
    "times a vector": lambda S, o: S @ o.X[:, 0],
    "times a matrix": lambda S, o: S @ o.X,
    "from the left": lambda S, o: o.Y @ S,
    "transposed": lambda S, o: S.T @ o.Y[0],
    "rows": lambda S, o: S.sum(1),
    "columns": lambda S, o: S.sum(0),
    "total": lambda S, o: S.sum(),
    "times a sparse one": lambda S, o: S @ o.C,
    "gram": lambda S, o: S.T @ S,
    "weighted": lambda S, o: (S * (o.U @ o.V)).sum(1),
    "then a thin product": lambda S, o: (S @ o.X) @ o.X.T[:, :64],
}
FORMS = [bcsr, bcoo, asarray, lambda x: asarray(x, "csc"), lambda x: asarray(x, static=True)]


def spread_out(choose, rng, shape, dtype):
    """Of one size, of many, or with a few that are huge."""
    values = rng.standard_normal(shape) if choose.random() < 0.7 else rng.random(shape) + 0.1
    decades = choose.choice([0, 1, 3])
    values *= 10.0 ** rng.uniform(-decades, decades, shape)
    if choose.random() < 0.5:  # where the matrices have their full rows and columns
        values[(7, ...) if shape[0] > 16 else (..., 7)] *= 1e6
    return values.astype(dtype)


def pruned_with_full_lines(choose, rng, shape, dtype, density):
    keep = rng.random(shape) < density
    keep[rng.random(shape[0]) < 0.02] = False
    keep[7] |= choose.random() < 0.5
    keep[:, 7] |= choose.random() < 0.7
    return spread_out(choose, rng, shape, dtype) * keep


def called(choose, function, *arguments):
    how = choose.choice(["direct", "direct", "jit", "closed over"])
    if how == "closed over":
        return jax.jit(lambda: function(*arguments))()
    return (jax.jit(function) if how == "jit" else function)(*arguments)


def assert_within(got, want, terms, what):
    got, allowed = np.asarray(got), EPSILONS * np.finfo(got.dtype).eps * terms
    is_right = (abs(got - want) <= allowed + np.finfo(got.dtype).tiny * 1e9) | (got == want)
    assert is_right.all(), f"{what}: {got[~is_right][:3]} for {np.asarray(want)[~is_right][:3]}"


def check_algebra(choose, matrix=None, use=None):
    """Where a rewrite is to be reached, the sizes and the call are those that it was made for."""
    is_plain = matrix is not None
    matrix, use = matrix or choose.choice(list(MATRICES)), use or choose.choice(list(USES))
    rng, dtype = np.random.default_rng(choose.randrange(2**32)), choose.choice(["f4", "f4", "f8"])
    m, k = (choose.randint(200, 700) for _ in range(2))
    m, k, n = (700, 600, 70) if is_plain else (m, k, choose.choice([2, 5, 16, 70]))
    density = 0.03 if is_plain else choose.choice([0.005, 0.03, 0.03, 0.3])
    sparse = {
        name: pruned_with_full_lines(choose, rng, shape, dtype, density)
        for name, shape in {"A": (m, k), "B": (m, k), "C": (k, k)}.items()
    }
    sparse["Q"] = (rng.integers(1, 100, (m, k)) * (rng.random((m, k)) < 0.1)).astype(np.int8)
    shapes = {"u": (m,), "v": (k,), "U": (m, 3), "V": (3, k), "X": (k, n), "Y": (n, m)}
    dense = {name: spread_out(choose, rng, shape, dtype) for name, shape in shapes.items()}
    make, terms_of = (
        MATRICES[matrix] if isinstance(MATRICES[matrix], tuple) else (MATRICES[matrix], None)
    )

    def program(operands):
        o = SimpleNamespace(**operands)
        return USES[use](make(o), o)

    form = choose.choice(FORMS)
    given = {name: form(array) for name, array in sparse.items()} | jax.device_put(dense)
    with mock.patch("sparse_jit.planning.values.value.Value.fits", too_large(choose, m, k)):
        function = sparse_jit(program, output_format="dense")
        got = function(given) if is_plain else called(choose, function, given)

    wide = SimpleNamespace(**{name: x.astype(float) for name, x in (sparse | dense).items()})
    own = wide if terms_of else SimpleNamespace(**sparse, **dense)
    S = np.asarray(make(own), float)  # rounded as the dense program has it
    absolute = SimpleNamespace(**{name: abs(x) for name, x in vars(wide).items()})
    terms = USES[use](terms_of(wide) if terms_of else abs(S), absolute)
    assert_within(got, USES[use](S, wide), terms, f"{matrix}, {use}, {m} x {k} x {n}")


def attention_loss(A, u):
    return (jax.nn.softmax(jnp.where(A != 0, u[:, None] * u, -1e9)) @ u).sum()


# Programs of a sparse square and a vector, for the rewrites that the others may miss.
IDIOMS = [
    lambda A, u: (A + jnp.eye(len(u), k=1)) @ u,
    lambda A, u: (A + jnp.where(u > 0, 0.0, 0.0)) @ u,
    lambda A, u: (jnp.diag(u) - A) @ u,
    lambda A, u: (A @ A).sum(1),
    lambda A, u: jax.lax.complex((Z := jnp.outer(u, 1j + u)).real + A, Z.imag) @ u,
    lambda A, u: ((A - u).ravel() ** 2).sum(),
    lambda A, u: jnp.linalg.inv(A + 9 * jnp.eye(len(u))) @ u,
    lambda A, u: jnp.where(A != 0, A, u).sum(1),
    jax.grad(attention_loss, 1),
    lambda A, u: jnp.where(abs(jnp.arange(600)[:, None] - jnp.arange(600)) < 9, u, A) @ u,
    lambda A, u: jax.nn.one_hot((u * 99).astype(int), 600).T @ (A @ u),
    lambda A, u: (A[:, :, None] * A[None]).max((1, 2)),
    lambda A, u: ((A - jnp.outer(u, u)) ** 2).sum(1),
    lambda A, u: (A[:, :, None] * u[:8] @ u[:64].reshape(8, 8)).max(1),
    lambda A, u: (
        jnp.where(
            jax.random.bernoulli(jax.random.key(0), 0.8, A.shape),
            jax.nn.softmax(jnp.where(A != 0, u[:, None] * u, -1e9)),
            0,
        )
        @ u
    ),
]


def check_idiom(choose, function):
    A = random_csr(600, 600, 6000, choose.randrange(99)) + sp.eye_array(600, dtype="f4")
    check(function, bcsr(A), normal(600), tolerance=1e-4, max_dense_bytes=600**2)


def too_large(choose, m, k):
    """Has the planner avoid arrays of the full size, as at a size that no oracle could check."""
    limit = choose.choice([2**30, min(m, k) ** 2])
    return property(lambda value: value.nbytes <= limit)


def mesh(choose, offsets):
    n = choose.randint(4000, 9000)
    return sp.diags_array([1.0] * len(offsets), offsets=offsets, shape=(n, n)).tocsr()


def scattered(rows, columns, entries):
    return lambda choose: random_csr(
        *(choose.randint(n, n + n // 4) for n in (rows, columns, entries)), choose.randrange(99)
    )


# A pattern, the form that it is given in, and the columns of the dense operand.
PATTERNS = {
    "small list": (scattered(300, 300, 1000), bcoo, [1]),
    "small by columns": (scattered(300, 300, 1000), lambda x: asarray(x, "csc"), [1]),
    "few rows in use": (scattered(9000, 300, 1000), lambda x: asarray(x, "dcsr"), [1]),
    "graph": (scattered(5000, 5000, 60_000), bcsr, [1, 3, 8]),
    "layer": (scattered(500, 2000, 200_000), asarray, [128, 197]),
    "half-pruned": (scattered(1000, 1100, 700_000), asarray, [1, 4]),
    "wide": (scattered(3000, 70_000, 1_500_000), bcsr, [1]),
    "tall": (scattered(40_000, 40_000, 200_000), bcsr, [128]),
    "stencil": (lambda choose: mesh(choose, [-70, -9, 0, 9, 70]), asarray, [1]),
    "elements": (
        lambda choose: sp.kron(scattered(3000, 400, 9000)(choose), np.ones((1, 8)), "csr"),
        asarray,
        [1],
    ),
    "blocks": (
        lambda choose: sp.kron(scattered(40, 60, 300)(choose), np.ones((8, 4)), "csr"),
        lambda x: asarray(x, "bsr", block=(8, 4)),
        [1, 20],
    ),
}


def check_layout(choose, kind=None):
    """Where a layout is to be reached, the product is the plain one that it was made for."""
    is_plain, kind = kind is not None, kind or choose.choice(list(PATTERNS))
    make, form, columns = PATTERNS[kind]
    rng, matrix = np.random.default_rng(choose.randrange(2**32)), make(choose)
    matrix.data = spread_out(choose, rng, matrix.data.shape, "f4")
    matrix.data[matrix.data == 0] = 1
    n, turned = choose.choice(columns), not is_plain and choose.random() < 0.4
    x = spread_out(choose, rng, (matrix.shape[not turned], n), "f4")[:, slice(None) if n > 1 else 0]
    if kind not in ("blocks", "half-pruned"):  # those multiply zeros
        x[choose.randrange(len(x))] = np.inf
    function = sparse_jit((lambda a, x: (x.T @ a).T) if turned else jnp.matmul)
    arguments = form(matrix), jnp.asarray(x)
    got = function(*arguments) if is_plain else called(choose, function, *arguments)
    wide = (matrix.T if turned else matrix).astype(float)
    with np.errstate(invalid="ignore"):
        terms = abs(wide) @ np.nan_to_num(abs(x), posinf=0)
        assert_within(got, wide @ x, terms, f"{kind}, {matrix.shape} x {n}, turned: {turned}")


def check_any_operations(choose):
    program = LargeProgram(choose)
    function = sparse_jit(program, output_format=choose.choice([None, "dense"]))
    got = called(choose, function, *program.arguments)
    assert_same(got, jax.jit(program)(*map(dense_of, program.arguments)), program)


def everything():
    """The names of the rewrites and layouts that this machine can reach."""
    names = {"csr", "csc", "coo", "dcsr", "bsr", "groups", "bands", "reordered"}
    names |= {"runs", "diagonals", "bitmap"} if machine.host().masks_loads else set()
    names |= {"strips"} if jax.device_count() == 1 else set()
    # No oracle can count past int32. `test_made_inside` has that case.
    return names | {rewrite.name for rewrite in REWRITES} - {"count-in-64-bits"}


@contextlib.contextmanager
def recording(reached):
    def make_plan(*arguments, original=runner.make_plan):
        plan = original(*arguments)
        for kernel in (each["kernel"] for each in plan.kernels):
            layout = kernel.operands[0].format.layout
            reached.add("reordered" if kernel.options.reordered else layout)
        reached.update(name for name, _ in plan.rewrites)
        return plan

    with (
        mock.patch.object(runner, "make_plan", make_plan),
        mock.patch.object(inlining, "make_plan", make_plan),
    ):
        yield


def run(seed, count):
    """First a program for each rewrite and layout. Returns those that were never reached."""
    aimed = [("diagonal", "rows"), ("chain", "times a vector"), ("repeated row", "times a matrix")]
    aimed += [("low-rank update", "from the left"), ("gaps", "times a matrix")]
    aimed += [("quantized", "times a vector"), ("plain", "then a thin product")]
    checks = [(check_algebra, *each) for each in aimed]
    checks += [(check_idiom, function) for function in IDIOMS]
    checks += [(check_layout, kind) for kind in PATTERNS]
    checks += [
        ([check_algebra, check_any_operations][n % 2] if n % 9 else check_layout,)
        for n in range(count)
    ]
    reached = set()
    with jax.enable_x64(True), recording(reached):
        for number, (checker, *arguments) in enumerate(checks):
            own_seed = number if arguments else f"{seed} {number}"
            try:
                checker(random.Random(own_seed), *arguments)
            except Exception as error:
                error.add_note(f"in {checker.__name__}(random.Random({own_seed!r}), *{arguments})")
                raise
            if number % 50 == 49:
                jax.clear_caches()  # a process may map only so many compiled programs
    return everything() - reached
