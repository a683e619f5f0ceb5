"""The attributes by which the planner and the passes describe a kernel."""

import enum
from typing import NamedTuple

# On an argument or a result.
FORMAT = "sparse_jit.format"  # the text of a `Format`
# "ones" or "numbers" (entry + 1): no buffer holds the values. "factors": each multiplies a sampled
# sum once, rather than each of its terms. "entries", on a dense matrix: its buffer holds only the
# elements at the first operand's entries, in their order. "overlapping", on one too: each row
# begins one element after the last.
VALUES = "sparse_jit.values"
LANE_AXIS = "sparse_jit.lane_axis"  # the axis that vector elements run along
BUFFER = "sparse_jit.buffer"  # the type from before vectorization
# Of an epilogue: [r, s], where element n of the flat result meets element n / r mod s of this one.
# Where s is 0, it meets element n / r.
REACH = "sparse_jit.reach"

# On a function.
EPILOGUE = "sparse_jit.epilogue"  # the kernel beside it applies it to each element of its result
RESULT = "sparse_jit.result"  # makes it a kernel; a `Result`
STORED_ONLY = "sparse_jit.stored_only"  # it sees its sparse operand's entries alone
WIDTH = "sparse_jit.width"  # elements to a vector, where the planner chose
PACK = "sparse_jit.pack"  # copy each tile of the dense operands before using it
BYPASS = "sparse_jit.bypass"  # write whole cache lines of a dense result straight to memory
REORDERED = "sparse_jit.reordered"  # a buffer names the row of the result for each sparse row
PREFETCH = "sparse_jit.prefetch"  # how many entries ahead to fetch the dense rows
STREAM = "sparse_jit.stream"  # how many entries ahead to fetch the entries of groups themselves
SUMS = "sparse_jit.sums"  # into how many to split the sum of a row; then also on its loop
BLOCK = "sparse_jit.block"  # terms to add up at a time in a long row; then also on its loop
WIDE = "sparse_jit.wide"  # a product of two sparse matrices adds up in twice the precision
PANELS = "sparse_jit.panels"  # into how many parts to cut each row of a sampled sum, one to a tile
PARTS = "sparse_jit.parts"  # of a matrix by columns; each is scattered into a result of its own
GUARDED = "sparse_jit.guarded"  # nothing has checked the indices of its groups, so it clamps them
STRIDES = "sparse_jit.strides"  # the fields of `Strides`, if the first operand is in strips
INITIAL = "sparse_jit.initial"  # the value that the result starts from
LANES_REDUCE = "sparse_jit.lanes_reduce"  # the lanes of a result element are added up
BY_ROWS = "sparse_jit.by_rows"  # the outermost loop is over rows of the result: tasks divide it
LAST_TILE = "sparse_jit.last_tile"  # if it is narrower: its number, the others' width, and its own

# On a loop: its turns are the entries of a sampled dense sum, and do not depend on each other.
SAMPLES = "sparse_jit.samples"

# On a view of the result: what is stored through it is final.
FINAL = "sparse_jit.final"

# On the module: what the runtime needs in order to call the kernel.
LAUNCH = "sparse_jit.launch"

# Upstream cannot read the properties of an unregistered op, so they come as plain attributes.
HLO_PREFIX = "hlo."


class Result(enum.StrEnum):
    """What a kernel gives."""

    DENSE = "dense"  # every element
    GROUPED = "grouped"  # each lane of each group of the first operand, added to the row it names
    SAMPLED = "sampled"  # one value for each entry of the first operand
    COUNT = "count"  # the number of entries in each row of a new pattern
    FILL = "fill"  # given those counts as positions: its coordinates
    PLACES = "places"  # those, and where each entry is in two operands
    ENTRIES = "entries"  # those, and the values
    VALUES = "values"  # given positions and coordinates: the values there


class LoopOptions(NamedTuple):
    """Each that is set becomes the function's attribute of the same name."""

    width: int = 0
    pack: bool = False
    bypass: bool = False
    reordered: bool = False
    prefetch: int = 0
    stream: int = 0
    sums: int = 0
    block: int = 0
    wide: bool = False
    panels: int = 0
    parts: int = 0
    guarded: bool = False
