"""`sparse-jit-opt` on whole modules, as JAX exports them. They are run, and compared with JAX."""

import pickle
import re
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from helpers import assert_close, normal, pruned
from sparse_jit.backend import loader
from sparse_jit.cli import opt

A, x = pruned(8, 8), normal(8)
CSR = "#sparse_tensor.encoding<{map = (i, j) -> (i : dense, j : compressed), posWidth = 32, "
CSR += "crdWidth = 32}>"

PROGRAMS = {
    "relu": lambda a, x: jax.nn.relu(a) @ x,
    "select": lambda a, x: jnp.where(a > 0, a, 0.1 * a) @ x + jnp.where(a != 0, x, -1).sum(1),
    "masks": lambda a, x: jnp.where((a > x).any(0) ^ (np.arange(8) % 3 == 0), x, (a > 0)[2]),
    "functions": lambda a, x: a.var(1) + jax.nn.gelu(a, approximate=False) @ jnp.arcsinh(x),
    "exp": lambda a, x: jnp.exp(a) @ x + (a + 1).sum(0) + jnp.exp(a).sum(1) + (a == 0) @ x,
    "centred": lambda a, x: ((a - x[:, None]) ** 2).sum(1) + (a - x).sum(1) + (a + x[:, None])[2],
    "maximum": lambda a, x: a.max(1) + abs(a).min(0) + jnp.maximum(a, a.T) @ x,
    "quotient": lambda a, x: (a / x).sum(1) + (x / (a - 9)).sum(0),
    "softmax": lambda a, x: jax.nn.softmax(a) @ jnp.sign(x),
    "slices": lambda a, x: jnp.pad(a[1:7:2, 2:] @ x[2:], (1, 4)) + a[3] + a[::-1, 5],
    "iota": lambda a, x: (jnp.tril(a) + jnp.eye(8)) @ jnp.arange(8.0) + (a * jnp.arange(8)) @ x,
    "concatenate": lambda a, x: jnp.concatenate([a, 2 * a.T], 1) @ jnp.tile(x, 2),
    "reshape": lambda a, x: a.reshape(4, 16).sum(0)[:8] * x,
    "products": lambda a, x: (a @ a + a * a.T) @ x,
    "while": lambda a, x: lax.while_loop(lambda v: v @ v < 99, lambda v: 2 * v + a @ v, x),
    "swapped carries": lambda a, x: lax.fori_loop(0, 3, lambda _, v: (v[1], a @ v[0]), (x, -x))[0],
    "rows in a loop": lambda a, x: lax.fori_loop(0, 8, lambda i, v: v.at[i].get() * a[i] + v, x),
    "scan": lambda a, x: lax.scan(lambda v, s: (s * a @ v, v.sum()), x, x)[1],
    "switch": lambda a, x: lax.switch((x[0] > 0) + 0, [lambda: x, lambda: a @ x, lambda: x @ a]),
}

CALLER = f"""
func.func @caller(%d: tensor<8x8xf32>, %x: tensor<8xf32>, %out: memref<8xf32>)
    attributes {{llvm.emit_c_interface}} {{
  %a = sparse_tensor.convert %d : tensor<8x8xf32> to tensor<8x8xf32, {CSR}>
  %y = call @main(%a, %x) : (tensor<8x8xf32, {CSR}>, tensor<8xf32>) -> tensor<8xf32>
  bufferization.materialize_in_destination %y in writable %out
      : (tensor<8xf32>, memref<8xf32>) -> ()
  return
}}
"""
RUN = """
import ctypes, pickle, sys
from mlir import ir
from mlir.execution_engine import ExecutionEngine
from mlir.runtime import get_ranked_memref_descriptor as described
text, *arrays = pickle.load(sys.stdin.buffer)
with ir.Context():
    engine = ExecutionEngine(ir.Module.parse(text))
    engine.invoke("caller", *(ctypes.pointer(ctypes.pointer(described(x))) for x in arrays))
pickle.dump(arrays[-1], sys.stdout.buffer)
"""


@pytest.fixture
def tool(tmp_path, capsys):
    def run(source, *flags, status=0):
        (tmp_path / "in.mlir").write_text(source)
        found = opt.main([str(tmp_path / "in.mlir"), *flags])
        printed = capsys.readouterr()
        assert found == status, printed.err
        return printed.err if status else printed.out

    return run


