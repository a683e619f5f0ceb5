"""JAX's transforms around and inside `sparse_jit`, against the dense program."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.experimental import sparse
from jax.experimental.ode import odeint
from jax.experimental.sparse import BCOO

import transformer
from helpers import assert_close, bcoo, densify, in_new_process, normal, pruned, with_data
from sparse_jit import SparseArray, asarray, sparse_jit

W, x = pruned(6, 5), normal(5)


def loss(w, x):
    return jnp.sin(w @ x).sum()


def kernel_calls(function, *arguments):
    return jax.jit(function).lower(*arguments).compile().as_text().count('"sparse_jit_kernel"')


@pytest.mark.parametrize("transform", [jax.grad, jax.jacfwd, jax.hessian])
def test_derivatives_follow_the_entries_as_given(transform):
    at = jnp.array([[4, 1], [0, 3], [4, 1], [6, 5], [-1, 0]])  # a duplicate, padding, a wrap
    w = BCOO((jnp.array([1.0, 0, 2, 7, 3]), at), shape=W.shape)
    got = transform(lambda d: sparse_jit(loss)(with_data(w, d), x))(w.data)
    assert_close(got, transform(lambda d: loss(with_data(w, d).todense(), x))(w.data))


def test_three_ways_to_ask_for_a_gradient():
    w, f = bcoo(W), sparse_jit(loss)
    want = jax.grad(loss)(W, x)[tuple(w.indices.T)]
    assert_close(jax.grad(f, allow_int=True)(w, x).data, want)
    assert_close(sparse.grad(f)(w, x).data, want)
    assert_close(jax.grad(lambda d: f(with_data(w, d), x))(w.data), want)


def test_inside_the_gradient_is_the_full_one():
    assert_close(sparse_jit(jax.grad(loss))(bcoo(W), x), jax.grad(loss)(W, x))


def test_a_sparse_result_differentiates():
    def through(jit, convert):
        def f(d):
            return densify(jit(lambda a: jnp.tanh(a @ a.T))(convert(with_data(bcoo(W), d))))

        return jax.jacrev(f)(bcoo(W).data)

    ours = through(lambda f: sparse_jit(f, output_format="sparse"), lambda w: w)
    assert_close(ours, through(jax.jit, densify))


def test_a_closed_over_tracer():
    def f(jit, w):
        return jax.jit(jax.grad(lambda scale: jit(lambda w: loss(scale * w, x))(w)))(2.0)

    assert_close(f(sparse_jit, bcoo(W)), f(jax.jit, W))


def test_debug_print_runs_once_and_keys_pass_through(capsys):
    def f(w, x, key):
        jax.debug.print("sum {}", x.sum())
        return loss(w, x * jax.random.normal(key, x.shape))

    key = jax.random.key(0)
    got = jax.jit(jax.grad(sparse_jit(f), 1))(bcoo(W), x, key)
    jax.effects_barrier()
    assert capsys.readouterr().out.count("sum") == 1
    assert_close(got, jax.grad(f, 1)(W, x, key))


def test_refs():
    def f(w, total):
        total[...] += w @ x

    total = jax.new_ref(jnp.ones(6))
    sparse_jit(f)(bcoo(W), total)
    assert_close(total[...], 1 + W @ x)


def test_custom_rules_are_followed():
    @jax.custom_vjp
    def apply(w, x):
        return w @ x

    apply.defvjp(lambda w, x: (w @ x, w), lambda w, g: (jnp.ones_like(w), -5 * g @ w))
    f = sparse_jit(lambda w, x: apply(w, x).sum())
    got = jax.grad(f, (0, 1))(asarray(W, static=True), x)
    assert_close(got, (W != 0, -5 * W.sum(0)))


def test_differentiating_an_ode_solution():
    def f(w, start):
        return odeint(lambda y, _: -w.T @ (w @ y), start, jnp.array([0, 0.3]))[1].sum()

    assert_close(jax.grad(sparse_jit(f), 1)(bcoo(W), x), jax.grad(f, 1)(W, x), 1e-4)


def test_vmap_makes_one_matrix_matrix_kernel():
    f, xs = jax.vmap(sparse_jit(jnp.matmul), (None, 0)), normal(7, 5)
    assert kernel_calls(f, bcoo(W), xs) == 1
    assert "while" not in jax.jit(f).lower(bcoo(W), xs).as_text()
    assert_close(f(bcoo(W), xs), xs @ W.T)


def test_vmap_over_values_and_over_patterns():
    f, w, stack = sparse_jit(loss), bcoo(W), pruned(3, 6, 5)
    shared = jax.vmap(lambda d: f(with_data(w, d), x))(jnp.stack([w.data, -w.data]))
    assert_close(shared, jnp.stack([loss(W, x), loss(-W, x)]))
    own = jax.vmap(f, (0, None))(BCOO.fromdense(stack, n_batch=1), x)
    assert_close(own, jax.vmap(loss, (0, None))(stack, x))


def test_a_training_step_runs_each_kernel_once():
    w, xs = asarray(W, static=True), normal(5, 8)
    assert kernel_calls(jax.value_and_grad(sparse_jit(loss), (0, 1)), w, xs) == 3
    assert kernel_calls(jax.value_and_grad(sparse_jit(loss)), w, xs) == 2


def test_a_huge_gradient_takes_under_a_gigabyte():
    code = """
    matrix, x = random_csr(HUGE, HUGE, 5 * HUGE), normal(HUGE, 64)
    a, f = bcsr(matrix), sparse_jit(lambda a, x: ((a @ x) ** 2).sum() / 2)
    got = jax.grad(lambda data: f(with_data(a, data), x))(a.data).block_until_ready()
    print(megabytes("VmHWM"))
    row, column = (at[:1000] for at in matrix.tocoo().coords)
    assert_close(got[:1000], (matrix[row] @ x * x[column]).sum(1))
    """
    assert float(in_new_process(code)) < 1000


def is_ours(leaf):
    return isinstance(leaf, SparseArray)


@pytest.mark.parametrize("block, dtype, atol", [(4, np.float32, 1e-5), (16, np.float16, 1e-2)])
def test_a_transformer_block(block, dtype, atol):
    rng, model, mask = (
        np.random.default_rng(0),
        transformer.Block(4),
        transformer.attention_mask(16, 4),
    )
    inputs = rng.uniform(-0.1, 0.1, (2, 16, 32)).astype(dtype)
    template = jax.jit(model.init)(jax.random.key(0), inputs, mask)
    weights = jax.tree.map(
        lambda w: w.astype(dtype) if w.dtype == np.float32 else w,
        transformer.sparsified(template, rng, 0.3, block),
    )
    dense, sparse_mask = densify(weights), asarray(mask, static=True)

    def scored(weights, inputs, mask):
        output = model.apply(weights, inputs, mask)
        return (output * normal(*output.shape)).mean(), output

    def gradients(f):
        return jax.grad(f, (0, 1), has_aux=True, allow_int=True)

    def assert_agree(got, want):
        np.testing.assert_allclose(np.float32(got), np.float32(want), rtol=1e-5, atol=atol)

    want = jax.jit(gradients(scored))(dense, inputs, mask)
    full = sparse_jit(gradients(scored), output_format="dense")(weights, inputs, sparse_mask)
    jax.tree.map(assert_agree, full, want)
    (stored, of_input), output = jax.jit(gradients(sparse_jit(scored)))(
        weights, inputs, sparse_mask
    )
    jax.tree.map(assert_agree, (of_input, output), (want[0][1], want[1]))

    def assert_agree_where_stored(weight, got, want):
        if is_ours(weight):
            got, want = weight.with_data(got.data).todense(), want * (weight.todense() != 0)
        assert_agree(got, want)

    jax.tree.map(assert_agree_where_stored, weights, stored, want[0][0], is_leaf=is_ours)


def test_a_pruned_residual_block_trains_as_its_masked_twin_does():
    class Residual(nn.Module):
        @nn.compact
        def __call__(self, x):
            return nn.relu(x + nn.Conv(4, (3, 3))(nn.relu(nn.Conv(4, (3, 3))(x))))

    model, images, optimizer = Residual(), normal(2, 6, 6, 4), optax.sgd(0.1)
    template = jax.eval_shape(model.init, jax.random.key(0), images)
    dense = jax.tree.map(
        lambda w: 0.3 * pruned(*w.shape, density=0.3 if w.ndim > 1 else 1), template
    )

    def losses(apply, weights):
        def step(weights, _):
            value, slopes = jax.value_and_grad(lambda w: (apply(w, images) ** 2).mean())(weights)
            return optax.apply_updates(
                weights, optimizer.update(slopes, optimizer.init(weights))[0]
            ), value

        return jax.lax.scan(step, weights, length=10)[1]

    def masked(weights, x):
        return model.apply(jax.tree.map(lambda w, first: w * (first != 0), weights, dense), x)

    fixed = jax.tree.map(lambda w: asarray(w, "coo", static=True) if w.ndim > 1 else w, dense)
    got = losses(sparse_jit(model.apply), fixed)
    assert got[-1] < 0.8 * got[0]
    assert_close(got, losses(masked, dense))
