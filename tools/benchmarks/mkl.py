"""MKL's inspector-executor sparse BLAS and its PARDISO, through ctypes."""

from __future__ import annotations

import ctypes
import functools
import importlib.metadata
from collections.abc import Callable
from typing import Any

import numpy as np
import scipy.sparse

from .timing import Unavailable

_PLAIN, _TRANSPOSE, _ROW_MAJOR, _COLUMN_MAJOR = 10, 11, 101, 102
_EXPECTED_CALLS = 100_000
_ONE, _ZERO = ctypes.c_float(1), ctypes.c_float(0)


class _Description(ctypes.Structure):
    _fields_ = [(name, ctypes.c_int) for name in ("type", "mode", "diagonal")]


_GENERAL = _Description(20, 40, 50)


@functools.cache
def _library() -> ctypes.CDLL:
    try:
        files = importlib.metadata.files("mkl") or []
    except importlib.metadata.PackageNotFoundError:
        raise Unavailable("not installed") from None
    return ctypes.CDLL(str(next(file.locate() for file in files if "libmkl_rt" in file.name)))


def _call(name: str, *arguments: Any) -> None:
    if status := getattr(_library(), f"mkl_sparse_{name}")(*arguments):
        raise Unavailable(f"mkl_sparse_{name} gave status {status}")


def _pointer(array: np.ndarray) -> ctypes.c_void_p:
    return array.ctypes.data_as(ctypes.c_void_p)


def aligned(array: np.ndarray) -> np.ndarray:
    raw = np.empty(array.nbytes + 64, np.uint8)
    copy = raw[-raw.ctypes.data % 64 :][: array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


class Handle:
    def __init__(self, matrix: Any = None) -> None:
        self.handle, self._destroy = ctypes.c_void_p(), _library().mkl_sparse_destroy
        if matrix is not None:
            self.buffers = [
                aligned(x)
                for x in (
                    matrix.indptr.astype(np.int32),
                    matrix.indices.astype(np.int32),
                    matrix.data,
                )
            ]
            positions, columns, values = self.buffers
            pointers = map(_pointer, (positions, positions[1:], columns, values))
            _call("s_create_csr", ctypes.byref(self.handle), 0, *matrix.shape, *pointers)

    def __del__(self) -> None:
        if self.handle:
            self._destroy(self.handle)

    def to_comparable(self) -> Any:
        base, rows, columns = (ctypes.c_int() for _ in range(3))
        begin, end, index = (ctypes.POINTER(ctypes.c_int)() for _ in range(3))
        values = ctypes.POINTER(ctypes.c_float)()
        _call(
            "s_export_csr",
            self.handle,
            *map(ctypes.byref, (base, rows, columns, begin, end, index, values)),
        )
        positions = np.append(0, np.ctypeslib.as_array(end, (rows.value,)))
        buffers = (np.ctypeslib.as_array(x, (positions[-1],)).copy() for x in (values, index))
        return scipy.sparse.csr_array((*buffers, positions), (rows.value, columns.value))


def product(matrix: Any, dense: np.ndarray, *, from_left: bool = False) -> Callable[[], Any]:
    """With an optimised handle and a preallocated result. `from_left` is `dense @ matrix.T`."""
    held, x, (m, k) = Handle(matrix), aligned(dense), matrix.shape
    if x.ndim == 1:
        y = aligned(np.zeros(m, np.float32))
        _call("set_mv_hint", held.handle, _PLAIN, _GENERAL, _EXPECTED_CALLS)
        name, rest = "s_mv", (_pointer(x), _ZERO, _pointer(y))
    else:
        n, layout = (len(x), _COLUMN_MAJOR) if from_left else (x.shape[1], _ROW_MAJOR)
        y = aligned(np.zeros((n, m) if from_left else (m, n), np.float32))
        _call("set_mm_hint", held.handle, _PLAIN, _GENERAL, layout, n, _EXPECTED_CALLS)
        name, rest = (
            "s_mm",
            (
                layout,
                _pointer(x),
                n,
                k if from_left else n,
                _ZERO,
                _pointer(y),
                m if from_left else n,
            ),
        )
    _call("optimize", held.handle)

    def call() -> Any:
        _call(name, _PLAIN, _ONE, held.handle, _GENERAL, *rest)
        return y

    return call


def pattern_operation(name: str, left: Any, right: Any) -> Callable[[], Any]:
    a, b = Handle(left), Handle(right)
    calls = {
        "A + B": ("s_add", _PLAIN, a.handle, _ONE, b.handle),
        "A @ B": ("spmm", _PLAIN, a.handle, b.handle),
        "A.T": ("convert_csr", a.handle, _TRANSPOSE),
    }
    if name not in calls:
        raise Unavailable("no such operation")

    def call(_operands: Any = (a, b)) -> Handle:
        result = Handle()
        _call(*calls[name], ctypes.byref(result.handle))
        _call("order", result.handle)
        return result

    return call


POSITIVE, INDEFINITE = 2, -2  # PARDISO's numbers for real symmetric matrices


def pardiso(matrix: Any, right: np.ndarray, kind: int) -> Callable[[], np.ndarray]:
    """It analyses once, and each call factors and solves."""
    size, upper = matrix.shape[0], scipy.sparse.triu(matrix, format="coo")
    coords = (np.append(x, np.arange(size)) for x in upper.coords)  # it needs the whole diagonal
    upper = scipy.sparse.csr_array((np.append(upper.data, np.zeros(size)), tuple(coords)))
    handle, options, solution = np.zeros(64, np.int64), np.zeros(64, np.int32), np.empty(size)
    _library().pardisoinit(_pointer(handle), _pointer(np.array(kind, np.int32)), _pointer(options))
    options[[10, 12, 34]] = kind == INDEFINITE, kind == INDEFINITE, 1  # scale, match, count from 0
    csr = upper.data, upper.indptr.astype(np.int32), upper.indices.astype(np.int32)

    def run(phase: int) -> np.ndarray:
        numbers = [np.array(x, np.int32) for x in (1, 1, kind, phase, size, 0, 1, 0, 0)]
        *first, order, count, messages, error = numbers
        arrays = handle, *first, *csr, order, count, options, messages, right, solution, error
        _library().pardiso(*map(_pointer, arrays))
        if error:
            raise Unavailable(f"pardiso gave error {error}")
        return solution

    run(11)
    return functools.partial(run, 23)
