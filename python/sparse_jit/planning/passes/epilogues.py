"""Moving the cheap arithmetic after a product, such as a bias and a ReLU, into its kernel.

That saves XLA a pass over the result, and often leaves it nothing to do at all. It is done on the
finished plan, where every use of a product is known.
"""

from __future__ import annotations

import dataclasses
import heapq
import math
from typing import Any

import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal, Var

from ...backend.arithmetic import CHEAP, Epilogue, Operation, Reach
from ...backend.custom_call import kernel_p
from ..costs import thresholds
from ..rules.table import Family, primitives_of
from ..state.jaxprs import variables, without_dead_code
from .dataflow import Dataflow, keeps_every_byte


def fused(program: Any) -> Any:
    """Fuse epilogues in a jaxpr, closed or not, and in the bodies of its control flow.

    The equations that are replaced are left as dead code.
    """
    if (jaxpr := getattr(program, "jaxpr", program)) is not program:
        inner = fused(jaxpr)
        return program if inner is jaxpr else ClosedJaxpr(inner, program.consts)
    equations = [_fused_within(equation) for equation in jaxpr.eqns]
    flow, taken = Dataflow(equations, jaxpr.outvars), set[int]()
    for start in [at for at, each in enumerate(equations) if _takes_epilogue(each)]:
        if chain := _Chain(flow, start, taken).longest():
            taken.update(chain)
            equations[chain[-1]] = _joined(flow, start, chain)
    equations = [_without_reshapes(flow, x) if x.primitive is kernel_p else x for x in equations]
    is_same = all(new is old for new, old in zip(equations, jaxpr.eqns, strict=True))
    return jaxpr if is_same else jaxpr.replace(eqns=equations)


def _without_reshapes(flow: Dataflow, kernel: Any) -> Any:
    """Make `kernel` read its operands from before any reshapes.

    A kernel reads flat buffers, and the memory check would count a reshaped one as another array.
    """
    return kernel.replace(invars=list(map(flow.before_reshapes, kernel.invars)))


def _fused_within(equation: Any) -> Any:
    changed = {}
    for name, old in equation.params.items():
        parts = old if isinstance(old, tuple) else (old,)
        if parts and all(isinstance(part, (Jaxpr, ClosedJaxpr)) for part in parts):
            new = tuple(map(fused, parts))
            # JAX leaves dead code in a `while`, and a token would keep that code alive.
            if name == "body_jaxpr":
                new = tuple(map(without_dead_code, new))
            if any(a is not b for a, b in zip(new, parts, strict=True)):
                changed[name] = new if isinstance(old, tuple) else new[0]
    return equation.replace(params=equation.params | changed) if changed else equation


def _takes_epilogue(equation: Any) -> bool:
    """Tell whether `equation` is a kernel that takes an epilogue, or a `cond` among such kernels.

    Such a `cond` arises where a pattern is checked at run time.
    """
    if equation.primitive is kernel_p:
        return bool(equation.params["kernel"].takes_epilogue)
    if equation.primitive.name != "cond" or len(equation.outvars) != 1:
        return False
    if equation.effects:
        return False  # A `cond` with effects could be neither moved nor left dead.
    return all(
        x.eqns and x.eqns[-1].outvars == list(x.outvars) and _takes_epilogue(x.eqns[-1])
        for x in (branch.jaxpr for branch in equation.params["branches"])
    )


class _Chain:
    """The equations that follow from the kernel at `start`, and that the kernel could take over."""

    def __init__(self, flow: Dataflow, start: int, taken: set[int]) -> None:
        self.flow, self.kernel, self.taken = flow, flow.equations[start], taken
        (self.product,) = self.kernel.outvars
        self.needs = {self.product: frozenset[int]()}  # the equations that lead to each variable

    def longest(self) -> list[int]:
        best, waiting = frozenset[int](), sorted(self.flow.readers[self.product])
        while waiting and len(self.needs) <= thresholds.EPILOGUE_EQUATIONS:
            at = heapq.heappop(waiting)
            if at == self.flow.end or at in self.taken or not self._fits(self.flow.equations[at]):
                continue
            equation = self.flow.equations[at]
            (result,), inputs = equation.outvars, variables(equation.invars)
            self.needs[result] = frozenset([at]).union(*(self.needs.get(x, ()) for x in inputs))
            for reader in self.flow.readers[result] - set(waiting):
                heapq.heappush(waiting, reader)
            if not keeps_every_byte(equation) and self._may_end_at(result):
                best = self.needs[result]
        return sorted(best)

    def _fits(self, equation: Any) -> bool:
        if keeps_every_byte(equation):
            return not isinstance(equation.invars[0], Literal) and equation.invars[0] in self.needs
        aval = equation.outvars[0].aval if equation.primitive.name in CHEAP else None
        if aval is None or aval.size != self.product.aval.size:
            return False
        others = [x for x in equation.invars if isinstance(x, Literal) or x not in self.needs]
        return aval.dtype in (self.product.aval.dtype, bool) and all(
            self._can_read(x, aval.shape) for x in others
        )

    def _can_read(self, atom: Any, shape: tuple[int, ...]) -> bool:
        """Tell whether an epilogue can read `atom`.

        Along a row of the result, the operand must stay the same or advance element by element.
        """
        source, reach = _reach(self.flow, atom, shape)
        if reach is None or atom.aval.dtype != self.product.aval.dtype:
            return False
        row = self.product.aval.shape[-1]
        if reach == Reach(1, 0) and not self._is_stored(source):
            return False
        is_constant = reach.period == 1 or reach.repeats % row == 0
        return is_constant or (reach.repeats == 1 and reach.period % row == 0)

    def _may_end_at(self, result: Any) -> bool:
        chain = self.needs[result]
        equations = [self.flow.equations[at] for at in sorted(chain)]
        within = [self.product, *(each.outvars[0] for each in equations[:-1])]
        return (
            result.aval.dtype == self.product.aval.dtype
            and all(self.flow.readers[x] <= chain for x in within)
            and len(_operands(self.flow, self.product, equations)) <= thresholds.EPILOGUE_OPERANDS
            and self._is_needed_whole(result)
        )

    def _is_stored(self, atom: Any) -> bool:
        maker = self.flow.maker(atom)
        is_fused = maker is not None and (
            _is_elementwise(maker) or maker.primitive.name == "gather"
        )
        return not is_fused or self._is_needed_whole(atom)

    def _is_needed_whole(self, variable: Any) -> bool:
        """Tell whether `variable` is an output, or has a reader that is not elementwise.

        Otherwise XLA computes the variable within its readers, in a pass that XLA makes anyway.
        """
        for at in self.flow.readers[variable]:
            reader = self.flow.equations[at] if at < self.flow.end else None
            if reader is not None and keeps_every_byte(reader):
                if self._is_needed_whole(reader.outvars[0]):
                    return True
            elif reader is None or not _is_elementwise(reader):
                return True
        return False


