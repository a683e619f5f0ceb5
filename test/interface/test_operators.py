"""`SparseArray` as an array, and among other libraries."""

import equinox as eqx
import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from scipy.sparse.linalg import aslinearoperator, gmres, lsqr

from helpers import (
    HUGE,
    assert_close,
    bcoo,
    counting_compiles,
    in_new_process,
    nnx_or_skip,
    normal,
    pruned,
    random_csr,
)
from sparse_jit import SparseArray, SparseJitError, asarray, prepare, sparse_jit

D, E, x = pruned(12, 12), pruned(12, 12, seed=1), normal(12)

SPARSE = {
    "arithmetic": lambda a, b: -(2 * a + b.T) / 3 - a * b * x,
    "powers": lambda a, b: abs(a) ** 1.5 + b**2,
    "comparisons": lambda a, b: ((a > 0.1) & (b != 0) | (np.float32(-1) > a)).astype("f4") * a,
    "product": lambda a, b: a @ b.mT,
    "slices": lambda a, b: a[1:9:2, None, ::-1],
    "rows": lambda a, b: a[np.array([3, -1, 3])][..., x > 0],
    "reshape": lambda a, b: a.reshape(2, -1, 3).transpose((2, 0, 1)).clip(-1, 1).ravel(),
}
DENSE = {
    "products": lambda a, b: a @ x + x @ b + jnp.asarray(x) @ a + a.dot(x),
    "shifted": lambda a, b: 1 - a + (b == 0),
    "elements": lambda a, b: a[2, 3] + a[np.arange(3), np.array([0, 5, -1])].sum(),
    "reductions": lambda a, b: a.sum(0) + a.mean(axis=1, keepdims=True) + b.max(-1) + a.var(),
}


@pytest.mark.parametrize("name", SPARSE | DENSE)
def test_an_operator(name):
    function, a, b = (SPARSE | DENSE)[name], asarray(D, static=True), asarray(E, "csc")
    for got in (function(a, b), jax.jit(function)(a, b)):
        assert isinstance(got, SparseArray if name in SPARSE else jax.Array)
        assert_close(got, function(jnp.asarray(D), jnp.asarray(E)))
    want = jax.grad(lambda d: (function(d, jnp.asarray(E)) ** 2).sum())(jnp.asarray(D)) * (D != 0)
    assert_close(jax.jit(jax.grad(lambda a: (function(a, b) ** 2).sum()))(a), want)


def test_it_stays_sparse_at_scale():
    s = random_csr(HUGE, HUGE, 5000)
    a = asarray(s)
    assert_close((a + a.T) @ a, (s + s.T) @ s)
    assert_close(np.sin(a)[7:] > jnp.float32(0.5), np.sin(s)[7:] > 0.5)
    assert_close(a * bcoo(s) - s, s * s - s)


def test_an_error_names_a_remedy_for_an_operator():
    s = random_csr(50_000, 50_000, 250_000)
    with pytest.raises(SparseJitError, match=r"Pass nse=.*as one sparse_jit function"):
        jax.jit(lambda a: (a @ a).sum())(asarray(s))
    assert_close(jax.jit(sparse_jit(lambda a: abs(a @ a).sum()))(asarray(s)), abs(s @ s).sum())
    with pytest.raises(SparseJitError, match=r"max_dense_bytes.*as one sparse_jit function"):
        asarray(s).cumsum(1)


def test_other_numbers_and_rows_do_not_recompile():
    a = asarray(D)
    for n in range(3):
        (a * float(n))[n, 2]
    with counting_compiles() as compiles:
        got = (a * 7.0)[5, 1]
    assert not compiles and got == 7 * D[5, 1]


def test_the_sign_of_a_zero_is_not_cached_away():
    for zero in (0.0, -0.0):
        assert_close(np.copysign(asarray(D), zero), np.copysign(D, zero))


def test_numpy_adds_it_in_place():
    total = E.copy()
    total += round(asarray(D).copy(), 1).block_until_ready()
    assert_close(total, E + D.round(1))


def test_a_position_out_of_range():
    a = asarray(D)
    for index in (12, (..., -13), [0, 12], x[1:] > 0, (0, 0, 0)):
        with pytest.raises(IndexError):
            a[index]
    assert_close(list(a), list(D))


