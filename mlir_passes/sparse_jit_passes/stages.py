"""The one pipeline, as named stages. It serves the decorator, the command line and the tests."""

from __future__ import annotations

import dataclasses
import enum


class Stage(enum.StrEnum):
    """The stages that a kernel passes through, in order."""

    STABLEHLO = "stablehlo"
    ANNOTATED = "annotated"
    LINALG = "linalg"
    SPARSIFIED = "sparsified"
    LLVM = "llvm"


# Each pass is the function `run` of the module that is named after the pass.
PASS_SUMMARIES = {
    "annotate-encodings": "turn sparse_jit.format attributes into sparse_tensor encodings",
    "scalarize-arithmetic": "turn a kernel's epilogue into scalar ops",
    "stablehlo-to-linalg": "lower StableHLO to linalg.generic",
    "fuse-generics": "fuse value maps, transposes and masks into the loops beside them",
    "detach-result": "make a kernel's result a destination argument",
    "order-loops": "put loops in the order of sparse storage",
    "vectorize-elements": "turn one dense loop into vector element types",
    "model-gaps": "outside kernels, give the sparsifier what a body makes of unstored zeros",
    "wrap-semirings": "wrap what the sparsifier does not model in its semiring ops",
    "verify-sparsified": "report a sparse linalg.generic that the sparsifier left behind",
    "flatten-merges": "let a merge of sparse rows choose its value without a branch",
    "bind-buffers": "give a kernel the runtime's signature: tasks, scratch and flat buffers",
    "narrow-last-tile": "give the last tile loops of its own, on only the lanes that are left",
    "compensate-sums": "add up a very long row in blocks, so that its error does not grow",
    "split-sums": "split the sum of a long row into several that do not wait for each other",
    "split-vectors": "split vectors into lengths that stay in registers",
    "apply-epilogue": "apply the epilogue to each element as it is stored",
    "jam-entries": "let a sampled kernel work on several entries at once",
    "contract-floats": "allow fused multiply-adds",
    "check-bounds": "check every load and store",
    "widen-booleans": "outside kernels, keep booleans in bytes",
    "lower-to-llvm": "lower to the LLVM dialect",
}

STAGES: dict[Stage, tuple[str, ...]] = {
    Stage.STABLEHLO: (),
    Stage.ANNOTATED: ("annotate-encodings",),
    Stage.LINALG: (
        "scalarize-arithmetic",
        "stablehlo-to-linalg",
        "fuse-generics",
        "detach-result",
        "order-loops",
        "vectorize-elements",
        "model-gaps",
        "wrap-semirings",
    ),
    Stage.SPARSIFIED: (
        "func.func(linalg-generalize-named-ops)",
        "sparse-reinterpret-map",
        "sparsification",
        "inline{default-pipeline=}",
        "verify-sparsified",
    ),
    Stage.LLVM: (
        "flatten-merges",
        "bind-buffers",
        "narrow-last-tile",
        "compensate-sums",
        "split-sums",
        "split-vectors",
        "apply-epilogue",
        "jam-entries",
        "contract-floats",
        "check-bounds",
        "widen-booleans",
        "lower-to-llvm",
    ),
}


def module_of(name: str) -> str:
    """Return the import path of the module that implements the pass `name`."""
    is_before = name in passes_up_to(Stage.LINALG)
    folder = "before_sparsifier" if is_before else "after_sparsifier"
    return f"{__package__}.{folder}.{name.replace('-', '_')}"


def passes_up_to(stage: Stage, *, checked: bool = False) -> tuple[str, ...]:
    names = list(STAGES)
    passes = [name for step in names[: names.index(stage) + 1] for name in STAGES[step]]
    return tuple(name for name in passes if checked or name != "check-bounds")


@dataclasses.dataclass(frozen=True)
class Request:
    """A request to the worker to run some passes on the text of a module."""

    text: str
    passes: tuple[str, ...]
    keep_each_step: bool = False
    make_object: bool = False
    is_generic: bool = False  # The reply's text is to be in generic form, without aliases.


@dataclasses.dataclass(frozen=True)
class Reply:
    """The worker's answer to a `Request`."""

    text: str
    steps: tuple[tuple[str, str], ...] = ()  # each pass, with the IR after it
    object_code: bytes = b""
    launch: tuple[int, ...] = ()  # in the order of LAUNCH_FIELDS


LAUNCH_FIELDS = (
    "rows",
    "balanced",
    "tiles",
    "band",
    "interleaved",
    "scratch_bytes",
    "zeroed_bytes",
    "parts",
)
