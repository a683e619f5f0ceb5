// The custom calls for work on indices. `backend/index_ops.py` says what each is for.
#include "team.h"  // first, as Python asks

#include <string>
#include <string_view>

#include "arena.h"
#include "exports.h"
#include "indices/bitmap.h"
#include "indices/compress.h"
#include "indices/ranking.h"
#include "indices/row_groups.h"
#include "indices/row_order.h"
#include "indices/runs.h"
#include "indices/sorting.h"
#include "indices/well_formed.h"
#include "tasks.h"

namespace sparse_jit {
namespace {

using In = ffi::Buffer<ffi::S32>;
using Out = ffi::ResultBuffer<ffi::S32>;

int32_t* Fresh(Out& result) {
  PreferHugePages(result->untyped_data(), result->size_bytes());
  return result->typed_data();
}

ffi::Error CheckRowsCall(ffi::ThreadPool pool, In positions, In coordinates,
                         ffi::ResultBuffer<ffi::PRED> passed, int64_t width) {
  int64_t height = positions.element_count() - 1;
  auto check = [&](int64_t first, int64_t end) {
    return AreWithin(coordinates.typed_data(), first, end, width);
  };
  return Guarded([&] {
    *passed->typed_data() =
        ArePositions(positions.typed_data(), height, coordinates.element_count()) &&
        InSharesOn(pool, positions.typed_data()[height], check);
    return ffi::Error::Success();
  });
}

ffi::Error SplitPairsCall(ffi::ThreadPool pool, In given, ffi::ResultBuffer<ffi::PRED> passed,
                          Out positions, Out coordinates, int64_t width) {
  const int32_t* pairs = given.typed_data();
  int32_t *at = Fresh(positions), *columns = Fresh(coordinates);
  int64_t height = positions->element_count() - 1, kept = coordinates->element_count();
  while (kept > 0 && pairs[2 * kept - 2] >= height) columns[--kept] = 0;
  auto split = [&](int64_t first, int64_t end) {
    return SplitPairs(pairs, first, end, height, width, at, columns);
  };
  return Guarded([&] {
    if ((*passed->typed_data() = InSharesOn(pool, kept, split)))
      std::fill(at + (kept ? pairs[2 * kept - 2] + 1 : 0), at + height + 1, kept);
    return ffi::Error::Success();
  });
}

ffi::Error ExpandCall(ffi::ThreadPool pool, In positions, Out rows) {
  int64_t length = positions.dimensions().back(), entries = rows->dimensions().back();
  int32_t* target = Fresh(rows);
  return Guarded([&] {
    Team team(pool, entries);
    for (size_t n = 0; n < positions.element_count() / length; ++n)
      Expand(team, positions.typed_data() + n * length, length, target + n * entries, entries);
    return ffi::Error::Success();
  });
}

ffi::Error WeighCall(In table, Out sums, ffi::Span<const int64_t> weights) {
  size_t entries = sums->element_count(), rank = weights.size();
  int32_t* target = Fresh(sums);
  std::fill_n(target, entries, 0);
  for (size_t axis = 0; axis < rank; ++axis) {
    const int32_t* column = table.typed_data() + axis;
    if (uint32_t weight = weights[axis])
      for (size_t e = 0; e < entries; ++e) target[e] += weight * column[e * rank];
  }
  return ffi::Error::Success();
}

ffi::Error StackPanelsCall(In rows, In columns, Out stacked, int64_t height, int64_t panel) {
  uint32_t width = panel;
  auto stack = [&](uint32_t row, uint32_t column) { return column / width * height + row; };
  std::transform(rows.typed_data(), rows.typed_data() + rows.element_count(), columns.typed_data(),
                 Fresh(stacked), stack);
  return ffi::Error::Success();
}

Compressed FreshMatrix(Out& positions, Out& coordinates, Out& order) {
  int64_t height = positions->element_count() - 1;
  return {height, Fresh(positions), Fresh(coordinates), Fresh(order)};
}

ffi::Error CompressCall(ffi::ThreadPool pool, In rows, In columns, Out positions, Out coordinates,
                        Out order) {
  int64_t entries = rows.element_count();
  return Guarded([&] {
    Compress(Team(pool, entries), rows.typed_data(), columns.typed_data(), entries,
             FreshMatrix(positions, coordinates, order));
    return ffi::Error::Success();
  });
}

ffi::Error TidyCall(ffi::ThreadPool pool, In positions, In coordinates, Out tidy, Out safe,
                    Out order, int64_t width) {
  int64_t entries = coordinates.element_count();
  return Guarded([&] {
    Tidy(Team(pool, entries), positions.typed_data(), coordinates.typed_data(), entries, width,
         FreshMatrix(tidy, safe, order));
    return ffi::Error::Success();
  });
}

// Entries beyond the capacity are only counted. The unused part of the capacity is not written.
ffi::Error SelectRowsCall(ffi::ThreadPool pool, In given, In columns, ffi::AnyBuffer values,
                          In rows, Out total, Out positions, Out coordinates,
                          ffi::Result<ffi::AnyBuffer> taken, int64_t width) {
  int64_t entries = columns.element_count(), bytes = values.size_bytes() / entries;
  int64_t capacity = coordinates->element_count(), count = rows.element_count(), at = 0;
  int32_t* ends = positions->typed_data() + 1;
  auto copy = [&](int64_t n, int64_t first, int64_t length, const int32_t* row_columns) {
    if (int64_t kept = std::min(length, capacity - at); kept > 0) {
      std::copy_n(row_columns, kept, coordinates->typed_data() + at);
      std::memcpy(static_cast<char*>(taken->untyped_data()) + at * bytes,
                  static_cast<const char*>(values.untyped_data()) + first * bytes, kept * bytes);
    }
    ends[n] = std::min(at += length, capacity);
  };
  return Guarded([&] {
    std::fill_n(ends - 1, count + 1, 0);
    VisitRows(Team(pool, entries), given.typed_data(), given.element_count() - 1,
              columns.typed_data(), entries, width, rows.typed_data(), count, copy);
    for (int64_t n = 0; n < count; ++n) ends[n] = std::max(ends[n], ends[n - 1]);
    *total->typed_data() = std::min<int64_t>(at, std::numeric_limits<int32_t>::max());
    return ffi::Error::Success();
  });
}

ffi::Error SearchCall(In positions, In coordinates, In rows, In columns, Out places) {
  const int32_t *at = positions.typed_data(), *stored = coordinates.typed_data();
  auto search = [&](int32_t row, int32_t column) -> int32_t {
    if (!Within(row, positions.element_count() - 1)) return -1;
    const int32_t* end = stored + at[row + 1];
    const int32_t* found = std::lower_bound(stored + at[row], end, column);
    return found != end && *found == column ? found - stored : -1;
  };
  std::transform(rows.typed_data(), rows.typed_data() + rows.element_count(), columns.typed_data(),
                 places->typed_data(), search);
  return ffi::Error::Success();
}

template <typename Index>
int64_t Inspect(const Index* positions, const Index* stored, int64_t entries,
                const int64_t* extents, int64_t rank) {
  if (positions) return CountIfCanonical(positions, extents[0], stored, entries, extents[1]);
  if (rank != 2) return CountIfCanonical(stored, entries, extents, rank);
  return CountIfCanonical(stored, entries, extents, std::integral_constant<int, 2>());
}

// `buffers` holds either positions and coordinates, or one list of coordinates.
ffi::Error IsCanonicalCall(ffi::RemainingArgs buffers, ffi::ResultBuffer<ffi::PRED> passed,
                           ffi::Span<const int64_t> extents) {
  In stored = *buffers.get<In>(buffers.size() - 1);
  const int32_t* positions = buffers.size() == 2 ? buffers.get<In>(0)->typed_data() : nullptr;
  int64_t entries = stored.dimensions().front();
  *passed->typed_data() = 0 <= Vectorized([&] {
    return Inspect(positions, stored.typed_data(), entries, extents.begin(), extents.size());
  });
  return ffi::Error::Success();
}

// Moves items of four bytes or, if `items` is empty, the number of each entry. Unless `order` is
// empty, it says which item each place has.
ffi::Error TransposeCall(ffi::ThreadPool pool, In given, In columns, In order, ffi::AnyBuffer items,
                         Out positions, Out rows, ffi::Result<ffi::AnyBuffer> moved) {
  int64_t height = given.element_count() - 1, entries = columns.element_count();
  const int32_t *places = order.typed_data(), *source = static_cast<int32_t*>(items.untyped_data());
  int32_t *coordinates = Fresh(rows), *target = static_cast<int32_t*>(moved->untyped_data());
  PreferHugePages(target, moved->size_bytes());
  auto transpose = [&](auto item) {
    Transpose(Team(pool, entries), given.typed_data(), height, columns.typed_data(),
              positions->element_count() - 1, Fresh(positions), coordinates, target, item);
  };
  bool has_order = order.element_count(), has_items = items.element_count();
  return Guarded([&] {
    if (has_order && has_items) transpose([=](int64_t e) { return source[places[e]]; });
    else if (has_items) transpose([=](int64_t e) { return source[e]; });
    else transpose([=](int64_t e) { return has_order ? places[e] : e; });
    int64_t kept = given.typed_data()[height];
    std::fill(coordinates + kept, coordinates + entries, 0);
    std::fill(target + kept, target + entries, has_items ? 0 : entries);
    return ffi::Error::Success();
  });
}

// `given_order` is empty if the CSR's entries are already in the order of their values. `origins`
// is empty unless the groups are to be in bands.
ffi::Error GroupRowsCall(In positions, In coordinates, In given_order, Out first_rows,
                         Out first_groups, Out first_steps, ffi::ResultBuffer<ffi::U16> targets,
                         ffi::Result<ffi::AnyBuffer> columns, Out order, Out origins,
                         int64_t group_size, int64_t layers, int64_t panels, int64_t row_cost) {
  int64_t count = order->element_count();
  int64_t height = (positions.element_count() - 1) / layers / panels;
  int32_t* places = Fresh(order);
  std::fill_n(places, count, 0);
  std::fill_n(targets->typed_data(), targets->element_count(), 0);
  std::fill_n(first_steps->typed_data(), first_steps->element_count(), 0);
  RowGroups out{int64_t(first_rows->element_count()) / layers - 1, group_size, first_rows->typed_data(),
                first_groups->typed_data(), first_steps->typed_data(), targets->typed_data(),
                places, origins->element_count() ? origins->typed_data() : nullptr};
  std::fill_n(out.origins, origins->element_count(), 0);
  auto gather = [&](const int32_t* source, auto* target) {
    for (int64_t at = 0; at < count; ++at) target[at] = source[places[at]];
  };
  return Guarded([&] {
    RowGrouper(positions.typed_data(), coordinates.typed_data(), panels, height, out)
        .Run(row_cost, layers, coordinates.element_count());
    void* narrow = columns->untyped_data();
    if (columns->element_type() == ffi::U16) gather(coordinates.typed_data(), (uint16_t*)narrow);
    else gather(coordinates.typed_data(), (uint32_t*)narrow);
    if (out.origins) CountFromOrigins(out, (uint16_t*)narrow);
    if (given_order.element_count()) gather(given_order.typed_data(), places);
    return ffi::Error::Success();
  });
}

ffi::Error PackBitsCall(In positions, In coordinates, In given_order, Out starts,
                        ffi::ResultBuffer<ffi::U16> words, Out order) {
  const int32_t* at = positions.typed_data();
  int64_t height = positions.element_count() - 1, width = words->dimensions().back();
  int32_t *places = Fresh(order), *end = places + order->element_count();
  std::fill(places, end, 0);
  return Guarded([&] {
    for (int64_t strip = 0, row = 0; row < height; ++strip, row += kStripRows) {
      starts->typed_data()[strip] = at[row];
      PackStrip(at + row, std::min(kStripRows, height - row), coordinates.typed_data(), width,
                words->typed_data() + strip * width, places + at[row]);
    }
    if (given_order.element_count())
      std::transform(places, end, places, [&](int32_t e) { return given_order.typed_data()[e]; });
    return ffi::Error::Success();
  });
}

ffi::Error OrderRowsCall(In positions, In coordinates, Out rows, Out places, int64_t width,
                         int64_t cached) {
  int32_t *order = Fresh(rows), *inverse = Fresh(places);
  int64_t height = rows->element_count();
  return Guarded([&] {
    RowOrderer(positions.typed_data(), coordinates.typed_data(), height, width).Run(cached, order);
    for (int64_t n = 0; n < height; ++n) inverse[order[n]] = n;
    return ffi::Error::Success();
  });
}

ffi::Error FindRunsCall(In positions, In coordinates, Out run_positions, Out columns, Out order,
                        int64_t width, int64_t diagonal) {
  Runs out{int64_t(columns->element_count()), Fresh(run_positions), Fresh(columns), Fresh(order)};
  return Guarded([&] {
    int64_t height = positions.element_count() - 1;
    if (FindRuns(positions.typed_data(), coordinates.typed_data(), height, width, diagonal, out))
      return ffi::Error::Success();
    return ffi::Error::InvalidArgument(
        "sparse_jit: a sparse array's indices changed after the function was planned for them. "
        "Do not write to the memory of an array that JAX holds.");
  });
}

ffi::Error OffsetsCall(In counts, Out positions, Out total, int64_t capacity) {
  *total->typed_data() =
      Offsets(counts.typed_data(), counts.element_count(), capacity, positions->typed_data());
  return ffi::Error::Success();
}

std::vector<Key> KeysOf(ffi::RemainingArgs arrays) {
  std::vector<Key> keys;
  for (size_t n = 0; n < arrays.size(); ++n) {
    ffi::AnyBuffer array = *arrays.get<ffi::AnyBuffer>(n);
    keys.push_back({array.untyped_data(), ffi::ByteWidth(array.element_type()) == 8, 0});
  }
  return keys;
}

ffi::Error RankCall(ffi::Buffer<ffi::PRED> valid, ffi::RemainingArgs arrays, Out group, Out first,
                    Out count, ffi::Span<const int64_t> bits) {
  return Guarded([&] {
    std::vector<Key> keys = KeysOf(arrays);
    for (size_t n = 0; n < keys.size(); ++n) keys[n].bits = bits[n];
    *count->typed_data() = Rank(keys, valid.typed_data(), valid.element_count(),
                                Fresh(group), Fresh(first));
    return ffi::Error::Success();
  });
}

// These constants apply to the calls that sort each row.
constexpr int64_t kRowsPerTask = 256, kEntriesPerThread = 1 << 12;

ffi::Error RankInRowsCall(ffi::ThreadPool pool, In positions, ffi::Buffer<ffi::PRED> stay,
                          ffi::RemainingArgs arrays, Out order, Out counts, int64_t most) {
  const int32_t* at = positions.typed_data();
  int32_t* target = Fresh(order);
  int64_t height = positions.element_count() - 1;
  std::fill(target + at[height], target + order->element_count(), 0);
  return Guarded([&] {
    std::vector<Key> keys = KeysOf(arrays);
    std::atomic<bool> out_of_memory{false};
    auto make_worker = [&] {
      return [&, rank = RowRanker(keys, stay.typed_data(), most)](int64_t task) mutable {
        try {
          for (int64_t r = task * kRowsPerTask; r < std::min((task + 1) * kRowsPerTask, height); ++r)
            counts->typed_data()[r] = rank(at[r], at[r + 1], target);
        } catch (const std::bad_alloc&) {
          out_of_memory = true;
        }
      };
    };
    RunTasks(pool, height / kRowsPerTask + 1, Workers(pool, at[height] / kEntriesPerThread),
             make_worker);
    return out_of_memory ? OutOfMemory() : ffi::Error::Success();
  });
}

ffi::Error SortRowsCall(ffi::ThreadPool pool, In positions, In coordinates, Out sorted) {
  const int32_t *at = positions.typed_data(), *source = coordinates.typed_data();
  int32_t* target = Fresh(sorted);
  int64_t height = positions.element_count() - 1;
  std::fill(target + at[height], target + sorted->element_count(), 0);
  auto sort_rows = [&](int64_t task) {
    for (int64_t r = task * kRowsPerTask; r < std::min((task + 1) * kRowsPerTask, height); ++r)
      SortRow(source + at[r], target + at[r], at[r + 1] - at[r]);
  };
  return Guarded([&] {
    RunTasks(pool, height / kRowsPerTask + 1, Workers(pool, at[height] / kEntriesPerThread),
             [&] { return sort_rows; });
    return ffi::Error::Success();
  });
}

ffi::Error TakeCall(ffi::ThreadPool pool, ffi::AnyBuffer values, In order,
                    ffi::Result<ffi::AnyBuffer> taken) {
  const char* items = static_cast<const char*>(values.untyped_data());
  char* target = static_cast<char*>(taken->untyped_data());
  int64_t length = values.dimensions().front(), bytes = values.size_bytes() / length;
  PreferHugePages(target, taken->size_bytes());
  return Guarded([&] {
    InSharesOn(pool, order.element_count(), [&](int64_t first, int64_t end) {
      Take(items, length, bytes, order.typed_data() + first, end - first, target + first * bytes);
      return true;
    });
    return ffi::Error::Success();
  });
}

ffi::Error RequireCall(In count, Out passed, int64_t capacity, std::string_view message) {
  int32_t found = *passed->typed_data() = *count.typed_data();
  if (found <= capacity) return ffi::Error::Success();
  std::string text(message), mark = "{count}";
  std::string number = std::to_string(found);
  if (found == std::numeric_limits<int32_t>::max()) number = "at least " + number;
  if (size_t at = text.find(mark); at != std::string::npos) text.replace(at, mark.size(), number);
  return ffi::Error::InvalidArgument(text);
}

template <typename Index>
bool CountRuns(const Index* positions, const Index* stored, int64_t entries, const int64_t* extents,
               RunCounts* counts) try {
  RunCounter counter(extents[0], extents[1]);
  for (int64_t e = 0, row = 0; e < entries; ++e) {
    while (positions && e >= positions[row + 1]) ++row;
    if (!(positions ? counter.Add(row, stored[e]) : counter.Add(stored[2 * e], stored[2 * e + 1])))
      return false;
  }
  *counts = counter.counts;
  return true;
} catch (const std::bad_alloc&) {
  return false;
}

}  // namespace

// `index_facts.py` calls this outside any XLA program. If `positions` is null, `stored` lists all
// the coordinates of each entry.
SPARSE_JIT_EXPORT int64_t sparse_jit_count_if_canonical(void* positions, void* stored,
                                                        int64_t entries, const int64_t* extents,
                                                        int64_t rank, bool is_wide) {
  if (is_wide) return Inspect((int64_t*)positions, (int64_t*)stored, entries, extents, rank);
  return Inspect((int32_t*)positions, (int32_t*)stored, entries, extents, rank);
}

// The matrix must have been found canonical, and `entries` must leave out its padding.
SPARSE_JIT_EXPORT int sparse_jit_count_runs(void* positions, void* stored, int64_t entries,
                                            const int64_t* extents, RunCounts* counts,
                                            bool is_wide) {
  if (is_wide) return CountRuns((int64_t*)positions, (int64_t*)stored, entries, extents, counts);
  return CountRuns((int32_t*)positions, (int32_t*)stored, entries, extents, counts);
}

SPARSE_JIT_HANDLER(sparse_jit_check_rows, CheckRowsCall,
                   Ctx<ffi::ThreadPool>().Arg<In>().Arg<In>().Ret<ffi::Buffer<ffi::PRED>>()
                       .Attr<int64_t>("width"));
SPARSE_JIT_HANDLER(sparse_jit_split_pairs, SplitPairsCall,
                   Ctx<ffi::ThreadPool>().Arg<In>().Ret<ffi::Buffer<ffi::PRED>>().Ret<In>()
                       .Ret<In>().Attr<int64_t>("width"));
SPARSE_JIT_HANDLER(sparse_jit_expand, ExpandCall, Ctx<ffi::ThreadPool>().Arg<In>().Ret<In>());
SPARSE_JIT_HANDLER(sparse_jit_weigh, WeighCall,
                   Arg<In>().Ret<In>().Attr<ffi::Span<const int64_t>>("weights"));
SPARSE_JIT_HANDLER(sparse_jit_stack_panels, StackPanelsCall,
                   Arg<In>().Arg<In>().Ret<In>().Attr<int64_t>("height").Attr<int64_t>("panel"));
SPARSE_JIT_HANDLER(sparse_jit_compress, CompressCall,
                   Ctx<ffi::ThreadPool>().Arg<In>().Arg<In>().Ret<In>().Ret<In>().Ret<In>());
SPARSE_JIT_HANDLER(sparse_jit_tidy, TidyCall,
                   Ctx<ffi::ThreadPool>().Arg<In>().Arg<In>().Ret<In>().Ret<In>().Ret<In>()
                       .Attr<int64_t>("width"));
SPARSE_JIT_HANDLER(sparse_jit_select_rows, SelectRowsCall,
                   Ctx<ffi::ThreadPool>().Arg<In>().Arg<In>().Arg<ffi::AnyBuffer>().Arg<In>()
                       .Ret<In>().Ret<In>().Ret<In>().Ret<ffi::AnyBuffer>().Attr<int64_t>("width"));
SPARSE_JIT_HANDLER(sparse_jit_is_canonical, IsCanonicalCall,
                   RemainingArgs().Ret<ffi::Buffer<ffi::PRED>>()
                       .Attr<ffi::Span<const int64_t>>("extents"));
SPARSE_JIT_HANDLER(sparse_jit_search, SearchCall,
                   Arg<In>().Arg<In>().Arg<In>().Arg<In>().Ret<In>());
SPARSE_JIT_HANDLER(sparse_jit_transpose, TransposeCall,
                   Ctx<ffi::ThreadPool>().Arg<In>().Arg<In>().Arg<In>().Arg<ffi::AnyBuffer>()
                       .Ret<In>().Ret<In>().Ret<ffi::AnyBuffer>());
SPARSE_JIT_HANDLER(sparse_jit_group_rows, GroupRowsCall,
                   Arg<In>().Arg<In>().Arg<In>().Ret<In>().Ret<In>().Ret<In>()
                       .Ret<ffi::Buffer<ffi::U16>>().Ret<ffi::AnyBuffer>().Ret<In>().Ret<In>()
                       .Attr<int64_t>("group_size")
                       .Attr<int64_t>("layers")
                       .Attr<int64_t>("panels")
                       .Attr<int64_t>("row_cost"));
SPARSE_JIT_HANDLER(sparse_jit_pack_bits, PackBitsCall,
                   Arg<In>().Arg<In>().Arg<In>().Ret<In>().Ret<ffi::Buffer<ffi::U16>>().Ret<In>());
SPARSE_JIT_HANDLER(sparse_jit_order_rows, OrderRowsCall,
                   Arg<In>().Arg<In>().Ret<In>().Ret<In>()
                       .Attr<int64_t>("width")
                       .Attr<int64_t>("cached"));
SPARSE_JIT_HANDLER(sparse_jit_find_runs, FindRunsCall,
                   Arg<In>().Arg<In>().Ret<In>().Ret<In>().Ret<In>()
                       .Attr<int64_t>("width")
                       .Attr<int64_t>("diagonal"));
SPARSE_JIT_HANDLER(sparse_jit_offsets, OffsetsCall,
                   Arg<In>().Ret<In>().Ret<In>().Attr<int64_t>("capacity"));
SPARSE_JIT_HANDLER(sparse_jit_rank, RankCall,
                   Arg<ffi::Buffer<ffi::PRED>>()
                       .RemainingArgs()
                       .Ret<In>()
                       .Ret<In>()
                       .Ret<In>()
                       .Attr<ffi::Span<const int64_t>>("bits"));
SPARSE_JIT_HANDLER(sparse_jit_rank_in_rows, RankInRowsCall,
                   Ctx<ffi::ThreadPool>().Arg<In>().Arg<ffi::Buffer<ffi::PRED>>().RemainingArgs()
                       .Ret<In>().Ret<In>().Attr<int64_t>("most"));
SPARSE_JIT_HANDLER(sparse_jit_sort_rows, SortRowsCall,
                   Ctx<ffi::ThreadPool>().Arg<In>().Arg<In>().Ret<In>());
SPARSE_JIT_HANDLER(sparse_jit_take, TakeCall,
                   Ctx<ffi::ThreadPool>().Arg<ffi::AnyBuffer>().Arg<In>().Ret<ffi::AnyBuffer>());
SPARSE_JIT_HANDLER(sparse_jit_require, RequireCall,
                   Arg<In>().Ret<In>().Attr<int64_t>("capacity").Attr<std::string_view>("message"));

}  // namespace sparse_jit
