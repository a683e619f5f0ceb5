"""Make a kernel's result a dense destination argument.

Before:  func @k(%a) { %y = generic ins(%a) outs(fill(0, empty)) : tensor<8x8xf32, #csr> }
After:   func @k(%a, %out) {sparse_jit.initial = 0} { generic ins(%a) outs(%out) }

The sparsifier then emits a plain load and store wherever the result has an entry, and
`bind-buffers` decides what those mean. So a sparse result needs none of upstream's growing
buffers, and can be assembled by several threads. A kernel must be one generic by now.
"""

from collections import Counter

from mlir import ir

from ..support import attributes, irtools
from ..support.diagnostics import PassError
from ..support.generic import Generic


def run(module: ir.Operation) -> None:
    for function in irtools.kernels(module):
        if attributes.INITIAL in function.attributes:
            continue
        kind = function.attributes[attributes.RESULT].value
        if kind not in list(attributes.Result):
            raise PassError.at(function.location, f"unknown kind of result '{kind}'")
        generic = the_generic(function.operation)
        inputs = list(function.arguments)
        if not irtools.is_sparse(inputs[0]) or Counter(generic.operands[:-1]) != Counter(inputs):
            message = "a kernel's operands must be its arguments, the first of them sparse"
            raise PassError.at(function.location, message)
        type = generic.operands[-1].type
        initial = irtools.scalar_attribute(type.element_type, 0)
        fill = irtools.producer(generic.operands[-1], "linalg.fill")
        if fill is not None:
            start = fill.operands[0].owner
            if not getattr(start, "name", "").endswith(".constant"):
                raise PassError.at(fill.location, "a kernel's result must start from a constant")
            initial = start.attributes["value"]
        function.attributes[attributes.INITIAL] = initial
        given = irtools.argument_attributes(function)
        dense = ir.RankedTensorType.get(type.shape, type.element_type)
        function.regions[0].blocks[0].add_argument(dense, function.location)
        generic.replace_with(_over_arguments(generic, list(function.arguments)))
        irtools.set_argument_attributes(function, [*given, {}])
        irtools.erase_unused(function, "linalg.fill", "tensor.empty", "arith.constant")
        irtools.refresh_signature(function)


def the_generic(kernel: ir.Operation) -> Generic:
    found = Generic.all_in(kernel)
    if len(found) != 1 or len(irtools.walk(kernel, "linalg.generic")) != 1:
        raise PassError.at(kernel.location, "a kernel must fuse into one linalg.generic")
    return found[0]


def _over_arguments(generic: Generic, arguments: list[ir.Value]) -> Generic:
    """Return the generic with its operands in the order of `arguments`, the destination last."""
    places = [arguments.index(value) for value in generic.operands[:-1]] + [len(arguments) - 1]
    indexing = [generic.indexing[places.index(at)] for at in range(len(arguments))]
    return Generic(arguments, indexing, lambda *xs: generic.body(*(xs[at] for at in places)))
