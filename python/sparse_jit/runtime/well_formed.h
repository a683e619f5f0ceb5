// Finding that a matrix can be used as it was given. Each function is a task's share of the
// entries, from `first` to `end`, and is safe for any content of the index arrays.
#pragma once

#include <algorithm>
#include <cstdint>

namespace sparse_jit {

inline bool AreWithin(const int32_t* columns, int64_t first, int64_t end, int32_t width) {
  int outside = 0;
  for (int64_t e = first; e < end; ++e) outside |= uint32_t(columns[e]) >= uint32_t(width);
  return !outside;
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
