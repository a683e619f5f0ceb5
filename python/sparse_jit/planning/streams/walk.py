"""The walk over a plan's equations that puts streams in place of its counted arrays."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import source_info_util
from jax.extend.core import Literal, jaxprs_in_params

from ...backend.custom_call import index_op_p, kernel_p
from ...backend.store import Held, Session
from ..state import Array, counts, remarks
from ..state.counts import count_p
from ..state.jaxprs import INLINED, bind, body_of, scan_counts, variables
from ..state.signature import split
from . import rules
from .remembering import remembered_p
from .stream import Frame, Stream, streams_in


def unsupported(equations: Iterable[Any], known: Iterable[str] = ()) -> Any:
    """Return the first equation that cannot work on streams, or None.

    `known` names the counts that come from outside.
    """
    known = set(known)
    for equation in filter(counts.names_of, equations):
        name, bodies = equation.primitive.name, list(jaxprs_in_params(equation.params))
        if equation.primitive is count_p:
            known.add(equation.params["name"])
        elif equation.primitive is counts.recount_p:
            continue
        elif name in INLINED or (name in _CONTROL and _can_loop(equation)):
            if found := next(filter(None, (unsupported(x.eqns, known) for x in bodies)), None):
                return found
        elif not counts.names_of(equation) <= known or not (
            name == counts.AS_NUMBER or rules.rule_for(equation)
        ):
            return equation
    return None


def _can_loop(equation: Any) -> bool:
    """Tell whether control flow can run on streams.

    A `scan` must have static sequences, and a `while` a scalar test.
    """
    if equation.primitive.name == "while":
        return not equation.params["cond_jaxpr"].out_avals[0].shape
    if equation.primitive.name != "scan":
        return True
    constants, carries, _ = scan_counts(equation.params, len(equation.invars))
    sequences = *equation.invars[constants + carries :], *equation.outvars[carries:]
    return not any(counts.has_counted_axis(atom.aval) for atom in sequences)


def needs_session(equation: Any) -> bool:
    return equation.primitive is remembered_p or bool(counts.names_of(equation))


def _is_held(frame: Frame, equation: Any) -> bool:
    """Tell whether `equation` is a custom call that must make a result in held memory."""
    is_call = equation.primitive in (kernel_p, index_op_p)
    return is_call and not frame.to_hold.isdisjoint(equation.outvars)


def in_session(run: Callable[[Frame], list[Any]]) -> list[Any]:
    with jax.enable_x64(True):  # Products of sizes may overflow 32 bits.
        frame = Frame(session := Session())
        try:
            return session.close([_unless_static(frame, result) for result in run(frame)])
        except BaseException:
            session.abandon()
            raise


def evaluate(
    frame: Frame | None,
    equations: Sequence[Any],
    known: Mapping[Any, Any],
    outputs: Sequence[Any],
    *,
    releases: bool = True,
) -> list[Any]:
    """Compute `outputs` from what is `known`. Without a frame, nothing may be counted or held."""
    known = dict(known)
    last_use = {x: at for at, each in enumerate(equations) for x in variables(each.invars)}
    last_use |= dict.fromkeys(variables(outputs), len(equations))
    live = {x: value for x, value in known.items() if isinstance(value, Stream)}

    def read(atom: Any) -> Any:
        return atom.val if isinstance(atom, Literal) else known[atom]

    for at, equation in enumerate(equations):
        origin, operands = equation.source_info, list(map(read, equation.invars))
        is_plain = frame is None or not (
            streams_in(operands) or needs_session(equation) or _is_held(frame, equation)
        )
        with source_info_util.user_context(origin.traceback, name_stack=origin.name_stack):
            results = bind(equation, operands) if is_plain else _step(frame, equation, operands)
        # What came in as an input stays, even if an equation makes it again on the way.
        made = {x: y for x, y in zip(equation.outvars, results, strict=True) if x not in known}
        known |= made
        if frame and releases and not is_plain:
            live |= {x: value for x, value in made.items() if isinstance(value, Stream)}
            live = {x: stream for x, stream in live.items() if last_use.get(x, at) > at}
            frame.keep_only(live.values())
    return list(map(read, outputs))


def _run(frame: Frame, body: Any, operands: Sequence[Any], *, releases: bool = True) -> list[Any]:
    jaxpr = getattr(body, "jaxpr", body)
    known = dict(zip(jaxpr.constvars, getattr(body, "consts", ()), strict=True))
    known |= zip(jaxpr.invars, operands, strict=True)
    return evaluate(frame, jaxpr.eqns, known, jaxpr.outvars, releases=releases)


def _step(frame: Any, equation: Any, operands: list[Any]) -> list[Any]:
    name, params = equation.primitive.name, equation.params
    if equation.primitive is count_p:
        frame.counts[params["name"]] = jnp.maximum(operands[0], 1).astype(np.int64)
        frame.likely[params["name"]] = params["likely"]
        frame.origins[params["name"]] = params["where"]
        return operands
    if equation.primitive is counts.recount_p:
        return [frame.renamed(operands[0], equation.outvars[0].aval)]
    if name == counts.AS_NUMBER:
        return [frame.value_of(params["dim"], equation.outvars[0].aval.dtype)]
    if name in INLINED:  # Only the caller knows which streams are still needed.
        return _run(frame, body_of(equation), operands, releases=False)
    if name in _CONTROL and _can_loop(equation):
        return _CONTROL[name](frame, equation, operands)
    if equation.primitive is remembered_p:
        return _remembered(frame, equation, operands)
    if equation.primitive is remarks.remark_p:
        return operands
    if equation.primitive not in (kernel_p, index_op_p):
        operands = [_unless_static(frame, operand) for operand in operands]
        if not counts.names_of(equation):
            return bind(equation, operands)
    rule = rules.rule_for(equation)
    assert rule is not None
    results = rule(frame, equation, *operands)
    return results if isinstance(results, list) else [results]


class _Crossing:
    """Values that leave a body of control flow. Streams leave in slots of the outer frame."""

    def __init__(self, frame: Frame, atoms: Sequence[Any]) -> None:
        self._session = frame.session
        self._streams = [Stream(x.aval) if counts.has_counted_axis(x.aval) else None for x in atoms]
        self._slots: list[Held] = list(map(frame.adopt, streams_in(self._streams)))

    def pack(self, frame: Frame, values: Sequence[Any]) -> list[Any]:
        """Move the streams among `values` into the slots, and return the other arrays."""
        pairs = list(zip(values, self._streams, strict=True))
        self._session.assign(self._slots, frame.hold([x for x, stream in pairs if stream]))
        return [_unless_static(frame, x) for x, stream in pairs if not stream]

    def leaving(self, frame: Frame, values: Sequence[Any]) -> tuple[Array, list[Any]]:
        """Pack `values`, release the arrays of `frame`, and return the token and the rest."""
        arrays = self.pack(frame, values)
        frame.keep_only(())
        return self._session.token, arrays

    def unpack(self, arrays: Sequence[Any]) -> list[Any]:
        rest = iter(arrays)
        return [stream or next(rest) for stream in self._streams]


def _unless_static(frame: Frame, value: Any) -> Any:
    """Copy a remembered array of static size out for XLA, and return any other value as it is."""
    is_static = isinstance(value, Stream) and not counts.has_counted_axis(value.aval)
    return frame.whole(value) if is_static else value


def _loop_constants(frame: Frame, body: Any, constants: Sequence[Any]) -> list[Any]:
    """Prepare a loop's constants, so that no iteration computes or copies any of them again."""
    frame.hold(streams_in(constants))
    pairs = zip(constants, body.jaxpr.invars, strict=False)
    return [
        x if _only_called(variable, body.jaxpr) else _unless_static(frame, x)
        for x, variable in pairs
    ]


