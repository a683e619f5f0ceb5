"""Register `SparseArray` with `flax.serialization`, as soon as that module is imported."""

from __future__ import annotations

import contextlib
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..errors import ArgumentError
from . import containers
from .sparse_array import SparseArray


def _to_state(array: SparseArray) -> dict[str, Any]:
    return {path[0].name: leaf for path, leaf in jax.tree.leaves_with_path(array)}


def _from_state(template: SparseArray, state: Any) -> SparseArray:
    names = list(_to_state(template))
    # Format version 2 did not name the format and the shape in the keys of indices.
    undescribed = [names[0], *(name.partition("_of_")[0] for name in names[1:])]
    saved = set(state) if isinstance(state, dict) else set()
    found = next((keys for keys in (names, undescribed) if saved == set(keys)), None)
    if found is not None:
        array = template._assemble(template._layout, [jnp.asarray(state[key]) for key in found])
        if found is names or _is_consistent(array):
            return array
    raise ArgumentError(
        f"what was saved ({', '.join(sorted(saved))}) has another pattern, format or shape than "
        f"{template!r}. Restore it into an array that was made as the saved one was."
    )


def _is_consistent(array: SparseArray) -> bool:
    """Tell whether the array's buffers are possible for its format and shape."""
    storage = array._storage
    try:
        containers.storage_of(
            storage, jax.typeof(array.data), list(map(jax.typeof, array._index_buffers))
        )
    except ValueError:
        return False
    pairs = zip(array.coords, storage.sparse_shape, strict=True)
    inside = np.logical_and.reduce([np.asarray(coord) < extent for coord, extent in pairs])
    count = np.broadcast_to(inside, (*storage.batch_shape, array.nse)).sum()
    return bool(count * math.prod(storage.entry_shape) == array.nnz)


def _register(serialization: Any) -> None:
    serialization.register_serialization_state(SparseArray, _to_state, _from_state, override=True)


# An installation always has wrapt. The bare clone that `tools/check-gpu` runs from may not.
with contextlib.suppress(ModuleNotFoundError):
    import wrapt

    wrapt.register_post_import_hook(_register, "flax.serialization")
