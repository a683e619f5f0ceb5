"""Kernels that XLA's partitioner can divide among devices.

The partitioner cannot divide a custom call. So each kernel is wrapped in a function that can be
planned again, for the shapes of one device's share.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
from jax import lax
from jax.experimental.custom_partitioning import custom_partitioning

from ... import settings
from ...backend import targets
from ...backend.targets import Target
from ..patterns import Axes, Pattern
from ..state import Array, planner
from ..state.context import Planner

Labels = Mapping[int, str]  # an `einsum` label for each axis of an array that may be divided


def divided(
    function: Callable[..., Array],
    operands: Sequence[Array],
    labels: Sequence[Labels],
    result_labels: Labels,
) -> Array:
    """Return `function(*operands)`, in a form that XLA may divide along the labelled axes.

    If XLA divides a label that the result lacks, the devices' results are added up.
    """
    site, is_x64 = planner().site, settings.is_x64()

    def whole(*arrays: Array) -> Array:
        """Run `function` in a new planner, as XLA calls back long after planning has ended."""
        state, kernels = Planner(0, 0, None), targets.planning_for(Target.KERNELS)
        with jax.enable_x64(is_x64), kernels, state.active(), state.planning(site):
            return function(*arrays)

    def partition(mesh: Any, given: Sequence[Any], result: Any) -> Any:
        names = _mesh_axes([*labels, result_labels], [*given, result])
        summed = tuple(
            x for label in names if label not in result_labels.values() for x in names[label]
        )

        def sharding(each: Labels, like: Any) -> Any:
            spec = (names.get(each.get(axis, "")) for axis in range(len(like.shape)))
            return jax.NamedSharding(mesh, jax.P(*spec))

        def share(*arrays: Array) -> Any:
            # Under the caller's explicit mesh, JAX would constrain the sharding of each array.
            with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
                return lax.psum(whole(*arrays), summed) if summed else whole(*arrays)

        return mesh, share, sharding(result_labels, result), tuple(map(sharding, labels, given))

    def rule(mesh: Any, given: Sequence[Any], results: Sequence[Any]) -> Any:
        every = enumerate(zip([*labels, result_labels], [*given, *results], strict=True))
        factors = [[each.get(k, f"a{n}x{k}") for k in range(x.rank)] for n, (each, x) in every]
        return f"{', '.join(map(' '.join, factors[:-1]))} -> {' '.join(factors[-1])}"

    wrapped: Any = custom_partitioning(whole)
    wrapped.def_partition(partition, sharding_rule=rule)
    return wrapped(*operands)


def _mesh_axes(labels: Sequence[Labels], arrays: Sequence[Any]) -> dict[str, tuple[Any, ...]]:
    """Return the mesh axes of each label, from the first array that shards the label evenly."""
    found: dict[str, tuple[Any, ...]] = {}
    for each, array in zip(labels, arrays, strict=True):
        spec = dict(enumerate(getattr(array.sharding, "spec", ())))
        for axis, label in each.items():
            names = spec.get(axis) or ()
            names = names if isinstance(names, tuple) else (names,)
            is_free = not any(name in taken for taken in found.values() for name in names)
            if names and is_free and not array.shape[axis] % _devices(array.sharding.mesh, names):
                found.setdefault(label, names)
    return found


def _devices(mesh: Any, names: Sequence[Any]) -> int:
    return math.prod(mesh.shape[name] for name in names)


class ShardableBatch:
    """A batch of matrices whose entries are stored matrix by matrix, so that it can be sharded."""

    def __init__(self, pattern: Pattern, rows: Axes, columns: Axes) -> None:
        self.pattern, self.count, self._sides = pattern, pattern.shape[0], (rows[1:], columns[1:])

    @classmethod
    def of(cls, pattern: Pattern, rows: Axes, columns: Axes) -> ShardableBatch | None:
        """Return the batch if `rows` and `columns` both begin with it and devices may divide it."""
        if targets.current() != Target.DIVIDED or pattern.cached:
            return None
        is_sorted_anew = pattern.entries.packed and pattern.valid is not None
        is_by_matrix = pattern.slots * pattern.shape[0] == pattern.nse and not is_sorted_anew
        return (
            cls(pattern, rows, columns)
            if is_by_matrix and rows[:1] == columns[:1] == (0,)
            else None
        )

    def apply(self, function: Callable[..., Array], *arrays: Array) -> Array:
        """Call `function(pattern, *arrays)` on the matrices that each device has.

        The pattern's axes are the batch, the rows and the columns. The first axis of the arrays and
        of the result begins with the batch.
        """
        pattern = self.pattern
        shape = tuple(map(pattern.extent, self._sides))

        def on_one_device(rows: Array, columns: Array, valid: Array, *arrays: Array) -> Array:
            coords = [x.ravel() for x in (lax.broadcasted_iota("i4", rows.shape, 0), rows, columns)]
            local = Pattern.listing(coords, (len(rows), *shape), valid.ravel())
            result = function(local, *(x.reshape(-1, *x.shape[2:]) for x in arrays))
            return result.reshape(len(rows), -1, *result.shape[1:])

        given = *map(pattern.key, self._sides), pattern.mask(), *arrays
        operands = [x.reshape(self.count, -1, *x.shape[1:]) for x in given]
        result = divided(on_one_device, operands, [{0: "b"}] * len(operands), {0: "b"})
        return result.reshape(-1, *result.shape[2:])
