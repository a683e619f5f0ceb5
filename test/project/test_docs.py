"""The manual's code runs, what it shows as output is printed, and its links lead somewhere."""

import os
import pathlib
import re
import shlex
import subprocess
import sys

import pytest

import list_operations
from helpers import in_new_process, nnx_or_skip

ROOT = pathlib.Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
NNX = "from flax import nnx"


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def run(code):
    exec(compile("\n".join(code), "model.py", "exec"), {"__name__": "manual"})


@pytest.mark.parametrize("page", [x for x in PAGES if blocks(x, "python")], ids=lambda x: x.name)
def test_python(page, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MPLBACKEND", "agg")
    run([block for block in blocks(page, "python") if NNX not in block])
    printed = capsys.readouterr().out
    for line in "".join(blocks(page, "text")).splitlines():
        assert re.search(".*".join(map(re.escape, map(str.strip, line.split("...")))), printed), (
            line
        )


def test_the_manuals_nnx():
    nnx_or_skip()
    code = blocks(ROOT / "docs" / "training.md", "python")
    (last,) = (n for n, block in enumerate(code) if NNX in block)
    run(code[: last + 1])


def test_what_the_manual_quotes_is_in_the_source():
    source = "".join(path.read_text() for path in ROOT.glob("python/**/*.py"))
    quotes = [block for page in PAGES for block in blocks(page, "py")]
    assert quotes
    assert [quote for quote in quotes if quote not in source] == []


def test_the_manuals_new_rule_works():
    (code,) = blocks(ROOT / "docs" / "architecture.md", "python rule")
    use = """
from helpers import bcsr, check, pruned
pool = lambda a: jax.lax.reduce_window(a, 0.0, jax.lax.add, (4, 5), (4, 5), "VALID") ** 2
check(pool, bcsr(pruned(40, 50)), max_dense_bytes=1000)
"""
    without_ours = "from sparse_jit.planning.rules import RULES; del RULES['reduce_window_sum']\n"
    in_new_process(without_ours + code + use)


@pytest.mark.parametrize("portable", ["0", "1"])
def test_the_manuals_new_kernel_works(portable):
    (code,) = blocks(ROOT / "docs" / "architecture.md", "python kernel")
    use = """
a, x = pruned(40, 50), normal(50, 20)
want = np.minimum(abs(a)[:, :, None], abs(x)).sum(1)
assert_close(sparse_jit(overlap_p.bind)(bcoo(a), x), want)
assert_close(jax.jit(overlap_p.bind)(a, x), want)
"""
    in_new_process(code + use, os.environ | {"SPARSE_JIT_PORTABLE": portable})


def test_commands(tmp_path):
    (tmp_path / "docs").symlink_to(ROOT / "docs")
    path = os.pathsep.join([str(pathlib.Path(sys.executable).parent), os.environ["PATH"]])
    for command in blocks(ROOT / "docs" / "explain.md", "sh")[0].splitlines():
        printed = subprocess.check_output(
            shlex.split(command), cwd=tmp_path, env=os.environ | {"PATH": path}
        )
    assert b"scf.for" in printed


@pytest.mark.parametrize("path", list_operations.PAGES, ids=lambda path: path.name)
def test_a_page_that_is_made_from_a_table_is_current(path):
    assert path.read_text() == list_operations.PAGES[path](), "run: python tools/list_operations.py"


def test_links():
    for page in PAGES:
        for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / name if name else page
            assert target.exists(), (page.name, name)
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
                assert anchor in [x.lower().replace(" ", "-") for x in headings], (
                    page.name,
                    anchor,
                )
