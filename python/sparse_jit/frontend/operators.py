"""The operators and array methods of `SparseArray`. Each is `sparse_jit` of the dense one."""

from __future__ import annotations

import functools
import numbers
import operator
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..arrays import containers
from ..arrays.sparse_array import SparseArray
from ..errors import ArgumentError, CapacityError, TooDenseError
from ..planning.state.signature import Kind, Output
from .api import SparseJit, sparse_jit

_ARITHMETIC: dict[str, Callable[..., Any]] = {
    "add": jnp.add, "sub": jnp.subtract, "mul": jnp.multiply, "truediv": jnp.divide,
    "floordiv": jnp.floor_divide, "mod": jnp.remainder, "pow": jnp.power, "matmul": jnp.matmul,
    "and": jnp.bitwise_and, "or": jnp.bitwise_or, "xor": jnp.bitwise_xor,
}  # fmt: skip
_COMPARISONS: dict[str, Callable[..., Any]] = {
    "lt": jnp.less, "le": jnp.less_equal, "gt": jnp.greater, "ge": jnp.greater_equal,
    "eq": jnp.equal, "ne": jnp.not_equal,
}  # fmt: skip
_UNARY = {
    "neg": jnp.negative,
    "pos": jnp.positive,
    "abs": jnp.abs,
    "invert": jnp.invert,
    "round": jnp.round,
}
_PROPERTIES = "T", "mT", "real", "imag"
_METHODS = (
    "all", "any", "argmax", "argmin", "astype", "clip", "conj", "conjugate", "copy", "cumsum",
    "diagonal", "flatten", "max", "mean", "min", "prod", "ravel", "reshape", "round", "squeeze",
    "std", "sum", "swapaxes", "trace", "transpose", "var",
)  # fmt: skip
_PRODUCTS = jnp.matmul, jnp.dot
# These keep zeros whatever the number is, so it is an operand, and a new one does not recompile.
_KEEP_ZEROS = jnp.multiply, jnp.divide

_ARRAYS = jax.Array, np.ndarray, np.generic, numbers.Number
_NO_OPTIONS = (
    "An operator or a method takes no such option, so write the whole expression as one "
    "sparse_jit function."
)


@functools.lru_cache(maxsize=512)
def _compiled(
    function: Callable[..., Any], tree: Any, fixed: tuple[Any, ...], kind: Kind
) -> SparseJit[..., Any]:
    """Return `function` under `sparse_jit`, with its static arguments bound.

    `fixed` has the type, value and sign of each static leaf, and None for each operand.
    """

    def operate(*arrays: Any) -> Any:
        given = iter(arrays)
        args, kwargs = tree.unflatten([next(given) if x is None else x[1] for x in fixed])
        return function(*args, **kwargs)

    return sparse_jit(operate, output_format=Output(kind, as_sparse_array=True))


