"""Bad input to `sparse-jit-opt` and the demo, and Matrix Market files as people save them."""

import codecs
import gzip
import pathlib
from unittest import mock

import numpy as np
import pytest
import scipy.io
import scipy.sparse as sp

from benchmarks import demo
from helpers import random_csr
from sparse_jit import SparseJitError
from sparse_jit.cli import matrix_market, opt

LAYER = f"{pathlib.Path(__file__).parents[1]}/lit/Inputs/model.py:layer"
BANNER = b"%%MatrixMarket matrix coordinate real general\n"
CLEAN = BANNER + b"2 3 3\n1 1 1.5\n2 1 -2e1\n2 3 4\n"
MATRIX = [[1.5, 0, 0], [-20, 0, 4]]


@pytest.mark.parametrize(
    "source, arguments, message",
    [
        ("func.func @f() {\n  return %x : f32\n}", [], "in.mlir:2:10: error: use of undeclared"),
        ("func.func @f() {\n  stablehlo.nonsense\n}", [], "in.mlir:2:3: error:"),
        ("", ["-p", "no-such-pass"], "bad pass pipeline"),
        ("", ["-p", "func.func(cse"], "unbalanced brackets"),
        ("// expected-error {{never}}", ["--verify-diagnostics"], "was not produced"),
        ("", ["-o", "/no/such/folder/out.mlir"], "No such file"),
        ("\udcff", [], "not UTF-8"),
    ],
)
def test_bad_mlir(source, arguments, message, tmp_path, capsys):
    (tmp_path / "in.mlir").write_text(source, errors="surrogateescape")
    assert opt.main([str(tmp_path / "in.mlir"), *arguments]) == 1
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    "arguments, message",
    [
        (["missing.mlir"], "cannot be read"),
        (["missing.py:f"], "no such file"),
        ([LAYER + "s"], "defines no 'layers'"),
        ([LAYER, "--arg", "ell:f32[4,4]"], "unknown format 'ell'"),
        ([LAYER, "--arg", "q7[4]"], "unknown dtype"),
        ([LAYER, "--arg", "missing.mtx"], "nor a file"),
        ([LAYER, "--arg", "csr:f32[4,4]", "--arg", "f32[5]"], "model.py:5:1: error: TypeError"),
    ],
)
def test_bad_python_input(arguments, message, capsys):
    assert opt.main(arguments) == 1
    assert message in capsys.readouterr().err


def test_help_lists_every_pass(capsys):
    with pytest.raises(SystemExit, match="0"):
        opt.main(["--help"])
    text = capsys.readouterr().out
    assert all(f"--{name}" in text for name in opt.PASS_SUMMARIES)


SYMMETRIC = BANNER.replace(b"general", b"symmetric")
NO_NUMBERS = b"1.2.3|1-2|1.5-300|1e|1e2e3|1e-2.5|1 5|1x|--1|-||1e+-2|1e2-3|1e2+3".split(b"|")
SPELLINGS = {
    "gzip": gzip.compress(CLEAN),
    "CRLF": CLEAN.replace(b"\n", b"\r\n"),
    "CR": CLEAN.replace(b"\n", b"\r"),
    "BOM": codecs.BOM_UTF8 + CLEAN,
    "UTF-16": CLEAN.decode().encode("utf-16"),
    "upper case": CLEAN.upper(),
    "blank and comment lines": CLEAN.replace(b"\n2 ", b"\n\n% caf\xe9\n  \n2 "),
    "tabs, and no last newline": CLEAN.replace(b" ", b"\t").rstrip(),
    "Fortran": CLEAN.replace(b"-2e1", b"-2.0D+01").replace(b"1.5", b"+1.5"),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_a_file_as_people_save_it(name, tmp_path):
    (tmp_path / "a.mtx").write_bytes(SPELLINGS[name])
    assert matrix_market.read(tmp_path / "a.mtx").toarray().tolist() == MATRIX


@pytest.mark.parametrize(
    "content, message",
    [
        (b"", "must begin like"),
        (BANNER, "size is missing"),
        (CLEAN.replace(b"1.5", b"1,5"), "line 3.*decimal point"),
        (CLEAN.replace(b"2 3 4", b"\n\n3 3 4"), "line 7.*out of bounds"),
        (CLEAN.removesuffix(b"2 3 4\n"), "calls for 3 entries, and 2 follow.*cut short"),
        (CLEAN + b"2 2 1\n", "calls for 3 entries, and 4 follow"),
        (CLEAN.replace(b"2 3 3\n", b"2 3 99999999999\n"), "99,999,999,999 entries, and 3 follow"),
        (SYMMETRIC.replace(b"coordinate", b"array") + b"3 3\n1\n2\n3\n4\n", "6 entries, and 4"),
        (SYMMETRIC + b"2 2 2\n1 2 5\n2 1 5\n", r"both triangles: \(2, 1\).*general"),
        (SYMMETRIC + b"2 3 1\n1 1 5\n", "must be square"),
        *((CLEAN.replace(b"1.5", number), "line 3.*should be 3 numbers") for number in NO_NUMBERS),
        (gzip.compress(CLEAN, mtime=0)[:-12], "damaged"),
    ],
)
def test_a_broken_file_names_the_cause(content, message, tmp_path):
    (tmp_path / "a.mtx").write_bytes(content)
    with pytest.raises(SparseJitError, match=message):
        matrix_market.read(tmp_path / "a.mtx")


def test_a_symmetric_file_may_list_either_of_each_pair(tmp_path):
    (tmp_path / "a.mtx").write_bytes(SYMMETRIC + b"3 3 2\n1 2 5\n3 1 7\n")
    assert matrix_market.read(tmp_path / "a.mtx").toarray().tolist() == [
        [0, 5, 7],
        [5, 0, 0],
        [7, 0, 0],
    ]


def test_a_long_file_is_tidied_only_where_it_needs_that(tmp_path, monkeypatch):
    want, path = random_csr(3000, 3000, 60_000).astype(float) * 1e-7, tmp_path / "a.mtx"
    scipy.io.mmwrite(path, want)
    lines = path.read_bytes().splitlines(keepends=True)
    lines.insert(30_000, b"% half way\n")
    path.write_bytes(b"".join(lines))
    monkeypatch.setattr(matrix_market, "_tidied", slow := mock.Mock(wraps=matrix_market._tidied))
    assert (matrix_market.read(path) != want).nnz == 0 and slow.call_count == 1
    for bad, message in ((b"1 1 1,5\n", "decimal point"), (b"1 3001 1\n", "out of bounds")):
        path.write_bytes(b"".join([*lines[:50_000], bad, *lines[50_001:]]))
        with pytest.raises(SparseJitError, match=f"line 50001.*{message}"):
            matrix_market.read(path)


def test_real_files_in_every_form(data_folder):
    files = sorted(data_folder.glob("formats/*.mtx"))
    assert files
    for file in files:
        want = sp.coo_array(scipy.io.mmread(file, spmatrix=False))
        np.testing.assert_array_equal(matrix_market.read(file).toarray(), want.toarray(), file.name)


def test_demo(tmp_path, capsys):
    (tmp_path / "a.mtx").write_bytes(SPELLINGS["BOM"])
    assert demo.main([str(tmp_path / "a.mtx")]) == 0
    assert capsys.readouterr().out.count("correct") == 2
    assert demo.main([str(tmp_path / "missing.mtx")]) == 1
    assert "cannot be read" in capsys.readouterr().err
