"""`flax.serialization` must be told of our class. That is done once it is imported."""

from __future__ import annotations

from typing import Any

import jax
import wrapt

from ..errors import ArgumentError
from .sparse_array import SparseArray


def _to_state(array: SparseArray) -> dict[str, Any]:
    return {path[0].name: leaf for path, leaf in jax.tree.leaves_with_path(array)}


def _from_state(template: SparseArray, state: Any) -> SparseArray:
    names = list(_to_state(template))
    if not isinstance(state, dict) or set(state) != set(names):
        raise ArgumentError(
            f"what was saved has another pattern or format than {template!r}. Restore it into a "
            "model that was pruned as the saved one was."
        )
    return template._assemble(template._layout, [jax.numpy.asarray(state[name]) for name in names])


@wrapt.when_imported("flax.serialization")
def _register(serialization: Any) -> None:
    serialization.register_serialization_state(SparseArray, _to_state, _from_state, override=True)
