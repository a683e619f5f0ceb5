"""The libraries behind direct solves leave the process as it was, also when memory runs out."""

import ctypes
import functools

import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg.cython_blas
import scipy.sparse as sp

from helpers import assert_close, in_new_process
from sparse_jit import SparseJitError, sparse_jit
from sparse_jit.runtime import solves


def mesh(side, rank):
    line = sp.diags_array([-1, 2.1, -1], offsets=[-1, 0, 1], shape=(side, side), dtype="f4")
    return sp.csr_array(functools.reduce(sp.kronsum, [line] * rank))


def test_hubs_among_many_unknowns():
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


def test_metis_leaves_signals_and_rand_alone():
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
    assert resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss  # so METIS has run
    before = len(seen)
    signal.raise_signal(signal.SIGTERM), signal.raise_signal(signal.SIGTERM)
    assert before > 0 and len(seen) == before + 2 and libc.rand() == first
    """)


@pytest.mark.parametrize("rows", ["slice(None)", "np.random.default_rng(0).permutation(24**3)"])
def test_running_out_of_memory_is_an_error(rows):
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


def test_clear_cache_frees_the_factors_of_a_scipy_argument():
    a, b, solve = mesh(31, 2), np.ones(31**2, "f4"), sparse_jit(jnp.linalg.solve)

    def factorizations():
        before = solves.work_done()[1]
        assert_close(a @ np.asarray(solve(a, b)), b, 1e-4)
        return solves.work_done()[1] - before

    assert (factorizations(), factorizations()) == (1, 0)
    solve.clear_cache()
    assert factorizations() == 1
