"""Random sparse arrays and programs, for the differential test.

`choose` is a `random.Random`, which Hypothesis controls. Values are small multiples of a half,
so sums of them are exact and comparisons do not depend on their order.
"""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.sparse import BCOO, BCSR

from sparse_jit import asarray

DTYPES = ["float32"] * 6 + ["float64", "complex64", "int32", "int8", "uint8", "int64", "bool"]
DTYPES += ["float16", "bfloat16", "uint16", "complex128"]
INDEX_DTYPES = ["int32"] * 4 + ["int64", "int8", "uint8", "int16", "uint32"]


def numbers(rng, shape, dtype):
    dtype = jnp.dtype(dtype)
    if dtype.kind == "b":
        return rng.random(shape) < 0.8
    if dtype.kind in "iu":
        return rng.integers(-3 * (dtype.kind == "i"), 4, shape).astype(dtype)
    halves = rng.integers(-4, 5, shape) / 2
    return (halves + 1j * rng.integers(-2, 3, shape) if dtype.kind == "c" else halves).astype(dtype)


def draw_sparse(choose, rng, shape, dtype, entries=12, index_dtypes=INDEX_DTYPES):
    """Any order, with duplicates, padding, negative indices and broadcast batches."""
    rank, index_dtype = len(shape), np.dtype(choose.choice(index_dtypes))
    kind = choose.choice(["bcoo", "bcoo", "bcsr", "ours"])
    n_sparse = 2 if kind == "bcsr" and rank > 1 else choose.choice([rank] * 3 + [*range(rank + 1)])
    n_batch = choose.randint(0, rank - n_sparse)
    batch, extents = shape[:n_batch], shape[n_batch : n_batch + n_sparse]
    nse = choose.choice([0, 1, 3, 6, 6, 12, 12])
    if entries > 12:  # in all
        nse = max(entries * math.prod(extents) // max(math.prod(shape), 1), 1)
    data = jnp.asarray(numbers(rng, (*batch, nse, *shape[n_batch + n_sparse :]), dtype))
    index_batch = tuple(min(n, 1) if choose.random() < 0.2 else n for n in batch)
    index = np.zeros((*index_batch, nse, n_sparse), index_dtype)
    for axis, extent in enumerate(extents):
        low = -extent if index_dtype.kind == "i" and choose.random() < 0.3 else 0
        index[..., axis] = rng.integers(low, extent + 1, index.shape[:-1])
    if kind == "bcsr" and rank > 1:
        positions = np.sort(rng.integers(0, nse + 1, (*index_batch, extents[0] + 1)))
        positions[..., 0] = 0
        buffers = data, jnp.asarray(index[..., 1]), jnp.asarray(positions, index_dtype)
        return BCSR(buffers, shape=shape)
    lies = choose.random() < 0.2
    array = BCOO((data, jnp.asarray(index)), shape=shape, indices_sorted=lies, unique_indices=lies)
    if kind != "ours":
        return array
    format = choose.choice(["coo", "csf"] + ["csr", "csc", "dcsr", "bsr"] * (rank > 1))
    block = tuple(2 - n % 2 for n in shape[-2:]) if format == "bsr" else None
    return asarray(array, format, block=block)


def dense_of(array):
    """By NumPy alone, from the buffers."""
    if isinstance(array, BCSR):
        count_up_to = np.vectorize(
            lambda positions: np.searchsorted(positions, np.arange(array.nse), "right"),
            signature="(p)->(e)",
        )
        batch = array.indptr.shape[:-1]
        rows = count_up_to(array.indptr) - 1 if all(batch) else np.zeros((*batch, array.nse), int)
        index = np.stack(np.broadcast_arrays(rows, np.asarray(array.indices)), -1)
    elif isinstance(array, BCOO):
        index = np.asarray(array.indices)
    elif hasattr(array, "to_bcoo"):
        return dense_of(array.to_bcoo())
    else:
        return np.asarray(array)
    n_batch, n_sparse = index.ndim - 2, index.shape[-1]
    batch, extents = array.shape[:n_batch], np.array(array.shape[n_batch : n_batch + n_sparse])
    index = np.broadcast_to(index, (*batch, *index.shape[-2:])).astype(np.int64)
    data = np.broadcast_to(array.data, (*batch, *array.data.shape[n_batch:]))
    dense = np.zeros(array.shape, array.dtype)
    is_inside = ((index >= -extents) & (index < extents)).all(-1)
    where = (*np.nonzero(is_inside)[:-1], *index[is_inside].T)
    if where:
        np.add.at(dense, where, data[is_inside])
    else:
        dense += data.sum(0, dense.dtype)
    return dense


def assert_same(got, want, program):
    got, want = dense_of(got), np.asarray(want)
    assert (got.shape, got.dtype) == (want.shape, want.dtype), program.describe()
    if want.dtype.kind in "iub":
        assert np.array_equal(got, want), f"{got} != {want} for {program.describe()}"
        return
    tolerance = max(2e-5, 4 * float(jnp.finfo(want.dtype).eps))
    got, want = got.astype(complex), want.astype(complex)
    scale = np.abs(want[np.isfinite(want)]).max(initial=1)
    is_close = np.allclose(got, want, tolerance, tolerance * scale, equal_nan=True)
    assert is_close, f"{got} != {want} for {program.describe()}"


def is_real(x):
    return x.dtype.kind != "c"


def as_float(x):
    return x if jnp.issubdtype(x.dtype, jnp.inexact) else x.astype("float32")


UNARY = [
    abs, jnp.square, jnp.conj, jnp.real, jnp.imag, jnp.sign, jnp.negative, jnp.logical_not,
    lambda x: x * 2, lambda x: x + 1, lambda x: x / 2, lambda x: x != 0, lambda x: x == 0,
    lambda x: x > 1, lambda x: x**3, lambda x: jnp.clip(x, -1, 1), jax.nn.relu, jnp.floor,
    lambda x: jnp.where(x != 0, x + 1, 0), lambda x: x.real.astype("float32"),
    lambda x: x.astype(bool), lambda x: x.astype("complex64"), jnp.tril, lambda x: jnp.triu(x, 1),
    jnp.diagonal, lambda x: jnp.diagonal(x, -1), jnp.trace, jnp.ravel, jnp.squeeze,
    lambda x: x + 2 * jnp.eye(*x.shape[-2:], dtype=x.dtype), lambda x: jnp.stack(list(x[:5])[::-1]),
    lambda x: x - x.max(-1, keepdims=True), lambda x: jnp.tile(x, 2), lambda x: jnp.cumsum(x, 0),
    lambda x: jnp.sort(x)[..., -1], lambda x: jnp.argsort(x + 0, 0)[:2], jnp.median,
    lambda x: lax.top_k(x + 0, 2)[0], lambda x: lax.top_k(abs(x), 2)[1],
    lambda x: lax.cummax(x, 0)[-1],
    lambda x: jnp.argwhere(x, size=7, fill_value=-1), lambda x: jnp.isin(x, jnp.array([0, 1, 2])),
    lambda x: jnp.bincount(x.real.astype(int).ravel(), length=3), lambda x: jnp.nanmedian(x, 0),
    lambda x: jnp.histogram(x, jnp.array([-1, 0.25, 2]))[0], lambda x: jnp.kron(x, x),
    lambda x: jnp.digitize(x.real, jnp.array([-1, 0.25])), lambda x: jnp.polyval(jnp.arange(3), x),
    lambda x: jnp.select([x.real > 1, x.real < 0], [x, 2 * x]), lambda x: jnp.diag(x.sum(0)),
    lambda x: jnp.choose((x != 0).astype(int), [x + 1, x], mode="clip"),
    lambda x: jnp.piecewise(x, [x.real > 0], [lambda y: y + 1, abs]),
    lambda x: jnp.interp(x.real, jnp.array([-2.0, 0, 2]), jnp.array([1.0, 0, 3])),
    # An empty segment is -inf, and the contract leaves `0 * inf` open.
    lambda x: jnp.nan_to_num(jax.ops.segment_max(x, jnp.arange(len(x)) // 2, len(x)), neginf=-3),
    lambda x: x.at[jnp.array([0, 1, 0])].multiply(2), lambda x: x.at[:1].min(x[-1:] - 1),
    lambda x: lax.reduce_window(x, 0, lax.add, (2,) * x.ndim, (1,) * x.ndim, "SAME"),
    lambda x: lax.reduce_window(x * 1.0, -np.inf, lax.max, (2,) * x.ndim, (2,) * x.ndim, "SAME"),
    lambda x: x * (abs(jnp.arange(x.shape[-2])[:, None] - jnp.arange(x.shape[-1])) < 2),
    lambda x: jax.nn.one_hot(jnp.arange(len(x)) // 2, 20, dtype=x.dtype).T @ x,
    lambda x: (x[..., None] * (x[..., None] + jnp.arange(4) @ jnp.eye(4, k=1))).sum(-2),
    lambda x: x @ jnp.swapaxes(x, -1, -2), lambda x: jnp.swapaxes(x, -1, -2) @ x,
]  # fmt: skip
INEXACT_UNARY = [
    jnp.tanh, jnp.sin, jnp.cos, jnp.mean, lambda x: jnp.var(x, -1), jnp.linalg.norm,
    lambda x: jnp.exp(jnp.tanh(x.real)), lambda x: jax.nn.softmax(x, where=x != 0),
    lambda x: jax.nn.softmax(jnp.where(x != 0, x, -9e15)),
]  # fmt: skip
BINARY = [
    jnp.add, jnp.add, jnp.subtract, jnp.multiply, jnp.multiply, jnp.maximum, jnp.minimum, jnp.less,
    jnp.equal, jnp.logical_and, jnp.logical_or, jnp.logical_xor,
    lambda x, y: jnp.where(x != 0, y, 0), lambda x, y: jnp.where(y != 0, x, y),
    lambda x, y: jnp.where(y != 0, 0, x), lambda x, y: x / jnp.where(y != 0, 2, 4),
]  # fmt: skip
REDUCTIONS = [jnp.sum] * 3 + [jnp.max, jnp.min, jnp.any, jnp.all, jnp.count_nonzero]


class Program:
    """Arguments, and steps that each add one value to a list that begins with the arguments."""

    def __init__(self, choose, dtype=None):
        self.choose, self.rng = choose, np.random.default_rng(choose.randrange(2**32))
        self.dtype = dtype or choose.choice(DTYPES)
        self.arguments, self.steps, self.text = [], [], []
        self.last = self.operand(self.draw_shape(), sparse=True)
        self.values = [self.last]
        wanted = choose.randint(1, 5)
        for _ in range(4 * wanted):
            if len(self.steps) < wanted:
                self.try_step()
        if choose.random() < 0.3 and self.last.aval.dtype.itemsize > 2:
            self.try_step(lambda x: (choose.choice(INEXACT_UNARY), []))  # it rounds, so it is last

    most_elements = 2000

    def draw_shape(self):
        sizes, rank = [1, 2, 3, 3, 4, 4, 5] * 5 + [0], self.choose.choice([1, 2, 2, 2, 2, 3, 3, 4])
        return tuple(self.choose.choice(sizes) for _ in range(rank))

    def draw_sparse(self, shape):
        return draw_sparse(self.choose, self.rng, shape, self.dtype)

    def operand(self, shape, sparse=None):
        same = [v for v in self.values if v.aval.shape == shape] if sparse is None else []
        if same and self.choose.random() < 0.3:
            return self.choose.choice(same)
        if shape and (sparse or (sparse is None and self.choose.random() < 0.6)):
            array = self.draw_sparse(shape)
        else:
            array = jnp.asarray(numbers(self.rng, shape, self.dtype))
        return self.argument(array)

    def argument(self, array):
        self.arguments.append(array)
        aval = jax.ShapeDtypeStruct(array.shape, array.dtype)
        return Reference("arguments", len(self.arguments) - 1, aval)

    def try_step(self, maker=None):
        maker = maker or getattr(self, self.choose.choice(self.MAKERS))
        count = len(self.arguments)
        try:
            function, others = maker(self.last.aval)
            operands = [self.last, *others]
            aval = jax.eval_shape(function, *(x.aval for x in operands))
        except (TypeError, ValueError, IndexError, ZeroDivisionError, NotImplementedError):
            aval = None  # JAX refuses the dense program too
        is_exact = aval is not None and (aval.dtype.itemsize > 2 or aval.dtype.kind in "iub")
        if aval is None or aval.size > self.most_elements or (self.steps and not is_exact):
            del self.arguments[count:]
            return
        self.steps.append((function, operands))
        self.last = Reference("results", len(self.steps) - 1, aval)
        self.values.append(self.last)

    def __call__(self, *arguments):
        lists = {"arguments": arguments, "results": []}
        for function, operands in self.steps:
            lists["results"].append(function(*(lists[x.where][x.number] for x in operands)))
        return lists[self.last.where][self.last.number]

    def describe(self):
        shapes = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in self.arguments]
        return f"{self.arguments}\n{jax.make_jaxpr(self)(*shapes)}"

    MAKERS = ["unary"] * 3 + ["binary"] * 4 + ["product"] * 3 + ["reduce"] * 2 + ["index"] * 2
    MAKERS += ["transpose", "reshape", "window", "pad", "join", "update", "control", "convolve"]

    def unary(self, x):
        return self.choose.choice(UNARY), []

    def binary(self, x):
        shape = tuple(1 if self.choose.random() < 0.15 else n for n in x.shape)
        shape = self.choose.choice([shape] * 5 + [shape[1:], (2, *shape), ()])
        function = self.choose.choice(BINARY)
        swapped = self.choose.random() < 0.5
        return (lambda a, b: function(b, a) if swapped else function(a, b)), [self.operand(shape)]

    def product(self, x):
        roles = [self.choose.choice("ssbff") for _ in x.shape]
        own = "abcdefgh"[: x.ndim]
        sizes = dict(zip(own, x.shape, strict=True)) | {"y": 3, "z": self.choose.choice([1, 2, 19])}
        extra = self.choose.choice(["", "z", "z", "yz"])
        other = [n for n, role in zip(own, roles, strict=True) if role != "f"] + list(extra)
        result = [n for n, role in zip(own, roles, strict=True) if role != "s"] + list(extra)
        self.choose.shuffle(other)
        self.choose.shuffle(result)
        spec = f"{own},{''.join(other)}->{''.join(result)}"
        return lambda a, b: jnp.einsum(spec, a, b), [self.operand(tuple(sizes[n] for n in other))]

    def reduce(self, x):
        axes = tuple(n for n in range(x.ndim) if self.choose.random() < 0.6)
        function, keep = self.choose.choice(REDUCTIONS), self.choose.random() < 0.3
        if self.choose.random() < 0.25 and is_real(x):
            function = self.choose.choice([jnp.argmax, jnp.argmin])
            axes = self.choose.choice([None, *range(x.ndim)])
        elif self.choose.random() < 0.1:
            return lambda a: jnp.prod(jnp.sign(a.real) + 2 * (a == 0), axes[:1]), []
        return lambda a: function(a, axes, keepdims=keep), []

    def transpose(self, x):
        order = self.choose.sample(range(x.ndim), x.ndim)
        flipped = self.choose.choice([(), (), (0,)])
        return lambda a: jnp.flip(a.transpose(order), flipped), []

    def reshape(self, x):
        shape = self.choose.choice([(-1, 2), (3, -1), (2, -1, 2), (1, *x.shape), x.shape[::-1]])
        return lambda a: a.reshape(shape), []

    def window(self, x):
        if self.choose.random() < 0.5:
            steps = [1, 1, 2, -1]
            parts = tuple(
                slice(self.choose.choice([None, 1]), None, self.choose.choice(steps))
                for _ in x.shape
            )
            return lambda a: a[parts], []
        sizes = [self.choose.randint(min(n, 1), n) for n in x.shape]
        starts = self.argument(jnp.asarray(self.rng.integers(-1, 5, x.ndim)))
        return lambda a, at: lax.dynamic_slice(a, list(at), sizes), [starts]

    def pad(self, x):
        config = [
            tuple(self.choose.choice([0, 0, 1, 2, low]) for low in (-1, -1, 0)) for _ in x.shape
        ]
        outside = self.choose.choice([0, 0, 1])
        return lambda a: lax.pad(a, jnp.asarray(outside, a.dtype), config), []

    def join(self, x):
        axis, function = (
            self.choose.randrange(x.ndim),
            self.choose.choice([jnp.concatenate, jnp.stack]),
        )
        if self.choose.random() < 0.2:
            return lambda a: jnp.split(a, [1], axis)[1], []
        return lambda a, b: function([a, b], axis), [self.operand(x.shape)]

    def _indexer(self, x, unique):
        """Slices, scalars, vectors that pair up, or vectors that cross."""
        crosses, parts, arrays = self.choose.random() < 0.4, [], []
        for extent in x.shape[: self.choose.randint(1, x.ndim)]:
            kind = self.choose.choice(["all", "scalar", "vector", "vector"])
            parts.append(kind)
            if kind != "all":
                shape = () if kind == "scalar" else (2,) + (1,) * len(arrays) * crosses
                found = self.rng.choice(extent, shape, replace=not unique) - extent * (
                    self.choose.random() < 0.2
                )
                arrays.append(self.argument(jnp.asarray(found)))

        def indexer(given):
            given = iter(given)
            return tuple(slice(None) if kind == "all" else next(given) for kind in parts)

        return indexer, arrays

    def index(self, x):
        if self.choose.random() < 0.3:
            axis, mode = self.choose.randrange(x.ndim), self.choose.choice(["clip", "fill"])
            at = self.argument(jnp.asarray(self.rng.integers(-1, 6, 3)))
            return lambda a, n: jnp.take(a, n, axis, mode=mode, fill_value=0), [at]
        indexer, arrays = self._indexer(x, unique=False)
        return lambda a, *at: a[indexer(at)], arrays

    def update(self, x):
        method = self.choose.choice(["set", "add"])
        indexer, arrays = self._indexer(x, unique=method == "set")
        if self.choose.random() < 0.4:
            scalar = self.choose.choice([0, 0, 1])
            return lambda a, *at: getattr(a.at[indexer(at)], method)(
                jnp.asarray(scalar, a.dtype)
            ), arrays
        shape = jax.eval_shape(lambda a, *at: a[indexer(at)], x, *(n.aval for n in arrays)).shape

        def function(a, new, *at):
            return getattr(a.at[indexer(at)], method)(new.real.astype(a.dtype))

        return function, [self.operand(shape), *arrays]

    def convolve(self, x):
        if x.ndim < 2:
            raise ValueError
        stride, padding = self.choose.randint(1, 2), self.choose.choice(["SAME", "VALID"])
        space = x.ndim - 1

        def function(a, w):
            a, w = (as_float(v.real).astype("float32") for v in (a[None], w))
            return lax.conv_general_dilated(a, w, [stride] * space, padding)

        return function, [self.operand((2, x.shape[0], *[2] * space))]

    def control(self, x):
        step = self.choose.choice(
            [lambda c, b: c + b, lambda c, b: c * b, lambda c, b: jnp.roll(c, 1, 0) + b]
        )
        flag = self.argument(jnp.asarray(self.choose.random() < 0.5))

        def turn(c, b):
            return step(c, b.real.astype(c.dtype))

        forms = [
            lambda a, b, p: lax.cond(p, turn, lambda c, _: c, a, b),
            lambda a, b, p: lax.fori_loop(0, 2, lambda _, c: turn(c, b), a),
            lambda a, b, p: lax.scan(lambda c, _: (turn(c, b), c), a, length=2)[1],
            lambda a, b, p: lax.scan(lambda c, x: (turn(c, x), None), jnp.zeros_like(a[0]), b * a)[
                0
            ],
            lambda a, b, p: jax.vmap(turn)(a, b),
        ]
        if self.dtype != "float32" or not self.differentiable:
            forms.append(lambda a, b, p: lax.fori_loop(0, 1 + p, lambda _, c: turn(c, b), a))
        return self.choose.choice(forms), [self.operand(x.shape), flag]

    differentiable = False


class DifferentiableProgram(Program):
    differentiable = True

    def __init__(self, choose):
        super().__init__(choose, "float32")


class LargeProgram(Program):
    """In dtypes that keep its longer sums exact."""

    most_elements = 2_000_000

    def __init__(self, choose):
        super().__init__(choose, choose.choice(["float64", "float64", "int32", "complex128"]))

    def draw_shape(self):
        height, width = self.choose.randint(130, 500), self.choose.randint(130, 500)
        shapes = [(height, width), (height, height), (3, height, width), (height, width, 4)]
        return self.choose.choice(shapes)

    def draw_sparse(self, shape):
        entries = max(int(math.prod(shape) * self.choose.choice([0.003, 0.03, 0.3])), 13)
        return draw_sparse(self.choose, self.rng, shape, self.dtype, entries, ["int32", "int64"])


@dataclasses.dataclass(frozen=True)
class Reference:
    where: str
    number: int
    aval: jax.ShapeDtypeStruct