def _apply(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Call `function` under `sparse_jit`.

    Numbers are static, since `A > 1` and `A ** 2` are sparse only if the numbers are known.
    """
    leaves, tree = jax.tree.flatten((args, kwargs), containers.is_sparse)
    if function not in (*_KEEP_ZEROS, _select):
        leaves = list(map(_as_number, leaves))
    kinds = _ARRAYS if function in _KEEP_ZEROS else (jax.Array, np.ndarray)
    is_operand = [containers.is_sparse(x) or isinstance(x, kinds) for x in leaves]
    fixed: Any = tuple(
        None if m else (type(x), x, _sign(x)) for x, m in zip(leaves, is_operand, strict=True)
    )
    is_sparse = function in _PRODUCTS and all(map(containers.is_sparse, leaves))
    run = _compiled(function, tree, fixed, Kind.SPARSE if is_sparse else Kind.AUTO)
    try:
        return run(*(x for x, m in zip(leaves, is_operand, strict=True) if m))
    except (CapacityError, TooDenseError) as error:
        raise type(error)(f"{error} {_NO_OPTIONS}") from None


def _sign(x: Any) -> bool:
    """Return the sign bit of a float. Without it, 0.0 and -0.0 would be equal as cache keys."""
    return isinstance(x, (float, np.floating)) and bool(np.signbit(x))


def _as_number(x: Any) -> Any:
    if not isinstance(x, (jax.Array, np.ndarray)) or isinstance(x, jax.core.Tracer) or x.ndim:
        return x
    return x.item() if jax.typeof(x).weak_type else np.asarray(x)[()]


def _binary(function: Callable[..., Any], *, is_reflected: bool = False) -> Callable[..., Any]:
    def method(self: SparseArray, other: Any) -> Any:
        if not (isinstance(other, _ARRAYS) or containers.is_sparse(other)):
            return NotImplemented
        return _apply(function, other, self) if is_reflected else _apply(function, self, other)

    return method


def _method(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda self, *args, **kwargs: _apply(function, self, *args, **kwargs)


def _calling(name: str) -> Callable[..., Any]:
    return lambda array, *args, **kwargs: getattr(array, name)(*args, **kwargs)


def _select(array: Any, index: tuple[Any, ...]) -> Any:
    return array[tuple(slice(*x) if isinstance(x, list) else x for x in index)]


def _index(self: SparseArray, index: Any) -> Any:
    """Return `self[index]`.

    Positions are operands, so that reading another row does not recompile. Slices are static.
    """
    given = [np.asarray(x) if isinstance(x, (list, range)) else x for x in np.index_exp[index]]
    if any(map(containers.is_sparse, given)):
        raise ArgumentError("a sparse array cannot be an index. To mask, multiply: A * (A > 0).")
    spans = [np.ndim(x) if _is_mask(x) else x is not None and x is not ... for x in given]
    parts, axis = list[Any](), 0
    for part, span in zip(given, spans, strict=True):
        if isinstance(part, slice):
            bounds = part.start, part.stop, part.step
            parts.append([None if x is None else operator.index(x) for x in bounds])
        elif span:
            parts += _positions(part, axis, self.shape[axis : axis + span])
        else:
            parts.append(part)
        axis += self.ndim - sum(spans) if part is ... else span
    return _apply(_select, self, tuple(parts))


def _is_mask(part: Any) -> bool:
    return getattr(part, "dtype", None) == np.bool_


def _positions(part: Any, axis: int, sizes: tuple[int, ...]) -> list[Any]:
    """Return one part of an index as integer arrays. Check the range, since JAX would clamp."""
    if isinstance(part, jax.core.Tracer) or not sizes:
        return [part]
    part = np.asarray(part, None if np.size(part) else int)
    if _is_mask(part) and part.shape != sizes:
        raise IndexError(f"a mask of shape {part.shape} cannot index axes of sizes {sizes}")
    if _is_mask(part):
        return list(part.nonzero())
    if (outside := part[(part < -sizes[0]) | (part >= sizes[0])]).size:
        raise IndexError(f"index {outside[0]} is out of range for axis {axis} of size {sizes[0]}")
    return [part]


def _rows(self: SparseArray) -> Iterator[Any]:
    return (_index(self, n) for n in range(self.shape[0]))


def _ufunc(self: SparseArray, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
    """Apply a NumPy ufunc. NumPy's operators call this too, as in `x @ A`."""
    function = getattr(jnp, ufunc.__name__, None)
    (target, *others) = kwargs.pop("out", [None])
    if function is None or method != "__call__" or kwargs or others or containers.is_sparse(target):
        return NotImplemented
    result = _apply(function, *inputs)
    if target is not None:  # NumPy passes `out` for `x += A`.
        np.copyto(target, np.asarray(result))
    return result if target is None else target


def _members() -> Iterator[tuple[str, Any]]:
    yield from ((f"__{name}__", _binary(f)) for name, f in (_ARITHMETIC | _COMPARISONS).items())
    yield from ((f"__r{name}__", _binary(f, is_reflected=True)) for name, f in _ARITHMETIC.items())
    yield from ((f"__{name}__", _method(f)) for name, f in _UNARY.items())
    yield from ((name, property(_method(operator.attrgetter(name)))) for name in _PROPERTIES)
    yield from ((name, _method(_calling(name))) for name in _METHODS)
    yield from {"dot": _method(jnp.dot), "__getitem__": _index, "__iter__": _rows}.items()
    yield "__array_ufunc__", _ufunc
    # `aslinearoperator` needs these two. They return copies, since SciPy's solvers write into them.
    yield "matvec", lambda self, x: np.array(self @ x)
    yield "rmatvec", lambda self, x: np.array(np.conj(x).T @ self).conj().T


# The members are added here because they need `sparse_jit`, which itself imports the class.
for _name, _member in _members():
    setattr(SparseArray, _name, _member)
