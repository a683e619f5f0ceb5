"""`SparseArray`: a sparse array that is free of duplicates, and sorted unless it is prepared."""

from __future__ import annotations

import dataclasses
import functools
import hashlib
import math
import sys
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from jax.experimental.sparse import BCOO

from sparse_jit_passes.support.formats import NAMES, Layout

from .. import transforms
from ..backend.portable_indices import expand
from ..errors import ArgumentError, TooDenseError
from ..planning.costs import thresholds
from ..planning.patterns import prepared
from ..planning.state.signature import DENSE, Call, Input, PatternSlot, Storage


class _StaticIndices:
    """Index buffers as part of a pytree's structure, compared by content."""

    def __init__(self, buffers: Sequence[jax.Array]) -> None:
        self.buffers = tuple(buffers)
        digest = hashlib.sha256(repr([(x.shape, x.dtype) for x in buffers]).encode())
        for buffer in buffers:
            digest.update(np.ascontiguousarray(buffer).data)
        self._digest = digest.digest()

    def __hash__(self) -> int:
        return hash(self._digest)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _StaticIndices) and self._digest == other._digest

    def __repr__(self) -> str:
        return f"<pattern {self._digest.hex()[:8]}>"


@dataclasses.dataclass(frozen=True)
class _Layout:
    """The static part of a `SparseArray`, which is the auxiliary data of its pytree."""

    format: str
    shape: tuple[int, ...]  # the shape without the batch axes, which follow from the buffers
    block: tuple[int, int] | None
    static: _StaticIndices | None
    by_columns: bool = False  # The array is prepared, and stored as its transpose.
    n_dense: int = 0  # the number of vector axes, which come last

    @property
    def data_key(self) -> str:
        """Return the name of the data leaf, which includes a hash of any static pattern.

        A checkpoint stores no static pattern. The hash makes it refuse another pattern's values.
        """
        side = "_by_columns" * self.by_columns
        if self.static is None:
            return f"data{side}"
        sizes = [int(size) for size in (*self.shape, *(self.block or ()))]
        described = f"{self.format}{side}{self._vectors}{sizes}".encode() + self.static._digest
        return f"data_of_pattern_{hashlib.sha256(described).hexdigest()[:16]}"

    @property
    def _vectors(self) -> str:
        return f"_with_{self.n_dense}_dense" if self.n_dense else ""

    def index_key(self, level: int) -> str:
        """Return the name of an index leaf, which includes the format and the shape.

        The name makes a checkpoint refuse indices that stand for another matrix.
        """
        sizes = ("x".join(map(str, each)) for each in (self.shape, self.block) if each)
        return "_".join([f"indices_{level}_of_{self.format}{self._vectors}", *sizes])


