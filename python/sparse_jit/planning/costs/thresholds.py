"""Every threshold of the planner and of direct calls.

Each comment reads `unit: meaning (what set it)`. What set it is the part of `tools/bench` to run
when it changes; or `judged`, where no benchmark case is near it; or `limit`, where it follows from
other code; or `manual`, where the manual promises it. What follows from the sizes of caches and
vectors is computed beside this file, from the `Machine`.
"""

# Sparse or dense
SMALL_BYTES = 1 << 16  # bytes: nothing is gained by keeping such an array sparse or lazy (judged)
HUGE_BYTES = 1 << 30  # bytes: a dense array that the program asks for may take so many (manual)
LEAST_STRUCTURED = 1 << 22  # elements: with fewer, the likes of `eye` are simply built (structure)
FIXED_SPARSITY = 8  # elements per entry: a pattern that follows from positions pays (structure)
MADE_SPARSITY = 64  # elements per entry: one that each call must make and sort pays (structure)
DEVICE_BYTES = 16 << 30  # bytes: a dense program may take so many on an unknown device (manual)
LEAST_ROOM = 1 << 28  # bytes: that lists of entries may take, however low the limit is (manual)
ROOM_PER_BYTE = 8  # bytes: that they may take besides, for each of arguments and results (manual)
COARSEST_CELLS = 32  # cells along a side: among so many, a mask's fill is looked for (judged)
MANY_CELLS = 1 << 15  # cells: with more undecided, half of their area counts as entries (judged)
MOST_CELLS = 1 << 20  # cells: with more undecided, they are cut no finer (judged)
LEAST_VECTOR = 4  # elements: so many for each entry are not listed one by one (structure)
LONGEST_VECTOR = 1 << 12  # elements: a longer line of a broadcast is no vector of features (judged)
LEAST_TABLE = 1 << 18  # elements: a smaller table is swept whole, whatever is read of it (tables)
SPARSE_ENOUGH = 16  # elements per entry: listing entries beats building the array (judged)
SAMPLE_ENOUGH = 4  # elements per entry: it does where the entries cost no extra work (judged)
MOST_TO_INTERSECT = 64  # ratio of entries: a larger factor is sampled, and not listed (judged)
SEARCHED_RATIO = 64  # ratio of entries: so many fewer are found by bisection, not a merge (paths)
SPAN_PER_ENTRY = 8  # elements per entry: a dense array of positions may be so long (judged)
LEAST_SPAN = 1 << 20  # elements: and so long whatever the entries (judged)
MERGED_ROWS_PER_ENTRY = 4  # rows per entry: with more, a merge takes longer rows (patterns)
LEAST_MERGED_ROWS = 1024  # rows: it may take so many whatever the entries (judged)
GAP_TABLE_BYTES = 1 << 24  # bytes: of the partial sums over gaps that exist at a time (judged)
SHORT_AXIS = 16  # elements: so short an axis of a huge array is taken layer by layer (judged)
MOST_TAPS = 256  # elements: of a window that is read at each of a pattern's entries (judged)
MOST_BY_DENSE_RULE = 1 << 22  # elements: JAX differentiates such a Cholesky factor in 1 s (manual)

# Static sizes
SMALL_CAPACITY = 4096  # entries: padding up to this costs less than compiling again (judged)
STATIC_CAPACITY = 1 << 22  # entries: a result may get so much room without `nse` (manual)
STATIC_GROWTH = 16  # ratio of entries: or so many times its operands' (manual)
LEAST_COUNTED = 1 << 15  # entries: padding up to this costs less than counting them (judged)
MOST_UNCOUNTED_MERGES = 2  # merges in a row: the next is counted, as in a Jacobian (judged)
CHUNK = 1 << 14  # elements: of a stream that XLA works on at a time, in level 2 (judged)
LEAST_CHUNK = 1 << 12  # elements: for fewer, a turn costs more than its work (judged)
LEAST_CHUNK_ROWS = 64  # rows: a chunk has so many, however long they are (judged)
ROW_BLOCK = 1 << 20  # entries: of the rows of a product that are listed at a time (intermediates)
LEAST_RANKED_IN_BLOCKS = 1 << 22  # entries: `top_k` takes such a product by rows (intermediates)
LEAST_REDUCED_IN_BLOCKS = 1 << 26  # entries: so does a sum, which is seldom alone (judged)
CARRY_CAPACITY = 1 << 20  # entries: the same, for a carry whose pattern grows (judged)
CARRY_ROUNDS = 4  # rounds: of merging, before a carry's pattern counts as moving (judged)
LAYER_SLACK = 1.1  # ratio of entries: a layer is read in pieces of so much over the mean (judged)
DEEPEST_CHAIN = 40  # lazy values: asking for the last one recurses through them all (limit)