def _only_called(variable: Any, jaxpr: Any) -> bool:
    """Tell whether only custom calls read `variable` in `jaxpr`."""
    readers = (x for x in jaxpr.eqns if variable in variables(x.invars))
    return all(_passes_to_calls(variable, reader) for reader in readers)


def _passes_to_calls(variable: Any, equation: Any) -> bool:
    """Tell whether `equation` is a custom call, or a loop where only such calls read `variable`."""
    if equation.primitive.name != "while" or not _can_loop(equation):
        return equation.primitive in (kernel_p, index_op_p)
    params, body = equation.params, equation.params["body_jaxpr"].jaxpr
    places = [n - params["cond_nconsts"] for n, x in enumerate(equation.invars) if x is variable]
    return all(
        0 <= n < params["body_nconsts"] and _only_called(body.invars[n], body) for n in places
    )


def _remembered(frame: Frame, equation: Any, operands: list[Any]) -> list[Any]:
    """Recall a conversion's results, or compute and remember them. All but scalars are held."""
    conversion, session = equation.params["conversion"], frame.session
    sources = [_unless_static(frame, operand) for operand in operands[: conversion.compared]]
    results = equation.outvars[:-1]
    streams = [Stream(x.aval if x.aval.shape else x.aval.update(shape=(1,))) for x in results]
    slots = list(map(frame.adopt, streams))

    def convert(token: Array) -> Array:
        inner = frame.inner(token)
        inner.to_hold = {x for x in results if x.aval.shape}
        known = {**conversion.constants, **dict(zip(equation.invars, operands, strict=True))}
        made = evaluate(inner, conversion.equations, known, results)
        session.assign(
            slots, inner.hold([x if isinstance(x, Stream) else inner.stored(x) for x in made])
        )
        session.remember(conversion.work, serial, sources, slots)
        inner.keep_only(())
        return session.token

    found, serial = session.recall(conversion.work, sources, slots)
    session.token = lax.cond(found, lambda token: token, convert, session.token)
    values = {
        x: y if x.aval.shape else frame.whole(y)[0] for x, y in zip(results, streams, strict=True)
    }
    for each in conversion.equations:
        if each.primitive is count_p and each.outvars[0] in values:
            _step(frame, each, [values[each.outvars[0]]])
    return [*values.values(), serial]


