// Checking that a matrix can be used as it was given. Each function is safe for any content of the
// index arrays. A function that takes `first` and `end` works on one task's share of the entries.
#pragma once

#include <algorithm>
#include <cstdint>
#include <limits>
#include <type_traits>

namespace sparse_jit {

// Runs `body`, compiled for AVX2 if the CPU has that. The library itself must run without AVX2.
#ifdef __x86_64__
template <typename Body>
__attribute__((target("avx2"), flatten)) auto WithAvx2(Body body) { return body(); }

template <typename Body>
auto Vectorized(Body body) { return __builtin_cpu_supports("avx2") ? WithAvx2(body) : body(); }
#else
template <typename Body>
auto Vectorized(Body body) { return body(); }
#endif

inline bool Within(int32_t index, int64_t extent) { return uint32_t(index) < uint64_t(extent); }

// Returns the largest index in range. It is unsigned, so that every negative index exceeds it.
template <typename Index>
std::make_unsigned_t<Index> LastWithin(int64_t extent) {
  return std::min<int64_t>(extent - 1, std::numeric_limits<Index>::max());
}

template <typename Index>
bool AreWithin(const Index* columns, int64_t first, int64_t end, int64_t width) {
  auto last = LastWithin<Index>(width);
  decltype(last) most = 0;
  for (int64_t e = first; e < end; ++e) most = std::max<decltype(last)>(most, columns[e]);
  return first >= end || (width > 0 && most <= last);
}

// Tells whether the numbers never decrease. It checks stretches of them without a branch.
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

// Returns the number of entries before the padding if they are in range and increase strictly, or
// else -1. The columns may fail to rise only where a row begins.
template <typename Index>
int64_t CountIfCanonical(const Index* positions, int64_t height, const Index* columns,
                         int64_t entries, int64_t width) {
  if (!ArePositions(positions, height, entries)) return -1;
  // The columns of this many rows are still in a cache for the later passes.
  constexpr int64_t kRowsAtOnce = 128;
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

// Does the same for a list of `rank` coordinates for each entry. `rank` is a number, or a constant
// that lets the loop be vectorized.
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

// This many entries stay in the level-1 cache for several passes.
constexpr int64_t kLargestShare = 1 << 12;

// Converts (row, column) pairs to CSR. Returns false unless the pairs are in range and the rows are
// in order. A share writes the positions of the rows that begin in it, and of the empty rows before
// those.
inline bool SplitPairs(const int32_t* pairs, int64_t first, int64_t end, int32_t height,
                       int32_t width, int32_t* positions, int32_t* columns) {
  int32_t rows[kLargestShare + 1], count = end - first;
  int32_t before = rows[0] = first ? pairs[2 * first - 2] : -1, last = pairs[2 * end - 2];
  for (int64_t n = 0; n < count; ++n)
    rows[n + 1] = pairs[2 * (first + n)], columns[first + n] = pairs[2 * (first + n) + 1];
  if (before < -1 || pairs[2 * first] < 0 || last >= height) return false;
  if (!NeverFall(rows, count + 1) || !AreWithin(columns, first, end, width)) return false;
  auto row = [&](int64_t e) { return rows[e - first + 1]; };
  // The stores are atomic, since two shares may have the same rows if another is out of order.
  auto set = [&](int64_t r, int32_t at) { __atomic_store_n(positions + r, at, __ATOMIC_RELAXED); };
  if (constexpr int64_t kLongRow = 32; (int64_t(last) - before) * kLongRow < end - first) {
    for (int64_t r = before + 1, e = first; r <= last; set(r++, e)) {
      while (e + kLongRow <= end && row(e + kLongRow - 1) < r) e += kLongRow;
      int32_t earlier = 0, at = std::min(e, end - kLongRow), wanted = r;
      for (int32_t n = 0; n < kLongRow; ++n) earlier += (rows + (at - first + 1))[n] < wanted;
      e = at + earlier;
    }
    return true;
  }
  for (int64_t r = before + 1; r <= last; ++r) set(r, end);
  for (int64_t e = end - 1; e >= first && row(e) > before; --e) set(row(e), e);
  for (int32_t r = last, next = end; r > before; --r)
    set(r, next = std::min(next, __atomic_load_n(positions + r, __ATOMIC_RELAXED)));
  return true;
}

}  // namespace sparse_jit