# Rewrites and fusion
REASSOCIATION_GAIN = 8  # ratio of sizes: a smaller intermediate repays regrouping (judged)
REGROUPING_GAIN = 2  # ratio of estimates: they are rough, so a lesser gain is no gain (judged)
MOST_FACTORS = 2048  # factors: of a normal form, each of which may become a kernel's call (manual)
MOST_STEPS = 8192  # products: that one regrouping may make by distributing (judged)
MOST_SEARCHED = 16  # factors: with more, one search for an order is enough (judged)
LONGEST_EXPLAINED = 200  # characters: of a form and its order, in `explain` (judged)
SOLVE_COST = 16  # ratio of work: of a solve with known factors, to a product (judged)
MOST_TERMS = 16  # terms: of the polynomial that a fill is (manual)
HIGHEST_POWER = 4  # exponent: a thin product's costs its rank to that power (manual)
MOST_HIDDEN_IN_F64 = 1 << 29  # ratio of terms: f64 has so many bits more than f32 (limit)
MOST_HIDDEN = 8  # ratio of terms: subtracted ones may outweigh the rest, losing 3 bits (manual)
MASKING_SCORE = -1e3  # score: at or below it, a softmax's fill is expected to be zero (judged)
BOUND_MARGIN = 1.02  # factor: on a bound for a product, which bf16 may round by so much (limit)
OPEN_BLOCK = 1 << 18  # elements: of the lines that are computed in full at a time (judged)
MOST_IN_OPEN_LINES = 1 << 32  # elements: of all such lines, which take a minute (manual)
MODERATE_SCALE = 256  # factor: a constant up to it cannot be what keeps sums in range (manual)
SCALED_PER_ENTRY = 2  # elements per entry: that are scaled as quickly as it is moved (paths)
LEAST_FUSED = 1 << 14  # elements: fewer are listed sooner than a kernel is compiled (messages)
TERM_OPERATIONS = 48  # operations: of a term that a kernel computes (judged)
TERM_LEAVES = 10  # arrays: that it reads, since a kernel has at most 16 buffers (limit)
EPILOGUE_EQUATIONS = 16  # equations: after a product, that its kernel may take over (paths)
EPILOGUE_OPERANDS = 4  # arrays: that they read, since a kernel has at most 16 buffers (limit)
EVEN_LENGTH = 6720  # elements: up to 8 threads, and most larger teams, share it evenly (paths)
LEAST_SHARED_LOOP = 1 << 16  # elements: XLA may cut so long a loop into shares (paths)

# Masked scores in tiles
LEAST_TILED = 1 << 21  # elements: fewer scores stay in the caches as they are (attention)
LEAST_TILED_SIDE = 256  # rows or columns: fewer make too few tiles (judged)
HIGHEST_TILED_RANK = 256  # terms: a longer product is not worth computing twice (judged)
TILE = 128  # rows and columns: of a tile that a loop visits (attention)
STRIP_TILE = 64  # rows and columns: of the tiles of a band, which lie side by side (attention)
WIDEST_STRIP = 2048  # columns: a wider band is visited tile by tile (judged)
STRIP_WASTE = 1.5  # ratio of tiles: strips may cover so much more than what is visible (judged)
IN_TILE = 1 << 17  # elements: of a tile with its batch and heads, in level 2 (attention)
TILE_SPARSITY = 6  # elements per entry: with more in its tiles, a mask is listed (attention)
ROUNDING_MARGIN = 4  # units in the last place: by which two spellings of a scale differ (limit)
MOST_TILES = 1 << 23  # tiles: so many are looked at while compiling (judged)

