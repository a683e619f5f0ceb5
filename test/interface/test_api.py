"""`sparse_jit` where `jax.jit` stood: options, `lower`, `explain`, and users' mistakes."""

import functools
import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.sparse import BCOO, BCSR

from helpers import HUGE, assert_close, bcoo, bcsr, in_new_process, normal, pruned, random_csr
from sparse_jit import SparseJitError, asarray, sparse_jit
from sparse_jit.backend import loader
from sparse_jit.execution import vector_width
from sparse_jit.execution.runner import JitOptions
from sparse_jit_passes.support import machine

W, x = pruned(6, 5), normal(5)


def product(w, x):
    """A docstring."""
    return w @ x


@pytest.mark.parametrize(
    "option, flags, given, bits",
    [
        (vector_width._OPTION, "", None, 512),
        (vector_width._OPTION, "", {vector_width._OPTION: 128}, 128),
        (vector_width._OPTION, f"--{vector_width._OPTION}=128", None, None),
        ("xla_no_such_option", "", None, None),
    ],
    ids=["ours", "the caller's", "the environment's", "one that XLA has dropped"],
)
def test_the_width_of_xlas_vectors(monkeypatch, option, flags, given, bits):
    jnp.zeros(1)  # so that XLA has read its flags
    monkeypatch.setattr(machine, "host", lambda: machine.BY_ISA["avx512"])
    monkeypatch.setattr(vector_width, "_OPTION", option)
    monkeypatch.setenv("XLA_FLAGS", flags)
    chosen = JitOptions(compiler_options=given).with_wide_vectors().compiler_options
    assert chosen == ({option: bits} if bits else {})


def test_static_and_keyword_arguments():
    @sparse_jit(static_argnums=1, static_argnames="axis")
    def f(w, power, *, axis, scale):
        return (w**power).sum(axis) * scale

    for power, axis in ((2, 0), (3, 1)):
        assert_close(f(bcoo(W), power, axis=axis, scale=2.0), 2 * (W**power).sum(axis))


def test_methods_partials_and_nesting():
    class Model:
        @sparse_jit(static_argnums=0)
        def apply(self, w, x):
            return sparse_jit(product, output_format="sparse")(w, x)

    result = Model().apply(bcsr(W), x)
    assert isinstance(result, jax.Array)  # the outer options rule
    assert_close(result, W @ x)
    assert_close(sparse_jit(functools.partial(product, x=x))(bcoo(W)), W @ x)


def test_under_disable_jit():
    with jax.disable_jit():
        assert_close(sparse_jit(product)(bcoo(W), x), W @ x)


def test_an_array_of_rank_zero():
    assert sparse_jit(lambda a: a + 1)(BCOO.fromdense(jnp.array(3.0))) == 4


def test_it_keeps_the_signature():
    wrapped = sparse_jit(product)
    assert inspect.signature(wrapped) == inspect.signature(product)
    assert (wrapped.__name__, wrapped.__doc__) == ("product", "A docstring.")


def test_with_nothing_sparse_it_is_jit():
    assert sparse_jit(product).lower(W, x).as_text() == jax.jit(product).lower(W, x).as_text()
    assert "jax.jit" in sparse_jit(product).explain(W, x)


@pytest.mark.parametrize("abstract", [False, True])
def test_lower_and_compile(abstract):
    arguments = bcsr(W), x
    lowered = sparse_jit(product).lower(
        *jax.eval_shape(lambda: arguments) if abstract else arguments
    )
    assert "sparse_jit_kernel" in lowered.as_text()
    compiled = lowered.compile()
    for w in (W, W, W, W[::-1], 2 * W):
        assert_close(compiled(bcsr(w), x), w @ x)
    with pytest.raises(SparseJitError, match="Lower it again"):
        compiled(bcsr(W[:3]), x)


def test_the_kernels_at_each_stage():
    lowered = sparse_jit(product).lower(bcsr(W), x)
    marks = {"stablehlo": "stablehlo.dot_general", "annotated": "#sparse_tensor.encoding"}
    marks |= {"linalg": "linalg.generic", "sparsified": "scf.for", "llvm": "llvm.func"}
    texts = [lowered.as_text(stage=stage) for stage in marks]
    for n, mark in enumerate(marks.values()):
        assert mark in texts[n] and not any(mark in earlier for earlier in texts[:n])
    with pytest.raises(SparseJitError, match="unknown stage"):
        lowered.as_text(stage="assembly")


def test_explain():
    def f(w, x):
        return w @ x, jnp.fft.rfft(w)

    text = str(sparse_jit(f).explain(bcoo(W), normal(5, 8)))
    line = f"test_api.py:{f.__code__.co_firstlineno + 1}"
    for part in (f"{line}: dot_general", "csr float32[6,5]", "loop order", "vector width: 8"):
        assert part in text
    assert "counting sort" in text and "rfft needs a sparse array as a dense float32[6,5]" in text


