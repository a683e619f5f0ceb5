// Repacking CSR into the format `bitmap`: a bit for each position, and the values without gaps.
#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

namespace sparse_jit {

constexpr int64_t kStripRows = 16;

// Packs one strip. A strip has a word for each column, in which row n of the strip is bit n. The
// strip's entries are stored column by column. `order` receives each entry's place in the CSR. Only
// one of any duplicates is kept.
inline void PackStrip(const int32_t* positions, int64_t rows, const int32_t* columns, int64_t width,
                      uint16_t* words, int32_t* order) {
  std::fill_n(words, width, 0);
  for (int64_t row = 0; row < rows; ++row)
    for (int32_t e = positions[row]; e < positions[row + 1]; ++e) words[columns[e]] |= 1 << row;
  std::vector<int32_t> before(width);
  for (int64_t column = 1; column < width; ++column)
    before[column] = before[column - 1] + __builtin_popcount(words[column - 1]);
  for (int64_t row = 0; row < rows; ++row)
    for (int32_t e = positions[row]; e < positions[row + 1]; ++e)
      order[before[columns[e]] + __builtin_popcount(words[columns[e]] & ((1 << row) - 1))] = e;
}

}  // namespace sparse_jit
