"""The C++ runtime under AddressSanitizer and ThreadSanitizer, driven by `runtime_driver.cc`."""

import os
import pathlib
import platform
import subprocess
import sysconfig

import jaxlib
import pytest

from helpers import in_new_process

HERE = pathlib.Path(__file__).parent
RUNTIME = HERE.parents[1] / "python" / "sparse_jit" / "runtime"
COMPILER = [os.environ.get("CXX", "c++"), "-std=c++17", "-g1", "-O1", "-pthread"]


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, timeout=280, **options)
    assert done.returncode == 0, (done.stdout + done.stderr)[-4000:]
    return done.stdout


@pytest.mark.parametrize("sanitizers", ["address,undefined", "thread"])
def test_index_ops_tasks_and_arenas(sanitizers, tmp_path):
    flags = f"-fsanitize={sanitizers}", "-fno-sanitize-recover=all", f"-I{RUNTIME}"
    run(*COMPILER, *flags, HERE / "runtime_driver.cc", "-o", tmp_path / "driver")
    # Older sanitizers cannot start in a widely randomised address space.
    fixed_layout = ["setarch", platform.machine(), "-R"]
    may_fix = subprocess.run([*fixed_layout, "true"], capture_output=True).returncode == 0
    assert run(*fixed_layout * may_fix, tmp_path / "driver") == "ok\n"


def test_the_handlers_inside_xla_with_bad_indices(tmp_path):
    library, headers = tmp_path / "runtime.so", pathlib.Path(jaxlib.__file__).parent / "include"
    flags = "-O0", "-w", "-fsanitize=address", "-shared", "-fPIC", "-isystem", headers
    flags += "-isystem", sysconfig.get_path("include")
    run(*COMPILER, *flags, *RUNTIME.glob("*.cc"), "-o", library)
    preloaded = [
        run(COMPILER[0], f"-print-file-name={x}.so").strip() for x in ("libasan", "libstdc++")
    ]
    environment = os.environ | {
        "LD_PRELOAD": " ".join(preloaded),
        "ASAN_OPTIONS": "detect_leaks=0",
        "SPARSE_JIT_RUNTIME": str(library),
    }
    code = """
    import test_bad_indices as bad
    del os.environ["LD_PRELOAD"]  # the compiler's process is not under test
    a, x = bad.bad_bcsr(np.random.default_rng(0), 0.1), normal(bad.N)
    def f(a):
        return a @ x, abs(a @ a.T).max(1)
    assert_close(sparse_jit(f)(a), f(a.todense()), 1e-4)
    from sparse_jit.planning.costs import thresholds
    thresholds.LEAST_COUNTED = thresholds.LEAST_REMEMBERED = 1
    held = jax.jit(sparse_jit(f, max_dense_bytes=0))
    for _ in range(2):
        assert_close(held(a), f(a.todense()), 1e-4)
    print(os.environ["SPARSE_JIT_RUNTIME"] in open("/proc/self/maps").read())
    """
    assert in_new_process(code, environment) == "True\n"
