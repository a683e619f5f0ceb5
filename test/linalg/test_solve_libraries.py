"""The libraries behind direct solves leave the process as it was, also when memory runs out."""

import ctypes
import functools

import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg.cython_blas
import scipy.sparse as sp
from jax.scipy.linalg import lu_factor, lu_solve

from helpers import assert_close, in_new_process
from sparse_jit import SparseJitError, sparse_jit
from sparse_jit.runtime import solves


def mesh(side, rank):
    line = sp.diags_array([-1, 2.1, -1], offsets=[-1, 0, 1], shape=(side, side), dtype="f4")
    return sp.csr_array(functools.reduce(sp.kronsum, [line] * rank))


def test_hubs_among_many_unknowns(solver):
    """The sum of a hub's neighbours' numbers is beyond 32 bits."""
    in_new_process(
        """
        n, rng = 800_000, np.random.default_rng(0)
        rows = np.r_[: n - 1, np.repeat(rng.choice(n, 3), 7000)]
        columns = np.r_[1:n, rng.choice(n, 21_000)]
        links = sp.csr_array((np.ones(len(rows), "f4"), (rows, columns)), (n, n))
        a = sp.diags_array((links + links.T).sum(1) + 1) - links - links.T
        assert_close(sparse_jit(jnp.linalg.solve)(a.astype("f4"), np.ones(n, "f4")), np.ones(n))
        """,
        timeout=120,
    )


def test_metis_leaves_signals_and_rand_alone(solver, monkeypatch):
    for name in ("OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"):  # so that their threads run too
        monkeypatch.delenv(name)
    in_new_process("""
    import ctypes, signal, threading, time
    from test_solve_libraries import mesh

    a, b, seen, done = mesh(26, 3), np.ones(26**3, "f4"), [], threading.Event()
    solve, libc = sparse_jit(jnp.linalg.solve), ctypes.CDLL(None)
    solve.lower(a, b).compile()
    libc.srand(7)
    first = libc.rand()
    libc.srand(7)
    signal.signal(signal.SIGTERM, lambda *_: seen.append(1))

    def keep_signalling():
        while not done.wait(0.005):
            os.kill(os.getpid(), signal.SIGTERM)

    (thread := threading.Thread(target=keep_signalling)).start()
    x = np.asarray(solve(a, b))
    done.set(), thread.join(), time.sleep(0.1)
    assert_close(a @ x, b, 1e-4)
    if os.environ["SPARSE_JIT_SOLVER"] == "eigen":  # PARDISO has a METIS of its own
        assert resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss
    before = len(seen)
    signal.raise_signal(signal.SIGTERM), signal.raise_signal(signal.SIGTERM)
    assert before > 0 and len(seen) == before + 2 and libc.rand() == first
    """)


@pytest.mark.parametrize("rows", ["slice(None)", "np.random.default_rng(0).permutation(24**3)"])
def test_running_out_of_memory_is_an_error(rows, solver):
    """Shuffled rows need partial pivoting, whose fill is known only as it grows."""
    printed = in_new_process(f"""
    from sparse_jit.runtime.solves import release_all_factors
    from test_solve_libraries import mesh

    a, b, solve = mesh(24, 3)[{rows}], np.ones(24**3, "f4"), sparse_jit(jnp.linalg.solve)
    np.asarray(solve(a, b))
    for spare in (20, 60, 100, 120, 140, 170, 2000):
        release_all_factors()
        resource.setrlimit(resource.RLIMIT_AS, (int(megabytes("VmSize") + spare) << 20, -1))
        try:
            assert_close(a @ np.asarray(solve(a, b)), b, 1e-4)
            print("solved")
        except Exception as error:
            print("refused" if "RESOURCE_EXHAUSTED" in str(error) else error)
        resource.setrlimit(resource.RLIMIT_AS, (-1, -1))
    """).split()
    assert set(printed) == {"refused", "solved"} and printed[-1] == "solved"


def test_an_ilp64_scipy_is_refused(monkeypatch):
    signature = b"void (char *, char *, int64_t *, int64_t *, int64_t *, double *)"
    prototype = ctypes.PYFUNCTYPE(ctypes.py_object, *[ctypes.c_void_p] * 3)
    capsule = prototype(("PyCapsule_New", ctypes.pythonapi))(1, signature, None)
    monkeypatch.setitem(scipy.linalg.cython_blas.__pyx_capi__, "dgemm", capsule)
    with pytest.raises(SparseJitError, match=r"ILP64.*pip install"):
        solves.library.__wrapped__()


def test_explain_names_the_library(solver):
    text = sparse_jit(jnp.linalg.solve).explain(mesh(9, 2), np.ones(81, "f4"))
    assert f"from {solver}." in text.lower()


def test_an_unknown_library_is_refused(monkeypatch):
    monkeypatch.setenv("SPARSE_JIT_SOLVER", "cholmod")
    with pytest.raises(SparseJitError, match="eigen or pardiso"):
        sparse_jit(jnp.linalg.solve)(mesh(9, 2), np.ones(81, "f4"))


@pytest.mark.parametrize("kind", ["positive", "hermitian", "symmetric", "general", "saddle"])
@pytest.mark.parametrize("dtype", ["f4", "c8"])
def test_each_kind_of_matrix_needs_one_factorisation(kind, dtype, solver):
    """A wrong use of a library would pass unseen otherwise, since another method would step in."""
    phase = np.exp(1j) if dtype == "c8" else 1
    upper, eye = sp.triu(mesh(20, 2), 1) * phase, sp.eye_array(400)
    positive = upper + upper.conj().T + 4.2 * eye
    a = {
        "positive": positive,
        "hermitian": positive - 1.5 * eye,
        "symmetric": upper + upper.T + 3 * phase * eye,
        "general": positive + upper / 2,
        "saddle": sp.block_array(
            [[positive, upper.tocsr()[:, 9::3]], [upper.tocsr()[:, 9::3].conj().T, None]]
        ),
    }[kind]
    a = sp.csr_array(a, dtype=dtype)
    both = sparse_jit(lambda a, b: (jnp.linalg.solve(a, b), lu_solve(lu_factor(a), b, trans=1)))
    b, before = np.cos(np.arange(a.shape[0])).astype(dtype), solves.work_done()[1]
    for scale in (1, 2, 3, 1):
        want = tuple(
            np.linalg.solve(x.toarray().astype(complex), b) for x in (a * scale, a.T * scale)
        )
        assert_close(both(a * scale, b), want, 1e-6)
    assert solves.work_done()[1] - before == 3
    both.clear_cache()


def test_clear_cache_frees_the_factors_of_a_scipy_argument():
    a, b, solve = mesh(31, 2), np.ones(31**2, "f4"), sparse_jit(jnp.linalg.solve)

    def factorizations():
        before = solves.work_done()[1]
        assert_close(a @ np.asarray(solve(a, b)), b, 1e-4)
        return solves.work_done()[1] - before

    assert (factorizations(), factorizations()) == (1, 0)
    solve.clear_cache()
    assert factorizations() == 1