def exported(function):
    text = jax.jit(function, keep_unused=True).lower(A, x).as_text()
    return text.replace("tensor<8x8xf32>", 'tensor<8x8xf32> {sparse_jit.format = "csr"}', 1)


def executed(tool, source):
    module, _, end = tool(source, "--emit=linalg").rpartition("}")
    text = tool(f"{module}{CALLER}}}{end}", "--emit=llvm")
    code = f"import sys; sys.path.append({loader.bindings_folder()!r})\n{RUN}"
    given = pickle.dumps((text, A, x, np.zeros(8, "f4")))
    return pickle.loads(subprocess.check_output([sys.executable, "-c", code], input=given))


@pytest.mark.parametrize("name", PROGRAMS)
def test_an_exported_module(name, tool):
    source = exported(PROGRAMS[name])
    assert "llvm.func @main" in tool(source, "--emit=llvm")
    assert_close(executed(tool, source), PROGRAMS[name](jnp.asarray(A), jnp.asarray(x)))


@pytest.mark.parametrize("name", ["relu", "while"])
def test_what_keeps_zeros_visits_only_entries(name, tool):
    text = tool(exported(PROGRAMS[name]), "--emit=sparsified")
    assert "sparse_tensor.positions" in text and not re.search(r"8x8xf32>", text)


MIXED = f"""#csr = {CSR}
#csc = #sparse_tensor.encoding<{{
  map = (i, j) -> (j : dense, i : compressed)
}}>
module {{
func.func @main(%a: tensor<8x8xf32, #csr>, %x: tensor<8xf32>) -> tensor<8xf32> {{
  %b = sparse_tensor.convert %a
      : tensor<8x8xf32, #csr> to tensor<8x8xf32, #csc>  // by columns
  %c = stablehlo.abs %b : tensor<8x8xf32, #csc>
  %zero = arith.constant 0.0 : f32
  %sum = sparse_tensor.foreach in %c init(%zero) : tensor<8x8xf32, #csc>, f32 -> f32 do {{
  ^bb0(%i: index, %j: index, %v: f32, %s: f32):
    %t = arith.addf %s, %v : f32
    sparse_tensor.yield %t : f32
  }}
  %sums = tensor.splat %sum : tensor<8xf32>
  %y = stablehlo.dot_general %c, %x, contracting_dims = [1] x [0]
      : (tensor<8x8xf32, #csc>, tensor<8xf32>) -> tensor<8xf32>
  %z = stablehlo.add %y, %sums : tensor<8xf32>
  return %z : tensor<8xf32>
}}
}}
"""


def test_upstreams_operations_beside_stablehlo(tool):
    assert_close(executed(tool, MIXED), abs(A) @ x + abs(A).sum())
    assert "in.mlir:19:8: error" in tool(MIXED.replace(".add %y", ".nothing %y"), status=1)
    assert "in.mlir:7:8: error" in tool(MIXED.replace(" to ", " into "), status=1)


def test_an_operation_without_a_lowering_is_named(tool):
    source = exported(lambda a, x: jnp.sort(a @ x))
    line = next(n for n, text in enumerate(source.splitlines(), 1) if "stablehlo.sort" in text)
    message = tool(source, "--emit=llvm", status=1)
    assert re.search(rf"in.mlir:{line}:\d+: error: no lowering of stablehlo.sort", message)


def test_flags_as_mlir_opt_takes_them(tool, capsys):
    source = exported(lambda a, x: a @ x)
    flags = "-annotate-encodings --stablehlo-to-linalg -cse --canonicalize=top-down=false"
    flags += " --linalg-generalize-named-ops -sparse-reinterpret-map -sparsification"
    assert "sparse_tensor.positions" in tool(source, *flags.split(), "--affine-scalrep")
    assert "linalg.generic" in tool(source, "-emit", "linalg", "-split-input-file")
    assert '"func.func"' in tool(source, "--emit=linalg", "--mlir-print-op-generic")
    assert "no-such-pass" in tool(source, "--no-such-pass", status=1)
    with pytest.raises(SystemExit, match="0"):
        opt.main(["-version"])
    assert "MLIR 22" in capsys.readouterr().out
