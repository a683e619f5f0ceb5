"""Random reductions of elementwise terms over a graph's edges and its nodes' features."""

import jax
import jax.numpy as jnp
import numpy as np

from random_programs import draw_sparse

UNARY = {"abs": abs, "neg": jnp.negative, "square": jnp.square, "relu": jax.nn.relu}
UNARY |= {"halved": lambda x: x / 2, "leaky": lambda x: jax.nn.leaky_relu(x, 0.25)}
UNARY |= {"nonzero": lambda x: x.astype(bool).astype(x.dtype)}
UNARY |= {"floor": jnp.floor, "positive": lambda x: (x > 0).astype(x.dtype)}
BINARY = {"add": jnp.add, "sub": jnp.subtract, "mul": jnp.multiply, "max": jnp.maximum}
BINARY |= {"either": lambda x, y: jnp.where((x < y) | (x == 1), x, 2 * y)}
MASKS = {
    "times": lambda a, term: a * term,
    "zero": lambda a, term: jnp.where(a != 0, term, 0),
    "low": lambda a, term: jnp.where(a > 0, term, -7),
    "shifted": lambda a, term: (a + 2) * term,
}
REDUCTIONS = {"sum": jnp.sum, "max": jnp.max, "min": jnp.min}


class TermProgram:
    """Over the axes of rows, columns, heads and features. Its numbers are small, and so exact."""

    def __init__(self, choose):
        rng = np.random.default_rng(choose.randrange(2**32))
        dtype = choose.choice(["float32", "float32", "float64"])
        features = choose.choice([2, 5, 16, 24, 37, 64, 150])
        shape = choose.randint(2, 6), choose.randint(2, 6), choose.choice([1, 1, 3]), features
        edges = [shape[:2], choose.choice([shape[:2], shape[:3]])]
        spans = [(0, 2, 3), (1, 2, 3), (1, 3), (0, 3), (3,), (2, 3), (0,), (1, 2), (0, 1), ()]
        spans = [(0, 2, 3), (1, 2, 3), *choose.sample(spans, 2)]
        shapes = [[size if n in span else 1 for n, size in enumerate(shape)] for span in spans]
        self.arguments = [draw_sparse(choose, rng, each, dtype) for each in edges]
        self.arguments += [rng.integers(-2, 3, each).astype(dtype) for each in shapes]
        self.shape, self.term = shape, self._draw(choose, choose.randint(1, 2))
        self.term = choose.choice(list(BINARY)), self.term, ("sub", 2, 3)
        self.mask, self.reduction = (
            choose.choice(list(MASKS)),
            choose.choice([*REDUCTIONS, "sum", "sum"]),
        )
        self.order = choose.choice([(0, 1, 2, 3), tuple(choose.sample(range(4), 4))])
        self.axes = choose.choice([(1,), (0,), (3,), (3,), (2, 3), (0, 1), (1, 3), (0, 1, 2, 3)])
        self.is_masked_last = min(self.axes) > 1 and choose.random() < 0.7

    def _draw(self, choose, depth):
        if depth == 0:
            return choose.choice([0, 1, 2, 2, 3, 3, 4, 5])
        if choose.random() < 0.3:
            return choose.choice(list(UNARY)), self._draw(choose, depth - 1)
        operands = self._draw(choose, depth - 1), self._draw(choose, choose.randrange(depth))
        return choose.choice(list(BINARY)), *operands

    def __call__(self, *arguments):
        leaves = [x.reshape(x.shape + (1,) * (4 - x.ndim)) for x in arguments]

        def evaluate(node):
            if isinstance(node, int):
                return leaves[node]
            return (UNARY | BINARY)[node[0]](*map(evaluate, node[1:]))

        def reduced(x):
            x = jnp.broadcast_to(x, self.shape).transpose(self.order)
            axes = [self.order.index(axis) for axis in self.axes]
            return REDUCTIONS[self.reduction](x, axes, keepdims=True).transpose(
                np.argsort(self.order)
            )

        if self.is_masked_last:
            return MASKS[self.mask](leaves[0], reduced(evaluate(self.term)))
        return reduced(MASKS[self.mask](leaves[0], evaluate(self.term)))

    def describe(self):
        return str(vars(self))
