// Converting compressed rows to a row for each entry, and back. This is safe for any content of the
// indices.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <numeric>
#include <utility>
#include <vector>

#include "well_formed.h"

namespace sparse_jit {

// A `Team` has a `size`, and its `Run(count, task)` calls `task` with each number below `count`.

// Calls `share(first, end)` until it has covered `count` entries, or has returned false.
template <typename Team, typename Share>
bool InShares(const Team& team, int64_t count, Share share) {
  std::atomic<bool> all{true};
  team.Run((count + kLargestShare - 1) / kLargestShare, [&](int64_t task) {
    int64_t first = task * kLargestShare, end = std::min(first + kLargestShare, count);
    if (all && !Vectorized([&] { return share(first, end); })) all = false;
  });
  return all;
}

// Writes the row of each entry as BCSR.todense() finds it, even if `positions` is malformed.
template <typename Team>
void Expand(const Team& team, const int32_t* positions, int64_t length, int32_t* rows,
            int64_t entries) {
  const int32_t* last = positions + length;
  auto expand = [&](int64_t first, int64_t end, const int32_t* begin, const int32_t* stop) {
    std::fill(rows + first, rows + end, 0);
    for (const int32_t* each = begin; each < stop; ++each)
      if (int64_t at = *each < 0 ? *each + entries : *each; at >= first && at < end) ++rows[at];
    int32_t row = begin - positions - 1;
    for (int64_t e = first; e < end; ++e) rows[e] = row += rows[e];
  };
  if (!ArePositions(positions, length - 1, entries)) return expand(0, entries, positions, last);
  InShares(team, entries, [&](int64_t first, int64_t end) {
    expand(first, end, std::lower_bound(positions, last, first),
           std::lower_bound(positions, last, end));
    return true;
  });
}

struct Compressed {
  int64_t height;
  int32_t *positions, *coordinates;
  // For each place, this is the entry that it holds. Unused places hold the number of entries.
  int32_t* order;