# Any kernel
WORK_PER_THREAD = 10_000  # cycles: for fewer, another thread costs more than it saves (spmv)
OUTER_CACHE_BYTES = 16 << 20  # bytes: to count on, other processes having their share (scaling)
PREFETCH_DISTANCE = 10  # entries: how far ahead the dense rows that they pick are fetched (spmm)
REDUCTION_BLOCK = 32  # terms: a long row adds up so many at a time, as XLA's sums do (limit)
LONG_ROW = 1 << 15  # terms: a plain sum of so many in f32 may err by 0.02% (limit)
LONG_ROW_BLOCK = 256  # terms: so a row that may be longer adds up so many at a time (spmv)
ROW_SAMPLING = 1021  # entries: one in so many, a prime, is looked at to find long rows (spmv)
LEAST_CHOSEN = 1 << 18  # multiplications: for fewer, a call costs the same either way (tiny)

# A sparse matrix times a dense one
LEAST_CONVERTED = 2048  # entries: fewer take less time than the call does (tiny)
LEAST_CHECKED = 1 << 15  # entries: for fewer, a fast path does not repay its compile (spmv)
FULL_ENOUGH = 0.55  # density: beyond it XLA's matmul wins, unless the product is thin (sweep)
LEAST_SPLIT_ROW = 8  # entries: a row of so many has two sums; of four times that, four (spmv)
STREAM_DISTANCE = 512  # entries: how far ahead those that come from memory are fetched (scaling)
PACK_REUSE = 8  # entries per dense row: that repay copying a tile together (spmm)
LEAST_REORDERED_ROW = 256  # bytes: of a dense row, beside which moving a value is cheap (spmm)
LARGEST_BLOCK = 1024  # elements: the loops over a block are unrolled (limit)
BLOCK_VECTORS = 3  # vectors: of the dense operand for each value of a block (training)

# Its columns, scattered as they lie
SCATTERED_TILES = 1  # cache lines of dense columns: more repay moving the values (stack)
UNSORTED_TILES = 16  # cache lines of dense columns: more repay sorting the pattern too (stack)
ENTRIES_PER_PARTIAL_SUM = 2  # entries: for each row of a thread's own copy of the result (stack)
LEAST_PART = 1 << 13  # entries: that such a copy is made for (stack)

# Its groups of rows. A window is the rows of one task, whose sums stay in level 1.
NARROW_ROWS_AT_ONCE = 4  # rows: their loads outlast a multiply-add (spmm)
ROW_COST = 4  # entries: what a row counts for when windows are cut (spmv)
WINDOW_COST = 1 << 14  # entries: of a window (spmv)
LEAST_WINDOW_COST = 1 << 11  # entries: of a window of a small matrix (spmv)
WINDOWS_PER_CORE = 12  # windows: so many give threads even shares (spmv)
SHORT_ROW = 6  # entries: for fewer, clearing wide sums costs more than groups save (spmm)
PREDICTED_ROWS = 1 << 14  # rows: the CPU learns the lengths of so many (spmm)

# Its runs and bands, for a vector
LEAST_RUN_FILL = 3  # entries per run: with fewer, the padding costs more than a gather (spmv)
RUNS_AT_ONCE = 4  # rows: of a group of runs (spmv)
RUN_ROW_COST = 2  # runs: what adding up a row's lanes, or storing a strip, counts for (spmv)
RUN_WINDOW_COST = 1 << 10  # runs: of a window (spmv)
TALLEST_WINDOW = 65000  # rows: their numbers have 16 bits (limit)
TALL_WINDOWS_PER_CORE = 16  # windows: so many give threads even shares (scaling)
LEAST_IN_BAND = 6144  # entries of a window: fewer hardly ever meet a cache line twice (paths)

# Its bitmap
BITMAP_DENSITY = 0.22  # density: beyond it, a bit for each position beats an index (decoding)
BITMAP_DENSITY_FOR_MANY = 0.45  # density: the same, for many dense columns (decoding)
FEW_COLUMNS = 8  # dense columns: up to so many, the matrix's bytes set the time (decoding)
LEAST_IN_BITMAP = 1 << 20  # positions: fewer stay in the caches, where groups are quicker (spmm)
STREAMED_COLUMNS = 4  # dense columns: with more, a bitmap's zeros cost more than indices (spmm)
LEAST_BITMAP_SIDE = 32  # rows or columns: fewer leave a strip or a loop nearly empty (judged)