def _cond(frame: Frame, equation: Any, operands: list[Any]) -> list[Any]:
    results, index = _Crossing(frame, equation.outvars), _unless_static(frame, operands[0])

    def branch(body: Any) -> Callable[[Array], tuple[Array, list[Any]]]:
        def run(token: Array) -> tuple[Array, list[Any]]:
            inner = frame.inner(token)
            return results.leaving(inner, _run(inner, body, operands[1:]))

        return run

    branches = list(map(branch, equation.params["branches"]))
    frame.session.token, arrays = lax.switch(index, branches, frame.session.token)
    return results.unpack(arrays)


def _while(frame: Frame, equation: Any, operands: list[Any]) -> list[Any]:
    """Run a `while` on streams.

    Its test cannot pass the token on, so the test runs before the loop and after each iteration.
    """
    params, session = equation.params, frame.session
    sizes = params["cond_nconsts"], params["body_nconsts"], len(equation.outvars)
    for_test, for_body, initial = split(operands, sizes)
    for_test = _loop_constants(frame, params["cond_jaxpr"], for_test)
    for_body = _loop_constants(frame, params["body_jaxpr"], for_body)
    carries = _Crossing(frame, equation.outvars)

    def tested(token: Array, arrays: list[Any]) -> tuple[Array, Array, list[Any]]:
        inner = frame.inner(token)
        (goes_on,) = _run(inner, params["cond_jaxpr"], [*for_test, *carries.unpack(arrays)])
        inner.keep_only(())
        return goes_on, session.token, arrays

    def iteration(state: tuple[Array, Array, list[Any]]) -> tuple[Array, Array, list[Any]]:
        inner = frame.inner(state[1])
        results = _run(inner, params["body_jaxpr"], [*for_body, *carries.unpack(state[2])])
        return tested(*carries.leaving(inner, results))

    arrays = carries.pack(frame, initial)
    _, session.token, arrays = lax.while_loop(
        lambda x: x[0], iteration, tested(session.token, arrays)
    )
    return carries.unpack(arrays)


def _scan(frame: Frame, equation: Any, operands: list[Any]) -> list[Any]:
    params, session = equation.params, frame.session
    constants, initial, sequences = split(operands, scan_counts(params, len(operands)))
    constants = _loop_constants(frame, params["jaxpr"], constants)
    carries = _Crossing(frame, equation.outvars[: len(initial)])

    def iteration(state: tuple[Array, list[Any]], rows: list[Array]) -> tuple[Any, list[Array]]:
        inner = frame.inner(state[0])
        results = _run(inner, params["jaxpr"], [*constants, *carries.unpack(state[1]), *rows])
        stacked = [_unless_static(inner, x) for x in results[len(initial) :]]
        return carries.leaving(inner, results[: len(initial)]), stacked

    arrays, scanned = carries.pack(frame, initial), [_unless_static(frame, x) for x in sequences]
    options = {name: params[name] for name in ("length", "reverse", "unroll")}
    (session.token, arrays), stacked = lax.scan(
        iteration, (session.token, arrays), scanned, **options
    )
    return [*carries.unpack(arrays), *stacked]


_CONTROL = {"cond": _cond, "while": _while, "scan": _scan}
