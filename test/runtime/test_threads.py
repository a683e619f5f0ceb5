"""Threads, cores, instruction sets and memory, where they are not as usual."""

import concurrent.futures
import os
import pathlib
import re
import subprocess

import jax
import jax.numpy as jnp
import llvm
import numpy as np
import pytest

from helpers import assert_close, bcsr, in_new_process, normal, random_csr
from sparse_jit import sparse_jit
from sparse_jit_passes.support import machine

PRODUCTS = """
import hashlib
matrix, x = random_csr(3000, 3000, 90_000), normal(3000, 70)
f = sparse_jit(lambda a, x: (a @ x, x.T @ a, a @ x[:, 0], (a * (x @ x.T)).sum(1)))
got = f(bcsr(matrix), x)
assert_close(got, (matrix @ x, x.T @ matrix, matrix @ x[:, 0], (matrix @ x * x).sum(1)))
print(hashlib.sha256(b"".join(map(bytes, map(np.asarray, got)))).hexdigest())
"""


def test_eight_threads_compile_and_call_at_once():
    shared, matrix = sparse_jit(jnp.matmul), random_csr(900, 900, 40_000)
    a = bcsr(matrix)

    def work(n):
        x, own = normal(900, 1 + n % 4, seed=n), sparse_jit(lambda a, x: n * a @ x)
        for _ in range(30):
            got = shared(a, x), own(a, x)
        assert_close(got, (matrix @ x, n * matrix @ x))

    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(8)))


def test_kernels_side_by_side_in_one_program_give_the_same_bits_each_time():
    matrix, xs = random_csr(3000, 3000, 90_000), [normal(3000, 40, seed=n) for n in range(8)]
    f, a = sparse_jit(lambda a, xs: [a @ x for x in xs]), bcsr(matrix)
    first = f(a, xs)
    assert_close(first, [matrix @ x for x in xs])
    for _ in range(20):
        jax.tree.map(np.testing.assert_array_equal, f(a, xs), first)


def test_a_single_core_gives_the_same_bits():
    pinned = f"os.sched_setaffinity(0, {{{min(os.sched_getaffinity(0))}}})\n"
    assert in_new_process(pinned + PRODUCTS) == in_new_process(PRODUCTS)


@pytest.mark.parametrize("isa, widest", [("avx512", "zmm"), ("avx2", "ymm"), ("sse", "xmm")])
def test_the_instructions_are_those_asked_for(isa, widest, tmp_path):
    if isa not in machine.supported_isas():
        pytest.skip(f"this CPU has no {isa}")
    keep_objects = f"""
import pathlib
from sparse_jit.backend import loader
def load(code, original=loader.load):
    pathlib.Path({str(tmp_path)!r}, f"{{hash(code)}}.o").write_bytes(code)
    return original(code)
loader.load = load
"""
    in_new_process(keep_objects + PRODUCTS, os.environ | {"SPARSE_JIT_ISA": isa})
    objdump = pathlib.Path(llvm.__path__[0], "bin", "llvm-objdump")
    listing = subprocess.check_output([objdump, "-d", *tmp_path.glob("*.o")], text=True)
    assert max(re.findall(r"%([xyz]mm)", listing)) == widest
    assert bool(re.search(r"\tv[a-z]+", listing)) == (isa != "sse")
    assert isa == "avx512" or not re.search(r"%k[0-7]|mm(1[6-9]|[23]\d)", listing)


def test_a_tile_has_its_address_pinned_on_intel_alone():
    lowered = sparse_jit(jnp.matmul).lower(bcsr(random_csr(8, 40, 50)), jnp.ones((40, 64)))
    code = f"""
    from sparse_jit_passes import pipeline, stages
    from sparse_jit_passes.support import machine
    passes = ("bind-buffers", "lower-to-llvm")
    request = stages.Request({lowered.as_text(stage="sparsified")!r}, passes)
    for vendor in (set(), {{"sse4a"}}):
        machine.cpu_features = lambda: {{"sse2", *machine._AVX512_FLAGS, *vendor}}
        machine.host.cache_clear()
        print("inline_asm" in pipeline.serve(request).text)
    """
    assert in_new_process(code).split() == ["True", "False"]


@pytest.mark.skipif("sse" not in machine.supported_isas(), reason="it compiles for x86")
def test_a_vector_is_gathered_only_where_that_instruction_is_quick(tmp_path):
    lowered = sparse_jit(jnp.matmul).lower(bcsr(random_csr(3000, 3000, 90_000)), jnp.ones(3000))
    code = f"""
    import pathlib, subprocess, llvm
    from sparse_jit_passes import pipeline, stages
    from sparse_jit_passes.support import machine
    os.environ.pop(machine.ISA_VARIABLE, None)
    text = {lowered.as_text(stage="sparsified")!r}
    passes = tuple(name for name in stages.STAGES["llvm"] if name != "check-bounds")
    request = stages.Request(text, passes, make_object=True)
    path = pathlib.Path({str(tmp_path / "kernel.o")!r})
    for cpu in ({{"avx512fp16"}}, set(), {{"avx512fp16", "sse4a"}}):
        machine.cpu_features = lambda: {{"sse2", *machine._AVX512_FLAGS, *cpu}}
        machine.host.cache_clear()
        path.write_bytes(pipeline.serve(request).object_code)
        listing = subprocess.check_output([llvm.__path__[0] + "/bin/llvm-objdump", "-d", path])
        print(listing.count(b"vgatherdps"))
    """
    assert in_new_process(code).split() == ["1", "0", "0"]


def test_a_kernel_that_cannot_allocate_raises_and_the_process_goes_on():
    code = """
    from sparse_jit.planning.costs import thresholds
    thresholds.LEAST_TABLE = 1 << 40  # or only the columns that the matrix picks would be read
    # The kernel copies a tile of x, and this x is one tile of 160 MB.
    matrix, x = random_csr(4, 10_000_000, 100), jnp.ones((4, 10_000_000))
    f, a = sparse_jit(lambda a, x: x @ a.T), bcsr(matrix)
    f(a, x).block_until_ready()
    _, hard = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (int(megabytes("VmSize") + 20) << 20, hard))
    try:
        f(a, x).block_until_ready()
    except Exception as error:
        print(error)
    resource.setrlimit(resource.RLIMIT_AS, (hard, hard))
    assert_close(f(a, x)[0], matrix.sum(1))
    """
    assert "sparse_jit: out of memory" in in_new_process(code)
