"""Checking and timing the contestants of one case, in turns."""

from __future__ import annotations

import dataclasses
import gc
import random
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import scipy.sparse
from jax.experimental.sparse import BCOO, BCSR

from sparse_jit import SparseArray

# Sets a contestant up, and returns what to time. That returns the answer.
Setup = Callable[[], Callable[[], Any]]

_BURST_S = 0.02  # each turn repeats the call for about this long
_NAP_S, _MOST_NAPS = 0.003, 100
_SLOW_S = 0.5  # a contestant this slow gets few turns


class Unavailable(Exception):
    """A contestant cannot run this case, for the reason given."""


@dataclasses.dataclass
class Case:
    name: str
    contestants: dict[str, Setup]
    expected: Any
    facts: dict[str, Any] = dataclasses.field(default_factory=dict)  # flops, bytes, density, ...
    tolerance: float = 1e-3
    always_warms_up: bool = False  # also for calls that outlast a turn, up to a second


def comparable(answer: Any) -> Any:
    if isinstance(answer, BCSR):
        return scipy.sparse.csr_array(
            tuple(map(np.asarray, (answer.data, answer.indices, answer.indptr))), answer.shape
        )
    if isinstance(answer, BCOO):
        return scipy.sparse.csr_array(
            (np.asarray(answer.data), np.asarray(answer.indices).T), answer.shape
        )
    if isinstance(answer, SparseArray):
        return answer.to_scipy()
    if hasattr(answer, "to_comparable"):
        return answer.to_comparable()
    return answer if scipy.sparse.issparse(answer) else np.asarray(answer)


def _check(answer: Any, case: Case) -> None:
    got, want = comparable(answer), case.expected
    if got.shape != want.shape:
        raise Unavailable(f"wrong shape {got.shape}")
    if 0 in want.shape:
        return
    error, scale = abs(got - want).max(), abs(want).max()
    if not error <= case.tolerance * scale:
        raise Unavailable(f"wrong answer: off by {error:.3g} in {scale:.3g}")


def waited(function: Callable[..., Any], *arguments: Any) -> Callable[[], Any]:
    """A JAX call, waited for."""

    def call() -> Any:
        result = function(*arguments)
        is_one = hasattr(result, "block_until_ready")
        return result.block_until_ready() if is_one else jax.block_until_ready(result)

    return call


def _seconds(call: Callable[[], Any], repeats: int = 1) -> float:
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    return (time.perf_counter() - start) / repeats


def _wait_until_idle() -> None:
    """OpenMP's threads spin on after their work, on cores that the next contestant needs."""
    for _ in range(_MOST_NAPS):
        before = time.process_time()
        time.sleep(_NAP_S)
        if time.process_time() - before < _NAP_S / 10:
            return


def interval(samples: list[float]) -> list[float]:
    """The bootstrap 95% interval of the median."""
    draws = np.random.default_rng(0).choice(samples, (1000, len(samples)))
    return [float(x) for x in np.quantile(np.median(draws, 1), [0.025, 0.975])]


def run(case: Case, turns: int) -> dict[str, Any]:
    results: dict[str, Any] = {}
    ready = {}
    # Or one collection of all that earlier cases left would add a second to somebody's setup.
    gc.collect()
    gc.freeze()
    for name, setup in case.contestants.items():
        try:
            start = time.perf_counter()
            call = setup()
            answer = call()
            first = time.perf_counter() - start
            _check(answer, case)
            once = _seconds(call)
            once = min(once, _seconds(call, 3)) if once < _SLOW_S / 10 else once
        except Exception as error:  # any peer may be missing or broken; the table says so
            reason = str(error).strip().partition("\n")[0][:120]
            missing = isinstance(error, (ImportError, Unavailable))
            results[name] = {"failed": reason if missing else f"{type(error).__name__}: {reason}"}
            continue
        results[name] = {"setup": max(first - once, 0), "samples": []}
        ready[name] = call, once
    _wait_until_idle()
    shuffler = random.Random(0)  # whoever follows a slow contestant starts cold
    for turn in range(turns):
        for name, (call, once) in shuffler.sample(list(ready.items()), len(ready)):
            samples = results[name]["samples"]
            repeats = max(int(_BURST_S / min([once, *samples])), 1)
            if once < _SLOW_S or turn < 3:
                if repeats > 1 or (case.always_warms_up and once < 2 * _SLOW_S):
                    call()  # back into the caches
                samples.append(_seconds(call, repeats))
                _wait_until_idle()
    for name in ready:
        samples = results[name].pop("samples")
        results[name] |= {"seconds": float(np.median(samples)), "interval": interval(samples)}
    return {"name": case.name, **case.facts, "contestants": results}
