// Finding that a matrix can be used as it was given. Each function is safe for any content of the
// index arrays. One that takes `first` and `end` is a task's share of the entries.
#pragma once

#include <algorithm>
#include <cstdint>
#include <limits>
#include <type_traits>

namespace sparse_jit {

inline bool Within(int32_t index, int64_t extent) { return uint32_t(index) < uint64_t(extent); }

// The largest index that is in range, as a number that every negative one exceeds.
template <typename Index>
std::make_unsigned_t<Index> LastWithin(int64_t extent) {
  return std::min<int64_t>(extent - 1, std::numeric_limits<Index>::max());
}

template <typename Index>
bool AreWithin(const Index* columns, int64_t first, int64_t end, int64_t width) {
  auto last = LastWithin<Index>(width);
  int outside = width == 0 && first < end;
  for (int64_t e = first; e < end; ++e) outside |= decltype(last)(columns[e]) > last;
  return !outside;
}

// In stretches, each without a branch.
template <typename Index>
bool NeverFall(const Index* numbers, int64_t count) {
  constexpr int64_t kAtOnce = 1024;
  int falls = 0;
  for (int64_t first = 1; first < count && !falls; first += kAtOnce)
    for (int64_t n = first, end = std::min(first + kAtOnce, count); n < end; ++n)
      falls |= numbers[n] < numbers[n - 1];
  return !falls;
}

template <typename Index>
bool ArePositions(const Index* positions, int64_t height, int64_t entries) {
  return positions[0] == 0 && positions[height] <= entries && NeverFall(positions, height + 1);
}

// How many entries there are before the padding, if they are in range and increase strictly.
// Otherwise -1. The columns may fail to rise only where a row begins.
template <typename Index>
int64_t CountIfCanonical(const Index* positions, int64_t height, const Index* columns,
                         int64_t entries, int64_t width) {
  if (!ArePositions(positions, height, entries)) return -1;
  constexpr int64_t kRowsAtOnce = 128;  // whose columns are still in a cache for the later passes
  for (int64_t row = 0; row < height; row += kRowsAtOnce) {
    int64_t end_row = std::min(row + kRowsAtOnce, height);
    int64_t first = positions[row], end = positions[end_row];
    uint32_t falls = 0;
    for (int64_t e = first + 1; e < end; ++e) falls += columns[e] <= columns[e - 1];
    for (int64_t r = row + 1; r < end_row; ++r)
      if (Index at = positions[r]; at > first && at < end)
        falls -= (columns[at] <= columns[at - 1]) & (at != positions[r - 1]);
    if (falls || !AreWithin(columns, first, end, width)) return -1;
  }
  return positions[height];
}

// The same, of `rank` coordinates for each entry. That is a number, or a constant that lets the
// loop be vectorized.
template <typename Index, typename Rank>
int64_t CountIfCanonical(const Index* index, int64_t entries, const int64_t* extents, Rank rank) {
  int64_t count = entries;
  while (count > 0 && index[(count - 1) * rank] >= extents[0]) --count;
  auto is_within = [&](const Index* entry) {
    int all = 1;
    for (int axis = 0; axis < rank; ++axis)
      all &= std::make_unsigned_t<Index>(entry[axis]) <= LastWithin<Index>(extents[axis]);
    return all;
  };
  int passed = !count || is_within(index);
  for (int64_t e = 1; e < count; ++e) {
    const Index *entry = index + e * rank, *before = entry - rank;
    int rises = 0;
    for (int axis = rank - 1; axis >= 0; --axis)
      rises = (entry[axis] > before[axis]) | ((entry[axis] == before[axis]) & rises);
    passed &= rises & is_within(entry);
  }
  return passed ? count : -1;
}

// From (row, column) pairs to CSR, if they are in range and the rows in order. A share writes the
// positions of the rows that begin in it, and of the empty ones before those.
inline bool SplitPairs(const int32_t* pairs, int64_t first, int64_t end, int32_t height,
                       int32_t width, int32_t* positions, int32_t* columns) {
  auto row = [&](int64_t e) { return pairs[2 * e]; };
  int32_t before = first ? row(first - 1) : -1, last = row(end - 1);
  int malformed = before < -1 || row(first) < std::max(before, 0) || last >= height;
  for (int64_t e = first + 1; e < end; ++e) malformed |= row(e) < row(e - 1);
  for (int64_t e = first; e < end; ++e) columns[e] = pairs[2 * e + 1];
  if (malformed || !AreWithin(columns, first, end, width)) return false;
  // Where some other share is out of order, two may have the same rows.
  auto set = [&](int64_t r, int32_t at) { __atomic_store_n(positions + r, at, __ATOMIC_RELAXED); };
  for (int64_t r = before + 1; r <= last; ++r) set(r, end);
  for (int64_t e = end - 1; e >= first && row(e) > before; --e) set(row(e), e);
  for (int32_t r = last, next = end; r > before; --r)
    set(r, next = std::min(next, __atomic_load_n(positions + r, __ATOMIC_RELAXED)));
  return true;
}

}  // namespace sparse_jit