def test_explain_points_out_an_update_that_comes_back_dense():
    def step(w, x):
        return w - 0.1 * jax.grad(lambda w: ((w @ x) ** 2).sum())(w)

    assert "comes back dense" in sparse_jit(step).explain(bcoo(W), x)


def test_a_repeated_call_sees_each_change():
    f, w = sparse_jit(product), bcsr(W)
    for _ in range(3):
        assert_close(f(w, jnp.asarray(x)), W @ x)
    assert_close(f(w, jnp.ones((5, 2))), W @ np.ones((5, 2)))
    assert_close(f(w=w, x=jnp.asarray(x)), W @ x)
    w.data = 2 * w.data
    assert_close(f(w, jnp.asarray(x)), 2 * W @ x)
    wider = BCSR((w.data, w.indices, w.indptr), shape=(6, 7))
    assert_close(f(wider, jnp.ones(7)), 2 * W.sum(1))


def short_buffers():
    return jax.tree.map(lambda b: b[:-1] if b.ndim == 1 else b, bcoo(W))


def huge():
    return bcoo(random_csr(HUGE, HUGE, 10))


MISTAKES = {
    "no option 'format'.*It takes": lambda: sparse_jit(product, format="csr"),
    "unknown output_format 'csr'.*Use": lambda: sparse_jit(product, output_format="csr"),
    "nse must be a whole number": lambda: sparse_jit(product, nse=-1),
    "max_dense_bytes must be": lambda: sparse_jit(product, max_dense_bytes="1GB"),
    "takes a function": lambda: sparse_jit("sparse"),
    "does not match the results": lambda: sparse_jit(abs, nse=(1, 2))(bcoo(W)),
    "argument 0 is a BCOO.*Build it again": lambda: sparse_jit(abs)(short_buffers()),
    "argument 1 is a str.*static_argnums": lambda: sparse_jit(product)(bcoo(W), "x"),
    "unknown format 'ell'.*Use one of": lambda: asarray(W, "ell"),
    "does not divide.*Pad": lambda: asarray(W, "bsr", block=(4, 4)),
    "coords must be integers": lambda: asarray((x, (x, x)), shape=(5, 5)),
    "not 3 items.*BCSR": lambda: asarray((x, x, x), shape=(5, 5)),
    "160.0 GB as a NumPy array.*to_scipy": lambda: np.asarray(asarray(huge())),
    "ambiguous.*any": lambda: bool(asarray(W)),
    "cannot be an index.*multiply": lambda: asarray(W)[asarray(W) > 0],
    "without static=True": lambda: jax.vmap(sparse_jit(abs))(
        asarray(np.stack([W, W]), static=True)
    ),
    "needs shape=": lambda: asarray((x, (np.arange(5), np.arange(5)))),
    r"test_api.py:\d+: rfft .*160 GB.*raise max_dense_bytes": lambda: sparse_jit(
        lambda a: jnp.fft.rfft(a)[0]
    )(huge()),
    "output_format='sparse' if it is a result": lambda: sparse_jit(product)(huge(), huge()),
    "sparse argument's full size.*160 GB": lambda: sparse_jit(
        lambda a, u: jnp.sort(u @ u.T)[0] @ a
    )(huge(), jnp.ones((HUGE, 2))),
    "full-size partner.*sort": lambda: sparse_jit(
        lambda a, u: a * jnp.sort(u @ u.T), max_dense_bytes=10
    )(bcoo(W[:5]), jnp.ones((5, 1))),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_gets_its_cause_and_remedy(message):
    with pytest.raises(SparseJitError, match=message) as raised:
        MISTAKES[message]()
    assert len(str(raised.value)) < 500


def test_mismatched_shapes_get_the_message_of_the_dense_program():
    with pytest.raises(TypeError, match=r"same shape, got \(5,\) and \(4,\)"):
        sparse_jit(product)(bcoo(W), x[:4])


def test_an_old_jax_is_refused():
    code = """
    jax.__version__ = "0.6.2"
    for name in [name for name in sys.modules if name.startswith("sparse_jit")]:
        del sys.modules[name]
    try:
        import sparse_jit
    except ImportError as error:
        print(error)
    """
    assert "found 0.6.2. Run: pip install" in in_new_process(code)


def test_another_mlir_is_refused(monkeypatch):
    monkeypatch.setattr(loader.importlib.metadata, "version", lambda _: "19.1.7")
    with pytest.raises(SparseJitError, match=r"needs MLIR 22.*19.1.7.*pip install"):
        loader.toolchain_versions.__wrapped__()
