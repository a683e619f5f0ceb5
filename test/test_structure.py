"""The shape of the source: folders that read as the pipeline, and one home for thresholds."""

import ast
import graphlib
import importlib.util
import pathlib
import re

import pytest

from benchmarks.parts import NAMES

ROOT = pathlib.Path(__file__).parents[1]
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
    "rewrites indexing solves interface rules passes interpreter plan",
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


def test_each_threshold_has_a_unit_a_source_and_a_use():
    code = "".join(path.read_text() for path in SOURCES.values())
    sources = "|".join([*NAMES, "judged", "limit", "manual"])
    lines = re.findall(r"^\w+ = .*", THRESHOLDS.read_text(), re.MULTILINE)
    assert lines
    for line in lines:
        assert re.fullmatch(rf"\w+ = [^#]+  # [\w ,]+: .+ \(({sources})\)", line), line
        assert re.search(rf"thresholds\.{line.split()[0]}\b", code), line


def test_no_threshold_stands_elsewhere():
    def is_number(node):
        if isinstance(node, (ast.BinOp, ast.Tuple)):
            parts = node.elts if isinstance(node, ast.Tuple) else (node.left, node.right)
            return all(map(is_number, parts)) and len(parts) > 0
        return isinstance(node, ast.Constant) and type(node.value) in (int, float)

    for name, path in SOURCES.items():
        if (
            name.startswith(("sparse_jit.planning.", "sparse_jit.execution."))
            and path != THRESHOLDS
        ):
            named = [x for x in ast.parse(path.read_text()).body if isinstance(x, ast.Assign)]
            strays = [x for x in named if is_number(x.value) and ast.unparse(x.value)[0] != "("]
            assert list(map(ast.unparse, strays)) == [], f"move these from {path} to {THRESHOLDS}"
