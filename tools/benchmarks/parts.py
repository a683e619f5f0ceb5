"""The parts of the benchmark, by name."""

from . import (
    intermediates,
    kernels,
    learning,
    messages,
    portable,
    programs,
    solves,
    special_paths,
    structure,
)

PARTS = {
    "spmv": kernels.matrix_vector,
    "vector": kernels.vector_matrix,
    "spmm": kernels.matrix_matrix,
    "left": kernels.from_left,
    "masked": kernels.masked_product,
    "patterns": kernels.new_patterns,
    "sweep": kernels.density_sweep,
    "scaling": kernels.scaling,
    "tiny": kernels.tiny,
    "vit": programs.vit,
    "mnist": programs.mnist,
    "solvers": programs.solvers,
    "direct": solves.cases,
    "jacobians": solves.jacobians,
    "gcn": programs.gcn,
    "messages": messages.message_passing,
    "structure": structure.cases,
    "intermediates": intermediates.cases,
    "tables": learning.tables,
    "vectors": learning.vectors,
    "attention": learning.attention,
    "training": programs.training_step,
    "stack": programs.stack,
    "decoding": programs.decoding,
    "batch": programs.mini_batch,
    "portable": portable.cases,
    "paths": special_paths.cases,
}
NAMES = [*PARTS, "compile"]