# Its panels of columns, for many dense columns
PANEL_BYTES = 32 << 10  # bytes: a larger level 1 needs the rest for sums and a sibling (spmm)
PANEL_SUMS_BYTES = 64 << 10  # bytes: of the sums that each panel adds to (spmm)
LEAST_PANELS = 1.5  # panels: fewer nearly fit in level 1 as they are (spmm)
LEAST_PANEL_ROWS = 64  # rows: fewer do not reuse a panel (sweep)
LEAST_IN_ROW = 32  # entries per row: with fewer, reloading its sums costs too much (spmm)
LEAST_IN_PANEL = 6  # entries per row: the same, in each panel (spmm)
ROWS_IN_REACH = 12  # rows: in a mesh, a dense row is seldom needed again after so many (paths)

# A product at a mask's entries
FULL_MASK = 1 / 3  # density: beyond it, XLA's matmul and a gather win (paths)
FULL_MASK_IN_REGISTERS = 0.6  # density: the same, while a row fits in registers (masked)
LEAST_SAMPLED_PANEL = 6 << 10  # bytes: that a row of a mask reads in each panel (masked)
FEW_TERMS = 1 << 27  # multiplications: of two sparse factors; too few for a second plan (judged)

# Dense products and convolutions
LEAST_THIN = 1 << 21  # multiplications: fewer do not repay compiling a kernel (gcn)
LEAST_THIN_EXTENT = 4  # rows, columns or terms: with fewer it is no matmul (judged)
LONGEST_THIN_SUM = 1024  # terms: a longer sum is cut into parts (gcn)
THIN_SIDE = 128  # rows or columns: of a matrix that stays in the caches (gcn)
MOST_IN_BATCH = 1 << 26  # multiplications: XLA shares a larger product among its threads (vit)
COLLIDING_PITCH = 256  # elements: rows so far apart compete for the same cache sets (vit)
ONE_THREADS_RESULT = 1 << 12  # elements: XLA gives so small a result to one thread (sweep)
SLIDING_COST = 2  # multiplications: for each of a filter that slides, being unaligned (paths)
FILTER_SPARSITY = 12  # elements per entry: its gradient is then found at those alone (paths)
PATCH_COST = 24  # multiplications: for copying an element into the patches (paths)

# Under an outer `jit`
LEAST_REMEMBERED = 1 << 13  # entries: fewer are converted as quickly as they are recalled (judged)
COMPARED_PER_ENTRY = 8  # indices: so many are compared sooner than one entry is sorted (judged)
LEAST_LAYER_ROWS = 17  # rows: of `x` in `x @ W`, that repay a layout which is recalled (stack)

# Direct calls
SIGHTINGS_TO_INSPECT = 3  # calls: on a later pattern, before its conversions are kept (manual)
MOST_WATCHED = 32  # patterns: whose sightings are counted; an epoch has more (judged)
CHANGES_TO_REPLAN = 32  # calls in a row with new values: fewer do not repay a compile (manual)
PROVISIONAL_CALLS = 250  # calls: before such values are looked at again (judged)
MOST_PLANS = 64  # plans: that are kept for one signature (judged)
MOST_SIGNATURES = 2048  # signatures: that a function remembers (judged)
MOST_ROUTES = 4  # structures of the arguments: that have a recorded call (judged)
MOST_RECORDINGS = 8  # signatures: that have one, for the same sparse arrays (judged)
BUCKET_GROWTH = 4  # ratio of entries: between the sizes that new patterns are padded to (manual)
LEAST_INSPECTED = 1 << 17  # entries: looking at so many costs less than copying them (patterns)
KERNELS_TO_OVERLAP = 8  # kernels: so many are compiled while XLA compiles (vit)

# The portable lowering.
PORTABLE_CHUNK = 1 << 22  # elements: the most that a temporary of entries by columns has (portable)
PORTABLE_TILE = 1024  # rows and columns: of a tile of scores, which is to fill a GPU (judged)