class SparseArray:
    """A sparse array. Make one with `asarray` or `prepare`, and not by calling this class.

    The array is a pytree. Its leading batch axes are also those of its buffers, so `vmap`, `scan`
    and `shard_map` can slice it, unless its pattern is static. With `static=True`, `data` is its
    only leaf.

    It has an array's arithmetic, comparisons, `@` and indexing, and the properties `T`, `mT`,
    `real` and `imag`, also under `jit` and `grad`. `*` is elementwise. NumPy's ufuncs, such as
    `np.sin`, work too. Put another library's sparse array on the right of an operator, since on the
    left it follows its own rules.

    These methods take the arguments that those of `jax.Array` take: `all`, `any`, `argmax`,
    `argmin`, `astype`, `clip`, `conj`, `conjugate`, `copy`, `cumsum`, `diagonal`, `dot`, `flatten`,
    `max`, `mean`, `min`, `prod`, `ravel`, `reshape`, `round`, `squeeze`, `std`, `sum`, `swapaxes`,
    `trace`, `transpose` and `var`.

    Each operator or method is `sparse_jit` of that one operation. The result is a `SparseArray` if
    the operation only rearranges elements, is elementwise and keeps zeros, or is the product of two
    sparse arrays. Other results are dense. Each operation is compiled and run by itself: to fuse
    several, or to call `jax.numpy`, write a `sparse_jit` function.

    `matvec(x)` and `rmatvec(x)` multiply `x` by the matrix and by its conjugate transpose. They
    return NumPy arrays, so SciPy's solvers and `aslinearoperator` accept a `SparseArray`.

    Attributes:
      data: The stored values, padding included. After any batch axes, the shape is `[nse]` followed
        by any dense axes. For BSR it is `[blocks, rows, columns]`.
    """

    __slots__ = ("__weakref__", "_indices", "_layout", "data")

    data: jax.Array
    _indices: tuple[Any, ...]
    _layout: _Layout

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        raise ArgumentError("a SparseArray is not constructed directly. Use sparse_jit.asarray.")

    @classmethod
    def _assemble(cls, layout: _Layout, leaves: Iterable[Any]) -> SparseArray:
        array = object.__new__(cls)
        (array.data, *index), array._layout = leaves, layout
        array._indices = layout.static.buffers if layout.static else tuple(index)
        return array

    @classmethod
    def _of(cls, storage: Storage, buffers: Sequence[Any], *, static: bool = False) -> SparseArray:
        constants = _StaticIndices(buffers[1:]) if static else None
        shape = storage.shape[storage.n_batch :]
        layout = _Layout(
            str(storage.format),
            shape,
            storage.block,
            constants,
            storage.by_columns,
            storage.n_dense,
        )
        return cls._assemble(layout, buffers)

    @property
    def _n_batch(self) -> int:
        return len(self.data.shape) - 1 - len(self._layout.block or ()) - self._layout.n_dense

    @property
    def _storage(self) -> Storage:
        if self._n_batch < 0:
            raise ArgumentError(
                f"a {self.format} SparseArray cannot have data of shape {self.data.shape}; "
                "only its batch axes can be sliced"
            )
        layout = self._layout
        return Storage(
            Layout(self.format), self.shape, self._n_batch, layout.n_dense, layout.block,
            is_static=layout.static is not None, by_columns=layout.by_columns,
            capacity=0 if self.format in NAMES else self.nse,
        )  # fmt: skip

    @property
    def _index_buffers(self) -> tuple[Any, ...]:
        """Return the index buffers, with as many batch axes as the data has.

        The missing axes get length one, since a batch of values may share one pattern.
        """
        if self._indices[0].dtype == jax.dtypes.float0:
            raise ArgumentError(
                "this SparseArray is a gradient, and has no pattern since its indices were leaves. "
                "Use W.with_data(gradient.data), or make W with static=True."
            )
        missing = self._n_batch + 1 + (self.format == "coo") - len(self._indices[0].shape)
        if missing < 0 and self._layout.static:
            raise ArgumentError(
                "a static pattern is no leaf, so vmap, scan and shard_map cannot slice it. "
                "Make this SparseArray without static=True."
            )
        if missing <= 0:
            return self._indices
        with jax.ensure_compile_time_eval():
            return tuple(buffer[(None,) * missing] for buffer in self._indices)

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the dense array that this array stands for, batch axes included."""
        return (*self.data.shape[: self._n_batch], *self._layout.shape)

    @property
    def ndim(self) -> int:
        """The number of axes, which is `len(shape)`."""
        return len(self.shape)

    @property
    def dtype(self) -> np.dtype[Any]:
        """The dtype of the values."""
        return self.data.dtype

    @property
    def format(self) -> str:
        """The name of the format in which the entries are stored.

        `asarray` makes `"csr"`, `"csc"`, `"dcsr"`, `"bsr"`, `"coo"` and `"csf"`. `prepare` makes
        `"groups"` and `"bitmap"`.
        """
        return self._layout.format

    @property
    def nse(self) -> int:
        """The number of stored entries, or of blocks for BSR, padding included."""
        return self.data.shape[self._n_batch]

    @property
    def size(self) -> int:
        """The number of elements of the dense array, whether they are stored or not."""
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        """The total size of the buffers in bytes, including those of a static pattern."""
        return sum(math.prod(x.shape) * x.dtype.itemsize for x in (self.data, *self._indices))

    @property
    def nnz(self) -> Any:
        """The number of stored elements in the whole batch, without padding.

        Stored zeros count, and so does each element of a block or of an entry's vector. The number
        is an int, unless the pattern is traced.
        """
        storage, buffers = self._storage, self._index_buffers
        if self.format == "coo" or storage.is_prepared:
            counts = (self.coords[0] < storage.sparse_shape[0]).sum(-1)
        else:
            counts = buffers[-2][..., -1]
        xp = jnp if is_traced(counts) else np
        count = xp.broadcast_to(counts, storage.batch_shape).sum() * math.prod(storage.entry_shape)
        return count if xp is jnp else int(count)

    @property
    def coords(self) -> tuple[jax.Array, ...]:
        """The coordinates of the entries, in the order of `data`.

        The tuple has one array for each sparse axis after the batch axes. BSR counts in blocks.
        Padding has the length of the axis as its coordinate.
        """
        storage, buffers = self._storage, self._index_buffers
        if self.format == "coo":
            return tuple(jnp.unstack(buffers[0], axis=-1))
        if storage.is_prepared:
            found = prepared.coordinates(storage, buffers, expand)
            return tuple(found[:: -1 if storage.is_transposed else 1])
        coords = (
            []
            if self.format in ("dcsr", "csf")
            else [jnp.arange(buffers[0].shape[-1] - 1, dtype=np.int32)]
        )
        for positions, level_coords in zip(buffers[::2], buffers[1::2], strict=True):
            parents = expand(positions, level_coords.shape[-1])
            coords = [
                jnp.take_along_axis(
                    jnp.broadcast_to(c, (*parents.shape[:-1], c.shape[-1])),
                    parents,
                    -1,
                    mode="clip",
                )
                for c in coords
            ]
            coords.append(level_coords)
        is_stored = jnp.arange(self.nse) < buffers[-2][..., -1:]
        coords = coords[::-1] if self.format == "csc" else coords
        return tuple(
            jnp.where(is_stored, c, n) for c, n in zip(coords, storage.sparse_shape, strict=True)
        )

    def with_data(self, values: Any) -> SparseArray:
        """Return an array with the same pattern and other values.

        Args:
          values: The new `data`, in the same order. Its shape must be that of `data`, apart from
            the leading batch axes. Its dtype may differ.
        """
        values = jnp.asarray(values)
        unbatched = self.data.shape[self._n_batch :]
        if values.shape[-len(unbatched) :] != unbatched:
            raise ArgumentError(
                f"with_data needs values of shape {self.data.shape}, not {values.shape}"
            )
        return self._holding(values)

    def _holding(self, data: Any) -> SparseArray:
        """Return the same pattern with `data`, which is unchecked and may be a placeholder."""
        return self._assemble(self._layout, [data, *self._indices])

    def todense(self) -> jax.Array:
        """Return the dense `jax.Array` that this array stands for.

        Inside `sparse_jit` this is free: the result only looks dense, as the function's arguments
        do.
        """
        key = self._storage, self._storage.typed_like(jax.typeof(self.data), self.shape)
        return transforms.bind(_densify(*key), [self.data, *self._index_buffers])[0]

    def to_bcoo(self) -> BCOO:
        """Return this array as a `jax.experimental.sparse.BCOO`.

        Padding is kept, with indices that are out of range. Each element of a BSR block becomes an
        entry.
        """
        coords, data, block = self.coords, self.data, self._layout.block
        if block:
            within, count = jnp.indices(block, np.int32), self.nse * block[0] * block[1]
            coords = tuple(
                (c[..., None, None] * n + w).reshape(*c.shape[:-1], count)
                for c, n, w in zip(coords, block, within, strict=True)
            )
            data = data.reshape(*data.shape[:-3], count)
        is_sorted = self.format in ("coo", "csr", "dcsr", "csf", "bsr") and (block or (1,))[0] == 1
        return BCOO(
            (data, jnp.stack(coords, -1)),
            shape=self.shape,
            indices_sorted=is_sorted,
            unique_indices=True,
        )

    def to_scipy(self) -> Any:
        """Return this array as a SciPy sparse array, without padding.

        A CSR, CSC or BSR matrix keeps its format, unless it has batch axes or its entries hold
        vectors. Any other array becomes a `coo_array`.
        """
        if self.format in ("csr", "csc", "bsr") and not self._n_batch and not self._layout.n_dense:
            positions, stored = map(np.array, self._indices)
            buffers = np.array(self.data)[: positions[-1]], stored[: positions[-1]], positions
            return getattr(scipy.sparse, f"{self.format}_array")(buffers, shape=self.shape)
        flat = self.to_bcoo()
        flat = flat.update_layout(n_dense=0) if flat.n_dense else flat
        by_axis = np.moveaxis(
            np.broadcast_to(flat.indices, (*flat.data.shape, flat.n_sparse)), -1, 0
        )
        is_stored = by_axis[0] < self._layout.shape[0]
        coords = (*np.nonzero(is_stored)[:-1], *(coord[is_stored] for coord in by_axis))
        return scipy.sparse.coo_array((np.asarray(flat.data)[is_stored], coords), shape=self.shape)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray[Any, Any]:
        """Return a dense copy for `np.asarray`. Above 1 GiB, raise a `SparseJitError` instead."""
        if copy is False:
            raise ValueError("a SparseArray cannot become a NumPy array without a copy")
        if (nbytes := self.size * self.dtype.itemsize) > thresholds.HUGE_BYTES:
            raise TooDenseError(
                f"{self!r} would take {nbytes / 1e9:,.1f} GB as a NumPy array. Use to_scipy(), "
                "or todense() if you have the memory."
            )
        return np.array(self.todense(), dtype)

    def block_until_ready(self) -> SparseArray:
        """Wait until all buffers have been computed, and return this array."""
        jax.block_until_ready((self.data, self._indices))
        return self

    def __len__(self) -> int:
        """Return the length of the first axis."""
        return self.shape[0]

    def __bool__(self) -> bool:
        """Raise an error, since the truth of an array is ambiguous. Use `any()` or `all()`."""
        raise ArgumentError("the truth of a SparseArray is ambiguous. Use its any() or all().")

    def __repr__(self) -> str:
        if not hasattr(self.data, "shape") or self._n_batch < 0:
            return f"SparseArray({self.format}, data={self.data!r})"
        facts = [f"{self.dtype}{list(self.shape)}", self.format, f"nse={self.nse}"]
        are_known = (
            isinstance(x, (jax.Array, np.ndarray)) and not is_traced(x) for x in self._indices
        )
        if all(are_known) and self._indices[0].dtype != jax.dtypes.float0:
            with jax.core.eval_context():
                count = self.nnz
            facts[2:] = f"{count:,} entries", f"density {100 * count / max(self.size, 1):.3g}%"
        return f"SparseArray({', '.join(facts + ['static'] * bool(self._layout.static))})"

    if TYPE_CHECKING:  # frontend/operators.py adds the operators and the methods of an array.

        def __getattr__(self, name: str) -> Any: ...


@functools.lru_cache(maxsize=256)
def _densify(storage: Storage, aval: Any) -> Call:
    program = jax.make_jaxpr(lambda array: array)(aval)
    return Call(
        program, (Input(0),), (PatternSlot(storage),), (DENSE,), max_dense_bytes=sys.maxsize
    )


def _flatten(array: SparseArray) -> tuple[tuple[Any, ...], _Layout]:
    return (array.data, *(() if array._layout.static else array._indices)), array._layout


def _flatten_with_keys(array: SparseArray) -> tuple[list[Any], _Layout]:
    leaves, layout = _flatten(array)
    names = [layout.data_key, *map(layout.index_key, range(len(leaves) - 1))]
    return list(zip(map(jax.tree_util.GetAttrKey, names), leaves, strict=True)), layout


jax.tree_util.register_pytree_with_keys(
    SparseArray, _flatten_with_keys, SparseArray._assemble, _flatten
)


def is_traced(tree: Any) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))
