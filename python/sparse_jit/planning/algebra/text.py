"""Normal forms and their orders as text."""

from __future__ import annotations

import collections
from collections.abc import Iterable
from typing import NamedTuple

from ..state.remarks import type_text
from ..values import Value
from .orders import Contraction
from .regrouping import Decision
from .structure import addition_in

_LETTERS = "ijklmnpqrstuvw"


class Described(NamedTuple):
    """A `Decision` in words. Unlike a `Decision`, this keeps no tracer alive."""

    site: str
    form: str
    factors: list[str]
    order: str
    verdict: str
    is_taken: bool

    def __str__(self) -> str:
        lines = [self.form, *self.factors, f"order: {self.order}", self.verdict]
        return f"// {self.site}\n" + "\n  ".join(lines) + "\n"


def described(decision: Decision) -> Described:
    form = decision.form
    names: dict[Value, str] = collections.defaultdict(lambda: f"x{len(names)}")
    numbers: dict[int, int] = collections.defaultdict(lambda: len(numbers))

    def indexed(labels: Iterable[int]) -> str:
        places = (divmod(numbers[label], len(_LETTERS)) for label in labels)
        return f"[{','.join(f'{_LETTERS[n]}{suffix or str()}' for suffix, n in places)}]"

    result = indexed(form.labels)
    factors = [f"{names[value]}{indexed(labels)}" for value, labels in form.factors]
    summed = [label for label in numbers if label not in form.labels]
    scale = [f"{form.coefficient:g}"] * (form.coefficient != 1 or not factors)
    product = f"sum{indexed(summed)} " * bool(summed) + " * ".join(scale + factors)
    texts: dict[Contraction, str] = {}
    for step in decision.order.steps() if decision.order else ():
        sign = " distributed over " if step.distributes and step.inputs[0].is_addition else " "
        inputs = [texts[x] for x in step.inputs[:: -1 if sign != " " else 1]]
        inputs = ["sum", *inputs] if len(inputs) == 1 else inputs
        texts[step] = f"({sign.join(inputs)})" if inputs else names[form.factors[step.factor].value]
    estimates = f"about {decision.cost:.2g} cycles, and {decision.as_written:.2g} as written"
    return Described(
        str(decision.site), f"y{result} = {product}",
        [f"{name}: {_kind(value)}" for value, name in names.items()],
        texts[decision.order] if decision.order else "none",
        f"{'regrouped' if decision.is_taken else 'left as it is'}: {estimates}", decision.is_taken,
    )  # fmt: skip


def _kind(value: Value) -> str:
    if addition := addition_in(value):
        return f"{type_text(value)}, a sum of {len(addition.terms)} terms"
    if value.work_per_column:
        return f"{type_text(value)}, an operator"
    entries = f"sparse, about {value.sparsity.likely:,.0f} entries"
    return f"{type_text(value)}, {entries if value.is_sparse else 'dense'}"
