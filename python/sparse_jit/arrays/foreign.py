"""Read the sparse arrays of SciPy, torch and pydata/sparse as the buffers of a BCOO or a BCSR.

The buffers are copies, since the originals may change while a call is still running. Neither torch
nor pydata/sparse is imported here: a caller who has such an array has imported its library.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .. import settings
from ..errors import ArgumentError

Parts = tuple[Any, Any, tuple[Any, ...]]  # a kind, data and index buffers: see `take_apart`


def _listed(shape: Sequence[int], values: Any, coords: Any) -> Parts:
    return ("BCOO", tuple(shape)), values, (_columns(np.transpose(coords), shape),)


def _by_rows(shape: Sequence[int], values: Any, positions: Any, columns: Any) -> Parts:
    return ("BCSR", tuple(shape)), values, (np.array(positions), _columns(columns, shape))


def _columns(index: Any, shape: Sequence[int]) -> np.ndarray[Any, Any]:
    _check_extents(shape)
    return np.array(without_wrapping(np.asarray(index), shape), order="C")


def _check_extents(shape: Sequence[int]) -> None:
    if max(shape, default=0) > np.iinfo(np.int32).max and not settings.is_x64():
        raise ArgumentError(
            f"an array of shape {tuple(shape)} needs 64-bit indices. Set jax_enable_x64."
        )


def without_wrapping(index: np.ndarray[Any, Any], shape: Sequence[int]) -> np.ndarray[Any, Any]:
    """Clip 64-bit indices to the range of the integers that JAX will convert them to.

    JAX may cut them to 32 bits, and an index that is out of range must not wrap into range.
    """
    if index.size and index.dtype in (np.int64, np.uint64):
        limits = np.iinfo(jax.dtypes.canonicalize_dtype(index.dtype))
        if index.max() > limits.max or index.min() < limits.min:
            _check_extents(shape)
            return np.asarray(index.clip(limits.min, limits.max))
    return index


def _of_scipy(array: Any) -> Parts:
    if array.ndim != 2 or array.format == "coo":
        array = array.tocoo()
        return _listed(array.shape, array.data.copy(), array.coords)
    array = array.tocsr()
    return _by_rows(array.shape, array.data.copy(), array.indptr, array.indices)


def _of_torch(tensor: Any) -> Parts:
    def numbers(values: Any) -> Any:  # NumPy has no bf16.
        values = values.resolve_conj().clone()
        return jnp.from_dlpack(values) if "bfloat" in str(values.dtype) else values.numpy()

    tensor = tensor.detach().cpu()
    if tensor.is_sparse_csr:
        index = tensor.crow_indices().numpy(), tensor.col_indices().numpy()
        return _by_rows(tensor.shape, numbers(tensor.values()), *index)
    tensor = tensor.to_sparse_coo().coalesce()
    return _listed(tensor.shape, numbers(tensor.values()), tensor.indices().numpy())


def _of_pydata(array: Any) -> Parts:
    if array.fill_value != 0:
        raise ArgumentError(
            f"this array has the fill value {array.fill_value}, and only 0 may be left unstored. "
            "Subtract it, and add it again inside the function."
        )
    array = array.asformat("coo")
    return _listed(array.shape, array.data.copy(), array.coords)


_READERS = {
    ("scipy", "sparray"): _of_scipy,
    ("scipy", "spmatrix"): _of_scipy,
    ("torch", "Tensor"): _of_torch,
    ("sparse", "SparseArray"): _of_pydata,
}


@functools.lru_cache(maxsize=1024)
def _reader_of_class(kind: type) -> Callable[[Any], Parts] | None:
    names = ((str(base.__module__).partition(".")[0], base.__name__) for base in kind.__mro__)
    return next((_READERS[name] for name in names if name in _READERS), None)


def reader(array: Any) -> Callable[[Any], Parts] | None:
    """Return the function that takes `array` apart, or None if it is no foreign sparse array."""
    found = _reader_of_class(type(array))  # type: ignore[arg-type]
    return None if found is _of_torch and "sparse" not in str(array.layout) else found