  void ClearFrom(int64_t place, int64_t entries) const {
    std::fill(coordinates + place, coordinates + entries, 0);
    std::fill(order + place, order + entries, entries);
  }
};

// Each thread of the team counts, and then moves, a stretch of the entries. Entries whose row is
// out of range go to the end, which avoids a branch that would mispredict.
template <typename Team>
void CountingSort(const Team& team, const int32_t* rows, const int32_t* columns, int64_t entries,
                  Compressed out) {
  int64_t slots = out.height + 1, runs = std::clamp<int64_t>(entries / slots, 1, team.size);
  std::vector<int32_t> spare((runs - 1) * slots);
  auto cursors = [&](int64_t run) { return run + 1 < runs ? &spare[run * slots] : out.positions; };
  auto in_runs = [&](auto visit) {
    team.Run(runs, [&](int64_t run) {
      int32_t* next = cursors(run);
      uint32_t height = out.height;
      for (int64_t e = entries * run / runs, end = entries * (run + 1) / runs; e < end; ++e)
        visit(e, next[(uint32_t(rows[e]) + 1) & -uint32_t(uint32_t(rows[e]) < height)]++);
    });
  };
  in_runs([](int64_t, int32_t) {});
  int32_t total = 0;
  auto start = [&](int64_t slot) {
    for (int64_t run = 0; run < runs; ++run) total += std::exchange(cursors(run)[slot], total);
  };
  for (int64_t slot = 1; slot < slots; ++slot) start(slot);
  start(0);
  in_runs([=](int64_t e, int32_t at) { out.coordinates[at] = columns[e], out.order[at] = e; });
  out.positions[0] = 0;
}

// Drops the entries whose row is out of range, without a branch. Returns false unless the other
// entries are in order. Each row's position is then where the row ends, or zero if it is empty.
inline bool Filter(const int32_t* rows, const int32_t* columns, int64_t entries, Compressed out) {
  int32_t kept = 0, last = 0, falls = 0;
  for (int64_t first = 0; first < entries && !falls; first += kLargestShare)
    for (int64_t e = first, end = std::min(first + kLargestShare, entries); e < end; ++e) {
      int32_t stays = Within(rows[e], out.height), row = last ^ ((last ^ rows[e]) & -stays);
      falls |= row < std::exchange(last, row);
      out.coordinates[kept] = columns[e], out.order[kept] = e;
      out.positions[row + 1] = kept += stays;
    }
  if (falls) std::fill_n(out.positions, out.height + 1, 0);
  return !falls;
}

// Sorts the entries stably by row. Entries whose row is out of range are left out.
template <typename Team>
void Compress(const Team& team, const int32_t* rows, const int32_t* columns, int64_t entries,
              Compressed out) {
  int64_t kept = entries;
  while (kept > 0 && !Within(rows[kept - 1], out.height)) --kept;
  int32_t* positions = out.positions;
  std::fill_n(positions, out.height + 1, 0);
  auto fill_gaps = [&] {
    for (int32_t r = 1, end = 0; r <= out.height; ++r)
      positions[r] = end = std::max(positions[r], end);
  };
  if (kept == 0 || (rows[0] >= 0 && NeverFall(rows, kept))) {
    team.Run(3, [&](int64_t task) {
      if (task == 1) return void(std::copy_n(columns, kept, out.coordinates));
      if (task == 2) return std::iota(out.order, out.order + kept, 0);
      for (int64_t e = 0; e < kept; ++e) positions[rows[e] + 1] = e + 1;
      fill_gaps();
    });
  } else if (Filter(rows, columns, kept, out)) {
    fill_gaps();
  } else {
    CountingSort(team, rows, columns, kept, out);
  }
  out.ClearFrom(positions[out.height], entries);
}

// Does `Compress` for a CSR matrix as the caller gave it. A well-formed matrix is only copied.
template <typename Team>
void Tidy(const Team& team, const int32_t* given, const int32_t* columns, int64_t entries,
          int32_t width, Compressed out) {
  int64_t height = out.height, kept = given[height];
  auto copy = [&](int64_t first, int64_t end) {
    std::copy(columns + first, columns + end, out.coordinates + first);
    std::iota(out.order + first, out.order + end, first);
    return AreWithin(columns, first, end, width);
  };
  if (ArePositions(given, height, entries) && InShares(team, kept, copy)) {
    std::copy_n(given, height + 1, out.positions);
    return out.ClearFrom(kept, entries);
  }
  std::vector<int32_t> rows(entries), wrapped(entries);
  Expand(team, given, height + 1, rows.data(), entries);
  for (int64_t e = 0; e < entries; ++e) {
    wrapped[e] = columns[e] < 0 ? columns[e] + width : columns[e];
    rows[e] = !Within(wrapped[e], width) ? -1 : rows[e] < 0 ? rows[e] + height : rows[e];
  }
  Compress(team, rows.data(), wrapped.data(), entries, out);
}

// Visits some rows of a CSR matrix as the caller gave it. The time is proportional to the entries
// of those rows plus the length of `given`. `emit(n, first, count, columns)` receives stretches of
// the entries of `rows[n]`.
template <typename Team, typename Emit>
void VisitRows(const Team& team, const int32_t* given, int64_t height, const int32_t* columns,
               int64_t entries, int32_t width, const int32_t* rows, int64_t count, Emit emit) {
  auto is_well_formed = [&] {
    bool all = ArePositions(given, height, entries);
    for (int64_t n = 0; all && n < count; ++n)
      if (int32_t r = rows[n]; Within(r, height))
        all = AreWithin(columns, given[r], given[r + 1], width);
    return all;
  };
  std::vector<int32_t> positions, tidy, order;
  if (!Vectorized(is_well_formed)) {
    positions.resize(height + 1), tidy.resize(entries), order.resize(entries);
    Compressed out{height, positions.data(), tidy.data(), order.data()};
    Tidy(team, given, columns, entries, width, out);
    given = positions.data(), columns = tidy.data();
  }
  for (int64_t n = 0; n < count; ++n) {
    if (!Within(rows[n], height)) continue;
    int64_t first = given[rows[n]], end = given[rows[n] + 1];
    if (order.empty()) emit(n, first, end - first, columns + first);
    else for (int64_t e = first; e < end; ++e) emit(n, order[e], 1, columns + e);
  }
}

// Transposes a matrix whose indices are safe to follow, and stores `item(e)` for each entry. Each
// thread of the team counts, and then moves, the entries of some rows.
template <typename Team, typename Item, typename Source>
void Transpose(const Team& team, const int32_t* given, int64_t height, const int32_t* columns,
               int64_t width, int32_t* positions, int32_t* rows, Item* items, Source item) {
  int64_t kept = given[height], runs = std::clamp<int64_t>(kept / (width + 1), 1, team.size);
  auto first_row = [&](int64_t run) {
    if (run == runs) return height;
    return int64_t(std::lower_bound(given, given + height, kept * run / runs) - given);
  };
  std::vector<int32_t> spare((runs - 1) * width);
  auto cursors = [&](int64_t run) { return run + 1 < runs ? &spare[run * width] : positions + 1; };
  std::fill_n(positions, width + 1, 0);
  team.Run(runs, [&](int64_t run) {
    int32_t* counts = cursors(run);
    for (int64_t e = given[first_row(run)], end = given[first_row(run + 1)]; e < end; ++e)
      ++counts[columns[e]];
  });
  for (int32_t column = 0, total = 0; column < width; ++column)
    for (int64_t run = 0; run < runs; ++run) total += std::exchange(cursors(run)[column], total);
  team.Run(runs, [&](int64_t run) {
    int32_t* next = cursors(run);
    for (int64_t r = first_row(run), last = first_row(run + 1); r < last; ++r)
      for (int64_t e = given[r], end = given[r + 1]; e < end; ++e) {
        int32_t at = next[columns[e]]++;
        rows[at] = r, items[at] = item(e);
      }
  });
}

}  // namespace sparse_jit
