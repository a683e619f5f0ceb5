import gc
import importlib.metadata
import os
import pathlib

import jax
import pytest

jax.config.update("jax_num_cpu_devices", 2)
# Source locations in XLA's programs, and collecting garbage often, each take a tenth of the time.
jax.config.update("jax_traceback_in_locations_limit", 0)
gc.set_threshold(50_000)
# These threads spin while they wait, which takes minutes where other tests have the cores.
os.environ.update(OPENBLAS_NUM_THREADS="1", MKL_NUM_THREADS="1")


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield


@pytest.fixture(scope="session")
def data_folder():
    """Real matrices, which are not part of the project."""
    default = pathlib.Path(__file__).parents[2] / "shared" / "data"
    folder = pathlib.Path(os.environ.get("SPARSE_JIT_DATA", default))
    if not folder.is_dir():
        pytest.skip("no folder of real matrices: set SPARSE_JIT_DATA")
    return folder


@pytest.fixture
def checked(monkeypatch):
    """Kernels compiled during the test check every load and store."""
    monkeypatch.setenv("SPARSE_JIT_CHECKED", "1")


@pytest.fixture(params=["eigen", "pardiso"])
def solver(request, monkeypatch):
    """The library that factors, for matrices of any size."""
    if request.param == "pardiso" and not any(importlib.metadata.distributions(name="mkl")):
        pytest.skip("the extra `pardiso` is not installed")
    monkeypatch.setenv("SPARSE_JIT_SOLVER", request.param)
    return request.param
