"""The shape of the source: folders that read as the pipeline, and one home for thresholds."""

import ast
import graphlib
import importlib.util
import pathlib
import re

import numpy as np
import pytest
import scipy.sparse as sp

from benchmarks.parts import NAMES
from helpers import assert_close, bcsr

ROOT = pathlib.Path(__file__).parents[2]
SOURCES = {
    ".".join(path.relative_to(ROOT / top).with_suffix("").parts): path
    for top in ("python", "mlir_passes")
    for path in (ROOT / top).rglob("*.py")
}
THRESHOLDS = SOURCES["sparse_jit.planning.costs.thresholds"]
# Each may import only from those before it.
ORDERS = {
    "sparse_jit": "errors _supported settings runtime backend planning execution transforms arrays "
    "frontend cli __init__",
    "sparse_jit.planning": "__init__ costs state patterns kernels values reductions products "
    "algebra tiling rewrites indexing linalg recognition solves interface rules passes streams "
    "interpreter plan",
    "sparse_jit_passes": "__init__ support stages before_sparsifier after_sparsifier "
    "pipeline worker",
}


def imports_of(name):
    for node in ast.walk(ast.parse(SOURCES[name].read_text())):
        if isinstance(node, ast.ImportFrom):
            spelled = "." * node.level + (node.module or "")
            base = importlib.util.resolve_name(spelled, name.rpartition(".")[0])
            for each in (f"{base}.{alias.name}" for alias in node.names):
                options = each, f"{each}.__init__", base
                yield from [option for option in options if option in SOURCES][:1]


@pytest.mark.parametrize("package", ORDERS)
def test_imports_follow_the_pipeline(package):
    def place(name):
        part = name.removeprefix(f"{package}.").partition(".")[0]
        return ORDERS[package].split().index(part)

    inside = [name for name in SOURCES if name.startswith(f"{package}.")]
    edges = [(name, other) for name in inside for other in imports_of(name) if other in inside]
    assert edges
    assert [(name, other) for name, other in edges if place(other) > place(name)] == []


def test_no_imports_go_round():
    graph = {name: set(imports_of(name)) for name in SOURCES}
    assert set(graphlib.TopologicalSorter(graph).static_order()) == set(SOURCES)


def test_no_folder_has_more_than_16_files():
    folders = {path.parent for path in SOURCES.values()}
    assert [
        x for x in folders if sum(file.suffix in (".py", ".h", ".cc") for file in x.iterdir()) > 16
    ] == []


def test_choosing_needs_no_jax():
    for path in THRESHOLDS.parent.glob("*.py"):
        assert not re.search(r"^(from|import) (jax|\.\.)", path.read_text(), re.MULTILINE), path


def test_no_rule_or_rewrite_asks_what_has_been_emitted():
    folders = tuple(f"sparse_jit.planning.{x}." for x in ("rules", "rewrites", "algebra"))
    texts = {name: path.read_text() for name, path in SOURCES.items() if name.startswith(folders)}
    assert texts
    assert [name for name, text in texts.items() if re.search(r"\.is_(built|listed)", text)] == []


def test_each_threshold_has_a_unit_a_source_and_a_use():
    code = "".join(path.read_text() for path in SOURCES.values())
    sources = "|".join([*NAMES, "judged", "limit", "manual"])
    lines = re.findall(r"^\w+ = .*", THRESHOLDS.read_text(), re.MULTILINE)
    assert lines
    for line in lines:
        assert re.fullmatch(rf"\w+ = [^#]+  # [\w ,]+: .+ \(({sources})\)", line), line
        assert re.search(rf"thresholds\.{line.split()[0]}\b", code), line


# Numbers beside these count bytes, bits, axes or operands, which nobody could tune.
STRUCTURAL = re.compile(
    r"itemsize|bits|vector_bytes|ndim|\brank\b|len\((\w+\.)?(x|buffers|known|operands)\)|<<|>>"
)
WORD_LIMITS = {2**bits - less for bits in (16, 31, 32, 52, 62, 63, 64) for less in (0, 1)}


EXACT = {
    "execution.staging": {3},  # a member of an enumeration
    "execution.vector_width": {256},  # XLA's default
    "planning.algebra.polynomials": {0.5},  # a test is half of one plus a sign
    "planning.kernels.layouts": {16, 32},  # bits of a coordinate
    "planning.patterns.prepared": {3, 8},  # facts of a layout
    "planning.recognition.sums": {0.5, -0.5},  # exponents of roots
    "planning.rules.random_numbers": {6, 2**40 + 5},  # a trial draw
    "planning.state.remarks": {999.5, 1000},  # units of bytes
    "planning.state.signature": {5},  # buffers of a layout
    "planning.values.terms": {3},  # an exponent
}


def number_in(node):
    """The value of arithmetic on literals, or None."""
    kinds = ast.BinOp, ast.UnaryOp, ast.operator, ast.unaryop, ast.Constant
    if isinstance(node, ast.expr) and all(isinstance(part, kinds) for part in ast.walk(node)):
        value = eval(ast.unparse(node))
        return value if type(value) in (int, float) else None


def stray_numbers(source, *, in_functions=True):
    """Those that someone may have chosen."""
    strays = set()

    def visit(node, parent):
        if isinstance(node, ast.FunctionDef):
            for part in (node.args, *node.body) if in_functions else ():
                visit(part, node)
        elif (number := number_in(node)) is None:
            for part in ast.iter_child_nodes(node):
                visit(part, node)
        elif isinstance(parent, ast.Assign) and parent.col_offset == 0:
            strays.add(number)
        elif abs(number) not in {0, 1, 2, *WORD_LIMITS}:
            is_axis = isinstance(parent, (ast.Subscript, ast.Slice, ast.Tuple)) and number < 8
            is_axis |= (
                isinstance(parent, ast.Call) and ast.unparse(parent.func) == "range" and number < 8
            )
            beside = ast.unparse(parent).replace(ast.unparse(node), "")
            if not is_axis and not STRUCTURAL.search(beside):
                strays.add(number)

    visit(ast.parse(source), None)
    return strays


@pytest.mark.parametrize(
    "source",
    [
        "LIMIT = 2",
        "A, B = 100, 'x'",
        "def f(n):\n    return n > 1 << 20",
        "def f(rows):\n    return len(rows) < 64",
        "def f(n, slack=1.5):\n    return n * slack",
        "class C:\n    def f(self, n):\n        return min(n, 4096)",
    ],
)
def test_a_stray_threshold_is_seen(source):
    assert len(stray_numbers(source)) == 1


def test_no_threshold_stands_elsewhere():
    """The functions beside the thresholds are models of cost, which have coefficients."""
    folders = tuple(f"sparse_jit.{x}." for x in ("planning", "execution", "transforms", "frontend"))
    strays = {
        name: stray_numbers(path.read_text(), in_functions=path.parent != THRESHOLDS.parent)
        for name, path in SOURCES.items()
        if name.startswith(folders) and path != THRESHOLDS
    }
    assert {name.removeprefix("sparse_jit."): x for name, x in strays.items() if x} == EXACT


@pytest.mark.parametrize("wrap", [np.asarray, sp.csr_array])
def test_a_small_result_does_not_pass_as_zeros(wrap):
    with pytest.raises(AssertionError):
        assert_close(bcsr(np.zeros((2, 2))), wrap(np.full((2, 2), 1e-9)))