@pytest.mark.parametrize("format", ["csr", "coo", "csf", "bsr", "prepared"])
def test_what_it_tells_of_itself(format):
    options = {"block": (1, 1)} if format == "bsr" else {}
    a = prepare(D) if format == "prepared" else asarray(D, format, nse=99, **options)
    count = np.count_nonzero(D)
    assert (a.size, a.nnz, len(a)) == (144, count, 12) and jax.jit(lambda a: a.nnz)(a) == count
    assert a.nbytes == sum(leaf.nbytes for leaf in jax.tree.leaves(a))
    assert f"[12, 12], {a.format}, {count} entries, density {count / 1.44:.3g}%" in repr(a)
    np.testing.assert_array_equal(np.asarray(a), D)


def test_scipys_solvers_take_it():
    dense = (D + 1j * E + 6 * np.eye(12)).astype("c8")
    operator = aslinearoperator(asarray(dense))
    for solution in (gmres(operator, x)[0], lsqr(operator, x)[0]):
        assert_close(dense @ solution, x, 1e-4)
    assert_close(operator.H @ E, dense.conj().T @ E)


def test_torch_and_pydata():
    torch, sparse = pytest.importorskip("torch"), pytest.importorskip("sparse")
    t = torch.tensor(D, requires_grad=True)
    tensors = [t.to_sparse(), t.to_sparse(1), t.to_sparse_csr(), t.to_sparse_bsc((2, 3))]
    for array in (*tensors, sparse.COO(D), sparse.GCXS.from_numpy(D), sparse.DOK(D)):
        assert_close(asarray(array, static=True), D)
        assert_close(sparse_jit(jnp.matmul)(array, x), D @ x)
    assert asarray(t.bfloat16().to_sparse_csr()).dtype == jnp.bfloat16
    with pytest.raises(SparseJitError, match=r"fill value 1.0.*Subtract"):
        asarray(sparse.COO(D) + 1)


def test_no_such_library_is_imported():
    code = """
    asarray(np.eye(2)) @ np.ones(2)
    print({"flax", "torch", "sparse"} & set(sys.modules))
    import flax.serialization
    print(list(flax.serialization.to_state_dict(asarray(np.eye(2)))))
    """
    assert (
        in_new_process(code) == "set()\n['data', 'indices_0_of_csr_2x2', 'indices_1_of_csr_2x2']\n"
    )


@pytest.mark.parametrize("static", [False, True])
def test_flax_serialization(static):
    saved = flax.serialization.to_bytes({"w": asarray(D, static=static)})
    restored = flax.serialization.from_bytes({"w": asarray(2 * D, static=static)}, saved)
    assert_close(restored["w"] @ x, D @ x)
    with pytest.raises(SparseJitError, match="another pattern"):
        flax.serialization.from_bytes({"w": asarray(D.T, static=True)}, saved)


def test_nnx_with_adam_and_orbax(tmp_path):
    nnx = nnx_or_skip()

    def make(seed):
        model = nnx.Linear(12, 12, rngs=nnx.Rngs(seed))
        model.kernel = nnx.Param(asarray(D * (1 + seed), static=True))
        return model

    @sparse_jit
    def loss(model):
        return (model(E) ** 2).mean()

    @nnx.jit
    def step(model, optimizer):
        optimizer.update(model, nnx.grad(loss)(model))

    model, other = make(0), make(1)
    step(model, nnx.Optimizer(model, optax.adam(0.01), wrt=nnx.Param))
    assert_close(model.kernel.get_value(), D - 0.01 * np.sign(E.T @ E @ D) * (D != 0), 1e-3)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "model", nnx.state(model))
        checkpointer.wait_until_finished()
        nnx.update(other, checkpointer.restore(tmp_path / "model", nnx.state(other)))
    assert loss(other) == loss(model)


@pytest.mark.parametrize("static", [False, True])
def test_equinox_filtered_transforms(static):
    @eqx.filter_jit
    def step(model):
        gradient = eqx.filter_grad(lambda model: (eqx.filter_vmap(model)(E) ** 2).sum())(model)
        parameters = eqx.filter(model, eqx.is_inexact_array)
        updates, _ = optax.adam(0.1).update(gradient, optax.adam(0.1).init(parameters))
        return eqx.apply_updates(model, updates)

    dense = eqx.nn.Linear(12, 12, key=jax.random.key(0))
    dense = eqx.tree_at(lambda model: model.weight, dense, jnp.asarray(D))
    model = eqx.tree_at(lambda model: model.weight, dense, asarray(D, static=static))
    assert_close(step(model).weight, step(dense).weight * (D != 0), 1e-4)
