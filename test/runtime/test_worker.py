"""The compiler's process, when it dies, hangs or is interrupted; and the kernels kept on disk."""

import concurrent.futures
import os
import pathlib
import re
import signal
import sys
import threading
import time
from unittest import mock

import jax.numpy as jnp
import pytest

from helpers import assert_close, bcsr, in_new_process, normal, pruned
from sparse_jit import SparseJitError, sparse_jit
from sparse_jit.backend import compiler, disk_cache
from sparse_jit.backend.worker import worker
from sparse_jit.cli import opt
from sparse_jit.errors import CompileError
from sparse_jit_passes import stages


@pytest.fixture
def multiply(monkeypatch):
    """Each call needs its kernel compiled, or read from disk."""

    def call():
        monkeypatch.setattr(compiler, "_registered", set())
        w, x = pruned(7, 11), normal(11, 3)
        assert_close(sparse_jit(lambda w, x: w @ x)(bcsr(w), x), w @ x)

    return call


def frozen_worker():
    pid = worker.start().popen.pid
    os.kill(pid, signal.SIGSTOP)
    return pid


@pytest.mark.parametrize("cause", [signal.SIGKILL, signal.SIGABRT])
def test_a_crash_gives_a_reproducer_and_the_next_call_works(cause, multiply):
    def crash(pid=None, before=worker.requests):
        while worker.requests == before:
            time.sleep(0.01)
        time.sleep(0.1)
        os.kill(pid, cause)
        os.kill(pid, signal.SIGCONT)

    threading.Thread(target=crash, args=[frozen_worker()], daemon=True).start()
    with pytest.raises(SparseJitError, match=f"test_worker.py.*crashed .{cause.name}") as raised:
        multiply()
    reproducer = pathlib.Path(re.search(r"sparse-jit-opt (\S+)", str(raised.value))[1])
    assert opt.main([str(reproducer), "--emit=llvm", "-o", os.devnull]) == 0
    reproducer.unlink()
    multiply()


@pytest.mark.parametrize("ahead_of_time", [False, True])
def test_kernels_that_fail_while_xla_compiles_are_tried_again(ahead_of_time, monkeypatch):
    def layers(w, x):
        for _ in range(10):
            x = jnp.tanh(w @ x)
        return x

    def run():
        return (function.lower(*arguments).compile() if ahead_of_time else function)(*arguments)

    w, x = pruned(13, 13), normal(13, 5 + ahead_of_time)  # no other test has loaded this kernel
    function, arguments = sparse_jit(layers), (bcsr(w), jnp.asarray(x))
    with monkeypatch.context() as patch:
        patch.setattr(compiler, "_run", mock.Mock(side_effect=CompileError("the worker is down")))
        for _ in range(3):  # a repeated call may be recorded, to take the shortcut next
            with pytest.raises(SparseJitError, match="the worker is down"):
                run()
    assert_close(run(), layers(w, x))


def test_an_unsparsified_generic_is_an_error(multiply, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setitem(stages.STAGES, "sparsified", ("verify-sparsified",))
        with pytest.raises(SparseJitError, match=r"could not handle.*sparse-jit-opt"):
            multiply()
    multiply()


def test_a_hung_worker_times_out(multiply, monkeypatch):
    frozen_worker()
    with monkeypatch.context() as patch:
        patch.setenv("SPARSE_JIT_COMPILE_TIMEOUT", "0.3")
        with pytest.raises(SparseJitError, match=r"no answer in 0.3 s"):
            multiply()
    multiply()


def test_ctrl_c_during_a_compile_and_a_clean_exit():
    code = """
    import signal, threading, time
    from sparse_jit.backend.worker import worker

    def interrupt():
        while not worker.requests:
            time.sleep(0.01)
        time.sleep(0.1)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    signal.signal(signal.SIGINT, signal.default_int_handler)
    f, w = sparse_jit(jnp.matmul), pruned(4, 4)
    print(frozen := worker.start().popen.pid)
    os.kill(frozen, signal.SIGSTOP)
    threading.Thread(target=interrupt).start()
    try:
        f(bcsr(w), w)
    except KeyboardInterrupt:
        assert_close(f(bcsr(w), w), w @ w)
        print(worker.start().popen.pid)
    """
    workers = in_new_process(code).split()
    assert len(set(workers)) == 2
    assert not any(pathlib.Path("/proc", pid).exists() for pid in workers)


PRODUCT = "print(sparse_jit(jnp.matmul)(bcsr(np.eye(4)), jnp.ones(4)).sum())"


def test_an_interpreter_that_prints_much_and_a_strange_import_path(tmp_path):
    (tmp_path / "mlir.py").write_text("raise ImportError")
    (wrapper := tmp_path / "python").write_text(
        f'#!/bin/sh\nhead -c 300000 /dev/zero\nexec {sys.executable} "$@"\n'
    )
    wrapper.chmod(0o755)
    code = f"""
    import pathlib
    sys.path[:0] = [{str(tmp_path)!r}, pathlib.Path("."), "a:b", *["/no/such" * 20] * 2000]
    sys.executable = {str(wrapper)!r}
    {PRODUCT}
    """
    assert in_new_process(code, os.environ | {"SPARSE_JIT_COMPILE_TIMEOUT": "60"}) == "4.0\n"


def test_a_thread_that_outlives_the_main_one():
    code = f"""
    import threading, time
    threading.Thread(target=lambda: (time.sleep(0.5), {PRODUCT})).start()
    """
    assert in_new_process(code) == "4.0\n"


@pytest.mark.parametrize("room", [0, 100])
def test_a_full_disk(room):
    code = f"""
    from sparse_jit.backend.worker import worker
    _, hard = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, ({room}, hard))
    try:
        {PRODUCT}
    except SparseJitError as error:
        print(error)
    resource.setrlimit(resource.RLIMIT_FSIZE, (hard, hard))
    worker.stop()  # it has inherited the limit
    {PRODUCT}
    """
    printed = in_new_process(code, os.environ | {"PYTHONDONTWRITEBYTECODE": "1"})
    assert re.search(r"none can be written.*TMPDIR.*\n4.0\n", printed)


def test_a_second_process_compiles_no_kernel_after_two_wrote_at_once(tmp_path):
    code = """
    from sparse_jit.backend.worker import worker
    w = pruned(4, 4)
    assert_close(sparse_jit(jnp.matmul)(bcsr(w), w), w @ w)
    print(worker.requests)
    """
    environment = os.environ | {"JAX_COMPILATION_CACHE_DIR": str(tmp_path)}
    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        assert "1\n" in pool.map(in_new_process, [code] * 2, [environment] * 2)
    assert in_new_process(code, environment) == "0\n"
    assert len(list((tmp_path / "sparse_jit").iterdir())) == 1


def test_a_damaged_or_unusable_cache_costs_only_a_recompile(multiply, tmp_path, monkeypatch):
    def compiles():
        before = worker.requests
        multiply()
        return worker.requests - before

    monkeypatch.setattr(disk_cache.settings, "compilation_cache", lambda: str(tmp_path))
    assert [compiles(), compiles()] == [1, 0]
    (entry,) = (tmp_path / "sparse_jit").iterdir()
    entry.write_bytes(entry.read_bytes()[:-50])
    assert [compiles(), compiles()] == [1, 0]
    monkeypatch.setattr(disk_cache, "_compiler_identity", lambda: b"another CPU")
    assert compiles() == 1
    # Unlike a folder's permissions, this stops root from writing too.
    monkeypatch.setattr(disk_cache.settings, "compilation_cache", lambda: "/proc/self")
    assert [compiles(), compiles()] == [1, 1]
