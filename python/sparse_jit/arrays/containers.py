"""Take sparse arguments apart, check them, and put sparse results together."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from jax.experimental.sparse import BCOO, BCSR

from sparse_jit_passes.support.formats import STRIP_ROWS, Layout

from ..planning.patterns import prepared
from ..planning.state.signature import Storage
from . import foreign
from .sparse_array import SparseArray

OURS = (BCOO, BCSR, SparseArray)


def is_sparse(leaf: Any) -> bool:
    return isinstance(leaf, OURS) or foreign.reader(leaf) is not None


def take_apart(array: Any) -> foreign.Parts:
    """Return a sparse array's kind, data and index buffers.

    The kind is a hashable value that says how to read the buffers: a `Storage` for a `SparseArray`,
    and otherwise the name of the class and the shape.
    """
    if isinstance(array, BCOO):
        return ("BCOO", tuple(array.shape)), array.data, (array.indices,)
    if isinstance(array, BCSR):
        return ("BCSR", tuple(array.shape)), array.data, (array.indptr, array.indices)
    if isinstance(array, SparseArray):
        return array._storage, array.data, array._index_buffers
    read = foreign.reader(array)
    assert read is not None
    return read(array)


def storage_of(kind: Any, data: Any, index: Sequence[Any]) -> Storage:
    """Return the storage of an array, given its kind and the avals of its buffers.

    Raise a ValueError if the buffers disagree with the shape or with each other. The caller puts
    the argument's name before the message.
    """
    if isinstance(kind, Storage):
        storage = kind
    else:
        container, shape = kind[0], tuple(map(int, kind[1]))
        n_batch = index[-1].ndim - (2 if container == "BCOO" else 1)
        n_sparse = index[0].shape[-1] if container == "BCOO" and index[0].ndim else 2
        format = Layout.COO if container == "BCOO" else Layout.CSR
        storage = Storage(
            format, shape, n_batch, len(shape) - n_batch - n_sparse, container=container
        )
    if problem := _contradiction(storage, data, index):
        raise ValueError(
            f"is a {storage.container} of shape {storage.shape}, but {problem}. Build it again "
            "from matching buffers. To slice one inside scan or shard_map, use sparse_jit.asarray."
        )
    return storage


def _contradiction(storage: Storage, data: Any, index: Sequence[Any]) -> str:
    """Describe how the buffers contradict `storage`, or return "" if they do not."""
    if any(buffer.dtype.kind not in "iu" for buffer in index):
        return f"its indices are {index[-1].dtype}, not integers"
    if storage.n_batch < 0 or storage.n_dense < 0 or min(storage.shape, default=0) < 0:
        return f"its indices have shape {index[-1].shape}"
    if index[-1].ndim <= storage.n_batch:
        return f"its indices have shape {index[-1].shape}"
    nse, last = storage.nse(index), (len(storage.sparse_shape),) * (storage.format == Layout.COO)
    shapes = [(length, *last) for length in storage.index_lengths(nse)]
    if storage.is_prepared:
        types = prepared.index_types(storage, index)
        shapes, dtypes = [shape for shape, _ in types], [dtype for _, dtype in types]
        if [buffer.dtype for buffer in index] != dtypes or nse < STRIP_ROWS or 0 in shapes[-2]:
            return f"its indices are {', '.join(x.str_short() for x in index)}"
    wanted = [(nse, *storage.entry_shape), *shapes]
    for what, buffer, expected in zip(
        ["data", *["index buffer"] * len(index)], [data, *index], wanted, strict=True
    ):
        batch = buffer.shape[: storage.n_batch]
        if buffer.shape[storage.n_batch :] != expected or any(
            n not in (1, m) for n, m in zip(batch, storage.batch_shape, strict=True)
        ):
            return (
                f"its {what} has shape {buffer.shape}, "
                f"where {storage.batch_shape + expected} belongs"
            )
    return ""


def put_together(storage: Storage, buffers: Sequence[Any]) -> Any:
    if storage.container == "SparseArray":
        return SparseArray._of(storage, buffers)
    facts = {"shape": storage.shape, "indices_sorted": True, "unique_indices": True}
    if storage.container == "BCOO":
        return BCOO.tree_unflatten(facts, tuple(buffers))
    data, positions, stored = buffers
    return BCSR.tree_unflatten(facts, (data, stored, positions))
