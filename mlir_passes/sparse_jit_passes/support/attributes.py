"""The attributes by which the planner and the passes describe a kernel."""

import enum
from typing import NamedTuple

# Attributes of an argument or a result
FORMAT = "sparse_jit.format"  # the text of a `Format`
# `VALUES` says that an operand's values are not stored in the usual way:
# - "ones" or "numbers": no buffer holds the values. Each is 1, or the entry's number plus 1.
# - "factors": each value multiplies a sampled sum once, rather than each term of the sum.
# - "entries": a dense matrix's buffer holds only the elements at the first operand's entries, in
#   the order of those entries.
# - "overlapping": each row of a dense matrix begins one element after the previous row begins.
VALUES = "sparse_jit.values"
LANE_AXIS = "sparse_jit.lane_axis"  # the axis that vector elements run along
BUFFER = "sparse_jit.buffer"  # the type from before vectorization
# On an epilogue's operand, this is [r, s]: element n of the flat result meets element n / r mod s
# of the operand, or element n / r if s is 0.
REACH = "sparse_jit.reach"

# Attributes of a function
# The kernel in the same module applies this function to each element of its result.
EPILOGUE = "sparse_jit.epilogue"
RESULT = "sparse_jit.result"  # a `Result`, which marks the function as a kernel
STORED_ONLY = "sparse_jit.stored_only"  # The body sees only the sparse operand's entries.
WIDTH = "sparse_jit.width"  # the elements in a vector, if the planner chose that number
PACK = "sparse_jit.pack"  # Copy each tile of the dense operands before using the tile.
BYPASS = "sparse_jit.bypass"  # Write whole cache lines of a dense result straight to memory.
REORDERED = "sparse_jit.reordered"  # A buffer names the result's row for each sparse row.
PREFETCH = "sparse_jit.prefetch"  # how many entries ahead to fetch the dense rows
STREAM = "sparse_jit.stream"  # how many entries ahead to fetch the groups' columns and values
SUMS = "sparse_jit.sums"  # the number of partial sums for a row; later also on the row's loop
BLOCK = "sparse_jit.block"  # the terms in a block of a long row; later also on the row's loop
WIDE = "sparse_jit.wide"  # A product of two sparse matrices adds up in twice the precision.
PANELS = "sparse_jit.panels"  # the number of parts in each row of a sampled sum, one per tile
# A matrix that is stored by columns is cut into this many parts. Each part is scattered into a
# separate copy of the result.
PARTS = "sparse_jit.parts"
GUARDED = "sparse_jit.guarded"  # The groups' indices are unchecked, so the kernel clamps them.
STRIDES = "sparse_jit.strides"  # the fields of `Strides`, if the first operand is in strips
INITIAL = "sparse_jit.initial"  # the value that the result starts from
LANES_REDUCE = "sparse_jit.lanes_reduce"  # The lanes of a result element are added up.
BY_ROWS = "sparse_jit.by_rows"  # Tasks divide the outermost loop, over the result's rows.
# If the last tile is narrower, this holds its index, the other tiles' width, and its width.
LAST_TILE = "sparse_jit.last_tile"

# On a loop, this says that the iterations are the entries of a sampled dense sum, and do not depend
# on each other.
SAMPLES = "sparse_jit.samples"

# On a view of the result, this says that what is stored through the view is final.
FINAL = "sparse_jit.final"

# On the module, this holds what the runtime needs in order to call the kernel.
LAUNCH = "sparse_jit.launch"

# Upstream cannot read the properties of an unregistered op, so they come as plain attributes.
HLO_PREFIX = "hlo."


class Result(enum.StrEnum):
    """The kind of result that a kernel computes."""

    DENSE = "dense"  # every element
    GROUPED = "grouped"  # a sum for each member of a group, added to the row that it names
    SAMPLED = "sampled"  # one value for each entry of the first operand
    COUNT = "count"  # the number of entries in each row of a new pattern
    FILL = "fill"  # the coordinates of a new pattern, given the counts as positions
    PLACES = "places"  # the coordinates, and where each entry is in the two operands
    ENTRIES = "entries"  # the coordinates and the values
    VALUES = "values"  # the values at given positions and coordinates


class LoopOptions(NamedTuple):
    """The options of a kernel's loops. Each option that is set becomes a function attribute."""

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