def _is_elementwise(equation: Any) -> bool:
    return equation.primitive.name in primitives_of(Family.ELEMENTWISE)


def _reach(flow: Dataflow, atom: Any, shape: tuple[int, ...]) -> tuple[Any, Reach | None]:
    """Return the array that `atom` repeats, and the `Reach` that says how.

    The reach is None unless the array runs along neighbouring axes.
    """
    source, axes = flow.before_broadcasts(atom)
    if not axes:
        return source, Reach(1, 1)
    size, repeats = source.aval.size, math.prod(shape[axes[-1] + 1 :])
    if math.prod(shape[axes[0] : axes[-1] + 1]) != size:
        return source, None
    return source, Reach(repeats, size if size * repeats < math.prod(shape) else 0)


def _operands(flow: Dataflow, product: Any, equations: list[Any]) -> list[tuple[Any, Any]]:
    """Return the variables that `equations` read from outside, each with its reach."""
    internal = {product, *(each.outvars[0] for each in equations)}
    found = (
        _reach(flow, x, each.outvars[0].aval.shape)
        for each in equations
        if not keeps_every_byte(each)
        for x in variables(each.invars)
        if x not in internal
    )
    return list(dict.fromkeys(x for x in found if not isinstance(x[0], Literal)))


def _joined(flow: Dataflow, start: int, chain: list[int]) -> Any:
    """Return the kernel at `start` with `chain` as its epilogue, giving the chain's last result."""
    kernel, equations = flow.equations[start], [flow.equations[at] for at in chain]
    (product,), (result,) = kernel.outvars, equations[-1].outvars
    operands, places = _operands(flow, product, equations), {product: 0}
    operations: list[Operation] = []

    def place(atom: Any, shape: tuple[int, ...]) -> int | str:
        if not isinstance(atom, Literal) and atom in places:
            return places[atom]
        source, reach = _reach(flow, atom, shape)
        if isinstance(source, Literal):
            return float(np.asarray(source.val, product.aval.dtype)).hex()
        return 1 + operands.index((source, reach))

    for equation in equations:
        (made,) = equation.outvars
        if keeps_every_byte(equation):
            places[made] = places[equation.invars[0]]
            continue
        inputs = tuple(place(x, made.aval.shape) for x in equation.invars)
        operations.append(Operation(equation.primitive, tuple(equation.params.items()), inputs))
        places[made] = len(operands) + len(operations)

    epilogue = Epilogue(product.aval.dtype, tuple(operations), tuple(x for _, x in operands))
    return _with_epilogue(kernel, epilogue, [x for x, _ in operands], result)


def _with_epilogue(equation: Any, epilogue: Epilogue, operands: list[Any], result: Any) -> Any:
    def in_branch(branch: Any) -> Any:
        *others, last = branch.jaxpr.eqns
        *extra_inputs, made = (Var(x.aval) for x in (*operands, result))
        equations = [*others, _with_epilogue(last, epilogue, extra_inputs, made)]
        inputs = [*branch.jaxpr.invars, *extra_inputs]
        jaxpr = branch.jaxpr.replace(invars=inputs, eqns=equations, outvars=[made])
        return ClosedJaxpr(jaxpr, branch.consts)

    params = dict(equation.params)
    if equation.primitive is kernel_p:
        params["kernel"] = dataclasses.replace(params["kernel"], epilogue=epilogue)
        params["results"] = ((result.aval.shape, result.aval.dtype),)
        params["where"] += f", then {epilogue}"
    else:
        params["branches"] = tuple(map(in_branch, params["branches"]))
    return equation.replace(invars=[*equation.invars, *operands], outvars=[result], params=params)
